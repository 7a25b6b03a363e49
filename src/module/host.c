// gputile.h's states, errors and arrays. Each function does its work in a protected call, so no Lua error reaches the
// host.
#include "module/host.h"

#include <lualib.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/cuda.h"
#include "module/dlpack.h"
#include "module/fusion/fusion.h"
#include "module/requirements.h"
#include "runtime/bundle/bundle.h"
#include "runtime/streams.h"
#include "runtime/temporaries.h"

// Their addresses are keys in the registry. A traceback is first noted, and kept once its error has reached the host.
static const char ERROR_KEY = 0, TRACEBACK_KEY = 0, NOTED_KEY = 0;

// Takes the request and the host's topmost value. Returns the topmost value that the work leaves.
static int serve(lua_State *L) {
  const Request *request = lua_touserdata(L, 1);
  luaopen_gpu(L);
  lua_settop(L, 2);
  request->work(L, request);
  return 1;
}

void note_traceback(lua_State *L) { lua_rawsetp(L, LUA_REGISTRYINDEX, &NOTED_KEY); }

// Any step may fail, and leaves what the earlier ones have kept.
static int keep_error(lua_State *L) {
  if (lua_isstring(L, 1))
    lua_pushvalue(L, 1);
  else
    lua_pushfstring(L, "(error object is a %s value)", luaL_typename(L, 1));
  lua_rawsetp(L, LUA_REGISTRYINDEX, &ERROR_KEY);
  lua_rawgetp(L, LUA_REGISTRYINDEX, &NOTED_KEY);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &TRACEBACK_KEY);
  lua_pushnil(L);
  note_traceback(L);
  luaL_tolstring(L, 1, NULL);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &ERROR_KEY);
  return 0;
}

int protect(lua_State *L, Request request, int results) {
  if (!L || !lua_checkstack(L, 3)) return LUA_ERRMEM;
  int top = lua_gettop(L);
  lua_pushcfunction(L, serve);
  lua_pushlightuserdata(L, &request);
  if (top) lua_pushvalue(L, top);
  int status = lua_pcall(L, top ? 2 : 1, results, 0);
  if (status == LUA_OK) return 0;
  lua_pushcfunction(L, keep_error);
  lua_insert(L, -2);
  lua_pcall(L, 1, 0, 0);
  lua_settop(L, top);
  return status;
}

static const char *kept_text(lua_State *L, const char *key) {
  if (!lua_checkstack(L, 1)) return "not enough memory";
  lua_rawgetp(L, LUA_REGISTRYINDEX, key);
  const char *text = lua_tostring(L, -1);
  lua_pop(L, 1);
  return text ? text : "";
}

// Each thread keeps why its latest gputile_open failed, unless memory ran out.
static pthread_key_t refusal_key;
static bool has_refusal_key;
static void make_refusal_key(void) { has_refusal_key = !pthread_key_create(&refusal_key, free); }

static char *refusal(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_refusal_key);
  return has_refusal_key ? pthread_getspecific(refusal_key) : NULL;
}

static void keep_refusal(const char *message) {
  char *earlier = refusal(), *copy = message && *message ? strdup(message) : NULL;
  free(has_refusal_key && !pthread_setspecific(refusal_key, copy) ? earlier : copy);
}

const char *gputile_error(lua_State *L) {
  if (L) return kept_text(L, &ERROR_KEY);
  const char *message = refusal();
  return message ? message : "the state is NULL: not enough memory to open one, or none was opened";
}

const char *gputile_traceback(lua_State *L) { return L ? kept_text(L, &TRACEBACK_KEY) : ""; }

const char *required(lua_State *L, const char *text, const char *what) {
  if (!text) fail(L, "%s is NULL", what);
  return text;
}

Device *device_named(lua_State *L, const char *id) {
  lua_pushstring(L, required(L, id, "the device"));
  return check_device(L, lua_gettop(L));
}

static void join_streams(lua_State *L, Device *device) {
  Error error;
  if (!device->lost && !streams_join(device, &error)) fail_with(L, &error);
}

void join_all_streams(lua_State *L) {
  const Runtime *runtime = &module_of(L)->runtime;
  for (int i = 0; i < runtime->device_count; i++) join_streams(L, runtime->devices[i]);
}

// ---- States

static void open_libraries(lua_State *L, const Request *request) {
  (void)request;
  luaL_openlibs(L);
  luaopen_gpu(L);
  lua_setglobal(L, "gpu");
  lua_warning(L, "@on", false);
  // Now, before any script can keep the functions that these replace.
  output_open(L);
  interrupts_open(L);
  lua_getglobal(L, LUA_OSLIBNAME);
  lua_pushcfunction(L, exit_script);
  lua_setfield(L, -2, "exit");
}

lua_State *gputile_open(void) {
  lua_State *L = luaL_newstate();
  const char *problem = L ? clash_of_luas(L) : NULL;
  if (!problem && !protect(L, (Request){.work = open_libraries}, 0)) return L;
  keep_refusal(L && !problem ? gputile_error(L) : problem);
  gputile_close(L);
  return NULL;
}

void gputile_close(lua_State *L) {
  if (L) lua_close(L);
}

// Inside a capture too, for the work before it: a host may be about to end the process.
static void sync(lua_State *L, const Request *request) {
  (void)request;
  Error error;
  record_settle(L, module_of(L));
  if (!runtime_wait(&module_of(L)->runtime, &error)) fail_with(L, &error);
}

int gputile_sync(lua_State *L) { return protect(L, (Request){.work = sync}, 0); }

static void set_stream(lua_State *L, const Request *request) {
  Device *device = device_named(L, request->name);
  if (!device_is_cuda(device))
    fail(L, "%s has no CUDA stream: name a device such as \"cuda:0\"", device_in_words(device));
  Error error;
  if (!cuda_set_stream(device, request->pointer, &error)) fail_with(L, &error);
}

int gputile_set_stream(lua_State *L, const char *device, void *stream) {
  return protect(L, (Request){.work = set_stream, .name = device, .pointer = stream}, 0);
}

static void set_memory_limit(lua_State *L, const Request *request) {
  Runtime *runtime = &module_of(L)->runtime;
  size_t bytes = *(const size_t *)request->pointer;
  if (request->name) {
    device_limit_memory(device_named(L, request->name), bytes);
    return;
  }
  runtime->memory_limit = bytes;
  for (int i = 0; i < runtime->device_count; i++) device_limit_memory(runtime->devices[i], bytes);
}

int gputile_set_memory_limit(lua_State *L, const char *device, size_t bytes) {
  return protect(L, (Request){.work = set_memory_limit, .name = device, .pointer = &bytes}, 0);
}

static void load_bundle(lua_State *L, const Request *request) {
  const Field *bundle = request->pointer;
  Error error;
  if (!bundle_load(&module_of(L)->runtime, NULL, required(L, bundle->bytes, "the bundle"), bundle->length, &error))
    fail_with(L, &error);
}

int gputile_load_bundle(lua_State *L, const void *bytes, size_t size) {
  return protect(L, (Request){.work = load_bundle, .pointer = &(Field){bytes, size}}, 0);
}

// ---- Arrays

// Where it is sure. A write to such an array would race with itself.
static bool repeats_elements(const Strided *view) {
  int64_t size = strided_size(view), reached = 1;
  for (int axis = 0; size && axis < view->rank; axis++) {
    if (view->shape[axis] > 1 && !view->strides[axis]) return true;
    reached += (view->shape[axis] - 1) * llabs(view->strides[axis]);
  }
  return reached < size;
}

Strided check_description(lua_State *L, const gputile_array *given) {
  if (given->ndim < 0 || given->ndim > MAX_RANK) fail(L, "ndim is %d, and must be from 0 to %d", given->ndim, MAX_RANK);
  if (given->ndim && !given->shape) fail(L, "the shape is NULL");
  if (given->flags & ~GPUTILE_READ_ONLY) fail(L, "the flags %#x are unknown", given->flags & ~GPUTILE_READ_ONLY);
  lua_pushstring(L, required(L, given->dtype, "the dtype"));
  Strided view = {given->data, check_dtype_name(L, -1), given->ndim, given->flags & GPUTILE_READ_ONLY, {0}, {0}};
  for (int axis = 0; axis < view.rank; axis++) view.shape[axis] = given->shape[axis];
  if (check_extents(L, view.rank, view.shape) && !view.data) fail(L, "the data is NULL");
  if ((uintptr_t)view.data % (uintptr_t)dtype_bytes(view.dtype))
    fail(L, "the address %p is not aligned to the %d bytes of %s", given->data, dtype_bytes(view.dtype), given->dtype);
  strided_make_row_major(&view);
  for (int axis = 0; given->strides && axis < view.rank; axis++) {
    int64_t stride = view.strides[axis] = given->strides[axis];
    int64_t most = MAX_EXTENT / (view.shape[axis] ? view.shape[axis] : 1);
    if (stride > most || stride < -most)
      fail(L, "the strides %s reach past 2^48 elements", show_list(L, view.rank, given->strides));
  }
  view.read_only |= repeats_elements(&view);
  return view;
}

static void wrap(lua_State *L, const Request *request) {
  if (!request->given) fail(L, "the array is NULL");
  Strided view = check_description(L, request->given);
  Device *device = device_named(L, request->given->device);
  collect_if_due(L, device);
  join_streams(L, device);
  Array *array = array_push(L, &view);
  char *lowest;
  Error error;
  array->owned = buffer_borrow(device, &error);
  if (!array->owned) fail_with(L, &error);
  if (request->name) {
    lua_pushvalue(L, -1);
    lua_setglobal(L, request->name);
  }
  // Last, so that a failure never calls the host back.
  if (request->release)
    buffer_owe(array->owned, strided_size(&view) ? strided_span(&view, &lowest) : 0, request->release,
               request->pointer);
}

int gputile_wrap(lua_State *L, const char *name, const gputile_array *array, void (*release)(void *context),
                 void *context) {
  return protect(L, (Request){.work = wrap, .name = name, .given = array, .release = release, .pointer = context},
                 name ? 0 : 1);
}

static void from_dlpack(lua_State *L, const Request *request) {
  gputile_array given = dlpack_describe(L, request->pointer);
  wrap(L, &(Request){.name = request->name, .given = &given, .release = dlpack_delete, .pointer = request->pointer});
}

int gputile_from_dlpack(lua_State *L, const char *name, struct DLManagedTensorVersioned *tensor) {
  return protect(L, (Request){.work = from_dlpack, .name = name, .pointer = tensor}, name ? 0 : 1);
}

gputile_array hand_over(lua_State *L, const Array *array) {
  record_settle(L, module_of(L)); // the host may write to it too, and at any time
  array_await(L, module_of(L), array, true);
  if (array_device(array)->is_host) wait_to_read(L, array);
  join_streams(L, array_device(array));
  if (*array->buffer) buffer_stays_put(*array->buffer);
  const Strided *view = &array->view;
  return (gputile_array){.data = view->data,
                         .device = array_device(array)->id,
                         .dtype = dtype_name(view->dtype),
                         .shape = view->shape,
                         .strides = view->strides,
                         .ndim = view->rank,
                         .flags = view->read_only ? GPUTILE_READ_ONLY : 0};
}

static const Array *requested_array(lua_State *L, const Request *request) {
  if (request->name) lua_getglobal(L, request->name);
  const Array *array = to_array(L, -1);
  if (!array) fail(L, "%s is %s, not an array", request->name ? request->name : "the top value", show_value(L, -1));
  return array;
}

static void to_dlpack(lua_State *L, const Request *request) {
  if (!request->pointer) fail(L, "the place for the tensor is NULL");
  const Array *array = requested_array(L, request);
  hand_over(L, array);
  *(struct DLManagedTensorVersioned **)request->pointer = dlpack_lend(L, array);
}

int gputile_to_dlpack(lua_State *L, const char *name, struct DLManagedTensorVersioned **tensor) {
  return protect(L, (Request){.work = to_dlpack, .name = name, .pointer = (void *)tensor}, 0);
}

static void describe(lua_State *L, const Request *request) {
  if (!request->wanted) fail(L, "the array is NULL");
  *request->wanted = hand_over(L, requested_array(L, request));
}

int gputile_describe(lua_State *L, const char *name, gputile_array *array) {
  return protect(L, (Request){.work = describe, .name = name, .wanted = array}, 0);
}
