// Branches, loops, and the records of PRINT, TRAP and CHECK.
#include <sched.h>

#include "cpu/elements.h"
#include "cpu/program.h"

// Has the arithmetic that gives a scalar write it to `to`, if that is sure to run and nothing after it uses either.
static bool redirect(StepPlanner *p, size_t to, size_t from) {
  for (int place = p->steps->list.count - 1; place >= p->landing; place--) {
    Instruction *at = &p->steps->list.items[place];
    if (at->code < CODE_ADDRESS) return false;
    if (at->step.out == from && at->code >= FIRST_SCALAR) return at->step.out = to, true;
    const size_t used[] = {at->step.out, at->step.in[0], at->step.in[1], at->step.in[2], at->valid, at->other};
    for (int i = 0; i < COUNT_OF(used); i++)
      if (used[i] == to || used[i] == from) return false;
  }
  return false;
}

// Copies each source to its target as if all at once. The slot `spared` is still needed afterwards.
static void plan_moves(StepPlanner *p, const Location *targets, Node *const *sources, int count, size_t spared) {
  Location *from = NEW(p->arena, Location, count);
  for (int i = 0; i < count; i++) {
    from[i] = value_of(p, sources[i]);
    bool overwritten = from[i].offset == targets[i].offset && !is_dense(&from[i]);
    for (int j = 0; j < i; j++) overwritten |= from[i].offset == targets[j].offset;
    if (overwritten) from[i] = dense_copy(p, &from[i]);
  }
  for (int i = 0; i < count; i++) {
    bool alone = !targets[i].buffer && from[i].offset != spared;
    for (int j = 0; j < count && alone; j++)
      alone = j == i || (from[j].offset != from[i].offset && from[j].offset != targets[i].offset);
    if (from[i].offset != targets[i].offset && !(alone && redirect(p, targets[i].offset, from[i].offset)))
      plan_copy(p, &targets[i], &from[i]);
  }
}

// Gives the place of a jump that is taken unless the bool is true: if possible, the arithmetic that has just given it.
static int jump_unless(StepPlanner *p, size_t condition) {
  int last = p->steps->list.count - 1;
  const Instruction *at = last >= p->landing ? &p->steps->list.items[last] : NULL;
  if (!at || at->code < FIRST_SCALAR || at->step.out != condition)
    last = add_instruction(p, CODE_JUMP_UNLESS, (Step){.in = {condition}});
  p->landing = last + 1;
  return last;
}

// ---- IF

// A branch that only passes on a tile from before it need not copy that, if the result can have the tile's buffer.
static Location place_result(StepPlanner *p, const Node *node, const Location *results, int index) {
  int finish = p->lives[node->id].finish;
  for (int i = 0; i < 2; i++) {
    const Node *yield = node->regions[i]->yields.items[index];
    const Location *value = &p->values[yield->id];
    bool usable = value->buffer && value->buffer->end == finish && is_dense(value);
    for (int j = 0; j < index; j++) usable &= results[j].buffer != value->buffer;
    if (!usable) continue;
    Location result = *value;
    result.loan = NULL;
    return result;
  }
  const Type *type = &node->results.items[index]->type;
  Location result = new_value(p, type->dtype, &type->shape);
  keep_until(&result, finish);
  return result;
}

void plan_if(StepPlanner *p, const Node *node) {
  int count = node->results.count;
  Location condition = value_of(p, node->operands[0]), *results = NEW(p->arena, Location, count);
  for (int i = 0; i < count; i++) results[i] = place_result(p, node, results, i);
  int jump = jump_unless(p, condition.offset);
  for (int i = 0; i < 2; i++) {
    if (i && !count && !node->regions[1]->first) break;
    if (i) {
      int past = add_instruction(p, CODE_JUMP, (Step){0});
      land_jump(p, jump);
      jump = past;
    }
    plan_region(p, node->regions[i]);
    plan_moves(p, results, node->regions[i]->yields.items, count, 0);
  }
  land_jump(p, jump);
  for (int i = 0; i < count; i++) bind_value(p, node->results.items[i], results[i]);
}

// ---- FOR

// A loop that may be waiting for another block lets that one's thread have the core this often.
enum { SPINS = 1024 };

static bool run_yield(const Step *step, Thread *thread) {
  if (AT(int64_t, step->in[0]) % SPINS == SPINS - 1) sched_yield();
  return true;
}

// The carried values have the same places throughout, as parameters, yields and results. Index 0 is "go on?".
void plan_for(StepPlanner *p, const Node *node) {
  const Region *region = node->regions[0];
  int count = region->yields.count, finish = p->lives[node->id].finish;
  Location trips = value_of(p, node->operands[0]), counter = new_value(p, DTYPE_I64, &(Shape){0});
  Location *carried = NEW(p->arena, Location, count);
  carried[0] = new_value(p, DTYPE_BOOL, &(Shape){0});
  // The count is read after the first values have moved in.
  keep_until(&trips, finish);
  for (int i = 1; i < count; i++) {
    Location first = value_of(p, node->operands[i]);
    carried[i] = is_spent(p, &first) ? first : dense_copy(p, &first);
    keep_until(&carried[i], finish);
  }
  bind_value(p, region->parameters.items[0], counter);
  for (int i = 1; i < count; i++) {
    if (carried[i].buffer) {
      carried[i].buffer->end = p->now;
      carried[i].buffer->carried++;
    }
    bind_value(p, region->parameters.items[i], carried[i]);
  }

  int enter = add_instruction(p, CODE_ENTER, (Step){.out = counter.offset, .in = {trips.offset}});
  int64_t outer_cost = p->steps->cost;
  plan_region(p, region);
  Location go_on = value_of(p, region->yields.items[0]);
  int first = 1;
  for (int i = 1; i < count; i++) first &= go_on.offset != carried[i].offset; // or the moves would overwrite it
  plan_moves(p, carried + first, region->yields.items + first, count - first, go_on.offset);
  if (p->program->may_wait && !go_on.uniform) add_step(p, (Step){run_yield, .in = {counter.offset}}, 0);
  size_t cost = (size_t)(STEP_COST + p->steps->cost - outer_cost);
  Step step = {.out = counter.offset, .in = {trips.offset, first ? go_on.offset : carried[0].offset, cost}};
  int repeat = add_instruction(p, CODE_REPEAT, step);
  p->steps->list.items[repeat].distance = enter + 1 - repeat;
  land_jump(p, enter);
  p->steps->cost = outer_cost;
  p->program->loops_cost += (int64_t)cost;

  for (int i = 1; i < count; i++) {
    if (carried[i].buffer) carried[i].buffer->carried--;
    keep_until(&carried[i], finish);
    bind_value(p, node->results.items[i - 1], carried[i]);
  }
}

// ---- Records

typedef struct Report {
  const Node *node;
  uint64_t words;
  Location *values;
} Report;

// Where the record's values go, or NULL if it does not fit.
static uint64_t *start_record(const Report *report, const Thread *thread) {
  Records *records = report->node->op == OP_PRINT ? thread->launch->prints : thread->launch->traps;
  uint64_t first = __atomic_fetch_add(&records->used, report->words, __ATOMIC_RELAXED);
  if (first + report->words > records->capacity) return NULL;
  uint64_t *word = records->words + first;
  *word++ = thread->launch->tag + (uint64_t)report->node->at.index;
  for (int axis = 0; axis < GRID_RANK; axis++) *word++ = AT(uint64_t, axis * sizeof(int64_t));
  return word;
}

static Scalar element_of(const Thread *thread, const Location *value, int i) {
  return scalar_read(value->dtype,
                     thread->frame + value->offset + (is_splat(value) ? 0 : i * dtype_bytes(value->dtype)));
}

static bool run_failing_check(const Report *report, const Thread *thread) {
  const Location *values = report->values;
  int count = report->node->operand_count - CHECK_VALUES;
  bool fails = false;
  int64_t least = INT64_MAX;
  for (int i = 0, size = shape_size(&report->node->type.shape); i < size; i++) {
    if (!element_of(thread, &values[CHECK_SUSPECT], i).i || !element_of(thread, &values[CHECK_ACTIVE], i).i) continue;
    fails = true;
    if (count) least = LESSER(least, element_of(thread, &values[CHECK_VALUES], i).i);
  }
  uint64_t *word = fails ? start_record(report, thread) : NULL;
  for (int i = 0; word && i < count; i++)
    word[i] = (uint64_t)(i ? element_of(thread, &values[CHECK_VALUES + i], 0).i : least);
  return !fails || !thread->check; // a race that follows from the failure would be reported in its place
}

static bool run_element_check(const Step *step, Thread *thread) {
  return !memchr(&AT(char, step->in[0]), true, step->in[1]) || run_failing_check(step->plan, thread);
}

static bool run_report(const Step *step, Thread *thread) {
  const Report *report = step->plan;
  bool print = report->node->op == OP_PRINT;
  uint64_t *word = start_record(report, thread);
  if (!word) return print;
  for (const Location *value = report->values; value < report->values + report->node->operand_count; value++)
    for (int i = 0, size = shape_size(&value->shape); i < size; i++)
      *word++ = (uint64_t)scalar_read(value->dtype, thread->frame + value->offset + i * dtype_bytes(value->dtype)).i;
  return print;
}

void plan_report(StepPlanner *p, const Node *node) {
  Report *report = NEW(p->arena, Report, 1);
  *report = (Report){node, RECORD_HEADER, NEW(p->arena, Location, node->operand_count)};
  for (int i = 0; i < node->operand_count; i++) {
    report->values[i] = dense_value(p, value_of(p, node->operands[i]));
    report->words += (uint64_t)shape_size(&report->values[i].shape);
  }
  add_step(p, (Step){run_report, .plan = report}, 0);
}

void plan_check(StepPlanner *p, const Node *node) {
  Report *report = NEW(p->arena, Report, 1);
  *report =
      (Report){node, RECORD_HEADER + node->operand_count - CHECK_VALUES, NEW(p->arena, Location, node->operand_count)};
  for (int i = 0; i < node->operand_count; i++) {
    Location value = value_of(p, node->operands[i]);
    report->values[i] = is_splat(&value) ? value : dense_value(p, value);
  }
  const Location *suspect = &report->values[CHECK_SUSPECT];
  size_t size = is_splat(suspect) ? 1 : (size_t)shape_size(&suspect->shape);
  int jump = size == 1 ? jump_unless(p, suspect->offset) : -1;
  add_step(p, (Step){run_element_check, .in = {suspect->offset, size}, .plan = report}, 0);
  if (size == 1) land_jump(p, jump);
}
