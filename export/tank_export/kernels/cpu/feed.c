// Puts tokens that an earlier step drew into the rows of this one.
#include "numbers.h"

struct arguments {
  const int32_t *rows, *tokens;
  int32_t *out;
  long row_count, group_x, group_y, group_z;
};

INLINE void feed(const struct arguments *a) {
  for (long i = 0; i < a->row_count * ROW_FIELDS; i++)
    a->out[i] = i % ROW_FIELDS == TOKEN && a->rows[i] < 0 ? a->tokens[~a->rows[i]] : a->rows[i];
}
