// Cutting waveforms into the FFT's frames on the GPU. Each warp takes a frame, and only real frames are made.
#include "block.h"

enum { WARP = 32 };

SHARED float heard(const Recipe& r, const Wave& wave, i64 at) {
  at = step_at(at, wave.length, r.edges, r.extent);
  return read_step(wave, at) - (r.emphasis == WAVEFORM_EMPHASIS ? EMPHASIS * read_step(wave, at - 1) : 0);
}

extern "C" __global__ void __launch_bounds__(STAGE_THREADS, 4)
    gpuloader_frames(const __grid_constant__ StageArgs args) {
  constexpr u32 AT_ONCE = STAGE_THREADS / WARP;
  const Recipe& r = args.header.recipe;
  const Framed f = entry_of<Framed>(args);
  const int lane = threadIdx.x % WARP;
#pragma unroll 1
  for (i64 group = block_of(args) * AT_ONCE; group < f.frames; group += args.blocks * AT_ONCE) {
    const i64 t = group + threadIdx.x / WARP, first = r.first + t * r.hop;
    float offset = 0;
    if (r.emphasis == FRAME_EMPHASIS) {
#pragma unroll 2
      for (int n = lane; t < f.frames && n < r.size; n += WARP) offset += heard(r, f.from, first + n);
      offset = __fdividef(sum_over(offset, WARP), (float)r.size) * (1 - EMPHASIS);
    }
#pragma unroll 2
    for (int n = lane; t < f.frames && n < r.n_fft; n += WARP) {
      float x = n < r.size ? heard(r, f.from, first + n) : 0;
      if (r.emphasis == FRAME_EMPHASIS && n && n < r.size) x -= EMPHASIS * heard(r, f.from, first + n - 1) + offset;
      __stwb(r.frames + (f.frames_before + t) * r.n_fft + n, x * __ldg(r.window + n));
    }
  }
}
