"""`--generation-config`, which `tank serve` and `tank chat` share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import OptionError

if TYPE_CHECKING:
    from ..bundle.sampling import SamplingDefaults


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--generation-config",
        default="auto",
        metavar="auto|none|PATH",
        help="where sampling defaults come from: the model (default), nowhere, or a generation_config.json",
    )


def chosen(args: argparse.Namespace) -> SamplingDefaults | None:
    """Returns None if the model's own defaults are wanted."""
    from ..bundle.sampling import SamplingDefaults, read_generation_config

    if args.generation_config == "auto":
        return None
    if args.generation_config == "none":
        return SamplingDefaults()
    path = Path(args.generation_config).expanduser()
    if path.is_dir():
        path /= "generation_config.json"
    if not path.is_file():
        raise OptionError(f"--generation-config takes auto, none or a file, and there is no {path}.")
    return read_generation_config(path)
