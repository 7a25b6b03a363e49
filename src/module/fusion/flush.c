// Runs a part of the record: chooses the calls, has lua/gpu/fusion run a plan for them, and gives pending arrays the
// memory that comes of it.
#include <stdlib.h>
#include <string.h>

#include "module/fusion/record.h"

#define EACH_ARRAY(record, call, operand) \
  for (Operand *operand = (record)->operands.items + (call)->first; operand < (record)->operands.items + (call)->end; \
       operand++) \
    if (operand->kind == OPERAND_ARRAY)

static Slot *slot_of(const Record *record, const Operand *operand) { return &record->slots.items[operand->slot]; }

static bool is_result(const Record *record, const Call *call, const Operand *operand) {
  return operand >= record->operands.items + call->results;
}

// ---- Choosing the calls, from the last back

typedef struct Choice {
  Record *record;
  bool partial;
  int lowest;      // no call before this one can matter
  bool overwrites; // some memory is written after the call that is being looked at
  bool has_writes; // a chosen call writes in place
} Choice;

static void need(Choice *choice, Slot *slot) {
  slot->needed_at = choice->record->flush;
  if (!slot->buffer && slot->producer < choice->lowest) choice->lowest = slot->producer;
}

static void want(Choice *choice, Slot *slot) {
  slot->wanted_at = choice->record->flush;
  need(choice, slot);
}

static void overwrite(Choice *choice, Slot *slot) {
  slot->overwritten_at = choice->record->flush;
  choice->overwrites = true;
  int first = choice->record->borrows ? 0 : slot->first_reader;
  if (choice->partial && first < choice->lowest) choice->lowest = first;
  slot->first_reader = slot->first_reader > choice->record->flushed ? slot->first_reader : choice->record->flushed;
}

// Nobody knows which pending arrays the script still has, so each must stay computable. One whose operands are about
// to change is stored now. So is one that is used again after a flush has passed it by, or chains would grow for ever.
static void protect(Choice *choice, const Call *call, bool is_new) {
  const Record *record = choice->record;
  bool goes_stale = false;
  EACH_ARRAY(record, call, operand) {
    Slot *slot = slot_of(record, operand);
    if (is_result(record, call, operand)) {
      if (goes_stale) want(choice, slot);
      continue;
    }
    goes_stale |= slot->overwritten_at == record->flush || (choice->overwrites && record->borrows && slot->buffer);
    if (!slot->buffer && (operand->written || (is_new && slot->producer < record->flushed))) want(choice, slot);
  }
}

static bool is_needed(const Record *record, const Call *call) {
  EACH_ARRAY(record, call, operand) {
    const Slot *slot = slot_of(record, operand);
    if (operand->written && (slot->buffer || slot->needed_at == record->flush)) return true;
  }
  return false;
}

// Leaves them in record->chosen, the last first.
static void choose(lua_State *L, Choice *choice) {
  Record *record = choice->record;
  record->chosen.count = 0;
  RESERVE(L, record->chosen, record->calls.count);
  for (int i = record->calls.count - 1; i >= choice->lowest; i--) {
    const Call *call = &record->calls.items[i];
    if (call->done) continue;
    if (choice->partial) protect(choice, call, i >= record->flushed);
    if (!is_needed(record, call)) continue;
    record->chosen.items[record->chosen.count++] = i;
    EACH_ARRAY(record, call, operand) {
      if (is_result(record, call, operand)) continue;
      need(choice, slot_of(record, operand));
      if (operand->written) overwrite(choice, slot_of(record, operand)), choice->has_writes = true;
    }
  }
}

// ---- The key: all that the planner will see

static void add_bytes(Record *record, const void *bytes, size_t count) {
  memcpy(record->key.items + record->key.count, bytes, count);
  record->key.count += (int)count;
}

static void add_word(Record *record, int64_t word) { add_bytes(record, &word, sizeof word); }

static void number_slot(Record *record, Slot *slot) {
  slot->numbered_at = record->flush, slot->anchor = slot->start;
  record->numbered.items[record->numbered.count++] = (int)(slot - record->slots.items);
  slot->number = record->numbered.count;
  add_word(record, (int64_t)(uintptr_t)slot->device);
  add_word(record, slot->dtype << 2 | !slot->buffer << 1 | (!slot->buffer && slot->wanted_at == record->flush));
}

// Offsets count from the first view that the planner sees, so a slice that moves along an array keeps its plan.
static void add_array(Record *record, const Operand *operand, bool is_seen) {
  Slot *slot = slot_of(record, operand);
  const Strided *view = &operand->view;
  if (slot->numbered_at != record->flush) number_slot(record, slot);
  if (operand->written) slot->written_at = record->flush;
  add_word(record, (int64_t)slot->number << 8 | (is_seen ? view->rank : 0) << 1 | operand->written);
  if (!is_seen) return;
  if (slot->anchored_at != record->flush) slot->anchored_at = record->flush, slot->anchor = view->data;
  add_word(record, view->data - slot->anchor);
  add_bytes(record, view->shape, (size_t)view->rank * sizeof *view->shape);
  add_bytes(record, view->strides, (size_t)view->rank * sizeof *view->strides);
}

static void add_call(lua_State *L, Record *record, const Call *call) {
  RESERVE(L, record->key, (call->end - call->first + 1) * (int)(sizeof(Operand) + 4 * sizeof(int64_t)));
  add_word(record, (int64_t)(uintptr_t)call->operation);
  add_word(record, (call->end - call->results) << 16 | call->is_backward << 8 | call->treatment);
  bool is_seen = call->treatment != TREAT_OPAQUE;
  for (const Operand *operand = record->operands.items + call->first; operand < record->operands.items + call->end;
       operand++) {
    bool is_number = operand->kind == OPERAND_INTEGER || operand->kind == OPERAND_FLOAT;
    if (!is_seen && operand->kind != OPERAND_ARRAY) continue;
    add_bytes(record, &(char){(char)operand->kind}, 1);
    if (operand->kind == OPERAND_ARRAY)
      add_array(record, operand, is_seen || is_result(record, call, operand));
    else if (operand->kind == OPERAND_TEXT)
      add_bytes(record, operand->text, strlen(operand->text) + 1);
    else if (!is_number || call->treatment == TREAT_CONSTANT)
      add_word(record, operand->integer);
  }
  add_bytes(record, "\xff", 1);
}

typedef struct Span {
  uintptr_t start, end;
  bool written;
} Span;

static int by_start(const void *a, const void *b) {
  uintptr_t x = ((const Span *)a)->start, y = ((const Span *)b)->start;
  return (x > y) - (x < y);
}

// Whether memory that is written has two slots, as it may when the host has lent it.
static bool has_aliases(lua_State *L, const Record *record) {
  Span *spans = malloc((size_t)record->numbered.count * sizeof *spans);
  if (!spans) fail(L, "not enough memory");
  size_t count = 0;
  for (int i = 0; i < record->numbered.count; i++) {
    const Slot *slot = &record->slots.items[record->numbered.items[i]];
    uintptr_t start = (uintptr_t)slot->start;
    if (slot->buffer && slot->bytes)
      spans[count++] = (Span){start, start + slot->bytes, slot->written_at == record->flush};
  }
  qsort(spans, count, sizeof *spans, by_start);
  uintptr_t end = 0, written_end = 0;
  bool found = false;
  for (const Span *span = spans; span < spans + count; span++) {
    found |= span->start < (span->written ? end : written_end);
    if (span->end > end) end = span->end;
    if (span->written && span->end > written_end) written_end = span->end;
  }
  free(spans);
  return found;
}

// ---- Running

enum { ARRAYS = 1 }; // on the stack: an array at the anchor of each slot that has memory, by its number

static void push_anchors(lua_State *L, const Record *record) {
  for (int i = 0; i < record->numbered.count; i++) {
    const Slot *slot = &record->slots.items[record->numbered.items[i]];
    if (!slot->buffer) continue;
    array_push(L, &(Strided){slot->anchor, slot->dtype, .rank = 0})->owned = buffer_hold(slot->buffer);
    lua_rawseti(L, ARRAYS, i + 1);
  }
}

// The script's array, if it still has one, and the calls to come now stand for that memory.
static void store(lua_State *L, Record *record, Slot *slot, const Array *memory) {
  int index = (int)(slot - record->slots.items);
  ptrdiff_t shift = (ptrdiff_t)((uintptr_t)memory->view.data - (uintptr_t)slot->start);
  fill_slot(record, slot, buffer_hold(*memory->buffer));
  slot->start = memory->view.data, slot->shift = shift;
  record->calls.items[slot->producer].done = true;
  push_table(L, &record->tables.stored);
  push_table(L, &record->tables.owners);
  lua_rawgeti(L, -1, index + 1);
  Array *owner = lua_touserdata(L, -1);
  if (owner && owner->pending.device) {
    array_give_memory(L, -1, slot->buffer, shift);
    lua_pushboolean(L, true);
    if (!slot->kept) lua_rawset(L, -4);
  }
}

static int run(lua_State *L) {
  Record *record = lua_touserdata(L, 2);
  for (int i = 0; i < record->numbered.count; i++)
    collect_if_due(L, record->slots.items[record->numbered.items[i]].device);
  push_anchors(L, record);
  lua_pushvalue(L, ARRAYS);
  lua_replace(L, 2);
  library_call(L, "gpu.fusion", "run", lua_gettop(L) - 1, 0);
  for (int i = 0; i < record->numbered.count; i++) {
    Slot *slot = &record->slots.items[record->numbered.items[i]];
    if (!slot->buffer && lua_rawgeti(L, ARRAYS, i + 1) != LUA_TNIL) store(L, record, slot, check_live_array(L, -1));
    lua_settop(L, ARRAYS);
  }
  return 0;
}

// An operand keeps the provisional address that it was recorded with until it is next looked at.
static void place_operands(Record *record, const Call *call) {
  EACH_ARRAY(record, call, operand) {
    const Slot *slot = slot_of(record, operand);
    if (slot->buffer && is_provisional(operand->view.data))
      operand->view.data = shifted(operand->view.data, slot->shift);
  }
}

// Leaves an error on the stack, and gives false, if the work fails.
static bool run_chosen(lua_State *L, const Choice *choice) {
  Record *record = choice->record;
  record->key.count = record->numbered.count = 0;
  RESERVE(L, record->numbered, record->slots.count);
  for (int i = record->chosen.count - 1; i >= 0; i--) {
    place_operands(record, &record->calls.items[record->chosen.items[i]]);
    add_call(L, record, &record->calls.items[record->chosen.items[i]]);
  }
  bool aliased = record->borrows && choice->has_writes && has_aliases(L, record);
  add_bytes(record, &(char){(char)(aliased << 1 | choice->partial)}, 1);
  CacheKey key = cache_key(record->key.items, (size_t)record->key.count);

  lua_pushcfunction(L, run);
  lua_pushvalue(L, -2);
  lua_pushlightuserdata(L, record);
  lua_pushinteger(L, (lua_Integer)key.high);
  lua_pushinteger(L, (lua_Integer)key.low);
  lua_pushboolean(L, choice->partial);
  lua_pushboolean(L, aliased);
  bool watched = record->module->watched;
  record->is_running = true, record->pauses++, record->module->watched = false;
  int status = lua_pcall(L, 6, 0, 0);
  record->is_running = false, record->pauses--, record->module->watched = watched;
  resume_interrupt(L, record->module);
  return status == LUA_OK;
}

static void free_arrays(lua_State *L, int table) {
  for (lua_pushnil(L); lua_next(L, table);) array_discard(L);
}

static void mark_writes_done(Record *record) {
  for (int i = 0; i < record->chosen.count; i++) {
    Call *call = &record->calls.items[record->chosen.items[i]];
    EACH_ARRAY(record, call, operand) call->done |= operand->written && !is_result(record, call, operand);
  }
}

void record_flush(lua_State *L, Record *record, bool partial, const Demand *demands, int count) {
  // The caller has made the table, since a finalizer that ran now could change the record.
  int arrays = lua_gettop(L);
  Choice choice = {record, partial, .lowest = partial ? record->flushed : 0};
  record->flush++;
  for (const Demand *demand = demands; demand < demands + count; demand++) {
    if (demand->slot) want(&choice, demand->slot);
    if (demand->written && demand->slot) overwrite(&choice, demand->slot);
    if (demand->written && !demand->slot) choice.overwrites = true, choice.lowest = 0;
  }
  for (Slot *slot = record->slots.items; !partial && slot < record->slots.items + record->slots.count; slot++)
    if (slot->kept || slot->is_live) want(&choice, slot);
  choose(L, &choice);
  bool ran = !record->chosen.count || run_chosen(L, &choice);
  free_arrays(L, arrays);
  // After a failure, pending arrays can be tried again only if no write has come between.
  if (!partial || (!ran && choice.overwrites)) {
    record_empty(record);
  } else if (ran) {
    mark_writes_done(record);
    record->flushed = record->calls.count;
  }
  if (!ran) lua_error(L);
  lua_pop(L, 1);
}
