"""Writes a language model's bundle."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from sharktank_like.layers import Numerics
from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.model.tower import TowerModel
from sharktank_like.model.transformer import Transformer
from sharktank_like.progress import stage
from sharktank_like.sources import parameter_file
from sharktank_like.sources.opening import open_source
from sharktank_like.sources.source import Source
from tank_runtime.bundle.file_names import MLIR, PARAMETERS, SHORTFIN_CONFIG, TOWER_MLIR, VMFB
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.bundle.manifest import LanguageModel, Manifest
from tank_runtime.errors import BundleError, CompileError
from tank_runtime.verify.parameters import stored_checksums
from tank_runtime.versions import tool_versions

from ..disk import atomic
from ..disk.bundle_folder import new_bundle
from ..kernels import backend_for
from ..trace.programs import language_program, only_entry_points, tower_program
from .describing import describe_model, describe_parameters, describe_tower_parameters, shortfin_config
from .finishing import finish, keep_export
from .heads import copy_head, head_fits, own_head, stored_head, write_head
from .in_place import holds_tower, is_in_place, loss_error, refuse_lost_weights
from .plan import Plan, make_plan

_LOG = logging.getLogger(__name__)


def write_bundle(
    source: Source, path: Path, options: Mapping[str, Any], compiled: bool, quick: bool = False
) -> None:
    """A `quick` bundle is compiled without `model.mlir`, which `add_program` can export later."""
    in_place = is_in_place(source, path, source.inputs)
    plan = make_plan(source, options, compiled)
    checkpoint, has_kernels = plan.checkpoint, not compiled or backend_for(plan.target) is not None
    config = replace(checkpoint.config, max_seq_len=plan.max_seq_len)
    model = Transformer(replace(checkpoint, config=config), plan.numerics)
    program, description = language_program(model, plan.batch_sizes), describe_model(model, plan.batch_sizes)
    if chosen := plan.options.get("entry_points"):
        program = only_entry_points(program, str(chosen).split(","))
    manifest = _manifest(plan, tuple(program.entry_points), description)

    new_head, stored = own_head(source), stored_head(source)
    if in_place:
        if source.code.text_only and holds_tower(path):
            raise loss_error(path, "its tower")
        refuse_lost_weights(path, plan.original, checkpoint)
        if stored_head(Source(path)) and not (stored and head_fits(stored, manifest)):
            raise loss_error(path, "its mtp head")
    if stored and not head_fits(stored, manifest):
        _LOG.warning("The bundle's mtp head is left out, as it was built with other options.")
        stored = None
    if chosen:
        new_head = None  # Only tank's own engine could use it.
    if new_head and not has_kernels:
        _LOG.warning("The checkpoint's mtp head is left out, as it needs tank's kernels.")
        new_head = None

    writes = [*checkpoint.assets, PARAMETERS] if checkpoint.has_weights else []
    with new_bundle(path, writes) as folder, ThreadPoolExecutor(1) as background:
        compiling = None
        if quick and has_kernels and not plan.target.others and checkpoint.has_weights:
            from ..compiler import compile_directly

            compiling = background.submit(compile_directly, program, folder / VMFB, plan.target)
        if checkpoint.has_weights:
            manifest = _write_weights(checkpoint, manifest, folder, path)
        for name, data in checkpoint.assets.items():
            (folder / name).write_bytes(data)
        if not compiling:
            from ..portable.program import export_program

            export_program(program, folder / MLIR)
        if checkpoint.tower:
            from ..portable.program import export_program

            export_program(
                tower_program(TowerModel(checkpoint.tower, plan.numerics.dtype)), folder / TOWER_MLIR
            )
        rectangular = {f"{kind}_bs{size}" for kind in ("prefill", "decode") for size in plan.batch_sizes}
        # shortfin calls these, and knows only one cache.
        if rectangular <= program.entry_points.keys() and len(description.tensors) == 1:
            (folder / SHORTFIN_CONFIG).write_text(json.dumps(shortfin_config(description), indent=1) + "\n")
        if new_head:
            manifest = replace(manifest, head=write_head(new_head, checkpoint, manifest, plan.target, folder))
        elif stored:
            copy_head(source.path, folder)
            manifest = replace(manifest, head=stored.head)
        try:
            finish(folder, manifest, plan.target if compiled else None, compiling)
        except CompileError as error:
            source.check_unchanged()
            raise error if quick else keep_export(folder, manifest, path, error) from None
        source.check_unchanged()


def add_program(path: Path) -> None:
    """Exports the `model.mlir` of a bundle that was built without."""
    manifest = read_manifest(path)
    if manifest.model and MLIR not in manifest.files and PARAMETERS in manifest.files:
        from ..portable.program import export_program

        pool, options = manifest.model.pools[0], manifest.options
        numerics = Numerics(str(options["dtype"]), pool.dtype, pool.page_size, "packed_inputs" in options)
        with stage("Exporting"), atomic.new_folder(path) as folder:
            model = Transformer(open_source(path), numerics)
            export_program(language_program(model, manifest.model.batch_sizes), folder / MLIR)
            finish(folder, manifest, None)
            if read_manifest(path).files.get(PARAMETERS) != manifest.files[PARAMETERS]:
                raise BundleError(f"{path} was built again while tank was reading it. Try again.")


def _manifest(plan: Plan, entry_points: tuple[str, ...], model: LanguageModel) -> Manifest:
    return Manifest(
        target=",".join(plan.target.names),
        entry_points=entry_points,
        parameters=describe_parameters(plan.checkpoint),
        options=plan.options,
        tools=tool_versions(),
        model=model,
        tower_parameters=describe_tower_parameters(plan.checkpoint.tower),
        sampling=plan.checkpoint.sampling,
    )


def _write_weights(checkpoint: Checkpoint, manifest: Manifest, folder: Path, output: Path) -> Manifest:
    """Returns the manifest with what is known only once the weights are written."""
    atomic.require_space(folder, checkpoint.nbytes, output)
    parameter_file.write(checkpoint, folder / PARAMETERS)
    errors, checksums = checkpoint.quantization_errors(), stored_checksums(folder, manifest)
    return replace(manifest, quantization_errors=errors, parameter_checksums=checksums)
