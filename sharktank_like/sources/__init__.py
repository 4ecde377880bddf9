"""Opens a SOURCE as a `Checkpoint`. A new kind of source is one file and one line in `_KINDS`."""

from __future__ import annotations

import os

from tank_runtime.errors import SourceError

from ..checkpoint import Checkpoint
from ..fields import read_start
from ..locate import locate
from . import huggingface, parameter_file, preset

#: Each has `matches(path)` and `read(path)`. The first that matches reads the source.
_KINDS = (preset, parameter_file, huggingface)


def open_source(source: str | os.PathLike[str]) -> Checkpoint:
    """Reads the shape and checks every tensor's name and type. Values are read when they are asked for."""
    path = locate(source)
    for kind in _KINDS:
        if kind.matches(path):
            return kind.read(path)
    read_start(path, 0)
    raise SourceError(
        f"{path} is not a file that tank reads. Give a checkpoint's folder (config.json and safetensors "
        "files), an .irpa file from `tank convert`, a bundle or a .toml preset."
    )


__all__ = ["open_source"]
