"""The kernels of the recurrent layers."""

from __future__ import annotations

from typing import Any

from sharktank_like import ops

from ..recorder import Buffer, Operands, Recorder
from ..recurrence import state_layout
from .linear_plan import norm_constants


def _arguments(op: ops.Recurrence, r: Recorder, t: Operands, x: str) -> dict[str, Any]:
    """What recurrence.h needs. The operand `x` has the inputs of the convolution."""
    rows, given = t.rows.shape[0], {"x" if name == x else name: value for name, value in vars(t).items()}
    given |= {name.upper(): value for name, value in state_layout(op)._asdict().items()}
    bias: Buffer | None = given.get("conv_bias")
    given |= {"DTYPE": op.dtype, "CONV": t.conv.dtype, "CONV_BIAS": bias.dtype if bias else None}
    return given | {"mixed": r.scratch("f32", rows, op.channels), "row_count": rows}


def _launch(file: str, op: ops.DeltaNet | ops.Mamba2, r: Recorder, heads: int, given: dict[str, Any]) -> None:
    rows = given["row_count"]
    given |= {"raw": r.scratch("f32", rows, op.width), "spare": r.scratch("f32", given["MATRICES"])}
    given |= norm_constants(op.norm) | {"DECAY": given["decay"].dtype, "STEP_BIAS": given["step_bias"].dtype}
    r.launch(f"{file}.convolve", [rows], ("mixed",), **given)
    r.launch(f"{file}.recur", [heads, given["decode_rows"] + 1], ("cache", "raw", "spare"), **given)
    r.launch(f"{file}.finish", [rows], ("cache", "raw", "out"), **given)


def delta_net(op: ops.DeltaNet, r: Recorder, t: Operands, lanes: int) -> None:
    sizes = {"KEY_HEADS": op.key_heads, "VALUE_HEADS": op.value_heads, "TILED": op.tiled}
    sizes |= {"KEY_DIM": op.key_dim, "VALUE_DIM": op.value_dim}
    _launch("delta_net", op, r, op.value_heads, _arguments(op, r, t, "qkvz") | sizes)


def mamba2(op: ops.Mamba2, r: Recorder, t: Operands, lanes: int) -> None:
    sizes = {"HEADS": op.heads, "HEAD_DIM": op.head_dim, "GROUPS": op.groups, "STATE_SIZE": op.state_size}
    _launch("mamba2", op, r, op.heads, _arguments(op, r, t, "x") | sizes | {"SKIP": t.skip.dtype})


def short_conv(op: ops.ShortConv, r: Recorder, t: Operands, lanes: int) -> None:
    given = _arguments(op, r, t, "x")
    r.launch("short_conv.convolve", [t.rows.shape[0]], ("mixed", "out"), **given)
    r.launch("short_conv.finish", [t.rows.shape[0]], ("cache",), **given)
