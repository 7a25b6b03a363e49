// Moving elements: between arrays, between devices, and out to Lua. What one memcpy or memset can do is done here, with
// nothing compiled; the rest goes to the kernels of lua/gpu/arrays/elementwise.lua.
#include <limits.h>
#include <string.h>

#include "module/fusion/fusion.h"
#include "runtime/streams.h"
#include "runtime/work.h"

// Fetching bytes that a view skips beats compiling a kernel to pack it, up to a point.
enum { SPARE_BYTES_TO_FETCH = 1 << 20, SPARE_FACTOR_TO_FETCH = 4 };

static size_t bytes_of(const Strided *view) { return (size_t)(strided_size(view) * dtype_bytes(view->dtype)); }

static void transfer(lua_State *L, const Array *to, char *target, const Array *from, char *source, size_t bytes) {
  Error error;
  if (bytes && !work_copy((Use){*to->buffer, target, bytes, true}, (Use){*from->buffer, source, bytes, false}, &error))
    fail_with(L, &error);
}

static void fill(lua_State *L, const Array *array, char *first, size_t bytes, const void *pattern, size_t width) {
  Work work = {WORK_FILL, array_device(array), &(Use){*array->buffer, first, bytes, true}, 1, .fill.width = (int)width};
  memcpy(&work.fill.pattern, pattern, width);
  Error error;
  if (!work_queue(&work, &error)) fail_with(L, &error);
}

void check_writable(lua_State *L, const Array *array) {
  if (array->is_tile) fail(L, "tiles do not change: make a new one with gpu.where, or an array with t:clone()");
  if (array->view.read_only)
    fail(L, "cannot write to this %s array, which is read-only: write to a:clone()",
         show_list(L, array->view.rank, array->view.shape));
}

// Pinned memory may have been waiting for any GPU, so the failure of any is reported.
static void wait_to_use(lua_State *L, Use use) {
  Device *host = use.buffer->device;
  const Runtime *runtime = host->runtime;
  refuse_in_capture(L, runtime, "read data");
  Error error;
  if (!streams_order(host, &use, 1, &error)) fail_with(L, &error);
  for (int i = 0; i < (use.buffer->pinner ? runtime->device_count : 1); i++)
    if (!device_report(runtime->devices[i], &error)) fail_with(L, &error);
}

void wait_to_read(lua_State *L, const Array *array) { wait_to_use(L, array_use(array, false)); }

void push_element(lua_State *L, const Array *array, char *element) {
  Device *device = (*array->buffer)->device;
  Use use = {*array->buffer, element, (size_t)dtype_bytes(array->view.dtype), false};
  char bytes[sizeof(Element)];
  if (device->is_host) {
    wait_to_use(L, use);
  } else {
    refuse_in_capture(L, device->runtime, "read data");
    Buffer stack = {.device = host_device(L), .serial = UINT64_MAX};
    Error error;
    if (!work_copy((Use){&stack, bytes, use.bytes, true}, use, &error)) fail_with(L, &error);
  }
  push_element_at(L, array->view.dtype, device->is_host ? element : bytes);
}

// By filling, which unlike a copy carries its value with it.
void set_element(lua_State *L, const Array *array, char *element, Element value) {
  size_t size = (size_t)dtype_bytes(array->view.dtype), width = size < sizeof(uint32_t) ? size : sizeof(uint32_t);
  for (size_t at = 0; at < size; at += width) fill(L, array, element + at, width, value.bytes + at, width);
}

// ---- Between arrays

// Pushes an array on the host with the elements of one on a GPU, in whichever order was the cheapest to fetch.
static const Array *fetch(lua_State *L, int index) {
  const Array *array = check_live_array(L, index);
  const Strided *view = &array->view;
  char *lowest = view->data;
  size_t bytes = bytes_of(view), span = bytes ? strided_span(view, &lowest) : 0;
  if (span > SPARE_BYTES_TO_FETCH && span > SPARE_FACTOR_TO_FETCH * bytes) {
    array_clone(L, index, array_device(array), view->dtype);
    const Array *fetched = fetch(L, lua_gettop(L));
    lua_insert(L, -2);
    array_discard(L);
    return fetched;
  }
  Array *fetched = array_new(L, host_device(L), DTYPE_U8, 1, (int64_t[]){(int64_t)span});
  transfer(L, fetched, fetched->owned->data, check_live_array(L, index), lowest, span);
  fetched->view = *view;
  fetched->view.data = span ? fetched->owned->data + (view->data - lowest) : NULL;
  return fetched;
}

static void copy_by_kernel(lua_State *L, int to, Strided *target, int from, Strided *source, bool wraps) {
  // One kernel moves all dtypes of a size.
  static const DType bits[] = {[1] = DTYPE_U8, [2] = DTYPE_U16, [4] = DTYPE_U32, [8] = DTYPE_U64, [16] = DTYPE_C128};
  if (target->dtype == source->dtype) target->dtype = source->dtype = bits[dtype_bytes(source->dtype)];
  // A plain store does the rest as astype would, so one kernel serves both.
  bool converts =
      wraps && source->dtype != target->dtype &&
      (dtype_is_integer(source->dtype) || dtype_is_integer(target->dtype) || dtype_is_complex(source->dtype));
  array_push_view(L, to, target);
  array_push_view(L, from, source);
  library_call(L, "gpu.arrays.elementwise", converts ? "convert" : "copy", 2, 0);
}

// Broadcasts and converts. What cannot be done in one step goes through a copy of the source that is a step nearer.
// An integer that does not fit is an error unless it `wraps`.
static void copy_array(lua_State *L, int to, int from, bool wraps) {
  const Array *to_array = check_live_array(L, to), *from_array = check_live_array(L, from);
  Device *to_device = array_device(to_array), *from_device = array_device(from_array);
  Module *module = module_of_device(to_device);
  DType wanted = to_array->view.dtype;
  if (dtype_is_complex(from_array->view.dtype) && !dtype_is_complex(wanted) && !(wraps && wanted == DTYPE_BOOL))
    fail(L, "%s would drop the imaginary parts: use z:real(), z:imag() or z:abs()", dtype_name(wanted));
  if (module->record && !is_dry_run(module))
    await_arrays(L, module, 2, (const Array *[]){to_array, from_array}, (bool[]){true, false});
  Strided target = to_array->view, source = from_array->view;
  while (source.rank > target.rank && source.shape[0] == 1) strided_drop_axis(&source, 0);
  if (!strided_broadcast(&source, target.rank, target.shape))
    fail(L, "cannot copy the shape %s into %s: counting from the last, each extent must be the same or 1",
         show_list(L, from_array->view.rank, from_array->view.shape), show_list(L, target.rank, target.shape));
  if (!strided_size(&target) || is_dry_run(module)) return;
  strided_simplify(2, (Strided *[]){&target, &source});
  bool dense = target.dtype == source.dtype && target.rank == 1 && target.strides[0] == 1 && source.strides[0] == 1;

  bool direct = work_can_copy(to_device, from_device);
  bool apart = to_device == from_device ? !strided_overlap(&target, &source) : direct;
  if (apart && dense) {
    transfer(L, to_array, target.data, from_array, source.data, bytes_of(&target));
  } else if (apart && to_device == from_device) {
    copy_by_kernel(L, to, &target, from, &source, wraps);
  } else {
    if (!direct || (to_device->is_host && !from_device->is_host))
      fetch(L, from);
    else
      array_clone(L, from, strided_is_row_major(&from_array->view) ? to_device : from_device, source.dtype);
    copy_array(L, to, lua_gettop(L), wraps);
    array_discard(L);
  }
}

Array *array_clone(lua_State *L, int index, Device *device, DType dtype) {
  const Strided *view = &check_live_array(L, index)->view;
  Array *clone = array_new(L, device, dtype, view->rank, view->shape);
  copy_array(L, lua_gettop(L), index, true);
  return clone;
}

void array_fill(lua_State *L, int index, Element value) {
  const Array *array = check_live_array(L, index);
  Device *device = array_device(array);
  if (!strided_size(&array->view) || is_dry_run(module_of_device(device))) return;
  array_await(L, module_of_device(device), array, true);
  Strided target = array->view;
  strided_simplify(1, (Strided *[]){&target});
  // The narrowest pattern that repeats to give the element.
  const char *bytes = value.bytes;
  size_t width = (size_t)dtype_bytes(target.dtype), count = (size_t)strided_size(&target);
  for (; width > 1 && !memcmp(bytes, bytes + width / 2, width / 2); width /= 2) count *= 2;

  if (target.rank == 1 && target.strides[0] == 1 && width <= sizeof(uint32_t)) {
    fill(L, array, target.data, count * width, bytes, width);
  } else {
    const Array *one = array_new(L, device, target.dtype, 0, target.shape);
    set_element(L, one, one->view.data, value);
    copy_array(L, index, lua_gettop(L), false);
    array_discard(L);
  }
}

// A boolean that is to fill numbers is most likely what `a == b` gave.
static Element check_filling(lua_State *L, int index, const Strided *view) {
  if (lua_isboolean(L, index) && view->dtype != DTYPE_BOOL && view->rank)
    fail(L,
         "cannot fill %s with a Lua boolean, which is what a == b and a ~= b give for arrays: compare elements with "
         "a:eq(b) or a:ne(b), or write 1 or 0",
         dtype_name(view->dtype));
  return check_element(L, index, view->dtype);
}

void array_assign(lua_State *L, int to, int from) {
  const Array *target = check_live_array(L, to), *source = to_array(L, from);
  const Strided *view = &target->view;
  check_writable(L, target);
  if (source) {
    if (dtype_is_float(source->view.dtype) && dtype_is_integer(view->dtype))
      fail(L, "copying %s into %s would drop fractions: convert first, with :round():astype(\"%s\")",
           dtype_name(source->view.dtype), dtype_name(view->dtype), dtype_name(view->dtype));
    copy_array(L, to, from, false);
  } else if ((lua_istable(L, from) && !is_complex_number(L, from)) || lua_type(L, from) == LUA_TSTRING) {
    if (lua_istable(L, from))
      array_from_table(L, from, view->dtype, false);
    else
      array_from_bytes(L, from, view->dtype, view->rank, view->shape);
    copy_array(L, to, lua_gettop(L), false);
    array_discard(L);
  } else {
    array_fill(L, to, check_filling(L, from, view));
  }
}

static int move_copy(lua_State *L) {
  if (lua_gettop(L) == 1) fail(L, "a:copy(source) writes into a; for a new array with a's elements, write a:clone()");
  if (lua_istable(L, 3)) fail(L, "a:copy takes no options: to write part of an array, use a view or gpu.where");
  lua_settop(L, 2);
  array_assign(L, 1, 2);
  lua_settop(L, 1);
  return 1;
}

static int move_fill(lua_State *L) {
  if (lua_istable(L, 3)) fail(L, "a:fill takes no options: to write part of an array, use a view or gpu.where");
  const Array *array = check_live_array(L, 1);
  check_writable(L, array);
  array_fill(L, 1, check_filling(L, 2, &array->view));
  lua_settop(L, 1);
  return 1;
}

static int move_clone(lua_State *L) {
  refuse_surplus(L, 1, "a:clone(), a:astype(dtype) or a:to(device)");
  const Array *array = check_live_array(L, 1);
  array_clone(L, 1, array_device(array), array->view.dtype);
  return 1;
}

static int move_to(lua_State *L) {
  refuse_surplus(L, 2, "a:to(device):astype(dtype)");
  const Array *array = check_live_array(L, 1);
  RETURN_IF_TAKEN(L, module_of_array(array), "to", NULL);
  DType dtype = array->view.dtype, named;
  if (lua_type(L, 2) == LUA_TSTRING && dtype_parse(lua_tostring(L, 2), &named))
    fail(L, "a:to takes a device: to convert, write a:astype(\"%s\")", dtype_name(named));
  array_clone(L, 1, check_device(L, 2), dtype);
  return 1;
}

static int move_astype(lua_State *L) {
  DType dtype = check_dtype_name(L, 2);
  if (dtype_is_complex(dtype) && !to_array(L, 1))
    push_element_at(L, dtype, check_element(L, 1, dtype).bytes);
  else if (is_complex_number(L, 1))
    library_call(L, "gpu.operations", "astype", lua_gettop(L), 1);
  else if (lua_isinteger(L, 1))
    push_scalar(L, dtype, scalar_convert((Scalar){.i = lua_tointeger(L, 1)}, DTYPE_I64, dtype));
  else if (lua_type(L, 1) == LUA_TNUMBER)
    push_scalar(L, dtype, scalar_convert((Scalar){.f = lua_tonumber(L, 1)}, DTYPE_F64, dtype));
  else if (lua_isboolean(L, 1))
    push_scalar(L, dtype, check_scalar(L, 1, dtype));
  else if (check_live_array(L, 1)->is_tile || !lua_isnoneornil(L, 3))
    library_call(L, "gpu.operations", "astype", lua_gettop(L), 1);
  else
    array_clone(L, 1, array_device(check_live_array(L, 1)), dtype);
  return 1;
}

// ---- Out to Lua

static void push_nested(lua_State *L, const Array *array, int axis, int64_t offset) {
  const Strided *view = &array->view;
  if (axis == view->rank) {
    push_element_at(L, view->dtype, view->data + offset * dtype_bytes(view->dtype));
    return;
  }
  if (view->shape[axis] > INT_MAX) fail(L, "a Lua table cannot hold %lld elements", (long long)view->shape[axis]);
  lua_createtable(L, (int)view->shape[axis], 0);
  for (int64_t i = 0; i < view->shape[axis]; i++) {
    if (!array_device(array)) check_live_array(L, 1); // which fails: a finalizer has just freed it
    push_nested(L, array, axis + 1, offset + i * view->strides[axis]);
    lua_rawseti(L, -2, i + 1);
  }
}

// Reading data waits, also where there is none to read.
static const Array *check_readable(lua_State *L) {
  const Array *array = check_live_array(L, 1);
  Device *device = array_device(array);
  refuse_in_capture(L, device->runtime, "read data");
  array_await(L, module_of_device(device), array, false);
  Error error;
  if (device->is_host)
    wait_to_read(L, array);
  else if (!strided_size(&array->view) && !device_wait(device, false, &error))
    fail_with(L, &error);
  return array;
}

static int move_totable(lua_State *L) {
  RETURN_IF_TAKEN(L, module_of_array(check_live_array(L, 1)), "totable", NULL);
  const Array *array = check_readable(L);
  bool on_host = array_device(array)->is_host;
  // A broadcast or empty array costs nothing, but its tables would grow until the system ended the process.
  enum { TABLE_BYTES = 64, ENTRY_BYTES = 16 };
  double bytes = 0, tables = 1;
  for (int axis = 0; axis < array->view.rank; axis++) {
    bytes += tables * (TABLE_BYTES + ENTRY_BYTES * (double)array->view.shape[axis]);
    tables *= (double)array->view.shape[axis];
  }
  if (dtype_is_complex(array->view.dtype)) bytes += tables * 2 * TABLE_BYTES;
  if (bytes > (double)host_device(L)->memory)
    fail(L, "not enough memory for a table of shape %s: take a slice",
         show_list(L, array->view.rank, array->view.shape));
  push_nested(L, on_host ? array : fetch(L, 1), 0, 0);
  if (on_host) return 1;
  lua_insert(L, -2);
  array_discard(L);
  return 1;
}

static int move_tobytes(lua_State *L) {
  RETURN_IF_TAKEN(L, module_of_array(check_live_array(L, 1)), "tobytes", NULL);
  const Array *array = check_readable(L);
  bool ready = array_device(array)->is_host && strided_is_row_major(&array->view);
  const Strided *view = ready ? &array->view : &array_clone(L, 1, host_device(L), array->view.dtype)->view;
  lua_pushlstring(L, view->data, bytes_of(view));
  if (ready) return 1;
  lua_insert(L, -2);
  array_discard(L);
  return 1;
}

const luaL_Reg move_functions[] = {
    {"copy", move_copy},       {"fill", move_fill},
    {"clone", move_clone},     {"to", move_to},
    {"astype", move_astype},   {"totable", move_totable},
    {"tobytes", move_tobytes}, {"free", array_free},
    {"keep", array_keep},      {NULL, NULL},
};
