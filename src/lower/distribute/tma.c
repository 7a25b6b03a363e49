// Loads and stores by TMA, the Tensor Memory Accelerator, which moves boxes of an array described by a tensor map.
#include "lower/distribute/distribute.h"

// A box lies densely in shared memory, so only its outermost axis can do without its padding.
static int add_map(Distributor *d, const Node *access, const Shape *box, int inner, const Swizzle *swizzle) {
  const Node *view = access_view(access);
  int width = swizzle->width;
  TensorMapRecipe recipe = {.array = view->at.index,
                            .swizzle_bytes = width > VECTOR_BYTES && !swizzle->is_plain ? width : 0};
  unsigned listed = 0;
  int outermost = inner == 0 ? 1 : 0;
  for (int turn = 0; turn <= box->rank; turn++) {
    int axis = turn ? box->rank - turn : inner;
    if (turn && axis == inner) continue;
    int side = axis == outermost ? box->sides[axis] : 1 << axis_bits(box, axis);
    recipe.box[recipe.rank] = turn ? side : width / dtype_bytes(view->type.dtype);
    listed |= 1U << (recipe.axes[recipe.rank++] = (int)view->at.axes[axis]);
  }
  for (int axis = 0; axis < d->l->kernel->arrays.items[recipe.array].rank; axis++)
    if (!(listed >> axis & 1)) recipe.box[recipe.rank] = 1, recipe.axes[recipe.rank++] = axis;
  PUSH(d->l->arena, d->l->plan.tensor_maps, recipe);
  return d->l->plan.tensor_maps.count - 1;
}

// Fills the operands after the first. `steps` are added to the tile's starts, and may be NULL. Returns their count.
static int box_coordinates(Distributor *d, const Node *access, int map, Node *const *steps, Node **operands) {
  Builder *b = d->b;
  const TensorMapRecipe *recipe = &d->l->plan.tensor_maps.items[map];
  const Node *view = access_view(access);
  for (int i = 0; i < recipe->rank; i++) {
    int axis = view_rank(view) - 1;
    while (axis >= 0 && view->at.axes[axis] != recipe->axes[i]) axis--;
    Node *start = scalar_of(d, axis < 0 ? view_origin(view, recipe->axes[i]) : access_coordinates(access)[axis]);
    start = as_i32(b, clamped(b, start, -MAX_MAP_EXTENT, MAX_MAP_EXTENT));
    if (access->op == OP_STORE) start = ir_select(b, with(b, OP_LT, start, 0), ir_integer(b, MAX_MAP_EXTENT), start);
    if (i == recipe->rank - 1)
      start = ir_select(b, scalar_of(d, view_valid(view)), start, ir_integer(b, MAX_MAP_EXTENT));
    operands[TMA_COORDINATES + i] = axis >= 0 && steps[axis] ? ir_binary(b, OP_ADD, start, steps[axis]) : start;
  }
  return TMA_COORDINATES + recipe->rank;
}

// Both ends of the ring, side by side; specialise_warps gives one to the producer, and one to the consumers.
Shared distribute_tma_load(Distributor *d, const Node *load) {
  const Shape *shape = &load->type.shape;
  int inner = access_inner_axis(d->l, load);
  Swizzle swizzle = swizzle_for_ring(shape, load->type.dtype, inner);
  Ring *ring = load->tile_notes->ring;
  Shape part = *shape; // that this block fetches
  if (ring->sharers > 1) part.sides[1 - inner] /= ring->sharers;
  int map = add_map(d, load, &part, inner, &swizzle);
  const TensorMapRecipe *recipe = &d->l->plan.tensor_maps.items[map];
  int count = divide_up(shape->sides[inner] * dtype_bytes(load->type.dtype), swizzle.width);
  ring->filled_bytes = ring->sharers * count * dtype_bytes(load->type.dtype);
  for (int i = 0; i < recipe->rank; i++) ring->filled_bytes *= recipe->box[i];
  Node *panels = register_numbers(d, count), *steps[MAX_RANK] = {0};
  steps[inner] = with(&d->top, OP_MUL, panels, recipe->box[0]);
  Node *operands[TMA_COORDINATES + MAX_MAP_RANK] = {with(&d->top, OP_MUL, panels, swizzle.panel)};
  if (ring->sharers > 1) {
    Node *block = as_i32(&d->top, ir_node(&d->top, OP_BLOCK, (Type){.dtype = DTYPE_U32}, NULL, 0, NULL));
    Node *share = with(&d->top, OP_AND, with(&d->top, OP_SHR, block, log2_ceil(ring->rank_step)), ring->sharers - 1);
    Node *first_row = steps[1 - inner] = with(&d->top, OP_MUL, share, part.sides[1 - inner]);
    operands[TMA_BOXES] =
        ir_binary(&d->top, OP_ADD, operands[TMA_BOXES], with(&d->top, OP_MUL, first_row, swizzle.width));
  }
  int operand_count = box_coordinates(d, load, map, steps, operands);
  note_thread(d->l, ir_node(d->b, OP_TMA_LOAD, (Type){0}, &(Attributes){.index = map}, operand_count, operands))->ring =
      ring;
  Node *slot = ir_node(d->b, OP_ACQUIRE, (Type){.dtype = DTYPE_I32}, NULL, OPERANDS(ir_bool(d->b, true)));
  note_thread(d->l, slot)->ring = ring;
  return (Shared){.base = slot, .offsets = swizzle.offsets};
}

// The largest box at the low corner of what one warp holds. Its sides divide the tile's, so no box is partly padding.
static Shape warp_box(const Lowering *l, const Node *store, int inner) {
  enum { WIDEST_ROW = 128, LARGEST_BOX = 16 * WIDEST_ROW };
  const Shape *shape = work_shape(store);
  const Layout *layout = layout_of(store);
  Linear warps = linear_from(&layout->threads, l->target.lane_bits);
  Shape box = {.rank = shape->rank};
  int bytes = dtype_bytes(access_view(store)->type.dtype);
  for (int turn = 0; turn <= shape->rank; turn++) {
    int axis = turn ? shape->rank - turn : inner;
    if (turn && axis == inner) continue;
    box.sides[axis] = 1;
    int most_bits = __builtin_ctz((unsigned)shape->sides[axis]), most_bytes = turn ? LARGEST_BOX : WIDEST_ROW;
    for (int bit = 0; bit < most_bits && axis_bit(shape, axis, bit) & ~linear_span(&warps) && bytes < most_bytes; bit++)
      box.sides[axis] *= 2, bytes *= 2;
  }
  return box;
}

bool suits_tma_store(Distributor *d, const Node *store) {
  enum { NARROWEST_ROW = 32, SMALLEST_BOX = 512 };
  TileNotes *notes = store->tile_notes;
  if (!notes->by_tma) return false;
  int inner = access_inner_axis(d->l, store);
  Shape box = warp_box(d->l, store, inner);
  Linear into_box = position_map(work_shape(store), &box, (int[]){0, 1, 2, 3, 4});
  Layout within = layout_map(layout_of(store), &into_box);
  Swizzle swizzle = swizzle_for_operand(&box, access_view(store)->type.dtype, inner);
  bool has_copies = layout_copies(&within) % target_lanes(&d->l->target);
  notes->by_tma = notes->for_mma && !has_copies && swizzle.width >= NARROWEST_ROW && swizzle.panel >= SMALLEST_BOX;
  if (notes->for_mma && !notes->by_tma)
    notes->obstacle = "each warp's part of the tile is too small or scattered; use larger tiles, on the tensor cores";
  return notes->by_tma;
}

void distribute_tma_store(Distributor *d, const Node *store) {
  const Shape *shape = work_shape(store);
  const Layout *layout = layout_of(store);
  DType dtype = access_view(store)->type.dtype;
  int inner = access_inner_axis(d->l, store);
  Shape box = warp_box(d->l, store, inner);
  Linear into_box = position_map(shape, &box, (int[]){0, 1, 2, 3, 4});
  Layout within = layout_map(layout, &into_box);
  Swizzle swizzle = swizzle_for_operand(&box, dtype, inner);

  Linear inside = {0}, beyond = {0}, warps = layout->threads; // the first two list register numbers
  for (int bit = 0; bit < layout->registers.count; bit++)
    linear_push(linear_apply(&into_box, layout->registers.images[bit]) ? &inside : &beyond, 1U << bit);
  for (int bit = 0; bit < d->l->target.lane_bits; bit++) warps.images[bit] = 0;
  int map = add_map(d, store, &box, inner, &swizzle);
  d->l->plan.tensor_maps.items[map].adds = store->tile_notes->addition;
  Node *values = registers_in(d, store->operands[ACCESS_VALUES], layout);
  d->l->uses_tma_store = true;
  // A swizzle repeats after eight rows, and each box must start where it does.
  d->l->store_box_bytes = max_int(d->l->store_box_bytes, max_int(swizzle.panel, 8 * swizzle.width));
  Builder outer = *d->b;
  if (d->l->plan.split > 1) *d->b = new_region(&outer);
  for (uint32_t part = 0; part < 1U << beyond.count; part++) {
    uint32_t first = linear_apply(&beyond, part);
    Node *steps[MAX_MAP_RANK] = {0}, *real = is_owner(d, layout);
    for (int axis = 0; axis < shape->rank; axis++) {
      Linear coordinate = axis_coordinate(shape, axis), by_warp = linear_compose(&coordinate, &warps);
      steps[axis] = with(d->b, OP_ADD, over_threads(d, &by_warp),
                         linear_apply(&coordinate, linear_apply(&layout->registers, first)));
      if (!is_power_of_two(shape->sides[axis]))
        real = ir_binary(d->b, OP_AND, real, with(d->b, OP_LT, steps[axis], shape->sides[axis]));
    }
    if (ir_is_integer(real, false)) continue;
    Node *operands[TMA_COORDINATES + MAX_MAP_RANK] = {
        ir_node(d->b, OP_STORE_BOX, (Type){.dtype = DTYPE_I32}, NULL, 0, NULL)};
    write_shared(d, &(Shared){.base = operands[TMA_BOXES], .offsets = swizzle.offsets}, &within,
                 pick(d, values, &inside, first));
    int count = box_coordinates(d, store, map, steps, operands);
    operands[TMA_COORDINATES] = ir_select(d->b, real, operands[TMA_COORDINATES], ir_integer(d->b, MAX_MAP_EXTENT));
    ir_node(d->b, OP_TMA_STORE, (Type){0}, &(Attributes){.index = map}, count, operands);
  }
  if (d->l->plan.split > 1) ir_if(&outer, d->stores, d->b->region, ir_region(&outer));
  *d->b = outer;
}
