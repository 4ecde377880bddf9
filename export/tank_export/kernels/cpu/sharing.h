// Shares a grid's tiles among the workers, so that all of them finish together. sharing.py launches it.
//
// IREE hands out eight workgroups at a time, and a worker that then waits for 10 µs sleeps through much of the
// next launch. Here each worker has one workgroup and one range of adjacent tiles, which it reads as one stream.
// After that it takes tiles from the others' ranges, and stays awake until the last one is done.
#pragma once
#include "vector.h"

// Counter 0 has the tiles that are done, and counter `1 + i` those that were taken from worker i's range.
struct counter { int32_t count, rest_of_two_cache_lines[31]; };
struct sharing {
  struct counter *counters;
  int32_t workers, tiles, own, emptied, taken;
};

// About 50 µs. A longer wait is for a long tile, beside which a sleep costs little, or for a thread that has
// lost its core.
#define MOST_PAUSES 1500

// The launch before the shared one calls this.
INLINE void clear_counters(struct counter *counters, int workers) {
  for (int i = 0; i <= workers; i++) counters[i].count = 0;
}

// Returns the next tile for this worker, or -1 if all are taken.
INLINE long take_tile(struct sharing *s) {
  for (; s->emptied < s->workers; s->emptied++) {
    long owner = (s->own + s->emptied) % s->workers;
    long first = owner * s->tiles / s->workers, count = (owner + 1) * s->tiles / s->workers - first;
    int32_t *taken = &s->counters[1 + owner].count;
    // Reading first leaves the line of an empty range in everybody's cache.
    if (s->emptied && __atomic_load_n(taken, __ATOMIC_RELAXED) >= count) continue;
    long nth = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED);
    if (nth < count) return s->taken++, first + nth;
  }
  return -1;
}

// This only keeps the worker awake. IREE's barrier is still what orders the launches.
INLINE void await_the_others(struct sharing *s) {
  if (!s->taken) return;
  int32_t *done = &s->counters[0].count;
  __atomic_fetch_add(done, s->taken, __ATOMIC_RELAXED);
  for (int i = 0; i < MOST_PAUSES && __atomic_load_n(done, __ATOMIC_RELAXED) < s->tiles; i++) spin_pause();
}
