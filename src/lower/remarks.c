// Says which path each load, store and mma took. The passes that decide leave their reasons in the notes, so a remark
// cannot disagree with the code.
#include <string.h>

#include "lower/access.h"
#include "lower/mma.h"
#include "lower/passes.h"

static bool same_line(const Where *a, const Where *b) {
  return a == b || (a && b && a->line == b->line && !strcmp(a->chunk, b->chunk));
}

// Loops that were unrolled or peeled would say the same many times.
static void add_once(Lowering *l, Remark remark) {
  enum { LOOK_BACK = 256 };
  for (int i = l->remarks.count - 1; i >= max_int(0, l->remarks.count - LOOK_BACK); i--)
    if (same_line(l->remarks.items[i].where, remark.where) && !strcmp(l->remarks.items[i].text, remark.text)) return;
  PUSH(l->arena, l->remarks, remark);
}

// "load of bf16{128, 64} from a"
static const char *subject_of(const Lowering *l, const Node *node) {
  const char *name = op_info[node->op].name, *shape = shape_text(l->arena, work_shape(node));
  if (node->op == OP_MMA)
    return arena_format(l->arena, "mma of %s%s by %s", dtype_name(input_of(node)),
                        shape_text(l->arena, &node->operands[MMA_A]->type.shape),
                        shape_text(l->arena, &node->operands[MMA_B]->type.shape));
  const ArrayParameter *array = &l->kernel->arrays.items[access_array(node)];
  return arena_format(l->arena, "%s of %s%s %s %s", node->op == OP_TEXTURE ? "sample" : name, dtype_name(array->dtype),
                      shape, op_has(node->op, WRITES) ? "to" : "from", array->name ? array->name : "an array");
}

// The path that was `missed` counts only if there is an obstacle.
static void add(Lowering *l, const Node *node, const char *path, const char *how, const char *missed,
                const char *obstacle) {
  const char *text = arena_format(l->arena, "%s: %s", subject_of(l, node), how);
  if (obstacle) text = arena_format(l->arena, "%s. No %s, because %s", text, missed, obstacle);
  const char *operation = node->op == OP_TEXTURE ? "sample" : op_info[node->op].name;
  add_once(l, (Remark){where_of_user(node->where), operation, path, !obstacle, text});
}

void remark_on_sample(Lowering *l, const Node *sample, const char *obstacle) {
  if (!l->options.remarks) return;
  add(l, sample, obstacle ? "elements" : "texture", obstacle ? "four gathers" : "the texture unit", "texture",
      obstacle);
}

static void remark_on_mma(Lowering *l, const Node *mma) {
  const TileNotes *notes = mma->tile_notes;
  const MmaPlan *plan = notes->mma;
  if (plan->unit == UNIT_FMA) {
    add(l, mma, "fma", "plain multiply-adds", "tensor cores", notes->obstacle);
  } else if (plan->unit == UNIT_MMA_SYNC) {
    add(l, mma, "mma.sync", "the tensor cores, by mma.sync", "wgmma", notes->obstacle);
  } else {
    bool transposes_b = behind_transposes(mma->operands[MMA_B])->tile_notes->staging && !suits_wgmma(l, mma, MMA_B);
    add(l, mma, "wgmma", "the tensor cores, by wgmma", "direct use of b in shared memory",
        transposes_b ? "wgmma transposes only 16-bit elements; store b with K as its contiguous axis" : NULL);
  }
}

static void remark_on_async_copy(Lowering *l, const Node *read) {
  const TileNotes *notes = read->tile_notes;
  const char *kind = l->target.relayed_copies ? "relay" : "cp.async";
  const char *at_once = arena_format(l->arena, "%s, waited for at once", kind);
  int stages = notes->ring ? notes->ring->stages : l->budget.stages;
  if (notes->outcome.pipelined)
    add(l, read, kind, arena_format(l->arena, "%s, in %d stages", kind, stages), "TMA", notes->obstacle);
  else if (enclosing_loop(read) && !notes->obstacle)
    add(l, read, kind, at_once, "stages",
        "it is in a branch, its loop can end early, or its place depends on an earlier trip; "
        "compute that from the loop's counter");
  else
    add(l, read, kind, at_once, "TMA", notes->obstacle);
}

// Why the threads use vectors of under 16 bytes, or NULL if wider ones would gain nothing.
static const char *narrowness_of(const Lowering *l, const Node *access) {
  const char *obstacle = vector_obstacle(l, access);
  if (obstacle) return obstacle;
  int side = work_shape(access)->sides[access_contiguity(l, access).axis];
  if (side * dtype_bytes(access_view(access)->type.dtype) % VECTOR_BYTES) return RAGGED_SIDE;
  return NULL; // the layout is that of a wider dtype or of an mma, or the tile has no more for each thread
}

static void remark_on_plain_access(Lowering *l, const Node *access) {
  const TileNotes *notes = access->tile_notes;
  int bits = notes->outcome.vector_bits, bytes = dtype_bytes(access_view(access)->type.dtype) << bits;
  const char *how = bits ? arena_format(l->arena, "vectors of %d bytes", bytes) : "one element at a time";
  if (notes->window) {
    how = arena_format(l->arena, "a window of %d loads, read once in %s", notes->window->loads,
                       bits ? how : "single elements");
    bool aligned = l->facts.arrays[access_array(access)].aligned; // its loads may start anywhere
    add(l, access, "window", how, "vectors", aligned ? NULL : vector_obstacle(l, access));
    return;
  }
  const char *path = bits ? "vectors" : "elements", *narrow = bytes < VECTOR_BYTES ? narrowness_of(l, access) : NULL;
  if (notes->obstacle)
    add(l, access, path, how, op_has(access->op, WRITES) ? "TMA" : "asynchronous copy", notes->obstacle);
  else
    add(l, access, path, how, "vectors of 16 bytes", narrow);
}

// A sample that got no texture has its remark already, and the user cannot change its gathers.
static bool belongs_to_sample(const Lowering *l, const Node *node) {
  if (node->op != OP_GATHER || !l->kernel->arrays.items[access_array(node)].textured) return false;
  return node->where && node->where->library;
}

static void remark_on_node(Node *node, void *context) {
  Lowering *l = context;
  const TileNotes *notes = node->tile_notes;
  if (node->op == OP_MMA) remark_on_mma(l, node);
  if (!op_has(node->op, READS | WRITES) || shape_size(work_shape(node)) == 1 || belongs_to_sample(l, node)) return;
  if (node->op == OP_ATOMIC) {
    if (notes->outcome.privatised) add(l, node, "privatised", "added up in shared memory first", NULL, NULL);
    if (notes->by_tma) add(l, node, "tma", "TMA", NULL, NULL);
    if (notes->addition && !notes->by_tma) add(l, node, "elements", "one element at a time", "TMA", notes->obstacle);
  } else if (notes->staging == STAGING_TMA) {
    int stages = notes->ring->stages;
    const char *how = stages > 1 ? arena_format(l->arena, "TMA, in %d stages", stages) : "TMA";
    if (notes->ring->sharers > 1) how = arena_format(l->arena, "%s, multicast to %d blocks", how, notes->ring->sharers);
    add(l, node, "tma", how, NULL, NULL);
  } else if (notes->by_tma) {
    add(l, node, "tma", "TMA", NULL, NULL);
  } else if (notes->staging == STAGING_ASYNC_COPY) {
    remark_on_async_copy(l, node);
  } else {
    remark_on_plain_access(l, node);
  }
}

void add_remarks(Lowering *l) {
  ir_walk(l->tile_body, remark_on_node, l);
  if (l->split_obstacle)
    add_once(
        l, (Remark){NULL, "kernel", "whole", false, arena_format(l->arena, "No split, because %s", l->split_obstacle)});
  if (l->plan.split > 1)
    add_once(
        l, (Remark){NULL, "kernel", "split", true, arena_format(l->arena, "%d blocks share each sum", l->plan.split)});
}
