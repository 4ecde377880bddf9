"""Quantized checkpoints, by `quant_method`. A new method is one file and one line in `_METHODS`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from tank_runtime.errors import SourceError

from ...fields import Fields
from ...tensors import FP8, LazyTensor
from ..packed import Packed
from . import auto_round, awq, bitsandbytes, compressed_tensors, fbgemm, gptq, modelopt, mxfp4, plain, quark
from .fp8_tensors import take_fp8, take_kv_scales
from .mixed_experts import unify_experts
from .packing import drop_empty_biases, take_packed
from .scheme import Scheme

_METHODS = {
    "auto-round": auto_round.read,
    "awq": awq.read,
    "bitsandbytes": bitsandbytes.read,
    "compressed-tensors": compressed_tensors.read,
    "fbgemm_fp8": fbgemm.read,
    "fp8": plain.read,
    "gptq": gptq.read,
    "intel/auto-round": auto_round.read,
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


def require_quantized(tensors: Iterable[LazyTensor], scheme: Scheme, where: str) -> None:
    """Any module may have been left wide, but not all. `take_packed` must have seen the tensors."""
    if any(isinstance(each, Packed) or (scheme.fp8 and each.type.dtype in FP8) for each in tensors):
        return
    if scheme.packings:
        codes, dtype = scheme.packings[0].codes
        raise SourceError(f"{where}: the config calls for {codes} tensors in {dtype}, and there are none.")
    if scheme.fp8:
        raise SourceError(f"{where}: the config says fp8, but no weight is. Check that they belong together.")


__all__ = [
    "SETTINGS_FILES", "Scheme", "drop_empty_biases", "read_scheme", "require_quantized", "take_fp8",
    "take_kv_scales", "take_packed", "unify_experts",
]  # fmt: skip
