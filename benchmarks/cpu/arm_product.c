// A program with no libc, which multiplies ROWS rows by one slab of weights and writes out the result.
// It calls llama.cpp's function THEIRS, or the function OURS of the kernel whose source is in ENTRY.
#ifdef OURS
#include ENTRY
#else
void THEIRS(int inputs, float *out, unsigned long out_stride, const void *weights, const void *x, int rows, int outputs);
#endif

// This byte gives a plausible code or scale in every format, and which instructions run depends on no value.
static char given[1 << 20] __attribute__((aligned(64))) = {[0 ...(1 << 20) - 1] = 0x3C};
static float out[ROWS * OUTPUTS];

static void system_call(long number, long first, const void *second, long third) {
  register long x8 __asm__("x8") = number, x0 __asm__("x0") = first, x1 __asm__("x1") = (long)second, x2 __asm__("x2") = third;
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
}

void _start(void) {
  void *data = given;
  long rows = ROWS;
  // A real kernel knows neither of these when it is compiled.
  __asm__("" : "+r"(data), "+r"(rows) : : "memory");
#ifdef OURS
  long slab = rows - ROWS;
  OURS(&(struct arguments){.weight0 = data, .scale0 = data, .prepared = data, .out = out, .rows = rows, .group_x = slab, .group_y = slab});
#else
  THEIRS(INPUTS, out, OUTPUTS, data, data, rows, OUTPUTS);
#endif
  enum { WRITE = 64, EXIT = 93 };
  system_call(WRITE, 1, out, sizeof out);
  system_call(EXIT, 0, 0, 0);
}
