"""Thoughts between tags, before the answer."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from .scanning import Part, Scanner, Wait


class Tags(NamedTuple):
    opening: str
    closing: str
    #: Around the answer that follows, if the model wraps that too.
    answer: tuple[str, ...] = ()


_TAGS = (
    Tags("<think>", "</think>", ("<response>", "</response>")),  # Granite 3.3
    Tags("<think>", "</think>"),
    Tags("[THINK]", "[/THINK]"),  # Ministral 3
    Tags("<|channel>thought", "<channel|>"),  # Gemma 4
)


def find_tags(template: str) -> Tags | None:
    """Those that a chat template's source names."""
    named = (tags for tags in _TAGS if tags.opening in template or tags.closing in template)
    return next((tags for tags in named if all(tag in template for tag in tags.answer)), None)


class Markup(NamedTuple):
    """What a reply may hold besides its answer."""

    #: The special tokens among its tags, with their text. They count as that text until the answer begins.
    tokens: Mapping[int, str]
    #: Whether they do in the answer too, as they must where a grammar or a reader of calls looks at it.
    throughout: bool
    tags: Tags | None = None
    #: Whether the prompt has opened the thought.
    thinking: bool = False


def thought_rules(tags: Tags, thinking: bool) -> list[str]:
    """`thoughts`, for the start of a reply. It takes what `Thoughts` does, and needs `TEXT`."""
    closed = [f"thought[lazy]: TEXT {json.dumps(tags.closing)}", r"closed: thought /\n{1,2}/?"]
    if thinking:
        return ["thoughts: closed", *closed]
    return ["thoughts: (opened closed)?", rf"opened[lazy]: /\n?/ {json.dumps(tags.opening)}", *closed]


class Thoughts:
    """Sorts the text of one reply, as `Channels` does. The blanks around a thought belong to nothing."""

    def __init__(self, tags: Tags, thinking: bool) -> None:
        self._tags, self._opened, self._scanner = tags, thinking, Scanner(self._parse)
        #: Whether the latest text was part of a thought, and whether the last tag has passed.
        self.thinking, self.answering = thinking, False
        #: What is not the answer. Another thread may take from it.
        self.asides: deque[Part] = deque()

    def push(self, token: int | None, text: str) -> str:
        """As much of a token's `text` as belongs to the answer. The last `token` is None."""
        if self.answering:
            return text
        parts = self._scanner.push(text, token is None)
        self.asides += [part for part in parts if part[0] != "text"]
        return "".join(text for kind, text in parts if kind == "text")

    def _parse(self, scan: Scanner) -> Wait[None]:
        opening, closing, answer = self._tags
        if self._opened or (yield from scan.takes(opening)) or (yield from scan.takes("\n" + opening)):
            scan.rest, self.thinking = None, True
            yield from scan.span(r"\s")
            scan.rest = "thought"
            yield from scan.pass_until(closing, "thought", trim=True)
            scan.rest, self.thinking = None, False
            yield from scan.span(r"\n")
            scan.rest = "text"
            if answer and (yield from scan.takes(answer[0])):
                yield from scan.pass_until(answer[1], "text")
        self.answering = True
        yield from scan.pass_all()
