// The CUDA gather: one launch writes all of a batch's outputs, padding included.
//
// A block takes one job, finds one sample's window from the offsets on the device, and walks over the tiles of its
// rectangle. Neighbouring threads take neighbouring units, and each issues all its loads of a tile before it stores.
#include "launch.h"

template <typename T>
SHARED void store(T* at, T value) {
  __builtin_assume(__isGlobal(at));
  *at = value;
}

template <typename T>
SHARED T* load_pointer(T* const* at) {
  return (T*)__ldg((const u64*)at);
}

SHARED Sample sample_of(const GatherArgs& args, const DeviceJob& job, u32 b) {
  if (job.staged) {
    const Sample* s = job.staged + args.first + b;
    return {load_pointer(&s->src), __ldg(&s->length), __ldg(&s->extent), __ldg(&s->lead),
            __ldg(&s->rows), __ldg(&s->top), __ldg(&s->position)};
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
  const i64 span = least(leader ? __ldg(leader + index + 1) - __ldg(leader + index) : w.extent, job.crop) * job.rate;
  w.skip = job.skips ? args.words[job.skips + b] : 0;
  place_window(&w, span, job.left, job.width, job.height);
  const u64 src = (u64)values + (w.start * job.unit + w.skip) * job.inner * job.src_size;
  return {(const char*)src, w.length, w.extent, w.lead, w.rows, w.top, job.positions ? args.words[job.positions + b] : 0};
}

// A sheet in units: `rows` by `length` of them are real, from line `top` and column `lead`.
struct Sheet {
  const char* src;
  char* dst;
  i64 src_stride;
  u32 top, rows, lead, length, written_columns;
};

template <typename To, typename From, int OP>
SHARED To converted(From value) {
  if constexpr (OP == COPY) return value;
  else return (To)widen(value, OP, sizeof(From));
}

// The unit at a line and column, as it is stored. Padding is not loaded, and is told by `real`.
template <typename From, int OP>
SHARED From fetch(const Sheet& s, u32 line, u32 column, bool& real) {
  const u32 row = line - s.top, step = column - s.lead;  // Those before the real ones wrap round, and look huge.
  real = row < s.rows && step < s.length;
  if constexpr (OP == MASK) return 1;
  else return real ? __ldg((const From*)s.src + row * s.src_stride + step) : From{};
}

SHARED void advance(const DeviceJob& job, u32& line, u32& column) {
  column += job.columns_ahead, line += job.lines_ahead;
  if (column >= job.columns) column -= job.columns, line++;
}

template <typename From, typename To, int OP>
SHARED void copy_tile(const DeviceJob& job, const Sheet& s, u32 tile) {
  constexpr int COUNT = sizeof(To) == 16 ? LOADS / 2 : LOADS;
  const u32 first = tile * (GATHER_THREADS * COUNT) + threadIdx.x, first_line = first / job.columns;
  From units[COUNT];
  bool real[COUNT];
  u32 line = first_line, column = first - line * job.columns;
#pragma unroll
  for (int k = 0; k < COUNT; k++, advance(job, line, column)) units[k] = fetch<From, OP>(s, line, column, real[k]);
  To pad;
  memcpy(&pad, job.pad, sizeof pad);
  line = first_line, column = first - line * job.columns;
#pragma unroll
  for (int k = 0; k < COUNT; k++, advance(job, line, column))
    if (line < job.lines && column < s.written_columns)
      store((To*)s.dst + line * job.line_stride + column, real[k] ? converted<To, From, OP>(units[k]) : pad);
}

// A square goes through shared memory, so that both its loads and its stores run along the memory.
template <typename From, typename To, int OP>
SHARED void transpose_tile(const DeviceJob& job, const Sheet& s, u32 tile, u32 (*square)[SQUARE + 1]) {
  constexpr u32 DOWN = GATHER_THREADS / SQUARE;
  static_assert(DOWN * LOADS == SQUARE, "the loads of a block are one square");
  const u32 squares_down = (job.lines + SQUARE - 1) / SQUARE, x = threadIdx.x % SQUARE, y = threadIdx.x / SQUARE;
  const u32 line = tile % squares_down * SQUARE, column = tile / squares_down * SQUARE;
  From units[LOADS];
  bool real[LOADS];
#pragma unroll
  for (int k = 0; k < LOADS; k++) units[k] = fetch<From, OP>(s, line + y + k * DOWN, column + x, real[k]);
#pragma unroll
  for (int k = 0; k < LOADS; k++) square[y + k * DOWN][x] = real[k] ? converted<To, From, OP>(units[k]) : (To)job.pad[0];
  __syncthreads();
#pragma unroll
  for (int k = 0; k < LOADS; k++)
    if (const u32 step = column + y + k * DOWN; step < job.columns && line + x < job.lines)
      store((To*)s.dst + step * job.line_stride + line + x, (To)square[x][y + k * DOWN]);
  __syncthreads();
}

template <typename From, typename To, int OP>
SHARED void write_tiles(const DeviceJob& job, const Sheet& s, u32 block, u32 (*square)[SQUARE + 1]) {
  if constexpr (sizeof(To) <= 4 && OP != MASK) {
#pragma unroll 1
    for (; job.path == TRANSPOSED && block < job.tiles; block += job.blocks) transpose_tile<From, To, OP>(job, s, block, square);
  }
#pragma unroll 1
  for (; block < job.tiles; block += job.blocks) copy_tile<From, To, OP>(job, s, block);
}

SHARED constexpr int conversion(int op, int src_size, int dst_size) { return op << 10 | src_size << 5 | dst_size; }

SHARED void write_sheet(const DeviceJob& job, const Sheet& s, u32 block) {
  __shared__ u32 square[SQUARE][SQUARE + 1];  // The odd width puts a column's elements in different banks.
  using u8 = unsigned char;
  using u16 = unsigned short;
#define CASE(From, To, OP) \
  case conversion(OP, OP == MASK ? 0 : sizeof(From), sizeof(To)): return write_tiles<From, To, OP>(job, s, block, square);
#define INTEGER_CASES(From, To) CASE(From, To, SIGNED) CASE(From, To, UNSIGNED)
  switch (conversion(job.op, job.src_size, job.dst_size)) {
    CASE(u8, u8, COPY) CASE(u16, u16, COPY) CASE(u32, u32, COPY) CASE(u64, u64, COPY) CASE(ulonglong2, ulonglong2, COPY)
    CASE(u16, u32, HALF) CASE(u16, u32, BFLOAT) CASE(u8, u8, MASK)
    INTEGER_CASES(u8, u16) INTEGER_CASES(u8, u32) INTEGER_CASES(u8, u64)
    INTEGER_CASES(u16, u32) INTEGER_CASES(u16, u64) INTEGER_CASES(u32, u64)
  }
}

SHARED void write_numbers(const DeviceJob& job, const Sample& s, i64 b) {
  if (job.op == CU_SEQLENS) {
    if (b == 0) store((int*)job.dst, 0);
    store((int*)job.dst + b + 1, (int)(s.position + s.length));
  } else {
    if (job.two_axes) store((i64*)job.dst + 2 * b, (i64)((u32)s.rows / (u32)job.between));
    store((i64*)job.dst + (job.two_axes ? 2 * b + 1 : b), s.length);
  }
}

SHARED void write_sample(const DeviceJob& job, const Sample& s, i64 b, u32 block) {
  const bool by_steps = job.path == STEPS;
  const u32 lead = (u32)s.lead, length = (u32)s.length;
  const i64 stored_line = s.extent * job.inner;
  Sheet sheet;
  sheet.src = s.src;
  sheet.dst = job.dst + (job.packed ? s.position * job.inner : b * job.sample_stride) * job.dst_size;
  sheet.src_stride = by_steps ? job.inner : stored_line;
  sheet.top = by_steps ? lead : (u32)s.top;
  sheet.rows = by_steps ? length : job.two_axes ? (u32)s.rows : job.lines;
  sheet.lead = by_steps ? 0 : lead * job.inner;
  sheet.length = by_steps ? job.inner : length * job.inner;
  sheet.written_columns = job.packed ? sheet.length : job.columns;
#pragma unroll 1
  for (u32 left = job.sheets; left; left--) {
    write_sheet(job, sheet, block);
    sheet.src = (const char*)((u64)sheet.src + s.rows * stored_line * job.src_size);
    sheet.dst += job.sheet_stride * job.dst_size;
  }
}

extern "C" __global__ void __launch_bounds__(GATHER_THREADS) gpuloader_gather(const __grid_constant__ GatherArgs args) {
  u32 j = 0, block = blockIdx.x;
  while (block >= args.jobs[j].blocks) block -= args.jobs[j++].blocks;
  const DeviceJob& job = args.jobs[j];
#pragma unroll 1
  for (u32 b = blockIdx.y; b < args.count; b += gridDim.y) {
    const Sample s = sample_of(args, job, b);
    if (job.path != NUMBERS) write_sample(job, s, args.first + b, block);
    else if (threadIdx.x == 0) write_numbers(job, s, args.first + b);
  }
}
