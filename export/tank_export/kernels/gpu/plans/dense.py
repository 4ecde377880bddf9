"""The tiles and launches of dense.py."""

from __future__ import annotations

from triton import next_power_of_2

from sharktank_like.ops import DenseAttention, TextAttention

from ...index import Size, ceil_div
from ...recorder import Operands, Recorder
from ..dense import Shape
from ..tiles import Tile, Tiles

_MAX_SPLITS = 16
#: A split has at least this many tiles of keys.
_LEAST_TILES = 4
_COMBINED_VECTORS = 8


def dense_key(op: DenseAttention) -> str:
    return f"dense {op.head_dim}/{op.value_dim} {op.dtype}{' masked' if op.mask else ''}"


def _tile(op: DenseAttention, tiles: Tiles) -> Tile:
    """The keys are split while there are at most `PROGRAMS` programs."""
    if tile := tiles.table.get(dense_key(op)):
        return tile
    width, roomy = max(op.head_dim, op.value_dim), tiles.target.shared_memory > 200 * 1024
    if op.dtype == "f32":
        return {"BM": 32 if width <= 64 else 16, "BN": 16, "PROGRAMS": 256, "WARPS": 4, "STAGES": 1}
    if width <= 64:
        return {"BM": 64, "BN": 64, "PROGRAMS": 256, "WARPS": 4, "STAGES": 3}
    if roomy:
        return {"BM": 128, "BN": 64, "PROGRAMS": 132, "WARPS": 8, "STAGES": 3 if width <= 128 else 2}
    return {"BM": 64, "BN": 64 if width <= 128 else 32, "PROGRAMS": 128, "WARPS": 4, "STAGES": 2}


def _splits(programs: Size, keys: Size, tile: Tile) -> int:
    if not isinstance(programs, int) or not isinstance(keys, int):
        return 1
    return max(1, min(_MAX_SPLITS, tile["PROGRAMS"] // programs, keys // (_LEAST_TILES * tile["BN"])))


def plan(op: DenseAttention, r: Recorder, t: Operands, tiles: Tiles) -> None:
    (batch, queries), keys, tile = t.query.shape[:2], t.key.shape[1], _tile(op, tiles)
    padded = (max(16, next_power_of_2(size)) for size in (op.head_dim, op.value_dim))
    base_e = op.mask is not None or op.scale <= 0
    fields = (op.heads, op.kv_heads, op.head_dim, op.value_dim, *padded, op.scale, op.causal, base_e)
    shape = Shape._make((*fields, *op.mask_axes, 0))
    programs, vectors = ceil_div(queries, tile["BM"]) * op.heads * batch, batch * queries * op.heads
    splits = _splits(programs, keys, tile)
    partials, stats = t.out, None
    if splits > 1:
        partials, stats = (
            r.scratch("f32", vectors, splits, op.value_dim),
            r.scratch("f32", vectors, splits, 2),
        )
    constants = {name: size for name, size in tile.items() if name != "PROGRAMS"}
    r.launch(
        "dense.attend", [programs, splits], ("out", "stats"),
        query=t.query, key=t.key, value=t.value, mask=t.mask, out=partials, stats=stats, queries=queries,
        keys=keys, S=shape, SPLITS=splits, **constants,
    )  # fmt: skip
    if splits > 1:
        r.launch(
            "dense.combine", [ceil_div(vectors, _COMBINED_VECTORS)],
            partials=partials, stats=stats, out=t.out, vectors=vectors, S=shape,
            BM=_COMBINED_VECTORS, SPLITS=splits,
        )  # fmt: skip


def plan_texts(op: TextAttention, r: Recorder, t: Operands, tiles: Tiles) -> None:
    (texts, longest), size, scale = t.places.shape, op.head_dim, op.head_dim**-0.5
    tile = _tile(DenseAttention(op.heads, op.heads, size, size, op.dtype, scale, mask="f32"), tiles)
    padded, has_bias = max(16, next_power_of_2(size)), op.reach > 0
    shape = Shape(
        op.heads,
        3 * op.heads,
        size,
        size,
        padded,
        padded,
        scale,
        False,
        has_bias,
        False,
        True,
        True,
        op.window,
    )
    r.launch(
        "dense.attend_texts", [ceil_div(longest, tile["BM"]) * op.heads * texts],
        qkv=t.qkv, bias=t.bias, places=t.places, out=t.out, longest=longest, S=shape, REACH=op.reach,
        **{name: each for name, each in tile.items() if name != "PROGRAMS"},
    )  # fmt: skip
