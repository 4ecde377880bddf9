"""Seeded LoRA adapters, written by peft."""

import copy
import json
from types import SimpleNamespace

import peft
import torch
from safetensors.torch import load_file, save_file

from support.references import TOKENS

BLOCK = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def write_adapter(model, folder, dtype=torch.float32, **settings):
    """A seeded adapter as peft saves it, and peft's model with exactly the saved values."""
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings)).eval()
    generator = torch.Generator().manual_seed(settings["r"])
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = (0.04 * torch.randn(parameter.shape, generator=generator)).to(dtype).float()
    adapted.save_pretrained(folder)
    save_file({name: t.to(dtype) for name, t in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS)
    with torch.no_grad():
        return SimpleNamespace(folder=folder, model=adapted, logits=adapted(torch.tensor([TOKENS])).logits[0])


def as_torchtune(source, folder, head_dim=16):
    """torchtune's names, and its order of q and k: the two halves of each head, interleaved."""
    names = {"self_attn": "attn", "o_proj": "output_proj", "gate_proj": "w1", "down_proj": "w2"}
    names |= {"up_proj": "w3", "lora_A": "lora_a", "lora_B": "lora_b", "lm_head": "output"}
    tensors = {}
    for key, tensor in load_file(source / WEIGHTS).items():
        if "q_proj.lora_B" in key or "k_proj.lora_B" in key:
            order = [i // 2 + i % 2 * head_dim // 2 for i in range(head_dim)]
            tensor = tensor[[head + i for head in range(0, len(tensor), head_dim) for i in order]]
        if "lora_" in key:
            parts = [names.get(part, part) for part in key.split(".") if part not in ("base_model", "model")]
            tensors[".".join(parts)] = tensor
    save_file(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"r": 8, "lora_alpha": 16, "peft_type": "LORA"}))
    return folder
