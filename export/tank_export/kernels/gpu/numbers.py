"""Conversions and small pieces of maths that the kernels share.

On a GPU without fp8 arithmetic, fp8 buffers are typed as bytes and converted by hand.
"""

import triton
import triton.language as tl

#: The eviction policy for what a launch reads only once. It leaves the caches to what is read again.
READ_ONCE = tl.constexpr("evict_first")
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def widen(x):
    """fp8 codes as f16. Wider types stay as they are."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        half = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
        x = (half * 256.0).to(tl.float16)
    elif x.dtype.is_fp8():
        x = x.to(tl.float16)
    return x


@triton.jit
def fp8_as_bf16(x):
    """On NVIDIA, whose own conversion is slow. A code's bits, moved into a bf16, are 2**-120 of its value."""
    return tl.inline_asm_elementwise(
        """{ .reg .b32 a, b, big, nil; mov.b32 big, 0x7B807B80; mov.b32 nil, 0x80008000;
        prmt.b32 a, $2, 0, 0x9180; shl.b32 a, a, 4; and.b32 a, a, 0x87F087F0;
        fma.rn.bf16x2 $0, a, big, nil;
        prmt.b32 b, $2, 0, 0xB3A2; shl.b32 b, b, 4; and.b32 b, b, 0x87F087F0;
        fma.rn.bf16x2 $1, b, big, nil; }""",
        "=r,=r,r", [x.to(tl.uint8, bitcast=True)], dtype=tl.bfloat16, is_pure=True, pack=4,
    )  # fmt: skip


@triton.jit
def round_fp8(x):
    """The nearest E4M3 fn value, as f32. Adding a large power of two drops the bits that fp8 lacks."""
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, 121 << 23)
    large = (exponent + (20 << 23) + (1 << 22)).to(tl.float32, bitcast=True)
    return (x + large) - large


@triton.jit
def narrow(x, dtype: tl.constexpr, LARGEST: tl.constexpr):
    """f32 to `dtype`, clamped to `LARGEST` unless that is 0. What f16 cannot hold becomes NaN instead."""
    if dtype == tl.float16:
        x = tl.where(tl.abs(x) > LARGEST, float("nan"), x)
    elif LARGEST > 0:
        x = tl.clamp(x, -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)
    if dtype == tl.uint8:
        bits = (round_fp8(x) * (1 / 256)).to(tl.float16).to(tl.uint16, bitcast=True)
        x = ((bits >> 7) & 0x7F) | ((bits >> 8) & 0x80)
    elif dtype == tl.float8e4nv:
        x = round_fp8(x)  # On sm_89 Triton truncates to f16 first, which moves values onto ties.
    return x.to(dtype)


@triton.jit
def gated(first, second, GATE: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr):
    if GATE == "relu2":
        return tl.maximum(first, 0.0) * second
    elif GATE == "gelu":
        return 0.5 * first * (1 + tl.erf(0.7071067811865476 * first)) * second
    else:
        return _smoothly_gated(first, second, GATE, LIMIT, SLOPE)


@triton.jit
def with_activation(x, ACTIVATION: tl.constexpr):
    return gated(x, x if ACTIVATION == "relu2" else 1.0, ACTIVATION, 0.0, 1.0)


@triton.jit
def _smoothly_gated(first, second, GATE: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr):
    if LIMIT > 0:
        first = tl.minimum(first, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        inner, second = first * SLOPE, narrow(second, tl.float32, LIMIT) + 1
    else:
        # The tanh form of GELU is x * sigmoid(2u), as SiLU is x * sigmoid(x).
        inner = first if GATE == "silu" else 1.5957691216057308 * first * (1 + 0.044715 * first * first)
    # A division and `exp` would each spend as many instructions again on numbers near the ends of the range.
    root = tl.rsqrt(1 + tl.exp2(inner * -LOG2_E))
    return first * root * root * second


@triton.jit
def load_row(x, norm, columns, WIDTH: tl.constexpr, EPS: tl.constexpr):
    """A whole row in f32, normalized if `norm` is given."""
    values = tl.load(x + columns, columns < WIDTH, 0.0).to(tl.float32)
    if norm is not None:
        weight = tl.load(norm + columns, columns < WIDTH, 0.0).to(tl.float32)
        values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + EPS) * weight
    return values


@triton.jit
def load_if(pointers, mask, ALWAYS: tl.constexpr):
    """Zero where `mask` is false. `ALWAYS` says that it never is, which saves the predicates."""
    return load_evicting(pointers, mask, ALWAYS, "")


@triton.jit
def load_evicting(pointers, mask, ALWAYS: tl.constexpr, EVICTION: tl.constexpr):
    if ALWAYS:
        return tl.load(pointers, eviction_policy=EVICTION)
    else:
        return tl.load(pointers, mask, 0.0, eviction_policy=EVICTION)


@triton.jit
def dot(a, b, acc):
    if a.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision="ieee")
    else:
        return tl.dot(a, b, acc)
