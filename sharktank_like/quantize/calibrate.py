"""Runs a model on sample text to see what its linears receive, with one layer in memory at a time."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from tank_runtime.errors import SourceError

from .. import ops
from ..layers import Projection
from ..model.checkpoint import Checkpoint
from ..progress import activity
from .devices import find_device, running_on
from .layerwise import Layerwise, Sequences
from .moments import Moments, Tally
from .products import Product
from .reading import for_running

#: A model that has no calibration text is probed with this many random tokens.
_PROBE_TOKENS = 256


class Calibration:
    """A layer is run when it is first asked about. Asking in the order of the layers runs each once."""

    def __init__(
        self, checkpoint: Checkpoint, sequences: Sequences, moments: bool, diagonal: bool = False
    ) -> None:
        """`moments` says whether to gather the inputs' second moments, which cost as much as the model.

        With `diagonal` they are only the mean squares, which cost next to nothing and allow no compensation.
        """
        self.has_moments, self._diagonal, self._config = moments, diagonal, checkpoint.config
        tokens = sum(map(len, sequences))
        self._device = torch.device("cpu") if diagonal else find_device(self._config, tokens)
        self._run = Layerwise(for_running(checkpoint), sequences, self._device, self._note, self._observe)
        projections = list(self._config.network.each(Projection))
        #: A projection's input is first seen under its name or, if it is not fused, its first matrix's.
        self._first_sites = {
            site: each.name for each in projections for site in (each.name, each.matrices[0].name)
        }
        #: Matrices that read the same input share the moments of the first of them.
        self._leaders = {m.stored: each.matrices[0].stored for each in projections for m in each.matrices}
        first_readers: dict[object, str] = {}
        for name, traits in self._config.network.traits.items():
            if traits.experts or traits.same_input_as:
                # An expert reads only the tokens that are routed to it, so stacks share only with stacks.
                self._leaders[name] = first_readers.setdefault(
                    (traits.same_input_as or name, traits.experts), name
                )
        self._ranges: dict[str, float] = {}
        #: Only the moments of the last block that was run are kept, as they are large.
        self._tallies: dict[str, Tally] = {}
        self._gathered: int | None = None

    @staticmethod
    def probing(checkpoint: Checkpoint) -> Calibration:
        """Needs no text. A model's few large channels are large whatever it reads, even random tokens."""
        config, generator = checkpoint.config, torch.Generator().manual_seed(0)
        # Tokenizers number common tokens first, so ids are drawn as words are: in proportion to 1 / rank.
        ranks = torch.arange(config.vocab_size) + 300.0
        tokens = torch.multinomial(
            1 / ranks, min(_PROBE_TOKENS, config.max_seq_len), True, generator=generator
        )
        return Calibration(checkpoint, [tokens.tolist()], moments=True, diagonal=True)

    @property
    def compensates(self) -> bool:
        return self.has_moments and not self._diagonal

    def range(self, key: str) -> float:
        """Returns the largest magnitude in a projection's input, or in the keys and values of `blk.N`."""
        if key not in self._ranges:
            self._gather(int(key.split(".")[1]))
        return self._ranges[key]

    def covers(self, name: str) -> bool:
        """Returns whether `moments` can be asked about the matrix `name`."""
        in_place = name.startswith("blk.") or name == self._config.lm_head_name
        return self.has_moments and in_place and name in self._leaders and name not in self._config.routers

    def moments(self, name: str) -> Moments:
        """Returns the moments of the input of `name`, which is a block's matrix or the LM head."""
        layer = int(name.split(".")[1]) if name.startswith("blk.") else self._config.layers
        if layer != self._gathered:
            self._gather(layer)
        return self._tally(self._leaders[name]).moments

    def _gather(self, wanted: int) -> None:
        """Runs up to the layer `wanted`. The LM head counts as the layer after the last."""
        run, layers = self._run, self._config.layers
        self._tallies, self._gathered = {}, None
        with running_on(self._device):
            if not run.streams or wanted < run.layer:
                run.start()
            while run.layer <= min(wanted, layers - 1):
                watching = (
                    run.watcher if self.has_moments and run.layer == wanted else contextlib.nullcontext()
                )
                work = "Probing" if self._diagonal else "Calibrating"
                with activity(f"{work} layer {run.layer + 1} of {layers}"), watching:
                    run.advance()
            if wanted == layers:
                for stream in run.streams:
                    x = self._config.network.lm_head_input(run.model, stream)
                    self._tally(self._config.lm_head_name).add(x)
        self._gathered = wanted

    def _tally(self, name: str) -> Tally:
        if name not in self._tallies:
            experts, inputs = self._config.stacks.get(name, 1), self._config.matrices()[name][1]
            self._tallies[name] = Tally(experts, inputs, self._diagonal, self._device)
        return self._tallies[name]

    def _note(self, product: Product) -> None:
        name = product.matrix
        if self.covers(name) and self._leaders[name] == name:
            rows = self._config.matrices()[name][0] // self._config.stacks.get(name, 1)
            self._tally(name).add(product.x, product.first_row // rows)

    def _observe(self, site: str, op: ops.Op, operands: dict[str, Any], result: Any) -> None:
        if self._diagonal:
            return
        if isinstance(op, ops.Linear) and site in self._first_sites:
            self._note_range(self._first_sites[site], op.normalized(operands))
        elif isinstance(op, ops.PagedAttention) and op.writes_cache:
            self._note_range(site.rpartition(".")[0], op.keys_and_values(operands))

    def _note_range(self, key: str, values: Tensor) -> None:
        largest = values.abs().max().item()
        if not math.isfinite(largest):
            raise SourceError(f"The activations of {key} are not finite. The weights before it are damaged.")
        self._ranges[key] = max(self._ranges.get(key, 0.0), largest)
