-- Run-time keys, rows for each element, and tables that may be missing. Plain Lua gives the expected values.
local gpu = require "gpu"
local kernels = require "front.kernels"
local plain = require "arrays.plain"
local support = require "support"

local COUNT = 37 -- so the last tile has padding

local PRIMES, SPARSE, VOWELS =
  { 2, 3, 5, 7 }, { [-3] = 1.5, [0] = 2, [2.5] = 8, [10] = 4, name = "x" }, { true, [5] = true }
local SQUARES, PALETTE, MOVES = {}, {}, { { 2, 3, 1 }, { 3, 3, 2 }, { 1, 2, 2 } }
for i = 0, 19 do
  SQUARES[i], PALETTE[i + 1] = i * i + 0.25, { i, 2 * i, glow = { i % 3 }, name = "colour " .. i }
end

local MATERIALS = {}
for i = 1, 12 do
  local glow, coat = i % 3 == 0 and i / 2 or nil, i % 4 == 0 and { i, tint = i > 4 and -i or nil }
  MATERIALS[i] = { glow = glow, coat = coat, is_metal = i % 5 == 0 or nil }
end

local Vector = {}
Vector.__index = Vector
local function vector(x, y) return setmetatable({ x = x, y = y }, Vector) end
function Vector.__add(a, b) return vector(a.x + b.x, a.y + b.y) end
function Vector:sum() return self.x + self.y end

local function hit(n, k)
  if (n + k) % 3 == 0 then return nil end
  return { distance = (n * k) % 7, normal = vector(n, k), kind = "sphere" }
end

local function first_divisor(n)
  for d = 2, 20 do
    if n % d == 0 and n > d then return { d, n // d } end
  end
end

-- Each takes an integer from 1 to COUNT, and the number 5.
local PROGRAMS = {
  function(n) return PRIMES[n % 4 + 1] end,
  function(n) return PRIMES[n] or -1 end,
  function(n) return SQUARES[n - 3] or -1 end,
  function(n) return SPARSE[n - 5] or SPARSE[n / 2] or 0 end,
  function(n) return VOWELS[n] and 1 or 0 end,
  function(n) return ({ false, true })[n % 2 + 1] and 1 or 0 end,
  function(n) return SQUARES[PRIMES[n]] or -2 end,
  function(n) return ({ n, 2 * n, 0.5 })[n % 3 + 1] end,
  function(n) return ({})[n] or n end,
  function(n) return ({ 5, false, n })[n % 3 + 1] or -1 end,
  function(n) return ({ { 1 }, { 2, 3 }, {} })[n % 3 + 1][n // 3 % 2 + 1] or -1 end,
  function(n) return ({ { x = n > 20 and n or nil }, { x = 2 }, {} })[n % 3 + 1].x or -1 end,
  function(n)
    local material = MATERIALS[n % 12 + 1]
    local coat = material.coat and material.coat[1] + (material.coat.tint or 0.5) or material.coat == false and 7 or 9
    return (material.glow or 0) + (material.is_metal and 100 or 0) + (material.glow == nil and 1000 or 0) + coat
  end,
  function(n) return PALETTE[n % 20 + 1][n % 2 + 1] end,
  function(n)
    local items = { 1, 2 }
    if n > 9 then items[3] = n end
    return items[n % 4 + 1] or -1
  end,
  function(n) return MOVES[n % 3 + 1][n // 3 % 3 + 1] end,
  function(n)
    local colour = PALETTE[n]
    if colour == nil then return -1 end
    return colour[1] + colour[#colour] + colour.glow[1]
  end,
  function(n)
    local colour = PALETTE[n] or PALETTE[2]
    return colour[1] + colour.glow[1]
  end,
  function(n) return (({ vector(1, n), vector(n, n) })[n % 2 + 1] + vector(1, 1)):sum() end,
  function(n)
    local found = hit(n, 2)
    return found and found.distance + found.normal:sum() + #found.kind or -1
  end,
  function(n)
    local found = hit(n, 1) or hit(n, 2) or error "missed"
    return found.normal.y
  end,
  function(n)
    local found = n > 9 and { n }
    if found and n > 20 then found[1] = 0 end
    if not found then return -1 end
    return found[1]
  end,
  function(n)
    local factors = first_divisor(n)
    return factors ~= nil and 100 * factors[1] + factors[2] or 0
  end,
  function(n, count)
    local best
    for k = 1, count do
      local found = hit(n, k)
      if found and (not best or found.distance < best.distance) then best = found end
    end
    return best and 10 * best.distance + best.normal.y or -1
  end,
  function(n, count)
    local best
    for k = 1, count do
      if not best or n * k % 7 > best.score then best = { score = n * k % 7, place = k } end
    end
    return best and best.place or -1
  end,
  function(n, count)
    local current, previous = { { n } }, nil
    for k = 1, count do
      previous, current = current, { { current[1][1] + k } }
    end
    return previous and previous[1][1] or -1
  end,
  function(n, count)
    local list
    for k = 1, count do
      list = { value = n + k, next = list }
    end
    return list and list.next and list.next.value or -1
  end,
  function(n, count)
    local last = hit(n, 0)
    for k = 1, count + n % 2 do
      if last and last.distance == 3 then break end
      last = hit(n, k)
    end
    return last and last.normal:sum() or -1
  end,
  function(n, count)
    local kept, total = hit(n, 1), 0
    for _ = 1, count do
      if kept then total = total + kept.distance end
      kept = nil
    end
    return total
  end,
  function(n)
    local function counter()
      if n % 2 == 0 then return end
      local calls = n
      return {
        next = function()
          calls = calls + 1
          return calls
        end,
      }
    end
    local made = counter()
    return made and made.next() * made.next() or 0
  end,
}

local on_tiles = gpu.kernel(function(out, ns, count, first, last)
  for k in gpu.unroll(first, last) do
    out[k]:store(gpu.bid(1), gpu.broadcast(PROGRAMS[k](ns:load(gpu.bid(1), 32), count), 32))
  end
end)

local on_scalars = gpu.kernel(function(out, ns, count, first, last)
  for k in gpu.unroll(first, last) do
    out[k][gpu.bid(1)] = PROGRAMS[k](ns[gpu.bid(1)], count)
  end
end)

local function check(kernel, blocks, first, last, count)
  local out = gpu.zeros({ #PROGRAMS, COUNT }, "f64")
  kernel:launch(blocks, out, gpu.arange(COUNT, "i32"), count, first, last)
  for k = first, last do
    local want = {}
    for n = 1, COUNT do
      want[n] = PROGRAMS[k](n, count)
    end
    plain.same(want, out[k], nil, "program " .. k)
  end
end

support.each_device("choices at run time", function()
  it("give what Lua gives, for each element", function() check(on_tiles, 2, 1, #PROGRAMS, 5) end)
  it("give what Lua gives, for each block", function() check(on_scalars, COUNT, 1, #PROGRAMS, 5) end)

  it("read and write an array's row for each element", function()
    local function step(P, Q, i)
      local total, row = 0, i % 2 == 0 and Q[i][1] or Q[i][2]
      for _, value in ipairs(P[i]) do
        total = total + value
      end
      for j = 1, #row do
        total = total + j * row[j]
      end
      if i > 2 then P[i][2] = total + Q[i][i % 2 + 1][3] end
    end
    local P, Q, ids = plain.small({ 9, 3 }, "f32"), plain.small({ 9, 2, 4 }, "f32"), { 7, 2, 9, 4, 3 }
    local want = P:totable()
    for _, i in ipairs(ids) do
      step(want, Q:totable(), i)
    end
    gpu.kernel(function(chosen) step(P, Q, chosen:load(1, 5)) end):launch(1, gpu.array(ids, "i32"))
    assert.same(want, P:totable())
  end)
end)

plain.on_cpu("choices at run time", function()
  it("keep their loops rolled, and may make no trip", function()
    for k = 1, #PROGRAMS do
      for _, count in ipairs { 0, 1, 4100 } do
        check(on_tiles, 2, k, k, count)
        check(on_scalars, COUNT, k, k, count)
      end
    end
  end)

  it("see a change in the table", function()
    local weights, keys = { 1, 2 }, gpu.array({ 2, 1 }, "u8")
    local function weight(key) return weights[key] end
    for value = 1, 5 do
      weights[2] = value
      plain.same({ value, 1 }, gpu.map(weight, keys))
    end
    weights[3] = 0.5
    plain.same({ 0.5, 5 }, gpu.map(weight, keys + 1))
  end)

  it("may be stacked, and leave padding alone", function()
    local out = gpu.zeros { 3, 2 }
    gpu
      .kernel(function(keys)
        local key = keys:load(1, 4)
        out:store({ 1, 1 }, gpu.stack({ PRIMES[key], PALETTE[key][2] }, 2))
      end)
      :launch(1, gpu.array({ 4, 1, 2 }, "i32"))
    assert.same({ { 7, 6 }, { 2, 0 }, { 3, 2 } }, out:totable())
  end)

  it("explain what is missing, or cannot be chosen", function()
    local function fails(body, text)
      local source = [[local list, rows, long = { 1, 2 }, { { 1, a = "x" }, { 2, a = "y" } }, gpu.arange(1025):totable()
        gpu.kernel(function(x, P) local i = x:load(1, 3)
        %s end):launch(1, gpu.arange(3), gpu.zeros({ 2, 2 }, "i64"))]]
      local message = kernels.error_of(source:format(body))
      assert.matches("^test:3: ", message)
      assert.matches(text, message, 1, true)
    end
    fails("x:store(1, list[i])", "attempt to use a nil value")
    fails("x:store(1, rows[i][1])", "as a table")
    fails("x[1] = #rows[i].a", '"x" or "y"')
    fails("local t = { {}, { 1 } }; local row = t[i]; t[2][1] = 5; x:store(1, i)", "cannot change this table")
    fails("list[i] = 1", "cannot change the host's table")
    fails("local own = { 1 }; own[i] = 1", "a table's key must be known at compile time")
    fails("x:store(1, long[i])", "at most 1024 items")
    fails("x:store(1, ({ true, false })[i] and 1 or 0)", "lacks the key")
    fails("x:store(1, ({ 1, false })[i] or 0)", "lacks the key")
    fails("x:store(1, ({ {}, {}, { v = 1 } })[i].v + i)", "attempt to use a nil value")
    fails("x:store(1, ({ math.sin, math.cos })[i](1))", "depending on a run-time key")
    fails("local t = { {}, { v = true }, { v = false } }; x:store(1, t[i].v and 1 or 0)", "nil or true")
    fails("local a = i > 1 and {} or nil; x:store(1, a == rows[1] and 1 or 0)", "test it first")
    fails("x:store(1, P[i][1])", "index 3 of P is out of range")
    fails("P[i][1] = 1", "index 3 of P is out of range")
    fails("x:store(1, P[i][0])", "there is no index 0")
    for _, use in ipairs { "P[i] * 2", "P[i]:sum()", "P[i] == 0", "pairs(P[i])" } do
      fails(("x:store(1, %s)"):format(use), "needs an index for each axis")
    end
    fails("x:store(1, P[i])", "not an array's row for each element")
  end)
end)

describe("gpu.constant", function()
  it("makes a number, or those of a table, compile-time", function()
    local out = gpu.zeros(1, { device = "cpu" })
    for _, wrap in ipairs { function(n) return n end, function(n) return { { n } } end } do
      local kernel = gpu.kernel(function(x)
        x = gpu.constant(x)
        out[1] = (type(x) == "table" and x[1][1] or x) + #("a"):reverse()
      end)
      assert.is_true(kernels.compiles(kernel.launch, kernel, 1, wrap(1)))
      assert.is_true(kernels.compiles(kernel.launch, kernel, 1, wrap(2)))
      assert.is_false(kernels.compiles(kernel.launch, kernel, 1, wrap(1)))
      assert.equal(2, out[1])
    end
    assert.equal(3, gpu.constant(3))
  end)

  it("refuses what cannot be known", function()
    for value, text in pairs { ["gpu.bid(1)"] = "block id", x = "an array", ["x:load(1, 2)"] = "f32 tile" } do
      local source = "gpu.kernel(function(x) x[1] = gpu.constant(%s, 'the size') end):launch(1, gpu.ones(2))"
      assert.matches("the size must be known at compile time.*" .. text, kernels.error_of(source:format(value)))
    end
  end)
end)
