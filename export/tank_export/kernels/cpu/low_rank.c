// Adds a row's adapter to the product of an expert or of a head. `ops.lora.LowRank` describes the layout.
#include "numbers.h"

struct arguments {
  const void *x, *norm;
  const int32_t *rows, *members;
  const struct tile *tiles;
  const float *adapters;
  void *out;
  long column, rank, width, group_x, group_y, group_z;
};

// `input` and `output` count vectors of X_STRIDE and OUT_STRIDE elements.
INLINE void add(const struct arguments *a, long row, long group, long input, long output) {
  enum { RANKS = 32 };
  long slot = a->rows[row * ROW_FIELDS + ADAPTER];
  if (slot < 0) return;
  float factor = NORM ? norm_factor(X_DTYPE, a->x, input * X_STRIDE, K, EPS) : 1, shrunk[RANKS];
  // Several ranks are summed before the output is rounded to its type.
  for (long first = 0; first < a->rank; first += RANKS) {
    const float *factors = a->adapters + (slot * a->rank + first) * a->width + a->column;
    const float *shrink = factors + SHRINK_AT + group * SHRINK_STEP, *expand = factors + EXPAND_AT + group * EXPAND_STEP;
    long count = MIN(RANKS, a->rank - first);
    for (long r = 0; r < count; r++) {
      vf sums = 0;
      for (long k = 0; k < K; k += W) {
        vf values = load_some(X_DTYPE, a->x, input * X_STRIDE + k, K - k);
        if (NORM) values *= load_some(NORM, a->norm, k, K - k);
        sums += values * load_some(F32, shrink, r * a->width + k, K - k);
      }
      shrunk[r] = sum(sums) * factor;
    }
    for (long n = 0; n < N; n += W) {
      vf total = load_some(OUT_DTYPE, a->out, output * OUT_STRIDE + n, N - n);
      for (long r = 0; r < count; r++) total += shrunk[r] * load_some(F32, expand, r * a->width + n, N - n);
      store_some(OUT_DTYPE, a->out, output * OUT_STRIDE + n, N - n, total);
    }
  }
}

#ifdef KERNEL_by_expert
// The choices are sorted by expert, as in routing.c. Gate and up read the batch's rows, and down the choices'.
INLINE void by_expert(const struct arguments *a) {
  struct tile tile = a->tiles[a->group_x];
  for (long place = tile.first; place < tile.first + tile.count; place++)
    add(a, a->members[place], tile.expert, GATHERED ? a->members[place] : place, place);
}
#else
INLINE void by_head(const struct arguments *a) {
  long row = a->group_x;
  for (long head = 0; head < HEADS; head++) add(a, row, head, row * HEADS + head, row * HEADS + head);
}
#endif
