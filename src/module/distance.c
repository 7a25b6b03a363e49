// core.distance: how far two runs' elements are apart, beyond what rounding explains. On the host, so that comparing
// compiles nothing.
#include <math.h>
#include <string.h>

#include "module/module.h"

typedef struct Side {
  const char *bytes;
  DType dtype;
} Side;

static inline double value_at(Side side, size_t i) {
  if (side.dtype == DTYPE_F32) {
    float value;
    memcpy(&value, side.bytes + i * sizeof value, sizeof value);
    return value;
  }
  Scalar value = scalar_read(side.dtype, side.bytes + i * (size_t)dtype_bytes(side.dtype));
  return dtype_is_float(side.dtype) ? value.f : side.dtype == DTYPE_U64 ? (double)(uint64_t)value.i : (double)value.i;
}

// The first place from `i` on whose bits differ, or `count`.
static inline size_t next_difference(Side a, Side b, size_t i, size_t count) {
  if (a.dtype != b.dtype) return i;
  size_t bytes = (size_t)dtype_bytes(a.dtype), at = i * bytes, end = count * bytes;
  while (at + sizeof(uint64_t) <= end && !memcmp(a.bytes + at, b.bytes + at, sizeof(uint64_t))) at += sizeof(uint64_t);
  while (at < end && a.bytes[at] == b.bytes[at]) at++;
  return at >> __builtin_ctzl(bytes);
}

// The gap between neighbours: relative, and among the subnormal numbers.
static void spacing(DType dtype, double *relative, double *least) {
  static const double relatives[DTYPE_COUNT] = {
      [DTYPE_F8E5M2] = 0x1p-2, [DTYPE_F8E4M3] = 0x1p-3, [DTYPE_BF16] = 0x1p-7,
      [DTYPE_F16] = 0x1p-10,   [DTYPE_F32] = 0x1p-23,   [DTYPE_F64] = 0x1p-52};
  // Some instructions flush the subnormal numbers of f32.
  static const double leasts[DTYPE_COUNT] = {
      [DTYPE_F8E5M2] = 0x1p-16, [DTYPE_F8E4M3] = 0x1p-9, [DTYPE_BF16] = 0x1p-126,
      [DTYPE_F16] = 0x1p-24,    [DTYPE_F32] = 0x1p-126,  [DTYPE_F64] = 0x1p-1022};
  *relative = fmax(*relative, relatives[dtype]), *least = fmax(*least, leasts[dtype]);
}

// An element that is small by cancellation has the errors of its fellows. Those that agree exactly say nothing of that:
// they may be masks of -1e30, or never written.
static double typical_size(Side a, Side b, size_t count) {
  double total = 0, terms = 0;
  for (size_t i = 0; (i = next_difference(a, b, i, count)) < count; i++) {
    double x = fabs(value_at(a, i)), y = fabs(value_at(b, i));
    if (x != y && isfinite(x + y)) total += x < y ? x : y, terms++;
  }
  return terms ? total / terms : 0;
}

// core.distance(bytes, dtype, other bytes, other dtype, tolerance): the count of elements that are further apart than a
// last place and that relative tolerance, the greatest such gap, its place from 1, and the two values there.
static int core_distance(lua_State *L) {
  Side a = {luaL_checkstring(L, 1), check_dtype_name(L, 2)}, b = {luaL_checkstring(L, 3), check_dtype_name(L, 4)};
  size_t parts = dtype_is_complex(a.dtype) ? 2 : 1; // each is compared by itself
  a.dtype = dtype_of_parts(a.dtype), b.dtype = dtype_of_parts(b.dtype);
  size_t count = lua_rawlen(L, 1) / (size_t)dtype_bytes(a.dtype), place = 0;
  luaL_argcheck(L, count == lua_rawlen(L, 3) / (size_t)dtype_bytes(b.dtype), 3, "another length");
  double relative = 0, least = 0, worst = 0;
  spacing(a.dtype, &relative, &least);
  spacing(b.dtype, &relative, &least);
  bool exact = !relative && a.dtype == b.dtype;
  double tolerance = relative ? luaL_checknumber(L, 5) : 0, floor = least + tolerance * typical_size(a, b, count);
  lua_Integer apart = 0;
  for (size_t i = 0; (i = next_difference(a, b, i, count)) < count; i++) {
    double x = value_at(a, i), y = value_at(b, i), gap = fabs(x - y);
    if (!exact && (x == y || (isnan(x) && isnan(y)))) continue;
    if (!isfinite(gap))
      gap = INFINITY;
    else if (!exact && gap <= floor + (relative + tolerance) * (fabs(x) > fabs(y) ? fabs(x) : fabs(y)))
      continue;
    if (!apart++ || gap > worst) worst = gap, place = i;
  }
  lua_pushinteger(L, apart);
  lua_pushnumber(L, worst);
  if (!apart) return 2;
  lua_pushinteger(L, (lua_Integer)(place / parts) + 1);
  push_scalar(L, a.dtype, scalar_read(a.dtype, a.bytes + place * (size_t)dtype_bytes(a.dtype)));
  push_scalar(L, b.dtype, scalar_read(b.dtype, b.bytes + place * (size_t)dtype_bytes(b.dtype)));
  return 5;
}

// core.unordered_hash(bytes, dtype): the same for every order of the elements.
static int core_unordered_hash(lua_State *L) {
  size_t length, bytes = (size_t)dtype_bytes(check_dtype_name(L, 2));
  const char *elements = luaL_checklstring(L, 1, &length);
  uint64_t sum = 0;
  for (size_t at = 0; at + bytes <= length; at += bytes) sum += cache_key(elements + at, bytes).low;
  lua_pushinteger(L, (lua_Integer)sum);
  return 1;
}

const luaL_Reg distance_functions[] = {
    {"distance", core_distance}, {"unordered_hash", core_unordered_hash}, {NULL, NULL}};
