"""Format version 1 described every family as flags on one block. Presets may still do so."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..layers import Attention, Block, Embedding
from .gemma3 import Gemma3
from .llama import Llama

FLAGS = ("qk_norm", "post_norms", "embedding_scale", "attention_scale", "window_rope")


@dataclass(frozen=True)
class Flagged(Gemma3):
    qk_norm: bool = False
    post_norms: bool = False
    embedding_scale: float = 1.0

    def embedding(self) -> Embedding:
        return replace(super().embedding(), multiplier=self.embedding_scale)

    def block(self, layer: int) -> Block:
        return super().block(layer) if self.post_norms else Llama.block(self, layer)

    def attention(self, layer: int) -> Attention:
        attention = super().attention(layer)
        return attention if self.qk_norm else replace(attention, head_norms=())

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.embedding_scale <= 0:
            yield "the embedding scale must be positive"
