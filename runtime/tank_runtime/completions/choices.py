"""The generations of a request, and the text, thoughts and calls of each."""

from __future__ import annotations

import dataclasses
import itertools
import secrets
from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from ..device.batch import TOP_LOGPROB
from ..engine import Engine, Generation, Request
from ..text.reply.scanning import Kind, Part
from ..text.reply.thoughts import Thoughts

if TYPE_CHECKING:
    from ..text.chat.prompting import Reading


def prepare_choices(engine: Engine, request: Request, reading: Reading | None, n: int) -> list[Generation]:
    if reading:
        # The model cannot take a token of call markup. If it spells one out, the reply ends there.
        stop = [*request.stop, *reading.forbidden]
        bias = {**request.logit_bias, **dict.fromkeys(reading.banned, -100.0)}
        request = dataclasses.replace(request, stop=stop, logit_bias=bias, markup=reading.markup)
    # The seeds are far apart, so that requests with neighbouring seeds share no choice.
    seeds = [None if request.seed is None else int(request.seed) + (choice << 40) for choice in range(n)]
    return engine.prepare_choices(request, seeds)


class Parts:
    """Reads one generation as its text, thoughts and calls."""

    def __init__(self, generation: Generation, reading: Reading | None) -> None:
        self._generation, self._called, self._answered = generation, False, False
        self._reader = reading.reader() if reading and reading.reader else None

    def read(self, reason: str | None) -> list[Part]:
        """Returns the new parts. `reason` is the generation's `finish_reason`, as it was before this call."""
        text, parts = self._generation.read_text(), self._generation.read_asides()
        answer = self._read_answer(text, reason)
        if not parts and len(answer) < 2:
            return answer
        # With channels, a call is an aside that ends the reply, so the answer's text goes before it.
        place = next((at for at, (kind, _) in enumerate(parts) if kind == "call"), len(parts))
        self._called |= place < len(parts)
        parts[place:place] = answer
        joined: list[Part] = []
        for kind, run in itertools.groupby(parts, itemgetter(0)):
            texts = [text for _, text in run]
            joined += [(kind, each) for each in (texts if kind == "call" else ["".join(texts)])]
        return joined

    def _read_answer(self, text: str, reason: str | None) -> list[Part]:
        detokenizer = self._generation.detokenizer
        if not (self._reader and detokenizer):
            return [("text", text)] if text else []
        if text and not self._answered:
            self._answered, thoughts = True, detokenizer.channels
            if isinstance(thoughts, Thoughts):
                self._reader.awaited_tag = thoughts.awaited_tag
        return self._reader.read(text, reason, detokenizer.cut_off)

    def reason(self, reason: str | None) -> str | None:
        """Call it once all is read. It gives "tool_calls" for a reply that stopped with whole calls."""
        called = self._reader.has_whole_calls if self._reader else self._called
        return "tool_calls" if reason == "stop" and called else reason


def text_of(parts: Sequence[Part], wanted: Kind) -> str:
    return "".join([text for kind, text in parts if kind == wanted])


def calls_of(parts: Sequence[Part]) -> list[dict[str, Any]]:
    """Returns calls in OpenAI's shape. Arguments that continue an earlier call come first, with no name."""
    calls: list[dict[str, Any]] = []
    for kind, text in parts:
        if kind == "call":
            function = {"name": text, "arguments": ""}
            calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
        elif kind == "arguments":
            calls = calls or [{"function": {"arguments": ""}}]
            calls[-1]["function"]["arguments"] += text
    return calls


def ranked(packed: Sequence[bytes], at: int) -> list[tuple[int, float]]:
    """The likeliest tokens at one place of `top_logprobs` or `prompt_top_logprobs`, which may be empty."""
    return list(TOP_LOGPROB.iter_unpack(packed[at])) if packed else []
