"""Replaces a bundle, and keeps whatever else its folder holds."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from tank_runtime.bundle.file_names import BUNDLE_FILES, MANIFEST, PROGRAMS, later_programs
from tank_runtime.bundle.folder import holds_bundle, read_manifest
from tank_runtime.bundle.outputs import is_same_file
from tank_runtime.errors import BundleError, OptionError

from . import atomic
from .cache_folder import is_cache_entry


@contextlib.contextmanager
def new_bundle(path: Path, writes: Collection[str] = ()) -> Iterator[Path]:
    """Yields an empty folder that becomes the bundle `path` if the block succeeds.

    `writes` names the files that the caller knows it will write, so that a clash is reported before the work.
    """
    _refuse_users_files(path, writes)
    with atomic.new_folder(path, superseded=own_files(path)) as folder:
        yield folder
        _refuse_users_files(path, os.listdir(folder))


def own_files(path: Path) -> Collection[str]:
    """Returns the names of the files that tank wrote into `path`. Refuses a folder that is not a bundle."""
    folder = Path(os.path.realpath(path))
    try:
        files = read_manifest(folder).files
        return {MANIFEST, *PROGRAMS, *files} & set(BUNDLE_FILES) | later_programs(files)
    except BundleError:
        # Building again is how a damaged bundle is repaired.
        if holds_bundle(folder) or is_cache_entry(folder):
            return {*BUNDLE_FILES, *later_programs(os.listdir(folder) if folder.is_dir() else ())}
    with atomic.reporting_errors(path):
        if folder.exists() and (not folder.is_dir() or atomic.contents(folder)):
            raise OptionError(f"{path} exists and is not a bundle, so it stays. Choose another output.")
    return BUNDLE_FILES


def replaced_inputs(path: Path, inputs: Collection[Path]) -> list[Path]:
    """Returns those of `inputs` that a new bundle at `path` would replace. It sees through links."""
    own = [Path(os.path.realpath(path), name) for name in own_files(path)]
    return [file for file in inputs if any(is_same_file(file, other) for other in own)]


def refuse_replacing(path: Path, inputs: Collection[Path]) -> None:
    if replaced := replaced_inputs(path, inputs):
        raise OptionError(
            f"Cannot write {path}: that would replace the input {replaced[0]}. Choose another output."
        )


def _refuse_users_files(path: Path, names: Collection[str]) -> None:
    for name in sorted(set(names) - set(own_files(path))):
        if os.path.lexists(Path(os.path.realpath(path), name)):
            raise OptionError(
                f"The new bundle would replace {path / name}, which tank did not write. "
                "Move that file away, or choose another output."
            )
