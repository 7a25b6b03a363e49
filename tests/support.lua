-- What the specs share.
local busted = require "busted"
local support = {}

-- True when the GPU is the stand-in, which is slow and has no PTX.
support.standin = os.getenv "STANDIN" ~= nil

-- True under `make sanitize`.
support.sanitized = os.getenv "SANITIZED" ~= nil

-- The id of the one device that the specs of devices are to run on, or nil.
support.only = os.getenv "TEST_DEVICE"

-- The title matters: `make test` picks the specs for the stand-in by their " on cuda:N".
local function describe_devices(title, body, with_cpu)
  local gpu = require "gpu"
  local devices = support.only and { gpu.device(support.only) } or gpu.devices()
  assert(not support.standin or devices[1].id ~= "cpu", "the stand-in driver did not load")
  for _, device in ipairs(devices) do
    if with_cpu or device.id ~= "cpu" then
      busted.describe(("%s on %s"):format(title, device.id), function()
        local function use() gpu.use(device.id) end
        busted.setup(use)
        busted.before_each(use)
        body(device.id)
      end)
    end
  end
end

-- Runs the body of a `describe` once for each device present, with that device in use.
function support.each_device(title, body) describe_devices(title, body, not support.standin) end

-- Likewise, without the CPU.
function support.each_gpu(title, body) describe_devices(title, body, false) end

-- Whether the device in use is a GPU without that capability.
function support.lacks(capability) return require("gpu").device().capabilities[capability] == false end

-- Whether it is one whose blocks cannot have so many kilobytes of shared memory.
function support.lacks_room(kilobytes)
  return (require("gpu").device().capabilities.shared_memory or math.huge) < kilobytes << 10
end

function support.quote(word) return "'" .. tostring(word):gsub("'", [['\'']]) .. "'" end

-- Runs a shell command under the stand-in, with more environment variables and an empty cache.
-- Returns its output and errors, whether it succeeded, and how often it called each function of the driver and NVRTC.
function support.on_standin(command, environment)
  local log = os.tmpname()
  local cache = log .. ".cache"
  local settings = { "STANDIN_LOG=" .. support.quote(log), "GPUTILE_CACHE=" .. support.quote(cache) }
  for name, value in pairs(environment or {}) do
    settings[#settings + 1] = name .. "=" .. support.quote(value)
  end
  local line = ("%s tests/standin/run sh -c %s 2>&1"):format(table.concat(settings, " "), support.quote(command))
  local pipe = assert(io.popen(line))
  local output, succeeded, calls = pipe:read "a", pipe:close() == true, {}
  for name in io.lines(log) do
    calls[name] = (calls[name] or 0) + 1
  end
  os.execute(("rm -rf %s %s"):format(support.quote(log), support.quote(cache)))
  return output, succeeded, calls
end

return support
