// Chooses the loads that go straight to shared memory, ahead of their use: the operands of mmas, the other loads in the
// loops around them, and those of any loop if the launch asks for stages. Where there is TMA a producer warp fetches
// them through rings, if it can tell by itself what to fetch; else the threads start asynchronous copies.
#include "lower/access.h"
#include "lower/loops.h"
#include "lower/mma.h"
#include "lower/passes.h"

enum { SMALLEST_SIDE_COPY = 2048, MOST_COPY_STAGES = 3 };

// What a value depends on: bit i for the block's id along axis i, and this for what the producer, one thread with no
// tiles, cannot compute.
enum { HIDDEN = 1 << GRID_RANK };

typedef struct Stager {
  Lowering *l;
  uint8_t *sources; // by node
  bool *operand, *around_mma;
  const Node **sole_reader; // by load: the mma whose b it is, if nothing else uses it
  bool changed, has_mma, rings_in_loops;
  bool only_accumulates; // every mma is a wgmma, and none feeds another
} Stager;

static unsigned sources_of(const Stager *s, const Node *value) {
  return value->op == OP_BID ? 1U << value->at.axis : s->sources[value->id];
}

static void add_sources(Stager *s, const Node *node, unsigned sources) {
  s->changed |= (sources & ~s->sources[node->id]) != 0;
  s->sources[node->id] |= (uint8_t)sources;
}

static unsigned sources_of_operands(const Stager *s, const Node *node) {
  unsigned sources = 0;
  for (int i = 0; i < node->operand_count; i++) sources |= sources_of(s, node->operands[i]);
  return sources;
}

// What decides how often the regions of an IF or FOR run.
static unsigned sources_of_control(const Stager *s, const Node *owner) {
  if (owner->op == OP_IF) return sources_of(s, owner->operands[IF_CONDITION]);
  return sources_of(s, owner->operands[FOR_COUNT]) | sources_of(s, owner->regions[0]->yields.items[FOR_GOES_ON]);
}

// What decides how often a node runs.
static unsigned sources_of_place(const Stager *s, const Node *node) {
  unsigned sources = 0;
  for (const Node *owner = node->region->owner; owner; owner = owner->region->owner)
    sources |= sources_of_control(s, owner);
  return sources;
}

static void survey_node(Node *node, void *context) {
  Stager *s = context;
  bool hidden =
      is_tile(node) || node->op == OP_ATOMIC || (op_has(node->op, READS) && !is_read_only(s->l, access_array(node)));
  unsigned sources = sources_of_operands(s, node) | (hidden ? HIDDEN : 0);
  add_sources(s, node, sources);
  for (int i = 0; i < node->results.count; i++) {
    const Region *region = node->regions[0];
    if (node->op == OP_IF) {
      sources = sources_of_control(s, node) | sources_of(s, region->yields.items[i]) |
                sources_of(s, node->regions[1]->yields.items[i]);
    } else if (node->op == OP_FOR) {
      sources = sources_of_control(s, node) | sources_of(s, node->operands[FOR_CARRIED + i]) |
                sources_of(s, region->yields.items[FOR_CARRIED + i]);
      add_sources(s, region->parameters.items[FOR_CARRIED + i], sources);
    }
    add_sources(s, node->results.items[i], sources);
  }

  if (node->op != OP_MMA) return;
  s->has_mma = true;
  for (const Node *loop = enclosing_loop(node); loop; loop = enclosing_loop(loop)) s->around_mma[loop->id] = true;
  for (int i = 0; i < 2; i++) s->operand[behind_transposes(node->operands[i])->id] = true;
  const Node *b = node->operands[MMA_B];
  if (b->op == OP_PERMUTE && b->uses == 1) b = source_of(b);
  if (b->op == OP_LOAD && b->uses == 1) s->sole_reader[b->id] = node;
}

static const char *tma_load_obstacle(const Stager *s, const Node *load) {
  if (load->op != OP_LOAD) return "it is a gather; load tiles where the indices allow it";
  const char *unmappable = tensor_map_obstacle(s->l, load);
  if (unmappable) return unmappable;
  if (load->tile_notes->zero_padding)
    return arena_format(s->l->arena, "its side along K is no multiple of %d bytes; round that side up",
                        step_bytes(load->type.dtype));
  if (s->l->thread_bits > WARPGROUP_BITS + 1) return "the block has over 8 warps; use smaller tiles, or fewer warps=";
  if ((sources_of_operands(s, load) | sources_of_place(s, load)) & HIDDEN)
    return "where or whether it loads depends on a tile, an atomic or an array that the kernel writes; "
           "compute that from scalars";
  return s->l->budget.rings ? NULL : OUT_OF_ROOM;
}

// The axes of the cluster along which all blocks load the same tiles. The blocks wait for each other at each of these,
// so they must all meet them in the same order.
static unsigned shared_axes(const Stager *s, const Node *load) {
  enum { SWIZZLED_ROWS = 8 }; // each block's part is a whole number of these
  unsigned clustered = 0;
  for (int axis = 0; axis < CLUSTER_RANK; axis++) clustered |= (unsigned)(wanted_cluster(s->l, axis) > 1) << axis;
  if (load->type.shape.rank != 2 || sources_of_place(s, load) & clustered) return 0;
  unsigned axes = clustered & ~sources_of_operands(s, load);
  int parts = 1, rows = load->type.shape.sides[1 - access_inner_axis(s->l, load)];
  for (int axis = 0; axis < CLUSTER_RANK; axis++) parts *= axes >> axis & 1 ? wanted_cluster(s->l, axis) : 1;
  return rows % (SWIZZLED_ROWS * parts) ? 0 : axes;
}

// A cluster keeps only the axes along which some load is shared. A block's rank counts along the first fastest.
static void form_clusters(Lowering *l) {
  int *cluster = l->plan.cluster;
  for (int i = 0; i < l->rings.count; i++)
    for (int axis = 0; axis < CLUSTER_RANK; axis++)
      if (l->rings.items[i]->shared_axes >> axis & 1) cluster[axis] = wanted_cluster(l, axis);
  for (int i = 0; i < l->rings.count; i++) {
    Ring *ring = l->rings.items[i];
    ring->sharers = (ring->shared_axes & 1 ? cluster[0] : 1) * (ring->shared_axes & 2 ? cluster[1] : 1);
    ring->rank_step = ring->shared_axes == 2 ? cluster[0] : 1;
  }
}

// A slot holds a tile whose sides are rounded up to powers of two, unless only wgmma reads it, and leaves the padding
// out.
static int slot_bytes(const Stager *s, const Node *load) {
  const Shape *shape = &load->type.shape;
  int whole = dtype_bytes(load->type.dtype) << position_bits(shape);
  const Node *mma = s->sole_reader[load->id];
  if (!mma || shape->rank != 2) return whole;
  const MmaPlan *plan = mma->tile_notes->mma;
  bool one_instruction = plan->unit == UNIT_WGMMA && plan->columns >= mma->type.shape.sides[1];
  if (!one_instruction || !suits_wgmma(s->l, mma, MMA_B) || !is_power_of_two(depth_of(mma))) return whole;
  int inner = access_inner_axis(s->l, load);
  Swizzle swizzle = swizzle_for_operand(shape, load->type.dtype, inner);
  if (plan->across[MMA_B])
    return divide_up(plan->columns * dtype_bytes(load->type.dtype), swizzle.width) * swizzle.panel;
  return whole - swizzle.panel + plan->columns * swizzle.width; // only the last panel can end early
}

static void add_ring(Stager *s, Node *load) {
  Lowering *l = s->l;
  bool in_loop = enclosing_loop(load), by_copies = load->op == OP_GATHER;
  Ring *ring = load->tile_notes->ring = NEW(l->arena, Ring, 1);
  *ring = (Ring){.index = l->rings.count,
                 .stages = in_loop ? l->budget.stages : 1,
                 .slot_bytes = round_up(slot_bytes(s, load), OPERAND_ALIGNMENT),
                 .by_copies = by_copies,
                 .shared_axes = by_copies ? 0 : shared_axes(s, load)};
  PUSH(l->arena, l->rings, ring);
  l->has_producer = true;
  l->maps_promised += !by_copies;
  l->plan.shared_bytes += ring->stages * ring->slot_bytes;
  if (in_loop) l->stage_bytes += ring->slot_bytes;
  s->rings_in_loops |= in_loop;
}

// Whether the producer's threads can work out a value from scalars, iotas and arrays that nothing writes.
static bool producer_can_compute(const Stager *s, const Node *value, int *steps) {
  if (!is_tile(value)) return !(sources_of(s, value) & HIDDEN);
  bool reads = (value->op == OP_LOAD || value->op == OP_GATHER) && is_read_only(s->l, access_array(value));
  bool computes = value->op == OP_IOTA || is_rearrangement(value) ||
                  (op_has(value->op, ELEMENTWISE) && !op_has(value->op, LOWERED));
  if (--*steps < 0 || !(reads || computes)) return false;
  for (int i = 0; i < value->operand_count; i++)
    if (!producer_can_compute(s, value->operands[i], steps)) return false;
  return true;
}

// The consumers' own copies, and the arithmetic for them, would keep wgmma waiting. But a producer that copies takes
// registers from them, which they cannot spare where one mma feeds another.
static bool producer_can_gather(const Stager *s, const Node *gather, int bytes) {
  enum { MOST_STEPS = 256, LARGEST = 32 << 10 };
  const Lowering *l = s->l;
  return gather->op == OP_GATHER && s->only_accumulates && l->budget.rings && enclosing_loop(gather) &&
         bytes <= LARGEST && !(sources_of_place(s, gather) & HIDDEN) &&
         producer_can_compute(s, gather, &(int){MOST_STEPS});
}

static void stage_read(Stager *s, Node *read) {
  Lowering *l = s->l;
  const Node *loop = enclosing_loop(read);
  bool is_operand = s->operand[read->id];
  bool asked = l->facts.stages > 1 && !s->has_mma && loop && read->region->owner == loop && runs_all_iterations(loop);
  if (!is_operand && l->target.relayed_copies) return; // it would go from registers to registers
  if (!is_operand && !asked && !(loop && s->around_mma[loop->id])) return;

  TileNotes *notes = note_tile(l, read);
  bool has_room = l->budget.stages && (is_operand || l->budget.side_loads);
  notes->obstacle = has_room ? staging_obstacle(l, read) : OUT_OF_ROOM;
  if (notes->obstacle) return;
  int bytes = dtype_bytes(read->type.dtype) << position_bits(&read->type.shape);
  if (l->target.tma && !asked && !(notes->obstacle = tma_load_obstacle(s, read))) {
    notes->staging = STAGING_TMA;
    add_ring(s, read);
  } else if (!is_operand && bytes < SMALLEST_SIDE_COPY) {
    notes->obstacle = NULL; // a plain load does as well
  } else if (async_copy_obstacle(l, read)) {
    notes->obstacle = async_copy_obstacle(l, read);
  } else {
    notes->staging = STAGING_ASYNC_COPY;
    if (is_operand && producer_can_gather(s, read, bytes)) add_ring(s, read);
  }
  l->uses_side_loads |= notes->staging && !is_operand;
}

static void stage_node(Node *node, void *context) {
  Stager *s = context;
  if ((node->op == OP_LOAD || node->op == OP_GATHER) && is_tile(node)) stage_read(s, node);
}

void stage_loads(Lowering *l) {
  if (!l->target.async_copy) return;
  int count = l->kernel->node_count;
  ir_count_uses(l->kernel);
  Stager s = {l, NEW(l->arena, uint8_t, count), .sole_reader = NEW(l->arena, const Node *, count),
              .operand = NEW(l->arena, bool, count), .around_mma = NEW(l->arena, bool, count)};
  do {
    s.changed = false;
    ir_walk(l->kernel->body, survey_node, &s);
  } while (s.changed && s.has_mma);
  // Without wgmma, a block of few warps leaves room for a second.
  if (!l->target.wgmma && l->light_mmas && l->thread_bits <= WARPGROUP_BITS && !l->facts.stages)
    l->budget.stages = min_int(l->budget.stages, MOST_COPY_STAGES);
  MmaSurvey survey = s.has_mma ? survey_mmas(l) : (MmaSurvey){0};
  s.only_accumulates = l->target.tma && !survey.chained;
  for (int i = 0; i < survey.mmas.count; i++)
    s.only_accumulates &= survey.mmas.items[i]->tile_notes->mma->unit == UNIT_WGMMA;
  if (s.has_mma || l->facts.stages) ir_walk(l->kernel->body, stage_node, &s);
  form_clusters(l);
  // Without a producer, a second block on the multiprocessor is worth more than further stages.
  if (!s.rings_in_loops && !l->facts.stages) l->budget.stages = min_int(l->budget.stages, MOST_COPY_STAGES);
}
