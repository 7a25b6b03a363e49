#include "lower/facts.h"

#include "lower/layout.h"

static int short_row_bits(const Strided *array) {
  int last = array->rank - 1, bytes = dtype_bytes(array->dtype);
  int64_t length = array->shape[last];
  if (last < 1 || length * bytes >= VECTOR_BYTES || !is_power_of_two(length) || array->strides[last - 1] != length)
    return 0;
  uint64_t addresses = (uintptr_t)array->data;
  for (int axis = 0; axis < last - 1; axis++)
    if (array->shape[axis] > 1) addresses |= (uint64_t)array->strides[axis] * (uint64_t)bytes;
  return addresses % VECTOR_BYTES ? 0 : log2_ceil(length);
}

static ArrayFacts facts_of_array(const Strided *array) {
  ArrayFacts facts = {.unit_axis = -1};
  for (int axis = 0; axis < array->rank; axis++)
    if (array->strides[axis] == 1 && (facts.unit_axis < 0 || array->shape[axis] > 1)) facts.unit_axis = (int8_t)axis;
  if (facts.unit_axis < 0) return facts;

  uint64_t bytes = (uint64_t)dtype_bytes(array->dtype), addresses = (uintptr_t)array->data;
  bool within_limits = array->rank >= 2 && array->rank <= MAX_MAP_RANK;
  for (int axis = 0; axis < array->rank; axis++) {
    uint64_t stride = (uint64_t)array->strides[axis] * bytes;
    within_limits &= array->shape[axis] > 0 && array->shape[axis] < MAX_MAP_EXTENT;
    if (axis == facts.unit_axis || array->shape[axis] == 1) continue;
    addresses |= stride;
    within_limits &= stride > 0 && stride < (uint64_t)1 << 40;
  }
  facts.aligned = addresses % VECTOR_BYTES == 0;
  facts.whole_vectors = facts.aligned && (uint64_t)array->shape[facts.unit_axis] * bytes % VECTOR_BYTES == 0;
  facts.mappable = facts.aligned && within_limits;
  if (!facts.aligned && facts.unit_axis == array->rank - 1) facts.row_bits = (uint8_t)short_row_bits(array);
  return facts;
}

// The limits are those that every GPU meets. Within them, an f32 coordinate also has the 8 bits of fraction that count.
int64_t texture_rows(const Strided *array) {
  enum { PITCH_ALIGNMENT = 32, LONGEST_PITCH = 1 << 20, LONGEST_SIDE = 65000 };
  DType dtype = array->dtype;
  if (array->rank < 2 || (dtype != DTYPE_U8 && dtype != DTYPE_U16 && dtype != DTYPE_F16 && dtype != DTYPE_F32))
    return 0;
  int last = array->rank - 1, bytes = dtype_bytes(dtype);
  int64_t width = array->shape[last], pitch = array->strides[last - 1], rows = 1;
  if (array->strides[last] != 1 || width < 1 || width > LONGEST_SIDE || pitch < width) return 0;
  if (pitch > LONGEST_PITCH / bytes || pitch * bytes % PITCH_ALIGNMENT || (uintptr_t)array->data % TEXTURE_ALIGNMENT)
    return 0;
  for (int axis = last - 1; axis >= 0 && rows <= LONGEST_SIDE; rows *= array->shape[axis--])
    if (array->shape[axis] > LONGEST_SIDE || (array->shape[axis] > 1 && array->strides[axis] != rows * pitch)) return 0;
  // Planes of one row, end to end, can be viewed as one row that is longer than the texture's.
  if (rows > 1 && array->shape[last - 1] == 1 && pitch == width) return 0;
  return rows <= LONGEST_SIDE ? rows : 0;
}

typedef struct Bytes {
  uintptr_t first, end;
} Bytes;

static Bytes bytes_of(const Strided *array) {
  uintptr_t bytes = (uintptr_t)dtype_bytes(array->dtype);
  Bytes span = {(uintptr_t)array->data, (uintptr_t)array->data + bytes};
  for (int axis = 0; axis < array->rank; axis++) {
    if (!array->shape[axis]) return (Bytes){0, 0};
    uintptr_t reach = (uintptr_t)(array->shape[axis] - 1) * (uintptr_t)array->strides[axis] * bytes;
    *(array->strides[axis] < 0 ? &span.first : &span.end) += reach;
  }
  return span;
}

void facts_of_launch(const Kernel *kernel, const Grid *grid, const Arguments *arguments, Facts *facts) {
  facts->warps = (uint8_t)min_int(grid->warps, UINT8_MAX);
  facts->stages = (uint8_t)min_int(grid->stages, UINT8_MAX);
  facts->grid_rank = grid->blocks[2] > 1 ? 3 : grid->blocks[1] > 1 ? 2 : 1;
  for (int axis = 0; axis < CLUSTER_RANK; axis++) { // the ids of a last cluster's spare blocks must stay in range
    bool serves = grid->cluster[axis] && grid->blocks[axis] > 1 && grid->blocks[axis] < INT32_MAX - LARGEST_CLUSTER;
    facts->cluster[axis] = (uint8_t)(serves ? grid->cluster[axis] : 1);
  }
  int64_t jobs = grid->blocks[0] * grid->blocks[1] * grid->blocks[2];
  facts->split = (uint8_t)(grid->split && jobs <= INT32_MAX / MOST_SPLIT ? grid->split : 1);
  if (facts->split * facts->cluster[0] * facts->cluster[1] > MOST_SPLIT) facts->cluster[0] = facts->cluster[1] = 1;
  facts->overlap = false;
  Bytes spans[MAX_ARRAYS];
  const ArrayParameter *parameters = kernel->arrays.items;
  for (int i = 0; i < kernel->arrays.count; i++) {
    facts->arrays[i] = facts_of_array(arguments->arrays[i]);
    facts->arrays[i].texturable = parameters[i].textured && texture_rows(arguments->arrays[i]);
    spans[i] = bytes_of(arguments->arrays[i]);
    for (int j = 0; j < i; j++)
      facts->overlap |= (parameters[i].written || parameters[j].written) && spans[i].first < spans[j].end &&
                        spans[j].first < spans[i].end;
  }
}
