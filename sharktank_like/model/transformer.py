"""A checkpoint's layers as ops over a ragged batch. It runs eagerly, and the export traces it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..formats import WeightFormat
from ..layers import Experts, Projection, Step
from ..ops.batching import ROW_FIELDS
from ..tensors import DTYPES
from .checkpoint import Checkpoint
from .config import CODES, SCALE, WEIGHT

#: Called after each op with its site (such as "blk.3.ffn_down"), the op, its operands and its result.
Observer = Callable[[str, ops.Op, dict[str, Any], Any], None]


@dataclass(frozen=True)
class Numerics:
    """The choices that a checkpoint leaves open."""

    #: Of the activations between ops.
    dtype: str = "f32"
    kv_dtype: str = "f32"
    page_size: int = 32
    #: Whether matrices in groups get their input rounded to int8, for a CPU's integer products.
    int8_inputs: bool = False


class Transformer:
    """A checkpoint as a model.

    `parameter` gives a tensor by name. By default each is loaded on first use and kept; pass another
    function to stream them, to place them on a device or to trace.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        numerics: Numerics = Numerics(),
        parameter: Callable[[str], Tensor] | None = None,
        observer: Observer | None = None,
    ) -> None:
        self.checkpoint, self.config, self.numerics = checkpoint, checkpoint.config, numerics
        self.parameter = parameter or functools.cache(lambda name: checkpoint.tensors[name].load())
        self.observer, self.network, self.layout = observer, self.config.network, self.config.network.layout
        projections = list(self.network.each(Projection))
        #: For each projection, the runs of its matrices that can share an op.
        self.sharing = {each.name: each.sharing(checkpoint) for each in projections}
        #: For each layer of experts, whether one kernel can take its gate and up.
        self.joint = {each.layer: each.is_joint(checkpoint) for each in self.network.each(Experts)}
        #: For each linear: its first column in the adapters tensor, its inputs and its outputs.
        self.lora_sites: dict[str, tuple[int, int, int]] = {}
        self.lora_width = 0
        for projection in projections:
            for matrix in projection.matrices:
                self.lora_sites[matrix.name] = (self.lora_width, projection.inputs, matrix.outputs)
                self.lora_width += projection.inputs + matrix.outputs

    @property
    def page_elements(self) -> tuple[int, ...]:
        """Of each tensor of the cache."""
        return self.layout.page_elements(self.numerics.page_size)

    @property
    def pool_dtypes(self) -> tuple[str, ...]:
        return self.numerics.kv_dtype, *["f32"] * len(self.layout.recurrent)

    def new_pools(self, pages: int, device: torch.device | str = "cpu") -> list[Tensor]:
        types = zip(self.page_elements, self.pool_dtypes, strict=True)
        return [torch.zeros(pages, size, dtype=DTYPES[dtype], device=device) for size, dtype in types]

    def forward(self, step: Step, outputs: Tensor | None = None) -> Tensor:
        """The logits of the rows `outputs`, or of all. `step.pools` are the updated pools afterwards."""
        x = self.embed(step)
        for layer in range(self.config.layers):
            x = self.block(layer, x, step)
        return self.head(x, step, outputs)

    def streams(self, step: Step) -> list[Tensor]:
        """The residual stream as it enters each layer, and as it leaves the last."""
        streams = [self.embed(step)]
        for layer in range(self.config.layers):
            streams.append(self.block(layer, streams[-1], step))
        return streams

    def hidden(self, x: Tensor) -> Tensor:
        """The last stream as the head reads it."""
        return self.network.norm(self, x)

    def embed(self, step: Step) -> Tensor:
        return self.network.embedding(self, step)

    def block(self, layer: int, x: Tensor, step: Step) -> Tensor:
        for residual in self.network.blocks[layer]:
            x = residual(self, step, x)
        return x

    def head(self, x: Tensor, step: Step, outputs: Tensor | None = None) -> Tensor:
        if outputs is not None:
            x = ops.TakeRows(self.config.hidden_size, self.numerics.dtype)(x=x, indices=outputs)
            if step.adapters is not None:
                step = replace(step, rows=ops.TakeRows(ROW_FIELDS, "i32")(x=step.rows, indices=outputs))
        logits, cap = self.network.head(self, step, x, self.network.norm), self.network.logit_cap
        return self.apply("output_cap", ops.SoftCap(self.config.vocab_size, cap), x=logits) if cap else logits

    def input_format(self, name: str) -> WeightFormat:
        """A matrix's format, with the rounding that its input gets here."""
        form = self.checkpoint.weight_format(name)
        return replace(form, activations="int8") if form.group and self.numerics.int8_inputs else form

    def matrix(self, name: str) -> dict[str, Tensor]:
        """As operands."""
        if name not in self.checkpoint.formats:
            return {"weight": self.parameter(name + WEIGHT)}
        return {"weight": self.parameter(name + CODES), "scale": self.parameter(name + SCALE)}

    def apply_with_state(self, site: str, op: ops.Op, step: Step, owner: int, **operands: Any) -> Tensor:
        """For an op that reads the step's pages, and updates the state of the block `owner`."""
        tensor, _, layer = self.layout.places[owner]
        operands |= {"rows": step.rows, "pages": step.pages, "decode_rows": step.decode_rows}
        out, step.pools[tensor] = self.apply(site, op, cache=step.pools[tensor], layer=layer, **operands)
        return out

    def apply(self, site: str, op: ops.Op, **operands: Any) -> Any:
        result = op(**operands)
        if self.observer:
            self.observer(site, op, operands, result)
        return result
