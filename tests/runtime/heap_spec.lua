-- A GPU that has no memory pools.
local support = require "support"

local function run(source, environment)
  environment = environment or {}
  environment.STANDIN_POOLS = 0
  local command = "GPUTILE_DEVICE=cuda:0 build/gputile -e " .. support.quote(source)
  local output, succeeded, calls = support.on_standin(command, environment)
  assert.is_true(succeeded, output)
  return output, calls
end

describe("a GPU without memory pools", function()
  it("passes the specs of streams, graphs and messages", function()
    local specs = "tests/runtime/streams_spec.lua tests/runtime/graphs_spec.lua tests/runtime/messages_spec.lua"
    local command = "${LUA:-lua5.4} ${BUSTED:-$(command -v busted)} -o plainTerminal --lazy --filter=' on cuda:0' "
      .. specs
    local output, succeeded, calls = support.on_standin(command, { STANDIN_POOLS = 0 })
    assert.is_true(succeeded, output)
    assert.is_true(calls.cuMemAlloc > 0)
  end)

  it("reuses freed memory with no call to allocate or wait, and returns it all at the end", function()
    local function calls_for(turns)
      return select(2, run(("for i = 1, %d do gpu.zeros((1 << 20) - i, 'u8'):free() end"):format(turns)))
    end
    local few, many = calls_for(1), calls_for(200)
    assert.same({ 1, 1, few.cuStreamSynchronize }, { many.cuMemAlloc, many.cuMemFree, many.cuStreamSynchronize })
  end)

  it("gives one stream the memory of another only after that one's work", function()
    local output, calls = run [[
      local N, streams, kept = 1 << 16, { gpu.stream(), gpu.stream(), gpu.stream() }, {}
      for i = 1, 9 do kept[i] = gpu.empty(N, "i32") end
      for i = 1, 9 do
        streams[i % 3 + 1]:run(function()
          local passing <close> = gpu.full(N, i, "i32")
          kept[i]:copy(passing)
        end)
      end
      for i = 1, 9 do io.write(kept[i][N]) end]]
    assert.same({ "123456789", 10 }, { output, calls.cuMemAlloc })
  end)

  it("returns idle memory when it is full, though queued work uses it", function()
    local source = [[
      local small = gpu.empty(4, "u8")
      for mebibytes = 4, 8 do
        local large <close> = gpu.full(mebibytes << 20, mebibytes, "u8")
        small:copy(large:slice(1, 1, 4))
      end
      local kept = gpu.empty(6 << 20, "u8")
      print(small[1], pcall(gpu.empty, 6 << 20, "u8"))
      print(gpu.memory().reserved >> 20)]]
    local output = run(source, { STANDIN_MEMORY = 10 << 20 })
    assert.matches("^8\tfalse\t.*not enough memory on cuda:0 for 6.0 MiB.*\n6\n$", output)
  end)

  it("gets over a failure of each allocation, and leaks nothing", function()
    local source = [[
      local a = gpu.ones(5)
      gpu.kernel(function() print(a[1]) end):launch(1)
      print(gpu.ones(1 << 20)[1])]]
    local _, clean = run(source)
    for nth = 1, clean.cuMemAlloc do
      local output, calls = run(source, { STANDIN_FAIL = "cuMemAlloc:" .. nth })
      assert.same({ "1.0\n1.0\n", calls.cuMemAlloc - 1 }, { output, calls.cuMemFree })
    end
  end)

  it("does not keep a block of each size that a growing array has had", function()
    local output = run [[
      local most = 0
      for mebibytes = 2, 50, 2 do
        gpu.empty(mebibytes << 20, "u8"):free()
        most = math.max(most, gpu.memory().reserved)
      end
      print(most >> 20)]]
    assert.is_true(tonumber(output) <= 3 * 50 + 64, output)
  end)
end)
