"""A sparse feed-forward layer: a router, the experts that it chooses among, and perhaps a shared one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from .. import ops
from ..tensor_names import BIAS, ORDER, WEIGHT
from ..tensors import LazyTensor
from .base import Layer, MatrixTraits, SeededSize, Step
from .context import ModelContext
from .mlp import GatedMlp
from .network import Branch
from .norms import RmsNorm
from .projection import Matrix, Projection, can_fuse

ROUTER, STACKS = "ffn_gate_inp", ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


@dataclass(frozen=True)
class Experts(Branch):
    """Its gate, up and down matrices each stack those of all experts, one below the other."""

    layer: int
    hidden_size: int
    intermediate_size: int
    routing: ops.Routing
    activation: str
    #: `ops.Experts` explains these two.
    limit: float = 0.0
    slope: float = 1.0
    #: The router and the experts all have biases, or none of them has.
    biased: bool = False
    #: A preference is added to the router's scores when it chooses experts, but not when it weighs them.
    has_preference: bool = False
    #: Every token also passes through the shared expert.
    shared: GatedMlp | None = None
    #: If this is set, a sigmoid gate on the input multiplies the shared expert's result.
    gates_shared: bool = False
    #: A router with a norm of its own also divides its logits by the root of the hidden size.
    router_norm: RmsNorm | None = None
    #: If this is set, each expert has a learned factor on its routing weight.
    scaled: bool = False
    #: If this is not 0, the experts work on rows of this width, between two linears.
    latent_size: int = 0

    @property
    def router(self) -> Projection:
        matrix = Matrix(f"blk.{self.layer}.{ROUTER}", self.routing.experts, self.biased)
        multiplier = self.hidden_size**-0.5 if self.router_norm else 1.0
        return Projection(matrix.name, self.hidden_size, (matrix,), out_dtype="f32", multiplier=multiplier)

    @property
    def shared_gate(self) -> Projection | None:
        name = f"blk.{self.layer}.{ROUTER}_shexp"
        return (
            Projection(name, self.hidden_size, (Matrix(name, 1),), out_dtype="f32")
            if self.gates_shared
            else None
        )

    @property
    def stacks(self) -> tuple[Matrix, ...]:
        sizes = dict(zip(STACKS, (self.intermediate_size, self.intermediate_size, self.width), strict=True))
        return tuple(
            Matrix(f"blk.{self.layer}.{name}", self.routing.experts * sizes[name], self.biased)
            for name in (STACKS[1:] if self.activation == ops.RELU2 else STACKS)
        )

    @property
    def width(self) -> int:
        """The size of an expert's input and output."""
        return self.latent_size or self.hidden_size

    @property
    def latent_projections(self) -> tuple[Projection, ...]:
        sizes = {"down": (self.hidden_size, self.width), "up": (self.width, self.hidden_size)}
        return tuple(
            Projection.in_block(self.layer, f"ffn_latent_{name}", inputs, {f"ffn_latent_{name}": outputs}, ())
            for name, (inputs, outputs) in sizes.items()
            if self.latent_size
        )

    @property
    def _vectors(self) -> dict[str, str]:
        """The tensors that hold one number for each expert, by the name of their operand."""
        names = {"preference": f"blk.{self.layer}.exp_probs_b{BIAS}"} if self.has_preference else {}
        return names | ({"factors": f"blk.{self.layer}.ffn_exps_scale{WEIGHT}"} if self.scaled else {})

    def children(self) -> tuple[Layer | None, ...]:
        return self.shared, self.shared_gate, self.router_norm, self.router, *self.latent_projections

    def weights(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(self._vectors.values(), (self.routing.experts,))
        for stack in self.stacks:
            inputs = self.intermediate_size if stack == self.stacks[-1] else self.width
            shapes[stack.name + WEIGHT] = (stack.outputs, inputs)
            shapes |= {stack.name + BIAS: (stack.outputs,)} if self.biased else {}
        return shapes

    def seeded_sizes(self, blocks: int) -> dict[str, SeededSize]:
        return {self.stacks[-1].name: SeededSize(blocks**-0.5)}

    def matrix_traits(self) -> dict[str, MatrixTraits]:
        *first, down = self.stacks
        stacked = MatrixTraits(self.routing.experts, self.routing.chosen, adapted_by_op=True)
        # What reaches `down` differs for each expert, so no projection sees it.
        unseen = self.router_norm or self.latent_size
        seen = stacked if unseen else replace(stacked, same_input_as=self.router.name)
        routers = {
            each.name: MatrixTraits(is_router=True) for each in (self.router, self.shared_gate) if each
        }
        return {stack.name: seen for stack in first} | {down.name: stacked} | routers

    def problems(self, tensors: Mapping[str, LazyTensor]) -> Iterator[str]:
        biases = (tensors.get(stack.name + BIAS) for stack in self.stacks)
        if len({bias.type.dtype for bias in biases if bias}) > 1:
            yield f"the biases of the experts in blk.{self.layer} differ in dtype"

    def __call__(
        self, model: ModelContext, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        assert norm is not None
        if self.shared and self.shared_gate:
            given = {
                "x": self.shared(model, step, x, norm, None),
                "gate": self.shared_gate(model, step, x, norm),
            }
            adding = ops.AddGated(self.hidden_size, model.numerics.dtype)
            residual = model.apply(f"blk.{self.layer}.ffn_shexp", adding, **given, residual=residual)
        elif self.shared:
            residual = self.shared(model, step, x, norm, residual)
        logits = self.router(model, step, x, self.router_norm or norm)
        if not self.latent_size:
            return self._routed(model, step, x, norm, residual, logits)
        narrow, widen = self.latent_projections
        latents = self._routed(model, step, narrow(model, step, x, norm), None, None, logits)
        return widen(model, step, latents, residual=residual)

    def _routed(
        self, model: ModelContext, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None,
        logits: Tensor,
    ) -> Tensor:  # fmt: skip
        operands: dict[str, Any] = {"x": x, "logits": logits} | ({"norm": norm.weight(model)} if norm else {})
        if residual is not None:
            operands["residual"] = residual
        vectors = {operand: model.dtype_of(name) for operand, name in self._vectors.items()}
        kind = ops.Experts if step.adapters is None else ops.AdaptedExperts
        op = kind(
            self.width,
            self.intermediate_size,
            self.routing,
            tuple(model.input_format(stack.name) for stack in self.stacks),
            model.numerics.dtype,
            norm.setting(model) if norm else None,
            self.activation,
            self.limit,
            self.slope,
            bias=model.dtype_of(self.stacks[0].name + BIAS) if self.biased else None,
            preference=vectors.get("preference"),
            joint=self.activation == ops.RELU2 or can_fuse(model, *self.stacks[:2]),
            has_residual=residual is not None,
            factors=vectors.get("factors"),
        )
        operands |= {operand: model.parameter(name) for operand, name in self._vectors.items()}
        for role, stack in zip(op.stacks, self.stacks, strict=True):
            own = model.matrix(stack.name)
            own |= {"order": model.parameter(stack.name + ORDER)} if role.format.reordered else {}
            own |= {"bias": model.parameter(stack.name + BIAS)} if self.biased else {}
            operands |= {f"{role.name}_{key}": tensor for key, tensor in own.items()}
        if step.adapters is not None:
            column = model.lora_sites[self.stacks[0].name][0]
            operands |= {"rows": step.rows, "adapters": step.adapters, "column": column}
        return model.apply(f"blk.{self.layer}.ffn_exps", op, **operands)
