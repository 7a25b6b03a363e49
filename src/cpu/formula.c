// Joins neighbouring calls of a chain into formulas. A loop of its own costs each operation a store and up to three
// loads. In a formula a result stays in registers for the next operation, and is stored only if another reads it.
#include "cpu/chain.h"
#include "cpu/elements.h"

typedef struct Writer {
  const ActionEntry *entries;
  const Chain *chain;
  Action actions[MOST_ACTIONS];
  int count;
  int held;   // the port whose value is in the registers, or -1
  int spared; // loads
} Writer;

// Its place among the entries, or -1.
static int find_action(const ActionEntry *entries, Op op, DType from, DType to, Holds holds) {
  for (const ActionEntry *entry = entries; entry->count; entry++)
    if (entry->op == op && entry->from == from && entry->to == to && entry->holds == holds)
      return (int)(entry - entries);
  return -1;
}

static int find_for_call(const ActionEntry *entries, const Call *call, Holds holds) {
  return call->entry ? find_action(entries, call->entry->op, call->entry->from, call->entry->to, holds) : -1;
}

static bool has_action(const ActionEntry *entries, const Call *call) {
  return find_for_call(entries, call, HOLDS_FIRST) >= 0 || find_for_call(entries, call, HOLDS_NONE) >= 0;
}

// As it is loaded and stored.
static DType moved_as(DType dtype) { return dtype_bytes(dtype) == sizeof(U32) ? DTYPE_U32 : dtype; }

static void add_action(Writer *w, int entry, const uint8_t *ports) {
  const ActionEntry *action = &w->entries[entry];
  int before = w->count;
  for (int i = 0; i < action->count && action->holds != HOLDS_ALL; i++)
    if (i != (int)action->holds) w->actions[w->count++] = (Action){(uint8_t)entry, .port = ports[i]};
  // One that reads nothing names a port that is sure to be in use.
  if (w->count == before) w->actions[w->count++] = (Action){(uint8_t)entry, .port = w->actions->port};
}

// Adds the call, if it can take what is held. Gives how many of its operands that is.
static int add_with_held(Writer *w, const Call *call) {
  int entry = find_for_call(w->entries, call, HOLDS_ALL);
  if (entry >= 0 && call->in[0] == w->held && call->in[1] == w->held) return add_action(w, entry, call->in), 2;
  for (int i = 0; i < 3; i++)
    if (call->in[i] == w->held && (entry = find_for_call(w->entries, call, (Holds)i)) >= 0)
      return add_action(w, entry, call->in), 1;
  return 0;
}

// A product of two others that is only added to what is held, or subtracted, need not displace that.
static bool add_with_product(Writer *w, const Call *product, const Call *sum) {
  const Port *between = &w->chain->ports.items[product->out];
  bool leads = sum->in[0] == product->out;
  if (product->entry->op != OP_MUL || product->entry->from != DTYPE_F32 || !between->scratch || between->readings > 1 ||
      product->in[0] == w->held || product->in[1] == w->held || sum->entry->from != DTYPE_F32 ||
      (sum->entry->op != OP_ADD && sum->entry->op != OP_SUB) || sum->in[!leads] != product->out ||
      sum->in[leads] != w->held)
    return false;
  Op op = (Op)(sum->entry->op == OP_ADD ? OP_ADD_TO_PRODUCT : leads ? OP_TAKE_FROM_PRODUCT : OP_TAKE_PRODUCT);
  add_action(w, find_action(w->entries, op, DTYPE_F32, DTYPE_F32, HOLDS_THIRD), product->in);
  return true;
}

static void add_with_none_held(Writer *w, const Call *call) {
  int entry = find_for_call(w->entries, call, HOLDS_NONE);
  if (entry >= 0) {
    add_action(w, entry, call->in);
    return;
  }
  DType dtype = moved_as(call->entry->from);
  add_action(w, find_action(w->entries, OP_CONVERT, dtype, dtype, HOLDS_NONE), call->in);
  w->held = call->in[0];
  add_with_held(w, call);
}

// Each result is followed by its store, which is taken back if the next call turns out to be its only reader.
static void write_actions(Writer *w, const Call *call, const Call *end) {
  for (int store = -1; call < end; call++) {
    int taken = add_with_held(w, call);
    if (!taken && call + 1 < end && add_with_product(w, call, call + 1)) call++, taken = 1, w->spared++;
    const Port *previous = taken ? &w->chain->ports.items[w->held] : NULL;
    if (previous && previous->scratch && previous->readings == taken)
      memmove(w->actions + store, w->actions + store + 1, (size_t)(--w->count - store) * sizeof(Action));
    if (!taken) add_with_none_held(w, call);
    w->spared += taken > 0;
    DType dtype = moved_as(call->entry->to);
    store = w->count, w->held = call->out;
    add_action(w, find_action(w->entries, OP_STORE, dtype, dtype, HOLDS_NONE), &call->out);
  }
}

static bool is_copy(const ActionEntry *a, const ActionEntry *b) {
  return a->op == b->op && a->from == b->from && a->to == b->to && a->holds == b->holds;
}

// Actions that have several entries take them in turn.
static void use_copies(Writer *w) {
  uint8_t uses[UINT8_MAX + 1] = {0};
  for (Action *action = w->actions; action < w->actions + w->count; action++) {
    for (int i = action->entry + 1; w->entries[i].count; i++)
      if (uses[i] < uses[action->entry] && is_copy(&w->entries[i], &w->entries[action->entry]))
        action->entry = (uint8_t)i;
    uses[action->entry]++;
  }
}

// What only these calls read needs no room for a whole piece.
static void place_locals(Writer *w, Chain *c, int end) {
  const Port *holders[MOST_LOCALS] = {0};
  for (Action *store = w->actions; store < w->actions + w->count; store++) {
    Port *port = &c->ports.items[store->port];
    if (w->entries[store->entry].op != OP_STORE) continue;
    int place = 0;
    while (place < MOST_LOCALS && holders[place] && holders[place]->last_reader > port->writer) place++;
    port->unused = port->scratch && port->last_reader < end && place < MOST_LOCALS;
    if (!port->unused) continue;
    holders[place] = port;
    for (Action *action = store; action < w->actions + w->count; action++)
      if (action->port == store->port) action->local = (uint8_t)(place + 1);
  }
}

static void join_calls(StepPlanner *p, Chain *c, int first, int end) {
  Writer w = {p->program->loops->actions, c, .held = -1};
  Call *calls = c->calls.items;
  write_actions(&w, calls + first, calls + end);
  // A selection is quicker here even by itself.
  if (!w.spared && calls[first].entry->op != OP_SELECT) return;
  for (int i = first; i < end; i++) {
    calls[i].entry = NULL, calls[i].loop = NULL, calls[i].first = first;
    c->ports.items[calls[i].out].unused = true;
  }
  place_locals(&w, c, end);
  use_copies(&w);
  Formula formula = {arena_copy(p->arena, w.actions, (size_t)w.count * sizeof(Action)), w.count, (w.count + 1) / 2};
  calls[end - 1].formula = arena_copy(p->arena, &formula, sizeof formula);
  calls[end - 1].hints = formula.hints;
}

void join_into_formulas(StepPlanner *p, Chain *c) {
  const Loops *loops = p->program->loops;
  if (!loops->run_formula || c->columns < loops->formula_columns) return;
  for (int first = 0, end = 0; first < c->calls.count; first = ++end) {
    while (end < c->calls.count && has_action(loops->actions, &c->calls.items[end])) end++;
    if (end > first) join_calls(p, c, first, end);
  }
}
