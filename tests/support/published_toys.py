"""Toys that have the settings of published models, spelled as in their makers' config.json.

Only sizes are smaller, windows among them. So these have the keys, and lack the keys, that users meet.
"""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.family_toys import DELTA_NET, INDEXER, NEMOTRON, WINDOW, WRAPPERS, write_seeded
from support.toys import SHAPE

SIZES = {key: value for key, value in SHAPE.items() if key != "tie_word_embeddings"} | {"pad_token_id": 0}
TIED = {"tie_word_embeddings": True}


def yarn(factor, original, **more):
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original, **more}


def layer_types(layers, period, other="sliding_attention"):
    kinds = [other if (layer + 1) % period else "full_attention" for layer in range(layers)]
    return {"num_hidden_layers": layers, "layer_types": kinds}


LLAMA_3 = {
    "rope_theta": 5e5,
    "max_position_embeddings": 131072,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
QWEN = {"rope_theta": 1e6, "rms_norm_eps": 1e-6, "use_sliding_window": False, "sliding_window": 131072}
PHI = {"rope_theta": 1e4, "original_max_position_embeddings": 4096}
GEMMA_3 = {
    "num_hidden_layers": 6,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": WINDOW,
    "rms_norm_eps": 1e-6,
}
GEMMA_4 = layer_types(6, 3) | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": SHAPE["vocab_size"],
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
GEMMA_4_LARGE = GEMMA_4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
GRANITE = TIED | {
    "rope_theta": 1e7,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.015625,
    "logits_scaling": 8.0,
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 64}
OLMO_3 = layer_types(4, 4) | {
    "sliding_window": WINDOW,
    "max_position_embeddings": 65536,
    "rope_theta": 500000,
    "rope_scaling": yarn(8.0, 8192, attention_factor=1.2079441541679836, beta_fast=32, beta_slow=1),
}
MINISTRAL_ROPE = {"type": "yarn", "rope_theta": 1e6, "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0}
QWEN_3_5 = (
    DELTA_NET
    | layer_types(4, 4, "linear_attention")
    | {
        "full_attention_interval": 4,
        "attn_output_gate": True,
        "mtp_num_hidden_layers": 1,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [2, 1, 1],
        },
    }
)
LATENT = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 32,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 1,
}
MAMBA_IN_GRANITE = {"mamba_n_heads": 3, "mamba_d_head": 64, "mamba_n_groups": 1, "mamba_expand": 2}
MAMBA_IN_GRANITE |= {"mamba_d_conv": 4, "mamba_d_state": 16, "mamba_conv_bias": True, "mamba_chunk_size": 16}
GRANITE_H = GRANITE | MAMBA_IN_GRANITE | {"position_embedding_type": "nope", "num_hidden_layers": 3}
GRANITE_H["layer_types"] = ["mamba", "attention", "mamba"]
NEMOTRON_H = NEMOTRON | {
    "num_hidden_layers": 5,
    "mamba_head_dim": 64,
    "mamba_num_heads": 2,
    "conv_kernel": 4,
    "expand": 2,
    "layer_norm_epsilon": 1e-5,
    "mlp_hidden_act": "relu2",
    "sliding_window": None,
    "time_step_limit": [0.0, float("inf")],
    "auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"},
}
NEMOTRON_3 = NEMOTRON_H | {
    "hybrid_override_pattern": "MEM*E",
    "rope_theta": 10000,
    "partial_rotary_factor": 1.0,
}
ROUTED = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
ROUTED |= {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
NEMOTRON_3 |= ROUTED | {"moe_shared_expert_intermediate_size": 64}
LFM2 = {"num_hidden_layers": 3, "conv_L_cache": 3, "conv_bias": False, "norm_eps": 1e-5, "rope_theta": 1e6}
GLM_4_5 = ROUTED | {
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
    "rope_theta": 1000000,
}
GLM_4_5 |= {"first_k_dense_replace": 1, "num_nextn_predict_layers": 1, "rope_scaling": None}
KIMI = LATENT | {
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "scoring_func": "sigmoid",
    "rope_theta": 50000.0,
    "max_position_embeddings": 131072,
    "rope_scaling": {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
}
del KIMI["num_nextn_predict_layers"]
#: Each model's `model_type`, and what it adds to `SIZES`. A wrapper's settings are those of its text model.
PUBLISHED = {
    "Llama 2": ("llama", {"num_key_value_heads": 6, "rope_scaling": None}),
    "Llama 3.1": ("llama", LLAMA_3),
    "Llama 3.2": ("llama", LLAMA_3 | TIED | {"head_dim": 16}),
    "Mistral Nemo": ("mistral", {"rope_theta": 1e6, "sliding_window": None, "head_dim": 32}),
    "Mixtral": ("mixtral", EXPERTS | {"rope_theta": 1e6, "sliding_window": None}),
    "Mistral Small 3.1": (
        "mistral3",
        {"model_type": "mistral", "rope_theta": 1e9, "sliding_window": None, "head_dim": 32},
    ),
    "Ministral 3": (
        "mistral3",
        {
            "head_dim": 32,
            "rope_parameters": yarn(16.0, 16, mscale_all_dim=1.0, llama_4_scaling_beta=0.1, **MINISTRAL_ROPE),
        },
    ),
    "Devstral 2": (
        "ministral3",
        {
            "head_dim": 32,
            "max_position_embeddings": 262144,
            "rope_parameters": yarn(
                64.0, 4096, mscale_all_dim=0.0, llama_4_scaling_beta=0.0, **MINISTRAL_ROPE
            )
            | {"beta_fast": 4.0},
        },
    ),
    "Qwen2.5": ("qwen2", QWEN | TIED),
    "Qwen2.5 with YaRN": (
        "qwen2",
        QWEN | {"max_position_embeddings": 131072, "rope_scaling": yarn(4.0, 32768)},
    ),
    "Qwen3": ("qwen3", QWEN | {"head_dim": 32, "sliding_window": None}),
    "DeepSeek-R1-0528-Qwen3-8B": (
        "qwen3",
        QWEN
        | {"head_dim": 32, "max_position_embeddings": 131072}
        | {"rope_scaling": yarn(4.0, 32768, attn_factor=0.8782488562869419)},
    ),
    "Qwen3-MoE": (
        "qwen3_moe",
        QWEN
        | {"head_dim": 32, "num_experts": 5, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 64, "norm_topk_prob": True},
    ),
    "Qwen3.5": ("qwen3_5", QWEN_3_5),
    "Qwen3.5-MoE": (
        "qwen3_5_moe",
        QWEN_3_5
        | {"num_experts": 5, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 32},
    ),
    "Phi-3": (
        "phi3",
        PHI | {"sliding_window": WINDOW, "max_position_embeddings": 4096},
    ),
    "Phi-4-mini": (
        "phi3",
        PHI
        | TIED
        | {
            "partial_rotary_factor": 0.75,
            "max_position_embeddings": 131072,
            "sliding_window": 262144,
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0] * 6,
                "long_factor": [1, 2, 3, 5, 8, 9.5],
            },
        },
    ),
    "Gemma 3 1B": ("gemma3_text", GEMMA_3 | {"rope_theta": 1e6, "rope_local_base_freq": 10000}),
    "Gemma 3 4B": ("gemma3", GEMMA_3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "Gemma 4 E2B": (
        "gemma4",
        GEMMA_4 | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32},
    ),
    "Gemma 4 31B": ("gemma4", GEMMA_4_LARGE),
    "Gemma 4 26B-A4B": (
        "gemma4",
        GEMMA_4_LARGE
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "Granite 3.3": ("granite", GRANITE),
    "Granite 3.1 MoE": ("granitemoe", GRANITE | EXPERTS),
    "Granite with a shared expert": (
        "granitemoeshared",
        GRANITE | EXPERTS | {"shared_intermediate_size": 32},
    ),
    "Granite 4.0 Micro": (
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 160}
        | {"mamba_n_heads": 12, "mamba_d_head": 16, "mamba_n_groups": 1, "mamba_expand": 2}
        | {"mamba_d_conv": 4, "mamba_d_state": 256},
    ),
    "Granite 4.0 H Tiny": ("granitemoehybrid", GRANITE_H | EXPERTS | {"shared_intermediate_size": 32}),
    "Granite 4.0 H Micro": (
        "granitemoehybrid",
        GRANITE_H | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 160},
    ),
    "Nemotron Nano 2": ("nemotron_h", NEMOTRON_H | {"hybrid_override_pattern": "M-M*-"}),
    "Nemotron 3 Nano": ("nemotron_h", NEMOTRON_3),
    "Nemotron 3 Super": (
        "nemotron_h",
        NEMOTRON_3
        | {"moe_latent_size": 64, "num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"},
    ),
    "LFM2": (
        "lfm2",
        LFM2
        | {"layer_types": ["conv", "full_attention", "conv"], "tie_embedding": True, "block_ff_dim": 160}
        | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 32},
    ),
    "LFM2-8B-A1B": (
        "lfm2_moe",
        LFM2
        | {"layer_types": ["conv", "full_attention", "conv"], "num_dense_layers": 1, "use_expert_bias": True}
        | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "Qwen3-Next": (
        "qwen3_next",
        {key: DELTA_NET[key] for key in DELTA_NET if key.startswith("linear_")}
        | {"num_hidden_layers": 4, "full_attention_interval": 4, "head_dim": 32, "linear_conv_kernel_dim": 4}
        | {"rope_theta": 10000000, "partial_rotary_factor": 0.25, "rope_scaling": None}
        | {"num_experts": 5, "num_experts_per_tok": 2, "decoder_sparse_step": 1, "mlp_only_layers": []}
        | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "Gemma 4 12B": ("gemma4_unified", GEMMA_4_LARGE),
    "GLM-4.5-Air": ("glm4_moe", GLM_4_5 | {"use_qk_norm": False, "routed_scaling_factor": 1.0}),
    "GLM-4.7": ("glm4_moe", GLM_4_5 | {"use_qk_norm": True}),
    "MiniMax M2": (
        "minimax_m2",
        EXPERTS
        | {"head_dim": 32, "rotary_dim": 16, "rope_theta": 5000000, "attn_type_list": [1, 1]}
        | {
            "use_qk_norm": True,
            "qk_norm_type": "per_layer",
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
        }
        | {"shared_intermediate_size": 0, "sliding_window": None, "use_mtp": True, "num_mtp_modules": 3}
        | {"auto_map": {"AutoModelForCausalLM": "modeling_minimax_m2.MiniMaxM2ForCausalLM"}},
    ),
    "Kimi K2": ("kimi_k2", KIMI),
    "Kimi K2.5": (
        "kimi_k25",
        KIMI
        | {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}
        | {
            "rope_scaling": KIMI["rope_scaling"] | {"factor": 64.0, "beta_fast": 32.0},
            "max_position_embeddings": 262144,
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        EXPERTS
        | layer_types(2, 2)
        | {
            "head_dim": 32,
            "sliding_window": WINDOW,
            "max_position_embeddings": 131072,
            "rope_theta": 150000,
            "rope_scaling": yarn(32.0, 4096, beta_fast=32.0, beta_slow=1.0, truncate=False),
        },
    ),
    "SmolLM3": (
        "smollm3",
        TIED | {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "rope_theta": 5e6},
    ),
    "Olmo 3": ("olmo3", OLMO_3),
    "DeepSeek V3": (
        "deepseek_v3",
        LATENT
        | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid"}
        | {
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": 163840,
            "rope_theta": 10000,
            "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
            | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "GLM-4.7-Flash": (
        "glm4_moe_lite",
        LATENT | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8, "rope_theta": 1e6},
    ),
}
PUBLISHED["DeepSeek V3.2"] = ("deepseek_v32", PUBLISHED["DeepSeek V3"][1] | INDEXER)
GLM_5 = LATENT | INDEXER | {
    "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5, "head_dim": 8, "qk_head_dim": 40,
    "rope_interleave": True, "indexer_rope_interleave": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
}  # fmt: skip
PUBLISHED["GLM-5"] = ("glm_moe_dsa", GLM_5)
PUBLISHED["GLM-5.2"] = (
    "glm_moe_dsa",
    GLM_5
    | {
        "num_hidden_layers": 7,
        "index_topk_freq": 4,
        "num_experts": 8,
        "index_skip_topk_offset": 3,
        "max_position_embeddings": 2**20,
    },
)


def write_published(folder, name):
    """Saves the toy of that name as a Hugging Face folder, and returns the transformers model."""
    model_type, own = PUBLISHED[name]
    saved, auto = SIZES | own, transformers.AutoModelForCausalLM
    if model_type in WRAPPERS:
        text_type, vision = WRAPPERS[model_type]
        saved = {"text_config": {"model_type": text_type} | saved, "vision_config": vision}
        saved |= {"mm_tokens_per_image": 4} | (
            {"tie_word_embeddings": False} if model_type == "kimi_k25" else {}
        )
        auto = transformers.AutoModelForImageTextToText
    meant = copy.deepcopy(saved)
    if name == "Mistral Small 3.1":
        # It has a head of its own, though its config leaves that to its class, whose default is a tied one.
        meant["tie_word_embeddings"] = False
    if name == "DeepSeek-R1-0528-Qwen3-8B":
        # Its attn_factor cancels YaRN's magnitude. transformers knows that setting only by another name.
        meant["rope_scaling"] = yarn(4.0, 32768, attention_factor=1.0)
    known_as = "deepseek_v3" if model_type == "kimi_k2" else model_type
    model = write_seeded(folder, auto.from_config(transformers.AutoConfig.for_model(known_as, **meant)))

    tensors = load_file(folder / "model.safetensors")
    if model_type == "kimi_k25":  # transformers calls the layers blocks when it saves, and the makers do not.
        tensors = {name.replace("model.blocks.", "model.layers."): tensor for name, tensor in tensors.items()}
    if own.keys() & {"mtp_num_hidden_layers", "num_nextn_predict_layers"} or model_type == "qwen3_next":
        tensors |= mtp_head(tensors, model.config.get_text_config().num_hidden_layers, model_type)
    if model_type == "gpt_oss":
        _pack_experts(tensors, model)
        saved["quantization_config"] = {"quant_method": "mxfp4"}
    save_file(tensors, folder / "model.safetensors")
    about = {"model_type": model_type, "architectures": [type(model).__name__], "torch_dtype": "float32"}
    if model_type == "kimi_k25":
        code = {"AutoModelForCausalLM": "modeling_kimi_k25.KimiK25ForConditionalGeneration"}
        about |= {"architectures": ["KimiK25ForConditionalGeneration"], "auto_map": code}
    (folder / "config.json").write_text(json.dumps(about | saved))
    return model


def mtp_head(tensors, layers, model_type):
    """A head for multi-token prediction, whose block is a copy of the last layer."""
    if model_type == "nemotron_h":
        blocks = {f"backbone.layers.{layers - 2 + i}.": f"mtp.layers.{i}." for i in range(2)}
        return {
            new + n.removeprefix(old): t.clone()
            for old, new in blocks.items()
            for n, t in tensors.items()
            if old in n
        }
    if model_type.startswith("qwen"):
        block, top = "mtp.layers.0.", "mtp."
        projection, norms = "fc", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    else:
        block = top = f"model.layers.{layers}."
        projection, norms = "eh_proj", ("enorm", "hnorm", "shared_head.norm")
    last, width = f".layers.{layers - 1}.", SIZES["hidden_size"]
    head = {block + name.split(last)[1]: tensor.clone() for name, tensor in tensors.items() if last in name}
    head |= {f"{top}{norm}.weight": torch.ones(width) for norm in norms}
    return head | {f"{top}{projection}.weight": torch.eye(width, 2 * width)}


def _pack_experts(tensors, model):
    """Replaces gpt-oss's experts with seeded ones in MXFP4, both in `tensors` and in `model`."""
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape, kind = (experts, outputs, inputs // 32), {"dtype": torch.uint8, "generator": generator}
        blocks, scales = torch.randint(256, (*shape, 16), **kind), torch.randint(121, 124, shape, **kind)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
