"""Runs recorded cases of each kernel on the device, through IREE's driver, against their references."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle.file_names import VMFB
from ..bundle.manifest import Compiled
from ..device.hal import NUMPY_TYPES
from ..device.parameter_index import index_of
from ..device.program import Program, check_hardware
from ..device.weights import fill_parameters
from .numbers import worst_row

#: Names a suite in a file's metadata.
KEY = "tank.kernels.v1"
_PARAMETER = "parameter."


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Case:
    """Case `i` has the arrays `i.INPUT`, as bytes, and `i.expected.OUTPUT`."""

    name: str
    entry_point: str
    inputs: dict[str, Operand]
    scalars: tuple[int, ...]
    #: The dtype of each output. One that is also an input is updated in place.
    outputs: dict[str, str]
    tolerance: float


@dataclass(frozen=True)
class Suite:
    """Its other arrays are "vmfb" and "parameter.NAME"."""

    compiled: Compiled
    cases: tuple[Case, ...]


@dataclass(frozen=True)
class Outcome:
    name: str
    #: The error is infinite if the case could not run.
    error: float
    tolerance: float
    #: In that case, this is the driver's message.
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def run_suite(suite: Suite, arrays: dict[str, NDArray[Any]]) -> Iterator[Outcome]:
    check_hardware(suite.compiled, "The recording", "Record it again with this machine's --target.")
    index = index_of({n.removeprefix(_PARAMETER): a for n, a in arrays.items() if n.startswith(_PARAMETER)})
    with tempfile.TemporaryDirectory(prefix="tank-") as folder:
        Path(folder, VMFB).write_bytes(arrays["vmfb"].tobytes())
        program = Program(Path(folder, VMFB), suite.compiled, index)
    fill_parameters(program, index)
    for i, case in enumerate(suite.cases):
        try:
            results = _run(program, case, {name: arrays[f"{i}.{name}"] for name in case.inputs})
        except (RuntimeError, ValueError, IndexError) as error:
            # A GPU that has faulted fails every later launch too.
            yield Outcome(case.name, math.inf, case.tolerance, str(error).strip()[:600])
            return
        # Padding rows may write to page 0.
        rows = {name: slice(int(name == "cache"), None) for name in results}
        errors = (worst_row(results[n][rows[n]], arrays[f"{i}.expected.{n}"][rows[n]]) for n in results)
        yield Outcome(case.name, max(errors), case.tolerance)


def _run(program: Program, case: Case, inputs: dict[str, NDArray[np.uint8]]) -> dict[str, NDArray[Any]]:
    device = program.device
    views = {
        name: device.upload(inputs[name].view(NUMPY_TYPES[each.dtype]).reshape(each.shape), each.dtype)
        for name, each in case.inputs.items()
    }
    fresh = [name for name in case.outputs if name not in views]
    views |= zip(fresh, program.run(case.entry_point, *views.values(), *case.scalars), strict=True)
    results = {name: device.download(views[name], NUMPY_TYPES[dtype]) for name, dtype in case.outputs.items()}
    return {name: x if x.dtype.kind == "i" else x.astype(np.float32) for name, x in results.items()}
