-- gputile's own kernels have no race, no read of unwritten memory and no stray index.
local script = require "runtime.script"
local shell = require "cli.shell"

describe("under GPUTILE_CHECK", function()
  local CHECKED = "GPUTILE_CHECK=1 GPUTILE_DEVICE=cpu "

  it("the library is clean, on sizes that fit no tile", function()
    local out, err = script(
      CHECKED,
      [[
      for _, shape in ipairs { { 1, 1 }, { 37, 131 }, { 3, 9001 } } do
        local x, row = gpu.randn(shape), gpu.rand(shape[2])
        local indices = (gpu.arange(shape[2]) * 7) % shape[2] + 1
        for _, result in ipairs {
          x + row, x:transpose():clone(), gpu.where(x:gt(0), x, 0), x:sum(1), x:max(2), x:argmin(2), x:cumsum(1),
          x:cumsum(2), (x:sort(2)), (x:topk(1, 2)), x:take(indices, 2), row[indices], gpu.cat({ x, x }, 2),
          gpu.softmax(x), gpu.layer_norm(x, row, row), gpu.rms_norm(x, row), gpu.histogram(x, 10, -1, 1),
          gpu.matmul(x, x:transpose()), gpu.conv2d(x, gpu.ones { 3, 5 }, { pad = "mirror" }),
        } do
          assert(not result:astype("f32"):isnan():any())
        end
        assert(gpu.dot(row, row) >= 0)
      end
      for _, queries in ipairs { 1, 70 } do
        local q, k = gpu.randn { 1, 2, queries, 24 }, gpu.randn { 1, 2, 301, 24 }
        assert(not gpu.attention(q, k, k, { causal = true }):isnan():any())
      end
      print "ok"]]
    )
    assert.same({ "ok\n", "" }, { out, err })
  end)

  it("the applications are clean", function()
    local specs = "tests/examples/gpt2_spec.lua tests/examples/photo_spec.lua tests/examples/simulation_spec.lua"
    local output = shell.output(
      CHECKED .. "${LUA:-lua5.4} ${BUSTED:-$(command -v busted)} -o plainTerminal --filter 'on cpu' " .. specs
    )
    assert.matches("\n[1-9]%d* successes / 0 failures / 0 errors", output)
  end)

  local examples = os.getenv "THOROUGH" and shell.output "ls examples/*.lua | grep -v demo"
    or "examples/vector_add.lua examples/gelu.lua examples/invert.lua examples/convolve.lua examples/attention.lua"
  for example in examples:gmatch "%S+" do
    it(
      example .. " is clean",
      function() assert.equal("ok\n", shell.output(CHECKED .. "build/gputile " .. example)) end
    )
  end
end)
