// The product of codes in groups and int8 inputs on Arm. It is a part of grouped.c.
//
// A register of codes has a quad for each of four outputs, which is what `sdot` takes. Rows go in pairs, as
// `smmla` wants them: a chunk of W outputs is decoded into 16 registers, and then meets every pair. A single
// row, which is also the last of an odd number, meets the codes as they are decoded.

// Two rows of a chunk, in the place of their two pieces.
struct pair {
  // Two quads of the first row, and the same two of the second.
  i32x4 quads[4];
  // The rows alternate in these. With two scales in a chunk, the upper half of `sums` is for the second.
  f32x4 steps, sums;
};

#define HAS_RUN(role) (((struct run)role##_RUN).type != NONE)
// `sdot` needs codes to be signed, so this is subtracted from those that may not fit.
#define CODE_BIAS (LARGEST_CODE > 127 ? 128 : 0)

// Keeps the piece of row `row` of a block of `height`, whose place would be `place` if rows were not paired.
INLINE void keep_piece(struct piece *place, const struct piece *piece, long row, long height) {
  if (row == height - 1 && height % 2) return (void)(*place = *piece);
  struct pair *pair = (struct pair *)(place - row % 2);
  UNROLL for (int j = 0; j < 8; j++) ((int32_t *)pair->quads)[j / 2 * 4 + row % 2 * 2 + j % 2] = piece->quads[j];
  UNROLL for (int h = 0; h < 2; h++) {
    ((float *)&pair->steps)[2 * h + row % 2] = piece->step[0];
    ((float *)&pair->sums)[2 * h + row % 2] = piece->sums[h % HALVES];
  }
}

// From two quads of four outputs, gives both quads of the lower or the `upper` two, as `smmla` takes them.
INLINE u8x16 zip(u8x16 first, u8x16 second, int upper) {
  i32x4 a = (i32x4)first, b = (i32x4)second;
  return (u8x16)(upper ? __builtin_shufflevector(a, b, 2, 6, 3, 7) : __builtin_shufflevector(a, b, 0, 4, 1, 5));
}

// The codes of four outputs, the lower or upper `half` of a column, before any table. They may be `zipped`.
INLINE void unpack(struct column column, long chunk, int half, int zipped, u8x16 quads[8]) {
  // Where two quads lie alike in two words, there are fewer words to zip than quads.
  const int zips_words = zipped && !CODEBOOK_VECTOR && HIGH_BITS != 1;
#if CODEBOOK_VECTOR
  vu both[8];
  unpack_quads(column, chunk, both);
  UNROLL for (int j = 0; j < 8; j++) quads[j] = (u8x16)(half ? both[j].hi : both[j].lo);
#else
  const u8x16 (*stored)[TILE / 4] = (const void *)(column.codes + chunk * CHUNK_BYTES);
  u8x16 planes[BITS];
  UNROLL for (int i = 0; i < BITS; i++) planes[i] = zips_words ? zip(stored[i & ~1][half], stored[i | 1][half], i % 2) : stored[i][half];
#define FIELD(first, bits, j) (planes[(first) + (j) % (bits)] >> (uint8_t)((j) / (bits) * (bits)))
#if LOW_BITS == 4 && HIGH_BITS
  // Quads j and j + 4 have the two nibbles of one low word, and so of one high word once that is masked.
  UNROLL for (int j = 0; j < 4; j++) {
    u8x16 high = FIELD(4, HIGH_BITS, j) & (uint8_t)(((1 << HIGH_BITS) - 1) * 0x11);
    quads[j] = planes[j], quads[j + 4] = high;
    __asm__("sli %0.16b, %1.16b, #4" : "+w"(quads[j]) : "w"(high));
    __asm__("sri %0.16b, %1.16b, #4" : "+w"(quads[j + 4]) : "w"(planes[j]));
  }
#else
  UNROLL for (int j = 0; j < 8; j++) {
    quads[j] = FIELD(0, LOW_BITS, j) & (uint8_t)((1 << LOW_BITS) - 1);
#if HIGH_BITS
    quads[j] |= (FIELD(LOW_BITS, HIGH_BITS, j) & (uint8_t)((1 << HIGH_BITS) - 1)) << LOW_BITS;
#endif
  }
#endif
#endif
  UNROLL for (int j = 0; j < 8; j += 2) if (zipped && !zips_words) {
    u8x16 lower = zip(quads[j], quads[j + 1], 0);
    quads[j + 1] = zip(quads[j], quads[j + 1], 1), quads[j] = lower;
  }
}

// The same codes after any table, and less `center`.
INLINE void decode(struct column column, long chunk, int half, int zipped, uint8_t center, u8x16 quads[8]) {
  unpack(column, chunk, half, zipped, quads);
#if BYTE_TABLE
  UNROLL for (int j = 0; j < 8; j++) quads[j] = tbl((u8x16)TABLE - center, quads[j]);
#else
  UNROLL for (int j = 0; j < 8; j++) quads[j] -= center;
#endif
}

// Adds a chunk of one row to `sums`, and its minimums to `minimums`, both without their outer factors.
INLINE void add_row(struct column column, long chunk, const struct piece *x, vf *sums, vf *minimums) {
  // Subtracting is free in a table, and `usdot` needs none.
  const int center = BYTE_TABLE ? ZERO : I8MM ? 0 : CODE_BIAS;
  const i32x4 *inputs = (const i32x4 *)x->quads;
  i32x4 dots[HALVES][2] = {0};
  UNROLL for (int half = 0; half < 2; half++) {
    u8x16 quads[8];
    decode(column, chunk, half, 0, center, quads);
    UNROLL for (int j = 0; j < 8; j++) {
      i32x4 *dot = &dots[j * HALVES / 8][half];
      *dot = CODE_BIAS && !center ? usdot(*dot, quads[j], inputs[j / 4], j % 4) : sdot(*dot, quads[j], inputs[j / 4], j % 4);
    }
  }
  UNROLL for (int h = 0; h < HALVES; h++) {
    long input = chunk * CHUNK + h * 16;
    vf y = convert(JOIN(dots[h][0], dots[h][1]), vf) * x->step[0];
    if (HAS_RUN(ZERO) || ZERO != center) y -= (FACTOR(ZERO, ZERO) - (float)center) * x->sums[h];
    *sums += y * FACTOR(SCALE, 1);
    if (HAS_RUN(MINIMUM)) *minimums += FACTOR(MINIMUM, 0) * x->sums[h];
  }
}

// One tile by one row, whose pieces are `stride` apart.
INLINE void multiply_row(struct column columns[2], const struct piece *x, long stride, vf totals[2]) {
  const long span = HAS_RUN(OUTER_SCALE) ? MIN(CHUNKS, ((struct run)OUTER_SCALE_RUN).span / CHUNK) : CHUNKS;
  struct pipeline pipelines[2];
  totals[0] = totals[1] = 0;
  for (long chunk = -STAGES; chunk < 0; chunk++)
    UNROLL for (int v = 0; v < 2; v++) advance(&columns[v], chunk, &pipelines[v]);
  for (long first = 0; first < CHUNKS; first += span) {
    vf sums[2] = {0}, minimums[2] = {0};
    _Pragma("clang loop unroll(disable)") for (long chunk = first; chunk < first + span; chunk++, x += stride)
      UNROLL for (int v = 0; v < 2; v++) {
        advance(&columns[v], chunk, &pipelines[v]);
        add_row(columns[v], chunk, x, &sums[v], &minimums[v]);
      }
    UNROLL for (int v = 0; v < 2; v++) {
      struct column column = columns[v];
      long input = first * CHUNK;
      totals[v] += sums[v] * (FACTOR(OUTER_SCALE, 1) * (float)UNIT);
      if (HAS_RUN(MINIMUM)) totals[v] -= minimums[v] * FACTOR(OUTER_MINIMUM, 1);
    }
  }
}

// The sums of a pair and W outputs are four registers. `smmla` gives both rows of two outputs in each, and
// `sdot` one row of four. These two give what register `i` needs of the outputs' and of the rows' values.
INLINE f32x4 of_outputs(vf values, int i) {
  f32x4 four = (I8MM ? i / 2 : i % 2) ? values.hi : values.lo;
  return !I8MM ? four : i % 2 ? four.zzww : four.xxyy;
}

INLINE f32x4 of_rows(f32x4 values, int i, int upper) {
  return !I8MM ? (f32x4)values[2 * upper + i / 2] : HALVES == 1 ? values : upper ? values.zwzw : values.xyxy;
}

// The dot products for register `i`, over the quads of the chunk's scale `h`.
INLINE i32x4 pair_dots(u8x16 codes[2][8], const struct pair *x, int i, int h) {
  i32x4 dots = 0;
  UNROLL for (int step = 0; step < 4 / HALVES; step++) {
    int j = h * 2 + step;
    if (I8MM) dots = smmla(dots, codes[i / 2][2 * j + i % 2], x->quads[j]);
    else UNROLL for (int k = 0; k < 2; k++) dots = sdot(dots, codes[i % 2][2 * j + k], x->quads[j], i / 2 * 2 + k);
  }
  return dots;
}

INLINE void add_pairs_of_rows(struct column column, long chunk, const struct pair *x, long pairs, f32x4 (*sums)[4]) {
  // All pairs share the cost of subtracting a fixed zero here.
  const int center = HAS_RUN(ZERO) ? CODE_BIAS : ZERO;
  u8x16 codes[2][8];
  vf scales[HALVES], offsets[HALVES];
  UNROLL for (int half = 0; half < 2; half++) decode(column, chunk, half, I8MM, center, codes[half]);
  UNROLL for (int h = 0; h < HALVES; h++) {
    struct factors f = factors_at(column, chunk * CHUNK + h * 16);
    scales[h] = f.scale;
    offsets[h] = HAS_RUN(ZERO) ? (f.zero - (float)center) * f.scale + f.minimum : f.minimum;
  }
  __builtin_assume(pairs > 0);
  _Pragma("clang loop unroll(disable)") for (const struct pair *end = x + pairs; x < end; x++, sums++) {
    const struct pair rows = *x;
    f32x4 held[4];
    UNROLL for (int i = 0; i < 4; i++) {
      f32x4 y = convert(pair_dots(codes, &rows, i, 0), f32x4) * of_outputs(scales[0], i);
      if (HALVES > 1) y += convert(pair_dots(codes, &rows, i, 1), f32x4) * of_outputs(scales[HALVES - 1], i);
      held[i] = (*sums)[i] + y * (I8MM ? rows.steps : of_rows(rows.steps, i, 0));
      if (HAS_RUN(ZERO) || HAS_RUN(MINIMUM))
        UNROLL for (int h = 0; h < HALVES; h++) held[i] -= of_outputs(offsets[h], i) * of_rows(rows.sums, i, h);
    }
    UNROLL for (int i = 0; i < 4; i++) (*sums)[i] = held[i];
  }
}

// One tile by the pairs among `height` rows.
INLINE void multiply_pairs(struct column columns[2], const struct piece *pieces, long height, vf sums[2][HEIGHT]) {
  struct pipeline pipelines[2];
  for (long m = 0; m < height; m++) sums[0][m] = sums[1][m] = 0;
  for (long chunk = -STAGES; chunk < CHUNKS; chunk++)
    UNROLL for (int v = 0; v < 2; v++) {
      advance(&columns[v], chunk, &pipelines[v]);
      if (chunk >= 0) add_pairs_of_rows(columns[v], chunk, (const struct pair *)(pieces + chunk * height), height / 2, (f32x4(*)[4])sums[v]);
    }
  for (long m = 0; I8MM && m + 1 < height; m += 2)
    UNROLL for (int v = 0; v < 2; v++) {
      vf low = sums[v][m], high = sums[v][m + 1];
      sums[v][m] = __builtin_shufflevector(low, high, EVEN_LANES), sums[v][m + 1] = __builtin_shufflevector(low, high, ODD_LANES);
    }
}

// A tile is one stream of bytes, which Arm's cores fetch ahead by themselves.
INLINE void multiply_integers(const struct slab *slab, const struct piece *pieces, long height, vf sums[][HEIGHT]) {
  for (long n = 0; n < slab->count; n += TILE, sums += 2) {
    // The slab starts on a tile. Saying so lets the compiler load both columns through one pointer.
    long first = (unsigned long)(slab->first + n) / TILE * TILE;
    struct column left = column_at(slab->weight, slab->scale, first);
    struct column columns[2] = {{left.codes, left.factors, 0}, {left.codes + 4 * W, left.factors, W}};
    if (height > 1) multiply_pairs(columns, pieces, height, sums);
    if (height % 2) {
      vf totals[2];
      multiply_row(columns, pieces + height - 1, height, totals);
      sums[0][height - 1] = totals[0], sums[1][height - 1] = totals[1];
    }
  }
}
