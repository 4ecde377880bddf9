"""The routes that take a body. A protocol is a file or a folder here, and a line in `ROUTES`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ...text.messages import Json
from ..errors import ApiError
from ..replies.base import BaseReply, Job
from ..requests.planning import Plan, Planner
from . import chat, completions, embeddings, scores, tokens
from .messages import reply as messages_reply
from .messages import request as messages
from .responses import reply as responses_reply
from .responses import request as responses


class Route(NamedTuple):
    path: str
    read: Callable[[bytes], Any]
    #: Turns what `read` gave into work for the model, or into the whole reply if that needs no model.
    plan: Callable[[Planner, Any], Plan | bytes]
    reply: Callable[[Job], BaseReply] = completions.Reply
    #: Writes the end of a stream that fails after so many events.
    error_event: Callable[[ApiError, int], bytes] = completions.error_event
    #: Its work may be far larger than its body, as a query is read once for each document.
    is_heavy: bool = False
    #: vLLM answers at these paths too.
    aliases: tuple[str, ...] = ()


ROUTES = {
    "completion": Route("/v1/completions", completions.read_completion, Planner.completion),
    "chat": Route("/v1/chat/completions", chat.read, Planner.chat),
    "responses": Route(
        "/v1/responses", responses.read, Planner.chat, responses_reply.Reply, responses_reply.error_event
    ),
    "messages": Route(
        "/v1/messages", messages.read, Planner.chat, messages_reply.Reply, messages_reply.error_event
    ),
    "count": Route("/v1/messages/count_tokens", messages.read, messages.count),
    "embeddings": Route("/v1/embeddings", embeddings.read, embeddings.plan, embeddings.Reply),
    "rerank": Route(
        "/v1/rerank",
        scores.read_rerank,
        scores.plan_rerank,
        scores.Reply,
        is_heavy=True,
        aliases=("/rerank", "/v2/rerank"),
    ),
    "score": Route(
        "/v1/score", scores.read_score, scores.plan_score, scores.Reply, is_heavy=True, aliases=("/score",)
    ),
    "tokenize": Route("/tokenize", tokens.read_text, tokens.tokenize),
    "detokenize": Route("/detokenize", tokens.read_tokens, tokens.detokenize),
}


def plan(planner: Planner, route: str, raw: bytes, only_light: bool = False) -> Plan | bytes | None:
    """With `only_light`, None for a request that may take long although its body is small."""
    if only_light and ROUTES[route].is_heavy:
        return None
    try:
        body = ROUTES[route].read(raw)
        return None if only_light and planner.is_heavy(body) else ROUTES[route].plan(planner, body)
    except RecursionError:
        raise ApiError(400, "The body is nested too deeply.") from None


def error_body(path: str, error: ApiError) -> Json:
    return messages_reply.error_body(error) if path.startswith(ROUTES["messages"].path) else error.body()
