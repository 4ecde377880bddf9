"""From a source and the user's options to everything that a build has to decide."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sharktank_like import quantize
from sharktank_like.formats import SCHEMES
from sharktank_like.layers import Numerics
from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.model.config import ModelConfig
from sharktank_like.model.traced import TracedConfig
from sharktank_like.quantize.calibrate import Calibration
from sharktank_like.sources.locate import find_source
from sharktank_like.sources.source import Code, Source
from tank_runtime.cli.common import flag
from tank_runtime.errors import OptionError

from ..targets import Target, find_target
from .calibration import calibration_text
from .merging import merge_lora
from .opening import open_model
from .options import CALIBRATION_OPTIONS, GGUF_OPTIONS, OPTIONS, PAGE_SIZE, parse_options
from .towers import cast_tower, with_usable_tower


@dataclass(frozen=True)
class Plan:
    original: Checkpoint
    #: This is `original` with the adapter of `--merge-lora`, if there is one.
    merged: Checkpoint
    #: Its weights are converted when they are loaded.
    checkpoint: Checkpoint
    numerics: Numerics
    target: Target
    max_seq_len: int
    batch_sizes: tuple[int, ...]
    #: The manifest records these options, which have their defaults filled in.
    options: dict[str, str | int]


def make_plan(source: str | os.PathLike[str] | Source, given: Mapping[str, Any], compiled: bool) -> Plan:
    """Opens the source. Nothing is converted yet. `compiled` says that a VMFB is to follow."""
    if name := next((name for name in GGUF_OPTIONS if name in given), None):
        raise OptionError(
            f"{flag(name)} applies only to `tank convert -o FILE.gguf`. Use --quant or --dtype."
        )
    checkpoint = original = open_model(
        find_source(source, code=Code.of(given)), given.get("rope_theta"), given.get("dtype")
    )
    try:
        options = parse_options(
            checkpoint.options,
            OPTIONS.keys() - {*CALIBRATION_OPTIONS, *GGUF_OPTIONS, "rope_theta", "merge_lora", "mmproj"},
        ) | dict(given)
    except OptionError as error:
        raise OptionError(f"{source}, [options]: {error}") from None
    options = {"target": "auto", "quant": "keep", "head_quant": "keep"} | options
    if "merge_lora" in options:
        checkpoint = merge_lora(checkpoint, options)
    target = find_target(options["target"])
    # Without a named target, an export may be meant for another machine.
    target_is_fixed = compiled or options["target"] != "auto"
    fp8 = _fp8_dtype(checkpoint, options.get("fp8_format"), target, target_is_fixed)

    on_cpu, wide = not target.runs_on.is_gpu, options.get("dtype", checkpoint.dtype)
    dtype = options.get("dtype", "f32" if on_cpu else wide)
    kv_dtype = options.get("kv_dtype", wide)
    converted = cast_tower(with_usable_tower(convert_weights(checkpoint, options, fp8)), dtype)
    int8_inputs = on_cpu and "dtype" not in options and any(form.group for form in converted.formats.values())
    page_size = options.get("page_size") or _page_size(checkpoint.config)
    numerics = Numerics(dtype, fp8 if kv_dtype == "fp8" else kv_dtype, page_size, int8_inputs)
    longest, batch_sizes = checkpoint.config.max_positions, options.get("batch_sizes", (1,))
    max_seq_len = options.get("max_seq_len", checkpoint.config.max_seq_len)
    if max_seq_len > longest:
        raise OptionError(f"--max-seq-len {max_seq_len} is more than the model's {longest} positions.")

    filled = {name: options[name] for name in ("quant", "head_quant")} | {
        "target": ",".join(target.names),
        "fp8_format": fp8.removeprefix("fp8_"),
        "dtype": dtype,
        "kv_dtype": kv_dtype,
        "page_size": numerics.page_size,
        "max_seq_len": max_seq_len,
        "batch_sizes": ",".join(map(str, batch_sizes)),
    }
    if isinstance(checkpoint.config, TracedConfig):
        filled["model_impl"] = "transformers"
    if int8_inputs:
        filled["packed_inputs"] = "int8"
    if "group_size" in options:
        filled["group_size"] = options["group_size"]
    for name in ("keep_unquantized", "entry_points"):
        if name in options:
            filled[name] = ",".join(options[name])
    if "merge_lora" in options:
        filled["merge_lora"] = os.path.basename(os.path.abspath(options["merge_lora"]))
    return Plan(original, checkpoint, converted, numerics, target, max_seq_len, batch_sizes, filled)


def _page_size(config: ModelConfig) -> int:
    """Each page has room for the recurrent states, so it gets keys and values of about their size."""
    keys_and_values, *states = config.network.layout.page_elements(1)
    state, token = sum(states), keys_and_values // 2
    return min(max(PAGE_SIZE, 1 << (state // token).bit_length() >> 1), 2048)


def _fp8_dtype(checkpoint: Checkpoint, asked: str | None, target: Target, target_is_fixed: bool) -> str:
    """Without --fp8-format, keeps the source's format unless a target that cannot read it is fixed."""
    if asked:
        if target_is_fixed and f"fp8_{asked}" not in target.fp8:
            raise OptionError(f"{target.name} cannot use --fp8-format {asked}. Leave that option out.")
        return f"fp8_{asked}"
    own = checkpoint.fp8_dtype or checkpoint.kv_fp8
    return own if own and (own in target.fp8 or not target_is_fixed) else target.fp8[0]


def convert_weights(
    source: Checkpoint,
    options: Mapping[str, Any],
    fp8: str,
    unquantized: Collection[str] = (),
    for_others: bool = False,
) -> Checkpoint:
    """`for_others` says that transformers and vLLM are to run the result."""
    quant, fp8_cache = options["quant"], options.get("kv_dtype") == "fp8"
    new_kv_scales = fp8_cache and (not source.has_kv_scales or "calibration" in options)
    wide, skip = options.get("dtype", source.dtype), {*_unquantized(source, options), *unquantized}
    calibration, group = _calibration(source, options, new_kv_scales), options.get("group_size")
    if group and not {quant, options["head_quant"]} & {"int4", "int8"}:
        raise OptionError("--group-size has no effect without int4 or int8 as --quant or --head-quant.")

    checkpoint = quantize.convert_fp8(quantize.dequantize(source, wide, skip) if skip else source, fp8)
    if quant != "keep" and not fp8_cache:
        checkpoint = quantize.drop_kv_scales(checkpoint)
    if quant == "none":
        checkpoint = quantize.dequantize(checkpoint, wide)
    elif quant != "keep":
        checkpoint = quantize.quantize_blocks(
            checkpoint, quant, fp8, calibration, skip, group, wide if for_others else None
        )
    if options["head_quant"] != "keep":
        checkpoint = quantize.quantize_lm_head(
            checkpoint, fp8, calibration, skip, options["head_quant"], group
        )
    if new_kv_scales:
        checkpoint = quantize.add_kv_scales(checkpoint, fp8, calibration)
    if "dtype" in options:
        checkpoint = quantize.cast(checkpoint, options["dtype"])
    return replace(checkpoint, options={})


def _calibration(source: Checkpoint, options: Mapping[str, Any], new_kv_scales: bool) -> Calibration | None:
    file, static = options.get("calibration"), options["quant"] == "fp8-static"
    rounds = options["quant"] in SCHEMES or options["head_quant"] != "keep"
    if file and not (rounds or new_kv_scales):
        raise OptionError(
            "--calibration has no effect without a --quant scheme, --head-quant or --kv-dtype fp8."
        )
    if not (source.has_weights and (file or static or new_kv_scales)):
        return None
    why = "--calibration" if file else "--quant fp8-static" if static else "--kv-dtype fp8"
    return Calibration(
        source, calibration_text(source, options, why).sequences, moments=bool(file) and rounds
    )


def _unquantized(source: Checkpoint, options: Mapping[str, Any]) -> set[str]:
    """Returns the matrices that --keep-unquantized names. A pattern matches whole words between dots."""

    def would_be_quantized(name: str) -> bool:
        chosen = options["quant"] in SCHEMES if name.startswith("blk.") else options["head_quant"] != "keep"
        chosen &= name not in source.config.routers
        return chosen or (options["quant"] != "none" and name in source.formats)

    labels = {name: name for name in source.config.matrices()} | {"output": source.config.lm_head_name}
    labels = {label: name for label, name in labels.items() if would_be_quantized(name)}
    names: set[str] = set()
    for pattern in options.get("keep_unquantized", ()):
        matched = {
            name for label, name in labels.items() if fnmatch.fnmatchcase(f".{label}.", f"*.{pattern}.*")
        }
        if not matched:
            advice = (
                f"Their names are like {next(iter(labels))}" if labels else "Choose a scheme with --quant"
            )
            raise OptionError(
                f"--keep-unquantized {pattern} matches no layer that would be quantized. {advice}."
            )
        names |= matched
    return names
