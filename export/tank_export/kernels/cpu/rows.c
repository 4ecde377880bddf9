// The small ops, one workgroup a row.
#include "numbers.h"

struct arguments {
  const void *table, *first, *second, *x, *norm, *q_norm, *k_norm, *residual, *projected, *embedded, *bias, *features;
  const float *scale, *gate;
  const int32_t *indices, *places;
  const int64_t *tokens, *seq_lens, *start_positions, *seq_block_ids;
  int32_t *rows, *pages, *outputs;
  void *out;
  long layer, level, length, blocks, group_x, group_y, group_z;
};

#ifdef KERNEL_embedding
INLINE void embedding(const struct arguments *a) {
  long row = a->group_x, token = a->rows[row * ROW_FIELDS + TOKEN];
  for (long i = 0; i < K; i += W) {
    vf values = load_some(STORAGE, a->table, token * K + i, K - i);
    if (is_fp8(STORAGE)) values *= a->scale[token];
    store_some(DTYPE, a->out, row * K + i, K - i, values * (float)MULTIPLIER);
  }
}
#endif

#ifdef KERNEL_grouped_embedding
#include "decoders/grouped.h"

INLINE void grouped_embedding(const struct arguments *a) {
  long row = a->group_x, token = a->rows[row * ROW_FIELDS + TOKEN];
  struct column column = column_at(a->table, a->scale, token / W * W);
  struct pipeline pipeline;
  for (long chunk = -STAGES; chunk < CHUNKS; chunk++) {
    vf weights[CHUNK];
    float own[CHUNK];
    advance(&column, chunk, &pipeline);
    if (chunk < 0) continue;
    dequantize(column, chunk, weights);
    for (int i = 0; i < CHUNK; i++) own[i] = weights[i][token % W] * (float)MULTIPLIER;
    for (int i = 0; i < CHUNK; i += W) store(DTYPE, a->out, row * K + chunk * CHUNK + i, load(F32, own, i));
  }
}
#endif

#ifdef KERNEL_take_rows
INLINE void take_rows(const struct arguments *a) {
  const char *restrict from = (const char *)a->x + a->indices[a->group_x] * (long)BYTES;
  char *restrict to = (char *)a->out + a->group_x * BYTES;
  for (long i = 0; i < BYTES; i++) to[i] = from[i];
}
#endif

#ifdef KERNEL_rope_table
// Taylor series in double precision, on an angle brought within a half turn of zero.
INLINE void rope_table(const struct arguments *a) {
  static const float usual[] = FREQUENCIES, stretched[] = LONG_FREQUENCIES;
  static const int axes[] = AXES;
  const long half = sizeof usual / sizeof *usual;
  const int32_t *row = a->rows + a->group_x * ROW_FIELDS;
  const float *frequencies = SWITCH && row[EXTENT] > SWITCH ? stretched : usual;
  float *out = (float *)a->out + a->group_x * 2 * half;
  for (long i = 0; i < half; i++) {
    int offset = a->places ? a->places[a->group_x * PLACE_FIELDS + FIRST_AXIS + axes[i]] : 0;
    double angle = (float)(row[POSITION] + offset) * frequencies[i], cos = 1, sin = 1;
    angle -= __builtin_rint(angle * 0.15915494309189535) * 6.283185307179586;
    UNROLL for (int n = 24; n > 0; n -= 2) {
      cos = 1 - cos * angle * angle * (1.0 / (n * (n - 1)));
      sin = 1 - sin * angle * angle * (1.0 / (n * (n + 1)));
    }
    out[i] = (float)cos * (float)MAGNITUDE, out[half + i] = (float)(sin * angle) * (float)MAGNITUDE;
  }
}
#endif

#ifdef KERNEL_join
INLINE void join(const struct arguments *a) {
  long row = a->group_x, at = row * (GATE ? FIRST : FIRST + SECOND);
  for (long i = 0; i < FIRST; i += W) {
    vf values = load_some(DTYPE, a->first, row * FIRST + i, FIRST - i);
    if (GATE) values = gated(GATE, values, load_some(DTYPE, a->second, row * SECOND + i, SECOND - i));
    store_some(DTYPE, a->out, at + i, FIRST - i, values);
  }
  for (long i = 0; !GATE && i < SECOND; i += W)
    store_some(DTYPE, a->out, at + FIRST + i, SECOND - i, load_some(DTYPE, a->second, row * SECOND + i, SECOND - i));
}
#endif

#ifdef KERNEL_add_norm
INLINE void add_norm(const struct arguments *a) {
  long at = a->group_x * WIDTH;
  float factor = norm_factor(DTYPE, a->x, at, WIDTH, EPS);
  for (long i = 0; i < WIDTH; i += W) {
    vf normalized = load_some(DTYPE, a->x, at + i, WIDTH - i) * factor * load_some(NORM, a->norm, i, WIDTH - i);
    if (a->residual) normalized += load_some(DTYPE, a->residual, at + i, WIDTH - i);
    store_some(DTYPE, a->out, at + i, WIDTH - i, SCALE ? normalized * load_some(SCALE, a->scale, 0, 1)[0] : normalized);
  }
}
#endif

#ifdef KERNEL_layer_norm
INLINE void layer_norm(const struct arguments *a) {
  long at = a->group_x * WIDTH;
  vf total = 0, squares = 0;
  for (long i = 0; i < WIDTH; i += W) total += load_some(DTYPE, a->x, at + i, WIDTH - i);
  float mean = sum(total) / WIDTH;
  for (long i = 0; i < WIDTH; i += W) {
    vf centered = pick(LANE_IDS < (int)(WIDTH - i), load_some(DTYPE, a->x, at + i, WIDTH - i) - mean, 0.f);
    squares += centered * centered;
  }
  float factor = 1 / __builtin_sqrtf(sum(squares) / WIDTH + (float)EPS);
  for (long i = 0, count = WIDTH; count > 0; i += W, count -= W) {
    vf normalized = (load_some(DTYPE, a->x, at + i, count) - mean) * factor * load_some(NORM, a->norm, i, count);
    store_some(DTYPE, a->out, at + i, count, normalized + load_some(NORM, a->bias, i, count));
  }
}
#endif

#ifdef KERNEL_put_features
INLINE void put_features(const struct arguments *a) {
  long at = a->group_x * WIDTH, index = a->places[a->group_x * PLACE_FIELDS + FEATURE] - 1;
  for (long i = 0, count = WIDTH; count > 0; i += W, count -= W) {
    vf values = index < 0 || a->level ? load_some(DTYPE, a->x, at + i, count) : 0.f;
    if (index >= 0) values += load_some(DTYPE, a->features, (index * LEVELS + a->level) * WIDTH + i, count);
    store_some(DTYPE, a->out, at + i, count, values);
  }
}
#endif

#ifdef KERNEL_norm_qk
// One of q, k and v.
INLINE void norm_qk(const struct arguments *a) {
  long part = a->group_y, width = part ? KV_WIDTH : Q_WIDTH, at = a->group_x * (Q_WIDTH + 2 * KV_WIDTH) + (part ? Q_WIDTH + (part - 1) * KV_WIDTH : 0);
  float factor = norm_factor(DTYPE, a->x, at, width, EPS);
  for (long i = 0; i < width; i += W) {
    vf values = load_some(DTYPE, a->x, at + i, width - i);
    store_some(DTYPE, a->out, at + i, width - i, part == 2 ? values : values * factor * load_some(NORM, part ? a->k_norm : a->q_norm, i, width - i));
  }
}
#endif

#ifdef KERNEL_add_gated
INLINE void add_gated(const struct arguments *a) {
  vf share = 1.f / (1.f + exponential(-a->gate[a->group_x]));
  for (long i = 0, at = a->group_x * WIDTH; i < WIDTH; i += W)
    store_some(DTYPE, a->out, at + i, WIDTH - i, load_some(DTYPE, a->residual, at + i, WIDTH - i) + share * load_some(DTYPE, a->x, at + i, WIDTH - i));
}
#endif

#ifdef KERNEL_gate_input
INLINE void gate_input(const struct arguments *a) {
  long at = a->group_x * WIDTH, own = (a->group_x * LAYERS + a->layer) * WIDTH;
  float factor = norm_factor(DTYPE, a->projected, own, WIDTH, EPS);
  for (long i = 0, count = WIDTH; count > 0; i += W, count -= W) {
    vf mixed = load_some(DTYPE, a->projected, own + i, count) * factor * load_some(NORM, a->norm, i, count);
    mixed = (mixed + load_some(DTYPE, a->embedded, own + i, count)) * 0.70710678f;
    store_some(DTYPE, a->out, at + i, count, gated(GATE, load_some(DTYPE, a->x, at + i, count), mixed));
  }
}
#endif

#ifdef KERNEL_soft_cap
INLINE void soft_cap(const struct arguments *a) {
  for (long i = 0, at = a->group_x * WIDTH; i < WIDTH; i += W) {
    vf x = load_some(F32, a->x, at + i, WIDTH - i), fade = exponential(magnitude(x) * (-2 / (float)CAP));
    // An infinite logit comes from a fault, so it stays visible as NaN.
    store_some(F32, a->out, at + i, WIDTH - i, pick(x < 0, -(float)CAP, (float)CAP) * (1.f - fade) / (1.f + fade) + (x - x));
  }
}
#endif

#ifdef KERNEL_ragged
// One sequence of `PrefillRows` or `DecodeRows`.
INLINE void ragged(const struct arguments *a) {
  long sequence = a->group_x, extent = a->seq_lens[sequence];
  for (long i = 0; i < a->length; i++) {
    long row = sequence * a->length + i, position = i + (a->start_positions ? a->start_positions[sequence] : 0);
    int32_t *fields = a->rows + row * ROW_FIELDS;
    fields[TOKEN] = position < extent ? a->tokens[row] : 0;
    fields[POSITION] = position < extent ? position : -1;
    fields[FIRST_PAGE] = sequence * a->blocks * PAGE_PARTS, fields[ADAPTER] = -1, fields[EXTENT] = extent;
    a->outputs[row] = row;
  }
  for (long i = sequence * a->blocks; i < (sequence + 1) * a->blocks; i++)
    for (int part = 0; part < PAGE_PARTS; part++) a->pages[i * PAGE_PARTS + part] = a->seq_block_ids[i] * PAGE_PARTS + part;
}
#endif
