// Resampling on the GPU, from the stored steps to the padded row. A thread makes the same step of several periods, so
// that each weight it loads serves them all. Sixteen neighbours read one step together, and weights that lie side by
// side.
#include "block.h"

enum { PERIODS_AT_ONCE = 4 };

template <typename Step>
SHARED void filter_steps(const Resampled& r, u32 thread, u32 threads, float scale) {
  const Filter* f = r.filter;
  const int hop = __ldg(&f->hop), period = __ldg(&f->period), reach = __ldg(&f->reach), taps = __ldg(&f->taps);
  const Step* steps = (const Step*)r.from.at;
  const u32 known = (u32)r.from.length, length = (u32)r.length;
#pragma unroll 1
  for (;; thread += threads) {
    const u32 row = thread / period * PERIODS_AT_ONCE, column = thread % period, made = row * period + column;
    if (row * period >= length) return;
    const float* weights = f->weights + column / TILE * taps * TILE + column % TILE;
    const u32 first = row * hop + first_tap(column / TILE, hop, period, reach);  // Before step 0 it looks huge.
    float sums[PERIODS_AT_ONCE] = {};
#pragma unroll 4
    for (int tap = 0; made < length && tap < taps; tap++) {
      const float weight = __ldg(weights + tap * TILE);
#pragma unroll
      for (int k = 0; k < PERIODS_AT_ONCE; k++)
        if (const u32 at = first + k * hop + tap; at < known) sums[k] += weight * __ldg(steps + at);
    }
#pragma unroll
    for (int k = 0; k < PERIODS_AT_ONCE; k++)
      if (made + k * period < length) __stwb(r.to + made + k * period, sums[k] * scale);
  }
}

extern "C" __global__ void __launch_bounds__(STAGE_THREADS, 4)
    gpuloader_resample(const __grid_constant__ StageArgs args) {
  const Resampled r = entry_of<Resampled>(args);
  const u32 thread = block_of(args) * STAGE_THREADS + threadIdx.x, threads = args.blocks * STAGE_THREADS;
  if (!r.filter) {
#pragma unroll 4
    for (i64 at = thread; at < r.length; at += threads) __stwb(r.to + at, read_step(r.from, at));
  } else if (r.from.is_pcm) {
    filter_steps<short>(r, thread, threads, PCM_SCALE);
  } else {
    filter_steps<float>(r, thread, threads, 1);
  }
  const Resampling& header = args.header.resampling;
  const float pad = header.pad_at ? __ldg(header.pad_at) : header.pad;
#pragma unroll 1
  for (i64 at = thread; at < r.before + r.after; at += threads)
    __stwb(r.to + (at < r.before ? at : at + r.length) - r.before, pad);
}
