// Runs the instructions of proto.h on one edge, until it branches, returns or comes to a loop.
//
// A register that a closure captures moves to a cell of the heap, and comes back when its variable goes out of scope.
#include "front/host.h"
#include "front/loop.h"
#include "front/mistakes.h"

// ---- Registers

// A node takes the name of the first local from which it is read.
static Value get(Eval *e, int reg) {
  Value value = optional_settle(e, frame_peek(e, e->frame, reg));
  const Frame *frame = e->frame;
  bool is_node = value.kind == VALUE_NODE || value.kind == VALUE_VIEW;
  if (is_node && !value.node->name && !op_has(value.node->op, LEAF) && !frame->proto->source.library)
    value.node->name = kept_name(e, proto_local_name(frame->proto, frame->pc, reg));
  return value;
}

static void set(Eval *e, int reg, Value value) {
  Value *place = &e->frame->registers[reg];
  *(place->kind == VALUE_CELL ? heap_place(e, e->heap, place->cell) : place) = value;
  e->frame->writers[reg] = e->frame->pc;
}

static Values get_list(Eval *e, RegisterList registers) {
  Values open = registers.open ? e->frame->open : NO_VALUES;
  Values list = new_values(e, registers.count + open.count);
  for (int i = 0; i < registers.count; i++) list.items[i] = get(e, registers.first + i);
  for (int i = 0; i < open.count; i++) list.items[registers.count + i] = open.items[i];
  return list;
}

static void set_list(Eval *e, RegisterList registers, Values list) {
  for (int i = 0; i < registers.count; i++) set(e, registers.first + i, value_at(list, i));
  if (registers.open) e->frame->open = list;
}

// ---- Closures

static Upvalue upvalue_of(const Function *function, int index) {
  return function->upvalues ? function->upvalues[index] : (Upvalue){function, index};
}

static Value get_upvalue(Eval *e, int index) {
  Upvalue upvalue = upvalue_of(e->frame->function, index);
  return upvalue.owner ? host_upvalue(e, upvalue.owner, upvalue.index) : heap_get(e->heap, upvalue.index);
}

static void set_upvalue(Eval *e, int index, Value value) {
  Upvalue upvalue = upvalue_of(e->frame->function, index);
  if (upvalue.owner)
    FAIL(e, "a kernel cannot assign to the host's variable%s; keep results in a local, or store them in an array",
         upvalue_text(e, index));
  *heap_place(e, e->heap, upvalue.index) = value;
}

static int cell_for(Eval *e, int reg) {
  Value *place = &e->frame->registers[reg];
  if (place->kind != VALUE_CELL) {
    int cell = heap_new_slot(e, -1);
    *heap_place(e, e->heap, cell) = *place;
    *place = (Value){.kind = VALUE_CELL, .cell = cell};
  }
  return place->cell;
}

static Value make_closure(Eval *e, Proto *proto) {
  Upvalue *upvalues = NEW(e->scratch, Upvalue, proto->capture_count);
  for (int i = 0; i < proto->capture_count; i++) {
    const Capture *capture = &proto->captures[i];
    upvalues[i] = capture->in_register ? (Upvalue){NULL, cell_for(e, capture->index)}
                                       : upvalue_of(e->frame->function, capture->index);
  }
  return function_value(COPY(e, Function, {proto, .upvalues = upvalues}));
}

// Closures keep the cells, and the registers are free for other variables.
static void close_variables(Eval *e, int first) {
  for (int reg = first; reg < e->frame->proto->register_count; reg++)
    e->frame->registers[reg] = frame_peek(e, e->frame, reg);
}

// ---- Instructions that go straight on

static Value value_of(Eval *e, Operand operand) {
  switch (operand.kind) {
  case OPERAND_REGISTER: return get(e, operand.index);
  case OPERAND_UPVALUE: return get_upvalue(e, operand.index);
  case OPERAND_BOOLEAN: return boolean_value(e, operand.number.i);
  case OPERAND_INTEGER: return integer_value(e, operand.number.i);
  case OPERAND_FLOAT: return node_value(ir_float(&e->b, operand.number.f));
  case OPERAND_STRING: return (Value){.kind = VALUE_STRING, .string = operand.string};
  default: return NIL;
  }
}

// `..` groups to the right.
static Value concatenate(Eval *e, RegisterList parts) {
  int last = parts.first + parts.count - 1;
  Value result = get(e, last);
  for (int reg = last - 1; reg >= parts.first && !e->ended; reg--) result = operate_concat(e, get(e, reg), result);
  return result;
}

static void fill_table(Eval *e, const Instruction *i) {
  Table *table = value_of(e, i->object).table;
  Values items = get_list(e, i->list);
  for (int j = 0; j < items.count; j++) table_set(e, table, integer_value(e, i->items_before + j + 1), items.items[j]);
  table->border = i->items_before + items.count;
}

static void get_method(Eval *e, const Instruction *i) {
  Value object = optional_require(e, value_of(e, i->object));
  set_list(e, i->results, VALUES(operate_index(e, object, value_of(e, i->key)), object));
}

static Values varargs(Eval *e, Operand source) {
  if (source.kind == OPERAND_NONE) return e->frame->varargs;
  Table *table = value_of(e, source).table;
  Value field = table_field(e, table, "n");
  bool is_integer = is_numeric(field) && !dtype_is_float(field.node->type.dtype);
  int64_t count = is_integer ? demand_integer(e, field, "the 'n' of a vararg table") : -1;
  if (count < 0 || count > MAX_HOST_READS) FAIL(e, "vararg table has no proper 'n'");
  Values items = new_values(e, (int)count);
  for (int i = 0; i < items.count; i++) items.items[i] = table_fetch(e, table, integer_value(e, i + 1));
  return items;
}

static void step(Eval *e, const Instruction *i) {
  int result = i->results.first;
  switch (i->kind) {
  case DO_MOVE: set(e, result, value_of(e, i->source)); break;
  case DO_CLEAR: set_list(e, i->results, NO_VALUES); break;
  case DO_SET_UPVALUE: set_upvalue(e, i->upvalue, value_of(e, i->source)); break;
  case DO_GET_INDEX: set(e, result, operate_index(e, value_of(e, i->object), value_of(e, i->key))); break;
  case DO_SET_INDEX: operate_newindex(e, value_of(e, i->object), value_of(e, i->key), value_of(e, i->value)); break;
  case DO_GET_METHOD: get_method(e, i); break;
  case DO_NEW_TABLE: set(e, result, table_value(table_new(e))); break;
  case DO_SET_LIST: fill_table(e, i); break;
  case DO_OPERATE: {
    Value left = value_of(e, i->left), right = value_of(e, i->right);
    set(e, result, operate(e, i->event, left, right));
    break;
  }
  case DO_NOT: set(e, result, node_value(ir_unary(&e->b, OP_NOT, truth_of(e, value_of(e, i->source))))); break;
  case DO_LENGTH: set(e, result, operate_length(e, value_of(e, i->source))); break;
  case DO_CONCAT: set(e, result, concatenate(e, i->list)); break;
  case DO_CALL: set_list(e, i->results, eval_call(e, value_of(e, i->callee), get_list(e, i->list))); break;
  case DO_VARARG: set_list(e, i->results, varargs(e, i->source)); break;
  case DO_PACK_VARARG: set(e, result, table_value(table_pack(e, e->frame->varargs))); break;
  case DO_CLOSURE: set(e, result, make_closure(e, i->child)); break;
  case DO_CLOSE: close_variables(e, i->first_closed); break;
  default: FAIL(e, "a kernel cannot have %s", i->feature);
  }
}

// ---- Instructions that choose where to go

static Node *test(Eval *e, const Instruction *i) {
  if (i->test == TEST_TRUTH) return truth_of(e, value_of(e, i->source));
  Value left = value_of(e, i->left), right = value_of(e, i->right);
  if (i->test == TEST_EQUAL) return operate_equal(e, left, right);
  return operate_order(e, i->test == TEST_LESS ? OP_LT : OP_LE, left, right);
}

static void follow(Edge *edge, const Instruction *jump) {
  edge_aim(edge, jump->target);
  if (jump->repeats) edge->position = position_again(jump->repeats);
}

// The edge as a set of one; or none, if it has met an `error`.
static Edges only(Eval *e, Edge *edge) {
  Edges edges = {0};
  edge->heap = e->heap;
  if (!e->ended) edges_add(e, &edges, edge);
  e->ended = false;
  return edges;
}

// Each way from a test of truth knows more of the value than was known before it: whether an optional is there, or
// which boolean it is. `staying` is NULL if the jump is certain.
static void learn_from_test(Eval *e, const Instruction *i, Edge *jumping, Edge *staying) {
  int reg = i->source.index;
  if (i->results.count) { // `a or b` and `a and b` hand on `a` as they jump
    Value tested = get(e, reg);
    set(e, i->results.first,
        is_boolean(tested) && staying ? boolean_value(e, i->jump_if) : optional_given(e, tested, i->jump_if));
  } else if (staying) {
    Value tested = jumping->registers.items[reg];
    staying->registers.items[reg] = optional_given(e, tested, !i->jump_if);
    jumping->registers.items[reg] = optional_given(e, tested, i->jump_if);
  }
}

// Takes the jump of the current instruction where `condition` equals `jump_if`, and elsewhere goes on after it.
static Edges branch(Eval *e, Edge *edge, const Instruction *jump, Node *condition, bool jump_if) {
  // A tile's branch gives its shape to what it selects, even where all its elements are known to go one way.
  const Node *known = is_scalar(condition) ? ir_as_constant(condition) : NULL;
  if (ir_as_constant(condition)) note_known_choice(e);
  if (e->ended) return only(e, edge);
  if (known && known->at.constant.i != jump_if) {
    edge_aim(edge, edge->pc + 1);
    return only(e, edge);
  }
  edge->heap = e->heap;
  Edge *staying = known ? NULL : edge_copy(e, edge);
  if (staying) edge_aim(staying, edge->pc + 1);
  if (jump->kind == DO_BRANCH && jump->test == TEST_TRUTH) learn_from_test(e, jump, edge, staying);
  follow(edge, jump);
  Edges edges = only(e, edge);
  if (!staying) return edges;
  Node *negation = ir_unary(&e->b, OP_NOT, condition);
  edge->predicate = jump_if ? condition : negation;
  staying->predicate = jump_if ? negation : condition;
  edge->where = staying->where = e->b.where;
  edges_add(e, &edges, staying);
  return edges;
}

// Loops over floats, and those whose bounds are tiles, add and compare as a `while` would. This starts such a trip, and
// gives the condition for making it.
static Node *within_bounds(Eval *e, const ForRegisters *loop, bool entering) {
  Builder *b = &e->b;
  Node *value = get(e, loop->index).node, *last = get(e, loop->limit).node, *step = get(e, loop->step).node;
  set(e, loop->variables.first, node_value(value));
  Node *rising = ir_binary(b, OP_LT, ir_integer(b, 0), step);
  if (!entering) return ir_select(b, rising, ir_binary(b, OP_LE, value, last), ir_binary(b, OP_LE, last, value));
  // Lua asks only whether to skip the loop, so one over floats makes a trip even with a NaN.
  return ir_unary(b, OP_NOT, ir_select(b, rising, ir_binary(b, OP_LT, last, value), ir_binary(b, OP_LT, value, last)));
}

static Edges start_numeric_for(Eval *e, Edge *edge, const Instruction *i) {
  Node *first = loop_bound(e, value_of(e, i->first), "initial value");
  Node *last = loop_bound(e, value_of(e, i->limit), "limit");
  Node *step = loop_bound(e, value_of(e, i->step), "step");
  bool integers = first->type.dtype == DTYPE_I64 && step->type.dtype == DTYPE_I64;
  if (integers && dtype_is_float(last->type.dtype)) // to a loop over integers, NaN is below them all
    last = ir_select(&e->b, ir_binary(&e->b, OP_EQ, last, last), last, ir_float(&e->b, -__builtin_inf()));
  edge->heap = e->heap;
  if (integers && is_scalar(first) && is_scalar(last) && is_scalar(step)) {
    int pc = e->frame->pc;
    Edges edges = loop_run_counted(e, edge, first, last, step);
    if (e->frame->pc == pc) note_known_choice(e); // it makes no trip
    return edges;
  }
  if (!integers) first = as_lua_number(e, ir_astype(&e->b, first, DTYPE_F64));
  const ForRegisters *loop = i->for_registers;
  set(e, loop->index, node_value(first));
  set(e, loop->limit, node_value(last));
  set(e, loop->step, node_value(step));
  return branch(e, edge, i, within_bounds(e, loop, true), false);
}

static Edges repeat_numeric_for(Eval *e, Edge *edge, const Instruction *i) {
  const ForRegisters *loop = i->for_registers;
  if (e->frame->counted) {
    edge->registers.items[loop->index] = NIL; // it may be the variable too, which each trip is given anew
    follow(edge, i);
    edge->pc = e->frame->pc; // it may yet leave, so it needs what this instruction does
    return only(e, edge);
  }
  set(e, loop->index, operate(e, EVENT_ADD, get(e, loop->index), get(e, loop->step)));
  return branch(e, edge, i, within_bounds(e, loop, false), true);
}

// `next` is the loop's GENERIC_NEXT. The first trip enters the loop, and the others go back to its start.
static Edges call_iterator(Eval *e, Edge *edge, const Instruction *next, bool entering) {
  const ForRegisters *loop = next->for_registers;
  Values arguments = new_values(e, 2);
  arguments.items[0] = get(e, loop->state);
  arguments.items[1] = get(e, loop->control);
  set_list(e, loop->variables, eval_call(e, value_of(e, next->callee), arguments));
  Value control = usable(e, get(e, loop->variables.first));
  set(e, loop->control, control);
  if (entering && control.kind == VALUE_NIL) note_known_choice(e);
  if (control.kind == VALUE_NIL)
    edge_aim(edge, next->repeats->end + 1);
  else if (entering)
    edge_aim(edge, next->target);
  else
    follow(edge, next);
  return only(e, edge);
}

static Edges transfer(Eval *e, Edge *edge, const Instruction *i) {
  switch (i->kind) {
  case DO_JUMP: follow(edge, i); return only(e, edge);
  case DO_NUMERIC_START: return start_numeric_for(e, edge, i);
  case DO_NUMERIC_NEXT: return repeat_numeric_for(e, edge, i);
  case DO_GENERIC_START: move_to(e, i->target); return call_iterator(e, edge, &e->frame->proto->code[i->target], true);
  case DO_GENERIC_NEXT: return call_iterator(e, edge, i, false);
  case DO_RETURN:
    edge->registers = get_list(e, i->list);
    edge->position = RETURNED;
    return only(e, edge);
  default: return branch(e, edge, i, test(e, i), i->jump_if);
  }
}

static Edges run(Eval *e, Edge *edge, int64_t limit) {
  Frame *frame = e->frame;
  const Instruction *code = frame->proto->code;
  frame->registers = edge->registers.items;
  e->heap = edge->heap;
  move_to(e, edge->pc);
  // A trip starts where its loop does, and must not enter that loop again.
  const Loop *entered = frame->loop && frame->loop->start == edge->pc ? frame->loop->inner : code[edge->pc].opens;
  if (entered) return loop_run(e, entered, edge);
  for (;;) {
    const Instruction *i = &code[edge->pc];
    if (i->line != code[frame->pc].line) move_to(e, edge->pc);
    frame->pc = edge->pc;
    spend(e, 1);
    if (chooses_where_to_go(i)) return transfer(e, edge, i);
    step(e, i);
    edge_aim(edge, edge->pc + 1);
    if (e->ended || edge->position >= limit || code[edge->pc].opens) return only(e, edge);
  }
}

typedef struct Execution {
  Eval *e;
  Edge *edge;
  int64_t limit;
  Edges edges;
} Execution;

static void run_execution(void *context) {
  Execution *execution = context;
  execution->edges = run(execution->e, execution->edge, execution->limit);
}

// An error stops here on its way out, while the frame that it came from can still be seen.
Edges execute(Eval *e, Edge *edge, int64_t limit) {
  Arena *arena = e->b.kernel->arena;
  const Frame *frame = e->frame;
  Execution execution = {e, edge, .limit = limit};
  if (arena_run(arena, run_execution, &execution, arena->error)) return execution.edges;
  mistake_explain(e, frame);
  arena_escape(arena);
}
