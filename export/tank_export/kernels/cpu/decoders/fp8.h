// A code's bits, moved into an f16, have its value over `half_factor`.
#define IN_PAIRS 1
#define CODE_FACTOR half_factor(STORAGE)

INLINE void decode(struct chunk *chunk, long plane_bytes, int part) {
  hold_halves(chunk, spread(chunk->at, 0) & 0xBF80, spread(chunk->at, 1) & 0xBF80);
}

INLINE vf decoded(const struct chunk *chunk, int i) { return load(F16, chunk->halves, i * W); }
