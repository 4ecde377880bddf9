"""A seeded toy of each family, with whatever sets the family apart turned on and large enough to matter."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

import tank_export
from support.toys import SHAPE, write_tokenizer

WINDOW = 12
#: The length that the scaled toys were "first trained on". longrope switches beyond it.
ORIGINAL = 32


def longrope(pairs):
    return {
        "rope_type": "longrope",
        "short_factor": [1 + i / 8 for i in range(pairs)],
        "long_factor": [2.0 + i for i in range(pairs)],
        "original_max_position_embeddings": ORIGINAL,
    }


#: `rope_parameters` for a head of 16.
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": ORIGINAL,
    },
    "yarn": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": ORIGINAL},
    "longrope": longrope(8) | {"factor": 8.0},
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 64}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": SHAPE["vocab_size"],
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": False,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
LATENT = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 32,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
}
#: With fewer heads, many keys would tie at a score of 0, and transformers breaks ties in no fixed way.
INDEXER = {"index_n_heads": 20, "index_head_dim": 32, "index_topk": 11}
SIGMOID_ROUTED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
    "n_group": 4,
    "topk_group": 2,
}
NEMOTRON = {
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 32,
    "chunk_size": 16,
    "layer_norm_epsilon": 1e-3,
}
GRANITE_MAMBA = {
    "mamba_n_heads": 3,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 32,
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "norm_eps": 1e-3}
#: What each `model_type` adds to `SHAPE`.
TOYS = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "phi3": {"partial_rotary_factor": 0.75, "pad_token_id": 0},
    "gemma3_text": {
        "num_hidden_layers": 3,
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        },
        "tie_word_embeddings": True,
    },
    "mixtral": EXPERTS | {"sliding_window": WINDOW},
    "qwen3_moe": EXPERTS | {"head_dim": 32, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "granitemoe": EXPERTS | GRANITE,
    "granitemoeshared": EXPERTS | GRANITE | {"shared_intermediate_size": 32},
    "gpt_oss": EXPERTS
    | {
        "head_dim": 32,
        "sliding_window": WINDOW,
        "rope_parameters": SCALINGS["yarn"] | {"truncate": False, "rope_theta": 150000.0},
    },
    "gemma4_text": GEMMA_4,
    "granite": GRANITE,
    "smollm3": {"num_hidden_layers": 4, "pad_token_id": 0},
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": SCALINGS["yarn"]
        | {"llama_4_scaling_beta": 0.4, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "olmo3": {
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
            "full_attention": SCALINGS["yarn"] | {"rope_theta": 1e5},
        },
    },
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET
    | {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 32,
    },
    "deepseek_v3": LATENT
    | {
        "first_k_dense_replace": 1,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        "rope_parameters": SCALINGS["yarn"] | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "glm4_moe_lite": LATENT,
    "deepseek_v32": LATENT
    | INDEXER
    | {
        "first_k_dense_replace": 1,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": SCALINGS["yarn"] | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "glm_moe_dsa": LATENT
    | INDEXER
    | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "indexer_types": ["full", "shared", "full"]},
    "gemma4_unified_text": {key: GEMMA_4[key] for key in GEMMA_4 if not re.search("expert|moe|_input", key)},
    "qwen3_next": DELTA_NET
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}}
    | {"num_experts": 5, "num_experts_per_tok": 2, "linear_value_head_dim": 24}
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 32},
    "nemotron_h": NEMOTRON
    | SIGMOID_ROUTED
    | {"hybrid_override_pattern": "ME*M", "num_hidden_layers": 4, "moe_shared_expert_intermediate_size": 64},
    "granitemoehybrid": EXPERTS
    | GRANITE
    | GRANITE_MAMBA
    | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]},
    "lfm2": LFM2 | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.25},
    "lfm2_moe": LFM2
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_dense_layers": 1},
    "glm4_moe": SIGMOID_ROUTED
    | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2},
    "minimax_m2": EXPERTS | {"head_dim": 32, "rotary_dim": 8},
}
SPARSE = [name for name in TOYS if "num_experts_per_tok" in TOYS[name]]
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 8}
#: The text model and the vision settings of each wrapper.
WRAPPERS = {
    "gemma3": ("gemma3_text", VISION | {"image_size": 4, "patch_size": 2}),
    "gemma4": ("gemma4_text", VISION | {"num_key_value_heads": 1, "head_dim": 8}),
    "gemma4_unified": ("gemma4_unified_text", {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4}),
    "kimi_k25": ("deepseek_v3", VISION | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2}),
    "mistral3": ("ministral3", VISION | {"image_size": 4, "patch_size": 2}),
    "qwen3_5": ("qwen3_5_text", QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_VISION),
}


def family_config(model_type, **overrides):
    settings = copy.deepcopy(SHAPE | TOYS[model_type] | overrides)
    return transformers.AutoConfig.for_model(model_type, **settings)


def write_family(folder, model_type, **overrides):
    """Saves a toy and its tokenizer as a Hugging Face folder, and returns the transformers model."""
    config = family_config(model_type, **overrides)
    return write_seeded(folder, transformers.AutoModelForCausalLM.from_config(config))


def build_family(folder, model_type):
    """Saves a toy, and builds it in f32 with pages so small that a short prompt fills several."""
    model = write_family(folder, model_type)
    bundle = tank_export.build(folder, folder / "bundle", target="cpu", dtype="f32", page_size=4)
    return SimpleNamespace(folder=folder, model=model, bundle=bundle)


def write_with_images(folder, model_type, **overrides):
    """Saves a toy inside the wrapper that also reads images."""
    text, vision = WRAPPERS[model_type]
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=family_config(text).to_dict(),
        vision_config=vision,
        mm_tokens_per_image=4,
        **overrides,
    )
    return write_seeded(folder, transformers.AutoModelForImageTextToText.from_config(config))


def write_seeded(folder, model):
    generator = torch.Generator().manual_seed(0)
    # Gemma's norms add the one themselves. Its table is scaled up on the way in, and is also its head.
    neutral, table = (0, 0.1) if "gemma3" in model.config.model_type else (1, 0.3)
    neutral *= not model.config.model_type.startswith(("qwen3_5", "qwen3_next"))
    scalars = [
        (name, buffer) for name, buffer in model.named_buffers() if name.endswith(("_scalar", "_bias"))
    ]
    for name, parameter in [*model.named_parameters(), *scalars]:
        noise = torch.randn(parameter.shape, generator=generator)
        if "gemma4" in model.config.model_type and name.endswith(("scale", "scalar", "q_norm.weight")):
            # Its attention has no scale of its own.
            parameter.data = (0.3 if "q_norm" in name else 1) * (1 + 0.2 * noise)
        elif "linear_attn.norm" in name or name.endswith("A_log"):
            parameter.data = 1 + 0.2 * noise if "norm" in name else noise - 2
        elif name.endswith(".D"):
            parameter.data = 1 + 0.5 * noise
        elif "norm" in name:
            parameter.data = neutral + 0.2 * noise
        elif name.endswith("bias"):
            parameter.data = 0.2 * noise
        elif name.endswith("sinks"):
            parameter.data = 2 + noise
        elif "embed" in name:
            parameter.data = table * noise
        else:
            gain = 1.5 if any(f".{part}_proj" in name for part in ("q", "k", "qkv")) else 1.0
            parameter.data = (
                gain * parameter.shape[1 if "oss" in model.config.model_type else -1] ** -0.5 * noise
            )
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder)
    write_tokenizer(Path(folder), model.config.get_text_config().vocab_size)
    return model.eval()


def seeded_tokens(count):
    return torch.randint(
        3, SHAPE["vocab_size"], (count,), generator=torch.Generator().manual_seed(1)
    ).tolist()


@torch.no_grad()
def reference_logits(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


class Apart(torch.nn.ModuleList):
    """transformers' stacked experts as the linears that quantizers know."""

    def __init__(self, stacked):
        super().__init__()
        for gate_up, down in zip(stacked.gate_up_proj.data, stacked.down_proj.data, strict=True):
            self.append(torch.nn.ModuleDict())
            for name, weight in zip(
                ("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True
            ):
                self[-1][name] = torch.nn.Linear(*weight.T.shape, bias=False)
                self[-1][name].weight.data = weight.clone()

    def forward(self, x, chosen, weights):
        outputs = torch.stack(
            [e.down_proj(torch.nn.functional.silu(e.gate_proj(x)) * e.up_proj(x)) for e in self], 1
        )
        return (outputs[torch.arange(len(x))[:, None], chosen] * weights[..., None]).sum(1)
