// An attempt starts with arguments run-time and loops rolled. When it needs a value that is not known, the IR built so
// far shows what that value depends on. Those numbers, extents and loops are marked, and the next attempt fixes or
// unrolls them. Each restart marks something new, so this ends.
#include "base/format.h"
#include "front/eval.h"

void spend(Eval *e, int steps) {
  const Kernel *kernel = e->b.kernel;
  e->compile->steps += steps;
  if (kernel->node_count > MAX_NODES)
    FAIL(e, "this kernel is too large: unrolled and inlined, it has more than %d operations", MAX_NODES);
  if (e->compile->steps > MAX_STEPS)
    FAIL(e, "this kernel is too large: compiling it takes more than %d steps; look for loops that unroll", MAX_STEPS);
  if (e->scratch->bytes + kernel->arena->bytes > MAX_COMPILE_BYTES)
    FAIL(e, "this kernel is too large: compiling it takes more than %d MB; look for loops that unroll",
         MAX_COMPILE_BYTES >> 20);
}

// ---- Marks

// Why a mark was made.
typedef struct Mark {
  const Where *where; // with its callers
  const char *reason;
} Mark;

bool marked(const Eval *e, uint64_t key) { return map_find(&e->compile->marks, key); }

void note_loop_value(Eval *e, const Node *value, uint64_t site) {
  map_put(e->scratch, &e->loops, (uint64_t)value->id, COPY(e, uint64_t, site));
}

typedef struct Trace {
  VECTOR(uint64_t) causes; // not marked yet
  bool beyond_arguments;   // it depends on more than numbers and extents
} Trace;

static void add_cause(Eval *e, Trace *trace, uint64_t key) {
  if (!marked(e, key)) PUSH(e->scratch, trace->causes, key);
}

static Trace trace_causes(Eval *e, Node *root, bool modest) {
  Trace trace = {0};
  Map seen = {0};
  Nodes pending = {0};
  PUSH(e->scratch, pending, root);
  while (pending.count && !(modest && trace.beyond_arguments)) {
    Node *node = pending.items[--pending.count];
    if (map_find(&seen, (uint64_t)node->id)) continue;
    map_put(e->scratch, &seen, (uint64_t)node->id, node);
    spend(e, 1);
    const uint64_t *loop = map_find(&e->loops, (uint64_t)node->id);
    if (loop) {
      add_cause(e, &trace, *loop);
      trace.beyond_arguments = true;
    } else if (node->op == OP_NUMBER) {
      add_cause(e, &trace, e->numbers.items[node->at.index].path);
    } else if (node->op == OP_EXTENT) {
      add_cause(e, &trace, hash_pair(e->arrays.items[node->at.index].path, (uint64_t)node->at.axis));
    } else if (node->op == OP_RESULT && node->owner->op == OP_IF) {
      PUSH(e->scratch, pending, node->owner->operands[0]);
      for (int side = 0; side < 2; side++)
        PUSH(e->scratch, pending, node->owner->regions[side]->yields.items[node->at.index]);
    } else if (op_has(node->op, ELEMENTWISE) && is_scalar(node)) {
      for (int i = 0; i < node->operand_count; i++) PUSH(e->scratch, pending, node->operands[i]);
    } else if (node->op != OP_CONSTANT) {
      trace.beyond_arguments = true;
    }
  }
  return trace;
}

bool depends_on_data(Eval *e, Node *node) {
  Map seen = {0};
  Nodes pending = {0};
  PUSH(e->scratch, pending, node);
  while (pending.count) {
    node = pending.items[--pending.count];
    if (map_find(&seen, (uint64_t)node->id)) continue;
    map_put(e->scratch, &seen, (uint64_t)node->id, node);
    spend(e, 1);
    if (!is_scalar(node)) return true;
    if (node->op == OP_RESULT && (node->owner->op == OP_IF || node->owner->op == OP_FOR)) {
      const Node *owner = node->owner;
      for (int i = 0; i < owner->operand_count; i++) PUSH(e->scratch, pending, owner->operands[i]);
      for (int side = 0; side < (owner->op == OP_IF ? 2 : 1); side++) {
        const Nodes *yields = &owner->regions[side]->yields;
        for (int i = 0; i < yields->count; i++)
          if (owner->op == OP_FOR || i == node->at.index) PUSH(e->scratch, pending, yields->items[i]);
      }
    } else if (op_has(node->op, ELEMENTWISE)) {
      for (int i = 0; i < node->operand_count; i++) PUSH(e->scratch, pending, node->operands[i]);
    } else if (node->op == OP_PARAMETER) { // of a loop that is still open: only its type tells where it comes from
      if (!node->type.weak && !dtype_is_integer(node->type.dtype)) return true;
    } else if (node->op != OP_CONSTANT && node->op != OP_NUMBER && node->op != OP_EXTENT) {
      return true;
    }
  }
  return false;
}

// The user's lines in a chain of calls, copied so that they outlast the attempt.
static const Where *lasting_where(Arena *arena, const Where *where) {
  where = where_of_user(where);
  if (!where) return NULL;
  Where copy = {arena_format(arena, "%s", where->chunk), .line = where->line,
                .caller = lasting_where(arena, where->caller)};
  return arena_copy(arena, &copy, sizeof copy);
}

static void restart_if_marking(Eval *e, const Trace *trace, const char *reason) {
  if (!trace->causes.count) return;
  Arena *arena = &e->compile->arena;
  Mark *mark = NEW(arena, Mark, 1);
  mark->where = lasting_where(arena, e->b.where);
  mark->reason = arena_format(arena, "%s", reason);
  for (int i = 0; i < trace->causes.count; i++) map_put(arena, &e->compile->marks, trace->causes.items[i], mark);
  e->compile->restart = true;
  arena_escape(e->b.kernel->arena);
}

void blame(Eval *e, Node *node, const char *reason, bool modest) {
  Trace trace = trace_causes(e, node, modest);
  if (!(modest && trace.beyond_arguments)) restart_if_marking(e, &trace, reason);
}

void blame_for_loop(Eval *e, uint64_t site, Node *node, bool modest) {
  const Mark *mark = map_find(&e->compile->marks, site);
  const Where *where = e->b.where;
  if (mark) e->b.where = mark->where;
  blame(e, node, mark ? mark->reason : "this loop's number of trips must be known at compile time", modest);
  e->b.where = where;
}

static const char *line_text(Eval *e, const Where *where) {
  where = where_of_user(where);
  return where ? arena_format(e->scratch, " at %s:%d", where->chunk, where->line) : "";
}

void blame_poison(Eval *e, const Poison *poison, const char *problem) {
  const char *first = value_text(e, poison->sides[0]), *second = value_text(e, poison->sides[1]);
  const char *place = line_text(e, poison->where), *reason;
  Trace trace = {0};
  if (!poison->condition) {
    reason = arena_format(e->scratch, "%s, which changes from %s to %s in the loop%s", problem, first, second, place);
    add_cause(e, &trace, poison->loop);
  } else if (poison->sides[1].kind == VALUE_ABSENT) {
    reason = arena_format(e->scratch, "%s: %s cannot differ for each element of %s, as the loop%s needs", problem,
                          first, value_text(e, node_value(poison->condition)), place);
  } else {
    const char *cause = poison->by_key                 ? "run-time key"
                        : is_scalar(poison->condition) ? "run-time branch"
                                                       : "branch on each element of a tile";
    reason =
        arena_format(e->scratch, "%s, which is %s or %s depending on a %s%s", problem, first, second, cause, place);
    trace = trace_causes(e, poison->condition, false);
  }
  restart_if_marking(e, &trace, reason);
  FAIL(e, "%s; only numbers and tiles that fit together, or only booleans, can be chosen at run time", reason);
}

void fail_to_unroll(Eval *e, uint64_t site, const char *obstacle) {
  const Mark *mark = map_find(&e->compile->marks, site);
  if (!mark) FAIL(e, "this loop must be unrolled, but %s", obstacle);
  const char *place = line_text(e, e->b.where);
  e->b.where = mark->where;
  FAIL(e, "%s; that needs the loop%s to be unrolled, but %s", mark->reason, place, obstacle);
}

// ---- Demands

const Node *demand_constant(Eval *e, Node *node, const char *what) {
  if (!is_scalar(node))
    FAIL(e, "%s must be known at compile time, so it cannot be %s", what, value_text(e, node_value(node)));
  const Node *known = ir_as_constant(node);
  if (known) return known;
  const char *reason = arena_format(e->scratch, "%s must be known at compile time", what);
  blame(e, node, reason, false);
  FAIL(e, "%s, but it depends on a block id, a stride or an array's contents", reason);
}

int64_t demand_integer(Eval *e, Value value, const char *what) {
  if (is_numeric(usable(e, value)) && is_scalar(value.node)) {
    const Node *known = demand_constant(e, value.node, what);
    Scalar number = known->at.constant;
    if (!dtype_is_float(known->type.dtype)) return number.i;
    if (float_is_integer(number.f)) return (int64_t)number.f;
  }
  FAIL(e, "%s must be an integer, not %s", what, value_text(e, value));
}

bool demand_truth(Eval *e, Value value, const char *what) {
  return demand_constant(e, truth_of(e, value), what)->at.constant.i;
}

const char *demand_string(Eval *e, Value value, const char *what) {
  value = definite(e, value);
  if (value.kind != VALUE_STRING) FAIL(e, "%s must be a string, not %s", what, value_text(e, value));
  return value.string->bytes;
}
