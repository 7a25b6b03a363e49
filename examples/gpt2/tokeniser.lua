-- GPT-2's tokeniser. Text is cut into words, and the bytes of each word are merged pair by pair into tokens.
local gpu = require "gpu"
local unicode = require "gpt2.unicode"

local END_OF_TEXT = "<|endoftext|>"

-- The vocabulary spells each byte as a visible character: itself where it is one, else the next from 256 on.
local SPELLING, BYTE, spare = {}, {}, 256
for byte = 0, 255 do
  local visible = byte > 32 and byte < 127 or byte > 160 and byte ~= 173
  local character = utf8.char(visible and byte or spare)
  SPELLING[string.char(byte)], BYTE[character] = character, string.char(byte)
  if not visible then spare = spare + 1 end
end

-- Lua's patterns know only ASCII, so they run on a copy of the text in which a character of the same class stands in
-- for each of the others.
local STAND_INS = setmetatable({}, {
  __index = function(known, character)
    local code, found = utf8.codepoint(character), "."
    for class, stand_in in pairs { letters = "a", numbers = "0", spaces = "\n" } do
      for first, last in unicode[class]:gmatch "(%x+)-(%x+)" do
        if code >= tonumber(first, 16) and code <= tonumber(last, 16) then found = stand_in end
      end
    end
    known[character] = found
    return found
  end,
})

-- The first that matches ends the word. A run of white space leaves its last character to what follows.
-- stylua: ignore
local WORDS = {
  "^'[stmd]()", "^'[rv]e()", "^'ll()", "^ ?%a+()", "^ ?%d+()", "^ ?[^%s%w]+()", "^%s+()$", "^%s+()%s", "^%s()",
}

---@param text string
---@return string[]
local function split(text)
  local ascii = text:gsub("[\xC2-\xF4][\x80-\xBF]+", STAND_INS)
  local words, at, byte = {}, 1, 1
  while at <= #ascii do
    local after
    for _, pattern in ipairs(WORDS) do
      after = after or ascii:match(pattern, at)
    end
    local next_byte = utf8.offset(text, after - at + 1, byte)
    words[#words + 1], at, byte = text:sub(byte, next_byte - 1), after, next_byte
  end
  return words
end

---@class gpt2.Tokeniser
---@field ids table<string, integer> by spelling; as in the files, they count from 0
---@field spellings table<integer, string>
---@field ranks table<string, integer> of each "left right" that merges; the lowest goes first
---@field end_of_text integer
local Tokeniser = {}
Tokeniser.__index = Tokeniser

---@param word string
---@return string[] spellings
function Tokeniser:merge(word)
  local parts = {}
  for byte in word:gmatch "." do
    parts[#parts + 1] = SPELLING[byte]
  end
  while true do
    local best, lowest = nil, math.huge
    for i = 1, #parts - 1 do
      local rank = self.ranks[parts[i] .. " " .. parts[i + 1]]
      if rank and rank < lowest then
        best, lowest = i, rank
      end
    end
    if not best then return parts end
    local left, right, merged = parts[best], parts[best + 1], {}
    for _, part in ipairs(parts) do
      if part == right and merged[#merged] == left then
        merged[#merged] = left .. right
      else
        merged[#merged + 1] = part
      end
    end
    parts = merged
  end
end

---@param text string
---@return integer[] ids
function Tokeniser:encode(text)
  local valid, bad_byte = utf8.len(text)
  if not valid then error(("the text is not UTF-8, from byte %d on"):format(bad_byte), 0) end
  local ids = {}
  for passage in (text .. END_OF_TEXT):gmatch("(.-)" .. END_OF_TEXT) do
    for _, word in ipairs(split(passage)) do
      for _, part in ipairs(self:merge(word)) do
        ids[#ids + 1] = self.ids[part] or error(("vocab.json lacks the token '%s'"):format(part), 0)
      end
    end
    ids[#ids + 1] = self.end_of_text
  end
  ids[#ids] = nil
  return ids
end

-- A token's bytes, which may be only part of a character.
---@param id integer
---@return string
function Tokeniser:decode(id) return ((self.spellings[id] or ""):gsub(utf8.charpattern, BYTE)) end

---@param folder string
---@return gpt2.Tokeniser
local function load(folder)
  local ids, spellings, ranks = gpu.read(folder .. "/vocab.json"), {}, {}
  if math.type(ids[END_OF_TEXT]) ~= "integer" then
    error(("%s/vocab.json is not GPT-2's: it has no id for %s"):format(folder, END_OF_TEXT), 0)
  end
  for spelling, id in pairs(ids) do
    spellings[id] = spelling
  end

  local path, number = folder .. "/merges.txt", 0
  local file <close>, problem = io.open(path)
  if not file then error("cannot read " .. problem, 0) end
  for line in file:lines() do
    number = number + 1
    if number == 1 then line = line:gsub("^\u{feff}", "") end
    local left, right = line:match "^(%S+) (%S+)\r?$"
    if left and ids[left .. right] then
      ranks[left .. " " .. right] = number
    elseif line:find "%S" and not line:find "^#version" then
      error(("%s:%d: these are not two halves of a token in vocab.json"):format(path, number), 0)
    end
  end
  if not next(ranks) then error(path .. " has no merges", 0) end
  return setmetatable({ ids = ids, spellings = spellings, ranks = ranks, end_of_text = ids[END_OF_TEXT] }, Tokeniser)
end

return { load = load, split = split }
