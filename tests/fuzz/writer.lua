-- What the generators of tile kernels share: seeded choices, dtypes, shapes, and the text of a script.
local Writer = {}
Writer.__index = Writer

-- `whole` is the greatest magnitude up to which the dtype holds every integer.
local dtypes = {
  bool = { kind = "bool", bytes = 1, whole = 1 },
  f8e4m3 = { kind = "float", bytes = 1, whole = 16 },
  f8e5m2 = { kind = "float", bytes = 1, whole = 8 },
  f16 = { kind = "float", bytes = 2, whole = 2048 },
  bf16 = { kind = "float", bytes = 2, whole = 256 },
  f32 = { kind = "float", bytes = 4, whole = 2 ^ 24 },
  f64 = { kind = "float", bytes = 8, whole = 2 ^ 53 },
}
for _, bits in ipairs { 8, 16, 32, 64 } do
  dtypes["i" .. bits] = { kind = "integer", bytes = bits // 8, whole = 2 ^ (bits - 1) - 1 }
  dtypes["u" .. bits] = { kind = "integer", bytes = bits // 8, whole = 2 ^ bits - 1, unsigned = true }
end
Writer.dtypes = dtypes

function Writer.new(seed)
  return setmetatable({ state = seed * 0x9E3779B97F4A7C15, names = 0, head = {}, body = {}, indent = 1 }, Writer)
end

-- ---- Choices

-- From low to high, or from 1 to low.
function Writer:random(low, high)
  if not high then
    low, high = 1, low
  end
  self.state = self.state * 6364136223846793005 + 1442695040888963407
  return low + (self.state >> 33) % (high - low + 1)
end

function Writer:chance(percent) return self:random(100) <= percent end

-- For what takes a loop of products off its fastest path: too many such chances would leave that path untried.
function Writer:detour(percent) return self:chance(percent) and (not self.direct or self:chance(12)) end

-- Whether to leave out what keeps a kernel within the rules, so that an automatic check may fail.
function Writer:slip() return self:chance(self.careless) end

-- From a list, or from the words of a string.
function Writer:pick(list)
  if type(list) == "string" then
    local words = {}
    for word in list:gmatch "%S+" do
      words[#words + 1] = word
    end
    list = words
  end
  return list[self:random(#list)]
end

-- Calls one of `ways`, each { weight, function }, until one returns something. One that does not apply writes nothing.
function Writer:try(ways, ...)
  local total = 0
  for _, way in ipairs(ways) do
    total = total + way[1]
  end
  while true do
    local at = self:random(total)
    for _, way in ipairs(ways) do
      at = at - way[1]
      if at <= 0 then
        local result = way[2](self, ...)
        if result then return result end
        break
      end
    end
  end
end

function Writer:shuffled(count)
  local order = {}
  for i = 1, count do
    table.insert(order, self:random(i), i)
  end
  return order
end

function Writer:integer_dtype() return self:pick "i32 i32 i32 i64 i64 u32 u64 i8 u8 i16 u16" end
function Writer:float_dtype() return self:pick "f32 f32 f32 f32 f16 f16 bf16 bf16 f64 f8e4m3 f8e5m2" end
function Writer:dtype()
  return self:chance(5) and "bool" or self:chance(50) and self:float_dtype() or self:integer_dtype()
end

-- ---- Shapes

function Writer.map(list, f)
  local mapped = {}
  for i, item in ipairs(list) do
    mapped[i] = f(item, i)
  end
  return mapped
end

-- A copy of the list with another item at `at`.
function Writer.with(list, at, item)
  local copy = table.move(list, 1, #list, 1, {})
  copy[at] = item
  return copy
end

function Writer.list(items) return #items == 0 and "{}" or "{ " .. table.concat(items, ", ") .. " }" end

function Writer.size(shape)
  local size = 1
  for _, side in ipairs(shape) do
    size = (size + 0.0) * side < 2 ^ 62 and size * side or 1 << 62 -- a size that wrapped would pass for a small one
  end
  return size
end

-- Of the size, with each side rounded up to a power of two.
function Writer.bits(shape)
  local bits = 0
  for _, side in ipairs(shape) do
    bits = bits + math.ceil(math.log(side, 2))
  end
  return bits
end

-- A side that rounds up to 2^bits.
function Writer:side(bits)
  if self.round and bits > 4 and self:chance(60) then
    local unit = 1 << self:random(3, bits - 2)
    return (1 << bits - 1) + unit * self:random((1 << bits - 1) // unit - 1)
  end
  return bits > 1 and self:chance(self.odd) and self:random((1 << bits - 1) + 1, 1 << bits) or 1 << bits
end

function Writer:shape(rank, bits)
  local shares = {}
  for axis = 1, rank do
    shares[axis] = 0
  end
  for _ = 1, rank > 0 and bits or 0 do
    local axis = self:chance(25) and rank or self:random(rank)
    shares[axis] = shares[axis] + 1
  end
  if rank > 1 and self:chance(15) then shares[self:random(rank)] = 0 end
  return Writer.map(shares, function(share) return self:side(share) end)
end

-- ---- Text

function Writer:name(prefix)
  self.names = self.names + 1
  return prefix .. self.names
end

function Writer:line(format, ...) self.body[#self.body + 1] = ("  "):rep(self.indent) .. format:format(...) end

-- A local of the host, before the kernel.
function Writer:host(prefix, format, ...)
  local name = self:name(prefix)
  self.head[#self.head + 1] = ("local %s = %s"):format(name, format:format(...))
  return name
end

-- Calls `f` one level further in, with the fields of `scope` over those of the present scope.
function Writer:inside(scope, f)
  local outer = self.scope
  scope.values, scope.indices = Writer.with(outer.values, 0), Writer.with(outer.indices, 0)
  self.scope, self.indent = setmetatable(scope, { __index = outer }), self.indent + 1
  f()
  self.scope, self.indent = outer, self.indent - 1
end

return Writer
