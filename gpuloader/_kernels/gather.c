/* The host kernel: runs a message of jobs with the GIL released, on torch's own OpenMP threads. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

#include "blocks.h"
#include "job.h"

#ifdef __linux__
#include <dlfcn.h>
#include <pthread.h>
#endif

enum {
  BYTES_PER_THREAD = 128 << 10, /* With less to do, waking a thread costs more than it saves. */
  BYTES_PER_SLICE = 512 << 10,  /* Slices let the other threads take over from one that starts late. */
  MOST_SLICES_PER_THREAD = 8,
  BYTES_AHEAD = 4096, /* How far prefetching leads, in a sample of many lines. */
  SAMPLES_AHEAD = 4,  /* And among samples of one line, of each of which it takes the first HEAD_BYTES. */
  HEAD_BYTES = 1024,
};

static inline i64 clamp(i64 x, i64 low, i64 high) { return x < low ? low : x > high ? high : x; }

/* ---- Elements ---- */

static inline void write_pad(const Job *job, char *dst, i64 bytes) {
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
  for (i64 i = 0; i < n; i++) ((To *)dst)[i] = (To)widen(((const From *)src)[i], op, sizeof(From))
#define WIDEN_INTEGER(From, To) \
  if (job->op == SIGNED) WIDEN(From, To, SIGNED); else WIDEN(From, To, UNSIGNED)

static void write_widened(const Job *job, char *dst, const char *src, i64 n) {
  const int from = job->src_size, to = job->dst_size;
  if (job->op == HALF) WIDEN(uint16_t, uint32_t, HALF);
  else if (job->op == BFLOAT) WIDEN(uint16_t, uint32_t, BFLOAT);
  else if (from == 1 && to == 2) { WIDEN_INTEGER(uint8_t, uint16_t); }
  else if (from == 1 && to == 4) { WIDEN_INTEGER(uint8_t, uint32_t); }
  else if (from == 1) { WIDEN_INTEGER(uint8_t, uint64_t); }
  else if (from == 2 && to == 4) { WIDEN_INTEGER(uint16_t, uint32_t); }
  else if (from == 2) { WIDEN_INTEGER(uint16_t, uint64_t); }
  else { WIDEN_INTEGER(uint32_t, uint64_t); }
}

static void write_value(const Job *job, char *dst, u64 value, i64 n) {
  if (job->dst_size == 1) memset(dst, (int)value, (size_t)n);
  else if (job->dst_size == 4) for (i64 i = 0; i < n; i++) ((uint32_t *)dst)[i] = (uint32_t)value;
  else for (i64 i = 0; i < n; i++) ((uint64_t *)dst)[i] = value;
}

static inline void write_real(const Job *job, const Sample *s, char *dst, const char *src, i64 n) {
  if (job->op == COPY) memcpy(dst, src, (size_t)(n * job->dst_size));
  else if (job->op == FILL) write_value(job, dst, s->value, n);
  else write_widened(job, dst, src, n);
}

/* ---- Samples ---- */

/* Steps [from, to) of a sample whose lines are contiguous in the output, counted line after line. */
static void write_lines(const Job *job, const Sample *s, i64 from, i64 to) {
  const i64 width = job->width, dst_step = job->inner * job->dst_size, src_step = job->inner * job->src_size;
  for (i64 line = from / width; line * width < to; line++) {
    const Line l = line_of(job, s, line);
    const i64 begin = clamp(from - line * width, 0, s->width), end = clamp(to - line * width, 0, s->width);
    const i64 first = clamp(l.first, begin, end), last = clamp(l.last, first, end);
    write_pad(job, l.dst + begin * dst_step, (first - begin) * dst_step);
    if (first < last)
      write_real(job, s, l.dst + first * dst_step, l.src + (first - l.first) * src_step, (last - first) * job->inner);
    write_pad(job, l.dst + last * dst_step, (end - last) * dst_step);
  }
}

/* A whole sample whose lines are shorter than a block: one fill, then a copy for each line. */
static void write_short_lines(const Job *job, const Sample *s) {
  const i64 step = job->inner * job->dst_size, pitch = s->extent * step, width = job->width * step;
  const size_t bytes = (size_t)(s->length * step);
  char *dst = s->dst + s->lead * step;
  const char *src = s->src;
  if (s->length < job->width) write_pad(job, s->dst, job->planes * width);
  for (i64 line = 0, lines = bytes ? job->planes : 0; line < lines; line++)
    memcpy(dst + line * width, src + line * pitch, bytes);
}

/* A whole sample of longer lines, such as a mel [80, T]. A memcpy for each would leave the memory idle between
 * calls, so each is copied inline while a later one, of this sample or of `next`, is prefetched. */
WIDEST static void write_long_lines(const Job *job, const Sample *s, const Sample *next) {
  const i64 step = job->inner * job->dst_size, lines = job->planes, width = job->width * step;
  const i64 bytes = s->length * step, pitch = s->extent * step, next_pitch = next->extent * step;
  const i64 ahead = clamp(BYTES_AHEAD / bytes, 1, lines);
  const char *src = s->src, *next_src = next->src;
  char *dst = s->dst + s->lead * step;
  u64 pad[BLOCK / sizeof(u64)];
  for (size_t i = 0; i < BLOCK / sizeof(u64); i++) pad[i] = job->pad[i % 2];

  write_pad(job, s->dst, s->lead * step);
  for (i64 line = 0, later = ahead; line < lines; line++, later++) {
    const char *wanted = later < lines ? src + later * pitch : next_src + (later - lines) * next_pitch;
    copy_blocks(dst + line * width, src + line * pitch, bytes, wanted);
    /* The next line, which is at least a block long, overwrites the excess. */
    if (line + 1 < lines && bytes < width) repeat_block(dst + line * width + bytes, (const char *)pad, width - bytes);
  }
  write_pad(job, dst + (lines - 1) * width + bytes, width - bytes - s->lead * step);
}

/* Steps [from, to) of a time-major sample, in which one step of every line is contiguous in the output. */
static void write_steps(const Job *job, const Sample *s, i64 from, i64 to) {
  const i64 lines = job->planes, dst_step = job->inner * job->dst_size, src_step = job->inner * job->src_size;
  const i64 pitch = s->extent * src_step;
  const Line l = line_of(job, s, 0);
  for (i64 t = from; t < to; t++) {
    char *dst = l.dst + t * job->step_stride * dst_step;
    if (t < l.first || t >= l.last) {
      write_pad(job, dst, lines * dst_step);
      continue;
    }
    const char *src = l.src + (t - l.first) * src_step;
    if (job->op == COPY && dst_step == 4) /* Transposing a float32 mel: a constant size is one instruction. */
      for (i64 line = 0; line < lines; line++) memcpy(dst + line * 4, src + line * pitch, 4);
    else
      for (i64 line = 0; line < lines; line++) write_real(job, s, dst + line * dst_step, src + line * pitch, job->inner);
  }
}

/* ---- Jobs ---- */

/* One of `slices` equal parts of a job. Parts may end inside a sample, so a batch of one is shared too. */
static void write_slice(const i64 *message, const Job *job, i64 slice, i64 slices) {
  const int by_lines = job->step_stride == 1;
  const int plain_lines = by_lines && job->op == COPY && !job->rows && !job->position && job->line_stride == job->width;
  const int prefetches = job->planes == 1 && job->width * job->inner * job->src_size > BLOCK;
  const i64 each = by_lines ? job->planes * job->height * job->width : job->width;
  const i64 from = job->count * each * slice / slices, to = job->count * each * (slice + 1) / slices;
  const i64 stop = (to + each - 1) / each;
  for (i64 b = from / each, prefetched = b; b < stop; b++) {
    /* The processor cannot guess where samples begin. Not a function: GCC drops calls to one that only prefetches. */
    while (prefetches && prefetched < clamp(b + SAMPLES_AHEAD, 0, stop - 1)) {
      const Sample later = sample_of(message, job, ++prefetched);
      for (i64 at = 0; at < clamp(later.src_end - later.src, 0, HEAD_BYTES); at += BLOCK) PREFETCH(later.src + at);
    }
    const Sample s = sample_of(message, job, b);
    const i64 begin = clamp(from - b * each, 0, each), end = clamp(to - b * each, 0, each);
    const int whole = plain_lines && end - begin == each;
    if (whole && s.length * job->inner * job->dst_size < BLOCK) {
      write_short_lines(job, &s);
    } else if (whole && job->planes > 1) {
      const Sample next = sample_of(message, job, clamp(b + 1, 0, stop - 1));
      write_long_lines(job, &s, &next);
    } else {
      (by_lines ? write_lines : write_steps)(job, &s, begin, end);
    }
  }
}

static void write_slices(const i64 *message, i64 slice, i64 slices) {
  for (i64 j = 0; j < message[0]; j++) write_slice(message, jobs_of(message) + j, slice, slices);
}

/* ---- Threads ---- */

#ifdef __linux__
/* torch has loaded an OpenMP runtime and keeps its threads warm. A pool of our own would compete with them,
 * and a second runtime can abort the process, so we borrow torch's and link to none. */
static void (*parallel)(void (*)(void *), void *, unsigned, unsigned);

typedef struct {
  const i64 *message;
  i64 slices, next;
} Team;

static void work(void *shared) {
  Team *team = shared;
  for (i64 slice; (slice = __atomic_fetch_add(&team->next, 1, __ATOMIC_RELAXED)) < team->slices;)
    write_slices(team->message, slice, team->slices);
}

/* The pool's threads do not survive a fork, and waiting for them would hang. */
static void forget_threads(void) { parallel = NULL; }

static void find_threads(void) {
  if (pthread_atfork(NULL, NULL, forget_threads) == 0) *(void **)&parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
}

static int run(const i64 *message, int threads) {
  i64 bytes = 0;
  for (const Job *job = jobs_of(message); job < jobs_of(message) + message[0]; job++)
    bytes += job->count * job->planes * job->height * job->width * job->inner * job->dst_size;
  const int useful = parallel ? (int)clamp(bytes / BYTES_PER_THREAD, 1, threads) : 1;
  if (useful == 1) {
    write_slices(message, 0, 1);
    return 1;
  }
  /* Always the full team: libgomp ends the threads that a smaller one leaves out, and starts them anew. */
  Team team = {message, useful * clamp(bytes / useful / BYTES_PER_SLICE, 1, MOST_SLICES_PER_THREAD), 0};
  parallel(work, &team, (unsigned)threads, 0);
  return threads;
}
#else
static void find_threads(void) {}

static int run(const i64 *message, int threads) {
  (void)threads;
  write_slices(message, 0, 1);
  return 1;
}
#endif

/* ---- Python ---- */

static PyObject *gather(PyObject *module, PyObject *args) {
  const char *message;
  Py_ssize_t size;
  int threads;
  (void)module;
  if (!PyArg_ParseTuple(args, "y#i", &message, &size, &threads)) return NULL;
  Py_BEGIN_ALLOW_THREADS
  threads = run((const i64 *)message, threads);
  Py_END_ALLOW_THREADS
  return PyLong_FromLong(threads);
}

static PyMethodDef methods[] = {
    {"gather", gather, METH_VARARGS, "Run a packed message on up to so many threads; return how many ran."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_host", NULL, 0, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__host(void) {
  find_threads();
  return PyModule_Create(&definition);
}
