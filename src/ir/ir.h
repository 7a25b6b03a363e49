// The tile IR: structured SSA. A kernel is a region, a region is a list of nodes, and a node is its own value.
// A node may use leaves, and whatever comes before it in its own region or an enclosing one.
#pragma once

#include "base/text.h"
#include "ir/ops.h"

enum {
  MAX_RANK = 8,
  GRID_RANK = 3,
  MAX_ARRAYS = 64,             // that one launch passes
  MAX_NUMBERS = 256,           // likewise
  MAX_TILE_ELEMENTS = 1 << 18, // with each side rounded up to a power of two
};
#define MAX_EXTENT ((int64_t)1 << 48) // of an array's axis, and of its size
#define FOREVER INT64_MAX

typedef struct Shape {
  int rank;
  int sides[MAX_RANK];
} Shape;

int shape_size(const Shape *shape);
bool shape_equal(const Shape *a, const Shape *b);
// The shape to which both broadcast. False if there is none.
bool shape_join(const Shape *x, const Shape *y, Shape *joined);
// If two shapes of one size differ only in axes of side 1, says for each axis of `to` which of `from` it is, or -1.
bool shape_match_axes(const Shape *from, const Shape *to, int *axes);
// Such as "{128, 64}".
const char *shape_text(Arena *arena, const Shape *shape);

typedef struct Type {
  DType dtype;
  // A Lua number, or a selection between such: an i64 or f64 that takes the dtype of the tile it meets.
  // Only the builder's type rules read this.
  bool weak;
  Shape shape;
} Type;

// A line of Lua, and the chain of calls through which it was inlined.
typedef struct Where {
  const char *chunk; // as Lua's own messages name it; NULL if the chunk was stripped
  const char *path;  // the file, if the chunk came from one
  int line;
  bool library; // in gputile's own Lua, where errors do not point
  const struct Where *caller;
} Where;

// The innermost place in the chain that the user wrote and that has a line, or NULL.
const Where *where_of_user(const Where *where);
// Adds a line for each of the user's calls that led to that place.
void where_add_callers(Error *error, const Where *where);

typedef enum PadMode { PAD_VALUE, PAD_CLAMP, PAD_WRAP, PAD_MIRROR } PadMode;
// What the user has said about the edges of an access. opt_check reads it.
typedef enum EdgeRule {
  EDGES_MEANT,  // gave a pad, or it is the library's own
  EDGES_KNOWN,  // chose load_at, or gave a mask
  EDGES_MASKED, // gave a GATHER a mask, to which no branch has added
  EDGES_UNSAID, // nothing
} EdgeRule;
typedef enum MemoryOrder { ORDER_RELAXED, ORDER_ACQUIRE, ORDER_RELEASE, ORDER_ACQ_REL } MemoryOrder;
typedef enum AtomicKind {
  ATOMIC_ADD,
  ATOMIC_MIN,
  ATOMIC_MAX,
  ATOMIC_AND,
  ATOMIC_OR,
  ATOMIC_XOR,
  ATOMIC_EXCHANGE,
  ATOMIC_CAS,
  ATOMIC_LOAD,
  ATOMIC_STORE,
} AtomicKind;
const char *atomic_name(AtomicKind kind);

// What an operation needs beside its operands; ops.h says which reads which. The rest stays zero, and there is no
// padding, so two sets can be hashed and compared as bytes.
typedef struct Attributes {
  Scalar constant;
  int32_t index; // in one of the kernel's tables, or in a list of parameters or results
  int8_t axes[MAX_RANK];
  int8_t axis;
  uint8_t axis_mask;
  uint8_t pad_mode; // PadMode
  uint8_t atomic;   // AtomicKind
  uint8_t order;    // MemoryOrder
  bool loose;       // the rounding of an f16 or bf16 result, which a later widening may skip
  bool reverse;
  bool tf32;
  bool fails;       // a record is a trap's, not a print's
  bool approximate; // a DIV may be a few off in the last place, and an EXP2 or an UPDATE may flush
  bool read_only;   // a view that was broadcast
  uint8_t edges;    // EdgeRule
  bool writes;      // the access that a BOUNDS is about
  bool guards;      // an IF's first region only finds out whether a check fails
  bool averages;    // a REDUCE is to be divided by the number of its elements
  // Of lowered operations.
  uint8_t dtype;    // DType: that of a pair, or what the tensor cores multiply, where f32 means tf32
  uint8_t matrices; // ldmatrix or stmatrix moves this many, where not 0
  bool transposed;  // and transposes them
  uint16_t registers;
  int32_t pending, instructions;
} Attributes;

static inline bool is_power_of_two(int64_t n) { return n > 0 && !(n & (n - 1)); }

// What holds for every element of an integer or bool value. A u64 that may reach 2^63 has the range of all i64.
typedef struct Range {
  int64_t low, high;
  int zero_bits; // it is a multiple of 2^zero_bits
} Range;

// The Lua integers that a dtype holds, or for a float those that do not overflow it.
Range integers_of_dtype(DType dtype);

typedef struct Node Node;
typedef VECTOR(Node *) Nodes;

typedef struct Region {
  Node *owner; // NULL for a kernel's body
  Node *first, *last;
  Nodes parameters, yields;
} Region;

struct Node {
  Op op;
  int id; // below kernel->node_count, for passes to index their own tables
  Type type;
  Range range;
  Attributes at;
  int operand_count;
  Node **operands;
  Region *regions[2];
  Nodes results; // of IF, FOR, REDUCE and SCAN, which have no value themselves; these are in no list
  Node *owner;   // of a PARAMETER or RESULT
  Region *region;
  Node *previous, *next;
  Node *replacement; // see ir_replace
  int uses;          // as of the last ir_count_uses
  bool from_padding; // it may have been computed from padding that a LOAD or GATHER marks
  const Where *where;
  const char *name; // the Lua local that holds it, or NULL; the user's text, not to be trusted as C
  // What the passes for a GPU have decided, before and after distribution. A copy shares its original's.
  struct TileNotes *tile_notes;
  struct ThreadNotes *thread_notes;
};

// Views. A VIEW names the launch's array .index, and has that array's dtype and the view's rank (its sides mean
// nothing). Its operands are scalars: (valid, an origin for each axis of the array, then an extent and a step for each
// axis of the view). Element (i0, i1, ...) exists if `valid` and 0 <= ij < extent j, and lies at
//     sum over the array's axes a of origin a * stride a  +  sum over j of ij * step j * stride .axes[j]
// where .axes[j] is -1 if axis j does not move. The builder makes sure that such an element is inside the array.
static inline int view_rank(const Node *view) { return view->type.shape.rank; }
static inline Node *view_valid(const Node *view) { return view->operands[0]; }
static inline Node *view_origin(const Node *view, int array_axis) { return view->operands[1 + array_axis]; }
static inline Node *view_extent(const Node *view, int axis) {
  return view->operands[view->operand_count - 2 * (view_rank(view) - axis)];
}
static inline Node *view_step(const Node *view, int axis) {
  return view->operands[view->operand_count - 2 * (view_rank(view) - axis) + 1];
}

// The operand of an operation that has one, such as CONVERT or RESHAPE.
static inline Node *source_of(const Node *node) { return node->operands[0]; }
static inline Node *access_view(const Node *access) { return access->operands[ACCESS_VIEW]; }
static inline int access_array(const Node *access) { return access_view(access)->at.index; }
// The starts or indices of a memory operation, which are its last operands.
static inline Node **access_coordinates(const Node *access) {
  return access->operands + access->operand_count - view_rank(access_view(access));
}

typedef struct ArrayParameter {
  DType dtype;
  int rank;
  const char *name;               // the user's text, or NULL
  bool written, atomic, textured; // set by ir_note_accesses
  bool is_complex;                // it is the complex_words of an array
} ArrayParameter;

typedef struct NumberParameter {
  DType dtype; // i64 or f64
  const char *name;
} NumberParameter;

// The text of a PRINT, TRAP or CHECK: pieces[0], the first value, pieces[1], ..., pieces[count].
typedef struct Message {
  const Where *where;
  int count;
  const char **pieces;
  const Type *types;
  bool marked; // the pieces have the marks of base/format.h
  int place;   // a CHECK's, counted from 1 in program order; 0 for others
} Message;

// A kernel and all that it points to live in its arena. It does not depend on the device, nor on strides or alignment.
typedef struct Kernel {
  Arena *arena;
  const char *name; // the user's text
  bool fast_math;
  // Integers become f64 in a kernel that has an f64 array, else f32. Arrays are found as it is built, so if one comes
  // after it `chose_f32`, it must be built again `in_f64`.
  bool in_f64, chose_f32;
  VECTOR(ArrayParameter) arrays;
  VECTOR(NumberParameter) numbers;
  VECTOR(Message) messages;
  Region *body;
  int node_count;
  struct LeafTable *leaves;
} Kernel;

Kernel *ir_kernel(Arena *arena, const char *name);
// A copy to transform, in another arena. It shares names, places and messages, so the original must outlive it.
Kernel *ir_copy_kernel(Arena *arena, const Kernel *kernel);
static inline bool ir_changes_memory(Op op, const Attributes *at) {
  return op_has(op, WRITES) && !(op == OP_ATOMIC && at && at->atomic == ATOMIC_LOAD);
}
void ir_note_accesses(Kernel *kernel);
bool ir_has_f64_array(const Kernel *kernel);

// The body may remove or move `node`, and insert before it.
#define EACH_NODE(node, region) \
  for (Node *node = (region)->first, *node##_next; node && (node##_next = node->next, true); node = node##_next)
#define EACH_NODE_BACKWARDS(node, region) \
  for (Node *node = (region)->last, *node##_next; node && (node##_next = node->previous, true); node = node##_next)

// Visits each node in program order, before the nodes of its regions, as EACH_NODE does. Operands are brought up to
// date with ir_replace before the visit, and yields at the end of their region. `visit` may be NULL.
void ir_walk(Region *region, void (*visit)(Node *node, void *context), void *context);
// Takes `node` out of its list, if it is in one; walks will point its users at `with`.
void ir_replace(Node *node, Node *with);
void ir_remove(Node *node);
// Puts a node, which may be in a list already, before `before`, or at the end of `region` if that is NULL.
void ir_move(Node *node, Region *region, Node *before);
void ir_count_uses(Kernel *kernel);
// Whether `value` is a node, parameter or result within the regions of `owner`, at any depth.
bool ir_is_inside(const Node *value, const Node *owner);
// Whether the node, or any inside it, has one of the traits.
bool ir_has_trait(const Node *node, unsigned any_of_traits);

// The CONSTANT that every element of `node` equals, or NULL.
const Node *ir_as_constant(const Node *node);
// Whether that is this integer, or this bool as 0 or 1.
bool ir_is_integer(const Node *node, int64_t value);
// Splits an integer into base + *offset. The base is NULL for a constant.
Node *ir_split_offset(Node *node, int64_t *offset);
// The operation of a REDUCE or SCAN of one tile whose region is just that operation on its parameters, else OP_COUNT.
Op ir_combiner(const Node *node);

// `annotate` may be NULL; it adds to the end of a node's line.
void ir_print(Text *text, const Kernel *kernel, void (*annotate)(Text *text, const Node *node));
// Fails through the kernel's arena if a rule of this file or ops.h is broken. lower/verify.c adds those of
// lowered_ops.h.
void ir_verify(const Kernel *kernel);
_Noreturn void ir_broken(Arena *arena, const Node *node, const char *rule);
