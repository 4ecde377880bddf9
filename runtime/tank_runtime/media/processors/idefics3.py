"""SmolVLM and Idefics3 read a picture as a grid of square tiles, and then once more as a single square."""

from __future__ import annotations

import math

from PIL import Image

from ...bundle.tower import Tower
from ..decoding import Size
from .base import Processor

_BORDER = "<fake_token_around_image>"
_LONGEST_SIDE = 4096


class Idefics3(Processor):
    default_filter = Image.Resampling.LANCZOS
    special_tokens = (_BORDER,)

    def __init__(self, tower: Tower) -> None:
        super().__init__(tower)
        self._tile = self._count("max_image_size.longest_edge", tower.image_size)
        if self._tile != tower.image_size:
            self._refuse("max_image_size", self._tile)
        self._longest = self._count("size.longest_edge", 4 * self._tile)
        self._splits = tower.processor.get("do_image_splitting") is not False

    def tile_sizes(self, size: Size) -> list[Size]:
        count = math.prod(self._grid(size))
        return [(self._tile, self._tile)] * (count + 1 if count > 1 else 1)

    def text(self, size: Size, token: str) -> str:
        (columns, rows), tile = self._grid(size), token * (self._tile // self.side) ** 2
        whole = f"{_BORDER}<global-img>{tile}{_BORDER}"
        if columns == rows == 1:
            return whole
        lines = (
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        )
        return "\n".join(lines) + "\n\n" + whole

    def _cut(self, image: Image.Image) -> list[Image.Image]:
        (columns, rows), side = self._grid(image.size), self._tile
        # One resize in place of these two would give other pixels than the model was trained on.
        image = image.resize(self._scaled(image.size), self._filter)
        image = image.resize((columns * side, rows * side), self._filter)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
        if len(tiles) > 1:
            tiles.append(image.resize((side, side), self._filter))
        return tiles

    def _scaled(self, size: Size) -> Size:
        """The size with the configured longest side, and an even shorter one."""
        width, height = _with_longest(size, self._longest)
        if size[0] >= size[1]:
            height += height % 2
        else:
            width += width % 2
        size = max(width, 1), max(height, 1)
        width, height = _with_longest(size, _LONGEST_SIDE) if max(size) > _LONGEST_SIDE else size
        return max(width, 1), max(height, 1)

    def _grid(self, size: Size) -> Size:
        """The numbers of columns and of rows."""
        if not self._splits:
            return 1, 1
        scaled = self._scaled(size)
        width, height = _with_longest(scaled, math.ceil(max(scaled) / self._tile) * self._tile)
        return max(math.ceil(width / self._tile), 1), max(math.ceil(height / self._tile), 1)


def _with_longest(size: Size, longest: int) -> Size:
    ratio = size[0] / size[1]
    return (longest, int(longest / ratio)) if ratio >= 1 else (int(longest * ratio), longest)
