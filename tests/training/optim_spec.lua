local gpu = require "gpu"
local plain = require "arrays.plain"
local refuses = require "module.mistakes"
local support = require "support"

local EXPECTED = gpu.read "tests/training/optim_expected.json" -- by make_optim_expected.py, from PyTorch

local function new_model(dtype)
  return { w = gpu.array({ { 1, -2 }, { 0.5, 3 } }, dtype), inner = { gpu.array({ 0.25, -1, 2 }, dtype), name = "b" } }
end

local function gradients(model, step) return { w = model.w * step - 1, inner = { model.inner[1] * step - 1 } } end

local function check(case, model, tolerance)
  plain.same(case.w, model.w, tolerance)
  plain.same(case.b, model.inner[1], tolerance)
end

support.each_device("gpu.optim", function()
  for title, case in pairs(EXPECTED) do
    it("follows PyTorch: " .. title, function()
      for dtype, tolerance in pairs { f32 = 1e-5, f64 = not support.standin and 1e-13 or nil } do
        local model = new_model(dtype)
        local o = gpu.optim[case.kind](model, case.options)
        for step = 1, 5 do
          o:step(gradients(model, step))
        end
        check(case, model, tolerance)
      end
    end)
  end

  it("counts steps and reads lr in a graph, which goes on from a loaded state", function()
    local model, lr, step = new_model "f32", gpu.zeros(1), gpu.zeros(1)
    local o = gpu.optim.adamw(model, { lr = lr })
    local graph <close> = gpu.capture(gpu.fuse(function() o:step(gradients(model, step)) end))
    local function run(first, last)
      for i = first, last do
        step[1] = i
        graph:launch()
      end
    end
    lr[1] = 1e-3
    run(1, 2)
    local path, state = os.tmpname(), o:state()
    state.w, state.b = model.w, model.inner[1]
    gpu.write(path .. ".safetensors", state)
    lr[1] = 7
    run(8, 9)
    state = gpu.read(path .. ".safetensors", { device = "cpu" })
    assert(os.remove(path) and os.remove(path .. ".safetensors"))
    assert.same({ 2, { 3 } }, { state.step:totable(), { #state["square.inner.1"] } })
    model.w:copy(state.w)
    model.inner[1]:copy(state.b)
    o:load(state)
    lr[1] = 1e-3
    run(3, 5)
    check(EXPECTED.adamw, model, 1e-6)
  end)
end)

describe("gpu.optim", function()
  before_each(function() gpu.use "cpu" end)

  it("updates a parameter once, by whichever views it is listed", function()
    local w, g = gpu.ones { 2, 3 }, gpu.array { { 1, 2, 3 }, { 4, 5, 6 } }
    gpu.optim.sgd({ a = w:transpose(), b = w, c = w }, { lr = 1 }):step { a = g:transpose(), b = g, c = g }
    assert.same({ { 0, -1, -2 }, { -3, -4, -5 } }, w:totable())
  end)

  it("tells the columns and rows of one array apart", function()
    local w, one = gpu.zeros { 3, 2 }, gpu.ones(2)
    local columns = w:slice(1, 1, 2):transpose()
    gpu.optim.sgd({ columns[1], columns[2], w[3] }, { lr = 1 }):step { one, 2 * one, 3 * one }
    assert.same({ { -1, -2 }, { -1, -2 }, { -3, -3 } }, w:totable())
  end)

  it("takes a lone array, a new lr, and a decay for each parameter", function()
    local w, b = gpu.ones { 1, 1 }, gpu.ones(1)
    local o = gpu.optim.sgd(b)
    o.lr = 0.25
    o:step(gpu.ones(1))
    assert.equal(0.75, b[1])
    local function decay(array, name) return array.ndim == 2 and name == "w" and 0.5 or 0 end
    gpu.optim.adamw({ w = w, b = b }, { lr = 1, weight_decay = decay }):step { w = 0 * w, b = 0 * b }
    assert.same({ 0.5, 0.75 }, { w[1][1], b[1] })
  end)

  it("clips the gradients of any number of parameters in one record", function()
    local list = {}
    for k = 1, 144 do
      list[k] = gpu.ones(1)
    end
    local o = gpu.optim.sgd(list, { lr = 1, max_norm = 3 })
    local launches = gpu.explain(o.step, o, list)
    assert.not_matches("the data is needed", tostring(launches))
    assert.near(0.75, list[144][1], 1e-6)
  end)

  it("keeps the moments of a narrow parameter in f32", function()
    local w = gpu.ones(1, "f16")
    local o = gpu.optim.adamw(w, { lr = 0.5, weight_decay = 0 })
    o:step(gpu.full(1, 1000, "f16")) -- whose square overflows f16
    assert.same({ 0.5, "f16", "f32" }, { w[1], w.dtype, o:state().square.dtype })
  end)

  it("refuses mistakes, and then has changed nothing", function()
    local w, b = gpu.ones { 2, 2 }, gpu.ones(3)
    local o = gpu.optim.adamw { w = w, b = b }
    refuses(function() o:step { b = b } end, "the gradient of 'w' must be an array, not nil")
    refuses(function() o:step { b = b, w = w[1] } end, "has the shape {2}, and must have {2, 2}")
    refuses(function() o.step { b = b } end, "with a colon")
    refuses(function() o:load(gpu.optim.sgd(b):state()) end, "of the state must be an array")
    refuses(function() o.weight_decay = 0.1 end, "only lr and max_norm may be set")
    o.max_norm = -1
    refuses(function() o:step { b = b, w = w } end, "max_norm must be a number of 0 or more")
    assert.same({ 0, { 1, 1, 1 } }, { o:state().step:totable(), b:totable() })
    refuses(function() gpu.optim.sgd {} end, "has none")
    refuses(function() gpu.optim.sgd { w = w, row = w[2] } end, "'w' and 'row' share")
    refuses(function() gpu.optim.sgd { ids = gpu.arange(2) } end, "'ids' is of i64")
    refuses(function() gpu.optim.sgd(w, { rate = 1 }) end, "rate")
    refuses(function() gpu.optim.sgd(w, { lr = -1 }) end, "lr must be a number of 0 or more")
    refuses(function() gpu.optim.sgd(w, { lr = b }) end, "must have one float")
    refuses(function() gpu.optim.sgd(w, { nesterov = true }) end, "needs a momentum")
    refuses(function() gpu.optim.adamw(w, { betas = { 0.9, 1 } }) end, "below 1")
    refuses(function() gpu.optim.adamw { ["a.b"] = w, a = { b = b } } end, "the name 'a.b'")
  end)
end)

describe("gpu.random_state", function()
  before_each(function() gpu.use "cpu" end)

  it("takes the generator back to where it was", function()
    gpu.seed(math.mininteger + 5)
    gpu.rand(7)
    local state = gpu.random_state()
    local drawn = { gpu.rand(3):totable(), gpu.randint(1, 1000, 3):totable() }
    gpu.seed(1)
    assert.same({ 1, 0 }, gpu.random_state(state):totable())
    assert.same(drawn, { gpu.rand(3):totable(), gpu.randint(1, 1000, 3):totable() })
  end)

  it("refuses anything else, and a capture", function()
    refuses(function() gpu.random_state(3) end, "gpu.seed")
    gpu.capture(function()
      refuses(function() gpu.random_state() end, "inside gpu.capture")
    end)
  end)
end)
