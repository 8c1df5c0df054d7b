/* The transforms' kernel stages, for both C and CUDA. A kernel stage is a header, and an entry for each sample.
 * audio.py, mel.py and features.py encode both. */
#ifndef GPULOADER_STAGE_H
#define GPULOADER_STAGE_H

#include "job.h"

/* The host does LOG_MEL in one go. A GPU does FRAMES, then torch's FFT, then FILTERS. */
enum Kind { RESAMPLE, MIX, LOG_MEL, FRAMES, FILTERS, WHISPER, FEATURES, GAIN };

/* A waveform's real steps: float32, or 16-bit audio. */
typedef struct {
  const void* at;
  i64 length, is_pcm;
} Wave;

#define PCM_SCALE (1.0f / 32768)

/* ---- RESAMPLE ---- */

enum { TILE = 16 };

/* Every `hop` steps become `period` new ones. Those come in tiles, and each tile is the product of `taps` steps and a
 * matrix [taps, TILE] of its own. The last tile of a period may run on into the next. */
typedef struct {
  int hop, period, reach, taps, unused[12];
  float weights[TILE];
} Filter;

/* The first of the steps that a tile reads, counted from the start of its period. */
SHARED int first_tap(int tile, int hop, int period, int reach) { return tile * TILE * hop / period - reach + 1; }

typedef struct {
  const float* pad_at; /* If it is set, the padding's value is there. */
  float pad, unused;
} Resampling;

typedef struct {
  Wave from;
  float* to;
  i64 length, before, after; /* Of the result, and of the padding on each side of it. */
  const Filter* filter;      /* With none, the waveform is copied. */
} Resampled;

/* ---- MIX ---- */

/* Adds noise in place. The noise begins at its step `first`, and loops. */
typedef struct {
  float* at;
  i64 length;
  Wave noise;
  i64 first;
  double level; /* The amplitude that the noise is to have, over that of the waveform. */
} Mixed;

/* ---- GAIN ---- */

enum Level { FACTOR, PEAK, RMS };

/* Multiplies a waveform in place: by `level`, or so that its peak or its RMS becomes `level`. */
typedef struct {
  float* at;
  i64 length, level_is;
  double level;
} Scaled;

/* Silence, and what is so near it that no float could raise it to the level, stays as it is. */
SHARED float usable_gain(float gain) { return gain <= 3.4e38f ? gain : 1; }

/* ---- LOG_MEL, FRAMES, FILTERS and WHISPER ---- */

enum Edges { ZEROS, REFLECT, MIRROR };
enum Emphasis { NO_EMPHASIS, WAVEFORM_EMPHASIS, FRAME_EMPHASIS };

#define EMPHASIS 0.97f

/* A mel filter covers `count` bins from `first`, and its weights begin at `weights`. */
typedef struct {
  int first, count, weights;
} Band;

/* Frame `t` is the `size` steps from `first + t * hop`. */
typedef struct {
  const float *window, *weights;
  const Band* bands;           /* With none, the result is the spectrum itself, and `n_mels` counts its bins. */
  const int *radices, *places; /* Of the host's FFT: its passes, which end with 0, and each step's byte in a lane. */
  const float* twiddles;
  float* frames; /* On a GPU: what FRAMES writes, or the spectra that FILTERS reads. */
  int n_fft, size, hop, first, edges, extent, emphasis, bins, n_mels;
  int width, pads, time_first;          /* The result's frames, and whether those past a sample's own are written. */
  float under_root, floor, offset, pad; /* With `under_root` below 0, the filters take the power. */
} Recipe;

typedef struct {
  Wave from;
  float* to;
  i64 frames, frames_before; /* Its own, and those of the samples before it. */
} Framed;

/* The step that stands at `at`, which may be beyond either end, or -1 for silence. With an `extent`, the waveform is
 * first filled out to that length with silence. A very short one is reflected more than once. */
SHARED i64 step_at(i64 at, i64 length, int edges, i64 extent) {
  if (at >= 0 && at < length) return at;
  if (edges == ZEROS || !length) return -1;
  const i64 repeats = edges == MIRROR, period = 2 * ((extent ? extent : length) - 1 + repeats);
  if (!period) return 0;
  while (at < 0) at += period; /* No further than a frame's size, and a GPU has no quick 64-bit remainder. */
  while (at >= period) at -= period;
  at = least(at, period - repeats - at);
  return at < length ? at : -1;
}

/* Whisper's last step, from a natural logarithm: in decades, down to 8 below the clip's peak, and scaled. */
SHARED float as_whisper_does(float value, float peak) {
  const float decades = value * 0.4342944819f, lowest = peak * 0.4342944819f - 8;
  return (decades < lowest ? lowest : decades) * 0.25f + 1;
}

/* ---- FEATURES ---- */

/* With UNBIASED_STATISTICS, as in NeMo, `eps` is added to the unbiased deviation instead of to the variance.
 * OWN_MEAN scales nothing. */
enum Statistics { NO_STATISTICS, GIVEN_STATISTICS, OWN_STATISTICS, UNBIASED_STATISTICS, OWN_MEAN };

/* Normalising and then masking one float32 field, in place. Each sample is `planes` planes of steps of `inner`
 * elements, and its feature `plane * inner + element` is in frequency bin `feature % bins`. */
typedef struct {
  float* values;
  const float *mean, *scale; /* For each feature, if they are given. */
  i64 planes, inner, bins, plane_stride, step_stride;
  int statistics, time_masks, freq_masks;
  float eps, masked_value;
  int unused;
} Features;

typedef struct {
  int first, end;
} Span;

/* Its time masks follow it in memory, and then its frequency masks. */
typedef struct {
  i64 offset; /* Of its first real step in `values`. */
  int length, unused;
} Utterance;

SHARED const Span* spans_of(const Utterance* u) { return (const Span*)(u + 1); }

SHARED int covers(const Span* spans, int count, int at) {
  int covered = 0;
  for (int k = 0; k < count; k++) covered |= spans[k].first <= at && at < spans[k].end;
  return covered;
}

typedef union {
  Resampling resampling;
  Recipe recipe;
  Features features;
} Header;

#endif
