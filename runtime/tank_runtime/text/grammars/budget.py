"""Ends a thought that has used up its tokens."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..reply.channels import Channels, Marks
from ..reply.thoughts import Markup, Thoughts


class ThinkingBudget(NamedTuple):
    tokens: int
    #: How the model sets its thoughts apart.
    markup: Markup | Marks


class ThoughtCounter:
    """Follows one reply, and says which token it must take next once its budget is spent."""

    def __init__(self, budget: ThinkingBudget, closing: Sequence[int], piece: Callable[[int], bytes]) -> None:
        self._budget, self._closing, self._piece = budget, closing, piece
        self._reader = (
            Channels(budget.markup) if isinstance(budget.markup, Marks) else Thoughts(budget.markup)
        )
        self._left, self._forced = budget.tokens, deque[int]()

    def restarted(self) -> ThoughtCounter:
        return ThoughtCounter(self._budget, self._closing, self._piece)

    def accept(self, token: int) -> None:
        self._left -= self._reader.thinking
        self._reader.push(token, self._piece(token).decode(errors="replace"))
        if self._forced:
            self._forced.popleft()

    def forced_token(self, allows: Callable[[int], bool]) -> int | None:
        """The grammar `allows` no closing tag in the middle of a character, so that is finished first."""
        if not self._forced and self._left <= 0 and self._reader.thinking and not self._reader.within_tag:
            self._forced.extend(self._closing)
        if self._forced and not allows(self._forced[0]):
            self._forced.clear()
        return self._forced[0] if self._forced else None
