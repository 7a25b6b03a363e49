// Makes IR. The builder holds the language's rules for numbers and shapes: it promotes, broadcasts and folds, and
// fails through the arena, with the user's line, when operands do not fit.
//
// Passes rely on these normal forms:
// - An integer's constant term is outermost: (x + 1) * 4 + y - 2 is built as (x * 4 + y) + 2.
// - Elementwise operations on broadcast operands are done at the smallest shape, and the result is broadcast.
// - Every integer and bool node has its Range, and whatever the ranges decide is folded.
#pragma once

#include "ir/ir.h"

typedef struct Builder {
  Kernel *kernel;
  Region *region;
  Node *before; // new nodes go before this one, or at the region's end if NULL
  const Where *where;
} Builder;

static inline Builder ir_before(Kernel *kernel, Node *node) {
  return (Builder){kernel, node->region, node, node->where};
}
static inline Builder ir_after(Kernel *kernel, Node *node) {
  return (Builder){kernel, node->region, node->next, node->where};
}
_Noreturn void ir_fail(const Builder *b, const char *format, ...) PRINTF_LIKE(2);
// Also lists the calls that led there, which for ir_fail the front end does.
_Noreturn void ir_fail_in_pass(const Builder *b, const char *format, ...) PRINTF_LIKE(2);

// ---- Nodes as they are given: no rule, no folding. `at` may be NULL.

Node *ir_node(Builder *b, Op op, Type type, const Attributes *at, int operand_count, Node *const *operands);
// Copies a node with its regions. map[id], where not NULL, stands in for an operand with that id, and the copies of
// the node, its results and all inside it are entered there. `map` must cover every id that the node mentions.
Node *ir_copy(Builder *b, const Node *node, Node **map);

// ---- Leaves. Those without a dtype argument are Lua numbers, but for ir_bool.

Node *ir_constant(Builder *b, DType dtype, Scalar value);
Node *ir_integer(Builder *b, int64_t value);
Node *ir_float(Builder *b, double value);
Node *ir_bool(Builder *b, bool value);
// NUMBER, EXTENT, STRIDE, BID or NUM_BLOCKS; whichever of `index` and `axis` it lacks is 0.
Node *ir_leaf(Builder *b, Op op, int index, int axis);

// ---- Elementwise

Node *ir_unary(Builder *b, Op op, Node *x);
Node *ir_binary(Builder *b, Op op, Node *x, Node *y);
// The same as a program writes it: with padding's marks, and with a check on a divisor where `active`, which may be
// NULL.
Node *ir_operator(Builder *b, Op op, Node *x, Node *y, Node *active);
Node *ir_fma(Builder *b, Node *x, Node *y, Node *z);
Node *ir_select(Builder *b, Node *condition, Node *x, Node *y);
// Always rounds. The result is not weak.
Node *ir_astype(Builder *b, Node *x, DType dtype);
Node *ir_bitcast(Builder *b, Node *x, DType dtype);
// The dtype that integers take on the way to a float: f64 in a kernel that has an f64 array, else f32.
DType ir_real_dtype(Builder *b);
// A Lua number as a tile of its own: i64, or that float. Any other value is returned as it is.
Node *ir_settle(Builder *b, Node *x);
// Any integer as an i64, weak or not. Floats and bools are refused as `what`, such as "an index".
Node *ir_index(Builder *b, Node *x, const char *what);
// The type in which two values meet, in a selection or where paths join. False if there is none.
bool ir_common_type(Builder *b, Node *x, Node *y, Type *common);
// Converts and broadcasts to exactly `type`, weak or not.
Node *ir_coerce(Builder *b, Node *x, const Type *type);
// Likewise to a common type, checking that it holds a Lua integer.
Node *ir_coerce_chosen(Builder *b, Node *x, const Type *type);

// ---- Shapes

Node *ir_iota(Builder *b, const Shape *shape, int axis);
// By NumPy's rule: missing axes are added in front.
Node *ir_broadcast(Builder *b, Node *x, const Shape *shape);
Node *ir_reshape(Builder *b, Node *x, const Shape *shape);
Node *ir_permute(Builder *b, Node *x, const int *axes);
// One integer index for each axis of x, broadcast together and clamped to the tile.
Node *ir_take(Builder *b, Node *x, Node *const *indices);
Node *ir_mma(Builder *b, Node *x, Node *y, Node *acc, bool tf32);

// ---- Regions. Fill one through a Builder whose .region it is, push its yields, then make its owner.

Region *ir_region(Builder *b);
Node *ir_parameter(Builder *b, Region *region, Type type);
// For an owner made by ir_node: gives it its region number `index`, and one more result.
void ir_adopt(Node *owner, int index, Region *region);
Node *ir_result(Builder *b, Node *owner, Type type);
// The first parameter of a FOR's region.
Node *ir_counter(Builder *b, Region *region, Node *count);
// The types of the yields must already agree with each other, and with the parameters that they feed.
Node *ir_if(Builder *b, Node *condition, Region *then, Region *otherwise);
Node *ir_for(Builder *b, Node *count, Node *const *first_values, Region *body);
// One more carried value for a FOR that exists: the first gives its parameter, and then the second its result.
Node *ir_add_carried(Builder *b, Node *loop, Node *first);
Node *ir_yield_carried(Builder *b, Node *loop, Node *value);
// `op` is REDUCE or SCAN; there are as many tiles and identities as `combine` has yields, none of a narrow dtype.
Node *ir_combine(Builder *b, Op op, const Attributes *at, Node *const *tiles, Node *const *identities, Region *combine);
// The same for one tile and one of ADD, MUL, MIN, MAX, AND, OR and XOR. Returns the result, in the tile's dtype.
Node *ir_combine_with(Builder *b, Op op, const Attributes *at, Node *tile, Op combiner);
// Adds a message, whose pieces are copied, and gives its index.
int ir_message(Builder *b, int count, const char *const *pieces, const Type *types);
// `op` is PRINT or TRAP.
void ir_report(Builder *b, Op op, int count, const char *const *pieces, Node *const *values);
// Fails now if the scalar `holds` is false at compile time, and else traps the block if it is false at run time.
void ir_require(Builder *b, Node *holds, const char *message);

// ---- Derivatives

// A float with the value of x, through which nothing folds.
Node *ir_variable(Builder *b, Node *x);
// The derivative of each element of y along the same element of that variable, which is in b's region.
Node *ir_tangent(Builder *b, Node *y, Node *variable);

// ---- Checks. A NULL `active` is true.

// A CHECK. Its operands are broadcast together.
void ir_check(Builder *b, Node *suspect, Node *active, int count, const char *const *pieces, Node *const *values);
// True where x is an integer that the dtype cannot hold.
Node *ir_overflows(Builder *b, Node *x, DType dtype);
void ir_check_fits(Builder *b, Node *x, DType dtype, Node *active);
// As ir_astype, but an integer becomes the nearest that fits.
Node *ir_nearest(Builder *b, Node *x, DType dtype);
// True where the index is not from 0 to extent - 1.
Node *ir_outside(Builder *b, Node *index, Node *extent);
// The indices, along an axis, of a tile that begins at `start`.
Node *ir_coordinates(Builder *b, Node *start, const Shape *shape, int axis);
// True where an index for each axis names an element of the view.
Node *ir_inside(Builder *b, const Node *view, Node *const *indices);
// Whether any element of a bool tile is true, as a scalar.
Node *ir_any(Builder *b, Node *mask);

// ---- Views. Indices, bounds and extents are integer scalars.

// constant_extents[axis] is that extent where it is known at compile time, else -1; it may be NULL.
Node *ir_view(Builder *b, int array, const int64_t *constant_extents);
// Drops the axis. Out of range, the view has no elements.
Node *ir_view_index(Builder *b, Node *node, int axis, Node *index);
// Elements first, first + step, ... before `end`, clipped to the axis. `step` is at least 1.
Node *ir_view_slice(Builder *b, Node *node, int axis, Node *first, Node *end, Node *step);
Node *ir_view_flip(Builder *b, Node *node, int axis);
// Axis j of the result is the view's axes[j], or a new one of extent 1 if that is -1.
Node *ir_view_permute(Builder *b, Node *node, int rank, const int *axes);
// Where these two are impossible and that shows only at run time, the block traps.
Node *ir_view_broadcast(Builder *b, Node *node, int rank, Node *const *extents);
Node *ir_view_reshape(Builder *b, Node *node, int rank, Node *const *extents);

// ---- Memory. A NULL mask is true and a NULL pad is 0. Values convert as the language's stores do.

// The start of tile number `index`, which stays outside every array where index * side would overflow.
Node *ir_tile_start(Builder *b, Node *index, int side);
// `at` gives .edges and .pad_mode, or for an atomic .atomic and .order; it may be NULL.
Node *ir_load(Builder *b, Node *view, Node *const *starts, const Shape *shape, Node *pad, const Attributes *at);
void ir_store(Builder *b, Node *view, Node *const *starts, Node *tile, Node *mask, const Attributes *at);
Node *ir_gather(Builder *b, Node *view, Node *const *indices, Node *mask, Node *pad, const Attributes *at);
// `exact` holds the view's bilinear samples at y and x.
Node *ir_texture(Builder *b, Node *view, Node *exact, Node *y, Node *x, Node *pad, const Attributes *at);
void ir_scatter(Builder *b, Node *view, Node *const *indices, Node *values, Node *mask, const Attributes *at);
// `values` is NULL for a load, and `expected` for all but a compare-and-swap. Arrays of any dtype of 2 bytes or more.
Node *ir_atomic(Builder *b, Node *view, Node *const *indices, Node *values, Node *expected, Node *mask,
                const Attributes *at);
