-- Kernel code: the DFT of a short list of complex tiles, unrolled. Each is a list of its real and its imaginary part.
local gpu = require "gpu"

local butterflies = {}
local unroll = gpu.unroll

---@alias fft.Pair { [1]: any, [2]: any }

---@param a fft.Pair
---@param b fft.Pair
---@return fft.Pair
local function times(a, b) return { a[1] * b[1] - a[2] * b[2], a[1] * b[2] + a[2] * b[1] } end
butterflies.times = times

local function plus(a, b) return { a[1] + b[1], a[2] + b[2] } end
local function minus(a, b) return { a[1] - b[1], a[2] - b[2] } end

-- The cosine and sine of k / n of a turn, for k below n. A small angle has a small rounding error.
local function cos_sin(k, n)
  local quarters = (8 * k + n) // (2 * n)
  local angle = (4 * k - quarters * n) * math.pi / (2 * n)
  local c, s = math.cos(angle), math.sin(angle)
  for _ in unroll(1, quarters) do
    c, s = -s, c
  end
  return c, s
end

-- z * exp(-2 pi i k / n)
local function turned(z, k, n)
  if k == 0 then return z end
  if 4 * k == n then return { z[2], -z[1] } end
  local c, s = cos_sin(k, n)
  if 8 * k == n then return { (z[1] + z[2]) * c, (z[2] - z[1]) * c } end
  return times(z, { c, -s })
end

-- Outputs k and n - k share their products.
local function of_odd_prime(list)
  local n, sums, differences, out = #list, {}, {}, { list[1] }
  for j in unroll(1, n // 2) do
    sums[j], differences[j] = plus(list[j + 1], list[n + 1 - j]), minus(list[j + 1], list[n + 1 - j])
    out[1] = plus(out[1], sums[j])
  end
  for k in unroll(1, n // 2) do
    local even, odd = list[1], nil
    for j in unroll(1, n // 2) do
      local c, s = cos_sin(j * k % n, n)
      local term = { differences[j][2] * s, differences[j][1] * -s }
      even, odd = plus(even, { sums[j][1] * c, sums[j][2] * c }), odd and plus(odd, term) or term
    end
    out[k + 1], out[n + 1 - k] = plus(even, odd), minus(even, odd)
  end
  return out
end

local function least_factor(n)
  for p in unroll(2, n) do
    if n % p == 0 then return p end
  end
end

---@param list fft.Pair[]
---@return fft.Pair[]
local function dft(list)
  local n = #list
  if n == 1 then return list end
  if n == 2 then return { plus(list[1], list[2]), minus(list[1], list[2]) } end
  local p = least_factor(n)
  if p == n then return of_odd_prime(list) end
  local m, parts, out = n // p, {}, {}
  for r in unroll(1, p) do
    local part = {}
    for j in unroll(1, m) do
      part[j] = list[(j - 1) * p + r]
    end
    parts[r] = dft(part)
  end
  for k in unroll(1, m) do
    local column = {}
    for r in unroll(1, p) do
      column[r] = turned(parts[r][k], (r - 1) * (k - 1), n)
    end
    for r, z in ipairs(dft(column)) do
      out[(r - 1) * m + k] = z
    end
  end
  return out
end
butterflies.dft = dft

return butterflies
