"""Decides whether a command may write a file. It may never replace an input, or a part of a model."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from ..errors import OptionError, SourceError
from ..files.textfiles import read_json_object
from .file_names import BUNDLE_FILES
from .folder import holds_bundle

#: What commands write. A command may replace an earlier file of the same kind.
Kind = Literal["parameter file", "recording", "page"]
#: The strings by which tank's own files are known. They stand in the header, within this many bytes.
_MARKS: dict[Kind, tuple[bytes, ...]] = {
    "parameter file": (b"__tank__", b"tank.eos_token_ids"),
    "recording": (b'"tank.reference.', b'"tank.kernels.'),
}
_HEADER_BYTES = 16 << 20
_MOST_LINKS = 40
_FOREIGN = "model file that another tool wrote"
_WEIGHTS_NAME = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors", re.IGNORECASE)
_GGUF_PART_NAME = re.compile(r".*-\d{5}-of-\d{5}\.gguf", re.IGNORECASE)


def check_output(output: Path, kind: Kind, inputs: Iterable[str | os.PathLike[str] | None] = ()) -> None:
    """Raises `OptionError` if writing `output` would destroy something. Call it before any work."""
    target = Path(os.path.realpath(output))
    try:
        if target.exists() and not target.is_file():
            raise OptionError(f"{output} is not a file. Choose another output.")
        reason = next(_objections(output, target, kind, inputs), None)
    except OSError as error:
        raise OptionError(f"Cannot write {output}: {error.strerror}.") from None
    if reason:
        raise OptionError(f"Cannot write {output}: {reason}. Choose another output.")


def check_report(output: Path, kind: Kind, inputs: Iterable[str | os.PathLike[str] | None] = ()) -> None:
    """As `check_output`, for a command that does not create the output's folder."""
    if os.path.isdir(output) or not os.path.isdir(output.parent):
        raise OptionError(f"Cannot write {output}. Give a file in a folder that exists.")
    check_output(output, kind, inputs)


def is_same_file(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    """Follows symbolic links and recognizes hard links. It is False if either file is missing."""
    try:
        return os.path.samefile(first, second)
    except (OSError, ValueError):
        return False


def _objections(
    output: Path, target: Path, kind: Kind, inputs: Iterable[str | os.PathLike[str] | None]
) -> Iterator[str]:
    for path in inputs:
        if path and is_same_file(path, target):
            yield f"that would replace the input {path}"
    present = _kind_of(target) if target.exists() else None
    for path in _link_chain(output):
        folder = path.parent
        if holds_bundle(folder) and path.name.lower() in BUNDLE_FILES:
            yield f"it belongs to the bundle {folder}"
        if _in_checkpoint(path) and (
            (target.exists() and present != kind) or _would_be_read_as_weights(path)
        ):
            yield f"it belongs to the checkpoint or adapter in {folder}"
        if target.exists() and _in_hub_cache(path):
            yield f"it belongs to the Hugging Face cache ({path})"
        if target.exists() and _GGUF_PART_NAME.fullmatch(path.name):
            yield "it is a part of a split GGUF file"
    if present not in (None, "page", kind):
        yield f"it is a {present}, and stays unless you remove it"


def _link_chain(path: Path) -> Iterator[Path]:
    """Yields `path` and each link's target in turn, since any of them may lie in a model's folder."""
    for _ in range(_MOST_LINKS):
        yield (path := Path(os.path.realpath(path.parent), path.name))
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()
    raise OptionError(f"Cannot write {path}: its symbolic links form a loop. Choose another output.")


def _kind_of(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(_HEADER_BYTES)
    is_safetensors = start[4:9] == b"\0\0\0\0{"
    if not (is_safetensors or start.startswith((b"GGUF", b"IRPA"))):
        return "page" if start.lstrip()[:14].lower() == b"<!doctype html" else None
    return next((kind for kind, marks in _MARKS.items() if any(mark in start for mark in marks)), _FOREIGN)


def _in_checkpoint(path: Path) -> bool:
    """Chat templates and pooling settings may lie one folder below the checkpoint's."""
    is_setting = path.suffix in (".json", ".jinja")
    return _holds_checkpoint(path.parent) or (is_setting and _holds_checkpoint(path.parent.parent))


def _holds_checkpoint(folder: Path) -> bool:
    """Many programs have a config.json, so it counts only if it names a model."""
    with contextlib.suppress(SourceError):
        if (folder / "config.json").is_file():
            return bool(read_json_object(folder / "config.json").keys() & {"model_type", "architectures"})
    return any((folder / name).exists() for name in ("adapter_config.json", "model.safetensors.index.json"))


def _would_be_read_as_weights(path: Path) -> bool:
    """A new model.safetensors hides the shards, and without an index every safetensors file is a shard."""
    names = ("model.safetensors", "model.safetensors.index.json", "adapter_config.json")
    reads_all = not any((path.parent / name).exists() for name in names)
    return bool(_WEIGHTS_NAME.fullmatch(path.name)) or (reads_all and path.suffix == ".safetensors")


def _in_hub_cache(path: Path) -> bool:
    return any(
        folder.name in ("blobs", "snapshots") and folder.parent.name.startswith("models--")
        for folder in path.parents
    )
