#ifdef __x86_64__
#include <immintrin.h>

#define LOOPS loops_avx512
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#define VECTOR_BYTES 64
#define VECTOR_REGISTERS 32
#define MULTIPLY_ADD fmaf
#define MULTIPLY_ADD_DOUBLES fma
#define MULTIPLY_ADD_F32 _mm512_fmadd_ps
#define MULTIPLY_ADD_F64 _mm512_fmadd_pd
#define FIRST_WORDS(bytes) (__mmask16)((1u << (bytes) / 4) - 1)
#define LOAD_PART(vector, from, bytes) ((vector) = (__typeof__(vector))_mm512_maskz_loadu_ps(FIRST_WORDS(bytes), from))
#define STORE_PART(to, vector, bytes) _mm512_mask_storeu_ps(to, FIRST_WORDS(bytes), (__m512)(vector))
#define X86(name) _mm512_##name
#define BLEND(mask, a, b) (((mask) & (a)) | (~(mask) & (b)))
#define LOAD_BYTES(from) _mm_loadu_si128((const void *)(from))
#define LOAD_HALVES(from) _mm256_loadu_si256((const void *)(from))
#define STORE_BYTES(to, v) \
  (_mm_storeu_si128((void *)(to), _mm512_cvtepi32_epi8((v)[0])), \
   _mm_storeu_si128((void *)((to) + 16), _mm512_cvtepi32_epi8((v)[1])))
#define STORE_HALVES(to, v) \
  (_mm256_storeu_si256((void *)(to), _mm512_cvtepi32_epi16((v)[0])), \
   _mm256_storeu_si256((void *)((to) + 32), _mm512_cvtepi32_epi16((v)[1])))

#include "cpu/functions.h"

#define FLOATS _mm512_set1_ps

TARGET INLINE __m512 polynomial(__m512 x, const F32 *coefficients, int count) {
  __m512 sum = FLOATS(coefficients[count - 1]);
#pragma GCC unroll 16
  for (int i = count - 2; i >= 0; i--) sum = _mm512_fmadd_ps(sum, x, FLOATS(coefficients[i]));
  return sum;
}

// These give the bits of exp2_F32, exp_F32 and tanh_F32.
TARGET INLINE __m512 exp2_vector(__m512 x) {
  static const F32 terms[] = {EXP2_TERMS};
  __mmask16 lives = _mm512_cmp_ps_mask(x, FLOATS(-150), _CMP_NLT_UQ);
  __m512 bounded = _mm512_maskz_min_ps(lives, FLOATS(129), x), n = bounded + ROUNDER - ROUNDER;
  return _mm512_maskz_scalef_ps(lives, polynomial(bounded - n, terms, COUNT_OF(terms)), n);
}

TARGET INLINE __m512 exp_where(__mmask16 lives, __m512 bounded) {
  static const F32 terms[] = {EXP_TERMS};
  __m512 n = _mm512_fmadd_ps(bounded, FLOATS((F32)M_LOG2E), FLOATS(ROUNDER)) - ROUNDER;
  __m512 r = _mm512_fmadd_ps(n, FLOATS(-LN2_LOW), _mm512_fmadd_ps(n, FLOATS(-LN2_HIGH), bounded));
  return _mm512_maskz_scalef_ps(lives, 1 + _mm512_fmadd_ps(polynomial(r, terms, COUNT_OF(terms)), r * r, r), n);
}

TARGET INLINE __m512 exp_vector(__m512 x) {
  __mmask16 lives = _mm512_cmp_ps_mask(x, FLOATS(-104), _CMP_NLT_UQ);
  return exp_where(lives, _mm512_maskz_min_ps(lives, FLOATS(89), x));
}

TARGET INLINE __m512 tanh_vector(__m512 x) {
  static const F32 terms[] = {TANH_TERMS};
  __m512 size = _mm512_abs_ps(x), z = x * x;
  __m512 near = _mm512_fmadd_ps(z * polynomial(z, terms, COUNT_OF(terms)), size, size);
  __m512 gap = 2 / (exp_where(0xffff, _mm512_min_ps(FLOATS(20), size + size)) + 1);
  __m512 result = _mm512_mask_sub_ps(near, _mm512_cmp_ps_mask(size, FLOATS(0.625f), _CMP_NLT_UQ), FLOATS(1), gap);
  return _mm512_or_ps(result, _mm512_and_ps(x, FLOATS(-0.0f)));
}

// A compiler takes bools in vectors of half the size, and by many shuffles.
#define SET_BOOLS_32(mask) _mm_storeu_si128(result, _mm_maskz_set1_epi8(mask, 1))
#define SET_BOOLS_64(mask) _mm_storel_epi64(result, _mm_maskz_set1_epi8(mask, 1))
#define COMPARE(X, op, T, bits, suffix, how) \
  X(op, T, BOOL, false, SET_BOOLS_##bits(_mm512_cmp_##suffix##_mask(LOAD_##suffix(a), LOAD_##suffix(b), how)))
#define LOAD_ps _mm512_loadu_ps
#define LOAD_pd _mm512_loadu_pd
#define LOAD_epi32 _mm512_loadu_si512
#define LOAD_epu32 _mm512_loadu_si512
#define LOAD_epi64 _mm512_loadu_si512
#define LOAD_epu64 _mm512_loadu_si512
#define FLOAT_COMPARISONS(X, T, bits, suffix) \
  COMPARE(X, EQ, T, bits, suffix, _CMP_EQ_OQ) \
  COMPARE(X, NE, T, bits, suffix, _CMP_NEQ_UQ) \
  COMPARE(X, LT, T, bits, suffix, _CMP_LT_OQ) \
  COMPARE(X, LE, T, bits, suffix, _CMP_LE_OQ)
#define INTEGER_COMPARISONS(X, bits) \
  COMPARE(X, EQ, U##bits, bits, epu##bits, _MM_CMPINT_EQ) \
  COMPARE(X, NE, U##bits, bits, epu##bits, _MM_CMPINT_NE) \
  COMPARE(X, LT, U##bits, bits, epu##bits, _MM_CMPINT_LT) \
  COMPARE(X, LE, U##bits, bits, epu##bits, _MM_CMPINT_LE) \
  COMPARE(X, LT, I##bits, bits, epi##bits, _MM_CMPINT_LT) \
  COMPARE(X, LE, I##bits, bits, epi##bits, _MM_CMPINT_LE)
#define SELECTION(X, bits, load_bools) \
  X(SELECT, U##bits, U##bits, false, __m128i chosen = load_bools(c); \
    __m512i first_values = _mm512_loadu_si512(a), second_values = _mm512_loadu_si512(b); _mm512_storeu_si512( \
        result, _mm512_mask_blend_epi##bits(_mm_test_epi8_mask(chosen, chosen), second_values, first_values)))

#define OWN_ELEMENTS(X) \
  FLOAT_COMPARISONS(X, F32, 32, ps) \
  FLOAT_COMPARISONS(X, F64, 64, pd) \
  INTEGER_COMPARISONS(X, 32) \
  INTEGER_COMPARISONS(X, 64) \
  SELECTION(X, 32, _mm_loadu_si128) \
  SELECTION(X, 64, _mm_loadl_epi64) \
  X(EXP, F32, F32, true, _mm512_storeu_ps(result, exp_vector(_mm512_loadu_ps(a)))) \
  X(EXP2, F32, F32, true, _mm512_storeu_ps(result, exp2_vector(_mm512_loadu_ps(a)))) \
  X(TANH, F32, F32, true, _mm512_storeu_ps(result, tanh_vector(_mm512_loadu_ps(a)))) \
  X(CONVERT, BOOL, I32, false, _mm512_storeu_si512(result, _mm512_cvtepu8_epi32(_mm_loadu_si128(a)))) \
  X(CONVERT, U8, I32, false, _mm512_storeu_si512(result, _mm512_cvtepu8_epi32(_mm_loadu_si128(a)))) \
  X(CONVERT, I8, I32, false, _mm512_storeu_si512(result, _mm512_cvtepi8_epi32(_mm_loadu_si128(a)))) \
  X(CONVERT, U32, U8, false, _mm_storeu_si128(result, _mm512_cvtepi32_epi8(_mm512_loadu_si512(a)))) \
  X(CONVERT, BF16, F32, false, \
    _mm512_storeu_si512(result, _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(a)), 16))) \
  X(CONVERT, F16, F32, false, _mm512_storeu_ps(result, _mm512_cvtph_ps(_mm256_loadu_si256(a)))) \
  X(CONVERT, F32, F16, false, \
    _mm256_storeu_si256(result, _mm512_cvtps_ph(_mm512_loadu_ps(a), _MM_FROUND_TO_NEAREST_INT)))
#include "cpu/loops_body.h"
#endif
