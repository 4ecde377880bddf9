"""A grammar as masks over the vocabulary."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ...errors import RequestError
from ..reply.channels import Marks
from ..tokenization.tokenizer import Tokenizer
from .budget import ThinkingBudget, ThoughtCounter

#: Any of an object's thousands of properties may come next, which is more than the default limits allow for.
_LIMITS = LLParserLimits(max_items_in_row=25_000, step_max_items=500_000, verbose_errors=False)
#: An agent sends the same tools with each turn, so its grammar is compiled once.
_KEPT_GRAMMARS = 4
#: llguidance recurses along a chain of rules, and a stack that overflows would end the process.
_RULES_ON_ANY_STACK, _LARGE_STACK_BYTES = 200, 256 << 20


class _Vocabulary:
    """What `TokenizerWrapper` reads. A grammar then sees exactly the bytes that a reply's text will have."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int], markup: Mapping[int, str]
    ) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, eos_token_ids[0]
        other = {token: text.encode() for token, text in markup.items()} | dict.fromkeys(eos_token_ids, b"")
        pieces = [other.get(token, tokenizer.piece(token)) for token in range(vocab_size)]
        self.pieces = dict(enumerate(pieces))
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        self.tokens = [piece or b"<%d>" % token for token, piece in enumerate(pieces)]
        self._id_of = {piece: token for token, piece in enumerate(pieces) if piece}
        self._longest = max(map(len, pieces))

    def __call__(self, data: bytes) -> list[int]:
        """Spells `data` inside a text: with the usual tokens if they do that, or else with the longest."""
        ids = self._tokenizer.encode(data.decode(errors="ignore"))
        if all(pieces := [self.pieces.get(token, b"") for token in ids]) and b"".join(pieces) == data:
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

    def __init__(
        self,
        matcher: LLMatcher,
        eos: int,
        ends: Sequence[int],
        counter: ThoughtCounter | None,
        mask: bytes = b"",
    ) -> None:
        self._matcher, self._eos, self._ends, self._counter = matcher, eos, ends, counter
        self.mask = self._within_budget(mask or self._grammar_mask())

    def start(self) -> Matcher:
        counter = self._counter and self._counter.restarted()
        return Matcher(self._matcher.deep_copy(), self._eos, self._ends, counter, self.mask)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        if self._counter:
            self._counter.accept(token)
        self.mask = self._within_budget(self._grammar_mask())

    def wait(self, seconds: float) -> None:
        """Returns at once, since `accept` has computed the mask."""

    def _grammar_mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().partition("\n")[0]
            raise RequestError(f"The schema, regex or grammar cannot be enforced: {cause[:500]}")
        return _with_tokens(mask, self._ends) if self._ends and _allows(mask, self._eos) else mask

    def _within_budget(self, mask: bytes) -> bytes:
        forced = self._counter.forced_token(functools.partial(_allows, mask)) if self._counter else None
        return mask if forced is None else _with_tokens(bytes(len(mask)), [forced])


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


def _with_tokens(mask: bytes, tokens: Sequence[int]) -> bytes:
    wider = bytearray(mask)
    for token in tokens:
        wider[token // 8] |= 1 << token % 8
    return bytes(wider)


def _on_large_stack(work: Callable[[], LLMatcher]) -> LLMatcher:
    with ThreadPoolExecutor(1) as pool:
        usual = threading.stack_size(_LARGE_STACK_BYTES)
        try:
            result = pool.submit(work)
        finally:
            threading.stack_size(usual)
        return result.result()


class Grammars:
    """Compiles for one model. The first grammar takes longer, as it indexes the vocabulary.

    The special tokens in `markup` count as their text.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int], markup: Mapping[int, str]
    ) -> None:
        self._tokenizer, self._vocab_size, self._eos_token_ids = tokenizer, vocab_size, list(eos_token_ids)
        self._markup = markup
        self._compiled = functools.lru_cache(_KEPT_GRAMMARS)(self._compile)

    def compile(self, lark: str, stops: Sequence[str] = (), budget: ThinkingBudget | None = None) -> Matcher:
        """A special token that is one of `stops` may end a reply, as EOS does."""
        if not self._eos_token_ids:
            raise RequestError("This model has no EOS token, so it cannot end a constrained reply.")
        special = self._tokenizer.special.ids
        ends = [special[stop] for stop in stops if special.get(stop, self._vocab_size) < self._vocab_size]
        ends = [token for token in ends if token not in self._markup]
        counter = self._counter(budget) if budget else None
        return Matcher(self._compiled(lark).deep_copy(), self._eos_token_ids[0], ends, counter)

    def _compile(self, lark: str) -> LLMatcher:
        grammar = LLMatcher.grammar_from_lark(lark)
        compile_ = functools.partial(LLMatcher, self._index, grammar, log_level=0, limits=_LIMITS)
        return compile_() if lark.count("\n") < _RULES_ON_ANY_STACK else _on_large_stack(compile_)

    def _counter(self, budget: ThinkingBudget) -> ThoughtCounter:
        if isinstance(budget.markup, Marks):
            closing = [budget.markup.end]
        else:
            assert budget.markup.tags
            closing = self._vocabulary(budget.markup.tags.closing.encode())
        return ThoughtCounter(budget, closing, self._vocabulary.pieces.__getitem__)

    @functools.cached_property
    def _vocabulary(self) -> _Vocabulary:
        return _Vocabulary(self._tokenizer, self._vocab_size, self._eos_token_ids, self._markup)

    @functools.cached_property
    def _index(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(self._vocabulary), eos_token=self._eos_token_ids)
