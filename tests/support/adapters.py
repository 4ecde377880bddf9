"""Seeded LoRA adapters, written by peft."""

import copy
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
