"""Writes a language model's parameter file and bundle."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.model.transformer import Numerics, Transformer
from sharktank_like.progress import stage
from sharktank_like.sources import parameter_file
from sharktank_like.sources.opening import open_source
from tank_runtime.bundle.file_names import MLIR, PARAMETERS, SHORTFIN_CONFIG, VMFB
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.bundle.manifest import Manifest
from tank_runtime.errors import OptionError, SourceError
from tank_runtime.verify.parameters import stored_checksums
from tank_runtime.versions import tool_versions

from ..disk import atomic
from ..kernels import backend_for
from ..trace.programs import language_program
from .describing import describe_model, describe_parameters, shortfin_config
from .finishing import finish, new_bundle
from .heads import own_head, write_head
from .plan import make_plan

_LOG = logging.getLogger(__name__)


def write_parameter_file(source: str | os.PathLike[str], path: Path, options: Mapping[str, Any]) -> None:
    if own_head(source):
        _LOG.warning("A parameter file leaves out the checkpoint's mtp head. `tank build` keeps it.")
    if path.suffix.lower() == ".gguf":
        from .gguf_output import write_gguf

        return write_gguf(source, path, options)
    if path.suffix.lower() not in parameter_file.WRITERS:
        raise OptionError(
            f"Cannot write {path}: its name must end in {', '.join(parameter_file.WRITERS)} or .gguf."
        )
    with atomic.new_file(path) as file:
        checkpoint = make_plan(source, options, compiled=False).checkpoint
        if not checkpoint.has_weights:
            raise SourceError(f"{source} is a preset and has no weights to convert. Use `tank export`.")
        _write_weights(checkpoint, file, path)


def write_bundle(
    source: str | os.PathLike[str],
    path: Path,
    options: Mapping[str, Any],
    compiled: bool,
    quick: bool = False,
) -> None:
    """A `quick` one is compiled without `model.mlir`, if `add_program` can export that later."""
    with new_bundle(path) as folder, ThreadPoolExecutor(1) as aside:
        plan = make_plan(source, options, compiled)
        checkpoint = plan.checkpoint
        # What the backend lacks is reported before the weights are written.
        tuned = compiled and backend_for(plan.target) is not None
        config = replace(checkpoint.config, max_seq_len=plan.max_seq_len)
        model = Transformer(replace(checkpoint, config=config), plan.numerics)
        program, description = (
            language_program(model, plan.batch_sizes),
            describe_model(model, plan.batch_sizes),
        )
        early = None
        if quick and tuned and checkpoint.has_weights:
            from ..compiler import compile_directly

            early = aside.submit(compile_directly, program, folder / VMFB, plan.target)
        if checkpoint.has_weights:
            _write_weights(checkpoint, folder / PARAMETERS, path)
        for name, data in checkpoint.assets.items():
            (folder / name).write_bytes(data)
        if not early:
            from ..trace.tracing import export_program

            export_program(program, folder / MLIR)
        if len(description.tensors) == 1:  # shortfin knows one cache.
            (folder / SHORTFIN_CONFIG).write_text(json.dumps(shortfin_config(description), indent=1) + "\n")
        manifest = Manifest(
            target=plan.target.name,
            entry_points=tuple(program.entry_points),
            parameters=describe_parameters(checkpoint),
            options=plan.options,
            tools=tool_versions(),
            model=description,
            quantization_errors=checkpoint.quantization_errors(),
            sampling=checkpoint.sampling,
        )
        if checkpoint.has_weights:
            manifest = replace(manifest, parameter_checksums=stored_checksums(folder, manifest))
        if (head := own_head(source)) and compiled and not tuned:
            _LOG.warning("The checkpoint's mtp head is left out, as it needs tank's kernels.")
        elif head:
            manifest = replace(manifest, head=write_head(head, checkpoint, manifest, plan.target, folder))
        finish(folder, manifest, plan.target if compiled else None, early)


def add_program(path: Path) -> None:
    """Exports the `model.mlir` of a bundle that was built without."""
    manifest = read_manifest(path)
    if manifest.model and MLIR not in manifest.files and PARAMETERS in manifest.files:
        from ..trace.tracing import export_program

        pool, options = manifest.model.pools[0], manifest.options
        numerics = Numerics(str(options["dtype"]), pool.dtype, pool.page_size, "packed_inputs" in options)
        with stage("Exporting"), atomic.new_folder(path) as folder:
            model = Transformer(open_source(path), numerics)
            export_program(language_program(model, manifest.model.batch_sizes), folder / MLIR)
            finish(folder, manifest, None)


def _write_weights(checkpoint: Checkpoint, file: Path, output: Path) -> None:
    atomic.require_space(file.parent, checkpoint.nbytes, output)
    parameter_file.write(checkpoint, file)
