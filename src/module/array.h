// The array userdata: a strided view of a buffer. The array that was made with the buffer owns it; a view points at it,
// and keeps the owner alive as its user value.
#pragma once

#include "module/module.h"

// Of an owner that a recorded operation made: see fusion/fusion.h. With no buffer it is pending, or has ended.
typedef struct Pending {
  Device *device;  // NULL for any other array, and once it has been freed
  uint64_t record; // the serial of its record
  int slot, line;  // its user value is that line's chunk
  ptrdiff_t shift; // from its provisional address to its real one
} Pending;

typedef struct Array {
  const void *tag;
  Strided view;
  Buffer **buffer; // the owner's `owned`, which is NULL once it has been freed; or this view's, once that has
  Buffer *owned;
  bool is_tile;  // what a:load gives outside a kernel: read-only, and so is whatever is computed from it
  bool was_lent; // to a gputile_call that has ended
  Pending pending;
} Array;

static inline const Array *array_owner(const Array *array) {
  return (const Array *)((const char *)array->buffer - offsetof(Array, owned));
}
// NULL if it has been freed.
static inline Device *array_device(const Array *array) {
  return *array->buffer ? (*array->buffer)->device : array_owner(array)->pending.device;
}
static inline Module *module_of_array(const Array *array) { return module_of_device(array_device(array)); }
// No real memory is up here, so a pending array overlaps no other, and its address shows what it is.
#define FIRST_PROVISIONAL_ADDRESS ((uintptr_t)1 << 62)
static inline bool is_provisional(const char *address) { return (uintptr_t)address >= FIRST_PROVISIONAL_ADDRESS; }
static inline char *shifted(const char *address, ptrdiff_t shift) {
  return (char *)((uintptr_t)address + (uintptr_t)shift); // NOLINT(performance-no-int-to-ptr)
}
// Gives a view that was made of a pending array its real address, if there is one by now.
static inline const Array *array_place(const Array *array) {
  if (is_provisional(array->view.data) && *array->buffer)
    ((Array *)array)->view.data = shifted(array->view.data, array_owner(array)->pending.shift);
  return array;
}
static inline const Array *array_of_view(const Strided *view) {
  return (const Array *)((const char *)view - offsetof(Array, view));
}

// ---- array.c

// Makes the metatable from a table of methods and one of operators, on top of the stack, and pops them.
void array_open(lua_State *L);
// Whether or not it has been freed.
bool is_array(lua_State *L, int index);
// NULL for any other value. Both fail for an array that has been freed or has ended.
Array *to_array(lua_State *L, int index);
Array *check_live_array(lua_State *L, int index);
// Pushes an array whose buffer the caller fills in.
Array *array_push(lua_State *L, const Strided *view);
// Pushes an owner with no buffer, and no finalizer until it is given one to hold.
Array *array_push_unplaced(lua_State *L, const Strided *view);
void array_give_memory(lua_State *L, int index, Buffer *buffer, ptrdiff_t shift);
// Pushes the array itself, or the one that it is a view of.
void array_push_owner(lua_State *L, int index);
// Before a buffer is added to the device.
void collect_if_due(lua_State *L, Device *device);
// Before the runtime takes buffers of its own. It cannot collect, and garbage may fill all that the host allows.
void collect_if_limited(lua_State *L);
// Pushes a row-major array of unset elements.
Array *array_new(lua_State *L, Device *device, DType dtype, int rank, const int64_t *shape);
// Likewise on the CPU, for the host to fill at once. It has memory even in a dry run.
Array *array_new_staged(lua_State *L, DType dtype, int rank, const int64_t *shape);
// Likewise, in the host's memory and pinned by a GPU, unless `pinner` is NULL.
Array *array_new_pinned(lua_State *L, Device *device, Device *pinner, DType dtype, int rank, const int64_t *shape);
// Pushes a view of the buffer of the array at `index`.
void array_push_view(lua_State *L, int index, const Strided *view);
// Frees the array on top of the stack, and pops it.
void array_discard(lua_State *L);
int array_free(lua_State *L);
// Of the bytes that the live array spans.
Use array_use(const Array *array, bool writes);
// A list that prints as {2, 3}.
void push_list(lua_State *L, int count, const int64_t *items);

// ---- strided.c: arithmetic on views, with no Lua in it.

int64_t strided_size(const Strided *view);
void strided_make_row_major(Strided *view);
bool strided_is_row_major(const Strided *view);
// The bytes from the lowest element to the end of the highest. The view is not empty.
size_t strided_span(const Strided *view, char **lowest);
void strided_flip(Strided *view, int axis);
void strided_drop_axis(Strided *view, int axis);
// These two leave the view as it was if they fail. Reshaping keeps the size.
bool strided_broadcast(Strided *view, int rank, const int64_t *shape);
bool strided_reshape(Strided *view, int rank, const int64_t *shape);
// Gives views of one shape, not empty, the fewest axes that pair the same elements, and at least one. The strides of
// the first end up in falling order, and none negative.
void strided_simplify(int count, Strided *const *views);
// Whether the spans of two views on one device meet.
bool strided_overlap(const Strided *a, const Strided *b);

// ---- views.c

// The view on top of the stack takes over the marks on a tile's padding, rearranged by the same method. Gives 1.
int keep_marks(lua_State *L, const char *method);
// Pushes a view of the same size, of a copy if the strides allow no other.
void array_push_reshaped(lua_State *L, int index, int rank, const int64_t *shape);
extern const luaL_Reg view_functions[];

// ---- operands.c

extern const luaL_Reg operand_functions[];

// ---- move.c. Indices are absolute.

void check_writable(lua_State *L, const Array *array);
// Before the host reads an array that is on the CPU.
void wait_to_read(lua_State *L, const Array *array);
// The element at an address in the array.
void push_element(lua_State *L, const Array *array, char *element);
void set_element(lua_State *L, const Array *array, char *element, Element value);
void array_fill(lua_State *L, int index, Element value);
// From an array, a table, a byte string or one value.
void array_assign(lua_State *L, int to, int from);
// Pushes a row-major copy.
Array *array_clone(lua_State *L, int index, Device *device, DType dtype);
extern const luaL_Reg move_functions[];

// ---- make.c

// These push an array on the CPU. If `exactly`, a float dtype must not round an integer.
Array *array_from_table(lua_State *L, int index, DType dtype, bool exactly);
Array *array_from_bytes(lua_State *L, int index, DType dtype, int rank, const int64_t *shape);
extern const luaL_Reg make_functions[];
