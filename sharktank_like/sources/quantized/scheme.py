"""What a checkpoint's settings say about its quantized linears. Its tensors say which linears those are."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ...fields import Fields
from ...formats import is_group
from ...formats.grouped import WHOLE_ROW
from .packing import Packing


@dataclass(frozen=True)
class Scheme:
    #: One scale of fp8 weights may cover a "tensor", "row" or "block".
    scalings: frozenset[str]
    #: A linear's input may be "wide" (not rounded), or have a "dynamic" or a "static" scale.
    activations: frozenset[str]
    block: tuple[int, int] | None = None
    #: Integer and 4-bit weights may be stored in any of these ways.
    packings: tuple[Packing, ...] = ()

    @staticmethod
    def packed(*packings: Packing) -> Scheme:
        return Scheme(frozenset(), frozenset(), None, packings)

    @staticmethod
    def of(scaling: str, activations: str, block: tuple[int, int] | None = None) -> Scheme:
        return Scheme(frozenset([scaling]), frozenset([activations]), block)

    @property
    def unscaled_activations(self) -> str:
        """Tells how a linear that has no input scale rounds its input."""
        return "dynamic" if "dynamic" in self.activations else "wide"


def combine(schemes: Sequence[Scheme], table: Fields, key: str) -> Scheme:
    """Joins `schemes`, which the setting `key` lists, into one that allows whatever any of them does."""
    activations = frozenset(mode for scheme in schemes for mode in scheme.activations)
    blocks = {scheme.block for scheme in schemes if scheme.block}
    if {"wide", "dynamic"} <= activations:
        raise table.error(key, "mixes weight-only and dynamic fp8 linears, which is not supported")
    if len(blocks) > 1:
        raise table.error(key, "has blocks of several sizes, which is not supported")
    scalings = frozenset(scaling for scheme in schemes for scaling in scheme.scalings)
    packings = tuple(packing for scheme in schemes for packing in scheme.packings)
    return Scheme(scalings, activations, next(iter(blocks), None), packings)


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
