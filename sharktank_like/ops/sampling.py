"""Choosing tokens from logits."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..tensors import Dim, TensorType
from .base import Op
from .batching import ROWS
from .paging import indices

#: Top-k and top-p rank a token by how far its scaled logit is below the best, in steps of 2**-18 and up to
#: 2**24 steps. Tokens of equal rank stay or go together. A threshold search over ranks needs no sort.
RANK_STEPS, RANK_BITS = 2**18, 24
_DIGIT_BITS = 4
_WORD = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """A bijective hash of the low 32 bits."""
    x = x & _WORD
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)


def _gumbel(top_k_seed: Tensor, ids: Tensor) -> Tensor:
    """Noise that depends on the seed, the position and the token id alone."""
    stream = _mix(_mix(_mix(top_k_seed[:, 1, None]) ^ top_k_seed[:, 2, None]) ^ top_k_seed[:, 3, None])
    uniform = (((_mix(stream + _mix(ids)) >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    # Small values of -log(1 - u) decide the winner, and 1 - u would round them away.
    return -torch.where(uniform < 2.0**-10, uniform * (1 + uniform / 2), -(1 - uniform).log()).log()


def _threshold(ranks: Tensor, weights: Tensor, goal: Tensor) -> Tensor:
    """The smallest rank at which the weights up to it reach `goal`, found one digit at a time."""
    digits = torch.arange(1, 2**_DIGIT_BITS, device=ranks.device).float()
    found = goal * 0
    for shift in range(RANK_BITS - _DIGIT_BITS, -1, -_DIGIT_BITS):
        below = ranks[:, None] < (found + digits * 2**shift)[:, :, None]
        short = torch.where(below, weights[:, None], 0.0).sum(-1) < goal
        found = found + short.float().sum(-1, keepdim=True) * 2**shift
    return found


@dataclass(frozen=True)
class Sample(Op, name="sample"):
    """Temperature, top-k, top-p and a draw for each row, with the chosen token's log-probability.

    `temperature_top_p` holds temperature (0 is greedy) and top-p; `top_k_seed` holds top-k (0 keeps all), the
    two halves of the seed, and the position.
    """

    vocab_size: int

    def inputs(self) -> dict[str, TensorType]:
        return {
            "logits": TensorType((ROWS, self.vocab_size), "f32"),
            "temperature_top_p": TensorType((ROWS, 2), "f32"),
            "top_k_seed": TensorType((ROWS, 4), "i32"),
        }

    def outputs(self) -> dict[str, TensorType]:
        return {"tokens": TensorType((ROWS,), "i32"), "logprobs": TensorType((ROWS,), "f32")}

    def reference(
        self, logits: Tensor, temperature_top_p: Tensor, top_k_seed: Tensor
    ) -> tuple[Tensor, Tensor]:
        temperature, top_p, top_k = (
            temperature_top_p[:, :1],
            temperature_top_p[:, 1:],
            top_k_seed[:, :1].float(),
        )
        ids = indices(self.vocab_size, logits)
        shifted = logits - logits.amax(-1, keepdim=True)
        scaled = shifted / torch.where(temperature > 0, temperature, 1.0)
        ranks = (-scaled * RANK_STEPS).clamp(max=2**RANK_BITS - 1).floor()
        kept = (ranks <= _threshold(ranks, ranks * 0 + 1, top_k)) | (top_k <= 0)
        mass = torch.where(kept, scaled.exp(), 0.0)
        kept = kept & ((ranks <= _threshold(ranks, mass, top_p * mass.sum(-1, keepdim=True))) | (top_p >= 1))
        noisy = torch.where(kept, scaled + _gumbel(top_k_seed.long(), ids.long()), -torch.inf)
        scores = torch.where(temperature > 0, noisy, shifted)
        best = scores >= scores.amax(-1, keepdim=True)
        tokens = torch.where(best, ids, self.vocab_size - 1).amin(-1, keepdim=True)
        logprobs = torch.where(ids == tokens, shifted, 0.0).sum(-1) - shifted.exp().sum(-1).log()
        return tokens.flatten().int(), logprobs


@dataclass(frozen=True)
class Score(Op, name="score"):
    """The log-probability of each row's token, and then those of its `top` likeliest tokens, `best`.

    Of equal logits, the lower id comes first.
    """

    vocab_size: int
    top: int = 20

    def inputs(self) -> dict[str, TensorType]:
        return {"logits": TensorType((ROWS, self.vocab_size), "f32"), "tokens": TensorType((ROWS,), "i32")}

    def outputs(self) -> dict[str, TensorType]:
        return {
            "best": TensorType((ROWS, self.top), "i32"),
            "scores": TensorType((ROWS, 1 + self.top), "f32"),
        }

    def reference(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        ids = indices(self.vocab_size, logits)
        rest = shifted = logits - logits.amax(-1, keepdim=True)
        best, scores = [], [torch.where(ids == tokens[:, None], shifted, 0.0).sum(-1, keepdim=True)]
        for _ in range(self.top):  # IREE's sort takes quadratic time.
            scores.append(rest.amax(-1, keepdim=True))
            best.append(torch.where(rest >= scores[-1], ids, self.vocab_size - 1).amin(-1, keepdim=True))
            rest = torch.where(ids == best[-1], -torch.inf, rest)
        return torch.cat(best, -1).int(), torch.cat(scores, -1) - shifted.exp().sum(-1, keepdim=True).log()


@dataclass(frozen=True)
class Trim(Op, name="trim"):
    """Rules out the tokens whose logit is more than a row's `reach` below its best."""

    vocab_size: int

    def inputs(self) -> dict[str, TensorType]:
        return {"logits": self.outputs()["out"], "reach": TensorType((ROWS,), "f32")}

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.vocab_size), "f32")}

    def reference(self, logits: Tensor, reach: Tensor) -> Tensor:
        return torch.where(logits < logits.amax(1, keepdim=True) - reach[:, None], -torch.inf, logits)


@dataclass(frozen=True)
class Constrain(Op, name="constrain"):
    """Applies penalties and biases to the listed tokens, and a bit mask of allowed tokens to all.

    `tokens` are distinct within a row, or -1. An edit is a penalty, which divides a positive logit and
    multiplies a negative one, and then an amount to add.
    """

    vocab_size: int

    def inputs(self) -> dict[str, TensorType]:
        return {
            "logits": TensorType((ROWS, self.vocab_size), "f32"),
            "tokens": TensorType((ROWS, Dim("edits")), "i32"),
            "edits": TensorType((ROWS, Dim("edits"), 2), "f32"),
            "mask": TensorType((ROWS, -(-self.vocab_size // 32)), "i32"),
        }

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.vocab_size), "f32")}

    def reference(self, logits: Tensor, tokens: Tensor, edits: Tensor, mask: Tensor) -> Tensor:
        ids = torch.arange(self.vocab_size, device=logits.device)
        listed = tokens[:, None, :] == ids[:, None]
        penalty = torch.where(listed, edits[:, None, :, 0] - 1, 0.0).sum(-1) + 1
        amount = torch.where(listed, edits[:, None, :, 1], 0.0).sum(-1)
        edited = torch.where(logits > 0, logits / penalty, logits * penalty) + amount
        allowed = (mask.long().index_select(1, ids // 32) >> (ids % 32)) & 1
        return torch.where(allowed > 0, edited, -torch.inf)
