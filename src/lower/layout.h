// Linear layouts: where a tile's elements live, as linear maps over GF(2).
//
// With its sides rounded up to powers of two, a tile's row-major element number is a string of bits: in {4, 8}, bits 0
// to 2 are the column and bits 3 and 4 the row. Call that number a position. A layout says which position bit each bit
// of a register's number and of a thread's number stands for. For example,
//     registers -> {1, 2}     threads -> {4, 8, 16, 0, 0}
// gives each thread four neighbouring columns, spreads the rest over eight lanes, and repeats that four times: a thread
// bit that stands for nothing makes copies. Register bits never do. Reshaping keeps positions and so layouts;
// transposing, broadcasting and reducing are each a map from positions to positions; and a tile in shared memory,
// swizzled or not, is a map from positions to byte offsets.
#pragma once

#include "ir/ir.h"

enum { MAX_BITS = 20, VECTOR_BYTES = 16 };
enum { LONGEST_BOX = 256 }; // the elements along a side of what TMA moves at once

// Maps a number to the XOR of the images of its bits.
typedef struct Linear {
  int count;
  uint32_t images[MAX_BITS];
} Linear;

typedef struct Layout {
  Linear registers, threads; // each image is one position bit, which no other has, or 0
} Layout;

static inline int log2_ceil(int64_t n) { return n <= 1 ? 0 : 64 - __builtin_clzll((uint64_t)n - 1); }
static inline int min_int(int a, int b) { return a < b ? a : b; }
static inline int max_int(int a, int b) { return a > b ? a : b; }
static inline int divide_up(int x, int divisor) { return (x + divisor - 1) / divisor; }
static inline int round_up(int x, int multiple) { return divide_up(x, multiple) * multiple; }

static inline int most_vector_bits(DType dtype) { return log2_ceil(VECTOR_BYTES / dtype_bytes(dtype)); }

static inline void linear_push(Linear *map, uint32_t image) { map->images[map->count++] = image; }
uint32_t linear_apply(const Linear *map, uint32_t x);
// outer(inner(x))
Linear linear_compose(const Linear *outer, const Linear *inner);
Linear linear_identity(int count);
// The bits from `first` on.
Linear linear_from(const Linear *map, int first);
Linear linear_without(const Linear *map, int bit);
// The bit with this image, or -1; always -1 for the image 0.
int linear_find(const Linear *map, uint32_t image);
// For each bit of `wanted`, the bit of `held` with the same image, or 0 if there is none.
Linear linear_locate(const Linear *held, const Linear *wanted);
// The OR of the images.
uint32_t linear_span(const Linear *map);
bool linear_equal(const Linear *a, const Linear *b);

static inline int axis_bits(const Shape *shape, int axis) { return log2_ceil(shape->sides[axis]); }
int position_bits(const Shape *shape);
// The position bit for bit `bit` of a coordinate along `axis`, or 0 past the side.
uint32_t axis_bit(const Shape *shape, int axis, int bit);
uint32_t axis_mask(const Shape *shape, int axis);
// From positions to coordinates along `axis`.
Linear axis_coordinate(const Shape *shape, int axis);
// From positions in `from` to those in `to`, whose axis i follows from's axes[i], or none if that is -1.
Linear position_map(const Shape *from, const Shape *to, const int *axes);
// From the positions of a BROADCAST, RESHAPE or PERMUTE to those of its operand.
Linear source_positions(const Node *node);

// The same threads holding map(position). Registers that become copies are dropped.
Layout layout_map(const Layout *layout, const Linear *map);
bool layout_equal(const Layout *a, const Layout *b);
// The thread bits that make copies.
uint32_t layout_copies(const Layout *layout);
// Gives the registers every position bit that has no place yet.
void layout_complete(Layout *layout, const Shape *shape);
// A block's threads, and the lanes of each of its warps, as powers of two.
typedef struct Threads {
  int bits, lane_bits;
} Threads;
// 2^vector_bits neighbours along `inner` for each thread, then neighbouring lanes. Warps keep off `avoid` if they can.
Layout layout_coalesced(const Shape *shape, int inner, int vector_bits, Threads threads, uint32_t avoid);

// Offsets as TMA and the tensor cores want them. `inner` is cut into panels, whose rows are `width` bytes
// long, and each row's 16-byte pieces are permuted so that eight rows use all the banks.
typedef struct Swizzle {
  Linear offsets;
  int width, panel; // in bytes
  bool is_plain;    // nothing is permuted
} Swizzle;
Swizzle swizzle_for_operand(const Shape *shape, DType dtype, int inner);
// The same, but a single row, such as one of scales, is left whole if one box of TMA's can hold it.
Swizzle swizzle_for_ring(const Shape *shape, DType dtype, int inner);
// Offsets through which `from` passes its elements to `to`, in vectors and without bank conflicts.
Linear offsets_for_exchange(const Layout *from, const Layout *to, DType dtype);
