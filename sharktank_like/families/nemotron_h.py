"""Nemotron-H and Nemotron 3: each layer is only one of Mamba-2, attention, an MLP or experts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..fields import Fields
from ..layers import Block, Experts, Residual
from ..layers.network import Branch
from ..layers.rope import RopeConfig
from ..model.config import ModelConfig
from ..ops import RELU2
from ..tensor_names import LINEARS
from . import llama, mamba2, recurrent, sigmoid_routed, sparse
from .family import Family
from .folder_style import FolderStyle
from .settings import refuse_features, require
from .tensor_names import Tensors, in_blocks, renamed

#: Each kind of layer has a letter in `hybrid_override_pattern`, and names in `layers_block_type`.
_LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}
_DEFAULTS = {"max_position_embeddings": 4096, "num_key_value_heads": 8, "intermediate_size": 21504}
_EXPERTS = {"experts": 8, "chosen_experts": 2, "expert_size": 7688}
_INNER = "feed_forward_length"


@dataclass(frozen=True)
class NemotronH(mamba2.Mamba2Hybrid, sigmoid_routed.SigmoidRouted):
    #: The layers that are not here, in `recurrent_layers` or in `dense_layers` have experts.
    attention_layers: tuple[int, ...] = ()
    shared_size: int = 0
    #: If this is not 0, the experts work on rows of this width.
    latent_size: int = 0
    may_be_dense = True

    def block(self, layer: int) -> Block:
        return (Residual(self.norm(f"blk.{layer}.attn_norm"), self.mixer(layer)),)

    def mixer(self, layer: int) -> Branch:
        if layer in self.recurrent_layers:
            return self.mamba(layer)
        return self.attention(layer) if layer in self.attention_layers else self.mlp(layer)

    def mixture(self, layer: int) -> Experts:
        shared = self.shared_expert(layer, self.shared_size)
        return replace(super().mixture(layer), shared=shared, latent_size=self.latent_size)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        named = [*self.recurrent_layers, *self.attention_layers, *self.dense_layers]
        if len(set(named) & set(range(self.layers))) < len(named) or not self.attention_layers:
            yield "each layer must be of one kind, and at least one must be attention"
        if (len(named) < self.layers) != bool(self.experts):
            yield "there must be experts exactly if some layer is left to them"
        if not (0 <= self.shared_size <= 2**20 and 0 <= self.latent_size <= 2**20):
            yield f"the sizes of the shared expert and of the experts' latent must be from 0 to {2**20}"


def _pattern(fields: Fields) -> str:
    key = next(
        (key for key in ("layers_block_type", "layer_types") if key in fields), "hybrid_override_pattern"
    )
    if key == "hybrid_override_pattern":
        pattern = fields.get(key, str)
    else:
        pattern = "".join(_LETTERS.get(kind, "?") for kind in fields.get(key, tuple[str, ...]))
    if set(pattern) - set(_LETTERS.values()):
        raise fields.error(key, "has a layer that is not Mamba-2, attention, an MLP or experts")
    return pattern


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields, supported=("layer_types",))
    mamba2.refuse_step_limits(fields)
    require(fields, {"mlp_hidden_act": RELU2, "mamba_hidden_act": "silu"})
    pattern, eps = _pattern(fields), fields.get("layer_norm_epsilon", float, 1e-5)
    layers = {letter: tuple(i for i, kind in enumerate(pattern) if kind == letter) for letter in "M*-"}
    config = llama.read_shape(
        fields.with_values({"num_hidden_layers": len(pattern), "rms_norm_eps": eps}), NemotronH, "nemotron_h",
        _DEFAULTS | {"head_dim": fields.get("attention_head_dim", int, 128)}, _unused_rope,
    )  # fmt: skip
    if "E" in pattern:
        require(fields, {"mlp_bias": False})
        config = replace(
            sigmoid_routed.with_routing(config, fields, _EXPERTS),
            shared_size=fields.get("moe_shared_expert_intermediate_size", int, 7688),
            latent_size=fields.get("moe_latent_size", int, 0),
        )
    return replace(
        config,
        activation=RELU2,
        biases=llama.attention_biases(fields) + llama.mlp_biases(fields)[1:],
        recurrent_layers=layers["M"],
        attention_layers=layers["*"],
        dense_layers=layers["-"],
        mamba_heads=fields.get("mamba_num_heads", int, 128),
        mamba_head_dim=fields.get("mamba_head_dim", int, 64),
        mamba_groups=fields.get("mamba_n_groups", int, fields.get("n_groups", int, 8)),
        state_size=fields.get("ssm_state_size", int, 128),
        taps=fields.get("mamba_d_conv", int, fields.get("conv_kernel", int, 4)),
        conv_bias=fields.get("mamba_conv_bias", bool, fields.get("use_conv_bias", bool, True)),
        mamba_bias=fields.get("use_bias", bool, False),
    )


def _unused_rope(fields: Fields, head_dim: int) -> RopeConfig:
    """Configs and GGUF files have settings for RoPE, though no layer uses it."""
    return RopeConfig(1e4, head_dim)


def separate(config: NemotronH, tensors: Tensors) -> Tensors:
    """Leaves out the multi-token prediction head, which `_mtp` describes."""
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
    tensors = renamed(renamed(tensors, {"model.": "backbone."}), {".embedding.": ".embeddings."})
    return sparse.by_expert(config, sigmoid_routed.with_preference_as_bias(tensors))


def _mtp(config: NemotronH) -> tuple[ModelConfig, dict[str, str]]:
    """The head is a layer of attention and one of experts."""
    names = {"0.enorm.": "enorm.", "0.hnorm.": "hnorm.", "1.final_layernorm.": "norm_f.", "": "layers."}
    spellings = {f"mtp.layers.{theirs}": f"model.{ours}" for theirs, ours in names.items()}
    return replace(config, layers=2, recurrent_layers=(), attention_layers=(0,), dense_layers=()), spellings


def _settings(config: NemotronH) -> dict[str, Any]:
    kinds = {"M": config.recurrent_layers, "*": config.attention_layers, "-": config.dense_layers}
    letters = (next((kind for kind in kinds if layer in kinds[kind]), "E") for layer in range(config.layers))
    return {
        "hybrid_override_pattern": "".join(letters),
        "hidden_act": "silu",
        "mlp_hidden_act": RELU2,
        "moe_latent_size": config.latent_size or None,
    }


def _read_gguf(config: NemotronH, fields: Fields, tensors: dict[str, Any]) -> NemotronH:
    """A layer with neither KV heads nor an inner size is Mamba-2."""
    if config.experts:
        config = sigmoid_routed.read_gguf(config, fields, tensors)
    config, without_mlp = (
        mamba2.read_gguf(config, fields, tensors),
        recurrent.gguf_layers_without(_INNER, config, fields),
    )
    mlps = tuple(sorted(set(config.recurrent_layers) - set(without_mlp)))
    return replace(
        config,
        rope=_unused_rope(fields, config.head_dim),
        rotates=False,
        recurrent_layers=tuple(layer for layer in without_mlp if layer in config.recurrent_layers),
        attention_layers=tuple(layer for layer in without_mlp if layer not in config.recurrent_layers),
        dense_layers=() if config.experts else mlps,
    )


def _write_gguf(config: NemotronH, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    settings, mixers = (
        mamba2.write_gguf(config, tensors)[0],
        config.recurrent_layers + config.attention_layers,
    )
    settings |= sigmoid_routed.write_gguf(config, tensors)[0] if config.experts else {}
    size = config.expert_size or config.intermediate_size
    settings[_INNER] = [0 if layer in mixers else size for layer in range(config.layers)]
    return settings | {"attention.layer_norm_epsilon": config.norm_eps}, tensors


_MIXER = mamba2.MODULES | {"ffn_latent_down": "fc1_latent_proj", "ffn_latent_up": "fc2_latent_proj"}
_MIXER |= {f"attn_{part}": f"{part[0]}_proj" for part in ("q", "k", "v", "output")}
_MIXER |= {f"ffn_{part}": f"{part}_proj" for part in ("up", "down")}
_BLOCKS = sigmoid_routed.modules("mixer") | in_blocks(
    {ours: f"mixer.{name}" for ours, name in _MIXER.items()}
)
MODULES = {ours: name.replace("model.", "backbone.") for ours, name in _BLOCKS.items()} | {
    "token_embd": "backbone.embeddings",
    "blk.{}.attn_norm": "backbone.layers.{}.norm",
    "output_norm": "backbone.norm_f",
    "output": "lm_head",
}
_DENSE = replace(
    mamba2.GGUF,
    architecture="nemotron_h",
    activation=RELU2,
    biases=LINEARS,
    by_layer=(recurrent.KV_HEADS, _INNER),
    eps_keys=("attention.layer_norm_epsilon", *mamba2.GGUF.eps_keys),
    read=_read_gguf,
    write=_write_gguf,
    handled=(*mamba2.GGUF.handled, "attention_layers", "dense_layers", "normalized"),
)
_SPARSE = replace(
    _DENSE,
    architecture="nemotron_h_moe",
    settings={**_DENSE.settings, **sigmoid_routed.GGUF_KEYS}
    | {"expert_shared_feed_forward_length": "shared_size", "moe_latent_size": "latent_size"},
    optional=(*sigmoid_routed.GGUF_OPTIONAL, "moe_latent_size"),
    lacks=lambda config: "both MLPs and experts" if config.dense_layers else None,
)
_GGUF = replace(_DENSE, with_experts=_SPARSE)
_KEYS = {
    "norm_eps": "layer_norm_epsilon",
    "shared_size": "moe_shared_expert_intermediate_size",
    "mamba_heads": "mamba_num_heads",
    "mamba_head_dim": "mamba_head_dim",
    "mamba_groups": "n_groups",
    "state_size": "ssm_state_size",
    "taps": "conv_kernel",
    "conv_bias": "use_conv_bias",
    "mamba_bias": "use_bias",
}
_FOLDER = FolderStyle(
    sigmoid_routed.KEYS | _KEYS, _settings, recurrent.restore, sigmoid_routed.FOLDER.spellings
)
FAMILY = Family(
    "NemotronHForCausalLM", NemotronH, read_config, MODULES, recurrent.adapt, _GGUF,
    makers_code="modeling_nemotron_h.NemotronHForCausalLM", separate=separate, mtp=_mtp, folder=_FOLDER,
)  # fmt: skip
