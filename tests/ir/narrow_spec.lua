-- Speed on a GPU depends on the tiles in these kernels staying 32-bit, which no result can show.
local function optimised(body)
  local script = os.tmpname()
  local file = assert(io.open(script, "w"))
  file:write(
    'local gpu = require "gpu"; local out = gpu.zeros { 64, 32 }\n',
    "gpu.kernel(function() local i, j, rows, columns = gpu.bid(1), gpu.bid(2), gpu.arange(64), gpu.arange(32)\n",
    ("out:store({ i, j }, gpu.broadcast(%s, { 64, 32 })) end):launch(1)"):format(body)
  )
  file:close()
  local command = "GPUTILE_DEVICE=cpu GPUTILE_DUMP=ir LUA_CPATH='build/?.so' ${LUA:-lua5.4} %s 2>&1"
  local process = assert(io.popen(command:format(script)))
  local dump = process:read "a"
  os.remove(script)
  assert(process:close(), dump)
  return dump:match ".*\nkernel (.*)" or dump
end

describe("the optimised IR has no 64-bit tile for", function()
  for name, body in pairs {
    ["a causal mask"] = "((j - 1) * 32 + columns):le(((i - 1) * 64 + rows):unsqueeze(2))",
    ["the inside of an array"] = "out:inside({ i, j }, { 64, 32 })",
    ["division of small indices"] = "(rows:unsqueeze(2) * 32 + columns) // 7 % 5",
    ["a selection of numbers"] = "1 - (columns > 3 and 1 or 0.5) * i",
  } do
    it(name, function()
      local ir = optimised(body)
      assert.matches("i32{", ir, 1, true)
      assert.is_nil(ir:match "[if]64{", ir)
    end)
  end
end)
