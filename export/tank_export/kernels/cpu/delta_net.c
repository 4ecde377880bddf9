// A gated delta net. A prompt goes in chunks, each of which passes over a head's state twice.
#include "numbers.h"

struct arguments {
  const void *qkvz, *ba, *conv, *decay, *step_bias, *norm;
  const int32_t *rows, *pages;
  // `mixed` has each row's q, k and v after the convolution, and `raw` its result before the norm.
  float *cache, *mixed, *raw, *spare;
  void *out;
  long layer, decode_rows, row_count, group_x, group_y, group_z;
};

#define KEY_WIDTH (KEY_HEADS * KEY_DIM)
#define WIDTH (VALUE_HEADS * VALUE_DIM)
#define CHANNELS (2 * KEY_WIDTH + WIDTH)
#define ROW (CHANNELS + WIDTH)

INLINE long field(const struct arguments *a, long row, int which) { return a->rows[row * ROW_FIELDS + which]; }

// The state in the page that has `position` of the sequence of `row`.
INLINE float *state_at(const struct arguments *a, long row, long position) {
  long page = a->pages[field(a, row, FIRST_PAGE) + position / PAGE_SIZE];
  return a->cache + layer_slot(page, a->layer, LAYERS) * (WIDTH * KEY_DIM + TAPS * CHANNELS);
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

#define CHUNK 8

// Up to `most` rows, for one head's `state`. What a token adds depends on what those before it added.
INLINE void recur_chunk(const struct arguments *a, long row, long count, int most, long head, const float *before, float *state) {
  const float *first = a->mixed + row * CHANNELS + (TILED ? head % KEY_HEADS : head / (VALUE_HEADS / KEY_HEADS)) * KEY_DIM;
  const float *q[CHUNK], *k[CHUNK];
  // `fades[m][n]` is what the state fades by from before token n to after token m.
  float beta[CHUNK], fades[CHUNK][CHUNK + 1], key_key[CHUNK][CHUNK], query_key[CHUNK][CHUNK];
  for (int m = 0; m < most; m++) {
    long own = MIN(m, count - 1);
    q[m] = first + own * CHANNELS, k[m] = q[m] + KEY_WIDTH;
    vf rate = load_some(DTYPE, a->ba, (2 * (row + own) + 1) * VALUE_HEADS + head, 1) + load_some(STEP_BIAS, a->step_bias, head, 1);
    vf softplus = at_least(rate, 0.f) + logarithm(1.f + exponential(-magnitude(rate)));
    float fade = m < count ? exponential(load_some(DECAY, a->decay, head, 1) * softplus)[0] : 1;
    beta[m] = m < count ? sigmoid(load_some(DTYPE, a->ba, 2 * (row + own) * VALUE_HEADS + head, 1))[0] : 0;
    fades[m][m + 1] = 1;
    for (int n = 0; n <= m; n++) fades[m][n] = fade * (m ? fades[m - 1][n] : 1);
    for (int n = 0; n <= m; n++) {
      vf keys = 0, queries = 0;
      for (int i = 0; i < KEY_DIM; i += W) {
        vf other = load_some(F32, k[n], i, KEY_DIM - i);
        keys += other * load_some(F32, k[m], i, KEY_DIM - i), queries += other * load_some(F32, q[m], i, KEY_DIM - i);
      }
      key_key[m][n] = sum(keys) * fades[m][n + 1], query_key[m][n] = sum(queries) * fades[m][n + 1];
    }
  }
  for (long column = 0; column < VALUE_DIM; column += W) {
    long width = VALUE_DIM - column, at = head * VALUE_DIM + column;
    vf known[CHUNK] = {0}, results[CHUNK] = {0}, changes[CHUNK];
    for (int i = 0; before && i < KEY_DIM; i++) {
      vf held = load_some(F32, before, i * VALUE_DIM + column, width);
      UNROLL for (int m = 0; m < CHUNK; m++) if (m < most) known[m] += held * k[m][i], results[m] += held * q[m][i];
    }
    UNROLL for (int m = 0; m < CHUNK; m++) if (m < most) {
      vf missing = load_some(F32, a->mixed, (row + MIN(m, count - 1)) * CHANNELS + 2 * KEY_WIDTH + at, width) - fades[m][0] * known[m];
      UNROLL for (int n = 0; n < CHUNK; n++) if (n < m) missing -= key_key[m][n] * changes[n];
      changes[m] = beta[m] * missing, results[m] *= fades[m][0];
      UNROLL for (int n = 0; n < CHUNK; n++) if (n <= m) results[m] += query_key[m][n] * changes[n];
      if (m < count) store_some(F32, a->raw, (row + m) * WIDTH + at, width, results[m]);
    }
    UNROLL for (int m = 0; m < CHUNK; m++) if (m < most) changes[m] *= fades[most - 1][m + 1];
    for (int i = 0; i < KEY_DIM; i++) {
      vf held = before ? load_some(F32, before, i * VALUE_DIM + column, width) * fades[most - 1][0] : 0;
      UNROLL for (int m = 0; m < CHUNK; m++) if (m < most) held += changes[m] * k[m][i];
      store_some(F32, state, i * VALUE_DIM + column, width, held);
    }
  }
}

// A row that is alone in its sequence, or else all the other rows in turn. A chunk has one page of one sequence, or only proposals,
// whose state goes to `spare`.
INLINE void recur(const struct arguments *a) {
  long head = a->group_x, own = head * KEY_DIM * VALUE_DIM, count;
  float *state = 0;
  long alone = a->decode_rows - (a->decode_rows && has(a, a->decode_rows - 1, 1));
  for (long row = a->group_y; a->group_y <= alone && row < (a->group_y < alone ? a->group_y + 1 : a->row_count); row += count) {
    long position = field(a, row, POSITION), known = field(a, row, EXTENT);
    for (count = 1; count < CHUNK && (position + count) % PAGE_SIZE && position + count != known && has(a, row, count);) count++;
    if (position < 0) continue;
    const float *before = position > known ? state : position ? state_at(a, row, position - 1) + own : 0;
    state = (position < known ? state_at(a, row, position) : a->spare) + own;
    if (count > 1) recur_chunk(a, row, count, CHUNK, head, before, state);
    else recur_chunk(a, row, 1, 1, head, before, state);
  }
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
  long known = field(a, row, EXTENT);
  if (position < 0 || position >= known) return;
  if (position % PAGE_SIZE + TAPS < PAGE_SIZE && position + TAPS < known && has(a, row, TAPS)) return;
  for (long c = 0; c < CHANNELS; c += W)
    store_some(F32, input_at(a, row, position), c, CHANNELS - c, load_some(DTYPE, a->qkvz, row * ROW + c, CHANNELS - c));
}
