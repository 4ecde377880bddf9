"""The progress of a job as OpenAI's objects: chunks as it goes, or one reply at its end."""

from __future__ import annotations

import secrets
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from ..engine.steering import RANKED
from ..model import Model
from .harmony import as_delta
from .jobs import Job
from .protocol import ChatBody, CompletionBody
from .tools import CallReader

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"
#: JSON has no infinity, and this is what OpenAI writes for it.
_IMPOSSIBLE = -9999.0
#: Tokens and log-probabilities in one piece of a reply. The event loop is held for about 2 µs by each.
_PIECE = 4096


@dataclass(frozen=True)
class StreamStart:
    """The first piece of a reply that is server-sent events."""

    events: bytes

    def __bytes__(self) -> bytes:
        return self.events


Piece = bytes | StreamStart


def event(value: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


class Reply:
    def __init__(self, job: Job, model: Model) -> None:
        self._job, self._chat = job, isinstance(job.body, ChatBody)
        self._choices = deque(_Choice(job, index, model) for index in range(len(job.generations)))
        self._whole: Iterator[tuple[bytes, int]] | None = None
        #: Whether `read` has given everything, and whether it has more to give at once.
        self.finished = self.behind = False
        kind = "chat.completion.chunk" if job.body.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(16)}",
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": job.model,
        }
        self._streams_usage = bool(job.body.stream_options and job.body.stream_options.include_usage)
        if self._streams_usage:
            self._head["usage"] = None

    def read(self) -> bytes:
        """The next piece, which may be empty: a stream's new events, or else some of a finished reply."""
        if self._job.body.stream:
            return self._chunks()
        self.behind = self.behind or all(each.finish_reason for each in self._job.generations)
        piece, room = [], _PIECE
        while self.behind and not self.finished and room > 0:
            self._whole = self._whole or self._write_whole()
            text, cost = next(self._whole)
            piece.append(text)
            room -= cost
        return b"".join(piece)

    def _chunks(self) -> bytes:
        events, room, choices = [], _PIECE, self._choices
        self.behind = False
        for _ in range(len(choices)):
            choice = choices.popleft()
            start = choice.told
            if news := choice.news(_PIECE // choice.weight):
                news["logprobs"] = choice.logprobs(start, choice.told)
                events.append(event(self._head | {"choices": [news]}))
                room -= choice.cost(start)
            if not choice.finished:
                choices.append(choice)
            if room < choice.weight:
                self.behind = True
                break
        if not choices:
            if self._streams_usage:
                events.append(event(self._head | {"choices": [], "usage": self._usage()}))
            events.append(DONE)
            self.finished = True
        return b"".join(events)

    def _write_whole(self) -> Iterator[tuple[bytes, int]]:
        """Parts of the body, each with what it cost."""
        encode = msgspec.json.encode
        for generation in self._job.generations:
            if generation.error:
                raise generation.error
        yield encode(self._head)[:-1] + b',"choices":[', 0
        while self._choices:
            choice = self._choices.popleft()
            whole, step = choice.news(), _PIECE // choice.weight
            if self._chat:
                message = whole["message"] = {"content": ""} | whole.pop("delta")
                for call in message.get("tool_calls", ()):
                    message["content"] = message["content"] or None
                    del call["index"]
            columns: dict[str, list[bytes]] = defaultdict(list)
            for start in range(0, choice.told, step):
                end = min(start + step, choice.told)
                for name, values in (choice.logprobs(start, end) or {}).items():
                    columns[name] += [encode(values)[1:-1]] if values else []
                yield b"", (end - start) * choice.weight
            joined = {name: msgspec.Raw(b"[%b]" % b",".join(parts)) for name, parts in columns.items()}
            yield encode(whole | {"logprobs": joined or None}) + b"," * bool(self._choices), choice.echoed
        self.finished, self._whole = True, None
        yield b'],"usage":%b}' % encode(self._usage()), 0

    def _usage(self) -> Json:
        generations = self._job.generations
        prompts = generations[:: self._job.body.n]
        prompt = sum(each.prompt_length for each in prompts)
        completion = sum(len(each.logprobs) for each in generations)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens or 0 for each in prompts)},
        }


class _Choice:
    def __init__(self, job: Job, index: int, model: Model) -> None:
        self._body, self._index, self._model = job.body, index, model
        self._generation = job.generations[index]
        self._reader = job.readers[index] if job.readers else None
        self.told = self._offset = self._calls = 0
        self._blanks, self.finished = "", False
        #: The cost of a token, and of the prompt, as `_PIECE` counts.
        self.weight = 1 + (self._generation.request.logprobs or 0)
        self.echoed = self._generation.prompt_length if getattr(job.body, "echo", False) else 0

    def cost(self, start: int) -> int:
        """Of what has been told from `start` on."""
        return (self.told - start) * self.weight + (0 if start else self.echoed)

    def news(self, most: int | None = None) -> Json:
        """Up to `most` new tokens, as a streamed choice without its logprobs. Empty if there is no news."""
        generation, body = self._generation, self._body
        # Read first: once it is set, the engine has written everything else.
        reason: str | None = generation.finish_reason
        if generation.error:
            raise generation.error
        start, count = self.told, len(generation.tokens) - generation.prompt_length
        if most is not None and count > start + most:
            count, reason = start + most, None
        tokens = self._tokens(start, count)
        if not (tokens or reason):
            return {}
        self.told, self.finished = count, reason is not None
        text = generation.read_text()
        choice: Json = {"index": self._index, "logprobs": None}
        if isinstance(body, CompletionBody):
            if body.echo and not start:
                text = (
                    self._model.tokenizer.decode(generation.request.prompt, skip_special_tokens=True) + text
                )
            choice["text"] = text
        else:
            delta: Json = {} if start else {"role": "assistant"}
            delta |= as_delta(generation.read_asides(), self._calls)
            self._calls += sum("id" in call for call in delta.get("tool_calls", ()))
            reason = "tool_calls" if reason == "stop" and self._calls else reason
            if self._reader:
                text, calls = self._read_calls(self._reader, text, reason)
                delta |= {"tool_calls": calls} if calls else {}
                reason = "tool_calls" if reason == "stop" and self._reader.ends_in_call else reason
            choice["delta"] = delta | {"content": text} if text or not start else delta
        if body.return_token_ids:
            choice["token_ids"] = tokens
        choice["finish_reason"] = reason
        return choice

    def logprobs(self, start: int, end: int) -> Json | None:
        if self._generation.request.logprobs is None:
            return None
        if isinstance(self._body, CompletionBody):
            return self._completion_logprobs(start, self._tokens(start, end))
        return {"content": self._chat_logprobs(start, self._tokens(start, end))}

    def _tokens(self, start: int, end: int) -> list[int]:
        first = self._generation.prompt_length
        return self._generation.tokens[first + start : first + end]

    def _read_calls(self, reader: CallReader, text: str, reason: str | None) -> tuple[str, list[Json]]:
        """The blanks between a text and a call belong to neither."""
        text, calls = reader.read(text, reason is not None)
        calls += reader.unsent if reason == "length" else []
        text, self._blanks = self._blanks + text, ""
        if reason is None or reader.calling:
            text, self._blanks = text.rstrip(), text[len(text.rstrip()) :]
        return text, calls

    def _scored(self, start: int, tokens: list[int]) -> list[list[tuple[int, float]]]:
        """For each token but a final EOS: it and then the likeliest, each with its log-probability."""
        generation = self._generation
        return [
            [
                (token, generation.logprobs[at]),
                *(RANKED.iter_unpack(generation.top_logprobs[at]) if generation.top_logprobs else ()),
            ]
            for at, token in enumerate(tokens, start)
            if token not in generation.end_tokens
        ]

    def _chat_logprobs(self, start: int, tokens: list[int]) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            piece = self._spell(token)
            text = piece.decode(errors="replace")
            return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(piece)}

        return [
            entry(*chosen) | {"top_logprobs": [entry(*other) for other in top]}
            for chosen, *top in self._scored(start, tokens)
        ]

    def _completion_logprobs(self, start: int, tokens: list[int]) -> Json:
        result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for (token, logprob), *top in self._scored(start, tokens):
            result["tokens"].append(self._label(token))
            result["token_logprobs"].append(max(logprob, _IMPOSSIBLE))
            ranked = {self._label(id_): max(value, _IMPOSSIBLE) for id_, value in [*top, (token, logprob)]}
            result["top_logprobs"].append(ranked)
            result["text_offset"].append(self._offset)
            # A character is counted at its first byte.
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._model.tokenizer.piece(token))
        return result

    def _spell(self, token: int) -> bytes:
        tokenizer = self._model.tokenizer
        return tokenizer.piece(token) or tokenizer.decode([token]).encode()

    def _label(self, token: int) -> str:
        """Tokens that are parts of characters get distinct labels, as these are keys."""
        piece = self._spell(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
