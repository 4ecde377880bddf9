// What recurrent layers share: the state in a page, a short convolution, and the walk over a step's rows.
// The constants are the fields of `StateLayout`.
#pragma once
#include "numbers.h"

struct arguments {
  const void *x, *ba, *conv, *conv_bias, *decay, *step_bias, *skip, *norm;
  const int32_t *rows, *pages;
  // `mixed` has each row's channels after the convolution, and `raw` its result before the norm.
  float *cache, *mixed, *raw, *spare;
  void *out;
  long layer, decode_rows, row_count, group_x, group_y, group_z;
};

INLINE long field(const struct arguments *a, long row, int which) { return a->rows[row * ROW_FIELDS + which]; }

// The state in the page that has `position` of the sequence of `row`.
INLINE float *state_at(const struct arguments *a, long row, long position) {
  long page = a->pages[field(a, row, FIRST_PAGE) + position / PAGE_SIZE];
  return a->cache + layer_slot(page, a->layer, LAYERS) * (MATRICES + TAPS * CHANNELS);
}

INLINE float *input_at(const struct arguments *a, long row, long position) {
  return state_at(a, row, position) + MATRICES + position % TAPS * CHANNELS;
}

// Whether this step also computes the position that is `offset` from that of `row`.
INLINE int has(const struct arguments *a, long row, long offset) {
  long other = row + offset, position = field(a, row, POSITION) + offset;
  return other >= 0 && other < a->row_count && position >= 0 && field(a, other, POSITION) == position &&
         field(a, other, FIRST_PAGE) == field(a, row, FIRST_PAGE);
}

INLINE vf sigmoid(vf x) { return 1.f / (1.f + exponential(-x)); }
INLINE vf softplus(vf x) { return at_least(x, 0.f) + logarithm(1.f + exponential(-magnitude(x))); }

// The convolution's inputs in `row`, from the channel `c` on.
INLINE vf fresh_input(const struct arguments *a, long row, long c) {
  vf values = load_some(DTYPE, a->x, row * ROW_WIDTH + FIRST_COLUMN + c, CHANNELS - c);
  return FACTOR_COLUMN ? values * load_some(DTYPE, a->x, row * ROW_WIDTH + FACTOR_COLUMN + c, CHANNELS - c) : values;
}

// Fills the workgroup's row of `mixed`. Returns 0 for padding.
INLINE int convolve_row(const struct arguments *a, int silu) {
  long row = a->group_x, position = field(a, row, POSITION);
  if (position < 0) return 0;
  const float *held[TAPS];
  for (int age = 0; age < TAPS; age++) held[age] = age > position || has(a, row, -age) ? 0 : input_at(a, row, position - age);
  for (long c = 0; c < CHANNELS; c += W) {
    float taps[TAPS * W] ALIGNED;
    UNROLL for (int i = 0; i < TAPS; i++) store(F32, taps, i * W, load_some(CONV, a->conv, c * TAPS + i * W, (CHANNELS - c) * TAPS - i * W));
    vf total = CONV_BIAS ? load_some(CONV_BIAS, a->conv_bias, c, CHANNELS - c) : 0, tap;
    UNROLL for (int age = 0; age < TAPS; age++) if (age <= position) {
      UNROLL for (int i = 0; i < W; i++) tap[i] = taps[i * TAPS + TAPS - 1 - age];
      total += tap * (held[age] ? load_some(F32, held[age], c, CHANNELS - c) : fresh_input(a, row - age, c));
    }
    store_some(F32, a->mixed, row * CHANNELS + c, CHANNELS - c, silu ? total * sigmoid(total) : total);
  }
  return 1;
}

// Keeps a row's input for later steps, unless a later row of this step takes that place.
INLINE void keep_input(const struct arguments *a, long row) {
  long position = field(a, row, POSITION), known = field(a, row, EXTENT);
  if (position < 0 || position >= known) return;
  if (position % PAGE_SIZE + TAPS < PAGE_SIZE && position + TAPS < known && has(a, row, TAPS)) return;
  for (long c = 0; c < CHANNELS; c += W) store_some(F32, input_at(a, row, position), c, CHANNELS - c, fresh_input(a, row, c));
}

#define CHUNK 8

// A workgroup takes one head, whose state has `size` elements. It has a row that is alone in its sequence, or else all the other rows in
// turn. A chunk has one page of one sequence, or only proposals, whose state goes to `spare`. This is a macro so that `advance` is inlined.
#define FOR_EACH_CHUNK(a, size, advance)                                                                                          \
  long head = a->group_x, own = head * (size), count;                                                                             \
  float *state = 0;                                                                                                               \
  long alone = a->decode_rows - (a->decode_rows && has(a, a->decode_rows - 1, 1));                                                \
  for (long row = a->group_y; a->group_y <= alone && row < (a->group_y < alone ? a->group_y + 1 : a->row_count); row += count) {  \
    long position = field(a, row, POSITION), known = field(a, row, EXTENT);                                                       \
    for (count = 1; count < CHUNK && (position + count) % PAGE_SIZE && position + count != known && has(a, row, count);) count++; \
    if (position < 0) continue;                                                                                                   \
    const float *before = position > known ? state : position ? state_at(a, row, position - 1) + own : 0;                         \
    state = (position < known ? state_at(a, row, position) : a->spare) + own;                                                     \
    if (count > 1) advance(a, row, count, CHUNK, head, before, state);                                                            \
    else advance(a, row, 1, 1, head, before, state);                                                                              \
  }
