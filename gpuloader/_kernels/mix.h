/* The host's mixing of noise and scaling of waveforms. Each takes one pass to measure, and one to write. */
#include "waves.h"

enum { MIXED_STEPS = 2048 }; /* At a time. No more are added up in float32. */

static float power_of(const float* x, i64 count) {
  Vector sums[4] = {splat(0), splat(0), splat(0), splat(0)};
  float rest = 0;
  i64 i = 0;
  for (; i + 4 * LANES <= count; i += 4 * LANES)
    UNROLLED for (int k = 0; k < 4; k++) sums[k] += load(x + i + k * LANES) * load(x + i + k * LANES);
  for (; i < count; i++) rest += x[i] * x[i];
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3])) + rest;
}

/* The noise for `count` steps from `at`. */
static const float* noise_at(float* scratch, const Mixed* m, i64 at, i64 count) {
  i64 first = (m->first + at) % m->noise.length;
  if (first + count <= m->noise.length) return steps_of(scratch, &m->noise, first, count, ZEROS, 0);
  for (i64 done = 0; done < count; done += m->noise.length - first, first = 0)
    read_steps(scratch + done, &m->noise, first, least(count - done, m->noise.length - first));
  return scratch;
}

static void mix(const Mixed* m, float* scratch) {
  double signal = 0, noise = 0;
  for (i64 at = 0; at < m->length; at += MIXED_STEPS) {
    const i64 count = least(MIXED_STEPS, m->length - at);
    signal += power_of(m->at + at, count), noise += power_of(noise_at(scratch, m, at, count), count);
  }
  if (signal == 0 || noise == 0) return;
  const float gain = (float)(m->level * sqrt(signal / noise));
  for (i64 at = 0; at < m->length; at += MIXED_STEPS) {
    const i64 count = least(MIXED_STEPS, m->length - at);
    const float* restrict added = noise_at(scratch, m, at, count);
    float* restrict x = m->at + at;
    for (i64 i = 0; i < count; i++) x[i] += gain * added[i];
  }
}

static float peak_of(const float* x, i64 count) {
  Lanes peaks = {splat(0)};
  float peak = 0;
  i64 i = 0;
  for (; i + LANES <= count; i += LANES) peaks.vector = at_least(peaks.vector, at_least(load(x + i), -load(x + i)));
  for (; i < count; i++) peak = peak < fabsf(x[i]) ? fabsf(x[i]) : peak;
  for (int k = 0; k < LANES; k++) peak = peak < peaks.lanes[k] ? peaks.lanes[k] : peak;
  return peak;
}

static void scale(const Scaled* s) {
  float* restrict x = s->at;
  const i64 length = s->length;
  double power = 0;
  for (i64 at = 0; s->level_is == RMS && at < length; at += MIXED_STEPS)
    power += power_of(x + at, least(MIXED_STEPS, length - at)) / (double)length;
  const float measured = s->level_is == PEAK ? peak_of(x, length) : s->level_is == RMS ? (float)sqrt(power) : 1;
  if (measured == 0) return;
  const float gain = usable_gain((float)s->level / measured);
  for (i64 i = 0; i < length; i++) x[i] *= gain;
}
