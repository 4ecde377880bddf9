"""Telling a bundle from a source, and finding the package that builds one from the other."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from ..errors import BundleError, OptionError, SourceError
from .file_names import MANIFEST, MLIR, VMFB


def is_bundle(path: Path) -> bool:
    """A damaged bundle counts too, so that the error that follows is about the damage."""
    return any((path / name).exists() for name in (MANIFEST, VMFB, MLIR))


@functools.cache
def find_builder() -> Any:
    """Returns the module that `tank_export` registers, or None in the serving-only install."""
    return next((plugin.load() for plugin in entry_points(group="tank.builder", name="builder")), None)


def require_builder(work: str) -> Any:
    if (builder := find_builder()) is None:
        raise OptionError(
            f"{work} needs the full install. This one only runs bundles: use `pip install .` in its place."
        )
    return builder


def bundle_of(given: str | os.PathLike[str], options: Mapping[str, Any], build: Callable[..., Path]) -> Path:
    """Returns `given` if it is a bundle. For a source it calls `build` with the builder and the source."""
    path = Path(given)
    if is_bundle(path):
        if options:
            raise OptionError(
                f"{min(options)} is not an option of `load` for {given}, which is already built."
            )
        return path
    may_be_id_or_preset = isinstance(given, str) and not (path.exists() or path.is_absolute())
    # A path that cannot be a source is returned, and reading its manifest will then say what is wrong.
    if not (may_be_id_or_preset or path.is_file() or (path / "config.json").exists()):
        return path
    try:
        builder = require_builder(f"{given} is not a bundle, and building one")
        return build(builder, os.fspath(given))
    except (OptionError, SourceError) as error:
        if path.exists() or options:
            raise
        raise BundleError(str(error)) from None  # The user may have mistyped a bundle's path.


def draft_of(speculate: object, bundle: Path) -> str | Path:
    """Returns a proposer's name, or the bundle of a model or a head that drafts for `bundle`."""
    if not isinstance(speculate, str | os.PathLike):
        raise OptionError(f"speculate must be ngram, mtp or the path of a draft, not {speculate!r}.")
    if speculate in ("ngram", "mtp"):
        return str(speculate)
    if is_bundle(path := Path(speculate)):
        return path.absolute()
    builder = require_builder(f"{speculate} is not ngram, mtp or a bundle, and building one")
    return Path(builder.cached_draft(os.fspath(speculate), bundle))
