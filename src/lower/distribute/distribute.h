// Inside `distribute`, which rewrites a kernel of tiles as the program of one thread. A tile becomes that thread's
// registers: a rank-1 tile with an element for each, or a scalar if there is one.
#pragma once

#include "lower/access.h"

// A tile in shared memory: position p is at base + (offsets(p) ^ moved).
typedef struct Shared {
  Node *base;
  Linear offsets;
  Node *moved;         // may be NULL
  uint32_t moved_span; // the bits that it can have, if it is not a constant
} Shared;

typedef struct Version {
  Layout layout;
  Node *registers;
} Version;

// What has become of a value of the tile kernel.
typedef struct Held {
  VECTOR(Version) versions, for_producer;
  Shared staged;     // if a load put it in shared memory
  Shared for_mma[2]; // its copies as an mma's a and b
  Node *window;      // if it is the first load of one, the registers of the patch and its halo
  Region *region;    // conversions go after `last` here, so that each is done once and not in a deeper loop
  Node *last;
} Held;

typedef struct Distributor {
  Lowering *l;
  Builder *b;
  Builder top;                // for what depends on nothing but the thread's number
  Node *thread, *warp_thread; // the second is the warp's first, in a form that NVRTC knows the lanes to agree on
  Node *stores;               // whether this warp does its share of stores, which in a split job another block may
  Held *held;                 // by id
  bool is_producer;           // the thread is one of the producer's warpgroup
} Distributor;

// ---- distribute.c

// The thread's registers of a value, in any layout.
Node *registers_in(Distributor *d, const Node *value, const Layout *layout);
// Of an iota, a rearrangement or an elementwise operation, from those of its operands.
Node *compute_in_layout(Distributor *d, const Node *node, const Layout *layout);
Node *scalar_of(Distributor *d, const Node *value);
// The value, looking through reshapes and transposes, and the map from the positions of `value` to its own.
const Node *origin_of(const Node *value, Linear *positions);
// Builds at a value's place until the matching call of `leave_home`.
Builder visit_home(Distributor *d, const Held *held);
void leave_home(Distributor *d, Held *held, Builder outer);

// ---- registers.c

static inline Shape register_shape(int count) { return (Shape){count > 1, {count > 1 ? count : 0}}; }
static inline Type register_type(DType dtype, int count) {
  return (Type){.dtype = dtype, .shape = register_shape(count)};
}
// A scalar, once for each register.
Node *repeated(Distributor *d, Node *x, int count);
// 0, 1, ... for each register.
Node *register_numbers(Distributor *d, int count);
Node *linear_of(Builder *b, const Linear *map, Node *x);
Node *over_registers(Distributor *d, const Linear *map);
Node *over_threads(Distributor *d, const Linear *map);
// map(position) for each register.
Node *over_layout(Distributor *d, const Layout *layout, const Linear *map);
// Whether this thread's is the first of the copies.
Node *is_owner(Distributor *d, const Layout *layout);
// Whether an i64 is from 0 to extent - 1, for a scalar extent that is not negative.
Node *is_within(Builder *b, Node *index, Node *extent);
// Register i of the result is register picks(i) ^ fixed of x.
Node *pick(Distributor *d, Node *x, const Linear *picks, uint32_t fixed);
// From registers that stand for the positions `from`, those for `to`.
Node *reorder(Distributor *d, Node *x, const Linear *from, const Linear *to);
// Whether this thread's number lacks bit `lane`, and x from the thread that differs in that bit.
Node *is_low_lane(Distributor *d, int lane);
Node *trade(Distributor *d, Node *x, int lane);
// Swaps what a register bit and a lane bit of the layout stand for.
Node *swap_with_lanes(Distributor *d, Node *x, Layout *layout, int bit, int lane);
// Reorders the registers so that the first *bits, at most as many as on entry, step through offsets by `unit`.
Layout vectors_first(const Layout *layout, const Linear *offsets, int unit, int *bits);

// ---- pairs.c

static inline bool is_half(DType dtype) { return dtype == DTYPE_F16 || dtype == DTYPE_BF16; }
static inline bool is_rounding(const Node *x) {
  return x->op == OP_CONVERT && source_of(x)->type.dtype == DTYPE_F32 && is_half(x->type.dtype);
}
// Neighbouring registers in 32-bit words.
Node *packed(Distributor *d, Node *x);

// ---- shared.c

Shared new_shared(Distributor *d, const Linear *offsets, DType dtype, int alignment);
Node *shared_offsets(Distributor *d, const Shared *shared, const Layout *offsets);
Node *read_shared(Distributor *d, const Shared *shared, const Layout *layout, DType dtype);
// The same, packed.
Node *read_shared_words(Distributor *d, const Shared *shared, const Layout *layout, DType dtype);
void write_shared(Distributor *d, const Shared *shared, const Layout *layout, Node *x);
// Through shared memory, from the owners.
Node *exchange(Distributor *d, Node *x, const Layout *from, const Layout *to);
Node *convert_layout(Distributor *d, Node *x, const Layout *from, const Layout *to);
Node *distribute_take(Distributor *d, const Node *take);

// ---- memory.c and indexed.c

// Where a thread's vectors or elements lie in an array.
typedef struct Reach {
  Node *offsets, *inside;
  Node *room; // the elements from each vector's first to the end of the inner axis
} Reach;

// With `wrapped`, the indices of a mode that repeats the array are already within it.
Reach reach_by_index(Distributor *d, const Node *access, Node *const *indices, bool wrapped);
// For those of the layout's registers that stand for the positions `firsts`.
Reach reach_of_indexed(Distributor *d, const Node *access, const Layout *layout, const Linear *firsts, bool masked);

Node *load_in_layout(Distributor *d, const Node *load, const Layout *layout);
Node *distribute_indexed(Distributor *d, const Node *access, const Layout *layout);

// ---- producer.c

Node *producer_registers(Distributor *d, const Node *value, const Layout *layout);
Shared distribute_ring_gather(Distributor *d, const Node *gather);

// ---- The other files. Each function gives the registers of its node, in the layout of its notes.

Node *distribute_load(Distributor *d, const Node *load);
void distribute_store(Distributor *d, const Node *store);
Shared distribute_copy(Distributor *d, const Node *read);
Node *distribute_atomic(Distributor *d, const Node *atomic);
// The `count` atomic additions that are left to each thread once the block has added up its own.
typedef struct Privatised {
  int count;
  Node *indices, *enabled, *values;
} Privatised;
// False if the access is not one that gains by it.
bool privatise_atomic(Distributor *d, const Node *atomic, Privatised *totals);
void distribute_report(Distributor *d, const Node *report);
void distribute_check(Distributor *d, const Node *check);
Shared distribute_tma_load(Distributor *d, const Node *load);
// Whether TMA may do the store, and its layout suits.
bool suits_tma_store(Distributor *d, const Node *store);
void distribute_tma_store(Distributor *d, const Node *store);
void distribute_reduce(Distributor *d, const Node *reduce, Node **results);
void distribute_scan(Distributor *d, const Node *scan, Node **results);
Node *distribute_mma(Distributor *d, const Node *mma);
