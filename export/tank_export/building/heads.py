"""Writes a draft head: a checkpoint's mtp head into its bundle, or an EAGLE-3 head as a bundle by itself."""

from __future__ import annotations

import contextlib
import logging
import shutil
from dataclasses import replace
from pathlib import Path

from sharktank_like import quantize
from sharktank_like.containers import irpa
from sharktank_like.drafters import base, eagle3, mtp
from sharktank_like.layers import Numerics
from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from sharktank_like.sources.source import Source
from tank_runtime.bundle.file_names import HEAD_MLIR, HEAD_PARAMETERS, PARAMETERS
from tank_runtime.bundle.folder import check_files, read_manifest
from tank_runtime.bundle.manifest import Head, Manifest
from tank_runtime.errors import BundleError, SourceError
from tank_runtime.versions import tool_versions

from ..disk.bundle_folder import new_bundle, refuse_replacing
from ..targets import Target, find_target
from ..trace.programs import drafter_program
from .describing import describe_model, describe_parameters
from .finishing import finish


def own_head(source: Source) -> Checkpoint | None:
    """The model runs without its mtp head, so one that cannot be read is only a warning."""
    try:
        return mtp.read(source) if source.is_checkpoint_folder else None
    except SourceError as error:
        logging.getLogger(__name__).warning("The checkpoint's mtp head is left out. %s", error)
        return None


def stored_head(source: Source) -> Manifest | None:
    """Returns the manifest of a source that is a bundle with a compiled or exported head."""
    with contextlib.suppress(BundleError):
        if source.is_bundle and (manifest := read_manifest(source.path)).head:
            check_files(source.path, manifest, (HEAD_MLIR, HEAD_PARAMETERS))
            return manifest
    return None


def head_fits(old: Manifest, new: Manifest) -> bool:
    """A bundle keeps a head's program and not its description, so the head can only be copied as it is."""
    assert old.head
    return (
        old.head.target == new.as_target
        and all(old.options.get(name) == new.options.get(name) for name in ("packed_inputs", "fp8_format"))
        and all(old.head.parameters[name] == new.parameters.get(name) for name in old.head.borrowed)
    )


def copy_head(bundle: Path, folder: Path) -> None:
    for name in (HEAD_MLIR, HEAD_PARAMETERS):
        shutil.copyfile(bundle / name, folder / name)


def write_head_bundle(source: Source, bundle: Path, path: Path) -> None:
    """Builds a head for the model in `bundle`. For a preset's bundle, the head needs only its config.json."""
    manifest, model = read_manifest(bundle), Source(bundle)
    refuse_replacing(path, [*source.inputs, *model.files()])
    if not (manifest.model and manifest.model.layers and manifest.compiled and manifest.compiled.tuned):
        raise BundleError(
            f"A head needs a language model of this release, with tank's kernels. Build {bundle} again."
        )
    if not source.is_draft_head:
        raise SourceError(f"{source} is not an EAGLE-3 head: it has no config.json with a draft_vocab_size.")
    has_weights, target = PARAMETERS in manifest.files, find_target(",".join(manifest.targets))
    head = eagle3.read(source, manifest.model.layers, has_weights)
    assert isinstance(head.config, base.Drafter)
    for what, own, theirs in (
        ("vocabulary", head.config.vocab_size, manifest.model.vocab_size),
        ("hidden size", head.config.target_width, manifest.model.width),
    ):
        if own != theirs:
            raise SourceError(
                f"{source} is for a {what} of {own:,}, and {bundle} has {theirs:,}. Use this model's head."
            )
    with new_bundle(path) as fresh:
        written = write_head(head, open_source(model) if has_weights else head, manifest, target, fresh)
        finish(fresh, Manifest(target.name, (), {}, {}, tool_versions(), head=written), target)
        source.check_unchanged()


def write_head(head: Checkpoint, model: Checkpoint, manifest: Manifest, target: Target, folder: Path) -> Head:
    """`model` and `manifest` are the target's. The head is quantized if the target is, as it only drafts."""
    from ..portable.program import export_program

    config, options = head.config, manifest.options
    assert isinstance(config, base.Drafter) and manifest.model
    tables = {"token_embd", config.lm_head_name}
    if isinstance(config, eagle3.Eagle3):
        tables = {"token_embd"} - {name.split(".")[0] for name in head.tensors}
    head = quantize.drop_kv_scales(quantize.convert_fp8(head, target.fp8[0]))
    if any(each.format for each in manifest.parameters.values()) and not any(
        n.startswith("blk.") for n in head.formats
    ):
        head = quantize.quantize_blocks(head, "fp8" if target.fp8_units else "fp8-weight", target.fp8[0])
        head = quantize.quantize_lm_head(head, target.fp8[0], skip={"token_embd", *tables})
    borrowed = {name: tensor for name, tensor in model.tensors.items() if name.split(".")[0] in tables}
    own = {name: tensor for name, tensor in head.tensors.items() if name.split(".")[0] not in tables}
    formats = {n: form for n, form in head.formats.items() if n not in tables}
    formats |= {n: form for n, form in model.formats.items() if n in tables}
    if head.has_weights:
        irpa.write(folder / HEAD_PARAMETERS, own, lambda size: None)
    head, dtype = replace(head, tensors=own | borrowed, formats=formats), str(options["dtype"])
    drafter = Transformer(head, Numerics(dtype, dtype, manifest.model.page_size, "packed_inputs" in options))
    export_program(program := drafter_program(drafter), folder / HEAD_MLIR)
    described = replace(describe_model(drafter, ()), vocab_size=config.draft_vocab_size, lora_sites={})
    return Head(
        described, tuple(program.entry_points), describe_parameters(head), tuple(borrowed), config.taps,
        manifest.as_target,
    )  # fmt: skip
