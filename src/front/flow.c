// Structures jumps without a control-flow graph: the edge at the lowest position always goes on first.
//
// One edge is simply executed. Of several, the first becomes the "then" of an IF on its predicate, and the others its
// "else". Each arm runs until it would pass an edge of the other, and then the two sets are joined: edges at one
// position merge, and values that were made in an arm become results. `if a and b then X else Y end` gives
//     p = IF a { IF b { X }; yield not b } else { yield true }
//     IF p { Y }
// A predicate that is a tile makes no IF. Both arms are evaluated in line, under masks, and join by selects.
#include "front/flow.h"

#include <string.h>

// Where a value goes once its crossings have results.
typedef struct Delivery {
  Value *place;
  Crossing **crossings; // one for a node, or one for each operand of a view
  const Node *view;
} Delivery;

// ---- Edges

Edge *edge_copy(Eval *e, Edge *edge) {
  Edge *copy = COPY(e, Edge, *edge);
  copy->registers = copy_values(e, edge->registers);
  copy->heap = heap_copy(e, edge->heap);
  return copy;
}

void edge_aim(Edge *edge, int pc) {
  edge->pc = pc;
  edge->position = position_of(pc);
}

bool edge_needs(Eval *e, const Edge *edge, int reg) {
  return edge->position == RETURNED || proto_is_live(&e->compile->arena, e->frame->proto, edge->pc, reg);
}

Value edge_register(const Edge *edge, int reg) {
  Value value = value_at(edge->registers, reg);
  return value.kind == VALUE_CELL ? heap_get(edge->heap, value.cell) : value;
}

Edge *edges_take_first(Edges *edges) {
  edges->count--;
  edges->capacity--;
  return *edges->items++;
}

// ---- Masks

Node *eval_mask(Eval *e) { return e->mask; }

Node *mask_with(Eval *e, Node *condition) {
  if (!e->mask) return condition;
  Shape joined;
  if (!shape_join(&e->mask->type.shape, &condition->type.shape, &joined))
    FAIL(e, "cannot branch on %s within a branch on %s", value_text(e, node_value(condition)),
         value_text(e, node_value(e->mask)));
  return ir_binary(&e->b, OP_AND, e->mask, condition);
}

// ---- Handing values over

// A boolean and a number must not meet: false would turn into 0, which is true.
bool meeting_type(Eval *e, Node *a, Node *b, Type *type) {
  return (a->type.dtype == DTYPE_BOOL) == (b->type.dtype == DTYPE_BOOL) && ir_common_type(&e->b, a, b, type);
}

// If they met two at a time, an i32 beside an f16 would be rounded to that on its way to the f32 of a third.
Values in_common_dtype(Eval *e, Values nodes) {
  int tiles = 0;
  DType common = DTYPE_BOOL;
  for (int i = 0; i < nodes.count; i++) {
    const Type *own = &nodes.items[i].node->type;
    if (own->weak) continue;
    if (!tiles++) common = own->dtype;
    if (!dtype_common(common, own->dtype, &common)) return nodes;
  }
  for (int i = 0; i < nodes.count && nodes.count > 2; i++) {
    Node **node = &nodes.items[i].node;
    if (!(*node)->type.weak && (*node)->type.dtype != common)
      *node = ir_coerce(&e->b, *node, &(Type){.dtype = common, .shape = (*node)->type.shape});
  }
  return nodes;
}

Node *zero_of(Builder *b, const Type *type) { return ir_coerce(b, ir_constant(b, type->dtype, (Scalar){0}), type); }

static bool is_inside(const Handover *h, const Node *node, int side) {
  if (!node || !h->regions[side] || op_has(node->op, LEAF)) return false;
  return (node->op == OP_RESULT ? node->owner : node)->region == h->regions[side];
}

static bool is_per_element(const Handover *h) { return h->condition && !is_scalar(h->condition); }

// NULL if the two cannot meet, or do not fit the shape of the condition.
static Crossing *handover_cross(Eval *e, Handover *h, Node *first, Node *second) {
  Node *either = first ? first : second;
  bool two = first && second && first != second;
  if (!two && !is_inside(h, first, 0) && !is_inside(h, second, 1)) return COPY(e, Crossing, {.result = either});
  uint64_t key = hash_pair((uintptr_t)first, (uintptr_t)second);
  Crossing *crossing = map_find(&h->seen, key);
  if (crossing) return crossing;

  Type type = either->type;
  if (two && !meeting_type(e, first, second, &type)) return NULL;
  if (is_per_element(h) && !shape_join(&type.shape, &h->condition->type.shape, &type.shape)) return NULL;
  crossing = COPY(e, Crossing, {{first, second}, .type = type});
  PUSH(e->scratch, h->crossings, crossing);
  return map_put(e->scratch, &h->seen, key, crossing);
}

static const Poison *make_poison(Eval *e, const Handover *h, Value a, Value b) {
  if (a.kind == VALUE_POISON || b.kind == VALUE_POISON) return a.kind == VALUE_POISON ? a.poison : b.poison;
  return COPY(e, Poison, {e->b.where, {a, b}, .condition = h->condition});
}

static bool hand_node(Eval *e, Handover *h, Value *place, Node *first, Node *second) {
  Crossing *crossing = handover_cross(e, h, first, second);
  if (crossing) PUSH(e->scratch, h->deliveries, (Delivery){place, .crossings = COPY(e, Crossing *, crossing)});
  return crossing;
}

static bool same_axes(const Node *a, const Node *b) {
  return a->at.index == b->at.index && a->at.read_only == b->at.read_only && view_rank(a) == view_rank(b) &&
         !memcmp(a->at.axes, b->at.axes, (size_t)view_rank(a));
}

// No region can yield a view. Its operands cross, and it is made again outside.
static bool hand_view(Eval *e, Handover *h, Value *place, Node *first, Node *second) {
  const Node *view = !first || (second && second->at.axis_mask) ? second : first;
  if (first && second && !same_axes(first, second)) return false;
  Crossing **crossings = NEW(e->scratch, Crossing *, view->operand_count);
  for (int i = 0; i < view->operand_count; i++) {
    crossings[i] = handover_cross(e, h, first ? first->operands[i] : NULL, second ? second->operands[i] : NULL);
    if (!crossings[i] || crossings[i]->type.shape.rank) return false;
  }
  PUSH(e->scratch, h->deliveries, (Delivery){place, crossings, view});
  return true;
}

static bool must_cross(const Handover *h, Value value, int side) {
  if (value.kind != VALUE_TEXT)
    return (value.kind == VALUE_NODE || value.kind == VALUE_VIEW) && is_inside(h, value.node, side);
  for (int i = 0; i < value.parts->count; i++)
    if (must_cross(h, value.parts->items[i], side)) return true;
  return false;
}

static void hand_alone(Eval *e, Handover *h, Value *place, int side) {
  Value value = *place;
  if (!must_cross(h, value, side)) return;
  if (value.kind == VALUE_TEXT) {
    Values parts = copy_values(e, *value.parts);
    place->parts = COPY(e, Values, parts);
    for (int i = 0; i < parts.count; i++) hand_alone(e, h, &parts.items[i], side);
  } else if (!(value.kind == VALUE_VIEW ? hand_view : hand_node)(e, h, place, side ? NULL : value.node,
                                                                 side ? value.node : NULL)) {
    *place = (Value){.kind = VALUE_POISON, .poison = make_poison(e, h, value, ABSENT)};
  }
}

void handover_edge(Eval *e, Handover *h, Edge *edge, int side) {
  if (!h->regions[side]) return;
  for (int reg = 0; reg < edge->registers.count; reg++) {
    Value *place = &edge->registers.items[reg];
    if (place->kind != VALUE_CELL && !edge_needs(e, edge, reg)) *place = NIL;
    hand_alone(e, h, place, side);
  }
  for (int slot = -1; (slot = heap_next_difference(e, edge->heap, h->heap_before, slot + 1)) >= 0;)
    if (must_cross(h, heap_get(edge->heap, slot), side)) hand_alone(e, h, heap_place(e, edge->heap, slot), side);
}

void handover_finish(Eval *e, Handover *h) {
  for (int i = 0; i < h->deliveries.count; i++) {
    const Delivery *delivery = &h->deliveries.items[i];
    const Node *view = delivery->view;
    Node *node = delivery->crossings[0]->result;
    if (view) {
      Node **operands = NEW(e->scratch, Node *, view->operand_count);
      for (int j = 0; j < view->operand_count; j++) operands[j] = delivery->crossings[j]->result;
      node = ir_node(&e->b, OP_VIEW, view->type, &view->at, view->operand_count, operands);
    }
    *delivery->place = node_value(node);
  }
}

// ---- Merging two edges

typedef struct Merge {
  Handover *h;
  const Heap *heaps[2];
  Map stand_ins; // by the pair of tables
  bool keeps[2]; // an optional holds a table that this side may have made
} Merge;

static void merge_values(Eval *e, Merge *m, Value *place, Value a, Value b, int depth);

// So `z = c and complex(x, y) or z` selects field by field. The stand-in lives in e->heap, which is the merged one.
static Table *merge_tables(Eval *e, Merge *m, Table *a, Table *b, int depth) {
  uint64_t key = hash_pair((uintptr_t)a, (uintptr_t)b);
  Table *merged = map_find(&m->stand_ins, key);
  if (merged || depth > MAX_MERGED_DEPTH || (a->host && b->host)) return merged;
  merged = map_put(e->scratch, &m->stand_ins, key, table_new(e));
  merged->stand_in_depth = depth;
  a->frozen = b->frozen = merged->frozen = make_poison(e, m->h, table_value(a), table_value(b));
  merge_values(e, m, heap_place(e, e->heap, merged->slot), table_peek_metatable(e, m->heaps[0], a),
               table_peek_metatable(e, m->heaps[1], b), depth);
  for (int side = 0; side < 2; side++) {
    Table *table = side ? b : a;
    table_list(e, table);
    for (int i = 0; i < table->fields.count; i++) {
      Value name = table->fields.items[i]->key;
      if (table_find(e, merged, name, false)) continue;
      Value *place = heap_place(e, e->heap, table_find(e, merged, name, true)->slot);
      merge_values(e, m, place, table_peek(e, m->heaps[0], a, name), table_peek(e, m->heaps[1], b, name), depth);
    }
  }
  return merged;
}

static void merge_optionals(Eval *e, Merge *m, Value optional, const Value sides[2], int depth) {
  for (OptionalPart part = IS_THERE; part <= CONTENT; part++) {
    Value parts[2] = {optional_part(e, m->heaps[0], sides[0], part), optional_part(e, m->heaps[1], sides[1], part)};
    for (int side = 0; side < 2; side++) {
      if (parts[side].kind != VALUE_TABLE || !optional_is_missing(e, m->heaps[!side], sides[!side])) continue;
      parts[!side] = parts[side];
      m->keeps[side] = true;
    }
    merge_values(e, m, heap_place(e, e->heap, optional.cell + (int)part), parts[0], parts[1], depth);
  }
}

static void merge_values(Eval *e, Merge *m, Value *place, Value a, Value b, int depth) {
  spend(e, 1);
  *place = a = a.kind == VALUE_ABSENT ? NIL : a;
  b = b.kind == VALUE_ABSENT ? NIL : b;
  if (same_value(a, b)) return;
  bool or_false;
  // Code for one table or for none is simpler, so a branch that could be made known is left to be demanded.
  if (optional_unites(a, b, &or_false) && (!optional_is_table_or_none(a, b) || depends_on_data(e, m->h->condition))) {
    merge_optionals(e, m, *place = optional_new(e, or_false), (Value[]){a, b}, depth);
    return;
  }
  if (a.kind == b.kind) {
    if (a.kind == VALUE_NODE && hand_node(e, m->h, place, a.node, b.node)) return;
    if (a.kind == VALUE_VIEW && hand_view(e, m->h, place, a.node, b.node)) return;
    if (a.kind == VALUE_TABLE && (place->table = merge_tables(e, m, a.table, b.table, depth + 1))) return;
  }
  *place = (Value){.kind = VALUE_POISON, .poison = make_poison(e, m->h, a, b)};
}

// Brings along all that only this side made.
static void keep_objects(Eval *e, const Merge *m, int side) {
  const Heap *own = m->heaps[side], *other = m->heaps[!side];
  for (int slot = -1; (slot = heap_next_difference(e, own, other, slot + 1)) >= 0;) {
    if (!heap_has(e, own, slot) || heap_has(e, other, slot)) continue;
    Value *place = heap_place(e, e->heap, slot);
    *place = heap_get(own, slot);
    hand_alone(e, m->h, place, side);
  }
}

// An object or a cell that only one side made cannot be reached afterwards, but through an optional.
static Edge *merge_edges(Eval *e, Handover *h, Edge *a, const Edge *b) {
  Merge m = {h, .heaps = {a->heap, b->heap}};
  Edge *merged = COPY(e, Edge, *a);
  Heap *smaller = a->heap->end < b->heap->end ? a->heap : b->heap, *larger = smaller == a->heap ? b->heap : a->heap;
  e->heap = merged->heap = heap_copy(e, smaller);
  merged->registers = new_values(e, a->registers.count > b->registers.count ? a->registers.count : b->registers.count);
  for (int reg = 0; reg < merged->registers.count; reg++) {
    Value *place = &merged->registers.items[reg], first = value_at(a->registers, reg);
    if (first.kind == VALUE_CELL && same_value(first, value_at(b->registers, reg)))
      *place = first;
    else if (edge_needs(e, a, reg))
      merge_values(e, &m, place, edge_register(a, reg), edge_register(b, reg), 0);
  }
  for (int slot = -1; (slot = heap_next_difference(e, smaller, larger, slot + 1)) >= 0;) {
    if (heap_has(e, a->heap, slot) && heap_has(e, b->heap, slot))
      merge_values(e, &m, heap_place(e, e->heap, slot), heap_get(a->heap, slot), heap_get(b->heap, slot), 0);
    else if (heap_get(smaller, slot).kind != VALUE_ABSENT)
      *heap_place(e, e->heap, slot) = ABSENT;
  }
  for (int side = 0; side < 2; side++)
    if (m.keeps[side]) keep_objects(e, &m, side);
  return merged;
}

// Makes the IF, if it has anything to do. What both sides already had before it is merely selected.
static void resolve(Eval *e, Handover *h) {
  Builder *b = &e->b;
  VECTOR(Crossing *) yielded = {0};
  for (int i = 0; i < h->crossings.count; i++) {
    Crossing *crossing = h->crossings.items[i];
    if (!is_inside(h, crossing->sides[0], 0) && !is_inside(h, crossing->sides[1], 1)) continue;
    PUSH(e->scratch, yielded, crossing);
    for (int side = 0; side < 2; side++) {
      Builder arm = {b->kernel, h->regions[side], NULL, b->where};
      Node *node = crossing->sides[side];
      PUSH(b->kernel->arena, arm.region->yields,
           node ? ir_coerce_chosen(&arm, node, &crossing->type) : zero_of(&arm, &crossing->type));
    }
  }
  if (h->regions[0] && (h->regions[0]->first || h->regions[1]->first)) {
    Node *branch = ir_if(b, h->condition, h->regions[0], h->regions[1]);
    for (int i = 0; i < yielded.count; i++) yielded.items[i]->result = branch->results.items[i];
  }
  for (int i = 0; i < h->crossings.count; i++) {
    Crossing *crossing = h->crossings.items[i];
    if (!crossing->result) crossing->result = ir_select(b, h->condition, crossing->sides[0], crossing->sides[1]);
  }
  handover_finish(e, h);
}

void edges_add(Eval *e, Edges *edges, Edge *edge) {
  int index = 0;
  while (index < edges->count && edges->items[index]->position < edge->position) index++;
  if (index < edges->count && edges->items[index]->position == edge->position) {
    Edge *other = edges->items[index];
    Handover h = {.condition = edge->predicate};
    edges->items[index] = merge_edges(e, &h, edge, other);
    edges->items[index]->predicate = ir_binary(&e->b, OP_OR, edge->predicate, other->predicate);
    resolve(e, &h);
    return;
  }
  PUSH(e->scratch, *edges, edge);
  memmove(edges->items + index + 1, edges->items + index, sizeof(Edge *) * (size_t)(edges->count - 1 - index));
  edges->items[index] = edge;
}

// ---- Branches

static int64_t first_position(const Edges *edges) { return edges->count ? edges->items[0]->position : RETURNED; }
static int64_t earlier(int64_t a, int64_t b) { return a < b ? a : b; }

static Edges join(Eval *e, Handover *h, Edges arms[2]) {
  // After an arm that always fails, the other one's predicates need no "unless".
  Node *never = arms[0].count && arms[1].count ? ir_bool(&e->b, false) : NULL;
  Edges joined = {0};
  VECTOR(Crossing *) predicates = {0};
  while (arms[0].count || arms[1].count) {
    int64_t position = earlier(first_position(&arms[0]), first_position(&arms[1]));
    Edge *sides[2];
    for (int side = 0; side < 2; side++)
      sides[side] = arms[side].count && first_position(&arms[side]) == position ? edges_take_first(&arms[side]) : NULL;
    Edge *edge = sides[0] ? sides[0] : sides[1];
    if (sides[0] && sides[1])
      edge = merge_edges(e, h, sides[0], sides[1]);
    else
      handover_edge(e, h, edge, !sides[0]);
    PUSH(e->scratch, joined, edge);
    if (joined.count == 1 && !arms[0].count && !arms[1].count) break;
    PUSH(e->scratch, predicates,
         handover_cross(e, h, sides[0] ? sides[0]->predicate : never, sides[1] ? sides[1]->predicate : never));
    if (!predicates.items[predicates.count - 1])
      FAIL(e, "these branches are on tiles whose shapes do not fit together");
  }
  resolve(e, h);
  for (int i = 0; i < predicates.count; i++) joined.items[i]->predicate = predicates.items[i]->result;
  return joined;
}

typedef struct Arm {
  Eval *e;
  Edges edges;
  int64_t limit;
} Arm;

static void run_arm(void *context) {
  Arm *arm = context;
  arm->edges = walk(arm->e, arm->edges, arm->limit);
}

// What an error leaves as it was deep inside a walk.
typedef struct Checkpoint {
  Frame *frame;
  const Loop *loop;
  const Condition *conditions;
  bool counted, straight;
  int nesting, rolled_depth, stack_top;
} Checkpoint;

static Checkpoint checkpoint(const Eval *e) {
  return (Checkpoint){e->frame,    e->frame->loop, e->conditions,   e->frame->counted,
                      e->straight, e->nesting,     e->rolled_depth, lua_gettop(e->compile->L)};
}

static void go_back(Eval *e, const Checkpoint *to) {
  e->frame = to->frame;
  e->frame->loop = to->loop;
  e->frame->counted = to->counted;
  e->conditions = to->conditions;
  e->straight = to->straight;
  e->nesting = to->nesting;
  e->rolled_depth = to->rolled_depth;
  e->ended = false;
  lua_settop(e->compile->L, to->stack_top);
}

// A loop's early passes see only first values, so `if i > 1 then s = s + previous end` fails on a nil that it will
// never meet. Such an arm is dropped, and its error is raised only if the last pass has it too.
static Edges walk_arm(Eval *e, Edges edges, int64_t limit) {
  if (!e->rolled_depth) return walk(e, edges, limit);
  Arena *arena = e->b.kernel->arena;
  Checkpoint before = checkpoint(e);
  Arm arm = {e, edges, limit};
  if (arena_run(arena, run_arm, &arm, arena->error)) return arm.edges;
  if (e->compile->restart || arena->error->out_of_memory) arena_escape(arena);
  spend(e, 1);
  if (!e->deferred) e->deferred = arena_copy(e->scratch, arena->error, sizeof(Error));
  go_back(e, &before);
  return (Edges){0};
}

static Edges split(Eval *e, Edges edges, int64_t limit) {
  Edges arms[2] = {{0}, edges};
  Edge *first = edges_take_first(&arms[1]);
  edges_add(e, &arms[0], first);
  const Where *where = e->b.where = first->where;
  Handover h = {.condition = first->predicate, .heap_before = heap_copy(e, first->heap)};
  Region *region = e->b.region;
  Node *mask = e->mask;
  Condition condition = {h.condition, .outer = e->conditions};
  e->conditions = &condition;
  for (int side = 0; side < 2; side++) {
    condition.holds = !side;
    if (!is_scalar(h.condition))
      e->mask = mask_with(e, side ? ir_unary(&e->b, OP_NOT, h.condition) : h.condition);
    else if (!e->straight)
      e->b.region = h.regions[side] = ir_region(&e->b);
    // What follows `if c then error() end` stays outside the IF.
    if (arms[!side].count) arms[side] = walk_arm(e, arms[side], earlier(limit, first_position(&arms[!side])));
    e->b.region = region;
    e->b.where = where;
    e->mask = mask;
  }
  e->conditions = condition.outer;
  return join(e, &h, arms);
}

// Drops the edges that are known not to be taken.
static void prune(Eval *e, Edges *edges) {
  for (int i = edges->count - 1; i >= 0 && edges->count > 1; i--) {
    if (!is_scalar(edges->items[i]->predicate)) continue;
    if (ir_is_integer(edges->items[i]->predicate, true)) {
      edges->items[0] = edges->items[i];
      edges->count = 1;
    } else if (ir_is_integer(edges->items[i]->predicate, false)) {
      memmove(edges->items + i, edges->items + i + 1, sizeof(Edge *) * (size_t)(--edges->count - i));
    }
  }
  if (edges->count == 1) edges->items[0]->predicate = ir_bool(&e->b, true);
}

Edges walk(Eval *e, Edges edges, int64_t limit) {
  if (++e->nesting > MAX_NESTING) FAIL(e, "branches, loops and calls are nested more than %d deep", MAX_NESTING);
  for (prune(e, &edges); first_position(&edges) < limit; prune(e, &edges))
    edges = edges.count == 1 ? execute(e, edges.items[0], limit) : split(e, edges, limit);
  e->nesting--;
  return edges;
}
