"""vLLM's /tokenize, /detokenize and /tokenizer_info."""

from __future__ import annotations

import msgspec

from ... import checks
from ...text.messages import Chat, Closed
from ..errors import ApiError
from ..requests.fields import parse, parse_object, read_object
from ..requests.planning import Facts, Planner


class TokenizeBody(Closed):
    prompt: str
    model: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(Chat, kw_only=True):
    model: str | None = None
    #: A template writes those that it wants.
    add_special_tokens: bool = False
    return_token_strs: bool = False


class DetokenizeBody(Closed):
    tokens: list[int]
    model: str | None = None


def describe(facts: Facts) -> bytes:
    if facts.tokenizer is None:
        raise ApiError(404, "This bundle has no tokenizer.")
    return msgspec.json.encode(
        facts.tokenizer.roles | {"chat_template": facts.tokenizer.templates.get("default")}
    )


def read_text(raw: bytes) -> TokenizeBody | TokenizeChatBody:
    fields = parse_object(raw)
    if fields.get("messages") is None:
        return read_object(fields, TokenizeBody)
    return read_object(fields, TokenizeChatBody)


def read_tokens(raw: bytes) -> DetokenizeBody:
    return parse(raw, DetokenizeBody)


def tokenize(planner: Planner, body: TokenizeBody | TokenizeChatBody) -> bytes:
    planner.model_name(body.model)
    tokenizer = planner.tokenizer
    if isinstance(body, TokenizeBody):
        tokens = tokenizer.encode(body.prompt, body.add_special_tokens)
    else:
        tokens = planner.chat_tokens(body)
        if body.add_special_tokens and tokens[: len(first := tokenizer.encode("", True))] != first:
            tokens = first + tokens
    names = list(map(tokenizer.backend.id_to_token, tokens)) if body.return_token_strs else None
    answer = {"tokens": tokens, "count": len(tokens), "max_model_len": planner.facts.context}
    return msgspec.json.encode(answer | ({} if names is None else {"token_strs": names}))


def detokenize(planner: Planner, body: DetokenizeBody) -> bytes:
    planner.model_name(body.model)
    if body.tokens:
        checks.token_ids("tokens", body.tokens, planner.facts.vocab_size)
    return msgspec.json.encode({"prompt": planner.tokenizer.decode(body.tokens)})
