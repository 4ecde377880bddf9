"""How far a correct kernel may be from an op's reference, and how much a narrow type may clamp or lose."""

from __future__ import annotations

from typing import Any

from sharktank_like import ops
from sharktank_like.formats import LARGEST

#: Relative errors, by the coarsest format that an op rounds to. Both sides get the same input, so 8 bits only
#: have to allow for the few values that fall on the other side of a tie.
_BY_FORMAT = {"f32": 1e-3, "f16": 5e-3, "bf16": 2e-2, "int8": 5e-3, "fp8_fn": 3e-2, "fp8_fnuz": 3e-2}
#: A GPU's matrix units may keep as few bits as f16 has.
_GPU_FLOOR = _BY_FORMAT["f16"]
#: Two programs that round differently are each about one rounding noise from the unrounded model, so up
#: to two apart. The third allows for the spread over a few decoded tokens.
_NOISE_FACTOR, _LARGEST_DRIFT = 3.0, 0.5
#: Some of the near ties going the other way can do a little more than all of them.
_TIE_FACTOR = 1.5
#: How far a type alone may move the eager model's logits.
LARGEST_LOSS = {"f16": 0.02, "bf16": 0.1, "int8": 0.2, "fp8_fn": 0.4, "fp8_fnuz": 0.4}


def input_formats(op: ops.Op) -> set[str]:
    """What it rounds the inputs of its matrices to, beyond its dtype: "int8", or an fp8 format."""
    forms = op.formats if isinstance(op, ops.Linear | ops.Experts) else ()
    return {
        "int8" if form.activations == "int8" else form.storage for form in forms if form.activations != "wide"
    }


def op_tolerance(op: ops.Op, gpu: bool) -> float:
    formats = {
        op.outputs()["out"].dtype,
        *(t.dtype for name, t in op.inputs().items() if name in ("x", "cache")),
    }
    return max(_GPU_FLOOR * gpu, *(_BY_FORMAT[name] for name in formats | input_formats(op)))


def drift_tolerance(noise: float, dtype: str, gpu: bool, ties: float = 0.0) -> float:
    """For the whole program. Formats move the eager model by `noise`, and routers' near ties by `ties`."""
    allowed = max(_GPU_FLOOR * gpu, _BY_FORMAT[dtype]) + _NOISE_FACTOR * noise + _TIE_FACTOR * ties
    return allowed if allowed < _LARGEST_DRIFT else _LARGEST_DRIFT


def saturated_share(op: ops.Op, operands: dict[str, Any]) -> float | None:
    """Of the values that the op clamps to the range of fp8 or f16. None if there are none."""
    if input_formats(op) - {"int8"}:
        if not isinstance(op, ops.Linear) or op.format.activations != "static":
            return 0.0  # A scale per token is made to fit.
        values, dtype = op.normalized(operands) / operands["input_scale"], op.format.storage
    elif isinstance(op, ops.PagedAttention) and op.kv_parts and op.kv_dtype in LARGEST:
        scale = operands["kv_scale"].reshape(-1, 1, 1) if op.kv_scales else 1.0
        values, dtype = op.keys_and_values(operands) / scale, op.kv_dtype
    else:
        return None
    return (values.abs() > LARGEST[dtype]).float().mean().item()
