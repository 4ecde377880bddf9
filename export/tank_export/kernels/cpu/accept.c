// Moves each value away from zero by the number of its sequence's proposals that the model drew.
#include "numbers.h"

struct arguments {
  const int32_t *values, *sources, *proposals, *tokens;
  int32_t *out;
  long count, group_x, group_y, group_z;
};

INLINE void accept(const struct arguments *a) {
  for (long i = 0; i < a->count; i++) {
    int32_t first = a->sources[i], end = first;
    while (first >= 0 && end < first + MOST && a->proposals[end] >= 0 && a->proposals[end] == a->tokens[end]) end++;
    a->out[i] = a->values[i] + (a->values[i] < 0 ? first - end : end - first);
  }
}
