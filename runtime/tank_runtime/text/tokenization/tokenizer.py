"""Text to token ids and back."""

from __future__ import annotations

import functools
import itertools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import tokenizers

from ...errors import RequestError
from ..reply.channels import Marks, find_marks
from .spelling import BYTE_OF, check_text

if TYPE_CHECKING:
    from .template import ChatTemplate

_PIECE_CHARACTERS, _OVERLAP = 2**16, 2**9


class SpecialTokens(NamedTuple):
    #: This maps each special token's text to its id.
    ids: dict[str, int]
    #: This pattern matches the text of any special token.
    pattern: re.Pattern[str]


class Tokenizer:
    """A vocabulary with its chat templates.

    `roles` maps names such as "bos_token" to a token's text. `templates` maps "default", and perhaps
    "tool_use", to Jinja source.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, roles: Mapping[str, str], templates: Mapping[str, str]
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        known = [text for text in roles.values() if backend.token_to_id(text) is not None]
        backend.add_special_tokens([text for text in known if text not in added])
        self.backend, self.roles, self.templates = backend, dict(roles), dict(templates)
        self._pieces: dict[int, bytes] = {}

    def __getstate__(self) -> tuple[Any, ...]:
        """Leaves out the caches, and adds a setting that the library's own pickle loses."""
        return self.backend, self.backend.encode_special_tokens, self.roles, self.templates

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.backend, self.backend.encode_special_tokens, self.roles, self.templates = state
        self._pieces = {}

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Returns the ids of `text`. `add_special_tokens` adds what the model expects, but no second BOS."""
        check_text(text)
        # Unlike `encode`, the batch call lets other threads run.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        if add_special_tokens and len(ids) > 1 and ids[0] == ids[1]:
            added = encoding.special_tokens_mask
            if added[0] and not added[1]:
                return ids[1:]
        return ids

    def encode_long(self, text: str) -> Iterator[int]:
        """Yields the ids of `encode(text)` in pieces, since the library takes 150 bytes for each character.

        Pieces overlap, and are joined in the middle of a stretch on which both agree.
        """
        check_text(text)

        def placed(start: int, size: int) -> list[tuple[int, int]]:
            encoding = self.backend.encode(text[start : start + size], add_special_tokens=False)
            return [(start + at, id_) for (at, _), id_ in zip(encoding.offsets, encoding.ids, strict=True)]

        start, done, size = 0, 0, _PIECE_CHARACTERS
        tokens = placed(start, size)
        while start + size < len(text):
            seam = start + size - 2 * _OVERLAP
            restart = max((at for at, _ in tokens if at <= seam - 2 * _OVERLAP), default=start)
            following = placed(restart, _PIECE_CHARACTERS)
            ours, theirs = ([t for t in each if abs(t[0] - seam) < _OVERLAP] for each in (tokens, following))
            if ours and ours == theirs:
                yield from (id_ for at, id_ in tokens if done <= at < seam)
                start, done, size, tokens = restart, seam, _PIECE_CHARACTERS, following
            else:
                size *= 2
                tokens = placed(start, size)
        yield from (id_ for at, id_ in tokens if done <= at)

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """Returns the text of `token_ids`. Ids that only pad the model's vocabulary have none."""
        try:
            ids = [operator.index(token) for token in token_ids]
            return str(self.backend.decode(ids, skip_special_tokens=skip_special_tokens))
        except (TypeError, OverflowError):
            raise RequestError("decode takes a list of token ids, which are integers from 0 up.") from None

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """Returns the ids of a conversation. `variables`, such as `tools`, go to the chat template."""
        return self.template.encode(messages, add_generation_prompt=add_generation_prompt, **variables)

    def piece(self, token: int) -> bytes:
        """Returns a token's bytes in a text, perhaps part of a character. A special token has none."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._spell(token)
        return piece

    def _spell(self, token: int) -> bytes:
        alone = self.decode([token], skip_special_tokens=True)
        if "\ufffd" in alone:
            name = str(self.backend.id_to_token(token))
            if match := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", name):
                return bytes.fromhex(match[1])
            if all(character in BYTE_OF for character in name):
                return bytes(BYTE_OF[character] for character in name)
        # SentencePiece drops the space before a text's first token, so look at a second one.
        return self.decode([token, token], skip_special_tokens=True)[len(alone) :].encode()

    @functools.cached_property
    def special(self) -> SpecialTokens:
        added = self.backend.get_added_tokens_decoder()
        ids = {token.content: id_ for id_, token in added.items() if token.special}
        return SpecialTokens(ids, re.compile(_any_of(sorted(ids)) if ids else "(?!)"))

    @functools.cached_property
    def channels(self) -> Marks | None:
        """The tokens that mark gpt-oss's channels, or None for a model that does not use them."""
        return find_marks(self.special.ids.get)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        from .template import ChatTemplate

        return ChatTemplate(self.backend, self.roles, self.templates, self.special.pattern)


def _any_of(texts: list[str]) -> str:
    """Returns a pattern for the longest of these sorted texts. As a tree, it stays quick for thousands."""
    prefix = os.path.commonprefix(texts)  # noqa: RUF071 (these are no paths)
    rests = [text[len(prefix) :] for text in texts if text != prefix]
    branches = [_any_of(list(group)) for _, group in itertools.groupby(rests, operator.itemgetter(0))]
    if not rests:
        return re.escape(prefix)
    optional = "?" if prefix in texts else ""
    return f"{re.escape(prefix)}(?:{'|'.join(branches)}){optional}"
