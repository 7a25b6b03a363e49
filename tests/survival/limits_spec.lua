local gpu = require "gpu"
local script = require "runtime.script"
local support = require "support"

local THOROUGH = os.getenv "THOROUGH" ~= nil

describe("input far past a limit", function()
  local PRELUDE = [[
    local x = gpu.zeros { 64, 64 }
    local function launch(f, ...) gpu.kernel(f):launch(1, ...) end
    local function nested(depth) local t = { 1 } for _ = 1, depth do t = { t } end return t end
    local function scans()
      local t = x:load({ 1, 1 }, { 30, 17 })
      for _ in gpu.unroll(1, 2000) do t = t:cumsum(2):flip(1) + t:max(2) end
      x:store({ 1, 1 }, t)
    end
    local function many() return gpu.unroll(1, 4096) end
    local cycle = {} cycle[1] = cycle
  ]]
  local CASES = {
    ["launch(function() return gpu.zeros { 1 << 17, 1 << 17 } end)"] = "262144",
    ["launch(function() for _ in gpu.unroll(1, 1 << 40) do end end)"] = "4096 trips",
    ["launch(function() local function f() return 1 + f() end f() end)"] = "100 deep",
    ["launch(function() for _ in many() do for _ in many() do x[1][1] = 1 end end end)"] = "too large",
    ["launch(function() local s = ('x'):rep(1 << 20) for i in many() do s = s:sub(1, -9) .. i end end)"] = "too large",
    ["launch(function(t) while type(t) == 'table' do t = t[1] end end, nested(100000))"] = "4096 trips",
    ["launch(function(t) local function f(u) return f(u[1]) end f(t) end, nested(100000))"] = "100 deep",
    ["launch(function(t) return table.unpack(t, 1, 1 << 40) end, {})"] = "at most 16384",
    ["launch(function() end, table.unpack({}, 1, 100000))"] = false,
    ["launch(function() end, nested(100000), cycle)"] = false,
    ["gpu.kernel(function() end):launch { 1 << 40, 1 << 40, 1 << 40 }"] = "2^31 - 1 blocks",
    ["gpu.array(nested(100000))"] = "8 deep",
    ["gpu.array(cycle)"] = "8 deep",
    ["gpu.empty { 1 << 40, 1 << 40 }"] = "2^48",
    ["gpu.zeros(1 << 47)"] = "not enough memory",
    ["x:broadcast { 1 << 30, 64, 64 }:totable()"] = "memory",
    ["gpu.empty({ 1 << 20, 1 << 20, 0 }):totable()"] = "memory",
    ["gpu.empty({ 1 << 12, gpu.device().memory >> 18, 0 }):totable()"] = "memory",
    ["x:broadcast { 1 << 30, 64, 64 }:tobytes()"] = "memory",
    ["gpu.kernel(scans):compile 'sm_90a'"] = "passes the limit of 96 MB",
  }

  for source, refusal in pairs(CASES) do
    it(("is %s in 256 MB: %s"):format(refusal and "refused" or "harmless", source), function()
      local out, err = script("GPUTILE_DEVICE=cpu", PRELUDE .. "print(pcall(function() " .. source .. [[ end))
        print(io.open("/proc/self/status"):read("a"):match "VmHWM:%s*(%d+)")]])
      assert.matches(refusal and "^false\tstdin:%d+: " or "^true\n", out, err)
      assert.matches(refusal or "", out, 1, true)
      assert.is_true(tonumber(out:match "(%d+)\n$") < 256 << 10 or support.sanitized, out)
    end)
  end
end)

describe("a kernel far larger than usual", function()
  -- Translation comes before the search for NVRTC, which would take minutes over these.
  local PRELUDE = [[
    local x, out = gpu.zeros({ 256, 256 }, "bf16"), gpu.zeros { 256, 256 }
    local function products(count)
      for i in gpu.unroll(1, count) do
        local acc = gpu.zeros { 128, 128 }
        for k = 1, #x do acc = gpu.mma(x:load({ i, k }, { 128, 64 }), x:load({ k, 1 }, { 64, 128 }), acc) end
        out:store({ i, 1 }, acc)
      end
    end
    local function nest(depth)
      if depth == 0 then return out:store({ 1, 1 }, out:load({ 1, 2 }, { 32, 32 }):transpose()) end
      for _ = 1, #x do nest(depth - 1) end
    end
  ]]

  for _, body in ipairs { "products(200)", "nest(40)" } do
    it("is translated within the limit on memory: " .. body, function()
      local source = ("print(pcall(function() gpu.kernel(function() %s end):compile 'sm_90a' end))"):format(body)
      assert.matches("GPUTILE_NVRTC is", (script("GPUTILE_DEVICE=cpu GPUTILE_NVRTC=/", PRELUDE .. source)))
    end)
  end
end)

describe("a script's names and strings", function()
  it("never become CUDA C", function()
    gpu.use "cpu"
    local function trap(how) return how .. '\n#error trapped\n"*/ }; trapped(); /*\\\n??/\n%s%n\xff' end
    local source = [[
      local key = ...
      return function(arrays, threadIdx, __syncthreads)
        local float, asm = arrays[key]:load(1, 32), threadIdx + __syncthreads
        print(key, float)
        assert(asm > 0, key)
        arrays[key]:store(1, float + asm)
      end]]
    for _, chunk in ipairs { trap "@../", trap "=", trap "" } do
      local kernel = gpu.kernel(load(source, chunk)(trap "key"), { name = trap "../name" })
      local cuda = kernel:compile("sm_80", { [trap "key"] = gpu.zeros(32) }, 1, 2).cuda
      local code = cuda:gsub('\n#line %d+ "[^"\n]*"', "")
      assert.is_nil(code:find "#error" or code:find "trapped%(")
    end
    assert.error_matches(function()
      gpu.kernel(function() end):compile "sm_80 -include /dev/null"
    end, "not an arch")
  end)
end)

support.each_device("an array past 2^31 elements", function(device)
  if device:find "^vulkan" then return end -- whose drivers may allow no more than 2 GiB
  local ROWS, COLUMNS = (1 << 15) + 1, 1 << 16
  local SIZE = ROWS * COLUMNS

  -- Memory that is never touched costs the CPU nothing.
  it("is reached at its far end by the host and by every kind of access", function()
    if support.standin then return pending "the stand-in would write all 2 GB" end
    local flat <close> = gpu.empty(SIZE, "u8")
    local rows, out = flat:reshape { ROWS, COLUMNS }, gpu.zeros(4, "i64")
    rows[ROWS]:fill(0)
    rows[1]:fill(0)
    flat[SIZE] = 7
    local kernel = gpu.kernel(function(turned, backwards)
      flat:store(SIZE // 64 - 1, gpu.full(64, 1, "u8"))
      rows:store_at({ ROWS, 1 }, gpu.full({ 1, 16 }, 2, "u8"))
      flat:scatter(gpu.arange(4) + (SIZE - 200), 3)
      out[1] = flat:load_at(#flat - 255, 512):sum()
      out[2] = turned:load({ 1, ROWS }, { 32, 1 }):sum()
      out[3] = backwards[1] + backwards:gather(gpu.arange(2) * 0 + 197):sum()
      out[4] = flat:load_at(#flat + 1, 4, { pad = "mirror" }):sum()
    end)
    kernel:launch(1, rows:transpose(), flat:flip(1))
    assert.same({ 64 + 12 + 7, 32, 7 + 6, 7 }, out:totable())
    assert.same({ 1, 2, 0 }, { flat[SIZE - 64], flat[(1 << 31) + 1], rows[1]:sum() })
  end)

  it("is computed on and reduced as a whole", function()
    if support.standin or device == "cpu" and not THOROUGH then return pending "it takes THOROUGH=1 or a GPU" end
    local flat <close> = gpu.ones(SIZE, "u8")
    flat[SIZE - 1] = 5
    gpu.map(function(x) return (x + 1):astype "u8" end, flat, { out = flat })
    assert.same({ 2 * SIZE + 4, SIZE - 1, 2 }, { flat:sum(), flat:argmax(), flat[SIZE] })
    local sums = flat:reshape({ ROWS, COLUMNS }):sum(1, { keep = false })
    assert.same({ 2 * ROWS, 2 * ROWS + 4 }, { sums[1], sums[COLUMNS - 1] })
  end)
end)
