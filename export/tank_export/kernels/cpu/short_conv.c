// A short convolution between two gates. Inputs are kept only after every row has read the older ones.
#include "recurrence.h"

INLINE void convolve(const struct arguments *a) {
  long row = a->group_x, live = convolve_row(a, 0);
  for (long c = 0; c < CHANNELS; c += W) {
    long count = CHANNELS - c, at = row * CHANNELS + c;
    vf gate = load_some(DTYPE, a->x, row * ROW_WIDTH + CHANNELS + c, count);
    store_some(DTYPE, a->out, at, count, live ? gate * load_some(F32, a->mixed, at, count) : 0);
  }
}

INLINE void finish(const struct arguments *a) { keep_input(a, a->group_x); }
