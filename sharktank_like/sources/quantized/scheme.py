"""What a checkpoint's settings say about its quantized linears. Its tensors say which linears those are."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ...fields import Fields
from ...formats import WeightFormat, is_group
from ...formats.grouped import WHOLE_ROW
from .packing import Packing


@dataclass(frozen=True)
class Scheme:
    #: fp8 weights may be in any of these formats, whose storage "fp8" stands for fn or fnuz.
    fp8: tuple[WeightFormat, ...] = ()
    #: Integer and 4-bit weights may be stored in any of these ways.
    packings: tuple[Packing, ...] = ()
    #: Whether its KV scales, if it has any, were made for an fp8 cache.
    kv_in_fp8: bool = True

    @staticmethod
    def packed(*packings: Packing) -> Scheme:
        return Scheme(packings=packings)

    @staticmethod
    def of(scaling: str, activations: str, block: tuple[int, int] | None = None) -> Scheme:
        return Scheme((WeightFormat("fp8", scaling, block, activations),))


#: MXFP8 has a power of two for each 32 inputs of a row. tank does not round its activations.
MXFP8 = Scheme.of("block", "wide", (1, 32))


def combine(schemes: Sequence[Scheme]) -> Scheme:
    """Joins `schemes` into one that allows whatever any of them does."""
    fp8 = dict.fromkeys(form for scheme in schemes for form in scheme.fp8)
    return Scheme(tuple(fp8), tuple(dict.fromkeys(each for scheme in schemes for each in scheme.packings)))


def choice(table: Fields, key: str, supported: Collection[Any], *default: Any) -> Any:
    """Returns the setting `key`, which must be one of `supported`."""
    value = table.get(key, type(next(iter(supported))), *default)
    if value not in supported:
        raise table.error(key, f"is {value!r}. Supported: {', '.join(map(str, supported))}")
    return value


def refuse(table: Fields, *keys: str) -> None:
    """Refuses settings that change the maths, unless they are empty."""
    for key in keys:
        if table.values.get(key):
            raise table.error(key, "is set, which is not supported. Use the unquantized model with --quant")


def read_group(table: Fields, key: str) -> int:
    """A size of -1 means that a whole row is one group."""
    size = table.get(key, int)
    if size != -1 and not is_group(size):
        raise table.error(key, f"is {size}. Supported: -1, 16 and multiples of 32")
    return WHOLE_ROW if size == -1 else size


def read_block(table: Fields, key: str) -> tuple[int, int]:
    block = table.get(key, tuple[int, int])
    if min(block) < 1:
        raise table.error(key, "must be two positive numbers")
    return block
