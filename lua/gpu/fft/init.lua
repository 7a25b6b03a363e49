-- gpu.fft. src/module/module.c lists the names again, so that nothing is parsed before it is used.
local common = require "gpu.library.common"
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local fft = {}
local fail = operands.fail

local LONGEST = 1 << 30

---@param name string
---@param first string what the first argument is called
---@param keys string
---@param options any
---@param ... any nothing should follow
---@return table
local function options_of(name, first, keys, options, ...)
  if select("#", ...) > 0 or options ~= nil and (type(options) ~= "table" or options[1] ~= nil) then
    fail(name, "write gpu.fft.%s(%s, {%s=})", name, first, (keys:gsub(",", "=,")))
  end
  return operands.options(options, keys)
end

-- ---- Transforms

-- The axes, and the length that is asked for along each that has one.
---@param name string
---@param x gpu.Array
---@param options table
---@return integer[], table<integer, integer>
local function axes_and_lengths(name, x, options)
  if not name:find "n$" then
    local axis = options.axis == nil and -1 or options.axis
    return { core.check_axis(axis, x.ndim) }, { options.n ~= nil and common.at_least(name, options.n, "n", 1) or nil }
  end
  local axes, lengths = common.axes(name, x, options.axes), {}
  if options.s == nil then return axes, lengths end
  local given = type(options.s) == "table" and options.s or { options.s }
  if options.axes == nil and #given < #axes then axes = { table.unpack(axes, #axes - #given + 1) } end
  if #given ~= #axes then fail(name, "s must have a length for each axis, so %d and not %d", #axes, #given) end
  for k = 1, #given do
    lengths[k] = given[k] ~= -1 and common.at_least(name, given[k], "a length in s", 1) or nil
  end
  return axes, lengths
end

-- The real side of a transform is along its last axis, which comes first on the way from it and last on the way back.
---@param name string
---@param x gpu.Array
---@param kind "complex"|"real"|"hermitian"
---@param options table
---@return fft.Step[]
local function steps_of(name, x, kind, options)
  local axes, lengths = axes_and_lengths(name, x, options)
  local norm, is_inverse = common.choice(name, options, "norm", "backward", "ortho", "forward"), name:find "^i" ~= nil
  local steps = {}
  for k, axis in ipairs(axes) do
    local step, extent =
      { axis = axis, kind = k == #axes and kind or "complex", is_inverse = is_inverse }, x.shape[axis]
    step.n = lengths[k] or step.kind == "hermitian" and 2 * (extent - 1) or extent
    if step.n < 1 then
      fail(name, "axis %d of %s is too short for a transform: give %s=", axis, x.shape, name:find "n$" and "s" or "n")
    end
    if step.n > LONGEST then fail(name, "a transform has at most 2^30 elements along an axis, not %d", step.n) end
    step.scale = norm == "ortho" and step.n ^ -0.5 or (norm == "backward") == is_inverse and 1 / step.n or 1.0
    table.insert(steps, kind == "hermitian" and k or 1, step)
  end
  if #steps == 0 and kind ~= "complex" then fail(name, "there must be an axis to transform") end
  return steps
end

---@param name string
---@param kind "complex"|"real"|"hermitian" what it takes
---@return function
local function transform_called(name, kind)
  local keys = name:find "n$" and "s, axes, norm, out" or "n, axis, norm, out"
  return function(x, ...)
    local options, dtype = options_of(name, "x", keys, ...), operands.array(name, x).dtype
    if kind == "real" and dtype:find "^c" then fail(name, "the array must be real, not %s: give it x:real()", dtype) end
    local steps, is_double = steps_of(name, x, kind, options), dtype == "f64" or dtype == "c128"
    local real, complex = is_double and "f64" or "f32", is_double and "c128" or "c64"
    if #steps == 0 then return common.deliver(name, x:astype(complex), options.out) end
    local shape, sizes = x.shape, {}
    for k, step in ipairs(steps) do
      local used = step.kind == "hermitian" and step.n // 2 + 1 or step.n
      if shape[step.axis] > used then x = x:slice(step.axis, 1, used) end
      sizes[k] = step.kind == "real" and step.n // 2 + 1 or step.n
      shape[step.axis] = sizes[k]
    end
    local result = operands.result(name, options.out, shape, kind == "hermitian" and real or complex, x)
    for k, step in ipairs(result.size > 0 and steps or {}) do
      shape = x.shape
      shape[step.axis] = sizes[k]
      local y = k == #steps and result or gpu.empty(shape, { dtype = complex, device = x.device })
      if y.size > 0 then require "gpu.fft.transform"(x, y, step) end
      if k > 1 then x:free() end
      x = y
    end
    return operands.deliver(result, options.out)
  end
end

local BY_INPUT = { complex = "fft ifft fftn ifftn", real = "rfft rfftn ihfft", hermitian = "irfft irfftn hfft" }
for kind, names in pairs(BY_INPUT) do
  for name in names:gmatch "%S+" do
    fft[name] = transform_called(name, kind)
  end
end

-- ---- Frequencies

local fill_frequencies = gpu.kernel(function(out, n, d, first_negative, T)
  local k = (gpu.bid(1) - 1) * T + gpu.arange(0, T - 1)
  out:store(gpu.bid(1), gpu.where(k < first_negative, k, k - n):astype "f64" / (n * d))
end, { name = "fftfreq" })

---@param name string
---@return function
local function frequencies_called(name)
  return function(n, ...)
    local options = options_of(name, "n", "d, dtype, device", ...)
    local d = options.d == nil and 1 or options.d
    n = common.at_least(name, n, "n", 1)
    if type(d) ~= "number" or d == 0 then fail(name, "d must be a number other than 0, not %s", core.show(d)) end
    local count = name == "rfftfreq" and n // 2 + 1 or n
    local out = gpu.empty(count, { dtype = options.dtype, device = options.device })
    if not operands.is_float(out.dtype) then fail(name, "the dtype must be a real float, not %s", out.dtype) end
    fill_frequencies:launch(out:tiles(1024), out, n, d + 0.0, name == "rfftfreq" and count or (n + 1) // 2, 1024)
    return out
  end
end

fft.fftfreq, fft.rfftfreq = frequencies_called "fftfreq", frequencies_called "rfftfreq"

---@param name string
---@param direction 1|-1
---@return function
local function shift_called(name, direction)
  return gpu.fuse(function(x, ...)
    local options = options_of(name, "x", "axes, out", ...)
    local axes, shifts = common.axes(name, x, options.axes), {}
    for k, axis in ipairs(axes) do
      shifts[k] = direction * (x.shape[axis] // 2)
    end
    return common.deliver(name, #axes > 0 and x:roll(shifts, axes) or x:clone(), options.out)
  end)
end

fft.fftshift, fft.ifftshift = shift_called("fftshift", 1), shift_called("ifftshift", -1)

return fft
