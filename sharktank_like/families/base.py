"""What a family declares, and the parts of a Hugging Face config.json that families share."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tank_runtime.errors import SourceError

from ..fields import Fields
from ..model.checkpoint import LazyTensor
from ..model.config import ModelConfig

#: Settings that change the maths, each with the values that do not. A family that reads one says so.
_FEATURES: dict[str, tuple[Any, ...]] = {
    "alibi": (False,),
    "attention_multiplier": (),
    "attn_logit_softcapping": (),
    "clip_qkv": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "layer_types": (),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "no_rope_layers": (),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "partial_rotary_factor": (1,),
    "per_layer_config": (),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "sliding_window": (),
    "use_bidirectional_attention": (False,),
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}

Tensors = dict[str, LazyTensor]
C = TypeVar("C", bound=ModelConfig)


def _unchanged(config: ModelConfig) -> ModelConfig:
    return config


@dataclass(frozen=True)
class GgufStyle:
    """How llama.cpp stores a family, and what it takes for granted about it."""

    #: The value of `general.architecture`.
    architecture: str
    #: Sets the fields that no metadata holds.
    complete: Callable[[Any], ModelConfig] = _unchanged
    #: The rows of q and k are ordered so that RoPE rotates neighbours.
    interleaved: bool = False
    #: It writes q, k and v as one tensor, and gate and up too.
    fused: bool = False
    #: The linears whose bias llama.cpp adds.
    biases: tuple[str, ...] = ()
    #: The RoPE scalings that llama.cpp applies.
    scalings: tuple[str, ...] = ("default", "linear", "yarn")
    #: Every layer but each Nth has the window. 0: llama.cpp applies no window.
    window_period: int = 0
    #: Whether those layers have a RoPE of their own.
    window_rope: bool = True
    #: Its base, in a file that does not say. None is that of the other layers.
    window_theta: float | None = 10000.0
    #: Whether YaRN's bounds are whole pairs, in a file that does not say.
    yarn_truncate: bool = True
    activation: str = "silu"
    #: The dtype that a quantized file runs in, and that its rarer types are widened to.
    dtype: str = "f16"
    #: The family's own keys, each with the field that it sets, and those of them that may be absent.
    settings: Mapping[str, str] = field(default_factory=dict)
    optional: tuple[str, ...] = ()
    #: The key of `intermediate_size`.
    inner_key: str = "feed_forward_length"
    #: The key of `head_dim`. If it is another, `read` sees to the lengths of keys and values.
    head_key: str = "attention.key_length"
    #: Keys that may have a value for each layer. The config gets the first, and `read` sees to the others.
    by_layer: tuple[str, ...] = ()
    #: GGUF's spelling of those of our tensors' names that end otherwise.
    names: Mapping[str, str] = field(default_factory=dict)
    #: For what no table says. `read` gets the settings and the tensors, which it may drop or rename. `write`
    #: gives more settings, and the tensors. `handled` names the fields that need no key of their own.
    read: Callable[[Any, Fields, dict[str, Any]], ModelConfig] = lambda config, fields, tensors: config
    write: Callable[[Any, Tensors], tuple[dict[str, Any], Tensors]] = lambda config, tensors: ({}, tensors)
    handled: tuple[str, ...] = ()
    #: Undoes what `write` does to tensors' shapes.
    join: Callable[[Any, Tensors], Tensors] = lambda config, tensors: tensors
    #: Names a feature of the model that llama.cpp lacks, if there is one.
    lacks: Callable[[Any], str | None] = lambda config: None


@dataclass(frozen=True)
class Family:
    #: The transformers class whose logits we give.
    model_class: str
    #: Its settings, which build its blocks.
    config_class: type[ModelConfig]
    read_config: Callable[[Fields], ModelConfig]
    #: The checkpoint's name for each of our modules. `{}` is the layer.
    modules: Mapping[str, str]
    #: Brings the checkpoint's tensors into line with `modules`: drops, splits or shifts them.
    adapt: Callable[[Any, Tensors], Tensors]
    gguf: GgufStyle | None = None
    #: What `auto_map` names in the maker's checkpoints: code that became `model_class`. It is never run.
    makers_code: str | None = None
    #: Comes before packed modules are read: gives each expert modules of its own.
    separate: Callable[[Any, Tensors], Tensors] = lambda config, tensors: tensors
    #: If checkpoints may carry a head for further tokens: the settings of a model of its one block, and
    #: that model's names for the starts of the head's. See `heads/mtp.py`. Names outside "model." are copies.
    mtp: Callable[[Any], tuple[ModelConfig, dict[str, str]]] | None = None

    def source_name(self, name: str) -> str:
        """The checkpoint's name for our tensor `name`."""
        module, _, suffix = name.rpartition(".")
        number = re.compile(r"(?<=\.)\d+")
        return f"{self.modules[number.sub('{}', module)].format(*number.findall(module))}.{suffix}"


def refuse_features(fields: Fields, supported: tuple[str, ...] = ()) -> None:
    for key, harmless in _FEATURES.items():
        if key not in fields or key in supported:
            continue
        if not harmless or fields.get(key, bool if isinstance(harmless[0], bool) else float) not in harmless:
            raise fields.error(key, f"is {fields.values[key]!r:.60}, which is not supported in this family")


def read_activation(fields: Fields, key: str, default: str) -> str:
    name = fields.get(key, str, default)
    if name not in _ACTIVATIONS:
        raise fields.error(key, f"is {name!r}. Supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def read_window(fields: Fields, default: int) -> int:
    """0 if there is none."""
    return 0 if "sliding_window" in fields.nulls else fields.get("sliding_window", int, default)


def with_window(config: C, fields: Fields, window: int, layers: Iterable[int]) -> C:
    """Gives a window to the layers that `layer_types` marks, or else to `layers`."""
    config.check(fields.where)
    if "layer_types" in fields:
        kinds = fields.get("layer_types", tuple[str, ...])
        if len(kinds) != config.layers or set(kinds) - {"full_attention", "sliding_attention"}:
            raise fields.error("layer_types", "must say full_attention or sliding_attention for each layer")
        layers = [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]
        if layers and not window:
            raise fields.error("layer_types", "names sliding_attention, but there is no sliding window")
    windowed = tuple(layers) if window else ()
    return replace(config, window=window if windowed else 0, windowed_layers=windowed)


def split_fused(tensors: Tensors, fused: Mapping[str, Mapping[str, int]]) -> Tensors:
    """Splits modules, with any scales that they have. `fused` has the names and outputs of their parts."""
    result: Tensors = {}
    for name, tensor in tensors.items():
        pieces = {name: tensor}
        if module := next((module for module in fused if f".{module}." in name), None):
            names = [name.replace(module, part) for part in fused[module]]
            pieces = dict(zip(names, _split(name, tensor, list(fused[module].values())), strict=True))
        if repeated := pieces.keys() & result.keys():
            raise SourceError(f"The checkpoint holds {min(repeated)} both alone and in a fused tensor.")
        result |= pieces
    return result


def _split(name: str, tensor: LazyTensor, rows: list[int]) -> list[LazyTensor]:
    """A weight has a row for each output. A scale may instead have one for all, each part or each block."""
    shape, is_scale = tensor.type.shape, "scale" in name.rpartition(".")[2]
    if is_scale and shape[:1] in ((), (1,)):
        return [tensor] * len(rows)
    if is_scale and shape == (len(rows),):
        sizes = [1] * len(rows)
    elif shape and shape[0] == sum(rows):
        sizes = rows
    elif is_scale and shape[0] and not any(size * shape[0] % sum(rows) for size in rows):
        sizes = [size * shape[0] // sum(rows) for size in rows]
    else:
        raise SourceError(f"{name} is {tensor.type}, which cannot be split into parts of {rows} outputs.")

    starts = itertools.accumulate(sizes, initial=0)
    return [tensor.rows(start, size) for start, size in zip(starts, sizes, strict=False)]
