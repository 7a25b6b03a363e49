-- Starting ranks on this machine, for specs.
local shell = require "cli.shell"
local support = require "support"

local launch = {}

-- Why ranks cannot be started here, or nil.
launch.obstacle = support.sanitized and "Open MPI does not run under the sanitizers"
  or select(3, shell.run "command -v mpirun") ~= 0 and "there is no mpirun: run make deps"
  or nil

-- They talk over loopback alone, and share however few cores there are.
local MPIRUN = "timeout 300 mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 \z
  --mca btl self,tcp --mca btl_tcp_if_include lo --mca mpi_yield_when_idle 1 --mca odls_base_sigkill_timeout 0"
-- The launcher of Open MPI 5 refuses this, and on one machine has no other launcher to talk to.
if shell.run("mpirun --version"):find "%) [34]%." then MPIRUN = MPIRUN .. " --mca oob_tcp_if_include lo" end

-- The shell's words for `count` ranks of the interpreter. NCCL lets ranks share a GPU if it takes them for machines.
---@param count integer
---@param arguments string
---@param settings string? of the environment, which each rank's shell expands
---@return string
function launch.command(count, arguments, settings)
  local rank = ("NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK %s exec %s %s"):format(settings or "", shell.gputile, arguments)
  local nccl = "NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1"
  return ("%s %s -n %d sh -c %s"):format(nccl, MPIRUN, count, shell.quote(rank))
end

return launch
