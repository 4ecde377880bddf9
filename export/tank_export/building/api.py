"""`convert`, `export`, `compile` and `build`. Each checks its options before it imports anything slow."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tank_runtime.errors import OptionError

from ..targets import find_target
from .options import WEIGHT_OPTIONS, input_files, parse_options

if TYPE_CHECKING:
    from sharktank_like.sources.source import Source

    from .parameter_output import Conversion

StrPath = str | os.PathLike[str]


def convert(source: StrPath, file: StrPath, **options: Any) -> Path:
    """Writes `source` as a self-contained parameter file. Takes the build options that concern weights.

    With `format="hf"`, `file` is a Hugging Face folder.
    """
    return run_conversion(source, file, **options).output


def run_conversion(source: StrPath, file: StrPath, **options: Any) -> Conversion:
    if (kind := options.pop("format", None)) not in (None, "hf"):
        raise OptionError(f"--format must be hf, not {kind!r}. A file's suffix says what it is.")
    parsed = parse_options(options, WEIGHT_OPTIONS)
    if kind:
        from ..disk.checkpoint_folder import own_weights

        own_weights(Path(file), [source])
        with _opening("Converting", source, parsed) as opened:
            own_weights(Path(file), [opened.path, *(each.resolve().parent for each in opened.files())])
            from .folder_output import write_folder

            return write_folder(opened, Path(file), parsed)
    from tank_runtime.bundle.outputs import check_output

    # The first check saves a download, and the second knows every input.
    check_output(Path(file), "parameter file", [source])
    with _opening("Converting", source, parsed) as opened:
        check_output(Path(file), "parameter file", opened.inputs)
        from .parameter_output import write_parameter_file

        return write_parameter_file(opened, Path(file), parsed)


def export(source: StrPath, bundle: StrPath, **options: Any) -> Path:
    """Writes all of a bundle but its VMFB."""
    return _write_bundle(source, Path(bundle), parse_options(options), compiled=False)


def compile(bundle: StrPath, target: str | None = None) -> Path:
    """Compiles an exported bundle for `target`, or else for the target that it was exported for."""
    chosen = find_target(target) if target else None
    from .bundling import add_program
    from .finishing import compile_bundle

    add_program(Path(bundle))
    compile_bundle(Path(bundle), chosen)
    return Path(bundle)


def build(source: StrPath, bundle: StrPath, **options: Any) -> Path:
    """Exports and compiles. An earlier bundle in that folder stays as it was unless both succeed."""
    return _write_bundle(source, Path(bundle), parse_options(options), compiled=True)


def build_head(source: StrPath | Source, target_bundle: StrPath, bundle: StrPath) -> Path:
    """Compiles an EAGLE-3 head for the model in `target_bundle`, to give to `speculate`."""
    with _opening("Exporting", source, {}) as opened:
        from .heads import write_head_bundle

        write_head_bundle(opened, Path(target_bundle), Path(bundle))
    return Path(bundle)


def build_quickly(source: StrPath | Source, bundle: StrPath, **options: Any) -> Path:
    """As `build`, but `model.mlir` is exported only when a command first needs it."""
    return _write_bundle(source, Path(bundle), parse_options(options), compiled=True, quick=True)


def _write_bundle(
    source: StrPath | Source, bundle: Path, options: dict[str, Any], compiled: bool, quick: bool = False
) -> Path:
    from ..disk.bundle_folder import own_files

    own_files(bundle)  # A folder that is not a bundle is refused before any download.
    with _opening("Exporting", source, options) as opened:
        if opened.is_encoder:
            from .encoders import write_encoder_bundle

            write_encoder_bundle(opened, bundle, options, compiled)
        else:
            from .bundling import write_bundle

            write_bundle(opened, bundle, options, compiled, quick)
    return bundle


@contextlib.contextmanager
def _opening(work: str, source: StrPath | Source, options: dict[str, Any]) -> Iterator[Source]:
    """Downloads the source, which uses up the option `revision`, and starts to watch the inputs."""
    from sharktank_like.progress import stage
    from sharktank_like.sources.locate import find_source
    from sharktank_like.sources.source import Code

    with stage(work):
        opened = find_source(source, options.pop("revision", None), Code.of(options))
        opened.watch(input_files(options))
        yield opened


def build_module(
    module: Any,
    example_args: Any,
    bundle: StrPath,
    dynamic_shapes: Any = None,
    quant: str = "keep",
    target: str = "auto",
    verify: bool = True,
) -> Path:
    """Exports and compiles any `torch.export`-able module, for `tank_runtime.load_module`.

    `example_args` is a tuple, or a dict of keyword arguments. `dynamic_shapes` is that of `torch.export`.
    With `verify`, a compiled module whose results are not eager torch's is an error.
    """
    parsed = parse_options({"quant": quant, "target": target})
    from sharktank_like.progress import stage

    with stage("Exporting"):
        from .module_bundle import write_module_bundle

        write_module_bundle(module, example_args, Path(bundle), dynamic_shapes, parsed, verify)
    return Path(bundle)
