"""OpenAI's /v1/completions, and the replies of /v1/chat/completions: in chunks, or whole at the end."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator

import msgspec

from ...completions.choices import Parts, calls_of, text_of
from ...text.messages import Json
from ...text.reply.scanning import Part
from ..errors import ApiError
from ..replies.alignment import Alignment
from ..replies.base import BaseReply, Job, event, new_id, thought_tokens
from ..replies.custom_input import CustomInput
from ..replies.logprobs import Columns, Logprobs
from ..requests.bodies import ChatRequest, CompletionBody, StreamOptions
from ..requests.fields import parse_object, read_object

DONE = b"data: [DONE]\n\n"
#: One piece of a reply has this many tokens and log-probabilities. Making it holds up the event loop.
_PIECE = 4096
#: This is some of a body, with its cost as `_PIECE` counts.
_Written = tuple[bytes, int]


def read_completion(raw: bytes) -> CompletionBody:
    fields = parse_object(raw)
    return read_object(fields | ({"prompt": ""} if fields.get("prompt", "") is None else {}), CompletionBody)


def error_event(error: ApiError, _: int) -> bytes:
    return event(error.body()) + DONE


class Reply(BaseReply):
    def __init__(self, job: Job) -> None:
        self._job, self._body, self._chat = job, job.plan.body, isinstance(job.plan.body, ChatRequest)
        self._all_choices = [_Choice(job, index) for index in range(len(job.generations))]
        self._choices = deque(self._all_choices)
        self._whole: Iterator[_Written] | None = None
        kind = "chat.completion.chunk" if self._body.stream else "chat.completion"
        self._envelope: Json = {
            "id": new_id("chatcmpl-" if self._chat else "cmpl-"),
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": job.plan.model,
        }
        self._options, self._sent_tokens = self._body.stream_options or StreamOptions(), 0
        if self._options.include_usage:
            self._envelope["usage"] = None

    def read(self) -> bytes:
        if self._body.stream:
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
        events, room, choices, padded = [], _PIECE, self._choices, self._body.pads_events
        self.behind = False
        for _ in range(len(choices)):
            choice = choices.popleft()
            start, listed = choice.sent, choice.listable
            if news := choice.news(_PIECE // choice.weight):
                news["logprobs"] = choice.logprobs(listed, choice.listable) if choice.scored else None
                chunk = self._envelope | {"choices": [news]}
                self._sent_tokens += max(choice.sent, 0) - max(start, 0)
                if self._options.continuous_usage_stats:
                    chunk["usage"] = self._counts()
                events.append(event(chunk, padded))
                room -= (choice.sent - start) * choice.weight + (
                    choice.echoed if start == choice.first else 0
                )
            if not choice.finished:
                choices.append(choice)
            if room < choice.weight:
                self.behind = True
                break
        if not choices:
            if self._options.include_usage:
                events.append(event(self._envelope | {"choices": [], "usage": self._usage()}, padded))
            events.append(DONE)
            self.finished = True
        return b"".join(events)

    def _write_whole(self) -> Iterator[_Written]:
        encode, last = msgspec.json.encode, Json()
        for generation in self._job.generations:
            if generation.error:
                raise generation.error
        yield encode(self._envelope)[:-1] + b',"choices":[', 0
        while self._choices:
            choice = self._choices.popleft()
            while choice.read_ahead(_PIECE):
                yield b"", _PIECE
            whole = choice.news()
            self._sent_tokens += choice.sent
            if self._chat:
                message = whole["message"] = {"content": ""} | whole.pop("delta")
                for call in message.get("tool_calls", ()):
                    del call["index"]
                if "tool_calls" in message or "function_call" in message:
                    message["content"] = message["content"] or None
            if choice.scored:
                whole["logprobs"] = yield from _joined(
                    choice.logprobs, choice.first, choice.sent, choice.weight
                )
            if (top := self._body.prompt_logprobs) is not None and not last:
                columns = yield from _joined(choice.prompt_logprobs, -choice.prompt_length, 0, 1 + top)
                (last if self._chat else whole).update(columns)  # A chat has one prompt for all its choices.
            yield encode(whole) + (b"," if self._choices else b""), choice.echoed
        self.finished, self._whole = True, None
        yield b"]," + encode(last | {"usage": self._usage()})[1:], 0

    def _counts(self) -> Json:
        prompt = sum(map(len, self._job.plan.prompts))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._sent_tokens,
            "total_tokens": prompt + self._sent_tokens,
        }

    def _usage(self) -> Json:
        thoughts = sum(thought_tokens(choice.text_source) for choice in self._all_choices)
        return self._counts() | {
            "prompt_tokens_details": {"cached_tokens": self._job.usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": thoughts},
        }


def _joined(
    columns_of: Callable[[int, int], Columns], start: int, end: int, weight: int
) -> Generator[_Written, None, Json]:
    """Encodes the columns a piece at a time."""
    columns, step = defaultdict[str, list[bytes]](list), _PIECE // weight
    for at in range(start, max(end, start + 1), step):
        for name, values in columns_of(at, stop := min(at + step, end)).items():
            column = columns[name]
            if values:
                column.append(msgspec.json.encode(values)[1:-1])
        yield b"", (stop - at) * weight
    return {name: msgspec.Raw(b"[%b]" % b",".join(parts)) for name, parts in columns.items()}


class _Choice:
    def __init__(self, job: Job, index: int) -> None:
        self._body, self._index = job.plan.body, index
        self._generation = generation = job.generations[index]
        self.scored, self._top = job.plan.logprobs is not None, job.plan.logprobs or 0
        self.prompt_length, self.finished = generation.prompt_length, False
        self._echo = None
        if job.tokenizer and getattr(self._body, "echo", False):
            self._echo = job.tokenizer.decode(generation.request.prompt, skip_special_tokens=True)
        #: The cost of a token, and of the prompt, as `_PIECE` counts.
        self.weight, self.echoed = 1 + self._top, 0 if self._echo is None else self.prompt_length
        #: Places as `Logprobs` counts them: where the choice starts, and how far it has been sent.
        self.first = self.sent = -self.echoed if self.scored else 0
        self._alignment, self._unsent = None, list[Part]()
        if job.tokenizer and self.scored:
            self._alignment = Alignment(job.twins[index], job.plan.reading, job.tokenizer)
        self.text_source = self._alignment.twin if self._alignment else generation
        self._parts = self._alignment.parts if self._alignment else Parts(generation, job.plan.reading)
        spans = self._alignment.spans if self._alignment else []
        self._logprobs = job.tokenizer and Logprobs(generation, job.tokenizer, spans, self._echo)
        self._calls, self._call_type, self._custom_input = 0, "function", CustomInput()

    @property
    def listable(self) -> int:
        """This is the place up to which it is known which tokens are in the text."""
        return min(self.sent, self._alignment.settled if self._alignment else 0)

    def read_ahead(self, most: int) -> bool:
        """Does some of the work of the next `news`, and returns False if there is no need to."""
        if self._alignment is None or len(self._generation.tokens) - len(self.text_source.tokens) <= most:
            return False
        start = len(self.text_source.tokens)
        self._unsent += self._alignment.read(self._generation.tokens[start : start + most], None)
        return True

    def news(self, most: int | None = None) -> Json:
        """Returns up to `most` new tokens, as a streamed choice without logprobs, or else nothing."""
        generation, body = self._generation, self._body
        # This is read first: once it is set, the engine has written everything else.
        reason: str | None = generation.finish_reason
        if generation.error:
            raise generation.error
        start, count = self.sent, len(generation.tokens) - self.prompt_length
        if not (count > max(start, 0) or reason):
            return {}
        if most is not None and count > start + most:
            count, reason = start + most, None
        self.sent, self.finished = count, reason is not None
        first, last = (self.prompt_length + max(place, 0) for place in (start, count))
        parts = self._read(last, reason)
        choice: Json = {"index": self._index, "logprobs": None}
        if isinstance(body, ChatRequest):
            choice["delta"] = self._delta(parts, start == self.first, body)
            reason = self._parts.reason(reason)
            if reason == "tool_calls" and self._call_type == "function_call":
                reason = "function_call"
        else:
            choice["text"] = text_of(parts, "text")
            if self._echo and start == self.first:
                choice["text"] = self._echo + choice["text"]
        if body.return_token_ids:
            choice["token_ids"] = generation.tokens[first:last]
        choice["finish_reason"] = reason
        return choice

    def logprobs(self, start: int, end: int) -> Columns:
        assert isinstance(self._logprobs, Logprobs)
        shape = self._logprobs.chat if isinstance(self._body, ChatRequest) else self._logprobs.completion
        return shape(start, end, self._top)

    def prompt_logprobs(self, start: int, end: int) -> Columns:
        assert isinstance(self._logprobs, Logprobs)
        return self._logprobs.prompt(start, end, self._body.prompt_logprobs or 0)

    def _read(self, end: int, reason: str | None) -> list[Part]:
        if self._alignment is None:
            return self._parts.read(reason)
        tokens = self._generation.tokens[len(self.text_source.tokens) : end]
        parts, self._unsent = self._unsent + self._alignment.read(tokens, reason), []
        return parts

    def _delta(self, parts: list[Part], first: bool, body: ChatRequest) -> Json:
        delta: Json = {"role": "assistant", "content": ""} if first else {}
        if thoughts := text_of(parts, "thought"):
            delta["reasoning_content"] = thoughts
        if text := text_of(parts, "text"):
            delta["content"] = text
        calls = [self._in_own_shape(call, body) for call in calls_of(parts)]
        if calls and self._call_type == "function_call":
            delta["function_call"] = calls[0]["function"]
        elif calls:
            delta["tool_calls"] = calls
        return delta

    def _in_own_shape(self, call: Json, body: ChatRequest) -> Json:
        if "id" in call:
            origin = body.origins.get(call["function"]["name"])
            self._call_type, self._custom_input = origin.type if origin else "function", CustomInput()
            self._calls += 1
        if self._call_type == "custom":
            call["custom"] = custom = call.pop("function")
            custom["input"] = self._custom_input.push(custom.pop("arguments"))
            if "id" in call:
                call["type"] = "custom"
        return call | {"index": self._calls - 1}
