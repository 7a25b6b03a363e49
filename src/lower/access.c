#include "lower/access.h"

int access_inner_axis(const Lowering *l, const Node *access) {
  const Node *view = access_view(access);
  int unit = (int)l->facts.arrays[view->at.index].unit_axis;
  for (int axis = view_rank(view) - 1; unit >= 0 && axis >= 0; axis--)
    if (view->at.axes[axis] == unit && ir_is_integer(view_step(view, axis), 1)) return axis;
  return -1;
}

// Whether moving along any of the view's axes, but those along the unit axis, keeps to multiples of 16 bytes.
static bool is_aligned(const Lowering *l, const Node *view) {
  ArrayFacts facts = l->facts.arrays[view->at.index];
  if (!facts.row_bits) return facts.aligned;
  for (int axis = 0; axis < view_rank(view); axis++)
    if (view->at.axes[axis] == facts.unit_axis - 1) return false;
  return ir_is_integer(view_origin(view, facts.unit_axis - 1), 0);
}

int access_vector_bits(const Lowering *l, const Node *access, const Node *start) {
  const Node *view = access_view(access);
  ArrayFacts facts = l->facts.arrays[view->at.index];
  int inner = access_inner_axis(l, access);
  if (inner < 0 || !is_aligned(l, view)) return 0;
  int bits = min_int(most_vector_bits(view->type.dtype), view_origin(view, facts.unit_axis)->range.zero_bits);
  if (start) bits = min_int(bits, start->range.zero_bits);
  for (int axis = 0; axis < view_rank(view); axis++)
    if (axis != inner && view->at.axes[axis] == facts.unit_axis)
      bits = min_int(bits, view_step(view, axis)->range.zero_bits);
  return bits;
}

bool pads_with_zero(const Node *read) {
  const Node *pad = ir_as_constant(read->operands[read->op == OP_GATHER ? GATHER_PAD : LOAD_PAD]);
  return read->at.pad_mode == PAD_VALUE && pad && pad->at.constant.i == 0;
}

const char OUT_OF_ROOM[] = "shared memory has no room for it; use smaller tiles";
const char RAGGED_SIDE[] = "the tile's side along the axis of stride 1 is no multiple of 16 bytes; round that side up";

// Why a vector cannot start where the view does, or at `start` within it.
static const char *alignment_obstacle(const Lowering *l, const Node *access, const Node *start) {
  if (access_inner_axis(l, access) < 0)
    return "no axis of the view has stride 1; pass an array that has one, such as a:clone()";
  if (!is_aligned(l, access_view(access)))
    return l->kernel->arrays.items[access_array(access)].rank == 1
               ? "the array does not start on a multiple of 16 bytes; slice it at such a place, or pass a:clone()"
               : "the array's rows do not all start on multiples of 16 bytes; "
                 "pass the first columns of an array whose width is such a multiple";
  int wanted = most_vector_bits(access_view(access)->type.dtype);
  if (access_vector_bits(l, access, NULL) < wanted)
    return "the kernel slices or reshapes the array, so its rows may not start on multiples of 16 bytes; "
           "make that view before the launch";
  if (access_vector_bits(l, access, start) >= wanted) return NULL;
  if (work_shape(access)->sides[access_inner_axis(l, access)] % (1 << wanted)) return RAGGED_SIDE;
  return "the tile is not known to start on a multiple of 16 bytes; "
         "index it by tiles, or in a stencil make the offsets constants with gpu.unroll";
}

// Why the vectors of a gather or a scatter are narrower than 2^wanted, though its view is aligned.
static const char *why_indices_are_narrow(const Lowering *l, const Node *access, int wanted) {
  if (access->at.pad_mode != PAD_VALUE) return "it clamps, wraps or mirrors; pad with a number, or index by tiles";
  if (!indices_count_up(l, access, wanted))
    return "its indices are not known to count up through whole vectors; "
           "if they do, index by tiles, or by a gpu.arange that starts on a vector";
  if (view_extent(access_view(access), access_inner_axis(l, access))->range.zero_bits < wanted)
    return "the array's length along the axis of stride 1 is not known to be a multiple of 16 bytes; index by tiles";
  return "its mask may want only part of a vector; index by tiles, which need no mask at the array's end";
}

const char *vector_obstacle(const Lowering *l, const Node *access) {
  Contiguity contiguous = access_contiguity(l, access);
  int wanted = most_vector_bits(access_view(access)->type.dtype);
  if (contiguous.axis >= 0 && axis_bits(work_shape(access), contiguous.axis) < wanted)
    return "the tile is under 16 bytes long on the axis of stride 1; "
           "make that side longer, or reshape an array of short rows into longer ones";
  bool by_tile = access->op == OP_LOAD || access->op == OP_STORE;
  const Node *start = by_tile && contiguous.axis >= 0 ? access_coordinates(access)[contiguous.axis] : NULL;
  const char *misaligned = alignment_obstacle(l, access, start);
  if (misaligned) return misaligned;
  return contiguous.bits < wanted ? why_indices_are_narrow(l, access, wanted) : NULL;
}

const char *staging_obstacle(const Lowering *l, const Node *read) {
  if (!pads_with_zero(read))
    return "its pad is not the constant 0; write pad = 0 in the kernel, and correct the tile afterwards";
  if (l->facts.overlap) return "an array that the kernel writes shares memory with another; pass separate arrays";
  if (!is_read_only(l, access_array(read))) return "the kernel also writes the array; write to another";
  return NULL;
}

const char *async_copy_obstacle(const Lowering *l, const Node *read) {
  const char *obstacle = staging_obstacle(l, read);
  if (!obstacle) obstacle = vector_obstacle(l, read);
  if (!obstacle && access_contiguity(l, read).mask_splits)
    obstacle = "its mask may want only part of a vector; mask whole rows";
  return obstacle;
}

// The view's bounds along the axis are the array's, or the tile never meets them.
static bool has_array_bounds(const Node *access, int axis) {
  const Node *view = access_view(access), *extent = view_extent(view, axis), *start = access_coordinates(access)[axis];
  if (!ir_is_integer(view_origin(view, view->at.axes[axis]), 0)) return false;
  if (extent->op == OP_EXTENT && extent->at.index == view->at.index && extent->at.axis == view->at.axes[axis])
    return true;
  return start->range.high <= extent->range.low - work_shape(access)->sides[axis];
}

const char *tensor_map_obstacle(const Lowering *l, const Node *access) {
  enum { SMALLEST_BOX_BYTES = 128 };
  const Node *view = access_view(access);
  const Shape *shape = work_shape(access);
  int inner = access_inner_axis(l, access);
  const char *misaligned = alignment_obstacle(l, access, inner < 0 ? NULL : access_coordinates(access)[inner]);
  if (misaligned) return misaligned;
  if (!l->facts.arrays[view->at.index].mappable)
    return "it takes only arrays of 2 to 5 axes, each under 2^30 long and neither broadcast nor flipped";
  if (l->maps_promised >= MAX_TENSOR_MAPS) return "the kernel has used up its 16 tensor maps";
  if (view->at.axis_mask) return "the kernel reshapes the array; make that view before the launch";
  unsigned used = 0;
  for (int axis = 0; axis < shape->rank; axis++) {
    int along = (int)view->at.axes[axis];
    if (along < 0 || used >> along & 1 || !ir_is_integer(view_step(view, axis), 1) || !has_array_bounds(access, axis))
      return "the kernel slices, reshapes or broadcasts the array; make that view before the launch";
    if (axis != inner && shape->sides[axis] > LONGEST_BOX) return "a side of the tile is over 256; make it shorter";
    used |= 1U << along;
  }
  Swizzle swizzle = swizzle_for_operand(shape, view->type.dtype, inner);
  if (swizzle.width < VECTOR_BYTES || swizzle.panel < SMALLEST_BOX_BYTES)
    return "the tile is under 128 bytes, or its rows under 16; make it larger";
  return NULL;
}

static uint32_t search_contiguous(const Lowering *l, const Node *tile, int *steps) {
  if (--*steps < 0 || !is_tile(tile)) return 0;
  if (op_has(tile->op, READS)) {
    int inner = access_contiguity(l, tile).axis;
    return inner < 0 ? 0 : axis_bit(&tile->type.shape, inner, 0);
  }
  if (tile->op == OP_RESHAPE || tile->op == OP_PERMUTE) {
    Linear sources = source_positions(tile);
    int bit = linear_find(&sources, search_contiguous(l, source_of(tile), steps));
    return bit < 0 ? 0 : 1U << bit;
  }
  uint32_t position = 0;
  for (int i = 0; op_has(tile->op, ELEMENTWISE) && i < tile->operand_count && !position; i++)
    position = search_contiguous(l, tile->operands[i], steps);
  return position;
}

uint32_t contiguous_position(const Lowering *l, const Node *tile) {
  int steps = 64;
  return search_contiguous(l, tile, &steps);
}
