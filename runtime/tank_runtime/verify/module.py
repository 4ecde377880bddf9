"""Compares a module's bundle with the results of eager torch that its build recorded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..bundle import cases
from ..bundle.cases import Outcome
from ..bundle.file_names import CASES, PARAMETERS, VMFB
from ..bundle.folder import check_files
from ..bundle.manifest import Manifest
from ..errors import BundleError
from ..module import load_module
from .apart import run_apart
from .parameters import edited_files


@dataclass(frozen=True)
class Report:
    cases: list[Outcome]
    faults: list[str]


def verify_module(folder: Path, manifest: Manifest) -> Report:
    if CASES not in manifest.files:
        raise BundleError(
            f"{folder} holds no results of eager torch to compare with: it is from an earlier release, "
            "was built with verify=False, or accepts no random input. Build it again with `build_module`."
        )
    edited = [name for name in edited_files(folder, manifest) if name in (VMFB, PARAMETERS)]
    check_files(folder, manifest, manifest.files.keys() - edited)
    # An edited program might never end.
    outcomes = [] if VMFB in edited else run_cases(folder, folder / CASES)
    faults = [f"{name} was changed after the build" for name in edited]
    return Report(outcomes, faults + [f"with {case.name}, {case.fault}" for case in outcomes if case.fault])


def run_cases(folder: Path, file: Path) -> list[Outcome]:
    """Runs them in a process of their own, since wrong code can crash."""
    outcomes, crash = run_apart(_run_all, folder, file)
    if unfinished := cases.read_cases(file)[len(outcomes) :]:
        outcomes.append(Outcome(unfinished[0].name, None, f"the compiled module crashes ({crash})"))
    return outcomes


def _run_all(folder: Path, path: Path) -> Iterator[Outcome]:
    module = load_module(folder, check=False)
    return cases.outcomes(module, module.manifest, path)
