/* Inline copies for the host kernel, in blocks of a cache line, with stores aligned to them. */
#ifndef GPULOADER_BLOCKS_H
#define GPULOADER_BLOCKS_H

#include <stdint.h>
#include <string.h>

enum { BLOCK = 64 };

#ifdef __GNUC__
typedef char HalfBlock __attribute__((vector_size(BLOCK / 2), aligned(1), may_alias));
#define PREFETCH(address) __builtin_prefetch(address)
#define PREFETCH_FAR(address) __builtin_prefetch(address, 0, 2) /* Into the second cache only. */
#else
typedef struct {
  char bytes[BLOCK / 2];
} HalfBlock;
#define PREFETCH(address) ((void)(address))
#define PREFETCH_FAR PREFETCH
#endif

/* Builds a function a second time for AVX2. glibc picks one as the module loads, so a wheel runs on any x86-64. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define WIDEST __attribute__((target_clones("avx2", "default")))
/* Only arithmetic on what is in the cache gains by AVX-512. */
#define WIDEST_ARITHMETIC __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST
#define WIDEST_ARITHMETIC
#endif

static inline void copy_block(char* dst, const char* src) {
  ((HalfBlock*)dst)[0] = ((const HalfBlock*)src)[0];
  ((HalfBlock*)dst)[1] = ((const HalfBlock*)src)[1];
}

static inline int64_t to_next_block(const char* dst) { return BLOCK - (int64_t)((uintptr_t)dst % BLOCK); }

/* Copies a block or more, and prefetches as many bytes at `wanted`, which need not be readable.
 * The first and last blocks overlap their neighbours, so nothing outside either range is touched. */
static inline void copy_blocks(char* dst, const char* src, int64_t bytes, const char* wanted) {
  PREFETCH(wanted);
  copy_block(dst, src);
  for (int64_t at = to_next_block(dst); at < bytes - BLOCK; at += BLOCK) {
    PREFETCH(wanted + at);
    copy_block(dst + at, src + at);
  }
  PREFETCH(wanted + bytes - BLOCK), PREFETCH(wanted + bytes - 1);
  copy_block(dst + bytes - BLOCK, src + bytes - BLOCK);
}

/* Fills with a block of one repeated element, to whose size `dst` is aligned. It may write up to a block too far. */
static inline void repeat_block(char* dst, const char* block, int64_t bytes) {
  copy_block(dst, block);
  for (int64_t at = to_next_block(dst); at < bytes; at += BLOCK) copy_block(dst + at, block);
}

/* Eight lines of eight 4-byte elements become eight columns. */
#if defined(__GNUC__) && !defined(__clang__)
typedef uint32_t Eight __attribute__((vector_size(32), aligned(1), may_alias));

__attribute__((always_inline)) static inline void transpose_8_by_8(char* dst, int64_t dst_pitch, const char* src,
                                                                   int64_t src_pitch) {
  Eight a[8], b[8];
  for (int k = 0; k < 8; k++) a[k] = *(const Eight*)(src + k * src_pitch);
  for (int k = 0; k < 8; k += 2) {
    b[k] = __builtin_shuffle(a[k], a[k + 1], (Eight){0, 8, 1, 9, 4, 12, 5, 13});
    b[k + 1] = __builtin_shuffle(a[k], a[k + 1], (Eight){2, 10, 3, 11, 6, 14, 7, 15});
  }
  for (int k = 0; k < 4; k++) {
    const int from = k / 2 * 4 + k % 2;
    a[2 * k] = __builtin_shuffle(b[from], b[from + 2], (Eight){0, 1, 8, 9, 4, 5, 12, 13});
    a[2 * k + 1] = __builtin_shuffle(b[from], b[from + 2], (Eight){2, 3, 10, 11, 6, 7, 14, 15});
  }
  for (int k = 0; k < 4; k++) {
    *(Eight*)(dst + k * dst_pitch) = __builtin_shuffle(a[k], a[k + 4], (Eight){0, 1, 2, 3, 8, 9, 10, 11});
    *(Eight*)(dst + (k + 4) * dst_pitch) = __builtin_shuffle(a[k], a[k + 4], (Eight){4, 5, 6, 7, 12, 13, 14, 15});
  }
}
#else
static inline void transpose_8_by_8(char* dst, int64_t dst_pitch, const char* src, int64_t src_pitch) {
  for (int t = 0; t < 8; t++)
    for (int k = 0; k < 8; k++) memcpy(dst + t * dst_pitch + k * 4, src + k * src_pitch + t * 4, 4);
}
#endif

#endif
