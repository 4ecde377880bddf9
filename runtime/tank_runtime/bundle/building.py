"""Telling a bundle from a source, and finding the package that builds one from the other."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from ..errors import BundleError, OptionError, SourceError
from .file_names import MANIFEST, MLIR, VMFB


def is_bundle(path: Path) -> bool:
    """True of a damaged bundle too, so that its error is about the damage."""
    return any((path / name).exists() for name in (MANIFEST, VMFB, MLIR))


@functools.cache
def find_builder() -> Any:
    """The module that `tank_export` registers, or None in the serving-only install."""
    return next((plugin.load() for plugin in entry_points(group="tank.builder", name="builder")), None)


def require_builder(work: str) -> Any:
    if (builder := find_builder()) is None:
        raise OptionError(
            f"{work} needs the full install. This one only runs bundles: use `pip install .` in its place."
        )
    return builder


def bundle_of(given: str | os.PathLike[str], options: Mapping[str, Any]) -> Path:
    """The bundle itself, or else that of a source in the user's cache, built on first use."""
    path = Path(given)
    if is_bundle(path):
        if options:
            raise OptionError(
                f"{min(options)} is not an option of `load` for {given}, which is already built."
            )
        return path
    # For what can be no source, the manifest's reader has the error.
    named = isinstance(given, str) and not (path.exists() or path.is_absolute())  # A hub id, or a preset.
    if not (named or path.is_file() or (path / "config.json").exists()):
        return path
    try:
        builder = require_builder(f"{given} is not a bundle, and building one")
        return Path(builder.cached_bundle(os.fspath(given), **options))
    except (OptionError, SourceError) as error:
        if path.exists() or options:
            raise
        raise BundleError(str(error)) from None  # It may as well be a bundle's path, mistyped.


def draft_of(speculate: object, bundle: Path) -> str | Path:
    """A proposer's name, or the bundle of a model or a head that drafts for `bundle`."""
    if not isinstance(speculate, str | os.PathLike):
        raise OptionError(f"speculate must be ngram, mtp or the path of a draft, not {speculate!r}.")
    if speculate in ("ngram", "mtp"):
        return str(speculate)
    if is_bundle(path := Path(speculate)):
        return path.absolute()
    builder = require_builder(f"{speculate} is not ngram, mtp or a bundle, and building one")
    return Path(builder.cached_draft(os.fspath(speculate), bundle))
