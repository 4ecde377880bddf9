"""A seeded toy of each family that reads pictures, and what transformers makes of a prompt with pictures."""

import copy
import json
from pathlib import Path

import numpy as np
import torch
import transformers

from support.family_toys import GEMMA_4, TOYS, family_config, write_seeded
from support.toys import SHAPE
from tank_runtime.media.picture import Picture

#: The token for a picture's square, and Mistral's for the end of a row.
SQUARE, BREAK = 317, 318
MEAN, STD = (0.4, 0.5, 0.45), (0.3, 0.25, 0.2)
_VIT = {"hidden_size": 48, "intermediate_size": 80, "patch_size": 4}
_SIGLIP = _VIT | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
_QWEN = _VIT | {"depth": 3, "num_heads": 2, "out_hidden_size": SHAPE["hidden_size"]}
_QWEN |= {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]}
_QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [8, 5, 3]}}
_GEMMA_4 = _VIT | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_GEMMA_4 |= {"position_embedding_size": 840}
_PIXTRAL = {"head_dim": 24, "image_size": 64, "num_hidden_layers": 3}
_LLAMA = {"pad_token_id": 0, "architectures": ["VLlama3ForCausalLM"]}
#: A GGUF file can say neither another scale nor another order of windowed layers.
_GEMMA_3_TEXT = {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "intermediate_size": 32}
_GEMMA_3_TEXT["layer_types"] = ["sliding_attention"] * 5 + ["full_attention"]
_GEMMA_4_TEXT = {"enable_moe_block": False, "pad_token_id": 0}
_GEMMA_4_TEXT |= dict.fromkeys(
    ("num_experts", "top_k_experts", "moe_intermediate_size", "final_logit_softcapping")
)
#: Each toy's `model_type`, its text model with changes, its tower, and the wrapper's own settings.
PICTURE_TOYS = {
    "idefics3": ("idefics3", "llama", _LLAMA, _SIGLIP, {"scale_factor": 2}),
    "smolvlm": ("smolvlm", "llama", _LLAMA, _SIGLIP, {"scale_factor": 4}),
    "qwen3_vl": ("qwen3_vl", "qwen3", _QWEN_ROPE | {"num_hidden_layers": 3}, _QWEN, {}),
    "qwen3_vl_moe": ("qwen3_vl_moe", "qwen3_moe", _QWEN_ROPE, _QWEN, {}),
    "qwen3_5": ("qwen3_5", "qwen3_5_text", {}, _QWEN | {"deepstack_visual_indexes": []}, {}),
    "gemma3": ("gemma3", "gemma3_text", _GEMMA_3_TEXT, _SIGLIP, {"mm_tokens_per_image": 16}),
    # As the small models: per-layer embeddings, clipped linears, and causal attention.
    "gemma4 small": ("gemma4", "gemma4_text", _GEMMA_4_TEXT, _GEMMA_4 | {"use_clipped_linears": True}, {}),
    "gemma4": (
        "gemma4",
        "gemma4_text",
        _GEMMA_4_TEXT
        | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
        | {"num_kv_shared_layers": 0, "layer_types": GEMMA_4["layer_types"][:2], "num_hidden_layers": 2},
        _GEMMA_4 | {"standardize": True},
        {},
    ),
    "gemma4_unified": (
        "gemma4_unified",
        "gemma4_unified_text",
        {"final_logit_softcapping": None, "num_kv_shared_layers": 0},
        {
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "mm_embed_dim": 48,
            "output_proj_dims": 48,
            "mm_posemb_size": 280,
        },
        {"audio_config": {"audio_embed_dim": 8}},
    ),
    "mistral3": ("mistral3", "ministral3", {}, _SIGLIP | _PIXTRAL, {}),
}

#: The values of `model_type` that have a toy here.
PICTURE_TYPES = {model_type for model_type, *_ in PICTURE_TOYS.values()}


def write_picture_toy(folder, name):
    """Saves a toy as a Hugging Face folder with its image processor's settings, and returns the model."""
    model_type, text, changes, vision, own = PICTURE_TOYS[name]
    if model_type.startswith("qwen3_vl"):
        text_config = SHAPE | TOYS[text] | changes
    else:
        text_config = family_config(text, **changes).to_dict()
    token = {"image_token_index" if model_type in ("gemma3", "mistral3") else "image_token_id": SQUARE}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text_config, vision_config=dict(vision), **token, **copy.deepcopy(own)
    )
    model = write_seeded(folder, transformers.AutoModelForImageTextToText.from_config(config))
    _reseed_tower(model)
    model.save_pretrained(folder)
    settings = {"image_mean": MEAN, "image_std": STD, "do_normalize": True, "max_soft_tokens": 70}
    settings |= {"image_seq_length": 16, "size": {"longest_edge": 64}}
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(settings))
    tokenizer = json.loads((file := Path(folder) / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(tokenizer | {"added_tokens_decoder": {BREAK: {"content": "[IMG_BREAK]"}}}))
    return model


def _reseed_tower(model):
    """Mends what `write_seeded` takes for a language model's, and gives the bounds values that bite."""
    generator = torch.Generator().manual_seed(2)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if "language_model" in name or "text_model" in name or "lm_head" in name:
            continue
        if name.endswith(("_min", "_max")):
            tensor.copy_((1.5 + 0.1 * noise) * (1 if name.endswith("max") else -1))
        elif tensor.ndim == 1 and name.endswith(("weight", "scale")):
            tensor.copy_((0.3 if "q_norm" in name else 1) * (1 + 0.2 * noise))
        elif tensor.ndim == 1:
            tensor.copy_(0.2 * noise)
        elif "pos" not in name:
            tensor.copy_(
                noise * tensor[0].numel() ** -0.5 * (1.5 if "qkv" in name or "q_proj" in name else 1)
            )
        if "input_projection" in name:  # llama.cpp's converter stores it in f16, whatever it is asked.
            tensor.copy_(tensor.half())


def token_side(name):
    return {"smolvlm": 16, "gemma4": 12}.get(PICTURE_TOYS[name][0], 8)


def seeded_pixels(name, seed):
    """A picture of a size that the toy takes. Where it takes several, the seed chooses."""
    is_square = PICTURE_TOYS[name][0] in ("idefics3", "smolvlm", "gemma3")
    height, width = (32, 32) if is_square else [(24, 56), (40, 32), (8, 8)][seed % 3]
    shape = (height, width) if is_square else (size * token_side(name) // 8 for size in (height, width))
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def prompt_with(name, *parts):
    """Each part is a list of tokens or a picture's pixels. Returns the prompt and its `Picture`s."""
    side, prompt, pictures = token_side(name), [], []
    for part in parts:
        if isinstance(part, np.ndarray):
            pictures.append(Picture(part, len(prompt)))
            row = [SQUARE] * (part.shape[1] // side) + [BREAK] * (name == "mistral3")
            part = row * (part.shape[0] // side)
        prompt += part
    return prompt, pictures


@torch.no_grad()
def picture_logits(model, tokens, pictures):
    """transformers' logits for each position."""
    ids, kind = torch.tensor([tokens]), model.config.model_type
    images = [
        ((torch.from_numpy(each.pixels) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1)
        for each in pictures
    ]
    marks = (ids == SQUARE).long()
    if not images:
        inputs = {}
    elif kind in ("idefics3", "smolvlm"):
        inputs = {"pixel_values": torch.stack(images)[None]}
    elif kind == "gemma3":
        inputs = {"pixel_values": torch.stack(images), "token_type_ids": marks}
    elif kind == "mistral3":
        padded = [torch.nn.functional.pad(x, (0, 64 - x.shape[2], 0, 64 - x.shape[1])) for x in images]
        inputs = {
            "pixel_values": torch.stack(padded),
            "image_sizes": torch.tensor([x.shape[1:] for x in images]),
        }
    else:
        inputs = (
            _qwen_inputs(images) if "qwen" in kind else _gemma4_inputs(images, 4 if kind == "gemma4" else 8)
        )
        inputs["mm_token_type_ids"] = marks
    if images and kind == "gemma4_unified":
        # Its `forward` alone attends both ways in every layer. `generate` does so in the windowed ones only.
        masks = model.create_masks_for_generate
        inputs["attention_mask"] = masks(
            model.config, torch.zeros(1, len(tokens), 1), None, None, None, marks
        )
    return model(input_ids=ids, use_cache=False, **inputs).logits[0]


def _qwen_inputs(images):
    def patches(x):
        squares = x.reshape(3, x.shape[1] // 8, 2, 4, x.shape[2] // 8, 2, 4).permute(1, 4, 2, 5, 0, 3, 6)
        return squares.reshape(-1, 3, 1, 16).expand(-1, -1, 2, -1).flatten(1)

    grids = torch.tensor([(1, x.shape[1] // 4, x.shape[2] // 4) for x in images])
    return {"pixel_values": torch.cat([patches(x) for x in images]), "image_grid_thw": grids}


def _gemma4_inputs(images, side):
    values, positions = torch.zeros(len(images), 198, 3 * side**2), torch.full((len(images), 198, 2), -1)
    for i, x in enumerate(images):
        height, width = x.shape[1] // side, x.shape[2] // side
        patches = x.reshape(3, height, side, width, side).permute(1, 3, 2, 4, 0)
        values[i, : height * width] = patches.reshape(height * width, -1)
        positions[i, : height * width] = torch.tensor([(c, r) for r in range(height) for c in range(width)])
    return {"pixel_values": values, "image_position_ids": positions}
