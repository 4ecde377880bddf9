"""From a SOURCE to a path on this machine. Imports nothing slow, so a build cache can ask it first."""

from __future__ import annotations

import os
import re
from pathlib import Path

import tank_presets
from tank_runtime.errors import SourceError

from . import hub

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".irpa", ".safetensors", ".gguf", ".toml", ".json", ".bin")


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(tank_presets.__file__).parent.glob("*.toml"))}


def locate(source: str | os.PathLike[str]) -> Path:
    """The file or folder that `source` names. A Hugging Face model is downloaded or brought up to date."""
    return _on_disk(source) or hub.download(os.fspath(source))


def locate_offline(source: str | os.PathLike[str]) -> Path | None:
    """As `locate`, but a Hugging Face model is whatever an earlier download left, if anything."""
    return _on_disk(source) or hub.snapshot(os.fspath(source))


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    return _on_disk(source) is None


def gguf_parts(path: Path) -> list[Path]:
    """Every file that the first part of a split GGUF file stands for, by its name. Else `path` alone."""
    match = re.fullmatch(r"(.*)-00001(-of-([0-9]{5})\.gguf)", path.name, re.IGNORECASE)
    if not match:
        return [path]
    return [path, *(path.with_name(f"{match[1]}-{n:05}{match[2]}") for n in range(2, int(match[3]) + 1))]


def _on_disk(source: str | os.PathLike[str]) -> Path | None:
    """None for a Hugging Face id."""
    name = os.fspath(source)
    path, preset = Path(os.path.expanduser(name)), presets().get(name)
    # A bundle is often called after its preset, and building it again must not read it.
    if preset and not (os.path.exists(path) and not (path / "manifest.json").exists()):
        return preset
    if name and os.path.exists(path):
        return path
    if isinstance(source, str) and _HUB_ID.fullmatch(name) and not name.endswith(_FILE_SUFFIXES):
        return None
    # A Path is never taken for an id.
    an_id = ", a Hugging Face id (owner/name)" if isinstance(source, str) else ""
    raise SourceError(f"{name!r} is not a file, a folder{an_id} or a preset ({', '.join(presets())}).")
