// formats/fp6.py describes the three planes.
#define IN_PAIRS 1
#define CODE_FACTOR 4096.f

INLINE void decode(struct chunk *chunk, long plane_bytes, int part) {
#define PLANE(i) (*(const words *)(chunk->at + (i) * plane_bytes))
  // Each byte is `s??eeemm`.
  words codes = part < 3 ? PLANE(part)
      : (PLANE(0) >> 5 & 0x0303) | (PLANE(1) >> 3 & 0x0C0C) | (PLANE(2) >> 1 & 0x1010) | (PLANE(2) << 1 & 0x8080);
  hold_halves(chunk, codes << 8 & 0x9F00, codes & 0x9F00);
}

INLINE vf decoded(const struct chunk *chunk, int i) { return load(F16, chunk->halves, i * W); }
