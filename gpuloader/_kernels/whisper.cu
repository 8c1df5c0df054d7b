// Whisper's scaling on the GPU, in place. One block takes a whole sample, since the floor follows from its peak.
#include "block.h"

extern "C" __global__ void __launch_bounds__(STAGE_THREADS) gpuloader_whisper(const __grid_constant__ StageArgs args) {
  const Recipe& r = args.header.recipe;
  const Framed f = entry_of<Framed>(args);
  const auto larger = [](float a, float b) { return a < b ? b : a; };
  const int frames = (int)f.frames;
  float peak = r.pad;  // The logarithm of silence, which the frames past a sample's own hold.
#pragma unroll 1
  for (i64 mel = 0; mel < r.n_mels; mel++) {
#pragma unroll 4
    for (int t = threadIdx.x; t < frames; t += STAGE_THREADS) peak = larger(peak, __ldca(f.to + mel * r.width + t));
  }
  peak = over_threads(peak, STAGE_THREADS, larger);
#pragma unroll 1
  for (i64 mel = 0; mel < r.n_mels; mel++) {
    float* x = f.to + mel * r.width;
#pragma unroll 4
    for (int t = threadIdx.x; t < r.width; t += STAGE_THREADS)
      __stwb(x + t, as_whisper_does(t < frames ? __ldca(x + t) : r.pad, peak));
  }
}
