// What the passes for a GPU share. lower.c lists them, in three phases that each have a folder:
//
//     tiles/        look at whole tiles, and leave their decisions in notes (tile_notes.h)
//     distribute/   rewrites the kernel as the program of one thread (ir/lowered_ops.h)
//     threads/      arrange that program in time and in shared memory (thread_notes.h)
#pragma once

#include "ir/build.h"
#include "lower/lower.h"
#include "lower/thread_notes.h"

enum { WARPGROUP_BITS = 7, WARPGROUP_SIZE = 128, OPERAND_ALIGNMENT = 1024 };

// How job numbers become block ids.
typedef struct Order {
  int axes[GRID_RANK]; // fastest first
  bool grouped;        // the first two are walked in bands
  bool reversed[GRID_RANK];
} Order;

// What an attempt may spend on shared memory.
typedef struct Budget {
  int stages; // 0 stages nothing
  bool tma_stores, side_loads, rings, split;
  int halvings; // of each mma's K
} Budget;

// Where a split job's blocks send their parts of one accumulator, in the shared memory of each warp's owner.
typedef struct Join {
  uint64_t vectors;   // a bit for each 16 bytes of a thread's registers that it sends; the last is for all further ones
  int bytes;          // that a warp sends
  int data, barriers; // offsets
} Join;

struct Lowering {
  Arena *arena;
  Kernel *kernel;
  Target target;
  Facts facts;
  LowerOptions options;
  Budget budget;

  // Decisions about the whole kernel.
  Order order;
  int thread_bits;   // of the threads that hold tiles
  bool light_mmas;   // each leaves most of a thread's registers free, and none is a wgmma
  bool has_producer; // warps are specialised: one more fills the rings, and blocks loop over the jobs
  VECTOR(Ring *) rings;
  VECTOR(Join) joins;
  bool rings_fall_free; // before the first join, so that the joins and the stores may take their memory
  bool reuses_rings;    // they do, once all the job's blocks have met at the barrier at offset `meeting`
  int meeting;
  const char *split_obstacle; // why the hint `split` was overruled
  int maps_promised;
  bool uses_tma_store;
  int store_stage;     // the offset in shared memory of the boxes in which those stores are staged
  int store_box_bytes; // of the largest
  int split_barrier;   // the offset of the barrier in shared memory for ARRIVE and AWAIT, or 0 if there is none
  Plan plan;           // until allocate_shared, its shared memory is only that of the rings

  // What another attempt could give up, if this one needs too much shared memory.
  int stage_bytes; // what one stage costs
  bool uses_side_loads, can_split;
  const Where *hungriest; // who asked for the most

  Region *tile_body; // the kernel as it was before distribution
  Remarks remarks;
};

// A node's notes, which are made if it has none.
TileNotes *note_tile(Lowering *l, Node *node);
ThreadNotes *note_thread(Lowering *l, Node *node);

static inline Threads threads_of(const Lowering *l) { return (Threads){l->thread_bits, l->target.lane_bits}; }
static inline int warps_of(const Lowering *l) { return 1 << (l->thread_bits - l->target.lane_bits); }
// Warp w of a split job is owned by its part w % split. This many warps is the most that one owns.
static inline int owned_warps(const Lowering *l) { return divide_up(warps_of(l), l->plan.split); }
Node *split_part(const Lowering *l, Builder *b);
// The blocks along a grid's axis that the launch asks to have in a cluster, if the target has any.
static inline int wanted_cluster(const Lowering *l, int axis) {
  return l->target.clusters ? l->facts.cluster[axis] : 1;
}
// Of K, in one instruction of the tensor cores.
static inline int step_bytes(DType dtype) { return dtype == DTYPE_F64 ? 64 : 32; }
static inline bool is_f8(DType dtype) { return dtype == DTYPE_F8E4M3 || dtype == DTYPE_F8E5M2; }
static inline bool is_tile(const Node *node) { return node->op != OP_VIEW && node->type.shape.rank > 0; }
static inline int count_of(const Node *value) { return shape_size(&value->type.shape); }
// These move no element between threads if the layouts suit, so they are worked out where they are used.
static inline bool is_rearrangement(const Node *node) {
  return node->op == OP_BROADCAST || node->op == OP_RESHAPE || node->op == OP_PERMUTE;
}
static inline const Node *behind_transposes(const Node *tile) {
  while (tile->op == OP_PERMUTE || tile->op == OP_RESHAPE) tile = source_of(tile);
  return tile;
}
// The shape that a node works on: for a store, a reduction or a scan, that of its operand.
const Shape *work_shape(const Node *node);
// Whether the node, or any inside it, has this operation.
bool contains(const Node *node, Op op);
// Whether the node, or anything inside it, reads the value.
bool touches(const Node *node, const Node *value);
// The innermost FOR around a node, or NULL.
Node *enclosing_loop(const Node *node);
// Nothing in the launch changes the array, or waits for another to.
static inline bool is_read_only(const Lowering *l, int array) {
  const ArrayParameter *parameter = &l->kernel->arrays.items[array];
  return !parameter->written && !parameter->atomic && !l->facts.overlap;
}

// ---- Short ways to build a thread's nodes

#define OPERANDS(...) COUNT_OF(((Node *[]){__VA_ARGS__})), ((Node *[]){__VA_ARGS__})
static inline Node *statement(Builder *b, Op op, int count, Node *const *operands) {
  return ir_node(b, op, (Type){0}, NULL, count, operands);
}
static inline Node *with(Builder *b, Op op, Node *x, int64_t y) { return ir_binary(b, op, x, ir_integer(b, y)); }
static inline Node *small_constant(Builder *b, int value) { return ir_constant(b, DTYPE_I32, (Scalar){.i = value}); }
static inline Node *as_i32(Builder *b, Node *x) { return ir_astype(b, x, DTYPE_I32); }
static inline Node *as_i64(Builder *b, Node *x) { return ir_astype(b, x, DTYPE_I64); }
static inline Node *clamped(Builder *b, Node *x, int64_t low, int64_t high) {
  return with(b, OP_MIN, with(b, OP_MAX, x, low), high);
}
static inline Builder new_region(Builder *b) { return (Builder){b->kernel, ir_region(b), NULL, b->where}; }
static inline void yield(Builder *b, Node *value) { PUSH(b->kernel->arena, b->region->yields, value); }
