"""Checks a value against the keywords of a JSON schema that a grammar can enforce.

The `jsonschema` library does not serve here. It runs a client's patterns with Python's `re` and may check one
value against one schema any number of times, so a small request could hold the server's lock for hours.
"""

from __future__ import annotations

import math
import operator
from fractions import Fraction
from typing import Any

from ...errors import RequestError
from ..messages import Json
from .patterns import may_match
from .schemas import References, constants_of, item_schemas, keyword, member_schemas, type_of, types_of

_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_STEPS_PER_PATTERN = 100
#: What follows "min" and "max" in the keywords that bound the size of each type.
SIZE_KEYWORDS = {"string": "Length", "array": "Items", "object": "Properties"}


class Validator:
    """With `only_types`, it checks nothing but the type of the outermost value."""

    def __init__(
        self, references: References, only_types: bool = False, most_steps: float = math.inf
    ) -> None:
        self._references, self._only_types, self._steps_left = references, only_types, most_steps
        #: An entry holds its schema and its value, so that their ids stay theirs.
        self._known: dict[tuple[int, int], tuple[bool, Any, Any]] = {}

    def fits(self, schema: Any, value: Any) -> bool:
        if not isinstance(schema, dict):
            return schema is not False
        key = id(schema), id(value)
        if key not in self._known:
            self.count_steps(schema, len(value) if isinstance(value, dict) else 1)
            self._known[key] = True, schema, value  # A schema may refer to itself.
            fits = self._fits_own_keywords(schema, value) and self._fits_subschemas(schema, value)
            self._known[key] = fits, schema, value
        return self._known[key][0]

    def count_steps(self, schema: Json, keys: int = 1) -> None:
        """Raises if a visit to `schema`, for a value with so many keys, would pass `most_steps`."""
        patterns = keys * len(keyword(schema, "patternProperties", dict, {})) + int("pattern" in schema)
        self._steps_left -= 1 + _STEPS_PER_PATTERN * patterns
        if self._steps_left < 0:
            raise RequestError("The schema is too large to check a value against.")

    def _fits_subschemas(self, schema: Json, value: Any) -> bool:
        groups = [keyword(schema, name, list) for name in ("anyOf", "oneOf") if name in schema]
        groups += [[each] for each in keyword(schema, "allOf", list, [])]
        if "$ref" in schema:
            groups.append([self._references.target(schema)])
        return all(any(self.fits(each, value) for each in group or ()) for group in groups)

    def _fits_own_keywords(self, schema: Json, value: Any) -> bool:
        kind, constants = type_of(value), constants_of(schema)
        if kind not in types_of(schema):
            return False
        if self._only_types:
            return constants is None or kind in map(type_of, constants)
        if constants is not None and not any(each == value and type_of(each) == kind for each in constants):
            return False
        if size := SIZE_KEYWORDS.get(kind):
            least, most = keyword(schema, f"min{size}", int, 0), keyword(schema, f"max{size}", int, math.inf)
            if not least <= len(value) <= most:
                return False
        if kind == "string":
            return "pattern" not in schema or may_match(keyword(schema, "pattern", str, ""), value)
        if kind == "array":
            first, later = item_schemas(schema)
            return all(self.fits(first[at] if at < len(first) else later, v) for at, v in enumerate(value))
        if kind == "object":
            return all(str(key) in value for key in keyword(schema, "required", list, [])) and all(
                self.fits(each, member)
                for key, member in value.items()
                for each in member_schemas(schema, key)
            )
        return kind not in ("integer", "number") or _fits_number(schema, value)


def _fits_number(schema: Json, value: float) -> bool:
    for name, holds in _BOUNDS.items():
        bound = keyword(schema, name, int | float)
        if bound is not None and not isinstance(bound, bool) and not holds(value, bound):
            return False
    step = keyword(schema, "multipleOf", int | float)
    try:
        return not step or Fraction(str(value)) % Fraction(str(step)) == 0
    except ValueError:  # One of them is not finite.
        return False
