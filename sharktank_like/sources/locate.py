"""From a SOURCE to a path on this machine. Imports nothing slow, so a build cache can ask it first."""

from __future__ import annotations

import os
import re
from pathlib import Path

import tank_presets
from tank_runtime.errors import OptionError, SourceError

from . import hub
from .source import Code, Source

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(:.+)?", re.ASCII)
_FILE_SUFFIXES = (".irpa", ".safetensors", ".gguf", ".toml", ".json", ".bin")


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(tank_presets.__file__).parent.glob("*.toml"))}


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """Returns the path that `source` names. A Hugging Face model is downloaded or brought up to date."""
    return _local(source, revision) or hub.download(os.fspath(source), revision)


def locate_offline(source: str | os.PathLike[str], revision: str | None = None) -> Path | None:
    """As `locate`, but a Hugging Face model is whatever an earlier download left, if anything."""
    return _local(source, revision) or hub.snapshot(os.fspath(source), revision)


def find_source(
    source: str | os.PathLike[str] | Source, revision: str | None = None, code: Code | None = None
) -> Source:
    """As `locate`, for code that goes on to read the source. A `Source` is returned as it is."""
    if isinstance(source, Source):
        return source
    if path := _local(source, revision):
        return Source(path, os.fspath(source), code)
    return Source(hub.download(os.fspath(source), revision, code), code=code)


def is_hub_id(source: str) -> bool:
    return _on_disk(source) is None


def _local(source: str | os.PathLike[str], revision: str | None) -> Path | None:
    if (path := _on_disk(source)) and revision:
        raise OptionError(f"--revision applies only to a Hugging Face id, and {source} is on this machine.")
    return path


def _on_disk(source: str | os.PathLike[str]) -> Path | None:
    """Returns None for a Hugging Face id."""
    name = os.fspath(source)
    path, preset = Path(os.path.expanduser(name)), presets().get(name)
    # A bundle is often called after its preset, and building it again must not read it.
    if preset and not (os.path.exists(path) and not (path / "manifest.json").exists()):
        return preset
    if name and os.path.exists(path):
        return path
    if (
        isinstance(source, str)
        and (match := _HUB_ID.fullmatch(name))
        and not match[1].endswith(_FILE_SUFFIXES)
    ):
        return None
    # A Path is never taken for an id.
    an_id = ", a Hugging Face id (owner/name)" if isinstance(source, str) else ""
    raise SourceError(f"{name!r} is not a file, a folder{an_id} or a preset ({', '.join(presets())}).")
