// Normalize and SpecAugment on the GPU, in place. A block takes a few features of one sample, and its threads share
// their steps. Which threads are neighbours follows the layout, so that they read neighbouring addresses.
#include "block.h"

// One thread's part of a feature: steps `first`, `first + stride` and so on, below `length`.
struct Steps {
  float* values;
  i64 step_stride;
  u32 first, stride, length;
};

// Calls `use(step, value)` for each of the steps, with several loads in flight.
template <typename Use>
SHARED void for_each(const Steps& s, Use use) {
#pragma unroll 1
  for (u32 first = s.first; first < s.length; first += LOADS * s.stride) {
    float loaded[LOADS];
#pragma unroll
    for (int k = 0; k < LOADS; k++)
      if (const u32 step = first + k * s.stride; step < s.length) loaded[k] = __ldca(s.values + step * s.step_stride);
#pragma unroll
    for (int k = 0; k < LOADS; k++)
      if (const u32 step = first + k * s.stride; step < s.length) use(step, loaded[k]);
  }
}

// The sum of `mine` over the threads that share a feature, in a fixed order. They are `apart` from each other.
SHARED float sum_over_feature(float mine, const Steps& s, u32 apart) {
  __shared__ float sums[STAGE_THREADS];
  const u32 first_thread = threadIdx.x - s.first * apart;
  sums[threadIdx.x] = mine;
  __syncthreads();
  float total = 0;
#pragma unroll 8
  for (u32 k = 0; k < s.stride; k++) total += sums[first_thread + k * apart];
  __syncthreads();
  return total;
}

extern "C" __global__ void __launch_bounds__(STAGE_THREADS) gpuloader_features(const __grid_constant__ StageArgs args) {
  const Features& t = args.header.features;
  const Utterance& u = entry_of<Utterance>(args);
  const u32 all = (u32)(t.planes * t.inner), features_log2 = (all > 1) + (all > 2) + (all > 4);  // Up to eight.
  const u32 features = 1u << features_log2, sharing = STAGE_THREADS >> features_log2;
  const bool along_lines = t.step_stride == 1;
  const u32 feature = block_of(args) * features + (along_lines ? threadIdx.x / sharing : threadIdx.x & (features - 1));
  const u32 plane = feature / (u32)t.inner, apart = along_lines ? 1 : features;
  const bool exists = plane < t.planes;
  const Steps steps = {t.values + (exists ? u.offset + plane * t.plane_stride + (feature - plane * (u32)t.inner) : 0),
                       t.step_stride, along_lines ? threadIdx.x & (sharing - 1) : threadIdx.x >> features_log2, sharing,
                       exists ? (u32)u.length : 0};

  float mean = 0, scale = 1;
  if (t.statistics >= OWN_STATISTICS) {
    // Measured from the first step, a constant feature has exactly its own value as its mean.
    float sum = 0, squares = 0;
    if (steps.length) mean = __ldca(steps.values);
    for_each(steps, [&](u32, float x) { sum += x - mean; });
    mean += __fdividef(sum_over_feature(sum, steps, apart), (float)u.length);
    if (t.statistics != OWN_MEAN) {
      for_each(steps, [&](u32, float x) { squares += (x - mean) * (x - mean); });
      squares = sum_over_feature(squares, steps, apart);
      if (t.statistics == OWN_STATISTICS) scale = rsqrtf(__fdividef(squares, (float)u.length) + t.eps);
      else scale = __fdividef(1, root_of(__fdividef(squares, (float)(u.length - (u.length > 1)))) + t.eps);
    }
  } else if (t.statistics == GIVEN_STATISTICS && exists) {
    mean = __ldg(t.mean + feature), scale = __ldg(t.scale + feature);
  }

  const auto write = [&](u32 step, float value) { __stwb(steps.values + step * steps.step_stride, value); };
  // Each step is written by its own thread, and so after it was normalised.
  const auto mask = [&](u32 first, u32 end) {
#pragma unroll 1
    for (u32 step = first + ((steps.first - first) & (sharing - 1)); step < end; step += sharing)
      write(step, t.masked_value);
  };
  if (covers(spans_of(&u) + t.time_masks, t.freq_masks, feature % (u32)t.bins)) return mask(0, steps.length);
  if (t.statistics != NO_STATISTICS) for_each(steps, [&](u32 step, float x) { write(step, (x - mean) * scale); });
#pragma unroll 1
  for (int k = 0; exists && k < t.time_masks; k++) mask(spans_of(&u)[k].first, spans_of(&u)[k].end);
}
