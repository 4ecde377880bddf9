// Many rows by codes in groups, with AVX-512 VNNI. It is a part of grouped.c.
//
// Intel's cores do two `vpdpbusd` a cycle only if both operands are in registers and many sums are under way.
// So each input is broadcast once for all of a slab's vectors, and each vector of codes is loaded once for
// up to four rows. The order of a row's sums is that of `add_rounded`, so its result does not depend on the batch.

// With fewer rows, taking codes through memory costs as much as it gains.
#define LEAST_FOR_BLOCKS 8

INLINE void add_block(const struct decoded weights[VECTORS], const struct piece *x, int count, vf *sums) {
  vf y[VECTORS][4];
  UNROLL for (int h = 0; h < HALVES; h++) {
    vi totals[VECTORS][4] = {{0}};
    UNROLL for (int j = h * 8 / HALVES; j < (h + 1) * 8 / HALVES; j++)
      UNROLL for (int m = 0; m < 4; m++) if (m < count)
        UNROLL for (int v = 0; v < VECTORS; v++)
          totals[v][m] = (vi)X86(vpdpbusd)(totals[v][m], weights[v].codes[j], (vi)x[m].quads[j]);
    UNROLL for (int m = 0; m < 4; m++) if (m < count)
      UNROLL for (int v = 0; v < VECTORS; v++) {
        if (h) y[v][m] += convert(totals[v][m], vf) * weights[v].scales[h];
        else y[v][m] = convert(totals[v][m], vf) * weights[v].scales[h];
      }
  }
  UNROLL for (int m = 0; m < 4; m++) if (m < count)
    UNROLL for (int v = 0; v < VECTORS; v++) add_scaled(&weights[v], x + m, y[v][m], &sums[v * HEIGHT + m]);
}

INLINE void multiply_blocks(const struct slab *slab, const struct piece *pieces, long height, vf sums[][HEIGHT]) {
  struct column columns[VECTORS];
  struct pipeline pipelines[VECTORS];
  start_columns(slab, height, columns, sums);
  for (long chunk = -STAGES; chunk < CHUNKS; chunk++) {
    struct decoded weights[VECTORS] ALIGNED;
    ROLLED for (int v = 0; v < VECTORS; v++) {
      advance(&columns[v], chunk, &pipelines[v]);
      if (chunk >= 0) prefetch(columns[v], chunk), decode_chunk(columns[v], chunk, &weights[v]);
    }
    if (chunk < 0) continue;
    const struct piece *x = pieces + chunk * height;
    long m = 0;
    for (; m + 4 <= height; m += 4) {
      READ_FROM_MEMORY(weights);
      add_block(weights, x + m, 4, &sums[0][m]);
    }
    ROLLED for (; m < height; m++) add_block(weights, x + m, 1, &sums[0][m]);
  }
}
