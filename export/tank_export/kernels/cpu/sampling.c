// Sampling and logit constraints, one workgroup a row. ops/sampling.py defines the ranks and the noise.
#include "numbers.h"

struct arguments {
  const float *logits, *temperature_top_p, *edits;
  const int32_t *top_k_seed, *mask;
  int32_t *tokens, *ranks;
  float *logprobs, *masses, *out;
  long edit_count, group_x, group_y, group_z;
};

#define LAST_RANK ((1 << RANK_BITS) - 1)
#define DIGIT_BITS (RANK_BITS / 2)

INLINE vf logits_at(const float *logits, long i) {
  return VOCAB % W == 0 ? load(F32, logits, i) : pick(LANE_IDS + (int)i < VOCAB, load_some(F32, logits, i, VOCAB - i), -INFINITY);
}

INLINE vu mix(vu x) {
  x = (x ^ (x >> 16)) * 0x21F0AAADu;
  x = (x ^ (x >> 15)) * 0x735A2D97u;
  return x ^ (x >> 15);
}

INLINE vf gumbel(vu stream, vi ids) {
  vf uniform = at_most((convert((vi)(mix(stream + mix((vu)ids)) >> 1), vf) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
  return -logarithm(pick(uniform < 0x1p-10f, uniform * (1.f + uniform / 2.f), -logarithm(1.f - uniform)));
}

// The smallest rank at which the masses up to it, or without them the count, reach `goal`.
static int threshold(const int32_t *ranks, const float *masses, double goal) {
  int found = 0;
  for (int shift = DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    double bins[1 << DIGIT_BITS];
    for (int i = 0; i < 1 << DIGIT_BITS; i++) bins[i] = 0;
    for (long i = 0; i < VOCAB; i++) {
      unsigned digit = (unsigned)(ranks[i] - found) >> shift;
      if (digit < 1 << DIGIT_BITS) bins[digit] += masses ? masses[i] : 1;
    }
    int digit = 0;
    for (; digit < (1 << DIGIT_BITS) - 1 && bins[digit] < goal; digit++) goal -= bins[digit];
    found += digit << shift;
  }
  return found;
}

// Each lane's best score so far, and its token.
struct race { vf best; vi ids; };

INLINE void enter(struct race *race, vf scores, long i) {
  vi better = scores > race->best;
  race->best = pick(better, scores, race->best);
  race->ids = (vi)pick(better, (vf)(LANE_IDS + (int)i), (vf)race->ids);
}

INLINE int winner(struct race race) {
  return __builtin_reduce_min((vi)pick(race.best == largest(race.best), (vf)race.ids, (vf)(vi)(VOCAB - 1)));
}

INLINE int draw(const struct arguments *a, const float *logits, float top) {
  long row = a->group_x;
  float temperature = a->temperature_top_p[2 * row], top_p = a->temperature_top_p[2 * row + 1];
  const int32_t *top_k_seed = a->top_k_seed + 4 * row;
  int32_t *ranks = a->ranks + row * ROUND_UP(VOCAB, W);
  float *masses = a->masses + row * ROUND_UP(VOCAB, W);
  for (long i = 0; i < VOCAB; i += W) {
    vf steps = (top - logits_at(logits, i)) / temperature * (float)RANK_STEPS;
    *(vi *)(ranks + i) = convert(pick(steps < LAST_RANK, steps, LAST_RANK), vi);
  }
  int limit = top_k_seed[0] > 0 && top_k_seed[0] < VOCAB ? threshold(ranks, 0, top_k_seed[0]) : LAST_RANK;
  if (top_p < 1) {
    vf total = 0;
    for (long i = 0; i < VOCAB; i += W)
      total += *(vf *)(masses + i) = pick(*(vi *)(ranks + i) <= limit, exponential((logits_at(logits, i) - top) / temperature), 0.f);
    int by_mass = threshold(ranks, masses, top_p * sum(total));
    limit = MIN(limit, by_mass);
  }
  vu stream = mix(mix(mix((uint32_t)top_k_seed[1]) ^ (uint32_t)top_k_seed[2]) ^ (uint32_t)top_k_seed[3]);
  struct race race = {-INFINITY, 0};
  for (long i = 0; i < VOCAB; i += W) {
    vi kept = *(vi *)(ranks + i) <= limit;
    if (__builtin_reduce_or(kept))
      enter(&race, pick(kept, (logits_at(logits, i) - top) / temperature + gumbel(stream, LANE_IDS + (int)i), -INFINITY), i);
  }
  return winner(race);
}

INLINE void sample(const struct arguments *a) {
  const float *logits = a->logits + a->group_x * VOCAB;
  struct race race = {-INFINITY, 0};
  for (long i = 0; i < VOCAB; i += W) enter(&race, logits_at(logits, i), i);
  float top = largest(race.best);
  vf total = 0;
  for (long i = 0; i < VOCAB; i += W) total += exponential(logits_at(logits, i) - top);
  int token = a->temperature_top_p[2 * a->group_x] > 0 ? draw(a, logits, top) : winner(race);
  a->tokens[a->group_x] = token;
  a->logprobs[a->group_x] = logits[token] - top - logarithm(sum(total))[0];
}

INLINE void constrain(const struct arguments *a) {
  long row = a->group_x;
  float *out = a->out + row * VOCAB;
  for (long i = 0; i < VOCAB; i += W) {
    vi allowed = ((vi)(a->mask[row * CEIL_DIV(VOCAB, 32) + i / 32] >> i % 32) >> LANE_IDS & 1) != 0;
    store_some(F32, out, i, VOCAB - i, pick(allowed, logits_at(a->logits + row * VOCAB, i), -INFINITY));
  }
  for (long edit = row * a->edit_count; edit < (row + 1) * a->edit_count; edit++) {
    long token = a->tokens[edit];
    float penalty = a->edits[2 * edit], amount = a->edits[2 * edit + 1];
    if (token >= 0) out[token] = (out[token] > 0 ? out[token] / penalty : out[token] * penalty) + amount;
  }
}
