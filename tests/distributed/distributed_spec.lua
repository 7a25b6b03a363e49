local gpu = require "gpu"
local launch = require "distributed.launch"
local shell = require "cli.shell"
local support = require "support"

local function sorted_lines(text)
  local lines = {}
  for line in text:gmatch "[^\n]+" do
    lines[#lines + 1] = line
  end
  table.sort(lines)
  return lines
end

local function all_right(output, ...)
  local want = {}
  for rank, device in ipairs { ... } do
    want[rank] = ("rank %d of %d is right on %s"):format(rank, select("#", ...), device)
  end
  assert.same(want, sorted_lines(output))
end

local function script(source) return "-e " .. shell.quote('group = require("gpu.distributed").join() ' .. source) end

local function with_mpi(title, body)
  it(title, function()
    if launch.obstacle then return pending(launch.obstacle) end
    body()
  end)
end

describe("a lone process", function()
  it(
    "is a group of one",
    function() all_right(shell.output(shell.gputile .. " --device cpu tests/distributed/ranks.lua"), "cpu") end
  )

  it("loads no MPI", function()
    local maps =
      shell.output(shell.gputile .. " " .. script "group:barrier() print(io.open('/proc/self/maps'):read 'a')")
    assert.matches("libc", maps)
    assert.not_matches("libmpi", maps)
  end)
end)

describe("ranks on the CPU", function()
  with_mpi(
    "get the right results, and the same errors",
    function()
      all_right(
        shell.output(launch.command(4, "--device cpu --check tests/distributed/ranks.lua")),
        "cpu",
        "cpu",
        "cpu",
        "cpu"
      )
    end
  )

  with_mpi(
    "may all end by os.exit",
    function() shell.output(launch.command(2, "--device cpu " .. script "group:barrier() os.exit(0)")) end
  )

  for how, case in pairs {
    ["raises an error"] = { "error 'no good'", "no good" },
    ["returns early"] = { "return", "calls all_reduce by sum of f32 {1} on the CPU, and rank 2 has ended" },
    ["is killed"] = { "os.execute 'kill -9 $PPID'", "signal 9" },
  } do
    with_mpi("all end, with a message, when one " .. how, function()
      local source = ("if group.rank == 2 then %s end group:all_reduce(gpu.ones(1)) print 'passed'"):format(case[1])
      local out, err, status = shell.run(launch.command(2, "--device cpu " .. script(source)))
      assert.truthy(err:find(case[2], 1, true), err)
      assert.not_matches("passed", out)
      assert.is_true(status ~= 0 and status ~= 124, status)
    end)
  end
end)

describe("ranks on the stand-in's GPUs", function()
  local path = shell.scratch()
  local function run(arguments, settings)
    return support.on_standin("env -u GPUTILE_DEVICE " .. launch.command(2, arguments, settings), { TMPDIR = path() })
  end

  with_mpi("take one each, and get the right results", function()
    local output, succeeded = run("tests/distributed/ranks.lua few", "STANDIN_DEVICES=2")
    assert.is_true(succeeded, output)
    all_right(output, "cuda:0", "cuda:1")
  end)

  -- The stand-in runs only what the host waits for, and the collective could not end while rank 2 holds back.
  with_mpi("go on with other work while a collective is under way", function()
    local output, succeeded = run(script [[
      local a, b = gpu.ones(1), gpu.zeros(1)
      group:all_reduce(a)
      if group.rank == 1 then assert(b:fill(5)[1] == 5) end
      group:all_reduce(gpu.ones(1, { device = "cpu" }))
      io.write(a[1] .. "\n")]])
    assert.same({ "2.0\n2.0\n", true }, { output, succeeded })
  end)

  with_mpi("all end, with a message, when one loses its GPU with a collective still queued", function()
    local fails = "STANDIN_FAIL=cuStreamSynchronize:$((OMPI_COMM_WORLD_RANK ? 1 : 999)):700"
    local output, succeeded = run(script "group:all_reduce(gpu.ones(1)) gpu.sync()", fails)
    assert.matches("CUDA_ERROR_ILLEGAL_ADDRESS.*non%-zero", output)
    assert.is_false(succeeded)
  end)

  with_mpi("all end, with a message, when NCCL is missing", function()
    local output, succeeded = run(script "group:all_reduce(gpu.ones(1))", "GPUTILE_NCCL=/nowhere/libnccl.so.2")
    assert.matches("cannot load NCCL: /nowhere.*pip install nvidia%-nccl", output)
    assert.is_false(succeeded)
  end)
end)

describe("two ranks that share a real GPU", function()
  with_mpi("get the right results through NCCL", function()
    local device = gpu.devices()[1].id
    if device == "cpu" or support.standin then return pending "there is no GPU" end
    local out, err, status = shell.run(launch.command(2, ("--device %s tests/distributed/ranks.lua"):format(device)))
    if err:find "cannot load NCCL" then return pending "there is no NCCL" end
    assert.equal(0, status, out .. err)
    all_right(out:gsub("[^\n]*NCCL[^\n]*", ""), device, device)
  end)
end)
