"""A sparse feed-forward layer: a router, the experts that it chooses among, and perhaps a shared one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from .. import ops
from .base import BIAS, ORDER, WEIGHT, Layer, Step
from .mlp import GatedMlp
from .network import Branch
from .norms import RmsNorm
from .projection import Matrix, Projection, can_follow

if TYPE_CHECKING:
    from ..model.checkpoint import Checkpoint
    from ..model.transformer import Transformer

ROUTER, STACKS = "ffn_gate_inp", ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


@dataclass(frozen=True)
class Experts(Branch):
    """Each of its three matrices holds that of every expert, one below the other."""

    layer: int
    width: int
    inner: int
    routing: ops.Routing
    activation: str
    #: See `ops.Experts`.
    limit: float = 0.0
    slope: float = 1.0
    #: Whether the router and the experts have biases.
    biased: bool = False
    #: Whether the router has a vector that sways its choice, and not the weights.
    has_preference: bool = False
    #: Every token passes through it too.
    shared: GatedMlp | None = None
    #: Whether a sigmoid of the input multiplies what that gives.
    gates_shared: bool = False
    #: If the router has a norm of its own. Its logits are then divided by the root of the width.
    router_norm: RmsNorm | None = None
    #: Whether each expert has a factor on its weight.
    scaled: bool = False

    @property
    def router(self) -> Projection:
        matrix = Matrix(f"blk.{self.layer}.{ROUTER}", self.routing.experts, self.biased)
        multiplier = self.width**-0.5 if self.router_norm else 1.0
        return Projection(matrix.name, self.width, (matrix,), out_dtype="f32", multiplier=multiplier)

    @property
    def shared_gate(self) -> Projection | None:
        name = f"blk.{self.layer}.{ROUTER}_shexp"
        return (
            Projection(name, self.width, (Matrix(name, 1),), out_dtype="f32") if self.gates_shared else None
        )

    @property
    def stacks(self) -> tuple[Matrix, ...]:
        sizes = zip(STACKS, (self.inner, self.inner, self.width), strict=True)
        return tuple(
            Matrix(f"blk.{self.layer}.{name}", self.routing.experts * n, self.biased) for name, n in sizes
        )

    @property
    def _vectors(self) -> dict[str, str]:
        """The names of those with a number for each expert, by operand."""
        names = {"preference": f"blk.{self.layer}.exp_probs_b{BIAS}"} if self.has_preference else {}
        return names | ({"factors": f"blk.{self.layer}.ffn_exps_scale{WEIGHT}"} if self.scaled else {})

    def parts(self) -> tuple[Layer | None, ...]:
        return self.shared, self.shared_gate, self.router_norm, self.router

    def weights(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(self._vectors.values(), (self.routing.experts,))
        for stack, inputs in zip(self.stacks, (self.width, self.width, self.inner), strict=True):
            shapes[stack.name + WEIGHT] = (stack.outputs, inputs)
            shapes |= {stack.name + BIAS: (stack.outputs,)} if self.biased else {}
        return shapes

    def is_joint(self, checkpoint: Checkpoint) -> bool:
        return can_follow(checkpoint, *self.stacks[:2])

    def __call__(
        self, model: Transformer, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        assert norm is not None
        if self.shared and self.shared_gate:
            given = {
                "x": self.shared(model, step, x, norm, None),
                "gate": self.shared_gate(model, step, x, norm),
            }
            adding = ops.AddGated(self.width, model.numerics.dtype)
            residual = model.apply(f"blk.{self.layer}.ffn_shexp", adding, **given, residual=residual)
        elif self.shared:
            residual = self.shared(model, step, x, norm, residual)
        operands = {"x": x, "norm": norm.weight(model)} | ({} if residual is None else {"residual": residual})
        operands["logits"], tensors = (
            self.router(model, step, x, self.router_norm or norm),
            model.checkpoint.tensors,
        )
        vectors = {operand: tensors[name].type.dtype for operand, name in self._vectors.items()}
        gate, up, down = (model.input_format(stack.name) for stack in self.stacks)
        op = ops.Experts(
            self.width,
            self.inner,
            self.routing,
            (gate, up, down),
            model.numerics.dtype,
            norm.setting(model),
            self.activation,
            self.limit,
            self.slope,
            bias=tensors[self.stacks[0].name + BIAS].type.dtype if self.biased else None,
            preference=vectors.get("preference"),
            joint=model.joint[self.layer],
            has_residual=residual is not None,
            factors=vectors.get("factors"),
        )
        operands |= {operand: model.parameter(name) for operand, name in self._vectors.items()}
        for role, stack in zip(op.stacks, self.stacks, strict=True):
            own = model.matrix(stack.name)
            own |= {"order": model.parameter(stack.name + ORDER)} if role.format.reordered else {}
            own |= {"bias": model.parameter(stack.name + BIAS)} if self.biased else {}
            operands |= {f"{role.name}_{key}": tensor for key, tensor in own.items()}
        return model.apply(f"blk.{self.layer}.ffn_exps", op, **operands)
