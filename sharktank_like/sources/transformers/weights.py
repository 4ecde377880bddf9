"""Finds the weights of a traced model in its checkpoint, without loading them."""

from __future__ import annotations

import copy
import functools
import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ...families import Family
from ...families.tensor_names import Tensors
from ...layers.traced import ChosenExperts
from ...model.traced import TracedConfig
from ...tensor_names import BIAS, WEIGHT
from ...tensors import LazyTensor, TensorType
from ..packed import Packed
from .modeling import head_path, path_of
from .naming import Origin
from .recording import stored_tensors
from .sections import Traced

_LOG = logging.getLogger(__name__)
_ONE_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)\.(\w+)")
#: Early checkpoints saved these buffers, and transformers drops them too.
_OLD_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


@dataclass(frozen=True)
class TracedFamily(Family):
    """The family of one traced model. Its `modules` are not patterns, but name each tensor."""

    traced: Any = field(default=None, repr=False)

    def source_name(self, name: str) -> str:
        return self.modules[name]


def family_of(traced: Traced) -> TracedFamily:
    names = {name: _source_name(origin) for name, origin in traced.origins.items()}
    # A tied head may still be saved, under its own name.
    names["output.weight"] = head_path(traced.model) + WEIGHT
    names["token_embd.weight"] = path_of(traced.model, traced.model.get_input_embeddings()) + WEIGHT
    # The scales of the cache are found beside this name.
    names |= {
        f"blk.{block}.attn_k{WEIGHT}": f"{path}.k_proj{WEIGHT}" for block, path in traced.attention.items()
    }
    for experts in traced.config.network.each(ChosenExperts):
        for stack, role in zip(reversed(experts.stacks), ("down", "up", "gate"), strict=False):
            module = f"{_stacks_at(traced.experts[experts.layer])}.{role}_proj"
            names |= {stack.name + suffix: module + suffix for suffix in (WEIGHT, BIAS)}
    return TracedFamily(
        type(traced.model).__name__,
        TracedConfig,
        lambda fields: traced.config,
        names,
        lambda config, tensors: _laid_out(traced, names, tensors),
        separate=lambda config, tensors: under_module_names(traced, tensors),
        traced=traced,
    )


def _source_name(origin: Origin) -> str:
    """A quantized matrix is a module with scales beside its weight, so every matrix is named like one."""
    return origin.name.removesuffix(WEIGHT) + WEIGHT if origin.is_matrix else origin.name


def _stacks_at(path: str) -> str:
    return path if path.endswith(".experts") else f"{path}.experts"


def under_module_names(traced: Traced, found: Tensors) -> Tensors:
    """Renames and converts as transformers does when it loads, but leaves each expert a module of its own."""
    model, stored = traced.model, stored_tensors(traced.model)
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}

    def renamed(name: str) -> tuple[str, str | None]:
        new, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, stored)
        return (name, None) if new not in stored and name in stored else (new, pattern)

    result: Tensors = {}
    pending: dict[str, list[tuple[str, str, LazyTensor]]] = {}
    for name in sorted(found, key=loading.dot_natural_key):
        module, _, suffix = name.rpartition(".")
        (new, pattern), (beside, weight_pattern) = renamed(name), renamed(module + WEIGHT)
        holder, _, joined = beside.rpartition(".")
        if weight_pattern and holder in traced.experts.values() and (expert := _ONE_EXPERT.fullmatch(name)):
            roles = joined.removesuffix("_proj").split("_")
            role = roles[by_pattern[weight_pattern].source_patterns.index(weight_pattern) % len(roles)]
            new = f"{_stacks_at(holder)}.{expert[2]}.{role}_proj.{suffix}"
        elif pattern and new in stored:
            pending.setdefault(new, []).append((name, pattern, found[name]))
            continue
        elif new not in stored and beside in stored and not weight_pattern:
            new = f"{beside.removesuffix(WEIGHT)}.{suffix}"
        # If the new name is taken, the tensor keeps its old one, so that it is reported as unused.
        result[name if new in result else new] = found[name]
    for first, members in pending.items():
        rule = by_pattern[members[0][1]]
        for name in (first.replace(rule.target_patterns[0], target) for target in rule.target_patterns):
            if name in stored:
                kind = TensorType(tuple(stored[name].shape), members[0][2].type.dtype)
                result[name] = LazyTensor(
                    kind, functools.partial(_converted, model, rule, first, members, name)
                )
    return result


def _converted(
    model: Any, rule: Any, first: str, members: list[tuple[str, str, LazyTensor]], name: str
) -> Tensor:
    rule = copy.deepcopy(rule)
    for source, pattern, tensor in members:
        rule.add_tensor(first, source, pattern, tensor.load)
    made = rule.convert(first, model=model, config=model.config)[name]
    return (made[0] if isinstance(made, list) else made).contiguous()


def _laid_out(traced: Traced, names: dict[str, str], found: Tensors) -> Tensors:
    """Gives each tensor the shape that tank stores it in, and drops those that the text never reaches."""
    stored, result = stored_tensors(traced.model), dict(found)
    aliases: dict[int, list[str]] = {}
    for name, tensor in stored.items():
        aliases.setdefault(id(tensor), []).append(name)
    saved = traced.model.state_dict().keys()
    for name, tensor in stored.items():
        unsaved = name not in saved or _matches(name, traced.model._keys_to_ignore_on_load_missing)
        if unsaved and not tensor.is_meta and name not in found:
            result[name] = LazyTensor(TensorType.of(tensor), tensor.clone)
    used = {names["output.weight"]}
    for own, origin in traced.origins.items():
        candidates = [names[own], origin.name, *aliases[id(stored[origin.name])]]
        if own != "output.weight" or not traced.config.tied_embeddings:
            given = found | {
                name: result[name] for name in candidates if name in result and name not in found
            }
            if present := next((given[name] for name in candidates if name in given), None):
                result[names[own]] = _reshaped(present, origin, tuple(stored[origin.name].shape))
            used.add(names[own])
    used.update(name for own, name in names.items() if own.rpartition(".")[0] in traced.config.stacks)
    for path in traced.experts.values():
        _split_experts(traced.model.get_submodule(path), path, result)

    ignored = [*_OLD_BUFFERS, *(traced.model._keys_to_ignore_on_load_unexpected or ())]
    weighty = {name.removesuffix(WEIGHT) for name in stored} - {name.removesuffix(WEIGHT) for name in used}
    unused = [
        name for name in result if name not in used and (name in stored or name.rpartition(".")[0] in weighty)
    ]
    reached = {id(stored[origin.name]) for origin in traced.origins.values()}
    if dropped := [name for name in unused if id(stored.get(name)) not in reached]:
        _LOG.warning(
            "tank leaves out %d tensors that text does not reach, such as %s.", len(dropped), dropped[0]
        )
    kept = result.keys() - unused
    return {
        name: result[name]
        for name in result
        if name in kept and (name in used or not _matches(name, ignored))
    }


def _matches(name: str, patterns: Any) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def _reshaped(tensor: LazyTensor, origin: Origin, shape: tuple[int, ...]) -> LazyTensor:
    """One of another shape is left as it is, for the check of all tensors to report."""
    if isinstance(tensor, Packed) or tensor.type.shape != shape:
        return tensor
    if origin.transposed:
        return _derived(tensor, shape[::-1], lambda matrix: matrix.T)
    return (
        tensor
        if origin.is_matrix or len(shape) == 1
        else _derived(tensor, (math.prod(shape),), torch.flatten)
    )


def _derived(tensor: LazyTensor, shape: tuple[int, ...], change: Callable[[Tensor], Tensor]) -> LazyTensor:
    return LazyTensor(
        TensorType(shape, tensor.type.dtype), lambda: change(tensor.load()).reshape(shape).contiguous()
    )


def _split_experts(module: Any, path: str, found: Tensors) -> None:
    """Turns the tensors that hold all experts into tank's stacks."""
    for name, parameter in module.named_parameters(recurse=False):
        if not (tensor := found.get(f"{path}.{name}")) or tensor.type.shape != tuple(parameter.shape):
            continue
        del found[f"{path}.{name}"]
        roles = name.partition("_proj")[0].split("_")
        for index, role in enumerate(roles):
            take = functools.partial(_part_of_experts, module, index, len(roles))
            suffix = BIAS if name.endswith("_bias") else WEIGHT
            found[f"{_stacks_at(path)}.{role}_proj{suffix}"] = _derived(
                tensor, tuple(take(parameter).shape), take
            )


def _part_of_experts(module: Any, index: int, parts: int, joined: Tensor) -> Tensor:
    joined = joined.mT if module.is_transposed and joined.ndim == 3 else joined
    return (joined.chunk(parts, 1)[index] if module.is_concatenated else joined[:, index::parts]).flatten(
        0, 1
    )


def joined_experts(module: Any, stacks: list[LazyTensor]) -> Tensor:
    """Makes one of the module's tensors from tank's stacks, as `_part_of_experts` takes it apart."""
    parts = [stack.load().unflatten(0, (len(module.down_proj), -1)) for stack in stacks]
    joined = torch.cat(parts, 1) if module.is_concatenated else torch.stack(parts, 2).flatten(1, 2)
    return joined.mT if module.is_transposed and joined.ndim == 3 else joined
