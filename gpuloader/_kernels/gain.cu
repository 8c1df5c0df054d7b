// Scaling waveforms on the GPU, in place. Where the gain follows from a sample's steps, one block takes all of them.
#include "block.h"

// Calls `use(at, step)` for this thread's steps, with several loads in flight.
template <typename Use>
SHARED void for_each_step(const Scaled& s, const StageArgs& args, Use use) {
  const u32 length = (u32)s.length, threads = args.blocks * STAGE_THREADS;
#pragma unroll 1
  for (u32 first = block_of(args) * STAGE_THREADS + threadIdx.x; first < length; first += LOADS * threads) {
    float steps[LOADS];
#pragma unroll
    for (int k = 0; k < LOADS; k++)
      if (const u32 at = first + k * threads; at < length) steps[k] = __ldca(s.at + at);
#pragma unroll
    for (int k = 0; k < LOADS; k++)
      if (const u32 at = first + k * threads; at < length) use(at, steps[k]);
  }
}

extern "C" __global__ void __launch_bounds__(STAGE_THREADS) gpuloader_gain(const __grid_constant__ StageArgs args) {
  const Scaled s = entry_of<Scaled>(args);
  const auto larger = [](float a, float b) { return a < b ? b : a; };
  float gain = (float)s.level, measured = 0;
  if (s.level_is == PEAK) {
    for_each_step(s, args, [&](u32, float x) { measured = larger(measured, x < 0 ? -x : x); });
    gain = usable_gain(__fdividef(gain, over_threads(measured, STAGE_THREADS, larger)));
  } else if (s.level_is == RMS) {
    for_each_step(s, args, [&](u32, float x) { measured += x * x; });
    gain = usable_gain(gain * rsqrtf(__fdividef(sum_over(measured, STAGE_THREADS), (float)s.length)));
  }
  for_each_step(s, args, [&](u32 at, float x) { __stwb(s.at + at, x * gain); });
}
