-- The matrix products of a random kernel: alone, and in the loops that the compiler pipelines.
local Writer = require "fuzz.writer"
local dtypes, map, list, with = Writer.dtypes, Writer.map, Writer.list, Writer.with

local MOST_OPERAND_BYTES = 16 << 10

local function sums_of(input)
  if input == "f64" or input == "i64" then return input end
  return dtypes[input].kind == "float" and "f32" or "i32"
end

local function input_dtype(w) return w:pick "f16 f16 f16 bf16 bf16 bf16 f32 f32 i8 u8 f8e4m3 f8e5m2 f64 i32 i16 i64" end

-- The shape with other last two sides.
local function matrix(shape, rows, columns) return with(with(shape, #shape - 1, rows), #shape, columns) end

local function depth_for(w, input, shape)
  local longest = math.max(w.bits(with(shape, #shape, 1)), w.bits(with(shape, #shape - 1, 1)))
  local most = math.min(7, math.floor(math.log(MOST_OPERAND_BYTES // dtypes[input].bytes, 2)) - longest)
  local step = math.floor(math.log(32 // dtypes[input].bytes, 2)) -- of the tensor cores
  most = math.min(most, math.max(step, w.most_bits - longest, w.direct and 7 or 0))
  return w:side(math.max(0, math.min(most, w:detour(15) and w:random(0, 4) or step + w:pick { 0, 0, 1, 1, 2, 2, 3 })))
end

-- A load that moves with the loop along `k_axis`, and with a block id along the other.
local function streamed(w, dtype, shape, k_axis)
  local counter = w.scope.counter
  local tiles, extents = {}, {}
  for axis, side in ipairs(shape) do
    if axis == k_axis and counter and w:chance(90) then
      tiles[axis], extents[axis] = counter.name, counter.most * side
    else
      tiles[axis], extents[axis] = w:start(side, false, 3)
    end
  end
  local pad, turn = w:pad(dtype), w:chance(30)
  if turn then
    local function turned(items) return matrix(items, items[#items], items[#items - 1]) end
    tiles, extents, shape = turned(tiles), turned(extents), turned(shape)
  end
  local call = "load"
  if w:detour(10) then
    call, tiles =
      "load_at",
      map(
        tiles,
        function(tile, axis) return ("(%s - 1) * %d + %d"):format(tile, shape[axis], w:pick { 1, 1, 17, -15, 2, 0 }) end
      )
  end
  local view = w:input(dtype, extents)
  local text = ("%s:%s(%s, %s%s)"):format(view, call, list(tiles), list(shape), pad and ", { " .. pad .. " }" or "")
  if call == "load" and w:chance(10) then -- the same tile, or with its rows in another order
    local indices = map(tiles, function(tile, axis)
      local place = w:counting(shape, axis)
      if axis < #shape and w:chance(60) then place = ("%s[(%s) %% 40 + 1] + %s"):format(w.numbers, place, place) end
      return ("(%s - 1) * %d + %s"):format(tile, shape[axis], place)
    end)
    text = ("%s:gather(%s, { %s })"):format(view, list(indices), pad or w:pad(dtype, true) or "")
  end
  return turn and text .. ":transpose()" or text
end

-- The name of a tile whose elements are at most 8.
local function operand(w, dtype, shape, k_axis)
  local way = w:random(14, 20)
  if not w:detour(w.scope.counter and 35 or 55) then
    return w:let(streamed(w, dtype, shape, k_axis), dtype, shape, 4).name
  end
  if way <= 15 then
    return w:let(("%s:astype %q"):format(streamed(w, w:pick "u8 f32 f16", shape, k_axis), dtype), dtype, shape, 8).name
  end
  if way <= 17 then
    local scale = w:load(dtype, with(shape, w:random(#shape), 1)).name
    return w:let(("(%s + %s):astype %q"):format(streamed(w, dtype, shape, k_axis), scale, dtype), dtype, shape, 8).name
  end
  return (w:small(w:value(dtype, shape), 8))
end

local function multiply(w, input, a, b, acc)
  local tf32 = input == "f32" and w:chance(60) and ", { tf32 = true }" or ""
  if not acc then return ("gpu.matmul(%s, %s%s)"):format(a, b, tf32) end
  return (w:chance(w.splits and 95 or 75) and "gpu.mma(A, B, C%s)" or "C + gpu.matmul(A, B%s)")
    :format(tf32)
    :gsub("%u", { A = a, B = b, C = acc })
end

local function operands(w, input, shape, depth)
  local rank = #shape
  return operand(w, input, with(shape, rank, depth), rank), operand(w, input, with(shape, rank - 1, depth), rank - 1)
end

function Writer:product(dtype, shape)
  if #shape < 2 or #shape > 3 then return nil end
  local input = input_dtype(self)
  local a, b = operands(self, input, shape, depth_for(self, input, shape))
  local acc = self:chance(40) and self:small(self:value(sums_of(input), shape), self.STEP) or nil
  return self:convert(multiply(self, input, a, b, acc), dtype, shape, 2 * self.STEP)
end

local function accumulator(w, input, shape)
  local dtype = sums_of(input)
  if w:chance(w.splits and 5 or 25) then return w:variable(w:value(dtype, shape)) end
  return w:variable(
    w:let(("gpu.full(%s, %d, %q)"):format(list(shape), w:chance(85) and 0 or 2, dtype), dtype, shape, 2)
  )
end

-- Something else that happens in a loop of products.
local function aside(w, acc)
  w:assertion(acc)
  local way = w:detour(20) and w:random(6)
  if not way then return end
  if way == 1 then
    w:line("if %s then break end", w:test())
  elseif way == 2 then
    w:report(w:chance(50) and acc or w:load("i32", {}))
  elseif way == 3 then
    w:store(acc)
  elseif way <= 5 then
    w:line(
      "%s = %s + %s",
      acc.name,
      acc.name,
      w:let(streamed(w, acc.dtype, acc.shape, #acc.shape), acc.dtype, acc.shape, 4).name
    )
  elseif way == 6 then
    w:statement { acc }
  end
end

-- One or more sums of products, which may share an operand or stand under a branch.
local function sums(w, input, shape)
  local rank, depth = #shape, depth_for(w, input, shape)
  local accs =
    { accumulator(w, input, shape), w.bits(shape) <= 13 and w:chance(25) and accumulator(w, input, shape) or nil }
  local fixed = w:chance(20) and operand(w, input, with(shape, rank, depth), rank)
  local function step()
    if w:chance(40) then w:assertion() end
    local a = fixed or operand(w, input, with(shape, rank, depth), rank)
    for i = 1, #accs + (w:chance(12) and 1 or 0) do
      local acc = (accs[i] or accs[1]).name
      local function add()
        if i > 1 and w:chance(40) then a = operand(w, input, with(shape, rank, depth), rank) end
        w:line("%s = %s", acc, (multiply(w, input, a, operand(w, input, with(shape, rank - 1, depth), rank - 1), acc)))
      end
      local outer = a
      if w:detour(12) then
        w:branch(add, w:chance(30) and function()
          a = outer
          add()
        end)
        a = outer
      else
        add()
      end
    end
    aside(w, accs[1])
  end
  w:counted_loop(12, w.scope.loops == 0 and w:chance(10) and function() w:counted_loop(4, step) end or step)
  if w:chance(10) and w.scope.loops < 2 then w:counted_loop(4, step) end
  return accs
end

-- As attention: a product, arithmetic with reductions on its result, and a second product from that.
local function chain(w, input, shape)
  local rank = #shape
  local width = w:side(
    math.min(
      w:random(4, 7),
      14 - w.bits(with(shape, rank, 1)),
      13 - w.bits(with(shape, rank - 1, 1)) - dtypes[input].bytes // 4
    )
  )
  local scores, column = with(shape, rank, width), with(shape, rank, 1)
  local depth, wide = depth_for(w, input, scores), sums_of(input)
  local queries = w:chance(80) and operand(w, input, with(shape, rank, depth), rank)
  local acc, top = accumulator(w, input, shape), accumulator(w, input, column)
  w:counted_loop(12, function(counter)
    local a = queries or operand(w, input, with(shape, rank, depth), rank)
    local keys = operand(w, input, matrix(shape, depth, width), rank)
    local s = w:let(multiply(w, input, a, keys), wide, scores, w.STEP).name
    if w:chance(30) then
      w:line("if %s then %s = gpu.where(gpu.arange(%d) <= %s * 9, %s, -5) end", w:test(), s, width, counter.name, s)
    end
    if w:chance(20) then w:line("%s = %s + %s", s, s, w:let(streamed(w, wide, scores, rank), wide, scores, 4).name) end
    local new = w:let(("gpu.maximum(%s, %s:max(%d))"):format(top.name, s, rank), wide, column, math.huge).name
    local p = w:let(('((%s - %s):astype "i32" & 3):astype %q'):format(new, s, input), input, scores, 3).name
    local faded = w:chance(70) and ("%s * gpu.where(%s > %s, -1, 1)"):format(acc.name, new, top.name) or acc.name
    w:line(
      "%s = %s",
      acc.name,
      (multiply(w, input, p, operand(w, input, with(shape, rank - 1, width), rank - 1), faded))
    )
    w:line("%s = %s%s", top.name, new, w:chance(50) and (" - %s:sum(%d):astype %q"):format(p, rank, wide) or "")
    aside(w, acc)
  end)
  return { acc, top }
end

-- Square products in any order, whose operands are loads, earlier results and what the last trip left.
local function tangle(w, input, shape)
  local rank, wide = #shape, sums_of(input)
  local side = math.min(shape[rank - 1], (rank > 2 or dtypes[input].bytes > 4) and 32 or 64)
  shape = matrix(shape, side, side)
  local accs = { accumulator(w, input, shape), w:chance(60) and accumulator(w, input, shape) or nil }
  local kept = w:let(operand(w, input, shape, rank), input, shape, 8).name
  w:counted_loop(7, function()
    local operands_so_far, results = { kept }, map(accs, function(acc) return acc.name end)
    local function any(k_axis)
      local way = w:random(10)
      if way <= 2 then return w:pick(operands_so_far) .. (w:chance(25) and ":transpose()" or "") end
      local name = way <= 7 and operand(w, input, shape, k_axis)
        or w:let(
          ('(%s:astype "i32" & 3):astype %q'):format(results[math.min(#results, w:random(4))], input),
          input,
          shape,
          3
        ).name
      operands_so_far[#operands_so_far + 1] = name
      return name
    end
    for left = w:random(2, 3), 1, -1 do
      local a, b, acc = any(rank), any(rank - 1), w:pick(accs).name
      if left > 1 and w:chance(50) then
        results[#results + 1] = w:let(multiply(w, input, a, b, w:chance(20) and acc), wide, shape, math.huge).name
      else
        w:line("%s = %s", acc, (multiply(w, input, a, b, acc)))
      end
    end
    if w:chance(40) then w:line("%s = %s", kept, any(rank)) end
    aside(w, accs[1])
  end)
  return accs
end

-- One product whose operands are too deep for shared memory.
local function deep(w, input, shape)
  local rank = #shape
  if w.bits(shape) < 10 or w.bits(shape) > 12 or w.jobs > 20 or w:chance(70) then return sums(w, input, shape) end
  local depth = w:pick { 4, 4, 3 } * (1 << 16)
    // dtypes[input].bytes
    >> math.max(w.bits(with(shape, rank, 1)), w.bits(with(shape, rank - 1, 1)))
  local acc = accumulator(w, input, shape)
  local a, b =
    streamed(w, input, with(shape, rank, depth), rank), streamed(w, input, with(shape, rank - 1, depth), rank - 1)
  w:line("%s = %s", acc.name, (multiply(w, input, a, b, acc.name)))
  return { acc }
end

-- A total of the largest size, to which each product is added once it has been scaled.
local function scaled(w, input)
  local shape = w:pick { { 256, 128 }, { 128, 256 }, { 128, 224 }, { 256, 112 }, { 64, 256 } }
  local acc, depth = accumulator(w, input, shape), depth_for(w, input, shape)
  w:counted_loop(6, function()
    local term = multiply(w, input, operands(w, input, shape, depth))
    for axis = 1, 2 do
      local line = with(shape, axis, 1)
      if w:chance(50) then
        term = ("%s * %s"):format(term, w:let(streamed(w, acc.dtype, line), acc.dtype, line, 4).name)
      end
    end
    w:line("%s = %s + %s", acc.name, acc.name, term)
    aside(w, acc)
  end)
  return { acc }
end

-- As attention's backward pass: a result of two warpgroups is an operand both ways round.
local function traded(w, input)
  local rows, width = w:pick { 64, 64, 128 }, w:pick { 32, 64, 64 }
  local shape, scores, other = { 128, width }, { 128, rows }, { rows, width }
  local keys, accs = operand(w, input, shape, 2), { accumulator(w, input, shape), accumulator(w, input, other) }
  w:counted_loop(7, function()
    local queries = operand(w, input, other, 1)
    local s = multiply(w, input, keys, queries .. ":transpose()")
    s = w:let(('(%s:astype "i32" & 3):astype %q'):format(s, input), input, scores, 3).name
    local steps = { { s, queries }, { s .. ":transpose()", keys } }
    for _, i in ipairs(w:pick { { 1, 2 }, { 1, 2 }, { 2, 1 }, { 1, 1, 2 } }) do
      w:line("%s = %s", accs[i].name, (multiply(w, input, steps[i][1], steps[i][2], accs[i].name)))
    end
    aside(w, w:pick(accs))
  end)
  return accs
end

-- A loop of products, and what is done with its results.
function Writer:pipeline()
  local input = self.direct and self:pick "f16 f16 f16 bf16 bf16 bf16 i8 f8e4m3 f32" or input_dtype(self)
  local tensor = dtypes[input].bytes <= 2 and input ~= "i16" or input == "f32" and self:chance(50)
  local rows = tensor and self:pick { 6, 6, 6, 6, 7, 7, 7, 8, 5, 4, 2 } or self:random(2, 6)
  if self.direct then rows = math.max(rows, 6) end
  local columns =
    math.min(tensor and self:pick { 3, 4, 4, 5, 5, 6, 6, 6, 7, 7, 8, 1 } or self:random(2, 6), self.most_bits - rows)
  local shape = { self:side(rows), self:side(columns) }
  if rows + columns <= 11 and self:detour(15) then table.insert(shape, 1, self:random(3)) end
  local others = self.splits and self:chance(90) and {} or { deep, chain, tangle }
  local function run()
    self:assertion()
    local kinds = self.wide and tensor and { scaled, traded } or { sums, table.unpack(others) }
    for _, result in ipairs(self:pick(kinds)(self, input, shape)) do
      self:assertion(result)
      if self:chance(40) then
        local bias = self:value(result.dtype, self:within(result.shape))
        result = self:convert(
          ("%s + %s"):format(result.name, (self:small(bias, 8))),
          self:pick "f32 f16 bf16 i32",
          result.shape,
          math.huge
        )
      end
      self:store(result)
    end
  end
  local way = self:random(12)
  return way == 1 and self:branch(run) or way == 2 and self:counted_loop(3, run) or run() or true
end
