"""Pictures in a chat's prompt.

Each picture becomes a numbered mark in its message's text, so that the edits in reshaping.py need not know of
pictures. The template gets the marks as parts, and writes its placeholders for them. Each picture's tokens
take their place at the end, when its size is known.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import secrets
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from ...bundle.tower import Tower
from ...errors import RequestError, SourceError
from ...media.reading import MOST_PICTURES
from ..messages import FieldError, Message, PicturePart, TextPart, unreadable
from ..tokenization.template import PICTURE
from ..tokenization.tokenizer import Tokenizer
from .reshaping import Messages

if TYPE_CHECKING:
    from ...media.decoding import Size

#: No client can guess this, and digits survive a template's `lower`, `trim` and `tojson`.
_PREFIX = f"{secrets.randbits(96):029d}"
_MARK = re.compile(rf"{_PREFIX}(\d{{4}})")


def _mark(number: int | str) -> str:
    return f"{_PREFIX}{number:0>4}"


def with_marks(messages: list[Message], reads_pictures: bool) -> list[Message]:
    """Returns the messages with text in place of their pictures."""
    if not (count := sum(len(message.pictures) for message in messages)):
        return messages
    if reads_pictures and count > MOST_PICTURES:
        raise FieldError(f"A conversation may have {MOST_PICTURES} pictures, not {count}.", "messages")
    numbers = itertools.count()

    def as_text(message: Message) -> Message:
        def text() -> str:
            if reads_pictures:
                return _mark(next(numbers))
            return unreadable("image", message.role, "messages", "this model reads only text")

        assert isinstance(message.content, list)
        parts = [TextPart(text()) if isinstance(each, PicturePart) else each for each in message.content]
        return msgspec.structs.replace(message, content=parts)

    return [as_text(message) if message.pictures else message for message in messages]


class PicturePrompts:
    def __init__(self, tokenizer: Tokenizer, tower: Tower) -> None:
        from ...media.processors import processor_for  # Only pictures need Pillow, which is slow to import.

        self._tokenizer, self.processor = tokenizer, processor_for(tower)
        self._token: str = tokenizer.backend.id_to_token(tower.token_id) or f"of id {tower.token_id}"
        for token in (self._token, *self.processor.special_tokens):
            if tokenizer.backend.token_to_id(token) is None:
                raise SourceError(f"The tokenizer has no token {token}, which a picture's prompt needs.")

    def render(self, render: Callable[[Messages], str], messages: Messages) -> str:
        """Returns what `render` gives, with each picture's mark in place of its placeholder.

        Many templates take pictures only from the user, and some take none. The others are written where
        they stand in the text.
        """
        opening, closing = self.processor.frame

        def framed(text: str) -> str:
            return _MARK.sub(lambda mark: opening + mark[0] + closing, text)

        for roles in ({message["role"] for message in messages}, {"user"}):
            given = [each | {"content": _parts(each["content"])} if each["role"] in roles else each
                     for each in messages]  # fmt: skip
            numbers = _MARK.findall("\n".join(each["content"] for each in messages if each["role"] in roles))
            with contextlib.suppress(RequestError):
                first, *rest = framed(render(given)).split(self.processor.placeholder or self._token)
                if len(rest) == len(numbers):
                    return first + "".join(_mark(n) + text for n, text in zip(numbers, rest, strict=True))
        return framed(render(messages))

    def tokenize(
        self, text: str, sizes: Sequence[Size], owner: Hashable | None = None
    ) -> tuple[list[int], list[tuple[int, list[int]]]]:
        """Returns the tokens, and in their order each picture's number with the starts of its tiles."""
        numbers = list(map(int, _MARK.findall(text)))
        if lost := set(range(len(sizes))) - set(numbers):
            raise FieldError(f"The chat template leaves out picture {min(lost) + 1}.", "messages")
        text = _MARK.sub(lambda mark: self.processor.text(sizes[int(mark[1])], self._token), text)
        tokens = self._tokenizer.template.tokenize(text, owner)
        places = np.flatnonzero(np.array(tokens) == self.processor.tower.token_id)
        counts = [self.processor.token_counts(sizes[number]) for number in numbers]
        if len(places) != sum(map(sum, counts)):
            raise FieldError(f"A chat with pictures cannot have the text {self._token} in it.", "messages")
        firsts = itertools.accumulate(itertools.chain(*counts), initial=0)
        starts = [[int(places[next(firsts)]) for _ in tiles] for tiles in counts]
        return tokens, list(zip(numbers, starts, strict=True))


def _parts(content: str) -> str | list[object]:
    first, *rest = _MARK.split(content)[::2]
    if not rest:
        return content
    parts = [first, *itertools.chain.from_iterable((PICTURE, text) for text in rest)]
    return [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts if each]
