"""Finds the tokens that make up a reply's text, as opposed to its thoughts, calls, tags and stop string."""

from __future__ import annotations

import codecs
from dataclasses import dataclass

from ...completions.choices import Parts
from ...engine import Generation
from ...text.chat.prompting import Reading
from ...text.reply.scanning import Part
from ...text.tokenization.tokenizer import Tokenizer

#: Of a long thought or call, only this many characters are kept. No stop string holds back as many.
_KEPT_CHARACTERS = 4096


@dataclass(slots=True)
class Span:
    """Where one token lies among the characters of all tokens."""

    piece: bytes
    start: int
    end: int
    #: How many bytes of its first character belong to earlier tokens.
    shared_bytes: int
    #: Its bytes that are in the reply's text, and the place of its first character there.
    kept: bytes = b""
    offset: int = 0


class Spelling:
    """Spells tokens one after another. A character whose bytes are split belongs to each of its tokens."""

    def __init__(self) -> None:
        self._decoder, self._length = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def push(self, piece: bytes, final: bool = False) -> tuple[Span, str]:
        """Returns the token's span, and the characters that it completes."""
        start, shared = self._length, len(self._decoder.getstate()[0])
        text = self._decoder.decode(piece, final)
        self._length += len(text)
        if shared and text.startswith("\ufffd") and not 0x80 <= (piece or b"\x80")[0] < 0xC0:
            start, shared = start + 1, 0  # The bytes before it never became a character.
        end = self._length + bool(self._decoder.getstate()[0]) if piece else start
        return Span(piece, start, end, shared), text


class Alignment:
    """Reads a reply one token at a time, and looks for each piece of text in the tokens that gave it.

    The engine's thread may run ahead of the reader, so the tokens are fed to a `twin` of the generation,
    which the engine never sees.
    """

    def __init__(self, twin: Generation, reading: Reading, tokenizer: Tokenizer) -> None:
        self.twin, self.parts, self._tokenizer = twin, Parts(twin, reading), tokenizer
        markup = reading.markup
        self._spelled_out = markup.tokens if markup and markup.throughout else {}
        #: One for each token so far. The first `settled` of them will not change.
        self.spans: list[Span] = []
        self.settled = 0
        self._spelling, self._text_length = Spelling(), 0
        #: The characters that may yet turn out to be text, and where they start.
        self._pending, self._cursor = "", 0
        #: Where the latest thought or header ended, and whether a call has come since the latest text.
        self._markup_end, self._after_call = 0, False
        self._answer_tag = markup.tags.answer[0] if markup and markup.tags and markup.tags.answer else ""

    def read(self, tokens: list[int], reason: str | None) -> list[Part]:
        """Takes the next tokens, and the generation's `finish_reason` if they are its last."""
        parts = []
        for token in tokens:
            self.twin.tokens.append(token)
            piece = self._spelled_out.get(token, "").encode() or self._tokenizer.piece(token)
            span, characters = self._spelling.push(b"" if token in self.twin.end_tokens else piece)
            self.spans.append(span)
            self._pending += characters
            channels = self.twin.detokenizer and self.twin.detokenizer.channels
            opens_answer = self._answer_tag and self._pending.endswith(self._answer_tag)
            if (channels and channels.thinking) or opens_answer or token in (self._tokenizer.channels or ()):
                self._markup_end = span.end
            parts += self._read_twin(None)
        if reason:
            self._pending += self._spelling.push(b"", final=True)[1]
            self.twin.finish_reason = "length" if reason == "length" else "stop"
            parts += self._read_twin(reason)
            self._settle(self._cursor + len(self._pending))
        return parts

    def _read_twin(self, reason: str | None) -> list[Part]:
        if self.twin.watches_text:
            self.twin.detokenize(final=reason is not None)
        parts = self.parts.read(reason)
        for kind, text in parts:
            if kind == "text":
                self._locate(text)
            elif kind == "call":
                self._after_call = True
        if parts and (surplus := len(self._pending) - _KEPT_CHARACTERS) > 0:
            self._pending, self._cursor = self._pending[surplus:], self._cursor + surplus
            self._settle(self._cursor)
        return parts

    def _locate(self, text: str) -> None:
        """Text is the first match after the markup. Where that end is not known, it is the last match."""
        at = -1 if self._after_call else self._pending.find(text, max(self._markup_end - self._cursor, 0))
        if at < 0:
            at = max(self._pending.rfind(text), 0)
        start = self._cursor + at
        self._settle(start)
        for span in self.spans[self.settled :]:
            if span.piece and span.start < start + len(text):
                self._keep(span, text, start)
        self._text_length += len(text)
        self._pending, self._cursor = self._pending[at + len(text) :], start + len(text)
        self._after_call = False
        self._settle(self._cursor)

    def _keep(self, span: Span, text: str, start: int) -> None:
        """Gives a token its share of `text`, which begins at `start`."""
        first = max(span.start - start, 0)
        if not span.kept:
            span.offset = self._text_length + first
        has_start, has_end = span.start >= start, span.end <= start + len(text)
        if has_start and has_end:
            span.kept = span.piece
            return
        share = text[first : span.end - start].encode()
        span.kept += share[span.shared_bytes :] if has_start else share
        if has_end:
            # Some bytes of its last character may belong to later tokens.
            ends = (span.piece[cut:] for cut in range(len(span.piece)))
            span.kept = next(filter(span.kept.startswith, ends), span.piece)

    def _settle(self, until: int) -> None:
        while self.settled < len(self.spans) and (span := self.spans[self.settled]).end <= until:
            if not span.kept:
                span.offset = self._text_length
            self.settled += 1
