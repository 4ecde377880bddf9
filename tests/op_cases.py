"""Ops with awkward shapes and seeded operands, which every family of kernels must get right."""

import dataclasses

import torch

from sharktank_like import ops
from sharktank_like.formats import WeightFormat, pack_fp6, saturate
from sharktank_like.tensors import DTYPES

NORM = ops.Norm(1e-5, "f32")


def linear_ops(fp8="fp8_fn", half="bf16"):
    def make(form, inputs, outputs, dtype="f32", **fields):
        return ops.Linear(inputs, outputs, form, dtype, fields.pop("out_dtype", dtype), **fields)

    return {
        "f32": make(WeightFormat("f32"), 100, (52, 20, 20), norm=NORM, bias="f32", delta=True),
        "half": make(WeightFormat(half), 264, (70,), half, out_dtype="f32", norm=ops.Norm(1e-6, half)),
        "f16": make(WeightFormat("f16"), 72, (40, 40), "f16", gate="gelu_tanh", bias="f16"),
        "fp8": make(
            WeightFormat(fp8, "row", None, "dynamic"), 576, (104, 104), norm=NORM, gate="silu", delta=True
        ),
        "fp8-static": make(WeightFormat(fp8, "tensor", None, "static"), 96, (96, 32, 32), norm=NORM),
        "fp8-pow2": make(WeightFormat(fp8, "row", None, "pow2"), 200, (50,), residual=True),
        "fp8-weight": make(WeightFormat(fp8, "row"), 160, (96,), half, residual=True),
        "fp8-blocks": make(WeightFormat(fp8, "block", (32, 128), "dynamic"), 320, (64, 40)),
        "fp6": make(WeightFormat("fp6", "row"), 328, (56, 56), half, norm=NORM, gate="silu"),
    }


def attention_ops(fp8="fp8_fn", half="bf16"):
    def make(heads, kv_heads, head_dim, page_size, dtype, kv_dtype, **fields):
        rope_dim = fields.pop("rope_dim", head_dim)
        return ops.Attention(
            heads, kv_heads, head_dim, rope_dim, 2, page_size, dtype, kv_dtype, head_dim**-0.5, **fields
        )

    return {
        "16": make(6, 2, 16, 16, "f32", "f32"),
        "24": make(3, 3, 24, 5, "f32", "f32", window=21, qk_norm=NORM),
        "32": make(4, 1, 32, 32, "f32", fp8, kv_scales=1),
        "64": make(3, 1, 64, 32, "f32", "f16", kv_scales=2),
        "80": make(2, 1, 80, 16, "f16", "f16", rope_dim=40, qk_norm=NORM),
        "96": make(2, 2, 96, 16, half, half, window=40),
        "128": make(4, 1, 128, 32, half, fp8, kv_scales=2),
        "256": make(2, 1, 256, 64, half, half),
    }


def small_ops(fp8="fp8_fn"):
    frequencies = tuple((1 / 10000 ** (torch.arange(12) / 12)).tolist())
    return {
        "embedding": ops.Embedding(50, 100, WeightFormat("f16"), "f32", 3.0),
        "embedding-fp8": ops.Embedding(50, 100, WeightFormat(fp8, "row"), "f32"),
        "rope": ops.RopeTable(frequencies, 1.25, tuple(f / 4 for f in frequencies), 100_000),
        "take": ops.TakeRows(5, "i32"),
        "join": ops.Join((40, 25), "f32"),
        "join-gate": ops.Join((41, 41), "f32", "silu"),
        "add-norm": ops.AddNorm(100, "f32", NORM),
        "lora": ops.LoraDelta(100, (52, 20, 20), 450, "f32", NORM),
        "prefill-rows": ops.PrefillRows(3),
        "decode-rows": ops.DecodeRows(3),
        "constrain": ops.Constrain(301),
    }


def _ints(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32)


def operands_for(op, rows):
    """Seeded operands for any op but attention."""
    torch.manual_seed(rows)
    dims = {"rows": rows, "taken": 4, "slots": 2, "rank": 3, "length": 6, "blocks": 2, "edits": 5}
    operands = {"column": 17} if op.scalars else {}
    for name, type_ in op.inputs().items():
        values = torch.randn(type_.sizes(dims))
        if name.startswith("weight") and type_.dtype == "u8":
            operands[name] = pack_fp6(8 * torch.randn(len(values), op.in_features))
        elif name.startswith("weight"):
            operands[name] = saturate(
                values * (8 if type_.itemsize == 1 else values.shape[1] ** -0.5), type_.dtype
            )
        elif name.startswith("scale"):
            operands[name] = ((0.5 + torch.rand_like(values)) / 100).to(DTYPES[type_.dtype])
        else:
            operands[name] = values.to(DTYPES[type_.dtype])
    if "input_scale" in operands:
        operands["input_scale"] = torch.tensor(0.01)  # The largest inputs saturate.
    if "rows" in operands:
        columns = [(0, 50), (0, 130_000), (0, 1), (-1, 2), (0, 200_000)]
        operands["rows"] = torch.stack([_ints(*limits, rows) for limits in columns], 1)
    if isinstance(op, ops.TakeRows):
        operands |= {"x": _ints(0, 2**30, rows, op.width), "indices": _ints(0, rows, 4)}
    if isinstance(op, ops.PrefillRows | ops.DecodeRows):
        operands = {name: _ints(1, 9, *tensor.shape).long() for name, tensor in operands.items()}
        operands["seq_lens"] = torch.tensor([6, 0, 4])
        if "start_positions" in operands:
            operands["start_positions"] = torch.tensor([5, 0, 3])
    if isinstance(op, ops.Constrain):
        tokens = torch.stack([torch.randperm(op.vocab_size)[:5] for _ in range(rows)]).int()
        tokens[:, -1] = -1
        operands |= {"tokens": tokens, "mask": _ints(-(2**31), 2**31, *operands["mask"].shape)}
        operands["edits"][..., 0] = 1.3
    return operands


#: Each sequence's cached length and new rows (None is a padding row), and how many rows are singles.
BATCHES = {
    "decode": ([(0, 1), (150, 1), None, (63, 1)], 4),
    "one": ([(200, 1)], 1),
    "prefill": ([(0, 70), None, None], 0),
    "mixed": ([(31, 1), (140, 39), (0, 3), None], 2),
}


def attention_operands(op, batch):
    """The pages are shuffled, and every slot that holds no token holds NaN."""
    sequences, singles = BATCHES[batch]
    torch.manual_seed(0)
    counts = [-(-sum(sequence) // op.page_size) for sequence in sequences if sequence]
    pages = (1 + torch.randperm(sum(counts))).int()
    cache = torch.full((len(pages) + 1, op.layers, 2, op.kv_heads, op.page_size, op.head_dim), torch.nan)
    rows, first_page = [], 0
    for sequence in sequences:
        if sequence is None:
            rows.append((0, -1, 0, -1, 0))
            continue
        cached, new = sequence
        for position in range(cached):
            slot = cache[pages[first_page + position // op.page_size], 1, :, :, position % op.page_size]
            slot.normal_(std=20 if op.kv_scales else 1)
        rows += [(0, cached + i, first_page, -1, cached + new) for i in range(new)]
        first_page += counts.pop(0)
    angles = 6 * torch.rand(len(rows), op.rope_dim // 2)
    operands = {
        "qkv": (1.5 * torch.randn(op.inputs()["qkv"].sizes({"rows": len(rows)}))).to(DTYPES[op.dtype]),
        "rope": torch.cat([angles.cos(), angles.sin()], 1),
        "rows": torch.tensor(rows, dtype=torch.int32),
        "pages": pages,
        "cache": cache.flatten(1).to(DTYPES[op.kv_dtype]),
        "q_norm": 1 + torch.rand(op.head_dim),
        "k_norm": 1 - torch.rand(op.head_dim) / 2,
        "kv_scale": torch.tensor([0.05, 0.02] if op.kv_scales == 2 else 0.05),
    }
    return {name: operands[name] for name in op.inputs()} | {"layer": 1, "singles": singles}


def sample_operands(vocab_size):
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
    integers = _ints(-(2**31), 2**31, len(settings), 4)
    integers[:, 0] = torch.tensor([top_k for _, _, top_k in settings])
    return {"logits": logits, "reals": torch.tensor([s[:2] for s in settings]), "integers": integers}


def expected(op, operands):
    results = op(
        **{name: value.clone() if torch.is_tensor(value) else value for name, value in operands.items()}
    )
    return dict(zip(op.outputs(), results if isinstance(results, tuple) else [results], strict=True))


def keeping_rows_wide(op):
    """What a single-row GPU kernel computes."""
    return dataclasses.replace(op, format=dataclasses.replace(op.format, activations="wide"))


def assert_matches(actual, wanted, tolerance):
    """The error of each row is within `tolerance` of a typical row's length. Integers must be equal."""
    for name, want in wanted.items():
        have = actual[name].cpu()
        if not want.is_floating_point():
            assert torch.equal(have, want), name
            continue
        have, want = (x.float().reshape(len(x), -1)[1 if name == "cache" else 0 :] for x in (have, want))
        assert torch.equal(have.isfinite(), want.isfinite()), f"{name} is not finite in other places"
        have, want = (x.nan_to_num(0, 0, 0) for x in (have, want))
        error = ((have - want).norm(dim=1).max() / want.norm(dim=1).square().mean().sqrt()).item()
        assert error <= tolerance, f"{name} is off by {error:.2g}"


def tolerance(op):
    """From the narrowest type that a result is rounded to. A tie between fp8 codes may go either way."""
    types = {getattr(op, name, "f32") for name in ("dtype", "kv_dtype")}
    if isinstance(op, ops.Linear) and op.format.activations != "wide":
        types.add("fp8")
    if any(dtype.startswith(("fp8", "bf16")) for dtype in types):
        return 1e-2
    return 2e-3 if "f16" in types else 5e-6
