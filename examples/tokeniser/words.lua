-- Pre-tokenisers. Each cuts a text into words, and no token crosses from one word to the next.
local unicode = require "tokeniser.unicode"

---@alias tokeniser.Splitter fun(text: string): string[]

-- Lua's patterns know only ASCII, so they run on a copy of the text in which a character of the same class stands in
-- for each of the others. The long s is the only one that equals a letter of a contraction when case is ignored.
local STAND_INS = setmetatable({ ["\u{17f}"] = "S" }, {
  __index = function(known, character)
    local code, found = utf8.codepoint(character), "."
    for class, stand_in in pairs { letters = "a", numbers = "0", spaces = "\t" } do
      for first, last in unicode[class]:gmatch "(%x+)-(%x+)" do
        if code >= tonumber(first, 16) and code <= tonumber(last, 16) then found = stand_in end
      end
    end
    known[character] = found
    return found
  end,
})

-- The first pattern that matches ends the word, at its capture.
---@param patterns string[]
---@return tokeniser.Splitter
local function splitter(patterns)
  return function(text)
    local ascii = text:gsub("[\xC2-\xF4][\x80-\xBF]+", STAND_INS)
    local words, at, byte = {}, 1, 1
    while at <= #ascii do
      local after
      for _, pattern in ipairs(patterns) do
        after = after or ascii:match(pattern, at)
      end
      local next_byte = utf8.offset(text, after - at + 1, byte)
      words[#words + 1], at, byte = text:sub(byte, next_byte - 1), after, next_byte
    end
    return words
  end
end

-- In GPT-2's and Llama 3's, a run of white space leaves its last character to what follows.
-- stylua: ignore
return {
  gpt2 = splitter {
    "^'[stmd]()", "^'[rv]e()", "^'ll()", "^ ?%a+()", "^ ?%d+()", "^ ?[^%s%w]+()", "^%s+()$", "^%s+()%s", "^%s()",
  },
  llama3 = splitter {
    "^'[sStTmMdD]()", "^'[rRvV][eE]()", "^'[lL][lL]()", "^[^\r\n%w]?%a+()", "^%d%d?%d?()", "^ ?[^%s%w]+[\r\n]*()",
    "^%s*[\r\n]()", "^%s+()$", "^%s+()%s", "^%s()",
  },
  digits = splitter { "^%d()", "^%D+()" },
  numbers = splitter { "^%d+()", "^%D+()" },
}
