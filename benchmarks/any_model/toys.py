"""A small seeded model of any type that transformers has. All have one shape, so they share kernels."""

import dataclasses

import torch
import transformers

LAYERS, WINDOW, POSITIONS, VOCAB = 4, 12, 128, 80
#: Each size, and transformers' names for it.
_SIZES = (
    (VOCAB, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    (POSITIONS, "max_position_embeddings n_positions max_target_positions max_seq_len"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (WINDOW, "sliding_window sliding_window_size attention_window_size attention_chunk_size"),
    (64, "hidden_size n_embd d_model embedding_size word_embed_proj_dim embed_dim emb_dim lru_width"),
    (96, "intermediate_size ffn_dim n_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner"),
    (96, "dense_intermediate_size intermediate_size_mlp prefix_dense_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank"),
    (16, "head_dim v_head_dim global_head_dim kv_channels swa_head_dim swa_v_head_dim"),
    (16, "hidden_size_per_layer_input pronunciation_embed_dim shape_embed_dim"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"),
    (2, "num_key_value_heads num_global_key_value_heads swa_num_key_value_heads kv_n_heads"),
    (2, "num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts n_group"),
    (1, "topk_group first_k_dense_replace num_dense_layers"),
    (8, "mamba_n_heads mamba_d_state mamba_chunk_size"),
    (True, "is_decoder use_sliding_window"),
)
SHAPE = {name: size for size, names in _SIZES for name in names.split()}
#: What some types need beyond that.
_SHARING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_OWN = {
    "gemma3n_text": _SHARING,
    # Their scores are not scaled, so with the default heads of 512 transformers' own f32 is off by 7e-5.
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), _SHARING | {"global_head_dim": 16}),
    # Its vectors are divided by this range, which would magnify the toy's noise until f32 is too coarse.
    "dory": {"initializer_range": 1.0, "n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    # Published models of these types have convolutions, and their default configs do not.
    **{name: {"layer_types": ["conv", "full_attention"] * 2} for name in ("lfm2", "lfm2_moe")},
    "xmod": {"default_language": "en_XX"},
}
#: A type whose toy is larger than this has sizes that the table above lacks.
_MOST_PARAMETERS = 60e6


def toy_settings(cls, **given):
    """Shrinks the default config. Lists with an entry for each layer keep each kind of layer."""
    default = cls()
    own = {field.name for field in dataclasses.fields(cls)}
    settings = {name: size for name, size in SHAPE.items() if name in own}
    if "kv_lora_rank" in own:
        settings |= {
            name: size for name, size in {"num_key_value_heads": 4, "head_dim": 8}.items() if name in own
        }
    layers = getattr(default, "num_hidden_layers", 0)
    for name in own:
        value = vars(default).get(name)
        if name.endswith(("token_id", "token_index")) and isinstance(value, int) and value >= VOCAB:
            settings[name] = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}.get(name, VOCAB - 1)
        elif isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {"model_type": value.model_type} | toy_settings(type(value))
        elif isinstance(value, list) and len(value) == layers > LAYERS and name not in settings:
            kinds = [each for i, each in enumerate(value) if each not in value[:i]][:LAYERS]
            settings[name] = [kinds[0]] * (LAYERS - len(kinds)) + kinds
    return settings | _OWN.get(cls.model_type, {}) | given


def toy_model(model_type, seed=0, **given):
    """Every weight is random, and attention is far from uniform, so that any mistake shows."""
    cls = transformers.CONFIG_MAPPING[model_type]
    config = cls(**toy_settings(cls, **given))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"its toy would have {size} parameters")
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    )
    generator = torch.Generator().manual_seed(seed)
    tables = {id(each.weight) for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    for tensor in {id(each): each for each in model.state_dict(keep_vars=True).values()}.values():
        if tensor.is_floating_point() and tensor.isfinite().all():
            noise = torch.randn(tensor.shape, generator=generator)
            scale = 0.3 if id(tensor) in tables else 0.12
            tensor.data = scale * noise if tensor.ndim > 1 else tensor.data + 0.1 * noise
    return model.eval()
