local gpu = require "gpu"
local launch = require "distributed.launch"
local shell = require "cli.shell"

package.path = "examples/?.lua;" .. package.path
local folder = require "train.folder"
local model = require "train.model"

local EXPECTED = gpu.read "tests/examples/train_expected.json" -- by make_train_expected.py, from PyTorch
local CONFIG = '{"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": 16, "vocab_size": 257}'

local function write_start(path)
  folder.create(path, { size = "tiny" })
  local weights = model.new(gpu.read(shell.write(path .. "/config.json", CONFIG)))
  for name, weight in pairs(weights) do
    local values, phase = {}, 0
    for character in name:gmatch "." do
      phase = phase + character:byte()
    end
    for i = 1, weight.size do
      values[i] = (name:find "ln_.%.weight" and 1 or 0) + 0.1 * math.sin(i * i + phase)
    end
    weight:reshape(-1):copy(values)
  end
  folder.export(path, weights)
end

describe("examples/train", function()
  local path = shell.scratch()
  lazy_setup(function()
    gpu.use "cpu"
    write_start(path "start")
    local sentences = {}
    for n = 1, 40 do
      sentences[n] = ("%d and %d make %d. "):format(n, n, 2 * n)
    end
    shell.write(path "text", table.concat(sentences))
  end)

  local function arguments(out, options)
    return ("examples/train/main.lua %s %s %s"):format(path "text", path(out), options)
  end
  local function as_pytorch(out, batch)
    return arguments(
      out,
      ("--from %s --steps 20 --every 8 --lr 0.01 --dtype f32 --batch %d"):format(path "start", batch)
    )
  end
  local function check_losses(out, count)
    local losses = gpu.read(path(out .. "/checkpoint.safetensors")).losses:totable()
    assert.equal(count, #losses)
    for step, loss in ipairs(losses) do
      assert.near(EXPECTED[step], loss, 1e-3)
    end
  end

  it("has PyTorch's losses, also when it is killed and resumed", function()
    local dies = "local write, n = gpu.write, 0 \z
      function gpu.write(...) n = n + 1 if n == 3 then os.execute 'kill -9 $PPID' end write(...) end"
    shell.run(("%s -e %s %s"):format(shell.gputile, shell.quote(dies), as_pytorch("one", 4)))
    check_losses("one", 8)
    local plot, progress, status = shell.run(shell.gputile .. " " .. as_pytorch("one", 4))
    assert.equal(0, status, progress)
    assert.matches("^\rstep 9 of 20, loss", progress)
    assert.matches("Loss.*step", plot)
    check_losses("one", 20)
  end)

  it("has those losses with half the batch on each of two ranks", function()
    if launch.obstacle then return pending(launch.obstacle) end
    shell.output(launch.command(2, "--device cpu " .. as_pytorch("two", 2)))
    check_losses("two", 20)
  end)

  it("learns from random weights, and leaves a folder that examples/gpt2 loads", function()
    shell.output(shell.gputile .. " " .. arguments("new", "--steps 100 --batch 4 --length 24"))
    local command = "%s examples/gpt2/main.lua %s '12 and 12 m' --tokens 4 --top-k 1"
    assert.equal("12 and 12 make \n", shell.output(command:format(shell.gputile, path "new")))
  end)

  it("refuses mistakes in a line", function()
    for words, given in pairs {
      ["--steps cannot be '0'"] = arguments("bad", "--steps 0"),
      ["holds a model and no checkpoint"] = arguments("start", ""),
      ["cannot read " .. path "none"] = arguments("bad", "--from " .. path "none"),
      ["has 5 tokens, and a row takes 65"] = ("examples/train/main.lua %s %s"):format(
        shell.write(path "short", "short"),
        path "bad"
      ),
    } do
      local _, message, status = shell.run(shell.gputile .. " " .. given)
      assert.truthy(message:match("^train: [^\n]*"):find(words, 1, true), message)
      assert.equal(1, status)
    end
  end)
end)
