// A code's bits, moved into an f16, have its value over `half_factor`.
#define IN_PAIRS 1
#define CODE_FACTOR half_factor(STORAGE)

typedef char bytes __attribute__((vector_size(4 * W), aligned(1)));

// The even or the odd bytes, sign-extended and times 128, in one instruction.
INLINE words spread(const char *p, int odd) {
  bytes factors = (bytes)(words)(uint16_t)(odd ? 0x8000 : 0x0080);
  return (words)X86(pmaddubsw)(factors, *(const bytes *)p);
}

INLINE void decode(struct chunk *chunk, long plane_bytes, int part) {
  hold_halves(chunk, spread(chunk->at, 0) & 0xBF80, spread(chunk->at, 1) & 0xBF80);
}

INLINE vf decoded(const struct chunk *chunk, int i) { return load(F16, chunk->halves, i * W); }
