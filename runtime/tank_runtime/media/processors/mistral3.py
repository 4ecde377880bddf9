"""Mistral 3 reads a picture at its own size, up to a longest side, with a token after each row."""

from __future__ import annotations

import math

from ...bundle.tower import Tower
from ..decoding import Size
from .base import Processor


class Mistral3(Processor):
    special_tokens = ("[IMG_BREAK]", "[IMG_END]")

    def __init__(self, tower: Tower) -> None:
        super().__init__(tower)
        self._longest = self._count("size.longest_edge", 0)
        self._box = (self._count("size.width", 1024), self._count("size.height", 1024))

    def tile_sizes(self, size: Size) -> list[Size]:
        box = (self._longest, self._longest) if self._longest else self._box
        excess = max(1, size[0] / box[0], size[1] / box[1])
        columns, rows = (max(1, math.ceil(math.floor(length / excess) / self.side)) for length in size)
        return [(columns * self.side, rows * self.side)]

    def text(self, size: Size, token: str) -> str:
        ((width, height),), (between, end) = self.tile_sizes(size), self.special_tokens
        return between.join([token * (width // self.side)] * (height // self.side)) + end
