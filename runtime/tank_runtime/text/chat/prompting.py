"""From a chat to its prompt, and to how its reply is constrained and read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from ..calls import harmony
from ..calls.format import CallFormat
from ..calls.reading import CallReader
from ..grammars.matcher import Grammars
from ..grammars.rules import Rules
from ..messages import AllowedTools, Chat, FieldError, Function, Json, NamedTool, unsupported
from ..reply.thoughts import Markup, Tags, thought_rules
from ..tokenization.tokenizer import Tokenizer
from .conversation import Conversations, for_template
from .dialect import Dialect

_TEMPLATE_INPUTS = {"self", "messages", "tools", "add_generation_prompt"}


@dataclass
class Reading:
    """How a reply is constrained and read. The default is for any text."""

    #: The grammar, if any.
    lark: str = ""
    markup: Markup | None = None
    #: If the reply may hold tool calls: makes a reader of them.
    reader: Callable[[], CallReader] | None = None
    #: If it must hold none: what it would begin one with, and those of them that are tokens.
    forbidden: Sequence[str] = ()
    banned: Sequence[int] = ()


class Prompter:
    """An `answer` is the body of a rule that the reply's text must fit, or "" for any text."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer, self._vocab_size, self._dialect = tokenizer, vocab_size, Dialect(tokenizer)
        self.grammars = Grammars(tokenizer, vocab_size, eos_token_ids, self._dialect.tokens)

    def plain(self, answer: str) -> Reading:
        """For a prompt that is not a chat."""
        return Reading(f"start: {answer}", Markup(self._dialect.tokens, True)) if answer else Reading()

    def render(self, chat: Chat) -> tuple[str, CallFormat]:
        """What `template.tokenize` takes, and the format of the model's calls."""
        if reserved := (_TEMPLATE_INPUTS | self._tokenizer.roles.keys()) & chat.chat_template_kwargs.keys():
            raise FieldError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        continues = chat.continue_final_message
        if continues and (chat.add_generation_prompt or chat.messages[-1].role != "assistant"):
            message = "continue_final_message needs the assistant's message last, and no generation prompt."
            raise FieldError(message, "continue_final_message")
        variables: Json = {"add_generation_prompt": not continues and chat.add_generation_prompt is not False}
        if effort := chat.reasoning_effort:
            thinks = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
            variables |= {"reasoning_effort": effort, **thinks}
        messages, tools = list(map(for_template, chat.messages)), msgspec.to_builtins(chat.offered)
        conversations = Conversations(self._tokenizer.template, self._dialect)
        return conversations.render(messages, tools, variables | chat.chat_template_kwargs, continues)

    def reading(self, chat: Chat, prompt: str, form: CallFormat, answer: str, has_stops: bool) -> Reading:
        """For the reply to what `render` gave."""
        functions, required = _callable(chat)
        otherwise, rules, reading = None if required else answer, Rules(), Reading()
        marks = None if chat.continue_final_message else self._tokenizer.channels
        if marks:
            if functions or answer or chat.tempted:
                reading.lark = rules.lark(harmony.reply_rule(rules, marks, functions, otherwise))
            return reading
        start = answer and rules.add(answer)
        if functions:
            if otherwise and not form.tagged:
                raise unsupported("response_format", "With this model's calls, which are JSON, a constraint")
            several = chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedTool)
            lead = self._tokenizer.backend.token_to_id(form.lead) if form.lead else None
            start = form.rule(rules, functions, otherwise, several, lead)
            types = {function.name: form.arguments.types(function) for function in functions}
            # Whether there is another answer is all that it needs of that rule.
            reading.reader = functools.partial(CallReader, form, types, otherwise and "answer", has_stops)
        elif chat.tempted and not answer:
            called = (
                call for each in map(for_template, chat.messages) for call in each.get("tool_calls", ())
            )
            names = [*(tool.function.name for tool in chat.tools), *(c["function"]["name"] for c in called)]
            reading.forbidden = form.markup(names)
            ids = map(self._tokenizer.backend.token_to_id, reading.forbidden)
            reading.banned = [token for token in ids if token is not None and token < self._vocab_size]
        tags, thinking = self._thought_after(prompt, chat)
        reading.markup = Markup(self._dialect.tokens, bool(start), tags, thinking)
        if start and tags:
            rules.lines += thought_rules(tags, thinking)
            start = f"thoughts {start}"
        reading.lark = start and rules.lark(start)
        return reading

    def _thought_after(self, prompt: str, chat: Chat) -> tuple[Tags | None, bool]:
        """The tags of a thought that may come, and whether the prompt has opened it."""
        if (tags := self._dialect.tags) is None:
            return None, False
        if chat.continue_final_message:
            text = chat.messages[-1].text
            thinking = text.rfind(tags.opening) > text.rfind(tags.closing)
            return tags if thinking else None, thinking
        end = prompt[-200:].rstrip()
        return None if end.endswith(tags.closing) else tags, end.endswith(tags.opening)


def _callable(chat: Chat) -> tuple[list[Function], bool]:
    """The functions that the reply may call, and whether it must call one."""
    functions, choice = {tool.function.name: tool.function for tool in chat.callable_tools}, chat.tool_choice
    if len(functions) < len(chat.callable_tools):
        raise FieldError("Two tools have the same name.", "tools")
    if any((each.parameters or {}).get("type", "object") != "object" for each in functions.values()):
        raise FieldError('The parameters of a tool must be a schema of type "object".', "tools")
    names, required = set(functions), choice == "required"
    if isinstance(choice, NamedTool):
        names, required = {choice.function.name}, True
    elif isinstance(choice, AllowedTools):
        names = {tool.function.name for tool in choice.allowed_tools.tools}
        required = choice.allowed_tools.mode == "required"
    if names - functions.keys() or (required and not names):
        raise FieldError("tool_choice asks for a tool that is not in tools.", "tool_choice")
    return [function for name, function in functions.items() if name in names], required
