"""What the backends' plans for the indexer share."""

from __future__ import annotations

from sharktank_like import ops

from .index import Size, smaller
from .recorder import Operands

#: At most this many rows have their scores in memory at once. With more, each program takes several rows.
MOST_ROWS = 256


def capacity(op: ops.Indexer, t: Operands) -> Size:
    """Returns the most keys that a row of this step can have to score."""
    return smaller(t.pages.shape[0] * op.cache.page_size, op.longest)
