/* audio.c with AVX2 and fused multiply-adds. It runs only where the processor has both, so a wheel serves any x86-64.
 */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("O3", "schedule-insns", "sched-pressure", "fp-contract=fast") /* The FFT then spills less. */
#endif

#include "host.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#include <math.h>

const AudioKernels* widest_audio(void) {
  extern const AudioKernels avx2_audio;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &avx2_audio : &portable_audio;
}

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define WITH_AVX2
#define AUDIO_KERNELS avx2_audio
#include "audio.c"

#ifdef __clang__
#pragma clang attribute pop
#endif
#else
const AudioKernels* widest_audio(void) { return &portable_audio; }
#endif
