// What the CUDA kernels of the stages share: finding a block's sample, reading a waveform, and sums over a block.
#ifndef GPULOADER_BLOCK_H
#define GPULOADER_BLOCK_H

#include "launch.h"

template <typename Entry>
SHARED const Entry& entry_of(const StageArgs& args) {
  const char* entries = args.uploaded ? args.uploaded : (const char*)args.entries;
  return *(const Entry*)(entries + (u64)(blockIdx.x / args.blocks) * args.entry_bytes);
}

// Which of its sample's blocks this is.
SHARED u32 block_of(const StageArgs& args) { return blockIdx.x % args.blocks; }

// A step that does not exist is silent.
SHARED float read_step(const Wave& wave, i64 at) {
  if ((u64)at >= (u64)wave.length) return 0;
  return wave.is_pcm ? __ldg((const short*)wave.at + at) * PCM_SCALE : __ldg((const float*)wave.at + at);
}

SHARED float root_of(float x) { return x > 0 ? x * rsqrtf(x) : x; }

// Combines `mine` over each `group` threads in a entry, in a fixed order. All of the block's threads must call it.
template <typename Combine>
SHARED float over_threads(float mine, u32 group, Combine combine) {
  __shared__ float all[STAGE_THREADS];
  const float* ours = all + threadIdx.x / group * group;
  all[threadIdx.x] = mine;
  __syncthreads();
  float total = ours[0];
#pragma unroll 8
  for (u32 k = 1; k < group; k++) total = combine(total, ours[k]);
  __syncthreads();
  return total;
}

SHARED float sum_over(float mine, u32 group) {
  return over_threads(mine, group, [](float a, float b) { return a + b; });
}

#endif
