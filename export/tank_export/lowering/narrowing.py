"""Computes the end of a pass only for the rows whose logits are wanted.

A model picks those rows after its last layer. Nothing else reads what that layer computes after attention,
so the picking can move ahead of it, and a prompt's other rows skip most of a layer. Where a backend can, they
skip that attention too. Layers that only read an earlier layer's cache, as in Gemma 4, are skipped whole.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sharktank_like import ops
from sharktank_like.ops.batching import ROWS

from .graph import Call, EntryPoint, Value, add_call

#: Each row of what these give depends only on that row of their inputs.
_ROWWISE = (ops.AddGated, ops.AddNorm, ops.Experts, ops.GateInput, ops.Join, ops.Linear, ops.LoraDelta)
#: It stands among the calls that read a value, if the entry point returns that.
_CALLER = -1


def narrowed(entry: EntryPoint, has_kernels: Callable[[ops.Op], bool]) -> EntryPoint:
    takes = [i for i, call in enumerate(entry.calls) if isinstance(call.op, ops.TakeRows)]
    if not (takes and (moved := _only_for(entry, takes[0]))):
        return entry
    take = entry.calls[takes[0]]
    if (indices := take.operands["indices"]) not in entry.arguments:  # The rectangular forms take all rows.
        return entry
    calls = [call for i, call in enumerate(entry.calls[: takes[0]]) if i not in moved]
    taken: dict[Value, Value] = {}

    def rows_of(value: Any) -> Value:
        if value not in taken:
            op = ops.TakeRows(value.shape[1], value.dtype)
            (taken[value],) = add_call(op, [value, indices], calls)
        return taken[value]

    for call in (entry.calls[i] for i in sorted(moved)):
        by_row = {name for name, type_ in call.op.inputs().items() if type_.shape[:1] == (ROWS,)}
        # The picked rows need not follow each other, so attention must take them one at a time.
        given = call.operands | {"decode_rows": indices.shape[0] + 1}
        arguments = [
            rows_of(given[name]) if name in by_row else given[name]
            for name in (*call.op.inputs(), *call.op.scalars)
        ]
        results = add_call(call.op, arguments, calls)
        taken |= zip((call.operands[name] for name in call.op.outputs()), results, strict=True)

    # The last of them now writes what the picking did.
    last, picked = calls.pop(), taken[take.operands["x"]]
    operands = {name: take.operands["out"] if v is picked else v for name, v in last.operands.items()}
    calls = [*calls, Call(last.op, operands), *entry.calls[takes[0] + 1 :]]
    return _with_taken_attention(replace(entry, calls=calls), has_kernels)


def _with_taken_attention(entry: EntryPoint, has_kernels: Callable[[ops.Op], bool]) -> EntryPoint:
    """Joins an attention with the picking of its rows, if nothing else reads them."""
    calls, readers = list(entry.calls), _readers(entry)
    for i, call in enumerate(entry.calls):
        if isinstance(call.op, ops.Attention) and has_kernels(joined := ops.TakenAttention(call.op)):
            take, *others = readers[call.operands["out"]] or {_CALLER}
            if not others and take != _CALLER and isinstance(calls[take].op, ops.TakeRows):
                picking = calls.pop(take).operands
                calls[i] = Call(joined, call.operands | {name: picking[name] for name in ("indices", "out")})
                break
    return replace(entry, calls=calls)


def _readers(entry: EntryPoint) -> dict[Value, set[int]]:
    readers = collections.defaultdict(set, {value: {_CALLER} for value, _ in entry.results})
    for i, call in enumerate(entry.calls):
        for name in call.op.inputs():
            readers[call.operands[name]].add(i)
    return readers


def _is_rowwise(op: ops.Op) -> bool:
    if isinstance(op, ops.Attention):
        return not (op.writes_cache or op.softmax.sees_ahead)
    return isinstance(op, _ROWWISE)


def _only_for(entry: EntryPoint, take: int) -> set[int]:
    """The rowwise calls whose results serve nothing but the call `take`."""
    readers, serving = _readers(entry), {take}
    for i in reversed(range(take)):
        call = entry.calls[i]
        own = {
            reader for name in call.op.outputs().keys() - {"cache"} for reader in readers[call.operands[name]]
        }
        if _is_rowwise(call.op) and own and own <= serving:
            serving.add(i)
    return serving - {take}
