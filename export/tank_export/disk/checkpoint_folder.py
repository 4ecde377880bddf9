"""Decides whether a Hugging Face folder may be replaced. Only one that tank wrote may be."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from tank_runtime.bundle.outputs import is_same_file
from tank_runtime.errors import OptionError

from . import atomic

#: tank's safetensors files start with their checksums. transformers drops those when it saves a model again.
_MARK = b'{"__metadata__": {"format": "pt", "tank.xxh3"'


def own_weights(path: Path, inputs: Iterable[str | os.PathLike[str]] = ()) -> list[str]:
    """Returns the names of the weights that tank wrote into `path`, which a new folder will replace."""
    if any(is_same_file(each, path) for each in inputs):
        raise OptionError(f"Cannot write {path}: that would replace the input. Choose another output.")
    with atomic.reporting_errors(path):
        if not path.exists() or (path.is_dir() and not atomic.contents(path)):
            return []
        shards = [*path.glob("model.safetensors"), *path.glob("model-*-of-*.safetensors")]
        if shards and (path / "config.json").exists() and all(map(_is_ours, shards)):
            return [shard.name for shard in shards]
    raise OptionError(
        f"{path} exists and is not a folder from `tank convert`, so it stays. Choose another output."
    )


def _is_ours(shard: Path) -> bool:
    with shard.open("rb") as file:
        return file.read(8 + len(_MARK))[8:] == _MARK
