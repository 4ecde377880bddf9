"""Runs the bundle of a plain torch module."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import checks
from .bundle import cases
from .bundle.file_names import CASES, MLIR
from .bundle.folder import check_files, unchanged
from .bundle.manifest import Manifest
from .bundle.signature import ENTRY_POINT, Argument
from .device.hal import NUMPY_TYPES
from .device.program import Program
from .device.selfcheck import check_once
from .device.steps import Call, Plan, RecordedSteps
from .device.weights import load_program
from .errors import BundleError, DeviceError, OptionError, RequestError

_STORED_TYPES = NUMPY_TYPES | {"bool": np.dtype(np.bool_)}
#: NumPy itself has no bf16, so users give and get float32.
_USER_TYPES = _STORED_TYPES | {"bf16": np.dtype(np.float32)}


def load_module(bundle: str | os.PathLike[str], *, threads: int | None = None, check: bool = True) -> Module:
    """Loads what `tank_export.build_module` wrote. `check` is as for `load`."""
    if threads is not None:
        checks.integer("threads", threads, 1, OptionError)
    folder = Path(bundle)
    with unchanged(folder) as manifest:
        if manifest.module is None:
            raise BundleError(f"{folder} holds a language model, not a plain module. Use `load`.")
        if check:
            check_files(folder, manifest, manifest.files.keys() - {MLIR, CASES})
        module = Module(manifest, load_program(folder, manifest, threads))
        if check and CASES in manifest.files:
            check_once(manifest, lambda: _find_fault(module, folder))
        return module


def _find_fault(module: Module, folder: Path) -> str | None:
    check_files(folder, module.manifest, {CASES})
    outcomes = cases.outcomes(module, module.manifest, folder / CASES)
    return next((f"with {each.name}, {each.fault}" for each in outcomes if each.fault), None)


class DeviceArray:
    """A tensor that stays on the device of the module that made it."""

    def __init__(self, module: Module, view: Any, dtype: str) -> None:
        self._module, self._view, self.dtype = module, view, dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._view.shape)

    def numpy(self) -> NDArray[Any]:
        """A copy on the host."""
        with self._module._lock:
            array = self._module._program.device.download(self._view, _STORED_TYPES[self.dtype])
        return array.astype(_USER_TYPES[self.dtype], copy=False)

    @functools.cached_property
    def _extremes(self) -> NDArray[np.int64]:
        return _extremes(self.numpy())

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)})"


class Module:
    """What `load_module` returns. Any number of threads may call it, and they take turns."""

    def __init__(self, manifest: Manifest, program: Program) -> None:
        assert manifest.module
        self.manifest, self._signature = manifest, manifest.module
        self._program, self._lock = program, threading.Lock()
        # On a GPU a recording for each shape would be a graph that is seldom used again.
        records = self._signature.is_recorded and program.reflection(f"{ENTRY_POINT}.record") is not None
        self._steps = RecordedSteps(program) if records and not program.device.driver.is_gpu else None

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """An array, or a flat tuple of them. If any input is a `DeviceArray`, so is each result."""
        on_device = any(isinstance(given, DeviceArray) for given in (*inputs, *named.values()))
        if self._steps and not on_device:
            return self._replay(self._steps, *self._checked_inputs(inputs, named))
        placed = self.to_device(*inputs, **named)
        with self._lock, self._program.device.driver.waiting():
            try:
                views = self._program.run(ENTRY_POINT, *(array._view for array in placed))
            except (RuntimeError, ValueError, IndexError) as error:
                raise DeviceError(f"The module failed: {str(error).splitlines()[0][-300:]}") from None
        if self._signature.guards:
            *views, counts = views
            if (failed := np.flatnonzero(DeviceArray(self, counts, "i64").numpy())).size:
                raise RequestError(f"With these inputs, {self._signature.guards[failed[0]]}.")
        outputs = zip(views, self._signature.outputs, strict=True)
        results: Sequence[Any] = [DeviceArray(self, view, output.dtype) for view, output in outputs]
        if not on_device:
            results = [result.numpy() for result in results]
        return tuple(results) if self._signature.returns_tuple else results[0]

    def to_device(self, /, *inputs: Any, **named: Any) -> tuple[DeviceArray, ...]:
        """Checks the inputs of a call, and returns them in order, on the device."""
        return tuple(map(self._placed, self._signature.inputs, self._checked_inputs(inputs, named)[0]))

    def _replay(self, steps: RecordedSteps, arrays: list[NDArray[Any]], sizes: Mapping[str, int]) -> Any:
        """Records an encoder's commands once for each shape in a workspace that it keeps."""
        given = {argument.name: x for argument, x in zip(self._signature.inputs, arrays, strict=True)}
        (output,), shapes = self._signature.outputs, {name: x.shape for name, x in given.items()}
        shapes[output.name] = tuple(size if isinstance(size, int) else sizes[size] for size in output.shape)
        call = Call(self._program, ENTRY_POINT, list(given), [output.name])
        plan = Plan([call], shapes, wanted={output.name: np.float32})
        with self._lock:
            collect = steps.submit(self._program, (ENTRY_POINT, *shapes.values()), lambda: plan, given)
            return collect(0)[output.name].copy()

    def _checked_inputs(
        self, inputs: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, int]]:
        """Returns the arguments in order, and the dynamic sizes."""
        arguments = self._signature.inputs
        arrays = list(map(self._checked, arguments, self._in_order(inputs, named)))
        sizes = self._signature.check_shapes([array.shape for array in arrays])
        for argument, array in zip(arguments, arrays, strict=True):
            rows = sizes[argument.indexes] if argument.indexes else argument.table_rows
            if rows is not None:
                extremes = array._extremes if isinstance(array, DeviceArray) else _extremes(array)
                checks.within(argument.name, extremes, 0, rows - 1, "its embedding's rows")
        return arrays, sizes

    def _in_order(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = [argument.name for argument in self._signature.inputs]
        if len(inputs) > len(names) or named.keys() != set(names[len(inputs) :]):
            given = ", ".join([f"{len(inputs)} by position", *named])
            raise RequestError(f"The module takes {', '.join(names) or 'no arguments'}, and got {given}.")
        return [*inputs, *(named[name] for name in names[len(inputs) :])]

    def _checked(self, argument: Argument, given: Any) -> Any:
        name, wanted = argument.name, _USER_TYPES[argument.dtype]
        if isinstance(given, DeviceArray):
            if given._module is not self:
                raise RequestError(f"{name} belongs to another loaded module. Pass its `.numpy()`.")
            if given.dtype != argument.dtype:
                raise RequestError(f"{name} must be {argument}, not {given.dtype}.")
        else:
            try:
                given = np.asarray(given)
            except (ValueError, TypeError, RuntimeError):
                raise RequestError(f"{name} must be a NumPy array of {wanted}.") from None
            if argument.dtype == "bf16" and given.dtype.name == "bfloat16":
                given = given.astype(np.float32)
            if given.dtype != wanted:
                raise RequestError(f"{name} must be {wanted}, not {given.dtype}. Convert it with `.astype`.")
        return given

    def _placed(self, argument: Argument, array: Any) -> DeviceArray:
        if isinstance(array, DeviceArray):
            return array
        raw = array.astype(_STORED_TYPES[argument.dtype], copy=False)
        with self._lock:
            view = self._program.device.upload(raw, "u8" if argument.dtype == "bool" else argument.dtype)
        return DeviceArray(self, view, argument.dtype)


def _extremes(array: NDArray[Any]) -> NDArray[np.int64]:
    return np.array([array.min(initial=0), array.max(initial=0)], np.int64)
