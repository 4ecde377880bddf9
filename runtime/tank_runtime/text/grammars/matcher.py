"""A grammar as masks over the vocabulary."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ...errors import RequestError
from ..tokenization.tokenizer import Tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)


class _Vocabulary:
    """What `TokenizerWrapper` reads. A grammar then sees exactly the bytes that a reply's text will have."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int], markup: Mapping[int, str]
    ) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, eos_token_ids[0]
        other = {token: text.encode() for token, text in markup.items()} | dict.fromkeys(eos_token_ids, b"")
        pieces = [other.get(token, tokenizer.piece(token)) for token in range(vocab_size)]
        self._pieces = dict(enumerate(pieces))
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        self.tokens = [piece or b"<%d>" % token for token, piece in enumerate(pieces)]
        self._id_of = {piece: token for token, piece in enumerate(pieces) if piece}
        self._longest = max(map(len, pieces))

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell `data` inside a text: the usual ones if they do, or else the longest."""
        ids = self._tokenizer.encode(data.decode(errors="ignore"))
        if all(pieces := [self._pieces.get(token, b"") for token in ids]) and b"".join(pieces) == data:
            return ids
        ids, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            end = next((end for end in ends if data[start:end] in self._id_of), None)
            if end is None:
                break
            ids.append(self._id_of[data[start:end]])
            start = end
        return ids


class Matcher:
    """A grammar and a place in it. `start` gives each sequence a copy of its own.

    The tokens in `ends` are allowed wherever `eos` is.
    """

    def __init__(self, matcher: LLMatcher, eos: int, ends: Sequence[int], mask: bytes | None = None) -> None:
        self._matcher, self._eos, self._ends = matcher, eos, ends
        self.mask = mask or self._next_mask()

    def start(self) -> Matcher:
        return Matcher(self._matcher.deep_copy(), self._eos, self._ends, self.mask)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.mask = self._next_mask()

    def wait(self, seconds: float) -> None:
        """Its mask is never late."""

    def _next_mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().partition("\n")[0]
            raise RequestError(f"The schema, regex or grammar cannot be enforced: {cause[:500]}")
        if not (self._ends and mask[self._eos // 8] >> self._eos % 8 & 1):
            return mask
        wider = bytearray(mask)
        for token in self._ends:
            wider[token // 8] |= 1 << token % 8
        return bytes(wider)


class Grammars:
    """Compiles for one model. The first grammar takes longer, as it indexes the vocabulary.

    The special tokens in `markup` count as their text.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int], markup: Mapping[int, str]
    ) -> None:
        self._tokenizer, self._vocab_size, self._eos_token_ids = tokenizer, vocab_size, list(eos_token_ids)
        self._markup = markup
        self._index: LLTokenizer | None = None

    def compile(self, lark: str, stops: Sequence[str] = ()) -> Matcher:
        """A special token that is one of `stops` may end a reply, as EOS does."""
        if not self._eos_token_ids:
            raise RequestError("This model has no EOS token, so it cannot end a constrained reply.")
        if self._index is None:
            vocabulary = _Vocabulary(self._tokenizer, self._vocab_size, self._eos_token_ids, self._markup)
            self._index = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=self._eos_token_ids)
        special = self._tokenizer.special.ids
        ends = [special[stop] for stop in stops if special.get(stop, self._vocab_size) < self._vocab_size]
        ends = [token for token in ends if token not in self._markup]
        matcher = LLMatcher(self._index, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
        return Matcher(matcher, self._eos_token_ids[0], ends)
