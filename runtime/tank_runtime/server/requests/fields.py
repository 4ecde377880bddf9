"""Reads a body into its structs, and decides what becomes of the fields that they lack.

Clients add fields faster than a server can learn them, so an unknown field is ignored and logged once. Two
kinds are refused by name, because ignoring them would silently change the answer: a misspelling of a known
field, and a field that a struct lists as `unsupported`.
"""

from __future__ import annotations

import functools
import logging
import typing
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from ...text.messages import FieldError, Json, S, checked, unsupported
from ..errors import ApiError

#: Of different names: in one request, and in the log.
_MOST_UNKNOWN, _MOST_LOGGED = 256, 1000
_LONGEST_NAME = 100
#: Fields of other APIs that only look like misspellings.
_LOOKALIKES = {"models", "speed"}
#: A misspelling of one of these does no harm, because they ask nothing of the reply.
_LABELS = {"service_tier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}

_log = logging.getLogger("tank.server.fields")
#: What this process has logged. A worker passes it on to the server.
ignored: set[str] = set()


class Other(Struct, tag="other"):
    """In a union of tagged structs, this takes an object of any other `type`, with its fields unchecked."""

    fields: Json

    @property
    def type(self) -> str:
        return str(self.fields.get("type"))[:_LONGEST_NAME]


def parse_object(raw: bytes) -> Json:
    try:
        return msgspec.json.decode(raw, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, f"The body must be a JSON object: {error}.") from None


def parse(raw: bytes, kind: type[S]) -> S:
    return read_object(parse_object(raw), kind)


def read_object(fields: Json, kind: type[S]) -> S:
    """At any depth, a field that is null counts as absent."""
    reader = _Reader()
    body = checked(reader.known_fields(fields, kind, ""), kind)
    for path in sorted(reader.unknown):
        log_ignored(f"the field {path!a}")
    return body


def log_ignored(what: str) -> None:
    if what not in ignored and len(ignored) < _MOST_LOGGED:
        ignored.add(what)
        _log.warning("Ignoring %s, in this request and later ones.", what)


class _Layout(NamedTuple):
    #: By a field's name, the structs that its value may hold.
    fields: dict[str, list[type[Struct]]]
    #: The fields that tank cannot honour, each with the value that asks for nothing.
    unsupported: Json


@functools.cache
def _layout(kind: type[Struct]) -> _Layout:
    fields = {field.encode_name: list(_structs_in(field.type)) for field in msgspec.structs.fields(kind)}
    if kind.__struct_config__.tag:
        fields["type"] = []
    return _Layout(fields, getattr(kind, "unsupported", {}))


def _structs_in(annotation: Any) -> Iterator[type[Struct]]:
    if isinstance(annotation, type) and issubclass(annotation, Struct):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _structs_in(argument)


class _Reader:
    def __init__(self) -> None:
        self.unknown: set[str] = set()

    def known_fields(self, given: Json, kind: type[Struct], prefix: str) -> Json:
        layout, kept = _layout(kind), {}
        for name, value in given.items():
            if value is None:
                continue
            if name in layout.fields:
                kinds = layout.fields[name]
                kept[name] = self._value(value, kinds, prefix + name) if kinds else value
            elif name in layout.unsupported:
                if value not in (layout.unsupported[name], [], ""):
                    raise unsupported(prefix + name)
            else:
                self._check_name(name, layout.fields, prefix, given)
        return kept

    def _value(self, value: Any, kinds: list[type[Struct]], path: str) -> Any:
        if isinstance(value, list):
            return [self._value(each, kinds, path) for each in value]
        if not isinstance(value, dict):
            return value
        if kinds[0].__struct_config__.tag is None:
            return self.known_fields(value, kinds[0], f"{path}.")
        # An object with no type is of the union's first kind.
        tag = value.get("type") or kinds[0].__struct_config__.tag
        for kind in kinds:
            if kind.__struct_config__.tag == tag and kind is not Other:
                return self.known_fields(value, kind, f"{path}.") | {"type": tag}
        if Other not in kinds:
            return value
        tags = tuple(str(kind.__struct_config__.tag) for kind in kinds if kind is not Other)
        if meant := _misspelt(str(tag)[:_LONGEST_NAME], tags):
            raise FieldError(f"{path} has no type {tag}. Did you mean {meant}?", path.partition(".")[0])
        return {"type": "other", "fields": value}

    def _check_name(self, name: str, known: Iterable[str], prefix: str, given: Json) -> None:
        if (path := prefix + name[:_LONGEST_NAME]) in self.unknown:
            return
        if len(self.unknown) == _MOST_UNKNOWN:
            raise ApiError(400, f"A request may have at most {_MOST_UNKNOWN} different unknown fields.")
        meant = _misspelt(name[:_LONGEST_NAME], tuple(known))
        # Some clients send one value under two spellings.
        if meant and meant not in _LABELS and name not in _LOOKALIKES and given.get(meant) != given[name]:
            message = f"{path} is not supported. Did you mean {prefix}{meant}?"
            raise FieldError(message, path, "unsupported_parameter")
        self.unknown.add(path)


@functools.lru_cache(_MOST_LOGGED)
def _misspelt(name: str, known: tuple[str, ...]) -> str | None:
    """Returns the known name that `name` is nearest to, if it is near. Longer names allow more slips."""
    letters = _letters(name)
    for slips, shortest in ((0, 1), (1, 4), (2, 10)):
        for each in known:
            if len(each) >= shortest and _within(letters, _letters(each), slips):
                return each
    return None


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _within(a: str, b: str, slips: int) -> bool:
    """A slip adds a letter, drops one, changes one or swaps two."""
    if slips == 0 or abs(len(a) - len(b)) > slips:
        return a == b
    while a and a[0] == b[:1]:
        a, b = a[1:], b[1:]
    mended = [(a[1:], b), (a, b[1:]), (a[1:], b[1:]), (a[1:2] + a[:1] + a[2:], b)]
    return any(_within(*pair, slips - 1) for pair in mended)
