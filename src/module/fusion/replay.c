// The part of `gpu.core` through which the planner sees the flush that is under way, and its plans reach the arguments.
// Calls are known by their position among the chosen ones, and slots by their numbers; both count from 1.
#include <string.h>

#include "base/fields.h"
#include "front/front.h"
#include "module/fusion/record.h"

static Record *running_record(lua_State *L) {
  Record *record = module_of(L)->record;
  if (!record || !record->is_running) fail(L, "no record is being run");
  return record;
}

static int index_at(const Record *record, lua_Integer position) {
  return record->chosen.items[record->chosen.count - position];
}

static const Call *call_at(const Record *record, lua_Integer position) {
  return &record->calls.items[index_at(record, position)];
}

static void push_number(lua_State *L, const Operand *operand) {
  if (operand->kind == OPERAND_FLOAT)
    lua_pushnumber(L, operand->number);
  else
    lua_pushinteger(L, operand->integer);
}

// Pushes an array or a number in its own way.
typedef void PushLeaf(lua_State *L, const Record *record, lua_Integer position, const Operand *operand);

// Gives the operand after it and its entries.
static const Operand *push_operand(lua_State *L, const Record *record, lua_Integer position, const Operand *operand,
                                   PushLeaf *push_leaf) {
  luaL_checkstack(L, LUA_MINSTACK, NULL);
  const Operand *next = operand + 1;
  switch (operand->kind) {
  case OPERAND_NIL: lua_pushnil(L); break;
  case OPERAND_BOOLEAN: lua_pushboolean(L, (int)operand->integer); break;
  case OPERAND_TEXT: lua_pushstring(L, operand->text); break;
  case OPERAND_TABLE:
    lua_newtable(L);
    for (lua_Integer i = 0; i < operand->integer; i++) {
      next = push_operand(L, record, position, push_operand(L, record, position, next, push_leaf), push_leaf);
      lua_rawset(L, -3);
    }
    break;
  default: push_leaf(L, record, position, operand);
  }
  return next;
}

static int push_arguments(lua_State *L, const Record *record, lua_Integer position, PushLeaf *push_leaf) {
  const Call *call = call_at(record, position);
  int count = 0;
  for (const Operand *operand = record->operands.items + call->first; operand < record->operands.items + call->results;
       count++)
    operand = push_operand(L, record, position, operand, push_leaf);
  return count;
}

// ---- For the planner, which sees just what is in the key

static void push_integers(lua_State *L, const char *key, int count, const int64_t *items) {
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    lua_pushinteger(L, items[i]);
    lua_rawseti(L, -2, i + 1);
  }
  lua_setfield(L, -2, key);
}

enum { BUFFERS = 1 }; // on the stack of core.recorded

static void describe_array(lua_State *L, const Record *record, const Operand *operand, bool is_seen) {
  const Slot *slot = &record->slots.items[operand->slot];
  const Strided *view = &operand->view;
  lua_createtable(L, 0, is_seen ? 4 : 1);
  lua_rawgeti(L, BUFFERS, slot->number);
  lua_setfield(L, -2, "buffer");
  if (!is_seen) return;
  set_integer(L, "offset", (view->data - slot->anchor) / dtype_bytes(view->dtype));
  push_integers(L, "shape", view->rank, view->shape);
  push_integers(L, "strides", view->rank, view->strides);
}

static void describe_leaf(lua_State *L, const Record *record, lua_Integer position, const Operand *operand) {
  const Call *call = call_at(record, position);
  if (operand->kind == OPERAND_ARRAY) {
    describe_array(L, record, operand, true);
  } else if (call->treatment == TREAT_CONSTANT) {
    push_number(L, operand);
  } else {
    lua_createtable(L, 0, 2);
    set_integer(L, "call", position);
    set_integer(L, "operand", operand - record->operands.items - call->first);
  }
}

// Sets a field of the table on top of the stack to a list of the operands that are arrays and pass the test.
static void list_arrays(lua_State *L, const Record *record, const char *key, int first, int end, bool written,
                        bool is_seen) {
  lua_createtable(L, 1, 0);
  lua_Integer count = 0;
  for (const Operand *operand = record->operands.items + first; operand < record->operands.items + end; operand++) {
    if (operand->kind != OPERAND_ARRAY || operand->written != written) continue;
    describe_array(L, record, operand, is_seen);
    lua_rawseti(L, -2, ++count);
  }
  lua_setfield(L, -2, key);
}

static void describe_call(lua_State *L, const Record *record, lua_Integer position) {
  const Call *call = call_at(record, position);
  bool is_seen = call->treatment != TREAT_OPAQUE;
  lua_createtable(L, 0, 6);
  set_string(L, "name", call->operation->name);
  set_integer(L, "position", position);
  if (call->is_backward) set_boolean(L, "is_backward", true);
  list_arrays(L, record, "results", call->results, call->end, true, true);
  list_arrays(L, record, "targets", call->first, call->results, true, is_seen);
  if (!is_seen) {
    list_arrays(L, record, "sources", call->first, call->results, false, false);
    return;
  }
  lua_createtable(L, 2, 0);
  int list = lua_gettop(L);
  for (int count = push_arguments(L, record, position, describe_leaf); count; count--) lua_rawseti(L, list, count);
  lua_setfield(L, -2, "arguments");
}

// core.recorded(): lists of fusion.Buffer and of fusion.RecordedCall.
static int core_recorded(lua_State *L) {
  const Record *record = running_record(L);
  lua_settop(L, 0);
  lua_createtable(L, record->numbered.count, 0);
  for (int i = 0; i < record->numbered.count; i++) {
    const Slot *slot = &record->slots.items[record->numbered.items[i]];
    lua_createtable(L, 0, 16);
    set_integer(L, "number", i + 1);
    set_string(L, "dtype", dtype_name(slot->dtype));
    set_string(L, "device", slot->device->id);
    set_boolean(L, "is_new", !slot->buffer);
    set_boolean(L, "is_wanted", slot->buffer || slot->wanted_at == record->flush);
    lua_rawseti(L, BUFFERS, i + 1);
  }
  lua_createtable(L, record->chosen.count, 0);
  for (lua_Integer position = 1; position <= record->chosen.count; position++) {
    describe_call(L, record, position);
    lua_rawseti(L, -2, position);
  }
  return 2;
}

// core.spans(buffer, low, high): whether the elements at those offsets are in its memory, which the key does not tell.
static int core_spans(lua_State *L) {
  const Record *record = running_record(L);
  const Slot *slot = &record->slots.items[record->numbered.items[lua_tointeger(L, 1) - 1]];
  int64_t bytes = dtype_bytes(slot->dtype), before = (slot->anchor - slot->start) / bytes;
  lua_pushboolean(L, before + lua_tointeger(L, 2) >= 0 && before + lua_tointeger(L, 3) < (int64_t)slot->bytes / bytes);
  return 1;
}

static lua_Integer bytes_of(const Operand *operand) {
  lua_Integer bytes = operand->kind == OPERAND_ARRAY ? dtype_bytes(operand->view.dtype) : 0;
  for (int axis = 0; bytes && axis < operand->view.rank; axis++)
    if (operand->view.strides[axis]) bytes *= operand->view.shape[axis];
  return bytes;
}

// core.line(position): the chunk and the line of that call, and the bytes of its arrays.
static int core_line(lua_State *L) {
  const Record *record = running_record(L);
  push_table(L, &record->tables.chunks);
  lua_rawgeti(L, -1, index_at(record, lua_tointeger(L, 1)) + 1);
  const Call *call = call_at(record, lua_tointeger(L, 1));
  lua_Integer bytes = 0;
  for (int i = call->first; i < call->end; i++) bytes += bytes_of(&record->operands.items[i]);
  lua_pushinteger(L, call->line);
  lua_pushinteger(L, bytes);
  return 3;
}

// core.user_line(): "chunk:line: " for the innermost call that the user wrote.
static int core_user_line(lua_State *L) {
  push_user_line(L);
  return 1;
}

// ---- For plans. The first argument is a table with an array at the anchor of each buffer that has memory.

static void push_view(lua_State *L, lua_Integer buffer, ptrdiff_t offset_bytes, Strided *view) {
  lua_rawgeti(L, 1, buffer);
  const Array *anchor = check_live_array(L, -1);
  view->data = anchor->view.data ? anchor->view.data + offset_bytes : NULL, view->dtype = anchor->view.dtype;
  array_push_view(L, lua_gettop(L), view);
  lua_remove(L, -2);
}

static void replay_leaf(lua_State *L, const Record *record, lua_Integer position, const Operand *operand) {
  (void)position;
  if (operand->kind != OPERAND_ARRAY) {
    push_number(L, operand);
    return;
  }
  const Slot *slot = &record->slots.items[operand->slot];
  Strided view = operand->view;
  push_view(L, slot->number, view.data - slot->anchor, &view);
}

// core.arguments(arrays, position): those of that call.
static int core_arguments(lua_State *L) {
  return push_arguments(L, running_record(L), lua_tointeger(L, 2), replay_leaf);
}

static int64_t next_word(const char **words) {
  int64_t word;
  memcpy(&word, *words, sizeof word);
  *words += sizeof word;
  return word;
}

// core.bind(arrays, packed): the views and numbers that lua/gpu/fusion/bindings.lua has packed.
static int core_bind(lua_State *L) {
  enum { VIEW, RECORDED_NUMBER, INTEGER, FLOAT };
  const Record *record = running_record(L);
  size_t length;
  const char *words = lua_tolstring(L, 2, &length), *end = words + length;
  while (words < end) {
    luaL_checkstack(L, LUA_MINSTACK, NULL);
    int64_t kind = next_word(&words), first = next_word(&words);
    if (kind == INTEGER) {
      lua_pushinteger(L, first);
    } else if (kind == FLOAT) {
      lua_pushnumber(L, (Scalar){.i = first}.f);
    } else if (kind == RECORDED_NUMBER) {
      push_number(L, &record->operands.items[call_at(record, first)->first + next_word(&words)]);
    } else {
      int64_t offset_bytes = next_word(&words);
      Strided view = {.rank = (int)next_word(&words)};
      for (int axis = 0; axis < view.rank; axis++)
        view.shape[axis] = next_word(&words), view.strides[axis] = next_word(&words);
      push_view(L, first, offset_bytes, &view);
    }
  }
  return lua_gettop(L) - 2;
}

// core.load(text, ...): runs generated source as a chunk of the library's, since a sandbox may have taken `load` away.
static int core_load(lua_State *L) {
  size_t length;
  const char *text = luaL_checklstring(L, 1, &length);
  if (luaL_loadbufferx(L, text, length, LIBRARY_CHUNK "fused", "t")) return lua_error(L);
  lua_replace(L, 1);
  lua_call(L, lua_gettop(L) - 1, 1);
  return 1;
}

const luaL_Reg replay_functions[] = {
    {"recorded", core_recorded},   {"spans", core_spans},           {"line", core_line},
    {"user_line", core_user_line}, {"arguments", core_arguments},   {"bind", core_bind},
    {"load", core_load},           {"unrecorded", core_unrecorded}, {NULL, NULL},
};
