local gpu = require "gpu"
local shell = require "cli.shell"
local support = require "support"

local FIXTURES = "tests/files/fixtures/"
local NUMPY_DTYPES = "bool i8 i16 i32 i64 u8 u16 u32 u64 f16 f32 f64"
local CPU = { device = "cpu" }

-- As in make_fixtures.py.
local function ramp(dtype)
  if dtype == "bool" then return { { false, true, false }, { true, false, true } } end
  return dtype:find "^u" and { { 0, 1, 2 }, { 3, 4, 5 } } or { { -2, -1, 0 }, { 1, 2, 3 } }
end

local function check_ramp(dtype, array) assert.same({ dtype, ramp(dtype) }, { array.dtype, array:totable() }) end

local function read(name) return gpu.read(FIXTURES .. name, CPU) end

describe(".npy", function()
  local path = shell.scratch()

  it("reads every dtype, byte order and version", function()
    for dtype in NUMPY_DTYPES:gmatch "%S+" do
      check_ramp(dtype, read(dtype .. ".npy"))
    end
    local others = { i16_big = "i16", f32_big = "f32", f64_big = "f64", version2 = "f32", version3 = "f32" }
    for name, dtype in pairs(others) do
      check_ramp(dtype, read(name .. ".npy"))
    end
  end)

  it("reads Fortran order, rank 0 and no elements", function()
    local fortran = read "fortran.npy"
    assert.same({ 2, 3, 4 }, fortran.shape)
    assert.same(gpu.arange(0, 23, 1, CPU):totable(), fortran:reshape(24):totable())
    assert.same({ {}, string.pack("d", 2.5) }, { read("scalar.npy").shape, read("scalar.npy"):tobytes() })
    assert.same({ 2, 0, 3 }, read("empty.npy").shape)
  end)

  it("reads other writers' headers, and the first of several arrays", function()
    local header = '{"shape":(2L,),"fortran_order":False,"descr":"=i2"}\n'
    local file = "\x93NUMPY\1\0" .. string.pack("<s2i2i2", header, -7, 300)
    assert.same({ -7, 300 }, gpu.read(shell.write(path "a.npy", file .. file), CPU):totable())
  end)

  it("writes the bytes that NumPy does", function()
    for name in (NUMPY_DTYPES .. " scalar vector empty"):gmatch "%S+" do
      gpu.write(path "a.npy", read(name .. ".npy"))
      assert.equal(shell.read(FIXTURES .. name .. ".npy"), shell.read(path "a.npy"))
    end
  end)

  it("is not tied to its file", function()
    local array = gpu.read(shell.write(path "a.npy", shell.read(FIXTURES .. "f32.npy")), CPU)
    shell.write(path "a.npy", "")
    check_ramp("f32", array)
  end)
end)

describe(".safetensors", function()
  local path = shell.scratch()

  it("reads and writes every dtype", function()
    gpu.write(path "a.safetensors", read "dtypes.safetensors")
    for _, tensors in ipairs { read "dtypes.safetensors", gpu.read(path "a.safetensors", CPU) } do
      for dtype in (NUMPY_DTYPES .. " bf16 f8e4m3 f8e5m2"):gmatch "%S+" do
        check_ramp(dtype, tensors[dtype])
      end
    end
  end)

  it("reads odd names, scalars and empty tensors, and writes the bytes that the library does", function()
    local model = read "model.safetensors"
    check_ramp("f32", model['h.0/"é"'])
    assert.same({ {}, { 0, 3 } }, { model.scale.shape, model.none.shape })
    assert.is_nil(model.__metadata__)
    gpu.write(path "a.safetensors", model, { metadata = { format = "pt" } })
    assert.equal(shell.read(FIXTURES .. "model.safetensors"), shell.read(path "a.safetensors"))
    gpu.write(path "a.safetensors", {})
    assert.same({}, gpu.read(path "a.safetensors"))
  end)

  it("reads tensors that are not aligned", function()
    local header = '{"x":{"dtype":"F64","shape":[1],"data_offsets":[0,8]}}'
    for padding = 0, 7 do
      shell.write(path "a.safetensors", string.pack("<s8d", header .. (" "):rep(padding), 0.1))
      assert.equal(0.1, gpu.read(path "a.safetensors", CPU).x[1])
    end
  end)

  it("changes the dtype of floats alone", function()
    local model = gpu.read(FIXTURES .. "model.safetensors", { device = "cpu", dtype = "bf16" })
    check_ramp("bf16", model['h.0/"é"'])
    check_ramp("i64", model.ids)
  end)

  it("maps the file for as long as a tensor lives, and never changes it", function()
    local file, bytes = path "mapped.safetensors", shell.read(FIXTURES .. "dtypes.safetensors")
    local function mapped() return shell.read("/proc/self/maps"):find(file, 1, true) ~= nil end
    local kept = gpu.read(shell.write(file, bytes), CPU).f32
    collectgarbage()
    kept[1][1] = 9
    assert.equal(bytes, shell.read(file))
    gpu.write(file, { other = gpu.array({ 1 }, CPU) })
    assert.same({ { 9, -1, 0 }, { 1, 2, 3 } }, kept:totable())
    assert.is_true(mapped())
    kept:free()
    collectgarbage()
    collectgarbage()
    assert.is_false(mapped())
  end)
end)

support.each_device("array files", function(device)
  local path = shell.scratch()

  it("are read onto the device, and written from a view", function()
    local array = gpu.read(FIXTURES .. "f32.npy")
    gpu.write(path "a.npy", array:transpose())
    gpu.write(path "a.safetensors", { x = array:transpose() })
    for _, back in ipairs { gpu.read(path "a.npy"), gpu.read(path "a.safetensors").x } do
      assert.same({ device, { { -2, 1 }, { -1, 2 }, { 0, 3 } } }, { back.device, back:totable() })
    end
  end)
end)

describe("a .json file", function()
  local path = shell.scratch()

  it("reads as a table", function()
    local value = gpu.read(shell.write(path "a.json", '\n {"n": 3, "list": [0.5, null, true, "\\u00e9"], "none": {}}'))
    assert.same({ n = 3, list = { 0.5, false, true, "é" }, none = {} }, value)
    assert.equal("integer", math.type(value.n))
  end)

  it("may have a byte order mark, leading spaces, and integers past 64 bits", function()
    for _, start in ipairs { "\u{feff}", (" "):rep(40) } do
      local file = shell.write(path "b.json", start .. "[1000000000000000019884624838656, -9007199254740991]")
      assert.same({ 1e30, 1 - (1 << 53) }, gpu.read(file))
    end
  end)
end)
