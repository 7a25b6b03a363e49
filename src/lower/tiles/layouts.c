// Gives every tile a layout. Any choice is right, since `distribute` converts an operand to whatever its user wants;
// a good one needs few conversions.
//
// Tiles that meet element by element form a class with one layout. Products and windows anchor their classes first,
// and then the largest class left takes the layout that suits its loads and stores. Each choice spreads through
// transposes, reshapes, broadcasts, excerpts and reductions. Tiles that are cheap to recompute, such as index ranges
// and masks, belong to no class.
#include "lower/access.h"
#include "lower/passes.h"

enum { MOST_RECOMPUTED = 32, SECTOR_BYTES = 32 };

static const int SAME_AXES[MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};

typedef struct Class {
  struct Class *parent;
  const Shape *shape;
  Nodes members;
  Nodes links; // rearrangements, excerpts and reductions from or to this class
  bool assigned, for_mma, takes_turns;
  Layout layout;
} Class;

typedef struct Assigner {
  Lowering *l;
  Class *classes; // by node
  Nodes nodes;
} Assigner;

static Class *class_of(Assigner *a, const Node *node) {
  Class *class = &a->classes[node->id];
  while (class->parent) class = class->parent = class->parent->parent ? class->parent->parent : class->parent;
  return class;
}

static bool is_cheap(const Node *node) { return node->tile_notes && node->tile_notes->cost; }

static void unite(Assigner *a, const Node *x, const Node *y) {
  if (!is_tile(y) || is_cheap(y)) return;
  Class *first = class_of(a, x), *second = class_of(a, y);
  if (first != second) first->parent = second;
}

static int cost_of(const Node *node) {
  if (node->op == OP_FILTER) return 0;
  if (!is_tile(node) || !(node->op == OP_IOTA || is_rearrangement(node) || op_has(node->op, ELEMENTWISE))) return 0;
  int cost = 1;
  for (int i = 0; i < node->operand_count; i++) {
    if (!is_tile(node->operands[i])) continue;
    if (!is_cheap(node->operands[i])) return 0;
    cost += node->operands[i]->tile_notes->cost;
  }
  return cost <= MOST_RECOMPUTED ? cost : 0;
}

static void enter(Assigner *a, Node *node) {
  if (node->op == OP_VIEW) return;
  note_tile(a->l, node)->cost = cost_of(node);
  PUSH(a->l->arena, a->nodes, node);
}

static void enter_node(Node *node, void *context) {
  enter(context, node);
  for (int i = 0; i < node->results.count; i++) enter(context, node->results.items[i]);
  for (int i = 0; node->op == OP_FOR && i < node->regions[0]->parameters.count; i++)
    enter(context, node->regions[0]->parameters.items[i]);
}

static void unite_with_neighbours(Assigner *a, const Node *node) {
  const Node *owner = node->owner;
  int i = node->at.index;
  if (node->op == OP_RESULT && owner->op == OP_IF) {
    for (int arm = 0; arm < 2; arm++) unite(a, node, owner->regions[arm]->yields.items[i]);
  } else if (node->op == OP_RESULT && owner->op == OP_FOR) {
    unite(a, node, owner->operands[FOR_CARRIED + i]);
    unite(a, node, owner->regions[0]->parameters.items[FOR_CARRIED + i]);
    unite(a, node, owner->regions[0]->yields.items[FOR_CARRIED + i]);
  } else if (node->op == OP_RESULT && owner->op == OP_SCAN) {
    unite(a, owner, node);
  } else if (op_has(node->op, ELEMENTWISE | READS | WRITES) || node->op == OP_REDUCE || node->op == OP_SCAN ||
             node->op == OP_TAKE || node->op == OP_MMA || node->op == OP_CHECK) {
    int first = node->op == OP_MMA ? MMA_ACC : node->op == OP_TAKE ? TAKE_INDICES : 0;
    for (int operand = first; operand < node->operand_count; operand++) unite(a, node, node->operands[operand]);
    if (node->tile_notes->window) unite(a, node, node->tile_notes->window->first);
  }
}

static bool is_reduced(const Node *node) { return node->op == OP_RESULT && node->owner->op == OP_REDUCE; }
static const Node *link_source(const Node *link) { return is_reduced(link) ? link->owner : source_of(link); }

static Layout reduced_layout(const Node *result, const Layout *layout) {
  Linear kept = position_map(work_shape(result->owner), &result->type.shape, SAME_AXES);
  return layout_map(layout, &kept);
}

// The layout of a broadcast's result or an excerpt's source, in which each thread keeps what it has of the smaller
// tile. False if that has copies, which would leave each thread more than its share.
static bool extend(const Layout *smaller, const Linear *positions, const Shape *shape, Layout *larger) {
  *larger = layout_map(smaller, positions);
  layout_complete(larger, shape);
  return !layout_copies(smaller);
}

static Linear inverse_of(const Linear *map, const Shape *shape) {
  Linear all = linear_identity(position_bits(shape));
  return linear_locate(map, &all);
}

// Gives the class at the other end of a link the layout that needs no conversion. False if there is no good one.
static bool follow(const Node *link, bool forwards, const Class *class, Class *other) {
  const Excerpt *excerpt = link->tile_notes->excerpt;
  if (is_reduced(link)) {
    if (forwards) other->layout = reduced_layout(link, &class->layout);
    return forwards;
  }
  if (forwards && link->op == OP_BROADCAST) return false; // the larger tile may have needs of its own
  Linear map = excerpt ? excerpt->positions : source_positions(link);
  if (excerpt && !forwards) return extend(&class->layout, &map, other->shape, &other->layout);
  if (excerpt && linear_span(&class->layout.threads) & ~linear_span(&map)) return false;
  if (forwards) map = inverse_of(&map, class->shape);
  other->layout = layout_map(&class->layout, &map);
  return true;
}

static void anchor(Assigner *a, Class *start, const Layout *layout, bool for_mma) {
  if (start->assigned) return;
  start->assigned = true, start->layout = *layout;
  VECTOR(Class *) reached = {0};
  PUSH(a->l->arena, reached, start);
  for (int next = 0; next < reached.count; next++) {
    Class *class = reached.items[next];
    class->for_mma = for_mma;
    for (int i = 0; i < class->links.count; i++) {
      const Node *link = class->links.items[i];
      Class *source = class_of(a, link_source(link)), *result = class_of(a, link);
      bool forwards = source == class;
      Class *other = forwards ? result : source;
      if (other->assigned || !follow(link, forwards, class, other)) continue;
      other->assigned = true;
      PUSH(a->l->arena, reached, other);
    }
  }
}

static bool is_tile_access(const Lowering *l, const Node *node) {
  return node->op == OP_LOAD || node->op == OP_STORE || access_contiguity(l, node).axis >= 0;
}

static bool is_scattered(const Lowering *l, const Node *node) {
  return op_has(node->op, READS | WRITES) && !is_tile_access(l, node);
}

// What the accesses and reductions among some nodes ask of their layout.
typedef struct Needs {
  int inner;                      // the first contiguous axis that one of them has, or -1
  int widest_bits, possible_bits; // of a vector that suits all their dtypes; of one that some access can move
  uint32_t reduced, scanned;      // positions
  bool stored, whole_rows;        // the latter if all accesses are loads and stores from the start of `inner`
} Needs;

static Needs needs_of(const Lowering *l, const Shape *shape, Node *const *nodes, int count) {
  Needs needs = {.inner = -1, .widest_bits = MAX_BITS, .whole_rows = true};
  bool scattered = false;
  for (int i = 0; i < count; i++) scattered |= is_scattered(l, nodes[i]);
  for (int i = 0; i < count; i++) {
    const Node *node = nodes[i];
    for (int axis = 0; node->op == OP_REDUCE && axis < shape->rank; axis++)
      if (node->at.axis_mask >> axis & 1) needs.reduced |= axis_mask(shape, axis);
    if (node->op == OP_SCAN) needs.scanned |= axis_mask(shape, node->at.axis);
    if (!op_has(node->op, READS | WRITES)) continue;
    Contiguity contiguous = access_contiguity(l, node);
    bool has_indices = node->op != OP_LOAD && node->op != OP_STORE;
    needs.stored |= op_has(node->op, WRITES);
    needs.whole_rows &=
        !has_indices && contiguous.axis >= 0 && ir_is_integer(access_coordinates(node)[contiguous.axis], 0);
    // A scattered access does best where neighbouring lanes hold neighbours, and any with indices can do so too.
    if (scattered && has_indices) continue;
    if (contiguous.axis < 0 || (needs.inner >= 0 && contiguous.axis != needs.inner)) continue;
    needs.inner = contiguous.axis;
    needs.widest_bits = min_int(needs.widest_bits, most_vector_bits(access_view(node)->type.dtype));
    needs.possible_bits = max_int(needs.possible_bits, contiguous.bits);
  }
  return needs;
}

// Each lane along a row that is reduced adds to the shuffles, and repeats all that is done once for the row. So a short
// row that makes no whole vectors gets no more lanes than if it did, and they take turns to get its elements. The L1
// cache serves such loads, since whole rows likely lie end to end.
static bool takes_turns(const Lowering *l, const Shape *shape, const Needs *needs) {
  return needs->inner >= 0 && needs->whole_rows && needs->reduced & axis_mask(shape, needs->inner) &&
         needs->possible_bits < needs->widest_bits &&
         axis_bits(shape, needs->inner) < needs->widest_bits + l->target.lane_bits;
}

// Warps keep off `avoid`, and off what is reduced or scanned, if they can.
static Layout layout_for_memory(const Lowering *l, const Shape *shape, const Needs *needs, uint32_t avoid) {
  enum { MOST_CHANNEL_BITS = 2 };
  int inner = needs->inner;
  avoid |= needs->reduced | needs->scanned;
  if (inner < 0) return layout_coalesced(shape, shape->rank - 1, 0, threads_of(l), avoid);
  int row_bits = axis_bits(shape, inner);
  int own_bits = min_int(min_int(needs->widest_bits, row_bits), position_bits(shape) - l->thread_bits);
  // A short axis that is reduced, such as a pixel's channels, stays within a thread even if it makes no vector.
  bool is_channels = !needs->stored && avoid & axis_mask(shape, inner) && row_bits <= MOST_CHANNEL_BITS;
  int vector_bits = is_channels ? own_bits : min_int(own_bits, needs->possible_bits);
  if (!takes_turns(l, shape, needs)) return layout_coalesced(shape, inner, vector_bits, threads_of(l), avoid);
  Shape turn = *shape;
  turn.sides[inner] = 1 << (row_bits - own_bits + vector_bits);
  Linear positions = position_map(&turn, shape, SAME_AXES), back = inverse_of(&positions, shape);
  Layout layout, in_turn = layout_coalesced(&turn, inner, vector_bits, threads_of(l), linear_apply(&back, avoid));
  extend(&in_turn, &positions, shape, &layout);
  return layout;
}

// Whether a warp would use only scraps of the memory sectors that it touches.
static bool wastes_memory(const Lowering *l, const Node *access, const Class *class) {
  int inner = access_contiguity(l, access).axis;
  if (inner < 0 || class->for_mma || layout_copies(&class->layout)) return false;
  if (class->takes_turns && access->op == OP_LOAD) return false;
  Linear lanes = class->layout.threads;
  lanes.count = l->target.lane_bits;
  DType dtype = access_view(access)->type.dtype;
  int bytes = dtype_bytes(dtype);
  int vector_bits = class->takes_turns ? access_contiguity(l, access).bits : most_vector_bits(dtype);
  for (int bit = 0; bytes << bit < SECTOR_BYTES && bit < axis_bits(class->shape, inner); bit++) {
    uint32_t position = axis_bit(class->shape, inner, bit);
    bool in_vector = bit < vector_bits && linear_find(&class->layout.registers, position) >= 0;
    if (!in_vector && linear_find(&lanes, position) < 0) return true;
  }
  return false;
}

static Layout final_layout(Assigner *a, Node *node) {
  const Class *class = class_of(a, node);
  TileNotes *decided = node->tile_notes;
  decided->for_mma = class->for_mma;
  if (decided->mma) return decided->mma->sums;
  if (decided->window) return decided->window->layout;
  if (is_reduced(node)) return reduced_layout(node, &node->owner->tile_notes->layout);
  if (decided->staging || !wastes_memory(a->l, node, class)) return class->layout;
  Needs needs = needs_of(a->l, class->shape, &node, 1);
  return layout_for_memory(a->l, class->shape, &needs, linear_span(&class->layout.registers));
}

// A gather that is transposed at once was written in the order that suits its memory, so it keeps a layout of its own.
static bool transposes_gather(const Node *node) { return node->op == OP_PERMUTE && source_of(node)->op == OP_GATHER; }

static void form_classes(Assigner *a) {
  for (int i = 0; i < a->nodes.count; i++)
    if (!is_cheap(a->nodes.items[i])) unite_with_neighbours(a, a->nodes.items[i]);
  for (int i = 0; i < a->nodes.count; i++) {
    Node *node = a->nodes.items[i];
    Class *class = class_of(a, node);
    class->shape = work_shape(node);
    PUSH(a->l->arena, class->members, node);
    bool rearranges = (is_rearrangement(node) || node->tile_notes->excerpt) && is_tile(source_of(node));
    if (!is_reduced(node) && !(rearranges && !is_cheap(node) && !is_cheap(source_of(node)))) continue;
    if (transposes_gather(node)) continue;
    Class *source = class_of(a, link_source(node));
    PUSH(a->l->arena, class->links, node);
    PUSH(a->l->arena, source->links, node);
  }
}

// A class that only puts tiles side by side, as gpu.cat does, leaves them in their threads.
static bool follows_its_parts(Assigner *a, const Class *class, Layout *layout) {
  for (int i = 0; i < class->members.count; i++)
    if (class->members.items[i]->op != OP_SELECT && !is_rearrangement(class->members.items[i])) return false;
  for (int i = 0; i < class->links.count; i++) {
    const Node *link = class->links.items[i];
    const Class *part = class_of(a, link_source(link));
    if (link->op != OP_BROADCAST || part == class || !part->assigned) continue;
    Linear sources = source_positions(link), positions = inverse_of(&sources, part->shape);
    if (extend(&part->layout, &positions, class->shape, layout)) return true;
  }
  return false;
}

static void assign_freely(Assigner *a, Class *class) {
  Layout layout;
  if (!follows_its_parts(a, class, &layout)) {
    Needs needs = needs_of(a->l, class->shape, class->members.items, class->members.count);
    layout = layout_for_memory(a->l, class->shape, &needs, 0);
    class->takes_turns = takes_turns(a->l, class->shape, &needs);
  }
  anchor(a, class, &layout, false);
}

void assign_layouts(Lowering *l) {
  Assigner a = {l, .classes = NEW(l->arena, Class, l->kernel->node_count)};
  ir_walk(l->kernel->body, enter_node, &a);
  form_classes(&a);
  enum { SUMS, FRAGMENTS, WINDOWS, ROUNDS };
  for (int round = 0; round < ROUNDS; round++) {
    for (int i = 0; i < a.nodes.count; i++) {
      const Node *node = a.nodes.items[i];
      const MmaPlan *plan = node->tile_notes->mma;
      const Window *window = node->tile_notes->window;
      if (round == SUMS && plan) anchor(&a, class_of(&a, node), &plan->sums, true);
      if (round == FRAGMENTS && plan && plan->a_in_registers)
        anchor(&a, class_of(&a, node->operands[MMA_A]), &plan->a, true);
      // A window too small for all the threads is better converted once than each value that is computed from it.
      if (round == WINDOWS && window && !layout_copies(&window->layout))
        anchor(&a, class_of(&a, node), &window->layout, false);
    }
  }
  for (int bits = MAX_BITS; bits >= 0; bits--) {
    for (int with_memory = 1; with_memory >= 0; with_memory--) {
      for (int i = 0; i < a.nodes.count; i++) {
        Class *class = class_of(&a, a.nodes.items[i]);
        if (class->assigned || position_bits(class->shape) != bits) continue;
        if (with_memory && !is_tile_access(l, a.nodes.items[i])) continue;
        assign_freely(&a, class);
      }
    }
  }
  for (int i = 0; i < a.nodes.count; i++) a.nodes.items[i]->tile_notes->layout = final_layout(&a, a.nodes.items[i]);
}
