"""`tank convert --format hf`: writes a source as a Hugging Face folder."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sharktank_like import quantize
from sharktank_like.formats import SCHEMES, scheme_format
from sharktank_like.sources.source import Source
from sharktank_like.writers import compressed_tensors, folder
from tank_runtime.cli.common import flag
from tank_runtime.errors import OptionError

from ..disk import atomic
from ..disk.checkpoint_folder import own_weights
from .merging import merge_lora
from .opening import open_model
from .options import GGUF_OPTIONS
from .parameter_output import Conversion, require_weights, warn_of_head, warn_of_tower
from .plan import convert_weights

_LOG = logging.getLogger(__name__)
#: These options may have only the value given here.
_FIXED = {"head_quant": "keep", "fp8_format": "fn", **dict.fromkeys(GGUF_OPTIONS)}


def write_folder(source: Source, path: Path, given: Mapping[str, Any]) -> Conversion:
    options: dict[str, Any] = {"quant": "keep", "head_quant": "keep"} | dict(given)
    _check(options)
    checkpoint = open_model(source, options.get("rope_theta"), options.get("dtype"))
    warn_of_tower(checkpoint)
    require_weights(checkpoint, source)
    merged = merge_lora(checkpoint, options) if "merge_lora" in options else checkpoint
    prepared = folder.prepare(merged)
    wide = folder.unquantizable(prepared) if options["quant"] in SCHEMES else set()
    if wide & prepared.config.stacks.keys():
        _LOG.warning(
            "transformers cannot load this family's experts quantized, so they stay wide. GGUF can hold them."
        )
    converted = convert_weights(prepared, options, "fp8_fn", wide, for_others=True)
    if options["quant"] != "keep" and options.get("kv_dtype") != "fp8":
        converted = quantize.drop_kv_scales(converted)
    output = folder.FolderOutput(converted, source)
    with atomic.new_folder(path, superseded=[*folder.FILES, *own_weights(path)]) as fresh:
        atomic.require_space(fresh, output.nbytes, path)
        output.write(fresh)
        source.check_unchanged()
        size = sum(file.stat().st_size for file in fresh.rglob("*") if file.is_file())
    warn_of_head(source)
    return Conversion(path, size, merged, options)


def _check(options: Mapping[str, Any]) -> None:
    for name, only in _FIXED.items():
        if options.get(name, only) != only:
            raise OptionError(f"{flag(name)} does not apply to a Hugging Face folder. Leave it out.")
    usable = [name for name in SCHEMES if compressed_tensors.can_write(scheme_format(name, "fp8_fn"))]
    if options["quant"] in SCHEMES.keys() - usable:
        raise OptionError(f"compressed-tensors has no {options['quant']}. Use one of {', '.join(usable)}.")
