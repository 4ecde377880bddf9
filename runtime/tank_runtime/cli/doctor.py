"""`tank doctor`: this machine's devices, drivers and versions, and what is wrong with them."""

from __future__ import annotations

import argparse
import itertools
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import versions
from ..errors import OptionError
from . import common

if TYPE_CHECKING:
    from ..machine.driver import Driver
    from ..verify.kernels import Outcome, Suite

_ALSO_LISTED = (versions.SERVING, "numpy", "tokenizers", "gguf", "ray")


def add_command(subparsers: Any) -> None:
    parser = common.new_command(subparsers, "doctor", "report devices, drivers and versions", run)
    add = parser.add_argument_group("checking the kernels").add_argument
    add("--kernels", action="store_true", help="also run every kernel on the device, against its reference")
    add("--target", metavar="NAME", help="whose kernels (default: auto)")
    add("--only", metavar="TEXT", help="the cases whose names hold this text")
    add("--record", type=Path, metavar="FILE", help="only save the compiled cases; needs no device")
    add("--reference", type=Path, metavar="FILE", help="run saved cases; needs no torch and no compiler")


def run(args: argparse.Namespace) -> int:
    import msgspec

    from ..bundle.sizing import format_bytes
    from ..machine.drivers import DRIVERS, find_gpu

    _check_options(args)
    if args.record:
        from ..verify.kernels import KEY
        from ..verify.reference import write_recording

        write_recording(args.record, KEY, *_suite(args))
        common.print_result(args, {"reference": args.record})
        return 0
    installed = versions.tool_versions([*versions.BUILDING, *_ALSO_LISTED])
    drivers, devices = dict.fromkeys(DRIVERS, "no device"), list[dict[str, Any]]()
    problems, notes = list(_install_problems(installed)), list[str]()
    for name, driver in DRIVERS.items():
        if target := driver.present_target():
            about = {"name": driver.description(), "free_bytes": driver.free_bytes()}
            devices.append({"target": target, "driver": name} | about)
            drivers[name] = _try_driver(driver, problems)
            notes += driver.notes()
        elif driver.device_file and Path(driver.device_file).exists():
            advice = f"Check {driver.library}, and which devices are visible."
            notes.append(f"{driver.device_file} exists, but no GPU answers. {advice}")
    report = {
        "tank": versions.own_version(),
        "install": "full" if versions.FULL in installed else "serving only",
        "python": platform.python_version(),
        "system": platform.platform(),
        "auto_target": find_gpu() or "cpu",
    }
    outcomes: list[Outcome] = []
    if args.kernels and not problems:
        report["kernels_for"], outcomes = _check_kernels(args, problems)
    if args.json:
        lists: dict[str, Any] = {"devices": devices, "drivers": drivers, "versions": installed}
        if args.kernels:
            lists["kernels"] = [
                msgspec.json.decode(msgspec.json.encode(each)) | {"passed": each.passed} for each in outcomes
            ]
        common.print_json(report | lists | {"problems": problems, "notes": notes})
        return int(bool(problems))
    rows = list(report.items())
    for device in devices:
        free = "" if device["free_bytes"] is None else f", {format_bytes(device['free_bytes'])} free"
        rows.append((f"device {device['target']}", f"{device['name']}{free}"))
    rows += [(f"driver {name}", state) for name, state in drivers.items()]
    rows += installed.items()
    for kind, group in itertools.groupby(outcomes, key=lambda each: each.name.partition(",")[0]):
        members = list(group)
        worst = max(members, key=lambda each: each.error)
        passed = f"{sum(each.passed for each in members)} of {len(members)} pass"
        rows.append((kind, f"{passed}; error {worst.error:.1e}, allowed {worst.tolerance:.0e}"))
    common.print_table(rows)
    print("", *(f"Note: {note}" for note in notes), sep="\n")
    print("\n".join(f"Problem: {problem}" for problem in problems) or "No problems found.")
    return int(bool(problems))


def _check_options(args: argparse.Namespace) -> None:
    for name in ("target", "only", "record", "reference"):
        if getattr(args, name) is not None and not args.kernels:
            raise OptionError(f"--{name} has no effect without --kernels.")
        if getattr(args, name) is not None and args.reference and name != "reference":
            raise OptionError(f"--{name} concerns making the cases, so it cannot go with --reference.")
    if args.record:
        from ..bundle.outputs import check_report

        check_report(args.record, "recording")


def _suite(args: argparse.Namespace) -> tuple[Suite, dict[str, Any]]:
    from ..verify.kernels import KEY, Suite
    from ..verify.reference import read_recording

    if args.reference:
        return read_recording(args.reference, KEY, Suite, "tank doctor --kernels")
    builder = common.require_builder("--kernels without --reference")
    return builder.record_kernels(args.target or "auto", args.only)


def _check_kernels(args: argparse.Namespace, problems: list[str]) -> tuple[str, list[Outcome]]:
    """The target and each case's outcome. What failed is added to `problems`."""
    from ..verify.kernels import run_suite

    (suite, arrays), outcomes = _suite(args), []
    with common.progress(len(suite.cases), "Running kernels", "case") as bar:
        for each in run_suite(suite, arrays):
            outcomes.append(each)
            bar.update()
            if each.failure:
                problems.append(f"{each.name} failed, so later cases were not run: {each.failure}")
            elif not each.passed:
                problems.append(
                    f"{each.name} is off by {each.error:.2g}, where {each.tolerance:.2g} is allowed."
                )
    return suite.compiled.target, outcomes


def _try_driver(driver: Driver, problems: list[str]) -> str:
    """Returns its state in words. A failure is also added to `problems`."""
    try:
        from ..device.hal import open_device

        open_device(driver, None, False)
    except Exception as error:  # A broken install can raise anything, and reporting that is the point.
        cause = str(error).rstrip(".")
        problems.append(
            f"IREE's {driver.name} driver fails: {cause}. Check that {driver.library} is installed."
        )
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
