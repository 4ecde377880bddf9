"""The attention kernel for single rows, with a tile for "decode", where latency decides, or a "batch"."""

from __future__ import annotations

from triton import next_power_of_2

from sharktank_like import ops

from ...index import Size
from . import Tile, Tiles, hopper

_FEW_KEYS = 4096


def decoder(op: ops.Attention, tiles: Tiles, kind: str) -> tuple[str, Tile]:
    """Returns the kernel's source and its tile."""
    group = next_power_of_2(op.heads // op.kv_heads)
    if hopper.takes_single_rows(op, tiles.target):
        return "hopper.decode.decode", hopper.decode_tile(op, tiles.target, kind) | {"GROUP": max(8, group)}
    return "attention.decode", tiles.attention(op, kind) | {"GROUP": max(16, group)}


def room_to_spare(op: ops.Attention, tiles: Tiles, rows: Size, listed_pages: Size) -> Size:
    """Negative for a batch, which has many keys in all, or on Hopper more KV heads than processors."""
    if hopper.takes_single_rows(op, tiles.target):
        return tiles.target.processors // op.kv_heads - rows
    return _FEW_KEYS // op.cache.page_size * op.cache.parts - listed_pages
