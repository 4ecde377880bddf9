"""A language model's entry points, exported to torch-dialect MLIR from shapes alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.export import ExportedProgram

from sharktank_like import ops
from sharktank_like.layers import Step
from sharktank_like.model import Transformer
from sharktank_like.ops.batching import PAGE_LIST, ROW_TABLE
from sharktank_like.tensors import DTYPES, Dim, TensorType

from . import turbine
from .linking import link, trace_function


@dataclass(frozen=True)
class Forward(ops.Op, name="forward", version=2):
    """The whole model on a ragged batch. It is traced once, and the entry points call it."""

    vocab_size: int
    #: Of each pool.
    page_elements: tuple[int, ...]
    kv_dtype: str
    #: The width of the adapters tensor, or 0 for the pass without adapters.
    adapter_width: int = 0
    #: Of each pool, unless all have `kv_dtype`.
    pool_dtypes: tuple[str, ...] = ()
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
        return {"logits": TensorType((Dim("outputs"), self.vocab_size), "f32"), **self.pools()}

    def pools(self) -> dict[str, TensorType]:
        dtypes, sizes = (
            self.pool_dtypes or [self.kv_dtype] * len(self.page_elements),
            enumerate(self.page_elements),
        )
        return {f"pool{i}": TensorType((Dim(f"pool{i}"), size), dtypes[i]) for i, size in sizes}


class _Model(torch.nn.Module):
    """The body of `Forward`, with each tensor of the checkpoint as a parameter that has no values."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        slots = {}
        for i, (name, tensor) in enumerate(model.checkpoint.tensors.items()):
            slots[name] = f"p{i}"
            placeholder = torch.empty(tensor.type.shape, dtype=DTYPES[tensor.type.dtype], device="meta")
            self.register_buffer(slots[name], turbine.external(placeholder, name))
        self.model = Transformer(model.checkpoint, model.numerics, lambda name: getattr(self, slots[name]))

    def forward(self, rows: Tensor, pages: Tensor, outputs: Tensor, *rest: Any) -> Any:
        count = len(self.model.pools)
        step = Step(rows, pages, list(rest[:count]), rest[-1], *rest[count:-1])
        return self.model.forward(step, outputs), *step.pools


def export_model(model: Transformer, batch_sizes: Sequence[int], path: Path) -> tuple[str, ...]:
    """Writes the program to `path` and returns the names of its entry points."""
    vocab_size, pools = model.config.vocab_size, (model.page_elements, model.numerics.kv_dtype)
    plain, adapted = (
        Forward(vocab_size, *pools, width, model.pool_dtypes) for width in (0, model.lora_width)
    )
    entry_points = {}
    for size in batch_sizes:
        entry_points[f"prefill_bs{size}"] = _rectangular(ops.PrefillRows(size), plain, decode_rows=0)
        entry_points[f"decode_bs{size}"] = _rectangular(ops.DecodeRows(size), plain, decode_rows=size)
    entry_points |= {"step": _entry(plain), "step_lora": _entry(adapted)}
    entry_points |= {kind.name: _entry(kind(vocab_size)) for kind in (ops.Sample, ops.Constrain, ops.Score)}
    body = _Model(model)
    passes = {
        op: trace_function(body, op.inputs(), op.scalars, functionalize=False) for op in (plain, adapted)
    }
    module = link(entry_points, passes)  # type: ignore[arg-type]
    turbine.declare_unused(module, body.buffers())
    path.write_text(module.get_asm(), encoding="utf-8")
    return tuple(entry_points)


def _call_in_place(op: ops.Op, **operands: Any) -> Any:
    """Calls `op`, writes the outputs that update an input back to it, and returns the others."""
    results = op(**operands)
    named = dict(zip(op.outputs(), results if isinstance(results, tuple) else [results], strict=True))
    for name in [name for name in named if name in operands]:
        operands[name].copy_(named.pop(name))
    return tuple(named.values())


def _entry(op: ops.Op) -> ExportedProgram:
    names = [*op.inputs(), *op.scalars]
    return trace_function(
        lambda *args: _call_in_place(op, **dict(zip(names, args, strict=True))), op.inputs(), op.scalars
    )


def _rectangular(
    to_rows: ops.PrefillRows | ops.DecodeRows, forward: Forward, decode_rows: int
) -> ExportedProgram:
    """`prefill_bsN` or `decode_bsN`."""

    types = to_rows.inputs() | forward.pools()

    def entry(*args: Tensor) -> Tensor:
        given = dict(zip(types, args, strict=True))
        rows, pages, outputs = to_rows(**{name: given.pop(name) for name in to_rows.inputs()})
        (logits,) = _call_in_place(
            forward, rows=rows, pages=pages, outputs=outputs, decode_rows=decode_rows, **given
        )
        return logits.view(*args[0].shape, forward.vocab_size)

    return trace_function(entry, types)
