-- Writes the bundle that fuzz_bundle.c starts from, at the path given: that of bundle_user.lua, with a byte in place of
-- each binary, so that the fuzzer spends its time on the rest. Its checksum is left wrong.
local path = ...
os.remove(path)
assert(os.execute(("%s --bundle %s --arch sm_80 tests/survival/bundle_user.lua"):format(arg[-1], path)))

local file = assert(io.open(path, "rb"))
local bytes = file:read "a"
file:close()
local KEPT = { G = "<s4xI4", N = "<c16s4x", K = "<s4xs4xc32s4xs4xs4x" }
local at = select(-1, string.unpack("<c28s4x", bytes))
local parts = { bytes:sub(1, at - 1) }
while at <= #bytes do
  local kind = bytes:sub(at, at)
  local after = select(-1, string.unpack(KEPT[kind], bytes, at + 1))
  parts[#parts + 1], at = bytes:sub(at, after - 1), after
  if kind == "K" then
    parts[#parts + 1], at = string.pack("<s4xs4x", "b", "p"), select(-1, string.unpack("<s4xs4x", bytes, at))
  end
end
assert(assert(io.open(path, "wb")):write(table.concat(parts))):close()
