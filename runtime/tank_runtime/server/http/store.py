"""Recent responses, so that a request to /v1/responses can refer to them.

The store is in the process that has the port, so it serves every replica and outlives each.
"""

from __future__ import annotations

import contextlib
from typing import Annotated, Any

import cachetools
import msgspec
from msgspec import Meta, Raw, Struct

from ..errors import ApiError
from ..routes.responses.request import MAX_ITEMS

_STORE_BYTES = 128 << 20
#: About what an entry takes besides its data.
_ENTRY_BYTES = 512


class _Item(Struct, gc=False):
    type: Any = None
    role: Any = None
    id: Any = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (self.type is None and self.role is None and bool(self.id))


class _Request(Struct):
    input: str | Annotated[list[_Item], Meta(max_length=MAX_ITEMS)] | None = None
    previous_response_id: str | None = None


class _Response(Struct):
    id: str
    output: list[Raw]


class ResponseStore:
    """Each entry has an owner, which is a credential. To any other owner it does not exist.

    A response, its conversation and each of its items are separate entries. So a client that refers to its
    old items does not also keep each turn's copy of the conversation.
    """

    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes = max_body_bytes
        self._entries: cachetools.LRUCache[tuple[bytes, str, str], bytes] = cachetools.LRUCache(
            _STORE_BYTES, getsizeof=lambda data: len(data) + _ENTRY_BYTES
        )

    def expand(self, owner: bytes, body: bytes) -> bytes:
        """Returns the body with all its items in `input`. A malformed one is left for the route to refuse."""
        try:
            request = msgspec.json.decode(body, type=_Request)
        except (ValueError, msgspec.DecodeError):
            return body
        except RecursionError:
            raise ApiError(400, "The body is nested too deeply.") from None
        given = request.input if isinstance(request.input, list) else []
        if request.previous_response_id is None and not any(item.is_reference for item in given):
            return body
        try:
            fields = msgspec.json.decode(body, type=dict[str, Raw])
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise ApiError(400, "The body must be a JSON object in UTF-8.") from None
        items = _input_items(fields.get("input"))
        for at, item in enumerate(given):
            if item.is_reference:
                items[at] = self._get(owner, "item", str(item.id), "input")
        if (previous := request.previous_response_id) is not None:
            items.insert(0, self._get(owner, "conversation", previous, "previous_response_id"))
        if sum(map(len, items)) > self._max_body_bytes:
            limit = f"{self._max_body_bytes:,} bytes (--max-body-bytes)"
            raise ApiError(
                413, f"With its stored items the input has over {limit}.", "input", "body_too_large"
            )
        return msgspec.json.encode(fields | {"input": Raw(b"[%b]" % b",".join(items))})

    def keep(self, owner: bytes, expanded_body: bytes, response: bytes) -> None:
        parsed = msgspec.json.decode(response, type=_Response)
        items = _input_items(msgspec.json.decode(expanded_body, type=dict[str, Raw])["input"])
        entries = {
            ("conversation", parsed.id): b",".join([*items, *map(bytes, parsed.output)]),
            ("response", parsed.id): response,
        }
        for item in parsed.output:
            entries["item", msgspec.json.decode(item, type=_Item).id] = bytes(item)
        for (kind, id_), data in entries.items():
            with contextlib.suppress(ValueError):  # It is larger than the whole store.
                self._entries[owner, kind, id_] = data

    def response(self, owner: bytes, response_id: str) -> bytes:
        return self._get(owner, "response", response_id, "response_id")

    def delete(self, owner: bytes, response_id: str) -> None:
        output = msgspec.json.decode(self.response(owner, response_id), type=_Response).output
        for item in output:
            self._entries.pop((owner, "item", msgspec.json.decode(item, type=_Item).id), None)
        for kind in ("response", "conversation"):
            self._entries.pop((owner, kind, response_id), None)

    def _get(self, owner: bytes, kind: str, id_: str, param: str) -> bytes:
        if (data := self._entries.get((owner, kind, id_))) is not None:
            return data
        what = "item" if kind == "item" else "response"
        message = (
            f"The {what} {id_[:100]!r} was not found. The server keeps only recent responses, in memory, and "
            "none made with store set to false. Send the whole conversation as input."
        )
        if kind == "conversation":
            raise ApiError(400, message, param, "previous_response_not_found")
        raise ApiError(404, message, param, "not_found")


def _input_items(given: Raw | None) -> list[bytes]:
    text = b"null" if given is None else bytes(given)
    if text.startswith(b'"'):
        return [b'{"role":"user","content":%b}' % text]
    return list(map(bytes, msgspec.json.decode(text, type=list[Raw] | None) or ()))
