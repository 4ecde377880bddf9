"""From a chat to its prompt, and to how its reply is constrained and read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from ...bundle.tower import Tower
from ..calls import harmony
from ..calls.format import CallFormat
from ..calls.grammar import AllowedCalls, CallRules, name_stems
from ..calls.reading import CallReader
from ..grammars.budget import ThinkingBudget
from ..grammars.matcher import Grammars
from ..grammars.rules import Rules, either, literal
from ..messages import AllowedTools, Chat, FieldError, Json, NamedTool, unsupported
from ..reply.thoughts import Markup, Tags
from ..tokenization.tokenizer import Tokenizer
from .conversation import Conversations, for_template
from .dialect import Dialect
from .pictures import PicturePrompts, with_marks

_TEMPLATE_INPUTS = {"self", "messages", "tools", "add_generation_prompt"}


@dataclass
class Reading:
    """How a reply is constrained and read. The default is for any text."""

    #: The grammar, or "" for none.
    lark: str = ""
    markup: Markup | None = None
    #: It makes a reader of tool calls, if the reply may hold any.
    reader: Callable[[], CallReader] | None = None
    #: If the reply must hold no calls, these are the texts that would begin one, and their tokens.
    forbidden: Sequence[str] = ()
    banned: Sequence[int] = ()
    #: `Grammars.compile` enforces it, along with the grammar.
    budget: ThinkingBudget | None = None


class Prompter:
    """An `answer` is the body of a rule that the reply's text must fit, or "" for any text."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int], tower: Tower | None = None
    ) -> None:
        self._tower = tower
        self._tokenizer, self._vocab_size, self._dialect = tokenizer, vocab_size, Dialect(tokenizer)
        self.grammars = Grammars(tokenizer, vocab_size, eos_token_ids, self._dialect.tokens)

    def plain(self, answer: str) -> Reading:
        """Says how to constrain the reply to a prompt that is not a chat."""
        return Reading(f"start: {answer}", Markup(self._dialect.tokens, True)) if answer else Reading()

    def render(self, chat: Chat) -> tuple[str, CallFormat]:
        """Returns the text that `template.tokenize` takes, and the format of the model's calls.

        If the chat has pictures for the model, it is `pictures.tokenize` that takes the text.
        """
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
        marked = with_marks(chat.messages, self._tower is not None)
        messages, tools = list(map(for_template, marked)), msgspec.to_builtins(chat.offered)
        if self._tokenizer.channels:
            messages = list(map(_with_thought_in_content, messages))
        variables |= chat.chat_template_kwargs
        pictures = self.pictures if self.picture_urls(chat) else None
        return self._conversations.render(messages, tools, variables, continues, pictures)

    def picture_urls(self, chat: Chat) -> list[str]:
        """Returns the pictures that the model is to read."""
        return chat.pictures if self._tower else []

    @functools.cached_property
    def pictures(self) -> PicturePrompts:
        assert self._tower
        return PicturePrompts(self._tokenizer, self._tower)

    def reading(self, chat: Chat, prompt: str, form: CallFormat, answer: str, has_stops: bool) -> Reading:
        """Says how to constrain and read the reply to what `render` gave."""
        allowed, marks = _allowed_calls(chat), self._tokenizer.channels
        if marks and not chat.continue_final_message:
            budget = None if chat.thinking_budget is None else ThinkingBudget(chat.thinking_budget, marks)
            if not (allowed.functions or answer or budget or chat.tempted):
                return Reading()
            rules = Rules()
            start = harmony.reply_rule(rules, marks, allowed, answer and rules.add(answer), bool(budget))
            return Reading(rules.lark(start), budget=budget)

        tags, thinking = self._thought_after(prompt, chat)
        constrained, reading = bool(allowed.functions or answer), Reading()
        markup = Markup(self._dialect.tokens, constrained, tags, thinking)
        if allowed.functions:
            if answer and not (form.tagged or allowed.required):
                raise unsupported("response_format", "With this model's calls, which are JSON, a constraint")
            free_text = not (answer or allowed.required)
            reading.reader = functools.partial(CallReader, form, allowed.functions, free_text, has_stops)
            if tags and form.tagged:
                names = tuple(dict.fromkeys(name_stems(form, allowed.functions).values()))
                markup = markup._replace(call_head=form.opening + form.head, call_names=names)
        elif chat.tempted and not answer:
            self._forbid_calls(reading, chat, form)
        if tags and chat.thinking_budget is not None:
            reading.budget = ThinkingBudget(chat.thinking_budget, markup)
        if constrained or reading.budget:
            reading.lark = self._lark(form, allowed, answer, markup)
        reading.markup = markup
        return reading

    @functools.cached_property
    def _conversations(self) -> Conversations:
        """A model with no chat template can still take plain prompts, so this is made only for a chat."""
        return Conversations(self._tokenizer.template, self._dialect)

    def _lark(self, form: CallFormat, allowed: AllowedCalls, answer: str, markup: Markup) -> str:
        rules = Rules()
        answer = answer and rules.add(answer)
        calls = CallRules(rules, form, allowed, answer) if allowed.functions else None
        leading_token = (
            self._tokenizer.backend.token_to_id(form.leading_token) if form.leading_token else None
        )
        reply = calls.reply(leading_token) if calls else answer or "TEXT"
        if not (tags := markup.tags):
            return rules.lark(reply)
        endings = [rf"{rules.lazy(f'TEXT {literal(tags.closing)}')} /\n{{1,2}}/? {reply}"]
        if calls and markup.call_head:
            endings.append(calls.within_thought(tags.closing))
        if not (answer or allowed.required):
            endings.append("TEXT")  # As without a grammar, the reply may end inside its thought.
        if markup.thinking:
            return rules.lark(either(endings))
        opening = rules.lazy(rf"/\n?/ {literal(tags.opening)}")
        return rules.lark(f"{opening} {either(endings)} | {reply}")

    def _forbid_calls(self, reading: Reading, chat: Chat, form: CallFormat) -> None:
        called = (call for each in map(for_template, chat.messages) for call in each.get("tool_calls", ()))
        names = [*(tool.function.name for tool in chat.tools), *(call["function"]["name"] for call in called)]
        reading.forbidden = form.markup(names)
        ids = map(self._tokenizer.backend.token_to_id, reading.forbidden)
        reading.banned = [token for token in ids if token is not None and token < self._vocab_size]

    def _thought_after(self, prompt: str, chat: Chat) -> tuple[Tags | None, bool]:
        """Returns the tags of a thought that may come, and whether the prompt has opened it."""
        if (tags := self._dialect.tags) is None:
            return None, False
        if chat.continue_final_message:
            text = chat.messages[-1].text
            thinking = text.rfind(tags.opening) > text.rfind(tags.closing)
            return tags if thinking else None, thinking
        end = prompt[-200:].rstrip()
        return None if end.endswith(tags.closing) else tags, end.endswith(tags.opening)


def _with_thought_in_content(message: Json) -> Json:
    """gpt-oss's template takes a call's thought or its text, not both, and writes either as the thought."""
    if "tool_calls" in message and message["content"] and "reasoning_content" in message:
        return message | {"content": f"{message['reasoning_content']}\n\n{message['content']}"}
    return message


def _allowed_calls(chat: Chat) -> AllowedCalls:
    functions, choice = {tool.function.name: tool.function for tool in chat.callable_tools}, chat.tool_choice
    if len(functions) < len(chat.callable_tools):
        raise FieldError("Two tools have the same name.", "tools")
    for function in functions.values():
        types = (function.parameters or {}).get("type", "object")
        if "object" not in (types if isinstance(types, list) else [types]):
            raise FieldError(f'The parameters of {function.name} must be a schema of type "object".', "tools")
    names, required = set(functions), choice == "required"
    if isinstance(choice, NamedTool):
        names, required = {choice.function.name}, True
    elif isinstance(choice, AllowedTools):
        names = {tool.function.name for tool in choice.allowed_tools.tools}
        required = choice.allowed_tools.mode == "required"
    if names - functions.keys() or (required and not names):
        raise FieldError("tool_choice asks for a tool that is not in tools.", "tool_choice")
    several = chat.parallel_tool_calls and not isinstance(choice, NamedTool)
    return AllowedCalls([each for name, each in functions.items() if name in names], required, several)
