"""How llama.cpp stores a family in a GGUF file. Both the reader and the writer follow it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..fields import Fields
from ..model.config import ModelConfig
from .tensor_names import Tensors


@dataclass(frozen=True)
class GgufStyle:
    #: The value of `general.architecture`.
    architecture: str
    #: Returns the config with the values that llama.cpp assumes for the fields that have no key.
    complete: Callable[[Any], ModelConfig] = lambda config: config
    #: Whether the rows of q and k are reordered so that RoPE rotates neighbouring elements.
    interleaved: bool = False
    #: Whether q, k and v are one tensor, and gate and up another.
    fused: bool = False
    #: The linears whose bias llama.cpp adds.
    biases: tuple[str, ...] = ()
    #: The RoPE scalings that llama.cpp applies.
    scalings: tuple[str, ...] = ("default", "linear", "yarn")
    #: Every Nth layer has full attention, and the others a window. With 0, llama.cpp applies no window.
    window_period: int = 0
    #: Whether the windowed layers have a RoPE of their own.
    window_rope: bool = True
    #: The base of that RoPE if the file gives none. None means the base of the full layers.
    window_theta: float | None = 10000.0
    #: Whether YaRN's bounds are rounded to whole pairs if the file does not say.
    yarn_truncate: bool = True
    activation: str = "silu"
    #: A quantized file runs in this dtype, and types without kernels are widened to it.
    dtype: str = "f16"
    #: Maps the family's own keys to the fields of its config.
    settings: Mapping[str, str] = field(default_factory=dict)
    #: The keys of `settings` that a file may leave out.
    optional: tuple[str, ...] = ()
    #: The key that holds `intermediate_size`.
    inner_key: str = "feed_forward_length"
    #: The key that holds `head_dim`. With any other, `read` must read the lengths of keys and values.
    head_key: str = "attention.key_length"
    #: The first of these keys that a file has holds the norms' epsilon.
    eps_keys: tuple[str, ...] = ("attention.layer_norm_rms_epsilon",)
    #: These keys may have a value for each layer. The config gets the first above 0, and `read` checks all.
    by_layer: tuple[str, ...] = ()
    #: Maps the endings of our tensors' names to GGUF's, where the two differ.
    names: Mapping[str, str] = field(default_factory=dict)
    #: Reads the keys that `settings` cannot describe into the config. It may drop or rename tensors.
    read: Callable[[Any, Fields, dict[str, Any]], ModelConfig] = lambda config, fields, tensors: config
    #: Returns the keys that `read` reads, and the tensors as the file must hold them.
    write: Callable[[Any, Tensors], tuple[dict[str, Any], Tensors]] = lambda config, tensors: ({}, tensors)
    #: The config's fields that `read` and `write` take care of.
    handled: tuple[str, ...] = ()
    #: Joins the tensors that `write` splits.
    join: Callable[[Any, Tensors], Tensors] = lambda config, tensors: tensors
    #: Names a feature of the model that llama.cpp lacks, or returns None.
    lacks: Callable[[Any], str | None] = lambda config: None
    #: The style of the family's models with experts, if llama.cpp takes those for another architecture.
    with_experts: GgufStyle | None = None

    def of(self, config: ModelConfig) -> GgufStyle:
        return self.with_experts if self.with_experts and config.stacks else self
