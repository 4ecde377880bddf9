"""A Llama whose attention output has a learned gate. `pip install` this folder, and tank can run it."""

from dataclasses import dataclass

import torch

from sharktank_like import LLAMA, Attention, Branch, Llama, Matrix, Projection, register_family


@dataclass(frozen=True)
class GatedAttention(Branch):
    attention: Attention
    gate: Projection

    def children(self):
        return self.attention, self.gate

    def __call__(self, model, step, x, norm, residual):
        y = self.attention(model, step, x, norm, None)
        g = self.gate(model, step, x, norm)
        return residual + y * torch.sigmoid(g)


class GatedLlama(Llama):
    def attention(self, layer):
        gate = Matrix(f"blk.{layer}.attn_gate", self.hidden_size)
        return GatedAttention(super().attention(layer), Projection(gate.name, self.hidden_size, (gate,)))


MODULES = {"blk.{}.attn_gate": "model.layers.{}.self_attn.gate_proj"}
register_family("gated_llama", LLAMA.variant("GatedLlamaForCausalLM", GatedLlama, MODULES))
