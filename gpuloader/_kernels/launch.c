/* The host's side of the CUDA kernels: staging, filling in their arguments, and the launch. */
#include "host.h"
#include "launch.h"

enum {
  FULL_GRID = 1024,    /* Blocks whose loads keep the largest GPUs' memory busy. A job takes as many if it can. */
  TILES_PER_BLOCK = 4, /* Beyond that, a block takes this many, to spread the cost of finding its sample. */
  PINNED_GRID = 64,    /* Enough to keep the bus busy. More would hold the GPU while they wait for it. */
  JOB_WORDS = sizeof(DeviceJob) / 8,
  STAGED_ALIGNMENT = 16,
  UPLOAD_BYTES = 64 << 10, /* The driver takes so much pageable memory at once, and the host does not wait. */
};

typedef char arguments_fit[sizeof(GatherArgs) == ARGUMENT_BYTES && sizeof(StageArgs) == ARGUMENT_BYTES ? 1 : -1];

typedef struct {
  char* to;
  const char* from;
  i64 bytes;
} Upload;

/* The calling thread may have another GPU's context, or none at all. */
static int launch(const Kernel* k, void* stream, i64 x, i64 y, u32 threads, void* args, Upload first) {
  void* usual;
  int status = k->get_context(&usual);
  if (status || (usual != k->context && (status = k->set_context(k->context)))) return status;
  for (i64 at = 0; at < first.bytes && !status; at += UPLOAD_BYTES)
    status =
        k->upload((uintptr_t)(first.to + at), first.from + at, (size_t)least(first.bytes - at, UPLOAD_BYTES), stream);
  if (!status) status = k->launch(k->kernel, (u32)x, (u32)y, 1, threads, 1, 1, 0, stream, &args, NULL);
  if (usual != k->context) k->set_context(usual);
  return status;
}

/* ---- Staging ----
 * The buffer holds a `Sample` for each staged job and sample, and then the real steps that the device cannot reach.
 * So neither padding nor widened values cross the bus. */

typedef struct {
  const Batch* batch;
  const Job* jobs;
  i64 job_count;
  const DeviceInputs* device;
  char* buffer;
} Staging;

static const char* reachable_values(const Staging* staging, const Job* job, i64 b) {
  return sources_of(staging->device->inputs, job->column)[staging->batch->windows[b].part].values;
}

static void copy_samples(const void* context, i64 slice, i64 slices) {
  const Staging* staging = context;
  const i64 count = staging->batch->count;
  const Sample* staged = (const Sample*)staging->buffer;
  for (i64 j = 0; j < staging->job_count; j++) {
    const Job* job = staging->jobs + j;
    if (staging->device->reach[j] != STAGED) continue;
    for (i64 b = count * slice / slices; job->op < MASK && b < count * (slice + 1) / slices; b++) {
      const Sample s = sample_of(staging->batch, job, b);
      const i64 step = job->inner * job->src_size, lines = job->planes * s.rows, bytes = s.length * step;
      if (!(lines && bytes) || reachable_values(staging, job, b)) continue;
      char* dst = staging->buffer + ((uintptr_t)staged[b].src - (uintptr_t)staging->device->staged);
      if (s.length == s.extent) memcpy(dst, s.src, (size_t)(lines * bytes));
      else
        for (i64 line = 0; line < lines; line++)
          memcpy(dst + line * bytes, s.src + line * s.extent * step, (size_t)bytes);
    }
    staged += count;
  }
}

/* Fills `buffer`, unless it is null, and returns the bytes that it needs. */
i64 stage(const Batch* batch, const Job* jobs, i64 job_count, const DeviceInputs* device, char* buffer, int threads) {
  const Staging staging = {batch, jobs, job_count, device, buffer};
  i64 bytes = 0, samples = 0;
  for (i64 j = 0; j < job_count; j++) bytes += device->reach[j] == STAGED ? batch->count * (i64)sizeof(Sample) : 0;
  for (i64 j = 0; j < job_count; j++) {
    const Job* job = jobs + j;
    for (i64 b = 0; device->reach[j] == STAGED && b < batch->count; b++, samples++) {
      Sample s = sample_of(batch, job, b);
      if (job->op < MASK && !reachable_values(&staging, job, b)) {
        bytes = divided_up(bytes, STAGED_ALIGNMENT) * STAGED_ALIGNMENT;
        s.src = (const char*)((uintptr_t)device->staged + (uintptr_t)bytes), s.extent = s.length;
        bytes += job->planes * s.rows * s.length * job->inner * job->src_size;
      }
      if (buffer) ((Sample*)buffer)[samples] = s;
    }
  }
  if (buffer) run_in_slices(copy_samples, &staging, bytes, threads);
  return bytes;
}

/* ---- The gather ---- */

/* The bytes that one load of a copy may take: as many as every step and address is a multiple of, up to 16. */
static i64 widest_unit(const Batch* batch, const Job* job, const Source* sources, const char* dst) {
  uintptr_t bits = 16 | (uintptr_t)(job->inner * job->dst_size) | (uintptr_t)dst;
  for (i64 b = 0; b < (batch->inputs->parts > 1 ? batch->count : 1); b++)
    bits |= (uintptr_t)sources[batch->windows[b].part].values;
  return (i64)(bits & (0 - bits));
}

static void describe_source(DeviceJob* d, const Batch* batch, const Job* job, const DeviceInputs* device) {
  const Ragged* sequence = batch->sequences + job->sequence;
  const i64 leader = batch->sequences[sequence->leader].column, parts = batch->inputs->parts;
  const Source* source = sources_of(device->inputs, job->column);
  d->values = source->values, d->offsets = source->offsets, d->sizes = source->sizes;
  if (sequence->leader != job->sequence) d->leader_offsets = sources_of(device->inputs, leader)->offsets;
  if (parts > 1) {
    const Source* uploaded = (const Source*)(device->uploaded->firsts + parts);
    d->parts = uploaded + job->column * parts;
    if (sequence->leader != job->sequence) d->leader_parts = uploaded + leader * parts;
  }
  d->unit = job->unit, d->rate = sequence->rate, d->between = sequence->between,
  d->left = sequence->left && job->layout != PACKED;
  d->crop = batch->sizes[sequence->leader].crop ? batch->sizes[sequence->leader].crop : INT64_MAX;
}

/* Returns 0 if a sheet is too large to count through in 32 bits. `d->tiles` stays 0 if there is nothing to write. */
static int describe_output(DeviceJob* d, const Batch* batch, const Job* job, const Source* sources) {
  const Size* size = batch->sizes + job->sequence;
  const i64 unit = job->op == COPY ? widest_unit(batch, job, sources, d->dst) : job->dst_size;
  const i64 inner = job->inner * job->dst_size / unit, height = height_of(batch, job->sequence);
  i64 sheets = 1, lines = job->planes, columns = size->width * inner;
  memcpy(d->pad, job->pad, sizeof d->pad);
  d->op = (unsigned char)job->op, d->dst_size = (unsigned char)unit;
  d->src_size = (unsigned char)(job->op == COPY ? unit : job->src_size);
  d->layout = (unsigned char)job->layout, d->two_axes = sources_of(batch->inputs, job->column)->sizes != NULL;
  d->width = (u32)size->width, d->height = (u32)height, d->inner = (u32)inner;
  i64 widest = size->width; /* Of what one sample writes. */
  if (job->layout == ROWS) {
    const Window* w = windows_of(batch, job->sequence);
    for (i64 b = widest = 0; b < batch->count; b++) widest = w[b].span > widest ? w[b].span : widest;
  }
  if (job->op >= LENGTHS) {
    d->path = job->op >= POSITIONS || job->layout == ROWS ? BOUNDARIES : NUMBERS, d->bounds = (u32)size->bounds;
    d->tiles = job->op >= POSITIONS ? (u32)divided_up(widest, GATHER_THREADS * LOADS) : 1;
    return size->width <= INT32_MAX && height <= INT32_MAX;
  }
  if (job->layout != TIME_MAJOR) {
    if (d->two_axes) sheets = job->planes, lines = height;
    d->path = LINES, d->line_stride = job->layout == PACKED ? size->total * inner : columns;
    d->sheet_stride = lines * columns, d->sample_stride = sheets * d->sheet_stride, columns = widest * inner;
  } else {
    d->path = inner == 1 && unit <= 4 && job->planes > 1 ? TRANSPOSED : STEPS;
    if (d->path == STEPS) sheets = job->planes, lines = size->width, columns = inner;
    d->sheet_stride = inner, d->sample_stride = job->planes * inner, d->line_stride = batch->count * d->sample_stride;
  }
  if (!(sheets && lines && columns)) return 1;
  if (sheets > INT32_MAX || lines > INT32_MAX / columns) return 0;
  d->sheets = (u32)sheets, d->lines = (u32)lines, d->columns = (u32)columns;
  const i64 loads = unit == 16 ? LOADS / 2 : LOADS;
  d->goes_down = d->path == TRANSPOSED || lines >= loads;
  while (1 << d->lanes_log2 < (d->path == TRANSPOSED ? SQUARE : least(columns, GATHER_THREADS))) d->lanes_log2++;
  d->tiles_across = (u32)divided_up(columns, d->goes_down ? 1 << d->lanes_log2 : GATHER_THREADS * loads);
  d->tiles = d->tiles_across * (u32)divided_up(lines, d->goes_down ? (GATHER_THREADS >> d->lanes_log2) * loads : 1);
  return 1;
}

/* Up to MOST_JOBS jobs that are waiting to be launched together. */
typedef struct {
  GatherArgs args;
  const Window *windows[MOST_JOBS], *leaders[MOST_JOBS];
  i64 count;
  int is_pinned;
} Group;

static int launch_group(const Kernel* kernel, void* stream, const Batch* batch, Group* group) {
  GatherArgs* args = &group->args;
  DeviceJob *const jobs = args->jobs, *const end = jobs + group->count;
  const int joined = batch->inputs->parts > 1;
  i64 sample_bytes = joined ? 8 : 4;
  DeviceJob* lender[MOST_JOBS]; /* The jobs of one sequence share its places. */
  for (i64 j = 0; j < group->count; j++) {
    i64 k = 0;
    while (k < j && !(jobs[k].places && group->windows[k] == group->windows[j])) k++;
    lender[j] = jobs + k;
    sample_bytes += jobs[j].skips ? (jobs[j].crop == GIVEN_PIECES ? 16 : 8) : 0;
    sample_bytes += (jobs[j].positions ? 8 : 0) + (jobs[j].places && k == j ? 4 * PLACE_HALVES : 0);
  }
  const i64 room = ((i64)sizeof args->words - group->count * (i64)sizeof(DeviceJob) - 8) / sample_bytes;

  for (i64 first = 0; group->count && first < batch->count; first += room) {
    const i64 count = least(room, batch->count - first),
              samples_at_once = group->is_pinned ? least(count, PINNED_GRID / 4) : count;
    i64 next = group->count * JOB_WORDS, blocks = 0;
    for (DeviceJob* d = jobs; d < end; d++) {
      const Window* w = group->windows[d - jobs] + first;
      if (d->skips) d->skips = (unsigned short)next;
      for (i64 b = 0; d->skips && b < count; b++) args->words[next++] = w[b].skip;
      for (i64 b = 0; d->skips && d->crop == GIVEN_PIECES && b < count; b++)
        args->words[next++] = group->leaders[d - jobs][first + b].length;
      if (d->positions) d->positions = (unsigned short)next;
      for (i64 b = 0; d->positions && b < count; b++) args->words[next++] = w[b].position;
      if (d->places) d->places = lender[d - jobs] == d ? (unsigned short)next : lender[d - jobs]->places;
      for (i64 b = 0; d->places && lender[d - jobs] == d && b < count; b++, next += PLACE_HALVES / 2) {
        u32* at = args->halves + 2 * next;
        at[PLACE] = (u32)w[b].place, at[SPAN] = (u32)w[b].span, at[SEGMENT] = (u32)w[b].segment,
        at[SLOT] = (u32)w[b].slot;
      }
      const i64 wanted = group->is_pinned ? PINNED_GRID / samples_at_once
                                          : clamp(FULL_GRID / count, divided_up(d->tiles, TILES_PER_BLOCK), INT32_MAX);
      blocks += d->blocks = (u32)least(d->tiles, wanted);
    }
    args->first = (u32)first, args->count = (u32)count, args->last = (u32)batch->count - 1;
    args->indices = (u32)(2 * next), args->parts = args->indices + args->count;
    for (i64 b = 0; b < count; b++) {
      args->halves[args->indices + b] = (u32)batch->windows[first + b].start;
      if (joined) args->halves[args->parts + b] = (u32)batch->windows[first + b].part;
    }
    const int status = launch(kernel, stream, blocks, samples_at_once, GATHER_THREADS, args, (Upload){0});
    if (status) return status;
  }
  group->count = 0;
  return 0;
}

int launch_gather(const Kernel* kernel, void* stream, const Batch* batch, const Job* jobs, char* const* outs,
                  i64 job_count, const DeviceInputs* device) {
  Group groups[2]; /* For the jobs that read the device's memory, and for those that read the host's. */
  i64 staged = 0;
  int status = 0;
  if (!batch->count) return 0;
  for (i64 b = 0; b < batch->count; b++)
    if (batch->windows[b].start > UINT32_MAX) return TOO_LARGE;
  groups[0].count = groups[1].count = 0, groups[0].is_pinned = 0, groups[1].is_pinned = 1;
  for (i64 j = 0; j < job_count && !status; j++) {
    const Job* job = jobs + j;
    Group* group = groups + (device->reach[j] == PINNED);
    DeviceJob d = {.dst = outs[j]};
    describe_source(&d, batch, job, device);
    if (!describe_output(&d, batch, job, sources_of(device->inputs, job->column))) return TOO_LARGE;
    /* Which columns it needs. launch_group says where they are. */
    if (device->reach[j] == STAGED) d.staged = (const Sample*)device->staged + batch->count * staged++;
    else d.skips = d.crop != INT64_MAX, d.positions = job->layout == PACKED, d.places = job->layout == ROWS;
    if (!d.tiles) continue;
    group->args.jobs[group->count] = d;
    group->leaders[group->count] = windows_of(batch, batch->sequences[job->sequence].leader);
    group->windows[group->count++] = windows_of(batch, job->sequence);
    if (group->count == MOST_JOBS) status = launch_group(kernel, stream, batch, group);
  }
  for (Group* group = groups; group < groups + 2 && !status; group++)
    status = launch_group(kernel, stream, batch, group);
  return status;
}

/* ---- The transforms ---- */

int launch_stage(const Kernel* kernel, void* stream, const Stage* stage, i64 samples, i64 blocks, char* uploaded) {
  const i64 bytes = samples * stage->entry_bytes;
  StageArgs args;
  args.header = stage->header, args.uploaded = uploaded;
  args.blocks = (u32)blocks, args.entry_bytes = (u32)stage->entry_bytes;
  if (!uploaded) memcpy(args.entries, stage->entries, (size_t)bytes);
  const Upload entries = {uploaded, stage->entries, uploaded ? bytes : 0};
  return launch(kernel, stream, samples * blocks, 1, STAGE_THREADS, &args, entries);
}
