"""`tank convert`: writes a source as one of tank's parameter files, or as a GGUF file."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.quantize.calibrate import Calibration
from sharktank_like.quantize.divergence import kl_divergence
from sharktank_like.sources import parameter_file
from sharktank_like.sources.opening import open_source
from sharktank_like.sources.source import Source
from sharktank_like.tensors import UNQUANTIZED
from sharktank_like.writers import gguf_types
from sharktank_like.writers.gguf import GgufOutput
from tank_runtime.cli.common import flag
from tank_runtime.errors import OptionError, SourceError

from ..disk import atomic
from .calibration import calibration_text
from .gguf_vocabulary import add_tokenizer
from .heads import own_head, stored_head
from .merging import merge_lora
from .opening import open_model
from .options import CALIBRATION_OPTIONS, GGUF_OPTIONS
from .plan import make_plan

_LOG = logging.getLogger(__name__)
_FOR_GGUF = (*GGUF_OPTIONS, *CALIBRATION_OPTIONS, "dtype", "rope_theta", "merge_lora", "text_only")
#: Any other option may have one of these values, since they ask for nothing.
_NEUTRAL = ("keep", "none", "auto", "cpu")
#: `--target-size` measures on about this many tokens.
_MEASURED_TOKENS = 2048


@dataclass(frozen=True)
class Conversion:
    """What `convert` has written."""

    output: Path
    nbytes: int
    #: This is the model before it was rounded, with any adapter merged in.
    source: Checkpoint
    options: Mapping[str, Any]

    def summary(self) -> dict[str, Any]:
        """After a calibration, this runs the source and the written model on the text that was held out."""
        weights, _ = self.source.config.parameter_counts()
        found = {"output": self.output, "bytes": self.nbytes, "bits_per_weight": 8 * self.nbytes / weights}
        if "calibration" not in self.options:
            return found
        if held_out := calibration_text(self.source, self.options, "--calibration").held_out:
            found["kl_divergence"] = kl_divergence(self.source, open_source(self.output), held_out)
            found["held_out_tokens"] = sum(map(len, held_out))
        return found


def write_parameter_file(source: Source, path: Path, options: Mapping[str, Any]) -> Conversion:
    if path.suffix.lower() not in (*parameter_file.WRITERS, ".gguf"):
        raise OptionError(
            f"Cannot write {path}: its name must end in {', '.join(parameter_file.WRITERS)} or .gguf. "
            "For a Hugging Face folder, give --format hf."
        )
    write = _write_gguf if path.suffix.lower() == ".gguf" else _write_own_format
    unrounded = write(source, path, options)
    warn_of_head(source)
    return Conversion(path, path.stat().st_size, unrounded, options)


def _write_own_format(source: Source, path: Path, options: Mapping[str, Any]) -> Checkpoint:
    plan = make_plan(source, options, compiled=False)
    require_weights(plan.checkpoint, source)
    with atomic.new_file(path) as file:
        atomic.require_space(file.parent, plan.checkpoint.nbytes, path)
        parameter_file.write(plan.checkpoint, file)
        source.check_unchanged()
    return plan.merged


def _write_gguf(source: Source, path: Path, options: Mapping[str, Any]) -> Checkpoint:
    kind = _gguf_kind(options)
    checkpoint = open_model(source, options.get("rope_theta"), kind if kind in UNQUANTIZED else None)
    require_weights(checkpoint, source)
    warn_of_tower(checkpoint)
    if "merge_lora" in options:
        checkpoint = merge_lora(checkpoint, {**options, "quant": "none", "dtype": "f32"})
    config, target = checkpoint.config, options.get("target_size")
    tokenizer = functools.partial(
        add_tokenizer,
        assets=checkpoint.assets,
        vocab_size=config.vocab_size,
        eos_token_ids=config.eos_token_ids,
    )
    output = GgufOutput(checkpoint, tokenizer)
    fixed = gguf_types.by_pattern(output.tensors, options.get("tensor_type", ()))
    types = gguf_types.by_kind(output.tensors, kind) | fixed
    calibration = None
    if "calibration" in options:
        if not target and not output.tensors.would_round(types):
            raise OptionError(
                "--calibration has no effect here, as no matrix is rounded to a quantized type."
            )
        text = calibration_text(checkpoint, options, "--calibration")
        calibration = Calibration(checkpoint, text.sequences, moments=True)
    with atomic.new_file(path) as file:
        if target:
            sample = calibration_text(checkpoint, options, "--target-size").sample(_MEASURED_TOKENS)
            types = gguf_types.by_size(output.tensors, fixed, target, output.overhead(file), sample)
        atomic.require_space(file.parent, output.nbytes(types), path)
        output.write(file, types, kind, calibration)
        source.check_unchanged()
    return checkpoint


def _gguf_kind(options: Mapping[str, Any]) -> str | None:
    for name, value in options.items():
        if name not in _FOR_GGUF and value not in _NEUTRAL:
            raise OptionError(
                f"{flag(name)} does not apply to a GGUF file. Choose its type with --gguf-type."
            )
    given = {name: options[name] for name in ("dtype", "gguf_type", "target_size") if name in options}
    if len(set(given.values())) > 1:
        flags = " and ".join(map(flag, given))
        raise OptionError(f"{flags} each set the types of a GGUF file. Give one of them.")
    return options.get("gguf_type", options.get("dtype"))


def warn_of_head(source: Source) -> None:
    if own_head(source) or stored_head(source):
        _LOG.warning("`tank convert` leaves out the checkpoint's mtp head. `tank build` keeps it.")


def warn_of_tower(checkpoint: Checkpoint) -> None:
    if checkpoint.tower:
        _LOG.warning("This format gets the language model only. An .irpa file or a bundle keeps the tower.")


def require_weights(checkpoint: Checkpoint, source: Source) -> None:
    if not checkpoint.has_weights:
        raise SourceError(f"{source} is a preset and has no weights to convert. Use `tank export`.")
