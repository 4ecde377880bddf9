"""A mixture of experts: the choice among them, their feed-forward products, and the weighted sum."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from ..formats import WeightFormat
from ..tensors import DTYPES, TensorType
from .base import Op
from .batching import ROWS
from .linear import RELU2, Norm, gated, rounded_input


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose and weigh experts. Among equals the lowest index wins."""

    experts: int
    chosen: int
    #: "softmax" over all experts, "sigmoid", or "given" if the logits are the weights themselves.
    scoring: str = "softmax"
    #: Whether the chosen scores are divided by their sum. For a softmax, that is top-k before it.
    normalized: bool = True
    #: The experts form `groups` runs. Only the `chosen_groups` whose best two sum highest take part.
    groups: int = 1
    chosen_groups: int = 1
    #: This multiplies the weights.
    scale: float = 1.0

    def scores(self, logits: Tensor) -> Tensor:
        if self.scoring == "given":
            return logits
        return logits.softmax(1) if self.scoring == "softmax" else logits.sigmoid()

    def keys(self, logits: Tensor, preference: Tensor | None) -> Tensor:
        """The experts with the largest are chosen. `preference` adds to the scores for that alone."""
        if preference is None and self.groups == 1:
            return logits
        keys = self.scores(logits) if preference is None else self.scores(logits) + preference.float()
        if self.groups == 1:
            return keys
        runs = keys.unflatten(1, (self.groups, -1))
        merits = torch.where(_ranks(runs) < 2, runs, 0.0).sum(2)
        return torch.where((_ranks(merits) < self.chosen_groups)[..., None], runs, -torch.inf).flatten(1)

    def weights(self, logits: Tensor, preference: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """For each row and expert: whether it is chosen, and its weight."""
        chosen = _ranks(self.keys(logits, preference)) < self.chosen
        weights = torch.where(chosen, self.scores(logits), 0.0)
        return chosen, self.scale * (weights / (weights.sum(1, True) + 1e-20) if self.normalized else weights)


def _ranks(keys: Tensor) -> Tensor:
    places = torch.arange(keys.shape[-1], device=keys.device)
    own, others = keys[..., None], keys[..., None, :]
    return ((others > own) | ((others == own) & (places < places[:, None]))).sum(-1, dtype=torch.int32)


class Stack(NamedTuple):
    """One matrix of every expert. They lie one below the other, as one matrix of `experts * outputs` rows."""

    name: str
    outputs: int
    inputs: int
    format: WeightFormat


@dataclass(frozen=True)
class Experts(Op, name="experts"):
    """`residual + sum(weight * down(gate(norm(x)) * up(norm(x))))` over the experts that `logits` choose.

    Each product rounds its input and sums as a `Linear` does, and its result is rounded to `dtype`. Experts
    with a squared ReLU have no matrix `gate`.
    """

    width: int
    inner: int
    routing: Routing
    #: These are the formats of gate, up and down. Scales are per row, block or group, and never static.
    formats: tuple[WeightFormat, ...]
    dtype: str
    norm: Norm | None
    gate: str
    #: With a limit, the gate is gpt-oss's: see `gated`.
    limit: float = 0.0
    slope: float = 1.0
    #: The dtypes of the experts' biases and of the router's preference, if they are there.
    bias: str | None = None
    preference: str | None = None
    #: Whether one kernel can take gate, up and the activation. That needs one format and order of columns.
    joint: bool = True
    has_residual: bool = True
    #: This is the dtype of the factors on the experts' weights, if they have any.
    factors: str | None = None
    optional: ClassVar[tuple[str, ...]] = ("norm", "preference", "residual", "factors")

    @property
    def stacks(self) -> tuple[Stack, ...]:
        shapes = (
            ("gate", self.inner, self.width),
            ("up", self.inner, self.width),
            ("down", self.width, self.inner),
        )
        present = shapes[1:] if self.gate == RELU2 else shapes
        return tuple(Stack(*shape, form) for shape, form in zip(present, self.formats, strict=True))

    def with_wide_inputs(self) -> Experts:
        """Returns the op that a GPU computes for a few rows, which it does not round to fp8."""
        return replace(self, formats=tuple(replace(form, activations="wide") for form in self.formats))

    def inputs(self) -> dict[str, TensorType]:
        rows, experts = TensorType((ROWS, self.width), self.dtype), self.routing.experts
        types = {"x": rows} | ({"norm": TensorType((self.width,), self.norm.dtype)} if self.norm else {})
        types |= {"residual": rows} if self.has_residual else {}
        types["logits"] = TensorType((ROWS, experts), "f32")
        if self.preference:
            types["preference"] = TensorType((experts,), self.preference)
        if self.factors:
            types["factors"] = TensorType((experts,), self.factors)
        for name, outputs, inputs, form in self.stacks:
            types[f"{name}_weight"] = form.codes_type(experts * outputs, inputs)
            if form.scaling != "none":
                types[f"{name}_scale"] = form.scale_type(experts * outputs, inputs)
            if form.reordered:
                types[f"{name}_order"] = TensorType((experts * inputs,), "i32")
            if self.bias:
                types[f"{name}_bias"] = TensorType((experts * outputs,), self.bias)
        return types

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.width), self.dtype)}

    def reference(self, **operands: Tensor) -> Tensor:
        x = self.norm.apply(operands["x"], operands["norm"]) if self.norm else operands["x"].float()
        total = operands["residual"].float() if self.has_residual else torch.zeros_like(x)
        chosen, weights = self.routing.weights(operands["logits"], operands.get("preference"))
        if self.factors:
            weights = weights * operands["factors"].float()
        if isinstance(x, FakeTensor):
            # A trace cannot depend on the choice, so there every expert gets every row.
            terms = self._through(x, slice(0, self.routing.experts), slice(None), operands)
            terms = terms * weights.T[..., None]
            return (total + torch.where(chosen.T[..., None], terms, 0.0).sum(0)).to(DTYPES[self.dtype])
        for expert in chosen.any(0).nonzero().flatten().tolist():
            (rows,) = chosen[:, expert].nonzero(as_tuple=True)
            term = self._through(x, slice(expert, expert + 1), rows, operands)[0]
            total = total.index_add(0, rows, term * weights[rows, expert, None])
        return total.to(DTYPES[self.dtype])

    def _adapted(
        self, y: Tensor, x: Tensor, stack: Stack, experts: slice, rows: Tensor | slice, operands: dict
    ) -> Tensor:
        """A subclass adds adapters here to `y`, the product of `x` with `stack`."""
        return y

    def _through(
        self, x: Tensor, experts: slice, rows: Tensor | slice, operands: dict[str, Tensor]
    ) -> Tensor:
        """Returns what those experts make of those rows, as `[experts, rows, width]`."""

        def product(stack: Stack, x: Tensor) -> Tensor:
            own = {
                key.removeprefix(f"{stack.name}_"): tensor.unflatten(0, (self.routing.experts, -1))[experts]
                for key, tensor in operands.items()
                if key.startswith(f"{stack.name}_")
            }
            scale = own["scale"].flatten(0, 1) if "scale" in own else None
            matrices = stack.format.dequantize(own["weight"].flatten(0, 1), scale).unflatten(
                0, (-1, stack.outputs)
            )
            x = unrounded = x.expand(len(matrices), -1, -1)
            if "order" in own:
                x = x.gather(2, own["order"].long()[:, None].expand(x.shape))
            x, x_scale = rounded_input(x, stack.format, self.dtype)
            y = torch.bmm(x if x_scale is None else x * x_scale, matrices.transpose(1, 2))
            y = self._adapted(y, unrounded, stack, experts, rows, operands)
            return y + own["bias"].float()[:, None] if self.bias else y

        *first, down = self.stacks
        parts = [
            product(stack, x[rows][None]).to(DTYPES["f32" if self.joint else self.dtype]) for stack in first
        ]
        hidden = gated(self.gate, parts[0].float(), parts[-1].float(), self.limit, self.slope)
        return product(down, hidden.to(DTYPES[self.dtype]).float()).to(DTYPES[self.dtype]).float()
