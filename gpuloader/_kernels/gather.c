/* The host's gather. */
#include "blocks.h"
#include "host.h"

enum {
  BYTES_AHEAD = 4096, /* How far prefetching leads, in a sample of many lines. */
  SAMPLES_AHEAD = 8,  /* And among samples of one line, of each of which it takes the first HEAD_BYTES. */
  HEAD_BYTES = 1024,
  PLANES_AT_ONCE = 16, /* That are transposed together. */
  WIDENED_STEPS = 128, /* Of each, at a time. */
  MANY_SAMPLES = 8,    /* With fewer, whole ones would make uneven slices. */
};

/* A job in one batch. The strides are those of the output, in bytes. */
typedef struct {
  const Batch* batch;
  const Job* job;
  char* dst;
  i64 width, height, sample_stride, line_stride, step_stride;
} Task;

/* ---- Elements ---- */

static inline void write_pad(const Job* job, char* dst, i64 bytes) {
  const u64 pad[2] = {job->pad[0], job->pad[1]};
  if (bytes <= 0) return;
  if (pad[0] == pad[1] && pad[0] == (pad[0] & 0xff) * 0x0101010101010101ull) {
    memset(dst, (int)(pad[0] & 0xff), (size_t)bytes);
    return;
  }
  for (; bytes >= 16; dst += 16, bytes -= 16) memcpy(dst, pad, 16);
  memcpy(dst, pad, (size_t)bytes);
}

/* With constant types and a constant op, the compiler vectorises each of these loops. */
#define WIDEN(From, To, op) \
  for (i64 i = 0; i < n; i++) ((To*)dst)[i] = (To)widen(((const From*)src)[i], op, sizeof(From))
#define WIDEN_INTEGER(From, To)                   \
  if (job->op == SIGNED) WIDEN(From, To, SIGNED); \
  else WIDEN(From, To, UNSIGNED)

static void write_widened(const Job* job, char* dst, const char* src, i64 n) {
  const int from = job->src_size, to = job->dst_size;
  if (job->op == HALF) WIDEN(uint16_t, uint32_t, HALF);
  else if (job->op == BFLOAT) WIDEN(uint16_t, uint32_t, BFLOAT);
  else if (job->op == PCM) WIDEN(uint16_t, uint32_t, PCM);
  else if (from == 1 && to == 2) {
    WIDEN_INTEGER(uint8_t, uint16_t);
  } else if (from == 1 && to == 4) {
    WIDEN_INTEGER(uint8_t, uint32_t);
  } else if (from == 1) {
    WIDEN_INTEGER(uint8_t, uint64_t);
  } else if (from == 2 && to == 4) {
    WIDEN_INTEGER(uint16_t, uint32_t);
  } else if (from == 2) {
    WIDEN_INTEGER(uint16_t, uint64_t);
  } else {
    WIDEN_INTEGER(uint32_t, uint64_t);
  }
}

static inline void write_real(const Job* job, char* dst, const char* src, i64 n) {
  if (job->op == COPY) memcpy(dst, src, (size_t)(n * job->dst_size));
  else if (job->op == MASK) memset(dst, 1, (size_t)n);
  else write_widened(job, dst, src, n);
}

/* ---- Samples ---- */

/* Steps [begin, end) of a line, whose steps [first, last) are real and begin at `src`. */
static inline void write_line(const Job* job, char* dst, const char* src, i64 first, i64 last, i64 begin, i64 end) {
  const i64 step = job->inner * job->dst_size, from = clamp(first, begin, end), to = clamp(last, from, end);
  write_pad(job, dst + begin * step, (from - begin) * step);
  if (from < to)
    write_real(job, dst + from * step, job->op == MASK ? src : src + (from - first) * job->inner * job->src_size,
               (to - from) * job->inner);
  write_pad(job, dst + to * step, (end - to) * step);
}

/* Steps [from, to) of a sample whose lines are contiguous in the output, counted line after line. */
static void write_lines(const Task* task, const Sample* s, char* dst, i64 from, i64 to) {
  const Job* job = task->job;
  const i64 width = task->width, written = job->layout >= PACKED ? s->span : width;
  const i64 pitch = s->extent * job->inner * job->src_size;
  for (i64 line = from / width; line * width < to; line++) {
    const i64 plane = task->height == 1 ? line : line / task->height, row = line - plane * task->height - s->top;
    const i64 length = row >= 0 && row < s->rows ? s->length : 0;
    const char* src = length && pitch ? s->src + (plane * s->rows + row) * pitch : s->src;
    write_line(job, dst + line * task->line_stride, src, s->lead, s->lead + length,
               clamp(from - line * width, 0, written), clamp(to - line * width, 0, written));
  }
}

/* A whole sample whose lines are shorter than a block: one fill, then a copy for each line. */
static void write_short_lines(const Task* task, const Sample* s, char* sample_dst) {
  const Job* job = task->job;
  const i64 step = job->inner * job->dst_size, pitch = s->extent * step, width = task->width * step;
  const size_t bytes = (size_t)(s->length * step);
  char* dst = sample_dst + s->lead * step;
  const char* src = s->src;
  if (s->length < task->width) write_pad(job, sample_dst, job->planes * width);
  for (i64 line = 0, lines = bytes ? job->planes : 0; line < lines; line++)
    memcpy(dst + line * width, src + line * pitch, bytes);
}

/* A whole sample of longer lines, such as a mel [80, T]. A memcpy for each would leave the memory idle between
 * calls, so each is copied inline while a later one, of this sample or of `next`, is prefetched. */
WIDEST static void write_long_lines(const Task* task, const Sample* s, char* sample_dst, const Sample* next) {
  const Job* job = task->job;
  const i64 step = job->inner * job->dst_size, lines = job->planes, width = task->width * step;
  const i64 bytes = s->length * step, pitch = s->extent * step, next_pitch = next->extent * step;
  const i64 ahead = clamp(BYTES_AHEAD / bytes, 1, lines);
  const char *src = s->src, *next_src = next->src;
  char* dst = sample_dst + s->lead * step;
  u64 pad[BLOCK / sizeof(u64)];
  for (size_t i = 0; i < BLOCK / sizeof(u64); i++) pad[i] = job->pad[i % 2];

  write_pad(job, sample_dst, s->lead * step);
  for (i64 line = 0, later = ahead; line < lines; line++, later++) {
    const char* wanted = later < lines ? src + later * pitch : next_src + (later - lines) * next_pitch;
    copy_blocks(dst + line * width, src + line * pitch, bytes, wanted);
    /* The next line, which is at least a block long, overwrites the excess. */
    if (line + 1 < lines && bytes < width) repeat_block(dst + line * width + bytes, (const char*)pad, width - bytes);
  }
  write_pad(job, dst + (lines - 1) * width + bytes, width - bytes - s->lead * step);
}

/* The same, packed or in rows, where a line is followed by another sample's and must end exactly. */
WIDEST static void write_abutting_lines(const Task* task, const Sample* s, char* dst, const Sample* next) {
  const Job* job = task->job;
  const i64 step = task->step_stride, lines = job->planes, bytes = s->length * step, padding = s->span * step - bytes;
  const i64 pitch = s->extent * step, next_pitch = next->extent * step, ahead = clamp(BYTES_AHEAD / bytes, 1, lines);
  for (i64 line = 0, later = ahead; line < lines; line++, later++, dst += task->line_stride) {
    const char* wanted = later < lines ? s->src + later * pitch : next->src + (later - lines) * next_pitch;
    for (i64 at = 0; at < least(bytes, HEAD_BYTES); at += BLOCK) PREFETCH(dst + task->line_stride + at);
    copy_blocks(dst, s->src + line * pitch, bytes, wanted);
    write_pad(job, dst + bytes, padding);
  }
}

/* Eight or more real steps of a time-major sample with 4-byte elements, one to a step, such as a mel [80, T].
 * It goes along a few planes at a time. The processor can follow that many, and they fill a line of the output. */
WIDEST static void write_transposed(const Task* task, const Sample* s, char* dst, const char* src, i64 steps) {
  const Job* job = task->job;
  const i64 pitch = s->extent * job->src_size, stride = task->step_stride;
  const i64 planes = job->planes < PLANES_AT_ONCE ? 8 : PLANES_AT_ONCE;
  const i64 chunk = job->op == COPY ? steps : least(steps, WIDENED_STEPS);
  uint32_t widened[PLANES_AT_ONCE][WIDENED_STEPS];
  /* In each loop, the last turn may overlap the one before. */
  for (i64 plane = 0; plane < job->planes; plane += planes) {
    plane = least(plane, job->planes - planes);
    for (i64 first = 0; first < steps; first += chunk) {
      first = least(first, steps - chunk);
      const char* from = src + plane * pitch + first * job->src_size;
      i64 from_pitch = pitch;
      if (job->op != COPY) {
        for (i64 k = 0; k < planes; k++) write_widened(job, (char*)widened[k], from + k * pitch, chunk);
        from = (const char*)widened, from_pitch = sizeof widened[0];
      }
      for (i64 t = 0; t < chunk; t += 8) {
        t = least(t, chunk - 8);
        for (i64 k = 0; k < planes; k += 8)
          transpose_8_by_8(dst + (first + t) * stride + (plane + k) * 4, stride, from + k * from_pitch + t * 4,
                           from_pitch);
      }
    }
  }
}

/* Steps [from, to) of a time-major sample's padding. A call for each would cost more than its stores. */
WIDEST static void pad_steps(const Task* task, char* dst, i64 from, i64 to) {
  const Job* job = task->job;
  const i64 bytes = job->planes * job->inner * job->dst_size, stride = task->step_stride;
  u64 pad[BLOCK / sizeof(u64)];
  for (size_t i = 0; i < BLOCK / sizeof(u64); i++) pad[i] = job->pad[i % 2];
  for (i64 t = from; t < to; t++) {
    if (bytes < BLOCK) write_pad(job, dst + t * stride, bytes);
    for (i64 at = 0; bytes >= BLOCK && at < bytes; at += BLOCK)
      copy_block(dst + t * stride + least(at, bytes - BLOCK), (const char*)pad);
  }
}

/* Steps [from, to) of a time-major sample, in which one step of every plane is contiguous in the output. */
static void write_steps(const Task* task, const Sample* s, char* dst, i64 from, i64 to) {
  const Job* job = task->job;
  const i64 dst_step = job->inner * job->dst_size, src_step = job->inner * job->src_size;
  const i64 first = clamp(s->lead, from, to), last = clamp(s->lead + s->length, first, to);
  pad_steps(task, dst, from, first);
  if (dst_step == 4 && job->inner == 1 && job->planes >= 8 && last - first >= 8) {
    write_transposed(task, s, dst + first * task->step_stride, s->src + (first - s->lead) * src_step, last - first);
  } else {
    for (i64 t = first; t < last; t++)
      for (i64 plane = 0; plane < job->planes; plane++)
        write_real(job, dst + t * task->step_stride + plane * dst_step,
                   s->src + (plane * s->extent + t - s->lead) * src_step, job->inner);
  }
  pad_steps(task, dst, last, to);
}

/* ---- Jobs ---- */

/* What tells the samples of a packed field apart: one number for each step, or for each end of a sequence. */
WIDEST static void write_boundaries(const Batch* batch, const Job* job, char* dst) {
  for (i64 b = 0; b < batch->count; b++) {
    const Sample s = sample_of(batch, job, b);
    int32_t* narrow = (int32_t*)dst;
    if (job->op == POSITIONS) {
      for (i64 t = 0; t < s.span; t++) ((i64*)dst)[s.position + t] = position_at(&s, t);
    } else if (job->op == SEGMENTS) {
      for (i64 t = 0; t < s.span; t++) narrow[s.position + t] = t < s.length ? (int32_t)s.segment : 0;
    } else {
      const i64 last = b + 1 < batch->count ? s.slot + (s.span > s.length) : batch->sizes[job->sequence].bounds - 1;
      narrow[0] = 0;
      for (i64 at = s.slot; at <= last; at++) narrow[at] = (int32_t)(s.position + (at == s.slot ? s.length : s.span));
    }
  }
}

static void write_numbers(const Batch* batch, const Job* job, char* dst) {
  const Window* w = windows_of(batch, job->sequence);
  const i64 between = batch->sequences[job->sequence].between;
  if (job->op == CU_SEQLENS) ((int32_t*)dst)[0] = 0;
  for (i64 b = 0; b < batch->count; b++) {
    if (job->op == CU_SEQLENS) ((int32_t*)dst)[b + 1] = (int32_t)(w[b].position + w[b].length);
    else if (job->inner == 1) ((i64*)dst)[b] = w[b].length;
    else ((i64*)dst)[2 * b] = w[b].rows / between, ((i64*)dst)[2 * b + 1] = w[b].length;
  }
}

static Task task_of(const Batch* batch, const Job* job, char* dst) {
  const Size* size = batch->sizes + job->sequence;
  const i64 step = job->inner * job->dst_size, height = height_of(batch, job->sequence), line = size->width * step;
  switch (job->layout) {
    case PACKED: return (Task){batch, job, dst, size->width, 1, 0, size->total * step, step};
    case ROWS: return (Task){batch, job, dst, size->width, 1, 0, line, step};
    case TIME_MAJOR:
      return (Task){batch, job, dst, size->width, 1, job->planes * step, step, batch->count * job->planes * step};
    default: return (Task){batch, job, dst, size->width, height, job->planes * height * line, line, step};
  }
}

/* One of `slices` parts of a job. Whole samples are the quickest, but a few are split, so that they are shared too. */
static void write_slice(const Task* task, i64 slice, i64 slices) {
  const Batch* batch = task->batch;
  const Job* job = task->job;
  const int by_lines = job->layout != TIME_MAJOR;
  const int abuts = job->layout >= PACKED, plain_lines = by_lines && job->op == COPY && task->height == 1;
  const int prefetches = job->planes == 1 && task->width * job->inner * job->src_size > BLOCK;
  const i64 each = by_lines ? job->planes * task->height * task->width : task->width;
  if (!each || !job->inner || !job->planes) return;
  const i64 unit = batch->count >= MANY_SAMPLES && batch->count >= slices ? each : 1;
  const i64 units = batch->count * each / unit;
  const i64 from = units * slice / slices * unit, to = units * (slice + 1) / slices * unit;
  const i64 stop = divided_up(to, each);
  for (i64 b = from / each, prefetched = b; b < stop; b++) {
    /* The processor cannot guess where samples begin. Not a function: GCC drops calls to one that only prefetches. */
    while (prefetches && prefetched < least(b + SAMPLES_AHEAD, stop - 1)) {
      const Sample later = sample_of(batch, job, ++prefetched);
      for (i64 at = 0; at < least(later.length * job->inner * job->src_size, HEAD_BYTES); at += BLOCK)
        PREFETCH(later.src + at);
    }
    const Sample s = sample_of(batch, job, b);
    const i64 before = job->layout == ROWS ? steps_before((u32)s.position, (u32)task->width, job->planes) : s.position;
    char* dst = task->dst + (abuts ? before * task->step_stride : b * task->sample_stride);
    const i64 begin = clamp(from - b * each, 0, each), end = clamp(to - b * each, 0, each);
    const int whole = plain_lines && s.rows && end - begin == each;
    if (whole && job->planes == 1) {
      write_line(job, dst, s.src, s.lead, s.lead + s.length, 0, abuts ? s.span : each);
    } else if (whole && s.length * task->step_stride >= BLOCK) {
      const Sample next = sample_of(batch, job, least(b + 1, batch->count - 1));
      (abuts ? write_abutting_lines : write_long_lines)(task, &s, dst, &next);
    } else if (whole && !abuts) {
      write_short_lines(task, &s, dst);
    } else {
      (by_lines ? write_lines : write_steps)(task, &s, dst, begin, end);
    }
  }
}

void gather_slice(const void* context, i64 slice, i64 slices) {
  const Gather* g = context;
  for (i64 j = 0; j < g->job_count; j++) {
    if (g->jobs + j == g->skipped) continue;
    if (g->jobs[j].op < LENGTHS) {
      const Task task = task_of(g->batch, g->jobs + j, g->outs[j]);
      write_slice(&task, slice, slices);
    } else if (slice == j % slices) {
      const int are_boundaries = g->jobs[j].op >= POSITIONS || g->jobs[j].layout == ROWS;
      (are_boundaries ? write_boundaries : write_numbers)(g->batch, g->jobs + j, g->outs[j]);
    }
  }
}

i64 gathered_bytes(const Gather* g) {
  const Batch* batch = g->batch;
  i64 bytes = 0;
  for (const Job* job = g->jobs; job < g->jobs + g->job_count; job++) {
    const Size* size = batch->sizes + job->sequence;
    const i64 steps = job->op < LENGTHS ? height_of(batch, job->sequence) * size->width : 1;
    bytes += (job->layout == ROWS ? size->rows : batch->count) * job->planes * steps * job->inner * job->dst_size;
  }
  return bytes;
}
