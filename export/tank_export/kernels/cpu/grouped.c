// Linear layers on codes in groups. `prepare` rounds each 32 inputs to int8, and `product` multiplies integers.
//
// A chunk of W outputs is decoded into registers once, and meets up to HEIGHT rows. Their sums lie along the
// lanes, so nothing is summed across a vector. With wide activations the chunk is widened to f32 instead.
#include "linear.h"
#include "decoders/grouped.h"

// One chunk of one row. `prepared` is `[blocks of HEIGHT rows][CHUNKS][the block's rows]` of them.
struct piece {
  union { int32_t quads[8]; float values[ACTIVATIONS == WIDE ? CHUNK : 0]; };
  // The step of its codes, and the sum of the rounded values under each scale.
  float step[ACTIVATIONS == WIDE ? 0 : 2], sums[ACTIVATIONS == WIDE ? 0 : 2];
};

#define SIGNED_CODES TAKES_SIGNED_CODES(LARGEST_CODE)
#define HAS_ZERO (((struct run)ZERO_RUN).type != NONE || ZERO != SIGNED_CODES * 128)
#define HAS_MINIMUM (((struct run)MINIMUM_RUN).type != NONE)
#define VECTORS (COLUMNS / W)
// The bytes of one tile's codes.
#define TILE_CODES ((long)CHUNKS * CHUNK_BYTES)

VECTOR(chunk_floats, float, CHUNK);
VECTOR(chunk_ints, int32_t, CHUNK);
VECTOR(chunk_bytes, int8_t, CHUNK);

INLINE long block_height(const struct arguments *a, long block) { return MIN(HEIGHT, a->rows - block * HEIGHT); }

INLINE struct piece *block_start(const struct arguments *a, long block) {
  return (struct piece *)a->prepared + block * HEIGHT * CHUNKS;
}

INLINE void round_piece(struct piece *piece, const vf values[CHUNK / W]) {
  vf top = 1e-30f, zero = 0;
  UNROLL for (int i = 0; i < CHUNK / W; i++) top = at_least(top, magnitude(values[i])), zero += values[i] * 0.f;
  // A value that is not finite makes the step NaN.
  float step = largest(top) / 127 + sum(zero);
  chunk_ints codes = convert(__builtin_elementwise_roundeven(*(const chunk_floats *)values / step), chunk_ints);
  chunk_bytes narrow = convert(codes, chunk_bytes);
#define QUAD(j) INPUT_OF(j, 0), INPUT_OF(j, 1), INPUT_OF(j, 2), INPUT_OF(j, 3)
  *(chunk_bytes *)piece->quads =
      __builtin_shufflevector(narrow, narrow, QUAD(0), QUAD(1), QUAD(2), QUAD(3), QUAD(4), QUAD(5), QUAD(6), QUAD(7));
  piece->step[0] = step;
  piece->sums[0] = step * __builtin_reduce_add(HALVES > 1 ? codes.lo : codes.lo + codes.hi);
  if (HALVES > 1) piece->sums[1] = step * __builtin_reduce_add(codes.hi);
}

// An instruction set may lay out rounded rows and multiply them in its own way.
#ifdef INTEGER_PRODUCT
#include INTEGER_PRODUCT
#else
INLINE void keep_piece(struct piece *place, const struct piece *piece, long row, long height) { *place = *piece; }
#define multiply_integers multiply
#endif

INLINE void prepare(const struct arguments *a) {
  long row = a->group_x, height = block_height(a, row / HEIGHT);
  struct piece *piece = block_start(a, row / HEIGHT) + row % HEIGHT;
  float factor = NORM ? norm_factor(DTYPE, a->x, row_start(a, row), K, EPS) : 1;
  for (long k = 0; k < K; k += CHUNK, piece += height) {
    vf values[CHUNK / W];
    if (REORDERED)
      for (int i = 0; i < CHUNK; i++) values[i / W][i % W] = normalized(a, row, factor, a->order[k + i], 1)[0];
    else
      UNROLL for (int i = 0; i < CHUNK / W; i++) values[i] = normalized(a, row, factor, k + i * W, W);
    struct piece rounded = {0};
    if (ACTIVATIONS != WIDE) round_piece(&rounded, values), keep_piece(piece, &rounded, row % HEIGHT, height);
    else UNROLL for (int i = 0; i < CHUNK / W; i++) store(F32, piece->values, i * W, round_to(DTYPE, values[i]));
  }
}

#ifdef INTEGER_PRODUCT
// Only wide activations reach `multiply`.
#define add_rounded add_wide
#else
// One chunk of W outputs. Each half of it stands for `scale * code - offset`.
struct decoded { vu codes[8]; vf scales[HALVES], offsets[HALVES]; };

INLINE void decode_chunk(struct column column, long chunk, struct decoded *weights) {
  chunk_quads(column, chunk, weights->codes);
  UNROLL for (int j = 0; j < 8; j++) weights->codes[j] ^= SIGNED_CODES ? 0x80808080 : 0;
  UNROLL for (int h = 0; h < HALVES; h++) {
    struct factors f = factors_at(column, chunk * CHUNK + h * 16);
    vf offset = HAS_ZERO ? (f.zero - SIGNED_CODES * 128.f) * f.scale : 0;
    weights->scales[h] = f.scale;
    weights->offsets[h] = !HAS_MINIMUM ? offset : HAS_ZERO ? offset + f.minimum : f.minimum;
  }
}

// `y` is the product of the row's codes with the scaled codes of the weights.
INLINE void add_scaled(const struct decoded *weights, const struct piece *x, vf y, vf *total) {
  y = *total + y * x->step[0];
  if (HAS_ZERO || HAS_MINIMUM) UNROLL for (int h = 0; h < HALVES; h++) y -= weights->offsets[h] * x->sums[h];
  *total = y;
}

INLINE void add_rounded(struct column column, long chunk, const struct piece *pieces, long height, vf sums[]) {
  struct decoded w;
  decode_chunk(column, chunk, &w);
  for (long m = 0; m < height; m++) {
    const struct piece *x = pieces + m;
    vf y = convert(integer_dot(w.codes, x->quads, 8 / HALVES, LARGEST_CODE), vf) * w.scales[0];
    if (HALVES > 1) y += convert(integer_dot(w.codes + 4, x->quads + 4, 4, LARGEST_CODE), vf) * w.scales[HALVES - 1];
    add_scaled(&w, x, y, &sums[m]);
  }
}
#endif

INLINE void add_wide(struct column column, long chunk, const struct piece *pieces, long height, vf sums[]) {
  vf weights[CHUNK];
  dequantize(column, chunk, weights);
  for (long m = 0; m < height; m++) {
    vf parts[4] = {0};
    UNROLL for (int i = 0; i < CHUNK; i++) parts[i % 4] += weights[i] * pieces[m].values[i];
    sums[m] += (parts[0] + parts[1]) + (parts[2] + parts[3]);
  }
}

// From the end of a tile, its stream goes on to the same tile of the next slab.
INLINE void prefetch(struct column column, long chunk) {
  long ahead = chunk * CHUNK_BYTES + MIN(AHEAD, TILE_CODES);
  const char *codes = column.codes + ahead + (ahead >= TILE_CODES ? (COLUMNS / TILE - 1) * TILE_CODES : 0);
  UNROLL for (int line = 0; line < CHUNK_BYTES; line += 64) __builtin_prefetch(codes + line);
  const char *factors = column.factors + COLUMNS / TILE * TILE_BYTES + chunk * CEIL_DIV(TILE_BYTES, CHUNKS);
  UNROLL for (int line = 0; line < CEIL_DIV(TILE_BYTES, CHUNKS); line += 64) __builtin_prefetch(factors + line);
}

// Past the matrix's end, the slab's first rows stand in.
INLINE void start_columns(const struct slab *slab, long height, struct column columns[], vf sums[][HEIGHT]) {
  UNROLL for (int v = 0; v < VECTORS; v++) {
    columns[v] = column_at(slab->weight, slab->scale, slab->first / TILE * TILE + (RAGGED && v * W >= slab->count ? 0 : v * W));
    ROLLED for (long m = 0; m < height; m++) sums[v][m] = 0;
  }
}

// The slab's tiles are read side by side, since a core fetches several streams faster than one.
INLINE void multiply(const struct slab *slab, const struct piece *pieces, long height, vf sums[][HEIGHT]) {
  struct column columns[VECTORS];
  struct pipeline pipelines[VECTORS];
  start_columns(slab, height, columns, sums);
  for (long chunk = -STAGES; chunk < CHUNKS; chunk++)
    ROLLED for (int v = 0; v < VECTORS; v++) {
      advance(&columns[v], chunk, &pipelines[v]);
      if (chunk < 0) continue;
      if (v * W % TILE == 0) prefetch(columns[v], chunk);
      (ACTIVATIONS == WIDE ? add_wide : add_rounded)(columns[v], chunk, pieces + chunk * height, height, sums[v]);
    }
}

// An instruction set may take many rows in blocks, with the same layout and the same results.
#ifdef BLOCK_PRODUCT
#include BLOCK_PRODUCT
#endif

#define MULTIPLY (ACTIVATIONS == WIDE ? multiply : multiply_integers)

INLINE void product(const struct arguments *a) {
  long height = block_height(a, a->group_y);
  struct slab slabs[SLABS];
  vf sums[SLABS][VECTORS][HEIGHT] ALIGNED;
  for (int s = 0; s < SLABS; s++) {
    slabs[s] = find_slab(a, a->group_x, s);
    if (height == 1) MULTIPLY(&slabs[s], block_start(a, a->group_y), 1, sums[s]);
#ifdef BLOCK_PRODUCT
    else if (ACTIVATIONS != WIDE && height >= LEAST_FOR_BLOCKS) multiply_blocks(&slabs[s], block_start(a, a->group_y), height, sums[s]);
#endif
    else MULTIPLY(&slabs[s], block_start(a, a->group_y), height, sums[s]);
  }
  for (long m = 0; m < height; m++)
    for (int v = 0; v * W < slabs[0].count; v++)
      finish(a, slabs, a->group_y * HEIGHT + m, v * W, (vf[2]){sums[0][v][m], sums[SLABS - 1][v][m]}, 1);
}
