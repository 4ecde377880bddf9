// Vectors of W floats, in Clang's vector extensions, and the maths that the kernels need. There is no libc.
// Names in UPPER_CASE that no file here defines are a kernel's constants: entry.c defines them.
#pragma once
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define INFINITY __builtin_inff()
#define VECTOR(name, type, lanes) typedef type name __attribute__((ext_vector_type(lanes), aligned(1), may_alias))
#define convert __builtin_convertvector

// Clang may call these two even in freestanding code.
__attribute__((weak)) void *memset(void *to, int value, unsigned long count) {
  for (unsigned long i = 0; i < count; i++) ((char *)to)[i] = value;
  return to;
}

__attribute__((weak)) void *memcpy(void *restrict to, const void *restrict from, unsigned long count) {
  for (unsigned long i = 0; i < count; i++) ((char *)to)[i] = ((const char *)from)[i];
  return to;
}

VECTOR(vf, float, W);
VECTOR(vi, int32_t, W);
VECTOR(vu, uint32_t, W);
VECTOR(words, uint16_t, 2 * W);
// For arrays on the stack, whose vectors should not straddle cache lines.
#define ALIGNED __attribute__((aligned(64)))

#if W == 16
#define LOW_HALF 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define HIGH_HALF 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#else
#define LOW_HALF 0, 1, 2, 3, 4, 5, 6, 7
#define HIGH_HALF 8, 9, 10, 11, 12, 13, 14, 15
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15
#endif
#define LANE_IDS ((vi){LOW_HALF})

INLINE vf pick(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
// These two keep a NaN in `a`.
INLINE vf at_least(vf a, vf b) { return pick(a < b, b, a); }
INLINE vf at_most(vf a, vf b) { return pick(a > b, b, a); }
INLINE vf magnitude(vf x) { return (vf)((vi)x & 0x7FFFFFFF); }
INLINE float largest(vf x) { return __builtin_reduce_max(x); }

// All that is particular to an instruction set is in its header.
#ifdef __aarch64__
#include "arch/arm.h"
#else
#include "arch/x86.h"
#endif

INLINE vf add_pairs(vf a, vf b) {
  return __builtin_shufflevector(a, b, EVEN_LANES) + __builtin_shufflevector(a, b, ODD_LANES);
}

INLINE float sum(vf x) {
#if W == 16
  __auto_type eight = x.lo + x.hi;
#else
  vf eight = x;
#endif
  __auto_type four = eight.lo + eight.hi;
  __auto_type two = four.lo + four.hi;
  return two.x + two.y;
}

// Lane i of the result is the sum of v[i]. Destroys v.
INLINE vf sum_each(vf v[W]) {
  UNROLL for (int n = W / 2; n >= 1; n /= 2) {
    UNROLL for (int i = 0; i < W / 2; i++) if (i < n) v[i] = add_pairs(v[2 * i], v[2 * i + 1]);
  }
  return v[0];
}

INLINE void transpose(vf v[W]) {
  UNROLL for (int round = 1; round < W; round *= 2) {
    vf next[W];
    UNROLL for (int i = 0; i < W / 2; i++) {
      next[i] = __builtin_shufflevector(v[2 * i], v[2 * i + 1], EVEN_LANES);
      next[W / 2 + i] = __builtin_shufflevector(v[2 * i], v[2 * i + 1], ODD_LANES);
    }
    UNROLL for (int i = 0; i < W; i++) v[i] = next[i];
  }
}

// e**x to about one unit in the last place, and exactly 0 below -87.
INLINE vf exponential(vf x) {
  vf clamped = at_most(at_least(x, -87.f), 88.f);
  vf shifted = clamped * 1.44269504f + 12582912.f;  // The low bits now hold round(x / ln 2).
  vf n = shifted - 12582912.f;
  vf r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
  vf series = 1.f / 5040;
  series = ((((series * r + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f;
  return pick(x < -87.f, 0.f, ((series * r + 1.f) * r + 1.f) * (vf)(((vu)shifted + 127) << 23));
}

// ln x for positive, normal x. NaN stays NaN.
INLINE vf logarithm(vf x) {
  vi exponent = ((vi)x - 0x3F3504F3) >> 23;  // Leaves the mantissa between sqrt(1/2) and sqrt(2).
  vf mantissa = (vf)((vu)x - ((vu)exponent << 23));
  vf s = (mantissa - 1.f) / (mantissa + 1.f), z = s * s;
  vf series = (((z * (2.f / 9) + 2.f / 7) * z + 2.f / 5) * z + 2.f / 3) * z + 2.f;
  return convert(exponent, vf) * 0.69314718f + s * series + x * 0.f;
}

// sums[i] += the sum over k of scalars[i * row_stride + k * depth_stride] * panel[k], for two vectors a k.
// This is the inner loop of every product with many rows: the rows lie along the vectors.
// Each k also fetches `step` more bytes from `ahead` on, which hides their wait behind the arithmetic.
INLINE void multiply_fetching(int count, vf (*sums)[2], const float *scalars, long row_stride, long depth_stride,
                              const vf (*panel)[2], long depth, const char *ahead, long step) {
  vf held[12][2];
  UNROLL for (int i = 0; i < 12; i++) if (i < count) held[i][0] = sums[i][0], held[i][1] = sums[i][1];
  _Pragma("clang loop unroll_count(2)") for (long k = 0; k < depth; k++) {
    if (step) __builtin_prefetch(ahead + k * step, 0, 2);
    vf low = panel[k][0], high = panel[k][1];
    UNROLL for (int i = 0; i < 12; i++) if (i < count) {
      float scalar = scalars[i * row_stride + k * depth_stride];
      held[i][0] += scalar * low, held[i][1] += scalar * high;
    }
  }
  UNROLL for (int i = 0; i < 12; i++) if (i < count) sums[i][0] = held[i][0], sums[i][1] = held[i][1];
}
#define multiply_panel(...) multiply_fetching(__VA_ARGS__, 0, 0)
// The rows in a panel.
#define PANEL (2 * W)
