"""The kernels of paged attention: split decode attention for single rows, and flash attention for runs."""

from __future__ import annotations

import math
from functools import partial

from triton import next_power_of_2

from sharktank_like import ops
from sharktank_like.formats import LARGEST
from sharktank_like.tensors import FP8

from ...index import Size, ceil_div, larger, smaller, within
from ...recorder import Buffer, Operands, Recorder, single_rows_of
from ..attention import Shape
from ..hopper import tma
from ..tiles import Tile, Tiles, hopper
from ..tiles.single_rows import decoder, room_to_spare, sharing_pays

#: A batch has many heads with few splits each.
_FEW_SPLITS, _MAX_SPLITS = 8, 64
#: One warp merges so many numbers: a head's splits, for some of its columns.
_MERGED = 1024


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
    launcher, rows = Launcher(op, r, t, tiles), t.rows.shape[0]
    together = smaller(t.decode_rows - rows - 1, sharing_pays(op, tiles, rows, t.pages.shape[0]))
    r.when(together, partial(launcher.single_rows, "runs"))
    r.when(1 - together, launcher.apart)


class Launcher:
    def __init__(self, op: ops.Attention, r: Recorder, t: Operands, tiles: Tiles) -> None:
        self.op, self.r, self.t, self.tiles = op, r, t, tiles
        self.rows, self.shape = t.rows.shape[0], _shape(op)
        self.decode_rows, self.stored = single_rows_of(self.rows, t.decode_rows)
        self.shared = {"qkv": t.qkv, "rows": t.rows, "pages": t.pages, "kv_scale": t.kv_scale}
        self.shared |= {"cache": t.cache, "layer": t.layer, "S": self.shape}

    def apart(self) -> None:
        """Takes the leading rows one at a time, and the others as prompts."""
        op, r, t = self.op, self.r, self.t
        if op.writes_cache:
            r.when(t.decode_rows - self.rows, self.store)
        tile = hopper.attention_tile(op, self.tiles.target)
        r.when(self.rows - self.decode_rows, partial(self.prompts_on_hopper, tile) if tile else self.prompts)
        self.singly()

    def singly(self) -> None:
        r, spare = self.r, room_to_spare(self.op, self.tiles, self.decode_rows, self.t.pages.shape[0])
        r.when(smaller(self.decode_rows, spare + 1), partial(self.single_rows, "decode"))
        r.when(smaller(self.decode_rows, 0 - spare), partial(self.single_rows, "batch"))

    def store(self, queries: Buffer | None = None) -> None:
        op, t = self.op, self.t
        self.r.launch(
            "attention.store", [self.rows], ("cache", "queries"),
            rope=t.rope, q_norm=t.q_norm if queries else None, k_norm=t.k_norm, queries=queries,
            KV_HEADS=next_power_of_2(op.kv_heads), HEADS=math.gcd(op.heads, 4096 // self.shape.padded_dim),
            **self.shared,
        )  # fmt: skip

    def prompts(self) -> None:
        op, t, tile = self.op, self.t, self.tiles.attention(self.op, "prefill")
        if op.writes_cache:
            self.store()
        self.r.launch(
            "attention.prefill", [op.heads, ceil_div(self.rows - self.decode_rows, tile["BM"])],
            rope=t.rope, q_norm=t.q_norm, sinks=t.sinks, out=t.out,
            first_row=self.decode_rows, row_count=self.rows, **self.shared, **tile,
        )  # fmt: skip

    def prompts_on_hopper(self, tile: Tile) -> None:
        op, r, t, rows = self.op, self.r, self.t, self.rows - self.decode_rows
        queries = r.scratch(
            "f16" if op.cache.dtype in FP8 else op.cache.dtype, self.rows, op.heads, op.head_dim
        )
        self.store(queries)
        widened = self._widened(tile) if hopper.widens_keys(op) else {"most_widened": 0}
        items = op.heads * ceil_div(larger(rows, 1), tile["BM"])
        pages = t.pages.shape[0] // (self.decode_rows + 1)
        splits = hopper.key_splits(op, self.tiles.target, items, pages, _FEW_SPLITS)
        partials = self._partials(larger(1, smaller(splits - 1, 1) * rows), splits)
        descriptors = r.scratch("u8", self.tiles.target.processors, tma.DESCRIPTOR_BYTES.value)
        paired = op.heads // op.kv_heads % 2 == 0 and not op.softmax.window
        r.launch(
            "hopper.attention.prefill", [smaller(items * splits, self.tiles.target.processors)],
            ("descriptors", "partials", "out"), queries=queries, descriptors=descriptors,
            sinks=t.sinks, partials=partials, out=t.out,
            first_row=self.decode_rows, row_count=self.rows, splits=splits, **widened, **tile,
            **self.shared | {"S": self.shape._replace(paired=paired)}, CLUSTER=2 if paired else None,
        )  # fmt: skip
        r.when(splits - 1, partial(self._combine, partials, self.decode_rows, rows, splits, _FEW_SPLITS))

    def single_rows(self, kind: str) -> None:
        op, r, t, rows = self.op, self.r, self.t, self.decode_rows
        source, tile = decoder(op, self.tiles, kind)
        groups, programs = ceil_div(rows, tile["ROWS"]), tile.pop("PROGRAMS")
        most = min(_MAX_SPLITS, programs // op.kv_heads)
        splits = larger(1, smaller(most, programs // (larger(groups, 1) * op.kv_heads)))
        partials = self._partials(rows, splits)
        r.launch(
            source, [splits, op.kv_heads, groups], ("cache", "partials", "out"),
            rope=t.rope, q_norm=t.q_norm, k_norm=t.k_norm, sinks=t.sinks, partials=partials, out=t.out,
            stored=self.stored, row_count=rows, **self.shared, **tile,
        )  # fmt: skip
        combine = partial(self._combine, partials, 0, rows, splits)
        r.when(within(splits, 1, _FEW_SPLITS), partial(combine, _FEW_SPLITS))
        if most > _FEW_SPLITS:
            r.when(splits - _FEW_SPLITS, partial(combine, next_power_of_2(most)))

    def _widened(self, tile: Tile) -> dict[str, Buffer | Size]:
        op, r, t = self.op, self.r, self.t
        most = hopper.widened_tiles(op, tile, self.rows - self.decode_rows, t.pages.shape[0])
        widened = r.scratch("f16", larger(1, most), op.kv_heads, 2, tile["BN"], op.head_dim)
        launch = partial(
            r.launch, "hopper.widening.widen", [op.kv_heads, most],
            rows=t.rows, pages=t.pages, cache=t.cache, out=widened, layer=t.layer,
            first_row=self.decode_rows, row_count=self.rows, S=self.shape, BN=tile["BN"], WARPS=8,
        )  # fmt: skip
        r.when(most, launch)
        return {"widened": widened, "most_widened": most}

    def _partials(self, rows: Size, splits: Size) -> Buffer:
        return self.r.scratch("f32", rows, self.op.heads, splits, self.shape.padded_dim + 16)

    def _combine(self, partials: Buffer, first_row: Size, rows: Size, splits: Size, most: int) -> None:
        heads, padded = self.op.heads, self.shape.padded_dim
        block = min(padded, _MERGED // most)
        self.r.launch(
            "attention.combine", [rows * heads, padded // block],
            partials=partials, out=self.t.out, first=first_row * heads, splits=splits,
            WIDTH=self.op.head_dim, PADDED=padded, BLOCK=block, MAX_SPLITS=most, WARPS=1,
        )  # fmt: skip
