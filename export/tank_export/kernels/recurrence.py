"""What the plans of recurrent layers share: where an op has the inputs of its convolution, and its state."""

from __future__ import annotations

from typing import NamedTuple

from sharktank_like import ops


class StateLayout(NamedTuple):
    """A layer's share of a page has `matrices` elements, and then the inputs as `[taps, channels]`."""

    layers: int
    page_size: int
    matrices: int
    taps: int
    channels: int
    #: The convolution reads `channels` columns from `first_column` on, in rows of `row_width`.
    row_width: int
    first_column: int
    #: Unless this is 0, they are first multiplied by the columns that start here.
    factor_column: int = 0


def state_layout(op: ops.Recurrence) -> StateLayout:
    sizes = op.layers, op.page_size
    if isinstance(op, ops.ShortConv):
        return StateLayout(*sizes, 0, op.taps, op.channels, 3 * op.channels, 0, 2 * op.channels)
    if isinstance(op, ops.Mamba2):
        return StateLayout(*sizes, op.width * op.state_size, op.taps, op.channels, op.row_width, op.width)
    return StateLayout(*sizes, op.width * op.key_dim, op.taps, op.channels, op.channels + op.width, 0)
