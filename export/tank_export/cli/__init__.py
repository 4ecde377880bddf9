"""The `tank` commands that make parameter files and bundles. Importing this must stay quick."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path
from typing import Any

from tank_runtime.cli import common
from tank_runtime.errors import OptionError

from ..building import api
from ..building.options import OPTIONS, WEIGHT_OPTIONS, add_options, given_options
from ..diff import command as diff
from ..tuning import command as tune

_SOURCE = (
    "a Hugging Face id (ID:Q4_K_M for one of its GGUF files), a checkpoint folder, a GGUF file, "
    "a parameter file, a bundle or a preset"
)


def add_commands(subparsers: Any) -> None:
    command = functools.partial(common.new_command, subparsers)
    for name, summary, output, options in (
        ("convert", "write a parameter file, a GGUF file or a Hugging Face folder", "FILE", WEIGHT_OPTIONS),
        ("export", "write a bundle without compiling it", "BUNDLE", tuple(OPTIONS)),
        ("build", "export and compile a bundle", "BUNDLE", tuple(OPTIONS)),
    ):
        parser = command(name, summary, _convert if name == "convert" else _write)
        parser.set_defaults(write=getattr(api, name))
        parser.add_argument("source", metavar="SOURCE", help=_SOURCE)
        parser.add_argument("-o", "--output", metavar=output, required=True)
        if name == "convert":
            parser.add_argument("--format", metavar="hf", help="-o is a Hugging Face folder")
        add_options(parser, options)
    parser.add_argument("--head-for", metavar="BUNDLE", help="SOURCE is an EAGLE-3 head for this model")

    parser = command("compile", "compile an exported bundle", _compile)
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument("--target", metavar="NAME", help="the default is the one it was exported for")

    parser = command("cache", "list or remove the bundles that were built from a SOURCE", _cache)
    removing = parser.add_mutually_exclusive_group()
    removing.add_argument(
        "--remove", metavar="NAME", help="remove the bundle with this name, or this start of a name"
    )
    removing.add_argument(
        "--clear", action="store_true", help="remove all bundles and kernels that tank put there"
    )
    diff.add_command(subparsers)
    tune.add_command(subparsers)


def _convert(args: argparse.Namespace) -> None:
    from tank_runtime.bundle.sizing import format_bytes

    summary = api.run_conversion(
        args.source, args.output, format=args.format, **given_options(args)
    ).summary()
    if args.json:
        return common.print_json(summary)
    rows = [
        ["output", str(summary["output"])],
        ["size", format_bytes(summary["bytes"])],
        ["bits a weight", f"{summary['bits_per_weight']:.2f}"],
    ]
    if "kl_divergence" in summary:
        held_out = f"on {summary['held_out_tokens']:,} held-out tokens"
        rows.append(["KL from the source", f"{summary['kl_divergence']:.3g} {held_out}"])
    common.print_table(rows)


def _write(args: argparse.Namespace) -> None:
    options = given_options(args)
    if not getattr(args, "head_for", None):
        return _print_output(args, args.write(args.source, args.output, **options))
    if options:
        raise OptionError(f"A head follows the options of its model. Leave out {common.flag(min(options))}.")
    _print_output(args, api.build_head(args.source, args.head_for, args.output))


def _compile(args: argparse.Namespace) -> None:
    _print_output(args, api.compile(args.bundle, args.target))


def _print_output(args: argparse.Namespace, path: Path) -> None:
    if args.json:
        common.print_json({"output": path})
    else:
        print(path)


def _cache(args: argparse.Namespace) -> None:
    from tank_runtime.bundle.sizing import format_bytes

    from ..building import build_cache

    if args.clear:
        build_cache.clear()
    elif args.remove is not None:
        build_cache.remove(args.remove)
    folder, bundles = (
        build_cache.cache_folder(),
        list(map(build_cache.describe, build_cache.cached_bundles())),
    )
    if args.json:
        return common.print_json({"folder": folder, "bundles": bundles})
    shown = ("target", "quant", "dtype", "max_seq_len")
    rows = [
        [each["name"], format_bytes(each["bytes"]), each["last_used"], each["model"] or "damaged"]
        + [str(each["options"].get(name, "")) for name in shown]
        for each in bundles
    ]
    common.print_table([["name", "size", "last used", "model", *shown], *rows] if rows else [])
    print(f"{format_bytes(sum(each['bytes'] for each in bundles))} in {folder / 'bundles'}")
