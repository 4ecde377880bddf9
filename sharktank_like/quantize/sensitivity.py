"""Measures how much the rounding of each matrix would change a model's output.

To second order, the KL that an error causes is half the mean square of its product with the gradient of the
log-likelihood, where the tokens are drawn from the model itself (the Fisher information). One backward pass,
a layer at a time, gives that for all matrices, as a weight for each row times a weight for each column.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import allow_mutation_on_saved_tensors

from ..formats import WeightFormat
from ..layers import Layer
from ..model.checkpoint import Checkpoint
from ..progress import progress
from ..tensor_names import WEIGHT
from .devices import find_device, running_on
from .layerwise import Layerwise, Sequences
from .moments import Moments
from .products import Product
from .reading import chunked, for_running
from .rounding import Unrounded, round_groups

#: A type is tried on rows that hold about this many weights.
_SAMPLE = 2**15
#: It gives the KL that a matrix would add in each of some formats.
Effects = Callable[[str, Sequence[str]], dict[str, float]]


def measure_effects(checkpoint: Checkpoint, sequences: Sequences) -> Effects:
    wide, tokens = for_running(checkpoint), sum(map(len, sequences))
    device = find_device(wide.config, tokens * wide.config.layers)
    with running_on(device):
        fisher = _Fisher(wide, sequences, device)

    def effects(name: str, storages: Sequence[str]) -> dict[str, float]:
        by_row, by_column = fisher.rows[name].cpu(), fisher.columns[name].cpu()
        if not (storages and 0 < by_row.sum() < torch.inf):
            return {}
        # Rows are picked in proportion to their weight, at even intervals.
        count = max(16, _SAMPLE // len(by_column))
        picked = torch.searchsorted(by_row.cumsum(0), (torch.arange(count) + 0.5) / count * by_row.sum())
        rows = wide.tensors[name + WEIGHT].load()[picked.clamp(max=len(by_row) - 1)].float()
        chunks, shares = chunked(rows, None, WeightFormat("f32"), rows.shape), by_column / by_column.sum()
        sample = Unrounded(name + WEIGHT, (count, len(shares)), chunks, Moments(shares[None], torch.ones(1)))
        weight = by_row.sum().item() / (2 * tokens * count)
        return {storage: weight * _error(sample, storage, shares) for storage in storages}

    return effects


def _error(sample: Unrounded, storage: str, shares: Tensor) -> float:
    errors: list[float] = []

    def note(rows: Tensor, _: object, rounded: Tensor) -> None:
        errors.append(((rounded - rows).square_() @ shares).sum().item())

    list(round_groups(sample, WeightFormat.in_groups(storage), note, "Use --gguf-type bf16."))
    return sum(errors)


class _Fisher:
    """`rows` and `columns` are the sums, along either axis, of the squares of each token's gradient."""

    def __init__(self, checkpoint: Checkpoint, sequences: Sequences, device: torch.device) -> None:
        shapes, layers = checkpoint.config.matrices(), checkpoint.config.layers
        self.rows, self.columns = (
            {name: torch.zeros(shape[axis], device=device) for name, shape in shapes.items()}
            for axis in (0, 1)
        )
        self._run = run = Layerwise(checkpoint, sequences, device, self._note)
        self._carries_state = any(layer.borrows_state() for layer in run.model.network.each(Layer))
        self._state_gradients: list[list[Tensor]] = [[] for _ in sequences]
        with progress("Measuring each matrix's effect", 3 * layers, " steps") as bar:
            run.start()
            # What the embedding leaves for the blocks collects its gradient from all of them.
            extras = [
                {k: v.requires_grad_() for k, v in s.extras.items() if v.is_floating_point()}
                for s in run.steps
            ]
            entering = []
            for _ in range(layers):
                entering.append(list(run.streams))
                run.advance()
                bar.update()
            with torch.enable_grad():
                gradients = self._through_head()
                for layer in reversed(range(layers)):
                    pairs = enumerate(zip(entering.pop(), gradients, strict=True))
                    gradients = [self._through_block(layer, i, *pair) for i, pair in pairs]
                    run.watcher.unload()
                    bar.update(2)
                for step, gradient, own in zip(run.steps, gradients, extras, strict=True):
                    with run.watcher:
                        pairs_out = [(run.model.embed(step), gradient)]
                    pairs_out += [(step.extras[k], v.grad) for k, v in own.items() if v.grad is not None]
                    _backward(pairs_out)
                run.watcher.unload()

    def _through_head(self) -> list[Tensor]:
        run, generator, gradients = self._run, torch.Generator().manual_seed(0), []
        for stream, step in zip(run.streams, run.steps, strict=True):
            with run.watcher:
                logits = run.model.lm_head(x := stream.requires_grad_(), step)
            chances = logits.detach().softmax(1)
            draws = torch.rand(len(x), 1, generator=generator).to(x.device)
            drawn = torch.searchsorted(chances.cumsum(1), draws).clamp_(max=chances.shape[1] - 1)
            logits.backward(chances.scatter_add_(1, drawn, -torch.ones_like(draws)))
            gradients.append(_gradient(x))
        run.watcher.unload()
        return gradients

    def _through_block(self, layer: int, sequence: int, x: Tensor, gradient: Tensor) -> Tensor:
        run, step = self._run, self._run.steps[sequence]
        # A later block may read this one's keys and values, and then has left a gradient for them.
        before = [pool.detach().requires_grad_(self._carries_state) for pool in step.pools]
        step.pools[:] = [pool.clone() for pool in before]
        # A recurrent layer updates its state in place.
        with allow_mutation_on_saved_tensors() if run.model.layout.recurrent else contextlib.nullcontext():
            with run.watcher:
                y = run.model.block(layer, x.requires_grad_(), step)
            _backward([(y, gradient), *zip(step.pools, self._state_gradients[sequence], strict=False)])
        self._state_gradients[sequence] = [_gradient(pool) for pool in before if pool.requires_grad]
        step.pools[:] = [pool.detach() for pool in step.pools]
        return _gradient(x)

    def _note(self, product: Product) -> None:
        name, first, x = product.matrix, product.first_row, product.x.detach()

        def add(gradient: Tensor) -> None:
            squares = gradient.flatten(0, -2).float().square()
            if x.is_floating_point():
                inputs = x.square()
                self.rows[name][first : first + squares.shape[1]] += inputs.sum(1) @ squares
                self.columns[name] += squares.sum(1) @ inputs
            else:
                self.rows[name].index_add_(0, x, squares.sum(1))
                self.columns[name] += squares.sum(0)

        product.y.requires_grad_().register_hook(add)


def _backward(pairs: list[tuple[Tensor, Tensor]]) -> None:
    results, gradients = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    torch.autograd.backward(results, gradients)


def _gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
