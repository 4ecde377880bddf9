"""From a request's body to its prompts and its grammar. This needs no model, so any process can do it."""

from __future__ import annotations

import contextlib
import functools
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..errors import RequestError, TankError
from ..text.grammars import json_rule
from ..text.tokenizer import Tokenizer
from . import harmony, tools
from .conversation import Conversations, for_template
from .errors import ApiError
from .protocol import MAX_CHOICES, Body, ChatBody, CompletionBody, ToolChoice, parse, unsupported

#: OpenAI's default for /v1/completions. A chat reply may fill the context.
_COMPLETION_TOKENS = 16
#: Log-probabilities in one reply. Each takes about ten bytes until it is sent.
_MOST_LOGPROBS = 1 << 26
#: Messages and calls in a light request. Some templates take time with the square of their number.
_LIGHT_MESSAGES = 128
_TEMPLATE_INPUTS = {"self", "messages", "tools", "add_generation_prompt"}


@dataclass(frozen=True)
class Facts:
    """What a request is checked against."""

    tokenizer: Tokenizer | None
    #: The model's, and then its adapters'.
    names: list[str]
    context: int
    vocab_size: int
    eos_token_ids: tuple[int, ...]


@dataclass
class Plan:
    #: Without its large fields.
    body: Body
    model: str
    prompts: list[array[int]]
    max_tokens: int | None
    logprobs: int | None
    #: The grammar, if any, and the parameter that asked for it.
    lark: str = ""
    param: str = "response_format"
    #: If the reply may hold tool calls: makes a reader of them.
    reader: Callable[[], tools.CallReader] | None = None
    #: If it must hold none: what it would begin one with.
    markup: list[str] = field(default_factory=list)

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.body.n


class Planner:
    def __init__(self, facts: Facts) -> None:
        self._facts, self._context = facts, facts.context

    def plan(self, chat: bool, raw: bytes, only_light: bool = False) -> Plan | None:
        """With `only_light`, None for a request that may take long although its body is small."""
        try:
            body = parse(raw, ChatBody) if chat else parse(raw, CompletionBody)
            if only_light and self._is_heavy(body):
                return None
            plan = self._chat(body) if isinstance(body, ChatBody) else self._completion(body)
        except RecursionError:
            raise ApiError(400, "The body is nested too deeply.") from None
        if body.stream_options and not body.stream:
            raise ApiError(400, "stream_options needs stream to be true.", "stream_options")
        if body.stream_options and body.stream_options.include_obfuscation:
            raise unsupported("stream_options", "include_obfuscation")
        if plan.logprobs is not None:
            self._limit_logprobs(plan, plan.sequences * (1 + plan.logprobs))
        large = {"prompt", "messages", "tools", "chat_template_kwargs", "response_format", "metadata"}
        plan.body = msgspec.structs.replace(body, **dict.fromkeys(large & set(body.__struct_fields__)))
        return plan

    def warm_up(self) -> None:
        """Does now what the first request of some kind would."""
        with contextlib.suppress(TankError):
            _ = self._longest_token
            content = "".join(self.tokenizer.special.ids)[:100]
            template = self._conversations.template
            template.encode([{"role": "user", "content": content}])

    @property
    def tokenizer(self) -> Tokenizer:
        if self._facts.tokenizer is None:
            raise RequestError("This bundle has no tokenizer, so it works on token ids and not on text.")
        return self._facts.tokenizer

    def _is_heavy(self, body: Body) -> bool:
        if body.response_format and body.response_format.type != "text":
            return True
        if not isinstance(body, ChatBody):
            return False
        return (
            bool(body.tools and body.tool_choice != "none")
            or (self.tokenizer.channels is not None and _may_not_call(body))
            or sum(1 + len(message.tool_calls or ()) for message in body.messages) > _LIGHT_MESSAGES
            # Special-token text takes a second tokenizer, and making that holds Python's lock.
            or self.tokenizer.special.pattern.search(msgspec.json.encode(body).decode()) is not None
        )

    def _completion(self, body: CompletionBody) -> Plan:
        name = self._model_name(body)
        if body.best_of not in (None, body.n):
            raise unsupported("best_of", "best_of other than n")
        if body.echo and body.logprobs is not None:
            raise unsupported("echo", "echo together with logprobs")
        if body.echo:
            _ = self.tokenizer
        given: Any = body.prompt
        prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        if len(prompts) * body.n > MAX_CHOICES:
            raise ApiError(400, f"A request may ask for at most {MAX_CHOICES} choices in all.", "prompt")
        plan = Plan(body, name, [], body.max_tokens or _COMPLETION_TOKENS, body.logprobs)
        if rule := _format_rule(body):
            plan.lark = f"start: {rule}"
        for prompt in prompts:
            if isinstance(prompt, int):
                raise ApiError(400, "prompt mixes token ids with other prompts.", "prompt")
            if isinstance(prompt, str):
                self._check_text(prompt, "prompt")
                prompt = self.tokenizer.encode(prompt, add_special_tokens=True)
            self._check_room(len(prompt), body.max_tokens, "prompt")
            try:
                plan.prompts.append(array("q", prompt))
            except (TypeError, OverflowError):
                ids = f"integers from 0 to {self._facts.vocab_size - 1}"
                raise ApiError(400, f"A list of token ids must hold only {ids}.", "prompt") from None
        return plan

    def _chat(self, body: ChatBody) -> Plan:
        name = self._model_name(body)
        if body.store:
            raise unsupported("store")
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if reserved := (_TEMPLATE_INPUTS | self.tokenizer.roles.keys()) & body.chat_template_kwargs.keys():
            raise ApiError(400, f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        messages = list(map(for_template, body.messages))
        self._check_characters(sum(len(message["content"]) for message in messages), "messages")
        listed = msgspec.to_builtins(body.tools) if body.tool_choice != "none" else []
        text, form = self._conversations.render(messages, listed, body.chat_template_kwargs)
        self._check_text(self._conversations.template.readable(text), "messages")
        prompt = array("q", self._conversations.template.tokenize(text))
        max_tokens = body.max_completion_tokens or body.max_tokens
        self._check_room(len(prompt), max_tokens, "messages")
        plan = Plan(body, name, [prompt], max_tokens, body.top_logprobs if body.logprobs else None)
        self._constrain(plan, body, form)
        if not plan.lark and _may_not_call(body):
            called = [call["function"]["name"] for each in messages for call in each.get("tool_calls", ())]
            plan.markup = form.markup([*(tool.function.name for tool in body.tools), *called])
        return plan

    def _constrain(self, plan: Plan, body: ChatBody, form: tools.CallFormat) -> None:
        rule, choice = _format_rule(body), body.tool_choice
        functions = [tool.function for tool in body.tools if choice != "none"]
        if len({function.name for function in functions}) < len(functions):
            raise ApiError(400, "Two tools have the same name.", "tools")
        if any((function.parameters or {}).get("type", "object") != "object" for function in functions):
            raise ApiError(400, 'The parameters of a tool must be a schema of type "object".', "tools")
        if isinstance(choice, ToolChoice):
            functions = [function for function in functions if function.name == choice.function.name]
        if not functions and choice not in ("none", "auto"):
            raise ApiError(400, "tool_choice asks for a tool that is not in tools.", "tool_choice")
        otherwise = rule if choice in ("none", "auto") else None
        plan.param = "tools" if functions else plan.param
        if marks := self.tokenizer.channels:
            constrained = functions or rule or _may_not_call(body)
            plan.lark = harmony.reply_grammar(marks, functions, otherwise) if constrained else ""
            return
        if not functions:
            plan.lark = rule and f"start: {rule}"
            return

        if otherwise and not form.tagged:
            raise unsupported(
                "response_format", "With this model's tool calls, which are JSON, response_format"
            )
        several = body.parallel_tool_calls and not isinstance(choice, ToolChoice)
        lead = self.tokenizer.backend.token_to_id(form.lead) if form.lead else None
        plan.lark = tools.call_grammar(form, functions, otherwise, several, lead)
        plan.reader = functools.partial(
            tools.CallReader, form, otherwise == "", only_calls=otherwise is None, only_whole=bool(body.stop)
        )

    def _model_name(self, body: Body) -> str:
        names = self._facts.names
        if body.model is not None and body.model not in names:
            message = f"There is no model called {body.model[:200]!r}. Use one of: {', '.join(names)}."
            raise ApiError(404, message, "model", "model_not_found")
        return body.model or names[0]

    def _limit_logprobs(self, plan: Plan, each_step: int) -> None:
        _ = self.tokenizer
        most = _MOST_LOGPROBS // each_step
        if (plan.max_tokens or 0) > most:
            limit = f"A reply may hold at most {_MOST_LOGPROBS:,} log-probabilities."
            raise ApiError(400, f"{limit} Ask for at most {most:,} tokens, or fewer choices.", "max_tokens")
        plan.max_tokens = plan.max_tokens or most

    def _check_room(self, tokens: int, max_tokens: int | None, param: str) -> None:
        if tokens + (max_tokens or 1) > self._context:
            reply = f", and the reply may have {max_tokens:,}" if max_tokens else ""
            raise self._too_long(f"The prompt has {tokens:,} tokens{reply}", param)

    def _check_characters(self, characters: int, param: str) -> None:
        """Refuses a text that cannot fit however it is split."""
        if characters > self._context and characters > self._context * self._longest_token:
            raise self._too_long(f"The prompt has {characters:,} characters", param)

    def _check_text(self, text: str, param: str) -> None:
        """Refuses, without the wait for all its tokens, a text whose start fills the context twice over."""
        self._check_characters(len(text), param)
        start = 12 * self._context
        while 2 * start < len(text):
            most = 2 * self._context + self._longest_token  # The cut may break up a token.
            if (tokens := len(self.tokenizer.encode(text[:start]))) > most:
                raise self._too_long(f"The first {start:,} characters have {tokens:,} tokens", param)
            start *= 3

    def _too_long(self, fact: str, param: str) -> ApiError:
        limit = f"This model's maximum context length is {self._context} tokens, the reply included."
        return ApiError(400, f"{limit} {fact}. Ask for less.", param, "context_length_exceeded")

    @functools.cached_property
    def _conversations(self) -> Conversations:
        return Conversations(self.tokenizer)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.backend.get_vocab()))


def _may_not_call(body: ChatBody) -> bool:
    """Whether a request without tools to call has to be kept from calling one."""
    calls = (m.role in ("tool", "function") or m.tool_calls or m.function_call for m in body.messages)
    return body.tool_choice == "none" or any(calls)


def _format_rule(body: Body) -> str:
    """The rule that `response_format` asks for, or "" for any text."""
    wanted = body.response_format
    if wanted and (wanted.type == "json_schema") != (wanted.json_schema is not None):
        message = 'response_format has a json_schema exactly when its type is "json_schema".'
        raise ApiError(400, message, "response_format")
    if wanted is None or wanted.type == "text":
        return ""
    return json_rule(wanted.json_schema.schema if wanted.json_schema else {"type": "object"})
