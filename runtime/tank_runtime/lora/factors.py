"""Matches the tensors of a PEFT or torchtune adapter to a model's linears."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..bundle.manifest import LoraOrder, LoraSite
from ..errors import SourceError
from . import ordering
from .files import MERGE_ELSEWHERE, adapter_files, read_settings, read_tensors
from .names import DOWN_STACK, GATE_UP_STACKS, TOWERS, Module
from .ordering import Matrix

_LOG = logging.getLogger(__name__)
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight", re.IGNORECASE)
#: Whenever it adapts the head, PEFT also saves a copy of the frozen one.
_FROZEN_HEAD = "lm_head.base_layer.weight"
#: An error tells what an unexpected tensor is from these pieces of its name.
_OTHER_TENSORS = {
    "magnitude": "a DoRA magnitude",
    "embed": "a change to the embedding",
    ".bias": "a trained bias",
}


class Factors(NamedTuple):
    """A matrix changes by `b @ a`. They are `[rank, inputs]` and `[outputs, rank]`, and `b` has the scale."""

    a: Matrix
    b: Matrix


#: The factors of each linear by expert. A linear that is not a stack of experts has only the expert 0.
Adapter = dict[str, dict[int, Factors]]


def read_adapter(adapter: str | os.PathLike[str], sites: Mapping[str, LoraSite], order: LoraOrder) -> Adapter:
    """Returns the factors of each linear that the adapter changes. A tensor that fits none is an error."""
    reader = _Reader(*adapter_files(adapter), sites, order)
    result: Adapter = {}
    for path, pair in reader.pairs().items():
        for name, expert, factors in reader.linears(path, pair):
            if result.setdefault(name, {}).setdefault(expert, factors) is not factors:
                raise SourceError(f"{reader.file} adapts {name} twice, once as {path}.")
    if not result:
        raise SourceError(
            f"{reader.file} holds no LoRA weights for the language model, so it would change nothing."
        )
    return result


class _Reader:
    def __init__(self, config: Path, file: Path, sites: Mapping[str, LoraSite], order: LoraOrder) -> None:
        self.settings, self.file, self.sites, self.order = read_settings(config), file, sites, order

    def pairs(self) -> dict[str, dict[str, Matrix]]:
        """Returns the tensors "A" and "B" of each module that text passes through, by its path."""
        pairs: dict[str, dict[str, Matrix]] = {}
        unused: list[str] = []
        for key, tensor in read_tensors(self.file).items():
            name = key.removeprefix("base_model.model.")
            match = _FACTOR.fullmatch(name)
            if tower := TOWERS.search(name):
                unused.append(tower[0])
            elif name == _FROZEN_HEAD:
                head = self.sites["output"]
                self._check_shape(key, tensor, (head.outputs, head.inputs), "this model")
            elif not match:
                what = next(
                    (what for piece, what in _OTHER_TENSORS.items() if piece in name), "a whole weight"
                )
                raise SourceError(
                    f"{self.file}: {key} is {what}, and tank adapts only linears. {MERGE_ELSEWHERE}"
                )
            elif Module.parse(match[1]).is_unused(self.sites):
                unused.append("k and v in layers that share a cache")
            elif pairs.setdefault(match[1], {}).setdefault(match[2].upper(), tensor) is not tensor:
                raise SourceError(f"{self.file} holds {key} twice, under two spellings.")
        if unused:
            _LOG.warning(
                "%s: tank leaves out the %d tensors of %s, because they have no effect on text.",
                *(self.file, len(unused), " and ".join(sorted(set(unused)))),
            )
        return pairs

    def linears(self, path: str, pair: Mapping[str, Matrix]) -> Iterator[tuple[str, int, Factors]]:
        """Yields each linear that the module at `path` changes, with the expert and its factors."""
        module = Module.parse(path)
        if module.holds_all_experts:
            yield from self._all_experts(path, module.block, pair)
            return
        named = [name for name, site in self.sites.items() if site.module == path]
        names, expert = named or module.linears(self.sites), 0 if named else module.expert or 0
        if not names or expert >= max(self.sites[names[0]].experts, 1):
            raise self._no_match(path)
        a, b = self._scaled(path, self.settings.pattern_key(path), pair, names, experts=1)
        if module.is_torchtune_q_or_k:
            if not self.order.torchtune_head_dim:
                raise SourceError(
                    f"{self.file} has torchtune's names, and tank does not know its order of q and k for "
                    "this model. Use the copy that torchtune saves in PEFT's format."
                )
            b = ordering.pairs_to_halves(b, self.order.torchtune_head_dim)
        if module.is_by_key_head:
            if not self.order.key_heads:
                raise self._no_match(path)
            b = ordering.sort_by_linear(b, [self.sites[name].outputs for name in names], self.order.key_heads)
        yield from self._split(names, expert, a, b)

    def _all_experts(
        self, path: str, block: str, pair: Mapping[str, Matrix]
    ) -> Iterator[tuple[str, int, Factors]]:
        """PEFT saves A as `[experts * rank, inputs]` and B as `[outputs, rank * experts]`."""
        if (down := self.sites.get(block + DOWN_STACK)) is None:
            raise self._no_match(path)
        if down.inputs == down.outputs and block + GATE_UP_STACKS[0] not in self.sites:
            raise SourceError(f"{self.file}: {path} could be for up or for down. {MERGE_ELSEWHERE}")
        is_down = "A" in pair and "B" in pair and pair["A"].shape[-1:] == (down.inputs,)
        is_down = is_down and pair["B"].shape[:1] == (down.outputs,)
        names = [block + name for name in ((DOWN_STACK,) if is_down else GATE_UP_STACKS)]
        names = [name for name in names if name in self.sites]  # Some experts have no gate.
        first = ".gate_up_proj" if len(names) > 1 else ".up_proj"
        parameter = path.removesuffix(".base_layer") + (".down_proj" if is_down else first)
        a, b = self._scaled(path, parameter, pair, names, down.experts)
        if self.order.gate_and_up_alternate and not is_down:
            b = ordering.gate_then_up(b)
        for expert, own_a in enumerate(np.split(a, down.experts)):
            yield from self._split(names, expert, own_a, b[:, expert :: down.experts])

    def _scaled(
        self, path: str, pattern_key: str, pair: Mapping[str, Matrix], names: list[str], experts: int
    ) -> tuple[Matrix, Matrix]:
        """Checks a module's tensors, and returns A, and B with the scale."""
        rank, inputs = self.settings.rank(pattern_key), self.sites[names[0]].inputs
        outputs = sum(self.sites[name].outputs for name in names)
        for side, shape in (("A", (experts * rank, inputs)), ("B", (outputs, experts * rank))):
            if side not in pair:
                raise SourceError(f"{self.file} lacks lora_{side} of {path}. Save the adapter again.")
            self._check_shape(f"{path}.lora_{side}", pair[side], shape, f"rank {rank} on this model")
        a, b = pair["A"], pair["B"] * np.float32(self.settings.scale(pattern_key))
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise SourceError(f"{self.file}: {path} holds NaN or infinity, so the adapter is damaged.")
        return a, b

    def _split(
        self, names: list[str], expert: int, a: Matrix, b: Matrix
    ) -> Iterator[tuple[str, int, Factors]]:
        """The linears of a fused module share A, and each has its own rows of B."""
        ends = np.cumsum([self.sites[name].outputs for name in names])
        for name, rows in zip(names, np.split(b, ends[:-1]), strict=True):
            yield name, expert, Factors(*ordering.tile_value_heads(name, a, rows, self.order))

    def _no_match(self, path: str) -> SourceError:
        return SourceError(
            f"{self.file}: {path} matches no linear of this model. Check the adapter's base model. If that "
            "is right and an earlier release built the bundle, build it again."
        )

    def _check_shape(self, name: str, tensor: Matrix, shape: tuple[int, int], reason: str) -> None:
        if tensor.shape != shape:
            raise SourceError(
                f"{self.file}: {name} has the shape {list(tensor.shape)}, but {reason} calls for "
                f"{list(shape)}. Check the adapter's base model and its config."
            )
