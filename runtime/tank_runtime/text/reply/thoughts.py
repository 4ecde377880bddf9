"""Thoughts between tags, before the answer."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .scanning import Part, Scanner, Wait


class Tags(NamedTuple):
    opening: str
    closing: str
    #: Some models also wrap the answer that follows, in these two tags.
    answer: tuple[str, ...] = ()


_TAGS = (
    Tags("<think>", "</think>", ("<response>", "</response>")),  # Granite 3.3
    Tags("<think>", "</think>"),
    Tags("[THINK]", "[/THINK]"),  # Ministral 3
    Tags("<|channel>thought", "<channel|>"),  # Gemma 4
)


def find_tags(template: str) -> Tags | None:
    """Returns the tags that a chat template's source names."""
    named = (tags for tags in _TAGS if tags.opening in template or tags.closing in template)
    return next((tags for tags in named if all(tag in template for tag in tags.answer)), None)


class Markup(NamedTuple):
    """What a reply may hold besides its answer."""

    #: The special tokens among its tags, with their text. They count as that text until the answer begins.
    tokens: Mapping[int, str]
    #: Whether they count as text in the answer too, as they must if a grammar or a reader of calls sees it.
    throughout: bool
    tags: Tags | None = None
    #: Whether the prompt has opened the thought.
    thinking: bool = False
    #: Inside a thought, a call begins with this text followed by one of `call_names`. The text alone is only
    #: the model's talk about calls.
    call_head: str = ""
    call_names: Sequence[str] = ()


class Thoughts:
    """Sorts the text of one reply, as `Channels` does. The blanks around a thought are dropped."""

    def __init__(self, markup: Markup) -> None:
        self._markup, self._scanner = markup, Scanner(self._parse)
        #: Whether the latest text was part of a thought, and whether the last tag has passed.
        self.thinking, self.answering = markup.thinking, False
        #: If the answer began with a call inside the thought, this is the closing tag that may still come.
        self.awaited_tag = ""
        #: The parts that are not the answer. Another thread may take from it.
        self.asides: deque[Part] = deque()

    @property
    def within_tag(self) -> bool:
        """Whether the latest text may be the start of a tag."""
        return bool(self._scanner.held.strip())

    def push(self, token: int | None, text: str) -> str:
        """Returns as much of a token's `text` as belongs to the answer. The last `token` is None."""
        if self.answering:
            return text
        parts = self._scanner.push(text, token is None)
        self.asides += [part for part in parts if part[0] != "text"]
        return "".join(text for kind, text in parts if kind == "text")

    def _parse(self, scan: Scanner) -> Wait[None]:
        assert self._markup.tags
        opening, closing, answer = self._markup.tags
        if self.thinking or (yield from scan.takes(opening)) or (yield from scan.takes("\n" + opening)):
            scan.kind_at_end, self.thinking = None, True
            yield from scan.span(r"\s")
            scan.kind_at_end = "thought"
            if (yield from self._pass_thought(scan, closing)):
                self.awaited_tag = closing
            scan.kind_at_end, self.thinking = None, False
            yield from scan.span(r"\n")
            scan.kind_at_end = "text"
            if answer and (yield from scan.takes(answer[0])):
                yield from scan.pass_until(answer[1], "text")
        self.answering = True
        yield from scan.pass_all()

    def _pass_thought(self, scan: Scanner, closing: str) -> Wait[bool]:
        """Moves past the closing tag and returns False, or moves up to a call and returns True."""
        head = self._markup.call_head
        ends = [closing, head] if head else [closing]
        while (yield from scan.pass_before(ends, "thought", trim=True)) != closing:
            blanks = yield from scan.span(r"\s")
            if (yield from scan.sees_any(head + name for name in self._markup.call_names)):
                return True
            scan.emit("thought", blanks + scan.take(1))
        yield from scan.until(closing)
        return False
