// The tensor cores, by cooperative matrices whose elements lie in the lanes as those of PTX's mma.m16n8k16 do.

#define TWO(registers, first) registers[first], registers[first + 1]
#define FOUR(registers, first) TWO(registers, first), TWO(registers, first + 2)

// A lane has a pair of elements in each quarter of a 16 x 16 matrix, and drivers differ in the order of the two in the
// middle. Bits 0, 1 and 2 say that they are swapped in a, in b and in the sums. Returns the first element of a pair.
layout(constant_id = 1) const u32 SWAPS = 0;
#define MIDDLE(bit, pair) ((SWAPS & bit) == 0 ? 2 * pair : 6 - 2 * pair)
#define SET_PAIR(matrix, at, values) matrix[at] = (values).x, matrix[at + 1] = (values).y

#define B(T, columns) coopmat<T, gl_ScopeSubgroup, 16, columns, gl_MatrixUseB>
#define SUMS(columns) coopmat<f32, gl_ScopeSubgroup, 16, columns, gl_MatrixUseAccumulator>

// d += a x b. With 16 COLUMNS, the last 8 are not used.
#define PRODUCT(name, T, unpacked, COLUMNS) \
  void name(inout f32 d0, inout f32 d1, inout f32 d2, inout f32 d3, uvec4 a, uvec2 b) { \
    coopmat<T, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA> x; \
    B(T, COLUMNS) y = B(T, COLUMNS)(unpacked(0u).x); \
    SUMS(COLUMNS) sums = SUMS(COLUMNS)(0.0); \
    const i32 in_b = COLUMNS == 8 ? 2 : MIDDLE(2, 1), in_sums = COLUMNS == 8 ? 2 : MIDDLE(4, 1); \
    SET_PAIR(x, 0, unpacked(a.x)), SET_PAIR(x, MIDDLE(1, 1), unpacked(a.y)); \
    SET_PAIR(x, MIDDLE(1, 2), unpacked(a.z)), SET_PAIR(x, 6, unpacked(a.w)); \
    SET_PAIR(y, 0, unpacked(b.x)), SET_PAIR(y, in_b, unpacked(b.y)); \
    SET_PAIR(sums, 0, vec2(d0, d1)), SET_PAIR(sums, in_sums, vec2(d2, d3)); \
    sums = coopMatMulAdd(x, y, sums); \
    d0 = sums[0], d1 = sums[1], d2 = sums[in_sums], d3 = sums[in_sums + 1]; \
  }

// ---- The probe. Its elements are whole numbers with no pattern, so any other arrangement gives other sums.

layout(constant_id = 0) const u64 PROBE = 0;

f32 probed(u32 operand, u32 outer, u32 k) {
  u32 mixed = (256 * operand + 16 * outer + k + 1) * 2654435761u;
  return f32((mixed ^ mixed >> 15) * 2246822519u >> 25);
}
#define PROBED(packed, operand, outer, k) packed(probed(operand, outer, k), probed(operand, outer, k + 1))
#define TRY_PRODUCT(mma, packed) \
  { \
    u32 g = gl_SubgroupInvocationID / 4, t = gl_SubgroupInvocationID % 4 * 2; \
    f32 d[4] = {probed(2, g, t), probed(2, g, t + 1), probed(2, g + 8, t), probed(2, g + 8, t + 1)}; \
    uvec4 a = uvec4(PROBED(packed, 0, g, t), PROBED(packed, 0, g + 8, t), PROBED(packed, 0, g, t + 8), \
                    PROBED(packed, 0, g + 8, t + 8)); \
    mma(FOUR(d, 0), a, uvec2(PROBED(packed, 1, g, t), PROBED(packed, 1, g, t + 8))); \
    for (u32 i = 0; i < 4; i++) { \
      u32 row = g + i / 2 * 8, column = t + i % 2; \
      f32 sum = probed(2, row, column); \
      for (u32 k = 0; k < 16; k++) sum += probed(0, row, k) * probed(1, column, k); \
      if (sum != d[i]) Bytes4(PROBE).at = 1; \
    } \
  }

#if F16_PRODUCTS
PRODUCT(mma_f16, float16_t, unpackFloat2x16, 8)
#endif
#if BF16_PRODUCTS
#define UNPACK_BF16(word) uintBitsToBFloat16EXT(unpack16(word))
PRODUCT(mma_bf16, bfloat16_t, UNPACK_BF16, 16)
#endif

void probe() {
#if F16_PRODUCTS
  TRY_PRODUCT(mma_f16, narrow_pair_f16)
#endif
#if BF16_PRODUCTS
  TRY_PRODUCT(mma_bf16, narrow_pair_bf16)
#endif
}
#define PROBE_IF_ASKED \
  if (PROBE != 0) { \
    probe(); \
    return; \
  }
