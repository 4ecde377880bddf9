"""Exports a program to torch-dialect MLIR from shapes alone."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from sharktank_like.model.transformer import Transformer
from sharktank_like.tensors import DTYPES

from . import turbine
from .linking import link, trace_function
from .programs import Function, Program


class _Weights(torch.nn.Module):
    """Holds each tensor of a checkpoint as a parameter that has no values."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        slots = {}
        for i, (name, tensor) in enumerate(model.checkpoint.tensors.items()):
            slots[name] = f"p{i}"
            placeholder = torch.empty(tensor.type.shape, dtype=DTYPES[tensor.type.dtype], device="meta")
            self.register_buffer(slots[name], turbine.external(placeholder, name))
        self.model = model.with_parameters(lambda name: getattr(self, slots[name]))

    def forward(self, *args: Any) -> Any:
        return self.body(self.model, *args)

    def trace(self, function: Function) -> ExportedProgram:
        self.body = function.body
        traced = self if function.reads_weights else functools.partial(function.body, self.model)
        return trace_function(traced, function.types, function.scalars, functionalize=bool(function.updates))


def export_program(program: Program, path: Path) -> None:
    weights = _Weights(program.model)
    entry_points = {name: weights.trace(function) for name, function in program.entry_points.items()}
    module = link(entry_points, {op: weights.trace(function) for op, function in program.passes.items()})
    turbine.declare_unused(module, weights.buffers())
    path.write_text(module.get_asm(), encoding="utf-8")
