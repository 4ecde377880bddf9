"""A generation's log-probabilities in OpenAI's and vLLM's shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...completions.choices import ranked
from ...engine import Generation
from ...text.messages import Json
from ...text.tokenization.tokenizer import Tokenizer
from .alignment import Span, Spelling

#: JSON has no infinity, and this is what OpenAI writes for it.
_IMPOSSIBLE = -9999.0
Columns = dict[str, list[Any]]


class _Row(NamedTuple):
    place: int
    token: int
    #: None for a prompt's first token.
    logprob: float | None
    top: list[tuple[int, float]]


class Logprobs:
    """Places count from the first new token, so the prompt's are negative. Columns can be joined.

    `spans` says, for each new token, what it added to the reply's text. `echoed` is the prompt's text if the
    reply starts with it.
    """

    def __init__(
        self, generation: Generation, tokenizer: Tokenizer, spans: Sequence[Span], echoed: str | None
    ) -> None:
        self._generation, self._tokenizer, self._spans, self._echoed = generation, tokenizer, spans, echoed
        self._prompt_spelling, self._prompt_begun = Spelling(), False

    def chat(self, start: int, end: int, top: int) -> Columns:
        """Lists the tokens of `content`. One that is only partly in it is cut to that part."""

        def entry(piece: bytes, logprob: float | None) -> Json:
            return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

        places = [at for at in range(start, end) if self._spans[at].kept]
        return {
            "content": [
                entry(self._spans[row.place].kept, row.logprob)
                | {"top_logprobs": [entry(self._spell(token), logprob) for token, logprob in row.top]}
                for row in self._rows(places, top)
            ]
        }

    def completion(self, start: int, end: int, top: int) -> Columns:
        result: Columns = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for place, token, logprob, others in self._rows(
            list(filter(self._is_listed, range(start, end))), top
        ):
            result["tokens"].append(self._label(token))
            result["token_logprobs"].append(logprob)
            # Of two tokens with one label, the likelier is kept.
            labels: dict[str, float | None] = {}
            for id_, value in [*others, (token, logprob)]:
                labels.setdefault(self._label(id_), logprob if id_ == token else value)
            result["top_logprobs"].append(None if logprob is None else labels)
            result["text_offset"].append(self._offset(place, token))
        return result

    def prompt(self, start: int, end: int, top: int) -> Columns:
        """A token that is not among the likeliest has no rank."""

        def entries(row: _Row) -> Json:
            ranks = {token: rank for rank, (token, _) in enumerate(row.top, 1)}
            return {
                str(token): {
                    "logprob": logprob,
                    "rank": ranks.get(token),
                    "decoded_token": self._label(token),
                }
                for token, logprob in [(row.token, row.logprob), *row.top]
            }

        return {
            "prompt_logprobs": [
                None if r.logprob is None else entries(r) for r in self._rows(range(start, end), top)
            ]
        }

    def _is_listed(self, place: int) -> bool:
        # Those who score a prompt drop the last entry as the one new token's, so with an echo all are listed.
        if self._echoed is not None or self._spans[place].kept:
            return True
        token = self._generation.tokens[self._generation.prompt_length + place]
        is_markup = token in self._generation.end_tokens or token in (self._tokenizer.channels or ())
        return not (is_markup or self._spans[place].piece)

    def _offset(self, place: int, token: int) -> int:
        """The prompt's tokens must come in order."""
        if place >= 0:
            return len(self._echoed or "") + self._spans[place].offset
        piece = self._tokenizer.piece(token)
        if piece and not self._prompt_begun:
            self._prompt_begun = True
            # SentencePiece drops the space that it put before a text.
            piece = piece if self._tokenizer.decode([token]).startswith(" ") else piece.removeprefix(b" ")
        return self._prompt_spelling.push(piece)[0].start

    def _rows(self, places: Sequence[int], top: int) -> list[_Row]:
        generation, rows = self._generation, []
        for place in places:
            token = generation.tokens[index := generation.prompt_length + place]
            if index == 0:
                rows.append(_Row(place, token, None, []))
                continue
            if place < 0:
                own = generation.prompt_logprobs[index - 1]
                others = ranked(generation.prompt_top_logprobs, index - 1)
            else:
                own, others = generation.logprobs[place], ranked(generation.top_logprobs, place)
            likeliest = [(id_, max(value, _IMPOSSIBLE)) for id_, value in others[:top]]
            rows.append(_Row(place, token, max(own, _IMPOSSIBLE), likeliest))
        return rows

    def _spell(self, token: int) -> bytes:
        return self._tokenizer.piece(token) or self._tokenizer.decode([token]).encode()

    def _label(self, token: int) -> str:
        """Tokens that are parts of characters get distinct labels, as these are keys."""
        piece = self._spell(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
