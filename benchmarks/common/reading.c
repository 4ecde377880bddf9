// Reads memory and does nothing else with it. Threads that call this together share the blocks through `taken`.
typedef unsigned long line __attribute__((vector_size(64)));

static inline __attribute__((always_inline)) line read_block(const char *block, int streams, long ahead) {
  line total = {0};
  for (long at = 0; at < BLOCK_BYTES / streams; at += sizeof(line))
    for (int s = 0; s < streams; s++) {
      const char *place = block + s * (BLOCK_BYTES / streams) + at;
      if (ahead) __builtin_prefetch(place + ahead);
      total += *(const line *)place;
    }
  return total;
}

// Returns the sum of the words that this thread has read.
unsigned long read_blocks(const char *start, long blocks, long *taken, int streams, long ahead) {
  line total = {0};
  for (long i; (i = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < blocks;) {
    const char *block = start + i * BLOCK_BYTES;
    total += streams == 1 ? read_block(block, 1, ahead) : streams == 4 ? read_block(block, 4, ahead) : read_block(block, 8, ahead);
  }
  return __builtin_reduce_add(total);
}
