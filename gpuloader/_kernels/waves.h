/* Reading a waveform on the host, whether it is float32 or 16-bit audio. */
#ifndef GPULOADER_WAVES_H
#define GPULOADER_WAVES_H

#include "blocks.h"
#include "host.h"
#include "vectors.h"

static inline void fill(float* to, i64 count, float value) {
  for (i64 i = 0; i < count; i++) to[i] = value;
}

/* Steps [first, first + count), all of which exist. */
static inline void read_steps(float* restrict to, const Wave* wave, i64 first, i64 count) {
  if (count <= 0) return;
  if (wave->is_pcm) {
    const int16_t* restrict pcm = (const int16_t*)wave->at + first;
    for (i64 i = 0; i < count; i++) to[i] = (float)pcm[i] * PCM_SCALE;
  } else {
    memcpy(to, (const float*)wave->at + first, (size_t)count * sizeof *to);
  }
}

/* The same, but they may lie beyond its ends. */
static inline void read_around(float* to, const Wave* wave, i64 first, i64 count, int edges, i64 extent) {
  const i64 inside = clamp(-first, 0, count), end = clamp(wave->length - first, inside, count);
  read_steps(to + inside, wave, first + inside, end - inside);
  fill(to, inside, 0), fill(to + end, count - end, 0);
  for (i64 i = inside ? 0 : end; edges != ZEROS && i < count; i = i + 1 == inside ? end : i + 1) {
    const i64 step = step_at(first + i, wave->length, edges, extent);
    if (step >= 0) read_steps(to + i, wave, step, 1);
  }
}

/* Always inlined: GCC drops calls to a function that only prefetches. */
INLINE void prefetch_steps(const Wave* wave, i64 first, i64 count) {
  const i64 size = wave->is_pcm ? 2 : 4, end = least(first + count, wave->length) * size;
  for (i64 at = clamp(first, 0, wave->length) * size; at < end; at += BLOCK) PREFETCH_FAR((const char*)wave->at + at);
}

/* The steps where they are, if they can be used so, and else a copy in `scratch`. */
static inline const float* steps_of(float* scratch, const Wave* wave, i64 first, i64 count, int edges, i64 extent) {
  if (!wave->is_pcm && first >= 0 && first + count <= wave->length) return (const float*)wave->at + first;
  read_around(scratch, wave, first, count, edges, extent);
  return scratch;
}

#endif
