"""Weights that are multiplied as they are stored."""

import triton
import triton.language as tl

from ..numbers import load_evicting


@triton.jit
def load(pointers, mask, SPAN: tl.constexpr, EVEN: tl.constexpr, EVICTION: tl.constexpr):
    return (load_evicting(pointers, mask, EVEN, EVICTION),)
