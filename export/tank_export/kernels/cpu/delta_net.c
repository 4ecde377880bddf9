// A gated delta net. A prompt goes in chunks, each of which passes over a head's state twice.
#include "recurrence.h"

#define KEY_WIDTH (KEY_HEADS * KEY_DIM)
#define WIDTH (VALUE_HEADS * VALUE_DIM)

INLINE void convolve(const struct arguments *a) {
  if (!convolve_row(a, 1)) return;
  float *mixed = a->mixed + a->group_x * CHANNELS;
  for (long at = 0; at < 2 * KEY_WIDTH; at += KEY_DIM) {
    float factor = norm_factor(F32, mixed, at, KEY_DIM, 1e-6f / KEY_DIM) / (at < KEY_WIDTH ? KEY_DIM : __builtin_sqrtf(KEY_DIM));
    for (int i = 0; i < KEY_DIM; i += W) store_some(F32, mixed, at + i, KEY_DIM - i, factor * load_some(F32, mixed, at + i, KEY_DIM - i));
  }
}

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
    float fade = m < count ? exponential(load_some(DECAY, a->decay, head, 1) * softplus(rate))[0] : 1;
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

INLINE void recur(const struct arguments *a) { FOR_EACH_CHUNK(a, KEY_DIM * VALUE_DIM, recur_chunk); }

// Norms and gates a row, and keeps its input.
INLINE void finish(const struct arguments *a) {
  long row = a->group_x, position = field(a, row, POSITION);
  for (long at = 0; at < WIDTH; at += VALUE_DIM) {
    float factor = norm_factor(F32, a->raw, row * WIDTH + at, VALUE_DIM, EPS);
    for (long i = 0; i < VALUE_DIM; i += W) {
      long count = VALUE_DIM - i;
      vf normed = load_some(F32, a->raw, row * WIDTH + at + i, count) * factor * load_some(NORM, a->norm, i, count);
      vf result = gated(SILU, load_some(DTYPE, a->x, row * ROW_WIDTH + CHANNELS + at + i, count), normed);
      store_some(DTYPE, a->out, row * WIDTH + at + i, count, position < 0 ? 0 : result);
    }
  }
  keep_input(a, row);
}
