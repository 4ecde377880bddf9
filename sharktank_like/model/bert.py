"""BERT as a plain torch module that gives one vector for each text."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class BertConfig:
    """The fields have the names of config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    hidden_act: str = "gelu"


#: Each value of `hidden_act` stands for one approximation of GELU.
ACTIVATIONS = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}


class _Block(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        size, self.heads = config.hidden_size, config.num_attention_heads
        self.attn_q, self.attn_k, self.attn_v, self.attn_output = (nn.Linear(size, size) for _ in range(4))
        self.ffn_up = nn.Linear(size, config.intermediate_size)
        self.activation = nn.GELU(ACTIVATIONS[config.hidden_act])
        self.ffn_down = nn.Linear(config.intermediate_size, size)
        self.attn_norm, self.ffn_norm = (nn.LayerNorm(size, config.layer_norm_eps) for _ in range(2))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (
            linear(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for linear in (self.attn_q, self.attn_k, self.attn_v)
        )
        attended = F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2)
        x = self.attn_norm(x + self.attn_output(attended))
        return self.ffn_norm(x + self.ffn_down(self.activation(self.ffn_up(x))))


class Bert(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.token_embd, self.position_embd, self.type_embd = (
            nn.Embedding(rows, config.hidden_size)
            for rows in (config.vocab_size, config.max_position_embeddings, config.type_vocab_size)
        )
        self.embd_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.blk = nn.ModuleList(_Block(config) for _ in range(config.num_hidden_layers))

    def forward(self, ids: Tensor, mask: Tensor, shares: Tensor) -> Tensor:
        """Pools the tokens' states with the weights `shares`. Arguments are `[batch, tokens]`."""
        positions = self.position_embd(torch.arange(ids.shape[1]))
        x = self.embd_norm(self.token_embd(ids) + self.type_embd.weight[0] + positions)
        for block in self.blk:
            x = block(x, mask)
        return (x.float() * shares[:, :, None]).sum(1)
