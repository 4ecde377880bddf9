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

// A nibble less 8 is the same nibble with its top bit flipped, read as signed. Such codes come out times 16.
#define IN_HIGH_NIBBLES(center) (BITS == 4 && !BYTE_TABLE && (center) == 8)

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

// Keeps the compiler from merging the steps before and after, which makes more or slower instructions of them.
INLINE u8x16 opaque(u8x16 x) {
  __asm__("" : "+w"(x));
  return x;
}

// From two quads of W outputs, gives both quads of two outputs in each register, as `smmla` takes them.
INLINE bytes zip(bytes first, bytes second, int upper) {
  vi a = (vi)first, b = (vi)second;
  return (bytes)(upper ? __builtin_shufflevector(a, b, 2, 10, 3, 11, 6, 14, 7, 15) : __builtin_shufflevector(a, b, 0, 8, 1, 9, 4, 12, 5, 13));
}

// A chunk's codes before any table. They may be `zipped`. `center` matters only to those in high nibbles.
INLINE void unpack(struct column column, long chunk, int zipped, int center, bytes quads[8]) {
  // Where two quads lie alike in two words, there are fewer words to zip than quads.
  const int zips_words = zipped && !CODEBOOK_VECTOR && HIGH_BITS != 1;
#if CODEBOOK_VECTOR
  unpack_quads(column, chunk, (vu *)quads);
#else
  const bytes (*stored)[TILE / W] = (const void *)(column.codes + chunk * CHUNK_BYTES);
  bytes planes[BITS];
  UNROLL for (int i = 0; i < BITS; i++) planes[i] = zips_words ? zip(*stored[i & ~1], *stored[i | 1], i % 2) : *stored[i];
  UNROLL for (int i = 0; i < BITS; i++) if (IN_HIGH_NIBBLES(center))
    planes[i] = JOIN_BYTES(opaque(planes[i].lo ^ 0x88), opaque(planes[i].hi ^ 0x88));
#define FIELD(first, bits, j) (planes[(first) + (j) % (bits)] >> (uint8_t)((j) / (bits) * (bits)))
#if LOW_BITS == 4 && HIGH_BITS
  // Quads j and j + 4 have the two nibbles of one low word, and so of one high word once that is masked.
  UNROLL for (int j = 0; j < 4; j++) {
    bytes low = planes[j], high = FIELD(4, HIGH_BITS, j) & (uint8_t)(((1 << HIGH_BITS) - 1) * 0x11);
    quads[j] = JOIN_BYTES(sli(low.lo, high.lo), sli(low.hi, high.hi));
    quads[j + 4] = JOIN_BYTES(sri(high.lo, low.lo), sri(high.hi, low.hi));
  }
#else
  UNROLL for (int j = 0; j < 8; j++) {
    quads[j] = FIELD(0, LOW_BITS, j) & (uint8_t)((1 << LOW_BITS) - 1);
    if (IN_HIGH_NIBBLES(center)) quads[j] = j < 4 ? planes[j % BITS] << 4 : planes[j % BITS] & 0xF0;
#if HIGH_BITS
    quads[j] |= (FIELD(LOW_BITS, HIGH_BITS, j) & (uint8_t)((1 << HIGH_BITS) - 1)) << LOW_BITS;
#endif
  }
#endif
#endif
  UNROLL for (int j = 0; j < 8; j += 2) if (zipped && !zips_words) {
    bytes lower = zip(quads[j], quads[j + 1], 0);
    quads[j + 1] = zip(quads[j], quads[j + 1], 1), quads[j] = lower;
  }
}

// The same codes after any table and less `center`, for the lower four outputs and for the upper.
INLINE void decode(struct column column, long chunk, int zipped, uint8_t center, u8x16 codes[2][8]) {
  bytes quads[8];
  unpack(column, chunk, zipped, center, quads);
  UNROLL for (int j = 0; j < 8; j++)
    UNROLL for (int half = 0; half < 2; half++) {
      u8x16 quad = half ? quads[j].hi : quads[j].lo;
      if (center && BITS < 8) quad = opaque(quad);
#if BYTE_TABLE
      codes[half][j] = tbl((u8x16)TABLE - center, quad);
#else
      codes[half][j] = IN_HIGH_NIBBLES(center) ? quad : quad - center;
#endif
    }
}

// Adds a chunk of one row to `sums`, and its minimums to `minimums`, both without their outer factors.
INLINE void add_row(struct column column, long chunk, const struct piece *x, vf *sums, vf *minimums) {
  // Subtracting is free in a table, and `usdot` needs none.
  const int center = BYTE_TABLE ? ZERO : I8MM ? 0 : CODE_BIAS;
  const i32x4 *inputs = (const i32x4 *)x->quads;
  i32x4 dots[HALVES][2] = {0};
  u8x16 codes[2][8];
  decode(column, chunk, 0, center, codes);
  UNROLL for (int j = 0; j < 8; j++)
    UNROLL for (int half = 0; half < 2; half++) {
      i32x4 *dot = &dots[j * HALVES / 8][half];
      *dot = CODE_BIAS && !center ? usdot(*dot, codes[half][j], inputs[j / 4], j % 4) : sdot(*dot, codes[half][j], inputs[j / 4], j % 4);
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
    ROLLED for (long chunk = first; chunk < first + span; chunk++, x += stride)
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
  f32x4 four = i / 2 ? values.hi : values.lo;
  return !I8MM ? four : i % 2 ? four.zzww : four.xxyy;
}

INLINE f32x4 of_rows(f32x4 values, int i, int upper) {
  return !I8MM ? (f32x4)values[2 * upper + i % 2] : HALVES == 1 ? values : upper ? values.zwzw : values.xyxy;
}

// The dot products for register `i`, over the quads of the chunk's scale `h`.
INLINE i32x4 pair_dots(const u8x16 codes[2][8], const struct pair *x, int i, int h) {
  i32x4 dots = 0;
  UNROLL for (int step = 0; step < 4 / HALVES; step++) {
    int j = h * 2 + step;
    if (I8MM) dots = smmla(dots, codes[i / 2][2 * j + i % 2], x->quads[j]);
    else UNROLL for (int k = 0; k < 2; k++) dots = sdot(dots, codes[i / 2][2 * j + k], x->quads[j], i % 2 * 2 + k);
  }
  return dots;
}

// All pairs share the cost of subtracting a fixed zero from the codes.
#define PAIR_CENTER (HAS_RUN(ZERO) ? CODE_BIAS : ZERO)
#define PAIR_FACTOR (IN_HIGH_NIBBLES(PAIR_CENTER) ? 16.f : 1.f)

// A chunk of W outputs, decoded. Its weights are `(scale * code - offset) / PAIR_FACTOR`.
struct decoded { u8x16 codes[2][8]; vf scales[HALVES], offsets[HALVES]; };

INLINE void decode_for_pairs(struct column column, long chunk, struct decoded *w) {
  decode(column, chunk, I8MM, PAIR_CENTER, w->codes);
  UNROLL for (int h = 0; h < HALVES; h++) {
    struct factors f = factors_at(column, chunk * CHUNK + h * 16);
    w->scales[h] = f.scale;
    w->offsets[h] = (HAS_RUN(ZERO) ? (f.zero - (float)PAIR_CENTER) * f.scale + f.minimum : f.minimum) * PAIR_FACTOR;
  }
}

INLINE f32x4 add_pair(f32x4 sum, const struct decoded *w, const struct pair *x, int i) {
  f32x4 y = convert(pair_dots(w->codes, x, i, 0), f32x4) * of_outputs(w->scales[0], i);
  if (HALVES > 1) y += convert(pair_dots(w->codes, x, i, 1), f32x4) * of_outputs(w->scales[HALVES - 1], i);
  sum += y * (I8MM ? x->steps : of_rows(x->steps, i, 0));
  if (HAS_RUN(ZERO) || HAS_RUN(MINIMUM))
    UNROLL for (int h = 0; h < HALVES; h++) sum -= of_outputs(w->offsets[h], i) * of_rows(x->sums, i, h);
  return sum;
}

// Puts a pair's sums in the order of its rows.
INLINE void keep_sums(const f32x4 held[4], vf rows[2]) {
  vf low = JOIN(held[0], held[1]) / PAIR_FACTOR, high = JOIN(held[2], held[3]) / PAIR_FACTOR;
  rows[0] = I8MM ? __builtin_shufflevector(low, high, EVEN_LANES) : JOIN(low.lo, high.lo);
  rows[1] = I8MM ? __builtin_shufflevector(low, high, ODD_LANES) : JOIN(low.hi, high.hi);
}

// W outputs by two pairs, whose sums stay in registers.
INLINE void multiply_two_pairs(struct column column, const struct piece *pieces, long height, vf sums[4]) {
  struct pipeline pipeline;
  f32x4 held[2][4] = {0};
  ROLLED for (long chunk = -STAGES; chunk < CHUNKS; chunk++) {
    advance(&column, chunk, &pipeline);
    if (chunk < 0) continue;
    struct decoded w;
    decode_for_pairs(column, chunk, &w);
    UNROLL for (int p = 0; p < 2; p++) {
      // Otherwise the compiler loads both pairs at once, and runs out of registers.
      __asm__ volatile("" : : : "memory");
      UNROLL for (int i = 0; i < 4; i++) held[p][i] = add_pair(held[p][i], &w, (const struct pair *)(pieces + chunk * height) + p, i);
    }
  }
  UNROLL for (int p = 0; p < 2; p++) keep_sums(held[p], sums + 2 * p);
}

// One tile by the pairs among `height` rows.
INLINE void multiply_pairs(struct column columns[2], const struct piece *pieces, long height, vf sums[2][HEIGHT]) {
  struct pipeline pipelines[2];
  for (long m = 0; m < height; m++) sums[0][m] = sums[1][m] = 0;
  for (long chunk = -STAGES; chunk < CHUNKS; chunk++)
    UNROLL for (int v = 0; v < 2; v++) {
      advance(&columns[v], chunk, &pipelines[v]);
      if (chunk < 0) continue;
      struct decoded w;
      decode_for_pairs(columns[v], chunk, &w);
      const struct pair *x = (const struct pair *)(pieces + chunk * height), *end = x + height / 2;
      f32x4 *own = (f32x4 *)sums[v];
      ROLLED do {
        f32x4 held[4];
        UNROLL for (int i = 0; i < 4; i++) held[i] = add_pair(own[i], &w, x, i);
        UNROLL for (int i = 0; i < 4; i++) *own++ = held[i];
      } while (++x < end);
    }
  for (long m = 0; m + 1 < height; m += 2)
    UNROLL for (int v = 0; v < 2; v++) keep_sums((const f32x4 *)&sums[v][m], &sums[v][m]);
}

// A tile is one stream of bytes, which Arm's cores fetch ahead by themselves.
INLINE void multiply_integers(const struct slab *slab, const struct piece *pieces, long height, vf sums[][HEIGHT]) {
  for (long n = 0; n < slab->count; n += TILE, sums += 2) {
    // The slab starts on a tile. Saying so lets the compiler load both columns through one pointer.
    long first = (unsigned long)(slab->first + n) / TILE * TILE;
    struct column left = column_at(slab->weight, slab->scale, first);
    struct column columns[2] = {{left.codes, left.factors, 0}, {left.codes + 4 * W, left.factors, W}};
    if (height / 2 == 2)
      for (int v = 0; v < 2; v++) multiply_two_pairs((struct column){left.codes + v * 4 * W, left.factors, v * W}, pieces, height, sums[v]);
    else if (height > 1) multiply_pairs(columns, pieces, height, sums);
    if (height % 2) {
      vf totals[2];
      multiply_row(columns, pieces + height - 1, height, totals);
      sums[0][height - 1] = totals[0], sums[1][height - 1] = totals[1];
    }
  }
}
