"""The probe program: a bundle's ops with the same kernels, cut apart so that each takes given inputs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from sharktank_like import ops
from tank_runtime.verify.checking import layer_of
from tank_runtime.verify.reference import Probe

from ..compiler import compile_to_bytes
from ..kernels import backend_for
from ..lowering.graph import Call, EntryPoint, Value, add_call
from ..targets import Target


def observed_calls(step: EntryPoint) -> list[Call]:
    """Returns the calls that the eager model shows to its observer."""
    return [call for call in step.calls if not isinstance(call.op, ops.RopeTable | ops.TakeRows)]


def compile_probes(step: EntryPoint, sites: Sequence[str], target: Target) -> tuple[tuple[Probe, ...], bytes]:
    """Returns a probe for each layer, and their VMFB. `sites` names the observed calls of `step`."""
    layers = itertools.groupby(range(len(sites)), key=lambda i: layer_of(sites[i]))
    probes, entries = zip(*(_probe(step, name, tuple(members)) for name, members in layers), strict=True)
    backend = backend_for(target)
    assert backend is not None
    return probes, compile_to_bytes(entries, backend, target)


def _probe(step: EntryPoint, layer: str, members: tuple[int, ...]) -> tuple[Probe, EntryPoint]:
    calls = observed_calls(step)
    site_of = {call.operands["out"]: i for i, call in enumerate(calls)}
    # A probe gives the logits of every row, so it takes none out.
    site_of |= {
        call.operands["out"]: site_of[call.operands["x"]]
        for call in step.calls
        if isinstance(call.op, ops.TakeRows)
    }
    tables = {call.operands["table"]: call for call in step.calls if isinstance(call.op, ops.RopeTable)}
    entry = EntryPoint(f"probe.{layer}", list(step.arguments), list(step.mutable))
    inputs: dict[int, Value] = {}

    def given(operand: object) -> object:
        if not isinstance(operand, Value):
            return operand
        if operand in tables:
            entry.calls.append(tables[operand])
        if operand not in site_of:
            return operand
        if site_of[operand] not in inputs:
            inputs[site_of[operand]] = entry.add_tensor(operand.dtype, (None, *operand.shape[1:]))
        return inputs[site_of[operand]]

    for call in (calls[i] for i in members):
        operands = [given(call.operands[name]) for name in (*call.op.inputs(), *call.op.scalars)]
        out = add_call(call.op, operands, entry.calls)[0]
        entry.results.append((out, out.shape))
    return Probe(entry.name, tuple(inputs), members), entry
