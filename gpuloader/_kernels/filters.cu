// From the FFT's spectra to padded log-mels on the GPU. A block takes eight frames, and a thread every 32nd mel of one.
#include "block.h"

// What the filters take of a bin: its power, or a root of that.
SHARED float strength_of(const Recipe& r, const float2* at) {
  const float2 bin = __ldg(at);
  const float power = bin.x * bin.x + bin.y * bin.y;
  return r.under_root >= 0 ? root_of(power + r.under_root) : power;
}

SHARED float log_mel_of(const Recipe& r, const float2* bins, const Band* band) {
  const float* weights = r.weights + __ldg(&band->weights);
  float energy = 0;
  bins += __ldg(&band->first);
#pragma unroll 4
  for (int k = 0, count = __ldg(&band->count); k < count; k++) energy += strength_of(r, bins + k) * __ldg(weights + k);
  return logf((energy < r.floor ? r.floor : energy) + r.offset);
}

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
      const float2* bins = (const float2*)r.frames + (f.frames_before + t) * (r.n_fft / 2 + 1);
      value = r.bands ? log_mel_of(r, bins, r.bands + mel) : strength_of(r, bins + mel);
    }
    __stwb(f.to + (r.time_first ? t * r.n_mels + mel : mel * r.width + t), value);
  }
}
