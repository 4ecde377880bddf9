"""Writes a reply of /v1/responses."""

from __future__ import annotations

import time

import msgspec

from ....text.messages import Json
from ...errors import ApiError
from ...replies.base import Job, event, new_id, thought_tokens
from ...replies.blocks import Block, BlockReply
from ...requests.content import encode_thought
from .request import ResponsesRequest
from .tools import BUILT_IN

#: By what a block is: the prefix of its item's id, the name of its text's events, and its text's field there.
_SHAPES = {
    "thought": ("rs_", "reasoning_text", "text"),
    "text": ("msg_", "output_text", "text"),
    "function": ("fc_", "function_call_arguments", "arguments"),
    "custom": ("ctc_", "custom_tool_call_input", "input"),
}


def error_event(error: ApiError, number: int) -> bytes:
    """The official client raises only if it finds `error`."""
    body = error.body()
    return event(body["error"] | body | {"type": "error", "sequence_number": number})


class Reply(BlockReply):
    """A built-in tool's call has no events for its pieces, so its item is sent when it is whole."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert isinstance(job.plan.body, ResponsesRequest)
        self._request = job.plan.body
        self._envelope = {name: msgspec.Raw(value) for name, value in self._request.repeated.items()} | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": job.plan.model,
            "temperature": job.plan.sampling["temperature"],
            "top_p": job.plan.sampling["top_p"],
            "truncation": "disabled",
            "error": None,
            "incomplete_details": None,
        }

    def numbered(self, value: Json, number: int) -> Json:
        return value | {"type": f"response.{value['type']}", "sequence_number": number}

    def begin(self) -> list[Json]:
        response: Json = self._envelope | {"status": "in_progress", "output": [], "usage": None}
        return [{"type": kind, "response": response} for kind in ("created", "in_progress")]

    def open(self, block: Block) -> list[Json]:
        if _shape(block) in BUILT_IN:
            return []
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
            item.pop("encrypted_content", None)
        return [_item_event(block, "added", item), *_part_events(block, "added")]

    def add(self, block: Block, text: str) -> list[Json]:
        return [] if _shape(block) in BUILT_IN else [_text_event(block, "delta") | {"delta": text}]

    def close(self, block: Block) -> list[Json]:
        if not (item := self._item(block)):
            return []
        done = _item_event(block, "done", item)
        if (shape := _shape(block)) in BUILT_IN:
            return [_item_event(block, "added", item | {"status": "in_progress"}), done]
        text = _text_event(block, "done") | {_SHAPES[shape][2]: block.text}
        if shape == "function":
            text["name"] = block.origin.name
        return [text, *_part_events(block, "done"), done]

    def end(self) -> list[Json]:
        return [{"type": (response := self.whole())["status"], "response": response}]

    def whole(self) -> Json:
        generation, cut = self.generation, self.reason == "length"
        prompt, new = generation.prompt_length, len(generation.token_ids)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": new,
            "output_tokens_details": {"reasoning_tokens": thought_tokens(generation)},
            "total_tokens": prompt + new,
        }
        response = self._envelope | {
            "status": "incomplete" if cut else "completed",
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": list(filter(None, map(self._item, self.blocks))),
            "usage": usage,
        }
        if self._request.store:
            self.to_store = msgspec.json.encode(response)
        return response

    def _item(self, block: Block) -> Json:
        """Returns nothing for a built-in tool's call that was cut short, as no item could hold it."""
        shape, cut = _shape(block), self.reason == "length" and block is self.blocks[-1]
        item: Json = {"id": _item_id(block), "status": "incomplete" if cut else "completed"}
        if shape == "text":
            return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}
        if shape == "thought":
            if self._request.encodes_thoughts:
                item["encrypted_content"] = encode_thought(block.text)
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        item["call_id"] = f"call_{block.id}"
        if shape in BUILT_IN:
            return _built_in_item(block, item)
        item["name"] = block.origin.name
        if block.origin.namespace:
            item["namespace"] = block.origin.namespace
        kind = "function_call" if shape == "function" else "custom_tool_call"
        return {"type": kind, **item, _SHAPES[shape][2]: block.text}


def _built_in_item(block: Block, item: Json) -> Json:
    tool = BUILT_IN[block.origin.type]
    try:
        arguments = tool.arguments | msgspec.json.decode(block.text, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {}
    fields = {tool.field: arguments} if tool.field else arguments
    return {"type": f"{block.origin.type}_call", **item, "status": "completed", **tool.item_fields, **fields}


def _shape(block: Block) -> str:
    return block.origin.type if block.kind == "call" else block.kind


def _item_id(block: Block) -> str:
    return (_SHAPES[shape][0] if (shape := _shape(block)) in _SHAPES else "tc_") + block.id


def _part(block: Block) -> Json:
    part = {"type": _SHAPES[block.kind][1], "text": block.text}
    return part | ({"annotations": [], "logprobs": []} if block.kind == "text" else {})


def _place(block: Block) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index}
    return place | ({} if block.kind == "call" else {"content_index": 0})


def _item_event(block: Block, stage: str, item: Json) -> Json:
    return {"type": f"output_item.{stage}", "output_index": block.index, "item": item}


def _part_events(block: Block, stage: str) -> list[Json]:
    if block.kind == "call":
        return []
    return [{"type": f"content_part.{stage}", **_place(block), "part": _part(block)}]


def _text_event(block: Block, stage: str) -> Json:
    scores: Json = {"logprobs": []} if block.kind == "text" else {}
    return {"type": f"{_SHAPES[_shape(block)][1]}.{stage}", **_place(block), **scores}
