"""The routes that take a body. A protocol is a file here, and its lines in `ROUTES`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ...text.messages import Json
from ..errors import ApiError
from ..replies.base import Job, Reply
from ..requests.planning import Plan, Planner
from . import completions, embeddings, messages, responses, tokens


class Route(NamedTuple):
    path: str
    read: Callable[[bytes], Any]
    #: From what `read` gave: the work for the model, or the whole reply if that needs none.
    plan: Callable[[Planner, Any], Plan | bytes]
    reply: Callable[[Job], Reply] = completions.Reply
    #: The end of a stream that fails after this many events.
    error_event: Callable[[ApiError, int], bytes] = completions.error_event


ROUTES = {
    "completion": Route("/v1/completions", completions.read_completion, Planner.completion),
    "chat": Route("/v1/chat/completions", completions.read_chat, Planner.chat),
    "responses": Route("/v1/responses", responses.read, Planner.chat, responses.Reply, responses.error_event),
    "messages": Route("/v1/messages", messages.read, messages.plan, messages.Reply, messages.error_event),
    "count": Route("/v1/messages/count_tokens", messages.read, messages.count),
    "embeddings": Route("/v1/embeddings", embeddings.read, embeddings.plan, embeddings.Reply),
    "tokenize": Route("/tokenize", tokens.read_text, tokens.tokenize),
    "detokenize": Route("/detokenize", tokens.read_tokens, tokens.detokenize),
}


def plan(planner: Planner, route: str, raw: bytes, only_light: bool = False) -> Plan | bytes | None:
    """With `only_light`, None for a request that may take long although its body is small."""
    try:
        body = ROUTES[route].read(raw)
        return None if only_light and planner.is_heavy(body) else ROUTES[route].plan(planner, body)
    except RecursionError:
        raise ApiError(400, "The body is nested too deeply.") from None


def error_body(path: str, error: ApiError) -> Json:
    return messages.error_body(error) if path.startswith(ROUTES["messages"].path) else error.body()
