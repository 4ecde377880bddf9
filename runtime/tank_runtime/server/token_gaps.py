"""A histogram of the time from each token of a reply to its next."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable

from ..engine import Generation

_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, float("inf"))


class TokenGaps:
    """Most sequences of a step share one gap, so this counts them together. Prometheus's own class cannot."""

    def __init__(self) -> None:
        self._counts, self.total_seconds = [0] * len(_BOUNDS), 0.0
        #: When each running generation last gained a token, and its length then.
        self._latest: dict[Generation, tuple[float, int]] = {}

    def observe(self, changed: Iterable[Generation], now: float) -> None:
        """Tokens that one step accepted together have gaps of 0 between them."""
        gaps = Counter[float]()
        for generation in changed:
            length = len(generation.tokens)
            then, before = self._latest.pop(generation, (now, generation.prompt_length + 1))
            if length > before:
                gaps[now - then] += 1
                self._counts[0] += length - before - 1
            if not generation.finish_reason:
                self._latest[generation] = now, length
        for seconds, count in gaps.items():
            self._counts[bisect.bisect_left(_BOUNDS, seconds)] += count
            self.total_seconds += seconds * count

    def forget_generations(self) -> None:
        self._latest.clear()

    def buckets(self) -> list[tuple[str, int]]:
        """Returns each bound as Prometheus writes it, with the number of gaps up to it."""
        bounds = [*map(str, map(float, _BOUNDS[:-1])), "+Inf"]
        return list(zip(bounds, itertools.accumulate(self._counts.copy()), strict=True))
