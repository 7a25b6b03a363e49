#include "lower/layout.h"

#include <string.h>

enum { BANK_ROW_BYTES = 128 };

uint32_t linear_apply(const Linear *map, uint32_t x) {
  uint32_t image = 0;
  for (int bit = 0; bit < map->count; bit++)
    if (x >> bit & 1) image ^= map->images[bit];
  return image;
}

Linear linear_compose(const Linear *outer, const Linear *inner) {
  Linear map = {0};
  for (int bit = 0; bit < inner->count; bit++) linear_push(&map, linear_apply(outer, inner->images[bit]));
  return map;
}

Linear linear_identity(int count) {
  Linear map = {0};
  for (int bit = 0; bit < count; bit++) linear_push(&map, 1U << bit);
  return map;
}

Linear linear_from(const Linear *map, int first) {
  Linear rest = {0};
  for (int bit = first; bit < map->count; bit++) linear_push(&rest, map->images[bit]);
  return rest;
}

Linear linear_without(const Linear *map, int bit) {
  Linear rest = {0};
  for (int other = 0; other < map->count; other++)
    if (other != bit) linear_push(&rest, map->images[other]);
  return rest;
}

int linear_find(const Linear *map, uint32_t image) {
  for (int bit = 0; image && bit < map->count; bit++)
    if (map->images[bit] == image) return bit;
  return -1;
}

Linear linear_locate(const Linear *held, const Linear *wanted) {
  Linear map = {0};
  for (int bit = 0; bit < wanted->count; bit++) {
    int found = linear_find(held, wanted->images[bit]);
    linear_push(&map, found < 0 ? 0 : 1U << found);
  }
  return map;
}

uint32_t linear_span(const Linear *map) {
  uint32_t span = 0;
  for (int bit = 0; bit < map->count; bit++) span |= map->images[bit];
  return span;
}

bool linear_equal(const Linear *a, const Linear *b) {
  return a->count == b->count && !memcmp(a->images, b->images, (size_t)a->count * sizeof *a->images);
}

static int bits_after(const Shape *shape, int axis) {
  int bits = 0;
  for (int later = axis + 1; later < shape->rank; later++) bits += axis_bits(shape, later);
  return bits;
}

int position_bits(const Shape *shape) { return bits_after(shape, -1); }

uint32_t axis_bit(const Shape *shape, int axis, int bit) {
  return bit < axis_bits(shape, axis) ? 1U << (bits_after(shape, axis) + bit) : 0;
}

uint32_t axis_mask(const Shape *shape, int axis) {
  return ((1U << axis_bits(shape, axis)) - 1) << bits_after(shape, axis);
}

Linear position_map(const Shape *from, const Shape *to, const int *axes) {
  Linear map = {.count = position_bits(from)};
  for (int axis = 0; axis < to->rank; axis++)
    for (int bit = 0; axes[axis] >= 0 && bit < axis_bits(from, axes[axis]); bit++)
      map.images[bits_after(from, axes[axis]) + bit] = axis_bit(to, axis, bit);
  return map;
}

Linear axis_coordinate(const Shape *shape, int axis) {
  return position_map(shape, &(Shape){1, {shape->sides[axis]}}, &axis);
}

Linear source_positions(const Node *node) {
  const Shape *shape = &node->type.shape;
  if (node->op == OP_RESHAPE) return linear_identity(position_bits(shape));
  int axes[MAX_RANK] = {0};
  for (int axis = 0; axis < shape->rank; axis++) axes[node->op == OP_PERMUTE ? node->at.axes[axis] : axis] = axis;
  return position_map(shape, &source_of(node)->type.shape, axes);
}

Layout layout_map(const Layout *layout, const Linear *map) {
  Layout mapped = {.threads = linear_compose(map, &layout->threads)};
  for (int bit = 0; bit < layout->registers.count; bit++) {
    uint32_t image = linear_apply(map, layout->registers.images[bit]);
    if (image) linear_push(&mapped.registers, image);
  }
  return mapped;
}

bool layout_equal(const Layout *a, const Layout *b) {
  return linear_equal(&a->registers, &b->registers) && linear_equal(&a->threads, &b->threads);
}

uint32_t layout_copies(const Layout *layout) {
  uint32_t copies = 0;
  for (int bit = 0; bit < layout->threads.count; bit++)
    if (!layout->threads.images[bit]) copies |= 1U << bit;
  return copies;
}

void layout_complete(Layout *layout, const Shape *shape) {
  uint32_t placed = linear_span(&layout->registers) | linear_span(&layout->threads);
  for (int bit = 0; bit < position_bits(shape); bit++)
    if (!(placed >> bit & 1)) linear_push(&layout->registers, 1U << bit);
}

// The position bits along `inner`, then the others from the lowest.
static Linear bits_from_inner(const Shape *shape, int inner) {
  Linear order = {0};
  uint32_t along = shape->rank ? axis_mask(shape, inner) : 0;
  for (int pass = 0; pass < 2; pass++)
    for (int bit = 0; bit < position_bits(shape); bit++)
      if ((int)(along >> bit & 1) != pass) linear_push(&order, 1U << bit);
  return order;
}

Layout layout_coalesced(const Shape *shape, int inner, int vector_bits, Threads threads, uint32_t avoid) {
  Linear order = bits_from_inner(shape, inner);
  Layout layout = {0};
  int next = 0;
  while (next < min_int(vector_bits, order.count)) linear_push(&layout.registers, order.images[next++]);
  while (layout.threads.count < threads.lane_bits)
    linear_push(&layout.threads, next < order.count ? order.images[next++] : 0);
  for (int pass = 0; pass < 2; pass++)
    for (int bit = next; bit < order.count && layout.threads.count < threads.bits; bit++)
      if (((order.images[bit] & avoid) != 0) == pass) linear_push(&layout.threads, order.images[bit]);
  layout.threads.count = threads.bits;
  layout_complete(&layout, shape);
  return layout;
}

Swizzle swizzle_for_operand(const Shape *shape, DType dtype, int inner) {
  Linear order = bits_from_inner(shape, inner);
  int bytes = dtype_bytes(dtype), along = axis_bits(shape, inner);
  Swizzle swizzle = {.offsets.count = order.count, .width = min_int(BANK_ROW_BYTES, bytes << along)};
  swizzle.panel = swizzle.width << (order.count - along);
  int in_row = log2_ceil(swizzle.width / bytes);
  uint32_t pieces = (uint32_t)max_int(swizzle.width / VECTOR_BYTES, 1) - 1;
  for (int bit = 0; bit < order.count; bit++) {
    uint32_t offset = (uint32_t)(bit < in_row  ? bytes << bit
                                 : bit < along ? swizzle.panel << (bit - in_row)
                                               : swizzle.width << (bit - along));
    swizzle.offsets.images[log2_ceil(order.images[bit])] = offset ^ (offset / BANK_ROW_BYTES & pieces) * VECTOR_BYTES;
  }
  return swizzle;
}

Swizzle swizzle_for_ring(const Shape *shape, DType dtype, int inner) {
  int bits = position_bits(shape), bytes = dtype_bytes(dtype);
  if (bits != axis_bits(shape, inner) || 1 << bits > LONGEST_BOX) return swizzle_for_operand(shape, dtype, inner);
  Swizzle row = {.width = bytes << bits, .panel = bytes << bits, .is_plain = true};
  for (int bit = 0; bit < bits; bit++) linear_push(&row.offsets, (uint32_t)bytes << bit);
  return row;
}

// The writer's vectors and lanes come first, so its accesses are contiguous. The reader's lanes that land beyond the
// first row of banks are then folded onto the bank bits that its other lanes leave free.
Linear offsets_for_exchange(const Layout *from, const Layout *to, DType dtype) {
  uint32_t bytes = (uint32_t)dtype_bytes(dtype), next = bytes;
  Linear offsets = {.count = MAX_BITS};
  for (int bit = 0; bit < from->registers.count && next < VECTOR_BYTES; bit++) {
    if (linear_find(&to->registers, from->registers.images[bit]) < 0) continue;
    offsets.images[log2_ceil(from->registers.images[bit])] = next;
    next *= 2;
  }
  uint32_t access = next < 4 ? 4 : next;
  const Linear *rest[] = {&from->threads, &from->registers};
  for (int part = 0; part < 2; part++) {
    for (int bit = 0; bit < rest[part]->count; bit++) {
      uint32_t position = rest[part]->images[bit];
      if (!position || offsets.images[log2_ceil(position)]) continue;
      offsets.images[log2_ceil(position)] = next;
      next *= 2;
    }
  }
  Linear lanes = linear_compose(&offsets, &to->threads);
  lanes.count = log2_ceil(BANK_ROW_BYTES / access); // those that the hardware serves together
  uint32_t free_banks = (BANK_ROW_BYTES - access) & ~linear_span(&lanes);
  for (int bit = 0; bit < lanes.count && free_banks; bit++) {
    if (lanes.images[bit] < BANK_ROW_BYTES) continue;
    offsets.images[log2_ceil(to->threads.images[bit])] ^= free_banks & -free_banks;
    free_banks &= free_banks - 1;
  }
  return offsets;
}
