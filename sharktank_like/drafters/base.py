"""What heads share: each row has a token, and the features of the position before it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from .. import ops
from ..layers import Layer, RmsNorm, Step
from ..model.config import ModelConfig

if TYPE_CHECKING:
    from ..model.transformer import Transformer

#: `[draft_vocab_size, 1]`: the target's id for each of a head's own.
TARGET_IDS = "target_ids:order"


def joined(model: Transformer, *parts: Tensor) -> Tensor:
    def join(first: Tensor, second: Tensor) -> Tensor:
        return ops.Join((first.shape[1], second.shape[1]), model.numerics.dtype)(first=first, second=second)

    return functools.reduce(join, parts)


@dataclass(frozen=True)
class Pairing(Layer):
    """A token's vector and the row's features, each normed, side by side. It also gives the second alone."""

    token_norm: RmsNorm
    feature_norm: RmsNorm

    def parts(self) -> tuple[Layer, ...]:
        return self.token_norm, self.feature_norm

    def __call__(self, model: Transformer, step: Step, x: Tensor) -> tuple[Tensor, Tensor]:
        assert step.features is not None
        features = self.feature_norm(model, step.features)
        return joined(model, self.token_norm(model, x), features), features


@dataclass(frozen=True)
class Head(ModelConfig):
    #: The target's layers whose inputs make the first features, and the width of those.
    taps: tuple[int, ...] = ()
    target_width: int = 0
    draft_vocab_size: int = 0
    #: Whether the features for the next round are taken after the last norm.
    norms_features: bool = True

    def draft(self, model: Transformer, step: Step, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the rows `outputs`, and their features."""
        x = ops.TakeRows(self.hidden_size, model.numerics.dtype)(x=model.streams(step)[-1], indices=outputs)
        return model.head(x, step), model.hidden(x) if self.norms_features else x
