// What a row's adapter adds to one matrix's product. `ops.LoraDelta` describes the layout.
#include "numbers.h"

struct arguments {
  const void *x, *norm;
  const int32_t *rows;
  const float *adapters;
  float *out;
  long column, rank, width, group_x, group_y, group_z;
};

INLINE void delta(const struct arguments *a) {
  long row = a->group_x, matrix = a->group_y, slot = a->rows[row * ROW_FIELDS + ADAPTER];
  long offset = matrix == 0 ? 0 : matrix == 1 ? N0 : N0 + N1, outputs = matrix == 0 ? N0 : matrix == 1 ? N1 : N2;
  float *out = a->out + row * (N0 + N1 + N2) + offset;
  for (long n = 0; n < outputs; n += W) store_some(F32, out, n, outputs - n, 0);
  if (slot < 0) return;
  float factor = NORM ? norm_factor(DTYPE, a->x, row * K, K, EPS) : 1;
  for (long r = 0; r < a->rank; r++) {
    const float *factors = a->adapters + (slot * a->rank + r) * a->width + a->column + matrix * K + offset;
    vf sums = 0;
    for (long k = 0; k < K; k += W) {
      vf values = load_some(DTYPE, a->x, row * K + k, K - k);
      sums += (NORM ? values * load_some(NORM, a->norm, k, K - k) : values) * load_some(F32, factors, k, K - k);
    }
    float shrunk = sum(sums) * factor;
    for (long n = 0; shrunk != 0 && n < outputs; n += W) {
      long count = outputs - n;
      store_some(F32, out, n, count, load_some(F32, out, n, count) + shrunk * load_some(F32, factors, K + n, count));
    }
  }
}
