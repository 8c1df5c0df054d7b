// From the FFT's spectra to padded log-mels on the GPU. A block takes eight frames, and a thread every 32nd mel of one.
#include "block.h"

extern "C" __global__ void __launch_bounds__(STAGE_THREADS) gpuloader_filters(const __grid_constant__ StageArgs args) {
  constexpr u32 AT_ONCE = 8, SHARING = STAGE_THREADS / AT_ONCE;
  const Recipe& r = args.header.recipe;
  const Framed f = entry_of<Framed>(args);
  // Neighbours write neighbouring addresses.
  const i64 t = (i64)block_of(args) * AT_ONCE + (r.time_first ? threadIdx.x / SHARING : threadIdx.x % AT_ONCE);
  if (t >= (r.pads ? r.width : f.frames)) return;
#pragma unroll 1
  for (i64 mel = r.time_first ? threadIdx.x % SHARING : threadIdx.x / AT_ONCE; mel < r.n_mels; mel += SHARING) {
    float value = r.pad;
    if (t < f.frames) {
      const Band* band = r.bands + mel;
      const float2* bins = (const float2*)r.frames + (f.frames_before + t) * (r.n_fft / 2 + 1) + __ldg(&band->first);
      const float* weights = r.weights + __ldg(&band->weights);
      float energy = 0;
#pragma unroll 4
      for (int k = 0, count = __ldg(&band->count); k < count; k++) {
        const float2 bin = __ldg(bins + k);
        const float power = bin.x * bin.x + bin.y * bin.y;
        energy += (r.under_root >= 0 ? root_of(power + r.under_root) : power) * __ldg(weights + k);
      }
      value = logf((energy < r.floor ? r.floor : energy) + r.offset);
    }
    __stwb(f.to + (r.time_first ? t * r.n_mels + mel : mel * r.width + t), value);
  }
}
