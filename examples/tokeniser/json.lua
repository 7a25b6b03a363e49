-- Reads the tokenizer.json of a Hugging Face folder. It refuses any setting that would give other ids than it can.
local bpe = require "tokeniser.bpe"
local gpu = require "gpu"
local words = require "tokeniser.words"

local LLAMA3_WORDS = [[(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|]]
  .. [[ ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+]]

---@return any never
local function fail(format, ...) error(format:format(...), 0) end

local function is_id(id) return math.type(id) == "integer" and id >= 0 end

local function table_in(owner, name)
  return type(owner) == "table" and type(owner[name]) == "table" and owner[name] or fail("%s is missing", name)
end

-- The steps of a stage that is null, one step, or a Sequence of them under `field`.
local function steps_of(stage, field, steps)
  steps = steps or {}
  if stage and stage.type == "Sequence" then
    for _, step in ipairs(table_in(stage, field)) do
      steps_of(step, field, steps)
    end
  elseif stage then
    steps[#steps + 1] = stage
  end
  return steps
end

---@param model table
---@return table<string, integer> ids, table<string, integer> ranks
local function read_model(model)
  if (model.type or "BPE") ~= "BPE" then fail("the model is %s, and only BPE is implemented", model.type) end
  if model.byte_fallback then fail "it has SentencePiece's byte_fallback, and only byte-level BPE is implemented" end
  for name in ("dropout unk_token continuing_subword_prefix end_of_word_suffix"):gmatch "%S+" do
    local value = model[name]
    if value and value ~= "" and value ~= 0 then fail("%s is %s, which is not implemented", name, value) end
  end
  local ids, ranks = table_in(model, "vocab"), {}
  for spelling, id in pairs(ids) do
    if not is_id(id) then fail("the token '%s' has no id", spelling) end
  end
  for rank, merge in ipairs(table_in(model, "merges")) do
    local pair = type(merge) == "table" and table.concat(merge, " ") or tostring(merge)
    local left, right = pair:match "^([^ ]+) ([^ ]+)$"
    if not (left and ids[left .. right]) then fail("merge %d, '%s', is not two halves of a token", rank, pair) end
    ranks[pair] = rank
  end
  return ids, ranks
end

-- Those that are matched after normalising go second.
---@param tokens table[]
---@return table<string, integer>[]
local function read_special(tokens)
  local sets = { {}, {} }
  for i, token in ipairs(tokens) do
    local text = token.content
    if type(text) ~= "string" or text == "" or not is_id(token.id) then fail("added token %d lacks a text or id", i) end
    for name in ("lstrip rstrip single_word"):gmatch "%S+" do
      if token[name] then fail("the token %s has %s, which is not implemented", text, name) end
    end
    sets[token.normalized and 2 or 1][text] = token.id
  end
  return sets
end

local function after_space(text) return { text:find "^ " and text or " " .. text } end

---@param steps table[]
---@return tokeniser.Splitter[]
local function read_splitters(steps)
  local splitters, last = {}, table.remove(steps) or {}
  if last.type ~= "ByteLevel" then fail("the last pre-tokeniser is %s, not ByteLevel", last.type or "missing") end
  for i, step in ipairs(steps) do
    if step.type == "Digits" then
      splitters[i] = step.individual_digits and words.digits or words.numbers
    elseif step.type ~= "Split" then
      fail("the pre-tokeniser %s is not implemented", step.type)
    elseif table_in(step, "pattern").Regex == LLAMA3_WORDS and step.behavior == "Isolated" then
      splitters[i] = words.llama3
    else
      local pattern = step.pattern.Regex or step.pattern.String
      fail("the only Split that is implemented is Llama 3's, and this is %s by %s", step.behavior, pattern)
    end
  end
  if last.add_prefix_space then table.insert(splitters, after_space) end
  if last.use_regex ~= false then table.insert(splitters, words.gpt2) end
  return splitters
end

---@param steps table[]
---@return integer[]
local function read_prefix(steps)
  local prefix = {}
  for _, step in ipairs(steps) do
    if step.type == "TemplateProcessing" then
      local pieces = table_in(step, "single")
      if not (pieces[#pieces] or {}).Sequence then
        fail "a post-processor that puts tokens after the text is not implemented"
      end
      for i = #pieces - 1, 1, -1 do
        local name = table_in(pieces[i], "SpecialToken").id
        local ids = table_in(table_in(step.special_tokens, name), "ids")
        prefix = table.move(prefix, 1, #prefix, #ids + 1, { table.unpack(ids) })
      end
    elseif step.type ~= "ByteLevel" then
      fail("the post-processor %s is not implemented", step.type)
    end
  end
  return prefix
end

local function interpret(file)
  local ids, ranks = read_model(table_in(file, "model"))
  local normaliser = steps_of(file.normalizer, "normalizers")[1]
  if normaliser then fail("the normaliser %s is not implemented", normaliser.type) end
  for _, decoder in ipairs(steps_of(file.decoder, "decoders")) do
    if decoder.type ~= "ByteLevel" then fail("the decoder %s is not implemented", decoder.type) end
  end
  local tokeniser = bpe.new {
    ids = ids,
    ranks = ranks,
    special = read_special(file.added_tokens or {}),
    splitters = read_splitters(steps_of(file.pre_tokenizer, "pretokenizers")),
    whole_words = file.model.ignore_merges,
  }
  return tokeniser, read_prefix(steps_of(file.post_processor, "processors"))
end

---@param path string
---@return tokeniser.Tokeniser
---@return integer[] prefix the ids that go before a plain text; a chat template writes its own
local function read(path)
  local ok, tokeniser, prefix = pcall(interpret, gpu.read(path))
  if not ok then fail("%s: %s", path, tokeniser) end
  return tokeniser, prefix
end

return { read = read }
