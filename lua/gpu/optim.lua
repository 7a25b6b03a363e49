-- gpu.optim. A step is fused array code that writes in place and reads nothing back, so a graph can hold it.
local core = require "gpu.core"
local gpu = require "gpu"
local library = require "gpu.library.common"
local operands = require "gpu.arrays.operands"
local regions = require "gpu.fusion.regions"
local trees = require "gpu.arrays.trees"

local optim = {}
local fail, show_shape, as, fma = trees.fail, operands.show_shape, library.as, gpu.fma

---@class gpu.optim.Parameter: gpu.Leaf
---@field dtype string of its arithmetic and its moments
---@field decay number
---@field shape integer[]
---@field device string
---@field moments gpu.Array[]

-- Makes the function that updates the parameters of one device and dtype. `lr` and `count` are on that device.
---@alias gpu.optim.Rule fun(lr: any, count: gpu.Array): fun(parameter: gpu.optim.Parameter, gradient: gpu.Array)

---@class gpu.optim.Optimiser: gpu.Optimiser
---@field parameters gpu.optim.Parameter[]
---@field rule gpu.optim.Rule
---@field max_norm number?
---@field counts table<string, gpu.Array> of the steps so far, on each device
---@field arrays table<string, gpu.Array> the state
local Optimiser = { __name = "gpu.optimiser" }
Optimiser.__index = Optimiser

local function on(x, device) return x.device == device and x or x:to(device) end

---@param name string
---@param what string
---@param x any
---@param limit number?
---@return number
local function check_number(name, what, x, limit)
  if type(x) == "number" and x >= 0 and x < (limit or math.huge) then return x end
  local range = limit and "from 0 to below " .. limit or "of 0 or more"
  return fail(name, "%s must be a number %s, not %s", what, range, core.show(x))
end

local function check_lr(name, lr)
  if not core.is_array(lr) then return check_number(name, "lr", lr) end
  if lr.size ~= 1 or not operands.is_float(lr.dtype) then
    fail(name, "an array as lr must have one float, and this is %s of shape %s", lr.dtype, show_shape(lr.shape))
  end
  return lr
end

local function check_self(self, method)
  if getmetatable(self) ~= Optimiser then fail(method, "it is a method: write o:%s(...), with a colon", method) end
end

local function check_like(name, what, x, like)
  if not core.is_array(x) then fail(name, "%s must be an array, not %s", what, core.show(x)) end
  local shape, wanted = show_shape(x.shape), show_shape(like.shape)
  if shape ~= wanted then fail(name, "%s has the shape %s, and must have %s", what, shape, wanted) end
  return x
end

local KEEP = { keep = true }

-- What brings the norm of all the gradients together down to `max_norm`, as an array.
local function clipping_factor(gradients, max_norm)
  local total, device = 0, gradients[1].device
  for _, g in ipairs(gradients) do
    total = total + on((g * g):sum(KEEP), device)
  end
  return gpu.minimum(max_norm / (gpu.sqrt(total) + 1e-6), 1):squeeze()
end

---@param parameter gpu.optim.Parameter
---@param gradient any
local function check_gradient(parameter, gradient)
  local device = parameter.device
  if core.is_array(gradient) and gradient.device == device and regions.same_list(gradient.shape, parameter.shape) then
    return gradient
  end
  local what = parameter.name == "" and "the gradient" or ("the gradient of '%s'"):format(parameter.name)
  check_like("step", what, gradient, parameter.array)
  return fail("step", "%s is on %s, and must be on %s", what, gradient.device, device)
end

local UNBLAMES = setmetatable({}, { __close = function() core.blame() end })

---@param self gpu.optim.Optimiser
---@param tree gpu.Array|table
local function step(self, tree)
  local lr, gradients, updates = check_lr("step", self.lr), {}, {}
  core.blame(core.user_line()) -- which saves looking for it at each of the many operations
  local _ <close> = UNBLAMES
  for k, parameter in ipairs(self.parameters) do
    gradients[k] = as(check_gradient(parameter, trees.at(tree, parameter)), parameter.dtype)
  end
  local factor = self.max_norm and clipping_factor(gradients, check_number("step", "max_norm", self.max_norm))
  for k, parameter in ipairs(self.parameters) do
    local device, dtype = parameter.device, parameter.dtype
    local count = self.counts[device]
    if not updates[count] then updates[count:copy(count + 1)] = {} end
    updates[count][dtype] = updates[count][dtype]
      or self.rule(core.is_array(lr) and as(on(lr, device), dtype):reshape {} or lr, count:astype(dtype))
    updates[count][dtype](parameter, factor and gradients[k] * as(on(factor, device), dtype) or gradients[k])
  end
end

-- Setting another option would have no effect.
function Optimiser:__newindex(key, value)
  if key ~= "lr" and key ~= "max_norm" then
    fail(
      "gpu.optim",
      "only lr and max_norm may be set on an optimiser, not %s: give options when making it",
      core.show(key)
    )
  end
  rawset(self, key, value)
end

function Optimiser:step(gradients)
  check_self(self, "step")
  core.call_fused(step, self, gradients)
end

function Optimiser:state()
  check_self(self, "state")
  local state = {}
  for name, array in pairs(self.arrays) do
    state[name] = array
  end
  return state
end

-- In place, so that a graph goes on from there.
function Optimiser:load(state)
  check_self(self, "load")
  if type(state) ~= "table" then fail("load", "it takes what o:state() gave, not %s", core.show(state)) end
  for name, array in pairs(self.arrays) do
    check_like("load", ("'%s' of the state"):format(name), state[name], array)
  end
  for name, array in pairs(self.arrays) do
    array:copy(state[name])
  end
  for _, count in pairs(self.counts) do
    count:copy(state.step)
  end
end

---@param name string
---@param tree gpu.Array|table
---@param options table
---@param decay any a number, or a function that gives each parameter's
---@param moments string[] their names
---@param rule gpu.optim.Rule
---@return gpu.Optimiser
local function new(name, tree, options, decay, moments, rule)
  local parameters, counts, arrays = trees.leaves(name, tree), {}, {} ---@cast parameters gpu.optim.Parameter[]
  for _, parameter in ipairs(parameters) do
    local array, device = parameter.array, parameter.array.device
    if not operands.is_float(array.dtype) then
      fail(name, "the parameter '%s' is of %s: convert it to floats, or leave it out", parameter.name, array.dtype)
    end
    parameter.dtype, parameter.moments = operands.working_float(array), {}
    parameter.decay, parameter.shape, parameter.device = decay, array.shape, device
    if type(decay) == "function" then parameter.decay = decay(array, parameter.name) end
    check_number(name, "weight_decay", parameter.decay)
    counts[device] = counts[device] or gpu.zeros({}, { dtype = "i64", device = device })
    for k, moment in ipairs(moments) do
      local key = parameter.name == "" and moment or moment .. "." .. parameter.name
      if arrays[key] then fail(name, "two parameters have the name '%s': rename one", parameter.name) end
      arrays[key] = gpu.zeros(array.shape, { dtype = parameter.dtype, device = device })
      parameter.moments[k] = arrays[key]
    end
  end
  arrays.step = counts[parameters[1].array.device]
  return setmetatable({
    lr = check_lr(name, options.lr or 1e-3),
    max_norm = options.max_norm and check_number(name, "max_norm", options.max_norm),
    parameters = parameters,
    rule = rule,
    counts = counts,
    arrays = arrays,
  }, Optimiser)
end

function optim.sgd(parameters, options)
  options = operands.options(options, "lr, momentum, nesterov, weight_decay, max_norm")
  local momentum, nesterov = check_number("sgd", "momentum", options.momentum or 0), options.nesterov
  if nesterov and momentum == 0 then fail("sgd", "nesterov needs a momentum, such as 0.9") end
  return new("sgd", parameters, options, options.weight_decay or 0, { momentum > 0 and "momentum" or nil }, function(lr)
    return function(parameter, g)
      local x, velocity = as(parameter.array, parameter.dtype), parameter.moments[1]
      if parameter.decay > 0 then g = g + parameter.decay * x end
      if velocity then
        velocity:copy(momentum * velocity + g)
        g = nesterov and g + momentum * velocity or velocity
      end
      parameter.array:copy(x - lr * g)
    end
  end)
end

function optim.adamw(parameters, options)
  options = operands.options(options, "lr, betas, eps, weight_decay, max_norm")
  local betas, eps = options.betas or { 0.9, 0.999 }, check_number("adamw", "eps", options.eps or 1e-8)
  if type(betas) ~= "table" or #betas ~= 2 then fail("adamw", "betas must be two numbers, as in {0.9, 0.999}") end
  local b1, b2 = check_number("adamw", "a beta", betas[1], 1), check_number("adamw", "a beta", betas[2], 1)
  return new("adamw", parameters, options, options.weight_decay or 0.01, { "mean", "square" }, function(lr, count)
    -- 1 - beta ^ count, without the cancellation that would cost f32 half of its digits.
    local rate, scale = lr / gpu.expm1(count * math.log(b1)), gpu.rsqrt(-gpu.expm1(count * math.log(b2)))
    return function(parameter, g)
      local x, mean, square = as(parameter.array, parameter.dtype), table.unpack(parameter.moments)
      mean:copy(fma(b1, mean, (1 - b1) * g))
      square:copy(fma(b2, square, (1 - b2) * g * g))
      if parameter.decay > 0 then x = fma(lr * -parameter.decay, x, x) end
      parameter.array:copy(fma(rate, mean / fma(square:sqrt(), scale, eps), x))
    end
  end)
end

return optim
