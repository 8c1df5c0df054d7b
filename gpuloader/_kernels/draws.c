/* The numbers that pick a batch's crops and masks. They are those of numpy's PCG64(words).random_raw(), which stored
 * states repeat, but numpy takes longer to make a generator than the gather takes to copy the crops. */
#include "host.h"

enum { POOL = 4 };

typedef struct {
  u64 high, low;
} Wide;

static Wide sum_of(Wide a, Wide b) { return (Wide){a.high + b.high + (a.low + b.low < a.low), a.low + b.low}; }

static Wide product_of(Wide a, Wide b) {
  const u64 a0 = (u32)a.low, a1 = a.low >> 32, b0 = (u32)b.low, b1 = b.low >> 32;
  const u64 middle = a1 * b0 + (a0 * b0 >> 32), carried = a0 * b1 + (u32)middle;
  return (Wide){a1 * b1 + (middle >> 32) + (carried >> 32) + a.high * b.low + a.low * b.high, a.low * b.low};
}

static Wide advanced(Wide state, Wide increment) {
  return sum_of(product_of(state, (Wide){0x2360ed051fc65da4, 0x4385df649fccf645}), increment);
}

static u32 hashed(u32 word, u32* multiplier, u32 growth) {
  word ^= *multiplier;
  word *= * multiplier *= growth;
  return word ^ word >> 16;
}

static void stir(u32* into, u32 word, u32* multiplier) {
  *into = 0xca01f9dd * *into - 0x4973f715 * hashed(word, multiplier, 0x931e8875);
  *into ^= *into >> 16;
}

/* The four words that numpy's SeedSequence gives. */
static void seed_of(const u32* words, i64 count, u64 seed[4]) {
  u32 pool[POOL], multiplier = 0x43b0d7e5;
  for (int k = 0; k < POOL; k++) pool[k] = hashed(k < count ? words[k] : 0, &multiplier, 0x931e8875);
  for (i64 from = 0; from < count || from < POOL; from++)
    for (int k = 0; k < POOL; k++)
      if (k != from) stir(pool + k, from < POOL ? pool[from] : words[from], &multiplier);
  multiplier = 0x8b51f9dd;
  for (int k = 0; k < 4; k++) {
    seed[k] = hashed(pool[2 * k % POOL], &multiplier, 0x58f38ded);
    seed[k] |= (u64)hashed(pool[(2 * k + 1) % POOL], &multiplier, 0x58f38ded) << 32;
  }
}

void draw(const u32* words, i64 word_count, u64* draws, i64 count) {
  u64 seed[4];
  seed_of(words, word_count, seed);
  const Wide increment = {seed[2] << 1 | seed[3] >> 63, seed[3] << 1 | 1};
  Wide state = advanced(sum_of(increment, (Wide){seed[0], seed[1]}), increment);
  for (i64 at = 0; at < count; at++) {
    state = advanced(state, increment);
    const u64 folded = state.high ^ state.low, turn = state.high >> 58;
    draws[at] = folded >> turn | folded << (-turn & 63);
  }
}
