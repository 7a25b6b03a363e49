// Chooses for each mma its unit, and the layouts of its accumulator and of an operand that stays in registers.
#include "lower/mma.h"
#include "lower/passes.h"

enum { WIDEST_BITS = 8, COLUMN_STEP = 16 }; // of one wgmma

typedef struct Planner {
  Lowering *l;
  MmaSurvey survey;
  bool *feeds_mma; // by id: an operand of an mma is computed from the value
} Planner;

// Builds a layout by handing out a tile's position bits, each axis from its lowest, to registers and to threads.
typedef struct Dealer {
  const Shape *shape;
  int taken[3]; // by axis
} Dealer;

static int bits_left(const Dealer *d, int axis) { return axis < 0 ? 0 : axis_bits(d->shape, axis) - d->taken[axis]; }

static void deal(Dealer *d, Linear *to, int axis, int count) {
  for (; count > 0 && bits_left(d, axis); count--) linear_push(to, axis_bit(d->shape, axis, d->taken[axis]++));
}

// Square shares reuse the most of each operand.
static void deal_threads(Dealer *d, Layout *layout, int thread_bits, bool rows_only) {
  int columns = d->shape->rank - 1, rows = columns - 1, batch = rows - 1;
  while (layout->threads.count < thread_bits) {
    uint32_t unshared = ~linear_span(&layout->threads);
    bool taller = __builtin_popcount(axis_mask(d->shape, rows) & unshared) >=
                  __builtin_popcount(axis_mask(d->shape, columns) & unshared);
    bool by_rows = rows_only || !bits_left(d, columns) || (taller && bits_left(d, rows));
    int axis = bits_left(d, batch) ? batch : by_rows ? rows : columns;
    if (bits_left(d, axis))
      deal(d, &layout->threads, axis, 1);
    else
      linear_push(&layout->threads, 0);
  }
}

// What one warp holds of a 16 x 8 result: each lane has two neighbouring columns of two rows that are 8 apart, and four
// lanes make up a row.
static Layout deal_fragment(Dealer *d) {
  int columns = d->shape->rank - 1, rows = columns - 1;
  Layout layout = {0};
  deal(d, &layout.registers, columns, 1);
  deal(d, &layout.threads, columns, 2);
  deal(d, &layout.threads, rows, 3);
  deal(d, &layout.registers, rows, 1);
  return layout;
}

// Whether each trip of the loop, or each job if that is NULL, plainly computes the value anew.
static bool is_renewed(const Planner *p, const Node *value, const Node *loop, int *steps) {
  if (value->op == OP_BID) return !loop && value->at.axis < p->l->facts.grid_rank;
  if (--*steps < 0 || op_has(value->op, LEAF) || (loop && !ir_is_inside(value, loop))) return false;
  const Node *node = value->op == OP_RESULT ? value->owner : value;
  if (node->op == OP_PARAMETER || node->op == OP_MMA || node->op == OP_FOR) return true;
  bool chooses = node->op == OP_SELECT || node->op == OP_IF;
  for (int i = 0; i < (chooses ? 1 : node->operand_count); i++)
    if (is_renewed(p, node->operands[i], loop, steps)) return true;
  for (int arm = 0; chooses && arm < 2; arm++) {
    const Node *chosen =
        node->op == OP_IF ? node->regions[arm]->yields.items[value->at.index] : node->operands[SELECT_TRUE + arm];
    if (!is_renewed(p, chosen, loop, steps)) return false;
  }
  return chooses;
}

static void plan_wgmma(const Planner *p, const Node *mma, MmaPlan *plan) {
  // Warpgroups that have no rows of their own share out the columns. A narrow result is better computed twice than
  // traded, if it leads to another product.
  int narrowest_share_bits = p->feeds_mma[mma->id] ? 6 : 5;
  Dealer d = {.shape = &mma->type.shape};
  Layout *layout = &plan->sums;
  *layout = deal_fragment(&d);
  deal(&d, &layout->threads, 0, p->l->thread_bits - MMA_LANE_BITS);
  int column_bits = outer_bits(mma, MMA_B);
  while (layout->threads.count < p->l->thread_bits)
    linear_push(&layout->threads, column_bits > narrowest_share_bits ? axis_bit(d.shape, 1, --column_bits) : 0);
  plan->columns = min_int(1 << min_int(column_bits, WIDEST_BITS), round_up(d.shape->sides[1], COLUMN_STEP));
  // ptxas 13.0 may reuse the registers of an `a` that a later trip still needs, so such an `a` goes by shared memory.
  int steps = 256;
  // So do transposed sums, which must change threads in any case.
  plan->a_in_registers = !suits_wgmma(p->l, mma, MMA_A) && bearing_of(mma->operands[MMA_A]) != TRANSPOSED_SUMS &&
                         is_renewed(p, mma->operands[MMA_A], enclosing_loop(mma), &steps);
  if (dtype_bytes(input_of(mma)) != 2) plan->across[0] = plan->across[1] = false;
}

static void swap_images(uint32_t *x, uint32_t *y) {
  uint32_t image = *x;
  *x = *y, *y = image;
}

// ldmatrix has no f64, so each lane reads its own elements, and half a warp must cover the banks. The two bits of t, in
// lane 4 * g + t, stand for bits 0 and 2 along K, and the lower two of g for bits 0 and 2 across it. Whichever way an
// operand lies, the swizzle then gives each of the four a bit of the bank. Reads of 16 bytes would be fewer, but each
// of their registers would have to be moved to where the instruction wants it.
static void spread_over_banks(Layout *sums) {
  uint32_t *lanes = sums->threads.images;
  swap_images(&lanes[0], &lanes[1]);
  swap_images(&lanes[3], &lanes[4]);
}

static void plan_mma_sync(const Planner *p, const Node *mma, MmaPlan *plan) {
  Dealer d = {.shape = &mma->type.shape};
  // Without ldmatrix to transpose it, a lane reads a few neighbouring columns of `b`, one for each of as many
  // instructions. The next product would want them in their order.
  enum { NEIGHBOUR_BITS = 2 };
  Linear neighbours = {0};
  if (!p->l->target.ldmatrix && plan->across[MMA_B] && !(p->survey.chained && p->feeds_mma[mma->id]))
    deal(&d, &neighbours, outer_axis(mma, MMA_B), min_int(NEIGHBOUR_BITS, outer_bits(mma, MMA_B) - MMA_COLUMN_BITS));
  plan->sums = deal_fragment(&d);
  for (int bit = 0; bit < neighbours.count; bit++) linear_push(&plan->sums.registers, neighbours.images[bit]);
  // The lanes of f64 sums do not suit the next product.
  plan->a_in_registers = p->survey.from_mma[mma->operands[MMA_A]->id] && input_of(mma) != DTYPE_F64;
  if (!p->survey.chained && !neighbours.count)
    deal(&d, &plan->sums.registers, outer_axis(mma, MMA_B), bits_left(&d, outer_axis(mma, MMA_B)) > 1);
  deal_threads(&d, &plan->sums, p->l->thread_bits, p->survey.chained);
  if (input_of(mma) == DTYPE_F64) spread_over_banks(&plan->sums);
}

// A thread reads each operand in vectors: across K those hold neighbouring results, and along K neighbouring lanes
// take neighbouring rows, which the swizzle keeps in different banks.
static void plan_fma(const Planner *p, const Node *mma, MmaPlan *plan) {
  Dealer d = {.shape = &mma->type.shape};
  Layout *layout = &plan->sums;
  int vector_bits = min_int(2, most_vector_bits(input_of(mma)));
  for (int operand = 1; operand >= 0; operand--) {
    int spare = position_bits(d.shape) - p->l->thread_bits - layout->registers.count;
    if (plan->across[operand]) deal(&d, &layout->registers, outer_axis(mma, operand), min_int(vector_bits, spare));
    deal(&d, &layout->threads, outer_axis(mma, operand), 2 + operand);
  }
  deal_threads(&d, layout, p->l->thread_bits, false);
}

// wgmma takes one or two warpgroups, whose registers must hold all the sums.
static const char *warpgroup_obstacle(const Lowering *l, const Node *mma) {
  enum { MOST_SUMS = 192 };
  if (l->thread_bits < WARPGROUP_BITS || l->thread_bits > WARPGROUP_BITS + 1)
    return "the block does not have 4 or 8 warps; leave out warps=, or use smaller tiles";
  // The columns of padding take no registers where each warp has rows of its own, and one instruction spans them.
  int rows = outer_bits(mma, MMA_A), columns = outer_bits(mma, MMA_B);
  bool trimmed = rows >= l->thread_bits - MMA_LANE_BITS + MMA_ROW_BITS && columns <= WIDEST_BITS;
  if ((trimmed ? round_up(mma->type.shape.sides[1], COLUMN_STEP) : 1 << columns) << rows > MOST_SUMS << l->thread_bits)
    return l->thread_bits == WARPGROUP_BITS
               ? "each thread would hold over 192 sums; use a smaller tile, or 8 warps"
               : "each thread would hold over 192 sums; use a tile no larger than 128 x 256 or 256 x 192";
  return NULL;
}

static void plan_mma(const Planner *p, Node *mma) {
  Lowering *l = p->l;
  TileNotes *notes = note_tile(l, mma);
  MmaPlan *plan = notes->mma = NEW(l->arena, MmaPlan, 1);
  plan->unit = best_unit(l, mma, &notes->obstacle);
  if (plan->unit == UNIT_WGMMA && (notes->obstacle = warpgroup_obstacle(l, mma))) plan->unit = UNIT_MMA_SYNC;
  for (int operand = MMA_A; operand <= MMA_B; operand++) plan->across[operand] = lies_across(l, mma, operand);
  (plan->unit == UNIT_WGMMA ? plan_wgmma : plan->unit == UNIT_MMA_SYNC ? plan_mma_sync : plan_fma)(p, mma, plan);
  layout_complete(&plan->sums, &mma->type.shape);
  if (plan->a_in_registers) plan->a = fragment_layout(mma, MMA_A);
}

static void mark_feeders(bool *feeds, const Node *value, int depth) {
  if (feeds[value->id] || !depth || !is_tile(value)) return;
  feeds[value->id] = true;
  const Node *owner = value->owner;
  if (owner && (owner->op == OP_FOR || owner->op == OP_IF)) {
    int yield = value->at.index + (value->op == OP_RESULT && owner->op == OP_FOR);
    for (int arm = 0; arm < COUNT_OF(owner->regions) && owner->regions[arm]; arm++)
      mark_feeders(feeds, owner->regions[arm]->yields.items[yield], depth - 1);
  }
  const Node *node = owner ? owner : value;
  for (int i = 0; i < node->operand_count; i++) mark_feeders(feeds, node->operands[i], depth - 1);
}

void plan_mmas(Lowering *l) {
  enum { LIGHT_SUM_BYTES = 64 * 4, DEEPEST = 256 };
  Planner p = {l, survey_mmas(l), NEW(l->arena, bool, l->kernel->node_count)};
  for (int i = 0; i < p.survey.mmas.count; i++)
    for (int operand = MMA_A; operand <= MMA_B; operand++)
      mark_feeders(p.feeds_mma, p.survey.mmas.items[i]->operands[operand], DEEPEST);
  int sum_bytes = 0;
  l->light_mmas = !p.survey.chained;
  for (int i = 0; i < p.survey.mmas.count; i++) {
    Node *mma = p.survey.mmas.items[i];
    plan_mma(&p, mma);
    sum_bytes += dtype_bytes(mma->type.dtype) << mma->tile_notes->mma->sums.registers.count;
    l->light_mmas &= mma->tile_notes->mma->unit != UNIT_WGMMA && sum_bytes <= LIGHT_SUM_BYTES;
  }
}

Linear operand_positions(const Node *mma, int operand) {
  int axes[] = {0, 1, 2};
  axes[k_axis(mma, operand)] = -1;
  return position_map(&mma->type.shape, &mma->operands[operand]->type.shape, axes);
}

// Registers: the elements of a word, the rest of one instruction's operand, the other instructions of one step along
// K, and last the steps. The rows and columns are those of the sums. Any order of K will do that both operands share.
Layout fragment_layout(const Node *mma, int operand) {
  const Layout *sums = &mma->tile_notes->mma->sums;
  Linear positions = operand_positions(mma, operand);
  Dealer d = {.shape = &mma->operands[operand]->type.shape};
  int k = k_axis(mma, operand);
  const uint32_t *lanes = sums->threads.images, *registers = sums->registers.images;
  const uint32_t outer[2][3] = {{lanes[2], lanes[3], lanes[4]}, {registers[0], lanes[0], lanes[1]}};
  Layout layout = {0};
  deal(&d, &layout.registers, k, word_bits_of(mma));
  if (operand == MMA_A) linear_push(&layout.registers, linear_apply(&positions, registers[1]));
  deal(&d, &layout.threads, k, 2);
  deal(&d, &layout.registers, k, 1);
  if (input_of(mma) == DTYPE_F64) // as spread_over_banks says
    swap_images(&layout.threads.images[1], &layout.registers.images[layout.registers.count - 1]);
  for (int bit = 0; bit < 3; bit++) linear_push(&layout.threads, linear_apply(&positions, outer[operand][bit]));
  for (int bit = MMA_LANE_BITS; bit < sums->threads.count; bit++)
    linear_push(&layout.threads, linear_apply(&positions, sums->threads.images[bit]));
  for (int bit = 2; bit < sums->registers.count; bit++) {
    uint32_t position = linear_apply(&positions, sums->registers.images[bit]);
    if (position) linear_push(&layout.registers, position);
  }
  deal(&d, &layout.registers, k, MAX_BITS);
  return layout;
}
