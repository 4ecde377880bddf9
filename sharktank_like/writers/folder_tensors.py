"""A checkpoint's tensors under the names, and in the modules, of a Hugging Face folder."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from ..families import Family
from ..families.tensor_names import Tensors, renamed
from ..formats import WeightFormat
from ..model.checkpoint import Checkpoint
from ..tensor_names import KV_SCALE, WEIGHT
from ..tensors import LazyTensor, TensorType
from . import compressed_tensors

#: While a family joins and splits modules, each linear has an empty tensor with this and its format's number
#: as a suffix. So the formats of the resulting modules are known, and unlike ones cannot be joined.
_FORMAT = "format_"
_STACK = re.compile(r"(.+\.experts)(\.\w+\.\w+)")
#: A module is made of at most this many of our tensors: the codes and scales of q, k and v.
_CACHED = 6


def folder_tensors(checkpoint: Checkpoint, family: Family) -> tuple[Tensors, dict[str, Any] | None]:
    """Returns the tensors in the order of the layers, and the `quantization_config` if there is one."""
    config, forms = checkpoint.config, [None, *dict.fromkeys(checkpoint.formats.values())]
    # The pieces of a tensor are asked for one after another, and must not each compute all of it.
    load = functools.lru_cache(_CACHED)(lambda tensor: tensor.load())

    def cached(tensors: Tensors) -> Tensors:
        return {name: LazyTensor(t.type, functools.partial(load, t)) for name, t in tensors.items()}

    source, tensors = checkpoint.with_tensors(cached(checkpoint.tensors)), Tensors()
    for name, shape in config.tensor_shapes().items():
        matrix, theirs = name.removesuffix(WEIGHT), family.source_name(name)
        module, form = theirs.rpartition(".")[0], checkpoint.formats.get(matrix)
        if form:
            own = cached(compressed_tensors.by_rows(source, matrix))
            tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in own.items()}
        else:
            tensors[theirs] = (source if name.rpartition(".")[0] in config.stacks else checkpoint).tensors[
                name
            ]
        if len(shape) == 2 and matrix not in config.embedding_tables:
            empty = torch.empty(shape[0], 0)
            tensors[f"{module}.{_FORMAT}{forms.index(form)}"] = LazyTensor(TensorType.of(empty), empty.clone)
    tensors = _apart(family.folder.restore(config, tensors), max(config.stacks.values(), default=0))
    modules = _finish(tensors, forms)
    tensors = renamed(tensors | _kv_scales(checkpoint, family), family.folder.spellings)
    ordered = {name: tensors[name] for name in sorted(tensors, key=_layer_of)}
    if "mxfp4" in {form.storage for form in forms if form} and not any(modules.values()):
        # The family has put its experts in gpt-oss's own layout.
        wide = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return ordered, {"quant_method": "mxfp4", "modules_to_not_convert": wide}
    if checkpoint.formats or checkpoint.has_kv_scales:
        return ordered, compressed_tensors.settings(modules, checkpoint.has_kv_scales, bool(config.stacks))
    return ordered, None


def _apart(tensors: Tensors, experts: int) -> Tensors:
    """Gives each expert of a stack its own modules."""
    result: Tensors = {}
    for name, tensor in tensors.items():
        if match := _STACK.fullmatch(name):
            rows = tensor.type.shape[0] // experts
            result |= {f"{match[1]}.{i}{match[2]}": tensor.rows(i * rows, rows) for i in range(experts)}
        else:
            result[name] = tensor
    return result


def _finish(tensors: Tensors, forms: list[WeightFormat | None]) -> dict[str, WeightFormat | None]:
    """Brings the quantized modules among `tensors` into their saved shapes. Returns each linear's format."""
    by_module: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        by_module.setdefault(name.rpartition(".")[0], {})[name.rpartition(".")[2]] = tensor
    found = {}
    for module, own in by_module.items():
        if mark := next((suffix for suffix in own if suffix.startswith(_FORMAT)), None):
            del tensors[f"{module}.{mark}"], own[mark]
            found[module] = form = forms[int(mark.removeprefix(_FORMAT))]
            finished = compressed_tensors.finish(module, own, form) if form else {}
            tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in finished.items()}
    return found


def _kv_scales(checkpoint: Checkpoint, family: Family) -> Tensors:
    def one(scales: LazyTensor, index: int) -> torch.Tensor:
        return scales.load().repeat(2)[index, None].clone()

    found = {}
    for layer in checkpoint.config.network.cached_layers if checkpoint.has_kv_scales else ():
        attention = family.source_name(f"blk.{layer}.attn_k{WEIGHT}").rsplit(".", 2)[0]
        for index, part in enumerate("kv"):
            load = functools.partial(one, checkpoint.tensors[f"blk.{layer}{KV_SCALE}"], index)
            found[f"{attention}.{part}_scale"] = LazyTensor(TensorType((1,), "f32"), load)
    return found


def _layer_of(name: str) -> int:
    """Calibration runs the layers once, in order."""
    return int(match[1]) if (match := re.search(r"\.(\d+)\.", name)) else -1
