"""Grammars in llguidance's dialect of Lark, as masks over the vocabulary."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from ..errors import RequestError
from .messages import Structure
from .tokenizer import Tokenizer

#: With free whitespace, a model that is unsure what to write can go on writing blanks.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
#: In one object. llguidance takes time with the square of their number.
_MOST_PROPERTIES = 5000
_LIMITS = LLParserLimits(verbose_errors=False)


class Rules:
    """A grammar that is being written. It has `TEXT`, which is any text."""

    def __init__(self) -> None:
        self.lines = ["TEXT: /(?s:.*)/"]
        self._names: dict[Hashable, str] = {}

    def add(self, body: str, lazy: bool = False) -> str:
        """The name of a rule with this body. A `lazy` one is a terminal that ends as soon as it can."""
        return self.shared(body, lambda: body, lazy)

    def shared(self, key: Hashable, body: Callable[[], str], lazy: bool = False) -> str:
        """As `add`, for a rule that may hold itself."""
        if key not in self._names:
            name = self._names[key] = f"rule_{len(self._names)}"
            self.lines.append(f"{name}{'[lazy]' * lazy}: {body()}")
        return self._names[key]

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.lines])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/" if pattern else '""'


def structure_rule(wanted: Structure) -> str:
    """The body of a rule."""
    given = [wanted.json, wanted.json_object or None, wanted.regex, wanted.choice, wanted.grammar]
    if sum(each is not None for each in given) != 1:
        raise RequestError(
            "An answer takes exactly one constraint: a schema, a regex, a choice or a grammar."
        )
    if wanted.regex is not None:
        return regex(wanted.regex)
    if wanted.choice is not None:
        return " | ".join(map(literal, wanted.choice))
    if wanted.grammar is not None:
        try:
            return f"%lark {{\n{any_to_lark(wanted.grammar)}\n}}"
        except Exception as error:  # The library raises nothing narrower.
            raise RequestError(f"The grammar is neither GBNF nor Lark with a `start` rule: {error}") from None
    try:
        schema = json.loads(wanted.json) if isinstance(wanted.json, str) else wanted.json
    except ValueError as error:
        raise RequestError(f"The schema is not JSON: {error}.") from None
    if not (wanted.json_object or isinstance(schema, dict)):
        raise RequestError("The schema must be a JSON object.")
    return json_rule({"type": "object"} if schema is None else schema)


def json_rule(schema: dict[str, Any], strict: bool = True) -> str:
    """A rule for JSON that fits `schema`. Unless `strict`, keywords that cannot be enforced are skipped."""
    unseen: list[Any] = [schema]
    while unseen:
        if isinstance(value := unseen.pop(), list):
            unseen += value
        elif isinstance(value, dict):
            unseen += value.values()
            if isinstance(named := value.get("properties"), dict) and len(named) > _MOST_PROPERTIES:
                limit = f"An object in a schema may have {_MOST_PROPERTIES:,} properties"
                raise RequestError(f"{limit}, not {len(named):,}. Send a simpler schema.")
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": not strict}})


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
