"""Writes the bundle of a plain torch module, or of an encoder that is made of tank's ops."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sharktank_like.containers import irpa
from sharktank_like.formats import SCHEMES, WeightFormat, scheme_format
from sharktank_like.progress import stage
from sharktank_like.tensors import LazyTensor
from tank_runtime.bundle.file_names import MANIFEST, MLIR, PARAMETERS
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.bundle.manifest import Manifest, Parameter
from tank_runtime.bundle.signature import ENTRY_POINT, Signature
from tank_runtime.errors import OptionError
from tank_runtime.versions import tool_versions

from ..disk import atomic
from ..disk.bundle_folder import new_bundle
from ..targets import find_target
from .finishing import finish

#: It compares the bundle in a folder with eager torch, and adds its cases.
Check = Callable[[Path, Manifest], None]


class ModuleProgram(NamedTuple):
    signature: Signature
    weights: Mapping[str, LazyTensor]
    #: This writes `model.mlir`.
    export: Callable[[Path], None]
    check: Check


def weight_format(options: Mapping[str, Any]) -> WeightFormat | None:
    quant = options.get("quant", "keep")
    return (
        scheme_format(quant, find_target(options.get("target", "auto")).fp8[0]) if quant in SCHEMES else None
    )


def write_module_bundle(
    module: torch.nn.Module,
    examples: Any,
    path: Path,
    dynamic_shapes: Any,
    options: Mapping[str, Any],
    verify: bool,
    assets: Mapping[str, bytes] | None = None,
    compiled: bool = True,
) -> None:
    from ..modules.checking import check_bundle
    from ..modules.exporting import export_module

    if not isinstance(module, torch.nn.Module):
        raise OptionError(f"build_module takes a torch.nn.Module, not {type(module).__name__}.")
    if not isinstance(examples, tuple | list | Mapping):
        raise OptionError(
            "example_args must be a tuple of arguments, as in (x,), or a dict of keyword arguments."
        )
    form = weight_format(options)
    with _new_bundle(path, assets or {}) as folder:
        exported = export_module(module, examples, dynamic_shapes, form, folder / MLIR)
        check = functools.partial(check_bundle, exported=exported) if verify else None
        _complete(folder, path, exported.signature, exported.weights, options, compiled, check)


def write_program_bundle(
    program: ModuleProgram,
    path: Path,
    options: Mapping[str, Any],
    compiled: bool,
    assets: Mapping[str, bytes],
) -> None:
    with _new_bundle(path, assets) as folder:
        program.export(folder / MLIR)
        check = program.check if compiled else None
        _complete(folder, path, program.signature, program.weights, options, compiled, check)


@contextlib.contextmanager
def _new_bundle(path: Path, assets: Mapping[str, bytes]) -> Iterator[Path]:
    with new_bundle(path, [PARAMETERS, *assets]) as folder:
        for name, data in assets.items():
            (folder / name).write_bytes(data)
        yield folder


def _complete(
    folder: Path,
    path: Path,
    signature: Signature,
    weights: Mapping[str, LazyTensor],
    options: Mapping[str, Any],
    compiled: bool,
    check: Check | None,
) -> None:
    target = find_target(options.get("target", "auto"))
    atomic.require_space(folder, sum(tensor.type.nbytes for tensor in weights.values()), path)
    irpa.write(folder / PARAMETERS, weights, lambda size: None)
    manifest = Manifest(
        target=target.name,
        entry_points=(ENTRY_POINT,),
        parameters={name: Parameter(t.type.shape, t.type.dtype) for name, t in weights.items()},
        options={"quant": options.get("quant", "keep"), "target": target.name},
        tools=tool_versions(),
        module=signature,
    )
    finish(folder, manifest, target if compiled else None)
    if check:
        manifest = read_manifest(folder)
        with stage("Checking against eager torch"):
            check(folder, manifest)
        # The check has added its cases to the bundle, and the manifest must list them.
        (folder / MANIFEST).unlink()
        finish(folder, manifest, None)
