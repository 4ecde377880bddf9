// A gated delta net. A strip of a head's state fits the first cache, so it goes through the tokens one by one:
// that takes no more products than working in chunks would.
#include "numbers.h"

struct arguments {
  const void *qkvz, *ba, *conv, *decay, *step_bias, *norm;
  const int32_t *rows, *pages;
  // `mixed` has each row's q, k and v after the convolution, and `raw` its result before the norm.
  float *cache, *mixed, *raw;
  void *out;
  long layer, row_count, group_x, group_y, group_z;
};

#define KEY_WIDTH (KEY_HEADS * KEY_DIM)
#define WIDTH (VALUE_HEADS * VALUE_DIM)
#define CHANNELS (2 * KEY_WIDTH + WIDTH)
#define ROW (CHANNELS + WIDTH)

INLINE long field(const struct arguments *a, long row, int which) { return a->rows[row * ROW_FIELDS + which]; }

// The state in the page that has `position` of the sequence of `row`.
INLINE float *state_at(const struct arguments *a, long row, long position) {
  long page = a->pages[field(a, row, FIRST_PAGE) + position / PAGE_SIZE];
  return a->cache + (page * LAYERS + a->layer) * (WIDTH * KEY_DIM + TAPS * CHANNELS);
}

INLINE float *input_at(const struct arguments *a, long row, long position) {
  return state_at(a, row, position) + WIDTH * KEY_DIM + position % TAPS * CHANNELS;
}

// Whether this step also computes the position that is `offset` from that of `row`.
INLINE int has(const struct arguments *a, long row, long offset) {
  long other = row + offset, position = field(a, row, POSITION) + offset;
  return other >= 0 && other < a->row_count && position >= 0 && field(a, other, POSITION) == position &&
         field(a, other, FIRST_PAGE) == field(a, row, FIRST_PAGE);
}

INLINE vf sigmoid(vf x) { return 1.f / (1.f + exponential(-x)); }

INLINE void convolve(const struct arguments *a) {
  long row = a->group_x, position = field(a, row, POSITION);
  if (position < 0) return;
  float *mixed = a->mixed + row * CHANNELS;
  const float *held[TAPS];
  for (int age = 0; age < TAPS; age++) held[age] = age > position || has(a, row, -age) ? 0 : input_at(a, row, position - age);
  for (long c = 0; c < CHANNELS; c += W) {
    float taps[TAPS * W] ALIGNED;
    UNROLL for (int i = 0; i < TAPS; i++) store(F32, taps, i * W, load_some(CONV, a->conv, c * TAPS + i * W, (CHANNELS - c) * TAPS - i * W));
    vf total = 0, tap;
    UNROLL for (int age = 0; age < TAPS; age++) if (age <= position) {
      UNROLL for (int i = 0; i < W; i++) tap[i] = taps[i * TAPS + TAPS - 1 - age];
      total += tap * (held[age] ? load_some(F32, held[age], c, CHANNELS - c) : load_some(DTYPE, a->qkvz, (row - age) * ROW + c, CHANNELS - c));
    }
    store_some(F32, mixed, c, CHANNELS - c, total * sigmoid(total));
  }
  for (long at = 0; at < 2 * KEY_WIDTH; at += KEY_DIM) {
    float factor = norm_factor(F32, mixed, at, KEY_DIM, 1e-6f / KEY_DIM) / (at < KEY_WIDTH ? KEY_DIM : __builtin_sqrtf(KEY_DIM));
    for (int i = 0; i < KEY_DIM; i += W) store_some(F32, mixed, at + i, KEY_DIM - i, factor * load_some(F32, mixed, at + i, KEY_DIM - i));
  }
}

// `count` rows of one sequence and one page, for one value head.
INLINE void recur_run(const struct arguments *a, long row, long count, long head) {
  long position = field(a, row, POSITION), key_head = TILED ? head % KEY_HEADS : head / (VALUE_HEADS / KEY_HEADS);
  const float *before = position ? state_at(a, row, position - 1) + head * KEY_DIM * VALUE_DIM : 0;
  float *after = state_at(a, row, position) + head * KEY_DIM * VALUE_DIM;
  for (long column = 0; column < VALUE_DIM; column += W) {
    vf state[KEY_DIM] ALIGNED;
    for (int i = 0; i < KEY_DIM; i++) state[i] = before ? load_some(F32, before, i * VALUE_DIM + column, VALUE_DIM - column) : 0;
    for (long m = row; m < row + count; m++) {
      vf rate = load_some(DTYPE, a->ba, (2 * m + 1) * VALUE_HEADS + head, 1) + load_some(STEP_BIAS, a->step_bias, head, 1);
      vf softplus = at_least(rate, 0.f) + logarithm(1.f + exponential(-magnitude(rate)));
      float fade = exponential(load_some(DECAY, a->decay, head, 1) * softplus)[0];
      float beta = sigmoid(load_some(DTYPE, a->ba, 2 * m * VALUE_HEADS + head, 1))[0];
      const float *q = a->mixed + m * CHANNELS + key_head * KEY_DIM, *k = q + KEY_WIDTH;
      long at = head * VALUE_DIM + column;
      vf known[4] = {0}, result[4] = {0};
      _Pragma("clang loop unroll_count(4)") for (int i = 0; i < KEY_DIM; i += 4)
        UNROLL for (int j = 0; j < 4; j++) if (i + j < KEY_DIM) known[j] += state[i + j] * k[i + j];
      vf value = load_some(F32, a->mixed, m * CHANNELS + 2 * KEY_WIDTH + at, VALUE_DIM - column);
      vf change = beta * (value - fade * ((known[0] + known[1]) + (known[2] + known[3])));
      _Pragma("clang loop unroll_count(4)") for (int i = 0; i < KEY_DIM; i += 4)
        UNROLL for (int j = 0; j < 4; j++) if (i + j < KEY_DIM) result[j] += (state[i + j] = state[i + j] * fade + change * k[i + j]) * q[i + j];
      store_some(F32, a->raw, m * WIDTH + at, VALUE_DIM - column, (result[0] + result[1]) + (result[2] + result[3]));
    }
    for (int i = 0; i < KEY_DIM; i++) store_some(F32, after, i * VALUE_DIM + column, VALUE_DIM - column, state[i]);
  }
}

// The first row of each sequence goes through all of them.
INLINE void recur(const struct arguments *a) {
  long row = a->group_y, position = field(a, row, POSITION), count;
  if (position < 0 || has(a, row, -1)) return;
  do {
    for (count = 1; (position + count) % PAGE_SIZE && has(a, row, count);) count++;
    recur_run(a, row, count, a->group_x);
    row += count, position += count;
  } while (has(a, row - 1, 1));
}

// Norms and gates a row, and keeps its input unless a later one of this step takes that place.
INLINE void finish(const struct arguments *a) {
  long row = a->group_x, position = field(a, row, POSITION);
  for (long at = 0; at < WIDTH; at += VALUE_DIM) {
    float factor = norm_factor(F32, a->raw, row * WIDTH + at, VALUE_DIM, EPS);
    for (long i = 0; i < VALUE_DIM; i += W) {
      long count = VALUE_DIM - i;
      vf normed = load_some(F32, a->raw, row * WIDTH + at + i, count) * factor * load_some(NORM, a->norm, i, count);
      vf result = gated(SILU, load_some(DTYPE, a->qkvz, row * ROW + CHANNELS + at + i, count), normed);
      store_some(DTYPE, a->out, row * WIDTH + at + i, count, position < 0 ? 0 : result);
    }
  }
  if (position < 0 || (position % PAGE_SIZE + TAPS < PAGE_SIZE && has(a, row, TAPS))) return;
  for (long c = 0; c < CHANNELS; c += W)
    store_some(F32, input_at(a, row, position), c, CHANNELS - c, load_some(DTYPE, a->qkvz, row * ROW + c, CHANNELS - c));
}
