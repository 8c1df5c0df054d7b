// The CUDA kernel: one launch writes every job of a message, padding included.
//
// The output is cut into runs that are contiguous in memory: a line, or one step of a line when the output is
// time-major. A run is cut into chunks at the output's 16-byte boundaries, and its chunks into tiles. A team of
// up to 32 lanes finds its tile once, then stores neighbouring chunks side by side. Rows of odd length leave
// source and output aligned differently; a chunk is then read as two aligned loads and shifted into place.
#include "job.h"

enum { BLOCK = 256, CHUNK = 16, CHUNKS_PER_LANE = 4, INLINE_WORDS = 510 };  // As in cuda.py.

// How one job is spread over the grid.
struct Share {
  i64 end_block, tiles, lanes_log2;
};

struct Args {
  const i64* spilled;  // The message, in device memory, if it is too long for `message`.
  i64 shares;          // Where the jobs' shares begin in the message, in words.
  i64 message[INLINE_WORDS];
};
static_assert(sizeof(Args) == 4096 && sizeof(Share) == 24, "keep in step with cuda.py");

// `size` elements at `dst`, of which [first, last) are real and begin at `src`.
struct Run {
  char* dst;
  const char *src, *readable, *readable_end;
  i64 size, first, last;
  u64 value;
  ulonglong2 pad;
  int op, src_size, dst_size;
};

template <typename T>
SHARED T load(const char* at) {
  return __ldg((const T*)at);
}

template <typename T>
SHARED void store(char* at, T value) {
  __builtin_assume(__isGlobal(at));
  *(T*)at = value;
}

SHARED u64 low_bytes(u64 bits, int size) { return bits & (~0ull >> (64 - 8 * size)); }

SHARED void write_element(const Run& run, i64 i) {
  char* dst = run.dst + i * run.dst_size;
  u64 bits = run.pad.x;  // The halves differ only for complex128, whose padding always fills whole chunks.
  if (i >= run.first && i < run.last) {
    const char* src = run.src + (i - run.first) * run.src_size;
    switch (run.src_size) {
      case 0: bits = run.value; break;
      case 1: bits = widen(load<unsigned char>(src), run.op, 1); break;
      case 2: bits = widen(load<unsigned short>(src), run.op, 2); break;
      case 4: bits = widen(load<u32>(src), run.op, 4); break;
      default: bits = load<u64>(src);
    }
  }
  switch (run.dst_size) {
    case 1: store(dst, (unsigned char)bits); break;
    case 2: store(dst, (unsigned short)bits); break;
    case 4: store(dst, (u32)bits); break;
    default: store(dst, bits);
  }
}

// Reads the 16 bytes at any address with aligned loads, unless those would reach outside the sample.
SHARED bool load_chunk(const Run& run, const char* src, ulonglong2& chunk) {
  const int skew = (int)((u64)src % CHUNK);
  const char* aligned = src - skew;
  if (aligned < run.readable || run.readable_end - aligned < (skew ? 2 * CHUNK : CHUNK)) return false;
  chunk = load<ulonglong2>(aligned);
  if (skew == 0) return true;
  const ulonglong2 next = load<ulonglong2>(aligned + CHUNK);
  const u64 a = skew & 8 ? chunk.y : chunk.x, b = skew & 8 ? next.x : chunk.y, c = skew & 8 ? next.y : next.x;
  const int shift = 8 * (skew & 7);
  chunk.x = shift ? a >> shift | b << (64 - shift) : a;
  chunk.y = shift ? b >> shift | c << (64 - shift) : b;
  return true;
}

// Widens the first elements of `narrow`, as many as fill a word.
SHARED u64 widen_word(const Run& run, u64& narrow) {
  u64 word = 0;
  for (int at = 0; at < 8; at += run.dst_size) {
    word |= low_bytes(widen(low_bytes(narrow, run.src_size), run.op, run.src_size), run.dst_size) << 8 * at;
    narrow >>= 8 * run.src_size;
  }
  return word;
}

// The chunk of real elements that begins with element `i`, if it can be had in one piece.
SHARED bool real_chunk(const Run& run, i64 i, ulonglong2& chunk) {
  if (run.op == FILL) {
    const u64 repeat = run.dst_size == 1 ? 0x0101010101010101ull : run.dst_size == 4 ? 0x100000001ull : 1;
    chunk.x = chunk.y = run.value * repeat;
    return true;
  }
  if (!load_chunk(run, run.src + (i - run.first) * run.src_size, chunk)) return false;
  if (run.op != COPY) {
    u64 narrow = chunk.x;  // Elements at least double in size, so 8 bytes of them fill the chunk.
    chunk.x = widen_word(run, narrow);
    chunk.y = widen_word(run, narrow);
  }
  return true;
}

// Elements [begin, end), which span one chunk of the output and may overhang either end of the run.
SHARED void write_chunk(const Run& run, i64 begin, i64 end) {
  ulonglong2 chunk = run.pad;
  const bool whole = begin >= run.first && end <= run.last
                         ? real_chunk(run, begin, chunk)
                         : begin >= 0 && end <= run.size && (end <= run.first || begin >= run.last);
  if (whole) return store(run.dst + begin * run.dst_size, chunk);
#pragma unroll 1
  for (i64 i = begin < 0 ? 0 : begin; i < end && i < run.size; i++) write_element(run, i);
}

// Steps [step, step + steps) of one line.
SHARED Run run_of(const i64* message, const Job& job, i64 b, i64 line, i64 step, i64 steps) {
  const Sample s = sample_of(message, &job, b);
  const Line l = line_of(&job, &s, line);
  const i64 first = l.first > step ? l.first : step, last = l.last < step + steps ? l.last : step + steps;
  Run run;
  run.dst = l.dst + step * job.step_stride * job.inner * job.dst_size;
  run.src = l.src + (first < last ? first - l.first : 0) * job.inner * job.src_size;
  run.readable = s.src;
  run.readable_end = s.src_end;
  run.size = (steps < s.width ? steps : s.width) * job.inner;
  run.first = first < last ? (first - step) * job.inner : 0;
  run.last = first < last ? (last - step) * job.inner : 0;
  run.value = s.value;
  run.pad.x = job.pad[0];
  run.pad.y = job.pad[1];
  run.op = job.op;
  run.src_size = job.src_size;
  run.dst_size = job.dst_size;
  return run;
}

// Returns `index % radix` and leaves the quotient in `index`.
SHARED i64 peel(u64& index, i64 radix) {
  const u64 whole = index;
  index /= (u64)radix;
  return (i64)(whole - index * (u64)radix);
}

extern "C" __global__ void __launch_bounds__(BLOCK) gpuloader_gather(const __grid_constant__ Args args) {
  const i64* message = args.spilled ? args.spilled : args.message;
  const Share* shares = (const Share*)(message + args.shares);
  i64 j = 0, first_block = 0;
  while (blockIdx.x >= shares[j].end_block) first_block = shares[j++].end_block;
  const Job& job = jobs_of(message)[j];

  // Teams are numbered in the order of the output, so that neighbours write to neighbouring addresses.
  const int lanes = 1 << shares[j].lanes_log2;
  u64 team = ((blockIdx.x - first_block) * BLOCK + threadIdx.x) >> shares[j].lanes_log2;
  const i64 tile = peel(team, shares[j].tiles);
  const i64 line = peel(team, job.planes * job.height);
  const i64 b = peel(team, job.count);
  const i64 steps = job.step_stride == 1 ? job.width : 1, step = (i64)team * steps;
  if (step >= job.width) return;

  const Run run = run_of(message, job, b, line, step, steps);
  const int per_chunk = CHUNK / run.dst_size, overhang = (int)((u64)run.dst % CHUNK) / run.dst_size;
  i64 begin = (tile * CHUNKS_PER_LANE * lanes + (threadIdx.x & (lanes - 1))) * per_chunk - overhang;
#pragma unroll 1
  for (int k = 0; k < CHUNKS_PER_LANE && begin < run.size; k++, begin += lanes * per_chunk)
    write_chunk(run, begin, begin + per_chunk);
}
