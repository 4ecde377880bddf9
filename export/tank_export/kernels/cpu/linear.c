// Linear layers on row-major weights, read where the parameter file is mapped.
//
// `prepare` normalizes and rounds the rows into f32. For a few rows, `few_rows` streams the weights once
// and takes dot products along K. For more, the rows are transposed into panels and `many_rows` multiplies
// them by weights that it widens a tile at a time.
#include "numbers.h"

struct arguments {
  const void *x, *norm, *residual, *weight0, *weight1, *weight2, *scale0, *scale1, *scale2, *bias0, *bias1, *bias2;
  const float *input_scale, *delta;
  float *prepared;
  void *out;
  long rows, has_delta, group_x, group_y, group_z;
};

// An fp6 row is four quarters, read side by side. A prepared row is its parts, each padded with zeros.
#define PARTS (STORAGE == FP6 ? 4 : 1)
#define SPAN (K / PARTS)
#define PADDED_SPAN ROUND_UP(SPAN, 2 * W)
#define PADDED_K (PARTS * PADDED_SPAN)
#define ROW_BYTES (STORAGE == FP6 ? 3L * SPAN : (long)K * size_of(STORAGE))
#define DEPTH 256

INLINE vf normalized(const struct arguments *a, long row, float factor, long k, long count) {
  vf values = load_some(DTYPE, a->x, row * K + k, count);
  return NORM ? values * factor * load_some(NORM, a->norm, k, count) : values;
}

// The factor of a row's norm, and the scale of its fp8 codes.
struct row_scales { float norm, codes; };

INLINE struct row_scales measure(const struct arguments *a, long row) {
  struct row_scales scales = {NORM ? norm_factor(DTYPE, a->x, row * K, K, EPS) : 1, 1};
  if (ACTIVATIONS == STATIC) scales.codes = *a->input_scale;
  if (ACTIVATIONS == DYNAMIC || ACTIVATIONS == POW2) {
    vf top = 1e-12f;
    for (long k = 0; k < K; k += W) top = at_least(top, magnitude(normalized(a, row, scales.norm, k, K - k)));
    vf scale = largest(top) / largest_of(STORAGE);
    scales.codes = (ACTIVATIONS == POW2 ? (vf)(((vi)scale + 0x7FFFFF) & 0x7F800000) : scale)[0];
  }
  return scales;
}

INLINE vf rounded(const struct arguments *a, long row, struct row_scales scales, long padded_k) {
  long part = PARTS == 1 ? 0 : padded_k / PADDED_SPAN, k = padded_k - part * PADDED_SPAN;
  vf values = normalized(a, row, scales.norm, part * SPAN + k, SPAN == PADDED_SPAN ? W : SPAN - k);
  return ACTIVATIONS == WIDE ? round_to(DTYPE, values) : round_to(STORAGE, values / scales.codes) * scales.codes;
}

INLINE void prepare_row(const struct arguments *a, long row, float *prepared) {
  struct row_scales scales = measure(a, row);
  for (long k = 0; k < PADDED_K; k += W) store(F32, prepared, k, rounded(a, row, scales, k));
}

INLINE void prepare(const struct arguments *a) { prepare_row(a, a->group_x, a->prepared + a->group_x * PADDED_K); }

// Half of a panel `[PADDED_K][PANEL]`. Rows past the end repeat the last.
INLINE void prepare_panels(const struct arguments *a) {
  float *panel = a->prepared + a->group_x / 2 * PADDED_K * PANEL + a->group_x % 2 * W;
  struct row_scales scales[W];
  for (int i = 0; i < W; i++) scales[i] = measure(a, MIN(a->group_x * W + i, a->rows - 1));
  for (long k = 0; k < PADDED_K; k += W) {
    vf tile[W] ALIGNED;
    for (int i = 0; i < W; i++) tile[i] = rounded(a, MIN(a->group_x * W + i, a->rows - 1), scales[i], k);
    transpose(tile);
    UNROLL for (int i = 0; i < W; i++) store(F32, panel, (k + i) * PANEL, tile[i]);
  }
}

// A workgroup's outputs: up to COLUMNS rows of one matrix, from `first` on.
struct slab {
  const char *weight;
  const void *scale, *bias;
  long first, count;
  // Where the matrix starts among the concatenated outputs.
  long offset;
};

INLINE struct slab slab_of(const struct arguments *a, int matrix, long index) {
  long outputs = matrix == 0 ? N0 : matrix == 1 ? N1 : N2;
  return (struct slab){
      matrix == 0 ? a->weight0 : matrix == 1 ? a->weight1 : a->weight2,
      matrix == 0 ? a->scale0 : matrix == 1 ? a->scale1 : a->scale2,
      matrix == 0 ? a->bias0 : matrix == 1 ? a->bias1 : a->bias2,
      index * COLUMNS, MIN(COLUMNS, outputs - index * COLUMNS), matrix == 0 ? 0 : matrix == 1 ? N0 : N0 + N1};
}

// With a gate, a workgroup has the same slab of both matrices.
#define SLABS (GATE ? 2 : 1)

INLINE struct slab find_slab(const struct arguments *a, long index, int which) {
  if (GATE || index < CEIL_DIV(N0, COLUMNS)) return slab_of(a, which, index);
  index -= CEIL_DIV(N0, COLUMNS);
  return index < CEIL_DIV(N1, COLUMNS) ? slab_of(a, 1, index) : slab_of(a, 2, index - CEIL_DIV(N1, COLUMNS));
}

// Past the matrix's end, its last row stands in.
INLINE long row_of(const struct slab *slab, long i) {
  return slab->first + (N0 % COLUMNS || N1 % COLUMNS || N2 % COLUMNS ? MIN(i, slab->count - 1) : i);
}

VECTOR(pair_u8, uint8_t, 2 * W);
VECTOR(pair_i8, int8_t, 2 * W);
VECTOR(pair_u16, uint16_t, 2 * W);
VECTOR(pair_i16, int16_t, 2 * W);
struct pair { vf low, high; };

// 2W weights, divided by `half_factor`. For fp6, `p` is in the first of three planes.
INLINE struct pair decode(const char *p, long plane_stride, int part) {
  if (STORAGE != FP6 && !is_fp8(STORAGE)) return (struct pair){load(STORAGE, p, 0), load(STORAGE, p, W)};
  pair_u16 halves;
#define PLANE(i) convert(*(const pair_u8 *)(p + (i) * plane_stride), pair_u16)
  if (STORAGE != FP6) halves = FP8_AS_HALF((pair_u16)convert(*(const pair_i8 *)p, pair_i16));
  else if (part < 3) halves = (PLANE(part) << 8) & 0x9F00;
  else halves = (PLANE(0) << 3 & 0x300) | (PLANE(1) << 5 & 0xC00) | (PLANE(2) << 7 & 0x1000) | (PLANE(2) << 9 & 0x8000);
  // Without this the compiler splits the integer work in two as well.
  __asm__("" : "+v"(halves));
  return (struct pair){convert((vhalf)halves.lo, vf), convert((vhalf)halves.hi, vf)};
}

INLINE struct pair weights_at(const struct slab *slab, long n, int part, long k) {
  const char *p = slab->weight + n * ROW_BYTES + k * size_of(STORAGE);
  struct pair w;
  if (SPAN == PADDED_SPAN || __builtin_expect(k + 2 * W <= SPAN, 1)) {
    w = decode(p, SPAN, part);
  } else {
    char tail[3][8 * W] = {{0}};
    for (int plane = 0; plane < (STORAGE == FP6 ? 3 : 1); plane++)
      _Pragma("clang loop unroll(disable) vectorize(disable)") for (long i = 0; i < (SPAN - k) * size_of(STORAGE); i++)
        tail[plane][i] = p[plane * SPAN + i];
    w = decode(tail[0], sizeof tail[0], part);
  }
  if (SCALING == BLOCK) {
    const float *scales = (const float *)slab->scale + n / BLOCK_ROWS * CEIL_DIV(K, BLOCK_COLUMNS);
    if (BLOCK_COLUMNS % (2 * W) == 0) w.low *= scales[k / BLOCK_COLUMNS], w.high *= scales[k / BLOCK_COLUMNS];
    else for (int i = 0; i < W; i++) {
      w.low[i] *= scales[MIN(k + i, K - 1) / BLOCK_COLUMNS], w.high[i] *= scales[MIN(k + W + i, K - 1) / BLOCK_COLUMNS];
    }
  }
  return w;
}

// Scales W sums of one row, from the slab's column `i` on, and does the rest of the op.
INLINE void finish(const struct arguments *a, const struct slab slabs[SLABS], long row, long i, vf y[SLABS]) {
  long n = slabs[0].first + i, count = N0 % W || N1 % W || N2 % W ? slabs[0].count - i : W;
  UNROLL for (int s = 0; s < SLABS; s++) {
    y[s] *= half_factor(STORAGE);
    if (SCALING == ROW) y[s] *= load_some(STORAGE == FP6 ? F16 : F32, slabs[s].scale, n, count);
    if (SCALING == TENSOR) y[s] *= *(const float *)slabs[s].scale;
    if (BIAS) y[s] += load_some(BIAS, slabs[s].bias, n, count);
    if (a->has_delta) y[s] += load_some(F32, a->delta, row * (N0 + N1 + N2) + slabs[s].offset + n, count);
  }
  vf result = GATE ? gated(GATE, y[0], y[SLABS - 1]) : y[0];
  long at = row * (GATE ? N0 : N0 + N1 + N2) + slabs[0].offset + n;
  if (RESIDUAL) result += load_some(OUT_DTYPE, a->residual, at, count);
  store_some(OUT_DTYPE, a->out, at, count, result);
}

// `height` rows by a slab, into `sums[row][column]` as vectors that are still to be summed.
// Matrix rows that are taken together lie far apart: memory is faster with several streams.
INLINE void dot_products(const struct slab *slab, const float *x, int height, int streams, vf sums[][COLUMNS]) {
  for (int i = 0; i < COLUMNS / streams; i++) {
    vf held[8][4] = {{0}};
    for (long k = 0; k < PADDED_SPAN; k += 2 * W) {
      UNROLL for (int s = 0; s < 4; s++) if (s < streams) {
        long n = row_of(slab, i + s * (COLUMNS / streams));
        const char *ahead = slab->weight + n * ROW_BYTES + k * (STORAGE == FP6 ? 3 : size_of(STORAGE)) + PREFETCH;
        UNROLL for (int line = 0; line < 2 * W * (STORAGE == FP6 ? 3 : size_of(STORAGE)); line += 64)
          __builtin_prefetch(ahead + line);
        UNROLL for (int part = 0; part < PARTS; part++) {
          struct pair w = weights_at(slab, n, part, k);
          UNROLL for (int m = 0; m < 8; m++) if (m < height) {
            const float *values = x + m * PADDED_K + part * PADDED_SPAN + k;
            held[m][s] += w.low * load(F32, values, 0);
            held[height == 1 ? 1 : m][s] += w.high * load(F32, values, W);
          }
        }
      }
    }
    UNROLL for (int s = 0; s < 4; s++) if (s < streams) {
      if (height == 1) held[0][s] += held[1][s];
      UNROLL for (int m = 0; m < 8; m++) if (m < height) sums[m][i + s * (COLUMNS / streams)] = held[m][s];
    }
  }
}

INLINE void row_block(const struct arguments *a, long index, const float *x, long row, int height, int streams) {
  struct slab slabs[SLABS];
  vf sums[8][COLUMNS] ALIGNED, totals[8][COLUMNS / W][SLABS] ALIGNED;
  for (int s = 0; s < SLABS; s++) {
    slabs[s] = find_slab(a, index, s);
    dot_products(&slabs[s], x, height, streams, sums);
    for (int m = 0; m < height; m++)
      for (int i = 0; i < COLUMNS / W; i++) totals[m][i][s] = sum_each(&sums[m][i * W]);
  }
  for (int m = 0; m < height && row + m < a->rows; m++)
    for (int i = 0; i * W < slabs[0].count; i++) finish(a, slabs, row + m, i * W, totals[m][i]);
}

// `prepared` has a multiple of 8 rows. What the spare ones hold is multiplied, and dropped.
INLINE void few_rows(const struct arguments *a) {
  for (long row = 0; row < a->rows;) {
    const float *x = a->prepared + row * PADDED_K;
    if (a->rows - row == 1) row_block(a, a->group_x, x, row, 1, 4), row += 1;
    else if (a->rows - row == 2) row_block(a, a->group_x, x, row, 2, 4), row += 2;
    else if (a->rows - row <= 4 || W == 8) row_block(a, a->group_x, x, row, 4, W / 4), row += 4;
    else row_block(a, a->group_x, x, row, 8, 3), row += 8;
  }
}

// PANELS panels by one slab.
INLINE void many_rows(const struct arguments *a) {
  long first_panel = a->group_y * PANELS, panels = MIN(PANELS, CEIL_DIV(a->rows, PANEL) - first_panel);
  struct slab slabs[SLABS];
  vf sums[SLABS][PANELS][COLUMNS][2] ALIGNED;
  float tile[HELD][DEPTH] ALIGNED;
  for (int s = 0; s < SLABS; s++) {
    slabs[s] = find_slab(a, a->group_x, s);
    for (long p = 0; p < panels; p++)
      for (int i = 0; i < COLUMNS; i++) sums[s][p][i][0] = sums[s][p][i][1] = 0;
    for (int i = 0; i < slabs[s].count; i += HELD)
      for (int part = 0; part < PARTS; part++)
        for (long start = 0; start < PADDED_SPAN; start += DEPTH) {
          long depth = MIN(DEPTH, PADDED_SPAN - start);
          for (int j = 0; j < HELD; j++)
            for (long k = 0; k < depth; k += 2 * W) {
              long n = row_of(&slabs[s], i + j);
              __builtin_prefetch(slabs[s].weight + (n + HELD) * ROW_BYTES + (start + k) * size_of(STORAGE), 0, 2);
              struct pair w = weights_at(&slabs[s], n, part, start + k);
              store(F32, tile[j], k, w.low), store(F32, tile[j], k + W, w.high);
            }
          for (long p = 0; p < panels; p++) {
            const float *panel = a->prepared + ((first_panel + p) * PADDED_K + part * PADDED_SPAN + start) * PANEL;
            multiply_panel(HELD, &sums[s][p][i], tile[0], DEPTH, 1, (const vf(*)[2])panel, depth);
          }
        }
  }
  for (long half = 0; half < 2 * panels; half++)
    for (int i = 0; i < slabs[0].count; i += W) {
      vf square[SLABS][W] ALIGNED;
      for (int s = 0; s < SLABS; s++) {
        UNROLL for (int j = 0; j < W; j++) square[s][j] = sums[s][half / 2][i + j][half % 2];
        transpose(square[s]);
      }
      for (long m = 0, row = first_panel * PANEL + half * W; m < W && row + m < a->rows; m++)
        finish(a, slabs, row + m, i, (vf[2]){square[0][m], square[SLABS - 1][m]});
    }
}
