"""`tank doctor`: this machine's devices, drivers and versions, and what is wrong with them."""

from __future__ import annotations

import argparse
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import versions
from . import common

_ALSO_LISTED = (versions.SERVING, "numpy", "tokenizers", "gguf", "ray")
_VECTOR_FEATURES = ("avx2", "f16c", "fma", "avx512f", "avx512bw", "asimd")
#: For each GPU driver of IREE: a file that shows the hardware, and what its runtime is called.
_GPUS = {"cuda": ("/dev/nvidiactl", "NVIDIA's libcuda.so.1"), "hip": ("/dev/kfd", "ROCm's libamdhip64.so")}


def add_command(subparsers: Any) -> None:
    common.new_command(subparsers, "doctor", "report devices, drivers and versions", run)


def run(args: argparse.Namespace) -> int:
    from .. import hardware
    from ..sizing import format_bytes

    installed = versions.tool_versions([*versions.BUILDING, *_ALSO_LISTED])
    devices, drivers = _devices(), {}
    for driver in ("local-task", *_GPUS):
        present = any(device["driver"] == driver for device in devices)
        drivers[driver] = _try_driver(driver) if present else "no device"
    problems = [*_install_problems(installed), *_driver_problems(drivers)]
    notes = list(_notes(devices, drivers))
    report = {
        "tank": versions.own_version(),
        "install": "full" if versions.FULL in installed else "serving only",
        "python": platform.python_version(),
        "system": platform.platform(),
        "auto_target": hardware.find_gpu() or "cpu",
    }
    if args.json:
        lists = {"devices": devices, "drivers": drivers, "versions": installed}
        common.print_json(report | lists | {"problems": problems, "notes": notes})
        return int(bool(problems))
    rows = list(report.items())
    for device in devices:
        free = "" if device["free_bytes"] is None else f", {format_bytes(device['free_bytes'])} free"
        rows.append((f"device {device['target']}", f"{device['name']}{free}"))
    rows += [(f"driver {name}", state) for name, state in drivers.items()]
    common.print_table([*rows, *installed.items()])
    print("", *(f"Note: {note}" for note in notes), sep="\n")
    print("\n".join(f"Problem: {problem}" for problem in problems) or "No problems found.")
    return int(bool(problems))


def _devices() -> list[dict[str, Any]]:
    """The CPU, and the GPU of each maker that a bundle would run on."""
    from .. import hardware

    features = [feature for feature in _VECTOR_FEATURES if feature in hardware.cpu_features()]
    cpu = f"{hardware.cpu_architecture()}, {hardware.cpu_count()} cores, {' '.join(features) or 'no SIMD'}"
    found = [("cpu", "local-task", cpu)]
    if target := hardware.cuda_gpu():
        found.append((target, "cuda", hardware.cuda_description()))
    if target := hardware.hip_gpu():
        found.append((target, "hip", "AMD GPU"))
    return [
        {"target": target, "driver": driver, "name": name, "free_bytes": hardware.free_bytes(driver)}
        for target, driver, name in found
    ]


def _try_driver(driver: str) -> str:
    try:
        from ..device import open_device

        open_device(driver, None, False)
    except Exception as error:  # A broken install can raise anything, and reporting that is the point.
        return f"fails: {error}"
    return "works"


def _install_problems(installed: dict[str, str]) -> Iterator[str]:
    if versions.FULL in installed and versions.SERVING in installed:
        yield (
            f"{versions.FULL} and {versions.SERVING} are both installed, and share their files. "
            "Uninstall both, and install one."
        )
    runtime, compiler = installed.get(versions.IREE_RUNTIME), installed.get(versions.IREE_COMPILER)
    if runtime and compiler and runtime.split(".")[:2] != compiler.split(".")[:2]:
        yield f"IREE's runtime is {runtime} and its compiler {compiler}. Install tank again to match them."


def _driver_problems(drivers: dict[str, str]) -> Iterator[str]:
    for name, state in drivers.items():
        if state.startswith("fails"):
            advice = f"Check that {_GPUS[name][1]} is installed" if name in _GPUS else "Install tank again"
            yield f"IREE's {name} driver {state.rstrip('.')}. {advice}."


def _notes(devices: list[dict[str, Any]], drivers: dict[str, str]) -> Iterator[str]:
    from .. import hardware

    if "avx2" not in hardware.cpu_features():
        yield "This CPU has no AVX2, so it gets IREE's own code, which is far slower than tank's kernels."
    for name, (node, library) in _GPUS.items():
        if drivers[name] == "no device" and Path(node).exists():
            yield f"{node} exists, but no GPU answers. Check {library}, and which devices are visible."
    for device in devices:
        if device["driver"] == "cuda" and int(device["target"][3:]) < 80:
            yield f"{device['target']} is older than sm_80, so tank does not use it."
