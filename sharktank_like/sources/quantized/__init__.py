"""Published fp8 checkpoints, by `quant_method`. A new method is one file and one line in `_METHODS`."""

from __future__ import annotations

import os
from pathlib import Path

from ...fields import Fields
from . import compressed_tensors, fbgemm, modelopt, plain, quark
from .scheme import Scheme
from .tensors import complete, take_quantized

_METHODS = {
    "compressed-tensors": compressed_tensors.read,
    "fbgemm_fp8": fbgemm.read,
    "fp8": plain.read,
    "modelopt": modelopt.read,
    "quark": quark.read,
}


def read_scheme(folder: Path, config: Fields) -> Scheme | None:
    """How the checkpoint in `folder` is quantized, if it is."""
    for key in ("quantization_config", "compression_config"):
        if key in config:
            table = config.table(key)
            # ModelOpt 0.31 names no method, and only it has a `quant_algo`.
            by_modelopt = "quant_method" not in table and ("quant_algo" in table or "quantization" in table)
            method = "modelopt" if by_modelopt else table.get("quant_method", str)
            if method not in _METHODS:
                raise table.error("quant_method", f"is {method!r}. Supported: {', '.join(_METHODS)}")
            return _METHODS[method](table)
    if os.path.lexists(path := folder / "hf_quant_config.json"):
        return modelopt.read(Fields.from_file(path))
    return None


__all__ = ["complete", "read_scheme", "take_quantized"]
