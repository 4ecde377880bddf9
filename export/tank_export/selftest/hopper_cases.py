"""Ops that are large enough to reach the kernels that only Hopper has."""

from __future__ import annotations

from dataclasses import replace

import torch

from sharktank_like import ops
from sharktank_like.formats import WeightFormat, saturate
from sharktank_like.ops.batching import EXTENT, POSITION

from .cases import LONG_BATCH, NORM, Operands, attention_operands, groups


def linear_ops() -> dict[str, ops.Linear]:
    """No size is a whole number of tiles. The widest give a program several of them."""
    fp8, static = (
        WeightFormat("fp8_fn", *each) for each in (("row", None, "pow2"), ("tensor", None, "static"))
    )
    return {
        "wide fp8 gated": ops.Linear(656, (8456, 8456), fp8, "bf16", "bf16", NORM, gate="silu"),
        "wide fp8": ops.Linear(48, (16384, 300, 230), static, "f16", "f16", bias="f32", residual=True),
        "wide int4": ops.Linear(
            1024, (8208, 8208), groups("int4", 128), "f16", "f16", NORM, gate="gelu_tanh"
        ),
        "wide int4 in bf16": ops.Linear(1152, (8208, 8208), groups("int4", 128), "bf16", "bf16", gate="silu"),
        "wide gelu": ops.Linear(
            528, (600,), WeightFormat("bf16"), "bf16", "bf16", bias="bf16", activation="gelu_tanh"
        ),
        "wide head": ops.Linear(80, (17000,), WeightFormat("bf16"), "bf16", "f32"),
        "wide fp6": ops.Linear(336, (520,), WeightFormat("fp6", "row"), "bf16", "f32", multiplier=0.3),
        "wide bf16": ops.Linear(528, (600,), WeightFormat("bf16"), "bf16", "bf16", residual=True, delta=True),
    }


def attention_ops() -> dict[str, ops.PagedAttention]:
    fp8, plain = ops.KvCache("fp8_fn", 2, 16, scales=1), ops.KvCache("bf16", 2, 32)
    softmax, qkv = ops.Softmax(0.12, 0, "f32"), ops.Qkv(64)
    return {
        "64 in fp8": ops.Attention(16, 2, 64, "bf16", qkv, softmax, fp8),
        "128 for 7 heads": ops.Attention(14, 2, 128, "bf16", qkv, softmax, fp8),
        "128 for 12 heads": ops.Attention(12, 1, 128, "bf16", qkv, softmax, plain),
        "64 for 40 heads": ops.Attention(40, 8, 64, "bf16", qkv, ops.Softmax(0.12), plain),
        "64 in parts": ops.Attention(8, 2, 64, "bf16", qkv, softmax, ops.KvCache("bf16", 2, 16, parts=2)),
        "256 in fp8 and in parts": ops.Attention(
            4, 2, 256, "bf16", qkv, ops.Softmax(0.06), replace(fp8, parts=2)
        ),
        "256 seeing ahead in a window": ops.Attention(
            2, 1, 256, "bf16", qkv, ops.Softmax(0.06, 256, sees_ahead=True), plain
        ),
        "latent 512 in fp8": ops.LatentAttention(70, 512, 32, 64, 16, "bf16", fp8, "bf16", 0.06, NORM),
    }


def many_single_rows(op: ops.Attention) -> Operands:
    """Takes each row of a long batch alone, so that the programs outnumber the processors."""
    operands = attention_operands(op, LONG_BATCH)
    # A row that is taken alone sees nothing ahead of itself.
    operands["rows"][:, EXTENT] = operands["rows"][:, POSITION] + 1
    return operands | {"decode_rows": len(operands["rows"]) + 1}


def sharp_scores(op: ops.PagedAttention) -> Operands:
    """A few old keys are far larger than the rest, so that a softmax must scale down what it has summed."""
    operands = attention_operands(op, LONG_BATCH)
    width = op.head_dim if isinstance(op, ops.Attention) else op.vector_dim
    vectors = operands["cache"].view(-1, width)[::61]
    vectors.copy_(saturate(4 * vectors.float(), op.cache.dtype))
    return operands


def split_prompts(op: ops.Attention) -> Operands:
    """A long list of pages makes several programs share the keys of a prompt. Some are left with none."""
    operands = attention_operands(op, LONG_BATCH)
    spare = 8192 // op.cache.page_size * op.cache.parts
    return operands | {"pages": torch.nn.functional.pad(operands["pages"], (0, spare))}
