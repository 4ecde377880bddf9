"""The text of a completion, one token at a time."""

from __future__ import annotations

import codecs
import copy
from collections.abc import Sequence

from .reply.channels import Channels, opens_reply
from .reply.stops import Search, Stops
from .reply.thoughts import Markup, Thoughts
from .tokenization.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
#: No decoded text has surrogates, so one can stand for a special token while stop strings are looked for.
_MARKS = range(0xD800, 0xE000)


class Detokenizer:
    """Gives the text that continues `prompt`, up to the first stop string.

    It holds back an unfinished character, and text that may turn out to begin a stop string. A special token
    adds no text, and matches only where a stop string spells all of it. Of a reply in channels, or one whose
    `markup` has tags for thoughts, the text is the answer alone.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str] = (),
        markup: Markup | None = None,
        min_tokens: int = 0,
    ) -> None:
        """Stop strings are looked for only after `min_tokens` tokens."""
        self._tokens_before_stops = min_tokens
        self._tokenizer, self._markup = tokenizer, markup or Markup({}, False)
        self._starts_text = not any(map(tokenizer.piece, reversed(prompt)))
        marks = tokenizer.channels
        self._channel_marks = marks if marks and opens_reply(marks, prompt, tokenizer.piece) else None
        self._marks: dict[int, str] = {}
        self._stops = [Stops(stop)] if stop else []
        if any(map(tokenizer.special.pattern.search, stop)):
            marked = [tokenizer.special.pattern.sub(lambda match: self._mark(match[0]), s) for s in stop]
            self._stops.insert(0, Stops([*stop, *marked]))
        self._unmarked = dict.fromkeys(map(ord, self._marks.values()))
        self._start()

    def _mark(self, special: str) -> str:
        mark = chr(_MARKS[len(self._marks) % len(_MARKS)])
        return self._marks.setdefault(self._tokenizer.special.ids[special], mark)

    def _start(self) -> None:
        self._utf8, self._searches = _Utf8Decoder("replace"), list(map(Search, self._stops))
        self.channels: Channels | Thoughts | None = None
        if self._channel_marks:
            self.channels = Channels(self._channel_marks)
        elif self._markup.tags:
            self.channels = Thoughts(self._markup)
        #: Whether a stop string has appeared. Nothing follows it.
        self.stopped = False
        self.thought_tokens = 0

    @property
    def stop_string(self) -> str:
        """The stop string that has appeared, or ""."""
        found = next((search.found for search in self._searches if search.stopped), "")
        return found.translate(
            {ord(mark): self._tokenizer.decode([id_]) for id_, mark in self._marks.items()}
        )

    @property
    def cut_off(self) -> str:
        """What the model wrote from the stop string on, or ""."""
        return next((search.cut_off for search in self._searches if search.stopped), "")

    def twin(self) -> Detokenizer:
        """Returns a detokenizer for another reply to the same request. Call it before `push`."""
        twin = copy.copy(self)
        twin._start()
        return twin

    def push(self, token: int) -> str:
        """Returns the text that is certain once `token` has come."""
        markup, channels = self._markup, self.channels
        self._tokens_before_stops -= 1
        if token in markup.tokens and (markup.throughout or (channels and not channels.answering)):
            piece = markup.tokens[token].encode()
        elif token in self._marks:
            if channels:
                channels.push(token, "")
            return self._until_stop(self._marks[token], False)
        else:
            piece = self._tokenizer.piece(token)
        if self._starts_text and piece:
            self._starts_text = False
            if not self._tokenizer.decode([token]).startswith(" "):
                piece = piece.removeprefix(b" ")
        text = self._utf8.decode(piece)
        if channels:
            text = channels.push(token, text)
            self.thought_tokens += channels.thinking
        return self._until_stop(text, False) if self._searches else text

    def flush(self) -> str:
        """Returns what was held back when the tokens ended."""
        text = self._utf8.decode(b"", final=True)
        return self._until_stop(self.channels.push(None, text) if self.channels else text, True)

    def _until_stop(self, text: str, final: bool) -> str:
        """With marks there are two searches: the second is for a plain string that a mark interrupts."""
        if self._tokens_before_stops >= 0 and self._searches and not final:
            return text.translate(self._unmarked)
        for search in self._searches:
            text = search.push(text, final or self.stopped)
            self.stopped |= search.stopped
            if self._marks:
                text = text.translate(self._unmarked)
        return text
