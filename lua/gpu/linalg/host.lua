-- Factorisations by LAPACK, in f64 or c128 on the host, for arrays on any device. A *stack* is what
-- src/module/lapack.c takes: an array of {count, columns, rows} on the CPU.
local core = require "gpu.core"
local gpu = require "gpu"
local lapack = require "gpu.lapack"
local matrices = require "gpu.linalg.matrices"
local operands = require "gpu.arrays.operands"

local host = {}

local FLAGS = { dtype = "bool", device = "cpu" }

-- LAPACK counts in 32 bits, also its workspace, which for `svd` is four times the square of the shorter side, or
-- up to six times for complex matrices.
local MOST_ELEMENTS, LONGEST_SPECTRUM = (1 << 31) - 1, { f64 = 20000, c128 = 16000 }

local is_open = false

-- The stacks of one call, which end with it.
---@class linalg.Call
---@field name string
---@field batch integer[]
---@field device string of the results
---@field dtype string of the matrices
---@field [integer] gpu.Array
local Call = {}
Call.__index = Call

function Call:__close()
  for _, stack in ipairs(self) do
    stack:free()
  end
end

---@param name string
---@param a gpu.Array
---@param b gpu.Array? of the same batch
---@return linalg.Call
local function new_call(name, a, b)
  if core.capturing() then
    operands.fail(name, "this goes through LAPACK on the host, so gpu.capture cannot record it: do it outside")
  end
  local batch, dtype = matrices.split(name, a), matrices.of_kind("f64", a, b)
  return setmetatable({ name = name, batch = batch, device = a.device, dtype = dtype }, Call)
end

-- Adds a stack, and gives it as a batch of matrices.
---@param rows integer
---@param columns integer
---@param dtype string? if not that of the matrices
---@return gpu.Array
function Call:add(rows, columns, dtype)
  if math.max(rows, 1) > MOST_ELEMENTS // math.max(columns, 1) then
    operands.fail(self.name, "a matrix of {%d, %d} is too large: LAPACK takes fewer than 2^31 elements", rows, columns)
  end
  -- Some of OpenBLAS's complex kernels read one step past the end of a row, so a spare column follows the last.
  local count, placement = matrices.count(self.batch), { dtype = dtype or self.dtype, device = "cpu" }
  local size = count * columns * rows
  local memory = gpu.empty(size + (size > 0 and placement.dtype == "c128" and rows or 0), placement)
  self[#self + 1] = memory:slice(1, 1, size):reshape { count, columns, rows }
  return self[#self]:reshape(matrices.shape(self.batch, columns, rows)):transpose()
end

-- Likewise, with these matrices in it.
---@param a gpu.Array
---@return gpu.Array
function Call:add_copy(a) return self:add(a.shape[a.ndim - 1], a.shape[a.ndim]):copy(a) end

---@param routine string
---@param tolerance number? for a pivot
---@return gpu.Array failed
function Call:run(routine, tolerance)
  local failed = gpu.zeros(#self[1], FLAGS)
  if self[1].size == 0 then return failed end
  if not is_open then
    local opened, why = lapack.open()
    if not opened then operands.fail(self.name, "this needs OpenBLAS, which 'make deps' installs: %s", why) end
    is_open = true
  end
  local arguments = { table.unpack(self) } ---@type any[]
  arguments[#self + 1] = tolerance
  lapack[routine](failed, table.unpack(arguments))
  return failed
end

-- A row-major copy of part of a stack, on the device.
---@param x gpu.Array
---@param dtype string
---@return gpu.Array
function Call:result(x, dtype)
  local converted = x:astype(dtype)
  return self.device == "cpu" and converted or converted:to(self.device)
end

---@param name string
---@param a gpu.Array
---@param side integer
local function check_spectrum(name, a, side)
  local longest = LONGEST_SPECTRUM[matrices.of_kind("f64", a)]
  if side <= longest then return end
  operands.fail(name, "the shape %s is too large: LAPACK takes a shorter side of up to %d", a.shape, longest)
end

-- ---- As in small.lua

---@param name string
---@param a gpu.Array
---@param b gpu.Array of the same batch
---@param dtype string
---@return gpu.Array x, gpu.Array failed
function host.solve(name, a, b, dtype)
  local call <close> = new_call(name, a, b)
  call:add_copy(a)
  local x = call:add_copy(b)
  local failed = call:run("solve", matrices.tolerance(a))
  return call:result(x, dtype), failed
end

---@param name string
---@param a gpu.Array
---@return gpu.Array
function host.pivots(name, a)
  local _, n = matrices.split(name, a)
  local call <close> = new_call(name, a)
  call:add_copy(a)
  local pivots = call:add(n, 1)
  call:run("pivots", matrices.tolerance(a, true))
  return call:result(pivots:squeeze(-1), call.dtype)
end

---@param name string
---@param a gpu.Array
---@param dtype string
---@return gpu.Array lower, gpu.Array failed
function host.cholesky(name, a, dtype)
  local call <close> = new_call(name, a)
  local lower = call:add_copy(a)
  local failed = call:run("cholesky", matrices.tolerance(a))
  return call:result(lower, dtype), failed
end

-- ---- Those that only LAPACK does

---@param a gpu.Array
---@param complete boolean
---@return gpu.Array q, gpu.Array r
function host.qr(a, complete)
  local _, m, n = matrices.split("qr", a)
  local call <close> = new_call("qr", a)
  local k = complete and m or math.min(m, n)
  local r, q = call:add_copy(a), call:add(m, k)
  if n == 0 and k > 0 then q:copy(matrices.identity(m, q)) end
  call:run "qr"
  return call:result(q, matrices.dtype(a)), call:result(r:slice(-2, 1, k), matrices.dtype(a))
end

---@param name "eigh"|"eigvalsh"
---@param a gpu.Array
---@return gpu.Array values, gpu.Array? vectors
function host.eigh(name, a)
  local batch, n = matrices.square(name, a)
  check_spectrum(name, a, n)
  local call <close> = new_call(name, a)
  local vectors, values = call:add_copy(a), call:add(n, 1, "f64")
  matrices.refuse(name, call:run(name), batch, "has eigenvalues that did not converge")
  values = call:result(values:squeeze(-1), matrices.real_dtype(a))
  return values, name == "eigh" and call:result(vectors, matrices.dtype(a)) or nil
end

---@param name string
---@param a gpu.Array
---@param vectors "full"|"reduced"|nil
---@param dtype string of the values, and of the parts of the vectors
---@return gpu.Array values, gpu.Array u, gpu.Array vt the last two only with `vectors`
function host.svd(name, a, vectors, dtype)
  local batch, m, n = matrices.split(name, a)
  local k, full = math.min(m, n), vectors == "full"
  check_spectrum(name, a, k)
  local call <close> = new_call(name, a)
  call:add_copy(a)
  local results = { call:add(k, 1, "f64"):squeeze(-1) }
  if vectors then
    results[2], results[3] = call:add(m, full and m or k), call:add(full and n or k, n)
  end
  if full and k == 0 then
    results[2]:copy(matrices.identity(m, call[1]))
    results[3]:copy(matrices.identity(n, call[1]))
  end
  matrices.refuse(name, call:run "svd", batch, "has singular values that did not converge")
  for place, result in ipairs(results) do
    results[place] = call:result(result, matrices.of_kind(dtype, result))
  end
  return results[1], results[2], results[3]
end

return host
