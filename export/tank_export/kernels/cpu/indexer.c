// The indexer of sparse attention. All heads of a row read the same keys, so the heads lie along the vectors.
// A score is kept as a rank, an integer that orders as the score does.
#include "latent.h"

struct arguments {
  const void *q, *key, *norm, *norm_bias;
  const float *weights, *rope;
  const int32_t *rows, *pages;
  void *cache;
  uint32_t *ranks;
  int32_t *out;
  // Without `splits` of a scan before it, `select_keys` scores its rows itself.
  long layer, capacity, splits, row_count, groups, group_x, group_y, group_z;
};

#define VECTORS CEIL_DIV(HEAD_DIM, W)
#define PANELS CEIL_DIV(HEADS, PANEL)
#define KEYS (2 * W)
#define AT_ONCE (W / 2)

INLINE long key_at(const struct arguments *a, long row, long position) {
  return vector_at(a->rows + row * ROW_FIELDS, a->pages, a->layer, position) + HELD_DIM;
}

INLINE long length_of(const struct arguments *a, long row) { return MIN(a->rows[row * ROW_FIELDS + POSITION] + 1, a->capacity); }

INLINE void store_keys(const struct arguments *a) {
  long row = a->group_x, position = a->rows[row * ROW_FIELDS + POSITION];
  if (position < 0) return;
  vf key[VECTORS] ALIGNED, total = 0;
  for (int i = 0; i < VECTORS; i++) total += key[i] = load_some(DTYPE, a->key, row * HEAD_DIM + i * W, HEAD_DIM - i * W);
  for (int i = 0; i < VECTORS; i++) key[i] -= sum(total) / HEAD_DIM;
  float factor = norm_factor(F32, key, 0, HEAD_DIM, EPS);
  for (int i = 0; i < VECTORS; i++)
    key[i] = key[i] * factor * load_some(NORM, a->norm, i * W, HEAD_DIM - i * W) + load_some(NORM_BIAS, a->norm_bias, i * W, HEAD_DIM - i * W);
  rotate(a->rope + row * ROPE_DIM, F32, key, 0, (float *)key);
  for (int i = 0; i < VECTORS; i++)
    store_some(KV_DTYPE, a->cache, key_at(a, row, position) + i * W, HEAD_DIM - i * W, for_cache(KV_DTYPE, key[i]));
}

INLINE void score(const struct arguments *a, long row, long start, long end, uint32_t *ranks) {
  vf q[PANELS][HEAD_DIM][2] ALIGNED, weights[PANELS][2] ALIGNED, tile[KEYS][VECTORS] ALIGNED;
  for (int head = 0; head < PANELS * PANEL; head++) {
    long own = row * HEADS + MIN(head, HEADS - 1);
    for (int i = 0; i < VECTORS; i++) tile[0][i] = load_some(DTYPE, a->q, own * HEAD_DIM + i * W, HEAD_DIM - i * W);
    rotate(a->rope + row * ROPE_DIM, F32, tile, 0, (float *)tile);
    for (int i = 0; i < VECTORS; i++) tile[0][i] = round_to(DTYPE, tile[0][i]);
    for (int d = 0; d < HEAD_DIM; d++) ((float *)q[head / PANEL][d])[head % PANEL] = ((float *)tile)[d];
    ((float *)weights)[head] = head < HEADS ? a->weights[own] : 0;
  }
  for (long base = start; base < end; base += KEYS) {
    for (int t = 0; t < KEYS; t++) {
      long at = key_at(a, row, MIN(base + t, end - 1)), next = key_at(a, row, MIN(base + KEYS + t, end - 1));
      for (int i = 0; i < VECTORS; i++) tile[t][i] = load_some(KV_DTYPE, a->cache, at + i * W, HEAD_DIM - i * W);
      for (int byte = 0; byte < HEAD_DIM * size_of(KV_DTYPE); byte += 64) __builtin_prefetch((char *)a->cache + next * size_of(KV_DTYPE) + byte);
    }
    vf totals[KEYS] ALIGNED = {0};
    for (int p = 0; p < PANELS; p++)
      for (int t = 0; t < KEYS; t += AT_ONCE) {
        vf products[AT_ONCE][2] = {0};
        multiply_panel(AT_ONCE, products, (float *)tile[t], VECTORS * W, 1, q[p], HEAD_DIM);
        UNROLL for (int i = 0; i < 2 * AT_ONCE; i++) totals[t + i / 2] += at_least(products[i / 2][i % 2], 0.f) * weights[p][i % 2];
      }
    for (int t = 0; t < KEYS; t += W) {
      vi bits = (vi)sum_each(totals + t), sign = bits >> 31;
      // Both zeros get one rank.
      store_some(F32, ranks, base + t, end - base - t, (vf)((vu)(((bits & 0x7FFFFFFF) ^ sign) - sign) ^ 0x80000000u));
    }
  }
}

// Scores one split of one row's keys.
INLINE void scan(const struct arguments *a) {
  long row = a->group_y, length = length_of(a, row), span = ROUND_UP(CEIL_DIV(length, a->splits), KEYS), start = a->group_x * span;
  if (length > PICKED && start < length) score(a, row, start, MIN(start + span, length), a->ranks + row * a->capacity);
}

// Finds the rank of the last pick a byte at a time, and then gives the positions that reach it.
INLINE void keep_best(const uint32_t *ranks, long length, int32_t *out) {
  uint32_t bar = 0;
  long ties = PICKED;
  for (int shift = 24; shift >= 0; shift -= 8) {
    int32_t counts[256] = {0}, byte = 255;
    for (long t = 0; t < length; t++)
      if ((uint64_t)(ranks[t] ^ bar) >> (shift + 8) == 0) counts[ranks[t] >> shift & 255]++;
    while (counts[byte] < ties) ties -= counts[byte--];
    bar |= (uint32_t)byte << shift;
  }
  for (long t = 0; t < length; t++)
    if (ranks[t] > bar || (ranks[t] == bar && ties-- > 0)) *out++ = t;
}

INLINE void select_keys(const struct arguments *a) {
  uint32_t *ranks = a->ranks + a->group_x * a->capacity;
  for (long row = a->group_x; row < a->row_count; row += a->groups) {
    long length = length_of(a, row);
    if (length <= PICKED) {
      for (long t = 0; t < PICKED; t++) a->out[row * PICKED + t] = t < length ? t : -1;
      continue;
    }
    if (!a->splits) score(a, row, 0, length, ranks);
    keep_best(ranks, length, a->out + row * PICKED);
  }
}
