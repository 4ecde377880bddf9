"""A model's shape, tensors and text files under our own names, whatever file they came from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from .config import CODES, INPUT_SCALE, SCALE, WEIGHT, ModelConfig
from .formats import WeightFormat
from .tensors import FP8, TensorType


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose type is known at once, and whose values are read or computed on each `load()`."""

    type: TensorType
    load: Callable[[], Tensor]


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    tensors: dict[str, LazyTensor]
    #: How the blocks' fp8 linears round their input if they have no input scale: "wide", "dynamic", "pow2".
    activations: str = "wide"
    #: The rows and columns that one scale covers, for weights scaled by block.
    block: tuple[int, int] | None = None
    #: The tokenizer's files by name: tokenizer.json, tokenizer_config.json, chat_template.jinja.
    assets: dict[str, bytes] = field(default_factory=dict)
    #: False for a preset, whose tensors have types but cannot be loaded.
    has_weights: bool = True

    def weight_format(self, name: str) -> WeightFormat:
        """The format of the matrix `name`, as its tensors show it."""
        if name + WEIGHT in self.tensors:
            return WeightFormat(self.tensors[name + WEIGHT].type.dtype)
        codes, scale = self.tensors[name + CODES].type, self.tensors[name + SCALE].type
        if codes.dtype not in FP8:
            return WeightFormat("fp6", "row")
        if name + INPUT_SCALE in self.tensors:
            activations = "static"
        else:
            activations = self.activations if name.startswith("blk.") else "wide"
        if scale.shape in ((), (codes.shape[0], 1)):
            return WeightFormat(codes.dtype, "row" if scale.shape else "tensor", None, activations)
        return WeightFormat(codes.dtype, "block", self.block, activations)
