"""Divides the tower's work on one picture into pieces that fit what a step has to spare."""

from __future__ import annotations

from ..bundle.tower import Piece, Tower

#: A slice has a multiple of this many patches, which keeps its tiles full and its buffers aligned.
_SLICE_PATCHES = 128


class Progress:
    """How far the tower has come with one picture. Costs are in rows of the language model."""

    def __init__(self, tower: Tower, tokens: int) -> None:
        self._tower, self._patches = tower, tokens * tower.merge**2
        self._sublayer = 0
        #: Within a sublayer that is taken in slices: the next patch, and whether all keys are stored.
        self._patch, self._has_keys = 0, False

    def take(self, budget: float, longest: float, is_first: bool) -> tuple[Piece, float] | None:
        """Returns the next piece within `budget` and its cost, or None. The first of a step always gets one.

        Only a sublayer that costs more than `longest` is sliced, as attention then has some work to do twice.
        """
        if not self._tower.sublayers:  # Such a tower is about as much work as one layer of the model.
            return Piece(range(0)), 0.0
        if self._patch or self._has_keys or self._cost(self._sublayer) > longest:
            return self._slice(budget, is_first)
        start, spent = self._sublayer, 0.0
        while self._sublayer < self._tower.sublayers:
            if spent + (cost := self._cost(self._sublayer)) > budget and (spent or not is_first):
                break
            self._sublayer, spent = self._sublayer + 1, spent + cost
        return (Piece(range(start, self._sublayer)), spent) if self._sublayer > start else None

    def _slice(self, budget: float, is_first: bool) -> tuple[Piece, float] | None:
        only_keys = self._sublayer % 2 == 0 and not self._has_keys
        each = self._tower.attention_cost if only_keys else self._cost(self._sublayer) / self._patches
        count = max(int(budget / each) // _SLICE_PATCHES, is_first) * _SLICE_PATCHES
        if not (patches := range(self._patch, min(self._patch + count, self._patches))):
            return None
        piece, self._patch = (
            Piece(range(self._sublayer, self._sublayer + 1), patches, only_keys),
            patches.stop,
        )
        if self._patch == self._patches:
            self._sublayer, self._patch, self._has_keys = self._sublayer + (not only_keys), 0, only_keys
        return piece, len(patches) * each

    def _cost(self, sublayer: int) -> float:
        tower, patches = self._tower, self._patches
        return patches * (
            tower.mlp_cost if sublayer % 2 else tower.attention_cost + patches * tower.pair_cost
        )
