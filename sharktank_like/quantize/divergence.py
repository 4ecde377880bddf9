"""The KL divergence of a converted model from its source, with one layer of either in memory at a time."""

from __future__ import annotations

import torch

from ..model.checkpoint import Checkpoint
from ..progress import progress
from .devices import find_device, running_on
from .layerwise import Layerwise, Sequences
from .reading import dequantize


@torch.no_grad()
def kl_divergence(source: Checkpoint, converted: Checkpoint, sequences: Sequences) -> float:
    """Returns the mean over all tokens, in the eager model with f32 activations."""
    tokens, layers = sum(map(len, sequences)), source.config.layers
    device, total = find_device(source.config, 2 * tokens), 0.0
    # Codes in groups are slow to decode, so that is done once for all sequences.
    widened = (
        dequantize(c, "f32", [n for n in c.formats if c.formats[n].group]) for c in (source, converted)
    )
    runs = [Layerwise(checkpoint, sequences, device) for checkpoint in widened]
    with running_on(device), progress("Measuring on held-out text", 2 * layers, " layers") as bar:
        for run in runs:
            run.start()
            while run.layer < layers:
                run.advance()
                bar.update()
        for i in range(len(sequences)):
            wanted, found = (run.model.lm_head(run.streams[i], run.steps[i]).log_softmax(1) for run in runs)
            total += (wanted.exp() * (wanted - found)).sum().item()
    return max(0.0, total / tokens)
