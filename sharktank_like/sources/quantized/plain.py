"""`quant_method: fp8`, as vLLM, transformers and DeepSeek write it."""

from __future__ import annotations

from ...fields import Fields
from .scheme import Scheme, choice, read_block


def read(table: Fields) -> Scheme:
    choice(table, "fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    choice(table, "kv_cache_scheme", ["static"], "static")
    activations = choice(table, "activation_scheme", ["dynamic", "static"], "dynamic")
    # Quark writes a null here for a model whose activations it left alone.
    if "activation_scheme" in table.nulls:
        activations = "wide"
    if "weight_block_size" in table:
        return Scheme.of("block", activations, read_block(table, "weight_block_size"))
    return Scheme.of("tensor", activations)
