// Split-K within a block: where an mma's operands do not fit in shared memory, loads them a part of K at a time, in a
// loop. split_sums.c has split-K across blocks.
#include "lower/mma.h"
#include "lower/passes.h"

#include "opt/opt.h"

// Parts that only just fit would be hundreds of elements for each thread, and take a minute to compile.
enum { SHORTEST_PART = 8, LARGEST_PART_BYTES = 32 << 10 };

// The load behind an operand, if it can be done again, and its axis along K.
static const Node *repeatable_load(const Lowering *l, const Node *mma, int operand, int *axis) {
  const Node *source = mma->operands[operand];
  for (*axis = k_axis(mma, operand); source->op == OP_PERMUTE; source = source_of(source))
    *axis = (int)source->at.axes[*axis];
  if (source->op != OP_LOAD || !is_read_only(l, access_array(source))) return NULL;
  return access_coordinates(source)[*axis]->range.high < INT64_MAX / 2 || source->at.pad_mode == PAD_VALUE ? source
                                                                                                           : NULL;
}

static Node *part_of(Builder *b, const Node *tile, int axis, int side, Node *part) {
  if (tile->op == OP_PERMUTE) {
    int axes[MAX_RANK];
    for (int i = 0; i < tile->type.shape.rank; i++) axes[i] = (int)tile->at.axes[i];
    return ir_permute(b, part_of(b, source_of(tile), axis, side, part), axes);
  }
  Type type = tile->type;
  type.shape.sides[axis] = side;
  Node *start = ir_binary(b, OP_ADD, access_coordinates(tile)[axis], with(b, OP_MUL, part, side));
  Node *load = ir_node(b, OP_LOAD, type, &tile->at, tile->operand_count, tile->operands);
  access_coordinates(load)[axis] = start;
  return load;
}

static void split_node(Node *mma, void *context) {
  Lowering *l = context;
  int axes[2];
  if (mma->op != OP_MMA || !repeatable_load(l, mma, MMA_A, &axes[0]) || !repeatable_load(l, mma, MMA_B, &axes[1]))
    return;
  int depth = depth_of(mma), side = depth, halvings = 0;
  int bytes = dtype_bytes(input_of(mma)) *
              (shape_size(&mma->operands[MMA_A]->type.shape) + shape_size(&mma->operands[MMA_B]->type.shape));
  int wanted = l->budget.halvings ? max_int(l->budget.halvings, log2_ceil(bytes / LARGEST_PART_BYTES)) : 0;
  for (; halvings < wanted && side % 2 == 0 && side > SHORTEST_PART; halvings++) side /= 2;
  l->can_split |= side % 2 == 0 && side > SHORTEST_PART;
  if (!halvings) return;

  Builder b = ir_before(l->kernel, mma), body = new_region(&b);
  Node *count = as_i64(&b, ir_integer(&b, depth / side)), *part = as_i64(&body, ir_counter(&body, body.region, count));
  Node *acc = ir_parameter(&body, body.region, mma->type),
       *x = part_of(&body, mma->operands[MMA_A], axes[0], side, part);
  yield(&body, ir_bool(&body, true));
  yield(&body, ir_node(&body, OP_MMA, mma->type, &mma->at,
                       OPERANDS(x, part_of(&body, mma->operands[MMA_B], axes[1], side, part), acc)));
  ir_replace(mma, ir_for(&b, count, &mma->operands[MMA_ACC], body.region)->results.items[0]);
}

void split_k(Lowering *l) {
  ir_walk(l->kernel->body, split_node, l);
  if (l->budget.halvings) opt_dce(l->kernel);
}
