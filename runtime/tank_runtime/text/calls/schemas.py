"""A tool's JSON schema, taken apart for a syntax that is not JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...errors import RequestError
from ..grammars.rules import json_rule, regex
from ..messages import Function, Json
from .format import parameters_of

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
ALL_TYPES = frozenset({*_TYPES.values(), "null"})
#: Keywords that only a grammar for JSON itself can enforce, if any can.
_BEYOND = {
    "string": {"format"},
    "array": {"contains", "prefixItems", "unevaluatedItems", "uniqueItems"},
    "object": {
        "dependentRequired", "dependentSchemas", "maxProperties", "minProperties", "patternProperties",
        "propertyNames", "unevaluatedProperties",
    },
}  # fmt: skip
_NOTES = {"$defs", "default", "definitions", "description", "examples", "title"}
#: Inner anchors, lookarounds and backreferences.
_NOT_REGULAR = re.compile(r"(?<!\\)(\$|(?<!\[)\^|\(\?<?[=!])|\\[bB1-9]")
_DEEPEST = 32


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def keyword(schema: Json, name: str, kind: Any, default: Any = None) -> Any:
    if (value := schema.get(name)) is not None and not isinstance(value, kind):
        raise RequestError(f"In a tool's parameters, {name} cannot be {json.dumps(value)[:100]}.")
    return default if value is None else value


class Member(NamedTuple):
    #: None stands for any other, any number of times.
    name: str | None
    branches: list[Json]
    required: bool


class Parameters:
    """Those of one function. A branch is a schema with one `type`, and perhaps a `const`."""

    def __init__(self, function: Function) -> None:
        self.name, self.root, self._strict = function.name, parameters_of(function), bool(function.strict)

    def branches(self, schema: Any, depth: int = 0) -> list[Json]:
        """What fits `schema` fits one of these."""
        if depth > _DEEPEST:
            raise RequestError(
                f"The parameters of {self.name} refer to themselves, or are nested too deeply."
            )
        if not isinstance(schema, dict):
            return [] if schema is False else self.branches({})
        for name in schema.keys() & {"if", "not", "oneOf"}:
            self.skip(name)
        name = next((name for name in ("$ref", "allOf", "anyOf", "oneOf") if name in schema), "")
        rest = {key: value for key, value in schema.items() if key != name}
        if name == "$ref":
            choices = [self._merged(rest, self._find(keyword(schema, name, str, "")))]
        elif name == "allOf":
            choices = [self._merged(rest, *keyword(schema, name, list, []))]
        elif name:
            choices = [self._merged(rest, each) for each in keyword(schema, name, list, [])]
        elif "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else keyword(schema, "enum", list, [])
            return [{"type": type_of(value), "const": value} for value in values]
        else:
            types = keyword(schema, "type", str | list, sorted(ALL_TYPES - {"integer"}))
            return [schema | {"type": str(each)} for each in ([types] if isinstance(types, str) else types)]
        return [branch for each in choices for branch in self.branches(each, depth + 1)]

    def members(self, branch: Json) -> Iterator[Member]:
        """Of an object. One that lists properties gets no others, unless it asks for them."""
        self.check(branch)
        named, required = keyword(branch, "properties", dict, {}), keyword(branch, "required", list, [])
        other, required = branch.get("additionalProperties"), dict.fromkeys(map(str, required))
        for name, schema in (named | {name: other for name in required if name not in named}).items():
            if (branches := self.branches(schema)) or name in required:
                yield Member(name, branches, name in required)
        if other is not False and (other is not None or not named):
            yield Member(None, self.branches(other), False)

    def check(self, branch: Json) -> None:
        for name in branch.keys() & _BEYOND[branch["type"]]:
            self.skip(name)

    def skip(self, what: str) -> None:
        if self._strict:
            problem = f"{what} cannot be enforced in this model's syntax for calls"
            raise RequestError(f"In the parameters of {self.name}, {problem}. Leave out either it or strict.")

    def text(self, branch: Json) -> str:
        """A terminal for a string, with no quotes or escapes."""
        self.check(branch)
        least, most = keyword(branch, "minLength", int, 0), keyword(branch, "maxLength", int, "")
        terminal = f"/(?s:.{{{least},{most}}})/" if least or most != "" else "TEXT"
        pattern = keyword(branch, "pattern", str, "")
        inner = pattern.removeprefix("^").removesuffix("" if pattern.endswith(r"\$") else "$")
        if _NOT_REGULAR.search(inner):
            self.skip(f"the pattern {pattern[:100]}")
        elif pattern:
            before, after = not pattern.startswith("^"), pattern.endswith(inner) and inner != ""
            terminal += f" & ({'TEXT ' * before}{regex(inner)}{' TEXT' * after})"
        return terminal

    def json(self, branch: Json) -> str:
        """The body of a rule for a branch in JSON."""
        if '"$ref"' in json.dumps(branch):
            whole = json.dumps(branch | {"$defs": {"root": self.root}})
            branch = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return json_rule(branch, self._strict)

    def _find(self, reference: str) -> Any:
        found: Any = {"#": self.root}
        for step in reference.split("/"):
            found = {str(at): each for at, each in enumerate(found)} if isinstance(found, list) else found
            step = step.replace("~1", "/").replace("~0", "~")
            if not isinstance(found, dict) or step not in found:
                raise RequestError(f"The parameters of {self.name} have no {reference[:100]}.")
            found = found[step]
        return found

    def _merged(self, schema: Json, *others: Any) -> Json | bool:
        if any(other is False for other in others):
            return False
        for other in (other for other in others if isinstance(other, dict)):
            for name in (
                name for name in schema.keys() & other.keys() - _NOTES if schema[name] != other[name]
            ):
                self.skip(f"a second {name} for one value")
            schema = other | schema
        return schema
