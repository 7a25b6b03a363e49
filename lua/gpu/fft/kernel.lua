-- One trip of a transform through memory. Arrays are {outer, length, inner}, and are transformed along their middle.
--
-- A trip is a pass of Stockham's algorithm, whose radix is as long as a block can hold. A *line* is the elements of one
-- such butterfly. A block takes several lines, and transforms them by passes of small radices.
--
-- An element's place in its line has a digit for each of those radices. A pass holds a list of tiles, one for each
-- value of its own digit, so its butterflies are elementwise. The other digits number the *lanes* of a tile. Each is
-- rounded up to whole bits, so going to the next pass is a permutation of bits, which meets no bank conflicts. With
-- three passes, from the place (a, b, c) to the result's (C, B, A):
--
--     list a, lanes (b, c)    ->    list b, lanes (A, c)    ->    list c, lanes (B, A)
--
-- Places in a line, and positions in an array, count from 0 here.
local butterflies = require "gpu.fft.butterflies"
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"
local tables = require "gpu.fft.tables"

local arange, unroll, where = gpu.arange, gpu.unroll, gpu.where
local times, DIGIT = butterflies.times, tables.DIGIT
local ZEROS = { pad = 0 }

-- ---- Frames

-- The bases of the digits of a lane in pass k, from the lowest.
local function bases_of(passes, k)
  local bases = {}
  for j in unroll(#passes, k + 1, -1) do
    bases[#bases + 1] = passes[j].radix
  end
  for j in unroll(1, k - 1) do
    bases[#bases + 1] = passes[j].radix
  end
  return bases
end

-- The number that the digits from `first` on make in these bits, and whether all are below their bases.
local function number_in(bits, bases, first)
  if first > #bases then return bits, true end
  local base = bases[first]
  local higher, is_real = number_in(bits // covering(base), bases, first + 1)
  local digit = bits % covering(base)
  return higher * base + digit, (digit < base) & is_real
end

local function bits_of(number, bases, first)
  if first > #bases then return number end
  return bits_of(number // bases[first], bases, first + 1) * covering(bases[first]) + number % bases[first]
end

-- Where the elements of pass k's tiles are. Tiles are {lines, lanes}, or {lanes, lines} if neighbours in memory lie
-- `across` the lines.
local function frame_of(trip, passes, k, inner)
  local across, bases, width, later = passes[k].across, bases_of(passes, k), 1, 1
  local frame = { across = across, bases = bases, lanes = 1, inner = 1, column = 0 }
  for j, base in ipairs(bases) do
    frame.lanes, width = frame.lanes * base, width * covering(base)
    if j == #passes - k then later = width end
  end
  local bits = arange(0, width - 1, "i32"):unsqueeze(across and 2 or 1)
  frame.line = arange(0, trip.lines - 1, "i32"):unsqueeze(across and 1 or 2)
  frame.shape, frame.later = across and { width, trip.lines } or { trip.lines, width }, later

  local rest = gpu.astype((gpu.bid(1) - 1) * trip.lines, trip.index) + frame.line
  local function split_off(base)
    local low = rest % gpu.astype(base, trip.index)
    rest = rest // gpu.astype(base, trip.index)
    return low
  end
  if trip.has_inner then frame.inner = split_off(inner) + 1 end
  if trip.columns then frame.column = split_off(trip.columns) end

  -- `done` is the part of a lane's number that is the result's. A spare lane lies outside the arrays.
  frame.lane, frame.done, frame.outer = bits, bits // later, rest + 1
  if width > frame.lanes then
    local lane, is_real = number_in(bits, bases, 1)
    frame.lane, frame.done = lane, number_in(frame.done, bases, #passes - k + 1)
    frame.outer = where(is_real, frame.outer, 0)
  end
  return frame
end

local function place(frame, q) return frame.lane + (q - 1) * frame.lanes end

-- ---- Memory

local function parts(z) return { z:real(), z:imag() } end

local function look_up(roots, row, column) return parts(roots:gather({ row, column + 1 }, ZEROS)) end

local function read(trip, x, frame, position)
  local function at(index) return x.array:gather({ frame.outer, index + 1, frame.inner }, ZEROS) end
  if x.form == "complex" then return parts(at(position)) end
  local re = at(x.form == "pairs" and 2 * position or position)
  local im = x.form == "pairs" and at(2 * position + 1) or gpu.zeros(re.shape)
  return { re:astype(trip.dtype), im:astype(trip.dtype) }
end

-- Along a new first axis, of that side.
local function stacked(tiles, side)
  local list = {}
  for q in unroll(1, side) do
    list[q] = tiles[math.min(q, #tiles)]:unsqueeze(1)
  end
  return gpu.cat(list)
end

local function write(trip, y, frame, positions, list)
  local indices, values = {}, {}
  local function add(position, value)
    indices[#indices + 1], values[#values + 1] = position + 1, value
  end
  for q, z in ipairs(list) do
    local re, im = z[1] * y.scale, z[2] * (y.scale * y.sign) + 0.0 -- the sum leaves no -0 from a conjugate
    if y.form == "pairs" then
      add(2 * positions[q], re)
      add(2 * positions[q] + 1, im)
    else
      add(positions[q], y.form == "real" and re or gpu.complex(re, im))
    end
  end
  -- A GPU's threads would wait for each other between scatters.
  if trip.warps then
    indices, values = { stacked(indices, #indices) }, { stacked(values, #values) }
  end
  for q, value in ipairs(values) do
    y.array:scatter({ frame.outer, indices[q], frame.inner }, value, { outside = "drop" })
  end
end

-- ---- Passes

-- The list of `count` pairs that `rearrange` makes of each part of this one, stacked.
local function rearranged(list, count, rearrange)
  local re, im, out = {}, {}, {}
  for q, z in ipairs(list) do
    re[q], im[q] = z[1], z[2]
  end
  re, im = rearrange(stacked(re, covering(#list))), rearrange(stacked(im, covering(#list)))
  for q in unroll(1, count) do
    out[q] = { re[q], im[q] }
  end
  return out
end

-- The list's digit becomes the highest of the lanes, and the highest of the later ones leaves them.
local function exchanged(list, from, to, radix)
  return rearranged(list, radix, function(all)
    local lines = to.line.size
    all = all:permute(from.across and { 3, 1, 2 } or { 2, 1, 3 }):reshape { lines, -1, covering(radix), to.later }
    all = all:permute({ 3, 1, 2, 4 }):reshape { covering(radix), lines, -1 }
    return to.across and all:transpose() or all
  end)
end

-- Multiplies tile q by the power q of a root. A power is read, or is the product of two that are.
local function twiddled(list, roots, column)
  local out = { list[1] }
  for q in unroll(1, #list - 1) do
    local power = look_up(roots, q < DIGIT and q or q // DIGIT + DIGIT - 1, column)
    if q > DIGIT and q % DIGIT > 0 then power = times(power, look_up(roots, q % DIGIT, column)) end
    out[q + 1] = times(list[q + 1], power)
  end
  return out
end

local function transformed(trip, passes, list, frame, inner)
  for k, pass in ipairs(passes) do
    if k > 1 then
      local next_frame = frame_of(trip, passes, k, inner)
      list, frame = twiddled(exchanged(list, frame, next_frame, pass.radix), pass.roots, next_frame.done), next_frame
    end
    list = butterflies.dft(list)
  end
  return list, frame
end

-- ---- Real transforms

-- If a and b are the terms k and n - k of the transform of n complex numbers, the results are twice those terms for the
-- 2 n real numbers in them. With the other sign it goes back.
local function untangled(a, b, w, sign)
  local re, im, t = a[1] + b[1], a[2] - b[2], times({ a[1] - b[1], a[2] + b[2] }, w)
  return { re + sign * t[2], im - sign * t[1] }, { re - sign * t[2], -im - sign * t[1] }
end

-- Each lane fetches the mirror images of the first half of its terms, and writes both.
local function write_untangled(trip, y, frame, list)
  local n, count, positions, results = #list * frame.lanes, (#list + 1) // 2, {}, {}
  local tile = (#list - frame.lane:minimum(1) - arange(0, count - 1, "i32"):reshape { count, 1, 1 }) % #list
  local lane, rows, columns = bits_of(-frame.lane % frame.lanes, frame.bases, 1), table.unpack(frame.shape)
  local at = tile * (rows * columns) + (frame.across and lane * columns + frame.line or frame.line * columns + lane)
  for q, mirrored in ipairs(rearranged(list, count, function(all) return all:take(at + 1) end)) do
    local k = place(frame, q)
    positions[q], positions[count + q] = where(2 * k <= n, k, -1), where(2 * k < n, n - k, -1)
    results[q], results[count + q] = untangled(list[q], mirrored, look_up(trip.untangle, 1, k), 1)
  end
  write(trip, y, frame, positions, results)
  if #list % 2 == 1 then return end
  local middle = list[count + 1]
  write(trip, y, frame, { where(frame.lane == 0, n // 2, -1) }, { { 2 * middle[1], -2 * middle[2] } })
end

-- Of a spectrum of n terms, whose first and middle ones count as real.
local function read_half(trip, x, frame, position, n)
  local z = read(trip, x, frame, position)
  return { z[1], where((position == 0) | (position == n - position), 0, z[2] * x.sign) }
end

local function input(trip, x, frame, position)
  local n = trip.n
  if trip.tangle then
    local a, b = read_half(trip, x, frame, position, 2 * n), read_half(trip, x, frame, n - position, 2 * n)
    return (untangled(a, b, look_up(trip.tangle, 1, position), -1))
  elseif trip.untangle_first then
    local a, b = read(trip, x, frame, position % n), read(trip, x, frame, (n - position) % n)
    return (untangled(a, b, look_up(trip.untangle_first, 1, position), 1))
  elseif trip.mirrors then
    local is_mirrored = position > n - position
    local z = read_half(trip, x, frame, where(is_mirrored, n - position, position), n)
    return { z[1], where(is_mirrored, -z[2], z[2]) }
  end
  local z = read(trip, x, frame, position)
  return { z[1], z[2] * x.sign }
end

-- ---- The kernel

local function conjugate(z) return { z[1], -z[2] } end

---@param trip fft.Trip
---@param x fft.Operand
---@param y fft.Operand
---@param inner integer
return function(trip, x, y, inner)
  local frame, radix, list = frame_of(trip, trip.passes, 1, inner), trip.passes[1].radix, {}
  local columns = trip.columns and gpu.astype(trip.columns, trip.index) or 1
  local done = trip.done and gpu.astype(trip.done, trip.index) or 1
  for q in unroll(1, radix) do
    local position = place(frame, q) * columns + frame.column
    if trip.chirp_before and q > radix // 2 then -- the second half of a convolution is padding
      list[q] = { gpu.zeros(frame.shape, trip.dtype), gpu.zeros(frame.shape, trip.dtype) }
    else
      list[q] = input(trip, x, frame, position)
      if trip.chirp_before then list[q] = times(list[q], look_up(trip.chirp_before, 1, position)) end
    end
  end
  if trip.done then list = twiddled(list, trip.roots, frame.column % done) end
  for q, z in ipairs(trip.lane_roots and list or {}) do
    list[q] = times(z, look_up(trip.lane_roots, frame.lane + 1, frame.column % done))
  end
  list, frame = transformed(trip, trip.passes, list, frame, inner)
  if trip.untangle then return write_untangled(trip, y, frame, list) end

  -- A convolution goes back by a second forward transform, of the conjugate. That starts where the first ends.
  if trip.spectrum then
    for q, z in ipairs(list) do
      list[q] = conjugate(times(z, look_up(trip.spectrum, 1, place(frame, q) * columns + frame.column)))
    end
    done, list, frame = 1, transformed(trip, trip.passes_back, list, frame_of(trip, trip.passes_back, 1, inner), inner)
  end

  local start, positions = frame.column // done * (done * #list * frame.lanes) + frame.column % done, {}
  if trip.chirp_after then list = { table.unpack(list, 1, #list // 2) } end
  for q, z in ipairs(list) do
    positions[q] = start + place(frame, q) * done
    if trip.chirp_after then list[q] = times(conjugate(z), look_up(trip.chirp_after, 1, positions[q])) end
  end
  write(trip, y, frame, positions, list)
end
