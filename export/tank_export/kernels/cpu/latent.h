// What latent attention and its indexer share: one cached vector a token, and RoPE.
#pragma once
#include "numbers.h"

// Where the vector of `position` starts in the cache, for the sequence of `row`.
INLINE long vector_at(const int32_t *row, const int32_t *pages, long layer, unsigned long position) {
  long page = pages[row[FIRST_PAGE] + position / PAGE_SIZE];
  return (layer_slot(page, layer, LAYERS) * PAGE_SIZE + position % PAGE_SIZE) * VECTOR_DIM;
}

// Gives the first of every pair, and then the second. `out` may be `x`.
INLINE void rotate(const float *table, int type, const void *x, long at, float *out) {
  float given[ROUND_UP(ROPE_DIM, W)] ALIGNED;
  for (int i = 0; i < ROPE_DIM; i += W) store(F32, given, i, load_some(type, x, at + i, ROPE_DIM - i));
  for (int i = 0, half = ROPE_DIM / 2; i < half; i++) {
    float low = given[INTERLEAVED ? 2 * i : i], high = given[INTERLEAVED ? 2 * i + 1 : half + i];
    float cos = table[i], sin = table[half + i];
    out[i] = low * cos - high * sin, out[half + i] = high * cos + low * sin;
  }
}
