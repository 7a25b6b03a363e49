-- Each function runs in plain Lua and in a kernel, where its arguments are not known at compile time.
local gpu = require "gpu"
local kernels = require "front.kernels"

local MAX, MIN = math.maxinteger, math.mininteger
local PAIRS = { { 0, 0 }, { 3, 5 }, { 7, 2 }, { -4, 3 }, { 1, -1 } }

local function agrees(body, inputs, dtype)
  local source = "return function(a, b)\n" .. body .. "\nend"
  local f = kernels.run(source)
  local stripped = load(string.dump(load(source), true), "", "b", package.loaded._G)()
  for _, input in ipairs(inputs or PAIRS) do
    local want = { f(table.unpack(input)) }
    for i, value in ipairs(want) do
      want[i] = value == true and 1 or value or 0
    end
    for _, version in ipairs { f, stripped } do
      assert.same(want, kernels.results(#want, dtype or "f64", version, table.unpack(input)), table.concat(input, ", "))
    end
  end
end

describe("a kernel's Lua", function()
  setup(function() gpu.use "cpu" end)

  it("has Lua's operators, with constants on either side", function()
    agrees [[return a + b, a - 1, 1 - a, 2 * a, a / 4, a // 2, a % 3, -a, ~a, a << 1, a >> 62, 1 << b, a & 6, 9 | a,
        a ~ b,
      a ^ 2, 2 ^ b, a + 0.5, a // 0.5, a % -3, 300 - a, a - 300, 2 ^ 3 | a]]
    agrees [[return a < b, a <= b, a > 1, a >= 1.0, 1 < a, a == 3, a ~= 3.0, a == b, a == "3", a ~= nil, not a,
      (a < b) == (b > 2), a == true, "a" < "b", 1000 > a]]
    agrees("return a < b, not (a < b), a >= b, a ~= a", { { 0 / 0, 1.0 }, { 1.0, 0 / 0 }, { 1.0, 2.0 } })
  end)

  it("takes 0 as true, and gives the operands of and and or", function()
    agrees "return a and b, a or b, nil or a, false or b, a > b and a or b, a > 0 and b > 0, a > 0 or b > 0"
    agrees "local v = a > 0 and a; return v or -1, v and 1 or 2"
  end)

  it("takes a NaN or infinite limit of a for as Lua does", function()
    local NAN, HUGE = 0 / 0, math.huge
    for _, step in ipairs { "1", "-1", "0.5", "-0.5" } do
      local body = ("local n = 0; for _ = a, b, %s do n = n + 1; if n == 9 then break end end; return n"):format(step)
      agrees(body, { { 1, NAN }, { MIN, NAN }, { MIN, -HUGE }, { MAX, HUGE }, { 1, HUGE }, { NAN, 1.0 }, { 1.0, NAN } })
    end
  end)

  it("counts the trips of a for as Lua does, at the ends of the integers too", function()
    local function trips(step)
      return ([[
        local n, last = 0, 0
        for i = a, b, %s do n, last = n + 1, i; if n == 9 then break end end
        return n, last]]):format(step)
    end
    local ends = {
      { 1, 5 },
      { 5, 1 },
      { 2, 2 },
      { MAX - 2, MAX },
      { MIN + 2, MIN },
      { MIN, MAX },
      { MAX, MIN },
      { 1, MIN },
      { MIN, MIN },
    }
    for _, step in ipairs { "1", "-1", "3", "-2", "math.maxinteger", "1 << 63", "a % 3 + 1", "a % 2 * 4 - 1" } do
      agrees(trips(step), ends, "i64")
      agrees(trips(step), { { 1, 3.5 }, { 3, 0.5 }, { -2, 1 / 0 }, { 2, -1 / 0 } }, "i64")
    end
    agrees("local n = 0; for _ = 1, b do n = n + 1 end; return n", { { 0, MIN }, { 0, 0 }, { 0, 4 }, { 0, 0 / 0 } })
    agrees [[
      local s = 0; for x = a, b, 0.1 do s = s + x end; for x = 1.0, a do s = s + x end;
        for x = a, b, -0.75 do s = s - x end return s]]
  end)

  it(
    "keeps a variable that a loop of no trips would have set",
    function() agrees "local x = -1; for i = 1, a do x = i end; return x" end
  )

  it("uses what only later trips have set", function()
    agrees "local s, last = 0; for i = 1, a do if i > 1 then s = s + last * b end; last = i end; return s"
    agrees [[
      local s, last = 0; for i = 1, a do for j = 2, i do if j > 2 then s = s + last[1] end end; last = { i } end;
        return s]]
  end)

  it(
    "loops with goto",
    function() agrees "local n = 0; ::top:: n = n + 2; for i = 1, b do if n + i < a then goto top end end; return n" end
  )

  it(
    "inlines calls, with varargs and many results",
    function()
      agrees [[
      local function count(...) return select("#", ...), ... end
      local function last(...) return (select(-1, ...)) end
      local function swap(x, y) if x > y then return y, x end return x, y end
      local t = table.pack(swap(a, b))
      return last(1, a, b), t.n, t[1], (count(nil, nil)), #{ count(a, b) }, count(table.unpack(t))]]
    end
  )

  it(
    "shares and closes captured variables",
    function()
      agrees [[
      local function counter() local n = a; return function() n = n + b; return n end, function() return n end end
      local up, see = counter()
      for _ = 1, a do up() end
      local list = {}
      for _, i in ipairs { 1, 2, 3 } do list[i] = function() i = i + a; return i end end
      return see(), list[1](), list[1](), list[3]()]]
    end
  )

  it(
    "recurses to a depth that arguments decide",
    function()
      agrees "local function fib(n) if n < 2 then return n end return fib(n - 1) + fib(n - 2) end; return fib(a) + b"
    end
  )

  it(
    "has metatables, and carries objects through branches and loops",
    function()
      agrees [[
      local C = {}
      C.__index = C
      local function new(re, im) return setmetatable({ re = re, im = im }, C) end
      function C.__add(x, y) return new(x.re + y.re, x.im + y.im) end
      function C.__mul(x, y) return new(x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re) end
      function C.__unm(x) return new(-x.re, -x.im) end
      function C.__eq(x, y) return x.re == y.re and x.im == y.im end
      function C.__lt(x, y) return #x < #y end
      function C.__len(x) return x.re * x.re + x.im * x.im end
      function C:__call(k) return self.re * k end
      function C:sum() return self.re + self.im end
      local z, c, before = new(0, 0), new(a / 8, b / 8), new(9, 9)
      for _ = 1, a do before, z = z, z * z + c; if #z > 4 then break end end
      z = a > b and -z or z
      local log = setmetatable({}, { __newindex = function(t, k, v) rawset(t, k, v * 2) end, __index = function(_,
        k) return k end })
      log[1] = a; log[1] = log[1] + log[5]
      return z:sum(), before.re, z == c, c == new(a / 8, b / 8), z < c, z(2), log[1], getmetatable(z) == C]]
    end
  )

  it(
    "has the table library and iterators",
    function()
      agrees [[
      local t, s = { a, b }, 0
      table.insert(t, 4); table.insert(t, 1, 8); table.move(t, 1, 2, 4)
      local removed = table.remove(t, 2) + table.remove(t)
      for i, v in ipairs(t) do s = s + i * v end
      for k, v in pairs { x = a, yy = b, 5 } do s = s + #tostring(k) * v end
      local function upto(n) local i = 0; return function() i = i + 1; if i <= n then return i end end end
      for i in upto(a) do s = s + i end
      local words = { "pear", "fig", "apple" }
      table.sort(words, function(x, y) return #x < #y end)
      return s, removed, #t, next {} == nil, table.concat(words, ",") == "fig,pear,apple",
        rawlen(t), t[2.0], rawequal(t, t)]]
    end
  )

  it(
    "has strings at compile time",
    function()
      agrees [[
      local t = { k3 = 1, k7 = 2 }
      return t["k" .. a] or 0, #("%d:%5.1f%%"):format(3, 2), ("abc"):byte(2), tonumber "0x10", ("a,b"):find ",",
        type(a) == "number", type(a < b) == "boolean", math.type(a / 1) == "float", tostring(1e15) == "1e+15",
        2.0 .. "" == "2.0"]]
    end
  )

  it("has the math library", function()
    local body = [[
      local whole, part = math.modf(a / 2)
      return math.floor(a / 2), math.ceil(a / 2), math.abs(a), math.min(a, b, 2), math.max(a, b + 0.5), math.fmod(a, 3),
        math.sqrt(a * a), whole, part, math.rad(a), math.deg(a), math.log(8 * b * b + 8, 2) > 3, math.floor(a / 3) & 1,
        math.atan(a, 1) < 1, math.huge > a, math.pi]]
    agrees(body)
    agrees(body, { { 2.5, -0.25 }, { -7.5, 1.0 } })
    agrees "return math.ult(a, b), math.tointeger(a)"
  end)

  it("reads constants and lines past the short encodings", function()
    local items = {}
    for i = 1, 400 do
      items[i] = i + 0.5
    end
    agrees(("local t = { %s }%s return t[399] + a, a + 1000.25, #t"):format(table.concat(items, ", "), ("\n"):rep(300)))
  end)

  it("reads every size of integer, constructor and name", function()
    agrees("return a ~ 0x7fffffffffffffff, a ~ 0x8000000000000000, a + -70000, a - 70000, a ~ -0x123456789", nil, "i64")
    local items = {}
    for i = 1, 2500 do
      items[i] = 3 * i
    end
    local list = ("local t = { %s, a }"):format(table.concat(items, ", "))
    agrees(list .. "return #t, t[63], t[64], t[65], t[257], t[1023], t[1025], t[2049], t[2501]", { { 3, 5 } })
    local name = ("long"):rep(20)
    agrees(("local t = { k = a }; function t:%s(v) return self.k * v end; return t:%s(b)"):format(name, name))
  end)

  if _VERSION == "Lua 5.4" then
    it(
      "may assign to the variable of a for, in Lua 5.4",
      function()
        agrees [[local list = {}; for i = 1, 3 do list[i] = function() i = i + a; return i end end
        return list[2](), list[2]()]]
      end
    )
  end

  it(
    "gives each trip's closures their own variable, in every kind of for",
    function()
      agrees [[local fs = {}
      for i = 1, 2 do fs[#fs + 1] = function() return i * a end end
      for k, v in ipairs { a, b } do fs[#fs + 1] = function() return k + v end end
      local sum = 0
      for x = 0.5, b do sum = sum + (function() return x end)() end
      for i = a, b do if i == 4 then goto next end sum = sum + (function() return i end)() ::next:: end
      for k in next, { 5, 6, 7 }, 1 do sum = sum + k end
      return fs[1](), fs[2](), fs[3](), fs[4](), sum]]
    end
  )

  it("writes floats as its Lua does", function()
    local source = [[local function show(x) print(x, 1 / 3, "" .. 0.1 + 0.2, x * 1e15, x * 2 ^ 53, x + 0.1) end
      show(2 / 3) show(1.0) print "|" gpu.kernel(show):launch(1, 2 / 3) gpu.kernel(show):launch(1, 1.0)]]
    local host, kernel = kernels.output_of(source):match "^(.*)|\n(.*)$"
    assert.equal(host, kernel)
  end)

  if _VERSION ~= "Lua 5.4" then
    it("has the named varargs of Lua 5.5", function()
      agrees "local function f(x, ...t) return t[1] + x, t.n, t[2.0], not t[3], not t.other, ... end return f(1, a, b)"
      agrees [[local function f(...t) local s = 0 for i = 1, t.n do s = s + i * t[i] end return s end
        return f(a, b, 2), f()]]
      agrees "local function f(...t) t[1], t[3], t.n = t[2], 7, 3 return #t, ... end return f(a, b)"
      agrees [[local function f(...t) t.n = 1 return select('#', ...), (function() return t[2] end)() end
        return f(a, b)]]
      agrees "local function f(...t) if t[1] > 2 then t[2] = 9 end return ... end return f(a, b)"
      local source = "gpu.kernel(function(...t) t.n = -1 print(...) end):launch(1)"
      assert.matches("test:1: vararg table has no proper 'n'", kernels.error_of(source))
    end)

    it("has its declarations of globals and table.create", function()
      agrees "global math, table; local t = table.create(2); t[1] = math.abs(a); return t[1], #t"
      local source = "gpu.kernel(function() global fresh = 1 end):launch(1)"
      assert.matches("test:1: a kernel cannot have definitions of globals", kernels.error_of(source))
    end)
  end

  it("reads names and numbers that come after many other constants", function()
    for _, count in ipairs { 300, 1 << 17 } do
      local items = {}
      for i = 1, count do
        items[i] = i + 0.5
      end
      local unused = ("local never = false; if never then return { %s } end\n"):format(table.concat(items, ","))
      agrees(unused .. [[local t = { scale = 0.375, times = function(self, v) return self.scale * v end }
        return t:times(a), 0.125 - b, b * 0.625, a == 0.875]], { { 3, 5 } })
    end
  end)
end)
