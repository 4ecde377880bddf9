"""The head for further tokens that a checkpoint carries: one more block of its own kind."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import Tensor

from ..families.tensor_names import renamed
from ..layers import Block, Layer, Matrix, Projection, Step
from ..layers.network import Stage
from ..model.checkpoint import Checkpoint
from ..model.config import ModelConfig
from ..quantize import widen
from ..sources import huggingface
from ..sources.source import Source
from .base import Head, Pairing

if TYPE_CHECKING:
    from ..model.transformer import Transformer

_OWN = {
    "token_norm": "model.enorm",
    "feature_norm": "model.hnorm",
    "blk.{}.pair_proj": "model.layers.{}.eh_proj",
}


@dataclass(frozen=True)
class _Opening(Stage):
    pairing: Pairing
    projection: Projection

    def parts(self) -> tuple[Layer, ...]:
        return self.pairing, self.projection

    def __call__(self, model: Transformer, step: Step, x: Tensor) -> Tensor:
        return self.projection(model, step, self.pairing(model, step, x)[0])


@dataclass(frozen=True)
class Mtp(Head):
    #: The target's settings, with one layer.
    body: ModelConfig | None = None

    def block(self, layer: int) -> Block:
        assert self.body
        matrix, pairing = (
            Matrix("blk.0.pair_proj", self.hidden_size),
            Pairing(*map(self.norm, list(_OWN)[:2])),
        )
        return _Opening(pairing, Projection(matrix.name, 2 * self.hidden_size, (matrix,))), *self.body.block(
            0
        )


def read(source: Source) -> Checkpoint | None:
    """The head in a checkpoint's folder, with the target's embedding and output. None if it has none."""
    fields, family, config = huggingface.read_settings(source)
    if family.mtp is None:
        return None
    found = source.tensors()
    body, spellings = family.mtp(config)
    own = {name: found[name] for name in found if name.startswith(tuple(spellings))}
    own = {name: t for name, t in renamed(own, spellings).items() if name.startswith("model.")}
    if "model.enorm.weight" not in own:
        return None
    tables = {name: found[name] for name in found if name.startswith("lm_head.") or ".embed_tokens." in name}
    tables = {name: tensor for name, tensor in tables.items() if not name.startswith(tuple(spellings))}
    shared = {field.name: getattr(body, field.name) for field in dataclasses.fields(ModelConfig)}
    head = Mtp(
        **shared,
        taps=(config.layers,),
        target_width=body.hidden_size,
        draft_vocab_size=body.vocab_size,
        body=body,
    )
    family = replace(family, modules={**family.modules, **_OWN})
    checkpoint = huggingface.assemble(source.path, fields, family, head, own | tables, body)
    return widen(checkpoint, head.always_wide, checkpoint.dtype)
