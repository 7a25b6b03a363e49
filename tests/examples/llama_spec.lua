local gpu = require "gpu"
local list = require("arrays.plain").list
local shell = require "cli.shell"
local support = require "support"

package.path = "examples/?.lua;" .. package.path
local chat = require "llama.chat"
local generate = require "llama.generate"
local model = require "llama.model"
local parse_template = require "llama.template"
local tokeniser = require "tokeniser.json"
local weights = require "llama.weights"
local words = require "tokeniser.words"

local EXPECTED = gpu.read "tests/examples/llama_expected.json" -- make_llama_expected.py writes it
local VOCABULARY = 320

local function replaced(text, old, new)
  local first, last = text:find(old, 1, true)
  return text:sub(1, assert(first, old) - 1) .. new .. text:sub(last + 1)
end

local function tokeniser_json(name)
  local file = replaced(EXPECTED.tokeniser.cases[name].file, '"VOCAB"', EXPECTED.tokeniser.vocab)
  return replaced(file, '"MERGES"', EXPECTED.tokeniser.merges)
end

local function decode(vocabulary, ids)
  return table.concat(list(#ids, function(i) return vocabulary:decode(ids[i]) end))
end

-- The weights that make_llama_expected.py gave a tiny model.
local function tensors_of(name)
  local tensors, state = {}, 1
  for _, entry in ipairs(EXPECTED.models[name].tensors) do
    local values = list(entry[2] * (entry[3] or 1), function()
      state = state * 48271 % 2147483647
      return (entry[3] and 0 or 1) + (state % 65 - 32) / 128
    end)
    tensors[entry[1]] = gpu.array(values, { dtype = "bf16", device = "cpu" }):reshape { entry[2], entry[3] }
  end
  return tensors
end

-- The model with Llama 3's settings comes in two shards.
local function write_folder(folder, name)
  shell.output(("rm -f %s/*"):format(shell.quote(folder)))
  shell.write(folder .. "/config.json", EXPECTED.models[name].config)
  shell.write(folder .. "/tokenizer.json", tokeniser_json "llama3")
  shell.write(folder .. "/tokenizer_config.json", '{"bos_token": {"content": "<s>"}, "eos_token": "<e>"}')
  shell.write(folder .. "/chat_template.jinja", EXPECTED.templates[1].source)
  if name ~= "llama3" then return gpu.write(folder .. "/model.safetensors", tensors_of(name)) end
  local shards, places = { {}, {} }, {}
  for key, tensor in pairs(tensors_of(name)) do
    local shard = key:find "mlp" and 2 or 1
    shards[shard][key], places[#places + 1] = tensor, ('"%s": "part%d.safetensors"'):format(key, shard)
  end
  for i, shard in ipairs(shards) do
    gpu.write(("%s/part%d.safetensors"):format(folder, i), shard)
  end
  shell.write(folder .. "/model.safetensors.index.json", ('{"weight_map": {%s}}'):format(table.concat(places, ",")))
end

local function generated(llama, prompt, options)
  local ids = {}
  for id in generate(llama, prompt, options) do
    ids[#ids + 1] = id
  end
  return ids
end

local function text_of_length(length)
  return list(length, function(i) return i * i % VOCABULARY end)
end

support.each_device("Llama", function(device)
  local path = shell.scratch()

  local function gives_logits(name, dtype, tolerance)
    it(("gives the logits of transformers for the %s model in %s"):format(name, dtype), function()
      write_folder(path(), name)
      local llama = model.new(weights.read(path(), dtype), support.standin and 20 or 520)
      local function check(length, logits)
        assert.same({ device, dtype, { VOCABULARY } }, { logits.device, logits.dtype, logits.shape })
        local got = logits:totable()
        for i, want in ipairs(EXPECTED.models[name].logits[tostring(length)]) do
          assert.near(want, got[20 * i - 19], tolerance)
        end
      end
      for i, keys in ipairs(llama.keys) do
        keys:fill(0 / 0)
        llama.values[i]:fill(0 / 0)
      end
      check(7, llama:read(text_of_length(7)))
      for length = 8, 10 do -- one graph serves them all
        check(length, llama:append(length * length))
      end
      check(1, llama:read { 1 })
      llama:read { 1, 4, 5, 16, 25 }
      check(9, llama:read(text_of_length(9))) -- only the first two are in the cache
      if support.standin then return end
      llama:read { 0 }
      check(515, llama:read(text_of_length(515))) -- in two steps
      check(516, llama:append(516 * 516 % VOCABULARY))
    end)
  end

  gives_logits("grouped", "bf16", 0.06)
  if support.standin then return end
  gives_logits("llama3", "f16", 0.01)
  for name in pairs(EXPECTED.models) do
    gives_logits(name, "f32", 1e-4)
  end
end)

describe("The tokeniser", function()
  local path, texts = shell.scratch(), EXPECTED.tokeniser.texts
  local function read(json) return tokeniser.read(shell.write(path "tokenizer.json", json)) end

  it("cuts words as Llama 3's pattern does", function()
    assert.same(EXPECTED.tokeniser.llama3_words, list(#texts, function(i) return words.llama3(texts[i]) end))
  end)

  for name, case in pairs(EXPECTED.tokeniser.cases) do
    it("gives the ids of tokenizers with the settings for " .. name, function()
      local vocabulary, prefix = read(tokeniser_json(name))
      for i, text in ipairs(texts) do
        local ids = vocabulary:encode(text)
        assert.same(case.ids[i], table.move(ids, 1, #ids, #prefix + 1, { table.unpack(prefix) }))
        if name ~= "numbers" then assert.equal(text:gsub("\4", ""), decode(vocabulary, ids)) end
      end
    end)
  end

  it("takes merges that are written as strings", function()
    local merges = EXPECTED.tokeniser.merges
    local strings = merges:gsub('%["(.-)","(.-)"%]', '"%1 %2"')
    local vocabulary = read(replaced(tokeniser_json "digits", merges, strings))
    assert.are_not.equal(merges, strings)
    assert.same(EXPECTED.tokeniser.cases.digits.ids[1], vocabulary:encode(texts[1]))
  end)

  it("refuses what it does not implement, with the cause", function()
    for _, case in ipairs {
      { '"type":"BPE"', '"type":"Unigram"', "the model is Unigram" },
      { '"byte_fallback":false', '"byte_fallback":true', "SentencePiece's byte_fallback" },
      { '"unk_token":null', '"unk_token":"<u>"', "unk_token is <u>" },
      { '"normalizer":null', '"normalizer":{"type":"NFC"}', "the normaliser NFC" },
      { '"lstrip":false', '"lstrip":true', "the token <s> has lstrip" },
      { '"type":"Split"', '"type":"Metaspace"', "the pre-tokeniser Metaspace" },
      { "{1,3}", "", "the only Split that is implemented is Llama 3's" },
      { '"pre_tokenizer"', '"other"', "the last pre-tokeniser is missing" },
      { '"TemplateProcessing"', '"BertProcessing"', "the post-processor BertProcessing" },
      { '],"pair"', ',{"SpecialToken":{"id":"<s>"}}],"pair"', "tokens after the text" },
      { '"decoder":{"type":"ByteLevel"', '"decoder":{"type":"Fuse"', "the decoder Fuse" },
      { '"merges":[', '"merges":["q q",', "merge 1, 'q q', is not two halves" },
      { '"vocab"', '"words"', "vocab is missing" },
    } do
      local ok, problem = pcall(read, replaced(tokeniser_json "llama3", case[1], case[2]))
      assert.is_false(ok)
      assert.matches(path "tokenizer.json: ", problem, 1, true)
      assert.matches(case[3], problem, 1, true)
    end
  end)
end)

describe("Llama's", function()
  local path = shell.scratch()
  before_each(function()
    gpu.use "cpu"
    write_folder(path(), "llama3")
  end)
  local function run(input, ...)
    local given = { ... }
    local line = table.concat(list(#given, function(i) return shell.quote(given[i]) end), " ")
    local command = ("cd / && %s --device cpu %s/examples/llama/main.lua %s"):format(shell.gputile, shell.root, line)
    return shell.run(command, input)
  end
  local function greedy(input, ...)
    local given = { path(), ... }
    return run(input, table.unpack(table.move({ "--top-k", "1", "--tokens", "5" }, 1, 4, #given + 1, given)))
  end
  local function text_of(ids) return decode(tokeniser.read(path "tokenizer.json"), ids) .. "\n" end

  -- The second back end of the specs compiles nothing, so that this is quick.
  it("bundle serves prompts of other lengths than it was recorded with", function()
    local function on_toy(setting, text)
      local form = "%s=%s GPUTILE_BUNDLE_ARCH=toy_1:132 GPUTILE_DEVICE=toy:0 LUA_CPATH='build/toy/?.so' \z
        ${LUA:-lua5.4} examples/llama/main.lua %s --dtype f32 --context 100 --top-k 1 --tokens 3 --continue %s"
      return shell.output(form:format(setting, path "llama.kernels", path(), shell.quote(text)))
    end
    on_toy("GPUTILE_RECORD", "~")
    for _, length in ipairs { 2, 17, 45, 90 } do
      local text = ("~^"):rep(length):sub(1, length)
      local wanted = run("", path(), "--top-k", "1", "--tokens", "3", "--continue", text)
      assert.equal(wanted, on_toy("GPUTILE_BUNDLE", text))
    end
  end)

  it("chat templates give the text of transformers", function()
    for _, case in ipairs(EXPECTED.templates) do
      shell.write(path "chat_template.jinja", case.source)
      local render = chat.template(path())
      assert.same(case.texts, { render(EXPECTED.messages), render { table.unpack(EXPECTED.messages, 2) } })
    end
  end)

  it("chat template may be in tokenizer_config.json, alone or among others", function()
    os.remove(path "chat_template.jinja")
    for _, json in ipairs { '"{{ 1 }}"', '[{"name": "rag", "template": ""}, {"name": "default", "template": "1"}]' } do
      shell.write(path "tokenizer_config.json", ('{"chat_template": %s}'):format(json))
      assert.equal("1", chat.template(path()) {})
    end
  end)

  it("chat templates are refused with the cause", function()
    for source, message in pairs {
      ["\n{% macro f() %}"] = "line 2: the statement 'macro' is not implemented",
      ["{% if 1 %}"] = "line 1: 'endif' is missing",
      ["{{ 2 * 3 }}"] = "line 1: expected '}}', and found '*'",
      ["{{ 1 < 2 < 3 }}"] = "line 1: expected '}}', and found '<'",
      ["{{ 'a }}"] = "line 1: a string is not closed",
      ["{{ 1"] = "line 1: a tag is not closed",
      ["{# 1"] = "line 1: a comment is not closed",
      ["{{ 1 | tojson }}"] = "the filter 'tojson' is not implemented",
      ["{{ range(3) }}"] = "the function 'range' is not implemented",
      ["{{ 'a' + 1 }}"] = "cannot add a and 1",
      ["{{ a.b }}"] = "an undefined value has no b",
      ["{% for a in [1] %}{{ loop.depth }}{% endfor %}"] = "loop.depth is not implemented",
    } do
      assert.same({ false, message }, { pcall(function() return parse_template(source) {} end) })
    end
  end)

  it("draws follow the softmax of the top k", function()
    local logits, counts, DRAWS = gpu.full(VOCABULARY, -1), {}, 1500
    logits[10], logits[200], logits[320] = 0, 2 * math.log(2), 2 * math.log(5)
    local fixed = { context = math.huge, read = function() return logits end, append = function() return logits end }
    gpu.seed(1)
    for _, id in ipairs(generated(fixed, { 0 }, { tokens = DRAWS, top_k = 3, temperature = 2 })) do
      counts[id] = (counts[id] or 0) + 1
    end
    assert.equal(DRAWS, counts[9] + counts[199] + counts[319])
    assert.near(1 / 8, counts[9] / DRAWS, 0.035)
    assert.near(2 / 8, counts[199] / DRAWS, 0.045)
  end)

  it("text ends with the context", function()
    local llama = model.new(weights.read(path(), "f32"), 12)
    assert.equal(4, #generated(llama, text_of_length(9), { tokens = math.maxinteger, top_k = 40, temperature = 1 }))
    assert.error_matches(function() llama:append(0) end, "the context is full")
  end)

  it("program gives the greedy replies of transformers to a message, to lines, and after a text", function()
    local first, second = text_of(EXPECTED.chat.replies[1]), text_of(EXPECTED.chat.replies[2])
    assert.same({ first, "", 0 }, { greedy("", "aaa 12", "--system", "the") })
    assert.same({ first .. second, "> > > > \n", 0 }, { greedy("aaa 12\n\nthe zebra\n", "--system", "the") })
    assert.same({ "the zebra" .. text_of(EXPECTED.chat.sequel), "", 0 }, { greedy("", "--continue", "the zebra") })
  end)

  it("program stops at an end token", function()
    local sequel = EXPECTED.chat.sequel
    shell.write(path "generation_config.json", ('{"eos_token_id": [7, %d]}'):format(sequel[3]))
    assert.equal("the zebra" .. text_of { sequel[1], sequel[2] }, (greedy("", "--continue", "the zebra")))
    assert.same(
      { [1] = true, [7] = true, [sequel[3]] = true },
      chat.stops(path(), tokeniser.read(path "tokenizer.json"))
    )
  end)

  it("program follows the seed", function()
    local function text(seed) return (run("", path(), "a", "--tokens", "9", "--seed", seed)) end
    assert.equal(text "1", text "1")
    assert.are_not.equal(text "1", text "2")
  end)

  local function refuses(message, ...)
    local out, err, status = run("", ...)
    assert.same({ "", 1 }, { out, status })
    assert.matches(message, err, 1, true)
    assert.matches("^llama: ", err)
    assert.not_matches("%.lua:", err)
  end

  it("program explains a wrong command line", function()
    refuses "usage:"
    refuses("there is no option '--topk'", path(), "a", "--topk", "1")
    refuses("--temperature cannot be '0'", path(), "--temperature", "0")
    refuses("--system needs a value", path(), "--system")
    refuses("--continue takes no message", path(), "a", "--continue", "b")
    refuses("not UTF-8, from byte 4", path(), "caf\xe9")
    refuses("--context is 601, and this model takes at most 600", path(), "a", "--context", "601")
    refuses("the text has 13 tokens, and the context holds 1 to 12", path(), ("x"):rep(10), "--context", "12")
  end)

  it("program names a missing or wrong file", function()
    local INDEX = "model.safetensors.index.json"
    for _, case in ipairs {
      { "config.json", "config.json': No such file" },
      { INDEX, "model.safetensors': No such file" },
      { "part2.safetensors", "part2.safetensors': No such file" },
      { "tokenizer.json", "tokenizer.json': No such file" },
      { "chat_template.jinja", "has no chat template" },
      { "chat_template.jinja", ": no system", "{{ bos_token }}", "{{ raise_exception('no system') }}" },
      { "config.json", "model_type is qwen2, not llama", '"llama"', '"qwen2"' },
      { "config.json", "hidden_act is gelu", "{", '{"hidden_act":"gelu",' },
      { "config.json", "attention_bias is true", "{", '{"attention_bias":true,' },
      { "config.json", "quantised weights", "{", '{"quantization_config":{},' },
      { "config.json", "num_key_value_heads does not divide", "{", '{"num_key_value_heads":3,' },
      { "config.json", "hidden_size is missing", "hidden_size", "width" },
      { "config.json", "the rope scaling is yarn", '"llama3"', '"yarn"' },
      { "config.json", "low_freq_factor is missing", "low_freq", "low" },
      { "config.json", "has no tensor model.layers.2.input_layernorm.weight", 'layers":2', 'layers":3' },
      { "config.json", "has no use for: model.layers.1.", 'layers":2', 'layers":1' },
      { "config.json", "q_proj.weight is 32 x 24, but config.json makes it 24 x 24", "head_dim", "other" },
      { INDEX, "has no weight_map", "weight_map", "map" },
      { INDEX, "shard 'part1.safetensors': it has no tensor 'model.layers.", "part2", "part1" },
      { "tokenizer.json", "the text has token 320, and this model knows only 320", '"id":0', '"id":320' },
    } do
      local file = path(case[1])
      local good = shell.read(file)
      os.remove(file)
      if case[3] then shell.write(file, replaced(good, case[3], case[4])) end
      refuses(case[2], path(), "a")
      shell.write(file, good)
    end
  end)
end)

describe("Llama with real weights", function()
  it("gives the ids and greedy tokens of transformers", function()
    local folder = os.getenv "LLAMA_MODEL"
    if not folder then return pending "LLAMA_MODEL does not name the folder of SmolLM2-135M-Instruct" end
    gpu.use "cpu"
    local llama, render = model.new(weights.read(folder, "f32"), 256), chat.template(folder)
    local vocabulary = tokeniser.read(folder .. "/tokenizer.json")
    for _, case in ipairs(EXPECTED.real) do
      local text = render { { role = "user", content = case.prompt } }
      assert.same(case.ids, vocabulary:encode(text))
      assert.equal(text, decode(vocabulary, case.ids))
      assert.same(case.greedy, generated(llama, case.ids, { tokens = 32, top_k = 1, temperature = 1 }))
    end
  end)
end)
