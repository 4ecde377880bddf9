"""How far a correct program may be from eager torch, and how much a narrow type may clamp or lose.

The check of language models and that of plain modules both take their figures from here.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sharktank_like import ops
from sharktank_like.formats import LARGEST, WeightFormat

#: An op is allowed the relative error of the coarsest format that it rounds to. Both sides get the same
#: input, so the 8-bit formats only have to allow for the few values that fall on the other side of a tie.
_BY_FORMAT = {"f32": 1e-3, "f16": 5e-3, "bf16": 2e-2, "int8": 5e-3, "fp8_fn": 3e-2, "fp8_fnuz": 3e-2}
#: The picks of an indexer are positions, of which a near tie may change one.
_BY_FORMAT["i32"] = _BY_FORMAT["f32"]
#: A plain module is compared value by value, where each may also move with rounding noise.
BY_RESULT_TYPE = _BY_FORMAT | {"f16": 4e-3}
#: A GPU's matrix units may keep as few bits as f16 has.
_GPU_FLOOR = _BY_FORMAT["f16"]
#: Two programs that round differently are each about one rounding noise from the unrounded model, so up
#: to two apart. The third allows for the spread over a few decoded tokens.
_NOISE_FACTOR, _LARGEST_DRIFT = 3.0, 0.5
#: Some of the near ties going the other way can do a little more than all of them.
_TIE_FACTOR = 1.5
#: A type alone may move the eager model's logits by this much.
LARGEST_LOSS = {"f16": 0.02, "bf16": 0.1, "int8": 0.2, "fp8_fn": 0.4, "fp8_fnuz": 0.4}


def input_formats(op: ops.Op) -> set[str]:
    """Returns what the op quantizes the inputs of its matrices to: "int8", an fp8 format, or nothing."""
    return _input_formats(_weight_formats(op))


def _weight_formats(op: ops.Op) -> Iterable[WeightFormat]:
    return op.formats if isinstance(op, ops.Linear | ops.Experts) else ()


def _input_formats(forms: Iterable[WeightFormat]) -> set[str]:
    quantizing = (form for form in forms if form.activations != "wide")
    return {"int8" if form.activations == "int8" else form.storage for form in quantizing}


def least_tolerance(forms: Iterable[WeightFormat], gpu: bool) -> float:
    """Returns the error that the device and the linears' quantized inputs allow, whatever the dtypes are."""
    return max([_GPU_FLOOR if gpu else 0.0, *(_BY_FORMAT[name] for name in _input_formats(forms))])


def op_tolerance(op: ops.Op, gpu: bool) -> float:
    types = [op.outputs()["out"], *(kind for name, kind in op.inputs().items() if name in ("x", "cache"))]
    return max(least_tolerance(_weight_formats(op), gpu), *(_BY_FORMAT[kind.dtype] for kind in types))


def drift_tolerance(noise: float, dtype: str, gpu: bool, ties: float = 0.0) -> float:
    """Returns the error allowed to a whole program, where errors pass from layer to layer.

    The narrow formats move the eager model by `noise`, and near ties in its routers move it by `ties`.
    """
    allowed = max(least_tolerance((), gpu), _BY_FORMAT[dtype]) + _NOISE_FACTOR * noise + _TIE_FACTOR * ties
    # `min` would pass on a NaN, which an eager model that overflows gives.
    return allowed if allowed < _LARGEST_DRIFT else _LARGEST_DRIFT


def saturated_share(op: ops.Op, operands: dict[str, Any]) -> float | None:
    """Returns the share of values that the op clamps to the range of fp8 or f16, or None if it casts none."""
    if input_formats(op) - {"int8"}:
        if not isinstance(op, ops.Linear) or op.format.activations != "static":
            return 0.0  # A scale per token is made to fit.
        values, dtype = op.normalized(operands) / operands["input_scale"], op.format.storage
    elif isinstance(op, ops.PagedAttention) and op.writes_cache and op.cache.dtype in LARGEST:
        scale = operands["kv_scale"].reshape(-1, 1, 1) if op.cache.scales else 1.0
        values, dtype = op.keys_and_values(operands) / scale, op.cache.dtype
    else:
        return None
    return (values.abs() > LARGEST[dtype]).float().mean().item()
