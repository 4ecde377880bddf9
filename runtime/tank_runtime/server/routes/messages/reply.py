"""Writes a reply of /v1/messages, and its errors."""

from __future__ import annotations

import msgspec

from ....text.messages import Json
from ...errors import ApiError
from ...replies.base import Job, event, new_id, thought_tokens
from ...replies.blocks import Block, BlockReply
from ...requests.content import encode_thought
from .request import MessagesRequest

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thought": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: ApiError) -> Json:
    kind = _ERRORS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = error.body()["error"]["message"]
    if error.code == "context_length_exceeded":
        # Anthropic's agent looks for these words, and then shortens its conversation.
        message = f"prompt is too long. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_event(error: ApiError, _: int) -> bytes:
    return event(error_body(error))


class Reply(BlockReply):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert isinstance(job.plan.body, MessagesRequest)
        self._omits_thoughts = job.plan.body.omits_thoughts
        self._envelope = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": job.plan.model,
        }

    def begin(self) -> list[Json]:
        return [{"type": "message_start", "message": self.whole()}]

    def open(self, block: Block) -> list[Json]:
        content = self._content(block) | ({"signature": ""} if block.kind == "thought" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def add(self, block: Block, text: str) -> list[Json]:
        if block.kind == "thought" and self._omits_thoughts:
            return [{"type": "ping"}]  # A silent stream would time out during a long thought.
        return [_delta(block, *_DELTAS[block.kind], text)]

    def close(self, block: Block) -> list[Json]:
        events = [{"type": "content_block_stop", "index": block.index}]
        if block.kind == "thought":
            events.insert(0, _delta(block, "signature_delta", "signature", self._content(block)["signature"]))
        return events

    def end(self) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._ending(), "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def whole(self) -> Json:
        content = list(map(self._content, self.blocks))
        return self._envelope | {"content": content, **self._ending(), "usage": self._usage()}

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "thought":
            # An omitted thought travels in its signature, so that the next turn's prompt has it.
            shown, hidden = ("", block.text) if self._omits_thoughts else (block.text, "")
            return {"type": "thinking", "thinking": shown, "signature": encode_thought(hidden)}
        try:
            arguments: object = msgspec.json.decode(block.text, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError):  # It has not begun, or `max_tokens` has cut it.
            arguments = {}
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.origin.name, "input": arguments}

    def _ending(self) -> Json:
        detokenizer, reason = self.generation.detokenizer, self.reason
        if reason == "stop" and detokenizer and detokenizer.stop_string in self.plan.body.stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": detokenizer.stop_string}
        if reason == "length":
            full = len(self.generation.token_ids) != self.plan.max_tokens
            reason = "model_context_window_exceeded" if full else "max_tokens"
        names = {"stop": "end_turn", "tool_calls": "tool_use"}
        return {"stop_reason": reason and names.get(reason, reason), "stop_sequence": None}

    def _usage(self) -> Json:
        cached = self.generation.cached_tokens or 0
        usage = {
            "input_tokens": self.generation.prompt_length - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self.generation.token_ids),
        }
        details = {"output_tokens_details": {"thinking_tokens": thought_tokens(self.generation)}}
        return usage | (details if self.finished else {})


def _delta(block: Block, kind: str, field: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}
