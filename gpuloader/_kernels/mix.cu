// Mixing noise on the GPU, in place. One block takes a whole sample, since the gain follows from all of its steps.
#include "block.h"

// Calls `use(at, step, noise)` for this thread's steps, with several loads in flight.
template <typename Use>
SHARED void for_each_step(const Mixed& m, Use use) {
  const u32 length = (u32)m.length, period = (u32)m.noise.length, ahead = STAGE_THREADS % period;
  u32 noise_at = ((u32)m.first + threadIdx.x) % period;
#pragma unroll 1
  for (u32 first = threadIdx.x; first < length; first += LOADS * STAGE_THREADS) {
    float steps[LOADS], noise[LOADS];
#pragma unroll
    for (int k = 0; k < LOADS; k++) {
      if (const u32 at = first + k * STAGE_THREADS; at < length)
        steps[k] = __ldca(m.at + at), noise[k] = read_step(m.noise, noise_at);
      noise_at += ahead - (noise_at + ahead < period ? 0 : period);
    }
#pragma unroll
    for (int k = 0; k < LOADS; k++)
      if (const u32 at = first + k * STAGE_THREADS; at < length) use(at, steps[k], noise[k]);
  }
}

extern "C" __global__ void __launch_bounds__(STAGE_THREADS) gpuloader_mix(const __grid_constant__ StageArgs args) {
  const Mixed m = entry_of<Mixed>(args);
  if (!m.length) return;
  float signal = 0, noise = 0;
  for_each_step(m, [&](u32, float x, float added) { signal += x * x, noise += added * added; });
  signal = sum_over(signal, STAGE_THREADS), noise = sum_over(noise, STAGE_THREADS);
  if (signal == 0 || noise == 0) return;
  const float gain = (float)m.level * root_of(signal) * rsqrtf(noise);
  for_each_step(m, [&](u32 at, float x, float added) { __stwb(m.at + at, x + gain * added); });
}
