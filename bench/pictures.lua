-- Jobs that run the photo and simulation examples as they are, and one that samples an image.
local gpu = require "gpu"
local jobs, examples = ...

local function example(name) return dofile(examples .. "/" .. name .. ".lua") end

function jobs.photo(_, image, out)
  local photo = example "photo/photo"
  return { launch = function() photo.develop(image, out, photo.defaults) end }
end

for _, name in ipairs { "reaction", "nbody" } do
  jobs[name] = function(config, state, out)
    local model = example("simulation/" .. name)
    if config[1] then model.tile = config end
    return { launch = function() model.step(state, out) end }
  end
end

-- Element (i, j) of `out` is the image at (a i + b j + c, d i + e j + f).
local warp = gpu.kernel(function(image, out, H, W, texture, a, b, c, d, e, f)
  local row, column = gpu.bid(1), gpu.bid(2)
  local i, j = ((row - 1) * H + gpu.arange(H)):unsqueeze(2), (column - 1) * W + gpu.arange(W)
  local y, x = a * i + c, e * j + f
  if b then
    y, x = y + b * j, x + d * i
  end
  out:store({ row, column }, image:sample(y, x, { pad = "clamp", texture = texture }))
end)

function jobs.warp(config, image, out, texture, a, b, c, d, e, f)
  local H, W = table.unpack(config)
  local grid, turns = { gpu.cdiv(#out, H), gpu.cdiv(out.shape[2], W), warps = config.warps }, b ~= 0 or d ~= 0
  return { launch = function() warp:launch(grid, image, out, H, W, texture == 1, a, turns and b, c, d, e, f) end }
end
