"""Finds the modules of a checkpoint that hold integer or 4-bit codes, and makes each one `Packed` weight."""

from __future__ import annotations

import logging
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
_INPUT_TENSORS = ("input_scale", "input_zero_point", "input_global_scale")


class Packing(ABC):
    """One way of storing a matrix that a checkpoint's settings allow. Subclasses are frozen dataclasses."""

    #: The tensor of codes has this many dimensions.
    rank = 2

    @property
    @abstractmethod
    def codes(self) -> tuple[str, str]:
        """The name and the dtype of the tensor of codes."""

    @abstractmethod
    def shape(self, rows: int, columns: int, *more: int) -> tuple[int, int]:
        """Returns the shape of the matrix, given the shape of its codes."""

    @abstractmethod
    def expected(self, module: Module, outputs: int, inputs: int) -> Expected:
        """Lists the other tensors that it reads. `module` tells which of the optional ones are there."""

    @abstractmethod
    def read(self, module: Module, shape: tuple[int, int], where: str) -> Packed: ...


def take_packed(found: dict[str, LazyTensor], packings: Sequence[Packing], where: str) -> None:
    """Replaces packed modules in `found`. A tensor that no packing reads stays for the caller to report."""
    modules: dict[str, Module] = {}
    for name, tensor in found.items():
        modules.setdefault(name.rpartition(".")[0], {})[name.rpartition(".")[2]] = tensor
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
    if packings and not any(isinstance(tensor, Packed) for tensor in found.values()):
        codes, dtype = packings[0].codes
        raise SourceError(f"{where}: the config calls for {codes} tensors in {dtype}, and there are none.")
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
    fitting, problems = {}, []
    for packing in packings:
        shape = packing.shape(*module[packing.codes[0]].type.shape)
        expected = packing.expected(module, *shape)
        if problem := _mismatch(module, expected):
            problems.append(problem)
        elif not min(shape) or shape[1] % CHUNK:
            raise SourceError(
                f"{where} is {list(shape)}. Packed rows must hold a multiple of {CHUNK} inputs."
            )
        else:
            matrix = packing.read(module, shape, where)
            fitting[shape, matrix.form] = matrix, list({packing.codes[0], *expected})
    if not fitting:
        raise SourceError(f"{where}.{problems[0]}. Check that the config belongs to the weights.")
    if len(fitting) > 1:
        raise SourceError(f"{where} fits several of the config's schemes, so its layout is ambiguous.")
    return fitting.popitem()[1]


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
    """Splits each row's words into their bit fields, from the low bits up."""
    return split_bytes(words.contiguous().flatten().view(torch.uint8), bits).view(len(words), -1)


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
