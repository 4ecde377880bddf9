"""The `tank diff` command. Importing this must stay quick."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from tank_runtime.bundle.file_names import MLIR, PARAMETERS
from tank_runtime.cli import common
from tank_runtime.errors import OptionError

from .settings import compare_settings
from .structure import Difference

#: A comparison has sections, such as "program" and "parameters", each with its differences.
Sections = dict[str, list[Difference]]
_SCREEN_LINES = 36


def add_command(subparsers: Any) -> None:
    summary = "show what differs between two bundles, programs or parameter files"
    parser = common.new_command(subparsers, "diff", summary, run)
    parser.add_argument("first", metavar="A", type=Path)
    parser.add_argument(
        "second",
        metavar="B",
        type=Path,
        nargs="?",
        help="not needed if A holds two programs or a unified diff",
    )
    parser.add_argument("--all", action="store_true", help="print every difference, not only a screenful")


def run(args: argparse.Namespace) -> int:
    from sharktank_like.progress import stage

    with stage("Comparing"):
        sections = {name: found for name, found in compare(args.first, args.second).items() if found}
    if args.json:
        listed = [
            {"part": name, **dataclasses.asdict(each)} for name, found in sections.items() for each in found
        ]
        common.print_json({"same": not sections, "differences": listed})
    elif not sections:
        print("No differences.")
    else:
        for name, found in sections.items():
            _print(name, found, None if args.all else _SCREEN_LINES // len(sections))
    return int(bool(sections))


def compare(first: Path, second: Path | None) -> Sections:
    from . import programs

    kind = _kind(first)
    if second is None:
        if kind != "program":
            raise OptionError(f"{first} is a {kind}. Give a second one to compare it with.")
        return {kind: programs.compare_within(first)}
    if (other := _kind(second)) != kind:
        raise OptionError(f"{first} is a {kind} and {second} is a {other}. Give two of one kind.")
    if kind == "bundle":
        return _compare_bundles(first, second)
    if kind == "program":
        return {kind: programs.compare_files(first, second)}
    from .tensors import compare_parameters

    return {"parameters": compare_parameters(first, second)}


def _kind(path: Path) -> str:
    if path.is_dir():
        return "bundle"
    if not path.is_file():
        raise OptionError(f"{path} does not exist. Give a bundle, a program file or a parameter file.")
    with path.open("rb") as file:
        start = file.read(9)
    if (
        path.suffix in (".irpa", ".safetensors", ".gguf")
        or start[:4] in (b"IRPA", b"GGUF")
        or start[6:] == b"\0\0{"
    ):
        return "parameter file"
    return "program"


def _compare_bundles(first: Path, second: Path) -> Sections:
    """Goes by the files themselves, which may have been edited since their checksums were written."""
    from tank_runtime.bundle.folder import file_sum, read_manifest

    from .programs import compare_files

    settings, sums = [], []
    for folder in (first, second):
        if MLIR not in read_manifest(folder).files:
            from ..building.bundling import add_program

            add_program(folder)
        fields = dataclasses.asdict(read_manifest(folder))
        sums.append({name: file_sum(folder / name) for name in fields["files"] if (folder / name).is_file()})
        # These repeat what the program and the parameters show.
        for repeated in ("files", "parameters", "parameter_checksums"):
            del fields[repeated]
        (fields["model"] or {}).pop("lora_sites", None)
        settings.append(fields)
    sections: Sections = {"manifest": compare_settings(settings[0], settings[1]), "files": []}
    for name in sums[0] | sums[1]:
        a, b = (side.get(name) for side in sums)
        if a == b:
            continue
        if a is None or b is None:
            sections["files"].append(Difference("only in A" if a else "only in B", [name]))
        elif name == MLIR:
            sections["program"] = compare_files(first / name, second / name)
        elif name == PARAMETERS:
            from .tensors import compare_parameters

            sections["parameters"] = compare_parameters(first / name, second / name)
        else:
            sections["files"].append(Difference(f"other bytes ({a.size:,} and {b.size:,})", [name]))
    return sections


def _print(section: str, differences: list[Difference], room: int | None) -> None:
    print(f"{section}: {len(differences):,} difference{'s' if len(differences) > 1 else ''}")
    used = 0
    for shown, each in enumerate(differences):
        used += 1 + len(each.lines)
        if shown and room is not None and used > room:
            print(f"  and {len(differences) - shown:,} more, which --all prints")
            return
        repeats = f" ({len(each.places):,} times)" if len(each.places) > 1 else ""
        print(f"  {each.places[0] + ': ' if each.places else ''}{each.what}{repeats}")
        for line in each.lines:
            print(f"      {line}")
