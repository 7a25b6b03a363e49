// The record of one fused call: a list of the calls of operations, and a slot for each piece of memory that they use.
#pragma once

#include "module/fusion/fusion.h"

enum { LONGEST_TEXT = 23, MOST_OPERANDS = 256, MOST_RESULTS = 4 };

// Grows by realloc, since a record is reused for as long as the Lua state lives.
#define LIST(type) \
  struct { \
    type *items; \
    int count, capacity; \
  }
void *list_grown(lua_State *L, void *items, int *capacity, int needed, size_t item_bytes);
#define RESERVE(L, list, more) \
  ((list).count + (more) <= (list).capacity \
       ? (void)0 \
       : (void)((list).items = \
                    list_grown(L, (list).items, &(list).capacity, (list).count + (more), sizeof *(list).items)))

// What becomes of a call. lua/gpu/fusion/treatments.lua decides, and names them in this order.
typedef enum Treatment {
  TREAT_AT_ONCE,
  TREAT_AS_NUMBER, // a reduction to a Lua value: it is recorded as one to an array, which is then read
  TREAT_OPAQUE,    // the planner knows only which memory it uses
  TREAT_FUSABLE,   // the planner sees its arguments, but not the values of its numbers
  TREAT_CONSTANT,  // it sees those too, as it must the keys of a list
} Treatment;

typedef enum OperandKind {
  OPERAND_NIL,
  OPERAND_BOOLEAN,
  OPERAND_INTEGER,
  OPERAND_FLOAT,
  OPERAND_TEXT,
  OPERAND_TABLE, // `.integer` pairs of a key and a value follow
  OPERAND_ARRAY,
} OperandKind;

// An argument, an entry of one, or a new result.
typedef struct Operand {
  OperandKind kind;
  int slot;
  bool written;
  union {
    lua_Integer integer;
    lua_Number number;
    char text[LONGEST_TEXT + 1];
    Strided view;
  };
} Operand;

typedef struct Call {
  const Operation *operation;
  Treatment treatment;
  int first, results, end; // among the operands: its arguments, and then its new results
  int line;
  bool is_backward; // it is a derivative's
  bool done;
} Call;

// The fields that end in `_at` hold the number of the last flush for which they were true.
typedef struct Slot {
  Buffer *buffer; // held; NULL while it is pending
  Device *device;
  DType dtype;
  char *start; // of its owner's elements
  size_t bytes;
  ptrdiff_t shift;  // from its provisional address to its real one
  int producer;     // the call that made it, if it was ever pending
  int first_reader; // no call before this one both reads it and is still to be done
  int last_writer;  // in place, or -1
  int outer_slot;   // what the buffer had before
  bool kept;
  bool is_live; // when the record is settled: the script may still have it

  unsigned wanted_at;      // its contents must be in memory after the flush
  unsigned needed_at;      // a chosen call reads it
  unsigned overwritten_at; // after the call that is being looked at
  unsigned numbered_at, anchored_at, written_at;
  int number;   // from 1, as the planner knows it
  char *anchor; // from which the planner counts offsets
} Slot;

// What a dry run showed of all calls with one signature.
typedef struct Lesson {
  CacheKey signature;
  bool is_known;
  Treatment treatment;
  int result_count;          // with none, it writes its first argument
  int targets[MOST_RESULTS]; // the operand that each result is written to, or -1 for a new array
  DType dtypes[MOST_RESULTS];
  Device *device;
  int ranks[MOST_RESULTS];
  int64_t shapes[MOST_RESULTS][MAX_RANK];
} Lesson;

// The registry holds these for a record, under the addresses of these fields of it.
typedef struct RecordTables {
  char owners; // the array that owns each pending slot, weakly
  char chunks; // the name of each call's chunk
  char blamed; // the name of the chunk that goes with `blamed_line`
  char inner;  // the record for the next depth
  char stored; // as weak keys, the results that have got memory and will end
} RecordTables;

typedef struct Record {
  Module *module;
  struct Record *outer; // a fused call that starts while a record is paused gets one of its own
  RecordTables tables;
  uint64_t serial; // changes when it is emptied, which ends whatever is still pending
  int pauses;
  int blamed_line;  // if not 0, calls count as made there, as a derivative's do at its forward call
  bool is_backward; // those calls are part of a backward pass
  bool has_credit;  // with the collector
  bool is_running;
  bool borrows; // some slot is the host's memory, and may be the same as another's
  bool is_due;  // it holds so much new memory that it should be settled
  size_t new_bytes;
  uintptr_t next_address;

  LIST(Call) calls;
  LIST(Operand) operands;
  LIST(Slot) slots;
  int flushed; // the calls before this one were there at the last flush

  unsigned flush; // the number of the one to come, or under way
  LIST(int) chosen, numbered;
  LIST(char) key;

  Lesson *lessons; // a hash table
  int lesson_count;
} Record;

static inline void push_table(lua_State *L, const char *table) { lua_rawgetp(L, LUA_REGISTRYINDEX, table); }

// ---- record.c

_Noreturn void refuse_finalizer(lua_State *L);
// The array's slot, or NULL if the record does not use its memory.
Slot *find_slot(lua_State *L, Record *record, const Array *array);
// The slot takes over a hold on the buffer.
void fill_slot(Record *record, Slot *slot, Buffer *buffer);
void record_empty(Record *record);
// Lets the collector do the work that a long record has put off.
void repay_collector(lua_State *L, Record *record);

// ---- lessons.c

// A call's arguments and their entries, in the order of its operands.
typedef struct Given {
  int count, array_count;
  struct Item {
    OperandKind kind;
    union {
      lua_Integer integer;
      lua_Number number;
      const char *text;
      const Array *array;
    };
  } items[MOST_OPERANDS];
} Given;

// For the arguments on the stack. `function` is the stack index of the one that runs the operation at once.
Lesson find_lesson(lua_State *L, Record *record, const Operation *operation, int function, Given *given);

// ---- flush.c

// Memory that is about to be used. With no slot, it may be that of any.
typedef struct Demand {
  Slot *slot;
  bool written;
} Demand;

// Runs all writes in place. If it is `partial` it meets the demands, and every other pending array can still be
// computed. Otherwise it stores what is kept or live, and empties the record. Pops an empty table.
void record_flush(lua_State *L, Record *record, bool partial, const Demand *demands, int count);
