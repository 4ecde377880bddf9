"""Seeded heads that draft, saved as their makers save them."""

import copy
import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from support.family_toys import write_seeded
from support.toys import SHAPE

WIDTH, DRAFT_VOCAB, TAPS = SHAPE["hidden_size"], 200, [0, 1, 2]
LAYER = {key: SHAPE[key] for key in SHAPE if "token_id" not in key} | {"num_hidden_layers": 1, "head_dim": 16}


def seeded(shapes):
    generator = torch.Generator().manual_seed(3)
    noise = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: x * x.shape[-1] ** -0.5 if x.dim() > 1 else 1 + 0.2 * x for name, x in noise.items()}


def write_eagle(folder, authors=False, family="llama", **settings):
    """Returns its config and its tensors in the speculators format, whichever it is saved in."""
    inner, layer = SHAPE["intermediate_size"], "layers.0."
    shapes = {"fc": (WIDTH, 3 * WIDTH), "lm_head": (DRAFT_VOCAB, WIDTH), "norm": (WIDTH,)}
    shapes |= {
        layer + name: (WIDTH,) for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")
    }
    shapes |= {
        f"{layer}self_attn.{part}_proj": (n, 2 * WIDTH) for part, n in zip("qkv", (96, 32, 32), strict=True)
    }
    shapes |= {f"{layer}self_attn.o_proj": (WIDTH, 96), f"{layer}mlp.down_proj": (WIDTH, inner)}
    shapes |= {f"{layer}mlp.{part}_proj": (inner, WIDTH) for part in ("gate", "up")}
    shapes |= {f"{layer}self_attn.{part}_norm": (16,) for part in "qk" if family == "qwen3"}
    shapes |= {f"fc_norm.{i}": (WIDTH,) for i in TAPS if settings.get("fc_norm")}
    shapes |= {"input_norm": (3 * WIDTH,)} if settings.get("norm_before_fc") else {}
    shapes |= {} if authors else {"embed_tokens": (SHAPE["vocab_size"], WIDTH)}
    tensors = {f"{name}.weight": tensor for name, tensor in seeded(shapes).items()}
    tensors["d2t"] = 3 + torch.arange(DRAFT_VOCAB) // 2
    tensors["t2d"] = torch.zeros(SHAPE["vocab_size"], dtype=torch.bool)
    tensors["t2d"][torch.arange(DRAFT_VOCAB) + tensors["d2t"]] = True
    own = {"draft_vocab_size": DRAFT_VOCAB, "eagle_aux_hidden_state_layer_ids": TAPS} | settings
    config = own | {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": LAYER | {"model_type": family},
    }
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(own | LAYER | {"model_type": family} if authors else config)
    )
    if authors:
        torch.save(
            {name.replace(layer, "midlayer."): x for name, x in tensors.items()}, folder / "pytorch_model.bin"
        )
    else:
        save_file(tensors, folder / "model.safetensors")
    return config, tensors


def add_nemotron_mtp(folder, model):
    """transformers has no such head, so its two layers are a model of their own, fed as in vLLM."""
    config, width = copy.deepcopy(model.config), model.config.hidden_size
    config.layers_block_type = ["full_attention", "moe"]
    body = write_seeded(folder / "head", type(model)(config)).model
    shapes = {"enorm": (width,), "hnorm": (width,), "eh_proj": (width, 2 * width)}
    own, saved = seeded(shapes), load_file(folder / "model.safetensors")
    saved |= {f"mtp.layers.0.{name}.weight": tensor for name, tensor in own.items()}
    for name, tensor in load_file(folder / "head/model.safetensors").items():
        if ".layers." in name or ".norm_f." in name:
            saved["mtp." + name.partition(".")[2].replace("norm_f", "layers.1.final_layernorm")] = tensor
    save_file(saved, folder / "model.safetensors")

    def hidden(features, ids):
        parts = {"enorm": model.model.embeddings(ids), "hnorm": features}
        normed = [F.rms_norm(x, (width,), own[name], config.layer_norm_epsilon) for name, x in parts.items()]
        return body(inputs_embeds=torch.cat(normed, -1) @ own["eh_proj"].T).last_hidden_state

    return hidden


def add_mtp(folder, model):
    """Adds a head to a saved toy, and returns it as transformers runs it."""
    model.config.num_mtp_layers, qwen = 1, "qwen" in model.config.model_type
    model.config.mtp_layer_types = ["full_attention"]
    head = MtpModel(model, 1).eval()
    for name in (
        "enorm",
        "hnorm",
        "post_norm",
    ):  # It copies the first norm it finds, which may be a gated one.
        setattr(head.layers[0], name, copy.deepcopy(model.model.norm))
    own = seeded({name: tensor.shape for name, tensor in head.layers[0].state_dict().items()})
    own = {name: x - 1 if qwen and "norm" in name else x for name, x in own.items()}
    head.layers[0].load_state_dict(own)
    names = {"post_norm.": "shared_head.norm.", "mtp_block.": ""}
    if qwen:
        names = {"enorm.": "pre_fc_norm_embedding.", "hnorm.": "pre_fc_norm_hidden.", "eh_proj.": "fc."}
        names |= {"post_norm.": "norm.", "mtp_block.": "layers.0."}
    saved, prefix = (
        load_file(folder / "model.safetensors"),
        "mtp." if qwen else f"model.layers.{len(model.model.layers)}.",
    )
    for name, tensor in own.items():
        start = name[: name.index(".") + 1]
        saved[prefix + names.get(start, start) + name.removeprefix(start)] = tensor
    if not qwen:
        saved[prefix + "shared_head.head.weight"] = saved["lm_head.weight"].clone()
    save_file(saved, folder / "model.safetensors")
    return head
