-- Programs on whole arrays, written as a NumPy user would write them, and what rows_fusion.py needs to run them fused.
-- It has the same programs in PyTorch, and makes their inputs.
local gpu = require "gpu"

---@type table<string, function>
local programs = {}

local function normal_cdf(x) return 0.5 * (1 + gpu.erf(x / math.sqrt(2))) end

function programs.black_scholes(spot, strike, years, rate, volatility)
  local spread = volatility * years:sqrt()
  local d1 = (gpu.log(spot / strike) + (rate + volatility ^ 2 / 2) * years) / spread
  local discounted = strike * gpu.exp(-rate * years)
  local call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
  return call, call - spot + discounted
end

-- The price of a call on a basket of assets.
function programs.monte_carlo(paths, spot, volatility, strike)
  local noise = gpu.randn({ paths, #spot }, { device = spot.device })
  local final = spot * gpu.exp(volatility * noise - 0.5 * volatility * volatility)
  return (final:mean(2) - strike):maximum(0):mean(1)
end

-- The interior of a grid, moved by -1, 0 or 1 along each axis.
local function interior(grid, ...)
  for axis, shift in ipairs { ... } do
    grid = grid:slice(axis, 2 + shift, -2 + shift)
  end
  return grid
end

function programs.sobel(image)
  local function channel(i) return image:slice(3, i, i):squeeze(3) end
  local grey = 0.299 * channel(1) + 0.587 * channel(2) + 0.114 * channel(3)
  local function at(y, x) return interior(grey, y, x) end
  local across = at(-1, 1) + 2 * at(0, 1) + at(1, 1) - at(-1, -1) - 2 * at(0, -1) - at(1, -1)
  local down = at(1, -1) + 2 * at(1, 0) + at(1, 1) - at(-1, -1) - 2 * at(-1, 0) - at(-1, 1)
  return gpu.sqrt(across * across + down * down):minimum(255):astype "u8"
end

-- A step of reaction and diffusion, in place.
function programs.gray_scott(u, v, feed, kill)
  local function laplacian(a)
    return interior(a, -1, 0) + interior(a, 1, 0) + interior(a, 0, -1) + interior(a, 0, 1) - 4 * interior(a, 0, 0)
  end
  local U, V = interior(u, 0, 0), interior(v, 0, 0)
  local reaction = U * V * V
  local du = 0.16 * laplacian(u) - reaction + feed * (1 - U)
  local dv = 0.08 * laplacian(v) + reaction - (feed + kill) * V
  U:copy(U + du)
  V:copy(V + dv)
end

function programs.heat(now, later, rate)
  local function at(z, y, x) return interior(now, z, y, x) end
  local around = at(-1, 0, 0) + at(1, 0, 0) + at(0, -1, 0) + at(0, 1, 0) + at(0, 0, -1) + at(0, 0, 1)
  interior(later, 0, 0, 0):copy(at(0, 0, 0) + rate * (around - 6 * at(0, 0, 0)))
end

-- Gives each point's nearest centre, and the mean squared distance to it.
function programs.k_means(points, centres)
  local offsets = points:unsqueeze(2) - centres
  local distances = (offsets * offsets):sum(3, { keep = false })
  return distances:argmin(2), distances:min(2):mean(1)
end

function programs.n_body(positions, masses, softening)
  local offsets = positions - positions:unsqueeze(2)
  local inverse = ((offsets * offsets):sum(3) + softening):rsqrt()
  return (offsets * (masses:unsqueeze(2) * inverse ^ 3)):sum(2, { keep = false })
end

function programs.standardise(x)
  local centred = x - x:mean(1)
  return (centred / ((centred * centred):mean(1) + 1e-8):sqrt()):clamp(-3, 3)
end

local function silu(x) return x * x:sigmoid() end

function programs.gated_norm(x, residual, gate, weight, bias)
  local total = x + residual
  local centred = total:astype "f32" - total:mean(2)
  local normal = centred * ((centred * centred):mean(2) + 1e-5):rsqrt()
  return total, (normal:astype(x.dtype) * weight + bias) * silu(gate)
end

function programs.gated_mlp(x, weight, gate, up, down)
  local normal = gpu.rms_norm(x, weight)
  local hidden = silu(gpu.matmul(normal, gate:transpose())) * gpu.matmul(normal, up:transpose())
  return x + gpu.matmul(hidden, down:transpose())
end

function programs.cross_entropy(logits, labels, smoothing)
  local shifted = logits:astype "f32" - logits:max(2)
  local log_p = shifted - shifted:exp():sum(2):log()
  local losses = -(1 - smoothing) * log_p:take_along(labels:unsqueeze(2), 2) - smoothing * log_p:mean(2)
  return losses, losses:mean(1)
end

function programs.rotary(q, k, cos, sin)
  local function rotate(x)
    local half = x.shape[4] // 2
    return x * cos + gpu.cat({ -x:slice(4, half + 1), x:slice(4, 1, half) }, 4) * sin
  end
  return rotate(q), rotate(k)
end

function programs.embedding(ids, words, places, weight, bias)
  return gpu.layer_norm(words:take(ids, 1) + places:slice(1, 1, ids.shape[2]), weight, bias)
end

function programs.adam(parameters, gradients, means, squares, rate)
  for i, p in ipairs(parameters) do
    local g, m, v = gradients[i], means[i], squares[i]
    m:copy(0.9 * m + 0.1 * g)
    v:copy(0.999 * v + 0.001 * g * g)
    p:copy(p - rate * m / (v:sqrt() + 1e-8))
  end
end

-- A record of any length: each step is ten operations.
function programs.chain(x, weight, operations)
  for _ = 1, operations // 10 do
    local y = gpu.tanh(x * weight + 0.5)
    y = y - y:mean(2)
    x = 0.5 * x + y / (y:abs() + 1)
  end
  return x
end

local fusion = {}

---Gives a function that runs a program fused, and copies its results to its own arguments, if it has any.
---@param name string
---@param ... any the program's arguments
---@return fun(...: gpu.Array)
function fusion.bind(name, ...)
  local fused, arguments = gpu.fuse(programs[name]), { ... }
  return function(...)
    for i, result in ipairs { fused(table.unpack(arguments)) } do
      local copy = select(i, ...)
      if copy then copy:copy(result) end
      result:free()
    end
  end
end

---@param field string
---@return integer? bytes
local function memory(field)
  local file <close> = assert(io.open "/proc/self/status")
  local kilobytes = file:read("a"):match(field .. ":%s*(%d+) kB")
  return kilobytes and kilobytes * 1024
end

---Prints the processor's seconds and the host's bytes that the first call of a chain takes, in a process of its own.
---@param operations integer
function fusion.print_planning(operations)
  local x, weight = gpu.ones { 16, 64 }, gpu.ones(64)
  fusion.bind("chain", x, weight, 10)()
  gpu.sync()
  local resident, start = memory "VmRSS", os.clock()
  fusion.bind("chain", x, weight, operations)()
  print(os.clock() - start, (memory "VmHWM" or memory "VmRSS") - resident)
end

return fusion
