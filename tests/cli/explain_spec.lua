-- What the compiler says of itself at the command line: --explain, and the IR after a pass.
local shell = require "cli.shell"
local support = require "support"

local SCRIPT = [[
local double = gpu.kernel(function(x, y)
  y:store({ gpu.bid(1), 1 }, 2 * x:load({ gpu.bid(1), 1 }, { 1, 1024 }))
end, { name = "double" })
for _, width in ipairs { 1024, 1024, 1023 } do
  local y = gpu.zeros { 2, width }
  double:launch(2, gpu.ones { 2, width }, y)
  io.write(math.tointeger(y:sum()), " ")
end]]
local OUTPUT = "4096 4096 4092 "

local function command(options) return ("build/gputile %s -e %s"):format(options, shell.quote(SCRIPT)) end
local function count(text, pattern) return select(2, text:gsub(pattern, "")) end

describe("gputile --explain", function()
  local function check(said, arch)
    assert.equal(2, count(said, "double, for " .. arch .. ": %d+ threads"), said)
    assert.equal(2, count(said, ", for "), "the library's kernels are left out")
    assert.matches("    (command line):2: load of f32{1, 1024} from x: vectors of 16 bytes\n", said, 1, true)
    assert.matches("  ! (command line):2: load of f32{1, 1024} from x: one element at a time. No", said, 1, true)
  end

  it("explains each variant once, as a GPU would take it, while the CPU runs it", function()
    local out, err = shell.run(command "--device cpu --explain")
    assert.equal(OUTPUT, out)
    check(err, "sm_90a")
    check(select(2, shell.run("GPUTILE_ARCH=sm_80 " .. command "--device cpu --explain")), "sm_80")
  end)

  it("explains for the GPU that is there", function()
    local said, succeeded = support.on_standin(command "--explain", { STANDIN_CAPABILITY = "8.0" })
    assert.is_true(succeeded, said)
    check(said, "sm_80")
  end)

  it("needs no NVRTC for its own remarks", function()
    local out, err = shell.run("GPUTILE_NVRTC=/nowhere " .. command "--device cpu --explain")
    assert.equal(OUTPUT, out)
    assert.matches("x: vectors of 16 bytes", err, 1, true)
  end)
end)

describe("gputile --dump ir:PASS", function()
  local function dump(pass)
    local out, err = shell.run(command("--device cpu --dump ir:" .. pass))
    assert.equal(OUTPUT, out)
    return err
  end

  it("shows tiles with their layouts before distribution, and one thread's program after it", function()
    local tiles = dump("assign_layouts"):match "%-%- after assign_layouts\nkernel double.-store[^\n]*"
    assert.matches("= load [^\n]* registers %[1 2 512%] threads %[4 8 16 32 64 128 256%]", tiles)
    local thread = dump("distribute"):match "%-%- after distribute\nkernel double.-write"
    assert.matches("= read #", thread, 1, true)
    assert.is_nil(thread:find "= load")
  end)

  it("shows every stage in order, and no other unless asked", function()
    assert.matches("after front\n.*after opt\n.*after pad_sides\n.*after distribute\n.*after finish_plan\n", dump "all")
    local front = dump "front"
    assert.equal(count(front, "%-%- after "), count(front, "%-%- after front\n"))
    assert.matches("kernel double", front, 1, true)
  end)

  it(
    "has the CUDA C as its last step, with no GPU too",
    function() assert.matches(" double_kernel(", select(2, shell.run(command "--device cpu --dump cuda")), 1, true) end
  )

  it(
    "lists the passes if it is given none of them",
    function() assert.matches("no pass is called 'layouts'.* assign_layouts, distribute", dump "layouts") end
  )
end)

describe("a device's capabilities", function()
  local ASK = "local c = gpu.device().capabilities print(c.lanes, c.shared_memory, c.mma_sync, c.tma, c.wgmma)"

  it("follow its architecture", function()
    local wanted = {
      ["7.5"] = "32\t65536\tfalse\tfalse\tfalse\n",
      ["8.0"] = "32\t166912\ttrue\tfalse\tfalse\n",
      ["9.0"] = "32\t232448\ttrue\ttrue\ttrue\n",
    }
    for capability, line in pairs(wanted) do
      local settings = { STANDIN_CAPABILITY = capability }
      assert.equal(line, (support.on_standin("build/gputile -e " .. shell.quote(ASK), settings)))
    end
  end)

  it("are none on the CPU", function() assert.same({}, require("gpu").device("cpu").capabilities) end)
end)
