"""The attention kernel for single rows.

It has a tile for "decode", where latency decides, for a "batch", and for "runs" whose rows share their keys.
"""

from __future__ import annotations

from triton import next_power_of_2

from sharktank_like import ops

from ...index import Size, ceil_div, larger
from . import Tile, Tiles, hopper

_FEW_KEYS, _KEYS_A_ROW = 4096, 768


def decoder(op: ops.Attention, tiles: Tiles, kind: str) -> tuple[str, Tile]:
    """Returns the kernel's source and its tile. For "runs" it has rows enough to fill the tensor cores."""
    heads, like = op.heads // op.kv_heads, "decode" if kind == "runs" else kind
    if hopper.takes_single_rows(op, tiles.target):
        source, tile, least = "hopper.decode.decode", hopper.decode_tile(op, tiles.target, like), 8
    else:
        source, tile, least = "attention.decode", tiles.attention(op, like), 16
    rows = min(8, max(2, least // heads)) if kind == "runs" else 1
    return source, tile | {"ROWS": rows, "GROUP": max(least, next_power_of_2(rows * heads))}


def room_to_spare(op: ops.Attention, tiles: Tiles, rows: Size, listed_pages: Size) -> Size:
    """Negative for a batch, which has many keys in all, or on Hopper more KV heads than processors."""
    if hopper.takes_single_rows(op, tiles.target):
        return tiles.target.processors // op.kv_heads - rows
    return _FEW_KEYS // op.cache.page_size * op.cache.parts - listed_pages


def sharing_pays(op: ops.Attention, tiles: Tiles, rows: Size, listed_pages: Size) -> Size:
    """Positive if short runs should take the tile "runs". In a batch of short sequences, it is the slower."""
    if op.heads > 8 * op.kv_heads:  # The heads of two rows would not fit the registers.
        return 0
    keys = listed_pages // op.cache.parts * op.cache.page_size
    return larger(room_to_spare(op, tiles, ceil_div(rows, 2), listed_pages) + 1, keys - _KEYS_A_ROW * rows)
