"""Weights that are multiplied as they are stored."""

import triton
import triton.language as tl

from ..numbers import load_if


@triton.jit
def load(pointers, mask, SPAN: tl.constexpr, EVEN: tl.constexpr):
    return (load_if(pointers, mask, EVEN),)
