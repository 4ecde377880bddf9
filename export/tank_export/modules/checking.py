"""Checks a module that was just compiled against eager torch, and keeps cases for `tank verify`.

The check runs on the user's example. That may be private, and a bundle gets passed on, so the cases that
the bundle keeps have random inputs in its place.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sharktank_like.formats import WeightFormat
from tank_runtime.bundle import sizing
from tank_runtime.bundle.cases import Case, Outcome, Output, picked, write_cases
from tank_runtime.bundle.file_names import CASES, MLIR
from tank_runtime.bundle.manifest import Manifest
from tank_runtime.device.program import check_hardware
from tank_runtime.errors import CompileError, DeviceError
from tank_runtime.verify.module import run_cases

from ..disk.scratch import scratch_folder
from ..tolerances import least_tolerance
from .exporting import ExportedModule, Forward
from .noise import Noisy, allowance
from .sites import named_ops, summary
from .trials import stand_ins, trials

_Recorded = tuple[Case, dict[str, NDArray[Any]]]
#: Eager torch runs with noise a few times. It runs many times before a difference counts as a fault, and a
#: middling number of times for a bundle that is first checked on another machine.
_FEW_RUNS, _SOME_RUNS, _MANY_RUNS = 2, 6, 12
#: The bundle keeps this many values of each output, and cases until their inputs take this many bytes.
_KEPT_VALUES, _KEPT_BYTES = 2**14, 2**23


def check_bundle(folder: Path, manifest: Manifest, exported: ExportedModule) -> None:
    """Raises if the bundle's results are not those of eager torch. Otherwise adds the cases to `folder`."""
    assert manifest.module and manifest.compiled
    signature, examples, forward = manifest.module, exported.examples, exported.make_reference()
    on_gpu = sizing.on_gpu(manifest) or not all(x.is_cpu for x in examples)
    floor = least_tolerance([exported.weight_format] if exported.weight_format else [], on_gpu)

    def record(inputs: Sequence[Tensor], runs: int, refusals: list[str]) -> Iterator[_Recorded]:
        cases = trials(signature, inputs)
        if inputs is examples:
            cases = itertools.chain([("the example", [list(examples)])], cases)
        return _record(cases, forward, runs, floor, refusals)

    random_inputs = stand_ins(signature, examples)
    refusals: list[str] = []
    try:
        check_hardware(manifest.compiled, folder)
        own = list(record(examples, _FEW_RUNS, refusals))
        kept = _within_budget(record(random_inputs, _FEW_RUNS, []))
        outcomes = _run(folder, own + kept)
        if any(outcome.fault for outcome in outcomes[: len(own)]):
            own = list(record(examples, _MANY_RUNS, []))
            outcomes = _run(folder, own + kept)
    except DeviceError:
        _note(
            f"{exported.name} cannot run here, so it is not checked. Run `tank verify` on {manifest.target}."
        )
        kept = _within_budget(record(random_inputs, _SOME_RUNS, []))
    else:
        if refusals and len(own) < (3 if signature.sizes else 1):
            what = "at other sizes" if own else "at all"
            _note(f"The module is not checked {what}, as eager torch fails: {refusals[0]}")
        _raise_first_fault(folder, exported, outcomes[: len(own)])
        # Random inputs may leave the module's domain, as unsorted bounds do, where any result is right.
        kept = [case for case, outcome in zip(kept, outcomes[len(own) :], strict=False) if not outcome.fault]
    if kept:
        _write(folder / CASES, kept, _KEPT_VALUES)
    else:
        _note(f"Random inputs do not suit {exported.name}, so its bundle has no cases for `tank verify`.")


def check_cases(
    name: str,
    forward: Forward,
    inputs: Mapping[str, list[Tensor]],
    form: WeightFormat | None,
    folder: Path,
    manifest: Manifest,
) -> None:
    """As `check_bundle`, for a program whose builder names the cases. The bundle keeps them all."""
    assert manifest.compiled
    floor, refusals = least_tolerance([form] if form else [], sizing.on_gpu(manifest)), list[str]()
    cases = [(case, [given]) for case, given in inputs.items()]
    recorded = list(_record(cases, forward, _SOME_RUNS, floor, refusals))
    if refusals:
        raise CompileError(f"Eager torch cannot run {name}: {refusals[0]}")
    try:
        check_hardware(manifest.compiled, folder)
        failed = next((outcome for outcome in _run(folder, recorded) if outcome.fault), None)
    except DeviceError:
        _note(f"{name} cannot run here, so it is not checked. Run `tank verify` on {manifest.target}.")
    else:
        if failed:
            raise CompileError(
                f"The compiled {name} differs from eager torch: with {failed.name}, {failed.fault}."
            )
    _write(folder / CASES, recorded, _KEPT_VALUES)


def _run(folder: Path, recorded: Sequence[_Recorded]) -> list[Outcome]:
    with scratch_folder() as scratch:
        _write(scratch / CASES, recorded, sys.maxsize)
        return run_cases(folder, scratch / CASES)


def _raise_first_fault(folder: Path, exported: ExportedModule, outcomes: Sequence[Outcome]) -> None:
    if failed := next((outcome for outcome in outcomes if outcome.fault), None):
        ops = named_ops((folder / MLIR).read_text(encoding="utf-8"))[:600]
        resized = exported.signature.sizes and failed is not outcomes[0]
        advice = "If it is not meant for such sizes, narrow its `Dim`s. " if resized else ""
        raise CompileError(
            f"The compiled {exported.name} differs from eager torch: with {failed.name}, {failed.fault}. "
            f"Its ops are {ops or 'none'}. {advice}verify=False skips this check."
        )


def _record(
    cases: Iterable[tuple[str, list[list[Tensor]]]],
    forward: Forward,
    runs: int,
    floor: float,
    refusals: list[str],
) -> Iterator[_Recorded]:
    """Runs eager torch on each case. One that it refuses is left out, and the reason added to `refusals`."""
    for name, choices in cases:
        for inputs in choices:
            try:
                wanted = _call(forward, inputs)
            except Exception as error:
                refusals.append(summary(error))
                continue
            noisy = []
            for run in range(runs):
                with contextlib.suppress(Exception):  # Noise may take a value out of an op's domain.
                    noisy.append(_call(forward, inputs, Noisy(run)))
            arrays, outputs = {f"input.{i}": _array(x) for i, x in enumerate(inputs)}, []
            for i, result in enumerate(wanted):
                allowed, spare = allowance(result, [each[i] for each in noisy], floor)
                arrays |= {f"wanted.{i}": _array(result), f"allowed.{i}": _array(allowed)}
                outputs.append(Output(tuple(result.shape), spare))
            yield Case(name, tuple(outputs)), arrays
            break


def _call(forward: Forward, inputs: Sequence[Tensor], noise: Noisy | None = None) -> list[Tensor]:
    given = [(noise.perturb(x) if noise else x).clone() for x in inputs]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), noise or contextlib.nullcontext():
        results = forward(*given)
    return [result.detach().cpu() for result in results]


def _array(x: Tensor) -> NDArray[Any]:
    return np.array((x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True), order="C")


def _within_budget(recorded: Iterable[_Recorded]) -> list[_Recorded]:
    """Returns the first case, and those others that fit."""
    kept: list[_Recorded] = []
    left = _KEPT_BYTES
    for case, arrays in recorded:
        size = sum(array.nbytes for name, array in arrays.items() if name.startswith("input")) if kept else 0
        if size <= left:
            left -= size
            kept.append((case, arrays))
    return kept


def _write(path: Path, recorded: Sequence[_Recorded], most: int) -> None:
    arrays = {
        f"{i}.{name}": array if name.startswith("input") else picked(array, most)
        for i, (_, named) in enumerate(recorded)
        for name, array in named.items()
    }
    write_cases(path, [case for case, _ in recorded], arrays)


def _note(message: str) -> None:
    print(message, file=sys.stderr)
