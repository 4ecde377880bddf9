"""Which C kernels each op launches, and on what grids. `lanes` is the number of floats in a vector."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from sharktank_like import ops
from sharktank_like.ops.lora import LowRank
from sharktank_like.ops.sampling import RANK_BITS, RANK_STEPS
from sharktank_like.tensors import DTYPES
from tank_runtime.errors import CompileError

from ..index import ceil_div, larger, round_up, smaller
from ..low_rank import with_adapters
from ..recorder import Buffer, Operands, Recorder, single_rows_of
from .dense_plan import dense_attention, text_attention
from .experts_plan import experts
from .indexer_plan import indexer
from .linear_plan import groups, linear, matrices, norm_constants
from .low_rank_plan import low_rank_arguments
from .recurrence_plans import delta_net, mamba2, short_conv

#: Decode attention splits the keys until it has this many workgroups.
_ATTENTION_GROUPS, _LATENT_GROUPS = 12, 8
#: This many rows share a pass over a head's matrices.
_LATENT_ROWS = 8
#: Workgroups keep queries and sums on a worker's stack, which is 128 KiB. A prefill's fit up to this head.
_MAX_HEAD_DIM, _STACK_BYTES = 256, 104 << 10


def lora_delta(op: ops.LoraDelta, r: Recorder, t: Operands, lanes: int) -> None:
    r.launch(
        "lora.delta", [t.x.shape[0], len(op.out_features)],
        x=t.x, norm=t.norm, rows=t.rows, adapters=t.adapters, out=t.delta, column=t.column,
        rank=t.adapters.shape[1], width=t.adapters.shape[2], **matrices(op),
    )  # fmt: skip


def _cache_constants(cache: ops.KvCache) -> dict[str, Any]:
    return {
        "KV_DTYPE": cache.dtype,
        "LAYERS": cache.layers,
        "PAGE_SIZE": cache.page_size,
        "KV_SCALES": cache.scales,
    }


def attention(op: ops.Attention, r: Recorder, t: Operands, lanes: int) -> None:
    padded, group = -(-op.head_dim // lanes) * lanes, op.heads // op.kv_heads
    if 8 * padded * (group + lanes) > _STACK_BYTES:
        raise CompileError(
            f"The CPU kernels cannot take {group} heads of {op.head_dim} elements on one KV head."
        )
    rows = t.rows.shape[0]
    decode_rows, stored = single_rows_of(rows, t.decode_rows)
    qkv, cache, (growth, span) = op.qkv, op.cache, op.qkv.query_growth or (0.0, 0)
    constants = {
        "HEADS": op.heads, "KV_HEADS": op.kv_heads, "HEAD_DIM": op.head_dim, "DTYPE": op.dtype,
        "SPILLS": op.head_dim > _MAX_HEAD_DIM,
        "ROPE_DIM": qkv.rope_dim, "GATED": qkv.gated, "GROWTH": growth, "GROWTH_SPAN": span,
        "KV_MATRICES": qkv.kv_matrices, "NORMS_VALUES": qkv.norms_values,
        "QK_NORM": qkv.norm.dtype if qkv.norm else None, "EPS": qkv.norm.eps if qkv.norm else 0.0,
        "SCORE_CAP": float(op.softmax.cap), "SEES_AHEAD": op.softmax.sees_ahead,
        "SCALE": op.softmax.scale, "WINDOW": op.softmax.window, "SINKS": op.softmax.sinks,
        "PAGE_PARTS": cache.parts, **_cache_constants(cache),
    }  # fmt: skip
    shared = {name: value for name, value in vars(t).items() if name != "decode_rows"} | constants

    def runs() -> None:
        tiles = ceil_div(rows - decode_rows, 2 * lanes)
        parts = r.scratch("f32", tiles, op.heads, 4 * padded * lanes) if constants["SPILLS"] else None
        r.launch(
            "attention.prefill", [op.heads, tiles], ("parts", "out"),
            first_row=decode_rows, row_count=rows, parts=parts, **shared,
        )  # fmt: skip

    def single_rows() -> None:
        splits = larger(
            1, smaller(_ATTENTION_GROUPS, _ATTENTION_GROUPS // (larger(decode_rows, 1) * op.kv_heads))
        )
        parts = r.scratch("f32", decode_rows, op.heads, splits, padded + lanes)
        arguments = {"parts": parts, "splits": splits, "stored": stored, **shared}
        r.launch(
            "attention.decode", [splits, op.kv_heads, decode_rows], ("cache", "parts", "out"), **arguments
        )
        r.when(splits - 1, partial(r.launch, "attention.combine", [decode_rows], **arguments))

    if op.writes_cache:
        grid = [ceil_div(rows, lanes)]
        r.when(stored, partial(r.launch, "attention.store_rows", grid, ("cache",), row_count=rows, **shared))
    r.when(rows - decode_rows, runs)
    r.when(decode_rows, single_rows)


def latent_attention(op: ops.LatentAttention, r: Recorder, t: Operands, lanes: int) -> None:
    rows, panels = t.rows.shape[0], ceil_div(op.heads, 2 * lanes)
    splits = larger(1, _LATENT_GROUPS // (rows * panels))
    queries = r.scratch("f32", rows, op.heads, op.held_dim)
    unread = ("decode_rows", "adapters", "column")
    given = {name: value for name, value in vars(t).items() if name not in unread} | {
        "queries": queries,
        "panels": r.scratch("f32", rows, panels, splits, 4 * lanes * round_up(op.held_dim, lanes)),
        "parts": r.scratch("f32", rows, op.heads, splits, round_up(op.latent_dim, lanes) + lanes),
        "splits": splits, "row_count": rows, **norm_constants(op.norm),
        "HEADS": op.heads, "LATENT": op.latent_dim, "KEY_DIM": op.key_dim, "ROPE_DIM": op.rope_dim,
        "VALUE_DIM": op.value_dim, "DTYPE": op.dtype, "WEIGHT": op.weight_dtype, "SCALE": op.scale,
        **_cache_constants(op.cache),
        "INTERLEAVED": op.interleaved, "VECTOR_DIM": op.vector_dim, "PICKED": op.picked, "ROWS": _LATENT_ROWS,
    }  # fmt: skip

    def adapt(layout: LowRank, x: Buffer, x_stride: int, out: Buffer, out_stride: int) -> None:
        r.launch(
            "low_rank.by_head", [rows], **low_rank_arguments(layout, t, x, out), **norm_constants(None),
            HEADS=op.heads, X_STRIDE=x_stride, OUT_STRIDE=out_stride,
        )  # fmt: skip

    by_head = [op.heads, ceil_div(rows, _LATENT_ROWS)]
    r.launch("latent_attention.absorb", by_head, ("cache", "queries"), **given)
    if isinstance(op, ops.AdaptedLatentAttention):
        adapt(op.for_queries, t.q, op.key_dim + op.rope_dim, queries, op.held_dim)
    r.launch("latent_attention.attend", [splits, panels, rows], ("panels", "parts"), **given)
    if isinstance(op, ops.AdaptedLatentAttention):
        attended = r.scratch("f32", rows, op.heads, op.latent_dim)
        r.launch("latent_attention.expand", by_head, ("out", "attended"), attended=attended, **given)
        adapt(op.for_values, attended, op.latent_dim, t.out, op.value_dim)
    else:
        r.launch("latent_attention.expand", by_head, **given)


def rope_table(op: ops.RopeTable, r: Recorder, t: Operands, lanes: int) -> None:
    r.launch(
        "rows.rope_table", [t.rows.shape[0]],
        rows=t.rows, out=t.table, FREQUENCIES=op.frequencies, LONG_FREQUENCIES=op.long_frequencies or (0.0,),
        SWITCH=op.switch_length, MAGNITUDE=op.magnitude, places=t.places, AXES=op.axes or (0,),
    )  # fmt: skip


def embedding(op: ops.Embedding, r: Recorder, t: Operands, lanes: int) -> None:
    form = op.format
    r.launch(
        "rows.grouped_embedding" if form.group else "rows.embedding", [t.rows.shape[0]],
        rows=t.rows, table=t.weight, scale=t.scale, out=t.out,
        K=op.width, DTYPE=op.dtype, MULTIPLIER=op.multiplier,
        **groups(form, op.width) if form.group else {"STORAGE": form.storage},
    )  # fmt: skip


def take_rows(op: ops.TakeRows, r: Recorder, t: Operands, lanes: int) -> None:
    r.launch("rows.take_rows", [t.indices.shape[0]], **vars(t), BYTES=op.width * DTYPES[op.dtype].itemsize)


def join(op: ops.Join, r: Recorder, t: Operands, lanes: int) -> None:
    sizes = {"FIRST": op.widths[0], "SECOND": op.widths[1]}
    r.launch("rows.join", [t.first.shape[0]], **vars(t), **sizes, DTYPE=op.dtype, GATE=op.gate)


def add_norm(op: ops.AddNorm, r: Recorder, t: Operands, lanes: int) -> None:
    constants = {"WIDTH": op.width, "DTYPE": op.dtype, "SCALE": op.scale, **norm_constants(op.norm)}
    r.launch("rows.add_norm", [t.x.shape[0]], **vars(t), **constants)


def layer_norm(op: ops.LayerNorm, r: Recorder, t: Operands, lanes: int) -> None:
    constants = {"WIDTH": op.width, "DTYPE": op.dtype, **norm_constants(op.norm)}
    r.launch("rows.layer_norm", [t.x.shape[0]], **vars(t), **constants)


def put_features(op: ops.PutFeatures, r: Recorder, t: Operands, lanes: int) -> None:
    r.launch("rows.put_features", [t.x.shape[0]], **vars(t), WIDTH=op.width, LEVELS=op.levels, DTYPE=op.dtype)


def norm_qk(op: ops.NormQk, r: Recorder, t: Operands, lanes: int) -> None:
    sizes = {"Q_WIDTH": op.widths[0], "KV_WIDTH": op.widths[1], "DTYPE": op.dtype}
    r.launch("rows.norm_qk", [t.x.shape[0], 3], **vars(t), **sizes, **norm_constants(op.norm))


def add_gated(op: ops.AddGated, r: Recorder, t: Operands, lanes: int) -> None:
    r.launch("rows.add_gated", [t.x.shape[0]], **vars(t), WIDTH=op.width, DTYPE=op.dtype)


def gate_input(op: ops.GateInput, r: Recorder, t: Operands, lanes: int) -> None:
    sizes = {"WIDTH": op.width, "LAYERS": op.layers, "DTYPE": op.dtype, "GATE": op.gate}
    r.launch("rows.gate_input", [t.x.shape[0]], **vars(t), **sizes, **norm_constants(op.norm))


def soft_cap(op: ops.SoftCap, r: Recorder, t: Operands, lanes: int) -> None:
    r.launch("rows.soft_cap", [t.x.shape[0]], **vars(t), WIDTH=op.width, CAP=op.cap)


def ragged(op: ops.PrefillRows | ops.DecodeRows, r: Recorder, t: Operands, lanes: int) -> None:
    sizes = {"length": t.tokens.shape[1], "blocks": t.seq_block_ids.shape[1]}
    r.launch("rows.ragged", [op.batch], tuple(op.outputs()), **vars(t), **sizes, PAGE_PARTS=op.parts)


def feed(op: ops.Feed, r: Recorder, t: Operands, lanes: int) -> None:
    r.launch("feed.feed", [1], **vars(t), row_count=t.rows.shape[0])


def accept(op: ops.Accept, r: Recorder, t: Operands, lanes: int) -> None:
    r.launch("accept.accept", [1], **vars(t), count=t.values.shape[0], MOST=op.most)


def trim(op: ops.Trim, r: Recorder, t: Operands, lanes: int) -> None:
    r.launch("trim.trim", [t.logits.shape[0]], **vars(t), VOCAB=op.vocab_size)


def sample(op: ops.Sample, r: Recorder, t: Operands, lanes: int) -> None:
    rows, padded = t.logits.shape[0], round_up(op.vocab_size, lanes)
    r.launch(
        "sampling.sample", [rows], ("ranks", "masses", "tokens", "logprobs"),
        **vars(t), ranks=r.scratch("i32", rows, padded), masses=r.scratch("f32", rows, padded),
        VOCAB=op.vocab_size, RANK_BITS=RANK_BITS, RANK_STEPS=RANK_STEPS,
    )  # fmt: skip


def score(op: ops.Score, r: Recorder, t: Operands, lanes: int) -> None:
    r.launch(
        "scores.score", [t.logits.shape[0]], ("best", "scores"), **vars(t), VOCAB=op.vocab_size, TOP=op.top
    )


def constrain(op: ops.Constrain, r: Recorder, t: Operands, lanes: int) -> None:
    r.launch(
        "sampling.constrain", [t.logits.shape[0]],
        **vars(t), edit_count=t.tokens.shape[1], VOCAB=op.vocab_size,
        RANK_BITS=RANK_BITS, RANK_STEPS=RANK_STEPS,
    )  # fmt: skip


PLANS: dict[type[ops.Op], Callable[[Any, Recorder, Operands, int], None]] = {
    ops.AdaptedExperts: with_adapters(experts),
    ops.AdaptedLatentAttention: latent_attention,
    ops.AddGated: add_gated,
    ops.AddNorm: add_norm,
    ops.Attention: attention,
    ops.Constrain: constrain,
    ops.DecodeRows: ragged,
    ops.DeltaNet: delta_net,
    ops.DenseAttention: dense_attention,
    ops.TextAttention: text_attention,
    ops.Embedding: embedding,
    ops.Experts: experts,
    ops.Feed: feed,
    ops.Accept: accept,
    ops.GateInput: gate_input,
    ops.Indexer: indexer,
    ops.Join: join,
    ops.LatentAttention: latent_attention,
    ops.LayerNorm: layer_norm,
    ops.Linear: linear,
    ops.LoraDelta: lora_delta,
    ops.Mamba2: mamba2,
    ops.NormQk: norm_qk,
    ops.PrefillRows: ragged,
    ops.PutFeatures: put_features,
    ops.RopeTable: rope_table,
    ops.Sample: sample,
    ops.Score: score,
    ops.ShortConv: short_conv,
    ops.SoftCap: soft_cap,
    ops.TakeRows: take_rows,
    ops.Trim: trim,
}
