/* The host's FFT. Each lane of a vector belongs to another frame, so nothing is ever shuffled.
 * It decimates in time, in place. mel.py chooses the radices, and makes the twiddles in the order of their use. */
#include "host.h"
#include "vectors.h"

typedef struct {
  Vector re, im;
} Complex;

INLINE Complex plus(Complex a, Complex b) { return (Complex){a.re + b.re, a.im + b.im}; }
INLINE Complex minus(Complex a, Complex b) { return (Complex){a.re - b.re, a.im - b.im}; }
INLINE Complex scaled(Complex a, float by) { return (Complex){a.re * by, a.im * by}; }
INLINE Complex turned(Complex a) { return (Complex){a.im, -a.re}; } /* Times -i. */

INLINE Complex times(Complex a, const float* w) {
  return (Complex){a.re * w[0] - a.im * w[1], a.re * w[1] + a.im * w[0]};
}

INLINE void butterfly_2(Complex* x) {
  const Complex sum = plus(x[0], x[1]);
  x[1] = minus(x[0], x[1]), x[0] = sum;
}

INLINE void butterfly_3(Complex* x) {
  const Complex sum = plus(x[1], x[2]), even = minus(x[0], scaled(sum, 0.5f));
  const Complex odd = turned(scaled(minus(x[1], x[2]), 0.8660254038f));
  x[0] = plus(x[0], sum), x[1] = plus(even, odd), x[2] = minus(even, odd);
}

INLINE void butterfly_4(Complex* x) {
  const Complex a = plus(x[0], x[2]), b = minus(x[0], x[2]), c = plus(x[1], x[3]), d = turned(minus(x[1], x[3]));
  x[0] = plus(a, c), x[1] = plus(b, d), x[2] = minus(a, c), x[3] = minus(b, d);
}

INLINE void butterfly_5(Complex* x) {
  const float cos_1 = 0.3090169944f, cos_2 = -0.8090169944f, sin_1 = 0.9510565163f, sin_2 = 0.5877852523f;
  const Complex a = plus(x[1], x[4]), b = plus(x[2], x[3]), c = minus(x[1], x[4]), d = minus(x[2], x[3]);
  const Complex even_1 = plus(plus(x[0], scaled(a, cos_1)), scaled(b, cos_2)),
                even_2 = plus(plus(x[0], scaled(a, cos_2)), scaled(b, cos_1)),
                odd_1 = turned(plus(scaled(c, sin_1), scaled(d, sin_2))),
                odd_2 = turned(minus(scaled(c, sin_2), scaled(d, sin_1)));
  x[0] = plus(x[0], plus(a, b));
  x[1] = plus(even_1, odd_1), x[4] = minus(even_1, odd_1), x[2] = plus(even_2, odd_2), x[3] = minus(even_2, odd_2);
}

INLINE void butterfly_8(Complex* x) {
  Complex even[4] = {x[0], x[2], x[4], x[6]}, odd[4] = {x[1], x[3], x[5], x[7]};
  butterfly_4(even), butterfly_4(odd);
  odd[1] = scaled(plus(odd[1], turned(odd[1])), 0.7071067812f), odd[2] = turned(odd[2]);
  odd[3] = scaled(minus(turned(odd[3]), odd[3]), 0.7071067812f);
  UNROLLED for (int k = 0; k < 4; k++) x[k] = plus(even[k], odd[k]), x[k + 4] = minus(even[k], odd[k]);
}

INLINE void butterfly(Complex* z, i64 stride, const int radix, const int is_twiddled, const float* twiddles) {
  Complex x[8];
  x[0] = z[0];
  UNROLLED for (int k = 1; k < radix; k++) x[k] =
      is_twiddled ? times(z[k * stride], twiddles + 2 * k - 2) : z[k * stride];
  if (radix == 2) butterfly_2(x);
  if (radix == 3) butterfly_3(x);
  if (radix == 4) butterfly_4(x);
  if (radix == 5) butterfly_5(x);
  if (radix == 8) butterfly_8(x);
  UNROLLED for (int k = 0; k < radix; k++) z[k * stride] = x[k];
}

/* Joins every `radix` transforms of `done` points into one. */
INLINE void fft_pass(Complex* z, i64 points, i64 done, const int radix, const float* twiddles) {
  for (Complex* block = z; done == 1 && block < z + points; block += radix) butterfly(block, 1, radix, 0, NULL);
  for (Complex* block = z; done > 1 && block < z + points; block += done * radix) {
    butterfly(block, done, radix, 0, NULL);
    for (i64 j = 1; j < done; j++) butterfly(block + j, done, radix, 1, twiddles + 2 * (j - 1) * (radix - 1));
  }
}

/* The transforms of the even and of the odd steps are taken apart, and give a bin and its mirror image. The roots are
 * taken here, where the divider works beside the rest. */
INLINE void to_bins(Complex* z, i64 points, i64 bins, const float* twiddles, const int rooted, Vector under_root) {
  z[points] = z[0];
  for (Complex *low = z, *high = z + points; low <= high; low++, high--, twiddles += 2) {
    const Complex a = *low, b = {high->re, -high->im};
    const Complex even = plus(a, b), odd = times(turned(minus(a, b)), twiddles);
    const Complex sum = plus(even, odd), difference = minus(even, odd);
    const Vector power = sum.re * sum.re + (sum.im * sum.im + under_root);
    if (high < z + bins) {
      const Vector mirrored = difference.re * difference.re + (difference.im * difference.im + under_root);
      high->re = rooted ? root_of(mirrored) : mirrored;
    }
    low->re = rooted ? root_of(power) : power;
  }
}

/* `z` holds half of a real signal's value at each of its `n_fft` steps, two steps to a point, each point at its place.
 * What the filters take of bin `k` comes in `z[k].re`. */
static void spectrum(Complex* z, const Recipe* r) {
  const i64 points = r->n_fft / 2;
  const float* twiddles = r->twiddles;
  const int* radix = r->radices;
  for (i64 done = 1; *radix; twiddles += 2 * (done - 1) * (*radix - 1), done *= *radix++) {
    if (*radix == 8) fft_pass(z, points, done, 8, twiddles);
    else if (*radix == 5) fft_pass(z, points, done, 5, twiddles);
    else if (*radix == 4) fft_pass(z, points, done, 4, twiddles);
    else if (*radix == 3) fft_pass(z, points, done, 3, twiddles);
    else fft_pass(z, points, done, 2, twiddles);
  }
  if (r->under_root >= 0) to_bins(z, points, r->bins, twiddles, 1, splat(r->under_root));
  else to_bins(z, points, r->bins, twiddles, 0, splat(0));
}
