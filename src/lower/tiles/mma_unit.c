// Which unit can run an mma: the tensor cores by wgmma or by mma.sync, or else plain multiply-adds. The pass here
// rewrites mmas into the forms that suit wgmma.
#include "lower/access.h"
#include "lower/mma.h"
#include "lower/passes.h"

static const char *tensor_core_obstacle(const Lowering *l, const Node *mma) {
  DType input = input_of(mma);
  if (!l->target.mma_sync)
    return l->target.relayed_copies ? "gputile uses none on this device" : "gputile uses them from sm_80 on";
  if (input != DTYPE_F16 && !(input == DTYPE_BF16 ? l->target.bf16_mma : l->target.other_mma))
    return "on this device gputile has none for that dtype; convert both operands to f16";
  if (input == DTYPE_F32 && !mma->at.tf32)
    return "they have no true f32; give {tf32 = true}, or convert both operands to bf16, or both to f16";
  if (input == DTYPE_F64 && !l->target.f64_mma) return "this GPU's are no faster at f64";
  if (!dtype_is_float(input) && dtype_bytes(input) != 1)
    return "they take no integers but i8 and u8; convert the operands";
  if (input == DTYPE_BOOL) return "they take no bool; convert the operands to i8";
  if (log2_ceil(depth_of(mma)) < step_bits_of(mma))
    return input == DTYPE_F64 ? "the operands are under 8 elements long along K; make that side longer"
                              : "the operands are under 32 bytes long along K; make that side longer";
  if (outer_bits(mma, MMA_A) < MMA_ROW_BITS || outer_bits(mma, MMA_B) < MMA_COLUMN_BITS)
    return "the result has under 16 rows or 8 columns; use larger tiles";
  return NULL;
}

static const char *wgmma_obstacle(const Node *mma) {
  if (mma->type.shape.rank != 2)
    return "it has a batch axis; load tiles of two axes from one matrix, as in a[batch]:load(...)";
  if (outer_bits(mma, MMA_A) < WGMMA_ROW_BITS || outer_bits(mma, MMA_B) <= MMA_COLUMN_BITS)
    return "the result has under 64 rows or 16 columns; use larger tiles";
  return NULL;
}

MmaUnit best_unit(const Lowering *l, const Node *mma, const char **obstacle) {
  const char *ignored;
  if (!obstacle) obstacle = &ignored;
  if ((*obstacle = tensor_core_obstacle(l, mma))) return UNIT_FMA;
  if (input_of(mma) == DTYPE_F64) return UNIT_MMA_SYNC;
  return !l->target.wgmma || (*obstacle = wgmma_obstacle(mma)) ? UNIT_MMA_SYNC : UNIT_WGMMA;
}

static bool is_loaded(const Lowering *l, const Node *operand) {
  const Node *source = behind_transposes(operand);
  return source->op == OP_LOAD || (source->op == OP_GATHER && !async_copy_obstacle(l, source));
}

bool lies_across(const Lowering *l, const Node *mma, int operand) {
  const Node *tile = mma->operands[operand];
  return contiguous_position(l, tile) & axis_mask(&tile->type.shape, outer_axis(mma, operand));
}

// wgmma transposes only 16-bit elements.
bool suits_wgmma(const Lowering *l, const Node *mma, int operand) {
  return is_loaded(l, mma->operands[operand]) && (dtype_bytes(input_of(mma)) == 2 || !lies_across(l, mma, operand));
}

static Bearing search_bearing(const Node *tile, int *steps) {
  if (--*steps < 0 || tile->type.shape.rank != 2) return NO_SUMS;
  if (tile->op == OP_MMA) return AS_SUMS;
  if (tile->op == OP_PERMUTE) return -search_bearing(source_of(tile), steps);
  if (tile->op == OP_PARAMETER) return search_bearing(tile->region->yields.items[tile->at.index], steps);
  if (tile->op == OP_RESULT && (tile->owner->op == OP_FOR || tile->owner->op == OP_IF))
    return search_bearing(tile->owner->regions[0]->yields.items[tile->at.index + (tile->owner->op == OP_FOR)], steps);
  Bearing bearing = NO_SUMS;
  for (int i = 0; op_has(tile->op, ELEMENTWISE) && i < tile->operand_count && !bearing; i++)
    bearing = search_bearing(tile->operands[i], steps);
  return bearing;
}

Bearing bearing_of(const Node *tile) { return search_bearing(tile, &(int){64}); }

static void survey_region(const Lowering *l, Region *region, MmaSurvey *survey) {
  bool *from_mma = survey->from_mma;
  EACH_NODE (node, region) {
    bool derived = node->op == OP_MMA;
    for (int i = 0; i < node->operand_count; i++) derived |= from_mma[node->operands[i]->id];
    from_mma[node->id] = derived;
    for (int i = 0; i < node->results.count; i++) from_mma[node->results.items[i]->id] = derived || node->op == OP_IF;
    for (int i = 0; i < COUNT_OF(node->regions) && node->regions[i]; i++) survey_region(l, node->regions[i], survey);
    if (node->op != OP_MMA) continue;
    PUSH(l->arena, survey->mmas, node);
    survey->chained |= from_mma[node->operands[MMA_A]->id];
  }
}

MmaSurvey survey_mmas(const Lowering *l) {
  MmaSurvey survey = {.from_mma = NEW(l->arena, bool, l->kernel->node_count)};
  survey_region(l, l->kernel->body, &survey);
  return survey;
}

// ---- The pass

static Node *mma_like(Builder *b, const Node *mma, Node *x, Node *y, Node *acc) {
  return ir_node(b, OP_MMA, acc->type, &mma->at, OPERANDS(x, y, acc));
}

// Only `a` can come from registers. So where `b` must pass through them, compute the transpose.
static Node *put_computed_first(Builder *b, const Lowering *l, Node *mma) {
  if (!suits_wgmma(l, mma, MMA_A) || suits_wgmma(l, mma, MMA_B) || outer_bits(mma, MMA_B) < WGMMA_ROW_BITS) return mma;
  if (bearing_of(mma->operands[MMA_B]) == AS_SUMS) return mma; // transposed, it would go by shared memory all the same
  const int swap[] = {1, 0};
  Node *flipped[3];
  for (int i = 0; i < 3; i++) flipped[i] = ir_permute(b, mma->operands[i], swap);
  Node *rewritten = mma_like(b, mma, flipped[MMA_B], flipped[MMA_A], flipped[MMA_ACC]);
  ir_replace(mma, ir_permute(b, rewritten, swap));
  return rewritten;
}

// wgmma sums f8 products in about 14 bits, so each product starts from zero and is then added in true f32.
static Node *sum_exactly(Builder *b, Node *mma) {
  Node *acc = mma->operands[MMA_ACC];
  const Node *constant = ir_as_constant(acc);
  if (!is_f8(input_of(mma)) || (constant && constant->at.constant.f == 0)) return mma;
  Node *zero = ir_broadcast(b, ir_constant(b, DTYPE_F32, (Scalar){0}), &acc->type.shape);
  Node *rewritten = mma_like(b, mma, mma->operands[MMA_A], mma->operands[MMA_B], zero);
  ir_replace(mma, ir_binary(b, OP_ADD, acc, rewritten));
  return rewritten;
}

static void rewrite_for_wgmma(Node *node, void *context) {
  Lowering *l = context;
  if (node->op != OP_MMA || best_unit(l, node, NULL) != UNIT_WGMMA) return;
  Builder b = ir_before(l->kernel, node);
  node = put_computed_first(&b, l, node);
  b = ir_before(l->kernel, node);
  sum_exactly(&b, node);
}

void prepare_wgmma(Lowering *l) { ir_walk(l->kernel->body, rewrite_for_wgmma, l); }
