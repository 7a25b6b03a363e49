#include "runtime/trace.h"

#include <math.h>
#include <string.h>

#include "runtime/program.h"

// A program may be freed and its address used again, so that alone does not tell that it has been met.
typedef struct Met {
  const Program *program;
  int node_count;
  uint64_t code;
  int least_read, most_read; // the elements of its tiles that come from memory
  bool piles_up;             // every element of an array may be added to one place, in turn
} Met;

typedef struct Noting {
  WorkTrace *trace;
  const Work *work;
  Arena scratch;
  uint64_t code;
} Noting;

static void hash_program(void *context) {
  Noting *noting = context;
  noting->code = program_digest(&noting->scratch, noting->work->launch.program).low;
}

static bool is_in_loop(const Node *node) {
  const Node *owner = node->region->owner;
  return owner && (owner->op == OP_FOR || is_in_loop(owner));
}

// Narrow floats that are only loaded have been rounded once, alike for every run. Roundings that repeat add up.
static double roundoff_of(const Node *node) {
  DType dtype = node->type.dtype;
  bool rounds = node->op == OP_CONVERT || node->op == OP_ATOMIC;
  if (node->op == OP_MMA && (node->at.tf32 || dtype_bytes(node->operands[0]->type.dtype) == 1)) return 0x1p-11;
  if (!dtype_is_float(dtype) || node->op == OP_VIEW) return 0;
  if (dtype_is_narrow(dtype) && rounds)
    return (dtype == DTYPE_F16 ? 0x1p-11 : 0x1p-8) * (node->op == OP_ATOMIC || is_in_loop(node) ? 4 : 1);
  return dtype == DTYPE_F64 ? 0x1p-53 : 0x1p-24;
}

static void inspect(WorkTrace *trace, Met *met, const Region *region) {
  EACH_NODE (node, region) {
    int size = node->op == OP_VIEW ? 0 : shape_size(&node->type.shape);
    met->piles_up |= node->op == OP_ATOMIC && size > 1;
    if (op_has(node->op, READS) && node->op != OP_ATOMIC) {
      if (!met->least_read || size < met->least_read) met->least_read = size;
      if (size > met->most_read) met->most_read = size;
    }
    trace->roundoff = fmax(trace->roundoff, roundoff_of(node));
    for (int i = 0; i < node->operand_count; i++) trace->unordered |= node->operands[i]->op == OP_ATOMIC;
    for (int i = 0; i < 2 && node->regions[i]; i++) inspect(trace, met, node->regions[i]);
  }
  for (int i = 0; i < region->yields.count; i++) trace->unordered |= region->yields.items[i]->op == OP_ATOMIC;
}

static const Met *note_program(Noting *noting) {
  WorkTrace *trace = noting->trace;
  const Program *program = noting->work->launch.program;
  for (int i = 0; i < trace->met.count; i++) {
    const Met *met = &trace->met.items[i];
    if (met->program == program && met->node_count == program->kernel->node_count) return met;
  }
  bool hashed = arena_run(&noting->scratch, hash_program, noting, trace->arena.error);
  arena_free(&noting->scratch);
  if (!hashed) arena_escape(&trace->arena);
  bool is_new = true;
  for (int i = 0; i < trace->met.count; i++) is_new &= trace->met.items[i].code != noting->code;
  if (is_new) trace->code += noting->code;
  Met met = {.program = program, .node_count = program->kernel->node_count, .code = noting->code};
  if (program->source)
    trace->unordered = met.piles_up = true, trace->roundoff = fmax(trace->roundoff, 0x1p-24);
  else if (trace->thorough)
    inspect(trace, &met, program->kernel->body);
  PUSH(&trace->arena, trace->met, met);
  return &trace->met.items[trace->met.count - 1];
}

// A sum can run through a tile, then a block's tiles, and then the blocks.
static void note_sizes(WorkTrace *trace, const Met *met, const Work *work) {
  const int64_t *grid = work->launch.grid->blocks;
  int64_t elements = 0, blocks = grid[0] * grid[1] * grid[2];
  for (int i = 0; i < work->use_count; i++) {
    int64_t spanned = (int64_t)work->uses[i].bytes / dtype_bytes(work->launch.arguments->arrays[i]->dtype);
    if (elements < spanned) elements = spanned;
  }
  if (trace->largest < elements) trace->largest = elements;
  trace->chain += met->piles_up
                      ? elements
                      : met->most_read + elements / (blocks * (met->least_read ? met->least_read : 1)) + blocks;
}

static Written *find_written(const WorkTrace *trace, const Buffer *buffer) {
  for (int i = 0; i < trace->writes.count; i++)
    if (trace->writes.items[i].use.buffer == buffer) return &trace->writes.items[i];
  return NULL;
}

static void note_write(WorkTrace *trace, const Work *work, int index) {
  const Use *use = &work->uses[index];
  if (!find_written(trace, use->buffer)) {
    PUSH(&trace->arena, trace->writes, (Written){.use = *use, .dtype = DTYPE_COUNT});
    buffer_hold(use->buffer);
  }
  Written *written = find_written(trace, use->buffer);
  use_widen(&written->use, use);
  written->consumed = false;
  if (work->kind != WORK_LAUNCH || written->dtype != DTYPE_COUNT) return;
  const ArrayParameter *array = &work->launch.program->kernel->arrays.items[index];
  written->dtype = array->is_complex && array->dtype == DTYPE_U64 ? DTYPE_F32 : array->dtype;
  if (array->name) written->name = arena_format(&trace->arena, "%s", array->name);
}

static void note(void *context) {
  WorkTrace *trace = ((Noting *)context)->trace;
  const Work *work = ((Noting *)context)->work;
  const Met *met = work->kind == WORK_LAUNCH ? note_program(context) : NULL;
  if (!trace->thorough) return;
  if (met) note_sizes(trace, met, work);
  for (int i = 0; i < work->use_count; i++) {
    Written *written = find_written(trace, work->uses[i].buffer);
    if (written && !work->uses[i].writes) written->consumed = true;
  }
  for (int i = 0; i < work->use_count; i++)
    if (work->uses[i].writes && work->uses[i].bytes && work->uses[i].buffer->serial <= trace->newest)
      note_write(trace, work, i);
}

bool trace_note(WorkTrace *trace, const Work *work, Error *error) {
  for (; trace; trace = trace->outer)
    if (!arena_run(&trace->arena, note, &(Noting){.trace = trace, .work = work}, error)) return false;
  return true;
}

void trace_free(WorkTrace *trace) {
  for (int i = 0; i < trace->writes.count; i++) buffer_drop(trace->writes.items[i].use.buffer);
  arena_free(&trace->arena);
  *trace = (WorkTrace){0};
}
