// Linear layers on row-major weights, read where the parameter file is mapped.
//
// `prepare` normalizes and rounds the rows into f32. For a few rows, `few_rows` streams the weights once
// and takes dot products along K. For more, the rows are transposed into panels and `many_rows` multiplies
// them by weights that it widens a tile at a time.
#include "linear.h"

// Weights are decoded a chunk of four vectors at a time, in whatever order of columns is cheapest, and a
// prepared row has that same order. A packed row has several parts, read side by side. Where a part does not
// end on a chunk, its last chunk overlaps the one before, and the prepared row has zeros for the overlap.
#define CHUNK (4 * W)
#define SPAN (K / PARTS)
#define PADDED_SPAN ROUND_UP(SPAN, CHUNK)
#define PADDED_K (PARTS * PADDED_SPAN)
// The bytes of all planes at one place of a part.
#define PLACE_BYTES (PLANES * size_of(STORAGE))
#define ROW_BYTES ((long)SPAN * PLACE_BYTES)
#define DEPTH 256

// One chunk of one matrix row, on its way to f32.
struct chunk {
  words halves[2] ALIGNED;
  const char *at;
  // For a part shorter than a chunk: its bytes and then zeros, for each plane.
  char padded[SPAN < CHUNK ? PLANES : 0][4 * CHUNK];
  vf block_scales[4];
};

INLINE void hold_halves(struct chunk *chunk, words even, words odd) {
  chunk->halves[0] = even, chunk->halves[1] = odd;
  READ_FROM_MEMORY(chunk->halves);
}

#include DECODER

INLINE long chunk_start(long k) { return SPAN == PADDED_SPAN || SPAN < CHUNK ? k : MIN(k, SPAN - CHUNK); }

// Puts a chunk's columns into the order of the decoded weights: the even ones, then the odd ones.
INLINE void reorder(vf v[4]) {
  if (!IN_PAIRS) return;
  vf even = __builtin_shufflevector(v[0], v[1], EVEN_LANES), odd = __builtin_shufflevector(v[0], v[1], ODD_LANES);
  v[1] = __builtin_shufflevector(v[2], v[3], EVEN_LANES), v[3] = __builtin_shufflevector(v[2], v[3], ODD_LANES);
  v[0] = even, v[2] = odd;
}

// The factor of a row's norm, and the scale of its fp8 codes.
struct row_scales { float norm, codes; };

INLINE struct row_scales measure(const struct arguments *a, long row) {
  struct row_scales scales = {NORM ? norm_factor(DTYPE, a->x, row_start(a, row), K, EPS) : 1, 1};
  if (ACTIVATIONS == STATIC) scales.codes = *a->input_scale;
  if (ACTIVATIONS == DYNAMIC || ACTIVATIONS == POW2) {
    vf top = 1e-12f;
    for (long k = 0; k < K; k += W) top = at_least(top, magnitude(normalized(a, row, scales.norm, k, K - k)));
    vf scale = largest(top) / largest_of(STORAGE);
    scales.codes = (ACTIVATIONS == POW2 ? (vf)(((vi)scale + 0x7FFFFF) & 0x7F800000) : scale)[0];
  }
  return scales;
}

INLINE void round_chunk(const struct arguments *a, long row, struct row_scales scales, long padded_k, vf out[4]) {
  long part = PARTS == 1 ? 0 : padded_k / PADDED_SPAN, k = padded_k - part * PADDED_SPAN, start = chunk_start(k);
  UNROLL for (int i = 0; i < 4; i++) {
    vf values = normalized(a, row, scales.norm, part * SPAN + start + i * W, SPAN < CHUNK ? SPAN - i * W : W);
    if (SPAN != PADDED_SPAN) values = pick(LANE_IDS + (int)(start + i * W) >= (int)k, values, 0.f);
    out[i] = ACTIVATIONS == WIDE ? round_to(DTYPE, values) : round_to(STORAGE, values / scales.codes) * scales.codes;
  }
  reorder(out);
}

INLINE void prepare_row(const struct arguments *a, long row, float *prepared) {
  struct row_scales scales = measure(a, row);
  for (long k = 0; k < PADDED_K; k += CHUNK) round_chunk(a, row, scales, k, (vf *)(prepared + k));
}

INLINE void prepare(const struct arguments *a) { prepare_row(a, a->group_x, a->prepared + a->group_x * PADDED_K); }

// Past the matrix's end, its last row stands in.
INLINE long row_of(const struct slab *slab, long i) {
  return slab->first + (RAGGED ? MIN(i, slab->count - 1) : i);
}

INLINE void read_chunk(struct chunk *chunk, const struct slab *slab, long n, int part, long k) {
  k = chunk_start(k);
  chunk->at = slab->weight + n * ROW_BYTES + k * size_of(STORAGE);
  if (SPAN < CHUNK) {
    for (int plane = 0; plane < PLANES; plane++)
      for (int i = 0; i < 4 * CHUNK; i++) chunk->padded[plane][i] = i < SPAN * size_of(STORAGE) ? chunk->at[plane * SPAN + i] : 0;
    chunk->at = (const char *)chunk->padded;
  }
  decode(chunk, SPAN < CHUNK ? 4 * CHUNK : SPAN * size_of(STORAGE), part);
  if (SCALING == BLOCK) {
    const float *scales = (const float *)slab->scale + n / BLOCK_ROWS * CEIL_DIV(K, BLOCK_COLUMNS);
    if (BLOCK_COLUMNS % CHUNK == 0 && SPAN == PADDED_SPAN) {
      UNROLL for (int i = 0; i < 4; i++) chunk->block_scales[i] = scales[k / BLOCK_COLUMNS];
    } else {
      for (int i = 0; i < CHUNK; i++) chunk->block_scales[i / W][i % W] = scales[MIN(k + i, K - 1) / BLOCK_COLUMNS];
      reorder(chunk->block_scales);
    }
  }
}

// Vector `i` of a chunk, divided by `CODE_FACTOR`.
INLINE vf weights(const struct chunk *chunk, int i) {
  return SCALING == BLOCK ? decoded(chunk, i) * chunk->block_scales[i] : decoded(chunk, i);
}

// `height` rows by a slab, into `sums[row][column]` as vectors that are still to be summed.
// Matrix rows that are taken together lie far apart: memory is faster with several streams.
INLINE void dot_products(const struct slab *slab, const float *x, int height, int streams, vf sums[][COLUMNS]) {
  for (int i = 0; i < COLUMNS / streams; i++) {
    vf held[8][4] = {{0}};
    for (long k = 0; k < PADDED_SPAN; k += CHUNK)
      UNROLL for (int part = 0; part < PARTS; part++) {
        struct chunk chunks[4];
        UNROLL for (int s = 0; s < 4; s++) if (s < streams) {
          long n = row_of(slab, i + s * (COLUMNS / streams));
          // From the end of its run of rows, a stream goes on to the same run of the next slab.
          long run = COLUMNS / streams * ROW_BYTES, far = MIN(AHEAD, run);
          long skip = i * ROW_BYTES + k * PLACE_BYTES + far >= run ? COLUMNS * ROW_BYTES - run : 0;
          const char *ahead = slab->weight + n * ROW_BYTES + k * PLACE_BYTES + far + skip;
          UNROLL for (int line = 0; line < CHUNK * PLACE_BYTES; line += 64)
            if (part == 0) __builtin_prefetch(ahead + line);
          read_chunk(&chunks[s], slab, n, part, k);
        }
        UNROLL for (int j = 0; j < 4; j++) {
          vf w[4];
          UNROLL for (int s = 0; s < 4; s++) if (s < streams) w[s] = weights(&chunks[s], j);
          UNROLL for (int m = 0; m < 8; m++) if (m < height) {
            vf values = load(F32, x, m * PADDED_K + part * PADDED_SPAN + k + j * W);
            UNROLL for (int s = 0; s < 4; s++) if (s < streams) held[height == 1 ? j % 2 : m][s] += w[s] * values;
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
    for (int i = 0; i * W < slabs[0].count; i++) finish(a, slabs, row + m, i * W, totals[m][i], CODE_FACTOR);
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

// An instruction set may have matrix products, and for those its own layout of a panel.
#ifdef PANEL_PRODUCT
#include PANEL_PRODUCT
#else
#define OWN_PANELS 0
#define store_own_chunks(...)
#define add_own_tile(...)
#endif

// Half of a panel `[PADDED_K][PANEL]`. Rows past the end repeat the last.
INLINE void prepare_panels(const struct arguments *a) {
  float *panel = a->prepared + a->group_x / 2 * PADDED_K * PANEL + a->group_x % 2 * W;
  struct row_scales scales[W];
  for (int m = 0; m < W; m++) scales[m] = measure(a, MIN(a->group_x * W + m, a->rows - 1));
  for (long k = 0; k < PADDED_K; k += CHUNK) {
    vf chunks[W][4] ALIGNED, square[W];
    for (int m = 0; m < W; m++) round_chunk(a, MIN(a->group_x * W + m, a->rows - 1), scales[m], k, chunks[m]);
    if (OWN_PANELS) store_own_chunks(panel - a->group_x % 2 * W, a->group_x % 2, k, chunks, scales);
    else for (int i = 0; i < 4; i++) {
      UNROLL for (int m = 0; m < W; m++) square[m] = chunks[m][i];
      transpose(square);
      UNROLL for (int j = 0; j < W; j++) store(F32, panel, (k + i * W + j) * PANEL, square[j]);
    }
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
          if (OWN_PANELS) {
            add_own_tile(&slabs[s], i, part, start, depth, a->prepared + first_panel * PADDED_K * PANEL, panels, sums[s]);
            continue;
          }
          // While these matrix rows are multiplied, the next ones are fetched.
          long step = CEIL_DIV(HELD * ROW_BYTES, PADDED_K);
          const char *ahead = slabs[s].weight + (slabs[s].first + i + HELD) * ROW_BYTES + (part * PADDED_SPAN + start) * step;
          for (int j = 0; j < HELD; j++)
            for (long k = 0; k < depth; k += CHUNK) {
              long n = row_of(&slabs[s], i + j);
              struct chunk chunk;
              read_chunk(&chunk, &slabs[s], n, part, start + k);
              UNROLL for (int v = 0; v < 4; v++) store(F32, tile[j], k + v * W, weights(&chunk, v));
            }
          for (long p = 0; p < panels; p++) {
            const float *panel = a->prepared + ((first_panel + p) * PADDED_K + part * PADDED_SPAN + start) * PANEL;
            multiply_fetching(HELD, &sums[s][p][i], tile[0], DEPTH, 1, (const vf(*)[2])panel, depth, ahead, step);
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
        finish(a, slabs, row + m, i, (vf[2]){square[0][m], square[SLABS - 1][m]}, CODE_FACTOR);
    }
}
