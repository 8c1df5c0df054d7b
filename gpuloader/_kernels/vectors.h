/* A vector of LANES floats: AVX2's eight, the four that GCC and Clang have on every processor, or else one. */
#ifndef GPULOADER_VECTORS_H
#define GPULOADER_VECTORS_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __GNUC__
#define INLINE __attribute__((always_inline)) static inline
#define UNROLLED _Pragma("GCC unroll 16")
#ifdef WITH_AVX2
#include <immintrin.h>
enum { LANES = 8 };
#else
#ifdef __SSE__
#include <xmmintrin.h>
#endif
enum { LANES = 4 };
#endif
typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));
#else
#define INLINE static inline
#define UNROLLED
enum { LANES = 1 };
typedef float Vector;
typedef int32_t Bits;
#endif

typedef union {
  Vector vector;
  Bits bits;
  float lanes[LANES];
} Lanes;

INLINE Vector splat(float value) { return value - (Vector){0}; }

INLINE Vector load(const float* at) {
  Vector v;
  memcpy(&v, at, sizeof v);
  return v;
}

INLINE void store(float* at, Vector v) { memcpy(at, &v, sizeof v); }

INLINE void store_first(float* at, Vector v, int64_t count) {
  const Lanes all = {v};
  if (count >= LANES) store(at, v);
  else memcpy(at, all.lanes, (size_t)count * sizeof *at);
}

INLINE float sum_of(Vector v) {
  const Lanes all = {v};
  float sum = 0;
  for (int k = 0; k < LANES; k++) sum += all.lanes[k];
  return sum;
}

INLINE Vector root_of(Vector v) {
#if defined(WITH_AVX2)
  return _mm256_sqrt_ps(v);
#elif defined(__GNUC__) && defined(__SSE__)
  return _mm_sqrt_ps(v);
#else
  Lanes all = {v};
  for (int k = 0; k < LANES; k++) all.lanes[k] = sqrtf(all.lanes[k]);
  return all.vector;
#endif
}

/* A NaN in `v` stays. */
INLINE Vector at_least(Vector v, Vector lowest) {
#ifdef __GNUC__
  const Bits below = v < lowest;
  return (Vector)((below & (Bits)lowest) | (~below & (Bits)v));
#else
  return v < lowest ? lowest : v;
#endif
}

/* The natural logarithm of a positive, normal number, to within rounding. Anything that is not finite gives NaN.
 * With v = m * 2^e, and m near 1, ln m = 2 atanh((m - 1) / (m + 1)), whose series needs only four terms. */
INLINE Vector log_of(Vector v) {
  Lanes m = {v}, e;
  const Bits exponent = ((m.bits & 0x7fffffff) - 0x3f3504f3) >> 23; /* Those are the bits of the root of a half. */
  m.bits = (m.bits & 0x7fffffff) - exponent * (1 << 23);
  e.bits = exponent + 0x4b400000; /* The low bits of 1.5 * 2^23 count in ones. */
  const Vector s = (m.vector - 1) / (m.vector + 1), square = s * s;
  const Vector series = 2 + square * (2.0f / 3 + square * (2.0f / 5 + square * (2.0f / 7)));
  return (e.vector - 12582912.0f) * 0.6931471806f + s * series + v * 0;
}

/* Lane `k` of `columns[n]` becomes `at[k * pitch + n]`. */
INLINE void load_columns(Vector columns[LANES], const float* at, int64_t pitch) {
#ifdef WITH_AVX2
  /* The halves are exchanged by loads, which leaves the shuffles within halves. */
  UNROLLED for (int n = 0; n < 8; n += 4) {
    __m256 rows[4];
    UNROLLED for (int k = 0; k < 4; k++) {
      const float* low = at + k * pitch + n;
      rows[k] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(low)), _mm_loadu_ps(low + 4 * pitch), 1);
    }
    const __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpackhi_ps(rows[0], rows[1]),
                 c = _mm256_unpacklo_ps(rows[2], rows[3]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
    columns[n] = _mm256_shuffle_ps(a, c, 0x44), columns[n + 1] = _mm256_shuffle_ps(a, c, 0xee);
    columns[n + 2] = _mm256_shuffle_ps(b, d, 0x44), columns[n + 3] = _mm256_shuffle_ps(b, d, 0xee);
  }
#else
  UNROLLED for (int n = 0; n < LANES; n++) {
    Lanes column;
    UNROLLED for (int k = 0; k < LANES; k++) column.lanes[k] = at[k * pitch + n];
    columns[n] = column.vector;
  }
#endif
}

#endif
