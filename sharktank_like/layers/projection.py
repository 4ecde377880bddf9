"""Matrices that read the same input, with the norm before them and the gate or residual after them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import Tensor

from .. import ops
from ..tensor_names import BIAS, INPUT_SCALE, ORDER, WEIGHT
from .base import Layer, Step
from .context import ModelContext
from .norms import RmsNorm


@dataclass(frozen=True)
class Matrix:
    name: str
    outputs: int
    bias: bool = False
    #: A tied matrix uses the weights of this other one.
    tied_to: str | None = None

    @property
    def stored(self) -> str:
        """The name under which a checkpoint has its weights."""
        return self.tied_to or self.name


@dataclass(frozen=True)
class Projection(Layer):
    """Its matrices' products are concatenated. With the activation `gate`, the first gates the second."""

    name: str
    inputs: int
    matrices: tuple[Matrix, ...]
    gate: str | None = None
    #: Without this, the result has the type of the activations.
    out_dtype: str | None = None
    multiplier: float = 1.0
    #: A projection of one matrix may end in this activation.
    activation: str | None = None

    @staticmethod
    def in_block(
        layer: int,
        name: str,
        inputs: int,
        outputs: Mapping[str, int],
        biases: Collection[str],
    ) -> Projection:
        matrices = tuple(Matrix(f"blk.{layer}.{key}", size, key in biases) for key, size in outputs.items())
        return Projection(f"blk.{layer}.{name}", inputs, matrices)

    def weights(self) -> dict[str, tuple[int, ...]]:
        biases: dict[str, tuple[int, ...]] = {m.name + BIAS: (m.outputs,) for m in self.matrices if m.bias}
        return biases | {m.stored + WEIGHT: (m.outputs, self.inputs) for m in self.matrices}

    def _fused_runs(self, model: ModelContext) -> list[tuple[Matrix, ...]]:
        """Splits its matrices into runs that can each be one op."""
        runs = [self.matrices[:1]]
        for matrix in self.matrices[1:]:
            if len(runs[-1]) < ops.MOST_MATRICES and can_fuse(model, runs[-1][-1], matrix):
                runs[-1] += (matrix,)
            else:
                runs.append((matrix,))
        return runs

    def __call__(
        self,
        model: ModelContext,
        step: Step,
        x: Tensor,
        norm: RmsNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Calls one op if its matrices can be fused, or else several, whose results it joins."""
        if len(runs := self._fused_runs(model)) == 1:
            return self._linear(model, step, x, norm, residual)
        assert residual is None and self.multiplier == 1
        out, *others = (
            Projection(run[0].name, self.inputs, run)._linear(model, step, x, norm) for run in runs
        )
        for other in others:
            op = ops.Join((out.shape[1], other.shape[1]), model.numerics.dtype, self.gate)
            out = model.apply(self.name, op, first=out, second=other)
        return out

    def _linear(
        self, model: ModelContext, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None = None
    ) -> Tensor:
        first, dtype = self.matrices[0], model.numerics.dtype
        form = model.input_format(first.stored)
        op = ops.Linear(
            in_features=self.inputs,
            out_features=tuple(matrix.outputs for matrix in self.matrices),
            format=form,
            dtype=dtype,
            out_dtype=self.out_dtype or dtype,
            norm=norm.setting(model) if norm else None,
            bias=_bias_dtype(model, first),
            gate=self.gate,
            residual=residual is not None,
            delta=step.adapters is not None,
            multiplier=self.multiplier,
            activation=self.activation,
        )
        operands = {"x": x, "norm": norm.weight(model)} if norm else {"x": x}
        if op.delta:
            lora = ops.LoraDelta(op.in_features, op.out_features, None, dtype, op.norm)
            column = model.lora_sites[first.name][0]
            operands["delta"] = lora(rows=step.rows, adapters=step.adapters, column=column, **operands)
        if op.format.activations == "static":
            operands["input_scale"] = model.parameter(first.stored + INPUT_SCALE)
        if form.reordered:
            operands["order"] = model.parameter(first.stored + ORDER)
        for i, matrix in enumerate(self.matrices):
            operands |= {f"{key}{i}": tensor for key, tensor in model.matrix(matrix.stored).items()}
            if op.bias:
                operands[f"bias{i}"] = model.parameter(matrix.name + BIAS)
        if residual is not None:
            operands["residual"] = residual
        return model.apply(self.name, op, **operands)


def can_fuse(model: ModelContext, first: Matrix, second: Matrix) -> bool:
    """Returns whether one op can multiply by `first` and then by `second`."""

    def treatment(matrix: Matrix) -> tuple[object, ...]:
        name = matrix.stored
        return model.weight_format(name), _bias_dtype(model, matrix), model.input_transforms.get(name)

    whole_tiles = first.outputs % model.weight_format(first.stored).output_multiple == 0
    return whole_tiles and treatment(first) == treatment(second)


def _bias_dtype(model: ModelContext, matrix: Matrix) -> str | None:
    return model.dtype_of(matrix.name + BIAS) if matrix.bias else None
