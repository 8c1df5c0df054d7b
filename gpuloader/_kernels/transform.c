/* The host's Normalize and SpecAugment. A sample stays in the cache from its first pass to its last. */
#include <math.h>

#include "blocks.h"
#include "host.h"

enum {
  LANES = 32,        /* Sums kept apart, so that the additions are vectorised and overlap. */
  FEATURES = 128,    /* That are taken together when a step's features are contiguous. */
  MOST_ADDED = 1024, /* To a float32 sum, before it goes to a double. */
};

/* `bounds` is the most bins in a band, the most steps in a stretch, and a stretch's largest share, in 2^-20ths.
 * transforms/_torch_forms.py makes the same masks of the same draws. */
void draw_masks(const Transform *t, Utterance *u, const i64 *widths, const i64 *firsts, const i64 bounds[3]) {
  Span *spans = (Span *)(u + 1);
  for (int k = 0; k < t->time_masks + t->freq_masks; k++) {
    const int is_time = k < t->time_masks;
    const i64 size = is_time ? u->length : t->bins, widest = is_time ? least(size * bounds[2] >> 20, bounds[1]) : least(size, bounds[0]);
    const i64 width = widths[k] % (widest + 1), first = firsts[k] % (size - width + 1);
    spans[k] = (Span){(int)first, (int)(first + width)};
  }
}

static inline int is_masked(const Transform *t, const Utterance *u, i64 feature) {
  return covers(spans_of(u) + t->time_masks, t->freq_masks, (int)(feature % t->bins));
}

static inline void fill(float *x, i64 n, float value) {
  for (i64 i = 0; i < n; i++) x[i] = value;
}

/* In bits, because compilers do not vectorise a choice between floats that could trap. `flag` is 0 or 1. */
static inline float choose(int flag, float yes, float no) {
  u32 a, b;
  memcpy(&a, &yes, sizeof a), memcpy(&b, &no, sizeof b);
  b ^= (a ^ b) & (0u - (u32)flag);
  memcpy(&no, &b, sizeof b);
  return no;
}

static inline float scale_of(const Transform *t, double squares, i64 n) { return (float)(1 / sqrt(squares / (double)n + t->eps)); }

/* ---- A feature's steps are contiguous, as in [B, 80, T] ---- */

static inline double sum_of_line(const float *x, i64 n, float centre, int squared) {
  double total = 0;
  for (i64 stop; n > 0; x += stop, n -= stop) {
    float lanes[LANES] = {0}, rest = 0;
    i64 i = 0;
    for (stop = least(n, LANES * MOST_ADDED); i + LANES <= stop; i += LANES)
      for (int k = 0; k < LANES; k++) lanes[k] += squared ? (x[i + k] - centre) * (x[i + k] - centre) : x[i + k] - centre;
    for (; i + 8 <= stop; i += 8)
      for (int k = 0; k < 8; k++) lanes[k] += squared ? (x[i + k] - centre) * (x[i + k] - centre) : x[i + k] - centre;
    for (; i < stop; i++) rest += squared ? (x[i] - centre) * (x[i] - centre) : x[i] - centre;
    for (int k = 0; k < 8; k++) lanes[k] = (lanes[k] + lanes[k + 8]) + (lanes[k + 16] + lanes[k + 24]);
    total += ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) + ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7])) + rest;
  }
  return total;
}

WIDEST static void transform_lines(const Transform *t, const Utterance *u) {
  const i64 n = u->length;
  for (i64 feature = 0; feature < t->planes; feature++) {
    float *x = t->values + u->offset + feature * t->plane_stride;
    for (i64 at = 0; at < least(n, 1024); at += BLOCK / 4) PREFETCH(x + t->plane_stride + at);
    if (is_masked(t, u, feature)) {
      fill(x, n, t->masked_value);
      continue;
    }
    if (t->statistics != NO_STATISTICS) {
      /* Measured from the first step, a constant feature has exactly its own value as its mean. */
      const int own = t->statistics == OWN_STATISTICS;
      const float mean = own ? x[0] + (float)(sum_of_line(x, n, x[0], 0) / (double)n) : t->mean[feature];
      const float scale = own ? scale_of(t, sum_of_line(x, n, mean, 1), n) : t->scale[feature];
      for (i64 i = 0; i < n; i++) x[i] = (x[i] - mean) * scale;
    }
    for (const Span *span = spans_of(u); span < spans_of(u) + t->time_masks; span++)
      fill(x + span->first, span->end - span->first, t->masked_value);
  }
}

/* ---- A step's features are contiguous, as in [B, T, 80] and [T, B, 80] ---- */

/* Four steps at a time, so that each sum is loaded and stored a quarter as often. */
static inline void sum_steps(double *restrict totals, const float *restrict x, i64 n, i64 stride, i64 count,
                             const float *restrict centre, int squared) {
#define TERM(step) (squared ? (x[(step) * stride + k] - centre[k]) * (x[(step) * stride + k] - centre[k]) : x[(step) * stride + k] - centre[k])
  for (i64 k = 0; k < count; k++) totals[k] = 0;
  for (i64 i = 0; i < n;) {
    float sums[FEATURES] = {0};
    const i64 stop = least(n, i + MOST_ADDED);
    for (; i + 4 <= stop; i += 4)
      for (i64 k = 0; k < count; k++) sums[k] += (TERM(i) + TERM(i + 1)) + (TERM(i + 2) + TERM(i + 3));
    for (; i < stop; i++)
      for (i64 k = 0; k < count; k++) sums[k] += TERM(i);
    for (i64 k = 0; k < count; k++) totals[k] += sums[k];
  }
#undef TERM
}

/* `count` features from `first`, of which the first is at `x` in the first step. */
WIDEST static void transform_steps(const Transform *t, const Utterance *u, float *x, i64 first, i64 count) {
  const i64 n = u->length, stride = t->step_stride;
  const float value = t->masked_value;
  float mean[FEATURES], scale[FEATURES];
  int masked[FEATURES];
  double totals[FEATURES];
  if (t->statistics == OWN_STATISTICS) {
    memcpy(mean, x, (size_t)count * sizeof *x);
    sum_steps(totals, x, n, stride, count, mean, 0);
    for (i64 k = 0; k < count; k++) mean[k] += (float)(totals[k] / (double)n);
    sum_steps(totals, x, n, stride, count, mean, 1);
    for (i64 k = 0; k < count; k++) scale[k] = scale_of(t, totals[k], n);
  } else if (t->statistics == GIVEN_STATISTICS) {
    memcpy(mean, t->mean + first, (size_t)count * sizeof *x);
    memcpy(scale, t->scale + first, (size_t)count * sizeof *x);
  }
  for (i64 k = 0; k < count; k++) masked[k] = is_masked(t, u, first + k);
  for (i64 i = 0; i < n; i++, x += stride) {
    if (covers(spans_of(u), t->time_masks, (int)i)) {
      fill(x, count, value);
    } else if (t->statistics == NO_STATISTICS) {
      for (i64 k = 0; k < count; k++) x[k] = choose(masked[k], value, x[k]);
    } else {
      for (i64 k = 0; k < count; k++) x[k] = choose(masked[k], value, (x[k] - mean[k]) * scale[k]);
    }
  }
}

typedef struct {
  const Transform *transform;
  const char *utterances;
  i64 count;
} Utterances;

static void transform_slice(const void *context, i64 slice, i64 slices) {
  const Utterances *all = context;
  const Transform *t = all->transform;
  for (i64 b = all->count * slice / slices; b < all->count * (slice + 1) / slices; b++) {
    const Utterance *u = (const Utterance *)(all->utterances + b * utterance_bytes(t));
    if (u->length && t->step_stride == 1) transform_lines(t, u);
    for (i64 plane = 0; u->length && t->step_stride != 1 && plane < t->planes; plane++)
      for (i64 at = 0; at < t->inner; at += FEATURES)
        transform_steps(t, u, t->values + u->offset + plane * t->plane_stride + at, plane * t->inner + at, least(FEATURES, t->inner - at));
  }
}

int transform(const Transform *t, const char *utterances, i64 count, int threads) {
  const Utterances all = {t, utterances, count};
  i64 steps = 0;
  for (i64 b = 0; b < count; b++) steps += ((const Utterance *)(utterances + b * utterance_bytes(t)))->length;
  return run_in_slices(transform_slice, &all, steps * t->planes * t->inner * (i64)sizeof(float), threads);
}
