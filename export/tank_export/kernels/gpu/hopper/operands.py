"""Operands of the tensor cores as 32-bit words, in which form a loop can carry them from turn to turn.

Triton would keep each 16-bit element in a register of its own there, and spend an instruction on each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def packed(x):
    """Each pair of neighbours as one word."""
    low, high = gl.split(gl.reshape(x, x.shape[0], x.shape[1] // 2, 2))
    return gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], gl.int32, True, 1)


@gluon.jit
def unpacked(words, TYPE: gl.constexpr):
    """The two elements of each word, along one more axis."""
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (gl.int16, gl.int16), True, 1
    )
    return gl.join(low, high).to(TYPE, bitcast=True)


@gluon.jit
def left_operand(words, TYPE: gl.constexpr, SUMS: gl.constexpr):
    x = gl.reshape(unpacked(words, TYPE), words.shape[0], 2 * words.shape[1])
    return gl.convert_layout(x, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)


_AS_F16 = gl.constexpr("""{ .reg .b16 low, high; .reg .b32 a, b; mov.b32 {low, high}, $4;
    cvt.rn.f16x2.e4m3x2 a, low; cvt.rn.f16x2.e4m3x2 b, high; mov.b32 {$0, $1}, a; mov.b32 {$2, $3}, b; }""")
#: There is no such conversion to bf16. A code's bits, moved into a bf16, are 2**-120 of its value.
_AS_BF16 = gl.constexpr("""{ .reg .b32 a, b, big, nil; mov.b32 big, 0x7B807B80; mov.b32 nil, 0x80008000;
    prmt.b32 a, $4, 0, 0x9180; shl.b32 a, a, 4; and.b32 a, a, 0x87F087F0; fma.rn.bf16x2 a, a, big, nil;
    prmt.b32 b, $4, 0, 0xB3A2; shl.b32 b, b, 4; and.b32 b, b, 0x87F087F0; fma.rn.bf16x2 b, b, big, nil;
    mov.b32 {$0, $1}, a; mov.b32 {$2, $3}, b; }""")


@gluon.jit
def widened(words, TYPE: gl.constexpr):
    """The four fp8 codes of each word in `TYPE`, along two more axes of size 2."""
    a, b, c, d = gl.inline_asm_elementwise(
        _AS_F16 if TYPE.is_fp16() else _AS_BF16,
        "=h,=h,=h,=h,r",
        [words],
        (gl.int16, gl.int16, gl.int16, gl.int16),
        True,
        1,
    )
    return gl.join(gl.join(a, c), gl.join(b, d)).to(TYPE, bitcast=True)


@gluon.jit
def widened_rows(codes):
    """Rows of fp8 codes, eight to an element, as f16."""
    words = gl.join(codes.to(gl.int32), (codes >> 32).to(gl.int32))
    return gl.reshape(widened(words, gl.float16), codes.shape[0], 8 * codes.shape[1])
