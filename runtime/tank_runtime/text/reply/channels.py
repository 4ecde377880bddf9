"""gpt-oss's replies: messages in channels, which hold its thoughts, its answer and its calls.

    <|channel|>analysis<|message|>THOUGHTS<|end|><|start|>assistant<|channel|>final<|message|>ANSWER<|return|>

A call is a message whose header has `to=functions.NAME`, and it ends with `<|call|>`.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from .scanning import Part

_LONGEST_HEADER = 1024
#: An aside is any part of a reply but its answer's text.
Aside = Part


class Marks(NamedTuple):
    """The ids of the tokens in `TEXTS`."""

    start: int
    channel: int
    constrain: int
    message: int
    end: int
    call: int
    finish: int


TEXTS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")


def find_marks(id_of: Callable[[str], int | None]) -> Marks | None:
    """Returns None for a vocabulary that has no channels."""
    ids = [token for token in map(id_of, TEXTS) if token is not None]
    return Marks(*ids) if len(ids) == len(TEXTS) else None


def ending_replies(ids: Sequence[int], marks: Marks | None) -> tuple[int, ...]:
    """Corrects a model's EOS ids: with channels a call ends a reply, and the end of a message does not."""
    kept = [token for token in ids if not marks or token != marks.end]
    return tuple(dict.fromkeys([*kept, marks.finish, marks.call] if marks else kept))


def opens_reply(marks: Marks, prompt: Sequence[int], piece: Callable[[int], bytes]) -> bool:
    """Whether the prompt ends as a chat template leaves it."""
    tail = list(prompt[-len("assistant") - 1 :])[::-1]
    return marks.start in tail and b"".join(map(piece, tail[: tail.index(marks.start)][::-1])) == b"assistant"


class Channels:
    """Sorts the text of one reply."""

    #: A tag here is always one token, so the text never stops inside one.
    within_tag = False

    def __init__(self, marks: Marks) -> None:
        self._marks, self._header = marks, ""
        self._within: Literal["header", "answer", "thought", "arguments"] = "header"
        #: These are the parts that are not the answer. Another thread may take from it.
        self.asides: deque[Aside] = deque()

    @property
    def thinking(self) -> bool:
        return self._within == "thought"

    @property
    def answering(self) -> bool:
        return self._within == "answer"

    def push(self, token: int | None, text: str) -> str:
        """Returns as much of a token's `text` as belongs to the answer."""
        marks = self._marks
        if token in (marks.end, marks.start) or (token == marks.channel and self._within != "header"):
            self._within, self._header = "header", ""
        if self._within == "answer":
            return text
        if self._within != "header":
            if text:
                self.asides.append((self._within, text))
        elif token == marks.message:
            self._open()
        elif len(self._header) < _LONGEST_HEADER and token is not None:
            self._header += " #" if token == marks.channel else " " if token == marks.constrain else text
        else:
            # No message followed. A reply that never named a channel is a plain answer.
            plain = "" if re.search(" #| to=|^assistant", self._header) else self._header + text
            self._within = "answer" if plain else "thought"
            return plain
        return ""

    def _open(self) -> None:
        if called := re.search(r"to=functions\.(\S+)", self._header):
            self._within = "arguments"
            self.asides.append(("call", called[1]))
        else:
            # What it says to its built-in tools, which nobody runs, is part of its thinking.
            self._within = "thought" if re.search("#analysis|to=", self._header) else "answer"
