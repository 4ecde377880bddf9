"""`tank tune`."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tank_runtime.bundle.file_names import MLIR
from tank_runtime.cli import common
from tank_runtime.errors import DeviceError

if TYPE_CHECKING:
    from sharktank_like.ops import Op

_OP = re.compile(r'tank\.config = "([^"]*)", tank\.op = "(linear|attention)", tank\.version = (\d+)')


def add_command(subparsers: Any) -> None:
    parser = common.new_command(subparsers, "tune", "time tiles on this GPU, for later builds", run)
    parser.add_argument("bundle", metavar="BUNDLE", type=Path)
    parser.add_argument("--only", default="", metavar="TEXT", help="the kernels whose names hold this")


def ops_in(bundle: Path) -> list[Op]:
    """Returns the ops of a program that have tiles to tune."""
    from sharktank_like.ops import Op
    from tank_runtime.bundle.folder import read_manifest

    if MLIR not in read_manifest(bundle).files:
        from ..building.bundling import add_program

        add_program(bundle)
    found = _OP.findall((bundle / MLIR).read_text(encoding="utf-8"))
    return [Op.from_json(name, int(version), config.replace("\\22", '"')) for config, name, version in found]


def run(args: argparse.Namespace) -> None:
    import torch

    from ..targets import find_target

    used, target = ops_in(args.bundle), find_target("auto")
    if not target.runs_on.is_gpu or not torch.cuda.is_available():
        raise DeviceError(
            "Tuning needs a GPU, and a build of torch that can use it. A CPU has no tiles to tune."
        )
    from ..disk.cache_folder import tile_table
    from ..kernels.gpu.tiles import Tiles
    from .candidates import problems
    from .timing import tune

    table, chosen = (
        tile_table(target.name),
        [each for each in problems(used, Tiles(target)) if args.only in each.key],
    )
    results = list(tune(chosen, target, table))
    if args.json:
        return common.print_json({"table": table, "kernels": [result._asdict() for result in results]})
    rows = [(each.key, f"{each.before:.1f}", f"{each.after:.1f}") for each in results]
    common.print_table([("kernel", "µs before", "µs now"), *rows])
    print(f"Later builds use {table}. To use it now, run `tank compile {args.bundle}`.")
