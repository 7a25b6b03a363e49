// Reductions and scans, one position bit at a time. The two elements that differ in a bit are in two registers, in two
// lanes or in two warps; warps first trade them into registers.
#include "lower/distribute/distribute.h"

// The tiles that are combined together. Their layout lacks the bits that have been combined.
typedef struct Tuple {
  Node **parts;
  Layout layout;
} Tuple;

typedef struct Combiner {
  Distributor *d;
  const Node *node;
  int count;
  Node **values; // for the nodes of the region, by id from `first_id`
  int first_id;
} Combiner;

static Tuple new_tuple(const Combiner *c, const Layout *layout) {
  return (Tuple){NEW(c->d->l->arena, Node *, c->count), *layout};
}

static Combiner start(Distributor *d, const Node *node, Tuple *operands) {
  int first = INT32_MAX, last = 0;
  const Region *region = node->regions[0];
  for (int i = 0; i < region->parameters.count; i++)
    first = min_int(first, region->parameters.items[i]->id), last = max_int(last, region->parameters.items[i]->id);
  EACH_NODE (inner, region) first = min_int(first, inner->id), last = max_int(last, inner->id);
  Combiner c = {d, node, node->results.count, NEW(d->l->arena, Node *, last - first + 1), first};
  *operands = new_tuple(&c, layout_of(node));
  for (int i = 0; i < c.count; i++) operands->parts[i] = registers_in(d, node->operands[i], &operands->layout);
  return c;
}

static Node *value_of(const Combiner *c, const Node *value, int registers) {
  if (ir_is_inside(value, c->node)) return c->values[value->id - c->first_id];
  return repeated(c->d, registers_in(c->d, value, NULL), registers);
}

static Tuple combine(const Combiner *c, Tuple a, Tuple b) {
  const Region *region = c->node->regions[0];
  int registers = 1 << a.layout.registers.count;
  for (int i = 0; i < 2 * c->count; i++)
    c->values[region->parameters.items[i]->id - c->first_id] = i < c->count ? a.parts[i] : b.parts[i - c->count];
  EACH_NODE (node, region) {
    Node *operands[3];
    for (int i = 0; i < node->operand_count; i++) operands[i] = value_of(c, node->operands[i], registers);
    c->values[node->id - c->first_id] = ir_node(c->d->b, node->op, register_type(node->type.dtype, registers),
                                                &node->at, node->operand_count, operands);
  }
  Tuple combined = new_tuple(c, &a.layout);
  for (int i = 0; i < c->count; i++) combined.parts[i] = value_of(c, region->yields.items[i], registers);
  return combined;
}

static Tuple gather_from_warps(const Combiner *c, Tuple x, uint32_t positions) {
  Tuple gathered = new_tuple(c, &x.layout);
  for (int bit = c->d->l->target.lane_bits; bit < x.layout.threads.count; bit++) {
    uint32_t *position = &gathered.layout.threads.images[bit];
    if (*position & positions) linear_push(&gathered.layout.registers, *position), *position = 0;
  }
  for (int i = 0; i < c->count; i++) gathered.parts[i] = convert_layout(c->d, x.parts[i], &x.layout, &gathered.layout);
  return gathered;
}

// The elements in which `position`, a register's or a lane's, is 0 and those in which it is 1. Where the order does not
// matter, a lane takes its own and the other, for one shuffle.
static void split(const Combiner *c, Tuple x, uint32_t position, bool ordered, Tuple *halves) {
  Distributor *d = c->d;
  int bit = linear_find(&x.layout.registers, position), lane = linear_find(&x.layout.threads, position);
  Layout layout = {linear_without(&x.layout.registers, bit), x.layout.threads};
  Linear picks = linear_locate(&x.layout.registers, &layout.registers);
  if (lane >= 0) layout.threads.images[lane] = 0;
  for (int half = 0; half < 2; half++) {
    halves[half] = new_tuple(c, &layout);
    for (int i = 0; i < c->count; i++) {
      Node *part = x.parts[i];
      if (bit >= 0) {
        part = pick(d, part, &picks, (uint32_t)half << bit);
      } else if (ordered) {
        Node *from =
            with(&d->top, OP_OR, with(&d->top, OP_AND, d->thread, (target_lanes(&d->l->target) - 1) ^ 1 << lane),
                 half << lane);
        part = ir_node(d->b, OP_SHUFFLE, part->type, NULL, OPERANDS(part, from));
      } else if (half) {
        part = trade(d, part, lane);
      }
      halves[half].parts[i] = part;
    }
  }
}

// As `split` for a lane's bit, where both lanes would compute the same results. Each takes half of them, so from here
// on that bit stands for what the last register bit did.
static void share_out(const Combiner *c, Tuple x, uint32_t position, bool ordered, Tuple *halves) {
  Distributor *d = c->d;
  int bit = x.layout.registers.count - 1, lane = linear_find(&x.layout.threads, position);
  Layout layout = {linear_without(&x.layout.registers, bit), x.layout.threads};
  layout.threads.images[lane] = x.layout.registers.images[bit];
  Linear picks = linear_identity(bit);
  Node *is_low = is_low_lane(d, lane);
  for (int half = 0; half < 2; half++) halves[half] = new_tuple(c, &layout);
  for (int i = 0; i < c->count; i++) {
    Node *low = pick(d, x.parts[i], &picks, 0), *high = pick(d, x.parts[i], &picks, 1U << bit);
    Node *got = trade(d, ir_select(d->b, is_low, high, low), lane);
    halves[0].parts[i] = ir_select(d->b, is_low, low, ordered ? got : high);
    halves[1].parts[i] = ordered ? ir_select(d->b, is_low, got, high) : got;
  }
}

// Gives every lane the registers for `wanted`, some of which were shared out.
static Node *collect(Distributor *d, Node *x, const Layout *held, const Linear *wanted) {
  Linear lanes = linear_locate(&held->threads, wanted);
  x = reorder(d, x, &held->registers, wanted);
  if (!linear_span(&lanes)) return x;
  Node *first = with(&d->top, OP_AND, d->thread, (target_lanes(&d->l->target) - 1) & ~linear_span(&lanes));
  Node *from = ir_binary(&d->top, OP_ADD, first, over_registers(d, &lanes));
  return ir_node(d->b, OP_SHUFFLE, x->type, NULL, OPERANDS(x, from));
}

void distribute_reduce(Distributor *d, const Node *reduce, Node **results) {
  Tuple x, halves[2];
  Combiner c = start(d, reduce, &x);
  uint32_t positions = 0;
  for (int axis = 0; axis < work_shape(reduce)->rank; axis++)
    if (reduce->at.axis_mask >> axis & 1) positions |= axis_mask(work_shape(reduce), axis);
  // All the copies of a result must have the same bits, which a user's function may not give with its operands swapped.
  bool ordered = !op_has(ir_combiner(reduce) == OP_COUNT ? OP_SUB : ir_combiner(reduce), COMMUTES);
  Linear lanes = x.layout.threads, kept = {0};
  lanes.count = d->l->target.lane_bits;
  for (int bit = 0; bit < x.layout.registers.count; bit++)
    if (!(x.layout.registers.images[bit] & positions)) linear_push(&kept, x.layout.registers.images[bit]);
  // Sharing out costs selects, and a shuffle for each result at the end.
  enum { FEWEST_KEPT_BITS = 2, FEWEST_STEPS = 3 };
  bool shares = kept.count >= FEWEST_KEPT_BITS && __builtin_popcount(positions & linear_span(&lanes)) >= FEWEST_STEPS;
  while (positions) {
    uint32_t in_registers = positions & linear_span(&x.layout.registers);
    uint32_t near = in_registers ? in_registers : positions & linear_span(&lanes);
    if (near) {
      (shares && !in_registers && x.layout.registers.count ? share_out : split)(&c, x, near & -near, ordered, halves);
      x = combine(&c, halves[0], halves[1]);
      positions ^= near & -near;
    } else {
      x = gather_from_warps(&c, x, positions);
    }
  }
  for (int i = 0; i < c.count; i++) results[i] = collect(d, x.parts[i], &x.layout, &kept);
}

// For each element of x, the combination of all that come before it along `positions`.
static Tuple scan_before(const Combiner *c, Tuple x, uint32_t positions) {
  Distributor *d = c->d;
  Tuple before = new_tuple(c, &x.layout), halves[2];
  if (!positions) {
    for (int i = 0; i < c->count; i++)
      before.parts[i] = value_of(c, c->node->operands[c->count + i], 1 << x.layout.registers.count);
    return before;
  }
  uint32_t position = positions & -positions;
  bool reverse = c->node->at.reverse;
  int lane = linear_find(&x.layout.threads, position), registers = x.layout.registers.count;
  bool shares = lane >= 0 && lane < d->l->target.lane_bits && registers;
  (shares ? share_out : split)(c, gather_from_warps(c, x, position), position, true, halves);
  Tuple results[2];
  results[reverse] = scan_before(c, combine(c, halves[reverse], halves[!reverse]), positions ^ position);
  results[!reverse] = combine(c, results[reverse], halves[reverse]);
  // An element takes the first of two results or the second: those for its bit, or else its lane's own and the other's.
  Linear bits = {.count = MAX_BITS};
  bits.images[log2_ceil(position)] = 1;
  if (shares) bits.images[log2_ceil(x.layout.registers.images[registers - 1])] = 1;
  Node *takes_second = with(d->b, OP_EQ, over_layout(d, &x.layout, &bits), 1);
  for (int i = 0; i < c->count; i++) {
    Node *first = results[0].parts[i], *second = results[1].parts[i];
    if (shares) {
      Node *got = trade(d, ir_select(d->b, is_low_lane(d, lane), second, first), lane);
      first = ir_select(d->b, is_low_lane(d, lane), first, second), second = got;
    }
    const Linear *held = &results[0].layout.registers;
    Node *chosen = ir_select(d->b, takes_second, reorder(d, second, held, &x.layout.registers),
                             reorder(d, first, held, &x.layout.registers));
    before.parts[i] = repeated(d, chosen, 1 << registers);
  }
  return before;
}

void distribute_scan(Distributor *d, const Node *scan, Node **results) {
  Tuple x;
  Combiner c = start(d, scan, &x);
  x = combine(&c, scan_before(&c, x, axis_mask(work_shape(scan), scan->at.axis)), x);
  for (int i = 0; i < c.count; i++) results[i] = x.parts[i];
}
