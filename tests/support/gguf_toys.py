"""Writes a transformers model as GGUF by llama.cpp's conventions, with none of tank's code."""

import functools

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from support.family_toys import SCALINGS

ARCHITECTURES = {
    "mistral": "llama",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "deepseek_v3": "deepseek2",
    "glm4_moe_lite": "deepseek2",
}
#: What the gguf package's table does not name.
UNNAMED = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
}


#: GGUF takes `mscale` to equal `mscale_all_dim`.
DEEPSEEK = {
    "qk_nope_head_dim": 32,
    "rope_parameters": SCALINGS["yarn"] | {"mscale": 0.7, "mscale_all_dim": 0.7},
}
#: Rows of whole K-quant blocks.
WIDE_ROWS = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}


@functools.cache
def _blocks(kind):
    """Random blocks that unpack to values of a weight's size. The gguf package cannot pack most types."""
    blocks = np.random.default_rng(0).integers(0, 256, (8192, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(largest > 0.03) & (largest < 0.3)]


def _packed(values, kind, rng):
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:
        chosen = rng.choice(_blocks(kind), values.size // gguf.GGML_QUANT_SIZES[kind][0])
        return chosen.reshape(*values.shape[:-1], -1)


def _gemma4(model):
    config, layers = model.config, model.model.layers
    windowed, full = layers[0].self_attn.head_dim, layers[-1].self_attn.head_dim
    settings = {
        "feed_forward_length": [layer.mlp.up_proj.out_features for layer in layers],
        "attention.head_count_kv": [
            config.num_attention_heads // layer.self_attn.num_key_value_groups for layer in layers
        ],
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "final_logit_softcapping": config.final_logit_softcapping,
        "rope.freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: full, f"{key}_swa": windowed}
    if config.enable_moe_block:
        settings |= {"expert_count": config.num_experts, "expert_used_count": config.top_k_experts}
        settings["expert_feed_forward_length"] = config.moe_intermediate_size
    divisors = np.where(np.arange(full // 2) < full // 8, 1, 1e30)
    return settings, {"rope_freqs.weight": (np.float32(divisors), Type.F32)}


def _deepseek2(config):
    """With `attn_kv_b` whole, as in the first such files."""
    settings = {
        "attention.key_length": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length": config.v_head_dim,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.q_lora_rank": config.q_lora_rank,
        "rope.dimension_count": config.qk_rope_head_dim,
        "leading_dense_block_count": 1,
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_shared_count": config.n_shared_experts,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": config.norm_topk_prob or None,
        "expert_gating_func": 2 if config.model_type == "deepseek_v3" else None,
    }
    if weight := config.rope_parameters.get("mscale_all_dim"):
        settings["rope.scaling.yarn_log_multiplier"] = 0.1 * weight
    return settings


def _settings(config):
    config = config.per_layer_config[0] if config.model_type == "gemma4_text" else config
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if head_dim * config.num_attention_heads != config.hidden_size:
        settings |= {"attention.key_length": head_dim, "attention.value_length": head_dim}
    if "partial_rotary_factor" in rope:
        settings["rope.dimension_count"] = int(head_dim * rope["partial_rotary_factor"])
    if getattr(config, "sliding_window", None):
        settings["attention.sliding_window"] = config.sliding_window
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] in ("yarn", "longrope"):
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return settings, rope, head_dim


def write_foreign(path, model, kind_of=lambda name: Type.F32, settings=None, tensors=None, **writer_options):
    """Leaves `model` with the weights that the file holds. A None in `settings` or `tensors` drops one."""
    config, rng = model.config, np.random.default_rng(0)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(code, config.num_hidden_layers)
    own, rope, head_dim = _settings(config)
    data = {}
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        data["rope_freqs.weight"] = np.float32(plain / model.model.rotary_emb.inv_freq.numpy()), Type.F32
    if rope["rope_type"] == "longrope":
        own["rope.scaling.attn_factor"] = float(model.model.rotary_emb.attention_scaling)
        for which in ("short", "long"):
            data[f"rope_factors_{which}.weight"] = np.float32(rope[f"{which}_factor"]), Type.F32
    if architecture == "gemma4":
        more, data = _gemma4(model)
        own |= more
    if architecture == "deepseek2":
        own |= _deepseek2(config)
    scalars = [
        (name, buffer) for name, buffer in model.named_buffers() if name.endswith(("_scalar", "_bias"))
    ]
    for theirs, parameter in [*model.named_parameters(), *scalars]:
        name = names.get_name(
            theirs if theirs.endswith(("weight", "bias")) else f"{theirs}.weight", (".weight", ".bias")
        )
        if ending := UNNAMED.get(theirs.split(".", 3)[-1]):
            name = f"blk.{theirs.split('.')[2]}.{ending}"
        order = np.arange(len(parameter))
        if architecture == "llama" and ("q_proj" in theirs or "k_proj" in theirs):
            head, place = np.divmod(order, head_dim)
            order = head * head_dim + place // 2 + place % 2 * head_dim // 2
        values = parameter.detach().numpy()[order]
        if parameter.ndim == 1:
            data[name] = values + np.float32(architecture == "gemma3"), Type.F32
        else:
            data[name] = _packed(values, kind_of(name), rng), kind_of(name)
            parameter.data[order] = torch.tensor(gguf.dequantize(*data[name]))

    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in ({f"{architecture}.{key}": v for key, v in own.items()} | (settings or {})).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, entry in (data | (tensors or {})).items():
        if entry is not None:
            writer.add_tensor(name, entry[0], raw_dtype=entry[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
