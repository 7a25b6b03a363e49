// Calls. Every call is inlined: the callee's edges are walked until all have returned.
#include <string.h>

#include "front/complex.h"
#include "front/flow.h"
#include "front/host.h"
#include "front/mistakes.h"

// ---- Lua functions

// Recursion may end once the conditions that lead here are known. Those that need no loop unrolled are tried first.
static _Noreturn void fail_too_deep(Eval *e) {
  const char *reason = "the depth of this recursion must be known at compile time";
  for (int modest = 1; modest >= 0; modest--)
    for (const Condition *condition = e->conditions; condition; condition = condition->outer)
      blame(e, condition->node, reason, modest);
  FAIL(e, "calls are nested more than %d deep; a kernel inlines every call, so %s", MAX_CALL_DEPTH, reason);
}

static Frame new_frame(Eval *e, const Function *function, Values arguments) {
  const Frame *outer = e->frame;
  Proto *proto = function->proto;
  Frame frame = {proto, function, .caller = e->b.where, .writers = NEW(e->scratch, int, proto->register_count)};
  frame.depth = outer ? outer->depth + 1 : 0;
  frame.site = hash_pair(outer ? hash_pair(outer->site, (uint64_t)outer->pc) : 0, (uintptr_t)proto);
  int fixed = proto->parameter_count;
  if (arguments.count > fixed) frame.varargs = (Values){arguments.items + fixed, arguments.count - fixed};
  return frame;
}

static Values call_lua(Eval *e, const Function *function, Values arguments) {
  Frame *outer = e->frame;
  const Proto *proto = function->proto;
  if (outer && outer->depth == MAX_CALL_DEPTH) fail_too_deep(e);
  // An empty function, or one that the launch gave, may be how the user turns the kernel's effects off.
  if (outer && (proto->is_empty || (function->host && function->host->argument))) note_known_choice(e);
  Frame frame = new_frame(e, function, arguments);
  Edge *entry = COPY(e, Edge, {.registers = new_values(e, proto->register_count), .heap = e->heap});
  for (int i = 0; i < proto->parameter_count; i++) entry->registers.items[i] = value_at(arguments, i);

  e->frame = &frame;
  if (proto->tangle >= 0) {
    move_to(e, proto->tangle);
    FAIL(e, "a kernel cannot jump into the middle of a loop; write it with while, repeat or for");
  }
  Edges edges = {0};
  edges_add(e, &edges, entry);
  edges = walk(e, edges, RETURNED);
  e->frame = outer;
  e->b.where = frame.caller;
  e->ended = !edges.count;
  if (e->ended) return NO_VALUES;
  e->heap = edges.items[0]->heap;
  return edges.items[0]->registers;
}

// ---- Intrinsics

static Values call_intrinsic(Eval *e, const Function *function, Values arguments) {
  const Intrinsic *intrinsic = function->intrinsic;
  bool takes_numbers = function->operation || !strncmp(intrinsic->name, "math.", strlen("math."));
  for (int i = 0; i < arguments.count; i++) {
    Value *argument = &arguments.items[i];
    if (takes_numbers) *argument = optional_require(e, *argument);
    bool is_asserted = argument->kind == VALUE_OPTIONAL && i == 0 && !strcmp(intrinsic->name, "assert");
    if (!is_asserted) usable(e, *argument);
  }
  e->callee = function;
  // A write whose mask is known to be false leaves no node.
  e->may_be_switched_off |= strstr(intrinsic->name, "store") || strstr(intrinsic->name, "scatter");
  Call call = {e, &e->b, intrinsic->name, intrinsic->data, arguments};
  mistake_refuse_loose_sides(&call);
  return intrinsic->run(&call);
}

// ---- Any value

// For a method that is missing.
static const char *method_advice(Eval *e, Value object) {
  const Instruction *lookup = method_lookup(e);
  if (!lookup || lookup->key.kind != OPERAND_STRING) return "";
  if (object.kind == VALUE_NODE || object.kind == VALUE_VIEW)
    return arena_format(e->scratch, "; in a kernel %s has only the tile operations%s", value_text(e, object),
                        object.kind == VALUE_VIEW ? ", such as load and store" : "");
  bool is_operation = tile_intrinsic(lookup->key.string->bytes);
  return object.kind == VALUE_TABLE && is_operation ? "; a table is not an array: make one with gpu.array" : "";
}

static const char *c_function_advice(const char *name, Value first) {
  if (strstr(name, ".rand")) return ", or use gpu.random";
  return first.kind == VALUE_NODE && !is_scalar(first.node) ? ", or write it from tile operations" : "";
}

static _Noreturn void fail_to_call(Eval *e, Value callee, Values arguments) {
  const char *variable = variable_text(e, callee);
  if (callee.kind == VALUE_FUNCTION && callee.function->operation)
    FAIL(e, "gpu.%s cannot be called inside a kernel; call it on the host and pass the result in",
         callee.function->operation);
  if (callee.kind == VALUE_FUNCTION)
    FAIL(e, "a kernel cannot call the C function '%s'; call it on the host and pass the result in%s",
         callee.function->host->name, c_function_advice(callee.function->host->name, value_at(arguments, 0)));
  if (callee.kind == VALUE_OPAQUE)
    FAIL(e, "attempt to call a %s value%s; a kernel can call plain Lua functions, but not other kernels",
         type_name(callee), variable);
  FAIL(e, "attempt to call a %s value%s%s", type_name(callee), variable,
       callee.kind == VALUE_NIL ? method_advice(e, value_at(arguments, 0)) : "");
}

Values eval_call(Eval *e, Value function, Values arguments) {
  if (e->ended) return NO_VALUES;
  if (usable(e, function).kind == VALUE_TABLE) {
    Value method = metafield(e, function, "__call");
    if (method.kind != VALUE_FUNCTION) fail_to_call(e, function, arguments);
    Values all = new_values(e, arguments.count + 1);
    for (int i = 0; i < all.count; i++) all.items[i] = i ? arguments.items[i - 1] : function;
    return eval_call(e, method, all);
  }
  if (function.kind != VALUE_FUNCTION) fail_to_call(e, function, arguments);
  const Function *callee = function.function;
  for (int i = 0; callee->operation && i < arguments.count; i++)
    arguments.items[i] = optional_require_items(e, arguments.items[i]);
  Value for_complex = callee->operation ? complex_operation(e, callee->operation, arguments) : NIL;
  if (for_complex.kind == VALUE_FUNCTION) callee = for_complex.function;
  if (callee->operation && !callee->intrinsic) {
    Value operation = host_operation(e, callee->operation, true);
    if (operation.kind == VALUE_FUNCTION) callee = operation.function;
  }
  if (callee->intrinsic) return call_intrinsic(e, callee, arguments);
  if (!callee->proto) fail_to_call(e, function, arguments);
  return call_lua(e, callee, arguments);
}

// What the function does to the heap is dropped, since its nodes cannot be seen outside the region.
Values eval_call_straight(Eval *e, Region *region, Value function, Values arguments) {
  Builder builder = e->b;
  Node *mask = e->mask;
  bool straight = e->straight;
  Heap *before = heap_copy(e, e->heap);

  e->b.region = region;
  e->b.before = NULL;
  e->mask = NULL;
  e->straight = true;
  Values results = eval_call(e, function, arguments);
  if (e->ended) FAIL(e, "this function must return a value, and it always raises an error");
  for (int slot = -1; (slot = heap_next_difference(e, before, e->heap, slot + 1)) >= 0;)
    if (heap_has(e, before, slot))
      FAIL(e, "a function that combines elements cannot assign to anything outside itself");
  for (int i = 0; i < results.count; i++) usable(e, results.items[i]);
  e->heap = before;
  e->b = builder;
  e->mask = mask;
  e->straight = straight;
  return results;
}
