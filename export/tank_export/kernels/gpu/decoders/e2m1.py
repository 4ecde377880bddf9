"""MXFP4's and NVFP4's codes as bf16 on NVIDIA GPUs, in half the instructions that their table takes.

A code's bits, moved into a bf16, are 2**-126 of its value. A scale with 2**126 folded in could overflow, so
the weights come out `FACTOR` times too small, and a kernel multiplies its sums by that.
"""

import triton
import triton.language as tl

FACTOR = tl.constexpr(2.0**40)
#: The formats' table holds twice the values.
_TO_WEIGHTS = tl.constexpr(2.0**127 / FACTOR.value)
#: The product puts a code's sign in bit 15 and the rest in bits 6 to 8.
_PAIRS = """{{ .reg .b32 quad, a, b, step, nil; mov.b32 step, {{$5, $5}}; mov.b32 nil, 0x80008000;
    and.b32 quad, $4, {mask}; prmt.b32 a, quad, 0, 0x4140; prmt.b32 b, quad, 0, 0x4342;
    mul.lo.u32 a, a, {spread}; mul.lo.u32 b, b, {spread}; and.b32 a, a, 0x81C081C0; and.b32 b, b, 0x81C081C0;
    fma.rn.bf16x2 a, a, step, nil; fma.rn.bf16x2 b, b, step, nil;
    mov.b32 {{$0, $1}}, a; mov.b32 {{$2, $3}}, b; }}"""
_LOW = tl.constexpr(_PAIRS.format(mask="0x0F0F0F0F", spread="0x1040"))
_HIGH = tl.constexpr(_PAIRS.format(mask="0xF0F0F0F0", spread="0x104"))


@triton.jit
def quad_values(word, step, HIGH: tl.constexpr):
    """As `grouped.quad_values`, for the low or the high nibbles of a word as it is stored."""
    a, b, c, d = tl.inline_asm_elementwise(
        _HIGH if HIGH else _LOW,
        "=h,=h,=h,=h,r,h",
        [word, (step * _TO_WEIGHTS).to(tl.bfloat16)],
        dtype=(tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
        is_pure=True,
        pack=1,
    )
    return tl.join(tl.join(a, b), tl.join(c, d))
