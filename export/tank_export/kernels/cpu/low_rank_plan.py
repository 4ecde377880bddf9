"""The arguments that both kernels of low_rank.c take."""

from __future__ import annotations

from typing import Any

from sharktank_like.ops.lora import LowRank

from ..recorder import Buffer, Operands


def low_rank_arguments(
    layout: LowRank, t: Operands, x: Buffer, out: Buffer, offset: int = 0
) -> dict[str, Any]:
    return {
        "x": x, "out": out, "rows": t.rows, "adapters": t.adapters, "column": t.column + offset,
        "rank": t.adapters.shape[1], "width": t.adapters.shape[2],
        "K": layout.inputs, "N": layout.outputs,
        "SHRINK_AT": layout.shrink_at, "SHRINK_STEP": layout.shrink_step,
        "EXPAND_AT": layout.expand_at, "EXPAND_STEP": layout.expand_step,
        "X_DTYPE": x.dtype, "OUT_DTYPE": out.dtype,
    }  # fmt: skip
