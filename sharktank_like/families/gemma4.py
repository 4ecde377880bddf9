"""Gemma 4: two sizes of head, layers that read another's cache, per-layer embeddings, perhaps experts."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..fields import Fields
from ..layers import Attention, Block, Embedding, Experts, GatedMlp, Network, Residual, RmsNorm
from ..layers.layer_inputs import EmbeddingWithLayerInputs, LayerInput
from ..layers.network import Beside, Branch
from ..layers.rope import RopeConfig
from ..model.config import ModelConfig
from . import gemma3, gemma4_gguf, llama, sparse, wrappers
from .base import Family, Tensors, read_activation, refuse_features, with_window
from .rope_settings import read_rope_table

_LOG = logging.getLogger(__name__)
_DEFAULTS = gemma3.DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30}
_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True)
class Gemma4(sparse.Sparse):
    """`head_dim`, `kv_heads` and `rope` are those of the windowed layers. It is dense if `experts` is 0."""

    full_head_dim: int = 0
    full_kv_heads: int = 0
    full_rope: RopeConfig = RopeConfig(1.0, 0)  # noqa: RUF009
    #: How many of its pairs turn. The others stand still.
    turning_pairs: int = 0
    #: Whether the full layers have one projection for k and v.
    keys_are_values: bool = False
    #: So many layers at the end read the cache of the last earlier one of their kind.
    sharing_layers: int = 0
    #: Whether those have an MLP of twice the size.
    double_mlp: bool = False
    layer_input_size: int = 0
    logit_cap: float = 0.0

    def embedding(self) -> Embedding:
        sizes = "token_embd", self.vocab_size, self.hidden_size, self.hidden_size**0.5
        if self.layer_input_size:
            return EmbeddingWithLayerInputs(*sizes, self.layers, self.layer_input_size)
        return Embedding(*sizes)

    def block(self, layer: int) -> Block:
        def norm(name: str) -> RmsNorm:
            return self.norm(f"blk.{layer}.{name}")

        mlp = self.mlp(layer)
        if self.experts:
            dense = Residual(norm("ffn_norm"), mlp, norm("post_ffw_norm_1"))
            mlp = Beside(
                (dense, Residual(norm("pre_ffw_norm_2"), self.mixture(layer), norm("post_ffw_norm_2")))
            )
        block = [
            Residual(norm("attn_norm"), self.attention(layer), norm("post_attention_norm")),
            Residual(None if self.experts else norm("ffn_norm"), mlp, norm("post_ffw_norm")),
        ]
        if self.layer_input_size:
            shared = self.norm("token_embd_norm", self.layer_input_size)
            branch = LayerInput(layer, self.layers, self.hidden_size, shared, self.activation)
            block.append(Residual(None, branch, norm("post_norm")))
        return *block[:-1], replace(block[-1], scale=f"blk.{layer}.layer_output_scale.weight")

    def attention(self, layer: int) -> Attention:
        attention, source = (
            replace(super().attention(layer), scale=1.0, norms_values=True),
            self.source(layer),
        )
        if layer not in self.windowed_layers:
            table = self.full_rope.table()
            turns = tuple(each * (i < self.turning_pairs) for i, each in enumerate(table.frequencies))
            attention = replace(
                attention,
                kv_heads=self.full_kv_heads,
                head_dim=self.full_head_dim,
                rope=replace(table, frequencies=turns),
                keys_are_values=self.keys_are_values,
            )
        parts = "qk" if source is None else "q"
        norms = tuple(self.norm(f"blk.{layer}.attn_{part}_norm", attention.head_dim) for part in parts)
        return replace(attention, head_norms=norms, source=source)

    def source(self, layer: int) -> int | None:
        """The other layer whose cache it reads."""
        first, windowed = self.layers - self.sharing_layers, layer in self.windowed_layers
        alike = (each for each in reversed(range(first)) if (each in self.windowed_layers) == windowed)
        return next(alike, None) if layer >= first else None

    def mlp(self, layer: int) -> Branch:
        inner = self.intermediate_size * (1 + (self.double_mlp and self.source(layer) is not None))
        return GatedMlp(layer, self.hidden_size, inner, self.activation)

    def mixture(self, layer: int) -> Experts:
        return replace(
            super().mixture(layer), router_norm=self.norm(f"blk.{layer}.ffn_gate_norm"), scaled=True
        )

    def build_network(self) -> Network:
        return replace(super().build_network(), logit_cap=self.logit_cap)

    def problems(self) -> Iterator[str]:
        yield from super().problems() if self.experts else ModelConfig.problems(self)
        full = replace(self, head_dim=self.full_head_dim, kv_heads=self.full_kv_heads, rope=self.full_rope)
        yield from (f"in full layers, {each}" for each in ModelConfig.problems(full))
        if self.full_rope.long_divisors or self.rope.long_divisors:
            yield "RoPE cannot be longrope"
        if not 0 <= self.sharing_layers < self.layers or any(
            self.source(layer) is None for layer in range(self.layers - self.sharing_layers, self.layers)
        ):
            yield "each layer that shares a cache needs an earlier one of its kind that has its own"
        if not 0 <= self.layer_input_size <= 4096 or self.logit_cap < 0:
            yield "the per-layer inputs must have from 0 to 4096 elements, and the logits' cap be positive"


def read_config(fields: Fields) -> ModelConfig:
    if fields.values.get("use_bidirectional_attention") == "vision":  # Text is causal.
        fields = fields.with_values({"use_bidirectional_attention": False})
    own = ("sliding_window", "layer_types", "per_layer_config", "final_logit_softcapping", "num_experts")
    refuse_features(fields, supported=own)
    ropes = fields.with_defaults({"rope_parameters": _ROPES}).table("rope_parameters")
    config = llama.read_shape(
        fields, Gemma4, "gemma4_text", _DEFAULTS,
        lambda fields, size: _read_rope(fields, ropes.table("sliding_attention"), size),
    )  # fmt: skip
    config = replace(
        config,
        full_head_dim=config.head_dim,
        full_kv_heads=config.kv_heads,
        full_rope=config.rope,
        activation=read_activation(fields, "hidden_activation", "gelu_pytorch_tanh"),
        biases=llama.attention_biases(fields),
        keys_are_values=fields.get("attention_k_eq_v", bool, False),
    )
    windowed = (i for i in range(config.layers - 1) if (i + 1) % 6)
    config = with_window(config, fields, fields.get("sliding_window", int, 512), windowed)
    if config.layers - 1 in config.windowed_layers:
        raise fields.error("layer_types", "must end in full_attention")
    size = fields.get("hidden_size_per_layer_input", int, 256)
    if size and fields.get("vocab_size_per_layer_input", int, 262144) != config.vocab_size:
        raise fields.error("vocab_size_per_layer_input", "must equal vocab_size")
    if fields.get("enable_moe_block", bool, False):
        experts, chosen, inner = (
            fields.get(key, int) for key in ("num_experts", "top_k_experts", "moe_intermediate_size")
        )
        config = replace(config, experts=experts, chosen_experts=chosen, expert_size=inner)
    return replace(
        _with_full_layers(config, fields, ropes.table("full_attention")),
        sharing_layers=fields.get("num_kv_shared_layers", int, 0),
        double_mlp=fields.get("use_double_wide_mlp", bool, False),
        layer_input_size=size,
        logit_cap=fields.get("final_logit_softcapping", float, 0.0),
    )


def _read_rope(fields: Fields, table: Fields, head_dim: int) -> RopeConfig:
    return read_rope_table(fields, table, head_dim, table.get("rope_theta", float))


def _with_full_layers(config: Gemma4, fields: Fields, rope: Fields) -> Gemma4:
    """Google's configs name their sizes once. transformers saves them for each layer."""
    head_dim = fields.get("global_head_dim", int, 512)
    kv_heads = fields.get("num_global_key_value_heads", int, config.kv_heads)
    kv_heads = kv_heads if config.keys_are_values else config.kv_heads
    if "per_layer_config" in fields.nulls | fields.values.keys():
        table = fields.table("per_layer_config")
        layers = {key.lstrip("0") or "0": table.table(key) for key in table.values}
        each = next(iter(layers.values()), table)
        head_dim = each.get("head_dim", int, config.head_dim)
        kv_heads = each.get("num_key_value_heads", int, config.kv_heads)
        each.refuse_unread()
        full = {str(i): each.values for i in range(config.layers) if i not in config.windowed_layers}
        if layers and {key: own.values for key, own in layers.items()} != full:
            raise fields.error("per_layer_config", "must have the same for each full layer, and no others")
    share = 1.0
    if rope.values.get("rope_type") == "proportional":
        if not 0 <= (share := rope.get("partial_rotary_factor", float, 1.0)) <= 1:
            raise rope.error("partial_rotary_factor", "must be from 0 to 1")
        linear = {"rope_type": "linear", "partial_rotary_factor": 1.0}
        rope = rope.with_defaults({"factor": 1.0}).with_values(linear)
    config = replace(config, full_head_dim=head_dim, full_kv_heads=kv_heads)
    return replace(
        config, full_rope=_read_rope(fields, rope, head_dim), turning_pairs=int(share * head_dim // 2)
    )


def separate(config: Gemma4, tensors: Tensors) -> Tensors:
    tensors = wrappers.language_model(tensors, ("vision_tower", "embed_vision", "audio_tower", "embed_audio"))
    layers = "|".join(map(str, range(config.layers - config.sharing_layers, config.layers)))
    if spare := {
        name for name in tensors if re.match(rf"model\.layers\.({layers})\.self_attn\.(k|v|kv)_", name)
    }:
        _LOG.warning("Layers that share a cache do not use their %d tensors for k and v.", len(spare))
    tensors = {name: tensor for name, tensor in tensors.items() if name not in spare}
    vectors = (".layer_scalar", ".router.scale", ".router.per_expert_scale")
    tensors = sparse.renamed(tensors, {name: f"{name}.weight" for name in vectors})
    return sparse.by_expert(config, tensors) if config.experts else tensors


def read_wrapper(fields: Fields) -> ModelConfig:
    return wrappers.tied_as_wrapper(read_config(fields.table("text_config")), fields, True)


_OWN = {
    "layer_output_scale": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_norm": "router.scale",
    "ffn_exps_scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps": f"experts.{part}_proj" for part in ("gate", "up", "down")},
}
MODULES = gemma3.MODULES | {
    f"blk.{{}}.{ours}": f"model.layers.{{}}.{theirs}" for ours, theirs in _OWN.items()
}
MODULES |= {
    "token_embd_per_layer": "model.embed_tokens_per_layer",
    "token_embd_proj": "model.per_layer_model_projection",
    "token_embd_norm": "model.per_layer_projection_norm",
}
FAMILY = Family(
    "Gemma4ForCausalLM", Gemma4, read_config, MODULES, llama.adapt, gemma4_gguf.STYLE, separate=separate
)
MULTIMODAL = replace(
    FAMILY, model_class="Gemma4ForConditionalGeneration", read_config=read_wrapper, gguf=None
)
