-- Byte-level BPE. Text is cut at its special tokens and then into words, and the bytes of each word are merged pair by
-- pair into tokens.

-- The vocabulary spells each byte as a visible character: itself where it is one, else the next from 256 on.
local SPELLING, BYTE, spare = {}, {}, 256
for byte = 0, 255 do
  local visible = byte > 32 and byte < 127 or byte > 160 and byte ~= 173
  local character = utf8.char(visible and byte or spare)
  SPELLING[string.char(byte)], BYTE[character] = character, string.char(byte)
  if not visible then spare = spare + 1 end
end

---@alias tokeniser.Piece string|integer a text, or the id that it has become
---@alias tokeniser.Stage fun(text: string): tokeniser.Piece[]

---@class tokeniser.Definition
---@field ids table<string, integer> by spelling; as in the files, they count from 0
---@field ranks table<string, integer> of each "left right" that merges into a token; the lowest goes first
---@field special table<string, integer>[] sets of ids by text, which are looked for one set after another
---@field splitters tokeniser.Splitter[] each cuts the words of the one before
---@field whole_words boolean? whether a word that is in the vocabulary is a token, whatever the merges would make of it

---@class tokeniser.Tokeniser: tokeniser.Definition
---@field stages tokeniser.Stage[] each works on the texts that the one before leaves
---@field texts table<integer, string> of the special tokens
---@field spellings table<integer, string> of the others
local Tokeniser = {}
Tokeniser.__index = Tokeniser

-- Cuts a text at the special tokens of a set. Of two that overlap, the earlier wins, and then the longer.
---@param set table<string, integer>
---@return tokeniser.Stage
local function special_splitter(set)
  local longest = {} -- by first byte
  for token in pairs(set) do
    longest[token:byte()] = math.max(longest[token:byte()] or 0, #token)
  end
  return function(text)
    local pieces, from = {}, 1
    for at = 1, #text do
      for last = math.min(at + (at >= from and longest[text:byte(at)] or 0) - 1, #text), at, -1 do
        local id = set[text:sub(at, last)]
        if id then
          if at > from then pieces[#pieces + 1] = text:sub(from, at - 1) end
          pieces[#pieces + 1], from = id, last + 1
          break
        end
      end
    end
    if from <= #text then pieces[#pieces + 1] = text:sub(from) end
    return pieces
  end
end

-- A byte that the vocabulary lacks is dropped, as Hugging Face's tokenizers does.
---@param word string
---@return integer[] ids
function Tokeniser:merge(word)
  local whole = self.whole_words and self.ids[word:gsub(".", SPELLING)]
  if whole then return { whole } end
  local parts, ranks = {}, {} -- ranks[i] is that of parts i and i + 1
  for byte in word:gmatch "." do
    if self.ids[SPELLING[byte]] then parts[#parts + 1] = SPELLING[byte] end
  end
  local function rank(i) return parts[i + 1] and self.ranks[parts[i] .. " " .. parts[i + 1]] or math.huge end
  for i = 1, #parts do
    ranks[i] = rank(i)
  end
  while true do
    local best, lowest = nil, math.huge
    for i = 1, #ranks do
      if ranks[i] < lowest then
        best, lowest = i, ranks[i]
      end
    end
    if not best then break end
    parts[best] = parts[best] .. table.remove(parts, best + 1)
    table.remove(ranks, best + 1)
    for i = math.max(best - 1, 1), best do
      ranks[i] = rank(i)
    end
  end
  for i, part in ipairs(parts) do
    parts[i] = self.ids[part]
  end
  return parts
end

---@param text string
---@return integer[] ids
function Tokeniser:encode(text)
  local valid, bad_byte = utf8.len(text)
  if not valid then error(("the text is not UTF-8, from byte %d on"):format(bad_byte), 0) end
  local ids = {}
  local function add(piece, stage)
    if type(piece) == "number" then return table.insert(ids, piece) end
    for _, part in ipairs(self.stages[stage](piece)) do
      add(part, stage + 1)
    end
  end
  add(text, 1)
  return ids
end

-- A token's bytes, which may be only part of a character.
---@param id integer
---@return string
function Tokeniser:decode(id) return self.texts[id] or ((self.spellings[id] or ""):gsub(utf8.charpattern, BYTE)) end

---@param definition tokeniser.Definition
---@return tokeniser.Tokeniser
local function new(definition)
  local self = setmetatable(definition, Tokeniser) --[[@as tokeniser.Tokeniser]]
  self.stages, self.texts, self.spellings = {}, {}, {}
  for spelling, id in pairs(self.ids) do
    self.spellings[id] = spelling
  end
  for i, set in ipairs(self.special) do
    self.stages[i] = special_splitter(set)
    for text, id in pairs(set) do
      self.texts[id] = text
    end
  end
  table.move(self.splitters, 1, #self.splitters, #self.stages + 1, self.stages)
  table.insert(self.stages, function(word) return self:merge(word) end)
  return self
end

return { new = new, SPELLING = SPELLING }
