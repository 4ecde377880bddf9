"""What a layer may ask of the model that runs it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from .. import ops
from ..formats import WeightFormat
from ..tensor_names import CODES, SCALE, WEIGHT
from ..tensors import LazyTensor
from .base import Step
from .layout import Layout

#: An observer is called after each op with its site (such as "blk.3.ffn_down"), the op, operands and result.
Observer = Callable[[str, ops.Op, dict[str, Any], Any], None]


@dataclass(frozen=True)
class Numerics:
    """The choices of types and sizes that a checkpoint leaves open."""

    #: Activations have this type between ops.
    dtype: str = "f32"
    kv_dtype: str = "f32"
    page_size: int = 32
    #: A CPU multiplies integers faster, so the input of a grouped matrix may be rounded to int8.
    int8_inputs: bool = False


@dataclass(eq=False)
class ModelContext:
    """A model's weights, and the way to call its ops. `Transformer` adds the forward pass."""

    tensors: Mapping[str, LazyTensor]
    formats: Mapping[str, WeightFormat]
    #: This gives a tensor by its name. While a program is traced, the tensor holds no values.
    parameter: Callable[[str], Tensor]
    numerics: Numerics
    layout: Layout
    #: Each linear has its first column in the adapters tensor, its inputs, outputs and experts.
    lora_sites: Mapping[str, tuple[int, int, int, int]]
    #: Matrices with equal values here scale and reorder their input alike, so one op can do that for all.
    input_transforms: Mapping[str, object]
    observer: Observer | None

    def with_parameters(self, parameter: Callable[[str], Any]) -> Self:
        """Returns the same model on other tensors, such as the placeholders of a trace."""
        model = copy.copy(self)
        model.parameter = parameter
        return model

    def dtype_of(self, name: str) -> str:
        return self.tensors[name].type.dtype

    def weight_format(self, name: str) -> WeightFormat:
        return self.formats.get(name) or WeightFormat(self.dtype_of(name + WEIGHT))

    def input_format(self, name: str) -> WeightFormat:
        """Returns a matrix's format, with the rounding that `numerics` gives its input."""
        form = self.weight_format(name)
        rounds = self.numerics.int8_inputs and "int8" in form.stored.activations
        return replace(form, activations="int8") if rounds else form

    def matrix(self, name: str) -> dict[str, Tensor]:
        """Returns a matrix as the operands of an op: its weights or codes, and its scales if it has any."""
        if name not in self.formats:
            return {"weight": self.parameter(name + WEIGHT)}
        return {"weight": self.parameter(name + CODES), "scale": self.parameter(name + SCALE)}

    def apply(self, site: str, op: ops.Op, **operands: Any) -> Any:
        """Calls `op`, and shows the call to the observer under the name `site`."""
        result = op(**operands)
        if self.observer:
            self.observer(site, op, operands, result)
        return result

    def apply_with_state(self, site: str, op: ops.Op, step: Step, owner: int, **operands: Any) -> Tensor:
        """Calls an op that reads the step's pages and updates the state of the block `owner`."""
        tensor, _, layer = self.layout.places[owner]
        operands |= {"rows": step.rows, "pages": step.pages, "decode_rows": step.decode_rows}
        out, step.pools[tensor] = self.apply(site, op, cache=step.pools[tensor], layer=layer, **operands)
        return out
