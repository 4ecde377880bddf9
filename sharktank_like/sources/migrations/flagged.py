"""Format version 1 described every family as flags on one block. Presets may still do so."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

from ...families.gemma3 import Gemma3
from ...families.llama import Llama
from ...fields import Fields
from ...layers import Attention, Block, Embedding
from ...model.config import ModelConfig

_FLAGS = {"qk_norm", "post_norms", "embedding_scale", "attention_scale", "window_rope"}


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


def has_flags(table: Fields, cls: type[ModelConfig]) -> bool:
    """Whether the saved config `table` sets a flag that is not a field of its family's class."""
    return bool(table.values.keys() & _FLAGS - {field.name for field in fields(cls)})


def read_flagged(table: Fields, cls: type[ModelConfig]) -> ModelConfig:
    """Returns an instance of `cls` if the flags only describe that family, and otherwise a `Flagged`."""
    if not issubclass(Flagged, cls):
        raise table.error("architecture", "names a family whose blocks cannot be changed by flags")
    flagged: Flagged = table.build(Flagged)
    flagged.check(table.where)
    plain = cls(**{field.name: getattr(flagged, field.name) for field in fields(cls)})
    return plain if plain.network == flagged.network else flagged
