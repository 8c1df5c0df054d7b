/* The host's Normalize and SpecAugment. A sample stays in the cache from its first pass to its last. */
#include <math.h>

#include "blocks.h"
#include "host.h"

/* Unrolled, a loop over lanes would be left scalar. */
#ifdef __GNUC__
#define ROLLED _Pragma("GCC unroll 2")
#else
#define ROLLED
#endif

/* No turn of the loop reads what another writes. */
#if defined(__GNUC__) && !defined(__clang__)
#define APART _Pragma("GCC ivdep")
#else
#define APART
#endif

enum {
  LANES = 16,          /* Sums kept apart, so that the additions are vectorised and overlap. */
  TOGETHER = 128,      /* That are taken together when a step's features are contiguous. */
  FLOATS_AHEAD = 1024, /* How far prefetching leads. */
  MOST_ADDED = 1024,   /* To a float32 sum, before it goes to a double. */
};

/* `bounds` is the most bins in a band, the most steps in a stretch, and a stretch's largest fraction, in 2^-20ths.
 * transforms/_spec_augment.py makes the same masks of the same draws. */
void draw_masks(const Features* t, Utterance* u, const u64* widths, const u64* firsts, const i64 bounds[3]) {
  Span* spans = (Span*)(u + 1);
  for (int k = 0; k < t->time_masks + t->freq_masks; k++) {
    const int is_time = k < t->time_masks;
    const i64 size = is_time ? u->length : t->bins,
              widest = is_time ? least(size * bounds[2] >> 20, bounds[1]) : least(size, bounds[0]);
    const i64 width = (i64)(widths[k] >> 2) % (widest + 1), first = (i64)(firsts[k] >> 2) % (size - width + 1);
    spans[k] = (Span){(int)first, (int)(first + width)};
  }
}

static inline int is_masked(const Features* t, const Utterance* u, i64 feature) {
  return covers(spans_of(u) + t->time_masks, t->freq_masks, (int)((u32)feature % (u32)t->bins));
}

static inline void fill(float* x, i64 n, float value) {
  for (i64 i = 0; i < n; i++) x[i] = value;
}

/* Bands are masked in bits, because compilers do not vectorise a choice between floats. */
static inline u32 bits_of(float value) {
  u32 bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline float from_bits(u32 bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* The sums of a feature's distances from a pivot, and of their squares. The pivot is one of its values, so a constant
 * feature has exactly its own value as its mean. */
typedef struct {
  double sum, squares;
} Moments;

/* Moves `mean`, which was the pivot, to the mean. Returns 0 if that was so far that the variance has lost precision. */
static inline int conclude(const Features* t, Moments m, i64 n, float* mean, float* scale) {
  const double weight = 1 / (double)n, shift = m.sum * weight, variance = m.squares * weight - shift * shift;
  *mean += (float)shift;
  const float spread = (float)(variance < 0 ? 0 : variance);
  if (t->statistics == OWN_MEAN) *scale = 1;
  else if (t->statistics == OWN_STATISTICS) *scale = 1 / sqrtf(spread + t->eps);
  else *scale = 1 / (sqrtf(spread * (float)n / (float)(n > 1 ? n - 1 : 1)) + t->eps);
  return !(shift * shift > 25 * variance);
}

/* ---- A feature's steps are contiguous, as in [B, 80, T] ---- */

static inline float sum_of_lanes(const float* lanes) {
  float eight[8], four[4];
  for (int k = 0; k < 8; k++) eight[k] = lanes[k] + lanes[k + 8];
  for (int k = 0; k < 4; k++) four[k] = eight[k] + eight[k + 4];
  return (four[0] + four[2]) + (four[1] + four[3]);
}

static inline Moments moments_of_line(const float* x, i64 n, float pivot) {
  static const float last_only[2 * LANES] = {[LANES] = 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  Moments m = {0, 0};
  for (i64 i = 0; n < LANES && i < n; i++) m.sum += x[i] - pivot, m.squares += (x[i] - pivot) * (x[i] - pivot);
  for (i64 i = 0; n >= LANES && i < n;) {
    float sums[LANES] = {0}, squares[LANES] = {0};
    for (const i64 stop = least(n, i + LANES * MOST_ADDED); i + LANES <= stop; i += LANES)
      ROLLED for (int k = 0; k < LANES; k++) sums[k] += x[i + k] - pivot,
          squares[k] += (x[i + k] - pivot) * (x[i + k] - pivot);
    if (n - i < LANES) { /* The last lanes overlap those before, which are left out. */
      ROLLED for (int k = 0; k < LANES; k++) {
        const float distance = (x[n - LANES + k] - pivot) * last_only[n - i + k];
        sums[k] += distance, squares[k] += distance * distance;
      }
      i = n;
    }
    m.sum += sum_of_lanes(sums), m.squares += sum_of_lanes(squares);
  }
  return m;
}

/* `y` may be `x`. Meanwhile as much is prefetched from `next`, which need not be readable. */
static inline void scale_line(float* y, const float* x, i64 n, float mean, float scale, const float* next) {
  i64 i = 0;
  for (; i + LANES <= n; i += LANES) {
    float block[LANES];
    PREFETCH(next + i);
    ROLLED for (int k = 0; k < LANES; k++) block[k] = (x[i + k] - mean) * scale;
    memcpy(y + i, block, sizeof block);
  }
  for (; i < n; i++) y[i] = (x[i] - mean) * scale;
}

WIDEST_ARITHMETIC static void transform_lines(const Features* t, const Utterance* u, const Unwritten* from) {
  const i64 n = u->length;
  for (i64 feature = 0; feature < t->planes; feature++) {
    const float* x = from->steps + feature * from->plane_stride;
    float *y = t->values + u->offset + feature * t->plane_stride, mean = 0, scale = 1;
    fill(y - from->before, from->before, from->pad);
    if (!n || is_masked(t, u, feature)) {
      fill(y, n, t->masked_value);
    } else {
      if (t->statistics == GIVEN_STATISTICS) mean = t->mean[feature], scale = t->scale[feature];
      if (t->statistics >= OWN_STATISTICS) mean = x[n / 2];
      for (int pass = 0; t->statistics >= OWN_STATISTICS && pass < 2; pass++)
        if (conclude(t, moments_of_line(x, n, mean), n, &mean, &scale)) break;
      if (t->statistics == NO_STATISTICS && x != y) memcpy(y, x, (size_t)n * sizeof *y);
      if (t->statistics != NO_STATISTICS) scale_line(y, x, n, mean, scale, x + from->plane_stride);
      for (const Span* span = spans_of(u); span < spans_of(u) + t->time_masks; span++)
        fill(y + span->first, span->end - span->first, t->masked_value);
    }
    fill(y + n, from->after, from->pad);
  }
}

/* ---- A step's features are contiguous, as in [B, T, 80] and [T, B, 80] ---- */

/* Four steps at a time, so that each sum is loaded and stored a quarter as often. */
static inline void moments_of_steps(Moments* m, const float* restrict x, i64 n, i64 stride, i64 count,
                                    const float* restrict pivot) {
  memset(m, 0, (size_t)count * sizeof *m);
  for (i64 i = 0; i < n;) {
    float sums[TOGETHER] = {0}, squares[TOGETHER] = {0};
    const i64 stop = least(n, i + MOST_ADDED);
    for (; i + 4 <= stop; i += 4, x += 4 * stride) {
      for (i64 at = 0; stride == count && at < 4 * count; at += BLOCK / sizeof *x) PREFETCH(x + at + FLOATS_AHEAD);
      for (i64 k = 0; k < count; k++) {
        const float a = x[k] - pivot[k], b = x[stride + k] - pivot[k], c = x[2 * stride + k] - pivot[k],
                    d = x[3 * stride + k] - pivot[k];
        sums[k] += (a + b) + (c + d), squares[k] += (a * a + b * b) + (c * c + d * d);
      }
    }
    for (; i < stop; i++, x += stride)
      for (i64 k = 0; k < count; k++) sums[k] += x[k] - pivot[k], squares[k] += (x[k] - pivot[k]) * (x[k] - pivot[k]);
    for (i64 k = 0; k < count; k++) m[k].sum += sums[k], m[k].squares += squares[k];
  }
}

/* `count` features from `first`, of which the first is at `x` in the first step, and goes to `y`. Those may be one. */
WIDEST_ARITHMETIC static void transform_steps(const Features* t, const Utterance* u, float* y, const float* x,
                                              i64 first, i64 count) {
  const i64 n = u->length, stride = t->step_stride;
  const size_t bytes = (size_t)count * sizeof *x;
  float mean[TOGETHER], scale[TOGETHER];
  u32 kept[TOGETHER], filled[TOGETHER];
  if (t->statistics == GIVEN_STATISTICS) memcpy(mean, t->mean + first, bytes), memcpy(scale, t->scale + first, bytes);
  else memcpy(mean, x + n / 2 * stride, bytes);
  for (int pass = 0, precise = t->statistics < OWN_STATISTICS; !precise && pass < 2; pass++) {
    Moments moments[TOGETHER];
    moments_of_steps(moments, x, n, stride, count, mean);
    precise = 1;
    for (i64 k = 0; k < count; k++) precise &= conclude(t, moments[k], n, mean + k, scale + k);
  }
  for (i64 k = 0; k < count; k++)
    kept[k] = is_masked(t, u, first + k) ? 0 : ~0u, filled[k] = bits_of(t->masked_value) & ~kept[k];
  for (i64 i = 0; i < n; i++, x += stride, y += stride) {
    if (covers(spans_of(u), t->time_masks, (int)i)) {
      fill(y, count, t->masked_value);
    } else if (t->statistics == NO_STATISTICS) {
      APART for (i64 k = 0; k < count; k++) y[k] = from_bits((bits_of(x[k]) & kept[k]) | filled[k]);
    } else {
      APART for (i64 k = 0; k < count; k++) y[k] =
          from_bits((bits_of((x[k] - mean[k]) * scale[k]) & kept[k]) | filled[k]);
    }
  }
}

WIDEST static void transform_planes(const Features* t, const Utterance* u, const Unwritten* from) {
  for (i64 plane = 0; plane < t->planes; plane++) {
    float* y = t->values + u->offset + plane * t->plane_stride;
    fill(y - from->before * t->inner, from->before * t->inner, from->pad);
    for (i64 at = 0; u->length && at < t->inner; at += TOGETHER)
      transform_steps(t, u, y + at, from->steps + plane * from->plane_stride + at, plane * t->inner + at,
                      least(TOGETHER, t->inner - at));
    fill(y + u->length * t->inner, from->after * t->inner, from->pad);
  }
}

void transform_features(const Features* t, const Utterance* u, const Unwritten* from) {
  const Unwritten in_place = {t->values + u->offset, t->plane_stride, 0, 0, 0};
  (t->step_stride == 1 ? transform_lines : transform_planes)(t, u, from ? from : &in_place);
}
