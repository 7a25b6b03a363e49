-- A LuaJIT host, as LÖVE and Neovim are, that has a script brighten its picture. The script runs in the Lua that
-- libgputile-private.so keeps to itself.
--
--   luajit luajit.lua [path of libgputile-private.so]
local ffi = require "ffi"

ffi.cdef [[
typedef struct gputile_state gputile_state;
typedef struct {
  void *data;
  const char *device, *dtype;
  const int64_t *shape, *strides;
  int32_t ndim;
  uint32_t flags;
} gputile_array;
enum { GPUTILE_NIL, GPUTILE_BOOLEAN, GPUTILE_INTEGER, GPUTILE_FLOAT, GPUTILE_STRING, GPUTILE_ARRAY };
typedef struct {
  int32_t type;
  int64_t integer;
  double number;
  const char *string;
  size_t length;
  gputile_array array;
  void (*release)(void *context);
  void *context;
} gputile_value;

gputile_state *gputile_open(void);
void gputile_close(gputile_state *);
const char *gputile_error(gputile_state *);
const char *gputile_traceback(gputile_state *);
int gputile_run(gputile_state *, const char *source, const char *name);
int gputile_call(gputile_state *, const char *name, const gputile_value *, int count, gputile_value *, int wanted);
int gputile_set_output(gputile_state *, void (*write)(void *context, const char *text, size_t length), void *context);
]]

local lib = ffi.load(arg[1] or "libgputile-private.so.0")
local state = lib.gputile_open()
assert(state ~= nil, "not enough memory")

local function check(status)
  if status == 0 then return end
  error(ffi.string(lib.gputile_error(state)) .. "\n" .. ffi.string(lib.gputile_traceback(state)), 0)
end

-- Takes numbers, strings and gputile_arrays, and gives the first result if that is a number or a string.
local function call(name, ...)
  local count = select("#", ...)
  local values = ffi.new("gputile_value[?]", count + 1)
  for i = 0, count - 1 do
    local given, value = select(i + 1, ...), values[i]
    if type(given) == "number" then
      value.type, value.number = lib.GPUTILE_FLOAT, given
    elseif type(given) == "string" then
      value.type, value.string, value.length = lib.GPUTILE_STRING, given, #given
    else
      value.type, value.array = lib.GPUTILE_ARRAY, given
    end
  end
  local result = values[count]
  check(lib.gputile_call(state, name, values, count, result, 1))
  if result.type == lib.GPUTILE_STRING then return ffi.string(result.string, result.length) end
  if result.type == lib.GPUTILE_INTEGER or result.type == lib.GPUTILE_FLOAT then return result.number end
end
require("jit").off(call) -- compiled code may not call C that calls back, as the script's `print` will

local log = {}
check(lib.gputile_set_output(state, function(_, text, length) log[#log + 1] = ffi.string(text, length) end, nil))

local SCRIPT = [[
local scale = gpu.kernel(function(picture, gain)
  local index = { gpu.bid(1), gpu.bid(2) }
  picture:store(index, gpu.minimum(picture:load(index, { 16, 16 }) * gain, 255):astype "u8")
end)

function brighten(frame, gain, title)
  local picture = frame:to(gpu.device())
  scale:launch(picture:tiles { 16, 16 }, picture, gain)
  frame:copy(picture)
  print(title, frame.shape)
  return picture:sum()
end]]
check(lib.gputile_run(state, SCRIPT, "brighten"))

-- In LÖVE, the pixels would be an ImageData's, from its getFFIPointer.
local HEIGHT, WIDTH = 40, 50
local pixels, shape = ffi.new("uint8_t[?]", HEIGHT * WIDTH), ffi.new("int64_t[2]", HEIGHT, WIDTH)
local expected, total = {}, 0
for i = 0, HEIGHT * WIDTH - 1 do
  pixels[i], expected[i] = i % 251, math.min(math.floor(i % 251 * 1.5), 255)
  total = total + expected[i]
end

-- It holds only addresses: `pixels` and `shape` must be kept from the collector for as long as it is used.
local frame = ffi.new("gputile_array", { data = pixels, device = "cpu", dtype = "u8", shape = shape, ndim = 2 })
assert(call("brighten", frame, 1.5, "dawn") == total and log[1] == "dawn\t{40, 50}\n")
for i = 0, HEIGHT * WIDTH - 1 do
  assert(pixels[i] == expected[i])
end
assert(select(2, pcall(call, "brighten", "no picture")):find "^brighten:7: .*\nstack traceback:")

lib.gputile_close(state)
print "ok"
