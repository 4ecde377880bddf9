"""The text of a completion, one token at a time."""

from __future__ import annotations

import codecs
from collections.abc import Sequence

from .tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Gives the text that continues `prompt`, up to the first stop string.

    It holds back an unfinished character, and text that may turn out to begin a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str] = ()) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._utf8 = _Utf8Decoder("replace")
        self._starts_text = not any(map(tokenizer.piece, reversed(prompt)))
        self._held = ""
        #: Whether a stop string has appeared. Nothing follows it.
        self.stopped = False

    def push(self, token: int) -> str:
        """The text that `token` settles."""
        piece = self._tokenizer.piece(token)
        if self._starts_text and piece:
            self._starts_text = False
            if not self._tokenizer.decode([token]).startswith(" "):
                piece = piece.removeprefix(b" ")
        text = self._utf8.decode(piece)
        return self._until_stop(text) if self._stop else text

    def flush(self) -> str:
        """What was held back when the tokens ended."""
        text = self._until_stop(self._utf8.decode(b"", final=True))
        held, self._held = self._held, ""
        return text + held

    def _until_stop(self, new: str) -> str:
        if self.stopped:
            return ""
        text = self._held + new
        # The one that ends first wins, so the result does not depend on where tokens begin.
        found = [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        settled = len(text)
        for stop in self._stop:
            at = text.find(stop[0], 0, settled)
            while at >= 0 and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1, settled)
            if at >= 0:
                settled = at
        self._held = text[settled:]
        return text[:settled]
