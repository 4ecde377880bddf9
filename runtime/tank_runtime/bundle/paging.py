"""Divides the pages of the cache among stages, so that each holds only its own layers' state.

All stages use the same ids for the parts of a page. A stage deals its layers of a pool evenly over that
pool's parts, so its parts are smaller than the model's. The number of parts is chosen to waste the least.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .manifest import ITEM_BYTES, LanguageModel, Pool
from .sections import ROOM_SHIFT


@dataclass(frozen=True)
class StagePages:
    #: The bytes that one page takes in each tensor of the cache.
    tensor_bytes: tuple[int, ...]
    #: The `layer` operand for each state, by its tensor and its layer.
    operands: dict[tuple[int, int], int]

    @property
    def page_bytes(self) -> int:
        return sum(self.tensor_bytes)


def divide_pages(model: LanguageModel, stages: Sequence[range]) -> tuple[LanguageModel, list[StagePages]]:
    """Returns the model with the pools that the engine is to count in, and each stage's share of a page."""
    paged = model.paged_pools
    # The kernels step through a page list by the model's own count of parts, so no pool can have more.
    choices = itertools.product(*(range(pool.parts, 0, -1) for pool in paged))
    held = [[sum(layer in own for layer in pool.layers) for pool in paged] for own in stages]
    parts = min(choices, key=lambda parts: sum(parts) * sum(_part_size(paged, parts, n) for n in held))
    sizes = [_part_size(paged, parts, counts) for counts in held]
    pools = [
        replace(pool, parts=count, spare_layers=count * sum(sizes) // _layer_size(pool) - len(pool.layers))
        for pool, count in zip(paged, parts, strict=True)
    ]
    model = replace(model, pools=(*pools, *model.pools[len(paged) :]))
    return model, [_share(model, own, size) for own, size in zip(stages, sizes, strict=True)]


def layer_bytes(model: LanguageModel, layer: int) -> int:
    """What one layer's state takes of a page."""
    return sum(_layer_size(pool) * ITEM_BYTES[pool.dtype] for pool in model.pools if layer in pool.layers)


def _layer_size(pool: Pool) -> int:
    return pool.page_elements // (len(pool.layers) + pool.spare_layers)


def _part_size(pools: Sequence[Pool], parts: Sequence[int], layers: Sequence[int]) -> int:
    """Any part may hold any pool's layers, so its elements are a multiple of each one's."""
    sizes = [_layer_size(pool) for pool in pools]
    most = max(-(-count // share) * size for count, share, size in zip(layers, parts, sizes, strict=True))
    return most + -most % math.lcm(*sizes)


def _share(model: LanguageModel, own: range, part_size: int) -> StagePages:
    paged, operands, first_part = model.paged_pools, {}, 0
    for pool in paged:
        room = part_size // _layer_size(pool)
        for i, layer in enumerate(layer for layer in pool.layers if layer in own):
            operands[0, layer] = room << ROOM_SHIFT | (first_part * room + i)
        first_part += pool.parts
    sizes = [first_part * part_size * ITEM_BYTES[paged[0].dtype]]
    for tensor, pool in enumerate(model.pools[len(paged) :], 1):
        layers = [layer for layer in pool.layers if layer in own]
        operands |= {(tensor, layer): len(layers) << ROOM_SHIFT | i for i, layer in enumerate(layers)}
        sizes.append(len(layers) * _layer_size(pool) * ITEM_BYTES[pool.dtype])
    return StagePages(tuple(sizes), operands)
