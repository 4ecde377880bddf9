"""A picture that is ready for the model."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Picture:
    """What the tower reads in one pass: a resized picture, or one of its tiles."""

    #: `[height, width, 3]` in RGB. Both sides are multiples of the tower's `token_side`.
    pixels: NDArray[np.uint8]
    #: From this place in the prompt on, each of the tower's `token_id` stands for one square of the picture,
    #: row by row, until all have one. Other tokens, such as the ends of rows, may come between them.
    start: int

    @functools.cached_property
    def digest(self) -> bytes:
        """A hash of the content. It is a strong one, since a collision would mix up users' pictures."""
        digest = hashlib.sha256(repr(self.pixels.shape).encode())
        digest.update(np.ascontiguousarray(self.pixels).data)
        return digest.digest()
