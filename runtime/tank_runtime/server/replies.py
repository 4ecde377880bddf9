"""The progress of a job as OpenAI's objects: chunks as it goes, or one reply at its end."""

from __future__ import annotations

import secrets
import time
from typing import Any

import msgspec

from ..engine.steering import RANKED
from ..model import Model
from .jobs import Job
from .protocol import ChatBody, CompletionBody

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"
#: JSON has no infinity, and this is what OpenAI writes for it.
_IMPOSSIBLE = -9999.0


def event(value: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


class Reply:
    def __init__(self, job: Job, model: Model) -> None:
        self._job, self._chat = job, isinstance(job.body, ChatBody)
        self._choices = [_Choice(job, index, model) for index in range(len(job.generations))]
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

    @property
    def finished(self) -> bool:
        """Whether `chunks` has given everything."""
        return not self._choices

    def chunks(self) -> bytes:
        """The events since the last call. There may be none."""
        events = [event(self._head | {"choices": [news]}) for each in self._choices if (news := each.news())]
        self._choices = [choice for choice in self._choices if not choice.finished]
        if self.finished:
            if self._streams_usage:
                events.append(event(self._head | {"choices": [], "usage": self._usage()}))
            events.append(DONE)
        return b"".join(events)

    def whole(self) -> bytes:
        """For a job whose generations have all finished."""
        choices = [choice.news() for choice in self._choices]
        for choice in choices if self._chat else ():
            message = choice["message"] = {"content": ""} | choice.pop("delta")
            if "tool_calls" in message:
                message["content"] = message["content"].rstrip() or None
                for call in message["tool_calls"]:
                    del call["index"]
        return msgspec.json.encode(self._head | {"choices": choices, "usage": self._usage()})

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
        self._told = self._offset = 0
        self.finished = False

    def news(self) -> Json:
        """What has happened since the last call, as a streamed choice. Empty if nothing has."""
        generation, body = self._generation, self._body
        # Read first: once it is set, the engine has written everything else.
        reason: str | None = generation.finish_reason
        if generation.error:
            raise generation.error
        start, tokens = self._told, generation.tokens[generation.prompt_length + self._told :]
        if not (tokens or reason):
            return {}
        self._told, self.finished = start + len(tokens), reason is not None
        text = generation.read_text()
        choice: Json = {"index": self._index, "logprobs": None}
        if isinstance(body, CompletionBody):
            if body.echo and not start:
                text = (
                    self._model.tokenizer.decode(generation.request.prompt, skip_special_tokens=True) + text
                )
            choice["text"] = text
            if body.logprobs is not None:
                choice["logprobs"] = self._completion_logprobs(start, tokens)
        else:
            delta: Json = {} if start else {"role": "assistant"}
            if self._reader:
                text, calls = self._reader.read(text, self.finished)
                delta |= {"tool_calls": calls} if calls else {}
                reason = "tool_calls" if reason == "stop" and self._reader.calls else reason
            choice["delta"] = delta | {"content": text} if text or not start else delta
            if generation.request.logprobs is not None:
                choice["logprobs"] = {"content": self._chat_logprobs(start, tokens)}
        if body.return_token_ids:
            choice["token_ids"] = tokens
        choice["finish_reason"] = reason
        return choice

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
