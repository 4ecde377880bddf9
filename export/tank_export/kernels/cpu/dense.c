// Flash attention without a cache. A workgroup takes PANEL queries of one head. They lie along the vectors,
// so the softmax needs no sums across lanes.
#include "numbers.h"

struct arguments {
  const void *query, *key, *value, *mask;
  const int32_t *places;
  void *out;
  long queries, keys, longest, group_x, group_y, group_z;
};

#ifdef KERNEL_attend_texts
// A token's query, key and value lie side by side, and the mask is a table by their distance.
#define SIDE_BY_SIDE 3
#else
#define SIDE_BY_SIDE 1
#define WINDOW 0
#define REACH 0
#endif
#define KEYS 24
#define PADDED_HEAD ROUND_UP(HEAD_DIM, W)
#define PADDED_VALUE ROUND_UP(VALUE_DIM, W)
#define TILE_WIDTH MAX(PADDED_HEAD, PADDED_VALUE)

// The keys or values from `base` on, in f32. Past the end, the last stands in.
INLINE void widen(const struct arguments *a, const void *from, long width, long base, float tile[KEYS][TILE_WIDTH]) {
  long kv_head = a->group_y / (HEADS / KV_HEADS);
  for (int t = 0; t < KEYS; t++) {
    long at = ((a->group_z * a->keys + MIN(base + t, a->keys - 1)) * SIDE_BY_SIDE * KV_HEADS + kv_head) * width;
    for (long d = 0; d < width; d += W) store(F32, tile[t], d, load_some(DTYPE, from, at + d, width - d));
  }
}

// Adds the mask of the W queries from `first` on.
INLINE void add_mask(const struct arguments *a, long first, long base, int half, vf scores[KEYS][2]) {
  long plane = (MASK_BATCH ? a->group_z : 0) * (MASK_HEADS ? HEADS : 1) + (MASK_HEADS ? a->group_y : 0);
  for (int t = 0; t < KEYS; t += W) {
    vf square[W] ALIGNED;
    for (int m = 0; m < (MASK_QUERIES ? W : 1); m++) {
      long row = MASK_QUERIES ? plane * a->queries + MIN(first + m, a->queries - 1) : plane;
      long start = REACH ? (2 * a->group_y + 1) * REACH - MIN(first + m, a->queries - 1) : row * a->keys;
      square[m] = load_some(MASK, a->mask, start + base + t, a->keys - base - t);
    }
    if (MASK_QUERIES) transpose(square);
    for (int i = 0; i < MIN(W, KEYS - t); i++) scores[t + i][half] += MASK_QUERIES ? square[i] : (vf)square[0][i];
  }
}

INLINE long query_at(const struct arguments *a, long row, long heads) { return (a->group_z * a->queries + row) * heads + a->group_y; }

INLINE void attend(const struct arguments *a) {
  vf q[PADDED_HEAD][2] ALIGNED, sums[PADDED_VALUE][2] ALIGNED, scores[KEYS][2] ALIGNED, square[W] ALIGNED;
  float tile[KEYS][TILE_WIDTH] ALIGNED;
  // Under a causal mask late panels have the most keys, so they go first.
  long first = (CEIL_DIV(a->queries, PANEL) - 1 - a->group_x) * PANEL;
  for (int half = 0; half < 2; half++) {
    for (int d = 0; d < HEAD_DIM; d += W) {
      for (int m = 0; m < W; m++) {
        long at = query_at(a, MIN(first + half * W + m, a->queries - 1), SIDE_BY_SIDE * HEADS) * HEAD_DIM + d;
        square[m] = load_some(DTYPE, a->query, at, HEAD_DIM - d) * (float)SCALE;
      }
      transpose(square);
      UNROLL for (int i = 0; i < W; i++) q[d + i][half] = square[i];
    }
    for (int d = 0; d < PADDED_VALUE; d++) sums[d][half] = 0;
  }

  // The best score starts finite, so that a query with nothing to see gives zeros rather than NaN.
  vf best[2] = {-__FLT_MAX__, -__FLT_MAX__}, totals[2] = {0, 0};
  long end = CAUSAL || WINDOW ? MIN(first + PANEL + WINDOW, a->keys) : a->keys;
  for (long base = WINDOW ? MAX(first - WINDOW, 0) : 0; base < end; base += KEYS) {
    widen(a, a->key, HEAD_DIM, base, tile);
    for (int t = 0; t < KEYS; t++) scores[t][0] = scores[t][1] = 0;
    for (int t = 0; t < KEYS; t += HELD) multiply_panel(HELD, &scores[t], tile[t], TILE_WIDTH, 1, q, HEAD_DIM);
    for (int half = 0; half < 2; half++) {
      if (MASK) add_mask(a, first + half * W, base, half, scores);
      for (long t = end - base; t < KEYS; t++) scores[t][half] = -INFINITY;
      vf top = best[half];
      for (int t = 0; t < KEYS; t++) {
        if (CAUSAL && base + KEYS > first)
          scores[t][half] = pick(LANE_IDS >= (int)(base + t - first - half * W), scores[t][half], -INFINITY);
        vi behind = LANE_IDS + (int)(first + half * W - base - t);
        if (WINDOW) scores[t][half] = pick((behind <= WINDOW) & (behind >= -WINDOW), scores[t][half], -INFINITY);
        top = at_least(top, scores[t][half]);
      }
      vf fade = exponential(best[half] - top);
      best[half] = top, totals[half] *= fade;
      for (int t = 0; t < KEYS; t++) totals[half] += scores[t][half] = exponential(scores[t][half] - top);
      for (int d = 0; d < PADDED_VALUE; d++) sums[d][half] *= fade;
    }
    widen(a, a->value, VALUE_DIM, base, tile);
    for (int d = 0; d < PADDED_VALUE; d += W / 2) multiply_panel(W / 2, &sums[d], tile[0] + d, 1, TILE_WIDTH, scores, KEYS);
  }

  for (int half = 0; half < 2; half++)
    for (int d = 0; d < VALUE_DIM; d += W) {
      UNROLL for (int i = 0; i < W; i++) square[i] = sums[d + i][half] / at_least(totals[half], 1e-30f);
      transpose(square);
      for (long m = 0, row = first + half * W; m < W && row + m < a->queries; m++)
        store_some(DTYPE, a->out, query_at(a, row + m, HEADS) * VALUE_DIM + d, VALUE_DIM - d, square[m]);
    }
}

// `query` has the queries, keys and values of several texts. The workgroup sees its own as a batch of one.
INLINE void attend_texts(const struct arguments *a) {
  const int32_t *places = a->places + a->group_z * a->longest;
  long length = MIN(places[a->longest - 1] - places[0] + 1, a->longest), part = HEADS * HEAD_DIM * size_of(DTYPE);
  const char *qkv = (const char *)a->query + 3 * part * places[0];
  if (a->group_x * PANEL < length)
    attend(&(const struct arguments){
        qkv, qkv + part, qkv + 2 * part, a->mask, .out = (char *)a->out + part * places[0], .queries = length,
        .keys = length, .group_x = a->group_x, .group_y = a->group_y});
}
