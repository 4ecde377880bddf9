// Mamba-2. A prompt goes in chunks, each of which passes over a head's state once.
#include "recurrence.h"

#define WIDTH (HEADS * HEAD_DIM)
#define GROUP_WIDTH (WIDTH / GROUPS)

INLINE void convolve(const struct arguments *a) { convolve_row(a, 1); }

// Up to `most` rows, for one head's `state`. A row reads the state before the chunk, and what the rows up to it add.
INLINE void recur_chunk(const struct arguments *a, long row, long count, int most, long head, const float *before, float *state) {
  const float *first = a->mixed + row * CHANNELS + WIDTH + head / (HEADS / GROUPS) * STATE_SIZE;
  const float *b[CHUNK], *c[CHUNK];
  float decay = load_some(DECAY, a->decay, head, 1)[0], skip = load_some(SKIP, a->skip, head, 1)[0];
  // `fades[m][n]` is what the state fades by from before token n to after token m.
  float steps[CHUNK], fades[CHUNK][CHUNK + 1], weights[CHUNK][CHUNK];
  for (int m = 0; m < most; m++) {
    long own = MIN(m, count - 1);
    b[m] = first + own * CHANNELS, c[m] = b[m] + GROUPS * STATE_SIZE;
    vf rate = load_some(DTYPE, a->x, (row + own) * ROW_WIDTH + WIDTH + CHANNELS + head, 1) + load_some(STEP_BIAS, a->step_bias, head, 1);
    steps[m] = m < count ? softplus(rate)[0] : 0;
    float fade = exponential(decay * steps[m])[0];
    fades[m][m + 1] = 1;
    for (int n = 0; n <= m; n++) fades[m][n] = fade * (m ? fades[m - 1][n] : 1);
    for (int n = 0; n <= m; n++) {
      vf products = 0;
      for (int i = 0; i < STATE_SIZE; i += W) products += load_some(F32, b[n], i, STATE_SIZE - i) * load_some(F32, c[m], i, STATE_SIZE - i);
      weights[m][n] = sum(products) * fades[m][n + 1] * steps[n] + (n == m ? skip : 0);
    }
  }
  for (long column = 0; column < HEAD_DIM; column += W) {
    long width = HEAD_DIM - column, at = head * HEAD_DIM + column;
    vf x[CHUNK], changes[CHUNK], results[CHUNK] = {0};
    UNROLL for (int m = 0; m < CHUNK; m++) if (m < most) {
      x[m] = load_some(F32, a->mixed, (row + MIN(m, count - 1)) * CHANNELS + at, width);
      changes[m] = x[m] * (steps[m] * fades[most - 1][m + 1]);
    }
    for (int i = 0; i < STATE_SIZE; i++) {
      vf held = before ? load_some(F32, before, i * HEAD_DIM + column, width) : 0, next = held * fades[most - 1][0];
      UNROLL for (int m = 0; m < CHUNK; m++) if (m < most) results[m] += held * c[m][i], next += changes[m] * b[m][i];
      store_some(F32, state, i * HEAD_DIM + column, width, next);
    }
    UNROLL for (int m = 0; m < CHUNK; m++) if (m < most) {
      results[m] *= fades[m][0];
      UNROLL for (int n = 0; n < CHUNK; n++) if (n <= m) results[m] += weights[m][n] * x[n];
      if (m < count) store_some(F32, a->raw, (row + m) * WIDTH + at, width, results[m]);
    }
  }
}

INLINE void recur(const struct arguments *a) { FOR_EACH_CHUNK(a, STATE_SIZE * HEAD_DIM, recur_chunk); }

// Gates a row, norms each of its groups, and keeps its input.
INLINE void finish(const struct arguments *a) {
  long row = a->group_x, live = field(a, row, POSITION) >= 0;
  float *raw = a->raw + row * WIDTH;
  for (long i = 0; i < WIDTH; i += W) {
    vf result = gated(SILU, load_some(DTYPE, a->x, row * ROW_WIDTH + i, WIDTH - i), load_some(F32, raw, i, WIDTH - i));
    store_some(F32, raw, i, WIDTH - i, live ? result : 0);
  }
  for (long at = 0; at < WIDTH; at += GROUP_WIDTH) {
    float factor = norm_factor(F32, raw, at, GROUP_WIDTH, EPS);
    for (long i = 0; i < GROUP_WIDTH; i += W) {
      long count = GROUP_WIDTH - i;
      vf normed = load_some(F32, raw, at + i, count) * factor * load_some(NORM, a->norm, at + i, count);
      store_some(DTYPE, a->out, row * WIDTH + at + i, count, normed);
    }
  }
  keep_input(a, row);
}
