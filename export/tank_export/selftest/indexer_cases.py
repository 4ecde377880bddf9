"""The cases of the indexer. Its picks must be exact, so no two scores may be merely close."""

from __future__ import annotations

import torch

from sharktank_like import ops
from sharktank_like.tensors import DTYPES

from .cases import BATCHES, LONG_BATCH, Operands, paged_batch


def indexer_ops(fp8: str = "fp8_fn", half: str = "bf16") -> dict[str, ops.Indexer]:
    def make(
        sizes: tuple[int, ...], dtype: str, kv_dtype: str, page_size: int, interleaved: bool
    ) -> ops.Indexer:
        cache = ops.KvCache(kv_dtype, 2, page_size)
        return ops.Indexer(*sizes, dtype, cache, 1e-6, ("f32", half), interleaved)  # type: ignore[arg-type,call-arg]

    return {
        "f32": make((3, 20, 12, 13, 180, 52), "f32", "f32", 5, False),
        "in fp8": make((40, 32, 16, 32, 2**17, 48), half, fp8, 16, True),
        "2048": make((64, 128, 64, 2048, 2**17, 64), half, half, 32, False),
    }


def indexer_batches(op: ops.Indexer) -> list[str]:
    return ["decode", "far"] if op.picked > 1000 else [*BATCHES, LONG_BATCH]


def indexer_operands(op: ops.Indexer, batch: str) -> Operands:
    """Small integers make every score exact in any order of summing, and make ties common.

    So RoPE turns by quarters, and a new key has two values in equal numbers, which the norm makes 1 and -1.
    Whatever the op must not read holds NaN.
    """
    rows, pages, held = paged_batch(batch, op.cache.page_size)
    cache = torch.full((len(pages) + 1, op.cache.layers, op.cache.page_size, op.vector_dim), torch.nan)
    page, position = torch.tensor(held, dtype=torch.int64).reshape(-1, 2).T
    cache[page, 1, position % op.cache.page_size, op.held_dim :] = torch.randint(
        -2, 3, (len(held), op.head_dim)
    ).float()
    turns = torch.randint(4, (len(rows), op.rope_dim // 2)) * torch.pi / 2
    operands = {
        "q": torch.randint(-2, 3, (len(rows), op.heads * op.head_dim)),
        "key": 64 + 256 * (torch.rand(len(rows), op.head_dim).argsort() % 2),
        "weights": torch.randint(-1, 2, (len(rows), op.heads)),
        "norm": torch.randint(1, 3, (op.head_dim,)),
        "norm_bias": torch.randint(-1, 2, (op.head_dim,)),
        "rope": torch.cat([turns.cos(), turns.sin()], 1).round(),
        "rows": torch.tensor(rows),
        "pages": pages,
        "cache": cache.flatten(1),
    }
    typed = {name: operands[name].to(DTYPES[kind.dtype]) for name, kind in op.inputs().items()}
    return typed | {"layer": 1, "decode_rows": 0}
