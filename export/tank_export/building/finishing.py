"""The last steps of every kind of bundle: compiling its VMFB, and writing its manifest with the checksums."""

from __future__ import annotations

import dataclasses
import os
import shlex
import shutil
from concurrent.futures import Future
from pathlib import Path

from sharktank_like.progress import stage
from tank_runtime.bundle.file_names import (
    HEAD_MLIR,
    HEAD_VMFB,
    MLIR,
    TOWER_MLIR,
    TOWER_VMFB,
    VMFB,
    later_programs,
)
from tank_runtime.bundle.folder import check_files, file_sum, holds_bundle, read_manifest, write_manifest
from tank_runtime.bundle.manifest import Compiled, Manifest
from tank_runtime.errors import BundleError, CompileError, OptionError
from tank_runtime.versions import COMPILING, tool_versions

from ..disk import atomic
from ..disk.bundle_folder import new_bundle
from ..kernels import backend_for
from ..targets import Target, find_target


def finish(
    folder: Path, manifest: Manifest, target: Target | None, compiling: Future[Compiled] | None = None
) -> None:
    """Compiles for `target`, if any, and writes the manifest. `compiling` is a VMFB that is under way."""
    _seal(folder, _compile(folder, folder, manifest, target, compiling) if target else manifest)


def keep_export(folder: Path, manifest: Manifest, path: Path, error: CompileError) -> CompileError:
    """Keeps what a build for `path` wrote before it failed to compile. Returns `error`, and says where.

    An earlier bundle at `path` stays, and the export then goes beside it.
    """
    path = Path(os.path.abspath(path))
    kept = path.with_name(f"{path.name}.uncompiled") if holds_bundle(path) else path
    try:
        for name in (VMFB, HEAD_VMFB, TOWER_VMFB):
            (folder / name).unlink(missing_ok=True)
        _seal(folder, manifest)
        with new_bundle(kept) as fresh:
            for file in folder.iterdir():
                shutil.move(file, fresh)
    except (OSError, OptionError):
        return error
    return CompileError(
        f"{error}\nThe export is kept. To try again: {shlex.join(['tank', 'compile', str(kept)])}"
    )


def compile_bundle(path: Path, target: Target | None) -> None:
    manifest = read_manifest(path)
    if not (
        sources := {
            name: manifest.files[name] for name in manifest.files.keys() & {MLIR, HEAD_MLIR, TOWER_MLIR}
        }
    ):
        raise BundleError(f"{path} has no {MLIR}. Export it again.")
    check_files(path, manifest, sources)
    stale = later_programs(manifest.files)
    manifest = dataclasses.replace(
        manifest, files={n: f for n, f in manifest.files.items() if n not in stale}
    )
    with atomic.new_folder(path, superseded=stale) as folder:
        _seal(folder, _compile(path, folder, manifest, target or find_target(manifest.target)))
        if not sources.items() <= read_manifest(path).files.items():
            raise BundleError(f"{path} was exported again while it compiled. Run `tank compile` once more.")


def _compile(
    source: Path, folder: Path, manifest: Manifest, target: Target, compiling: Future[Compiled] | None = None
) -> Manifest:
    if target.others and manifest.module:
        raise OptionError("A list of targets is for the stages of a language model. Give one --target.")
    later = []
    for other in target.others:
        later.append(dataclasses.replace(_compile_for(source, folder, manifest, other), is_later=True))
        for name in (name for name in (VMFB, HEAD_VMFB, TOWER_VMFB) if (folder / name).exists()):
            (folder / name).rename(folder / later[-1].file(name))
    compiled = _compile_for(source, folder, manifest, dataclasses.replace(target, others=()), compiling)
    tools = manifest.tools | tool_versions(COMPILING)
    return dataclasses.replace(manifest, compiled=compiled, also_compiled=tuple(later), tools=tools)


def _compile_for(
    source: Path, folder: Path, manifest: Manifest, target: Target, compiling: Future[Compiled] | None = None
) -> Compiled:
    for name, parameter in (
        *manifest.parameters.items(),
        *(manifest.head.parameters.items() if manifest.head else ()),
    ):
        target.require(parameter.dtype, name)
    for pool in manifest.model.pools if manifest.model else ():
        target.require(pool.dtype, "The KV cache")
    with stage(f"Compiling for {target.name}"):
        from ..compiler import compile_program

        if manifest.head and backend_for(target):
            compiled = compile_program(source / HEAD_MLIR, folder / HEAD_VMFB, target)
        elif manifest.head and not manifest.model:
            raise OptionError("A head needs tank's kernels, and this CPU has none.")
        if manifest.tower_parameters and backend_for(target):
            compile_program(source / TOWER_MLIR, folder / TOWER_VMFB, target)
        if manifest.module and not manifest.module.is_recorded:
            from ..modules.compiling import compile_module

            compiled = compile_module(source / MLIR, folder / VMFB, target)
        elif compiling:
            compiled = compiling.result()
        elif manifest.model or manifest.module:
            compiled = compile_program(source / MLIR, folder / VMFB, target)
    return compiled


def _seal(folder: Path, manifest: Manifest) -> None:
    sums = {path.name: file_sum(path) for path in sorted(folder.iterdir()) if path.is_file()}
    write_manifest(folder, dataclasses.replace(manifest, files=manifest.files | sums))
