"""llama.cpp's types, and how to take the blocks of a GGUF file apart. Only 6-bit scales grow, to bytes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .fp4 import MXFP4
from .grouped import Factor, Grouped, split_bytes

#: These are a block's fields by name, each as `[rows, blocks, bytes]`.
Fields = dict[str, Tensor]
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TABLE = tuple(value + 128 for value in _NONLINEAR)
_SCALE, _MINIMUM = Factor("scale", "f16"), Factor("minimum", "f16")
_OUTER, _OUTER_MINIMUM = Factor("outer_scale", "f16", 256), Factor("outer_minimum", "f16", 256)
_SIGNED = (Factor("scale", "i8"), _OUTER)
_WITH_MINIMA = (Factor("scale", "u8"), Factor("minimum", "u8"), _OUTER, _OUTER_MINIMUM)
_NIBBLES = (Factor("scale", "low4"), Factor("minimum", "high4"), _OUTER, _OUTER_MINIMUM)


@dataclass(frozen=True)
class Block:
    storage: Grouped
    #: The fields take this many bytes, in this order. "d" and "m" are f16, and "s" holds the small scales.
    sizes: dict[str, int]
    #: Each plane of the codes has its `run` for `split_bytes`.
    runs: tuple[int, ...]
    small_scales: Callable[[Tensor], Fields] | None = None

    def codes(self, rows: Tensor) -> Tensor:
        """Returns the codes, a byte each, in `rows` of a GGUF file's bytes."""
        fields, bits, low = self._fields(rows), self.storage.bits, self.storage.low_bits
        if bits == 8:
            return (fields["low"] ^ 0x80).flatten(1)
        codes = split_bytes(fields["low"], low, self.runs[0])
        if bits > low:
            codes |= split_bytes(fields["high"], bits - low, self.runs[1]) << low
        return codes.flatten(1)

    def factors(self, rows: Tensor) -> dict[str, Tensor]:
        fields = self._fields(rows)
        halves = {name: fields[name].flatten(1).clone().view(torch.float16) for name in fields.keys() & "dm"}
        if self.small_scales is None:
            # These types add "m", and `Grouped` subtracts its minimum.
            return {"scale": halves["d"]} | ({"minimum": -halves["m"]} if "m" in halves else {})
        small = {role: values.flatten(1) for role, values in self.small_scales(fields["s"]).items()}
        return small | {{"d": "outer_scale", "m": "outer_minimum"}[name]: halves[name] for name in halves}

    def _fields(self, rows: Tensor) -> Fields:
        blocks = rows.unflatten(1, (-1, sum(self.sizes.values())))
        return dict(zip(self.sizes, blocks.split(list(self.sizes.values()), 2), strict=True))


def _plain(raw: Tensor) -> Fields:
    return {"scale": raw}


def _q2_k(raw: Tensor) -> Fields:
    return {"scale": raw & 15, "minimum": raw >> 4}


def _q3_k(raw: Tensor) -> Fields:
    return {"scale": (split_bytes(raw[..., :8], 4, 8) | split_bytes(raw[..., 8:], 2, 4) << 4) - 32}


def _q4_k(raw: Tensor) -> Fields:
    """Four scales and four minima are whole. The top bits of their bytes complete the other eight."""
    scales, minima, rest = raw.split(4, -1)
    return {
        "scale": torch.cat([scales & 63, (rest & 15) | (scales >> 6 << 4)], -1),
        "minimum": torch.cat([minima & 63, (rest >> 4) | (minima >> 6 << 4)], -1),
    }


def _iq4_xs(raw: Tensor) -> Fields:
    return {"scale": (split_bytes(raw[..., 2:], 4) | split_bytes(raw[..., :2], 2) << 4) - 32}


def _type(name: str, bits: int, group: int, zero: int, *factors: Factor) -> Grouped:
    table = _TABLE if name.startswith("iq4") else ()
    return Grouped(name, bits=bits, group=group, zero=zero, factors=factors, table=table)


_BLOCKS = (
    Block(_type("q4_0", 4, 32, 8, _SCALE), {"d": 2, "low": 16}, (16,)),
    Block(_type("q4_1", 4, 32, 0, _SCALE, _MINIMUM), {"d": 2, "m": 2, "low": 16}, (16,)),
    Block(_type("q5_0", 5, 32, 16, _SCALE), {"d": 2, "high": 4, "low": 16}, (16, 1)),
    Block(_type("q5_1", 5, 32, 0, _SCALE, _MINIMUM), {"d": 2, "m": 2, "high": 4, "low": 16}, (16, 1)),
    Block(_type("q8_0", 8, 32, 128, _SCALE), {"d": 2, "low": 32}, ()),
    Block(_type("q2_k", 2, 16, 0, *_NIBBLES), {"s": 16, "low": 64, "d": 2, "m": 2}, (32,), _q2_k),
    Block(_type("q3_k", 3, 16, 4, *_SIGNED), {"high": 32, "low": 64, "s": 12, "d": 2}, (32, 32), _q3_k),
    Block(_type("q4_k", 4, 32, 0, *_WITH_MINIMA), {"d": 2, "m": 2, "s": 12, "low": 128}, (32,), _q4_k),
    Block(
        _type("q5_k", 5, 32, 0, *_WITH_MINIMA),
        {"d": 2, "m": 2, "s": 12, "high": 32, "low": 128},
        (32, 32),
        _q4_k,
    ),
    Block(_type("q6_k", 6, 16, 32, *_SIGNED), {"low": 128, "high": 64, "s": 16, "d": 2}, (64, 32), _plain),
    Block(_type("iq4_nl", 4, 32, 128, _SCALE), {"d": 2, "low": 16}, (16,)),
    Block(_type("iq4_xs", 4, 32, 128, *_SIGNED), {"d": 2, "s": 6, "low": 128}, (16,), _iq4_xs),
    Block(MXFP4, {"s": 1, "low": 16}, (16,), _plain),
)
#: The keys are llama.cpp's names of the types, in lower case.
BLOCKS = {block.storage.name: block for block in _BLOCKS}
