"""Writes the bundle of a plain torch module."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sharktank_like.containers import irpa
from sharktank_like.formats import SCHEMES, scheme_format
from sharktank_like.progress import stage
from tank_runtime.bundle.file_names import MANIFEST, MLIR, PARAMETERS
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.bundle.manifest import Manifest, Parameter
from tank_runtime.bundle.signature import ENTRY_POINT
from tank_runtime.errors import OptionError
from tank_runtime.versions import tool_versions

from ..disk import atomic
from ..disk.bundle_folder import new_bundle
from ..modules.checking import check_bundle
from ..modules.exporting import export_module
from ..targets import find_target
from .finishing import finish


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
    if not isinstance(module, torch.nn.Module):
        raise OptionError(f"build_module takes a torch.nn.Module, not {type(module).__name__}.")
    if not isinstance(examples, tuple | list | Mapping):
        raise OptionError(
            "example_args must be a tuple of arguments, as in (x,), or a dict of keyword arguments."
        )
    target, quant = find_target(options.get("target", "auto")), options.get("quant", "keep")
    form = scheme_format(quant, target.fp8[0]) if quant in SCHEMES else None
    with new_bundle(path, [PARAMETERS, *(assets or ())]) as folder:
        exported = export_module(module, examples, dynamic_shapes, form, folder / MLIR)
        weights = exported.weights
        atomic.require_space(folder, sum(tensor.type.nbytes for tensor in weights.values()), path)
        irpa.write(folder / PARAMETERS, weights, lambda size: None)
        manifest = Manifest(
            target=target.name,
            entry_points=(ENTRY_POINT,),
            parameters={name: Parameter(t.type.shape, t.type.dtype) for name, t in weights.items()},
            options={"quant": quant, "target": target.name},
            tools=tool_versions(),
            module=exported.signature,
        )
        for name, data in (assets or {}).items():
            (folder / name).write_bytes(data)
        finish(folder, manifest, target if compiled else None)
        if verify:
            manifest = read_manifest(folder)
            with stage("Checking against eager torch"):
                check_bundle(folder, manifest, exported)
            # The check has added its cases to the bundle, and the manifest must list them.
            (folder / MANIFEST).unlink()
            finish(folder, manifest, None)
