"""From a source and the user's options to everything that a build has to decide."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sharktank_like import quantize
from sharktank_like.calibrate import measure_ranges
from sharktank_like.checkpoint import Checkpoint
from sharktank_like.model import Numerics
from sharktank_like.sources import open_source
from tank_runtime.errors import OptionError

from .calibration import calibration_tokens
from .options import OPTIONS, PAGE_SIZE, parse_options
from .targets import Target, find_target


@dataclass(frozen=True)
class Plan:
    #: The source with its weights converted, lazily.
    checkpoint: Checkpoint
    numerics: Numerics
    target: Target
    max_seq_len: int
    batch_sizes: tuple[int, ...]
    #: For the manifest: the options with their defaults filled in.
    options: dict[str, str | int]


def make_plan(source: str | os.PathLike[str], given: Mapping[str, Any], compiled: bool) -> Plan:
    """Opens the source, and calibrates if that is called for. `compiled` says that a VMFB is to follow."""
    checkpoint = open_source(source)
    try:
        options = parse_options(checkpoint.options, OPTIONS.keys() - {"calibration"}) | dict(given)
    except OptionError as error:
        raise OptionError(f"{source}, [options]: {error}") from None
    options = {"target": "auto", "quant": "keep", "head_quant": "keep"} | options
    target = find_target(options["target"])
    # Without a named target, an export may be meant for another machine.
    binding = compiled or options["target"] != "auto"
    fp8 = _fp8_dtype(checkpoint, options.get("fp8_format"), target, binding)

    on_cpu, wide = target.name == "cpu", options.get("dtype", checkpoint.dtype)
    dtype = options.get("dtype", "f32" if on_cpu else wide)
    kv_dtype = options.get("kv_dtype", "f16" if on_cpu and wide != "f32" else wide)
    numerics = Numerics(dtype, fp8 if kv_dtype == "fp8" else kv_dtype, options.get("page_size", PAGE_SIZE))
    longest = checkpoint.config.max_seq_len
    max_seq_len, batch_sizes = options.get("max_seq_len", longest), options.get("batch_sizes", (1,))
    if max_seq_len > longest:
        raise OptionError(f"--max-seq-len {max_seq_len} is more than the model's {longest} positions.")

    filled = {name: options[name] for name in ("quant", "head_quant")} | {
        "target": target.name,
        "fp8_format": fp8.removeprefix("fp8_"),
        "dtype": dtype,
        "kv_dtype": kv_dtype,
        "page_size": numerics.page_size,
        "max_seq_len": max_seq_len,
        "batch_sizes": ",".join(map(str, batch_sizes)),
    }
    return Plan(_convert(checkpoint, options, fp8), numerics, target, max_seq_len, batch_sizes, filled)


def _fp8_dtype(checkpoint: Checkpoint, asked: str | None, target: Target, binding: bool) -> str:
    """What was asked for; else the source's format, unless it must suit a target that cannot read it."""
    if asked:
        if binding and f"fp8_{asked}" not in target.fp8:
            raise OptionError(f"{target.name} cannot use --fp8-format {asked}. Leave that option out.")
        return f"fp8_{asked}"
    own = checkpoint.fp8_dtype
    return own if own and (own in target.fp8 or not binding) else target.fp8[0]


def _convert(source: Checkpoint, options: Mapping[str, Any], fp8: str) -> Checkpoint:
    quant, fp8_cache = options["quant"], options.get("kv_dtype") == "fp8"
    new_kv_scales = fp8_cache and (not source.has_kv_scales or "calibration" in options)
    ranges = None
    if quant == "fp8-static" or new_kv_scales:
        if source.has_weights:
            why = "--quant fp8-static" if quant == "fp8-static" else "--kv-dtype fp8"
            ranges = measure_ranges(source, calibration_tokens(source, options.get("calibration"), why))
    elif "calibration" in options:
        raise OptionError("--calibration has no effect without --quant fp8-static or --kv-dtype fp8.")

    checkpoint = quantize.convert_fp8(source, fp8)
    if quant != "keep" and not fp8_cache:
        checkpoint = quantize.drop_kv_scales(checkpoint)
    if quant == "none":
        checkpoint = quantize.dequantize(checkpoint, options.get("dtype", source.dtype))
    elif quant != "keep":
        checkpoint = quantize.quantize_blocks(checkpoint, quant, fp8, ranges)
    if options["head_quant"] == "fp8":
        checkpoint = quantize.quantize_head(checkpoint, fp8)
    if new_kv_scales:
        checkpoint = quantize.add_kv_scales(checkpoint, fp8, ranges)
    if "dtype" in options:
        checkpoint = quantize.cast(checkpoint, options["dtype"])
    return replace(checkpoint, options={})
