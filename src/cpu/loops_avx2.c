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
#define OWN_ELEMENTS(X) \
  X(CONVERT, F16, F32, false, _mm256_storeu_ps(result, _mm256_cvtph_ps(_mm_loadu_si128(a)))) \
  X(CONVERT, F32, F16, false, _mm_storeu_si128(result, _mm256_cvtps_ph(_mm256_loadu_ps(a), _MM_FROUND_TO_NEAREST_INT)))
#include "cpu/loops_body.h"
#endif
