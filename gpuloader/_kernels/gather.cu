// The CUDA gather: one launch writes all of a batch's outputs, padding included.
//
// A block takes one job, finds one sample's window from the offsets on the device, and walks over the tiles of its
// rectangle. Neighbouring threads take neighbouring units, and each issues all its loads of a tile before it stores.
#include "launch.h"

// Asking for this many blocks to a multiprocessor keeps the compiler to few registers. Older GPUs hold no more than 8.
#if __CUDA_ARCH__ >= 800
#define RESIDENT_BLOCKS 10
#else
#define RESIDENT_BLOCKS 8
#endif

template <typename T>
SHARED T* load_pointer(T* const* at) {
  return (T*)__ldg((const u64*)at);
}

SHARED Sample sample_of(const GatherArgs& args, const DeviceJob& job, u32 b) {
  if (job.staged) {
    const Sample* s = job.staged + args.first + b;
    return {load_pointer(&s->src), __ldg(&s->length),   __ldg(&s->extent), __ldg(&s->lead),    __ldg(&s->rows),
            __ldg(&s->top),        __ldg(&s->position), __ldg(&s->span),   __ldg(&s->segment), __ldg(&s->slot)};
  }
  const char* values = job.values;
  const i64 *offsets = job.offsets, *sizes = job.sizes, *leader = job.leader_offsets;
  if (job.parts) {
    const u32 part = args.halves[args.parts + b];
    values = load_pointer(&job.parts[part].values);
    offsets = load_pointer(&job.parts[part].offsets), sizes = load_pointer(&job.parts[part].sizes);
    if (job.leader_parts) leader = load_pointer(&job.leader_parts[part].offsets);
  }
  const i64 index = args.halves[args.indices + b];
  Window w;
  find_window(&w, offsets, sizes, index, job.between);
  const i64 most = job.crop == GIVEN_PIECES ? args.words[job.skips + args.count + b] : job.crop;
  const i64 span = least(leader ? __ldg(leader + index + 1) - __ldg(leader + index) : w.extent, most) * job.rate;
  w.skip = job.skips ? args.words[job.skips + b] : 0;
  place_window(&w, span, job.left, job.width, job.height);
  const u64 src = (u64)values + (w.start * job.unit + w.skip) * job.inner * job.src_size;
  const i64 position = job.positions ? args.words[job.positions + b] : 0;
  Sample s = {(const char*)src, w.length, w.extent, w.lead, w.rows, w.top, position, w.length, 0, 0};
  if (job.places) {
    const u32 at = 2 * job.places + PLACE_HALVES * b;
    s.position = args.halves[at + PLACE], s.span = args.halves[at + SPAN];
    s.segment = args.halves[at + SEGMENT], s.slot = args.halves[at + SLOT];
  }
  return s;
}

// A sheet in units: `rows` by `length` of them are real, from line `top` and column `lead`.
struct Sheet {
  const char* src;
  char* dst;
  i64 src_stride, src_sheet_stride;
  u32 top, rows, lead, length, written_columns;
};

template <typename To, typename From, int OP>
SHARED To widened(const DeviceJob& job, From value) {
  if constexpr (OP == SIGNED) return (To)(job.op == SIGNED ? widen(value, SIGNED, sizeof(From)) : value);
  else return (To)widen(value, OP, sizeof(From));
}

// A thread's units in one tile. They are evenly spaced down one column or along one line, so from each to the next only
// one coordinate changes, and only that one is checked.
struct Walk {
  u32 line, column;  // Of the first.
  u32 ahead;         // To the next, in lines or in columns.
};

SHARED Walk walk_of(const DeviceJob& job, u32 tile, int count) {
  const u32 down = tile / job.tiles_across, across = tile - down * job.tiles_across;
  if (!job.goes_down) return {down, across * (GATHER_THREADS * count) + threadIdx.x, GATHER_THREADS};
  const u32 ahead = GATHER_THREADS >> job.lanes_log2, lane = threadIdx.x & ((1 << job.lanes_log2) - 1);
  return {down * ahead * count + (threadIdx.x >> job.lanes_log2), (across << job.lanes_log2) + lane, ahead};
}

// Fills `units` with what is to be stored. All the loads are issued before any is used.
template <typename From, typename To, int OP, int COUNT>
SHARED void fetch(const DeviceJob& job, const Sheet& s, const Walk& w, To (&units)[COUNT]) {
  const u32 row = w.line - s.top, step = w.column - s.lead;  // Those before the real ones wrap round, and look huge.
  const u32 first = job.goes_down ? row : step;
  const u32 real = job.goes_down ? (step < s.length ? s.rows : 0) : (row < s.rows ? s.length : 0);
  const i64 stride = (job.goes_down ? s.src_stride : 1) * w.ahead * (i64)sizeof(From);
  u64 src = (u64)s.src + ((int)row * s.src_stride + (int)step) * (i64)sizeof(From);
  To pad;
  memcpy(&pad, job.pad, sizeof pad);
  From loaded[COUNT];
#pragma unroll
  for (int k = 0; k < COUNT; k++, src += stride) {
    if constexpr (OP == COPY) loaded[k] = pad;
    else loaded[k] = 1;
    if (OP != MASK && first + k * w.ahead < real) loaded[k] = __ldg((const From*)src);
  }
#pragma unroll
  for (int k = 0; k < COUNT; k++) {
    if constexpr (OP == COPY) units[k] = loaded[k];
    else units[k] = first + k * w.ahead < real ? widened<To, From, OP>(job, loaded[k]) : pad;
  }
}

// Stores `units` from `dst` on, `stride` bytes apart, while their coordinate is below `end`.
template <typename To, int COUNT>
SHARED void put(const To (&units)[COUNT], u64 dst, i64 stride, u32 first, u32 ahead, u32 end) {
#pragma unroll
  for (int k = 0; k < COUNT; k++, dst += stride)
    if (first + k * ahead < end) __stwb((To*)dst, units[k]);
}

template <typename From, typename To, int OP>
SHARED void copy_tile(const DeviceJob& job, const Sheet& s, u32 tile) {
  To units[sizeof(To) == 16 ? LOADS / 2 : LOADS];
  const Walk w = walk_of(job, tile, sizeof units / sizeof(To));
  fetch<From, To, OP>(job, s, w, units);
  const u32 end = !job.goes_down ? s.written_columns : w.column < s.written_columns ? job.lines : 0;
  const i64 stride = (job.goes_down ? job.line_stride : 1) * w.ahead * (i64)sizeof(To);
  put(units, (u64)s.dst + (w.line * job.line_stride + w.column) * sizeof(To), stride, job.goes_down ? w.line : w.column,
      w.ahead, end);
}

// A square goes through shared memory, so that both its loads and its stores run along the memory.
template <typename From, typename To, int OP>
SHARED void transpose_tile(const DeviceJob& job, const Sheet& s, u32 tile, u32 (*square)[SQUARE + 1]) {
  constexpr u32 AHEAD = GATHER_THREADS / SQUARE;
  static_assert(AHEAD * LOADS == SQUARE, "the loads of a block are one square");
  const u32 x = threadIdx.x % SQUARE, y = threadIdx.x / SQUARE;
  const Walk w = walk_of(job, tile, LOADS);
  To units[LOADS];
  fetch<From, To, OP>(job, s, w, units);
#pragma unroll
  for (int k = 0; k < LOADS; k++) square[y + k * AHEAD][x] = units[k];
  __syncthreads();
#pragma unroll
  for (int k = 0; k < LOADS; k++) units[k] = (To)square[x][y + k * AHEAD];
  __syncthreads();
  const u32 line = w.line - y + x, step = w.column - x + y;
  put(units, (u64)s.dst + (step * job.line_stride + line) * sizeof(To), job.line_stride * AHEAD * (i64)sizeof(To), step,
      AHEAD, line < job.lines ? job.columns : 0);
}

template <typename From, typename To, int OP>
SHARED void write_sheets(const DeviceJob& job, Sheet s, u32 block, u32 (*square)[SQUARE + 1]) {
  if constexpr (sizeof(To) <= 4 && OP != MASK) {
#pragma unroll 1
    for (; job.path == TRANSPOSED && block < job.tiles; block += job.blocks)
      transpose_tile<From, To, OP>(job, s, block, square);
  }
#pragma unroll 1
  for (u32 left = job.sheets; left; left--) {
#pragma unroll 1
    for (u32 tile = block; tile < job.tiles; tile += job.blocks) copy_tile<From, To, OP>(job, s, tile);
    s.src = (const char*)((u64)s.src + s.src_sheet_stride * sizeof(From)), s.dst += job.sheet_stride * sizeof(To);
  }
}

SHARED constexpr int conversion(int op, int src_size, int dst_size) { return op << 10 | src_size << 5 | dst_size; }

// Each conversion has loops of its own, with the sizes of its loads and stores fixed. Integers of both signs share one.
SHARED void dispatch(const DeviceJob& job, const Sheet& s, u32 block) {
  __shared__ u32 square[SQUARE][SQUARE + 1];  // The odd width puts a column's elements in different banks.
  using u8 = unsigned char;
  using u16 = unsigned short;
#define CASE(From, To, OP) \
  case conversion(OP, OP == MASK ? 0 : sizeof(From), sizeof(To)): return write_sheets<From, To, OP>(job, s, block, square);
  switch (conversion(job.op == UNSIGNED ? (int)SIGNED : job.op, job.src_size, job.dst_size)) {
    CASE(u8, u8, COPY)
    CASE(u16, u16, COPY)
    CASE(u32, u32, COPY)
    CASE(u64, u64, COPY)
    CASE(ulonglong2, ulonglong2, COPY)
    CASE(u16, u32, HALF)
    CASE(u16, u32, BFLOAT)
    CASE(u16, u32, PCM)
    CASE(u8, u8, MASK)
    CASE(u8, u16, SIGNED)
    CASE(u8, u32, SIGNED)
    CASE(u8, u64, SIGNED)
    CASE(u16, u32, SIGNED)
    CASE(u16, u64, SIGNED)
    CASE(u32, u64, SIGNED)
  }
}

SHARED void write_numbers(const DeviceJob& job, const Sample& s, i64 b) {
  if (job.op == CU_SEQLENS) {
    if (b == 0) __stwb((int*)job.dst, 0);
    __stwb((int*)job.dst + b + 1, (int)(s.position + s.length));
  } else {
    if (job.two_axes) __stwb((i64*)job.dst + 2 * b, (i64)((u32)s.rows / (u32)job.between));
    __stwb((i64*)job.dst + (job.two_axes ? 2 * b + 1 : b), s.length);
  }
}

// The last sample also fills cu_seqlens out to its fixed size.
SHARED void write_boundaries(const DeviceJob& job, const Sample& s, u32 b, u32 last, u32 block) {
  const bool ends = job.op == CU_SEQLENS;
  const u32 count = !ends ? (u32)s.span : b < last ? 1 + (s.span > s.length) : job.bounds - (u32)s.slot;
  if (ends && b == 0 && threadIdx.x == 0) __stwb((int*)job.dst, 0);
#pragma unroll 1
  for (u32 t = block * GATHER_THREADS + threadIdx.x; t < count; t += job.blocks * GATHER_THREADS) {
    if (ends) __stwb((int*)job.dst + s.slot + t, (int)(s.position + (t ? s.span : s.length)));
    else if (job.op == POSITIONS) __stwb((i64*)job.dst + s.position + t, position_at(&s, t));
    else __stwb((int*)job.dst + s.position + t, t < s.length ? (int)s.segment : 0);
  }
}

SHARED void write_sample(const DeviceJob& job, const Sample& s, i64 b, u32 block) {
  const bool by_steps = job.path == STEPS;
  const u32 lead = (u32)s.lead, length = (u32)s.length;
  const i64 stored_line = s.extent * job.inner;
  Sheet sheet;
  sheet.src = s.src;
  const i64 before = job.layout == ROWS ? steps_before((u32)s.position, job.width, job.lines) : s.position;
  sheet.dst = job.dst + (job.layout >= PACKED ? before * job.inner : b * job.sample_stride) * job.dst_size;
  sheet.src_stride = by_steps ? job.inner : stored_line;
  sheet.src_sheet_stride = s.rows * stored_line;
  sheet.top = by_steps ? lead : (u32)s.top;
  sheet.rows = by_steps ? length : job.two_axes ? (u32)s.rows : job.lines;
  sheet.lead = by_steps ? 0 : lead * job.inner;
  sheet.length = by_steps ? job.inner : length * job.inner;
  sheet.written_columns = job.layout >= PACKED ? (u32)s.span * job.inner : job.columns;
  dispatch(job, sheet, block);
}

extern "C" __global__ void __launch_bounds__(GATHER_THREADS, RESIDENT_BLOCKS)
    gpuloader_gather(const __grid_constant__ GatherArgs args) {
  u32 j = 0, block = blockIdx.x;
  while (block >= args.jobs[j].blocks) block -= args.jobs[j++].blocks;
#pragma unroll 1
  for (u32 b = blockIdx.y; b < args.count; b += gridDim.y) {
    // Opaque, or every conversion's constants are worked out before the loop, and fill the registers.
    asm volatile("" : "+r"(j));
    const DeviceJob& job = args.jobs[j];
    const Sample s = sample_of(args, job, b);
    if (job.path < NUMBERS) write_sample(job, s, args.first + b, block);
    else if (job.path == BOUNDARIES) write_boundaries(job, s, args.first + b, args.last, block);
    else if (threadIdx.x == 0) write_numbers(job, s, args.first + b);
  }
}
