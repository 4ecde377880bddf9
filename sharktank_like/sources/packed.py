"""A matrix of grouped codes in another tool's layout, on its way into ours. No code or factor changes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tank_runtime.errors import SourceError

from ..formats import WeightFormat
from ..formats.grouped import TILE
from ..tensor_names import CODES, ORDER, SCALE, WEIGHT
from ..tensors import DTYPES, LazyTensor, TensorType


@dataclass(frozen=True)
class Packed(LazyTensor):
    """Stands for a packed matrix while a source's tensors are renamed. `load` gives a byte for each code."""

    form: WeightFormat
    #: These functions return the codes of some rows, and those rows' factors by their role.
    codes: Callable[[slice], Tensor]
    factors: Callable[[slice], dict[str, Tensor]]
    #: Error messages name the file and the tensor with this.
    where: str
    #: At most this many rows are read at a time. It is a multiple of `TILE`, or 0 for all rows.
    step: int = 0
    #: In a `reordered` format, this gives the input that each column multiplies.
    order: Tensor | None = None

    @staticmethod
    def of(
        shape: tuple[int, ...],
        form: WeightFormat,
        codes: Callable[[slice], Tensor],
        factors: Callable[[slice], dict[str, Tensor]],
        where: str,
    ) -> Packed:
        kind = TensorType(shape, form.storage)
        return Packed(kind, lambda: codes(slice(0, shape[0])), form, codes, factors, where)

    @staticmethod
    def stacked(members: Sequence[Packed]) -> Packed:
        """Stacks matrices of one shape, one below the other. Each keeps its own order of columns."""
        (rows, inputs), form = members[0].type.shape, replace(members[0].form, reordered=False)
        if odd := next((each for each in members if replace(each.form, reordered=False) != form), None):
            raise SourceError(f"{odd.where} is {odd.form.in_words()}, unlike the first expert.")
        orders = [torch.arange(inputs).int() if each.order is None else each.order for each in members]
        form = replace(form, reordered=any(each.form.reordered for each in members))
        result = Packed.of(
            (len(members) * rows, inputs),
            form,
            lambda span: members[span.start // rows].codes(slice(0, rows)),
            lambda span: members[span.start // rows]._finite(slice(0, rows)),
            members[0].where,
        )
        return replace(result, step=rows, order=torch.cat(orders) if form.reordered else None)

    def rows(self, start: int, count: int) -> Packed:
        def moved(span: slice) -> slice:
            return slice(start + span.start, start + span.stop)

        return self._with(count, lambda s: self.codes(moved(s)), lambda s: self.factors(moved(s)))

    def shuffled(self, shuffle: Callable[[Tensor], Tensor]) -> Packed:
        """Returns the matrix with its rows reordered as `shuffle` reorders a tensor's."""
        whole = slice(0, self.type.shape[0])
        result = self._with(
            whole.stop,
            lambda span: shuffle(self.codes(whole))[span],
            lambda span: {role: shuffle(values)[span] for role, values in self.factors(whole).items()},
        )
        return replace(result, step=0)

    def tensors(self) -> dict[str, LazyTensor]:
        """Returns the tensors of tank's layout, keyed by the suffix of their names."""
        form, shape = self.form, self.type.shape
        parts = {
            CODES: (form.codes_type(*shape), lambda span: form.grouped.pack(self.codes(span))),
            SCALE: (form.scale_type(*shape), lambda span: form.grouped.pack_factors(self._finite(span))),
        }
        tensors = {key: LazyTensor(p[0], functools.partial(self._gather, *p)) for key, p in parts.items()}
        if self.order is not None:
            tensors[ORDER] = LazyTensor(TensorType.of(self.order), self.order.clone)
        return tensors

    def _with(
        self, rows: int, codes: Callable[[slice], Tensor], factors: Callable[[slice], dict[str, Tensor]]
    ) -> Packed:
        result = Packed.of((rows, self.type.shape[1]), self.form, codes, factors, self.where)
        return replace(result, step=self.step, order=self.order)

    def _gather(self, kind: TensorType, tiles: Callable[[slice], Tensor]) -> Tensor:
        result, rows = torch.empty(kind.shape, dtype=DTYPES[kind.dtype]), self.type.shape[0]
        for start in range(0, rows, self.step or rows):
            part = tiles(slice(start, min(start + (self.step or rows), rows)))
            result[start // TILE : start // TILE + len(part)] = part
        return result

    def _finite(self, span: slice) -> dict[str, Tensor]:
        factors = self.factors(span)
        for role, dtype, _ in self.form.grouped.factors:
            if not (factors[role] < 255 if dtype == "e8m0" else factors[role].float().isfinite()).all():
                raise SourceError(f"{self.where} is damaged: its scales hold NaN or infinity.")
        return factors


def lay_out(tensors: Mapping[str, LazyTensor]) -> tuple[dict[str, LazyTensor], dict[str, WeightFormat]]:
    """Replaces each `Packed` weight by its codes and scales. Also returns the formats of those matrices."""
    laid_out: dict[str, LazyTensor] = {}
    formats = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Packed):
            matrix = name.removesuffix(WEIGHT)
            laid_out |= {matrix + suffix: part for suffix, part in tensor.tensors().items()}
            formats[matrix] = tensor.form
        else:
            laid_out[name] = tensor
    return laid_out, formats
