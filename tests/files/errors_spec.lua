local gpu = require "gpu"
local refuses = require "files.refuses"
local shell = require "cli.shell"

local CPU = { device = "cpu" }

local function fixture(name) return shell.read("tests/files/fixtures/" .. name) end

local function patch(bytes, at, new) return bytes:sub(1, at - 1) .. new .. bytes:sub(at + #new) end

local function crc32(bytes)
  local crc = 0xffffffff
  for i = 1, #bytes do
    crc = crc ~ bytes:byte(i)
    for _ = 1, 8 do
      crc = crc >> 1 ~ 0xedb88320 * (crc & 1)
    end
  end
  return crc ~ 0xffffffff
end

describe("gpu.read", function()
  local path = shell.scratch()
  local function refuses_bytes(cause, bytes) refuses("read", cause, shell.write(path "bad", bytes), CPU) end

  it("says what is wrong with JSON", function()
    refuses_bytes("it is not valid JSON: it ends early", '{"a": 1')
    refuses_bytes("it is not valid JSON at line 2, byte 3: Missing a comma", '{"a": 1\n  "b": 2}')
    for _, text in ipairs {
      "[1,]",
      "[-]",
      "[01]",
      "[nan]",
      "[Inf]",
      "[NaN.5]",
      "[1]]",
      "[1]\0",
      '["\xff"]',
      '["\\ud83d"]',
    } do
      refuses_bytes("it is not valid JSON at line 1", text)
    end
    refuses_bytes("not an object or an array", "\u{feff}null")
    refuses_bytes("nested too deeply: the limit is 2048", ("["):rep(2049) .. ("]"):rep(2049))
  end)

  it("says what a file is, if it is none of ours", function()
    refuses("read", "No such file", path "missing.png")
    refuses("read", "it is a folder", path())
    refuses_bytes("it is empty", "")
    refuses_bytes("is not .json, .npy, .npz, .safetensors, .png or .jpg", "<!DOCTYPE html>")
    refuses_bytes("git lfs pull", "version https://git-lfs.example/spec/v1\n")
    refuses_bytes("UTF-16", "\xff\xfe{\0}\0")
    refuses_bytes("ZIP archive", "PK\3\4 and so on")
    refuses_bytes("WebP", "RIFF\0\0\0\0WEBPVP8 ")
  end)

  it("quotes a file's own text briefly, and without its control characters", function()
    local header = "{'descr': 'a\0\27[2J" .. ("b"):rep(999) .. "', 'fortran_order': False, 'shape': ()}"
    refuses_bytes([['a\x00\x1b[2J]] .. ("b"):rep(194) .. "...'", "\x93NUMPY\1\0" .. ("<s2"):pack(header))
    refuses_bytes([[tensor '\x1b[2J' has no]], ("<s8"):pack [[{"\u001b[2J":1}]])
  end)

  it("checks its arguments", function()
    refuses("read", "unknown option 'type': the options are device, dtype and format", path "a.npy", { type = "f32" })
    refuses("read", "options must be a table", path "a.npy", "f32")
    refuses("read", "float", path "a.npy", { dtype = "float" })
    assert.error_matches(function() gpu.read(nil) end, "takes a file's name first, not a nil")
    assert.error_matches(function() gpu.read "a.png\0" end, "zero byte")
  end)

  it("refuses a file cut off anywhere", function()
    for name in ("rgb8.png turned6.png progressive.jpg turned7.jpg f32.npy model.safetensors"):gmatch "%S+" do
      local bytes = fixture(name)
      for length = 1, #bytes - 1 do
        local lacks_only_iend = bytes:sub(length + 5, -5) == "IEND"
        if not lacks_only_iend then refuses_bytes(length > 8 and "truncated" or "", bytes:sub(1, length)) end
      end
    end
  end)

  it("refuses a file that changes while it is being read", function()
    local bytes = fixture "dtypes.safetensors"
    for _, change in ipairs { "truncate -s 100 %s", "printf x | dd of=%s bs=1 seek=1100 conv=notrunc status=none" } do
      local file = shell.write(path "changing", bytes)
      shell.output("touch -d yesterday " .. file)
      local elements = require "gpu.files.elements"
      local load = elements.load
      elements.load = function(...)
        elements.load = load
        shell.output(change:format(file))
        return load(...)
      end
      refuses("read", "it changed while it was being read", file, CPU)
    end
  end)

  it("refuses damaged and lying images", function()
    local png, jpeg = fixture "rgb8.png", fixture "baseline.jpg"
    local function png_of_size(width, height)
      local resized = patch(png, 17, string.pack(">I4I4", width, height))
      return patch(resized, 30, string.pack(">I4", crc32(resized:sub(13, 29))))
    end
    local function jpeg_of_size(width, height)
      return patch(jpeg, jpeg:find "\xff\xc0" + 5, string.pack(">I2I2", height, width))
    end
    refuses_bytes("claims 900000 x 800000 pixels", png_of_size(900000, 800000))
    refuses_bytes("claims 60000 x 50000 pixels", jpeg_of_size(60000, 50000))
    refuses_bytes("bad PNG data: Not enough image data", png_of_size(9, 50))
    refuses_bytes("bad JPEG data", jpeg_of_size(21, 130))
    refuses_bytes("bad PNG data", patch(png, png:find "IDAT" + 20, "damage"))
    refuses_bytes("bad PNG data: IDAT: CRC error", patch(png, #png - 15, "sums"))
  end)

  it("refuses lying .npy headers", function()
    local function npy(descr, shape, data)
      local header = ("{'descr': '%s', 'fortran_order': False, 'shape': (%s), }\n"):format(descr, shape)
      return "\x93NUMPY\1\0" .. string.pack("<s2", header) .. data
    end
    refuses_bytes("takes 4000000000000 bytes, and it has 4", npy("<f4", "1000000, 1000000", "four"))
    refuses_bytes("truncated", npy("|u1", "4294967296, 4294967296", ""))
    refuses_bytes("longer than its header says", npy("|u1", "3,", "four"))
    refuses_bytes("no valid 'shape'", npy("|u1", "-4,", "four"))
    refuses_bytes("no valid 'shape'", npy("|u1", "99999999999999999999,", "four"))
    refuses_bytes("9 axes, and the limit is 8", npy("<f4", ("1,"):rep(9), "four"))
    refuses_bytes("its dtype is '|O'", npy("|O", "1,", "four"))
    refuses_bytes("it holds records", fixture "records.npy")
    refuses_bytes("version 4", patch(fixture "f32.npy", 7, "\4"))
  end)

  it("refuses lying .safetensors headers", function()
    local function tensor(name, dtype, shape, first, after)
      return ('"%s":{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]}'):format(name, dtype, shape, first, after)
    end
    local function file(...) return string.pack("<s8", "{" .. table.concat({ ... }, ",") .. "}") .. "four" end
    refuses_bytes("tensor 'a' is f32 {2}, which takes 8 bytes, but is given 4", file(tensor("a", "F32", 2, 0, 4)))
    refuses_bytes("truncated", file(tensor("a", "U8", 1 << 40, 0, 1 << 40)))
    refuses_bytes("longer than its header says", file(tensor("a", "U8", 3, 0, 3)))
    refuses_bytes("'b' starts at byte 2", file(tensor("a", "U8", 3, 0, 3), tensor("b", "U8", 2, 2, 4)))
    refuses_bytes("'a' starts at byte 2", file(tensor("a", "U8", 2, 0, 2), tensor("a", "U8", 2, 2, 4)))
    refuses_bytes("tensor 'b' has no valid", file(tensor("a", "F4", 1, 0, 8), tensor("b", "F4", 1, 8, 4)))
    for _, shape in ipairs { "-4", "4.5", "4e18", '"4"', "null", "[4]" } do
      refuses_bytes("tensor 'a' has no valid", file(tensor("a", "U8", shape, 0, 4)))
    end
    refuses_bytes("tensor 'a' has no valid", file '"a":1')
    refuses_bytes("its header is not valid JSON", file '"a":')
    refuses_bytes("nested too deeply", file('"a":' .. ("["):rep(100000)))
    refuses_bytes(
      "at most 2^48 elements",
      file(tensor("a", "F32", (1 << 52) .. ",0", 0, 0), tensor("b", "U8", 4, 0, 4))
    )
  end)

  it("counts the values of JSON, and not what strings hold", function()
    refuses_bytes("too many values: the limit is 1048576", ("<s8"):pack('{"a\\\\":[' .. ("{},"):rep(1 << 20) .. "1]}"))
    refuses_bytes("too many values: the limit is 8388608", "[" .. ("1,"):rep(1 << 23) .. "1]")
    local metadata = { note = '"' .. ("[{,"):rep(1 << 19) }
    gpu.write(path "noted.safetensors", {}, { metadata = metadata })
    assert.same({ {}, metadata }, { gpu.read(path "noted.safetensors", CPU) })
  end)
end)

describe("gpu.write", function()
  local path = shell.scratch()
  local function bytes(shape, dtype) return gpu.zeros(shape, { dtype = dtype or "u8", device = "cpu" }) end

  it("refuses what a format cannot hold, and leaves the old file whole", function()
    local freed = bytes { 2, 2 }
    freed:free()
    for _, case in ipairs {
      { "a.gif", "must end in .csv, .tsv, .npy, .npz, .safetensors, .png or .jpg", bytes { 2, 2 } },
      { "a.png", "not {4}", bytes { 4 } },
      { "a.png", ":permute {2, 3, 1}", bytes { 3, 8, 8 } },
      { "a.png", "the shape is {0, 2}", bytes { 0, 2 } },
      { "a.png", "must be an array, not a table", { { 1 } } },
      { "a.png", "freed", freed },
      { "a.png", "unknown option 'quality'", bytes { 2, 2 }, { quality = 50 } },
      { "a.jpg", "1 to 65500", bytes { 1, 65501 } },
      { "a.jpg", ":slice(3, 1, 3)", bytes { 2, 2, 4 } },
      { "a.jpg", "from 1 to 100, not 0.9", bytes { 2, 2 }, { quality = 0.9 } },
      { "a.npy", "NumPy has no bf16", bytes({ 1 }, "bf16") },
      { "a.npy", "must be an array, not a userdata", io.stdout },
      { "a.safetensors", "a table of arrays by name", bytes { 1 } },
      { "a.safetensors", "name must be a string, not a number", { bytes { 1 } } },
      { "a.safetensors", "UTF-8", { ["\xff"] = bytes { 1 } } },
      { "a.safetensors", "tensor 'x' must be an array", { x = 1 } },
      { "a.safetensors", "metadata.step must be a string", {}, { metadata = { step = 1 } } },
    } do
      local file = shell.write(path(case[1]), "old")
      refuses("write", case[2], file, case[3], case[4])
      assert.equal("old", shell.read(file))
      os.remove(file)
      assert.equal("", shell.output("ls -A " .. path()))
    end
    refuses("write", "No such file", path "missing/a.npy", bytes { 1 })
  end)

  it("leaves the old file whole when room runs out midway", function()
    for _, name in ipairs { "b.png", "b.jpg", "b.npy" } do
      local code = ("gpu.write(%q, gpu.read 'examples/rocket.jpg')"):format(shell.write(path(name), "old"))
      local _, err =
        shell.run(("trap '' XFSZ; ulimit -f 16; %s --device cpu -e %s"):format(shell.gputile, shell.quote(code)))
      assert.matches(name .. "': File too large", err, 1, true)
      assert.equal("old", shell.read(path(name)))
      assert.not_matches("gputile", shell.output("ls -A " .. path()))
    end
  end)

  it("writes through a link, and keeps the file's permissions", function()
    shell.write(path "real.npy", "old")
    shell.output(("cd %s && chmod 640 real.npy && ln -s real.npy link.npy"):format(path()))
    gpu.write(path "link.npy", bytes { 3 })
    assert.same({ 0, 0, 0 }, gpu.read(path "real.npy", CPU):totable())
    assert.equal("640\n", shell.output("stat -c %a " .. path "real.npy"))
  end)
end)
