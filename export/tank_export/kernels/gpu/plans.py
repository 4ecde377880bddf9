"""Which Triton kernels each op launches, and on what grids."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from triton import next_power_of_2

from sharktank_like import ops
from sharktank_like.formats import LARGEST, Storage
from sharktank_like.ops.batching import ROW_FIELDS
from tank_runtime.errors import CompileError

from ..index import ceil_div, larger, smaller, within
from ..recorder import Function, Operands, Recorder, padded_matrices
from .attention import Shape
from .dense_plan import dense_attention
from .linear import Decoding
from .tiles import Tile, Tiles, has_ladder, operand_dtype

_MAX_SPLITS = 64
_FEW_KEYS = 4096
_ROW_BLOCK = 1024


def _ends(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(padded_matrices(sizes)))


def _decoder(stored: Storage, ptx: bool) -> dict[str, Any]:
    file = importlib.import_module(f"{__package__}.decoders.{stored.decoder}")
    load, factor = ("load_ptx", file.PTX_FACTOR) if ptx and hasattr(file, "load_ptx") else ("load", 1.0)
    return {
        "LOAD": Function(f"decoders.{stored.decoder}.{load}"),
        "D": Decoding(stored.planes, stored.parts, factor),
    }


def _whole_row(width: int) -> dict[str, int]:
    block = next_power_of_2(width)
    return {"BLOCK": block, "WARPS": min(16, max(1, block // 1024))}


def linear(op: ops.Linear, r: Recorder, t: Operands, tiles: Tiles) -> None:
    form, rows, total = op.format, t.x.shape[0], sum(op.out_features)
    if form.block and form.block[1] % 32:
        raise CompileError(
            f"On a GPU, a block of scales must span a multiple of 32 columns, not {form.block[1]}."
        )
    eps = op.norm.eps if op.norm else 0.0
    delta = t.delta or r.unread(t.out, "f32")
    finish = {"bias": t.bias0, "delta": delta, "residual": t.residual, "has_delta": int(op.delta)}
    finish |= {"out": t.out, "MATRIX_ENDS": _ends(op.out_features), "GATE": op.gate}
    matrix = {"weight": t.weight0, "scale": t.scale0, "K": op.in_features, "SCALING": form.scaling}
    matrix |= {"BLOCK_SHAPE": form.block, **_decoder(form.stored, tiles.inline_ptx)}

    def one_row() -> None:
        tile = tiles.linear(op, 1)
        r.launch(
            "linear.matvec",
            [ceil_div(total, tile["BN"])],
            x=t.x,
            norm=t.norm,
            EPS=eps,
            **matrix,
            **finish,
            **tile,
        )

    def many_rows() -> None:
        x, x_scale = t.x, None
        if op.norm or form.activations != "wide":
            x = r.scratch(operand_dtype(op, tiles.target), rows, op.in_features)
            x_scale = None if form.activations == "wide" else r.scratch("f32", rows)
            r.launch(
                "linear.round_rows", [rows], ("out", "out_scale"),
                x=t.x, norm=t.norm, input_scale=t.input_scale, out=x, out_scale=x_scale,
                K=op.in_features, EPS=eps, ACTIVATIONS=form.activations, LARGEST=LARGEST.get(form.storage),
                **_whole_row(op.in_features),
            )  # fmt: skip
        arguments, products = {"x": x, "x_scale": x_scale, "rows": rows, **matrix}, tiles.products(op)
        for above, limit in itertools.pairwise((1, *products)):
            r.when(within(rows, above or 0, limit), partial(product, arguments, products[limit], limit))

    def product(arguments: dict[str, Any], tile: Tile, limit: int | None) -> None:
        splits, columns = tile["SPLITS"], ceil_div(total, tile["BN"])
        grid = [ceil_div(rows, tile["BM"]), columns, splits]
        # Hopper's fastest instruction wants 64 rows on its left, so a lower tile puts the weights there.
        arguments = arguments | {"SWAP": has_ladder(op, tiles.target) and tile["BM"] < 64 <= tile["BN"]}
        if splits == 1:
            r.launch("linear.matmul", grid, **arguments, **finish, **tile)
            return
        assert limit, "Splitting K needs a bounded number of rows."
        parts = r.scratch("f32", smaller(rows, limit), columns * splits * tile["BN"])
        r.launch(
            "linear.matmul",
            grid,
            **arguments,
            **tile,
            out=parts,
            has_delta=0,
            MATRIX_ENDS=finish["MATRIX_ENDS"],
            GATE=op.gate,
        )
        r.launch(
            "linear.sum_splits", [ceil_div(rows, 8), columns],
            parts=parts, rows=rows, **finish, BM=8, BN=tile["BN"], SPLITS=splits, WARPS=4,
        )  # fmt: skip

    r.when(2 - rows, one_row)
    r.when(rows - 1, many_rows)


def lora_delta(op: ops.LoraDelta, r: Recorder, t: Operands, tiles: Tiles) -> None:
    rows, rank, matrices = t.x.shape[0], t.adapters.shape[1], len(op.out_features)
    shared = {"rows": t.rows, "adapters": t.adapters, "column": t.column, "rank": rank}
    shared |= {"K": op.in_features, "MATRIX_ENDS": _ends(op.out_features), "WIDTH": op.adapter_width}
    shrunk = r.scratch("f32", rows, matrices, rank)
    r.launch(
        "lora.shrink", [rows, matrices, rank],
        x=t.x, norm=t.norm, out=shrunk, EPS=op.norm.eps if op.norm else 0.0,
        **shared, **_whole_row(op.in_features),
    )  # fmt: skip
    grid = [rows, ceil_div(sum(op.out_features), 512)]
    r.launch("lora.expand", grid, shrunk=shrunk, out=t.delta, MATRICES=matrices, BLOCK=512, **shared)


def attention(op: ops.Attention, r: Recorder, t: Operands, tiles: Tiles) -> None:
    rows, decode_rows = t.rows.shape[0], t.decode_rows
    shape = Shape(
        op.heads, op.kv_heads, op.head_dim, max(16, next_power_of_2(op.head_dim)), op.rope_dim, op.layers,
        op.page_size, op.scale, op.window, op.qk_norm.eps if op.qk_norm else 0.0, op.kv_scales,
        LARGEST.get(op.kv_dtype, 0.0),
    )  # fmt: skip
    shared = {"qkv": t.qkv, "rope": t.rope, "rows": t.rows, "pages": t.pages, "kv_scale": t.kv_scale}
    shared |= {"cache": t.cache, "layer": t.layer, "S": shape}

    def runs() -> None:
        r.launch(
            "attention.store",
            [rows],
            ("cache",),
            k_norm=t.k_norm,
            HEADS=next_power_of_2(op.kv_heads),
            **shared,
        )
        tile = tiles.attention(op, "prefill")
        r.launch(
            "attention.prefill", [op.heads, ceil_div(rows - decode_rows, tile["BM"])],
            q_norm=t.q_norm, out=t.out, first_row=decode_rows, row_count=rows, **shared, **tile,
        )  # fmt: skip

    def single_rows(kind: str) -> None:
        tile = dict(tiles.attention(op, kind))
        splits = larger(
            1, smaller(_MAX_SPLITS, tile.pop("PROGRAMS") // (larger(decode_rows, 1) * op.kv_heads))
        )
        parts = r.scratch("f32", decode_rows, op.heads, splits, shape.padded_dim + 16)
        r.launch(
            "attention.decode", [splits, op.kv_heads, decode_rows], ("cache", "parts", "out"),
            q_norm=t.q_norm, k_norm=t.k_norm, parts=parts, out=t.out, stored=rows - decode_rows,
            GROUP=max(16, next_power_of_2(op.heads // op.kv_heads)), **shared, **tile,
        )  # fmt: skip
        merge = {"parts": parts, "out": t.out, "splits": splits, "S": shape, "MAX_SPLITS": _MAX_SPLITS}
        r.when(splits - 1, partial(r.launch, "attention.combine", [decode_rows * op.heads], **merge))

    r.when(rows - decode_rows, runs)
    # With few keys, latency decides the time; with many, bandwidth. The page list's length tells which.
    spare = _FEW_KEYS // op.page_size - t.pages.shape[0]
    r.when(smaller(decode_rows, spare + 1), partial(single_rows, "decode"))
    r.when(smaller(decode_rows, 0 - spare), partial(single_rows, "batch"))


def rope_table(op: ops.RopeTable, r: Recorder, t: Operands, tiles: Tiles) -> None:
    r.launch(
        "rows.rope_table", [t.rows.shape[0]],
        rows=t.rows, out=t.table, FREQUENCIES=op.frequencies, LONG_FREQUENCIES=op.long_frequencies or None,
        SWITCH=op.switch_length, MAGNITUDE=op.magnitude, BLOCK=next_power_of_2(len(op.frequencies)), WARPS=2,
    )  # fmt: skip


def embedding(op: ops.Embedding, r: Recorder, t: Operands, tiles: Tiles) -> None:
    r.launch(
        "rows.gather", [t.rows.shape[0], ceil_div(op.width, _ROW_BLOCK)],
        indices=t.rows, table=t.weight, scale=t.scale, out=t.out,
        STRIDE=ROW_FIELDS, WIDTH=op.width, MULTIPLIER=op.multiplier, BLOCK=_ROW_BLOCK,
    )  # fmt: skip


def take_rows(op: ops.TakeRows, r: Recorder, t: Operands, tiles: Tiles) -> None:
    r.launch(
        "rows.gather", [t.indices.shape[0], ceil_div(op.width, _ROW_BLOCK)],
        indices=t.indices, table=t.x, out=t.out, STRIDE=1, WIDTH=op.width, MULTIPLIER=1, BLOCK=_ROW_BLOCK,
    )  # fmt: skip


def join(op: ops.Join, r: Recorder, t: Operands, tiles: Tiles) -> None:
    r.launch(
        "rows.join", [t.first.shape[0], ceil_div(max(op.widths), _ROW_BLOCK)],
        first=t.first, second=t.second, out=t.out,
        FIRST=op.widths[0], SECOND=op.widths[1], GATE=op.gate, BLOCK=_ROW_BLOCK,
    )  # fmt: skip


def add_norm(op: ops.AddNorm, r: Recorder, t: Operands, tiles: Tiles) -> None:
    r.launch(
        "rows.add_norm", [t.x.shape[0]], **vars(t), WIDTH=op.width, EPS=op.norm.eps, **_whole_row(op.width)
    )


def ragged(op: ops.PrefillRows | ops.DecodeRows, r: Recorder, t: Operands, tiles: Tiles) -> None:
    sizes = {"length": t.tokens.shape[1], "blocks": t.seq_block_ids.shape[1]}
    r.launch("rows.ragged", [op.batch], tuple(op.outputs()), **vars(t), **sizes, BLOCK=256)


def sample(op: ops.Sample, r: Recorder, t: Operands, tiles: Tiles) -> None:
    rows, block = t.logits.shape[0], min(4096, next_power_of_2(op.vocab_size))
    r.launch(
        "sampling.sample", [rows], ("values", "ids", "tokens", "logprobs"),
        **vars(t), values=r.scratch("f32", rows, op.vocab_size), ids=r.scratch("i32", rows, op.vocab_size),
        VOCAB=op.vocab_size, BLOCK=block, SHORT=min(block, 2048), WARPS=16,
    )  # fmt: skip


def score(op: ops.Score, r: Recorder, t: Operands, tiles: Tiles) -> None:
    padded = next_power_of_2(op.vocab_size)
    block = min(4096, max(16, padded // 4))
    r.launch(
        "sampling.score", [t.logits.shape[0]], ("best", "scores"),
        **vars(t), VOCAB=op.vocab_size, TOP=op.top, BLOCK=block, DEPTH=max(1, padded // block), WARPS=16,
    )  # fmt: skip


def constrain(op: ops.Constrain, r: Recorder, t: Operands, tiles: Tiles) -> None:
    r.launch(
        "sampling.constrain", [t.logits.shape[0]],
        **vars(t), edit_count=t.tokens.shape[1], VOCAB=op.vocab_size, BLOCK=4096, WARPS=16,
    )  # fmt: skip


PLANS: dict[type[ops.Op], Callable[[Any, Recorder, Operands, Tiles], None]] = {
    ops.AddNorm: add_norm,
    ops.Attention: attention,
    ops.Constrain: constrain,
    ops.DecodeRows: ragged,
    ops.DenseAttention: dense_attention,
    ops.Embedding: embedding,
    ops.Join: join,
    ops.Linear: linear,
    ops.LoraDelta: lora_delta,
    ops.PrefillRows: ragged,
    ops.RopeTable: rope_table,
    ops.Sample: sample,
    ops.Score: score,
    ops.TakeRows: take_rows,
}
