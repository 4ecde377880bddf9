"""Qwen3-VL and Qwen3.5 read a picture at about its own size, within bounds on its area."""

from __future__ import annotations

import math

from ...bundle.tower import Tower
from ...errors import RequestError
from ..decoding import Size
from .base import Processor

_MOST_ASPECT = 200


class Qwen3VL(Processor):
    frame = special_tokens = ("<|vision_start|>", "<|vision_end|>")

    def __init__(self, tower: Tower) -> None:
        super().__init__(tower)
        # These "edges" are areas. The defaults are those of the published checkpoints, which GGUF leaves out.
        self._least = self._count("min_pixels", self._count("size.shortest_edge", 256**2))
        self._most = self._count("max_pixels", self._count("size.longest_edge", 4096**2))

    def tile_sizes(self, size: Size) -> list[Size]:
        if max(size) / min(size) > _MOST_ASPECT:
            raise RequestError(f"for this model, one side may be at most {_MOST_ASPECT} times the other.")
        side, area = self.side, math.prod(size)
        grid = [round(length / side) for length in size]
        if math.prod(grid) * side**2 > self._most:
            grid = [max(1, math.floor(length / math.sqrt(area / self._most) / side)) for length in size]
        elif math.prod(grid) * side**2 < self._least:
            grid = [math.ceil(length * math.sqrt(self._least / area) / side) for length in size]
        return [(grid[0] * side, grid[1] * side)]

    def text(self, size: Size, token: str) -> str:
        return token * self.token_counts(size)[0]
