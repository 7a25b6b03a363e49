local gpu = require "gpu"
local plain = require "arrays.plain"
local shell = require "cli.shell"
local support = require "support"

package.path = "examples/?.lua;" .. package.path
local new_model = require "resnet.model"
local prepare = require "resnet.pixels"

local EXPECTED = gpu.read "tests/examples/resnet_expected.json" -- make_resnet_expected.py writes it
local PHOTO = "examples/rocket.jpg"

-- A folder with the weights that make_resnet_expected.py gave a tiny model.
local function write_folder(folder, name)
  local tensors, state = {}, 1
  for _, entry in ipairs(EXPECTED.models[name].tensors) do
    local is_factor = entry[1]:find "normalization.weight$" or entry[1]:find "running_var$"
    tensors[entry[1]] = plain.array({ table.unpack(entry, 2) }, "f32", function()
      state = state * 48271 % 2147483647
      return (is_factor and 1 or 0) + (state % 65 - 32) / 128
    end)
  end
  gpu.write(folder .. "/model.safetensors", tensors)
  shell.write(folder .. "/config.json", EXPECTED.models[name].config)
  shell.write(folder .. "/preprocessor_config.json", EXPECTED.preprocessor)
end

-- A pixel that rounds the other way than Pillow's moves a logit by up to about a thousandth.
local function check_logits(want, folder)
  local pixels = prepare(gpu.read(PHOTO, { dtype = "f32" }), gpu.read(folder .. "/preprocessor_config.json"))
  local model = new_model(gpu.read(folder .. "/config.json"), gpu.read(folder .. "/model.safetensors"), "f32")
  assert.is_true(gpu.allclose(model(pixels:unsqueeze(1))[1], gpu.array(want), { atol = 5e-3, rtol = 0 }))
end

support.each_device("ResNet", function()
  local path = shell.scratch()

  for _, name in ipairs(support.standin and {} or { "bottleneck", "basic" }) do
    it(("gives the logits of transformers, with %s blocks"):format(name), function()
      write_folder(path(), name)
      check_logits(EXPECTED.models[name].logits, path())
    end)
  end
end)

describe("ResNet's program", function()
  local path = shell.scratch()
  local function run(folder, photo)
    return shell.run(("%s examples/resnet/main.lua %s %s"):format(shell.gputile, shell.quote(folder), photo or ""))
  end

  it("lists the likeliest classes", function()
    write_folder(path(), "basic")
    local logits, order, total, lines = EXPECTED.models.basic.logits, {}, 0, {}
    for i, logit in ipairs(logits) do
      order[i], total = i, total + math.exp(logit)
    end
    table.sort(order, function(i, j) return logits[i] > logits[j] end)
    for chance, label in run(path(), PHOTO):gmatch "(%S+)%%  (%a)\n" do
      lines[#lines + 1] = label
      assert.equal(("abcdef"):sub(order[#lines], order[#lines]), label)
      assert.near(100 * math.exp(logits[order[#lines]]) / total, tonumber(chance), 0.2)
    end
    assert.equal(5, #lines)
  end)

  it("takes a photograph in grey, or with alpha", function()
    write_folder(path(), "basic")
    local grey = gpu.read(PHOTO):slice(3, 2, 2)
    gpu.write(path "grey.png", grey)
    gpu.write(path "alpha.png", gpu.cat({ grey, grey, grey, grey }, 3))
    assert.same({ run(path(), path "grey.png"), "", 0 }, { run(path(), path "alpha.png") })
  end)

  it("explains a wrong command line or folder", function()
    assert.matches("^resnet: usage", (select(2, run(path()))))
    assert.matches("^resnet: cannot read .*No such file", (select(2, run(path "none", PHOTO))))
    write_folder(path(), "basic")
    shell.write(path "config.json", EXPECTED.models.bottleneck.config)
    assert.matches("^resnet: the model has no tensor", (select(2, run(path(), PHOTO))))
  end)
end)

describe("ResNet with real weights", function()
  it("gives the logits of transformers", function()
    local folder = os.getenv "RESNET_MODEL"
    if not folder then return pending "RESNET_MODEL does not name the folder of microsoft/resnet-50" end
    gpu.use "cpu"
    check_logits(EXPECTED.real, folder)
  end)
end)
