"""Ops with awkward shapes and seeded operands, which every family of kernels must get right."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from sharktank_like import ops
from sharktank_like.formats import CODED, Codebook, WeightFormat, saturate
from sharktank_like.formats.grouped import WHOLE_ROW
from sharktank_like.ops.batching import ADAPTER, EXTENT, ROW_FIELDS
from sharktank_like.tensors import DTYPES

Operands = dict[str, Any]
NORM = ops.Norm(1e-5, "f32")
groups = WeightFormat.in_groups
_COLUMN = 17
#: A GPU's tile that splits K, which otherwise only tuned shapes do.
SPLIT_TILE = {"BM": 16, "BN": 32, "BK": 64, "SPLITS": 4}


def linear_ops(fp8: str = "fp8_fn", half: str = "bf16") -> dict[str, ops.Linear]:
    def make(
        form: WeightFormat, inputs: int, outputs: tuple[int, ...], dtype: str = "f32", **fields: Any
    ) -> ops.Linear:
        return ops.Linear(inputs, outputs, form, dtype, fields.pop("out_dtype", dtype), **fields)

    squares = WeightFormat(fp8, "block", (128, 128), "dynamic")
    return {
        "f32": make(WeightFormat("f32"), 100, (52, 20, 20), norm=NORM, bias="f32", delta=True),
        "half": make(WeightFormat(half), 264, (70,), half, out_dtype="f32", norm=ops.Norm(1e-6, half)),
        "f16": make(WeightFormat("f16"), 72, (40, 40), "f16", gate="gelu_tanh", bias="f16"),
        "gelu": make(WeightFormat("f32"), 40, (36,), bias="f32", activation="gelu"),
        "fp8": make(
            WeightFormat(fp8, "row", None, "dynamic"), 576, (104, 104), norm=NORM, gate="silu", delta=True
        ),
        "fp8-static": make(WeightFormat(fp8, "tensor", None, "static"), 96, (96, 32, 32), norm=NORM),
        "fp8-pow2": make(WeightFormat(fp8, "row", None, "pow2"), 200, (50,), residual=True),
        "fp8-few": make(WeightFormat(fp8, "row", None, "dynamic"), 1100, (280,), half, residual=True),
        "fp8-weight": make(WeightFormat(fp8, "row"), 160, (96,), half, residual=True, multiplier=0.3),
        "fp8-blocks": make(WeightFormat(fp8, "block", (32, 128), "dynamic"), 320, (64, 40)),
        "fp8-squares": make(squares, 384, (256, 128), half, norm=NORM, bias="f32", residual=True),
        "fp8-squares gated": make(squares, 256, (384, 384), "f16", gate="silu", delta=True),
        "fp8-squares relu2": make(squares, 256, (256,), half, norm=NORM, activation=ops.RELU2),
        "int4 relu2": make(groups("int4", 64), 128, (48,), "f16", activation=ops.RELU2, delta=True),
        "fp6": make(WeightFormat("fp6", "row"), 328, (56, 56), half, norm=NORM, gate="silu"),
        "int4": make(groups("int4", 128), 960, (72,), half, residual=True),
        "int4-reordered": make(groups("int4_zeros", 64, True), 192, (64, 16, 24), norm=NORM, bias="f32"),
        "int8": make(groups("int8_bf16", WHOLE_ROW), 96, (48, 48), half, norm=NORM, gate="silu", delta=True),
        "q2_k": make(groups("q2_k"), 256, (40,), "f16"),
        "q3_k": make(groups("q3_k"), 256, (32,), half),
        "q4_k": make(groups("q4_k"), 512, (128, 128), "f16", norm=NORM, gate="silu"),
        "q5_1": make(groups("q5_1"), 96, (20,)),
        "q6_k": make(groups("q6_k"), 512, (70,), "f16", out_dtype="f32"),
        "iq4_xs": make(groups("iq4_xs"), 256, (32,), "f16"),
        "iq1_m": make(groups("iq1_m"), 512, (32,), half),
        "iq2_xs": make(groups("iq2_xs"), 256, (48, 48), "f16", gate="silu"),
        "iq3_xxs": make(groups("iq3_xxs"), 512, (20,)),
        "nf4": make(groups("nf4", 64), 192, (40,), half, norm=NORM),
        "mxfp8": make(WeightFormat(fp8, "block", (1, 32)), 96, (40, 24), half),
        "mxfp4": make(groups("mxfp4"), 160, (32,), half),
        "nvfp4": make(groups("nvfp4"), 64, (50,), half),
    }


def with_int8_inputs(linears: dict[str, ops.Linear]) -> dict[str, ops.Linear]:
    """Adds what a CPU does with each matrix in groups."""
    return linears | {
        f"{name} by int8": dataclasses.replace(op, format=dataclasses.replace(op.format, activations="int8"))
        for name, op in linears.items()
        if "int8" in op.format.stored.activations
    }


def expert_ops(fp8: str = "fp8_fn", half: str = "bf16", int8_inputs: bool = False) -> dict[str, ops.Experts]:
    def make(
        width: int, inner: int, routing: ops.Routing, dtype: str, *forms: WeightFormat, **fields: Any
    ) -> ops.Experts:
        rounding = "int8" if int8_inputs else "wide"
        forms = tuple(
            dataclasses.replace(form, activations=rounding) if form.group else form for form in forms
        )
        fields = {"norm": NORM, "gate": "silu"} | fields
        forms = (*forms, forms[-1], forms[-1])[: 2 if fields["gate"] == ops.RELU2 else 3]
        kind: Any = fields.pop("kind", ops.Experts)
        return kind(width, inner, routing, forms, dtype, joint=forms[0] == forms[-2], **fields)

    plain, picky = ops.Routing(6, 2), ops.Routing(12, 3, "sigmoid", groups=3, chosen_groups=2, scale=2.5)
    clamped: dict[str, Any] = {"limit": 1.5, "slope": 1.702}
    return {
        "adapted": make(72, 50, picky, "f32", WeightFormat("f32"), kind=ops.AdaptedExperts, bias="f32"),
        "adapted in groups": make(96, 64, plain, half, groups("q8_0"), kind=ops.AdaptedExperts, **clamped),
        "f32": make(72, 50, picky, "f32", WeightFormat("f32"), preference="f32", bias="f32"),
        # With any other scale, one bf16 tie in a row's largest value would round all of that row anew.
        "fp8": make(
            160, 96, ops.Routing(5, 2, normalized=False), half, WeightFormat(fp8, "row", None, "pow2")
        ),
        "fp8-blocks": make(128, 64, plain, "f32", WeightFormat(fp8, "block", (32, 64), "dynamic")),
        "fp8-squares": make(256, 128, plain, "f32", WeightFormat(fp8, "block", (128, 128), "dynamic")),
        "mxfp4": make(96, 96, plain, half, groups("mxfp4"), bias=half, **clamped),
        "no gate": make(96, 64, plain, half, groups("q8_0"), gate=ops.RELU2, norm=None),
        "given weights": make(
            72, 50, ops.Routing(6, 2, "given", False), "f32", WeightFormat("f32"), norm=None
        ),
        "adapted, no gate": make(
            72, 50, plain, "f32", WeightFormat("f32"), kind=ops.AdaptedExperts, gate=ops.RELU2
        ),
        "codebook": make(256, 32, plain, half, groups("iq2_xxs"), groups("iq2_xxs"), groups("int3", 32)),
        "reordered": make(
            64, 128, plain, "f16", groups("int4_zeros", 32, True), has_residual=False, factors=half
        ),
        "mixed": make(
            256, 64, plain, "f16", groups("q4_k"), WeightFormat("fp6", "row"), groups("q8_0"), **clamped
        ),
    }


def attention_ops(fp8: str = "fp8_fn", half: str = "bf16") -> dict[str, ops.PagedAttention]:
    def cache(dtype: str, page_size: int, **fields: int) -> ops.KvCache:
        return ops.KvCache(dtype, 2, page_size, **fields)

    def make(
        sizes: tuple[int, int, int], dtype: str, cache: ops.KvCache, window: int = 0,
        sinks: str | None = None, cap: float = 0.0, sees_ahead: bool = False, **qkv: Any,
    ) -> ops.Attention:  # fmt: skip
        softmax = ops.Softmax(sizes[2] ** -0.5, window, sinks, cap, sees_ahead)
        return ops.Attention(*sizes, dtype, ops.Qkv(qkv.pop("rope_dim", sizes[2]), **qkv), softmax, cache)

    small = 3, 40, 20, 12, 24, "f32", cache("f32", 5), "f16", 0.2, NORM
    return {
        "16": make((6, 2, 16), "f32", cache("f32", 16), query_growth=(0.5, 30)),
        "24": make((3, 3, 24), "f32", cache("f32", 5), 21, "f32", norm=NORM, norms_values=True),
        "capped": make((4, 2, 64), half, cache(half, 16), cap=1.5),
        "in parts": make((4, 2, 16), "f32", cache("f32", 8, parts=3), 30),
        "only reading": make((4, 2, 16), "f32", cache("f32", 16), norm=NORM, kv_matrices=0),
        "32": make((4, 1, 32), "f32", cache(fp8, 32, scales=1)),
        "64": make((3, 1, 64), "f32", cache("f16", 32, scales=2)),
        "64 in a window": make((4, 2, 64), half, cache(half, 16, parts=2), 300, half),
        "64 seeing ahead": make((2, 2, 64), half, cache(half, 128), sees_ahead=True),
        "24 seeing ahead": make((2, 1, 24), "f32", cache("f32", 5), 21, sees_ahead=True),
        "80": make((2, 1, 80), "f16", cache("f16", 16), rope_dim=40, norm=NORM, gated=True),
        "96": make((2, 2, 96), half, cache(half, 16), 40, half),
        "128": make((4, 1, 128), half, cache(fp8, 32, scales=2)),
        "128 gated": make((2, 1, 128), "f16", cache("f16", 256), rope_dim=64, norm=NORM, gated=True),
        "256": make((2, 1, 256), half, cache(half, 64)),
        "256 in fp8": make((2, 1, 256), half, cache(fp8, 32, scales=1), 512),
        "512": make((8, 1, 512), half, cache(half, 32), norm=NORM, kv_matrices=1, norms_values=True),
        "latent": ops.LatentAttention(*small, interleaved=False),
        "latent adapted": ops.AdaptedLatentAttention(*small),
        "latent in fp8": ops.LatentAttention(
            70, 32, 16, 16, 8, half, cache(fp8, 16, scales=1), half, 0.2, NORM
        ),
        "latent 512": ops.LatentAttention(20, 512, 192, 64, 256, half, cache(half, 32), half, 0.06, NORM),
        "sparse": ops.LatentAttention(*small, picked=13, index_dim=20),
        "sparse 512": ops.LatentAttention(
            70, 512, 32, 64, 32, half, cache(half, 32), half, 0.06, NORM, picked=100, index_dim=128
        ),
    }


def recurrent_ops(half: str = "bf16") -> dict[str, ops.Recurrence]:
    return {
        "delta net": ops.DeltaNet(2, 6, 20, 40, 4, 2, 37, "f32", NORM, ("f32", "f32", "f32")),
        "tiled delta net": ops.DeltaNet(2, 4, 8, 8, 3, 2, 2, "f32", NORM, ("f16", "f32", "f16"), tiled=True),
        "delta net 128": ops.DeltaNet(1, 2, 128, 128, 4, 2, 64, half, NORM, (half, "f32", half)),
        "mamba2": ops.Mamba2(6, 40, 3, 20, 3, 2, 37, "f32", NORM, "f16", "f32", "f32", "f16"),
        "mamba2 128": ops.Mamba2(2, 64, 1, 128, 4, 2, 64, half, NORM, half, "f32", half, half, half),
        "short conv": ops.ShortConv(530, 3, 2, 2, "f32", "f32", "f16"),
        "short conv in 16 bits": ops.ShortConv(72, 4, 2, 37, half, half),
    }


def small_ops(fp8: str = "fp8_fn") -> dict[str, ops.Op]:
    frequencies = tuple((1 / 10000 ** (torch.arange(12) / 12)).tolist())
    return {
        "embedding": ops.Embedding(50, 100, WeightFormat("f16"), "f32", 3.0),
        "embedding-fp8": ops.Embedding(50, 100, WeightFormat(fp8, "row"), "f32"),
        "embedding-q6_k": ops.Embedding(50, 512, groups("q6_k"), "f32", 3.0),
        "embedding-iq2_s": ops.Embedding(50, 256, groups("iq2_s"), "f32"),
        "embedding-int4": ops.Embedding(50, 96, groups("int4", 64), "f16"),
        "rope": ops.RopeTable(frequencies, 1.25, tuple(f / 4 for f in frequencies), 100_000),
        "rope on three axes": ops.RopeTable(frequencies, axes=(0, 1, 2) * 3 + (0,) * 3),
        "features": ops.PutFeatures(100, 3, "f32"),
        "layer-norm": ops.LayerNorm(100, "f32", ops.Norm(1e-6, "f16")),
        "take": ops.TakeRows(5, "i32"),
        "join": ops.Join((40, 25), "f32"),
        "join-gate": ops.Join((41, 41), "f32", "silu"),
        "add-norm": ops.AddNorm(100, "f32", NORM),
        "scaled-norm": ops.AddNorm(100, "f32", NORM, has_residual=False, scale="f16"),
        "gate-input": ops.GateInput(40, 3, "f32", NORM, "gelu_tanh"),
        "soft-cap": ops.SoftCap(1100, 0.7),
        "add-gated": ops.AddGated(100, "f16"),
        "norm-qk": ops.NormQk((72, 24, 24), "f32", NORM),
        "lora": ops.LoraDelta(100, (52, 20, 20), None, "f32", NORM),
        "prefill-rows": ops.PrefillRows(3, 2),
        "decode-rows": ops.DecodeRows(3),
        "constrain": ops.Constrain(301),
        "score": ops.Score(301),
        "trim": ops.Trim(4101),
        "feed": ops.Feed(),
        "accept": ops.Accept(),
    }


def _ints(low: int, high: int, *shape: int) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=torch.int32)


def random_groups(form: WeightFormat, outputs: int, inputs: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales of a matrix that about keeps the size of its input."""
    stored, factors = form.grouped, {}
    runs, spread = stored.runs(inputs, form.group), stored.largest_code * inputs**0.5 / 3
    ranges = {
        "u8": (0, 2**stored.bits),
        "i8": (-16, 16),
        "e8m0": (118, 123),
        "low4": (0, 16),
        "high4": (0, 16),
    }
    for role, run in runs.items():
        shape = (outputs, -(-inputs // run.span))
        if run.dtype in ranges:
            factors[role] = _ints(*ranges[run.dtype], *shape).to(torch.uint8)
        else:
            size = 10 if run.dtype == "fp8_fn" else 1 / spread / (10 if role.startswith("outer") else 1)
            factors[role] = (size * torch.randn(shape)).to(DTYPES[run.dtype])
    if isinstance(stored, Codebook):
        return _ints(-(2**31), 2**31, *stored.codes_type(outputs, inputs).shape), stored.pack_factors(factors)
    codes = _ints(0, 2**stored.bits, outputs, inputs).to(torch.uint8)
    return stored.pack(codes), stored.pack_factors(factors)


def operands_for(op: Any, rows: int) -> Operands:
    """Seeded operands for any op but attention."""
    torch.manual_seed(rows)
    if isinstance(op, ops.Accept):
        # Runs of every length match, up to more than the most. A token of -1 matches nothing.
        tokens = _ints(0, 2**20, 70).index_fill(0, torch.tensor(45), -1)
        proposals = tokens.index_fill(0, torch.tensor([20, 21, 30]), 7)[:64]
        sources = torch.arange(100, dtype=torch.int32) % 50 - 1
        return {"values": _ints(-9, 9, 100), "sources": sources, "proposals": proposals, "tokens": tokens}
    dims = {
        "rows": rows,
        "taken": 4,
        "slots": 2,
        "rank": 3,
        "adapter_width": 450,
        "length": 6,
        "blocks": 2,
        "edits": 5,
        "tokens": 7,
        "features": 3,
    }
    operands: Operands = {name: {"layer": 2, "level": rows % 3}.get(name, 17) for name in op.scalars}
    for name, type_ in op.inputs().items():
        values = torch.randn(type_.sizes(dims))
        if name.startswith("weight") and type_.dtype == "u8":
            storage = CODED[op.format.storage]
            operands[name] = storage.pack(storage.nearest(8 * torch.randn(len(values), op.in_features)))
        elif name.startswith("weight") and type_.dtype != "i32":
            operands[name] = saturate(
                values * (8 if type_.itemsize == 1 else values.shape[1] ** -0.5), type_.dtype
            )
        elif name.startswith("scale"):
            operands[name] = ((0.5 + torch.rand_like(values)) / 100).to(DTYPES[type_.dtype])
        else:
            operands[name] = values.to(DTYPES[type_.dtype])
    if isinstance(op, ops.Embedding) and op.format.group:
        operands["weight"], operands["scale"] = random_groups(op.format, op.vocab_size, op.width)
    if isinstance(op, ops.Linear) and op.format.group:
        for i, outputs in enumerate(op.out_features):
            operands[f"weight{i}"], operands[f"scale{i}"] = random_groups(op.format, outputs, op.in_features)
    if "order" in operands:
        operands["order"] = torch.randperm(op.in_features).int()
    if "input_scale" in operands:
        operands["input_scale"] = torch.tensor(0.01)  # The largest inputs saturate.
    if "rows" in operands:
        columns = [(0, 50), (0, 130_000), (0, 1), (-1, 2), (0, 200_000)]
        operands["rows"] = torch.stack([_ints(*limits, rows) for limits in columns], 1)
    if "places" in operands:
        operands["places"] = torch.cat([_ints(0, 4, rows, 1), _ints(-900, 90, rows, 3)], 1)
    if isinstance(op, ops.TakeRows):
        operands |= {"x": _ints(0, 2**30, rows, op.width), "indices": _ints(0, rows, 4)}
    if isinstance(op, ops.PrefillRows | ops.DecodeRows):
        operands = {name: _ints(1, 9, *tensor.shape).long() for name, tensor in operands.items()}
        operands["seq_lens"] = torch.tensor([6, 0, 4])
        if "start_positions" in operands:
            operands["start_positions"] = torch.tensor([5, 0, 3])
    if isinstance(op, ops.Feed):
        operands = {"rows": _ints(-7, 7, rows, 5), "tokens": _ints(0, 2**20, 7)}
    if isinstance(op, ops.Trim):
        operands["reach"] = operands["reach"].exp().index_fill(0, torch.tensor(0), torch.inf)
    if isinstance(op, ops.Score):
        # Coarse logits have ties.
        operands = {"logits": (4 * operands["logits"]).round(), "tokens": _ints(0, op.vocab_size, rows)}
    if isinstance(op, ops.Constrain):
        tokens = torch.stack([torch.randperm(op.vocab_size)[:5] for _ in range(rows)]).int()
        tokens[:, -1] = -1
        operands |= {"tokens": tokens, "mask": _ints(-(2**31), 2**31, *operands["mask"].shape)}
        operands["edits"][..., 0] = 1.3
    return operands


def expert_operands(op: ops.Experts, rows: int) -> Operands:
    """Every row chooses the last expert, none the first, and the logits have ties."""
    count, operands = op.routing.experts, Operands()
    for i, (name, outputs, inputs, form) in enumerate(op.stacks):
        linear = ops.Linear(inputs, (count * outputs,), form, op.dtype, op.dtype, bias=op.bias)
        own = operands_for(linear, rows + i) | {"order0": torch.rand(count, inputs).argsort().flatten().int()}
        if name != "down" and form.activations in ("dynamic", "pow2"):
            # With one term to a sum, its order cannot send an input of `down` to another fp8 code.
            kept = torch.arange(inputs) == torch.randint(inputs, (count * outputs, 1))
            own["weight0"] = (own["weight0"].float() * kept).to(own["weight0"].dtype)
            own["scale0"] = own["scale0"] * inputs**0.5
        operands |= {f"{name}_{key[:-1]}": value for key, value in own.items() if key.endswith("0")}
    if op.joint and "gate_order" in operands:
        operands["up_order"] = operands["gate_order"]
    if isinstance(op, ops.AdaptedExperts):
        operands["rows"] = _ints(-1, 2, rows, ROW_FIELDS)
        operands["adapters"] = _adapters(len(op.stacks) * count * (op.width + op.inner))
    given = {
        name: torch.randn(t.sizes({"rows": rows})) for name, t in op.inputs().items() if name not in operands
    }
    given["logits"] = given["logits"].round(decimals=0 if op.routing.groups == 1 else 6).clamp(-2, 2)
    given["logits"][:, 0], given["logits"][:, -1] = -9, 3
    given |= {"residual": torch.randn(rows, op.width) / 10, "preference": torch.rand(count) / 4}
    typed = {name: (operands | given)[name].to(DTYPES[t.dtype]) for name, t in op.inputs().items()}
    return typed | dict.fromkeys(op.scalars, _COLUMN)


def _adapters(columns: int) -> torch.Tensor:
    """Two adapters, whose factors for one op start at `_COLUMN`."""
    return torch.randn(2, 3, _COLUMN + columns) / 8


#: Each sequence's cached length and new rows (None is a padding row), and how many rows decode.
BATCHES: dict[str, tuple[list[tuple[int, int] | None], int]] = {
    "decode": ([(0, 1), (150, 1), None, (63, 1)], 4),
    "one": ([(200, 1)], 1),
    "prefill": ([(0, 70), None, None], 0),
    "mixed": ([(31, 1), (140, 39), (0, 3), None], 2),
    "proposals": ([(61, 5), (2, 12), (36, 3)], 21),
}
#: This spans several of the largest tiles of rows and of keys, and is too slow for Triton's interpreter.
LONG_BATCH = "long"
_ALL_BATCHES = dict(BATCHES)
_ALL_BATCHES[LONG_BATCH] = ([(300, 1), (590, 270), None, (5, 140)], 1)
#: Its `decode_rows` asks attention to take neighbours together.
RUNS_BATCH = "runs"
_ALL_BATCHES[RUNS_BATCH] = ([(300, 1), (250, 19), None, None, (0, 2), (63, 3)], 29)
#: One prompt has so many rows that its fp8 keys are widened, and that it pays to attend for a few alone.
PROMPT_BATCH = "long prompt"
_ALL_BATCHES[PROMPT_BATCH] = ([(300, 1), (0, 40), (410, 730), None], 1)
_ALL_BATCHES["far"] = ([(21000, 1), (2100, 2)], 1)
#: In "proposals", each sequence starts with this many new rows that are known tokens.
_KNOWN = {61: 2, 2: 1, 36: 0}


def paged_batch(
    batch: str, page_size: int
) -> tuple[list[tuple[int, ...]], torch.Tensor, list[tuple[int, int]]]:
    """Returns a batch's rows, its shuffled pages, and the page and position of each cached token."""
    torch.manual_seed(0)
    counts = [-(-sum(sequence) // page_size) for sequence in _ALL_BATCHES[batch][0] if sequence]
    pages, rows, held, first_page = (1 + torch.randperm(sum(counts))).int(), [], [], 0
    for sequence in _ALL_BATCHES[batch][0]:
        if sequence is None:
            rows.append((0, -1, 0, -1, 0))
            continue
        cached, new = sequence
        held += [(int(pages[first_page + position // page_size]), position) for position in range(cached)]
        known = cached + (_KNOWN[cached] if batch == "proposals" else new)
        rows += [(0, cached + i, first_page, -1, known) for i in range(new)]
        first_page += counts.pop(0)
    return list(rows), pages, held


def recurrent_operands(op: ops.Recurrence, batch: str) -> Operands:
    """Whatever no token has written holds NaN."""
    rows, pages, held = paged_batch(batch, op.page_size)
    sizes = {"rows": len(rows), "pages": len(pages), "pool": len(pages) + 1}
    operands = {
        name: torch.randn(kind.sizes(sizes)).to(DTYPES[kind.dtype]) for name, kind in op.inputs().items()
    }
    cache = operands["cache"].fill_(torch.nan).view(len(pages) + 1, op.layers, -1)[:, 1]
    states, inputs = cache.tensor_split([-op.taps * op.channels], 1)
    for page, position in held:
        states[page].normal_(std=0.3)
        inputs[page].view(op.taps, -1)[position % op.taps].normal_()
    operands |= {"decay": -0.1 * operands["decay"].exp()} if "decay" in operands else {}
    return operands | {
        "rows": torch.tensor(rows, dtype=torch.int32),
        "pages": pages,
        "layer": 1,
        "decode_rows": 0 if batch == "proposals" else _ALL_BATCHES[batch][1],
    }


def _picture_extents(rows: list[tuple[int, ...]], single_rows: int) -> torch.Tensor:
    """In each run, 10 rows of text alternate with pictures of 150 rows, which end where the run does."""
    starts, ends = {first: at for _, at, first, *_ in reversed(rows) if at >= 0}, dict[int, int]()
    ends |= {first: at + 1 for _, at, first, *_ in rows if at >= 0}
    extents = []
    for row, (_, at, first, *_) in enumerate(rows):
        is_text = at < 0 or row < single_rows or (place := (at - starts[first]) % 160) < 10
        extents.append(at + 1 if is_text else min(at - place + 160, ends[first]))
    return torch.tensor(extents)


def attention_operands(op: ops.PagedAttention, batch: str) -> Operands:
    """Every slot that no row sees holds NaN."""
    rows, pages, _ = paged_batch(batch, op.cache.page_size)
    plain, rope_dim = isinstance(op, ops.Attention), op.inputs()["rope"].shape[1]
    assert isinstance(rope_dim, int)
    parts, window, vectors = (
        (op.cache.parts, op.softmax.window, 2 * op.kv_heads) if isinstance(op, ops.Attention) else (1, 0, 1)
    )
    cache = torch.full(op.cache_type.sizes({"pool": len(pages) + 1}), torch.nan)
    slots = cache.view(len(cache), parts * op.cache.layers, vectors, op.cache.page_size, -1)[:, -1]
    written = {(first, at) for _, at, first, _, _ in rows if op.writes_cache}
    seen = {(row[2], at) for row in rows for at in range(row[1] + 1)[-window:]}
    for first, at in sorted(seen - written):
        slots[pages[first + at // op.cache.page_size], :, at % op.cache.page_size].normal_(
            std=20 if op.cache.scales else 1
        )
    angles, sizes = 6 * torch.rand(len(rows), rope_dim // 2), {"rows": len(rows), "pages": 0, "pool": 0}
    sizes |= {"slots": 0, "rank": 0, "adapter_width": 0}
    operands = {name: torch.randn(kind.sizes(sizes)) for name, kind in op.inputs().items()}
    operands |= {name: 1.5 * operands[name] for name in operands.keys() & {"qkv"}}
    operands |= {name: 1 + operands[name] / 4 for name in operands if name.endswith("norm")}
    operands |= {
        "rope": torch.cat([angles.cos(), angles.sin()], 1),
        "rows": torch.tensor(rows) * torch.tensor([1, 1, parts, 1, 1]),
        "pages": (pages[:, None] * parts + torch.arange(parts)).flatten(),
        "cache": cache,
        "sinks": 2 + torch.randn(op.heads),
        "kv_scale": torch.tensor([0.05, 0.02] if op.cache.scales == 2 else 0.05),
    }
    if isinstance(op, ops.Attention) and op.softmax.sees_ahead:
        operands["rows"][:, EXTENT] = _picture_extents(rows, _ALL_BATCHES[batch][1])
    if "picks" in operands:
        operands["picks"].fill_(-1)
        for picks, (_, at, *_) in zip(operands["picks"], rows, strict=True):
            picks[: at + 1] = torch.randperm(at + 1)[: len(picks)].sort().values
    if not plain:
        operands["weight"] /= operands["weight"].shape[1] ** 0.5
    if isinstance(op, ops.AdaptedLatentAttention):
        operands["adapters"] = _adapters(sum(operands["weight"].shape))
        operands["rows"][:, ADAPTER] = torch.tensor(
            [(first + 1) % 3 - 1 if at >= 0 else -1 for _, at, first, *_ in rows]
        )
    typed = {name: operands[name].to(DTYPES[kind.dtype]) for name, kind in op.inputs().items()}
    scalars = {"layer": parts * op.cache.layers - 1, "decode_rows": _ALL_BATCHES[batch][1], "column": _COLUMN}
    return typed | {name: scalars[name] for name in op.scalars}


def taken_operands(op: ops.Attention, batch: str) -> Operands:
    """The operands of `ops.TakenAttention`. A step's outputs are padded with row 0."""
    operands = attention_operands(op, batch)
    rows = len(operands["rows"])
    return operands | {"indices": torch.tensor([0, 3, rows - 3, rows - 2, 0], dtype=torch.int32)}


DENSE_OPS = {
    "plain": ops.DenseAttention(3, 3, 32, 32, "f16", 0.2),
    "causal-gqa": ops.DenseAttention(4, 2, 20, 12, "f32", 0.3, causal=True),
    "widest": ops.DenseAttention(1, 1, 256, 256, "f16", 0.0625),
    "padding-mask": ops.DenseAttention(2, 1, 16, 16, "f16", 0.25, mask="f16", mask_axes=(True, False, False)),
    "full-mask": ops.DenseAttention(2, 2, 8, 8, "f32", -0.5, mask="f32", mask_axes=(True, True, True)),
}
#: Each gives the batch, the queries and the keys. With the last, a GPU splits the keys.
DENSE_SIZES = [(1, 1, 1), (2, 70, 45), (2, 5, 530)]


def dense_operands(op: ops.DenseAttention, batch: int, queries: int, keys: int) -> Operands:
    torch.manual_seed(0)
    dims = {"batch": batch, "queries": queries, "keys": keys}
    operands = {name: torch.randn(t.sizes(dims)).to(DTYPES[t.dtype]) for name, t in op.inputs().items()}
    if op.mask:
        mask = operands["mask"]
        mask[torch.rand(mask.shape) < 0.3] = -torch.inf
        mask[-1, 0, 0] = -torch.inf
        if op.mask == "f32":
            mask[0, -1, -1] = torch.finfo(torch.float32).min
    return operands


TEXT_OPS = {
    "plain": ops.TextAttention(3, 32, "f16"),
    "window": ops.TextAttention(2, 20, "f32", window=9),
    "bias": ops.TextAttention(2, 64, "f16", reach=150),
}


def text_operands(op: ops.TextAttention) -> Operands:
    torch.manual_seed(0)
    lengths = torch.tensor([[33], [1], [150], [64], [7]])
    dims = {"rows": int(lengths.sum()), "texts": len(lengths), "longest": 150}
    operands = {name: torch.randn(t.sizes(dims)).to(DTYPES[t.dtype]) for name, t in op.inputs().items()}
    return operands | {"places": (lengths.cumsum(0) - lengths + torch.arange(150).minimum(lengths - 1)).int()}


def sample_operands(vocab_size: int) -> Operands:
    """Each row has other settings, from greedy to every filter at once."""
    torch.manual_seed(0)
    settings = [
        (0, 1, 0),
        (1, 1, 0),
        (0.7, 1, 5),
        (1.3, 0.6, 0),
        (2, 0.9, 200),
        (1, 1e-6, 0),
        (5, 1, 1),
        (1, 0.5, 10**6),
    ]
    settings *= 3
    logits = 2 * torch.randn(len(settings), vocab_size)
    logits[:, ::7] = -torch.inf
    top_k_seed = _ints(-(2**31), 2**31, len(settings), 4)
    top_k_seed[:, 0] = torch.tensor([top_k for _, _, top_k in settings])
    return {
        "logits": logits,
        "temperature_top_p": torch.tensor([s[:2] for s in settings]),
        "top_k_seed": top_k_seed,
    }


def expected(op: ops.Op, operands: Operands) -> dict[str, torch.Tensor]:
    results = op(
        **{name: value.clone() if torch.is_tensor(value) else value for name, value in operands.items()}
    )
    return dict(zip(op.outputs(), results if isinstance(results, tuple) else [results], strict=True))


def tolerance(op: ops.Op) -> float:
    """It follows the narrowest type that a result is rounded to. A tie in fp8 may go either way."""
    op = op.attention if isinstance(op, ops.TakenAttention) else op
    types = {getattr(op, "dtype", "f32"), op.cache.dtype if isinstance(op, ops.PagedAttention) else "f32"}
    forms = op.formats if isinstance(op, ops.Linear | ops.Experts) else ()
    types |= {"f16" if form.activations == "int8" else "fp8" for form in forms if form.activations != "wide"}
    # Experts round what they have computed themselves, so there a tie is common.
    factor = 3 if isinstance(op, ops.Experts) else 1
    if any(dtype.startswith(("fp8", "bf16")) for dtype in types):
        return factor * 1e-2
    # A GPU multiplies a single row with codes in groups as 16-bit integers.
    return factor * (2e-3 if "f16" in types else 1e-4 if any(form.group for form in forms) else 5e-6)
