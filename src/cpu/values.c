// Gives values their places in the frame, for as long as they are needed.
#include "cpu/chain.h"

// ---- Lives

static void number_region(StepPlanner *p, const Region *region) {
  EACH_NODE (node, region) {
    Life *life = &p->lives[node->id];
    life->start = ++p->now;
    for (int i = 0; i < 2 && node->regions[i]; i++) {
      const Nodes *parameters = &node->regions[i]->parameters;
      for (int j = 0; j < parameters->count; j++) p->lives[parameters->items[j]->id].start = life->start;
      number_region(p, node->regions[i]);
    }
    life->finish = node->regions[0] ? ++p->now : life->start;
    for (int i = 0; i < node->results.count; i++) p->lives[node->results.items[i]->id].start = life->finish;
  }
}

// A value that is used in a region which repeats, but made outside it, must last until that is over.
static void note_use(StepPlanner *p, const Node *value, const Node *user, const Region *region, int position) {
  Life *life = &p->lives[value->id];
  life->uses++;
  life->other_uses += !user || (user->op != OP_LOAD && user->op != OP_STORE);
  life->half_uses += user && (user->op == OP_CONVERT ? user->type.dtype == DTYPE_U32
                                                     : user->op == OP_SHR && ir_is_integer(user->operands[1], 32));
  life->user = user;
  for (const Node *owner; (owner = region->owner) && life->start < p->lives[owner->id].start; region = owner->region)
    if (owner->op != OP_IF) position = p->lives[owner->id].finish;
  if (position > life->last_use) life->last_use = position;
  if (value->op == OP_BID) life->block_axes = 1u << value->at.axis;
}

static void note_uses(StepPlanner *p, const Region *region) {
  EACH_NODE (node, region) {
    Life *life = &p->lives[node->id];
    for (int i = 0; i < node->operand_count; i++) {
      note_use(p, node->operands[i], node, region, life->start);
      life->block_axes |= p->lives[node->operands[i]->id].block_axes;
    }
    for (int i = 0; i < 2 && node->regions[i]; i++) note_uses(p, node->regions[i]);
  }
  for (int i = 0; i < region->yields.count; i++)
    note_use(p, region->yields.items[i], NULL, region, p->lives[region->owner->id].finish);
}

void find_lives(StepPlanner *p, const Kernel *kernel) {
  number_region(p, kernel->body);
  note_uses(p, kernel->body);
}

// ---- Places

static size_t reserve(StepPlanner *p, size_t bytes, size_t alignment) {
  size_t offset = (p->program->frame_bytes + alignment - 1) & -alignment;
  p->program->frame_bytes = offset + bytes;
  return offset;
}

size_t new_slot(StepPlanner *p, size_t bytes) {
  return reserve(p, bytes, bytes > CACHE_LINE ? CACHE_LINE : sizeof(Scalar));
}

// Of the free buffers that fit closely enough, the one last used is the likeliest to be in the cache.
static Storage *take_buffer(StepPlanner *p, size_t bytes) {
  Storage *best = NULL;
  for (int i = 0; i < p->buffers.count; i++) {
    Storage *buffer = p->buffers.items[i];
    if (buffer->end >= p->now || buffer->carried || buffer->chained || buffer->bytes < bytes ||
        buffer->bytes > 4 * bytes)
      continue;
    if (!best || buffer->end > best->end) best = buffer;
  }
  if (!best) {
    best = NEW(p->arena, Storage, 1);
    *best = (Storage){.offset = reserve(p, bytes + STRIP * sizeof(Scalar), CACHE_LINE), .bytes = bytes};
    PUSH(p->arena, p->buffers, best);
  }
  best->end = p->now;
  return best;
}

Location dense_at(const Location *place, DType dtype, const Shape *shape) {
  Location value = *place;
  value.dtype = dtype;
  value.shape = *shape;
  for (int axis = shape->rank - 1, stride = 1; axis >= 0; stride *= shape->sides[axis--]) value.strides[axis] = stride;
  return value;
}

Location new_value(StepPlanner *p, DType dtype, const Shape *shape) {
  int size = shape_size(shape);
  Storage *buffer = size > 1 ? take_buffer(p, (size_t)size * dtype_bytes(dtype)) : NULL;
  return dense_at(&(Location){.offset = buffer ? buffer->offset : new_slot(p, sizeof(Scalar)), .buffer = buffer}, dtype,
                  shape);
}

void keep_until(const Location *value, int position) {
  if (value->buffer && value->buffer->end < position) value->buffer->end = position;
}

void bind_value(StepPlanner *p, const Node *node, Location value) {
  int last_use = p->lives[node->id].last_use;
  keep_until(&value, last_use);
  if (value.loan && value.loan->last_use < last_use) value.loan->last_use = last_use;
  p->values[node->id] = value;
}

// ---- Layouts

bool is_dense(const Location *value) {
  for (int axis = value->shape.rank - 1, stride = 1; axis >= 0; stride *= value->shape.sides[axis--])
    if (value->shape.sides[axis] > 1 && value->strides[axis] != stride) return false;
  return true;
}

bool is_splat(const Location *value) {
  for (int axis = 0; axis < value->shape.rank; axis++)
    if (value->shape.sides[axis] > 1 && value->strides[axis]) return false;
  return true;
}

bool is_spent(const StepPlanner *p, const Location *value) {
  return value->buffer && value->buffer->end <= p->now && is_dense(value);
}

Location broadcast_value(Location value, const Shape *shape) {
  for (int axis = 0; axis < shape->rank; axis++)
    if (axis >= value.shape.rank || value.shape.sides[axis] == 1) value.strides[axis] = 0;
  value.shape = *shape;
  return value;
}

Location permute_value(const Location *value, const int8_t *axes) {
  Location permuted = *value;
  for (int axis = 0; axis < value->shape.rank; axis++) {
    permuted.shape.sides[axis] = value->shape.sides[axes[axis]];
    permuted.strides[axis] = value->strides[axes[axis]];
  }
  return permuted;
}

void move_axis_last(int rank, int axis, int8_t *order, int8_t *inverse) {
  for (int i = 0; i < rank; i++) {
    int place = i == axis ? rank - 1 : i - (i > axis);
    order[place] = (int8_t)i, inverse[i] = (int8_t)place;
  }
}

Location compact_value(Location value) {
  for (int axis = 0; axis < value.shape.rank; axis++)
    if (!value.strides[axis]) value.shape.sides[axis] = 1;
  return value;
}

// ---- Steps

int add_instruction(StepPlanner *p, int code, Step step) {
  PUSH(p->arena, p->steps->list, (Instruction){code, .step = step});
  p->steps->cost += STEP_COST;
  return p->steps->list.count - 1;
}

void land_jump(StepPlanner *p, int place) {
  p->steps->list.items[place].distance = p->steps->list.count - place;
  p->landing = p->steps->list.count;
  p->tail = 0;
}

void add_step(StepPlanner *p, Step step, int64_t elements) {
  add_instruction(p, CODE_CALL, step);
  p->steps->cost += elements;
}

void add_setup_step(StepPlanner *p, Step step) {
  PUSH(p->arena, p->program->setup.list, (Instruction){CODE_CALL, .step = step});
}

typedef struct CopyPlan {
  Copy box;
  Source from;
} CopyPlan;

static bool run_copy(const Step *step, Thread *thread) {
  copy_box(thread, thread->frame + step->out, thread->frame + step->in[0], step->plan);
  return true;
}

static bool run_lent_copy(const Step *step, Thread *thread) {
  const CopyPlan *plan = step->plan;
  Copy box = plan->box;
  const char *from = source_box(&plan->from, thread, box.from);
  copy_box(thread, thread->frame + step->out, from, &box);
  return true;
}

void plan_copy(StepPlanner *p, const Location *to, const Location *from) {
  if (from->buffer && from->buffer->port) close_chain(p);
  int size = shape_size(&to->shape), bytes = dtype_bytes(to->dtype);
  if (size == 1) {
    add_instruction(p, sized_code(CODE_MOVE, bytes), (Step){.out = to->offset, .in = {from->offset}});
    return;
  }
  CopyPlan *plan = NEW(p->arena, CopyPlan, 1);
  *plan = (CopyPlan){{.rank = to->shape.rank, .bytes = bytes}, source_at(from)};
  for (int axis = 0; axis < to->shape.rank; axis++) {
    plan->box.sides[axis] = to->shape.sides[axis];
    plan->box.to[axis] = to->strides[axis] * bytes;
    plan->box.from[axis] = from->strides[axis] * bytes;
  }
  add_step(p, (Step){from->loan ? run_lent_copy : run_copy, to->offset, {from->offset}, plan}, size);
}

Location dense_copy(StepPlanner *p, const Location *value) {
  Location copy = new_value(p, value->dtype, &value->shape);
  plan_copy(p, &copy, value);
  return copy;
}

Location dense_value(StepPlanner *p, Location value) {
  return is_dense(&value) ? settled(p, value) : dense_copy(p, &value);
}
