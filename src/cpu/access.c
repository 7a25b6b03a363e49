// Views, and reads and writes through them. Loads and unmasked stores move boxes; atomics, masked stores and checks go
// by the address of each element.
#include "cpu/chain.h"
#include "cpu/check.h"
#include "cpu/elements.h"

// ---- Views

typedef struct ViewPlan {
  const Node *node;
  int rank, array_rank, bytes;
  size_t operands[1 + 3 * MAX_RANK];
} ViewPlan;

// The arithmetic wraps, because the origins of a view with no elements may be anything.
static bool run_view(const Step *step, Thread *thread) {
  const ViewPlan *plan = step->plan;
  const Strided *array = thread->launch->arguments->arrays[plan->node->at.index];
  const size_t *operand = plan->operands;
  U64 bytes = (U64)plan->bytes, origin = (uintptr_t)array->data;
  FrameView *view = &AT(FrameView, step->out);
  view->valid = AT(BOOL, *operand++);
  for (int axis = 0; axis < plan->array_rank; axis++) origin += AT(U64, *operand++) * (U64)array->strides[axis] * bytes;
  view->origin = (char *)(uintptr_t)origin;
  for (int axis = 0; axis < plan->rank; axis++, operand += 2) {
    int moves = (int)plan->node->at.axes[axis];
    I64 extent = AT(I64, operand[0]);
    U64 stride = moves < 0 || extent <= 1 ? 0 : AT(U64, operand[1]) * (U64)array->strides[moves] * bytes;
    view->axes[axis] = (struct ViewAxis){extent, (I64)stride};
    view->valid &= extent > 0;
  }
  return true;
}

static bool run_checked_view(const Step *step, Thread *thread) {
  const ViewPlan *plan = step->plan;
  for (int axis = 0; axis < plan->array_rank; axis++)
    view_coordinates(&AT(FrameView, step->out), plan->rank)[axis] = AT(I64, plan->operands[1 + axis]);
  return run_view(step, thread);
}

// A view of one element that is only loaded and stored, as in a scalar loop, is never made: see plan_element_access.
static bool is_unmade(const StepPlanner *p, const Node *view) {
  return !view_rank(view) && view->operand_count > 1 && !p->lives[view->id].other_uses && !p->program->checked;
}

void plan_view(StepPlanner *p, const Node *node) {
  if (is_unmade(p, node)) {
    for (int i = 0; i < node->operand_count; i++)
      keep_until(&p->values[node->operands[i]->id], p->lives[node->id].last_use);
    return;
  }
  ViewPlan *plan = NEW(p->arena, ViewPlan, 1);
  *plan = (ViewPlan){node, view_rank(node), node->operand_count - 1 - 2 * view_rank(node),
                     .bytes = dtype_bytes(node->type.dtype)};
  bool uniform = true;
  for (int i = 0; i < node->operand_count; i++) {
    Location operand = value_of(p, node->operands[i]);
    plan->operands[i] = operand.offset;
    uniform &= operand.uniform;
  }
  bool checked = p->program->checked;
  size_t bytes =
      sizeof(FrameView) + view_rank(node) * sizeof(struct ViewAxis) + (checked ? plan->array_rank * sizeof(I64) : 0);
  Step step = {checked ? run_checked_view : run_view, new_slot(p, bytes), .plan = plan};
  if (uniform)
    add_setup_step(p, step);
  else
    add_step(p, step, 0);
  bind_value(p, node, (Location){.offset = step.out});
}

// ---- By element

// A start that gives the same elements, and that a tile's side can be added to.
static I64 box_start(const TileAccess *access, const Thread *thread, int axis) {
  I64 start = AT(I64, access->coordinates[axis].offset), extent = AT(FrameView, access->view).axes[axis].extent;
  if (start < 2 * MAX_EXTENT) return start;
  return access->node->at.pad_mode <= PAD_CLAMP ? extent : start % (2 * extent);
}

int locate(const TileAccess *access, const Thread *thread, int first, char **addresses) {
  const FrameView *view = &AT(FrameView, access->view);
  int count = LESSER(BATCH, access->size - first);
  if (!view->valid) {
    memset((void *)addresses, 0, count * sizeof *addresses);
    return count;
  }
  const char *mask = thread->frame + access->mask.offset + first * access->mask.step;
  for (int i = 0; i < count; i++) addresses[i] = mask[i * access->mask.step] ? view->origin : NULL;
  PadMode mode = access->node->at.pad_mode;
  for (int axis = access->rank - 1, inner = 1; axis >= 0; axis--) {
    struct ViewAxis along = view->axes[axis];
    I64 counted[BATCH];
    const I64 *indices = counted;
    size_t step = 1;
    if (access->boxed) {
      I64 start = box_start(access, thread, axis);
      int side = access->tile.shape.sides[axis], index = first / inner % side, left = inner - first % inner;
      for (int i = 0; i < count; i++) {
        counted[i] = start + index;
        if (--left) continue;
        left = inner;
        if (++index == side) index = 0;
      }
      inner *= side;
    } else {
      step = access->coordinates[axis].step / sizeof(I64);
      indices = &AT(I64, access->coordinates[axis].offset) + first * step;
    }
    for (int i = 0; i < count; i++) {
      I64 index = fold_index(indices[i * step], along.extent, mode);
      addresses[i] = addresses[i] && (U64)index < (U64)along.extent ? addresses[i] + index * along.stride : NULL;
    }
  }
  return count;
}

static bool run_masked_store(const Step *step, Thread *thread) {
  const TileAccess *access = step->plan;
  char *addresses[BATCH];
  const char *value = thread->frame + access->values.offset;
  for (int first = 0, bytes = access->bytes; first < access->size; first += BATCH)
    for (int i = 0, count = locate(access, thread, first, addresses); i < count; i++, value += access->values.step)
      if (addresses[i]) copy_element(addresses[i], value, bytes);
  return true;
}

// Of an access to a single element. NULL if that is masked or outside.
INLINE char *locate_one(const TileAccess *access, const Thread *thread) {
  const FrameView *view = &AT(FrameView, access->view);
  if (!view->valid || !AT(BOOL, access->mask.offset)) return NULL;
  char *address = view->origin;
  for (int axis = 0; axis < access->rank; axis++) {
    struct ViewAxis along = view->axes[axis];
    I64 index = fold_index(AT(I64, access->coordinates[axis].offset), along.extent, access->node->at.pad_mode);
    if ((U64)index >= (U64)along.extent) return NULL;
    address += index * along.stride;
  }
  return address;
}

static bool run_read_one(const Step *step, Thread *thread) {
  const TileAccess *access = step->plan;
  const char *address = locate_one(access, thread);
  copy_element(thread->frame + step->out, address ? address : thread->frame + access->pad, access->bytes);
  return true;
}

static bool run_write_one(const Step *step, Thread *thread) {
  const TileAccess *access = step->plan;
  char *address = locate_one(access, thread);
  if (address) copy_element(address, thread->frame + step->out, access->bytes);
  return true;
}

// ---- By box

// The part of a tile that lies inside its view.
typedef struct Clipped {
  char *array, *tile;
  int size;
} Clipped;

static Clipped clip(const TileAccess *access, const Thread *thread, Copy *box, bool to_array) {
  const FrameView *view = &AT(FrameView, access->view);
  if (!view->valid) return (Clipped){0};
  Clipped part = {view->origin, thread->frame + access->tile.offset, 1};
  box->rank = access->rank;
  box->bytes = access->bytes;
  for (int axis = 0; axis < access->rank; axis++) {
    struct ViewAxis along = view->axes[axis];
    I64 start = AT(I64, access->coordinates[axis].offset), side = access->tile.shape.sides[axis];
    if (start >= along.extent || start <= -side) return (Clipped){0};
    I64 first = GREATER(start, 0), tile_stride = access->tile.strides[axis] * access->bytes;
    box->sides[axis] = LESSER(start + side, along.extent) - first;
    box->to[axis] = to_array ? along.stride : tile_stride;
    box->from[axis] = to_array ? tile_stride : along.stride;
    part.array += first * along.stride;
    part.tile += (first - start) * tile_stride;
    part.size *= (int)box->sides[axis];
  }
  return part;
}

// Along each axis a pad mode cuts the tile into runs that go forwards, backwards or nowhere, so it is a few boxes.
static void load_folded(const TileAccess *access, const Thread *thread, Copy *box, int axis, char *to,
                        const char *from) {
  if (axis == access->rank) {
    copy_box(thread, to, from, box);
    return;
  }
  struct ViewAxis along = AT(FrameView, access->view).axes[axis];
  PadMode mode = access->node->at.pad_mode;
  I64 start = box_start(access, thread, axis), side = access->tile.shape.sides[axis];
  box->to[axis] = access->tile.strides[axis] * access->bytes;
  for (I64 i = 0, count; i < side; i += count) {
    I64 index = fold_index(start + i, along.extent, mode), step = fold_index(start + i + 1, along.extent, mode) - index;
    if (step == 1 || (step == -1 && mode == PAD_MIRROR))
      count = step > 0 ? along.extent - index : index + 1;
    else
      count = mode != PAD_CLAMP ? 1 : start + i < 0 ? -GREATER(start + i, -side) : side;
    box->sides[axis] = count = LESSER(count, side - i);
    box->from[axis] = step * along.stride;
    load_folded(access, thread, box, axis + 1, to + i * box->to[axis], from + index * along.stride);
  }
}

// An access mostly moves on as far as it did the last time. Only boxes that are planes of long rows are foreseen.
static void foresee(const TileAccess *access, Thread *thread, const char *first, const I64 *sides, const I64 *strides) {
  unsigned room = (unsigned)thread->launch->program->foresights;
  if (!thread->streams || !access->previous || !room) return;
  uintptr_t *previous = &AT(uintptr_t, access->previous), move = (uintptr_t)first - *previous;
  *previous = (uintptr_t)first;
  struct ViewAxis levels[MAX_RANK + 3] = {{access->bytes, 1}}; // from the least stride
  int count = 1, kept = 1;
  for (int axis = access->rank; axis-- > 0;) {
    if (sides[axis] == 1 || strides[axis] <= 0) continue;
    int place = count++;
    for (; levels[place - 1].stride > strides[axis]; place--) levels[place] = levels[place - 1];
    levels[place] = (struct ViewAxis){sides[axis], strides[axis]};
  }
  for (const struct ViewAxis *level = levels + 1; level < levels + count; level++) {
    struct ViewAxis *last = &levels[kept - 1];
    if (level->stride == last->extent * last->stride ||
        (kept == 1 && level->stride <= CACHE_LINE && last->extent <= level->stride))
      last->extent = level->extent * level->stride / last->stride;
    else
      levels[kept++] = *level;
  }
  if (!move || kept > 3 || levels->extent < 2 * CACHE_LINE) return;
  for (; kept < 3; kept++) levels[kept] = (struct ViewAxis){1, 0};
  Foresight plane = {(uintptr_t)first + move, (uintptr_t)levels[1].stride, (int)levels[1].extent,
                     .bytes = (int)levels->extent};
  Foreseen next = {plane, plane, (int)levels[2].extent, (uintptr_t)levels[2].stride};
  // What is left from its last turn comes too late.
  if (thread->end_foreseen - thread->first_foreseen == room) thread->first_foreseen++;
  thread->foreseen[thread->end_foreseen++ % FORESEEN] = next;
}

static bool run_load(const Step *step, Thread *thread) {
  const TileAccess *access = step->plan;
  const FrameView *view = &AT(FrameView, access->view);
  char *tile = thread->frame + step->out;
  Copy box;
  Clipped part = clip(access, thread, &box, false);
  bool whole = part.size == access->size, folds = view->valid && access->node->at.pad_mode != PAD_VALUE;
  if (part.size) foresee(access, thread, part.array, box.sides, box.from);
  if (access->loan) {
    Lent *lent = &AT(Lent, access->loan->slot);
    *lent = (Lent){whole || (part.tile == tile && !folds) ? part.array : NULL, .whole = whole};
    if (!whole) copy_element((char *)&lent->pad, thread->frame + access->pad, access->bytes);
    for (int axis = 0; lent->first && axis < access->rank; axis++)
      lent->axes[axis] = (struct LentAxis){box.sides[axis], box.from[axis]};
    if (lent->first) return true;
  }
  if (!whole && folds) {
    load_folded(access, thread, &box, 0, tile, view->origin);
    return true;
  }
  if (!whole) thread->loops->fill(tile, thread->frame + access->pad, access->bytes, access->size);
  if (part.size) copy_box(thread, part.tile, part.array, &box);
  return true;
}

// A tile that is still in an array goes straight from there, unless the two overlap.
void store_box(const TileAccess *store, Thread *thread) {
  Copy box;
  Clipped part = clip(store, thread, &box, true);
  if (!part.size || !AT(BOOL, store->mask.offset)) return;
  foresee(store, thread, part.array, box.sides, box.to);
  const char *from = part.tile;
  if (store->source.loan) {
    I64 strides[MAX_RANK];
    bool from_start = part.tile == thread->frame + store->tile.offset;
    const char *lent = from_start ? source_part(&store->source, thread, box.sides, strides) : NULL;
    if (lent && !reaches_meet(reach_of(lent, box.rank, box.sides, strides, box.bytes),
                              reach_of(part.array, box.rank, box.sides, box.to, box.bytes))) {
      from = lent;
      for (int axis = 0; axis < box.rank; axis++) box.from[axis] = strides[axis];
    } else {
      settle(store->source.loan, thread);
    }
  }
  copy_box(thread, part.array, from, &box);
}

bool store_rows(const TileAccess *store, Thread *thread, int columns, RowsPart *rows) {
  Copy box;
  Clipped part = clip(store, thread, &box, true);
  if (part.tile != thread->frame + store->tile.offset || !AT(BOOL, store->mask.offset)) return false;
  foresee(store, thread, part.array, box.sides, box.to);
  rows->rows.first = part.array;
  return find_rows_part(&store->tile.shape, box.sides, box.to, store->bytes, columns, rows);
}

static bool run_store(const Step *step, Thread *thread) {
  const TileAccess *access = step->plan;
  if (access->mask.step && memchr(thread->frame + access->mask.offset, 0, access->size))
    return run_masked_store(step, thread);
  store_box(access, thread);
  return true;
}

// ---- Planning

static Series stream_of(StepPlanner *p, Location value) {
  if (is_splat(&value)) return (Series){value.offset, 0};
  return (Series){dense_value(p, value).offset, (size_t)dtype_bytes(value.dtype)};
}

static bool run_set_true(const Step *step, Thread *thread) {
  AT(BOOL, step->out) = true;
  return true;
}

static size_t slot_of_true(StepPlanner *p) {
  size_t slot = new_slot(p, sizeof(Scalar));
  add_setup_step(p, (Step){.run = run_set_true, .out = slot});
  return slot;
}

void bind_read(StepPlanner *p, const Node *node, Location tile) {
  if (tile.dtype == DTYPE_BOOL) {
    Location one = {DTYPE_U8, .offset = slot_of_true(p), .uniform = true};
    tile.dtype = DTYPE_U8;
    p->tail = 0, p->links = true;
    tile = plan_operation(p, OP_MIN, DTYPE_U8, (Location[]){tile, broadcast_value(one, &tile.shape)}, 2);
    tile.dtype = DTYPE_BOOL;
  }
  bind_value(p, node, tile);
}

// Blocks that follow one another should write neighbouring memory.
static void note_block_order(StepPlanner *p, const Node *node) {
  int rank = view_rank(node->operands[0]);
  unsigned axes = rank ? p->lives[access_coordinates(node)[rank - 1]->id].block_axes : 0;
  if (axes) p->program->fastest_axis = __builtin_ctz(axes);
}

void offer_tail(StepPlanner *p, const TileAccess **store, int size) {
  p->tail = p->steps->list.count;
  p->tail_size = size;
  p->tail_store = store;
}

// Loads of one array at several offsets mostly read the same, so one of them foresees for all.
static void plan_foresight(StepPlanner *p, TileAccess *access) {
  uint64_t *arrays = &p->foreseen_arrays[access->node->op == OP_STORE],
           bit = (U64)1 << access_view(access->node)->at.index;
  bool moves = p->lives[access->node->id].block_axes || access->node->region->owner;
  if (!moves || *arrays & bit || access->size * access->bytes < 8 * CACHE_LINE || p->program->foresights == FORESEEN)
    return;
  *arrays |= bit;
  access->previous = new_slot(p, sizeof(uintptr_t));
  p->program->foresights++;
  p->foreseen_bytes += access->size * access->bytes;
}

static bool join_store(StepPlanner *p, const TileAccess *store) {
  if (p->chain) return store_chain(p, store), true;
  if (!p->tail || !is_spent(p, &store->tile) || store->mask.step) return false;
  Instruction *list = p->steps->list.items, last = list[p->tail - 1];
  if (last.step.out != store->tile.offset || p->tail_size != store->size) return false;
  *p->tail_store = store;
  memmove(list + p->tail - 1, list + p->tail, (size_t)(p->steps->list.count - p->tail) * sizeof *list);
  list[p->steps->list.count - 1] = last;
  return true;
}

static TileAccess *describe_access(StepPlanner *p, const Node *node) {
  Op op = node->op;
  const Node *view = access_view(node);
  TileAccess *access = NEW(p->arena, TileAccess, 1);
  *access = (TileAccess){.node = node,
                         .rank = view_rank(view),
                         .bytes = dtype_bytes(view->type.dtype),
                         .boxed = op == OP_LOAD || op == OP_STORE,
                         .view = value_of(p, view).offset};
  for (int axis = 0; axis < access->rank; axis++)
    access->coordinates[axis] = stream_of(p, value_of(p, access_coordinates(node)[axis]));
  access->mask = op == OP_LOAD ? (Series){slot_of_true(p), 0} : stream_of(p, value_of(p, node->operands[ACCESS_MASK]));
  if (op_has(op, WRITES)) {
    access->tile = lent_value_of(p, node->operands[ACCESS_VALUES]);
    if (op != OP_STORE || access->mask.step) {
      if (!is_splat(&access->tile)) access->tile = dense_value(p, access->tile);
      access->values = stream_of(p, access->tile);
    }
    access->source = source_at(&access->tile);
  } else {
    access->pad = value_of(p, node->operands[op == OP_LOAD ? LOAD_PAD : GATHER_PAD]).offset;
  }
  if (op == OP_ATOMIC) access->expected = stream_of(p, value_of(p, node->operands[ACCESS_EXPECTED]));
  if (op_has(op, READS)) access->tile = new_value(p, node->type.dtype, &node->type.shape);
  access->size = shape_size(&access->tile.shape);
  return access;
}

// The array's address, and then its strides in bytes.
static bool run_array(const Step *step, Thread *thread) {
  const Node *view = step->plan;
  const Strided *array = thread->launch->arguments->arrays[view->at.index];
  U64 *out = &AT(U64, step->out);
  *out++ = (uintptr_t)array->data;
  for (int axis = 1; axis < view->operand_count; axis++)
    *out++ = (U64)array->strides[axis - 1] * (U64)dtype_bytes(view->type.dtype);
  return true;
}

// The interpreter does all of it, with no call.
static void plan_element_access(StepPlanner *p, const Node *node) {
  const Node *view = access_view(node);
  bool loads = node->op == OP_LOAD;
  size_t array = new_slot(p, (size_t)view->operand_count * sizeof(U64)), base = array;
  add_setup_step(p, (Step){run_array, array, .plan = view});
  Location value =
      loads ? new_value(p, node->type.dtype, &node->type.shape) : value_of(p, node->operands[ACCESS_VALUES]);
  size_t valid = value_of(p, view->operands[0]).offset,
         other = value_of(p, node->operands[loads ? LOAD_PAD : ACCESS_MASK]).offset;
  for (int axis = 1; axis < view->operand_count; axis++) {
    bool last = axis == view->operand_count - 1;
    Step step = {.out = last ? value.offset : new_slot(p, sizeof(U64)),
                 .in = {base, value_of(p, view->operands[axis]).offset, array + (size_t)axis * sizeof(U64)}};
    int place = add_instruction(
        p, last ? sized_code(loads ? CODE_READ : CODE_WRITE, dtype_bytes(view->type.dtype)) : CODE_ADDRESS, step);
    p->steps->list.items[place].valid = valid, p->steps->list.items[place].other = other;
    base = step.out;
  }
  p->tail = 0;
  if (loads) bind_read(p, node, value);
}

void plan_access(StepPlanner *p, const Node *node) {
  Op op = node->op;
  bool scattered = (op == OP_GATHER || op == OP_SCATTER) && shape_size(&node->operands[ACCESS_MASK]->type.shape) > 1;
  const Node *view = access_view(node);
  if (is_unmade(p, view)) {
    if (op == OP_STORE) settle_all(p);
    plan_element_access(p, node);
    return;
  }
  // After an atomic, other blocks may write what was read.
  if (op == OP_ATOMIC)
    settle_all(p);
  else if (op_has(op, WRITES))
    settle_overlapping(p, value_of(p, view).offset, view_rank(view), dtype_bytes(view->type.dtype));
  TileAccess *access = scattered && !p->program->checked ? NULL : describe_access(p, node);
  if (p->program->checked) add_step(p, (Step){run_check, new_slot(p, sizeof(U64)), .plan = access}, 64 * access->size);
  if (scattered) {
    plan_gather_or_scatter(p, node);
    return;
  }
  if (op == OP_LOAD && access->size > 1) access->loan = access->tile.loan = new_loan(p, &access->tile);
  if (access->boxed) plan_foresight(p, access);
  Run *run = op == OP_ATOMIC     ? run_atomic
             : access->size == 1 ? (op_has(op, READS) ? run_read_one : run_write_one)
             : op == OP_STORE    ? run_store
                                 : run_load;
  if (op == OP_STORE && join_store(p, access))
    p->steps->cost += access->size;
  else
    add_step(p, (Step){run, access->tile.offset, .plan = access}, (access->boxed ? 2 : 16) * access->size);
  p->tail = 0;
  if (op_has(op, READS)) bind_read(p, node, access->tile);
  if (op == OP_STORE) note_block_order(p, node);
  if (op == OP_ATOMIC && p->lives[node->id].last_use) p->program->may_wait = true;
}
