// The products of experts. To the kernels of a linear, a tile of sorted choices is a small batch of its own.
#include LINEAR

// A tile's prepared rows are followed by SPARE_ROWS, which the kernels may fill or read.
INLINE struct arguments of_tile(const struct arguments *a) {
  struct tile tile = a->tiles[a->group_y];
  struct arguments own = *a;
  long expert = tile.expert, first = tile.first;
#define SKIP(name, bytes) own.name = (void *)((const char *)a->name + (bytes))
  SKIP(weight0, expert * WEIGHT_BYTES), SKIP(weight1, expert * WEIGHT_BYTES);
  SKIP(scale0, expert * SCALE_BYTES), SKIP(scale1, expert * SCALE_BYTES);
  SKIP(bias0, expert * N0 * size_of(BIAS)), SKIP(bias1, expert * N0 * size_of(BIAS));
  SKIP(x, GATHERED ? 0 : first * K * size_of(DTYPE)), SKIP(out, first * N0 * size_of(OUT_DTYPE));
  own.order += expert * K, own.members += first;
  own.prepared += (first + a->group_y * SPARE_ROWS) * ROW_FLOATS;
  own.rows = tile.count, own.group_y = 0;
  return own;
}

#ifdef MOST_FEW
#define HAS_PANELS(own) ((own).rows > MOST_FEW)
#else
#define HAS_PANELS(own) 0
#define prepare_panels prepare
#define many_rows product
#define few_rows product
#endif

INLINE void prepare_tile(const struct arguments *a) {
  struct arguments own = of_tile(a);
  if (HAS_PANELS(own))
    for (own.group_x = 0; own.group_x < 2 * CEIL_DIV(own.rows, PANEL); own.group_x++) prepare_panels(&own);
  else
    for (own.group_x = 0; own.group_x < own.rows; own.group_x++) prepare(&own);
}

INLINE void multiply_tile(const struct arguments *a) {
  const struct arguments own = of_tile(a);
  if (HAS_PANELS(own)) many_rows(&own);
  else if (own.rows) few_rows(&own);
}
