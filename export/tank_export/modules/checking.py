"""Checks a module that was just compiled against eager torch, and keeps the results for `tank verify`."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tank_runtime.bundle import sizing
from tank_runtime.bundle.cases import Case, Output, picked, write_cases
from tank_runtime.bundle.file_names import CASES, MLIR
from tank_runtime.bundle.manifest import Manifest
from tank_runtime.bundle.signature import Signature
from tank_runtime.device.program import check_hardware
from tank_runtime.errors import CompileError, DeviceError
from tank_runtime.verify.module import run_cases

from ..disk.scratch import scratch_folder
from ..tolerances import least_tolerance
from .exporting import ExportedModule, Forward
from .noise import Noisy, allowance
from .sites import named_ops, summary
from .trials import trials

_Recorded = tuple[Case, dict[str, NDArray[Any]]]
#: Eager torch runs with noise twice. Before a difference counts as a fault, it runs twelve times.
_RUNS = (2, 12)
#: The bundle keeps this many values of each output, and cases until their inputs take this many bytes.
_KEPT_VALUES, _KEPT_BYTES = 2**14, 2**23


def check_bundle(folder: Path, manifest: Manifest, exported: ExportedModule) -> None:
    """Raises if the bundle's results are not those of eager torch. Otherwise adds the cases to `folder`."""
    assert manifest.module and manifest.compiled
    root, examples, forward = exported.name, exported.examples, exported.make_reference()
    on_gpu = sizing.on_gpu(manifest) or not all(x.is_cpu for x in examples)
    floor = least_tolerance([exported.weight_format] if exported.weight_format else [], on_gpu)
    for runs in _RUNS:
        recorded = list(_record(manifest.module, forward, examples, runs, floor))
        if not recorded:
            return
        with scratch_folder() as scratch:
            _write(scratch / CASES, recorded, sys.maxsize)
            try:
                check_hardware(manifest.compiled, folder)
                outcomes = run_cases(folder, scratch / CASES)
            except DeviceError:
                _note(
                    f"{root} cannot run here, so it is not checked. Run `tank verify` on {manifest.target}."
                )
                outcomes, recorded = [], list(_record(manifest.module, forward, examples, 6, floor))
        if not (failed := next((outcome for outcome in outcomes if outcome.fault), None)):
            break
    else:
        assert failed
        ops = named_ops((folder / MLIR).read_text(encoding="utf-8"))[:600]
        resized = manifest.module.sizes and failed is not outcomes[0]
        advice = "If it is not meant for such sizes, narrow its `Dim`s. " if resized else ""
        raise CompileError(
            f"The compiled {root} differs from eager torch: with {failed.name}, {failed.fault}. "
            f"Its ops are {ops or 'none'}. {advice}verify=False skips this check."
        )
    _write(folder / CASES, list(_within_budget(recorded)), _KEPT_VALUES)


def _record(
    signature: Signature, forward: Forward, examples: Sequence[Tensor], runs: int, floor: float
) -> Iterator[_Recorded]:
    """Leaves out what eager torch refuses, so that compiled code never sees an index that is out of range."""
    refusals, count = [], 0
    for name, choices in trials(signature, examples):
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
            count += 1
            yield Case(name, tuple(outputs)), arrays
            break
    if refusals and count < (3 if signature.sizes else 1) and runs == _RUNS[0]:
        what = "at other sizes" if count else "at all"
        _note(f"The module is not checked {what}, as eager torch fails: {refusals[0]}")


def _call(forward: Forward, inputs: Sequence[Tensor], noise: Noisy | None = None) -> list[Tensor]:
    given = [(noise.perturb(x) if noise else x).clone() for x in inputs]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), noise or contextlib.nullcontext():
        results = forward(*given)
    return [result.detach().cpu() for result in results]


def _array(x: Tensor) -> NDArray[Any]:
    return np.array((x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True), order="C")


def _within_budget(recorded: Sequence[_Recorded]) -> Iterator[_Recorded]:
    """The example's case, and those others that fit."""
    left = _KEPT_BYTES
    for i, (case, arrays) in enumerate(recorded):
        size = sum(array.nbytes for name, array in arrays.items() if name.startswith("input"))
        if not i or size <= left:
            left -= size if i else 0
            yield case, arrays


def _write(path: Path, recorded: Sequence[_Recorded], most: int) -> None:
    arrays = {
        f"{i}.{name}": array if name.startswith("input") else picked(array, most)
        for i, (_, named) in enumerate(recorded)
        for name, array in named.items()
    }
    write_cases(path, [case for case, _ in recorded], arrays)


def _note(message: str) -> None:
    print(message, file=sys.stderr)
