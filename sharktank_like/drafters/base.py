"""What drafters share: each row has a token, and the features of the position before it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from torch import Tensor

from .. import ops
from ..layers import Layer, ModelContext, RmsNorm, Step
from ..model.config import ModelConfig
from ..model.transformer import Transformer

#: This tensor is `[draft_vocab_size, 1]`. It gives the target's id for each of the drafter's own ids.
TARGET_IDS = "target_ids:order"


def joined(model: ModelContext, *tensors: Tensor) -> Tensor:
    """Concatenates the columns of `tensors`."""

    def join(first: Tensor, second: Tensor) -> Tensor:
        return ops.Join((first.shape[1], second.shape[1]), model.numerics.dtype)(first=first, second=second)

    return functools.reduce(join, tensors)


@dataclass(frozen=True)
class Pairing(Layer):
    """Norms a token's vector and its row's features. Returns the two side by side, and the features alone."""

    token_norm: RmsNorm
    feature_norm: RmsNorm

    def children(self) -> tuple[Layer, ...]:
        return self.token_norm, self.feature_norm

    def __call__(self, model: ModelContext, step: Step, x: Tensor) -> tuple[Tensor, Tensor]:
        features = self.feature_norm(model, step.extras["features"])
        return joined(model, self.token_norm(model, x), features), features


@dataclass(frozen=True)
class Drafter(ModelConfig):
    #: The inputs of these blocks of the target, each `target_width` wide, make the first features.
    taps: tuple[int, ...] = ()
    target_width: int = 0
    draft_vocab_size: int = 0
    #: If this is set, the features for the next round are taken after the final norm.
    norms_features: bool = True

    def draft(self, model: Transformer, step: Step, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logits of the rows `outputs`, and their features."""
        x = ops.TakeRows(self.hidden_size, model.numerics.dtype)(x=model.streams(step)[-1], indices=outputs)
        return model.lm_head(x, step), model.final_norm(x) if self.norms_features else x
