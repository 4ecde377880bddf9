"""Granite MoE: Granite with experts, and perhaps a shared one."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..fields import Fields
from ..layers import Experts, GatedMlp
from ..layers.experts import STACKS
from ..model.config import ModelConfig
from . import granite, llama, sparse
from .family import Family
from .folder_style import FolderStyle
from .tensor_names import Tensors, join_fused, renamed, split_fused

_SPELLINGS = {
    "block_sparse_moe.input_linear.": "block_sparse_moe.experts.gate_up_proj.",
    "block_sparse_moe.output_linear.": "block_sparse_moe.experts.down_proj.",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}


@dataclass(frozen=True)
class GraniteMoe(sparse.Sparse, granite.Granite):
    #: The inner size of the shared expert, or 0 if there is none.
    shared_size: int = 0

    def mixture(self, layer: int) -> Experts:
        experts, multiplier = super().mixture(layer), self.residual_multiplier
        shared = GatedMlp(
            layer, self.hidden_size, self.shared_size, self.activation, (), "_shexp", multiplier
        )
        routing = replace(experts.routing, scale=multiplier)
        return replace(experts, routing=routing, shared=shared if self.shared_size else None)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not 0 <= self.shared_size <= 2**20:
            yield f"the shared expert's size is {self.shared_size}, and must be from 0 to {2**20}"


def read_config(fields: Fields, shared: bool = False) -> ModelConfig:
    config = sparse.with_experts(
        granite.read_shape(fields, GraniteMoe, "granitemoe", sparse.KEYS), fields, 8, 2
    )
    return replace(config, shared_size=fields.get("shared_intermediate_size", int, 0) if shared else 0)


def separate(config: GraniteMoe, tensors: Tensors) -> Tensors:
    return sparse.by_expert(config, renamed(tensors, _SPELLINGS))


def adapt(config: GraniteMoe, tensors: Tensors) -> Tensors:
    halves = dict.fromkeys(("gate_proj", "up_proj"), config.shared_size)
    return split_fused(tensors, {"input_linear": halves} if config.shared_size else {})


def restore(config: GraniteMoe, tensors: Tensors) -> Tensors:
    return join_fused(sparse.joined(config, tensors), {"input_linear": ("gate_proj", "up_proj")})


MODULES = llama.MODULES | sparse.modules("block_sparse_moe", "router.layer")
MODULES |= {
    f"blk.{{}}.ffn_{ours}_shexp": f"model.layers.{{}}.shared_mlp.{theirs}"
    for ours, theirs in (("gate", "gate_proj"), ("up", "up_proj"), ("down", "output_linear"))
}
GGUF = replace(
    granite.GGUF,
    architecture="granitemoe",
    settings={
        **granite.GGUF.settings,
        **sparse.GGUF_KEYS,
        "expert_shared_feed_forward_length": "shared_size",
    },
    optional=(*granite.GGUF.optional, "expert_shared_feed_forward_length"),
)
FOLDER = FolderStyle(
    {**granite.FOLDER.keys, **sparse.FOLDER_KEYS, "shared_size": "shared_intermediate_size"},
    restore=restore,
    spellings={
        ours.rstrip("."): theirs + "weight" for theirs, ours in _SPELLINGS.items() if "_linear" in theirs
    },
    unquantized=STACKS,
)
FAMILY = Family(
    "GraniteMoeForCausalLM", GraniteMoe, read_config, MODULES, adapt, GGUF, separate=separate, folder=FOLDER
)
SHARED = replace(
    FAMILY, model_class="GraniteMoeSharedForCausalLM", read_config=functools.partial(read_config, shared=True)
)
