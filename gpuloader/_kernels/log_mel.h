/* The host's log-mels. LANES frames go from their steps to their logarithms together, within the first cache. */
#include "blocks.h"
#include "fft.h"
#include "waves.h"

static i64 whole_vectors(i64 count) { return divided_up(count, LANES) * LANES; }

/* The spectrum, the mels, and the steps of LANES frames with one more before them. */
static i64 log_mel_scratch(const Recipe* r) { return (2 * (i64)r->n_fft + 2 + whole_vectors(r->n_mels)) * LANES + 1; }

/* `count` steps from `first`, after the waveform's pre-emphasis if it has one. */
static const float* heard(float* scratch, const Recipe* r, const Wave* wave, i64 first, i64 count) {
  if (r->emphasis != WAVEFORM_EMPHASIS) return steps_of(scratch, wave, first, count, r->edges, r->extent);
  read_around(scratch, wave, first - 1, count + 1, ZEROS, 0);
  for (i64 i = 0; i < count; i++) scratch[i] = scratch[i + 1] - EMPHASIS * scratch[i];
  if (first <= wave->length && wave->length < first + count) scratch[wave->length - first] = 0;
  return scratch;
}

static Vector means_of(const float* steps, i64 pitch, i64 size) {
  Vector sums[LANES];
  Lanes means;
  i64 n = 0;
  UNROLLED for (int k = 0; k < LANES; k++) sums[k] = splat(0);
  for (; n + LANES <= size; n += LANES) UNROLLED for (int k = 0; k < LANES; k++) sums[k] += load(steps + k * pitch + n);
  UNROLLED for (int k = 0; k < LANES; k++) means.lanes[k] = sum_of(sums[k]);
  for (; n < size; n++)
    for (int k = 0; k < LANES; k++) means.lanes[k] += steps[k * pitch + n];
  return means.vector / (float)size;
}

/* Each step of the frames that begin `pitch` apart, times the window, goes to its place in the FFT's input.
 * A frame's pre-emphasis has no step before its first, but the window is 0 there. */
INLINE void place_frames(Vector* z, const Recipe* r, const float* steps, i64 pitch, const int emphasised) {
  const Vector offset = emphasised ? means_of(steps, pitch, r->size) * (1 - EMPHASIS) : splat(0);
  const float *window = r->window, *end = steps + whole_vectors(r->size);
  const int *places = r->places, *last = places + r->n_fft;
  Vector before = splat(0), x[LANES];
  for (; steps < end; steps += LANES, window += LANES, places += LANES) {
    load_columns(x, steps, pitch);
    UNROLLED for (int k = 0; k < LANES; k++) {
      Vector* point = (Vector*)((char*)z + (i64)places[k & ~1] * LANES);
      point[k & 1] = (emphasised ? x[k] - EMPHASIS * before - offset : x[k]) * window[k];
      before = x[k];
    }
  }
  for (; places < last; places++) *(Vector*)((char*)z + (i64)*places * LANES) = splat(0);
}

static void filter(Vector* restrict mels, const Complex* restrict z, const Recipe* r) {
  const Vector floor = splat(r->floor), offset = splat(r->offset);
  for (i64 mel = 0; mel < r->n_mels; mel++) {
    const Band band = r->bands[mel];
    const Complex* bins = z + band.first;
    const float* weights = r->weights + band.weights;
    Vector even = band.count & 1 ? bins[0].re * weights[0] : splat(0), odd = splat(0);
    for (i64 k = band.count & 1; k < band.count; k += 2)
      even += bins[k].re * weights[k], odd += bins[k + 1].re * weights[k + 1];
    mels[mel] = even + odd;
  }
  for (i64 mel = 0; mel < r->n_mels; mel++) mels[mel] = log_of(at_least(mels[mel], floor) + offset);
}

static void write_frames(float* to, const Vector* mels, const Recipe* r, i64 first, i64 count) {
  const i64 n_mels = r->n_mels, width = r->width;
  Vector frames[LANES];
  for (i64 mel = 0; !r->time_first && mel < n_mels; mel++) {
    PREFETCH_FAR(to + mel * width + first + BLOCK / sizeof *to); /* The processor cannot follow so many lines. */
    store_first(to + mel * width + first, mels[mel], count);
  }
  for (i64 mel = 0; r->time_first && mel < n_mels; mel += LANES) {
    load_columns(frames, (const float*)(mels + mel), LANES);
    for (i64 t = 0; t < count; t++) store_first(to + (first + t) * n_mels + mel, frames[t], n_mels - mel);
  }
}

static void log_mel(const Recipe* r, const Framed* f, i64 part, i64 parts, float* scratch) {
  Vector *z = (Vector*)scratch, *mels = z + r->n_fft + 2;
  float* copy = (float*)(mels + whole_vectors(r->n_mels));
  const i64 size = whole_vectors(r->size), pitch = least(r->hop, size), groups = divided_up(f->frames, LANES);
  for (i64 mel = r->n_mels; mel < whole_vectors(r->n_mels); mel++) mels[mel] = splat(0);
  for (i64 t = groups * part / parts * LANES; t < groups * (part + 1) / parts * LANES; t += LANES) {
    const i64 first = r->first + t * r->hop;
    const float* steps = pitch == r->hop ? heard(copy, r, &f->from, first, (LANES - 1) * pitch + size) : copy;
    for (i64 k = 0; pitch != r->hop && k < LANES; k++) /* These frames have gaps between them. */
      memmove(copy + k * size, heard(copy + k * size, r, &f->from, first + k * r->hop, size),
              (size_t)size * sizeof *copy);
    if (r->emphasis == FRAME_EMPHASIS) place_frames(z, r, steps, pitch, 1);
    else place_frames(z, r, steps, pitch, 0);
    prefetch_steps(&f->from, first + (LANES - 1) * pitch + size, LANES * pitch);
    spectrum((Complex*)z, r);
    if (r->bands) filter(mels, (Complex*)z, r);
    for (i64 bin = 0; !r->bands && bin < r->n_mels; bin++) mels[bin] = ((Complex*)z)[bin].re;
    write_frames(f->to, mels, r, t, least(LANES, f->frames - t));
  }
  if (part < parts - 1 || !r->pads) return;
  if (r->time_first) fill(f->to + f->frames * r->n_mels, (r->width - f->frames) * r->n_mels, r->pad);
  for (i64 mel = 0; !r->time_first && mel < r->n_mels; mel++)
    fill(f->to + mel * r->width + f->frames, r->width - f->frames, r->pad);
}

/* The frames past a sample's own are those of silence, whose logarithm is `pad`. */
static void whisper(const Recipe* r, const Framed* f) {
  Lanes peaks = {splat(r->pad)};
  for (i64 mel = 0; mel < r->n_mels; mel++) {
    const float* x = f->to + mel * r->width;
    i64 t = 0;
    for (; t + LANES <= f->frames; t += LANES) peaks.vector = at_least(peaks.vector, load(x + t));
    for (; t < f->frames; t++) peaks.vector = at_least(peaks.vector, splat(x[t]));
  }
  float peak = r->pad;
  for (int k = 0; k < LANES; k++) peak = peak < peaks.lanes[k] ? peaks.lanes[k] : peak;
  for (i64 mel = 0; mel < r->n_mels; mel++) {
    float* x = f->to + mel * r->width;
    for (i64 t = 0, frames = f->frames; t < frames; t++) x[t] = as_whisper_does(x[t], peak);
    fill(x + f->frames, r->width - f->frames, as_whisper_does(r->pad, peak));
  }
}
