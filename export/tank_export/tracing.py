"""A language model's entry points, exported to torch-dialect MLIR from shapes alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.export import ExportedProgram

from sharktank_like import ops
from sharktank_like.layers import Step
from sharktank_like.model import Transformer
from sharktank_like.ops.batching import PAGE_LIST, ROW_TABLE, ROWS
from sharktank_like.tensors import DTYPES, Dim, TensorType

from . import turbine
from .linking import link, trace_function

Programs = Mapping[str, ExportedProgram]


@dataclass(frozen=True)
class Forward(ops.Op, name="forward", version=2):
    """The whole model on a ragged batch. It is traced once, and the entry points call it."""

    vocab_size: int
    #: Of each tensor of the cache.
    page_elements: tuple[int, ...]
    pool_dtypes: tuple[str, ...]
    #: Of the residual stream, which it gives as it enters each layer and as it leaves the last.
    layers: int
    width: int
    dtype: str
    #: The width of the adapters tensor, or 0 for the pass without adapters.
    adapter_width: int = 0
    scalars: ClassVar[tuple[str, ...]] = ("decode_rows",)

    def inputs(self) -> dict[str, TensorType]:
        types = {
            "rows": ROW_TABLE,
            "pages": PAGE_LIST,
            "outputs": TensorType((Dim("outputs"),), "i32"),
            **self.pools(),
        }
        if self.adapter_width:
            types["adapters"] = TensorType((Dim("slots"), Dim("rank"), self.adapter_width), "f32")
        return types

    def outputs(self) -> dict[str, TensorType]:
        streams = {f"stream{i}": TensorType((ROWS, self.width), self.dtype) for i in range(self.layers + 1)}
        return {"logits": TensorType((Dim("outputs"), self.vocab_size), "f32"), **self.pools(), **streams}

    def pools(self) -> dict[str, TensorType]:
        types = enumerate(zip(self.page_elements, self.pool_dtypes, strict=True))
        return {f"pool{i}": TensorType((Dim(f"pool{i}"), size), dtype) for i, (size, dtype) in types}


class Weights(torch.nn.Module):
    """Each tensor of a checkpoint as a parameter that has no values. It calls a function with their model."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        slots = {}
        for i, (name, tensor) in enumerate(model.checkpoint.tensors.items()):
            slots[name] = f"p{i}"
            placeholder = torch.empty(tensor.type.shape, dtype=DTYPES[tensor.type.dtype], device="meta")
            self.register_buffer(slots[name], turbine.external(placeholder, name))
        self.model = Transformer(model.checkpoint, model.numerics, lambda name: getattr(self, slots[name]))

    def forward(self, *args: Any) -> Any:
        return self.function(self.model, *args)

    def trace(
        self, function: Callable[..., Any], types: Mapping[str, TensorType], scalars: Sequence[str] = ()
    ) -> ExportedProgram:
        self.function = function
        return trace_function(self, types, scalars, functionalize=False)

    def write(
        self, entry_points: Programs, bodies: Mapping[Any, ExportedProgram], path: Path
    ) -> tuple[str, ...]:
        module = link(entry_points, bodies)
        turbine.declare_unused(module, self.buffers())
        path.write_text(module.get_asm(), encoding="utf-8")
        return tuple(entry_points)


def _forward(model: Transformer, rows: Tensor, pages: Tensor, outputs: Tensor, *rest: Any) -> Any:
    count = len(model.page_elements)
    step = Step(rows, pages, list(rest[:count]), rest[-1], *rest[count:-1])
    streams = model.streams(step)
    return model.head(streams[-1], step, outputs), *step.pools, *streams


def export_model(model: Transformer, batch_sizes: Sequence[int], path: Path) -> tuple[str, ...]:
    """Writes the program to `path` and returns the names of its entry points."""
    config, weights, parts = model.config, Weights(model), model.layout.parts
    sizes = config.vocab_size, model.page_elements, model.pool_dtypes, config.layers, config.hidden_size
    plain, adapted = (Forward(*sizes, model.numerics.dtype, width) for width in (0, model.lora_width))
    entry_points = {}
    for size in batch_sizes:
        entry_points[f"prefill_bs{size}"] = _rectangular(ops.PrefillRows(size, parts), plain, decode_rows=0)
        entry_points[f"decode_bs{size}"] = _rectangular(ops.DecodeRows(size, parts), plain, decode_rows=size)
    for suffix, op in (("", plain), ("_lora", adapted)):
        entry_points |= {f"step{suffix}": entry(op, results=1), f"streams{suffix}": entry(op)}
    kinds = ops.Sample, ops.Constrain, ops.Score, ops.Trim
    entry_points |= {kind.name: entry(kind(config.vocab_size)) for kind in kinds} | {
        "feed": entry(ops.Feed())
    }
    entry_points["hidden"] = weights.trace(Transformer.hidden, {"x": plain.outputs()["stream0"]})
    passes = {op: weights.trace(_forward, op.inputs(), op.scalars) for op in (plain, adapted)}
    return weights.write(entry_points, passes, path)


def _call_in_place(op: ops.Op, **operands: Any) -> Any:
    """Calls `op`, writes the outputs that update an input back to it, and returns the others."""
    results = op(**operands)
    named = dict(zip(op.outputs(), results if isinstance(results, tuple) else [results], strict=True))
    for name in [name for name in named if name in operands]:
        operands[name].copy_(named.pop(name))
    return tuple(named.values())


def entry(op: ops.Op, results: int | None = None) -> ExportedProgram:
    """Gives all of the op's results, or the first few."""
    names = [*op.inputs(), *op.scalars]
    return trace_function(
        lambda *args: _call_in_place(op, **dict(zip(names, args, strict=True)))[:results],
        op.inputs(),
        op.scalars,
    )


def _rectangular(
    to_rows: ops.PrefillRows | ops.DecodeRows, forward: Forward, decode_rows: int
) -> ExportedProgram:
    """`prefill_bsN` or `decode_bsN`."""

    types = to_rows.inputs() | forward.pools()

    def call(*args: Tensor) -> Tensor:
        given = dict(zip(types, args, strict=True))
        rows, pages, outputs = to_rows(**{name: given.pop(name) for name in to_rows.inputs()})
        logits, *_ = _call_in_place(
            forward, rows=rows, pages=pages, outputs=outputs, decode_rows=decode_rows, **given
        )
        return logits.view(*args[0].shape, forward.vocab_size)

    return trace_function(call, types)
