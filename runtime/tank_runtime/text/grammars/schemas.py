"""Reads the keywords and references of a JSON schema."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from ...errors import RequestError
from ..messages import Json
from .patterns import may_match

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
ALL_TYPES = frozenset({*_TYPES.values(), "null"})


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _TYPES.get(type(value), "null")


def keyword(schema: Json, name: str, kind: Any, default: Any = None) -> Any:
    """Returns a keyword's value, and refuses one that is not of the Python type `kind`."""
    value = schema.get(name)
    if value is not None and not isinstance(value, kind):
        raise RequestError(f"In a schema, {name} cannot be {json.dumps(value)[:100]}.")
    return default if value is None else value


def types_of(schema: Json) -> frozenset[str]:
    """The types that the `type` keyword allows. "number" brings "integer" with it."""
    named = keyword(schema, "type", str | list, ALL_TYPES)
    types = frozenset([named] if isinstance(named, str) else map(str, named))
    if unknown := types - ALL_TYPES:
        raise RequestError(f"In a schema, type cannot be {min(unknown)[:100]!r}.")
    return types | {"integer"} if "number" in types else types


def constants_of(schema: Json) -> list[Any] | None:
    """The values that `const` or `enum` lists, or None if the schema has neither."""
    return [schema["const"]] if "const" in schema else keyword(schema, "enum", list)


def member_schemas(schema: Json, key: str) -> list[Any]:
    """The schemas that an object's own keywords give to the value of `key`."""
    patterns, named = keyword(schema, "patternProperties", dict, {}), keyword(schema, "properties", dict, {})
    found = [each for pattern, each in patterns.items() if may_match(pattern, key)]
    if key in named:
        found.append(named[key])
    return found or [schema.get("additionalProperties", True)]


def item_schemas(schema: Json) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and the schema of all later ones."""
    if isinstance(schema.get("items"), list):  # Drafts before 2020 wrote a tuple like this.
        return schema["items"], schema.get("additionalItems", True)
    return keyword(schema, "prefixItems", list, []), schema.get("items", True)


def objects_in(value: Any) -> Iterator[Json]:
    """Every JSON object in `value`, at any depth."""
    unseen = [value]
    while unseen:
        if isinstance(value := unseen.pop(), list):
            unseen += value
        elif isinstance(value, dict):
            unseen += value.values()
            yield value


class References:
    """Finds what a `$ref` names inside one schema. It never fetches another."""

    def __init__(self, root: Any) -> None:
        self._root = root

    def target(self, schema: Json) -> Any:
        reference = keyword(schema, "$ref", str, "")
        address, _, fragment = reference.partition("#")
        found = self._by_name.get(address) if address else self._root
        if fragment and not fragment.startswith("/"):
            found = self._by_name.get(f"#{fragment}")
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(found, list):
                found = {str(index): each for index, each in enumerate(found)}
            key = step.replace("~1", "/").replace("~0", "~")
            found = found.get(key) if isinstance(found, dict) else None
        if found is None:
            raise RequestError(f"The schema refers to {reference[:100]}, which it does not hold.")
        return found

    @functools.cached_property
    def _by_name(self) -> dict[str, Json]:
        named = {}
        for schema in objects_in(self._root):
            if isinstance(address := schema.get("$id"), str):
                named[address] = named[address.rpartition("/")[2]] = schema
            if isinstance(anchor := schema.get("$anchor"), str):
                named[f"#{anchor}"] = schema
        return named
