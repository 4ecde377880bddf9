"""What a family declares, and the parts of a Hugging Face config.json that families share."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..checkpoint import LazyTensor
from ..config import ModelConfig
from ..fields import Fields
from ..rope import SCALINGS, RopeConfig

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
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "no_rope_layers": (),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "partial_rotary_factor": (1,),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "sliding_window": (),
    "use_bidirectional_attention": (False,),
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}

Tensors = dict[str, LazyTensor]


@dataclass(frozen=True)
class Family:
    #: The transformers class whose logits we give.
    model_class: str
    read_config: Callable[[Fields], ModelConfig]
    #: The checkpoint's name for each of our modules. `{}` is the layer.
    modules: Mapping[str, str]
    #: Brings the checkpoint's tensors into line with `modules`: drops, splits or shifts them.
    adapt: Callable[[ModelConfig, Tensors], Tensors]

    def source_name(self, name: str) -> str:
        """The checkpoint's name for our tensor `name`."""
        module, _, suffix = name.rpartition(".")
        layer = re.findall(r"\d+", module)
        return f"{self.modules[re.sub(r'[0-9]+', '{}', module)].format(*layer)}.{suffix}"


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


def read_rope(fields: Fields, head_dim: int, default_theta: float) -> RopeConfig:
    """From `rope_parameters`, or from the older `rope_theta` and `rope_scaling`."""
    ropes = {
        _read_rope_table(fields.table(key), head_dim, fields.get("rope_theta", float, default_theta))
        for key in [key for key in ("rope_parameters", "rope_scaling") if key in fields] or ["rope_scaling"]
    }
    if len(ropes) > 1:
        raise fields.error("rope_scaling", "contradicts rope_parameters. Remove one of them")
    return ropes.pop()


def _read_rope_table(table: Fields, head_dim: int, theta: float) -> RopeConfig:
    scaling = table.get("rope_type", str, table.get("type", str, "default"))
    if scaling not in SCALINGS:
        raise table.error("rope_type", f"is {scaling!r}. Supported: {', '.join(SCALINGS)}")
    if table.get("partial_rotary_factor", float, 1.0) != 1:
        raise table.error("partial_rotary_factor", "is not supported in this family")
    settings = {}
    if scaling == "llama3":
        settings = {key: table.get(key, float) for key in ("factor", "low_freq_factor", "high_freq_factor")}
        settings["original_max_len"] = table.get("original_max_position_embeddings", int)
    rope = RopeConfig(table.get("rope_theta", float, theta), head_dim, scaling, **settings)
    table.refuse_unread()
    return rope
