// What the kernels take from x86-64: AVX2 where W is 8 and AVX-512 where it is 16, each with or without VNNI.
// It is a part of vector.h.
#if W == 16
#define X86(instruction) __builtin_ia32_##instruction##512
#else
#define X86(instruction) __builtin_ia32_##instruction##256
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define VNNI 1
#else
#define VNNI 0
#endif
#if VNNI && W == 16
#define BLOCK_PRODUCT "arch/x86_grouped.h"
#endif

// The most pairs of sums that fit the registers beside a panel.
#define HELD (W == 16 ? 12 : 6)
// Makes later reads of an array come from memory. Broadcasting or widening from there is free, and from a
// register it takes a shuffle.
#define READ_FROM_MEMORY(array) __asm__("" : "+m"(array))

// Waits for some tens of nanoseconds, and leaves the core to its other thread meanwhile.
INLINE void spin_pause(void) { __builtin_ia32_pause(); }

typedef char bytes __attribute__((vector_size(4 * W), aligned(1)));
VECTOR(shorts, int16_t, 2 * W);
VECTOR(signed_bytes, int8_t, 4 * W);

// The even or the odd bytes at `p`, sign-extended and times 128, in one instruction.
INLINE words spread(const char *p, int odd) {
  bytes factors = (bytes)(words)(uint16_t)(odd ? 0x8000 : 0x0080);
  return (words)X86(pmaddubsw)(factors, *(const bytes *)p);
}

// Replaces each byte, which is below 16, with its entry.
INLINE vu look_up_bytes(const uint8_t entries[16], vu codes) {
  bytes table;
  UNROLL for (int i = 0; i < 4 * W; i++) table[i] = entries[i % 16];
  return (vu)X86(pshufb)(table, (bytes)codes);
}

// The entry for the low four bits of each lane.
INLINE vf look_up_floats(const float entries[16], vu codes) {
  vf low = X86(permvarsf)(*(const vf *)entries, (vi)codes);
  return W == 16 ? low : pick((vi)(codes & 8) != 0, X86(permvarsf)(*(const vf *)(entries + 16 - W), (vi)codes), low);
}

// Whether `integer_dot` takes codes less 128. Without VNNI, two products of larger ones overflow 16 bits.
#define TAKES_SIGNED_CODES(largest_code) (!VNNI && (largest_code) > 128)

// Each lane's codes times the inputs, over `count` quads.
INLINE vi integer_dot(const vu codes[], const int32_t inputs[], int count, int largest_code) {
  // Without VNNI, pairs of products are summed in 16 bits, where this many quads fit.
  int quads_in_16_bits = largest_code < 16 ? 8 : largest_code < 32 ? 4 : largest_code < 64 ? 2 : 1;
  vi total = 0;
  shorts pairs = 0;
  UNROLL for (int j = 0; j < 8; j++) if (j < count) {
    vi x = inputs[j];
#if VNNI
    total = (vi)X86(vpdpbusd)(total, codes[j], x);
#else
    signed_bytes w = (signed_bytes)codes[j], signs = (signed_bytes)x;
    if (TAKES_SIGNED_CODES(largest_code)) {
#if W == 8
      signs = (signed_bytes)X86(psignb)((bytes)x, (bytes)w);
#else
      signs = w < 0 ? -signs : signs;
#endif
      w = __builtin_elementwise_abs(w);
    }
    pairs += (shorts)X86(pmaddubsw)((bytes)w, (bytes)signs);
    if ((j + 1) % quads_in_16_bits == 0 || j + 1 == count) total += (vi)X86(pmaddwd)(pairs, (shorts)1), pairs = 0;
#endif
  }
  return total;
}
