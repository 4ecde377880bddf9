"""Gemma 3 squeezes a picture into one square. Gemma 4 keeps its shape, at a set number of tokens."""

from __future__ import annotations

import math

from PIL import Image

from ...bundle.tower import Tower
from ..decoding import Size
from .base import Processor

#: Gemma 4 gives a picture at most this many tokens, unless its settings say otherwise.
SOFT_TOKENS = 280


class Gemma3(Processor):
    default_filter = Image.Resampling.BILINEAR
    placeholder = "<start_of_image>"
    special_tokens = (placeholder, "<end_of_image>")

    def __init__(self, tower: Tower) -> None:
        super().__init__(tower)
        for key in ("size.width", "size.height"):
            if (length := self._count(key, tower.image_size)) != tower.image_size:
                self._refuse(key, length)

    def tile_sizes(self, size: Size) -> list[Size]:
        return [(self.tower.image_size, self.tower.image_size)]

    def text(self, size: Size, token: str) -> str:
        opening, closing = self.special_tokens
        return f"\n\n{opening}{token * self.token_counts(size)[0]}{closing}\n\n"


class Gemma4(Processor):
    special_tokens = ("<|image>", "<image|>")

    def __init__(self, tower: Tower) -> None:
        super().__init__(tower)
        self._most_tokens = self._count("max_soft_tokens", SOFT_TOKENS)

    def tile_sizes(self, size: Size) -> list[Size]:
        scale = math.sqrt(self._most_tokens * self.side**2 / math.prod(size))
        columns, rows = (math.floor(scale * length / self.side) for length in size)
        if not (columns and rows):
            longer = min(max(size) // min(size), self._most_tokens)
            columns, rows = (longer, 1) if size[0] > size[1] else (1, longer)
        return [(columns * self.side, rows * self.side)]

    def text(self, size: Size, token: str) -> str:
        opening, closing = self.special_tokens
        return opening + token * self.token_counts(size)[0] + closing
