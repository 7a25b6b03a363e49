// Rolled loops. What one carries is found optimistically: evaluate the body, widen each variable that came back
// changed, and evaluate again until none does. For `s = 0; for ... s = s + tile` the first pass sees the constant 0,
// and the second a parameter of the tile's type.
//
// Each way out of the body becomes an edge after the FOR, with its predicate and values carried out as results. When
// elements leave one by one, the loop also carries a tile of those still in it, which masks the body.
#include "front/loop.h"

// Which of a carry's values, if either, is also wanted after the loop: that from the end of the last trip or its start.
typedef enum Sharing { UNSHARED, EXITS_WITH_NEXT, EXITS_WITH_PARAMETER } Sharing;

// A register or heap slot that the body changes.
typedef struct Carry {
  Place place;
  const Poison *poison; // if its values do not fit together
  Table *stand_in;      // if it holds a new table on each trip, whose fields are then carried in this one
  Value optional;       // likewise, if it holds a number or table on some trips only; else nil
  Type type;            // otherwise
  Node *parameter, *next;
  Sharing sharing;
} Carry;

typedef struct Rolled {
  const Loop *loop;
  const Trips *trips; // NULL unless it is counted
  uint64_t site;
  const Where *where;
  Edge *entry;
  VECTOR(Carry *) carries;
  Map by_place;
  Type active_type; // rank 0 while all elements go round together
  // Of the current pass.
  Region *body;
  Node *active;
  Edge *top, *back; // the state as a trip starts, and as it jumps back, if it can
  Edges exits;
  Nodes firsts;
} Rolled;

// ---- Finding what is carried

static Value value_in(const Edge *edge, const Carry *carry) {
  Value value = place_value(edge, carry->place);
  return value.kind == VALUE_ABSENT ? NIL : value;
}

static void put_in(Eval *e, Edge *edge, const Carry *carry, Value value) {
  Place place = carry->place;
  *(place.in_heap ? heap_place(e, edge->heap, place.index) : &edge->registers.items[place.index]) = value;
}

static const Poison *loop_poison(Eval *e, const Rolled *r, Value before, Value after) {
  return after.kind == VALUE_POISON ? after.poison : COPY(e, Poison, {r->where, {before, after}, .loop = r->site});
}

// 1 for a variable, and 1 more for each stand-in that it lies within.
static int depth_of(const Eval *e, const Rolled *r, const Carry *carry) {
  for (int i = 0; carry->place.in_heap && i < r->carries.count; i++) {
    const Carry *outer = r->carries.items[i];
    int owner = e->owners.items[carry->place.index];
    if (outer->stand_in && outer->stand_in->slot == owner) return outer->stand_in->stand_in_depth + 1;
    if (outer->optional.kind == VALUE_OPTIONAL && outer->optional.cell == owner) return depth_of(e, r, outer);
  }
  return 1;
}

// For a variable that holds a new table on each trip. False if no table can stand for both.
static bool add_stand_in(Eval *e, Rolled *r, Carry *carry, Value before, Value after) {
  int depth = depth_of(e, r, carry);
  if (depth > MAX_MERGED_DEPTH || (before.table->host && after.table->host)) return false;
  e->heap = r->entry->heap;
  carry->stand_in = table_new(e);
  carry->stand_in->stand_in_depth = depth;
  carry->stand_in->frozen = before.table->frozen = loop_poison(e, r, before, after);
  table_copy(e, carry->stand_in, e->heap, before.table, e->heap);
  put_in(e, r->entry, carry, table_value(carry->stand_in));
  return true;
}

static void copy_optional(Eval *e, Edge *to, const Carry *carry, const Heap *from) {
  Value value = value_in(to, carry);
  bool keeps_table =
      optional_is_missing(e, from, value) && optional_part(e, to->heap, carry->optional, CONTENT).kind == VALUE_TABLE;
  for (OptionalPart part = IS_THERE; part <= (keeps_table ? IS_THERE : CONTENT); part++) {
    Value copied = optional_part(e, from, value, part);
    *heap_place(e, to->heap, carry->optional.cell + (int)part) = copied;
  }
  put_in(e, to, carry, carry->optional);
}

// At the end of a trip, moves each new table or optional into its stand-in. True if the body must be evaluated again.
static bool fill_stand_ins(Eval *e, Rolled *r) {
  bool again = false;
  const Heap *ended = heap_copy(e, r->back->heap);
  for (int i = 0; i < r->carries.count; i++) {
    const Carry *carry = r->carries.items[i];
    Value value = value_in(r->back, carry);
    bool or_false;
    if (carry->poison) continue;
    if (carry->optional.kind == VALUE_OPTIONAL && optional_unites(carry->optional, value, &or_false))
      copy_optional(e, r->back, carry, ended);
    if (!carry->stand_in || value.kind != VALUE_TABLE) continue;
    Table *table = value.table;
    if (!table->host && !table->frozen && heap_has(e, r->entry->heap, table->slot)) {
      table->frozen = carry->stand_in->frozen;
      again = true; // the body may have changed it
    }
    table_copy(e, carry->stand_in, r->back->heap, table, ended);
    put_in(e, r->back, carry, table_value(carry->stand_in));
  }
  return again;
}

// Whether it is the content of an optional that starts as nil or false, and so only seems to start as a Lua number.
static bool starts_missing(const Rolled *r, const Carry *carry) {
  for (int i = 0; carry->place.in_heap && i < r->carries.count; i++) {
    Value optional = r->carries.items[i]->optional;
    if (optional.kind == VALUE_OPTIONAL && optional.cell + CONTENT == carry->place.index)
      return ir_is_integer(heap_get(r->entry->heap, optional.cell + IS_THERE).node, false);
  }
  return false;
}

// A tile that shrinks, as in `t = t:sum(1)`, would be counted many times over if it were broadcast back. Where elements
// leave one by one it is broadcast anyway, and nothing can count it.
static bool widen_type(Eval *e, const Rolled *r, Carry *carry, Node *before, Node *after) {
  Type *type = &carry->type;
  if (!meeting_type(e, before, after, type)) return false;
  if (before->type.weak && !type->weak && !starts_missing(r, carry)) type->dtype = variable_dtype(type);
  const Type *next = &after->type;
  if (!is_scalar(r->back->predicate)) return true;
  return next->weak || next->dtype == DTYPE_BOOL || !next->shape.rank || shape_equal(&next->shape, &type->shape);
}

static bool same_type(const Type *a, const Type *b) {
  return a->dtype == b->dtype && a->weak == b->weak && shape_equal(&a->shape, &b->shape);
}

// A value of the same form that exists before the loop, in e->heap. Nothing reads it.
static Value blank_like(Eval *e, const Heap *from, Value value, int depth) {
  if (value.kind == VALUE_NODE) return node_value(zero_of(&e->b, &value.node->type));
  bool is_older_view = value.kind == VALUE_VIEW && value.node->region == e->b.kernel->body;
  if (value.kind == VALUE_STRING || value.kind == VALUE_FUNCTION || is_older_view) return value;
  if (value.kind != VALUE_TABLE || depth > MAX_MERGED_DEPTH) return NIL;
  Table *table = value.table;
  if (table->host) return value;
  Table *blank = table_new(e);
  // A stand-in is another table on each trip, so it would hide that a field changes.
  Value metatable = table_peek_metatable(e, from, table);
  bool lasts = metatable.kind == VALUE_TABLE && !metatable.table->host && !metatable.table->stand_in_depth &&
               heap_has(e, e->heap, metatable.table->slot);
  table_set_metatable(e, blank, lasts ? metatable : blank_like(e, from, metatable, depth + 1));
  for (int i = 0; i < table->fields.count; i++) {
    Value key = table->fields.items[i]->key;
    table_set(e, blank, key, blank_like(e, from, table_peek(e, from, table, key), depth + 1));
  }
  return table_value(blank);
}

// For a variable whose values no one node can hold.
static void carry_otherwise(Eval *e, Rolled *r, Carry *carry, bool is_new, Value before, Value after) {
  bool or_false;
  // A variable that is nil until the first trip leaves no test behind in an unrolled loop, and the library counts on
  // it.
  bool unrolls =
      optional_is_table_or_none(before, after) && (r->where->library || (r->trips && ir_as_constant(r->trips->count)));
  if (carry->optional.kind == VALUE_NIL && !unrolls && optional_unites(before, after, &or_false)) {
    carry->optional = optional_new(e, or_false);
    copy_optional(e, r->entry, carry, r->entry->heap);
    return;
  }
  if (is_new && after.kind == VALUE_TABLE && before.kind == VALUE_NODE && starts_missing(r, carry)) {
    e->heap = r->entry->heap;
    before = blank_like(e, r->back->heap, after, 1);
  }
  bool are_tables = before.kind == VALUE_TABLE && after.kind == VALUE_TABLE;
  if (is_new && are_tables && add_stand_in(e, r, carry, before, after)) return;
  carry->poison = loop_poison(e, r, before, after);
}

// True if the variable needs more than the last pass gave it.
static bool widen(Eval *e, Rolled *r, Place place) {
  uint64_t key = hash_pair(place.in_heap, (uint64_t)place.index);
  Carry *carry = map_find(&r->by_place, key), fresh = {.place = place};
  Value before = value_in(r->top, &fresh), after = value_in(r->back, &fresh);
  if (before.kind == VALUE_POISON || same_value(before, after)) return false;
  bool is_new = !carry;
  if (is_new) {
    carry = map_put(e->scratch, &r->by_place, key, COPY(e, Carry, fresh));
    PUSH(e->scratch, r->carries, carry);
  }
  if (before.kind == VALUE_NODE && after.kind == VALUE_NODE && widen_type(e, r, carry, before.node, after.node))
    return is_new || !same_type(&carry->type, &before.node->type);
  carry_otherwise(e, r, carry, is_new, before, after);
  return true;
}

// The type of a bool for each element that is in the loop and meets this condition.
static Type with_condition(Eval *e, const Rolled *r, const Node *condition) {
  Type type = r->active_type;
  if (!shape_join(&type.shape, &condition->type.shape, &type.shape))
    FAIL(e, "this loop's conditions are tiles whose shapes do not fit together");
  return type;
}

// True if the body must be evaluated again. A register with a cell is seen among the slots of the heap.
static bool widen_all(Eval *e, Rolled *r) {
  if (!r->back) return false;
  bool again = fill_stand_ins(e, r);
  for (int reg = 0; reg < r->top->registers.count; reg++)
    if (r->top->registers.items[reg].kind != VALUE_CELL && edge_needs(e, r->back, reg))
      again |= widen(e, r, (Place){false, reg});
  for (int slot = -1; (slot = heap_next_difference(e, r->top->heap, r->back->heap, slot + 1)) >= 0;)
    if (heap_has(e, r->top->heap, slot)) again |= widen(e, r, (Place){true, slot});

  Type active = with_condition(e, r, r->back->predicate);
  again |= !shape_equal(&active.shape, &r->active_type.shape);
  r->active_type = active;
  return again;
}

static Node *add_parameter(Eval *e, Rolled *r, const Type *type, Node *first) {
  Node *parameter = ir_parameter(&e->b, r->body, *type);
  note_loop_value(e, parameter, r->site);
  PUSH(e->scratch, r->firsts, first);
  return parameter;
}

static Node *count_of(Eval *e, const Rolled *r) { return r->trips ? r->trips->count : ir_integer(&e->b, FOREVER); }

// The state as any trip starts: what the loop was entered with, but a new parameter for each carried node.
static void make_top(Eval *e, Rolled *r) {
  r->top = edge_copy(e, r->entry);
  for (int i = 0; i < r->carries.count; i++) {
    Carry *carry = r->carries.items[i];
    bool is_node = !carry->poison && !carry->stand_in && carry->optional.kind == VALUE_NIL;
    carry->parameter = is_node ? add_parameter(e, r, &carry->type, value_in(r->entry, carry).node) : NULL;
    if (is_node) put_in(e, r->top, carry, node_value(carry->parameter));
    if (carry->poison) put_in(e, r->top, carry, (Value){.kind = VALUE_POISON, .poison = carry->poison});
  }
}

static void evaluate_pass(Eval *e, Rolled *r) {
  Region *region = e->b.region;
  Node *mask = e->mask;
  r->body = e->b.region = ir_region(&e->b);
  r->firsts = (Nodes){0};
  Node *counter = ir_counter(&e->b, r->body, count_of(e, r));
  note_loop_value(e, counter, r->site);
  make_top(e, r);
  if (r->active_type.shape.rank) {
    r->active = add_parameter(e, r, &r->active_type, ir_bool(&e->b, true));
    e->mask = mask_with(e, r->active);
  }

  Condition condition = {count_of(e, r), .outer = e->conditions};
  e->conditions = &condition;
  Edges edges = {0};
  edges_add(e, &edges, edge_copy(e, r->top));
  r->exits = loop_walk_trip(e, r->loop, r->trips, counter, edges);
  r->back = goes_again(r->loop, &r->exits) ? edges_take_first(&r->exits) : NULL;
  e->conditions = condition.outer;
  e->mask = mask;
  e->b.region = region;
}

// ---- Making the FOR

// Parameter n of the body, after the counter, is fed by yield n and becomes result n - 1.
static Node *result_of(const Node *loop, const Node *parameter) { return loop->results.items[parameter->at.index - 1]; }

// A value that leaves the loop often is a carried one, as it was before or after the last trip.
static Carry *share_carry(const Rolled *r, const Crossing *crossing) {
  for (int i = 0; i < r->carries.count; i++) {
    Carry *carry = r->carries.items[i];
    if (!carry->parameter || !shape_equal(&carry->type.shape, &crossing->type.shape)) continue;
    Sharing sharing = crossing->sides[0] == carry->next        ? EXITS_WITH_NEXT
                      : crossing->sides[0] == carry->parameter ? EXITS_WITH_PARAMETER
                                                               : UNSHARED;
    if (sharing == UNSHARED || (carry->sharing != UNSHARED && carry->sharing != sharing)) continue;
    carry->sharing = sharing;
    return carry;
  }
  return NULL;
}

// Carries a value only to have it after the loop: as it was on the last trip that each element made.
static Node *carry_out(Eval *e, Rolled *r, Nodes *outgoing, Node *value, const Type *type) {
  Node *parameter = add_parameter(e, r, type, ir_constant(&e->b, type->dtype, (Scalar){0}));
  PUSH(e->scratch, *outgoing, r->active ? ir_select(&e->b, r->active, value, parameter) : value);
  return parameter;
}

// The first yield says whether to go on, and the others feed the parameters.
static void add_yield(Eval *e, const Rolled *r, Node *value) {
  Nodes *yields = &r->body->yields;
  if (yields->count) value = ir_coerce(&e->b, value, &r->body->parameters.items[yields->count]->type);
  PUSH(e->b.kernel->arena, *yields, value);
}

// What a carry holds after a trip. One whose result is shared must keep its value once an element has left the loop.
static Node *advance(Eval *e, const Rolled *r, const Carry *carry, Node *going_on) {
  Node *advances = NULL;
  if (carry->sharing == EXITS_WITH_PARAMETER) advances = going_on;
  if (carry->sharing == EXITS_WITH_NEXT) advances = r->active;
  return advances ? ir_select(&e->b, advances, carry->next, carry->parameter) : carry->next;
}

static void yield_carries(Eval *e, const Rolled *r) {
  Builder *b = &e->b;
  Node *going_on = r->back ? r->back->predicate : ir_bool(b, false);
  if (r->active) going_on = ir_binary(b, OP_AND, r->active, going_on);
  // A `while` that no element has come to must not spin.
  add_yield(e, r, r->active || !r->trips ? ir_any(b, mask_with(e, going_on)) : going_on);
  for (int i = 0; i < r->carries.count; i++) {
    const Carry *carry = r->carries.items[i];
    if (carry->parameter) add_yield(e, r, advance(e, r, carry, going_on));
  }
  if (r->active) add_yield(e, r, going_on);
}

// The state once all the trips have been made, which may be none.
static Edge *exhausted_edge(Eval *e, const Rolled *r, const Node *loop) {
  Edge *edge = edge_copy(e, r->top);
  edge_aim(edge, r->loop->end + 1);
  edge->where = r->where;
  edge->predicate = ir_bool(&e->b, true);
  for (int i = 0; i < r->exits.count; i++)
    edge->predicate = ir_binary(&e->b, OP_AND, edge->predicate, ir_unary(&e->b, OP_NOT, r->exits.items[i]->predicate));
  for (int i = 0; i < r->carries.count; i++) {
    const Carry *carry = r->carries.items[i];
    if (carry->parameter) put_in(e, edge, carry, node_value(result_of(loop, carry->parameter)));
  }
  return edge;
}

// With only one way out, no result need say which was taken. Running out of trips is one.
static bool has_several_ways_out(const Rolled *r) { return r->exits.count + (r->trips != NULL) > 1; }

// Gives the body its yields. Until the FOR exists, its parameters stand for its results in `h` and the predicates.
static void close_body(Eval *e, Rolled *r, Handover *h) {
  for (int i = 0; i < r->carries.count; i++) {
    Carry *carry = r->carries.items[i];
    if (carry->parameter)
      carry->next = r->back ? ir_coerce_chosen(&e->b, value_in(r->back, carry).node, &carry->type) : carry->parameter;
  }
  for (int i = 0; i < r->exits.count; i++) handover_edge(e, h, r->exits.items[i], 0);
  Nodes outgoing = {0};
  for (int i = 0; i < h->crossings.count; i++) {
    Crossing *crossing = h->crossings.items[i];
    const Carry *carry = share_carry(r, crossing);
    crossing->result = carry ? carry->parameter : carry_out(e, r, &outgoing, crossing->sides[0], &crossing->type);
  }
  for (int i = 0; has_several_ways_out(r) && i < r->exits.count; i++) {
    Edge *exit = r->exits.items[i];
    Type type = with_condition(e, r, exit->predicate);
    exit->predicate = carry_out(e, r, &outgoing, exit->predicate, &type);
  }
  yield_carries(e, r);
  for (int i = 0; i < outgoing.count; i++) add_yield(e, r, outgoing.items[i]);
}

static Node *make_for(Eval *e, Rolled *r) {
  for (int i = 0; i < r->firsts.count; i++)
    r->firsts.items[i] = ir_coerce(&e->b, r->firsts.items[i], &r->body->parameters.items[i + 1]->type);
  Node *loop = ir_for(&e->b, count_of(e, r), r->firsts.items, r->body);
  for (int i = 0; i < loop->results.count; i++) note_loop_value(e, loop->results.items[i], r->site);
  return loop;
}

static Edges finish(Eval *e, Rolled *r) {
  Region *region = e->b.region;
  Handover h = {.regions = {r->body}, .condition = r->active, .heap_before = r->entry->heap};
  e->b.region = r->body;
  close_body(e, r, &h);
  e->b.region = region;

  const Node *loop = make_for(e, r);
  for (int i = 0; i < h.crossings.count; i++)
    h.crossings.items[i]->result = result_of(loop, h.crossings.items[i]->result);
  for (int i = 0; has_several_ways_out(r) && i < r->exits.count; i++)
    r->exits.items[i]->predicate = result_of(loop, r->exits.items[i]->predicate);
  handover_finish(e, &h);
  if (r->trips) edges_add(e, &r->exits, exhausted_edge(e, r, loop));
  return r->exits;
}

Edges loop_roll(Eval *e, const Loop *loop, const Trips *trips, Edge *entry) {
  Rolled r = {loop, trips, loop_site(e, loop), e->b.where, entry, .active_type.dtype = DTYPE_BOOL};
  edge_aim(entry, trips ? loop->end : loop->start); // a counted loop may make no trip
  for (int reg = 0; reg < entry->registers.count; reg++)
    if (entry->registers.items[reg].kind != VALUE_CELL && !edge_needs(e, entry, reg)) entry->registers.items[reg] = NIL;
  // Only the last pass counts, so each forgets the messages and the error of the one before.
  int message_count = e->b.kernel->messages.count;
  const Error *deferred = e->deferred;
  e->rolled_depth++;
  do {
    e->b.kernel->messages.count = message_count;
    e->deferred = deferred;
    evaluate_pass(e, &r);
  } while (widen_all(e, &r));
  if (--e->rolled_depth == 0 && e->deferred) {
    *e->b.kernel->arena->error = *e->deferred;
    arena_escape(e->b.kernel->arena);
  }
  return finish(e, &r);
}
