"""OpenAI's /v1/completions and /v1/chat/completions: chunks as a job goes, or one reply at its end."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator

import msgspec

from ...completions.choices import Parts, calls_of, text_of
from ...text.messages import Json, Named, NamedTool, Tool, checked
from ..errors import ApiError
from ..replies.base import Job, event, new_id, thought_tokens
from ..replies.logprobs import Columns, Logprobs
from ..requests.bodies import ChatBody, CompletionBody, StreamOptions, parse, parse_object

DONE = b"data: [DONE]\n\n"
#: Tokens and log-probabilities in one piece of a reply. The event loop is held for about 2 µs by each.
_PIECE = 4096
#: Some of a body, with what it cost.
_Written = tuple[bytes, int]


def read_completion(raw: bytes) -> CompletionBody:
    fields = parse_object(raw)
    return checked(fields | ({"prompt": ""} if fields.get("prompt", "") is None else {}), CompletionBody)


def read_chat(raw: bytes) -> ChatBody:
    """`functions` become tools. `function_call` then stays set, as the reply has to take its shape."""
    body = parse(raw, ChatBody)
    if not body.functions:
        if isinstance(body.function_call, Named):
            raise ApiError(
                400, "function_call asks for a function that is not in functions.", "function_call"
            )
        body.function_call = None
    elif body.tools:
        raise ApiError(400, "Send either tools or functions.", "functions")
    else:
        body.function_call = choice = body.function_call or "auto"
        body.tools, body.parallel_tool_calls = [Tool("function", each) for each in body.functions], False
        body.tool_choice = NamedTool(choice) if isinstance(choice, Named) else choice
    return body


def error_event(error: ApiError, _: int) -> bytes:
    return event(error.body()) + DONE


class Reply:
    def __init__(self, job: Job) -> None:
        self._job, self._body, self._chat = job, job.plan.body, isinstance(job.plan.body, ChatBody)
        self._choices = deque(_Choice(job, index) for index in range(len(job.generations)))
        self._whole: Iterator[_Written] | None = None
        self.finished = self.behind = False
        kind = "chat.completion.chunk" if self._body.stream else "chat.completion"
        self._head: Json = {
            "id": new_id("chatcmpl-" if self._chat else "cmpl-"),
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": job.plan.model,
        }
        self._options, self._told = self._body.stream_options or StreamOptions(), 0
        if self._options.include_usage:
            self._head["usage"] = None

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
            start = choice.told
            if news := choice.news(_PIECE // choice.weight):
                news["logprobs"] = choice.logprobs(start, choice.told) if choice.scored else None
                chunk = self._head | {"choices": [news]}
                self._told += max(choice.told, 0) - max(start, 0)
                if self._options.continuous_usage_stats:
                    chunk["usage"] = self._counts()
                events.append(event(chunk, padded))
                room -= (choice.told - start) * choice.weight + choice.echoed * (start == choice.first)
            if not choice.finished:
                choices.append(choice)
            if room < choice.weight:
                self.behind = True
                break
        if not choices:
            if self._options.include_usage:
                events.append(event(self._head | {"choices": [], "usage": self._usage()}, padded))
            events.append(DONE)
            self.finished = True
        return b"".join(events)

    def _write_whole(self) -> Iterator[_Written]:
        encode, last = msgspec.json.encode, Json()
        for generation in self._job.generations:
            if generation.error:
                raise generation.error
        yield encode(self._head)[:-1] + b',"choices":[', 0
        while self._choices:
            choice = self._choices.popleft()
            whole = choice.news()
            self._told += choice.told
            if self._chat:
                message = whole["message"] = {"content": ""} | whole.pop("delta")
                for call in message.get("tool_calls", ()):
                    del call["index"]
                if "tool_calls" in message or "function_call" in message:
                    message["content"] = message["content"] or None
            if choice.scored:
                whole["logprobs"] = yield from _joined(
                    choice.logprobs, choice.first, choice.told, choice.weight
                )
            if (top := self._body.prompt_logprobs) is not None and not last:
                columns = yield from _joined(choice.prompt_logprobs, -choice.prompt_length, 0, 1 + top)
                (last if self._chat else whole).update(columns)  # A chat has one prompt for all its choices.
            yield encode(whole) + b"," * bool(self._choices), choice.echoed
        self.finished, self._whole = True, None
        yield b"]," + encode(last | {"usage": self._usage()})[1:], 0

    def _counts(self) -> Json:
        prompt = sum(map(len, self._job.plan.prompts))
        return {"prompt_tokens": prompt, "completion_tokens": self._told, "total_tokens": prompt + self._told}

    def _usage(self) -> Json:
        generations = self._job.generations
        cached = sum(each.cached_tokens or 0 for each in generations[:: self._body.n])
        return self._counts() | {
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": sum(map(thought_tokens, generations))},
        }


def _joined(
    columns_of: Callable[[int, int], Columns], start: int, end: int, weight: int
) -> Generator[_Written, None, Json]:
    """Encodes the columns a piece at a time."""
    columns, step = defaultdict[str, list[bytes]](list), _PIECE // weight
    for at in range(start, max(end, start + 1), step):
        for name, values in columns_of(at, stop := min(at + step, end)).items():
            columns[name] += [msgspec.json.encode(values)[1:-1]] if values else []
        yield b"", (stop - at) * weight
    return {name: msgspec.Raw(b"[%b]" % b",".join(parts)) for name, parts in columns.items()}


class _Choice:
    def __init__(self, job: Job, index: int) -> None:
        self._body, self._index, self._tokenizer = job.plan.body, index, job.tokenizer
        self._generation = generation = job.generations[index]
        self._parts, self._calls, self.finished = Parts(generation, job.plan.reading), 0, False
        self.scored, self._top = job.plan.logprobs is not None, job.plan.logprobs or 0
        self.prompt_length, echo = generation.prompt_length, getattr(self._body, "echo", False)
        #: The cost of a token, and of the prompt, as `_PIECE` counts.
        self.weight, self.echoed = 1 + self._top, self.prompt_length * echo
        #: Places as `Logprobs` counts them: where the choice starts, and how far it has been told.
        self.first = self.told = -self.echoed * self.scored
        # Those who score a prompt drop the last entry as the one new token's, so an EOS needs one too.
        self._logprobs = job.tokenizer and Logprobs(generation, job.tokenizer, with_eos=echo)

    def news(self, most: int | None = None) -> Json:
        """Up to `most` new tokens, as a streamed choice without its logprobs. Empty if there is no news."""
        generation, body = self._generation, self._body
        # Read first: once it is set, the engine has written everything else.
        reason: str | None = generation.finish_reason
        if generation.error:
            raise generation.error
        start, count = self.told, len(generation.tokens) - self.prompt_length
        if not (count > max(start, 0) or reason):
            return {}
        if most is not None and count > start + most:
            count, reason = start + most, None
        self.told, self.finished = count, reason is not None
        choice: Json = {"index": self._index, "logprobs": None}
        if isinstance(body, ChatBody):
            choice["delta"] = self._delta(reason, start == self.first, bool(body.function_call))
            reason = self._parts.reason(reason)
            reason = "function_call" if reason == "tool_calls" and body.function_call else reason
        else:
            choice["text"] = generation.read_text()
            if self._tokenizer and self.echoed and start == self.first:
                prompt = self._tokenizer.decode(generation.request.prompt, skip_special_tokens=True)
                choice["text"] = prompt + choice["text"]
        if body.return_token_ids:
            first, last = (self.prompt_length + max(place, 0) for place in (start, count))
            choice["token_ids"] = generation.tokens[first:last]
        choice["finish_reason"] = reason
        return choice

    def logprobs(self, start: int, end: int) -> Columns:
        assert isinstance(self._logprobs, Logprobs)
        shape = self._logprobs.chat if isinstance(self._body, ChatBody) else self._logprobs.completion
        return shape(start, end, self._top)

    def prompt_logprobs(self, start: int, end: int) -> Columns:
        assert isinstance(self._logprobs, Logprobs)
        return self._logprobs.prompt(start, end, self._body.prompt_logprobs or 0)

    def _delta(self, reason: str | None, first: bool, one_function: bool) -> Json:
        parts = self._parts.read(reason)
        delta: Json = {"role": "assistant", "content": ""} if first else {}
        if thoughts := text_of(parts, "thought"):
            delta["reasoning_content"] = thoughts
        if text := text_of(parts, "text"):
            delta["content"] = text
        for call in (calls := calls_of(parts)):
            self._calls += "id" in call
            call["index"] = self._calls - 1
        if calls:
            delta |= {"function_call": calls[0]["function"]} if one_function else {"tool_calls": calls}
        return delta
