"""The forward pass over a ragged batch. It runs eagerly, and the exporter traces the same code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .. import ops
from ..layers import ModelContext, Numerics, Observer, Step
from ..ops.batching import ROW_FIELDS
from ..tensor_names import INPUT_SCALE, ORDER
from ..tensors import DTYPES
from .checkpoint import Checkpoint


class Transformer(ModelContext):
    """A checkpoint as a model.

    `parameter` gives a tensor by name. By default each is loaded on first use and kept; pass another
    function to stream them, to place them on a device or to trace.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        numerics: Numerics | None = None,
        parameter: Callable[[str], Tensor] | None = None,
        observer: Observer | None = None,
    ) -> None:
        self.checkpoint, self.config, self.network = checkpoint, checkpoint.config, checkpoint.config.network
        super().__init__(
            tensors=checkpoint.tensors,
            formats=checkpoint.formats,
            parameter=parameter or functools.cache(lambda name: checkpoint.tensors[name].load()),
            numerics=numerics or Numerics(),
            layout=self.network.layout,
            lora_sites=self.network.lora_sites,
            input_transforms=_input_transforms(checkpoint),
            observer=observer,
        )

    @property
    def page_elements(self) -> tuple[int, ...]:
        """The number of elements in a page, for each tensor of the cache."""
        return self.layout.page_elements(self.numerics.page_size)

    @property
    def pool_dtypes(self) -> tuple[str, ...]:
        return self.numerics.kv_dtype, *["f32"] * len(self.layout.recurrent)

    def new_pools(self, pages: int, device: torch.device | str = "cpu") -> list[Tensor]:
        types = zip(self.page_elements, self.pool_dtypes, strict=True)
        return [torch.zeros(pages, size, dtype=DTYPES[dtype], device=device) for size, dtype in types]

    def forward(self, step: Step, outputs: Tensor | None = None) -> Tensor:
        """Returns the logits of the rows `outputs`, or of all rows, and updates `step.pools`."""
        x = self.embed(step)
        for layer in range(self.config.layers):
            x = self.block(layer, x, step)
        return self.lm_head(x, step, outputs)

    def streams(self, step: Step) -> list[Tensor]:
        """Returns the residual stream as it enters each block, and as it leaves the last."""
        streams = [self.embed(step)]
        for layer in range(self.config.layers):
            streams.append(self.block(layer, streams[-1], step))
        return streams

    def embed(self, step: Step) -> Tensor:
        return self.network.embedding(self, step)

    def block(self, layer: int, x: Tensor, step: Step) -> Tensor:
        for sublayer in self.network.blocks[layer]:
            x = sublayer(self, step, x)
        return step.pictures.put(x, layer + 1) if step.pictures else x

    def final_norm(self, x: Tensor) -> Tensor:
        return self.network.hidden(self, x)

    def lm_head(self, x: Tensor, step: Step, outputs: Tensor | None = None) -> Tensor:
        """Turns the last residual stream into the logits of the rows `outputs`, or of all rows."""
        if outputs is not None:
            x = ops.TakeRows(self.config.hidden_size, self.numerics.dtype)(x=x, indices=outputs)
            if step.adapters is not None:
                step = replace(step, rows=ops.TakeRows(ROW_FIELDS, "i32")(x=step.rows, indices=outputs))
        return self.network.logits(self, step, x)


def _input_transforms(checkpoint: Checkpoint) -> dict[str, object]:
    """Reads each matrix's static input scale and column order now, as a trace cannot read values."""
    if not checkpoint.has_weights:
        return {}
    tensors = checkpoint.tensors
    return {
        name: [
            tensors[key].load().numpy().tobytes()
            for key in (name + INPUT_SCALE, name + ORDER)
            if key in tensors
        ]
        for name in checkpoint.formats
    }
