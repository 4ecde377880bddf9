// The product of panels and weights by `bfmmla`. It is a part of linear.c, which uses it where bf16 holds both
// exactly: the activations are bf16 or fp8 codes, and the weights are bf16, fp8 or fp6.
//
// A register has four inputs of two rows. A panel is `[PADDED_K / 4][PANEL / 2]` of those, and then its rows' scales.
#define FITS_BF16(type) ((type) != F32 && (type) != F16)
#define SCALED_DEPTH (SCALING == BLOCK ? BLOCK_COLUMNS : DEPTH)
#define OWN_PANELS \
  (FITS_BF16(STORAGE) && (ACTIVATIONS != WIDE || FITS_BF16(DTYPE)) && \
   (SCALING != BLOCK || (BLOCK_COLUMNS % CHUNK == 0 && DEPTH % BLOCK_COLUMNS == 0 && SPAN == PADDED_SPAN)))

INLINE float *row_scales_of(const float *panel) { return (float *)panel + PADDED_K * PANEL / 2; }

// Packs W inputs of two rows into two registers, `stride` apart.
INLINE void store_two_rows(u16x8 *to, long stride, vf first, vf second) {
  to[0] = __builtin_shufflevector((u16x8)first.lo, (u16x8)second.lo, ODD_LANES);
  to[stride] = __builtin_shufflevector((u16x8)first.hi, (u16x8)second.hi, ODD_LANES);
}

// Fills the lower or upper `half` of a panel from input `k` on, with a chunk of each of W rows.
INLINE void store_own_chunks(float *panel, int half, long k, vf chunks[W][4], const struct row_scales scales[W]) {
  for (int m = 0; m < W; m += 2)
    UNROLL for (int i = 0; i < 4; i++) {
      // The quotient is within a rounding of the fp8 code.
      vf first = round_to(BF16, chunks[m][i] / scales[m].codes), second = round_to(BF16, chunks[m + 1][i] / scales[m + 1].codes);
      store_two_rows((u16x8 *)panel + (k + i * W) / 4 * W + (half * W + m) / 2, W, first, second);
    }
  for (int m = 0; !k && m < W; m++) row_scales_of(panel)[half * W + m] = scales[m].codes;
}

// Adds HELD outputs by one panel, over `count` registers of inputs, to `sums`.
INLINE void add_block(const u16x8 (*weights)[HELD / 2], const u16x8 (*rows)[W], long count, const float *row_scales,
                      const float factors[HELD], vf (*sums)[2]) {
  f32x4 held[HELD / 2][W] = {0};
  __builtin_assume(count > 0);
  ROLLED for (long k = 0; k < count; k++)
    UNROLL for (int m = 0; m < W; m++)
      UNROLL for (int i = 0; i < HELD / 2; i++) held[i][m] = bfmmla(held[i][m], weights[k][i], rows[k][m]);
  UNROLL for (int i = 0; i < HELD; i++)
    UNROLL for (int m = 0; m < W; m += 2) {
      f32x4 first = held[i / 2][m], second = held[i / 2][m + 1];
      f32x4 four = i % 2 ? __builtin_shufflevector(first, second, 2, 3, 6, 7) : __builtin_shufflevector(first, second, 0, 1, 4, 5);
      ((f32x4 *)sums[i])[m / 2] += (SCALING == BLOCK ? four * factors[i] : four) * ((const f32x4 *)row_scales)[m / 2];
    }
}

// Adds the slab's HELD outputs from `first` on, over `depth` inputs of a part from `start` on, for each panel.
INLINE void add_own_tile(const struct slab *slab, int first, int part, long start, long depth, const float *panel,
                         long panels, vf sums[PANELS][COLUMNS][2]) {
  u16x8 tile[DEPTH / 4][HELD / 2] ALIGNED;
  float factors[DEPTH / CHUNK][HELD];
  for (int i = 0; i < HELD; i += 2)
    for (long k = 0; k < depth; k += CHUNK) {
      struct chunk two[2];
      UNROLL for (int j = 0; j < 2; j++) {
        read_chunk(&two[j], slab, row_of(slab, first + i + j), part, start + k);
        if (SCALING == BLOCK) factors[k / CHUNK][i + j] = two[j].block_scales[0][0];
      }
      UNROLL for (int v = 0; v < 4; v++) store_two_rows(&tile[(k + v * W) / 4][i / 2], HELD / 2, decoded(&two[0], v), decoded(&two[1], v));
    }
  for (long p = 0; p < panels; p++, panel += PADDED_K * PANEL)
    for (long k = 0; k < depth; k += SCALED_DEPTH) {
      const u16x8 (*rows)[W] = (const u16x8 (*)[W])panel + (part * PADDED_SPAN + start + k) / 4;
      add_block(tile + k / 4, rows, MIN(SCALED_DEPTH, depth - k) / 4, row_scales_of(panel), factors[k / CHUNK], &sums[p][first]);
    }
}
