// Chooses each row's experts, sorts the choices by expert, and sums what the experts gave.
#include "numbers.h"

struct arguments {
  const float *logits;
  const void *preference, *factors, *terms, *residual;
  // By choice, which is `row * CHOSEN + slot`: its weight, and its place once the choices are sorted.
  float *weights;
  int32_t *places;
  // The row of each place, and the tiles: runs of at most HEIGHT places that have one expert.
  int32_t *members;
  struct tile *tiles;
  void *out;
  long rows, tile_count, group_x, group_y, group_z;
};

#ifdef KERNEL_route
#define PADDED ROUND_UP(EXPERTS, W)

// The first of the largest keys that is not yet taken. It takes that one, even if all are NaN.
INLINE int take_best(const float *keys, char *taken, int count) {
  int best = -1;
  for (int i = 0; i < count; i++)
    if (!taken[i] && (best < 0 || keys[i] > keys[best])) best = i;
  taken[best] = 1;
  return best;
}

INLINE void choose(const struct arguments *a, long row) {
  const float *logits = a->logits + row * EXPERTS;
  float scores[PADDED], keys[PADDED], top = logits[0], total = 0;
  char taken[EXPERTS] = {0};
  for (int e = 0; e < EXPERTS; e++) top = MAX(top, logits[e]);
  for (int e = 0; e < EXPERTS; e += W) {
    vf x = load_some(F32, logits, e, EXPERTS - e);
    store(F32, scores, e, SCORING == SOFTMAX ? exponential(x - top) : 1.f / (1.f + exponential(-x)));
  }
  // Given weights are minus infinity for the experts that are not chosen, so only a NaN counts there.
  for (int e = 0; e < EXPERTS; e++) total += SCORING != GIVEN ? scores[e] : logits[e] != logits[e] ? logits[e] : 0;
  for (int e = 0; e < EXPERTS; e++) {
    // In each case a logit that is NaN reaches every weight.
    scores[e] = SCORING == SOFTMAX ? scores[e] / total : (SCORING == GIVEN ? logits[e] : scores[e]) + 0 * total;
    keys[e] = PREFERENCE ? scores[e] + load_some(PREFERENCE, a->preference, e, 1)[0] : GROUPS > 1 ? scores[e] : logits[e];
  }
  if (GROUPS > 1) {
    enum { SIZE = EXPERTS / GROUPS };
    float merits[GROUPS] = {0};
    char kept[GROUPS] = {0};
    for (int g = 0; g < GROUPS; g++)
      for (int i = 0; i < MIN(2, SIZE); i++) merits[g] += keys[g * SIZE + take_best(keys + g * SIZE, taken + g * SIZE, SIZE)];
    for (int g = 0; g < CHOSEN_GROUPS; g++) take_best(merits, kept, GROUPS);
    for (int e = 0; e < EXPERTS; e++) taken[e] = !kept[e / SIZE];
  }
  int32_t *ids = a->places + row * CHOSEN;
  total = 1e-20f;
  for (int i = 0; i < CHOSEN; i++) total += scores[ids[i] = take_best(keys, taken, EXPERTS)];
  for (int i = 0; i < CHOSEN; i++) {
    float factor = FACTORS ? load_some(FACTORS, a->factors, ids[i], 1)[0] : 1;
    a->weights[row * CHOSEN + i] = (float)SCALE * scores[ids[i]] / (NORMALIZED ? total : 1) * factor;
  }
}

// One workgroup. Until they are sorted, `places` holds the experts.
INLINE void route(const struct arguments *a) {
  int32_t next[EXPERTS] = {0};
  for (long row = 0; row < a->rows; row++) choose(a, row);
  for (long i = 0; i < a->rows * CHOSEN; i++) next[a->places[i]]++;
  long tile = 0;
  for (int e = 0, first = 0; e < EXPERTS; e++) {
    int count = next[e];
    for (int done = 0; done < count; done += HEIGHT) a->tiles[tile++] = (struct tile){e, first + done, MIN(HEIGHT, count - done)};
    next[e] = first, first += count;
  }
  while (tile < a->tile_count) a->tiles[tile++] = (struct tile){0};
  for (long i = 0; i < a->rows * CHOSEN; i++) a->members[a->places[i] = next[a->places[i]]++] = i / CHOSEN;
}
#else
INLINE void mix(const struct arguments *a) {
  for (long i = 0, first = a->group_x * CHOSEN; i < WIDTH; i += W) {
    vf total = a->residual ? load_some(DTYPE, a->residual, a->group_x * WIDTH + i, WIDTH - i) : 0;
    for (long choice = first; choice < first + CHOSEN; choice++)
      total += a->weights[choice] * load_some(DTYPE, a->terms, (long)a->places[choice] * WIDTH + i, WIDTH - i);
    store_some(DTYPE, a->out, a->group_x * WIDTH + i, WIDTH - i, total);
  }
}
#endif
