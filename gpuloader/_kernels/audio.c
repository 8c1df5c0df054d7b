/* The host's audio stages, for any processor. audio_avx2.c builds them a second time. */
#include "log_mel.h"
#include "mix.h"
#include "resample.h"

#ifndef WITH_AVX2
#define AUDIO_KERNELS portable_audio
#endif

static i64 scratch_for(const Stage* stage, const void* entry) {
  if (stage->kind == RESAMPLE) return resampling_scratch(entry);
  return stage->kind == LOG_MEL ? log_mel_scratch(&stage->header.recipe) : stage->kind == MIX ? MIXED_STEPS : 0;
}

static void run(const Stage* stage, const void* entry, i64 part, i64 parts, float* scratch) {
  if (stage->kind == RESAMPLE) resample(&stage->header.resampling, entry, part, parts, scratch);
  else if (stage->kind == LOG_MEL) log_mel(&stage->header.recipe, entry, part, parts, scratch);
  else if (stage->kind == MIX) mix(entry, scratch);
  else if (stage->kind == GAIN) scale(entry);
  else whisper(&stage->header.recipe, entry);
}

const AudioKernels AUDIO_KERNELS = {scratch_for, run};
