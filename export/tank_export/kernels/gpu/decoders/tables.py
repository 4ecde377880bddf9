"""Tables that are too large for registers: codebooks, and levels that are floats.

Triton has no constant arrays. So each table is a function in a small library of LLVM IR, which is linked into
the kernels that read it. The table then lies in their code object, and needs no binding.
"""

import contextlib
import struct
import tempfile
from collections.abc import Iterator

import numpy as np
import triton
import triton.language as tl
from triton.language import core

from sharktank_like.formats import GROUPED, Codebook

from ....templates import render

_LIBRARY = "tank_table"


def _words(storage: str) -> tuple[int, ...]:
    stored = GROUPED[storage]
    if isinstance(stored, Codebook):
        return stored.entries()
    return struct.unpack("<16i", struct.pack("<16f", *stored.table))


@contextlib.contextmanager
def library(storage: str) -> Iterator[dict[str, str]]:
    """Gives the `extern_libs` of a kernel that reads the table of this format."""
    with tempfile.NamedTemporaryFile("w", suffix=".ll") as file:
        file.write(render(__file__, "table.ll", name=f"{_LIBRARY}_{storage}", words=_words(storage)))
        file.flush()
        yield {_LIBRARY: file.name}


@core.extern
def look_up(index, STORAGE, _semantic=None):
    """The words at `index` in the table of a format."""
    symbols = {(tl.int32,): (f"{_LIBRARY}_{core._unwrap_if_constexpr(STORAGE)}", tl.int32)}
    return core.extern_elementwise("", "", [index], symbols, is_pure=True, _semantic=_semantic)


def _interpreted(index, STORAGE):
    """Triton's interpreter cannot call a library."""
    result = index + 0
    result.handle.data[...] = np.array(_words(core._unwrap_if_constexpr(STORAGE)))[index.handle.data]
    return result


if triton.knobs.runtime.interpret:
    look_up = _interpreted
