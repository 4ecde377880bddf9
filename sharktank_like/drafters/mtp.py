"""Multi-token prediction: a drafter that comes with a checkpoint, as a block or two of the model's kind."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, replace

from torch import Tensor

from ..families.tensor_names import renamed
from ..layers import Block, Layer, Matrix, ModelContext, Projection, Step
from ..layers.network import Sublayer
from ..model.checkpoint import Checkpoint
from ..model.config import ModelConfig
from ..quantize import dequantize
from ..sources import huggingface
from ..sources.source import Source
from .base import Drafter, Pairing

_OWN = {"token_norm": "enorm", "feature_norm": "hnorm", "blk.{}.pair_proj": "layers.{}.eh_proj"}


@dataclass(frozen=True)
class _FirstSublayer(Sublayer):
    pairing: Pairing
    projection: Projection

    def children(self) -> tuple[Layer, ...]:
        return self.pairing, self.projection

    def __call__(self, model: ModelContext, step: Step, x: Tensor) -> Tensor:
        return self.projection(model, step, self.pairing(model, step, x)[0])


@dataclass(frozen=True)
class Mtp(Drafter):
    #: These are the target's settings, cut down to the head's blocks.
    body: ModelConfig | None = None

    def block(self, layer: int) -> Block:
        assert self.body
        if layer:
            return self.body.block(layer)
        pairing = Pairing(self.norm("token_norm"), self.norm("feature_norm"))
        matrix = Matrix("blk.0.pair_proj", self.hidden_size)
        projection = Projection(matrix.name, 2 * self.hidden_size, (matrix,))
        return _FirstSublayer(pairing, projection), *self.body.block(0)


def read(source: Source) -> Checkpoint | None:
    """Reads the drafter in a checkpoint's folder, if it has one, with the target's embedding and LM head."""
    fields, family, config = huggingface.read_settings(source)
    if family.mtp is None:
        return None
    found = source.tensors()
    body, spellings = family.mtp(config)
    own = {name: found[name] for name in found if name.startswith(tuple(spellings))}
    own = {name: t for name, t in renamed(own, spellings).items() if name.startswith("model.")}
    if "model.enorm.weight" not in own:
        return None
    root, table = family.modules["token_embd"].split(".")
    tables = {name: found[name] for name in found if name.startswith("lm_head.") or f".{table}." in name}
    tables = {name: tensor for name, tensor in tables.items() if not name.startswith(tuple(spellings))}
    shared = {field.name: getattr(body, field.name) for field in dataclasses.fields(ModelConfig)}
    drafter = Mtp(
        **shared,
        taps=(config.layers,),
        target_width=body.hidden_size,
        draft_vocab_size=body.vocab_size,
        body=body,
    )
    family = replace(
        family, modules={**family.modules, **{ours: f"{root}.{name}" for ours, name in _OWN.items()}}
    )
    checkpoint = huggingface.assemble(source.path, fields, family, drafter, own | tables, body)
    return dequantize(checkpoint, checkpoint.dtype, drafter.unquantized_matrices)
