"""The four quarters of an fp6 row, as f16. `formats/fp6.py` describes its three planes."""

import triton
import triton.language as tl

from ..numbers import load_evicting

PTX_FACTOR = 4096.0


@triton.jit
def _planes(pointers, mask, SPAN: tl.constexpr, EVEN: tl.constexpr, EVICTION: tl.constexpr):
    first = load_evicting(pointers, mask, EVEN, EVICTION)
    second = load_evicting(pointers + SPAN, mask, EVEN, EVICTION)
    return first, second, load_evicting(pointers + 2 * SPAN, mask, EVEN, EVICTION)


@triton.jit
def _half(code):
    # The smallest codes are subnormal until they are scaled, and gfx90a's matrix units flush those to zero.
    return ((code.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True) * 4096.0).to(tl.float16)


@triton.jit
def load(pointers, mask, SPAN: tl.constexpr, EVEN: tl.constexpr, EVICTION: tl.constexpr):
    a, b, c = _planes(pointers, mask, SPAN, EVEN, EVICTION)
    d = ((a >> 5) & 0x03) | ((b >> 3) & 0x0C) | ((c >> 1) & 0x10) | ((c & 0x40) << 1)
    return _half(a & 0x9F), _half(b & 0x9F), _half(c & 0x9F), _half(d)


@triton.jit
def load_ptx(pointers, mask, SPAN: tl.constexpr, EVEN: tl.constexpr, EVICTION: tl.constexpr):
    """Decodes as `load` does, but four bytes at a time and without the last factor."""
    a, b, c = _planes(pointers, mask, SPAN, EVEN, EVICTION)
    return tl.inline_asm_elementwise(
        """{ .reg .b32 t, d;
        and.b32 t, $8, 0x9F9F9F9F;  prmt.b32 $0, t, 0, 0x1404; prmt.b32 $1, t, 0, 0x3424;
        and.b32 t, $9, 0x9F9F9F9F;  prmt.b32 $2, t, 0, 0x1404; prmt.b32 $3, t, 0, 0x3424;
        and.b32 t, $10, 0x9F9F9F9F; prmt.b32 $4, t, 0, 0x1404; prmt.b32 $5, t, 0, 0x3424;
        shr.u32 t, $8, 5;  and.b32 d, t, 0x03030303;
        shr.u32 t, $9, 3;  lop3.b32 d, t, 0x0C0C0C0C, d, 0xEA;
        shr.u32 t, $10, 1; lop3.b32 d, t, 0x10101010, d, 0xEA;
        shl.b32 t, $10, 1; lop3.b32 d, t, 0x80808080, d, 0xEA;
        prmt.b32 $6, d, 0, 0x1404; prmt.b32 $7, d, 0, 0x3424; }""",
        "=&r,=&r,=&r,=&r,=&r,=&r,=&r,=&r,r,r,r",
        [a, b, c],
        dtype=(tl.float16, tl.float16, tl.float16, tl.float16),
        is_pure=True,
        pack=4,
    )
