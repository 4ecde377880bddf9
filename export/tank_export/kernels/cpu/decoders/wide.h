// f32, f16 and bf16, read where they are. A word of bf16 gives an even and an odd column with no shuffle.
#define IN_PAIRS (STORAGE == BF16)
#define CODE_FACTOR 1.f

INLINE void decode(struct chunk *chunk, long plane_bytes, int part) {}

INLINE vf decoded(const struct chunk *chunk, int i) {
  if (STORAGE != BF16) return load(STORAGE, chunk->at, i * W);
  return (vf)(i < 2 ? ((const vu *)chunk->at)[i] << 16 : ((const vu *)chunk->at)[i - 2] & 0xFFFF0000);
}
