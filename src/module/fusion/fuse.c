// gpu.fuse: the life of a record, what its results outlive it, and the points at which it must run early.
#include <stdlib.h>

#include "base/fields.h"
#include "module/fusion/record.h"

static const char RECORD = 0; // keys the outermost record in the registry

enum { FEW_CALLS = 48 }; // storing so many results for nothing costs less than finding out which are garbage

// ---- Running early

// Memory that the host has lent may be that of any array that it has seen, and seeing one settles the record.
static bool may_have_alias(const Record *record, const Buffer *buffer) {
  return buffer && (buffer->borrowed || (record->borrows && buffer->serial < record->serial));
}

bool must_await(const Module *module) {
  const Record *record = module->record;
  return record && (module->dry_run || module->watched || (record->calls.count && !record->is_running));
}

bool is_in_record(lua_State *L, Module *module, const Array *array) {
  Record *record = module->record;
  return record &&
         (module->dry_run || module->watched || find_slot(L, record, array) || may_have_alias(record, *array->buffer));
}

// Whether any recorded work must come first.
static bool list_demands(lua_State *L, Record *record, int count, const Array *const *arrays, const bool *written,
                         Demand *demands) {
  bool waits = false;
  for (int i = 0; i < count; i++) {
    Slot *slot = find_slot(L, record, arrays[i]);
    bool is_aliased = record->calls.count && may_have_alias(record, *arrays[i]->buffer);
    demands[i] = (Demand){slot, written[i] && (slot || is_aliased)};
    waits |= is_aliased || (slot && (written[i] || !slot->buffer || slot->last_writer >= record->flushed));
    record->borrows |= is_aliased;
  }
  return waits && !record->is_running;
}

void await_arrays(lua_State *L, Module *module, int count, const Array *const *arrays, const bool *written) {
  if (module->dry_run) fail(L, "a dry run cannot read data");
  for (int i = 0; module->watched && i < count; i++) offer_use(L, arrays[i], written[i]);
  Demand demands[MAX_ARRAYS];
  if (list_demands(L, module->record, count, arrays, written, demands)) {
    luaL_checkstack(L, LUA_MINSTACK, NULL);
    lua_newtable(L); // which may run a finalizer, and so change the record
    list_demands(L, module->record, count, arrays, written, demands);
    record_flush(L, module->record, true, demands, count);
  }
  // The record's weak hold on an array ends before the finalizers that can reach it are called.
  for (int i = 0; i < count; i++)
    if (!*array_place(arrays[i])->buffer) refuse_finalizer(L);
}

void record_settle(lua_State *L, Module *module) {
  Record *record = module->record;
  if (!record || record->is_running || module->dry_run || !record->calls.count) return;
  luaL_checkstack(L, LUA_MINSTACK, NULL);
  bool collects = record->calls.count > FEW_CALLS || record->is_due;
  record->is_due = false;
  if (collects) lua_gc(L, LUA_GCCOLLECT);
  lua_newtable(L);
  push_table(L, &record->tables.owners);
  for (int i = 0; i < record->slots.count; i++) {
    // Without a collection, what has been collected is chance, and must not decide which kernels are compiled.
    const Array *owner = lua_rawgeti(L, -1, i + 1) == LUA_TNIL ? NULL : lua_touserdata(L, -1);
    record->slots.items[i].is_live = !collects || (owner && owner->pending.device);
    lua_pop(L, 1);
  }
  lua_pop(L, 1);
  record_flush(L, record, false, NULL, 0);
}

int core_unrecorded(lua_State *L) {
  Module *module = module_of(L);
  record_settle(L, module);
  Record *record = module->record;
  record_pause(record);
  int status = lua_pcall(L, lua_gettop(L) - 1, LUA_MULTRET, 0);
  record_resume(record);
  return status == LUA_OK ? lua_gettop(L) : lua_error(L);
}

static int call_unrecorded(lua_State *L) {
  lua_pushvalue(L, lua_upvalueindex(1));
  lua_insert(L, 1);
  return core_unrecorded(L);
}

void make_unrecorded(lua_State *L, const char *name) {
  lua_getfield(L, -1, name);
  lua_pushcclosure(L, call_unrecorded, 1);
  lua_setfield(L, -2, name);
}

// ---- What lasts

static void keep(lua_State *L, Module *module, int index) {
  const Array *array = lua_touserdata(L, index);
  const Pending *pending = &array_owner(array)->pending;
  if (!pending->device) return;
  array_push_owner(L, index);
  for (Record *record = module->record; record; record = record->outer) {
    if (pending->record == record->serial && pending->slot >= 0) record->slots.items[pending->slot].kept = true;
    push_table(L, &record->tables.stored);
    lua_pushvalue(L, -2);
    lua_pushnil(L);
    lua_rawset(L, -3);
    lua_pop(L, 1);
  }
  lua_pop(L, 1);
}

int array_keep(lua_State *L) {
  refuse_surplus(L, 1, "a:keep()");
  check_live_array(L, 1);
  keep(L, module_of(L), 1);
  return 1;
}

// Keeps the value on top of the stack if it is an array, and adds it to the list if it is a table that is not there.
static void visit(lua_State *L, Module *module, int list, lua_Integer *length) {
  int value = lua_gettop(L);
  if (is_array(L, value)) keep(L, module, value);
  if (!lua_istable(L, value)) return;
  lua_pushvalue(L, value);
  if (lua_rawget(L, list) == LUA_TNIL) {
    lua_pushvalue(L, value);
    lua_rawseti(L, list, ++*length);
    lua_pushvalue(L, value);
    lua_pushboolean(L, true);
    lua_rawset(L, list);
  }
  lua_pop(L, 1);
}

// Keeps the arrays among its arguments, in tables too, and runs the record for the last time.
static int finish(lua_State *L) {
  Module *module = module_of(L);
  int count = lua_gettop(L), list = count + 1;
  lua_Integer length = 0;
  lua_newtable(L);
  for (int index = 1; index <= count; index++, lua_pop(L, 1)) lua_pushvalue(L, index), visit(L, module, list, &length);
  for (lua_Integer i = 1; i <= length; i++, lua_pop(L, 1)) {
    lua_rawgeti(L, list, i);
    for (lua_pushnil(L); lua_next(L, list + 1);) {
      visit(L, module, list, &length);
      lua_pop(L, 1);
      visit(L, module, list, &length);
    }
  }
  if (length) lua_newtable(L);
  record_flush(L, module->record, false, NULL, 0);
  return 0;
}

static void end_stored(lua_State *L, const Record *record) {
  push_table(L, &record->tables.stored);
  for (lua_pushnil(L); lua_next(L, -2);) {
    Array *owner = lua_touserdata(L, -2);
    buffer_drop(owner->owned);
    owner->owned = NULL;
    lua_copy(L, -2, -1);
    lua_pushnil(L);
    lua_rawset(L, -4);
  }
  lua_pop(L, 1);
}

// ---- Records

static int collect_record(lua_State *L) {
  Record *record = lua_touserdata(L, 1);
  record_empty(record); // os.exit may have cut it short
  record->module->record = NULL;
  void *lists[] = {record->calls.items,    record->operands.items, record->slots.items, record->chosen.items,
                   record->numbered.items, record->key.items,      record->lessons};
  for (int i = 0; i < COUNT_OF(lists); i++) free(lists[i]);
  *record = (Record){.module = record->module, .tables = record->tables};
  return 0;
}

static void make_table(lua_State *L, const char *table, const char *mode) {
  lua_newtable(L);
  lua_createtable(L, 0, 1);
  set_string(L, "__mode", mode);
  lua_setmetatable(L, -2);
  lua_rawsetp(L, LUA_REGISTRYINDEX, table);
}

// The __close of a record. After an error, the writes before it and what was kept are still to be run.
static int close_record(lua_State *L) {
  Record *record = lua_touserdata(L, 1);
  lua_pushcfunction(L, finish);
  int status = record->calls.count ? lua_pcall(L, 0, 0, 0) : LUA_OK;
  record_empty(record);
  end_stored(L, record);
  record->module->record = record->outer;
  repay_collector(L, record);
  return status == LUA_OK ? 0 : lua_error(L);
}

// Pushes the record for the next depth. Each is kept in the registry, so that a call allocates nothing for it.
static Record *push_next_record(lua_State *L, Module *module) {
  const void *key = module->record ? &module->record->tables.inner : &RECORD;
  if (lua_rawgetp(L, LUA_REGISTRYINDEX, key) != LUA_TNIL) return lua_touserdata(L, -1);
  lua_pop(L, 1);
  Record *record = push_finalized(L, sizeof *record, collect_record);
  record->module = module, record->outer = module->record;
  lua_getmetatable(L, -1);
  lua_pushcfunction(L, close_record);
  lua_setfield(L, -2, "__close");
  lua_pop(L, 1);
  make_table(L, &record->tables.owners, "v");
  make_table(L, &record->tables.chunks, "");
  make_table(L, &record->tables.stored, "k");
  lua_pushvalue(L, -1);
  lua_rawsetp(L, LUA_REGISTRYINDEX, key);
  return record;
}

// Calls its first argument with the others. An error passes through, with its traceback whole.
static int call_recording(lua_State *L) {
  Module *module = module_of(L);
  record_settle(L, module);
  Record *record = push_next_record(L, module);
  lua_insert(L, 1);
  lua_toclose(L, 1);
  record_empty(record);
  record->is_backward = false, record->blamed_line = 0;
  module->record = record;
  lua_call(L, lua_gettop(L) - 2, LUA_MULTRET);
  int count = lua_gettop(L) - 1;
  luaL_checkstack(L, count + 1, "too many results");
  lua_pushcfunction(L, finish);
  for (int index = 2; index <= count + 1; index++) lua_pushvalue(L, index);
  lua_call(L, count, 0);
  return count;
}

int core_call_fused(lua_State *L) {
  Module *module = module_of(L);
  if (is_recording(module) || module->dry_run) return lua_call(L, lua_gettop(L) - 1, LUA_MULTRET), lua_gettop(L);
  if (L == module->main_thread) return call_recording(L);
  // A coroutine that dies of an error closes nothing.
  lua_pushcfunction(L, call_recording);
  lua_insert(L, 1);
  return lua_pcall(L, lua_gettop(L) - 1, LUA_MULTRET, 0) == LUA_OK ? lua_gettop(L) : lua_error(L);
}
