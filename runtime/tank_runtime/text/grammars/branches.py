"""Takes a JSON schema apart into branches, each of one type, with no `$ref`, `allOf` or `anyOf` left."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...errors import RequestError
from ..messages import Json
from .schemas import ALL_TYPES, References, constants_of, keyword, type_of, types_of
from .validation import SIZE_KEYWORDS, Validator

_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf"}
_UNENFORCEABLE = {
    "$dynamicRef", "$recursiveRef", "contains", "dependencies", "dependentRequired", "dependentSchemas", "if",
    "not", "propertyNames", "unevaluatedItems", "unevaluatedProperties", "uniqueItems",
}  # fmt: skip
#: Schema generators write these, which rule nothing out.
_HARMLESS = {"uniqueItems": False, "propertyNames": {"type": "string"}}
_MOST_BRANCHES = 10_000
_FEW_VALUES: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
#: Each alternative is a list of schemas without applicators, all of which must hold.
_Alternatives = list[list[Json]]


def unenforceable(what: str) -> RequestError:
    return RequestError(
        f"In a schema, {what} cannot be enforced. Leave it out, or leave out a tool's strict."
    )


class Branch(NamedTuple):
    """The values of one type that fit the own keywords of all of `schemas`."""

    type: str
    schemas: Sequence[Json] = ()
    #: If set, it lists the values. They are never arrays or objects.
    constants: Sequence[Any] | None = None

    def values(self, name: str, kind: Any) -> list[Any]:
        """What each of the schemas that have this keyword says."""
        return [keyword(each, name, kind) for each in self.schemas if each.get(name) is not None]

    @property
    def sizes(self) -> tuple[int, int | None]:
        """The least and the most characters, items or properties."""
        size = SIZE_KEYWORDS[self.type]
        return max([0, *self.values(f"min{size}", int)]), min(self.values(f"max{size}", int), default=None)


class Branches:
    """Splits the schemas inside one root. Schemas are told apart by `id`, so it keeps those that it makes."""

    def __init__(self, root: Any) -> None:
        self._references = References(root)
        self._validator = Validator(self._references)
        #: An entry is None while its schema is being expanded.
        self._expanded: dict[int, _Alternatives | None] = {}
        self._exact: dict[int, Json] = {}
        #: Each `oneOf` so far, with the keywords beside it. They were split as `anyOf` is.
        self.exclusive: list[tuple[Json, list[Any]]] = []

    def of(self, schemas: Sequence[Any]) -> list[Branch]:
        """A value fits all of `schemas` if and only if it fits one of these."""
        return [branch for each in _combined(map(self._expand, schemas)) for branch in self._by_type(each)]

    def _expand(self, schema: Any) -> _Alternatives:
        if isinstance(schema, bool):
            return [[]] if schema else []
        if not isinstance(schema, dict):
            raise RequestError(f"A schema must be an object or a boolean, not {str(schema)[:100]}.")
        if id(schema) not in self._expanded:
            self._expanded[id(schema)] = None
            self._expanded[id(schema)] = _combined(self._factors(schema))
        if (alternatives := self._expanded[id(schema)]) is None:
            raise RequestError("The schema is defined by itself alone.")
        return alternatives

    def _factors(self, schema: Json) -> Iterator[_Alternatives]:
        """A value must fit one alternative of each factor."""
        for name in sorted(schema.keys() & _UNENFORCEABLE):
            if name not in _HARMLESS or schema[name] != _HARMLESS[name]:
                raise unenforceable(name)
        if own := {name: value for name, value in schema.items() if name not in _APPLICATORS}:
            yield [[own]]
        yield from map(self._expand, keyword(schema, "allOf", list, []))
        if "$ref" in schema:
            yield self._expand(self._references.target(schema))
        for name in ("anyOf", "oneOf"):
            if (options := keyword(schema, name, list)) is not None:
                yield [each for option in options for each in self._expand(option)]
        if options := keyword(schema, "oneOf", list):
            self.exclusive.append((own, options))

    def _by_type(self, schemas: list[Json]) -> Iterator[Branch]:
        listed = next((each for each in map(constants_of, schemas) if each is not None), None)
        if listed is None:
            types = ALL_TYPES.intersection(*map(types_of, schemas))
            for kind in sorted(types - {"integer"} if "number" in types else types):
                yield Branch(kind, schemas, _FEW_VALUES.get(kind))
            return
        # The schema that lists a value is not searched for it again, which would take quadratic time.
        rest = [_without_list(each, listed) for each in schemas]
        scalars: dict[str, list[Any]] = {}
        for value in listed:
            if not all(self._validator.fits(each, value) for each in rest):
                continue
            if isinstance(value, list | dict):
                yield Branch(type_of(value), [self._exact.setdefault(id(value), _exact_schema(value))])
            else:
                scalars.setdefault(type_of(value), []).append(value)
        yield from (Branch(kind, constants=values) for kind, values in scalars.items())


def _combined(factors: Iterable[_Alternatives]) -> _Alternatives:
    """Returns every way to take one alternative from each factor."""
    combined: _Alternatives = [[]]
    for alternatives in factors:
        if len(combined) * len(alternatives) > _MOST_BRANCHES:
            raise RequestError(f"A value in the schema has over {_MOST_BRANCHES:,} alternatives.")
        combined = [list({id(s): s for s in [*a, *b]}.values()) for a in combined for b in alternatives]
    return combined


def _without_list(schema: Json, listed: list[Any]) -> Json:
    return schema | {"enum": None} if schema.get("enum") is listed else schema


def _exact_schema(value: list[Any] | Json) -> Json:
    if isinstance(value, list):
        return {"prefixItems": [{"const": each} for each in value], "minItems": len(value), "items": False}
    properties = {key: {"const": each} for key, each in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}
