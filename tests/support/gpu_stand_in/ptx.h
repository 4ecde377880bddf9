// Runs the C that ptx.py makes of a module's PTX. A thread is a function that returns at each barrier or
// shuffle, and goes on from there when it is called again.
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8, b8;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32;
typedef uint64_t u64, b64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef unsigned __int128 u128;
typedef __int128 s128;
typedef _Float16 f16;
typedef float f32;
typedef double f64;
typedef _Bool pred;
typedef union { u8 u8, b8; u16 u16, b16; u32 u32, b32; u64 u64, b64; s8 s8; s16 s16; s32 s32; s64 s64; f16 f16; f32 f32; f64 f64; pred pred; } reg;

enum { WARP = 32, LOCAL_BYTES = 4096, SHARED_BYTES = 1 << 18 };
enum state { READY, AT_BARRIER, AT_SHUFFLE, DONE };
enum fault { NONE, OUT_OF_BOUNDS, MISALIGNED, STUCK };
struct thread { enum state state; void *resume; u32 tid[3], offered, source, taken; reg *r; char local[LOCAL_BYTES]; };

static u32 ctaid[3], nctaid[3], ntid[3];
static const u64 *arguments, *allocations;
static char shared[SHARED_BYTES];
static u64 shared_bytes;
static jmp_buf failed;

static void *within(u64 offset, u64 size, char *start, u64 length) {
  if (offset % size) longjmp(failed, MISALIGNED);
  if (offset >= length || offset + size > length) longjmp(failed, OUT_OF_BOUNDS);
  return start + offset;
}

// `allocations` has the start and the end of each that the arguments point into, and then a zero.
static void *in_global(u64 address, u64 size) {
  for (const u64 *each = allocations; *each; each += 2)
    if (each[0] <= address && address < each[1]) return within(address - each[0], size, (char *)each[0], each[1] - each[0]);
  longjmp(failed, OUT_OF_BOUNDS);
}
#define in_shared(address, size) within(address, size, shared, shared_bytes)
#define in_local(address, size) within(address, size, t->local, LOCAL_BYTES)
#define WAIT(how, label) { t->resume = &&label, t->state = how; return; } label:

// Each four bits of `selector` pick a byte, or with their top bit that byte's sign.
static u32 permute(u64 bytes, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4)
    result |= (u32)(u8)((s8)(bytes >> 8 * (selector & 7)) >> (selector & 8 ? 7 : 0)) << 8 * i;
  return result;
}

// Each warp runs as far as it can before the next starts, and the last goes first, so that a missing barrier shows.
static void run_block(void (*kernel)(struct thread *), struct thread *threads, int count) {
  for (int waiting = 1; waiting;) {
    waiting = 0;
    for (int first = (count - 1) / WARP * WARP; first >= 0; first -= WARP) {
      struct thread *warp = threads + first;
      int lanes = count - first < WARP ? count - first : WARP, shuffling;
      do {
        shuffling = 0;
        for (int i = 0; i < lanes; i++) {
          if (warp[i].state == READY) kernel(warp + i);
          shuffling += warp[i].state == AT_SHUFFLE;
        }
        for (int i = 0; shuffling && i < lanes; i++) {
          if (warp[i].state == AT_BARRIER || (warp[i].state == AT_SHUFFLE && warp[i].source >= lanes)) longjmp(failed, STUCK);
          if (warp[i].state == AT_SHUFFLE) warp[i].taken = warp[warp[i].source].offered, warp[i].state = READY;
        }
      } while (shuffling);
    }
    for (int i = 0; i < count; i++)
      if (threads[i].state == AT_BARRIER) threads[i].state = READY, waiting = 1;
  }
}

// `sizes` are the grid, the block and the shared memory.
int launch(void (*kernel)(struct thread *), int registers, const u64 *sizes, const u64 *values, const u64 *ranges) {
  for (int i = 0; i < 3; i++) nctaid[i] = sizes[i], ntid[i] = sizes[3 + i];
  shared_bytes = sizes[6], arguments = values, allocations = ranges;
  int count = ntid[0] * ntid[1] * ntid[2];
  struct thread *threads = malloc(count * sizeof *threads);
  reg *file = calloc(count * registers, sizeof *file);
  int fault = setjmp(failed);
  for (u64 block = sizes[0] * sizes[1] * sizes[2]; !fault && block--;) {
    ctaid[0] = block % sizes[0], ctaid[1] = block / sizes[0] % sizes[1], ctaid[2] = block / sizes[0] / sizes[1];
    memset(shared, 0xFF, shared_bytes);
    for (int i = 0; i < count; i++) {
      struct thread *t = threads + i;
      t->state = READY, t->resume = NULL, t->r = file + i * registers;
      t->tid[0] = i % ntid[0], t->tid[1] = i / ntid[0] % ntid[1], t->tid[2] = i / ntid[0] / ntid[1];
    }
    run_block(kernel, threads, count);
  }
  return free(threads), free(file), fault;
}
