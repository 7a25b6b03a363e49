#ifdef __x86_64__
#include <immintrin.h>

#define LOOPS loops_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define VECTOR_BYTES 32
#define VECTOR_REGISTERS 16
#define MULTIPLY_ADD fmaf
#define MULTIPLY_ADD_DOUBLES fma
#define MULTIPLY_ADD_F32 _mm256_fmadd_ps
#define MULTIPLY_ADD_F64 _mm256_fmadd_pd
#define FIRST_WORDS(bytes) \
  _mm256_cmpgt_epi32(_mm256_set1_epi32((int)(bytes)), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28))
#define LOAD_PART(vector, from, bytes) \
  ((vector) = (__typeof__(vector))((bytes) == 32 ? _mm256_loadu_ps((const float *)(from)) \
                                                 : _mm256_maskload_ps((const float *)(from), FIRST_WORDS(bytes))))
#define STORE_PART(to, vector, bytes) \
  ((bytes) == 32 ? _mm256_storeu_ps((float *)(to), (__m256)(vector)) \
                 : _mm256_maskstore_ps((float *)(to), FIRST_WORDS(bytes), (__m256)(vector)))
#define IS_NOWHERE(mask) _mm256_testz_si256(mask, mask)
#define X86(name) _mm256_##name
#define BLEND(mask, a, b) (__typeof__(a))_mm256_blendv_ps((__m256)(b), (__m256)(a), (__m256)(mask))
#define LOAD_BYTES(from) _mm_loadl_epi64((const void *)(from))
#define LOAD_HALVES(from) _mm_loadu_si128((const void *)(from))
// A strip of values that fit. Packing keeps within each half of a vector, so a permutation follows.
#define PACKED(v, i) _mm256_packus_epi32((v)[i], (v)[(i) + 1])
#define STORE_BYTES(to, v) \
  _mm256_storeu_si256((void *)(to), _mm256_permutevar8x32_epi32(_mm256_packus_epi16(PACKED(v, 0), PACKED(v, 2)), \
                                                                _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)))
#define STORE_HALVES(to, v) \
  (_mm256_storeu_si256((void *)(to), _mm256_permute4x64_epi64(PACKED(v, 0), 0xd8)), \
   _mm256_storeu_si256((void *)((to) + 32), _mm256_permute4x64_epi64(PACKED(v, 2), 0xd8)))
#define OWN_ELEMENTS(X) \
  X(CONVERT, F16, F32, false, _mm256_storeu_ps(result, _mm256_cvtph_ps(_mm_loadu_si128(a)))) \
  X(CONVERT, F32, F16, false, _mm_storeu_si128(result, _mm256_cvtps_ph(_mm256_loadu_ps(a), _MM_FROUND_TO_NEAREST_INT)))
#include "cpu/loops_body.h"
#endif
