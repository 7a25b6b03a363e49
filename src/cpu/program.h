// A kernel prepared for the CPU: lists of steps over a frame, which is one thread's scratch memory.
//
// Every value has a fixed offset in the frame, so running a block allocates nothing and looks nothing up. A scalar has
// a slot of its own. A tile has a buffer, which passes to another tile after its last use, so that a block keeps to a
// few buffers that stay in the cache. Broadcasts and reshapes only change strides. For `y = exp(x * s)`, loaded and
// stored, one step multiplies from the array and takes exp into the other array, a piece at a time (see loans.h and
// chain.h); `s`, the same for all blocks, is fetched when a thread starts.
#pragma once

#include <string.h>

#include "cpu/cpu.h"
#include "cpu/loops.h"

// ---- Running

typedef struct RaceCheck RaceCheck;

enum { FORESEEN = 16 };

// So many planes, each of which is like `plane`. The first is what is left of `rest`.
typedef struct Foreseen {
  Foresight rest, plane;
  int planes;
  uintptr_t pitch;
} Foreseen;

typedef struct Thread {
  char *frame; // starts with the block's three ids
  const CpuLaunch *launch;
  const Loops *loops;
  int64_t budget; // the cost that may still be spent before thread_poll
  struct LaunchJob *job;
  bool calling;     // this is the thread that launched
  bool streams;     // the launch's arrays are too large for the cores' own caches
  RaceCheck *check; // for a checked program
  // A ring of what loads and stores will most likely use in their next turn, for chains to ask for.
  Foreseen *foreseen;
  unsigned first_foreseen, end_foreseen;
} Thread;

#define AT(type, offset) (*(type *)(thread->frame + (offset)))

typedef struct Step Step;
// False ends the block.
typedef bool Run(const Step *step, Thread *thread);

struct Step {
  Run *run;
  size_t out, in[3]; // offsets in the frame
  const void *plan;  // whatever else `run` needs
};

// What the interpreter does with a step. Codes from FIRST_SCALAR on are arithmetic on scalars, and one that
// gives false also jumps, if it has a distance.
typedef enum StepCode {
  CODE_END,
  CODE_CALL,        // its `run`
  CODE_JUMP,        // `distance` steps on
  CODE_JUMP_UNLESS, // likewise, if the bool at in[0] is false
  CODE_ENTER,       // zeroes the counter at `out`, and jumps if the count at in[0] is no more
  CODE_REPEAT,      // spends in[2], counts, and jumps if trips are left and the bool at in[1] is true
  CODE_ADDRESS,     // in[0] + in[1] * in[2]
  // Each of these is four codes, for elements of 1, 2, 4 and 8 bytes.
  CODE_MOVE,
  CODE_READ = CODE_MOVE + 4,  // at such an address if the bool at `valid` is true, and else at `other`
  CODE_WRITE = CODE_READ + 4, // `out` to such an address, if the bools at `valid` and `other` are true
  FIRST_SCALAR = CODE_WRITE + 4,
} StepCode;

static inline int sized_code(StepCode code, int bytes) { return (int)code + __builtin_ctz((unsigned)bytes); }

typedef struct Instruction {
  int code, distance;
  Step step;
  size_t valid, other;
} Instruction;

typedef struct Steps {
  VECTOR(Instruction) list; // ends with CODE_END
  int64_t cost;             // roughly in elements handled; without the bodies of loops, which pay as they go
} Steps;

struct CpuProgram {
  const Kernel *kernel;
  bool checked;
  const Loops *loops;
  Steps setup, block; // for each thread of a launch, and for each block
  int64_t loops_cost; // of one trip of each
  size_t frame_bytes;
  int pace;         // the bytes from one hint to the next that spread what is foreseen over all of a block's chains
  int fastest_axis; // of the grid
  int foresights;   // the loads and stores that foresee; 0 if there is no chain
  bool may_wait;    // a block uses what an atomic read
};

// False if a step ended the block.
bool run_steps(const Steps *steps, Thread *thread);
// CODE_CALL if there is none for that entry.
int scalar_code(const ElementEntry *entry);

// Renews the budget. False if the launch has been abandoned.
bool thread_poll(Thread *thread);
void thread_abandon(Thread *thread);

static inline bool thread_spend(Thread *thread, int64_t cost) {
  return (thread->budget -= cost) > 0 || thread_poll(thread);
}

// A box of elements on the move, with strides in bytes.
typedef struct Copy {
  int rank, bytes;
  int64_t sides[MAX_RANK], to[MAX_RANK], from[MAX_RANK];
} Copy;

void copy_box(const Thread *thread, char *to, const char *from, const Copy *box);

// Calls function(..., bytes) with the size of an element as a constant, for which memcpy is one instruction.
#define WITH_CONSTANT_BYTES(bytes, function, ...) \
  switch (bytes) { \
  case 1: function(__VA_ARGS__, 1); break; \
  case 2: function(__VA_ARGS__, 2); break; \
  case 4: function(__VA_ARGS__, 4); break; \
  default: function(__VA_ARGS__, 8); \
  }

static inline void copy_element(char *to, const char *from, int bytes) { WITH_CONSTANT_BYTES(bytes, memcpy, to, from); }

// ---- Planning

enum { STEP_COST = 32 }; // of a step beside its elements

typedef struct Storage {
  size_t offset, bytes;
  int end;      // the last position at which its contents are needed
  int carried;  // by so many loops around the present position, which want it back
  bool chained; // the open chain uses it
  int port;     // from 1, by which that chain last wrote it
} Storage;

// Where a node's elements are.
typedef struct Location {
  DType dtype;
  Shape shape;
  int strides[MAX_RANK]; // in elements
  size_t offset;
  Storage *buffer;   // NULL for a slot
  struct Loan *loan; // if not NULL, the elements may still be in their array instead
  bool uniform;      // a slot that the setup fills
} Location;

// Positions count nodes in program order. A node with regions has a second one, after all that is inside it.
typedef struct Life {
  int start, finish, last_use;
  unsigned block_axes;  // whose ids it depends on
  int uses, other_uses; // than by a load or a store
  int half_uses;        // that take only one half of its 64 bits
  const Node *user;     // the last; NULL for a yield
  // What a reduction has yet to do to its value: see leave_to_reduction.
  bool masks_rows, squares_rows;
} Life;

typedef struct StepPlanner {
  Arena *arena;
  CpuProgram *program;
  Steps *steps; // where new ones go
  Life *lives;  // by node id
  Location *values;
  VECTOR(Storage *) buffers;
  VECTOR(struct Loan *) loans; // of the regions around the present position
  int outer_loans;             // how many of them are not of the innermost
  int now;
  int landing;                   // the steps from this place on are sure to run one after another
  struct Chain *chain;           // that is open, or NULL
  bool links;                    // the present node's loops may stay in an open chain
  size_t uniform_bytes;          // of the tiles that the setup computes
  size_t scratch;                // that all chains share, or 0
  int64_t hints, foreseen_bytes; // in a block
  uint64_t foreseen_arrays[2];   // bits of those that have a load, and a store, that foresees
  int tail;      // the place from 1 of the last step on tiles, if that can store its result and could as well come now
  int tail_size; // of that result
  const struct TileAccess **tail_store;
  const Shape *lanes; // within a combining region, the shape that its scalars take; else NULL
} StepPlanner;

// values.c
void find_lives(StepPlanner *p, const Kernel *kernel);
size_t new_slot(StepPlanner *p, size_t bytes);
// A dense value, which lasts for the present position unless it is bound or kept.
Location new_value(StepPlanner *p, DType dtype, const Shape *shape);
Location dense_at(const Location *place, DType dtype, const Shape *shape);
void keep_until(const Location *value, int position);
void bind_value(StepPlanner *p, const Node *node, Location value);
bool is_dense(const Location *value);
// Whether all its elements are the one at its offset.
bool is_splat(const Location *value);
// Whether it is dense, and nothing needs its buffer after the present position.
bool is_spent(const StepPlanner *p, const Location *value);
Location broadcast_value(Location value, const Shape *shape);
Location permute_value(const Location *value, const int8_t *axes);
// Gives the axes for that permutation, and for the one that undoes it.
void move_axis_last(int rank, int axis, int8_t *order, int8_t *inverse);
// With a side of 1 on each axis along which it repeats.
Location compact_value(Location value);
void plan_copy(StepPlanner *p, const Location *to, const Location *from);
Location dense_copy(StepPlanner *p, const Location *value);
// The value itself, settled, if it is dense already.
Location dense_value(StepPlanner *p, Location value);
void add_step(StepPlanner *p, Step step, int64_t elements);
// Returns its place in the list.
int add_instruction(StepPlanner *p, int code, Step step);
// Points the jump at that place to the next step.
void land_jump(StepPlanner *p, int place);
void add_setup_step(StepPlanner *p, Step step);

// prepare.c
Location value_of(StepPlanner *p, const Node *node);
// It may have a loan.
Location lent_value_of(StepPlanner *p, const Node *node);
void plan_region(StepPlanner *p, const Region *region);

// elementwise.c
void plan_elementwise(StepPlanner *p, const Node *node);
// The operands have one shape, and are overwritten.
Location plan_operation(StepPlanner *p, Op op, DType dtype, Location *operands, int count);
Location plan_conversion(StepPlanner *p, Location value, DType dtype);
// NULL if there is none.
ElementLoop *find_loop(const StepPlanner *p, Op op, DType from, DType to);
// The unsigned dtype of a signed one's size; any other as it is.
DType without_sign(DType dtype);

// combine.c
void plan_combine(StepPlanner *p, const Node *node);
// Gives an elementwise node its operand's value, if it only widens, squares or masks rows for a reduction that can do
// so itself.
bool leave_to_reduction(StepPlanner *p, const Node *node);

// mma.c
Location plan_mma(StepPlanner *p, const Node *node);

// access.c
void plan_view(StepPlanner *p, const Node *node);
void plan_access(StepPlanner *p, const Node *node);

// sort.c
// The kernel, or a copy of it that lacks the networks with which a GPU would sort.
const Kernel *without_networks(Arena *arena, const Kernel *kernel);
Location plan_sorted(StepPlanner *p, const Node *node);

// gather.c
Location plan_take(StepPlanner *p, const Node *node);

// control.c
void plan_if(StepPlanner *p, const Node *node);
void plan_for(StepPlanner *p, const Node *node);
void plan_report(StepPlanner *p, const Node *node);
void plan_check(StepPlanner *p, const Node *node);
