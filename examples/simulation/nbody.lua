-- Bodies that all attract each other. Their state is {7, count}: a row each for x, y, z, mass and the three velocities.
local gpu = require "gpu"
local nbody = { tile = { 128, 32, warps = 16 }, dt = 0.01, softening = 0.05 }

local MASS, VELOCITY = 4, 4 -- the row of masses, and the row before the velocities
local PIXELS = 512

-- A block moves M bodies. It meets the others N at a time, and adds up the M x N pulls only at the end.
local advance = gpu.kernel(function(bodies, out, dt, softening, M, N)
  local i = gpu.bid(1)
  local own, pull = {}, { gpu.zeros { M, N }, gpu.zeros { M, N }, gpu.zeros { M, N } }
  for row = 1, #bodies do
    own[row] = bodies[row]:load(i, M)
  end
  for j = 1, gpu.cdiv(bodies.shape[2], N) do
    local offset, squared = {}, softening * softening
    for axis = 1, 3 do
      offset[axis] = bodies[axis]:load(j, N) - own[axis]:unsqueeze(2)
      squared = squared + offset[axis] * offset[axis]
    end
    local strength = bodies[MASS]:load(j, N) * gpu.rsqrt(squared) ^ 3 -- past the last body, the mass reads as 0
    for axis = 1, 3 do
      pull[axis] = pull[axis] + offset[axis] * strength
    end
  end
  for axis = 1, 3 do
    own[VELOCITY + axis] = own[VELOCITY + axis] + dt * pull[axis]:sum(2, { keep = false })
    own[axis] = own[axis] + dt * own[VELOCITY + axis]
  end
  for row, values in ipairs(own) do
    out[row]:store(i, values)
  end
end, { name = "attract", fast_math = true })

---@param bodies gpu.Array
---@param out gpu.Array the same, one step later
function nbody.step(bodies, out)
  local grid = bodies[1]:tiles(nbody.tile[1])
  grid.warps = nbody.tile.warps
  advance:launch(grid, bodies, out, nbody.dt, nbody.softening, table.unpack(nbody.tile))
end

-- A spinning disc of mass 1, which soon breaks into arms and clumps.
---@param count integer
---@return gpu.Array
function nbody.start(count)
  local function body(number)
    local radius, angle = gpu.sqrt(gpu.random(1, number)), 2 * math.pi * gpu.random(2, number)
    local x, y = radius * gpu.cos(angle), radius * gpu.sin(angle)
    return x, y, 0.02 * gpu.random_normal(3, number), 1 / count, -1.1 * y, 1.1 * x, 0.0
  end
  local bodies, rows = gpu.empty { 7, count }, {}
  for row = 1, #bodies do
    rows[row] = bodies[row]
  end
  gpu.map(body, gpu.arange(count), { out = rows })
  return bodies
end

local count_by_pixel = gpu.kernel(function(bodies, counts, T)
  local i = gpu.bid(1)
  local function pixel(axis) return math.floor((bodies[axis]:load(i, T) / 3 + 0.5) * PIXELS) + 1 end
  counts:atomic_add({ pixel(2), pixel(1) }, 1, { mask = bodies[1]:inside(i, T), outside = "drop" })
end)

local function glow(count, exposure, tint) return 1 - gpu.exp(-count * exposure * tint) end

-- The bodies from above.
---@param bodies gpu.Array
---@return gpu.Array image
function nbody.draw(bodies)
  local count, counts = bodies.shape[2], gpu.zeros({ PIXELS, PIXELS }, "i32")
  count_by_pixel:launch(bodies[1]:tiles(1024), bodies, counts, 1024)
  return (gpu.map(glow, counts:unsqueeze(3), PIXELS ^ 2 / count, gpu.array { 0.04, 0.06, 0.12 }))
end

return nbody
