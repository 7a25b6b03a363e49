-- The DFT by its definition, on tables: { shape = , re = , im = }, with the parts in row-major order.
local plain = {}

---@param a gpu.Array
function plain.of(a)
  local is_complex = a.dtype:find "^c"
  local line = a:to("cpu"):reshape(a.size)
  local parts = is_complex and line:bitcast(a.dtype == "c64" and "f32" or "f64") or line:astype "f64"
  local flat, out = parts:reshape(parts.size):totable(), { shape = a.shape, re = {}, im = {} }
  for k = 1, a.size do
    out.re[k], out.im[k] = flat[is_complex and 2 * k - 1 or k], is_complex and flat[2 * k] or 0
  end
  return out
end

-- The transform of n elements along an axis. `how` may have `sign` (of the exponent), `scale`, `hermitian` (the input
-- is half of a spectrum, and the result real), `half` (only half of the result is wanted) and `every` (the step from
-- one output to the next: the others are left out).
function plain.dft(x, axis, n, how)
  local shape, outer, inner, cos, sin = { table.unpack(x.shape) }, 1, 1, {}, {}
  local length, count = shape[axis], how.half and n // 2 + 1 or n
  for k, extent in ipairs(shape) do
    outer, inner = outer * (k < axis and extent or 1), inner * (k > axis and extent or 1)
  end
  for k = 0, n - 1 do
    local angle = 2 * math.pi * (2 * k > n and k - n or k) / n
    cos[k], sin[k] = math.cos(angle), how.sign * math.sin(angle)
  end
  shape[axis] = count
  local out = { shape = shape, re = {}, im = {} }
  for line = 0, outer * inner - 1 do
    local before, after, re, im = line // inner, line % inner + 1, {}, {}
    for j = 0, n - 1 do
      local from = how.hermitian and math.min(j, n - j) or j
      local at = (before * length + from) * inner + after
      re[j], im[j] = from < length and x.re[at] or 0, from < length and x.im[at] or 0
      if how.hermitian then im[j] = (j == 0 or 2 * j == n) and 0 or from < j and -im[j] or im[j] end
    end
    for k = 0, count - 1, how.every or 1 do
      local a, b, at = 0, 0, (before * count + k) * inner + after
      for j = 0, n - 1 do
        local c, s = cos[j * k % n], sin[j * k % n]
        a, b = a + (re[j] * c - im[j] * s), b + (re[j] * s + im[j] * c)
      end
      out.re[at], out.im[at] = a * how.scale, how.hermitian and 0 or b * how.scale
    end
  end
  return out
end

-- What that function of gpu.fft should give, with these lengths along these axes.
function plain.transform(name, x, axes, lengths, norm, every)
  local is_inverse, last = name:find "^i", #axes
  local half, hermitian = name:find "^rfft" or name == "ihfft", name:find "^irfft" or name == "hfft"
  for turn = 1, last do
    local k = hermitian and turn or last + 1 - turn
    local n = lengths[k]
    local scales = { ortho = n ^ -0.5, backward = is_inverse and 1 / n or 1, forward = is_inverse and 1 or 1 / n }
    local how = { sign = is_inverse and 1 or -1, scale = scales[norm or "backward"], every = every }
    how.half, how.hermitian = k == last and half, k == last and hermitian
    x = plain.dft(x, axes[k], n, how)
  end
  return x
end

-- The norm of the difference over that of `expected`, at the places that it has.
function plain.error(got, expected)
  local wrong, size = 0, 0
  for k, re in pairs(expected.re) do
    wrong = wrong + (got.re[k] - re) ^ 2 + (got.im[k] - expected.im[k]) ^ 2
    size = size + re ^ 2 + expected.im[k] ^ 2
  end
  return wrong == 0 and 0 or math.sqrt(wrong / size)
end

return plain
