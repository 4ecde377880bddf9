"""Where a prompt's pictures are among its tokens."""

from __future__ import annotations

import bisect
from collections import abc
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bundle.tower import Tower
from ...errors import RequestError
from ...media.picture import Picture


class Span(NamedTuple):
    """A picture, and the position of each of its rows. Tokens of text may lie between those."""

    picture: Picture
    digest: bytes
    positions: NDArray[np.intp]
    start: int
    end: int


class PromptPictures:
    """The choices of a request share one. It never changes."""

    def __init__(self, tower: Tower, tokens: NDArray[np.integer], pictures: abc.Sequence[Picture]) -> None:
        """Raises `RequestError` unless the tower can read each picture and the prompt has its tokens."""
        self.spans: list[Span] = []
        #: For each position, how far RoPE's is from it on each axis. Later positions are as the last one.
        self.offsets = np.zeros((len(tokens) if tower.three_axes else 0, 3), np.int32)
        marked, end, shift = np.flatnonzero(tokens == tower.token_id), 0, 0
        for number, picture in enumerate(pictures, 1):
            height, width = _squares(tower, picture, number)
            positions = marked[np.searchsorted(marked, picture.start) :][: height * width]
            if picture.start < end or len(positions) < height * width:
                raise RequestError(
                    f"Picture {number} needs {height * width} of the token {tower.token_id} in the prompt, "
                    "from its start on and after those of the picture before."
                )
            start, last_end, end = int(positions[0]), end, int(positions[-1]) + 1
            if (tower.three_axes or tower.two_way) and end - start > len(positions):
                raise RequestError(f"This model takes no other tokens between those of picture {number}.")
            self.spans.append(Span(picture, picture.digest, positions, start, end))
            if tower.three_axes:
                # A picture takes one step in time, and text goes on after its longer side.
                index = np.arange(height * width)
                self.offsets[last_end:start] = shift
                self.offsets[start:end] = (
                    shift + np.stack([0 * index, *divmod(index, width)], 1) - index[:, None]
                )
                shift += max(height, width) - height * width
        self.offsets[end:] = shift
        if end == len(tokens):
            raise RequestError("The prompt must have a token after its last picture.")

    def within(self, start: int, end: int) -> list[Span]:
        """Those that reach into these positions."""
        first = bisect.bisect_right(self.spans, start, key=attrgetter("end"))
        return self.spans[first : bisect.bisect_left(self.spans, end, key=attrgetter("start"))]

    def fingerprint(self, start: int, end: int) -> bytes:
        """What the state of these positions depends on, besides their tokens and all that comes before."""
        return b"".join(
            span.digest + np.int64(len(own)).tobytes() + own.astype(np.int64).tobytes()
            for span in self.within(start, end)
            for own in [span.positions[slice(*np.searchsorted(span.positions, (start, end)))]]
        )


def _squares(tower: Tower, picture: Picture, number: int) -> tuple[int, int]:
    """Returns a picture's height and width in tokens."""
    pixels, side = getattr(picture, "pixels", None), tower.token_side
    if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise RequestError(f"Picture {number} must be a Picture with uint8 pixels of [height, width, 3].")
    height, width = pixels.shape[:2]
    said = f"Picture {number} is {width} by {height} pixels"
    if tower.image_size and not height == width == tower.image_size:
        raise RequestError(f"{said}, and this model reads {tower.image_size} by {tower.image_size}.")
    if height % side or width % side or not pixels.size:
        raise RequestError(f"{said}, and both must be positive multiples of {side}.")
    if 0 < tower.most_tokens < height * width // side**2:
        raise RequestError(f"{said}, which is more than this model's {tower.most_tokens} squares of {side}.")
    return height // side, width // side
