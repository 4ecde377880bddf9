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
    return [call for call in step.calls if _is_observed(call.op)]


def _is_observed(op: ops.Op) -> bool:
    """A probe runs the others again where it needs their results, so a fault in one shows in the next op."""
    return not (isinstance(op, ops.RopeTable | ops.TakeRows) or op.is_free_torch)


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
    makers = {
        call.operands[name]: call
        for call in step.calls
        for name in call.op.outputs().keys() - call.op.inputs().keys()
        if not _is_observed(call.op)
    }
    entry = EntryPoint(f"probe.{layer}", list(step.arguments), list(step.mutable))
    inputs: dict[int, Value] = {}
    remade: dict[Value, Value] = {}

    def call_again(call: Call) -> list[Value]:
        operands = [given(call.operands[name]) for name in (*call.op.inputs(), *call.op.scalars)]
        return add_call(call.op, operands, entry.calls)

    def given(operand: object) -> object:
        if not isinstance(operand, Value):
            return operand
        if (maker := makers.get(operand)) and isinstance(maker.op, ops.TakeRows):
            # A probe gives the logits of every row, so it takes none out.
            return given(maker.operands["x"])
        if maker and operand not in remade:
            remade.update(
                zip((maker.operands[name] for name in maker.op.outputs()), call_again(maker), strict=True)
            )
        if operand not in site_of:
            return remade.get(operand, operand)
        if site_of[operand] not in inputs:
            inputs[site_of[operand]] = entry.add_tensor(operand.dtype, (None, *operand.shape[1:]))
        return inputs[site_of[operand]]

    # Taking each value in the program's order keeps the recursion above shallow in a deep model.
    needed = {value for i in members for value in calls[i].operands.values() if isinstance(value, Value)}
    for call in reversed(step.calls):
        if not _is_observed(call.op) and any(call.operands[name] in needed for name in call.op.outputs()):
            needed.update(value for value in call.operands.values() if isinstance(value, Value))
    for value in (value for value in makers if value in needed):
        given(value)
    for i in members:
        out = call_again(calls[i])[0]
        entry.results.append((out, out.shape))
    return Probe(entry.name, tuple(inputs), members), entry
