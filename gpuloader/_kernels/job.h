/* What the C and CUDA kernels share: the bytes that wire.py packs, and what they mean.
 * description.py defines the terms. Bare NVRTC has no standard headers, so none is included. */
#ifndef GPULOADER_JOB_H
#define GPULOADER_JOB_H

#ifdef __cplusplus
#define SHARED static __device__ __forceinline__
#else
#define SHARED static inline
#endif

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;

enum Op { COPY, FILL, SIGNED, UNSIGNED, HALF, BFLOAT };

typedef struct {
  u64 pad[2]; /* The pad element, repeated. */
  i64 planes, inner, unit;
  int op, src_size, dst_size, unused;
  char *dst;
  const char *src;
  i64 count, height, width;
  i64 sample_stride, line_stride, step_stride;
  /* Where each per-sample column begins, in words from the head of the message. 0: not given. */
  int spare, base, start, length, extent, lead, rows, top, skip, position;
} Job;

typedef char job_matches_wire_py[sizeof(Job) == 160 ? 1 : -1];

/* One sample of a job, with the defaults filled in. */
typedef struct {
  char *dst;
  const char *src, *src_end; /* From the first step to be read to the last. */
  u64 value;                 /* What a fill writes. */
  i64 width, length, extent, lead, rows, top;
} Sample;

/* One line of a sample. Steps [first, last) are real, and `src` is where step `first` comes from. */
typedef struct {
  char *dst;
  const char *src;
  i64 first, last;
} Line;

SHARED const Job *jobs_of(const i64 *message) { return (const Job *)(message + 1); }

SHARED i64 cell(const i64 *message, int column, i64 b, i64 otherwise) {
  return column ? message[column + b] : otherwise;
}

SHARED Sample sample_of(const i64 *message, const Job *job, i64 b) {
  const i64 src_step = job->inner * job->src_size;
  const i64 start = message[job->start + b], base = cell(message, job->base, b, (i64)job->src);
  Sample s;
  s.value = (u64)start;
  s.length = cell(message, job->length, b, job->width);
  s.extent = cell(message, job->extent, b, s.length);
  s.lead = cell(message, job->lead, b, 0);
  s.rows = cell(message, job->rows, b, job->height);
  s.top = cell(message, job->top, b, 0);
  s.width = job->position ? s.length : job->width;
  s.src = (const char *)(base + (start * job->unit + cell(message, job->skip, b, 0)) * src_step);
  s.src_end = s.src + (s.rows ? (job->planes * s.rows - 1) * s.extent + s.length : 0) * src_step;
  s.dst = job->dst + cell(message, job->position, b, b * job->sample_stride) * job->inner * job->dst_size;
  return s;
}

SHARED Line line_of(const Job *job, const Sample *s, i64 line) {
  Line l;
  l.dst = s->dst + line * job->line_stride * job->inner * job->dst_size;
  l.src = s->src;
  l.first = l.last = 0;
  if (job->rows) {
    const i64 row = line % job->height - s->top;
    if (row < 0 || row >= s->rows) return l;
    line = line / job->height * s->rows + row;
  }
  l.src += line * s->extent * job->inner * job->src_size;
  l.first = s->lead;
  l.last = s->lead + s->length;
  return l;
}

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

/* Widens a zero-extended element of `size` bytes. The caller keeps as many low bytes as it needs. */
SHARED u64 widen(u64 bits, int op, int size) {
  const u64 sign = 1ull << (8 * size - 1);
  switch (op) {
    case SIGNED: return (bits ^ sign) - sign;
    case HALF: return half_to_float((u32)bits);
    case BFLOAT: return bits << 16;
    default: return bits;
  }
}

#endif
