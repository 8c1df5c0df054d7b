/* What the C and CUDA kernels share. description.py defines the terms, and packs `Source` and `Job`.
 * Bare NVRTC has no standard headers, so none is included. */
#ifndef GPULOADER_JOB_H
#define GPULOADER_JOB_H

#ifdef __cplusplus
#define SHARED __device__ __forceinline__
#define READ(address) __ldg(address)
#else
#define SHARED static inline
#define READ(address) (*(address))
#endif

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;

/* In three groups, which are told by their order: those that read values, those that only fill, and numbers. */
enum Op { COPY, SIGNED, UNSIGNED, HALF, BFLOAT, PCM, MASK, LENGTHS, CU_SEQLENS, POSITIONS, SEGMENTS };
enum Layout { BATCH_FIRST, TIME_MAJOR, PACKED, ROWS };
enum { GIVEN_PIECES = -1 }; /* In the place of a crop's length: each sample's window is given, and not drawn. */

/* One column of one store. */
typedef struct {
  const char* values;
  const i64 *offsets, *sizes;
  const char* const* samples; /* Set if each sample is at an address of its own, and not in `values`. */
} Source;

typedef struct {
  u64 pad[2]; /* The pad element, repeated. */
  i64 op, layout, column, sequence, planes, inner, unit, src_size, dst_size;
} Job;

/* Which part of a sample is read, and where it sits in the padding. */
typedef struct {
  i64 part, start, skip, length, extent, lead, rows, top, position;
  i64 place, span, segment, slot; /* Only for a sequence that is laid in rows. */
} Window;

/* A window, with the address of its first step. In rows its `position` is its place, and packed its `span` is its
 * length. */
typedef struct {
  const char* src;
  i64 length, extent, lead, rows, top, position, span, segment, slot;
} Sample;

SHARED i64 least(i64 a, i64 b) { return a < b ? a : b; }

/* Fills in `start`, `extent` and `rows`. A column without offsets has one step to each sample. */
SHARED void find_window(Window* w, const i64* offsets, const i64* sizes, i64 index, i64 between) {
  w->start = offsets ? READ(offsets + index) : index;
  w->extent = sizes ? READ(sizes + 2 * index + 1) : offsets ? READ(offsets + index + 1) - w->start : 1;
  w->rows = sizes ? READ(sizes + 2 * index) * between : 1;
}

/* Fills in `length`, `lead` and `top`. `span` is the room that the sample takes: an aligned field may not fill it. */
SHARED void place_window(Window* w, i64 span, int left, i64 width, i64 height) {
  w->length = least(w->extent - w->skip, span);
  w->lead = left ? width - span : 0;
  w->top = left ? height - w->rows : 0;
}

/* Of a sample in rows of `width` steps, how many steps of the output come before its first. */
SHARED i64 steps_before(u32 place, u32 width, i64 planes) {
  return place + (width ? place / width : 0) * (planes - 1) * width;
}

/* A row's padding counts as one more sample. */
SHARED i64 position_at(const Sample* s, i64 step) { return step < s->length ? step : step - s->length; }

/* No float32 subnormal arises on the way, so flushing them to zero, as CuPy asks for, changes nothing. */
SHARED u32 half_to_float(u32 half) {
  const u32 magnitude = half & 0x7fff;
  const float small = (float)(int)magnitude * (1.0f / (1 << 24));
  const u32 is_small = 0u - (magnitude < 0x400);
  const u32 rebiased = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  u32 small_bits;
  memcpy(&small_bits, &small, sizeof small_bits);
  return (half & 0x8000) << 16 | (small_bits & is_small) | (rebiased & ~is_small);
}

SHARED u32 pcm_to_float(u32 pcm) {
  const float value = (float)((int)(pcm ^ 0x8000) - 0x8000) * (1.0f / 32768);
  u32 bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

/* Widens a zero-extended element of `size` bytes. The caller keeps as many low bytes as it needs. */
SHARED u64 widen(u64 bits, int op, int size) {
  const u64 sign = 1ull << (8 * size - 1);
  switch (op) {
    case SIGNED: return (bits ^ sign) - sign;
    case HALF: return half_to_float((u32)bits);
    case BFLOAT: return bits << 16;
    case PCM: return pcm_to_float((u32)bits);
    default: return bits;
  }
}

#endif
