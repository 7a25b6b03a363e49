-- One trip of a transform through memory. Arrays are {outer, length, inner}, and are transformed along their middle.
--
-- A trip is a pass of Stockham's algorithm, whose radix is as long as a block can hold. A *line* is the elements of one
-- such butterfly. A block takes several lines, and transforms them by passes of small radices. In a pass of radix R it
-- holds a list of R tiles, in which element `q * lanes + lane` of a line is at that lane of tile q. So butterflies are
-- elementwise, and threads trade values only between passes. Positions count from 0 here.
local butterflies = require "gpu.fft.butterflies"
local gpu = require "gpu"
local tables = require "gpu.fft.tables"

local arange, unroll, where = gpu.arange, gpu.unroll, gpu.where
local times, DIGIT = butterflies.times, tables.DIGIT
local ZEROS = { pad = 0 }

-- ---- Frames

local function padded(side) return side == 1 and 1 or 2 * padded((side + 1) // 2) end

-- Where the elements of a pass's tiles are. Tiles are {lines, lanes}, or {lanes, lines} if neighbours in memory lie
-- `across` the lines. Lanes are rounded up to a power of two, and the spare ones repeat the last.
local function frame_of(trip, lanes, across, inner)
  local lane, line = arange(0, padded(lanes) - 1, "i32"), arange(0, trip.lines - 1, "i32")
  if padded(lanes) > lanes then lane = lane:minimum(lanes - 1) end
  local frame = { lanes = lanes, across = across, inner = 1, column = 0 }
  frame.lane, frame.line = lane:unsqueeze(across and 2 or 1), line:unsqueeze(across and 1 or 2)
  frame.shape = across and { #lane, #line } or { #line, #lane }
  local rest = gpu.astype((gpu.bid(1) - 1) * trip.lines, trip.index) + frame.line
  local function digit(base)
    local low
    rest, low = rest // gpu.astype(base, trip.index), rest % gpu.astype(base, trip.index)
    return low
  end
  if trip.has_inner then frame.inner = digit(inner) + 1 end
  if trip.columns then frame.column = digit(trip.columns) end
  frame.outer = rest + 1
  return frame
end

local function place(frame, q) return frame.lane + (q - 1) * frame.lanes end

-- ---- Memory

local function parts(z) return { z:real(), z:imag() } end

local function gathered(x, frame, position) return x.array:gather({ frame.outer, position + 1, frame.inner }, ZEROS) end

local function read(trip, x, frame, position)
  if x.form == "complex" then return parts(gathered(x, frame, position)) end
  local re = gathered(x, frame, x.form == "pairs" and 2 * position or position):astype(trip.dtype)
  local im = x.form == "pairs" and gathered(x, frame, 2 * position + 1) or gpu.zeros(re.shape)
  return { re, im:astype(trip.dtype) }
end

local function stacked(tiles)
  local list = {}
  for q, tile in ipairs(tiles) do
    list[q] = tile:unsqueeze(1)
  end
  return gpu.cat(list)
end

local function write(trip, y, frame, positions, list)
  local indices, values = {}, {}
  local function add(position, value)
    indices[#indices + 1], values[#values + 1] = position + 1, value
  end
  for q, z in ipairs(list) do
    -- Adding 0 leaves no -0 where a conjugate was taken.
    local re, im = z[1] * y.scale, z[2] * (y.scale * y.sign) + 0.0
    if y.form == "pairs" then
      add(2 * positions[q], re)
      add(2 * positions[q] + 1, im)
    else
      add(positions[q], y.form == "real" and re or gpu.complex(re, im))
    end
  end
  -- A GPU's threads would wait for each other between scatters.
  if trip.warps then
    indices, values = { stacked(indices) }, { stacked(values) }
  end
  for q, value in ipairs(values) do
    y.array:scatter({ frame.outer, indices[q], frame.inner }, value, { outside = "drop" })
  end
end

local function look_up(roots, row, column) return parts(roots:gather({ row, column + 1 }, ZEROS)) end

-- ---- Real transforms

-- With b conjugated, a + b + sign i w (a - b). It turns the transform of n complex numbers into twice that of the 2 n
-- real ones in them, and with the other sign goes back.
local function untangled(a, b, w, sign)
  local t = times({ a[1] - b[1], a[2] + b[2] }, w)
  return { a[1] + b[1] - sign * t[2], a[2] - b[2] + sign * t[1] }
end

-- Of a spectrum of n elements, whose first and middle ones count as real.
local function read_half(trip, x, frame, position, n)
  local z = read(trip, x, frame, position)
  return { z[1], where((position == 0) | (position == n - position), 0, z[2] * x.sign) }
end

local function input(trip, x, frame, position)
  local z
  if trip.tangle then
    local a, b =
      read_half(trip, x, frame, position, 2 * trip.n), read_half(trip, x, frame, trip.n - position, 2 * trip.n)
    z = untangled(a, b, look_up(trip.tangle, 1, position), 1)
  elseif trip.untangle_first then
    local a, b = read(trip, x, frame, position % trip.n), read(trip, x, frame, (trip.n - position) % trip.n)
    z = untangled(a, b, look_up(trip.untangle_first, 1, position), -1)
  elseif trip.mirrors then
    local is_mirrored = position > trip.n - position
    z = read_half(trip, x, frame, where(is_mirrored, trip.n - position, position), trip.n)
    z = { z[1], where(is_mirrored, -z[2], z[2]) }
  else
    z = read(trip, x, frame, position)
    z = { z[1], z[2] * x.sign }
  end
  return trip.chirp_before and times(z, look_up(trip.chirp_before, 1, position)) or z
end

-- ---- Between passes

-- The list of `count` pairs that `rearrange` makes of each part of this one.
local function rearranged(list, count, rearrange)
  local re, im, out = {}, {}, {}
  for q, z in ipairs(list) do
    re[q], im[q] = z[1], z[2]
  end
  re, im = rearrange(stacked(re)), rearrange(stacked(im))
  for q in unroll(1, count) do
    out[q] = { re[q], im[q] }
  end
  return out
end

-- For each of the `count` tiles of the frame `to`, the elements at these tiles and lanes of the frame `from`.
local function fetched(list, from, to, count, q, lane)
  local rows, columns = table.unpack(from.shape)
  local offsets = q * (rows * columns) + (from.across and lane * columns + to.line or to.line * columns + lane)
  return rearranged(list, count, function(all) return all:take(offsets + 1) end)
end

local function tile_numbers(count) return arange(0, count - 1, "i32"):reshape { count, 1, 1 } end

-- After a pass, a line is `done * #list` shorter transforms to come, one after another. The next pass splits each of
-- those into `radix` stretches.
local function exchanged(list, from, to, done, radix)
  local stretch = to.lanes // (done * #list)
  if padded(#list * from.lanes) > #list * from.lanes then
    local which = to.lane // stretch
    local lane = which % done * (radix * stretch) + to.lane % stretch + tile_numbers(radix) * stretch
    return fetched(list, from, to, radix, which // done, lane)
  end
  -- A permutation of bits needs no indices, and meets no bank conflicts.
  return rearranged(list, radix, function(all)
    all = all:permute(from.across and { 3, 1, 2 } or { 2, 1, 3 }):reshape { -1, done * #list, radix, stretch }
    all = all:permute({ 3, 1, 2, 4 }):reshape { radix, -1, to.lanes }
    return to.across and all:transpose() or all
  end)
end

-- Multiplies tile q by the power q of a root. A power is read, or is the product of two that are.
local function twiddled(list, roots, column)
  local out = { list[1] }
  for q in unroll(1, #list - 1) do
    local low = q % DIGIT > 0 and look_up(roots, q % DIGIT, column)
    local high = q >= DIGIT and look_up(roots, q // DIGIT + DIGIT - 1, column)
    out[q + 1] = times(list[q + 1], low and high and times(low, high) or low or high)
  end
  return out
end

local function transformed(trip, passes, list, frame, inner)
  local length, done = #list * frame.lanes, 1
  for k, pass in ipairs(passes) do
    if k > 1 then
      local next_frame = frame_of(trip, length // pass.radix, pass.across, inner)
      list, frame, done = exchanged(list, frame, next_frame, done, pass.radix), next_frame, done * #list
      if pass.roots then list = twiddled(list, pass.roots, frame.lane // (frame.lanes // done)) end
    end
    list = butterflies.dft(list)
  end
  return list, frame
end

-- ---- Kernels

---@param trip fft.Trip
---@param x fft.Operand
---@param y fft.Operand
---@param inner integer
local function run_trip(trip, x, y, inner)
  local first, length, list = trip.passes[1], 1, {}
  for _, pass in ipairs(trip.passes) do
    length = length * pass.radix
  end
  local columns = trip.columns and gpu.astype(trip.columns, trip.index) or 1
  local frame = frame_of(trip, length // first.radix, first.across, inner)
  for q in unroll(1, first.radix) do
    local zero = trip.chirp_before and q > first.radix // 2 and gpu.zeros(frame.shape, trip.dtype)
    list[q] = zero and { zero, zero } or input(trip, x, frame, place(frame, q) * columns + frame.column)
  end
  if trip.done then
    local column = frame.column % gpu.astype(trip.done, trip.index)
    list = twiddled(list, trip.roots, column)
    for q, z in ipairs(trip.lane_roots and list or {}) do
      list[q] = times(z, look_up(trip.lane_roots, frame.lane + 1, column))
    end
  end
  list, frame = transformed(trip, trip.passes, list, frame, inner)

  -- Bluestein's convolution goes back by a second forward transform, of the conjugate. That starts where this ends.
  if trip.spectrum then
    for q, z in ipairs(list) do
      z = times(z, look_up(trip.spectrum, 1, place(frame, q) * columns + frame.column))
      list[q] = { z[1], -z[2] }
    end
    list, frame = transformed(trip, trip.passes_back, list, frame, inner)
  end

  local spacing = trip.done and not trip.spectrum and gpu.astype(trip.done, trip.index) or 1
  local start = frame.column // spacing * (spacing * length) + frame.column % spacing
  local positions, mirrored = {}, nil
  if trip.untangle then
    local other = (length - frame.lane - tile_numbers(#list) * frame.lanes) % length
    mirrored = fetched(list, frame, frame, #list, other // frame.lanes, other % frame.lanes)
    -- Only the first lane is inside the result.
    write(trip, y, frame, { frame.lane + length }, { untangled(list[1], list[1], { -1, 0 }, -1) })
  end
  if trip.chirp_after then list = { table.unpack(list, 1, #list // 2) } end
  for q, z in ipairs(list) do
    local position = start + place(frame, q) * spacing
    if trip.chirp_after then z = times({ z[1], -z[2] }, look_up(trip.chirp_after, 1, position)) end
    if mirrored then z = untangled(z, mirrored[q], look_up(trip.untangle, 1, position), -1) end
    positions[q], list[q] = position, z
  end
  write(trip, y, frame, positions, list)
end

return run_trip
