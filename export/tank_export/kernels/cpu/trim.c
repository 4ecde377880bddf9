// Rules out the tokens that are far less likely than the best.
#include "numbers.h"

struct arguments {
  const float *logits, *reach;
  float *out;
  long group_x, group_y, group_z;
};

INLINE void trim(const struct arguments *a) {
  long first = a->group_x * VOCAB;
  vf best = -INFINITY;
  for (long i = 0; i < VOCAB; i += W)
    best = at_least(best, pick(LANE_IDS < (int)(VOCAB - i), load_some(F32, a->logits, first + i, VOCAB - i), -INFINITY));
  float least = largest(best) - a->reach[a->group_x];
  for (long i = 0; i < VOCAB; i += W) {
    vf logits = load_some(F32, a->logits, first + i, VOCAB - i);
    store_some(F32, a->out, first + i, VOCAB - i, pick(logits < least, -INFINITY, logits));
  }
}
