-- A loop that plain Lua would never leave must not be skipped.
local gpu = require "gpu"
local support = require "support"

local function run(kernel, flag)
  local a = gpu.array({ flag, 0 }, "i32")
  kernel:launch(1, a)
  return a[2]
end

support.each_device("a loop whose test nothing changes", function()
  it("is an error if it waits by plain reads, and no error if it need not wait", function()
    local kernel = gpu.kernel(function(a)
      local trips = 0
      while a[1] == 0 do
        trips = trips + 1
      end
      a[2] = 7
    end)
    assert.equal(7, run(kernel, 1))
    assert.matches("endless_spec.lua:15: this loop never ends.*atomic_load", select(2, pcall(run, kernel, 0)))
  end)

  it("is not one whose test comes by way of a branch or of memory that it writes", function()
    local kernel = gpu.kernel(function(a)
      local n = 0
      while true do
        n = n + 1
        local done = false
        if n > a[1] then done = true end
        if done then break end
      end
      while a[2] < n do
        a[2] = a[2] + 2
      end
    end)
    assert.equal(6, run(kernel, 4))
  end)
end)
