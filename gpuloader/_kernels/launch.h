/* The CUDA kernels' arguments, which launch.c fills in. A usual batch travels in them, so it costs no copy. */
#ifndef GPULOADER_LAUNCH_H
#define GPULOADER_LAUNCH_H

#include "stage.h"

enum {
  ARGUMENT_BYTES = 4096,
  MOST_JOBS = 12, /* To a launch, which leaves the rest of its arguments to the samples. */
  GATHER_THREADS = 128,
  LOADS = 8,   /* That each thread has in flight. Of 16-byte units it has half as many. */
  SQUARE = 32, /* The side of a tile that is transposed. */
  STAGE_THREADS = 256,
};

/* How a sample lies in the output. In each case it is `sheets` rectangles of `lines` by `columns` units. */
enum Path {
  LINES,      /* A line is a run of steps. */
  STEPS,      /* Time-major: a line is one step of one plane. */
  TRANSPOSED, /* Time-major with one element to a step: read as LINES, and written with the axes swapped. */
  NUMBERS,    /* Lengths, or a packed field's cu_seqlens. */
  BOUNDARIES, /* Positions, segments, or the cu_seqlens of rows. */
};

/* A `Job` for one batch. A unit is what one load and one store move: an element, or several if they are aligned. */
typedef struct {
  u64 pad[2];
  char* dst;
  const Sample* staged; /* Set if the host has worked the samples out. Otherwise they follow from the rest: */
  const char* values;
  const i64 *offsets, *sizes, *leader_offsets;
  const Source *parts, *leader_parts; /* In their place, for joined stores. */
  i64 unit, rate, crop, between;
  i64 sample_stride, sheet_stride, line_stride; /* Of `dst`, in units. */
  u32 width, height, inner, sheets, lines, columns;
  u32 tiles, tiles_across;                 /* Of a sheet. */
  u32 bounds;                              /* The size of the cu_seqlens of rows. */
  u32 blocks;                              /* To a sample. */
  unsigned short skips, positions, places; /* Where these begin in `words`, or 0. Pieces' lengths follow the skips. */
  unsigned char op, path, src_size, dst_size, left, layout, two_axes;
  unsigned char goes_down, lanes_log2; /* Whether a thread keeps to one column, and then how many go side by side. */
} DeviceJob;

enum Place { PLACE, SPAN, SEGMENT, SLOT, PLACE_HALVES }; /* What the arguments hold of each sample in rows. */

typedef struct {
  u32 first, count;   /* The samples of this launch. A batch that does not fit takes several. */
  u32 indices, parts; /* Where these begin in `halves`. */
  u32 last, unused;   /* The batch's last sample. */
  union {             /* The jobs, and straight after the last of them, the numbers for each sample. */
    DeviceJob jobs[MOST_JOBS];
    i64 words[ARGUMENT_BYTES / 8 - 3];
    u32 halves[ARGUMENT_BYTES / 4 - 6];
  };
} GatherArgs;

/* Each sample has `blocks` blocks in a row. */
typedef struct {
  Header header;
  const char* uploaded; /* Set if the entries do not fit here. */
  u32 blocks, entry_bytes;
  i64 entries[(ARGUMENT_BYTES - sizeof(Header)) / 8 - 2];
} StageArgs;

#endif
