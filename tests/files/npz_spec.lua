local gpu = require "gpu"
local refuses = require "files.refuses"
local shell = require "cli.shell"
local support = require "support"

local FIXTURES = "tests/files/fixtures/"
local CPU = { device = "cpu" }
local SIGNED = { { -2, -1, 0 }, { 1, 2, 3 } }

-- As in make_fixtures.py.
local SAVED = {
  arr_0 = { "u8", { 2, 3 }, { { 0, 1, 2 }, { 3, 4, 5 } } },
  f32 = { "f32", { 2, 3 }, SIGNED },
  ids = { "i64", { 2, 3 }, SIGNED },
  ["é/b"] = { "bool", { 2, 3 }, { { false, true, false }, { true, false, true } } },
  big = { "f64", { 2, 3 }, SIGNED },
  none = { "f64", { 0, 3 }, {} },
  scalar = { "f64", {}, 2.5 },
  fortran = { "i16", { 2, 3 }, SIGNED },
}

local function contents(arrays)
  local found = {}
  for name, array in pairs(arrays) do
    found[name] = { array.dtype, array.shape, array:totable() }
  end
  return found
end

support.each_device(".npz", function(device)
  local path = shell.scratch()

  it("reads what NumPy saves, stored or compressed", function()
    for _, name in ipairs { "stored.npz", "compressed.npz" } do
      local arrays = gpu.read(FIXTURES .. name)
      assert.same(SAVED, contents(arrays))
      assert.equal(device, arrays.f32.device)
    end
  end)

  it("converts only the floats to a float dtype", function()
    local arrays = gpu.read(FIXTURES .. "compressed.npz", { dtype = "f16" })
    assert.same({ "f16", "i64", SIGNED }, { arrays.big.dtype, arrays.ids.dtype, arrays.big:totable() })
  end)

  it("writes what it reads", function()
    for _, compress in ipairs { false, true } do
      gpu.write(path "a.npz", gpu.read(FIXTURES .. "stored.npz"), { compress = compress })
      assert.same(SAVED, contents(gpu.read(path "a.npz")))
    end
  end)

  it("writes views of many pieces, and compresses on request", function()
    local ramp = gpu.arange(1, 600000, 1, "i32"):reshape { 1000, 600 }
    local arrays, sizes = { plain = ramp, turned = ramp:transpose(), same = gpu.ones(1):broadcast { 70000 } }, {}
    for _, compress in ipairs { false, true } do
      gpu.write(path "a.npz", arrays, { compress = compress })
      sizes[compress] = #shell.read(path "a.npz")
      local back = gpu.read(path "a.npz")
      for name, array in pairs(arrays) do
        assert.is_true(array:tobytes() == back[name]:tobytes(), name)
      end
    end
    assert.is_true(sizes[false] > 4800000 and sizes[true] < sizes[false] / 2)
  end)
end)

describe("a .npz archive", function()
  local path = shell.scratch()
  local function patch(bytes, at, new) return bytes:sub(1, at - 1) .. new .. bytes:sub(at + #new) end
  local function refuses_bytes(cause, bytes) refuses("read", cause, shell.write(path "bad.npz", bytes), CPU) end

  -- The bytes of an archive, and where the directory's first entry starts.
  local function archive(arrays, compress)
    gpu.write(path "a.npz", arrays, { compress = compress })
    local bytes = shell.read(path "a.npz")
    return bytes, (bytes:find "PK\1\2")
  end
  local FLAGS, METHOD, CRC, PACKED, SIZE = 8, 10, 16, 20, 24 -- offsets in such an entry

  it("holds the .npy that NumPy writes, under its CRC-32, and is the same each time", function()
    local bytes, entry = archive { x = gpu.read(FIXTURES .. "f32.npy") }
    assert.truthy(bytes:find(shell.read(FIXTURES .. "f32.npy"), 1, true))
    local theirs = shell.read(FIXTURES .. "stored.npz")
    local their_entry = theirs:find("f32.npy", theirs:find "PK\1\2", true) - 46
    -- The time, the date, the checksum and both sizes.
    assert.equal(theirs:sub(their_entry + 12, their_entry + 27), bytes:sub(entry + 12, entry + 27))
  end)

  it("gives only the arrays that are named, though others hold text", function()
    local file = FIXTURES .. "names.npz"
    refuses("read", "name the arrays that you need with {only = {...}}", file)
    assert.same({ x = { "f32", { 2, 3 }, SIGNED } }, contents(gpu.read(file, { only = { "x" } })))
    refuses("read", "it has no array 'y'", file, { only = { "x", "y" } })
    refuses("read", "only must be a list", file, { only = "x" })
  end)

  it("may be empty, or hold what an archiver adds", function()
    gpu.write(path "a.npz", {})
    assert.same({}, gpu.read(path "a.npz"))
    assert.same({ ["data/x"] = SAVED.f32 }, contents(gpu.read(FIXTURES .. "finder.npz")))
  end)

  it("takes all the results of reading a .safetensors file", function()
    gpu.write(path "a.npz", gpu.read(FIXTURES .. "model.safetensors"))
    assert.same(SIGNED, gpu.read(path "a.npz").ids:totable())
  end)

  it("is refused before anything is loaded if its sizes lie", function()
    local elements = require "gpu.files.elements"
    local load = elements.load
    finally(function() elements.load = load end)
    elements.load = function() error "an array was loaded" end

    local arrays = { a = gpu.zeros(1000, CPU), b = gpu.zeros(2, CPU) }
    local stored, entry = archive(arrays)
    local function sizes(packed, size) return patch(stored, entry + PACKED, ("<I4I4"):pack(packed, size)) end
    refuses_bytes("array 'a': it claims 5000 bytes, which its 4128 in the archive cannot give", sizes(4128, 5000))
    refuses_bytes("its members claim 4536 bytes of its", sizes(4400, 4400))
    refuses_bytes("array 'b': it is truncated: f32 {9} takes 36 bytes", (stored:gsub("%(2,%)", "(9,)")))
    refuses_bytes("array 'b': it is longer than its header says", (stored:gsub("%(2,%)", "(1,)")))
    refuses_bytes("array 'a': it is not a .npy file", (stored:gsub("NUMPY", "LUMPY")))
    refuses_bytes("two arrays named 'a'", (stored:gsub("b%.npy", "a.npy")))
    refuses_bytes("no .npz, since it holds 'b.pkl'", (stored:gsub("b%.npy", "b.pkl")))
    refuses_bytes("array 'a': it is encrypted", patch(stored, entry + FLAGS, "\1"))
    refuses_bytes("method 12", patch(stored, entry + METHOD, "\12"))
    refuses("read", "array 'names': its dtype is '<U2'", FIXTURES .. "names.npz")

    local packed, at = archive(arrays, true)
    refuses_bytes("it claims 4000000000 bytes", patch(packed, at + SIZE, ("<I4"):pack(4000000000)))
    refuses_bytes("array 'a': it is truncated", patch(packed, at + SIZE, ("<I4"):pack(1000)))
  end)

  it("is refused if it would unpack to more than the limit", function()
    local PACKED_BYTES, directory = 4000000, {}
    for i = 1, 5 do
      local fields = ("<I2I2I2I2 I4I4 I4I4 I2I2I2I2I2 I4I4"):pack(
        20,
        20,
        0,
        8,
        0,
        0,
        PACKED_BYTES,
        4000000000,
        5,
        0,
        0,
        0,
        0,
        0,
        0
      )
      directory[i] = "PK\1\2" .. fields .. i .. ".npy"
    end
    local data, entries = "PK\3\4" .. ("\0"):rep(5 * PACKED_BYTES), table.concat(directory)
    local ending = "PK\5\6" .. ("<I4I2I2I4I4I2"):pack(0, 5, 5, #entries, #data, 0)
    refuses_bytes("have 20000000000 bytes, and the limit is 17179869184", data .. entries .. ending)
  end)

  it("is refused if it is damaged or cut off", function()
    for _, compress in ipairs { false, true } do
      local bytes, entry = archive({ a = gpu.arange(1, 50, 1, CPU) }, compress)
      refuses_bytes("array 'a': it is damaged: CRC error", patch(bytes, entry + CRC, "sums"))
      refuses_bytes("array 'a': it is damaged", patch(bytes, entry - 20, "damage"))
      for length = 4, #bytes - 1 do
        refuses_bytes("truncated", bytes:sub(1, length))
      end
    end
  end)

  it("leaves no file open", function()
    local function open_files() return select(2, shell.output("ls /proc/$PPID/fd"):gsub("\n", "")) end
    local before = open_files()
    for _ = 1, 20 do
      gpu.read(FIXTURES .. "stored.npz", CPU)
      refuses("read", "<U2", FIXTURES .. "names.npz")
      refuses_bytes("damaged", "PK\3\4")
    end
    assert.is_true(open_files() < before + 3)
  end)

  it("is not written over an old file if an array cannot be", function()
    local freed = gpu.zeros(3, CPU)
    freed:free()
    for cause, arrays in pairs {
      ["a table of arrays by name"] = gpu.zeros(1),
      ["name must be a string, not a number"] = { gpu.zeros(1) },
      ["must be UTF-8 text"] = { ["\xff"] = gpu.zeros(1) },
      ["array 'x': the value must be an array"] = { x = 1 },
      ["array 'x': NumPy has no bf16"] = { x = gpu.zeros(1, "bf16") },
      ["freed"] = { a = gpu.zeros(1), x = freed },
    } do
      refuses("write", cause, shell.write(path "old.npz", "old"), arrays)
      assert.equal("old", shell.read(path "old.npz"))
    end
    local code = ("gpu.write(%q, { x = gpu.rand(99999) })"):format(path "old.npz")
    local _, err =
      shell.run(("trap '' XFSZ; ulimit -f 16; %s --device cpu -e %s"):format(shell.gputile, shell.quote(code)))
    assert.matches("old.npz': File too large", err, 1, true)
    assert.equal("old", shell.read(path "old.npz"))
    assert.not_matches("gputile", shell.output("ls -A " .. path()))
  end)
end)
