"""Tokenizes a conversation in chunks, so that a new turn costs only its new messages."""

from __future__ import annotations

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator

import tokenizers

#: Smaller chunks would cost more in calls than they save.
_LEAST_CHARACTERS = 256
#: This is ten long conversations, which take about 16 MB with their tokens.
_KEPT_CHARACTERS = 2**23


class ChunkCache:
    """A tokenizer splits its text at special tokens first, so a cut before one changes no token."""

    def __init__(
        self, backend: tokenizers.Tokenizer, special: re.Pattern[str], encode: Callable[[str], list[int]]
    ) -> None:
        self._special, self._encode = special, encode
        added = backend.get_added_tokens_decoder().values()
        # The text before these tokens decides whether they match, or what they take with them.
        unsafe = {token.content for token in added if token.lstrip or token.single_word or token.normalized}
        unsafe.update(special.findall("\0".join(token.content[1:] for token in added)))
        self._cuts = set() if backend.encode_special_tokens else {token.content for token in added} - unsafe
        self._kept: OrderedDict[tuple[Hashable, str], array[int]] = OrderedDict()
        self._characters, self._lock = 0, threading.Lock()

    def encode(self, text: str, owner: Hashable) -> list[int]:
        """Owners share nothing, as the time that a request takes would tell one what another has sent."""
        tokens = array("i")
        for chunk in self._chunks(text):
            tokens += self._tokens_of((owner, chunk))
        return tokens.tolist()

    def _chunks(self, text: str) -> Iterator[str]:
        start = 0
        for match in self._special.finditer(text):
            if match.start() - start >= _LEAST_CHARACTERS and match[0] in self._cuts:
                yield text[start : match.start()]
                start = match.start()
        yield text[start:]

    def _tokens_of(self, key: tuple[Hashable, str]) -> array[int]:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key]
        tokens = array("i", self._encode(key[1]))
        with self._lock:
            if key not in self._kept:
                self._kept[key] = tokens
                self._characters += len(key[1])
            while self._characters > _KEPT_CHARACTERS:
                (_, oldest), _ = self._kept.popitem(last=False)
                self._characters -= len(oldest)
        return tokens
