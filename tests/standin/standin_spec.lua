-- The stand-in itself, on hand-written kernels: it computes what the PTX ISA says, and it catches mistakes.
local support = require "support"
local read = require("cli.shell").read

local function temporary(content)
  local path = os.tmpname()
  assert(assert(io.open(path, "wb")):write(content)):close()
  return setmetatable({ path = path }, { __close = function() os.remove(path) end })
end

local PRELUDE = ""
for _, name in ipairs { "types", "ptx_core", "ptx_ampere", "ptx_tma", "ptx_wgmma", "ptx_cluster" } do
  PRELUDE = PRELUDE .. read(("src/emit/prelude/%s.cuh"):format(name))
end
PRELUDE = PRELUDE .. read("src/emit/emit.h"):match 'define END_OF_PTX "(.-)\\n"' .. "\n"

-- `numbers` are the arguments of launch.c. Returns the output, or nil and the errors.
local function launch(kernel, input, numbers, environment)
  local source <close> = temporary(PRELUDE .. read(("tests/standin/kernels/%s.cu"):format(kernel)))
  local from <close> = temporary(input)
  local to <close> = temporary ""
  local command = ("build/standin/launch %s %s <%s >%s"):format(
    source.path,
    table.concat(numbers, " "),
    from.path,
    to.path
  )
  local errors, succeeded, calls = support.on_standin(command, environment)
  return succeeded and read(to.path) or nil, errors, calls
end

local function unpacked(format, output, errors)
  local values = {}
  for at = 1, #assert(output, errors), format:packsize() do
    values[#values + 1] = format:unpack(output, at)
  end
  return values
end

local function assert_caught(patterns, output, errors)
  assert.is_nil(output)
  for _, pattern in ipairs(patterns) do
    assert.matches(pattern, errors)
  end
end

local function bf16(x) return ("<f"):pack(x):sub(3) end

describe("the stand-in's threads", function()
  local input, expected = {}, {}
  for i = 0, 5 * 96 - 1 do
    input[i + 1] = ("<i4"):pack(i * i)
    local function held(at) return (at // 96 * 96 + 95 - at % 96) ^ 2 end
    expected[i + 1] = held(i)
    for lane = 0, 31 do
      expected[i + 1] = expected[i + 1] + held(i // 32 * 32 + lane)
    end
  end
  expected[#expected + 1] = 5 * 96 - 1 -- the count starts as poison, which is -1
  local function exchange(mistake, environment, threads, shared)
    return launch(
      "exchange",
      table.concat(input),
      { 5, threads or 128, shared or 388, 4 * #expected, mistake },
      environment
    )
  end

  it("meet at barriers, shuffle and exit early, in any order", function()
    for seed = 1, 2 do
      assert.same(expected, unpacked("<i4", exchange(0, { STANDIN_SEED = seed })))
    end
  end)

  it(
    "get a wrong result from a dropped barrier, even when races are not reported",
    function() assert.are_not.same(expected, unpacked("<i4", exchange(1, { STANDIN_RACES = 0 }))) end
  )

  for mistake, case in ipairs {
    {
      "a dropped barrier",
      "race on shared offset",
      "reverse.lua:8%): i32 x = buffer",
      "reverse.lua:7",
      "LAUNCH_FAILED",
    },
    { "a buffer that is reused early", "a write by thread.*buffer%[thread%] = 0.*no barrier after the read" },
    { "two writers that disagree", "offset 384: a write of another value" },
    { "a write past shared memory", "thread 95 .*4 bytes at shared offset 388", "ILLEGAL_ADDRESS" },
    { "a read past an array", "block 4 of 5, thread 95 .*offset 1920 of an allocation of 1920", "ILLEGAL_ADDRESS" },
    { "a misaligned vector", "not aligned to 16 bytes", "MISALIGNED_ADDRESS" },
    { "a deadlock", "deadlock", "0 to 39 [^\n]* sync_block", "40 to 40 [^\n]* sync_warp", "96 to 127 [^\n]* exited" },
    { "a signal", "in thread 0\n[^\n]*x /= thread" },
  } do
    it("are caught at " .. case[1], function() assert_caught({ table.unpack(case, 2) }, exchange(mistake)) end)
  end

  it("are held to the limits of a launch", function()
    assert_caught({ "threads <=", "INVALID_VALUE" }, exchange(0, nil, 160))
    assert_caught({ "SHARED_LIMIT", "INVALID_VALUE" }, exchange(0, nil, 128, 227 * 1024 + 1))
    assert_caught({ "NO_BINARY_FOR_GPU" }, exchange(0, { STANDIN_CAPABILITY = "8.0" }))
  end)

  it("fail and count calls on request", function()
    local output, errors, calls = exchange(0, { STANDIN_FAIL = "cuMemAllocFromPoolAsync:2" })
    assert_caught({ "OUT_OF_MEMORY" }, output, errors)
    assert.equal(2, calls.cuMemAllocFromPoolAsync)
    assert_caught({ "OUT_OF_MEMORY" }, exchange(0, { STANDIN_MEMORY = 3000 }))
  end)
end)

describe("the stand-in's narrow floats", function()
  it("round to even, and saturate in f8", function()
    local huge = math.huge
    local cases = { -- a number, then what f16, bf16, f8e4m3 and f8e5m2 make of it
      { 1 + 2 ^ -11, 1, 1, 1, 1 },
      { 1 + 3 * 2 ^ -11, 1 + 2 ^ -9, 1, 1, 1 },
      { 1 + 3 * 2 ^ -8, 1 + 3 * 2 ^ -8, 1 + 2 ^ -6, 1, 1 },
      { -1.1875, -1.1875, -1.1875, -1.25, -1.25 },
      { 65519, 65504, 65536, 448, 57344 },
      { 65520, huge, 65536, 448, 57344 },
      { -huge, -huge, -huge, -448, -57344 },
      { 3 * 2 ^ -25, 2 ^ -23, 3 * 2 ^ -25, 0, 0 },
      { 3 * 2 ^ -10, 3 * 2 ^ -10, 3 * 2 ^ -10, 2 ^ -8, 3 * 2 ^ -10 },
    }
    local input, expected = "", {}
    for _, case in ipairs(cases) do
      input = input .. ("<f"):pack(case[1])
      table.move(case, 2, 5, #expected + 1, expected)
    end
    assert.same(expected, unpacked("<f", launch("rounding", input, { #cases, 1, 0, 16 * #cases, 0 })))
  end)
end)

describe("the stand-in's mma", function()
  -- Of a small integer, in a format with these bits of exponent and fraction.
  local function float(exponent_bits, fraction_bits)
    return function(x)
      local power, bits = math.floor(math.log(math.max(math.abs(x), 1), 2)), 1 + exponent_bits + fraction_bits
      local exponent = power + (1 << exponent_bits - 1) - 1
      local code = x == 0 and 0 or (exponent - 1 << fraction_bits) + (math.abs(x) << fraction_bits >> power)
      return ("<I" .. bits // 8):pack(code | (x < 0 and 1 << bits - 1 or 0))
    end
  end
  local dtypes = {
    { "f16", float(5, 10), -7, 7 },
    { "bf16", bf16, -7, 7 },
    { "tf32", function(x) return ("<f"):pack(x * (1 + 2 ^ -12)) end, -7, 7 },
    { "f8e4m3", float(4, 3), -7, 7 },
    { "f8e5m2", float(5, 2), -7, 7 },
    { "i8", function(x) return ("i1"):pack(x) end, -128, 127, "<i4" },
    { "u8", string.char, 0, 255, "<i4" },
  }
  for index, dtype in ipairs(dtypes) do
    local name, encode, least, greatest, sum_format = table.unpack(dtype)
    it("are right for " .. name, function()
      math.randomseed(index)
      local depth, values, input, expected = 32 // #encode(0), {}, {}, {}
      for i = 0, 80 * depth - 1 do
        values[i] = math.random(least, greatest)
        input[i + 1] = encode(values[i])
      end
      for i = 0, 3 * 64 * 16 - 1 do
        expected[i + 1] = 0
        for k = 0, depth - 1 do
          expected[i + 1] = expected[i + 1] + values[i // 16 % 64 * depth + k] * values[(64 + i % 16) * depth + k]
        end
      end
      local numbers = { 1, 128, 2560, 4 * #expected, index - 1 }
      assert.same(expected, unpacked(sum_format or "<f", launch("mma", table.concat(input), numbers)))
    end)
  end

  for mistake, case in ipairs {
    { "a missing copy_wait", "a read at shared offset %d+ comes before the wait for the copy_async" },
    { "a missing fence_async", "wgmma reads shared offset %d+ with no fence_async" },
    { "a missing wgmma_fence", "no wgmma_fence" },
    { "a missing wgmma_wait", "ends with no wait for a wgmma" },
    { "an operand that is overwritten in flight", "a write at shared offset %d+ comes before the wait for the wgmma" },
  } do
    it("are caught at " .. case[1], function()
      local numbers = { 1, 128, 2560, 12288, 8 * mistake }
      assert_caught({ case[2] }, launch("mma", ("\0"):rep(2560), numbers))
    end)
  end
end)

describe("the stand-in's TMA", function()
  local SIDE, values, input = 56, {}, {}
  math.randomseed(1)
  for i = 0, SIDE * SIDE - 1 do
    values[i] = math.random(-2, 2)
    input[i + 1] = bf16(values[i])
  end
  local function square(width, a_form, b_form, mistake)
    local choice = 1000 * width + 100 * mistake + 10 * b_form + a_form
    return launch("square", table.concat(input), { 1, 160, 16392, 2 * #input, choice, SIDE, SIDE, 64, width // 2 })
  end
  local function element(form, i, k) return form % 2 == 0 and values[i * SIDE + k] or values[k * SIDE + i] end

  for _, case in ipairs {
    { 128, 0, 1 },
    { 128, 1, 0 },
    { 64, 0, 1 },
    { 64, 1, 0 },
    { 32, 0, 1 },
    { 32, 1, 0 },
    { 128, 2, 0 },
    { 64, 3, 1 },
  } do
    local width, a_form, b_form = table.unpack(case)
    it(("feeds wgmma over %d bytes, with A in form %d and B in form %d"):format(width, a_form, b_form), function()
      local expected = {}
      for i = 0, SIDE * SIDE - 1 do
        local sum = 0
        for k = 0, SIDE - 1 do
          sum = sum + element(a_form, i // SIDE, k) * element(b_form, i % SIDE, k)
        end
        expected[i + 1] = bf16(sum)
      end
      assert.same(expected, unpacked("c2", square(width, a_form, b_form, 0)))
    end)
  end

  for mistake, case in ipairs {
    { "a missing barrier_wait", "tensor_load" },
    { "a wrong count of bytes", "deadlock.*0 to 127 [^\n]* barrier_wait [^\n]* 0 of 1 arrivals and 16 bytes" },
    { "a missing fence_async", "tensor_store reads shared offset %d+ with no fence_async" },
    { "a store that is not waited for", "ends before a tensor_store of thread 0" },
    { "a misaligned coordinate", "starts at element 1" },
    { "a barrier that is used too soon", "barrier_init" },
  } do
    it("is caught at " .. case[1], function() assert_caught({ case[2] }, square(128, 0, 1, mistake)) end)
  end

  it("refuses a map that breaks a rule", function()
    local function map(...) return launch("square", "..", { 1, 160, 16392, 2, 0, ... }) end
    assert_caught({ "stride %% 16 == 0.* 120", "INVALID_VALUE" }, map(64, 60, 64, 64))
    assert_caught({ "<= 256, and has 257" }, map(64, 64, 257, 64))
    assert_caught({ "<= map.swizzle_bytes, and has 256" }, map(64, 64, 64, 128))
    assert_caught({ "extents%[axis%] >= 1" }, map(0, 64, 64, 64))
  end)
end)

describe("the stand-in's clusters", function()
  local input, expected = {}, {}
  for i = 0, 64 * 8 - 1 do
    input[i + 1] = ("<I2"):pack(i * 7 % 101)
  end
  for i = 0, 6 * 32 - 1 do
    expected[i + 1] = i // 32
    for j = 0, 15 do
      expected[i + 1] = expected[i + 1] + (j // 4 * 128 + i % 32 * 4 + j % 4) * 7 % 101
    end
  end
  local function multicast(mistake, blocks, environment)
    local numbers = { blocks or "6/2", 64, 272, 1024, mistake, 64, 8, 8, 8 }
    return launch("multicast", table.concat(input), numbers, environment)
  end

  it("share loads, in any order", function()
    for seed = 1, 2 do
      local sums = unpacked("<i4", multicast(0, nil, { STANDIN_SEED = seed }))
      assert.same(expected, table.move(sums, 1, #expected, 1, {}))
    end
  end)

  for mistake, case in ipairs {
    { "a multicast into a slot that a peer reads", "tensor_multicast .*thread %d+ of block %d" },
    { "a block that may exit before a peer's arrival", "barrier_arrive_in" },
    { "a missing sync_cluster", "tensor_multicast uses shared offset 256 of block %d before .* sync_cluster" },
    { "a missing fence_barrier_init", "tensor_multicast uses shared offset 256 of block %d before .* fence_barrier" },
    { "a multicast into a block that has exited", "tensor_multicast reaches into block %d, which has exited" },
    { "a rank outside the cluster", "rank 2 in a cluster of 2" },
  } do
    it("are caught at " .. case[1], function() assert_caught({ case[2] }, multicast(mistake)) end)
  end

  it("are held to the limits of a launch", function()
    assert_caught({ "grid.x %% cluster == 0", "INVALID_CLUSTER_SIZE" }, multicast(0, "5/2"))
    assert_caught({ "MAX_CLUSTER", "INVALID_CLUSTER_SIZE" }, multicast(0, "16/16"))
    assert_caught({ "rank 1 in a cluster of 1" }, multicast(0, 6))
  end)
end)
