"""`tank verify`: a bundle against the eager model, layer by layer, or a plain module against eager torch."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..bundle.file_names import BUNDLE_FILES, MLIR, PARAMETERS, VMFB
from ..errors import BundleError, OptionError
from . import common
from .common import flag

if TYPE_CHECKING:
    from ..bundle.manifest import Manifest
    from ..verify.checking import Report

#: Build options that a manifest cannot hold, and that --against needs to repeat the build.
_REPEATED = {"calibration": "FILE", "merge_lora": "PATH", "rope_theta": "N", "trust_remote_code": None}
_REPEATED |= {"calibration_samples": "N", "calibration_length": "N"}
_RECORDING = ("against", "prompt", "prompt_tokens", "decode_tokens", "record", *_REPEATED)


def add_command(subparsers: Any) -> None:
    parser = common.new_command(subparsers, "verify", "compare a bundle with the eager model by layer", run)
    add, count = parser.add_argument, common.at_least(1)
    add("bundle", metavar="BUNDLE", type=Path)
    add("--against", metavar="SOURCE", help="take the eager model's weights from here, not from the bundle")
    add("--prompt", metavar="TEXT", help="the text to run (default: a built-in one)")
    add(
        "--prompt-tokens", type=count, metavar="N", help="tokens to prefill (default: all of --prompt, or 62)"
    )
    add("--decode-tokens", type=count, metavar="N", help="tokens to decode after them (default: 4)")
    add("--html", type=Path, metavar="FILE", help="also write a page with plots")
    add("--record", type=Path, metavar="FILE", help="only save the reference; needs no device")
    add("--reference", type=Path, metavar="FILE", help="check against a saved reference; needs no torch")
    for name, metavar in _REPEATED.items():
        kind: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true", "default": None}
        add(flag(name), **kind, help="with --against: as given to the build")


def run(args: argparse.Namespace) -> int:
    import msgspec

    from ..bundle.folder import check_files, read_manifest
    from ..model import language_model
    from ..verify.checking import check
    from ..verify.page import render_page
    from ..verify.reference import read_reference, write_reference, write_whole

    _check_options(args)
    manifest = read_manifest(args.bundle)
    if manifest.compiled is None:
        raise BundleError(f"{args.bundle} is not compiled yet. Run `tank compile {args.bundle}`.")
    if manifest.module:
        return _run_module(args, manifest)
    language_model(args.bundle, manifest)
    if MLIR not in manifest.files:
        common.require_builder(f"{args.bundle} has no {MLIR}, and exporting it").add_program(args.bundle)
        manifest = read_manifest(args.bundle)
    # The program and the weights may be edited: finding out where is this command's work.
    exempt = {VMFB, PARAMETERS, MLIR} if args.reference else {VMFB, PARAMETERS}
    check_files(args.bundle, manifest, manifest.files.keys() - exempt)
    if args.reference:
        reference = read_reference(args.reference)
    else:
        repeated = {name: getattr(args, name) for name in _REPEATED}
        reference = common.require_builder("Verifying without --reference").record_reference(
            args.bundle, args.against, repeated, args.prompt, args.prompt_tokens, args.decode_tokens
        )
    if args.record:
        write_reference(reference, args.record)
        common.print_result(args, {"reference": args.record})
        return 0
    report = check(args.bundle, manifest, reference)
    if args.json:
        first = report.faults[0].layer if report.faults else None
        summary = {"passed": not report.faults, "layer": first} | msgspec.to_builtins(report)
        print(msgspec.json.encode(summary).decode())
    else:
        _print(report)
    if args.html:
        write_whole(args.html, render_page(report).encode(errors="replace"))
    return int(bool(report.faults))


def _run_module(args: argparse.Namespace, manifest: Manifest) -> int:
    import msgspec

    from ..verify.module import verify_module

    for name in (name for name in (*_RECORDING, "reference", "html") if getattr(args, name) is not None):
        raise OptionError(f"{flag(name)} is for language models, and {args.bundle} holds a plain module.")
    assert manifest.compiled
    report = verify_module(args.bundle, manifest)
    if args.json:
        summary = {"passed": not report.faults, "bundle": args.bundle, "target": manifest.compiled.target}
        common.print_json(summary | msgspec.to_builtins(report))
        return int(bool(report.faults))
    rows = [[case.name, "" if case.load is None else f"{case.load:.2g}"] for case in report.cases]
    common.print_table([["inputs", "largest difference / allowed"], *rows])
    print("\nFAILED:" if report.faults else f"\nPassed: {len(rows)} calls give the results of eager torch.")
    for fault in report.faults:
        print(f"  {fault}.")
    return int(bool(report.faults))


def _check_options(args: argparse.Namespace) -> None:
    from ..bundle.outputs import check_report

    for name in (name for name in _RECORDING if getattr(args, name) is not None):
        if args.reference:
            raise OptionError(f"{flag(name)} concerns making a reference, so it cannot go with --reference.")
        if name in _REPEATED and not args.against:
            raise OptionError(f"{flag(name)} has no effect without --against.")
    if args.record and args.html:
        raise OptionError("--record checks nothing, so there is no report for --html.")
    inputs = [args.reference, args.against, args.calibration, args.merge_lora]
    inputs += [args.bundle / name for name in BUNDLE_FILES]
    if args.record:
        check_report(args.record, "recording", inputs)
    if args.html:
        check_report(args.html, "page", inputs)


def _print(report: Report) -> None:
    rows = [["layer", "worst op", "prefill", "decode", "allowed", "saturated", "whole program", "allowed"]]
    for layer in dict.fromkeys(each.layer for each in report.ops + report.whole):
        row = [layer, *[""] * 7]
        if ops := [each for each in report.ops if each.layer == layer]:
            worst = max(ops, key=lambda each: each.load)
            shares = [each.saturated for each in ops if each.saturated is not None]
            errors = [f"{value:.1e}" for value in (worst.prefill, worst.decode, worst.tolerance)]
            row[1:6] = [worst.name.removeprefix(f"{layer}."), *errors, f"{max(shares):.2%}" if shares else ""]
        for each in (each for each in report.whole if each.layer == layer):
            row[6:] = [f"{each.load * each.tolerance:.1e}", f"{each.tolerance:.1e}"]
        rows.append(row)
    common.print_table(rows if report.ops else [[row[0], *row[6:]] for row in rows])
    if not report.faults:
        print(f"\nPassed: {report.prompt_tokens} tokens prefilled and {report.decode_tokens} decoded.")
        return
    first = report.faults[0].layer
    shown = [fault for fault in report.faults if fault.layer in (first, None)]
    print(f"\nFAILED at {first}:" if first else "\nFAILED:")
    for fault in shown:
        print(f"  {fault.message}.")
    if later := len(report.faults) - len(shown):
        print(f"  Faults in later layers: {later}. --json and --html list them.")
