// What the kernels of a linear share, whatever its weights are: its input, its slabs of outputs and its end.
#pragma once
#include "numbers.h"

struct arguments {
  const void *x, *norm, *residual, *weight0, *weight1, *weight2, *scale0, *scale1, *scale2, *bias0, *bias1, *bias2;
  const float *input_scale, *delta;
  const int32_t *order, *members;
  const struct tile *tiles;
  float *prepared;
  void *out;
  long rows, has_delta, group_x, group_y, group_z;
};

INLINE long row_start(const struct arguments *a, long row) { return (GATHERED ? a->members[row] : row) * K; }

INLINE vf normalized(const struct arguments *a, long row, float factor, long k, long count) {
  vf values = load_some(DTYPE, a->x, row_start(a, row) + k, count);
  return NORM ? values * factor * load_some(NORM, a->norm, k, count) : values;
}

// A workgroup's outputs: up to COLUMNS rows of one matrix, from `first` on.
struct slab {
  const char *weight;
  const void *scale, *bias;
  long first, count;
  // Where the matrix starts among the concatenated outputs.
  long offset;
};

INLINE struct slab slab_of(const struct arguments *a, int matrix, long index) {
  long outputs = matrix == 0 ? N0 : matrix == 1 ? N1 : N2;
  return (struct slab){
      matrix == 0 ? a->weight0 : matrix == 1 ? a->weight1 : a->weight2,
      matrix == 0 ? a->scale0 : matrix == 1 ? a->scale1 : a->scale2,
      matrix == 0 ? a->bias0 : matrix == 1 ? a->bias1 : a->bias2,
      index * COLUMNS, MIN(COLUMNS, outputs - index * COLUMNS), matrix == 0 ? 0 : matrix == 1 ? N0 : N0 + N1};
}

// Whether some slab has fewer than COLUMNS rows.
#define RAGGED (N0 % COLUMNS || N1 % COLUMNS || N2 % COLUMNS)
// How many bytes before their use the weights of each stream are fetched.
#define AHEAD 2048

// With a gate, a workgroup has the same slab of both matrices.
#define SLABS (GATE ? 2 : 1)

INLINE struct slab find_slab(const struct arguments *a, long index, int which) {
  if (GATE || index < CEIL_DIV(N0, COLUMNS)) return slab_of(a, which, index);
  index -= CEIL_DIV(N0, COLUMNS);
  return index < CEIL_DIV(N1, COLUMNS) ? slab_of(a, 1, index) : slab_of(a, 2, index - CEIL_DIV(N1, COLUMNS));
}

// Scales W sums of one row, from the slab's column `i` on, and does the rest of the op.
INLINE void finish(const struct arguments *a, const struct slab slabs[SLABS], long row, long i, vf y[SLABS], float factor) {
  long n = slabs[0].first + i, count = N0 % W || N1 % W || N2 % W ? slabs[0].count - i : W;
  UNROLL for (int s = 0; s < SLABS; s++) {
    y[s] *= factor;
    if (SCALING == ROW) y[s] *= load_some(SCALE_DTYPE, slabs[s].scale, n, count);
    if (SCALING == TENSOR) y[s] *= *(const float *)slabs[s].scale;
    if (BIAS) y[s] += load_some(BIAS, slabs[s].bias, n, count);
    if (a->has_delta) y[s] += load_some(F32, a->delta, row * (N0 + N1 + N2) + slabs[s].offset + n, count);
  }
  vf result = (GATE || ACTIVATION ? gated(GATE ? GATE : ACTIVATION, y[0], GATE || ACTIVATION == RELU2 ? y[SLABS - 1] : 1.f) : y[0]) * (float)MULTIPLIER;
  long at = row * (GATE ? N0 : N0 + N1 + N2) + slabs[0].offset + n;
  if (RESIDUAL) result += load_some(OUT_DTYPE, a->residual, at, count);
  store_some(OUT_DTYPE, a->out, at, count, result);
}
