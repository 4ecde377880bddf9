// Loads and stores in every number format, and the pieces that several kernels share.
#pragma once
#include "vector.h"

// The values of a kernel's string constants.
enum { NONE, F32, BF16, F16, FP8_FN, FP8_FNUZ, U8, I32, I8, E8M0, LOW4, HIGH4 };
enum { TENSOR = 1, ROW, BLOCK, GROUP };
enum { WIDE, STATIC, DYNAMIC, POW2, INT8 };
enum { SILU = 1, GELU_TANH, RELU2, GELU };
enum { SOFTMAX, SIGMOID, GIVEN };
// The fields of a row, as in ops/batching.py.
enum { TOKEN, POSITION, FIRST_PAGE, ADAPTER, EXTENT, ROW_FIELDS };
// The fields of its place, as in ops/pictures.py.
enum { FEATURE, FIRST_AXIS, PLACE_FIELDS = 4 };
// A stage's pages have room for fewer `layers` than the model's. It says how many in the high half of `layer`.
INLINE unsigned layer_room(long layer, int layers) { return layer >> 16 ?: layers; }
INLINE unsigned layer_index(long layer) { return layer & 0xFFFF; }
INLINE long layer_slot(long page, long layer, int layers) { return page * layer_room(layer, layers) + layer_index(layer); }
// A run of choices that have one expert, once they are sorted by that.
struct tile { int32_t expert, first, count; };

VECTOR(vhalf, _Float16, W);
VECTOR(vu16, uint16_t, W);
VECTOR(vi16, int16_t, W);
VECTOR(vi8, int8_t, W);
VECTOR(vu8, uint8_t, W);

INLINE int is_fp8(int type) { return type == FP8_FN || type == FP8_FNUZ; }
INLINE int size_of(int type) { return type == F32 || type == I32 ? 4 : type == BF16 || type == F16 ? 2 : 1; }
INLINE float largest_of(int type) { return type == FP8_FN ? 448.f : type == FP8_FNUZ ? 240.f : 65504.f; }
// An fp8 code's bits, moved into an f16, have its value divided by this.
INLINE float half_factor(int type) { return type == FP8_FN ? 256.f : 128.f; }
// From a sign-extended fp8 code.
#define FP8_AS_HALF(codes) (((codes) << 7) & 0xBF80)

INLINE vf load(int type, const void *base, long at) {
  const char *p = (const char *)base + at * size_of(type);
  if (type == F32) return *(const vf *)p;
  if (type == BF16) return (vf)(convert(*(const vu16 *)p, vu) << 16);
  if (type == F16) return convert(*(const vhalf *)p, vf);
  return convert((vhalf)FP8_AS_HALF((vu16)convert(*(const vi8 *)p, vi16)), vf) * half_factor(type);
}

// The first `count` lanes, and zeros. Reads nothing past them.
INLINE vf load_some(int type, const void *base, long at, long count) {
  if (__builtin_expect(count >= W, 1)) return load(type, base, at);
  char bytes[4 * W] = {0};
  _Pragma("clang loop unroll(disable) vectorize(disable)") for (long i = 0; i < count * size_of(type); i++)
    bytes[i] = ((const char *)base)[at * size_of(type) + i];
  return load(type, bytes, 0);
}

INLINE vf saturate(int type, vf x) { return at_most(at_least(x, -largest_of(type)), largest_of(type)); }

// What f16 cannot hold becomes NaN, so that it reaches the logits. A key of infinity could go unseen.
INLINE vf for_cache(int type, vf x) { return type == F16 ? pick(saturate(F16, x) == x, x, __builtin_nanf("")) : x; }

// The nearest value of `type`, ties to even. fp8 saturates.
INLINE vf round_to(int type, vf x) {
  if (type == F32) return x;
  if (type == F16) return convert(convert(x, vhalf), vf);
  if (type == BF16) return pick(x != x, x, (vf)(((vu)x + 0x7FFF + (((vu)x >> 16) & 1)) & 0xFFFF0000));
  // Adding a large power of two drops the bits that fp8 lacks.
  x = saturate(type, x);
  vf binade = at_least((vf)((vi)x & 0x7F800000), type == FP8_FN ? 0x1p-6f : 0x1p-7f);
  vf large = binade * 0x1.8p20f;
  return (x + large) - large;
}

INLINE void store(int type, void *base, long at, vf x) {
  char *p = (char *)base + at * size_of(type);
  if (type == F32) *(vf *)p = x;
  else if (type == BF16) *(vu16 *)p = convert((vu)round_to(BF16, x) >> 16, vu16);
  else if (type == F16) *(vhalf *)p = convert(x, vhalf);
  else {
    // The rounded value is never -0, whose code is NaN in fnuz.
    vu16 bits = (vu16)convert(round_to(type, x) / half_factor(type), vhalf);
    *(vu8 *)p = convert(((bits >> 7) & 0x7F) | ((bits >> 8) & 0x80), vu8);
  }
}

INLINE void store_some(int type, void *base, long at, long count, vf x) {
  if (__builtin_expect(count >= W, 1)) return store(type, base, at, x);
  char bytes[4 * W];
  store(type, bytes, 0, x);
  _Pragma("clang loop unroll(disable) vectorize(disable)") for (long i = 0; i < count * size_of(type); i++)
    ((char *)base)[at * size_of(type) + i] = bytes[i];
}

// What an RMS norm multiplies `width` values by, before its weight.
INLINE float norm_factor(int type, const void *x, long at, long width, float eps) {
  vf squares = 0;
  for (long i = 0; i < width; i += W) {
    vf values = load_some(type, x, at + i, width - i);
    squares += values * values;
  }
  return 1 / __builtin_sqrtf(sum(squares) / width + eps);
}

// The normal distribution's share below x, to 1e-7, by Abramowitz and Stegun's 7.1.26.
INLINE vf normal_below(vf x) {
  vf t = 1.f / (1.f + 0.23164189f * magnitude(x));
  vf series = ((((0.53070271f * t - 0.72657601f) * t + 0.71070687f) * t - 0.14224837f) * t + 0.12741480f) * t;
  vf tail = series * exponential(-0.5f * x * x);
  return pick(x < 0, tail, 1.f - tail);
}

INLINE vf gated(int gate, vf first, vf second) {
#ifdef GATE_LIMIT
  first = at_most(first, (float)GATE_LIMIT), second = at_least(at_most(second, (float)GATE_LIMIT), -(float)GATE_LIMIT);
  return first / (1.f + exponential(-(float)GATE_SLOPE * first)) * (second + 1.f);
#endif
  if (gate == RELU2) return at_least(first, 0.f) * second;
  if (gate == GELU) return first * normal_below(first) * second;
  // The tanh form of GELU is x * sigmoid(2u), as SiLU is x * sigmoid(x).
  vf inner = gate == SILU ? first : 1.59576912f * first * (1.f + 0.044715f * first * first);
  return first / (1.f + exponential(-inner)) * second;
}
