"""Codes in groups, as `formats/grouped.py` lays them out."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..numbers import widen
from .tables import look_up

#: A factor's dtype, its span and its first byte.
Run = tuple[str, int, int] | None


class Groups(NamedTuple):
    """The format of a matrix, which kernels take as `D`."""

    bits: int
    low_bits: int
    fixed_zero: int
    unit: float
    #: The 16 entries are packed into four words.
    table: tuple[int, ...] | None
    largest_code: int
    tile_bytes: int
    group: int
    scale: Run
    outer_scale: Run
    zero: Run
    minimum: Run
    outer_minimum: Run
    #: Whether the decoder may use inline PTX.
    ptx: bool
    #: The name of a format whose codebook or levels are in `tables.py`.
    storage: str | None = None
    #: A `Codebook` has these: its words for 256 inputs, `vector`, `high_bits` and `signed`.
    codebook: tuple[int, int, int, bool] | None = None
    #: Whether the codes are to be read by `e2m1.py`, and not through the table.
    e2m1: bool = False
    #: The eviction policy for the codes.
    eviction: str = ""
    #: The last three let kernels treat this as a `linear.Decoding`.
    planes: int = 1
    segments: int = 1
    factor: float = 1.0


@triton.jit
def place(n, j):
    """The tile of each row `n[j]`, and its place there. The compiler cannot see that rows come in eights."""
    if n.shape[0] == 1:
        return (n // 16).to(tl.int64), n % 16
    else:
        run = tl.max_constancy(n // 8, 8)
        return (run // 2).to(tl.int64), run % 2 * 8 + j % 8


@triton.jit
def _fetch_factor(scale, n, k, RUN: tl.constexpr, D: tl.constexpr):
    if RUN is None:
        return tl.cast(0, tl.int32)
    else:
        KIND: tl.constexpr = RUN[0]
        SIZE: tl.constexpr = 4 if KIND == "f32" else 2 if KIND == "f16" or KIND == "bf16" else 1
        if SIZE > 1:
            TYPE: tl.constexpr = tl.float32 if KIND == "f32" else tl.float16 if KIND == "f16" else tl.bfloat16
            scale = scale.to(tl.pointer_type(TYPE))
        return tl.load(scale + (n[0] * (D.tile_bytes // SIZE) + (RUN[2] // SIZE + k // RUN[1] * 16 + n[1])))


@triton.jit
def fetch_factors(scale, n, k, D: tl.constexpr):
    """The five factors as they are stored, for the rows whose `place` is `n`, at the inputs `k`."""
    return (
        _fetch_factor(scale, n, k, D.scale, D),
        _fetch_factor(scale, n, k, D.outer_scale, D),
        _fetch_factor(scale, n, k, D.zero, D),
        _fetch_factor(scale, n, k, D.minimum, D),
        _fetch_factor(scale, n, k, D.outer_minimum, D),
    )


@triton.jit
def _factor(value, RUN: tl.constexpr, ABSENT: tl.constexpr):
    if RUN is None:
        value = tl.cast(ABSENT, tl.float32)
    elif RUN[0] == "i8":
        value = value.to(tl.int8, bitcast=True)
    elif RUN[0] == "fp8_fn":
        value = widen(value)
    elif RUN[0] == "e8m0":
        value = (value.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif value.dtype == tl.uint8:
        value = value.to(tl.int32)
        value = value & 15 if RUN[0] == "low4" else value >> 4 if RUN[0] == "high4" else value
        value = (value | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0  # This beats a conversion.
    return value.to(tl.float32)


@triton.jit
def decode_factors(stored, D: tl.constexpr):
    """Gives `step`, `zero` and `minimum`. A weight is `step * (code - zero) - minimum`."""
    step = _factor(stored[0], D.scale, 1.0) * D.unit * _factor(stored[1], D.outer_scale, 1.0)
    minimum = _factor(stored[3], D.minimum, 0.0) * _factor(stored[4], D.outer_minimum, 1.0)
    return step, _factor(stored[2], D.zero, D.fixed_zero), minimum


@triton.jit
def factors(scale, n, k, D: tl.constexpr):
    return decode_factors(fetch_factors(scale, n, k, D), D)


@triton.jit
def _plane_word(words, t, BITS: tl.constexpr, D: tl.constexpr):
    return tl.load(words + (t if BITS >= 4 else t - t // BITS * BITS) * 16, eviction_policy=D.eviction)


@triton.jit
def _octet(block, place, j: tl.constexpr, D: tl.constexpr):
    """The codes of the inputs from `8 * j` on, in the chunk at `place` in a `Codebook`'s block."""
    WORDS: tl.constexpr = 8 // D.codebook[1]
    HIGH: tl.constexpr = D.codebook[2]
    low = tl.load(block + (place * WORDS + j * WORDS // 4) * 16) >> (j * WORDS % 4 * 8)
    index = low & 255
    if HIGH > 0:
        high = tl.load(block + (place * HIGH // 8 + (D.codebook[0] - HIGH)) * 16)
        index |= ((high >> ((place * 4 + j) * HIGH % 32)) & (2**HIGH - 1)) << 8
    octet = look_up(index, D.storage)
    if WORDS == 2:
        octet |= look_up((low >> 8) & 255, D.storage) << 16
    if D.codebook[3]:
        octet |= (tl.load(block + (place + 8 * WORDS) * 16) << j) & ~0x77777777
    return octet


@triton.jit
def _word_from_codebook(weight, n, chunk, t, K: tl.constexpr, D: tl.constexpr):
    """Makes the word that a plain 4-bit format would have: pair `t` of each of the chunk's octets."""
    block = weight + n[0] * (K // 16 * D.codebook[0]) + (chunk // 8 * (D.codebook[0] * 16) + n[1])
    word = 0
    for j in tl.static_range(4):
        pair = (_octet(block, chunk % 8, j, D) >> (t // 2 * 16 + t % 2 * 4)) & 0x0F0F
        word = (pair << (j % 2 * 16 + j // 2 * 4)) | word
    return word


@triton.jit
def fetch_words(weight, n, chunk, t, K: tl.constexpr, D: tl.constexpr):
    """The one or two words that hold the quads `t` and `4 + t` of a chunk of the rows `n`."""
    words = weight + n[0] * (K // 2 * D.bits) + (chunk * (D.bits * 16) + n[1])
    if D.codebook is not None:
        return (_word_from_codebook(weight, n, chunk, t, K, D),)
    elif D.bits == 8:
        return _plane_word(words, t, 8, D), _plane_word(words, t + 4, 8, D)
    elif D.bits > D.low_bits:
        high = words + D.low_bits * 16
        return _plane_word(words, t, D.low_bits, D), _plane_word(high, t, D.bits - D.low_bits, D)
    else:
        return (_plane_word(words, t, D.low_bits, D),)


@triton.jit
def _plane(word, t, BITS: tl.constexpr):
    MASK: tl.constexpr = 0x0F0F0F0F if BITS == 4 else 0x03030303 if BITS == 2 else 0x01010101
    if BITS < 4:
        word >>= t // BITS * BITS
    return word & MASK, (word >> 4) & MASK


@triton.jit
def _entries(codes, TABLE: tl.constexpr):
    result = codes & 0
    for i in tl.static_range(4):
        code = codes >> (8 * i)
        low, high = tl.where(code & 4 == 0, TABLE[0], TABLE[1]), tl.where(code & 4 == 0, TABLE[2], TABLE[3])
        result |= ((tl.where(code & 8 == 0, low, high) >> ((code & 3) * 8)) & 255) << (8 * i)
    return result


@triton.jit
def unpack_quads(words, t, D: tl.constexpr):
    """The quads `t` and `4 + t` from their `fetch_words`, each as a word of four unsigned codes."""
    if D.bits == 8:
        first, second = words
    elif D.table is not None and D.ptx:
        first, second = tl.inline_asm_elementwise(
            """{ .reg .b32 at, side, low, high, a, b;
            and.b32 at, $2, 0x77777777; shr.u32 side, $2, 1;
            lop3.b32 side, side, 0x44444444, 0x32103210, 0xEA;
            prmt.b32 low, $3, $4, at; prmt.b32 high, $5, $6, at; prmt.b32 a, low, high, side;
            shr.u32 at, at, 16; shr.u32 side, side, 16;
            prmt.b32 low, $3, $4, at; prmt.b32 high, $5, $6, at; prmt.b32 b, low, high, side;
            prmt.b32 $0, a, b, 0x6420; prmt.b32 $1, a, b, 0x7531; }""",
            "=r,=r,r,r,r,r,r",
            [words[0], D.table[0], D.table[1], D.table[2], D.table[3]],
            dtype=(tl.int32, tl.int32),
            is_pure=True,
            pack=1,
        )
    else:
        first, second = _plane(words[0], t, D.low_bits)
        if D.bits > D.low_bits:
            above, later = _plane(words[1], t, D.bits - D.low_bits)
            first, second = first | (above << D.low_bits), second | (later << D.low_bits)
        if D.table is not None:
            first, second = _entries(first, D.table), _entries(second, D.table)
    return first, second


@triton.jit
def quads(weight, n, chunk, t, K: tl.constexpr, D: tl.constexpr):
    return unpack_quads(fetch_words(weight, n, chunk, t, K, D), t, D)


#: A byte under the exponent of MAGIC is the float MAGIC + byte. The zero, $5, has MAGIC added too.
_PAIRS = """{{ .reg .b32 a, b, zero, step, least, one;
    mov.b32 zero, {{$5, $5}}; mov.b32 step, {{$6, $6}}; mov.b32 least, {{$7, $7}}; mov.b32 one, {one};
    prmt.b32 a, $4, {magic}, 0x4140; prmt.b32 b, $4, {magic}, 0x4342;
    fma.rn.{kind}x2 a, a, one, zero; fma.rn.{kind}x2 b, b, one, zero;
    fma.rn.{kind}x2 a, a, step, least; fma.rn.{kind}x2 b, b, step, least;
    mov.b32 {{$0, $1}}, a; mov.b32 {{$2, $3}}, b; }}"""
_F16_PAIRS = tl.constexpr(_PAIRS.format(kind="f16", magic="0x64", one="0x3C003C00"))
_BF16_PAIRS = tl.constexpr(_PAIRS.format(kind="bf16", magic="0x43", one="0x3F803F80"))


@triton.jit
def _code(quad, BYTE: tl.constexpr):
    return (((quad >> (8 * BYTE)) & 255) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def level(quad, BYTE: tl.constexpr, D: tl.constexpr):
    """The value of one code, in a format whose levels are floats."""
    return look_up((quad >> (8 * BYTE)) & 15, D.storage).to(tl.float32, bitcast=True)


@triton.jit
def quad_values(quad, step, zero, minimum, TYPE: tl.constexpr, D: tl.constexpr):
    """The weights of a quad, with two more axes: the place within a pair of neighbours, and the pair."""
    HALF: tl.constexpr = tl.float16 == TYPE
    if D.storage is not None and D.codebook is None:
        a, b = (level(quad, 0, D) * step).to(TYPE), (level(quad, 1, D) * step).to(TYPE)
        c, d = (level(quad, 2, D) * step).to(TYPE), (level(quad, 3, D) * step).to(TYPE)
    elif D.ptx and (HALF or (tl.bfloat16 == TYPE and D.largest_code < 128 and D.fixed_zero < 128)):
        step = step.to(TYPE)
        a, b, c, d = tl.inline_asm_elementwise(
            _F16_PAIRS if HALF else _BF16_PAIRS,
            "=h,=h,=h,=h,r,h,h,h",
            [quad, (-(1024.0 if HALF else 128.0) - zero).to(TYPE), step, (-minimum).to(TYPE)],
            dtype=(step.dtype, step.dtype, step.dtype, step.dtype),
            is_pure=True,
            pack=1,
        )
    else:
        zero += 8388608.0
        a = ((_code(quad, 0) - zero) * step - minimum).to(TYPE)
        b = ((_code(quad, 1) - zero) * step - minimum).to(TYPE)
        c = ((_code(quad, 2) - zero) * step - minimum).to(TYPE)
        d = ((_code(quad, 3) - zero) * step - minimum).to(TYPE)
    return tl.join(tl.join(a, b), tl.join(c, d))


@triton.jit
def load(weight, scale, n, start, BK: tl.constexpr, K: tl.constexpr, TYPE: tl.constexpr, D: tl.constexpr):
    """The weights of rows `n` for `BK` inputs from `start`. Past the end, the last chunk repeats."""
    chunk = tl.minimum(start // 32 + tl.arange(0, BK // 32), K // 32 - 1)[None, :, None]
    tile, within = place(n, tl.arange(0, n.shape[0]))
    rows = (tile[:, None, None], within[:, None, None])
    first, second = quads(weight, rows, chunk, tl.arange(0, 4)[None, None, :], K, D)
    # One group may cover all chunks.
    k = tl.full((1, 1, 1), tl.minimum(start, K - 32), tl.int32) if D.group % BK == 0 else chunk * 32
    step, zero, minimum = factors(scale, rows, k, D)
    low = quad_values(first, step, zero, minimum, TYPE, D)
    if D.group < 32:
        step, zero, minimum = factors(scale, rows, k + 16, D)
    both = tl.join(low, quad_values(second, step, zero, minimum, TYPE, D))
    return tl.reshape(tl.permute(both, (0, 1, 5, 4, 2, 3)), n.shape[0], BK)
