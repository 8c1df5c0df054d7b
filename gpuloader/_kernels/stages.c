/* Running a batch's stages on the host. A sample goes through all of them while it is in the cache. */
#include <stdlib.h>

#include "host.h"

enum { SCRATCH_ALIGNMENT = 64 };

typedef struct {
  const Stages* all;
  const Stage* only;    /* Set while the threads share one stage's samples. */
  const Job* unwritten; /* Set if the first stage does this job of the gather, straight from the column. */
  i64 scratch_bytes;
  volatile int* out_of_memory;
  Gather rest; /* The other jobs. */
} Pass;

/* The job that would write the plain copy which the first stage, of FEATURES, then overwrites. */
static const Job* job_of_first_stage(const Stages* all) {
  const Features* t = &all->stages->header.features;
  for (i64 j = 0; all->stages->kind == FEATURES && j < all->pending->job_count; j++) {
    const Job* job = all->pending->jobs + j;
    const int is_alike = job->planes == t->planes && job->inner == t->inner && job->inner == t->step_stride;
    if (all->pending->outs[j] == (char*)t->values && job->op == COPY && job->layout == BATCH_FIRST && is_alike)
      return job;
  }
  return NULL;
}

static void run_stage(const Pass* pass, const Stage* stage, i64 b, i64 part, i64 parts, float* scratch) {
  const char* entry = stage->entries + b * stage->entry_bytes;
  if (pass->unwritten && stage == pass->all->stages) {
    const Batch* batch = pass->all->pending->batch;
    const Sample s = sample_of(batch, pass->unwritten, b);
    const i64 after = batch->sizes[pass->unwritten->sequence].width - s.lead - s.length;
    Unwritten from = {(const float*)s.src, s.extent * pass->unwritten->inner, s.lead, after, 0};
    memcpy(&from.pad, pass->unwritten->pad, sizeof from.pad);
    transform_features(&stage->header.features, (const Utterance*)entry, &from);
  } else if (stage->kind == FEATURES) {
    transform_features(&stage->header.features, (const Utterance*)entry, NULL);
  } else {
    pass->all->audio->run(stage, entry, part, parts, scratch);
  }
}

static void run_slice(const void* context, i64 slice, i64 slices) {
  const Pass* pass = context;
  const Stages* all = pass->all;
  const i64 first = all->samples * slice / slices, end = all->samples * (slice + 1) / slices;
  char* memory = malloc((size_t)pass->scratch_bytes + SCRATCH_ALIGNMENT);
  if (!memory) {
    *pass->out_of_memory = 1;
    return;
  }
  float* scratch = (float*)(memory + (0 - (uintptr_t)memory) % SCRATCH_ALIGNMENT);
  if (pass->only && (pass->only->kind == RESAMPLE || pass->only->kind == LOG_MEL)) {
    for (i64 b = 0; b < all->samples; b++) run_stage(pass, pass->only, b, slice, slices, scratch);
  } else if (pass->only) {
    for (i64 b = first; b < end; b++) run_stage(pass, pass->only, b, 0, 1, scratch);
  } else {
    for (i64 b = first; b < end; b++) {
      gather_slice(&pass->rest, b, all->samples);
      for (i64 s = 0; s < all->count; s++) run_stage(pass, all->stages + s, b, 0, 1, scratch);
    }
  }
  free(memory);
}

int run_stages(const Stages* all, i64 bytes, int threads) {
  volatile int out_of_memory = 0;
  Pass pass = {all, NULL, job_of_first_stage(all), 0, &out_of_memory, *all->pending};
  pass.rest.skipped = pass.unwritten;
  for (const Stage* stage = all->stages; stage < all->stages + all->count; stage++) {
    for (i64 b = 0; stage->kind != FEATURES && b < all->samples; b++) {
      const i64 needed = all->audio->scratch_for(stage, stage->entries + b * stage->entry_bytes) * (i64)sizeof(float);
      pass.scratch_bytes = needed > pass.scratch_bytes ? needed : pass.scratch_bytes;
    }
  }
  const i64 gathered = all->pending->job_count ? gathered_bytes(all->pending) : 0;
  if (all->samples >= (threads > 1 ? 2 * threads : 1)) {
    run_in_slices(run_slice, &pass, bytes + gathered, threads);
  } else { /* Whole samples would leave threads idle. */
    run_in_slices(gather_slice, &pass.rest, gathered, threads);
    for (pass.only = all->stages; pass.only < all->stages + all->count && !out_of_memory; pass.only++)
      run_in_slices(run_slice, &pass, bytes / all->count, threads);
  }
  return !out_of_memory;
}
