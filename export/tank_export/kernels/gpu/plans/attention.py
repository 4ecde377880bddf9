"""The kernels of paged attention: split decode attention for single rows, and flash attention for runs."""

from __future__ import annotations

import math
from functools import partial

from triton import next_power_of_2

from sharktank_like import ops
from sharktank_like.formats import LARGEST
from sharktank_like.tensors import FP8

from ...index import ceil_div, larger, smaller, within
from ...recorder import Operands, Recorder, single_rows_of
from ..attention import Shape
from ..tiles import Tile, Tiles, hopper
from ..tiles.single_rows import decoder, room_to_spare

_MAX_SPLITS = 64
#: A batch has many heads with few splits each, and one warp merges those of a head.
_FEW_SPLITS = 8


def _shape(op: ops.Attention) -> Shape:
    qkv, cache, (growth, span) = op.qkv, op.cache, op.qkv.query_growth or (0.0, 0)
    return Shape(
        heads=op.heads, kv_heads=op.kv_heads, head_dim=op.head_dim, query_slots=op.query_slots,
        padded_dim=max(16, next_power_of_2(op.head_dim)), scale=op.softmax.scale, window=op.softmax.window,
        rope_dim=qkv.rope_dim, eps=qkv.norm.eps if qkv.norm else 0.0, norms_values=qkv.norms_values,
        kv_matrices=qkv.kv_matrices, growth=growth, growth_span=span,
        layers=cache.layers, page_size=cache.page_size, page_parts=cache.parts, kv_scales=cache.scales,
        largest=LARGEST.get(cache.dtype, 0.0), cap=op.softmax.cap, sees_ahead=op.softmax.sees_ahead,
    )  # fmt: skip


def plan(op: ops.Attention, r: Recorder, t: Operands, tiles: Tiles) -> None:
    rows = t.rows.shape[0]
    decode_rows, stored = single_rows_of(rows, t.decode_rows)
    shape = _shape(op)
    shared = {"qkv": t.qkv, "rope": t.rope, "rows": t.rows, "pages": t.pages, "kv_scale": t.kv_scale}
    shared |= {"cache": t.cache, "layer": t.layer, "S": shape}

    def runs_on_hopper(tile: Tile) -> None:
        queries = r.scratch("f16" if op.cache.dtype in FP8 else op.cache.dtype, rows, op.heads, op.head_dim)
        heads, given = math.gcd(op.heads, 2048 // op.head_dim), shared | {"first_row": decode_rows}
        r.launch(
            "attention.prepare_queries", [rows - decode_rows, op.heads // heads],
            **{name: given[name] for name in given if name not in ("pages", "layer")},
            q_norm=t.q_norm, out=queries, HEADS=heads,
        )  # fmt: skip
        del given["rope"]
        r.launch(
            "hopper.attention.prefill", [op.heads, ceil_div(rows - decode_rows, tile["BM"])],
            queries=queries, sinks=t.sinks, out=t.out, row_count=rows, **given, **tile,
        )  # fmt: skip

    def runs() -> None:
        if tile := hopper.attention_tile(op, tiles.target):
            return runs_on_hopper(tile)
        tile = tiles.attention(op, "prefill")
        r.launch(
            "attention.prefill", [op.heads, ceil_div(rows - decode_rows, tile["BM"])],
            q_norm=t.q_norm, sinks=t.sinks, out=t.out, first_row=decode_rows, row_count=rows,
            **shared, **tile,
        )  # fmt: skip

    def single_rows(kind: str) -> None:
        source, tile = decoder(op, tiles, kind)
        splits = larger(
            1, smaller(_MAX_SPLITS, tile.pop("PROGRAMS") // (larger(decode_rows, 1) * op.kv_heads))
        )
        partials = r.scratch("f32", decode_rows, op.heads, splits, shape.padded_dim + 16)
        r.launch(
            source, [splits, op.kv_heads, decode_rows], ("cache", "partials", "out"),
            q_norm=t.q_norm, k_norm=t.k_norm, sinks=t.sinks, partials=partials, out=t.out,
            stored=stored, **shared, **tile,
        )  # fmt: skip
        block = shape.padded_dim if shape.padded_dim <= 128 else 64
        merge = partial(
            r.launch, "attention.combine", [decode_rows * op.heads, shape.padded_dim // block],
            partials=partials, out=t.out, splits=splits,
            WIDTH=op.head_dim, PADDED=shape.padded_dim, BLOCK=block,
        )  # fmt: skip
        r.when(within(splits, 1, _FEW_SPLITS), partial(merge, MAX_SPLITS=_FEW_SPLITS, WARPS=1))
        r.when(splits - _FEW_SPLITS, partial(merge, MAX_SPLITS=_MAX_SPLITS))

    if op.writes_cache:
        given = {"k_norm": t.k_norm, "HEADS": next_power_of_2(op.kv_heads), **shared}
        r.when(stored, partial(r.launch, "attention.store", [rows], ("cache",), **given))
    r.when(rows - decode_rows, runs)
    spare = room_to_spare(op, tiles, decode_rows, t.pages.shape[0])
    r.when(smaller(decode_rows, spare + 1), partial(single_rows, "decode"))
    r.when(smaller(decode_rows, 0 - spare), partial(single_rows, "batch"))
