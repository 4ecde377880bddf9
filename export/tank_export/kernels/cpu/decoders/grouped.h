// Codes in groups, as formats/grouped.py lays them out. The lanes of a vector are W rows of the matrix.
#define TILE 16
#define CHUNK 32
#define CHUNKS (K / CHUNK)
#define HIGH_BITS (BITS - LOW_BITS)
#define CHUNK_BYTES (SPAN_WORDS * TILE * 4 * CHUNK / SPAN)
// The runs of a chunk that have scales of their own.
#define HALVES (GROUP_SIZE < CHUNK ? 2 : 1)

// W rows of a matrix, from a multiple of W on. With a codebook, `advance` points `octets` at a chunk's codes.
struct column { const char *codes, *factors; long lane; const vu *octets; };
// What a codebook's decoder has made ahead of its use. Call `advance` for each chunk from `-STAGES` on.
struct pipeline { vu pairs[4][2], octets[4][4]; } ALIGNED;
// Where a factor is among a tile's bytes.
struct run { int type; long span, start; };

INLINE struct column column_at(const void *codes, const void *factors, long n) {
  const char *tile = (const char *)codes + n / TILE * CHUNKS * CHUNK_BYTES;
  return (struct column){tile + n % TILE * 4, (const char *)factors + n / TILE * TILE_BYTES, n % TILE};
}

INLINE vf factor(struct column column, struct run run, unsigned long input, float otherwise) {
  const char *start = column.factors + run.start;
  long at = input / run.span * TILE + column.lane;
  if (run.type == NONE) return otherwise;
  if (run.type < U8) return load(run.type, start, at);
  if (run.type == I8) return convert(convert(*(const vi8 *)(start + at), vi), vf);
  vi byte = convert(*(const vu8 *)(start + at), vi);
  if (run.type == E8M0) return (vf)(byte << 23);
  return convert(run.type == LOW4 ? byte & 15 : run.type == HIGH4 ? byte >> 4 : byte, vf);
}

// A weight is `scale * (code - zero) - minimum`.
struct factors { vf scale, zero, minimum; };

INLINE struct factors factors_at(struct column column, long input) {
#define FACTOR(role, otherwise) factor(column, (struct run)role##_RUN, input, otherwise)
  return (struct factors){FACTOR(SCALE, 1) * (float)UNIT * FACTOR(OUTER_SCALE, 1), FACTOR(ZERO, ZERO),
                          FACTOR(MINIMUM, 0) * FACTOR(OUTER_MINIMUM, 1)};
}

#if CODEBOOK_VECTOR
#include "codebook.h"
#else
// The input of a chunk that a byte of a quad is for.
#define INPUT_OF(quad, byte) ((quad) / 4 * 16 + (quad) % 4 * 2 + (byte) / 2 * 8 + (byte) % 2)

// Quad `j` of a plane, moved up by `up` bits.
INLINE vu plane(const char *words, int bits, int j, int up) {
  vu word = *(const vu *)(words + j % bits * TILE * 4);
  int down = j / bits * bits - up;
  return (down >= 0 ? word >> down : word << -down) & (((1u << bits) - 1) << up) * 0x01010101u;
}

#define STAGES 0
INLINE void advance(struct column *column, long chunk, struct pipeline *own) {}

INLINE void unpack_quads(struct column column, long chunk, vu quads[8]) {
  const char *words = column.codes + chunk * CHUNK_BYTES;
  UNROLL for (int j = 0; j < 8; j++) {
    quads[j] = plane(words, LOW_BITS, j, 0);
#if HIGH_BITS
    quads[j] |= plane(words + LOW_BITS * TILE * 4, HIGH_BITS, j, LOW_BITS);
#endif
  }
}
#endif

// Four unsigned codes in each lane of each quad, which have been looked up if the table is of bytes.
INLINE void chunk_quads(struct column column, long chunk, vu quads[8]) {
  unpack_quads(column, chunk, quads);
#if BYTE_TABLE
  static const uint8_t entries[16] = TABLE;
  UNROLL for (int j = 0; j < 8; j++) quads[j] = look_up_bytes(entries, quads[j]);
#endif
}

// What the low byte of each lane stands for.
INLINE vf level(vu codes) {
#if HAS_TABLE && !BYTE_TABLE
  static const float levels[16] = TABLE;
  return look_up_floats(levels, codes);
#else
  return convert((vi)(codes & 255), vf);
#endif
}

INLINE void dequantize(struct column column, long chunk, vf weights[CHUNK]) {
  vu quads[8];
  chunk_quads(column, chunk, quads);
  UNROLL for (int j = 0; j < 8; j++) {
    struct factors f = factors_at(column, chunk * CHUNK + (HALVES > 1 ? j / 4 * 16 : 0));
    UNROLL for (int i = 0; i < 4; i++) weights[INPUT_OF(j, i)] = (level(quads[j] >> 8 * i) - f.zero) * f.scale - f.minimum;
  }
}
