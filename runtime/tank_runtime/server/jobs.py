"""From a request's body to the generations that answer it."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from typing import Any

import msgspec

from ..engine import Generation, Request
from ..errors import RequestError
from ..model import Model
from . import tools
from .errors import ApiError
from .grammars import Grammars, Matcher, json_rule
from .protocol import MAX_CHOICES, Body, ChatBody, CompletionBody, Message, ToolChoice, unsupported

#: OpenAI's default for /v1/completions. A chat reply may fill the context.
_COMPLETION_TOKENS = 16
_TEMPLATE_INPUTS = {"self", "messages", "tools", "add_generation_prompt"}


@dataclass(frozen=True)
class Job:
    body: Body
    model: str
    #: `body.n` for each prompt, one prompt after another.
    generations: list[Generation]
    #: If the reply may hold tool calls: a reader for each generation.
    readers: list[tools.CallReader] | None = None


class Jobs:
    """Tokenizes and checks requests. That can take a while, and any thread may do it."""

    def __init__(self, model: Model, name: str) -> None:
        assert model.manifest.model is not None
        self._model, self._name, self._engine = model, name, model.engine
        self._eos_token_ids = model.manifest.model.eos_token_ids
        self.slots = {name: -1, **model.adapters}

    def completion(self, body: CompletionBody) -> Job:
        name = self._model_name(body)
        if body.best_of not in (None, body.n):
            raise unsupported("best_of", "best_of other than n")
        if body.echo and body.logprobs is not None:
            raise unsupported("echo", "echo together with logprobs")
        given: Any = body.prompt
        prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        if len(prompts) * body.n > MAX_CHOICES:
            raise ApiError(400, f"A request may ask for at most {MAX_CHOICES} choices in all.", "prompt")
        rule = _format_rule(body)
        grammar = self._compile(f"start: {rule}", "response_format") if rule else None
        generations = []
        for prompt in prompts:
            if isinstance(prompt, int):
                raise ApiError(400, "prompt mixes token ids with other prompts.", "prompt")
            if isinstance(prompt, str):
                self._check_characters(len(prompt), "prompt")
                prompt = self._model.tokenizer.encode(prompt, add_special_tokens=True)
            self._check_room(len(prompt), body.max_tokens, "prompt")
            max_tokens = body.max_tokens or _COMPLETION_TOKENS
            generations += self._prepare(body, name, prompt, max_tokens, body.logprobs, grammar)
        return Job(body, name, generations)

    def chat(self, body: ChatBody) -> Job:
        name = self._model_name(body)
        if body.store:
            raise unsupported("store")
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        max_tokens = body.max_completion_tokens or body.max_tokens
        prompt = self._chat_prompt(body)
        self._check_room(len(prompt), max_tokens, "messages")
        grammar, readers = self._chat_grammar(body)
        logprobs = body.top_logprobs if body.logprobs else None
        return Job(body, name, self._prepare(body, name, prompt, max_tokens, logprobs, grammar), readers)

    def _model_name(self, body: Body) -> str:
        if body.model is not None and body.model not in self.slots:
            message = f"There is no model called {body.model[:200]!r}. Use one of: {', '.join(self.slots)}."
            raise ApiError(404, message, "model", "model_not_found")
        return body.model or self._name

    def _prepare(
        self,
        body: Body,
        name: str,
        prompt: list[int],
        max_tokens: int | None,
        logprobs: int | None,
        grammar: Matcher | None,
    ) -> list[Generation]:
        if body.stream_options and not body.stream:
            raise ApiError(400, "stream_options needs stream to be true.", "stream_options")
        if body.stream_options and body.stream_options.include_obfuscation:
            raise unsupported("stream_options", "include_obfuscation")
        if logprobs is not None:
            _ = self._model.tokenizer
        request = functools.partial(
            Request,
            prompt,
            max_tokens,
            body.temperature,
            max(body.top_k, 0),
            body.top_p,
            stop=[body.stop] if isinstance(body.stop, str) else body.stop,
            ignore_eos=body.ignore_eos,
            adapter=self.slots[name],
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            repetition_penalty=body.repetition_penalty,
            logit_bias=body.logit_bias,
            logprobs=logprobs,
            grammar=grammar,
        )
        # The choices of one seed are not those of the next seed.
        seeds = [None if body.seed is None else body.seed + (choice << 40) for choice in range(body.n)]
        return [self._engine.prepare(request(seed=seed)) for seed in seeds]

    def _check_room(self, tokens: int, max_tokens: int | None, param: str) -> None:
        if tokens + (max_tokens or 1) > self._engine.context:
            reply = f", and the reply may have {max_tokens:,}" if max_tokens else ""
            raise self._too_long(f"The prompt has {tokens:,} tokens{reply}", param)

    def _check_characters(self, characters: int, param: str) -> None:
        """Refuses, without the wait for its tokens, a text that cannot fit however it is split."""
        if characters > self._engine.context and characters > self._engine.context * self._longest_token:
            raise self._too_long(f"The prompt has {characters:,} characters", param)

    def _too_long(self, fact: str, param: str) -> ApiError:
        limit = f"This model's maximum context length is {self._engine.context} tokens, the reply included."
        return ApiError(400, f"{limit} {fact}. Ask for less.", param, "context_length_exceeded")

    def _chat_prompt(self, body: ChatBody) -> list[int]:
        tokenizer = self._model.tokenizer
        if reserved := (_TEMPLATE_INPUTS | tokenizer.roles.keys()) & body.chat_template_kwargs.keys():
            raise ApiError(400, f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        messages = [_for_template(message) for message in body.messages]
        self._check_characters(sum(len(message["content"]) for message in messages), "messages")
        listed = msgspec.to_builtins(body.tools) if body.tool_choice != "none" else []
        uses_tools = listed or any(message.role == "tool" or message.tool_calls for message in body.messages)
        if uses_tools and self._native_format is None:
            messages, listed = tools.in_plain_messages(messages, listed), []
        return tokenizer.encode_chat(messages, tools=listed or None, **body.chat_template_kwargs)

    def _chat_grammar(self, body: ChatBody) -> tuple[Matcher | None, list[tools.CallReader] | None]:
        rule, choice = _format_rule(body), body.tool_choice
        functions = [tool.function for tool in body.tools if choice != "none"]
        if len({function.name for function in functions}) < len(functions):
            raise ApiError(400, "Two tools have the same name.", "tools")
        if any((function.parameters or {}).get("type", "object") != "object" for function in functions):
            raise ApiError(400, 'The parameters of a tool must be a schema of type "object".', "tools")
        if isinstance(choice, ToolChoice):
            functions = [function for function in functions if function.name == choice.function.name]
        if not functions:
            if choice not in ("none", "auto"):
                raise ApiError(400, "tool_choice asks for a tool that is not in tools.", "tool_choice")
            return self._compile(f"start: {rule}", "response_format") if rule else None, None

        form = self._native_format or tools.HERMES
        otherwise = rule if choice == "auto" else None
        if otherwise and not form.tagged:
            raise unsupported(
                "response_format", "With this model's tool calls, which are JSON, response_format"
            )
        several = body.parallel_tool_calls and not isinstance(choice, ToolChoice)
        lead = self._model.tokenizer.backend.token_to_id(form.lead) if form.lead else None
        grammar = self._compile(tools.call_grammar(form, functions, otherwise, several, lead), "tools")
        return grammar, [tools.CallReader(form, after_text=otherwise == "") for _ in range(body.n)]

    def _compile(self, lark: str, param: str) -> Matcher:
        try:
            return self._grammars.compile(lark)
        except RequestError as error:
            raise ApiError(400, str(error), param) from None

    @functools.cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._model.tokenizer, self._model.vocab_size, self._eos_token_ids)

    @functools.cached_property
    def _native_format(self) -> tools.CallFormat | None:
        return tools.native_format(self._model.tokenizer)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._model.tokenizer.backend.get_vocab()))


def _format_rule(body: Body) -> str:
    """The rule that `response_format` asks for, or "" for any text."""
    wanted = body.response_format
    if wanted and (wanted.type == "json_schema") != (wanted.json_schema is not None):
        message = 'response_format has a json_schema exactly when its type is "json_schema".'
        raise ApiError(400, message, "response_format")
    if wanted is None or wanted.type == "text":
        return ""
    return json_rule(wanted.json_schema.schema if wanted.json_schema else {"type": "object"})


def _for_template(message: Message) -> dict[str, Any]:
    """A message as chat templates expect it: with text for content, and objects for arguments."""
    if message.content is None and message.role != "assistant":
        raise ApiError(400, f"A {message.role} message needs content.", "messages")
    role = "system" if message.role == "developer" else message.role
    optional = {"name": message.name, "tool_call_id": message.tool_call_id, "tool_calls": message.tool_calls}
    fields = msgspec.to_builtins({key: value for key, value in optional.items() if value})
    for call in fields.get("tool_calls", ()):
        try:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
        except ValueError:
            raise ApiError(
                400, f"The arguments of tool call {call['id']!r} are not JSON.", "messages"
            ) from None
    return {"role": role, "content": message.text, **fields}
