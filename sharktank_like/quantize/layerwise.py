"""Runs a model over several sequences with one layer in memory at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from ..layers import Layer, Observer, Step
from ..model.checkpoint import Checkpoint
from ..model.eager import sequence_step
from ..model.transformer import Transformer
from .products import Product, ProductWatcher

Sequences = Sequence[Sequence[int]]


class Layerwise:
    """`streams` holds the residual stream of each sequence, as it enters the block `layer`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        sequences: Sequences,
        device: torch.device,
        note: Callable[[Product], None] = lambda product: None,
        observer: Observer | None = None,
    ) -> None:
        self._sequences, self._device = sequences, device
        self.watcher = ProductWatcher(checkpoint, device, note)
        self.model = Transformer(checkpoint, parameter=self.watcher.parameter, observer=observer)
        self.streams: list[torch.Tensor] = []
        self.layer = 0

    @functools.cached_property
    def steps(self) -> list[Step]:
        model, device = self.model, self._device
        page_counts = [-(-len(tokens) // model.numerics.page_size) for tokens in self._sequences]
        # If a block reads only what the same call wrote, the sequences can share their pages.
        shares = not any(layer.borrows_state() for layer in model.network.each(Layer))
        pools, parts = model.new_pools(max(page_counts) + 1, device) if shares else None, model.layout.parts
        return [
            sequence_step(tokens, range(1, count + 1), pools or model.new_pools(count + 1, device), 0, parts)
            for tokens, count in zip(self._sequences, page_counts, strict=True)
        ]

    @torch.no_grad()
    def start(self) -> None:
        self.streams, self.layer = [self.model.embed(step) for step in self.steps], 0
        self.watcher.unload()

    @torch.no_grad()
    def advance(self) -> None:
        for i, step in enumerate(self.steps):
            self.streams[i] = self.model.block(self.layer, self.streams[i], step)
        self.watcher.unload()
        self.layer += 1
