"""Runs a model on sample text to see what its linears receive, with one layer in memory at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tank_runtime.errors import SourceError

from .. import ops
from ..layers import Layer, Projection
from ..model.checkpoint import Checkpoint
from ..model.eager import sequence_step
from ..model.transformer import Transformer
from .compensate import Moments

#: A token's input is scaled down to at most this many times the median length in its sequence.
_OUTLIER_LIMIT = 3.0


class Calibration:
    """A layer is run when it is first asked about. Asking in the order of the layers runs each once."""

    def __init__(self, checkpoint: Checkpoint, sequences: Sequence[Sequence[int]], moments: bool) -> None:
        """`moments` says whether to gather the inputs' second moments, which cost as much as the model."""
        self.has_moments, self._sequences = moments, sequences
        self._parameter = functools.cache(lambda name: checkpoint.tensors[name].load())
        self._model = Transformer(checkpoint, parameter=self._parameter, observer=self._observe)
        page_counts = [-(-len(tokens) // self._model.numerics.page_size) for tokens in sequences]
        # If a block reads only what the same call wrote, the sequences can share their pages.
        shares = not any(layer.borrows_state() for layer in self._model.network.each(Layer))
        pools = self._model.new_pools(max(page_counts) + 1) if shares else None
        parts = self._model.layout.parts
        self._steps = [
            sequence_step(tokens, range(1, count + 1), pools or self._model.new_pools(count + 1), 0, parts)
            for tokens, count in zip(sequences, page_counts, strict=True)
        ]
        projections = list(self._model.network.each(Projection))
        #: Each matrix reads the input of one projection.
        self._projection_of = {matrix.stored: each.name for each in projections for matrix in each.matrices}
        for name, traits in self._model.network.traits.items():
            if traits.same_input_as:
                self._projection_of[name] = traits.same_input_as
        #: A projection's input is first seen under its name or, if it is not fused, its first matrix's.
        self._first_sites = {
            site: each.name for each in projections for site in (each.name, each.matrices[0].name)
        }
        self._ranges: dict[str, float] = {}
        #: Only the moments of the last block that was run are kept, as they are large.
        self._products: dict[str, Tensor] = {}
        self._hidden: list[Tensor] = []
        self._layers_done, self._gathering = 0, False

    def range(self, key: str) -> float:
        """Returns the largest magnitude in a projection's input, or in the keys and values of `blk.N`."""
        if key not in self._ranges:
            self._run(int(key.split(".")[1]))
        return self._ranges[key]

    def covers(self, name: str) -> bool:
        """Returns whether `moments` can be asked about the matrix `name`."""
        return self.has_moments and name in self._projection_of

    def moments(self, name: str) -> Moments:
        """Returns the moments of the input of `name`, which is a block's matrix or the LM head."""
        key = self._projection_of[name]
        if key not in self._products:
            self._run(self._model.config.layers if key == "output" else int(key.split(".")[1]))
        return Moments(self._products[key], sum(map(len, self._sequences)))

    @torch.no_grad()
    def _run(self, wanted: int) -> None:
        """Runs up to the layer `wanted`. The LM head counts as the layer after the last."""
        model = self._model
        if not self._hidden or wanted < self._layers_done:
            self._hidden, self._layers_done = [model.embed(step) for step in self._steps], 0
        for layer in range(self._layers_done, wanted + 1):
            self._parameter.cache_clear()
            self._products, self._gathering = {}, self.has_moments and layer == wanted
            for i, step in enumerate(self._steps):
                if layer < model.config.layers:
                    self._hidden[i] = model.block(layer, self._hidden[i], step)
                else:
                    norm = model.network.norm
                    self._note("output", norm.setting(model).apply(self._hidden[i], norm.weight(model)))
        self._parameter.cache_clear()
        self._layers_done = wanted + 1

    def _observe(self, site: str, op: ops.Op, operands: dict[str, Any], result: Any) -> None:
        if isinstance(op, ops.Linear) and site in self._first_sites:
            self._note(self._first_sites[site], op.normalized(operands))
        elif isinstance(op, ops.PagedAttention) and op.writes_cache:
            self._note_range(site.rpartition(".")[0], op.keys_and_values(operands))

    def _note(self, key: str, x: Tensor) -> None:
        self._note_range(key, x)
        if self._gathering:
            # A few tokens, the first above all, are so large that rounding would serve only them.
            lengths = x.norm(dim=1, keepdim=True).clamp(min=1e-20)
            x = x * (_OUTLIER_LIMIT * lengths.median() / lengths).clamp(max=1)
            if key not in self._products:
                self._products[key] = torch.zeros(x.shape[1], x.shape[1])
            self._products[key].addmm_(x.T, x)

    def _note_range(self, key: str, values: Tensor) -> None:
        largest = values.abs().max().item()
        if not math.isfinite(largest):
            raise SourceError(f"The activations of {key} are not finite. The weights before it are damaged.")
        self._ranges[key] = max(self._ranges.get(key, 0.0), largest)
