/* The host's resampler: a polyphase filter, as small matrix products whose sums all stay in registers. */
#include "waves.h"

enum {
  TILE_VECTORS = TILE / LANES,
  PERIODS = LANES > 1 ? LANES - 2 : 1, /* That share each load of weights. Their sums fill the registers. */
  CHUNK_STEPS = 2048,                  /* About so many new steps and their inputs fit the first cache. */
};

static i64 periods_in_chunk(const Filter* f) { return divided_up(CHUNK_STEPS, (i64)f->period * PERIODS) * PERIODS; }

/* The steps that a chunk of periods reads. */
static i64 chunk_inputs(const Filter* f, i64 periods) { return periods * f->hop + f->taps; }

static i64 resampling_scratch(const Resampled* r) {
  const Filter* f = r->filter;
  return f ? chunk_inputs(f, periods_in_chunk(f)) + periods_in_chunk(f) * f->period + TILE : 0;
}

INLINE void multiply_tile(float* to, const float* from, const float* weights, const Filter* f) {
  const i64 hop = f->hop, period = f->period;
  Vector sums[PERIODS][TILE_VECTORS];
  UNROLLED for (int row = 0; row < PERIODS; row++) UNROLLED for (int k = 0; k < TILE_VECTORS; k++) sums[row][k] =
      splat(0);
  for (const float* end = from + f->taps; from < end; from++, weights += TILE) {
    UNROLLED for (int row = 0; row < PERIODS; row++) {
      const Vector step = splat(from[row * hop]);
      UNROLLED for (int k = 0; k < TILE_VECTORS; k++) sums[row][k] += step * load(weights + k * LANES);
    }
  }
  UNROLLED for (int row = 0; row < PERIODS; row++) UNROLLED for (int k = 0; k < TILE_VECTORS; k++)
      store(to + row * period + k * LANES, sums[row][k]);
}

static void resample(const Resampling* header, const Resampled* r, i64 part, i64 parts, float* scratch) {
  const Filter* f = r->filter;
  const i64 most = f ? periods_in_chunk(f) : 0, chunk = f ? most * f->period : CHUNK_STEPS * 8;
  const i64 chunks = divided_up(r->length, chunk);
  for (i64 at = chunks * part / parts; at < chunks * (part + 1) / parts; at++) {
    const i64 count = least(chunk, r->length - at * chunk);
    if (!f) {
      read_steps(r->to + at * chunk, &r->from, at * chunk, count);
      continue;
    }
    const i64 periods = divided_up(count, (i64)f->period * PERIODS) * PERIODS;
    const float* from =
        steps_of(scratch, &r->from, at * most * f->hop - f->reach + 1, chunk_inputs(f, periods), ZEROS, 0);
    const int fits = at * chunk + periods * f->period + TILE <= least(r->length, chunks * (part + 1) / parts * chunk);
    float* to = fits ? r->to + at * chunk : scratch + chunk_inputs(f, most);
    /* Backwards, so that what a last tile writes past its period is overwritten. */
    for (int tile = (f->period - 1) / TILE; tile >= 0; tile--) {
      const float* weights = (const float*)((const char*)f + offsetof(Filter, weights)) + (i64)tile * f->taps * TILE;
      const i64 first = first_tap(tile, f->hop, f->period, 1);
      for (i64 row = 0; row < periods; row += PERIODS)
        multiply_tile(to + row * f->period + tile * TILE, from + row * f->hop + first, weights, f);
    }
    if (!fits) memcpy(r->to + at * chunk, to, (size_t)count * sizeof *to);
  }
  if (part == parts - 1) {
    const float pad = header->pad_at ? *header->pad_at : header->pad;
    fill(r->to - r->before, r->before, pad), fill(r->to + r->length, r->after, pad);
  }
}
