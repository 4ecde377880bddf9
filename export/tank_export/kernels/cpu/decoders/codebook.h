// Codes that indexes name, as formats/codebook.py lays them out. It is a part of grouped.h.
#define SPAN_CHUNKS 8
// A chunk has this many words of indexes.
#define INDEX_WORDS (8 / CODEBOOK_VECTOR)
// An octet gives two quads, so the inputs of a quad are not those of other formats.
#define INPUT_OF(quad, byte) ((quad) / 2 * 8 + (quad) % 2 * 2 + (byte) / 2 * 4 + (byte) % 2)

static const int32_t codebook[] = ENTRIES;

// Word `i` of the block that holds the chunk.
INLINE const vu *block_word(struct column column, unsigned long chunk, long i) {
  return (const vu *)(column.codes + (chunk / SPAN_CHUNKS * SPAN_WORDS + i) * TILE * 4);
}

// Gives the chunk's four indexes, two in each word.
INLINE void join_indexes(struct column column, unsigned long chunk, vu pairs[2]) {
  unsigned long place = chunk % SPAN_CHUNKS;
  vu low = *block_word(column, chunk, place), high = *block_word(column, chunk, SPAN_WORDS - INDEX_HIGH_BITS + place * INDEX_HIGH_BITS / 8);
  high >>= (unsigned)(place * 4 * INDEX_HIGH_BITS % 32);
  UNROLL for (int j = 0; j < 2; j++) {
    vu own = high >> j * INDEX_HIGH_BITS;
    unsigned mask = ((1 << INDEX_HIGH_BITS) - 1) << 8;
    pairs[j] = (low >> 8 * j & 0x00FF00FF) | (own << 8 & mask) | (own << (24 - 2 * INDEX_HIGH_BITS) & mask << 16);
  }
}

// Reads the codebook one lane at a time. A gather is slower on many CPUs, and several times so where microcode
// guards it. `volatile` keeps the compiler from building vectors after all.
INLINE void look_up(struct column column, unsigned long chunk, const vu pairs[2], vu octets[4]) {
  const char *low = (const char *)block_word(column, chunk, chunk % SPAN_CHUNKS * INDEX_WORDS);
  volatile uint32_t *out = (uint32_t *)octets;
  UNROLL for (int j = 0; j < 2; j++)
    UNROLL for (int lane = 0; lane < W; lane++) {
      if (INDEX_HIGH_BITS) {
        uint32_t pair = ((const volatile uint32_t *)pairs)[j * W + lane];
        out[j * W + lane] = codebook[pair & 0xFFFF], out[(j + 2) * W + lane] = codebook[pair >> 16];
      } else if (INDEX_WORDS == 1) {
        uint32_t pair = ((const volatile uint16_t *)low)[2 * lane + j];
        out[2 * j * W + lane] = codebook[pair & 255], out[(2 * j + 1) * W + lane] = codebook[pair >> 8];
      } else {
        uint32_t four = ((const volatile uint32_t *)low)[j * TILE + lane];
        out[2 * j * W + lane] = codebook[four & 255] | codebook[four >> 8 & 255] << 16;
        out[(2 * j + 1) * W + lane] = codebook[four >> 16 & 255] | codebook[four >> 24] << 16;
      }
    }
}

// Each stage runs a chunk before the next, since a load must wait for stores of another width to be done.
#define STAGES 3
INLINE void advance(struct column *column, long chunk, struct pipeline *own) {
  if (INDEX_HIGH_BITS && chunk + 3 < CHUNKS) join_indexes(*column, chunk + 3, own->pairs[(chunk + 3) & 3]);
  if (chunk + 2 >= 0 && chunk + 2 < CHUNKS) look_up(*column, chunk + 2, own->pairs[(chunk + 2) & 3], own->octets[(chunk + 2) & 3]);
  column->octets = own->octets[chunk & 3];
}

INLINE void unpack_quads(struct column column, long chunk, vu quads[8]) {
  UNROLL for (int j = 0; j < 4; j++) {
    vu both = column.octets[j];
    if (SIGNED_ENTRIES) both |= *block_word(column, chunk, SPAN_CHUNKS * INDEX_WORDS + chunk % SPAN_CHUNKS) << j & 0x88888888;
    quads[2 * j] = both & 0x0F0F0F0F, quads[2 * j + 1] = both >> 4 & 0x0F0F0F0F;
  }
}
