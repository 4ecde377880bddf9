"""Quantized checkpoints, by `quant_method`. A new method is one file and one line in `_METHODS`."""

from __future__ import annotations

import os
from pathlib import Path

from ...fields import Fields
from . import awq, compressed_tensors, fbgemm, gptq, modelopt, mxfp4, plain, quark
from .fp8_tensors import complete, take_quantized
from .packing import drop_empty_biases, take_packed
from .scheme import Scheme

_METHODS = {
    "awq": awq.read,
    "compressed-tensors": compressed_tensors.read,
    "fbgemm_fp8": fbgemm.read,
    "fp8": plain.read,
    "gptq": gptq.read,
    "modelopt": modelopt.read,
    "mxfp4": mxfp4.read,
    "quark": quark.read,
}
#: Some tools keep the settings in these files and not in config.json.
SETTINGS_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


def read_scheme(folder: Path, config: Fields) -> Scheme | None:
    """Reads how the checkpoint in `folder` is quantized. Returns None if it is not."""
    for key in ("quantization_config", "compression_config"):
        if key in config:
            table = config.table(key)
            # ModelOpt 0.31 names no method, and only it has a `quant_algo`.
            by_modelopt = "quant_method" not in table and ("quant_algo" in table or "quantization" in table)
            method = "modelopt" if by_modelopt else table.get("quant_method", str)
            return _read(table, method)
    if "quantization_config" in config.table("text_config"):  # Kimi K2.5 has it only there.
        return read_scheme(folder, config.table("text_config"))
    for name, method in SETTINGS_FILES.items():
        if os.path.lexists(folder / name):
            table = Fields.from_file(folder / name)
            return _read(table, table.get("quant_method", str, method))
    return None


def _read(table: Fields, method: str) -> Scheme:
    if method.lower() not in _METHODS:
        raise table.error("quant_method", f"is {method!r}. Supported: {', '.join(_METHODS)}")
    return _METHODS[method.lower()](table)


__all__ = ["SETTINGS_FILES", "complete", "drop_empty_biases", "read_scheme", "take_packed", "take_quantized"]
