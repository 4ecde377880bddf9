"""Which Triton kernels each op launches, and on what grids."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from triton import next_power_of_2

from sharktank_like import ops
from sharktank_like.ops.batching import ROW_FIELDS

from ...index import ceil_div
from ...low_rank import with_adapters
from ...recorder import Operands, Recorder
from ..tiles import Tiles
from . import attention, dense, experts, indexer, latent_attention, linear, recurrence, taking
from .matrices import groups, matrix_ends, whole_row

_ROW_BLOCK = 1024


def lora_delta(op: ops.LoraDelta, r: Recorder, t: Operands, tiles: Tiles) -> None:
    rows, rank, matrices = t.x.shape[0], t.adapters.shape[1], len(op.out_features)
    shared = {"rows": t.rows, "adapters": t.adapters, "column": t.column, "rank": rank}
    shared |= {"width": t.adapters.shape[2], "K": op.in_features, "MATRIX_ENDS": matrix_ends(op.out_features)}
    shrunk = r.scratch("f32", rows, matrices, rank)
    r.launch(
        "lora.shrink", [rows, matrices, rank],
        x=t.x, norm=t.norm, out=shrunk, EPS=op.norm.eps if op.norm else 0.0,
        **shared, **whole_row(op.in_features),
    )  # fmt: skip
    grid = [rows, ceil_div(sum(op.out_features), 512)]
    r.launch("lora.expand", grid, shrunk=shrunk, out=t.delta, MATRICES=matrices, BLOCK=512, **shared)


def rope_table(op: ops.RopeTable, r: Recorder, t: Operands, tiles: Tiles) -> None:
    r.launch(
        "rows.rope_table", [t.rows.shape[0]],
        rows=t.rows, out=t.table, FREQUENCIES=op.frequencies, LONG_FREQUENCIES=op.long_frequencies or None,
        SWITCH=op.switch_length, MAGNITUDE=op.magnitude, BLOCK=next_power_of_2(len(op.frequencies)), WARPS=2,
        places=t.places, AXES=op.axes or None,
    )  # fmt: skip


def embedding(op: ops.Embedding, r: Recorder, t: Operands, tiles: Tiles) -> None:
    form = op.format
    r.launch(
        "grouped.embedding" if form.group else "rows.gather",
        [t.rows.shape[0], ceil_div(op.width, _ROW_BLOCK)],
        indices=t.rows, table=t.weight, scale=t.scale, out=t.out,
        WIDTH=op.width, MULTIPLIER=op.multiplier, BLOCK=_ROW_BLOCK,
        **{"D": groups(form, op.width, tiles.inline_ptx)} if form.group else {"STRIDE": ROW_FIELDS},
    )  # fmt: skip


def join(op: ops.Join, r: Recorder, t: Operands, tiles: Tiles) -> None:
    r.launch(
        "rows.join", [t.first.shape[0], ceil_div(max(op.widths), _ROW_BLOCK)],
        first=t.first, second=t.second, out=t.out,
        FIRST=op.widths[0], SECOND=op.widths[1], GATE=op.gate, LIMIT=0.0, SLOPE=1.0, BLOCK=_ROW_BLOCK,
    )  # fmt: skip


def add_norm(op: ops.AddNorm, r: Recorder, t: Operands, tiles: Tiles) -> None:
    r.launch(
        "rows.add_norm", [t.x.shape[0]], **vars(t), WIDTH=op.width, EPS=op.norm.eps, **whole_row(op.width)
    )


def layer_norm(op: ops.LayerNorm, r: Recorder, t: Operands, tiles: Tiles) -> None:
    r.launch(
        "rows.layer_norm", [t.x.shape[0]], **vars(t), WIDTH=op.width, EPS=op.norm.eps, **whole_row(op.width)
    )


def put_features(op: ops.PutFeatures, r: Recorder, t: Operands, tiles: Tiles) -> None:
    grid = [t.x.shape[0], ceil_div(op.width, _ROW_BLOCK)]
    r.launch("rows.put_features", grid, **vars(t), WIDTH=op.width, LEVELS=op.levels, BLOCK=_ROW_BLOCK)


def norm_qk(op: ops.NormQk, r: Recorder, t: Operands, tiles: Tiles) -> None:
    sizes = {"Q_WIDTH": op.widths[0], "KV_WIDTH": op.widths[1], **whole_row(max(op.widths))}
    r.launch("rows.norm_qk", [t.x.shape[0]], **vars(t), **sizes, EPS=op.norm.eps)


def add_gated(op: ops.AddGated, r: Recorder, t: Operands, tiles: Tiles) -> None:
    r.launch("rows.add_gated", [t.x.shape[0]], **vars(t), WIDTH=op.width, **whole_row(op.width))


def gate_input(op: ops.GateInput, r: Recorder, t: Operands, tiles: Tiles) -> None:
    sizes = {"WIDTH": op.width, "LAYERS": op.layers, **whole_row(op.width)}
    r.launch("rows.gate_input", [t.x.shape[0]], **vars(t), **sizes, GATE=op.gate, EPS=op.norm.eps)


def soft_cap(op: ops.SoftCap, r: Recorder, t: Operands, tiles: Tiles) -> None:
    grid = [t.x.shape[0], ceil_div(op.width, _ROW_BLOCK)]
    r.launch("rows.soft_cap", grid, **vars(t), WIDTH=op.width, CAP=op.cap, BLOCK=_ROW_BLOCK)


def ragged(op: ops.PrefillRows | ops.DecodeRows, r: Recorder, t: Operands, tiles: Tiles) -> None:
    sizes = {"length": t.tokens.shape[1], "blocks": t.seq_block_ids.shape[1]}
    r.launch("rows.ragged", [op.batch], tuple(op.outputs()), **vars(t), **sizes, PARTS=op.parts, BLOCK=256)


def feed(op: ops.Feed, r: Recorder, t: Operands, tiles: Tiles) -> None:
    fields = t.rows.shape[0] * ROW_FIELDS
    r.launch("rows.feed", [ceil_div(fields, 256)], **vars(t), fields=fields, BLOCK=256)


def accept(op: ops.Accept, r: Recorder, t: Operands, tiles: Tiles) -> None:
    count, sizes = t.values.shape[0], {"MOST": op.most, "WIDTH": next_power_of_2(op.most), "BLOCK": 32}
    r.launch("speculation.accept", [ceil_div(count, 32)], **vars(t), count=count, **sizes)


def trim(op: ops.Trim, r: Recorder, t: Operands, tiles: Tiles) -> None:
    r.launch("sampling.trim", [t.logits.shape[0]], **vars(t), VOCAB=op.vocab_size, BLOCK=4096, WARPS=16)


def sample(op: ops.Sample, r: Recorder, t: Operands, tiles: Tiles) -> None:
    rows, block = t.logits.shape[0], min(4096, next_power_of_2(op.vocab_size))
    r.launch(
        "sampling.sample", [rows], ("values", "ids", "tokens", "logprobs"),
        **vars(t), values=r.scratch("f32", rows, op.vocab_size), ids=r.scratch("i32", rows, op.vocab_size),
        VOCAB=op.vocab_size, BLOCK=block, WARPS=16,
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
    ops.AdaptedExperts: with_adapters(experts.plan),
    ops.AdaptedLatentAttention: latent_attention.plan,
    ops.AddGated: add_gated,
    ops.AddNorm: add_norm,
    ops.Attention: attention.plan,
    ops.Constrain: constrain,
    ops.DecodeRows: ragged,
    ops.DeltaNet: recurrence.delta_net,
    ops.DenseAttention: dense.plan,
    ops.TextAttention: dense.plan_texts,
    ops.Embedding: embedding,
    ops.Experts: experts.plan,
    ops.Feed: feed,
    ops.Accept: accept,
    ops.GateInput: gate_input,
    ops.Indexer: indexer.plan,
    ops.Join: join,
    ops.LatentAttention: latent_attention.plan,
    ops.LayerNorm: layer_norm,
    ops.Linear: linear.plan,
    ops.LoraDelta: lora_delta,
    ops.Mamba2: recurrence.mamba2,
    ops.NormQk: norm_qk,
    ops.PrefillRows: ragged,
    ops.PutFeatures: put_features,
    ops.RopeTable: rope_table,
    ops.Sample: sample,
    ops.Score: score,
    ops.ShortConv: recurrence.short_conv,
    ops.SoftCap: soft_cap,
    ops.TakeRows: taking.take_rows,
    ops.TakenAttention: taking.taken_attention,
    ops.Trim: trim,
}
