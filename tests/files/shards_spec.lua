local gpu = require "gpu"
local refuses = require "files.refuses"
local shell = require "cli.shell"

local MODEL = "tests/files/fixtures/model.safetensors"

describe("metadata", function()
  local path = shell.scratch()

  it("is the second result for a .safetensors file that has any", function()
    assert.same({ format = "pt" }, select(2, gpu.read(MODEL)))
    assert.equal(1, select("#", gpu.read "tests/files/fixtures/dtypes.safetensors"))
    assert.equal(1, select("#", gpu.read "tests/files/fixtures/f32.npy"))
  end)

  it("goes along when all the results are passed to gpu.write", function()
    gpu.write(path "copy.safetensors", gpu.read(MODEL))
    assert.equal(shell.read(MODEL), shell.read(path "copy.safetensors"))
  end)
end)

describe("an index of shards", function()
  local path = shell.scratch()
  local function index(places, name)
    local text = ('{"metadata": {"total_size": 24}, "weight_map": %s}'):format(places)
    return shell.write(path(name or "model.safetensors.index.json"), text)
  end
  local BOTH = '{"a": "1.safetensors", "ids": "2.safetensors", "b": "2.safetensors"}'

  before_each(function()
    gpu.write(path "1.safetensors", { a = gpu.array { 1.5, 2 }, b = gpu.array { -1.0 }, spare = gpu.zeros(1) })
    gpu.write(path "2.safetensors", { b = gpu.array { 3.0, 4 }, ids = gpu.array({ 7 }, "i64") })
  end)

  for _, device in ipairs(gpu.devices()) do
    it("gives each tensor from the shard that it names on " .. device.id, function()
      local tensors, metadata = gpu.read(index(BOTH), { device = device.id, dtype = "bf16" })
      local found = {}
      for name, tensor in pairs(tensors) do
        found[name] = { tensor.dtype, tensor:totable() }
        assert.equal(device.id, tensor.device)
      end
      assert.same({ a = { "bf16", { 1.5, 2 } }, b = { "bf16", { 3, 4 } }, ids = { "i64", { 7 } } }, found)
      assert.same({ total_size = 24 }, metadata)
    end)
  end

  it("is known by its name, and is JSON on request", function()
    assert.equal(7, gpu.read(index(BOTH, "unet.safetensors.index.fp16.json")).ids[1])
    assert.equal("1.safetensors", gpu.read(index(BOTH, "pytorch_model.bin.index.json")).weight_map.a)
    assert.equal("1.safetensors", gpu.read(index(BOTH), { format = "json" }).weight_map.a)
    local code = "print(gpu.read('model.safetensors.index.json').ids[1])"
    assert.equal("7\n", shell.output(("cd %s && %s --device cpu -e %q"):format(path(), shell.gputile, code)))
  end)

  it("names the shard that is wrong", function()
    refuses("read", "shard '3.safetensors': No such file", index '{"a": "3.safetensors"}')
    refuses("read", "shard '2.safetensors': it has no tensor 'a'", index '{"a": "2.safetensors"}')
    shell.write(path "2.safetensors", shell.read(path "2.safetensors"):sub(1, -2))
    refuses("read", "shard '2.safetensors': it is truncated", index(BOTH))
    shell.write(path "2.safetensors", "version https://git-lfs.example/spec/v1\n")
    refuses("read", "shard '2.safetensors': it is a Git LFS pointer", index(BOTH))
    refuses("read", "not a .safetensors file", index '{"a": "model.safetensors.index.json"}')
  end)

  it("must name files in its own folder", function()
    for _, shard in ipairs { path "1.safetensors", "../1.safetensors", "x/../../1.safetensors", "a\\u0000" } do
      refuses("read", "is not a file in its own folder", index(('{"a": "%s"}'):format(shard)))
    end
    refuses("read", "it has no weight_map", index "null")
    refuses("read", "must give a file for each name", index '{"a": 1}')
    refuses("read", "must give a file for each name", index '["1.safetensors"]')
  end)
end)
