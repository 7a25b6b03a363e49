// Rewrites a kernel of tiles as the program of one thread: the walk, control flow, and the conversions between layouts.
// The other files of this folder rewrite the other operations.
#include "lower/distribute/distribute.h"

#include "ir/fold.h"
#include "lower/passes.h"

Builder visit_home(Distributor *d, const Held *held) {
  Builder outer = *d->b;
  d->b->region = held->region;
  d->b->before = held->last ? held->last->next : held->region->first;
  return outer;
}

void leave_home(Distributor *d, Held *held, Builder outer) {
  held->last = d->b->before ? d->b->before->previous : held->region->last;
  *d->b = outer;
}

static void hold(Distributor *d, const Node *value, Node *registers) {
  Held *held = &d->held[value->id];
  held->region = d->b->region;
  held->last = d->b->region->last;
  if (!registers) return;
  PUSH(d->l->arena, held->versions, (Version){value->tile_notes->layout, registers});
  if (!registers->name && registers->region) registers->name = value->name;
}

static const Layout SCALAR = {0};

// The scalar extent, if the node is as ir_outside makes it. Its access has the same test, and they can share it.
static const Node *extent_tested(const Node *node) {
  if (node->op != OP_OR || node->operands[0]->op != OP_LT || node->operands[1]->op != OP_LE) return NULL;
  Node *const *below = node->operands[0]->operands, *const *above = node->operands[1]->operands;
  if (below[0] != above[1] || below[0]->type.dtype != DTYPE_I64 || !ir_is_integer(below[1], 0)) return NULL;
  const Node *extent = above[0]->op == OP_BROADCAST ? source_of(above[0]) : NULL;
  return extent && !is_tile(extent) && extent->range.low >= 0 ? extent : NULL;
}

Node *compute_in_layout(Distributor *d, const Node *node, const Layout *layout) {
  int count = 1 << layout->registers.count;
  if (node->op == OP_IOTA) {
    Linear coordinate = axis_coordinate(&node->type.shape, node->at.axis);
    return repeated(d, over_layout(d, layout, &coordinate), count);
  }
  if (is_rearrangement(node)) {
    Linear sources = source_positions(node), wanted = linear_compose(&sources, &layout->registers);
    Layout source = layout_map(layout, &sources);
    return reorder(d, registers_in(d, source_of(node), &source), &source.registers, &wanted);
  }
  if (extent_tested(node)) {
    Node *index = as_i64(d->b, registers_in(d, node->operands[0]->operands[0], layout));
    return repeated(d, ir_unary(d->b, OP_NOT, is_within(d->b, index, scalar_of(d, extent_tested(node)))), count);
  }
  Node *operands[3] = {0};
  for (int i = 0; i < node->operand_count; i++) operands[i] = registers_in(d, node->operands[i], layout);
  // By way of f32, where `packed` can round two at once. What f32 does not hold overflows f16 in any case.
  if (node->op == OP_CONVERT && is_half(node->type.dtype) && dtype_is_integer(operands[0]->type.dtype) &&
      (node->type.dtype == DTYPE_F16 || range_is_exact_in(operands[0], DTYPE_F32)))
    operands[0] = ir_node(d->b, OP_CONVERT, register_type(DTYPE_F32, count), NULL, 1, operands);
  return ir_node(d->b, node->op, register_type(node->type.dtype, count), &node->at, node->operand_count, operands);
}

Node *registers_in(Distributor *d, const Node *value, const Layout *layout) {
  if (op_has(value->op, LEAF)) return (Node *)value;
  Held *held = &d->held[value->id];
  if (!is_tile(value)) return held->versions.items[0].registers;
  if (d->is_producer) return producer_registers(d, value, layout);
  if (value->tile_notes->cost || is_rearrangement(value)) return compute_in_layout(d, value, layout);
  for (int i = 0; i < held->versions.count; i++)
    if (layout_equal(&held->versions.items[i].layout, layout)) return held->versions.items[i].registers;

  Builder outer = visit_home(d, held);
  Node *registers = held->staged.base ? read_shared(d, &held->staged, layout, value->type.dtype)
                                      : convert_layout(d, held->versions.items[0].registers, layout_of(value), layout);
  leave_home(d, held, outer);
  PUSH(d->l->arena, held->versions, (Version){*layout, registers});
  return registers;
}

Node *scalar_of(Distributor *d, const Node *value) {
  return ir_astype(d->b, registers_in(d, value, &SCALAR), value->type.dtype);
}

const Node *origin_of(const Node *value, Linear *positions) {
  *positions = linear_identity(position_bits(&value->type.shape));
  for (; (value->op == OP_RESHAPE || value->op == OP_PERMUTE) && is_tile(source_of(value)); value = source_of(value)) {
    Linear sources = source_positions(value);
    *positions = linear_compose(&sources, positions);
  }
  return value;
}

static void distribute_region(Distributor *d, const Region *region);

// The yields take the layouts of the owner's results; a loop's first yield has no result.
static Region *distribute_arm(Distributor *d, const Region *region, Region *into) {
  Builder outer = *d->b;
  d->b->region = into;
  for (int i = 0; i < region->parameters.count; i++) hold(d, region->parameters.items[i], into->parameters.items[i]);
  distribute_region(d, region);
  const Nodes *results = &region->owner->results;
  for (int i = 0, skipped = region->yields.count - results->count; i < region->yields.count; i++) {
    const Layout *layout = i < skipped ? &SCALAR : &results->items[i - skipped]->tile_notes->layout;
    yield(d->b, registers_in(d, region->yields.items[i], layout));
  }
  *d->b = outer;
  return into;
}

static Node *distribute_if(Distributor *d, const Node *node) {
  Node *condition = scalar_of(d, node->operands[IF_CONDITION]);
  Region *then = distribute_arm(d, node->regions[0], ir_region(d->b));
  return ir_if(d->b, condition, then, distribute_arm(d, node->regions[1], ir_region(d->b)));
}

static Node *distribute_for(Distributor *d, const Node *node) {
  Node *count = scalar_of(d, node->operands[FOR_COUNT]), **first = NEW(d->l->arena, Node *, node->results.count);
  Region *body = ir_region(d->b);
  ir_counter(d->b, body, count);
  for (int i = 0; i < node->results.count; i++) {
    first[i] = registers_in(d, node->operands[FOR_CARRIED + i], &node->results.items[i]->tile_notes->layout);
    ir_parameter(d->b, body, first[i]->type)->name = node->regions[0]->parameters.items[FOR_CARRIED + i]->name;
  }
  Node *loop = ir_for(d->b, count, first, distribute_arm(d, node->regions[0], body));
  // Unrolled, loops of products take twice as long to compile for no gain.
  note_thread(d->l, loop)->unroll = contains(node, OP_MMA) ? 1 : node->tile_notes->unroll;
  return loop;
}

// The sums of a loop that was split. Vectors that hold only padding are not sent, so they may take no registers.
static Node *join(Distributor *d, const Node *sums, Node *registers) {
  enum { LAST_BIT = 63 };
  const Shape *shape = &sums->type.shape;
  int length = VECTOR_BYTES / dtype_bytes(sums->type.dtype);
  Join join = {0};
  for (int vector = 0; vector * length < count_of(registers); vector++) {
    uint32_t first = linear_apply(&layout_of(sums)->registers, (uint32_t)(vector * length));
    bool real = true;
    for (int axis = 0; axis < shape->rank; axis++) {
      Linear coordinate = axis_coordinate(shape, axis);
      real &= (int)linear_apply(&coordinate, first) < shape->sides[axis];
    }
    if (!real && vector < LAST_BIT) continue;
    join.vectors |= (uint64_t)1 << min_int(vector, LAST_BIT);
    join.bytes += VECTOR_BYTES * target_lanes(&d->l->target);
  }
  PUSH(d->l->arena, d->l->joins, join);
  return ir_node(d->b, OP_JOIN, registers->type, &(Attributes){.index = d->l->joins.count - 1}, OPERANDS(registers));
}

static void distribute_node(Distributor *d, const Node *node) {
  const TileNotes *decided = node->tile_notes;
  Node *registers = NULL, *loop, **results = NEW(d->l->arena, Node *, node->results.count);
  switch (node->op) {
  case OP_VIEW: return;
  case OP_LOAD:
  case OP_GATHER:
    if (decided->staging == STAGING_TMA)
      d->held[node->id].staged = distribute_tma_load(d, node);
    else if (decided->staging)
      d->held[node->id].staged = (decided->ring ? distribute_ring_gather : distribute_copy)(d, node);
    else
      registers = node->op == OP_LOAD ? distribute_load(d, node) : distribute_indexed(d, node, &decided->layout);
    break;
  case OP_STORE: (suits_tma_store(d, node) ? distribute_tma_store : distribute_store)(d, node); break;
  case OP_SCATTER: distribute_indexed(d, node, &decided->layout); break;
  case OP_ATOMIC: registers = distribute_atomic(d, node); break;
  case OP_PRINT:
  case OP_TRAP: distribute_report(d, node); break;
  case OP_CHECK: distribute_check(d, node); break;
  case OP_TAKE: registers = distribute_take(d, node); break;
  case OP_MMA: registers = distribute_mma(d, node); break;
  case OP_REDUCE: distribute_reduce(d, node, results); break;
  case OP_SCAN: distribute_scan(d, node, results); break;
  case OP_IF: results = distribute_if(d, node)->results.items; break;
  case OP_FOR:
    loop = distribute_for(d, node);
    for (int i = 0; i < node->results.count; i++)
      results[i] = decided->is_split ? join(d, node->results.items[i], loop->results.items[i]) : loop->results.items[i];
    break;
  case OP_PART: registers = split_part(d->l, d->b); break;
  default:
    if (!is_tile(node) || !(decided->cost || is_rearrangement(node)))
      registers = compute_in_layout(d, node, &decided->layout);
  }
  hold(d, node, registers);
  for (int i = 0; i < node->results.count; i++) hold(d, node->results.items[i], results[i]);
}

static void distribute_region(Distributor *d, const Region *region) {
  EACH_NODE (node, region) {
    d->b->where = node->where;
    distribute_node(d, node);
  }
}

void distribute(Lowering *l) {
  Kernel *kernel = l->kernel;
  ir_count_uses(kernel);
  Builder b = {.kernel = kernel};
  b = new_region(&b);
  Distributor d = {l, &b, new_region(&b), .held = NEW(l->arena, Held, kernel->node_count)};
  Type i32 = {.dtype = DTYPE_I32};
  d.thread = ir_node(&d.top, OP_THREAD, i32, NULL, 0, NULL);
  d.warp_thread = ir_node(&d.top, OP_SHUFFLE, i32, NULL, OPERANDS(d.thread, small_constant(&b, 0)));
  d.thread->range = d.warp_thread->range = (Range){0, (1 << l->thread_bits) - 1, 0};
  d.stores = ir_bool(&b, true);
  if (l->plan.split > 1) {
    Node *owner = with(&d.top, OP_MOD, with(&d.top, OP_SHR, d.warp_thread, l->target.lane_bits), l->plan.split);
    d.stores = ir_binary(&d.top, OP_EQ, owner, split_part(l, &d.top));
  }
  distribute_region(&d, kernel->body);
  EACH_NODE_BACKWARDS (node, d.top.region) ir_move(node, b.region, b.region->first);
  l->tile_body = kernel->body;
  kernel->body = b.region;
}
