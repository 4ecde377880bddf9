"""The products of an `Experts` op, as the linears that one expert would have."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from sharktank_like import ops

from .index import Size, smaller
from .recorder import Buffer, Operands


class Stage(NamedTuple):
    linear: ops.Linear
    #: These name the one or two stacks of matrices that it multiplies.
    names: tuple[str, ...]

    def operand(self, t: Operands, kind: str, index: int = 0) -> Buffer | None:
        """Returns an operand of one of its stacks, such as the "scale"."""
        return getattr(t, f"{self.names[index]}_{kind}", None)


def stages(op: ops.Experts) -> list[Stage]:
    """Gate and up, together or apart, and then down."""

    def stage(*stacks: ops.experts.Stack) -> Stage:
        (name, outputs, inputs, form), count = stacks[0], len(stacks)
        norm, gate = None if name == "down" else op.norm, op.gate if count > 1 else None
        linear = ops.Linear(inputs, (outputs,) * count, form, op.dtype, op.dtype, norm, op.bias, gate)
        if op.joint and name == "up":
            linear = replace(linear, activation=op.gate)
        return Stage(linear, tuple(stack.name for stack in stacks))

    *first, down = op.stacks
    return [stage(*first), stage(down)] if op.joint else [stage(stack) for stack in op.stacks]


def most_tiles(routing: ops.Routing, rows: Size, height: int) -> Size:
    """Bounds the number of tiles, each of which has at most `height` choices of one expert."""
    choices = rows * routing.chosen
    return smaller(choices, choices // height + routing.experts)
