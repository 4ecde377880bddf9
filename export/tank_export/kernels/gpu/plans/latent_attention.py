"""The kernels of latent attention."""

from __future__ import annotations

from triton import next_power_of_2

from sharktank_like import ops
from sharktank_like.formats import LARGEST

from ...index import Size, ceil_div, larger, smaller
from ...recorder import Buffer, Operands, Recorder, single_rows_of
from ..hopper.latent_attention import PAIRS
from ..latent_attention import Shape
from ..tiles import Tiles, hopper
from .low_rank import add_low_rank

_MAX_SPLITS, _PROGRAMS = 32, 256


def plan(op: ops.LatentAttention, r: Recorder, t: Operands, tiles: Tiles) -> None:
    rows, latent = t.rows.shape[0], op.latent_dim
    decode_rows, _ = single_rows_of(rows, t.decode_rows)
    padded, padded_rope = (max(16, next_power_of_2(size)) for size in (latent, op.rope_dim))
    shape = Shape(
        op.heads, latent, op.key_dim, op.rope_dim, padded, padded_rope, op.vector_dim, op.picked,
        op.cache.layers, op.cache.page_size, op.scale, op.norm.eps, op.interleaved,
        LARGEST.get(op.cache.dtype, 0.0),
    )  # fmt: skip
    shared = {"rope": t.rope, "rows": t.rows, "pages": t.pages, "kv_scale": t.kv_scale, "cache": t.cache}
    shared |= {"layer": t.layer, "S": shape}
    absorbed, attended = (r.scratch(op.dtype, rows, op.heads, latent) for _ in range(2))
    roomy = tiles.target.shared_memory > 200 << 10 and op.cache.dtype != "f32"

    def by_head(x: Buffer, out: Buffer, inputs: int, outputs: int, width: int, *steps: int) -> None:
        def launch(height: int, across: int, depth: int) -> None:
            r.launch(
                "latent_attention.by_head", [ceil_div(rows, height), ceil_div(outputs, across), op.heads],
                x=x, weight=t.weight, out=out, row_count=rows, HEADS=op.heads, K=inputs, N=outputs,
                WIDTH=width, STEPS=steps, BM=height, BN=across, BK=depth, STAGES=3,
            )  # fmt: skip

        depth = 32 if op.dtype == "f32" else 64
        r.when(33 - rows, lambda: launch(16, 32, depth * (2 if inputs % 128 == 0 else 1)))
        r.when(rows - 32, lambda: launch(2 * depth, 2 * depth, depth))

    def attend(first: Size, end: Size, height: int, splits: Size, heads: int, **out: Buffer) -> None:
        grid = [splits, ceil_div(op.heads, heads), ceil_div(end - first, height // heads)]
        r.launch(
            "latent_attention.attend", grid, tuple(out), q=t.q, absorbed=absorbed, picks=t.picks,
            first_row=first, row_count=end, **out, **shared, BM=height, BN=32 if roomy else 16, HEADS=heads,
            WARPS=8 if height > 16 else 4, STAGES=1 + roomy,
        )  # fmt: skip

    def single_rows() -> None:
        programs = larger(decode_rows, 1) * ceil_div(op.heads, one_row)
        splits = larger(1, smaller(_MAX_SPLITS, _PROGRAMS // programs))
        partials = r.scratch("f32", decode_rows, op.heads, splits, padded + 16)
        attend(0, decode_rows, one_row, splits, one_row, partials=partials)
        merge = {"splits": splits, "WIDTH": latent, "PADDED": padded, "MAX_SPLITS": _MAX_SPLITS}
        block = min(padded, 128)
        grid = [decode_rows * op.heads, padded // block]
        r.launch("attention.combine", grid, partials=partials, out=attended, first=0, **merge, BLOCK=block)

    def runs() -> None:
        if not (tile := hopper.latent_tile(op, tiles.target)):
            return attend(decode_rows, rows, height, 1, heads, out=attended)
        r.launch(
            "hopper.latent_attention.prefill", [ceil_div((rows - decode_rows) * op.heads, PAIRS.value)],
            q=t.q, absorbed=absorbed, first_row=decode_rows, row_count=rows, out=attended, **shared, **tile,
        )  # fmt: skip

    head, tallest = (op.key_dim + op.value_dim) * latent, 64 if roomy else 16
    one_row = min(tallest, max(16, next_power_of_2(op.heads)))
    # Rows that have picked their own keys cannot share a tile.
    height, heads = (one_row, one_row) if op.picked else (tallest, min(op.heads, tallest))
    r.launch("latent_attention.store", [rows], ("cache",), kv=t.kv, norm=t.norm, **shared)
    by_head(t.q, absorbed, op.key_dim, latent, op.key_dim + op.rope_dim, 0, head, latent, 1)
    if isinstance(op, ops.AdaptedLatentAttention):
        add_low_rank(op.for_queries, r, t, t.q, absorbed, op.heads, x_stride=op.key_dim + op.rope_dim)
    r.when(decode_rows, single_rows)
    r.when(rows - decode_rows, runs)
    by_head(attended, t.out, latent, op.value_dim, latent, op.key_dim * latent, head, 1, latent)
    if isinstance(op, ops.AdaptedLatentAttention):
        add_low_rank(op.for_values, r, t, attended, t.out, op.heads)
