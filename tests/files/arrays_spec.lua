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

  it("is not tied to its file", function()
    local bytes = shell.read(FIXTURES .. "dtypes.safetensors")
    local tensors = gpu.read(shell.write(path "a.safetensors", bytes), CPU)
    tensors.f64[1][1] = 9
    assert.equal(bytes, shell.read(path "a.safetensors"))
    for _, new in ipairs { ("\xff"):rep(#bytes), "" } do
      shell.write(path "a.safetensors", new)
      check_ramp("f32", tensors.f32)
    end
  end)

  local W = string.pack("<ff", 1.5, -2)
  local function entry(name, dtype, shape, first, after)
    return ('"%s":{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]}'):format(name, dtype, shape, first, after)
  end
  local function checkpoint(data, ...)
    return shell.write(path "b.safetensors", string.pack("<s8", "{" .. table.concat({ ... }, ",") .. "}") .. data)
  end

  it("reads metadata of any kind, and entries in any order", function()
    for _, metadata in ipairs { "{}", "null", '{"format":"mlx"}' } do
      local file = checkpoint(
        "\2" .. W,
        entry("none", "BF16", "0", 9, 9),
        entry("w", "F32", "2", 1, 9),
        entry("flag", "BOOL", "", 0, 1),
        '"__metadata__":' .. metadata
      )
      local tensors = gpu.read(file, CPU)
      assert.same({ { 1.5, -2 }, "\1", { 0 } }, { tensors.w:totable(), tensors.flag:tobytes(), tensors.none.shape })
    end
  end)

  it("gives the bytes of a tensor whose dtype arrays lack, and the others as usual", function()
    for _, case in ipairs {
      { "F8_E8M0", "2,1", "\127\128", { 2, 1 } },
      { "F4", "2,4", "\1\2\3\255", { 2, 2 } },
      { "F4", "2,3", "\1\2\3", { 3 } },
      { "Q64", "1", W, { 8 } },
      { "Q64", "", W, { 8 } },
      { "F4", "0,4", "", { 0 } },
    } do
      local dtype, shape, bytes, expected = table.unpack(case)
      local whole = ("<ff"):pack(1, -2)
      local file = checkpoint(whole .. bytes, entry("w", "F32", "2", 0, 8), entry("odd", dtype, shape, 8, 8 + #bytes))
      for _, wanted in ipairs { "f32", "bf16", "i8" } do
        local tensors = gpu.read(file, { device = "cpu", dtype = wanted })
        assert.same({ "u8", expected, bytes }, { tensors.odd.dtype, tensors.odd.shape, tensors.odd:tobytes() })
        assert.same({ wanted, { 1, -2 } }, { tensors.w.dtype, tensors.w:totable() })
      end
    end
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

  -- Each of these takes several pieces, and the last has rows that are longer than a piece.
  it("are read whole when they are large, in any order and dtype", function()
    local count, cycle = 600006, {}
    for i = 1, 251 do
      cycle[i] = string.pack(">i8", i - 1)
    end
    local data = table.concat(cycle):rep(count // 251 + 1):sub(1, 8 * count)
    for _, case in ipairs { { 3, "False", "i64" }, { 6, "True", "i16" }, { 2, "True", "f32" } } do
      local columns, order, dtype = table.unpack(case)
      local rows = count // columns
      local header = ("{'descr': '>i8', 'fortran_order': %s, 'shape': (%d, %d)}"):format(order, rows, columns)
      shell.write(path "a.npy", "\x93NUMPY\1\0" .. string.pack("<s2", header) .. data)
      local array = gpu.read(path "a.npy", { dtype = dtype })
      assert.same({ device, dtype, { columns, 1 } }, { array.device, array.dtype, array.strides })
      for i, value in ipairs(array:reshape(count):totable()) do
        local place = order == "True" and (i - 1) % columns * rows + (i - 1) // columns or i - 1
        if value ~= place % 251 then assert.equal(place % 251, value, i) end
      end
    end
  end)
end)

describe("reading a large file", function()
  if support.sanitized then return pending "a sanitizer holds freed memory back" end
  local path = shell.scratch()

  it("takes little more memory than the arrays", function()
    local MIB, array = 64, gpu.ones({ 4096, 4096 }, CPU)
    gpu.write(path "a.npy", array)
    gpu.write(path "a.safetensors", { w = array })
    for _, case in ipairs {
      { "a.npy", "f32", MIB },
      { "a.safetensors", "f32", MIB },
      { "a.safetensors", "bf16", MIB / 2 },
    } do
      local code = ([[
        local function peak() return io.open "/proc/self/status":read "a":match "VmHWM:%%s*(%%d+)" / 1024 end
        local before, value = peak(), gpu.read(%q, { dtype = %q })
        assert((value.w or value):sum() > 0)
        print(peak() - before)]]):format(path(case[1]), case[2])
      local grown = tonumber(shell.output(("%s --device cpu -e %s"):format(shell.gputile, shell.quote(code))))
      assert.is_true(grown < case[3] + 24, grown)
    end
  end)
end)
