local gpu = require "gpu"
local list = require("arrays.plain").list
local shell = require "cli.shell"
local sum = require("arrays.plain").total
local support = require "support"

package.path = "examples/?.lua;" .. package.path
local model = require "gpt2.model"
local tokeniser = require "gpt2.tokeniser"

local LAYERS, HEADS, WIDTH, CONTEXT = 2, 2, 32, 300
local MERGES = { "Ġ t", "h e", "Ġt he", "Ã ©", "a a", "' s" } -- their ids follow the 256 bytes'
local END_OF_TEXT = 256 + #MERGES
local VOCABULARY = END_OF_TEXT + 1
local CONFIG = ('{"model_type": "gpt2", "activation_function": "gelu_new", "n_inner": null, "n_layer": %d, \z
  "n_head": %d, "n_embd": %d, "n_positions": %d, "vocab_size": %d}'):format(
  LAYERS,
  HEADS,
  WIDTH,
  CONTEXT,
  VOCABULARY
)

local function vocabulary_json()
  local members = {}
  for byte = 0, 255 do
    local code = byte <= 32 and byte + 256 or byte >= 127 and byte <= 160 and byte + 162 or byte == 173 and 323 or byte
    members[byte + 1] = ('"\\u%04x": %d'):format(code, byte)
  end
  for i, merge in ipairs(MERGES) do
    members[256 + i] = ('"%s": %d'):format(merge:gsub(" ", ""), 255 + i)
  end
  return ('{%s, "<|endoftext|>": %d}'):format(table.concat(members, ", "), END_OF_TEXT)
end

-- Writes a tiny model's folder, and returns its weights as Lua tables. bf16 holds them exactly.
local function write_folder(folder)
  math.randomseed(7)
  local weights, tensors = {}, {}
  local function numbers(centre, count, ...)
    local values = {}
    for i = 1, count do
      values[i] = ... and numbers(centre, ...) or centre + math.random(-32, 32) / 128
    end
    return values
  end
  local function add(name, ...)
    weights[name] = numbers(...)
    tensors["transformer." .. name] = gpu.array(weights[name], { device = "cpu" })
  end
  local function affine(name, inputs, outputs)
    add(name .. ".weight", outputs and 0 or 1, inputs, outputs)
    add(name .. ".bias", 0, outputs or inputs)
  end
  add("wte.weight", 0, VOCABULARY, WIDTH)
  add("wpe.weight", 0, CONTEXT, WIDTH)
  affine("ln_f", WIDTH)
  for i = 0, LAYERS - 1 do
    affine("h." .. i .. ".ln_1", WIDTH)
    affine("h." .. i .. ".attn.c_attn", WIDTH, 3 * WIDTH)
    affine("h." .. i .. ".attn.c_proj", WIDTH, WIDTH)
    affine("h." .. i .. ".ln_2", WIDTH)
    affine("h." .. i .. ".mlp.c_fc", WIDTH, 4 * WIDTH)
    affine("h." .. i .. ".mlp.c_proj", 4 * WIDTH, WIDTH)
  end
  gpu.write(folder .. "/model.safetensors", tensors)
  shell.write(folder .. "/config.json", CONFIG)
  shell.write(folder .. "/vocab.json", vocabulary_json())
  shell.write(folder .. "/merges.txt", "\u{feff}#version: 0.2\n" .. table.concat(MERGES, "\n") .. "\n")
  return weights
end

local function argmax(values)
  local best = 1
  for i, value in ipairs(values) do
    if value > values[best] then best = i end
  end
  return best
end

-- GPT-2 in plain Lua: a function that takes in ids, and returns the logits after the last.
local function reference(w)
  local function add(a, b)
    return list(#a, function(i) return a[i] + b[i] end)
  end
  local function norm(name, x)
    local mean = sum(#x, function(i) return x[i] end) / #x
    local spread = math.sqrt(sum(#x, function(i) return (x[i] - mean) ^ 2 end) / #x + 1e-5)
    return add(list(#x, function(i) return (x[i] - mean) / spread * w[name .. ".weight"][i] end), w[name .. ".bias"])
  end
  local function linear(name, x)
    local matrix, y = w[name .. ".weight"], { table.unpack(w[name .. ".bias"]) }
    for i, row in ipairs(matrix) do
      for j = 1, #y do
        y[j] = y[j] + x[i] * row[j]
      end
    end
    return y
  end
  local function attend(rows)
    local D, query, out = WIDTH // HEADS, rows[#rows], {}
    for at = 0, WIDTH - 1, D do
      local p = list(#rows, function(t)
        return math.exp(sum(D, function(d) return query[at + d] * rows[t][WIDTH + at + d] end) / math.sqrt(D))
      end)
      local total = sum(#p, function(t) return p[t] end)
      for d = at + 1, at + D do
        out[d] = sum(#p, function(t) return p[t] * rows[t][2 * WIDTH + d] end) / total
      end
    end
    return out
  end
  local function gelu(x) return x - x / (math.exp(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x ^ 3)) + 1) end

  local seen = list(LAYERS, function() return {} end)
  return function(ids)
    local x
    for _, id in ipairs(ids) do
      x = add(w["wte.weight"][id + 1], w["wpe.weight"][#seen[1] + 1])
      for i, rows in ipairs(seen) do
        local h = "h." .. i - 1
        rows[#rows + 1] = linear(h .. ".attn.c_attn", norm(h .. ".ln_1", x))
        x = add(x, linear(h .. ".attn.c_proj", attend(rows)))
        local wide = linear(h .. ".mlp.c_fc", norm(h .. ".ln_2", x))
        x = add(x, linear(h .. ".mlp.c_proj", list(#wide, function(j) return gelu(wide[j]) end)))
      end
    end
    x = norm("ln_f", x)
    return list(VOCABULARY, function(id)
      return sum(WIDTH, function(i) return x[i] * w["wte.weight"][id][i] end)
    end)
  end
end

local function generate(gpt2, prompt, options)
  local ids = {}
  gpt2:read(prompt)
  for id in gpt2:generate(options) do
    ids[#ids + 1] = id
  end
  return ids
end

support.each_device("GPT-2", function(device)
  local path, weights = shell.scratch(), nil
  lazy_setup(function() weights = write_folder(path()) end)

  -- The prompt is ragged for every tile, and the steps cross from one tile of keys to two.
  for dtype, tolerance in pairs { bf16 = 0.04, f32 = not support.standin and 1e-4 or nil } do
    it("gives plain Lua's logits in " .. dtype, function()
      local gpt2, logits_after = model.load(path(), dtype), reference(weights)
      local news = list(255, function(i) return i * i % VOCABULARY end)
      gpt2:read(news)
      local count = 0
      for id in gpt2:generate { tokens = 4, top_k = 3, temperature = 1, seed = 1 } do
        local got, want, better = gpt2.logits:totable()[1], logits_after(news), 0
        for i = 1, VOCABULARY do
          assert.near(want[i], got[i], tolerance)
          if got[i] > got[id + 1] then better = better + 1 end
        end
        assert.is_true(better < 3)
        news, count = { id }, count + 1
      end
      assert.same({ device, 4 }, { gpt2.logits.device, count })
    end)
  end
end)

describe("GPT-2's", function()
  local path, weights = shell.scratch(), nil
  before_each(function()
    gpu.use "cpu"
    weights = write_folder(path())
  end)
  local function run(...)
    local given = { ... }
    local words = table.concat(list(#given, function(i) return shell.quote(given[i]) end), " ")
    return shell.run(("cd / && %s --device cpu %s/examples/gpt2/main.lua %s"):format(shell.gputile, shell.root, words))
  end

  it("tokeniser cuts words by Unicode's classes", function()
    for _, cut in ipairs {
      "I|'ll| say| THEY|'|RE| dogs|'.'|s| '|s",
      "crème| brûlée| 日本語|、|e|\u{301}| ½|x|²3| 🍕🎉!|ok",
      "a|  | b|\t|\t|c|\n| d|\u{a0}|e| |\u{2003}|f| \n ",
    } do
      local text = cut:gsub("|", "")
      assert.equal(cut, table.concat(tokeniser.split(text), "|"))
    end
  end)

  it("tokeniser merges by rank, and decodes to the same bytes", function()
    local vocabulary, text = tokeniser.load(path()), "he's the<|endoftext|>aaaé t\0🍕"
    local ids = vocabulary:encode(text)
    assert.same({ 257, 261, 258, END_OF_TEXT, 260, 97, 259, 256, 0, 0xF0, 0x9F, 0x8D, 0x95 }, ids)
    assert.equal(text, table.concat(list(#ids, function(i) return vocabulary:decode(ids[i]) end)))
  end)

  it("draws follow the softmax of the top k", function()
    local gpt2, counts, DRAWS = model.load(path(), "f32"), {}, 1500
    gpt2.logits:fill(-1)
    gpt2.logits[1][10], gpt2.logits[1][200], gpt2.logits[1][263] = 0, 2 * math.log(2), 2 * math.log(5)
    for i = 1, DRAWS do
      gpt2.length:fill(i % 100)
      gpt2:draw { top_k = 3, temperature = 2, seed = i // 100 }
      local id = gpt2.ids[i % 100 + 1]
      counts[id] = (counts[id] or 0) + 1
    end
    assert.equal(DRAWS, counts[9] + counts[199] + counts[262])
    assert.near(1 / 8, counts[9] / DRAWS, 0.035)
    assert.near(2 / 8, counts[199] / DRAWS, 0.045)
  end)

  it("text follows the seed, and ends with the context", function()
    local gpt2, prompt = model.load(path(), "f32"), list(CONTEXT - 9, function(i) return i % 7 end)
    local function text(seed)
      return generate(gpt2, prompt, { tokens = math.maxinteger, top_k = 40, temperature = 1, seed = seed })
    end
    assert.equal(10, #text(1))
    assert.same(text(1), text(1))
    assert.are_not.same(text(1), text(2))
  end)

  it("program prints the prompt and its greedy sequel", function()
    local vocabulary, logits_after, want = tokeniser.load(path()), reference(weights), "é the"
    local news = { 259, 258 }
    for _ = 1, 6 do
      news = { argmax(logits_after(news)) - 1 }
      want = want .. vocabulary:decode(news[1])
    end
    assert.same({ want .. "\n", "", 0 }, { run(path(), "é the", "--top-k", "1", "--tokens", "6") })
  end)

  local function refuses(message, ...)
    local out, err, status = run(...)
    assert.same({ "", 1 }, { out, status })
    assert.matches(message, err, 1, true)
    assert.matches("^gpt2: ", err)
    assert.not_matches("%.lua:", err)
  end

  it("program explains a wrong command line", function()
    refuses("usage:", path())
    refuses("there is no option '--topk'", path(), "a", "--topk", "1")
    refuses("--temperature cannot be '0'", path(), "a", "--temperature", "0")
    refuses("--tokens cannot be ''", path(), "a", "--tokens")
    refuses("not UTF-8, from byte 4", path(), "caf\xe9")
    refuses("the prompt has 301 tokens, and this model takes 1 to 300", path(), ("x"):rep(301))
  end)

  it("program names a missing or wrong file", function()
    for _, case in ipairs {
      { "config.json", nil, "config.json': No such file" },
      { "model.safetensors", nil, "model.safetensors': No such file" },
      { "vocab.json", nil, "vocab.json': No such file" },
      { "merges.txt", nil, "merges.txt: No such file" },
      { "config.json", CONFIG:sub(1, -2), "not valid JSON" },
      { "config.json", CONFIG:gsub("gpt2", "bert"), "model_type is bert, not gpt2" },
      { "config.json", CONFIG:gsub("gelu_new", "relu"), "activation_function is relu" },
      { "config.json", CONFIG:gsub("n_head", "heads"), "n_head is missing" },
      { "config.json", CONFIG:gsub('layer": 2', 'layer": 3'), "has no tensor h.2.ln_1.weight" },
      { "config.json", CONFIG:gsub('layer": 2', 'layer": 1'), "has more layers than the 1 of config.json" },
      { "config.json", CONFIG:gsub("300", "200"), "wpe.weight is 300 x 32, but config.json makes it 200 x 32" },
      { "model.safetensors", shell.read(path "model.safetensors"):sub(1, -9), "it is truncated" },
      { "model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer" },
      { "model.safetensors", '{"wte.weight": 1, "h.0.ln_1.weight": 1}', "has no tensor" },
      { "vocab.json", CONFIG, "vocab.json is not GPT-2's" },
      { "merges.txt", "h e\nx y\n", "merges.txt:2: these are not two halves" },
      { "merges.txt", "", "has no merges" },
    } do
      local file = path(case[1])
      local good = shell.read(file)
      os.remove(file)
      if case[2] then shell.write(file, case[2]) end
      refuses(case[3], path(), "a")
      shell.write(file, good)
    end
  end)
end)

describe("GPT-2 with real weights", function()
  local folders = os.getenv "GPT2_MODELS"
  for _, name in ipairs { "distilgpt2", "gpt2" } do
    it(name .. " gives the ids and greedy tokens of transformers", function()
      if not folders then return pending "GPT2_MODELS does not name a folder that holds gpt2 and distilgpt2" end
      gpu.use "cpu"
      local gpt2, vocabulary = model.load(folders .. "/" .. name, "f32"), tokeniser.load(folders .. "/" .. name)
      for _, case in ipairs(gpu.read("tests/examples/gpt2_expected.json")[name]) do
        assert.same(case.ids, vocabulary:encode(case.prompt))
        assert.same(case.greedy, generate(gpt2, case.ids, { tokens = 32, top_k = 1, temperature = 1, seed = 0 }))
        assert.equal(case.prompt, table.concat(list(#case.ids, function(i) return vocabulary:decode(case.ids[i]) end)))
      end
    end)
  end
end)
