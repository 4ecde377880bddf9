"""From a request's body to its prompts and its grammar. This needs no model, so any process can do it."""

from __future__ import annotations

import contextlib
import copy
import functools
from array import array
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ...bundle.pooling import Pooling
from ...bundle.sampling import SamplingDefaults
from ...bundle.tower import Tower
from ...errors import RequestError, TankError
from ...media.picture import Picture
from ...text.chat.prompting import Prompter, Reading
from ...text.grammars.structures import structure_rule
from ...text.messages import Chat, Json, unsupported
from ...text.tokenization.tokenizer import Tokenizer
from ..errors import ApiError
from .bodies import MAX_CHOICES, Body, ChatRequest, CompletionBody
from .pictures import PlannedPicture, plan_pictures

#: This is OpenAI's default for /v1/completions. A chat reply may fill the context.
_COMPLETION_TOKENS = 16
#: A reply may hold this many log-probabilities. Each takes about ten bytes until it is sent.
_MOST_LOGPROBS = 1 << 26
#: With more messages and calls a request is heavy, as some templates take time with their number squared.
_LIGHT_MESSAGES = 128
_LARGE_FIELDS = {
    "prompt", "chat", "metadata", "response_format", "structured_outputs", "guided_json",
    "guided_regex", "guided_choice", "guided_grammar",
}  # fmt: skip
#: OpenAI's defaults apply to what neither the request nor the model sets.
_SAMPLING = SamplingDefaults(
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    min_p=0.0,
    repetition_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
).as_options()


@dataclass(frozen=True)
class Facts:
    """What a planner needs to know about the model."""

    tokenizer: Tokenizer | None
    #: The model's name, and then those of its adapters.
    names: list[str]
    context: int
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    pooling: Pooling = field(default_factory=Pooling)
    #: This is False for a model that only embeds.
    generates: bool = True
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)
    tower: Tower | None = None
    #: The model is a reranker, or was saved for embeddings.
    scores: bool = False
    is_encoder: bool = False


@dataclass
class Plan:
    #: Its large fields are set to None, as the plan may have to travel from a worker.
    body: Body
    model: str
    prompts: list[array[int]]
    max_tokens: int | None
    #: How many of the likeliest tokens to score, at each new token and at each of the prompt's.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    reading: Reading = field(default_factory=Reading)
    #: The parameter that asked for the grammar, if there is one.
    param: str = "response_format"
    #: This is set if each prompt is to be embedded.
    pooling: Pooling | None = None
    #: If each prompt is a query with a document, where the document's segment begins.
    second_texts: list[int] = field(default_factory=list)
    #: The temperature, the cuts and the penalties, with their defaults filled in.
    sampling: Json = field(default_factory=dict)
    #: A digest of the ids that the request gives for its end user.
    end_user: bytes = b""
    #: The server takes these out of the plan, and puts their decoded tiles in.
    pictures: list[PlannedPicture] = field(default_factory=list)
    tiles: list[Picture] = field(default_factory=list)

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.body.n


class Planner:
    def __init__(self, facts: Facts, one_credential: bool = False) -> None:
        """A planner that serves only `one_credential` may keep the tokens of its conversations."""
        self.facts, self._context, self._one_credential = facts, facts.context, one_credential
        self._fetched: Mapping[str, bytes] = {}

    def with_files(self, fetched: Mapping[str, bytes]) -> Planner:
        """Returns a planner for one request, which has the files at the URLs of its pictures."""
        planner = copy.copy(self)
        planner._fetched = fetched
        return planner

    def warm_up(self) -> None:
        """Does now what the first request of some kind would."""
        with contextlib.suppress(TankError):
            _ = self._longest_token
            self.prompter.grammars.compile('start: "a"')
        with contextlib.suppress(TankError):
            content = "".join(self.tokenizer.special.ids)[:100]
            self.tokenizer.template.encode([{"role": "user", "content": content}])
        with contextlib.suppress(TankError):
            _ = self.facts.tower and self.prompter.pictures

    @property
    def tokenizer(self) -> Tokenizer:
        if self.facts.tokenizer is None:
            raise RequestError("This bundle has no tokenizer, so it works on token ids and not on text.")
        return self.facts.tokenizer

    @functools.cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.tokenizer, self.facts.vocab_size, self.facts.eos_token_ids, self.facts.tower)

    def is_heavy(self, body: object) -> bool:
        """Says whether a request may take long although its body is small."""
        if isinstance(body, Body) and body.structures:
            return True
        if not isinstance(chat := body.chat if isinstance(body, ChatRequest) else body, Chat):
            return False
        return (
            bool(chat.callable_tools or (self.facts.tower and chat.pictures))
            or chat.thinking_budget is not None
            or (self.tokenizer.channels is not None and chat.tempted)
            or sum(1 + len(message.tool_calls or ()) for message in chat.messages) > _LIGHT_MESSAGES
            # Special-token text takes a second tokenizer, and making that holds Python's lock.
            or self.tokenizer.special.pattern.search(msgspec.json.encode(chat).decode()) is not None
        )

    def completion(self, body: CompletionBody) -> Plan:
        name = self._generating(body)
        if body.best_of and body.best_of != body.n:
            raise unsupported("best_of", "best_of other than n")
        if body.suffix:
            raise unsupported("suffix")
        if body.echo:
            _ = self.tokenizer
        prompts = as_prompts(body.prompt)
        if len(prompts) * body.n > MAX_CHOICES:
            raise ApiError(400, f"A request may ask for at most {MAX_CHOICES} choices in all.", "prompt")
        asked = None if body.max_tokens == -1 else body.max_tokens
        plan = Plan(body, name, [], _COMPLETION_TOKENS if body.max_tokens is None else asked, body.logprobs)
        if body.echo and body.logprobs is not None:
            plan.prompt_logprobs = body.logprobs
        if answer := self._answer(plan):
            plan.reading = self.prompter.plain(answer)
        for prompt in prompts:
            if isinstance(prompt, str):
                self._check_text(prompt, "prompt")
                prompt = self.tokenizer.encode(prompt, add_special_tokens=body.add_special_tokens)
                prompt = prompt or self.facts.eos_token_ids[:1]  # After nothing, a new document starts.
            plan.prompts.append(self.token_array(prompt, "prompt", asked != 0))
        return self._finished(plan)

    def chat(self, body: ChatRequest) -> Plan:
        name, chat = self._generating(body), body.chat
        self._check_characters(sum(len(message.text) for message in chat.messages), "messages")
        (text, form), template = self.prompter.render(chat), self.tokenizer.template
        self._check_text(template.readable(text), "messages")
        asked = None if body.max_tokens == -1 else body.max_tokens
        owner = (body.cache_salt, body.end_user) if self._one_credential else None
        tokens, pictures = self._tokenize(chat, text, owner)
        prompt = self.token_array(tokens, "messages", asked != 0)
        plan = Plan(body, name, [prompt], asked, body.logprobs, pictures=pictures)
        plan.reading = self.prompter.reading(chat, text, form, self._answer(plan), bool(body.stops))
        plan.param = "tools" if chat.callable_tools else plan.param
        return self._finished(plan)

    def chat_tokens(self, chat: Chat) -> list[int]:
        """Returns the prompt that `chat` would give, however long."""
        return self._tokenize(chat, self.prompter.render(chat)[0], None)[0]

    def model_name(self, given: str | None) -> str:
        names = self.facts.names
        if given is not None and given not in names:
            message = f"There is no model called {given[:200]!r}. Use one of: {', '.join(names)}."
            raise ApiError(404, message, "model", "model_not_found")
        return given or names[0]

    def token_array(self, tokens: Any, param: str, has_reply: bool) -> array[int]:
        """Refuses a prompt that does not fit, or that leaves no room for one token of its reply."""
        if isinstance(tokens, int):
            raise ApiError(400, f"{param} mixes token ids with other prompts.", param)
        if len(tokens) + has_reply > self._context:
            raise self._too_long(f"The prompt has {len(tokens):,} tokens", param)
        try:
            return array("q", tokens)
        except (TypeError, OverflowError):
            ids = f"integers from 0 to {self.facts.vocab_size - 1}"
            raise ApiError(400, f"A list of token ids must hold only {ids}.", param) from None

    def _tokenize(
        self, chat: Chat, text: str, owner: Hashable | None
    ) -> tuple[list[int], list[PlannedPicture]]:
        if urls := self.prompter.picture_urls(chat):
            return plan_pictures(self.prompter.pictures, text, urls, self._fetched, owner)
        return self.tokenizer.template.tokenize(text, owner), []

    def _generating(self, body: Body) -> str:
        if not self.facts.generates:
            work, path = ("reranks", "rerank") if self.facts.pooling.reranks else ("embeds", "embeddings")
            raise ApiError(400, f"This model only {work}, and cannot write text. Use /v1/{path}.", "model")
        return self.model_name(body.model)

    def _answer(self, plan: Plan) -> str:
        """Returns the rule that the answer must fit, or "" for any text."""
        if not (structures := plan.body.structures):
            return ""
        plan.param, *others = structures
        if others:
            raise ApiError(400, f"{plan.param} and {others[0]} cannot both constrain the answer.", plan.param)
        try:
            return structure_rule(structures[plan.param])
        except RequestError as error:
            raise ApiError(400, str(error), plan.param) from None

    def _finished(self, plan: Plan) -> Plan:
        body = plan.body
        if body.stream_options and not body.stream:
            raise ApiError(400, "stream_options needs stream to be true.", "stream_options")
        if body.prompt_logprobs is not None:
            if body.stream:
                raise unsupported("prompt_logprobs", "In a stream, prompt_logprobs")
            plan.prompt_logprobs = max(body.prompt_logprobs, plan.prompt_logprobs or 0)
        if plan.logprobs is not None or plan.prompt_logprobs is not None:
            self._limit_logprobs(plan)
        given = {name: value for name in _SAMPLING if (value := getattr(body, name)) is not None}
        plan.sampling = _SAMPLING | self.facts.sampling.as_options() | given
        plan.end_user = body.end_user
        plan.body = msgspec.structs.replace(
            body, **dict.fromkeys(_LARGE_FIELDS & set(body.__struct_fields__))
        )
        return plan

    def _limit_logprobs(self, plan: Plan) -> None:
        _ = self.tokenizer
        room, limit = _MOST_LOGPROBS, f"A reply may hold at most {_MOST_LOGPROBS:,} log-probabilities."
        if plan.prompt_logprobs is not None:
            room -= plan.body.n * sum(map(len, plan.prompts)) * (1 + plan.prompt_logprobs)
        if room < 0:
            raise ApiError(400, f"{limit} Score fewer prompts, or fewer tokens at each place.", "prompt")
        if plan.logprobs is not None:
            most = room // (plan.sequences * (1 + plan.logprobs))
            rest_of_context = self._context - min(map(len, plan.prompts))
            if plan.max_tokens is None or plan.max_tokens > rest_of_context:
                plan.max_tokens = most if most < rest_of_context else None
            elif plan.max_tokens > most:
                raise ApiError(
                    400, f"{limit} Ask for at most {most:,} tokens, or fewer choices.", "max_tokens"
                )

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
        return ApiError(400, f"{limit} {fact}. Send a shorter one.", param, "context_length_exceeded")

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.backend.get_vocab()))


def as_prompts(given: Any) -> list[Any]:
    """A text, or a flat list of ids, is one prompt."""
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given
