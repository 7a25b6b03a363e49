// Appends calls to the record.
#include "module/fusion/record.h"

#include <stdlib.h>
#include <string.h>

#include "front/front.h"

enum {
  LONGEST_RECORD = 1 << 14, // calls; a longer one is run in parts
  SHARE_OF_MEMORY = 8,      // likewise one that keeps this part of a device's memory from the collector
  ADDRESS_GRAIN = 256,
};

void *list_grown(lua_State *L, void *items, int *capacity, int needed, size_t item_bytes) {
  void *grown = realloc(items, 2 * (size_t)needed * item_bytes);
  if (!grown) fail(L, "not enough memory");
  *capacity = 2 * needed;
  return grown;
}

bool is_recording(const Module *module) { return module->record && !module->record->pauses; }

bool is_running_plan(const Module *module) { return module->record && module->record->is_running; }

void record_pause(Record *record) {
  if (record) record->pauses++;
}

void record_resume(Record *record) {
  if (record) record->pauses--;
}

void record_empty(Record *record) {
  for (Slot *slot = record->slots.items; slot < record->slots.items + record->slots.count; slot++) {
    if (slot->buffer) slot->buffer->slot = slot->outer_slot;
    buffer_drop(slot->buffer);
  }
  record->calls.count = record->operands.count = record->slots.count = record->flushed = 0;
  record->borrows = record->is_due = false;
  record->new_bytes = 0;
  record->next_address = FIRST_PROVISIONAL_ADDRESS;
  record->serial = ++record->module->runtime.last_serial;
}

// ---- The collector

// Nearly all that is allocated for a long record lives until that has run, and meanwhile the device may be idle. So the
// collector's work on the first few megabytes is put off until the launches are queued. Only Lua 5.4 has such a step.
enum { CREDIT_KB = 16 << 10, CALLS_FOR_CREDIT = 128 };

static bool step_collector(lua_State *L, int kilobytes) {
#if LUA_VERSION_NUM == 504
  if (lua_gc(L, LUA_GCISRUNNING) == 1) return lua_gc(L, LUA_GCSTEP, kilobytes), true;
#endif
  return (void)L, (void)kilobytes, false;
}

void repay_collector(lua_State *L, Record *record) {
  bool had_credit = record->has_credit;
  record->has_credit = false;
  if (had_credit) step_collector(L, CREDIT_KB);
}

// ---- Slots

bool has_ended(const Module *module, const Array *owner) {
  for (const Record *record = module->record; record; record = record->outer)
    if (record->serial == owner->pending.record) return false;
  return true;
}

Array *push_pending(lua_State *L, Module *module, Device *device, const Strided *view) {
  Record *record = module->record;
  Array *array = array_push_unplaced(L, view);
  array->pending = (Pending){device, record->serial, .slot = -1};
  if (record->next_address > 2 * FIRST_PROVISIONAL_ADDRESS) record->next_address = FIRST_PROVISIONAL_ADDRESS;
  array->view.data = (char *)record->next_address; // NOLINT(performance-no-int-to-ptr)
  record->next_address += ((uintptr_t)(strided_size(view) * dtype_bytes(view->dtype)) | (ADDRESS_GRAIN - 1)) + 1;
  return array;
}

void refuse_finalizer(lua_State *L) {
  fail(L, "a finalizer cannot use an array that gpu.fuse has yet to compute, nor free one that is in use");
}

Slot *find_slot(lua_State *L, Record *record, const Array *array) {
  const Buffer *buffer = *array->buffer;
  if (buffer) {
    bool has_one = buffer->slot < record->slots.count && record->slots.items[buffer->slot].buffer == buffer;
    return has_one ? &record->slots.items[buffer->slot] : NULL;
  }
  const Pending *pending = &array_owner(array)->pending;
  if (!pending->device || pending->record != record->serial || pending->slot < 0 || record->is_running)
    refuse_finalizer(L);
  return &record->slots.items[pending->slot];
}

void fill_slot(Record *record, Slot *slot, Buffer *buffer) {
  slot->buffer = buffer;
  slot->outer_slot = buffer->slot;
  buffer->slot = (int)(slot - record->slots.items);
  record->borrows |= buffer->borrowed;
  if (buffer->serial > record->serial) record->new_bytes += buffer->bytes;
  record->is_due |= record->new_bytes > buffer->device->memory / SHARE_OF_MEMORY;
}

static Slot *add_slot(Record *record, const Array *array) {
  const Array *owner = array_owner(array);
  Slot *slot = &record->slots.items[record->slots.count++];
  *slot = (Slot){.device = array_device(owner), .dtype = array->view.dtype, .start = owner->view.data};
  slot->producer = slot->first_reader = record->calls.count, slot->last_writer = -1;
  if (strided_size(&owner->view)) slot->bytes = strided_span(&owner->view, &slot->start);
  return slot;
}

// ---- Calls

static void add_array(lua_State *L, Record *record, Operand *operand, const Array *array) {
  Slot *slot = find_slot(L, record, array);
  if (!slot) fill_slot(record, slot = add_slot(record, array), buffer_hold(*array->buffer));
  operand->slot = (int)(slot - record->slots.items);
  operand->view = array_place(array)->view;
}

static void add_arguments(lua_State *L, Record *record, const Given *given, Operand *operands) {
  for (int i = 0; i < given->count; i++) {
    const struct Item *item = &given->items[i];
    Operand *operand = &operands[i];
    operand->kind = item->kind, operand->written = false;
    if (item->kind == OPERAND_ARRAY)
      add_array(L, record, operand, item->array);
    else if (item->kind == OPERAND_TEXT)
      memcpy(operand->text, item->text, strlen(item->text) + 1);
    else if (item->kind == OPERAND_FLOAT)
      operand->number = item->number;
    else
      operand->integer = item->integer;
  }
}

// Pushes the name of the chunk of the innermost call that the user wrote, and gives its line.
static int push_user_chunk(lua_State *L, const Record *record) {
  if (record->blamed_line) return push_table(L, &record->tables.blamed), record->blamed_line;
  lua_Debug frame;
  if (find_user_frame(L, 1, &frame)) return lua_pushstring(L, frame.short_src), frame.currentline;
  return lua_pushliteral(L, "?"), 0;
}

// Pushes the array among the values from `first` to `last`, or their entries, which is that one.
static bool push_given(lua_State *L, int first, int last, const Array *array) {
  for (int index = first; index <= last; index++) {
    if (lua_touserdata(L, index) == array) return lua_pushvalue(L, index), true;
    if (!lua_istable(L, index)) continue;
    for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1))
      if (push_given(L, lua_gettop(L), lua_gettop(L), array)) return lua_replace(L, -3), lua_pop(L, 1), true;
  }
  return false;
}

static void push_results(lua_State *L, Record *record, const Given *given, const Lesson *lesson, int argument_count) {
  for (int i = 0; i < lesson->result_count; i++) {
    if (lesson->targets[i] >= 0) {
      if (!push_given(L, 1, argument_count, given->items[lesson->targets[i]].array)) lua_pushnil(L);
      continue;
    }
    Strided view = {.dtype = lesson->dtypes[i], .rank = lesson->ranks[i]};
    memcpy(view.shape, lesson->shapes[i], sizeof view.shape);
    strided_make_row_major(&view);
    push_pending(L, record->module, lesson->device, &view);
  }
}

// The array at `index` is the result of the call that is being added.
static void add_result(lua_State *L, Record *record, int index, int chunk, Call *call) {
  Array *array = lua_touserdata(L, index);
  array->pending.record = record->serial, array->pending.slot = record->slots.count, array->pending.line = call->line;
  lua_pushvalue(L, chunk);
  lua_setiuservalue(L, index, 1);
  push_table(L, &record->tables.owners);
  lua_pushvalue(L, index);
  lua_rawseti(L, -2, record->slots.count + 1);
  lua_pop(L, 1);
  Operand *operand = &record->operands.items[call->end++];
  operand->kind = OPERAND_ARRAY, operand->slot = record->slots.count, operand->written = true;
  operand->view = array->view;
  add_slot(record, array);
}

static void mark_written(Record *record, int operand) {
  Operand *target = &record->operands.items[operand];
  target->written = true;
  record->slots.items[target->slot].last_writer = record->calls.count;
}

static int add_call(lua_State *L, Record *record, const Operation *operation, const Given *given,
                    const Lesson *lesson) {
  int chunk = lua_gettop(L) + 1, line = push_user_chunk(L, record);
  push_results(L, record, given, lesson, chunk - 1);

  // From here on no finalizer can run, and change the record.
  RESERVE(L, record->calls, 1);
  RESERVE(L, record->operands, given->count + MOST_RESULTS);
  RESERVE(L, record->slots, given->array_count + MOST_RESULTS);
  int first = record->operands.count, results = first + given->count;
  Call call = {operation, lesson->treatment, first, results, results, line, record->is_backward, false};
  add_arguments(L, record, given, &record->operands.items[first]);
  for (int i = 0; i < lesson->result_count; i++) {
    if (lesson->targets[i] < 0)
      add_result(L, record, chunk + 1 + i, chunk, &call);
    else
      mark_written(record, first + lesson->targets[i]);
  }
  if (!lesson->result_count) mark_written(record, first);
  push_table(L, &record->tables.chunks);
  lua_pushvalue(L, chunk);
  lua_rawseti(L, -2, record->calls.count + 1);
  lua_pop(L, 1);
  record->operands.count = call.end;
  record->calls.items[record->calls.count++] = call;
  return lesson->result_count;
}

enum { FUNCTION = 1, OPERATION, MODULE }; // the upvalues of a recordable operation

static int run_at_once(lua_State *L) {
  lua_pushvalue(L, lua_upvalueindex(FUNCTION));
  lua_insert(L, 1);
  lua_call(L, lua_gettop(L) - 1, LUA_MULTRET);
  return lua_gettop(L);
}

// Out of line, so that a call outside gpu.fuse does not pay for its frame.
static __attribute__((noinline)) int record_operation(lua_State *L, Record *record) {
  const Operation *operation = lua_touserdata(L, lua_upvalueindex(OPERATION));
  if (record->is_due || record->calls.count >= LONGEST_RECORD) record_settle(L, record->module);
  if (record->calls.count == CALLS_FOR_CREDIT && !record->has_credit)
    record->has_credit = step_collector(L, -CREDIT_KB);
  Given given;
  Lesson lesson = find_lesson(L, record, operation, lua_upvalueindex(FUNCTION), &given);
  if (lesson.treatment == TREAT_AT_ONCE && given.count == MOST_OPERANDS && operation->has_parts) {
    lua_pushvalue(L, lua_upvalueindex(FUNCTION));
    lua_insert(L, 1);
    return library_call_recorded(L, "gpu.fusion.treatments", "cat_in_parts", lua_gettop(L), 1), 1;
  }
  if (lesson.treatment == TREAT_AT_ONCE) return run_at_once(L);
  if (lesson.treatment != TREAT_AS_NUMBER) return add_call(L, record, operation, &given, &lesson);
  lua_settop(L, 1);
  lua_pushstring(L, operation->name);
  library_call_recorded(L, "gpu.fusion.treatments", "reduce_to_number", 2, 1);
  return 1;
}

static int call_recordable(lua_State *L) {
  Module *module = lua_touserdata(L, lua_upvalueindex(MODULE));
  RETURN_IF_TAKEN(L, module, ((const Operation *)lua_touserdata(L, lua_upvalueindex(OPERATION)))->name, NULL);
  return is_recording(module) ? record_operation(L, module->record) : run_at_once(L);
}

void make_recordable(lua_State *L, const Operation *operation) {
  lua_pushlightuserdata(L, (void *)operation);
  lua_pushlightuserdata(L, module_of(L));
  lua_pushcclosure(L, call_recordable, MODULE);
}
