/* What the files of the C extension have in common. None of it touches Python, or needs the GIL. */
#ifndef GPULOADER_HOST_H
#define GPULOADER_HOST_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "stage.h"

/* These three are encoded by description.py and cuda.py. */

typedef struct {
  i64 column, leader, rate, between, left, pad_to, multiple, in_rows;
} Ragged;

/* Each store's first sample, and then a `Source` for each column and store. */
typedef struct {
  i64 parts, firsts[];
} Inputs;

typedef struct {
  int (*launch)(void* kernel, u32, u32, u32, u32, u32, u32, u32, void* stream, void** arguments, void**);
  int (*get_context)(void**), (*set_context)(void*);
  int (*upload)(u64 to, const void* from, size_t bytes, void* stream);
  void *context, *kernel;
} Kernel;

/* What a loader fixes of a sequence in one batch. 0 fixes nothing. A `crop` may be GIVEN_PIECES. */
typedef struct {
  i64 crop, tallest, width;
  i64 rows, bounds; /* The fewest rows, and the size of cu_seqlens. Samples share rows only if `bounds` is set. */
} Limits;

/* A sequence in one batch. */
typedef struct {
  i64 crop, tallest, width, total, rows, bounds;
  i64 pieces, longest; /* In rows: how many samples and paddings there are, and the longest of them. */
} Size;

/* A measured batch. Sequence 0 stands for every field that is no sequence, and its `start` is the sample's index. */
typedef struct {
  const Ragged* sequences;
  const Inputs* inputs;
  const Size* sizes;
  const Window* windows;
  i64 count;
} Batch;

static inline i64 clamp(i64 x, i64 low, i64 high) { return x < low ? low : x > high ? high : x; }

static inline i64 divided_up(i64 x, i64 by) { return (x + by - 1) / by; }

static inline const Source* sources_of(const Inputs* inputs, i64 column) {
  return (const Source*)(inputs->firsts + inputs->parts) + column * inputs->parts;
}

static inline const Window* windows_of(const Batch* batch, i64 sequence) {
  return batch->windows + sequence * batch->count;
}

static inline i64 height_of(const Batch* batch, i64 sequence) {
  return batch->sizes[sequence].tallest * batch->sequences[sequence].between;
}

static inline Sample sample_of(const Batch* batch, const Job* job, i64 b) {
  const Window* w = windows_of(batch, job->sequence) + b;
  const Source* source = sources_of(batch->inputs, job->column) + w->part;
  const i64 step = job->inner * job->src_size;
  const uintptr_t begin = source->samples ? (uintptr_t)source->samples[batch->windows[b].start]
                                          : (uintptr_t)source->values + (uintptr_t)(w->start * job->unit * step);
  const i64 lead = job->layout == PACKED ? 0 : w->lead; /* It may be aligned with a field that is padded on the left. */
  const char* src = (const char*)(begin + (uintptr_t)(w->skip * step));
  if (job->layout == ROWS) return (Sample){src, w->length, w->extent, 0, 1, 0, w->place, w->span, w->segment, w->slot};
  return (Sample){src, w->length, w->extent, lead, w->rows, w->top, w->position, w->length, 0, 0};
}

/* measure.c */
void measure(const Ragged* sequences, i64 sequence_count, const Inputs* inputs, const i64* indices, i64 count,
             const Limits* limits, const u64* draws, const i64* pieces, Size* sizes, Window* windows);

/* draws.c */
void draw(const u32* words, i64 word_count, u64* draws, i64 count);

/* gather.c. Slices are like parts of every job, and with as many as there are samples, each is one sample. */
typedef struct {
  const Batch* batch;
  const Job* jobs;
  char* const* outs;
  i64 job_count;
  const Job* skipped; /* One that a transform does instead, or null. */
} Gather;

i64 gathered_bytes(const Gather* gather);
void gather_slice(const void* gather, i64 slice, i64 slices);

/* features.c */
void draw_masks(const Features* t, Utterance* u, const u64* widths, const u64* firsts, const i64 bounds[3]);

/* Steps that are still in their column. The result's padding is then written too. */
typedef struct {
  const float* steps;
  i64 plane_stride, before, after;
  float pad;
} Unwritten;

void transform_features(const Features* t, const Utterance* u, const Unwritten* from);

/* audio.c. `scratch_for` counts floats. RESAMPLE and LOG_MEL can do one of several parts of a sample. */
typedef struct {
  int kind;
  Header header;
  const char* entries;
  i64 entry_bytes;
} Stage;

typedef struct {
  i64 (*scratch_for)(const Stage* stage, const void* entry);
  void (*run)(const Stage* stage, const void* entry, i64 part, i64 parts, float* scratch);
} AudioKernels;

extern const AudioKernels portable_audio;
const AudioKernels* widest_audio(void);

/* stages.c. The gather that is `pending` comes first. It returns 0 if memory ran out. */
typedef struct {
  const Stage* stages;
  i64 count, samples;
  const Gather* pending;
  const AudioKernels* audio;
} Stages;

int run_stages(const Stages* all, i64 bytes, int threads);

/* launch.c. A launch returns CUDA's status, or TOO_LARGE for a sample that the gather cannot count through. */
enum Reach { ON_DEVICE, PINNED, STAGED };
enum { TOO_LARGE = -1 };

typedef struct {
  const char* reach;      /* For each job. */
  const Inputs* inputs;   /* With the addresses that the device uses, and none for values that it cannot read. */
  const Inputs* uploaded; /* The address of a copy of that on the device, if stores are joined. */
  char* staged;           /* Where the staging buffer will be on the device. */
} DeviceInputs;

i64 stage(const Batch* batch, const Job* jobs, i64 job_count, const DeviceInputs* device, char* buffer, int threads);
int launch_gather(const Kernel* kernel, void* stream, const Batch* batch, const Job* jobs, char* const* outs,
                  i64 job_count, const DeviceInputs* device);
/* Entries that do not fit the arguments are copied to `uploaded`, on the device. `blocks` is for each sample. */
int launch_stage(const Kernel* kernel, void* stream, const Stage* stage, i64 samples, i64 blocks, char* uploaded);

/* threads.c. It returns how many threads ran. */
typedef void Work(const void* context, i64 slice, i64 slices);
void find_threads(void);
int run_in_slices(Work* work, const void* context, i64 bytes, int threads);

#endif
