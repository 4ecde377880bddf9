// The log-probabilities of a row's token and of its likeliest ones, one workgroup a row.
#include "numbers.h"

struct arguments {
  const float *logits;
  const int32_t *tokens;
  int32_t *best;
  float *scores;
  long group_x, group_y, group_z;
};

INLINE vf logits_at(const float *logits, long i) {
  return pick(LANE_IDS + (int)i < VOCAB, load_some(F32, logits, i, VOCAB - i), -INFINITY);
}

INLINE void score(const struct arguments *a) {
  const float *logits = a->logits + a->group_x * VOCAB;
  int32_t *best = a->best + a->group_x * TOP;
  float *scores = a->scores + a->group_x * (1 + TOP), *values = scores + 1;
  for (int place = 0; place < TOP; place++) values[place] = -INFINITY, best[place] = 0;
  for (long i = 0; i < VOCAB; i += W) {
    if (!__builtin_reduce_or(logits_at(logits, i) > values[TOP - 1])) continue;
    for (long token = i; token < MIN(i + W, VOCAB); token++) {
      int place = TOP;
      for (; place > 0 && logits[token] > values[place - 1]; place--)
        if (place < TOP) values[place] = values[place - 1], best[place] = best[place - 1];
      if (place < TOP) values[place] = logits[token], best[place] = token;
    }
  }
  float top = values[0];
  vf total = 0;
  for (long i = 0; i < VOCAB; i += W) total += exponential(logits_at(logits, i) - top);
  float log_total = logarithm(sum(total))[0];
  scores[0] = logits[a->tokens[a->group_x]];
  for (int place = 0; place <= TOP; place++) scores[place] = scores[place] - top - log_total;
}
