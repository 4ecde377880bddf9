"""Quantized matrices and their settings in the layout of compressed-tensors, for transformers and vLLM."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tank_runtime.errors import OptionError

from ..families.tensor_names import Tensors
from ..formats import WeightFormat, integers
from ..formats.grouped import WHOLE_ROW, join_bytes
from ..model.checkpoint import Checkpoint
from ..quantize.recoding import recode
from ..tensor_names import CODES, INPUT_SCALE, SCALE
from ..tensors import DTYPES, LazyTensor, TensorType

_INTEGERS = {storage.name for storage in integers.STORAGES}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
_EXPERT = re.compile(r"\.experts\.\d+\.")


def can_write(form: WeightFormat) -> bool:
    if form.group:
        return not form.reordered and form.storage in (*_INTEGERS, "nvfp4", "mxfp4")
    return form.storage == "fp8_fn" and form.activations != "pow2"


def by_rows(checkpoint: Checkpoint, name: str) -> Tensors:
    """Returns a matrix's tensors by their suffix. Until `finish`, each has a row for each of the matrix's."""
    form, (outputs, inputs) = checkpoint.formats[name], checkpoint.config.matrices()[name]
    if not form.group:
        return _fp8_by_rows(checkpoint, name, outputs)
    if form.group != WHOLE_ROW and inputs % form.group:
        raise OptionError(
            f"compressed-tensors needs whole groups, and {name} has {inputs} inputs. "
            f"Use --quant int{form.grouped.bits} --group-size 32."
        )
    kinds = {role: {"e8m0": "u8"}.get(dtype, dtype) for role, dtype, _ in form.grouped.factors}
    packed = TensorType((outputs, inputs * form.grouped.bits // 32), "i32")
    if form.storage not in _INTEGERS:
        packed = TensorType((outputs, inputs // 2), "u8")
    elif checkpoint.dtype == "f32":  # transformers decodes experts in the type of their scales.
        kinds["scale"] = "f32"

    def codes() -> Tensor:
        rows = torch.cat([join_bytes(own, form.grouped.bits) for _, own, _ in recode(checkpoint, name, form)])
        return rows.view(torch.int32) if packed.dtype == "i32" else rows

    def factor(role: str) -> LazyTensor:
        kind = TensorType((outputs, 1 if role == "outer_scale" else -(-inputs // form.group)), kinds[role])
        return LazyTensor(
            kind,
            lambda: torch.cat([own[role] for *_, own in recode(checkpoint, name, form)]).to(
                DTYPES[kind.dtype]
            ),
        )

    suffixes = {"scale": "weight_scale", "zero": "weight_zero_point", "outer_scale": "weight_global_scale"}
    return {"weight_packed": LazyTensor(packed, codes)} | {suffixes[role]: factor(role) for role in kinds}


def _fp8_by_rows(checkpoint: Checkpoint, name: str, outputs: int) -> Tensors:
    def spread(scale: LazyTensor, height: int) -> LazyTensor:
        width = scale.type.shape[1] if scale.type.shape else 1
        kind = TensorType((outputs, width), "f32")
        return LazyTensor(
            kind, lambda: scale.load().reshape(-1, width).repeat_interleave(height, 0)[:outputs]
        )

    form, tensors = checkpoint.formats[name], checkpoint.tensors
    height = outputs if form.scaling == "tensor" else form.output_multiple
    found = {"weight": tensors[name + CODES], "weight_scale": spread(tensors[name + SCALE], height)}
    if form.activations == "static":
        found["input_scale"] = spread(tensors[name + INPUT_SCALE], outputs)
    return found


def finish(module: str, tensors: Tensors, form: WeightFormat) -> Tensors:
    """Gives a module's tensors the shapes that they are saved in."""
    result, outputs = dict(tensors), tensors["weight_scale"].type.shape[0]

    def share(suffix: str, height: int, convert: Callable[[Tensor], Tensor] = Tensor.contiguous) -> None:
        """Keeps one row in `height`. With 0, it keeps one number."""

        def load() -> Tensor:
            rows, step = tensors[suffix].load(), height or outputs
            if not rows.equal(rows[::step].repeat_interleave(step, 0)[:outputs]):
                raise OptionError(
                    f"{module} joins rows that have different values of {suffix}, and can hold only one for "
                    "them. Use --quant fp8, or --keep-unquantized."
                )
            return convert(rows[::step] if height else rows[0])

        width = tensors[suffix].type.shape[1]
        result[suffix] = LazyTensor(
            TensorType((-(-outputs // height), width) if height else (1,), "f32"), load
        )

    if form.scaling in ("tensor", "block"):
        share("weight_scale", form.block[0] if form.block else 0)
    if "input_scale" in tensors:
        share("input_scale", 0)
    if "weight_global_scale" in tensors:
        share("weight_global_scale", 0, torch.reciprocal)
    if form.storage in _INTEGERS:
        each = 32 // form.grouped.bits
        shape = torch.tensor([outputs, tensors["weight_packed"].type.shape[1] * each])
        result["weight_shape"] = LazyTensor(TensorType.of(shape), shape.clone)
        if zeros := tensors.get("weight_zero_point"):
            kind = TensorType((-(-outputs // each), zeros.type.shape[1]), "i32")
            result["weight_zero_point"] = LazyTensor(kind, functools.partial(_packed_down, zeros, form))
    return result


def _packed_down(zeros: LazyTensor, form: WeightFormat) -> Tensor:
    columns = F.pad(zeros.load().T, (0, -zeros.type.shape[0] % (32 // form.grouped.bits)))
    return (
        join_bytes(columns, form.grouped.bits)
        .flatten()
        .view(torch.int32)
        .view(len(columns), -1)
        .T.contiguous()
    )


def settings(
    modules: Mapping[str, WeightFormat | None], kv_scales: bool, has_experts: bool
) -> dict[str, Any]:
    """Returns the `quantization_config` for the linears `modules`, in which None stands for unquantized."""
    counts = Counter(form for name, form in modules.items() if form and not _EXPERT.search(name))
    forms = dict.fromkeys([*(form for form, _ in counts.most_common()), *filter(None, modules.values())])
    groups = {}
    for i, form in enumerate(forms):
        own = [name for name in modules if modules[name] == form]
        scheme = _scheme(form, has_experts=any(map(_EXPERT.search, own)))
        groups[f"group_{i}"] = {"targets": _patterns(own) if i else ["Linear"], **scheme}
    ignored = ["lm_head", *_patterns([name for name in modules if not modules[name] and "." in name])]
    if has_experts and not any(map(_EXPERT.search, modules)):
        ignored.append(r"re:.*\.experts\..*")  # They are saved joined, but vLLM takes them for linears.
    layouts = {group["format"] for group in groups.values()} or {"dense"}
    return {
        "quant_method": "compressed-tensors",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignored,
        "kv_cache_scheme": _FP8 | {"strategy": "tensor"} if kv_scales else None,
    }


def _patterns(modules: list[str]) -> list[str]:
    """Programs put their own prefixes before a module's name, so the patterns leave the first word out."""
    escaped = (re.escape(name.partition(".")[2]) for name in modules)
    return list(
        dict.fromkeys("re:.*" + re.sub(r"(?<=\.experts\\\.)\d+", r"\\d+", name) + "$" for name in escaped)
    )


def _scheme(form: WeightFormat, has_experts: bool) -> dict[str, Any]:
    weights: dict[str, Any]
    inputs: dict[str, Any] | None = None
    if form.storage in _INTEGERS:
        symmetric = bool(form.grouped.zero)
        weights = {
            "num_bits": form.grouped.bits,
            "type": "int",
            "symmetric": symmetric,
            "strategy": "channel",
        }
        weights |= {} if form.group == WHOLE_ROW else {"strategy": "group", "group_size": form.group}
        layout = "pack-quantized"
    elif form.group:
        strategy, scale = ("tensor_group", "float8_e4m3fn") if form.storage == "nvfp4" else ("group", "uint8")
        weights = _FP8 | {"num_bits": 4, "strategy": strategy, "group_size": form.group}
        weights["scale_dtype"], layout = f"torch.{scale}", f"{form.storage}-pack-quantized"
    else:
        weights, layout = _FP8 | {"strategy": form.scaling.replace("row", "channel")}, "float-quantized"
        weights |= {"block_structure": list(form.block)} if form.block else {}
        if form.activations == "static":
            inputs = _FP8 | {"strategy": "tensor"}
        elif form.activations == "dynamic":
            inputs = _FP8 | {"strategy": "token", "dynamic": True}
            if form.block and has_experts:  # vLLM's experts take no other inputs with block scales.
                inputs |= {"strategy": "group", "group_size": form.block[1]}
    return {"format": layout, "weights": weights, "input_activations": inputs}
