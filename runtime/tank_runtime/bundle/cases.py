"""Calls of a module with the results of eager torch, which its build records in the bundle."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from ..errors import TankError
from .manifest import Manifest

_KEY = "tank.cases.v1"


@dataclass(frozen=True)
class Output:
    shape: tuple[int, ...]
    #: How many values may be off. Where rounding decides, as in an argmax, not every close call is foreseen.
    spare: int


@dataclass(frozen=True)
class Case:
    """One call. Case `i` has the arrays `i.input.j`, and for each output `i.wanted.j` and `i.allowed.j`."""

    name: str
    outputs: tuple[Output, ...]


@dataclass(frozen=True)
class Outcome:
    name: str
    #: The largest difference, as a share of what is allowed for that value. None if it has no size.
    load: float | None
    fault: str | None = None


def picked(array: NDArray[Any], count: int) -> NDArray[Any]:
    """At most `count` values, from the first to the last at even steps."""
    flat = array.reshape(-1)
    return flat if flat.size <= count else flat[np.linspace(0, flat.size - 1, count).astype(np.int64)]


def write_cases(path: Path, cases: Sequence[Case], arrays: dict[str, NDArray[Any]]) -> None:
    path.write_bytes(safetensors.numpy.save(arrays, {_KEY: msgspec.json.encode(cases).decode()}))


def outcomes(module: Callable[..., Any], manifest: Manifest, path: Path) -> Iterator[Outcome]:
    with safetensors.safe_open(path, framework="np") as file:
        for place, case in enumerate(read_cases(path)):
            yield _run(module, manifest, case, place, file)


def read_cases(path: Path) -> list[Case]:
    with safetensors.safe_open(path, framework="np") as file:
        return msgspec.json.decode(file.metadata()[_KEY], type=list[Case])


def _run(module: Callable[..., Any], manifest: Manifest, case: Case, place: int, file: Any) -> Outcome:
    signature = manifest.module
    assert signature
    try:
        results = module(*(file.get_tensor(f"{place}.input.{i}") for i in range(len(signature.inputs))))
    except TankError as error:
        return Outcome(case.name, None, f"the call fails ({error})")
    results, loads = results if signature.returns_tuple else (results,), [0.0]
    if len(results) != len(case.outputs):
        return Outcome(case.name, None, f"it has {len(results)} results, and eager torch {len(case.outputs)}")
    for i, (result, output) in enumerate(zip(results, case.outputs, strict=True)):
        if result.shape != output.shape:
            fault = f"output{i} has the shape {list(result.shape)}, and in eager torch {list(output.shape)}"
            return Outcome(case.name, None, fault)
        wanted, allowed = (file.get_tensor(f"{place}.{kind}.{i}") for kind in ("wanted", "allowed"))
        got = picked(result, wanted.size)
        each = _loads(got, wanted, allowed)
        if (count := int((each > 1).sum())) > output.spare:
            worst = each.argmax()
            fault = (
                f"{count:,} of {each.size:,} values of output{i} differ, "
                f"such as {got[worst]!s} where eager torch has {wanted[worst]!s}"
            )
            return Outcome(case.name, float(each[worst]) if np.isfinite(each[worst]) else None, fault)
        loads.append(float(each.max(initial=0, where=each <= 1)))
    return Outcome(case.name, max(loads))


def _loads(got: NDArray[Any], wanted: NDArray[Any], allowed: NDArray[np.float32]) -> NDArray[np.float64]:
    """Each difference as a share of what is allowed. A NaN matches only a NaN."""
    with np.errstate(all="ignore"):
        free = (got == wanted) | (np.isnan(got) & np.isnan(wanted)) | np.isinf(allowed)
        loads = np.abs(got.astype(np.float64) - wanted) / allowed
    return np.where(free, 0, np.where(np.isnan(loads), np.inf, loads))
