"""A generation's log-probabilities in OpenAI's and vLLM's shapes."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...completions.choices import ranked
from ...engine import Generation
from ...text.messages import Json
from ...text.tokenization.tokenizer import Tokenizer

#: JSON has no infinity, and this is what OpenAI writes for it.
_IMPOSSIBLE = -9999.0
Columns = dict[str, list[Any]]


class _Row(NamedTuple):
    token: int
    #: None for a prompt's first token.
    logprob: float | None
    top: list[tuple[int, float]]


class Logprobs:
    """Places count from the first new token, so the prompt's are negative. Columns can be joined."""

    def __init__(self, generation: Generation, tokenizer: Tokenizer, with_eos: bool) -> None:
        self._generation, self._tokenizer, self._offset = generation, tokenizer, 0
        self._unlisted = frozenset() if with_eos else generation.end_tokens

    def chat(self, start: int, end: int, top: int) -> Columns:
        def entry(token: int, logprob: float | None) -> Json:
            piece = self._spell(token)
            return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

        rows = self._rows(start, end, top)
        return {
            "content": [
                entry(*row[:2]) | {"top_logprobs": [entry(*each) for each in row.top]} for row in rows
            ]
        }

    def completion(self, start: int, end: int, top: int) -> Columns:
        result: Columns = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, others in self._rows(start, end, top):
            result["tokens"].append(self._label(token))
            result["token_logprobs"].append(logprob)
            # Of two tokens with one label, the likelier is kept.
            labels: dict[str, float | None] = {}
            for id_, value in [*others, (token, logprob)]:
                labels.setdefault(self._label(id_), logprob if id_ == token else value)
            result["top_logprobs"].append(None if logprob is None else labels)
            result["text_offset"].append(self._offset)
            # A character is counted at its first byte.
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.piece(token))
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
                for token, logprob in [row[:2], *row.top]
            }

        return {
            "prompt_logprobs": [
                None if r.logprob is None else entries(r) for r in self._rows(start, end, top)
            ]
        }

    def _rows(self, start: int, end: int, top: int) -> list[_Row]:
        generation, rows = self._generation, []
        for at in range(start, end):
            token = generation.tokens[place := generation.prompt_length + at]
            if not place:
                rows.append(_Row(token, None, []))
                continue
            if at < 0:
                own, others = (
                    generation.prompt_logprobs[place - 1],
                    ranked(generation.prompt_top_logprobs, place - 1),
                )
            elif token in self._unlisted:
                continue
            else:
                own, others = generation.logprobs[at], ranked(generation.top_logprobs, at)
            rows.append(
                _Row(token, max(own, _IMPOSSIBLE), [(i, max(v, _IMPOSSIBLE)) for i, v in others[:top]])
            )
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
