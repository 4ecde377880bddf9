"""Finds the modules of a checkpoint that hold integer or 4-bit codes, and makes each one `Packed` weight."""

from __future__ import annotations

import collections
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tank_runtime.errors import SourceError

from ...formats import WeightFormat
from ...formats.grouped import CHUNK, WHOLE_ROW, split_bytes
from ...model.checkpoint import Expected
from ...tensor_names import BIAS, WEIGHT
from ...tensors import LazyTensor
from ..packed import Packed

_LOG = logging.getLogger(__name__)
#: A module's tensors are keyed by the suffix of their names.
Module = dict[str, LazyTensor]
#: bitsandbytes names its tensors as parts of `weight`.
_PARTS = re.compile(r"(.*?)\.(weight\..+|[^.]+)", re.DOTALL)
_INPUT_TENSORS = ("input_scale", "input_zero_point", "input_global_scale")


class Packing(ABC):
    """One way of storing a matrix that a checkpoint's settings allow. Subclasses are frozen dataclasses."""

    #: The tensor of codes has this many dimensions.
    rank = 2

    @property
    @abstractmethod
    def codes(self) -> tuple[str, str]:
        """The name and the dtype of the tensor of codes."""

    @property
    def generality(self) -> int:
        """Of the packings that fit a module and read the same tensors, the most general one is used."""
        return 0

    @abstractmethod
    def shape(self, module: Module, where: str) -> tuple[int, int]:
        """Returns the shape of the matrix, if the module has this packing."""

    @abstractmethod
    def expected(self, module: Module, outputs: int, inputs: int, where: str) -> Expected:
        """Lists the other tensors that it reads. `module` tells which of the optional ones are there."""

    def problem(self, module: Module, shape: tuple[int, int]) -> str | None:
        """Says why a module that has the expected tensors is not of this packing, if it is not."""
        return None

    @abstractmethod
    def read(self, module: Module, shape: tuple[int, int], where: str) -> Packed: ...


def take_packed(found: dict[str, LazyTensor], packings: Sequence[Packing], where: str) -> None:
    """Replaces packed modules in `found`. A tensor that no packing reads stays for the caller to report."""
    modules: dict[str, Module] = {}
    for name, tensor in found.items():
        if match := _PARTS.fullmatch(name):
            modules.setdefault(match[1], {})[match[2]] = tensor
    unused = 0
    for name, module in modules.items():
        kinds = {(key, t.type.dtype, len(t.type.shape)) for key, t in module.items()}
        if marked := [packing for packing in packings if (*packing.codes, packing.rank) in kinds]:
            matrix, used = _read(module, marked, f"{where}: {name}")
            for key in used:
                del found[f"{name}.{key}"]
            unused += sum(found.pop(f"{name}.{key}", None) is not None for key in _INPUT_TENSORS)
            if found.setdefault(name + WEIGHT, matrix) is not matrix:
                raise SourceError(f"{where}: {name} has both packed and plain weights.")
    if unused:
        _LOG.warning(
            "%s: tank rounds activations more finely, and leaves out %d input scales.", where, unused
        )


def drop_empty_biases(found: dict[str, LazyTensor], wanted: Collection[str]) -> None:
    """AutoGPTQ gave every packed linear a bias, which is zero where the model has none."""
    for name in [name for name in found if name.endswith(BIAS) and name not in wanted]:
        if isinstance(found.get(name.removesuffix(BIAS) + WEIGHT), Packed) and not found[name].load().any():
            del found[name]


def _read(module: Module, packings: Sequence[Packing], where: str) -> tuple[Packed, list[str]]:
    fitting, problems = collections.defaultdict(list), []
    for packing in packings:
        shape = packing.shape(module, where)
        expected = packing.expected(module, *shape, where)
        if problem := _mismatch(module, expected) or packing.problem(module, shape):
            problems.append(problem)
        elif min(shape) < 1 or shape[1] % CHUNK:
            raise SourceError(
                f"{where} is {list(shape)}. Packed rows must hold a multiple of {CHUNK} inputs."
            )
        else:
            used = list({packing.codes[0], *expected})
            fitting[len(used), packing.generality].append((packing, shape, used))
    if not fitting:
        raise SourceError(f"{where}.{problems[0]}. Check that the config belongs to the weights.")
    best = [(packing.read(module, shape, where), used) for packing, shape, used in fitting[max(fitting)]]
    if len({(matrix.type, matrix.form) for matrix, _ in best}) > 1:
        raise SourceError(f"{where} fits several of the config's schemes, so its layout is ambiguous.")
    return best[0]


def _mismatch(module: Module, expected: Expected) -> str | None:
    for key, (shape, dtypes) in expected.items():
        if key not in module:
            return f"{key} is missing"
        if squeezed((kind := module[key].type).shape) != squeezed(shape) or kind.dtype not in dtypes:
            return f"{key} is {kind}, but the config calls for {list(shape)} in {' or '.join(dtypes)}"
    return None


def squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def fields_of(words: Tensor, bits: int) -> Tensor:
    """Splits each row's words into their bit fields, from the low bits up. A field may span two words."""
    raw = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if 8 % bits == 0:
        return split_bytes(raw, bits)
    starts = torch.arange(0, 8 * raw.shape[1] - bits + 1, bits)
    low, high = (raw.index_select(1, (at // 8)).short() for at in (starts, starts + bits - 1))
    return ((low | high << 8) >> (starts % 8).short() & 2**bits - 1).to(torch.uint8)


def whole_matrix(
    shape: tuple[int, int],
    storage: str,
    group: int,
    codes: Callable[[], Tensor],
    factors: Callable[[], dict[str, Tensor]],
    where: str,
    group_ids: LazyTensor | None = None,
) -> Packed:
    """One value of a factor may stand for all rows. `group_ids` gives the group of each input."""
    order = _order(group_ids.load().flatten(), group, where) if group_ids else None
    form = WeightFormat.in_groups(storage, group if group < shape[1] else WHOLE_ROW, order is not None)
    if form.grouped.group:
        form = replace(form, group=group)
    matrix = Packed.of(
        shape,
        form,
        lambda span: codes()[span] if order is None else codes()[span].index_select(1, order),
        lambda span: {role: values.expand(shape[0], -1)[span] for role, values in factors().items()},
        where,
    )
    return replace(matrix, order=order)


def _order(group_ids: Tensor, group: int, where: str) -> Tensor | None:
    """Returns the inputs sorted by their group, or None if they are in that order already."""
    plain = torch.arange(len(group_ids), dtype=torch.int32) // group
    # Some writers fill it with -1 when they have no use for it.
    if group_ids.equal(plain) or (group_ids == -1).all():
        return None
    ids, order = group_ids.sort(stable=True)
    if not ids.equal(plain):
        raise SourceError(f"{where}: its g_idx does not give each group the config's number of inputs.")
    return order.int()
