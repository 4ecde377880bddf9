"""How a model writes its tool calls."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .arguments import JSON_ARGUMENTS, Arguments

#: Mistral's templates take only ids of nine letters or digits.
EXAMPLE_ID = "123456789"


@dataclass(frozen=True)
class CallFormat:
    """A call is `head`, the name, `middle`, the arguments and `tail`. A run of calls is between `opening`
    and `closing`, with `separator` from one to the next.
    """

    #: How a run of calls starts. Once a model has written it in its answer, it is making a call.
    trigger: str
    head: str
    middle: str
    tail: str
    separator: str = ""
    opening: str = ""
    closing: str = ""
    arguments: Arguments = JSON_ARGUMENTS
    #: Whether calls may follow text and each other. If not, a reply is either text or one call.
    tagged: bool = True
    #: A special token that may come before the call.
    leading_token: str = ""
    #: If set, the name may be followed by this and by an id of the model's choosing.
    id_marker: str = ""
    #: Whether that id is always there, and is the call's number in the conversation.
    numbered: bool = False
    #: A template that writes no calls, and never names the trigger, shows by this text that it is meant.
    cue: str = ""

    @property
    def after_trigger(self) -> str:
        """The text between the trigger and the first name."""
        return (self.opening + self.head).removeprefix(self.trigger)

    def spell(self, *calls: tuple[str, Any]) -> str:
        """Each call is a name and its arguments."""
        middle = self.id_marker + EXAMPLE_ID + self.middle if self.id_marker else self.middle
        spelled = (
            self.head + name + middle + self.arguments.spell(given) + self.tail for name, given in calls
        )
        return self.opening + self.separator.join(spelled) + self.closing

    def markup(self, names: Iterable[str]) -> list[str]:
        """The texts that a reply without calls must not hold. An untagged call is told by its name."""
        if self.tagged:
            return [self.trigger, *re.findall("<[^<>]+>", self.tail + self.closing)[-1:]]
        heads = [self.head + name + self.middle for name in dict.fromkeys(names) if len(name) <= 128]
        return [self.leading_token, *heads[:256]] if heads else []
