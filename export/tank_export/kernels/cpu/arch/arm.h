// What the kernels take from 64-bit Arm: NEON with dot products, and at the second level its matrix products.
// It is a part of vector.h.
//
// A vector of W = 8 floats is two of the 32 registers. So loads come in pairs, and each sum is two chains, which
// four pipes need to stay busy. The products of linears have loops of their own, on single registers.
// They name their instructions in assembly, because arm_neon.h takes longer to parse than a kernel to compile.
#ifdef __ARM_FEATURE_MATMUL_INT8
#define I8MM 1
#define PANEL_PRODUCT "arch/arm_panels.h"
#else
#define I8MM 0
#endif
#define INTEGER_PRODUCT "arch/arm_grouped.h"

// The most pairs of sums that fit the registers beside a panel.
#define HELD 6
// A product can take any lane of a register as its scalar, so nothing gains by a detour through memory.
#define READ_FROM_MEMORY(array)

VECTOR(f32x4, float, 4);
VECTOR(i32x4, int32_t, 4);
VECTOR(u8x16, uint8_t, 16);
VECTOR(u16x8, uint16_t, 8);
VECTOR(bytes, uint8_t, 4 * W);
VECTOR(shorts, int16_t, 2 * W);
#define JOIN(low, high) __builtin_shufflevector(low, high, LOW_HALF)
#define JOIN_BYTES(low, high) ((bytes)JOIN((i32x4)(low), (i32x4)(high)))

// Waits for some tens of nanoseconds. `yield` does nothing on a core with one thread.
INLINE void spin_pause(void) { __asm__ volatile("isb"); }

// The even or the odd bytes at `p`, sign-extended and times 128. The seven low bits are undefined.
INLINE words spread(const char *p, int odd) {
  words both = *(const words *)p;
  return (words)((shorts)(odd ? both : both << 8) >> 1);
}

// These put the low nibbles of `from` into the high ones of `into`, and the high nibbles into the low ones.
INLINE u8x16 sli(u8x16 into, u8x16 from) {
  __asm__("sli %0.16b, %1.16b, #4" : "+w"(into) : "w"(from));
  return into;
}

INLINE u8x16 sri(u8x16 into, u8x16 from) {
  __asm__("sri %0.16b, %1.16b, #4" : "+w"(into) : "w"(from));
  return into;
}

INLINE u8x16 tbl(u8x16 table, u8x16 indexes) {
  u8x16 entries;
  __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(entries) : "w"(table), "w"(indexes));
  return entries;
}

// Replaces each byte, which is below 16, with its entry.
INLINE vu look_up_bytes(const uint8_t entries[16], vu codes) {
  u8x16 table = *(const u8x16 *)entries;
  return (vu)JOIN_BYTES(tbl(table, (u8x16)codes.lo), tbl(table, (u8x16)codes.hi));
}

// The entry for the low four bits of each lane. The table is four registers of bytes, and an index past one gives 0.
INLINE vf look_up_floats(const float entries[16], vu codes) {
  vu places = (codes & 15) * 0x04040404 + 0x03020100, found = 0;
  UNROLL for (int i = 0; i < 4; i++) found |= look_up_bytes((const uint8_t *)(entries + 4 * i), places ^ i * 0x10101010);
  return (vf)found;
}

// Adds to each lane its four codes times quad `lane` of the inputs. The codes are signed, but for `usdot`.
INLINE i32x4 sdot(i32x4 sums, u8x16 codes, i32x4 inputs, int lane) {
  __asm__("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sums) : "w"(codes), "w"(inputs), "i"(lane));
  return sums;
}

INLINE i32x4 usdot(i32x4 sums, u8x16 codes, i32x4 inputs, int lane) {
  __asm__("usdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sums) : "w"(codes), "w"(inputs), "i"(lane));
  return sums;
}

// In these, each operand has two rows, of 8 bytes or 4 bf16. Lane 2i + j gets row i of `left` times row j of `right`.
INLINE i32x4 smmla(i32x4 sums, u8x16 left, i32x4 right) {
  __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(left), "w"(right));
  return sums;
}

INLINE f32x4 bfmmla(f32x4 sums, u16x8 left, u16x8 right) {
  __asm__("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(left), "w"(right));
  return sums;
}
