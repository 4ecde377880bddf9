"""Compiles every kernel for a target, and records each case's operands and what its reference gives."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from sharktank_like import ops
from sharktank_like.ops.batching import ROWS
from sharktank_like.tensors import TensorType
from tank_runtime.errors import OptionError
from tank_runtime.verify.kernels import Case, Operand, Suite

from ..compiler import compile_to_bytes, describe_build
from ..kernels import backend_for
from ..lowering.graph import EntryPoint, Value, add_call
from ..targets import Target, find_target
from . import cases, hopper_cases
from .indexer_cases import indexer_batches, indexer_operands, indexer_ops

#: Between them these row counts reach every kernel of a linear.
_ROWS = (1, 2, 3, 5, 11, 20, 33, 70, 130, 260)


def record(target_name: str, only: str | None) -> tuple[Suite, dict[str, Any]]:
    """The cases whose names hold `only`, and their arrays."""
    target = find_target(target_name)
    if (backend := backend_for(target)) is None:
        raise OptionError("This CPU gets IREE's own code, so there are no kernels to check.")
    chosen = [case for case in _cases(target) if (only or "") in case[0]]
    if not chosen:
        raise OptionError(f"No case has {only!r} in its name. They are named like 'linear fp8, 3 rows'.")
    if target.runs_on.is_gpu:
        from ..kernels.gpu.backend import GpuBackend
        from ..kernels.gpu.tiles import Tiles, linear_key

        split = linear_key(cases.linear_ops(target.fp8[0])["fp8"], target, 16)
        backend = GpuBackend(target, Tiles(target, {split: cases.SPLIT_TILE}))

    entries: dict[ops.Op, EntryPoint] = {}
    arrays: dict[str, Any] = {}
    listed = []
    for i, (name, op, operands) in enumerate(chosen):
        # As in a model, the matrices that share a kernel are parameters, and lie side by side.
        shared = [key for group in backend.adjacent(op) for key in group]
        if op not in entries:
            entries[op] = entry_point(f"case{len(entries)}", op, shared)
            arrays |= {f"parameter.{entries[op].name}.{key}": _bytes(operands[key]) for key in shared}
        given = {key: TensorType.of(operands[key]) for key in op.inputs() if key not in shared}
        arrays |= {f"{i}.{key}": _bytes(operands[key]) for key in given}
        results = cases.expected(op if not target.runs_on.is_gpu else _on_gpu(op, operands, target), operands)
        for key, result in results.items():
            arrays[f"{i}.expected.{key}"] = (result.float() if result.is_floating_point() else result).numpy()
        listed.append(
            Case(
                name,
                entries[op].name,
                {key: Operand(kind.shape, kind.dtype) for key, kind in given.items()},  # type: ignore[arg-type]
                tuple(operands[key] for key in op.scalars),
                {key: kind.dtype for key, kind in op.outputs().items()},
                # Attention rounds its queries to the cache's type for the matrix units.
                cases.tolerance(op)
                * (2 if isinstance(op, ops.PagedAttention | ops.TakenAttention | ops.Sample) else 1),
            )
        )
    arrays["vmfb"] = np.frombuffer(compile_to_bytes(list(entries.values()), backend, target), np.uint8)
    return Suite(describe_build(target, tuned=True), tuple(listed)), arrays


def _on_gpu(op: ops.Op, operands: cases.Operands, target: Target) -> ops.Op:
    """A GPU does not round a few rows."""
    from ..kernels.gpu.tiles import Tiles

    if not isinstance(op, ops.Linear | ops.Experts):
        return op
    most = Tiles(target).wide_rows(op) if isinstance(op, ops.Linear) else 1
    return op.with_wide_inputs() if len(operands["x"]) <= most else op


def entry_point(name: str, op: ops.Op, parameters: Collection[str] = ()) -> EntryPoint:
    """Calls `op` alone. Its inputs, but for `parameters`, and then its scalars are the arguments."""
    entry = EntryPoint(name)
    operands = [
        Value(kind.dtype, kind.shape, f"{name}.{key}")
        if key in parameters
        else entry.add_tensor(kind.dtype, kind.shape)
        for key, kind in op.inputs().items()
    ]
    scalars = [entry.add_scalar() for _ in op.scalars]
    results = add_call(op, [*operands, *scalars], entry.calls)
    entry.results = [(value, value.shape) for value in results if value not in entry.arguments]
    return entry


def _cases(target: Target) -> Iterator[tuple[str, ops.Op, cases.Operands]]:
    fp8 = target.fp8[0]
    linears, on_cpu = cases.linear_ops(fp8), not target.runs_on.is_gpu
    attentions = cases.attention_ops(fp8)
    if target.warpgroups:
        linears, attentions = linears | hopper_cases.linear_ops(), attentions | hopper_cases.attention_ops()
    for name, linear in (cases.with_int8_inputs(linears) if on_cpu else linears).items():
        yield from _by_rows(f"linear {name}", linear, cases.operands_for(linear, max(_ROWS)))
    for name, experts in cases.expert_ops(fp8, int8_inputs=on_cpu).items():
        yield from _by_rows(f"experts {name}", experts, cases.expert_operands(experts, max(_ROWS)))
    for name, attention in attentions.items():
        has_large_tiles = attention.dtype != "f32"
        for batch in [*cases.BATCHES, cases.LONG_BATCH] if has_large_tiles else cases.BATCHES:
            yield f"attention {name}, {batch}", attention, cases.attention_operands(attention, batch)
        # A long list of pages selects the kernel for large batches.
        operands = cases.attention_operands(attention, "decode")
        operands["pages"] = torch.nn.functional.pad(
            operands["pages"], (0, 12288 // attention.cache.page_size)
        )
        yield f"attention {name}, many keys", attention, operands
        if has_large_tiles and target.warpgroups:
            yield f"attention {name}, sharp scores", attention, hopper_cases.sharp_scores(attention)
        if isinstance(attention, ops.Attention):
            yield f"attention {name}, runs", attention, cases.attention_operands(attention, cases.RUNS_BATCH)
        if isinstance(attention, ops.Attention) and name in ("128", "64 in a window") and not on_cpu:
            for batch in ("mixed", cases.PROMPT_BATCH):
                taken = ops.TakenAttention(attention)
                yield f"attention {name}, some rows of {batch}", taken, cases.taken_operands(attention, batch)
        if isinstance(attention, ops.Attention) and has_large_tiles and target.warpgroups:
            operands = cases.attention_operands(attention, cases.PROMPT_BATCH)
            yield f"attention {name}, {cases.PROMPT_BATCH}", attention, operands
            yield f"attention {name}, many rows", attention, hopper_cases.many_single_rows(attention)
            yield f"attention {name}, split prompts", attention, hopper_cases.split_prompts(attention)
    for name, indexer in indexer_ops(fp8).items():
        for batch in indexer_batches(indexer):
            yield f"indexer {name}, {batch}", indexer, indexer_operands(indexer, batch)
    for name, net in cases.recurrent_ops().items():
        for batch in cases.BATCHES:
            yield f"{name}, {batch}", net, cases.recurrent_operands(net, batch)
    for name, dense in cases.DENSE_OPS.items():
        for sizes in cases.DENSE_SIZES:
            yield f"dense attention {name}, {sizes[2]} keys", dense, cases.dense_operands(dense, *sizes)
    for name, texts in cases.TEXT_OPS.items():
        yield f"text attention {name}", texts, cases.text_operands(texts)
    for name, op in cases.small_ops(fp8).items():
        yield name, op, cases.operands_for(op, 9)
    for size in (320, 9001):
        yield f"sample from {size}", ops.Sample(size), cases.sample_operands(size)


def _by_rows(name: str, op: ops.Op, most: cases.Operands) -> Iterator[tuple[str, ops.Op, cases.Operands]]:
    by_row = [key for key, kind in op.inputs().items() if kind.shape[:1] == (ROWS,)]
    for rows in _ROWS:
        yield f"{name}, {rows} rows", op, most | {key: most[key][:rows] for key in by_row}


def _bytes(tensor: torch.Tensor) -> Any:
    return tensor.contiguous().flatten().view(torch.uint8).numpy()
