"""Rules for the values that fit a JSON schema.

llguidance's own `%json` holds properties to the schema's order. A model that begins with a later one then
loses the earlier ones, so objects and arrays are written here. Only constrained strings and numbers go to it.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

from llguidance import LLMatcher

from ...errors import RequestError
from .any_order import Members, any_order
from .branches import Branch, Branches, unenforceable
from .patterns import pattern_terminal
from .rules import Rules, either, literal
from .schemas import item_schemas, keyword, member_schemas, to_json

_MOST_PROPERTIES = 5000
#: Values that are nested deeper are written later, so that Python's stack suffices for any chain of them.
_DEEPEST = 32
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_UNESCAPED = r'[^"\\\x00-\x1F]'
#: A character by its number. Half of a surrogate pair is no character.
NUMBERED = r"\\u(?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2})"
_UNCONSTRAINED = {
    "integer": r"/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
    "string": rf'/"({_UNESCAPED}|\\["\\\/bfnrt]|{NUMBERED})*"/',
}
#: llguidance writes a bounded number without an exponent, which would cut 1e-05 to 1.
_SMALL_NUMBER = r"/[1-9](\.[0-9]+)?[eE]-0?[1-9][0-9]?/"


class JsonRules:
    """Writes JSON on one line. A subclass changes the notation by overriding the methods after `members`.

    A method returns the name or the body of a rule, or None if no value fits.
    """

    def __init__(self, root: Any, rules: Rules, outer: JsonRules | None = None) -> None:
        """With an `outer`, this writes the values that are nested in that one's notation."""
        self.rules, self._root = rules, root
        self._branches: Branches = outer._branches if outer else Branches(root)
        self._postponed: list[Callable[[], bool]] = outer._postponed if outer else []
        self._depth = 0
        self._values: dict[frozenset[int], str | None] = {}

    def whole(self, only_members: bool = False) -> str:
        """The rule for the root schema. With `only_members` it is for an object without its braces."""
        try:
            if only_members:
                objects = [each for each in self._branches.of([self._root]) if each.type == "object"]
                options = list(filter(None, map(self.members, objects)))
            else:
                options = list(filter(None, [self.value([self._root])]))
            while self._postponed:
                if not self._postponed.pop()():
                    raise RequestError("No value fits a deeply nested part of the schema.")
            self._check_exclusive()
        except RecursionError:
            raise RequestError("The schema is nested too deeply.") from None
        if not options:
            raise RequestError("No value fits the schema.")
        return self.rules.add(either(options))

    def value(self, schemas: Sequence[Any]) -> str | None:
        """For the values that fit all of `schemas`."""
        key = frozenset(id(each) for each in schemas if each is not True)
        if key not in self._values:
            name = self._values[key] = self.rules.new_name()
            if self._depth == _DEEPEST:
                self._postponed.append(functools.partial(self._define, name, schemas))
            elif not self._define(name, schemas):
                self._values[key] = None
        return self._values[key]

    def _define(self, name: str, schemas: Sequence[Any]) -> bool:
        """Gives a value's rule its body. Returns False if no value fits."""
        self._depth += 1
        options = self.options(self._branches.of(schemas))
        self._depth -= 1
        if options:
            self.rules.define(name, either(options))
        return bool(options)

    def members(self, branch: Branch) -> str | None:
        """For what is between an object's braces."""
        required = dict.fromkeys(str(key) for keys in branch.values("required", list) for key in keys)
        listed = required | dict.fromkeys(key for keys in branch.values("properties", dict) for key in keys)
        if len(listed) > _MOST_PROPERTIES:
            limit = f"An object in a schema may have {_MOST_PROPERTIES:,} properties"
            raise RequestError(f"{limit}, not {len(listed):,}. Send a simpler schema.")
        pairs = []
        for key in listed:
            if value := self.member_value([s for each in branch.schemas for s in member_schemas(each, key)]):
                pairs.append(self.rules.add(f"{self.key(key)} {value}"))
            elif key in required:
                return None
        unlisted, (least, most) = self._unlisted_members(branch, list(listed)), branch.sizes
        least = max(least, len(required))
        if (most is not None and most < least) or (not unlisted and len(pairs) < least):
            return None
        # A model may not have seen the schema. Free to invent keys, it might never come to the required ones.
        invited = branch.values("additionalProperties", object) or branch.values("patternProperties", dict)
        count = len(required)
        members = Members(
            pairs[:count], pairs[count:], unlisted, not invited, least - count, most and most - count
        )
        return any_order(self.rules, members, self.member_separator())

    def options(self, branches: list[Branch]) -> list[str]:
        return list(filter(None, map(self.branch, branches)))

    def branch(self, branch: Branch) -> str | None:
        if terminal := self.terminal(branch):
            return self.rules.terminal(terminal)
        if branch.type == "object":
            inside = self.members(branch)
            return inside and f"{self.punctuation('{')} {inside} {self.punctuation('}')}"
        if branch.type == "array":
            inside = self._items(branch)
            return inside and f"{self.punctuation('[')} {inside} {self.punctuation(']')}"
        body = _constrained_scalar(json.dumps([branch.type, *_scalar_keywords(branch)]))
        if body and _allows_all_fractions(branch):
            return either([self.rules.add(body), self.rules.terminal(_SMALL_NUMBER)])
        return body and self.rules.add(body)

    def terminal(self, branch: Branch) -> str | None:
        """The body of a terminal for a branch that is simple enough to have one."""
        if branch.constants is not None:
            return either(literal(text) for each in branch.constants for text in self.spellings(each))
        return None if _scalar_keywords(branch) else _UNCONSTRAINED.get(branch.type)

    def spellings(self, constant: Any) -> list[str]:
        return [to_json(constant)]

    def punctuation(self, character: str) -> str:
        """With free blanks, a model that is unsure what to write could go on writing them."""
        return literal(character + " " if character in ",:" else character)

    def member_separator(self) -> str:
        return self.punctuation(",")

    def member_value(self, schemas: list[Any]) -> str | None:
        return self.value(schemas)

    def key(self, name: str) -> str:
        return f"{literal(to_json(name))} {self.punctuation(':')}"

    def unlisted_key(self, listed: list[str], conditions: list[str]) -> str:
        """For a key that is not `listed`, and matches each terminal in `conditions`."""
        key = _UNCONSTRAINED["string"]
        if listed or conditions:
            # With all of JSON's escapes, a key could be spelled so as to slip past these terminals.
            text = f"/{_UNESCAPED}*/" if conditions else rf'/({_UNESCAPED}|\\["\\bfnrt])*/'
            taken = [f"~{either(literal(to_json(each)[1:-1]) for each in listed)}"] if listed else []
            key = rf'"\"" ({" & ".join([text, *conditions, *taken])}) "\""'
        return f"{self.rules.terminal(key)} {self.punctuation(':')}"

    def _unlisted_members(self, branch: Branch, listed: list[str]) -> list[str]:
        """One for each pattern of `patternProperties`, and one for the keys that match none."""
        terminals = {}
        for pattern in itertools.chain(*branch.values("patternProperties", dict)):
            terminals[pattern] = pattern_terminal(pattern)
            if not terminals[pattern]:
                raise unenforceable(f"the pattern {pattern[:100]}")
        members = []
        for matched in [*terminals, None]:
            schemas = [
                keyword(each, "patternProperties", dict, {}).get(
                    matched, each.get("additionalProperties", True)
                )
                for each in branch.schemas
            ]
            if value := self.member_value(schemas):
                conditions = [
                    f"{body}" if each == matched else f"~{body}" for each, body in terminals.items()
                ]
                members.append(self.rules.add(f"{self.unlisted_key(listed, conditions)} {value}"))
        return members

    def _items(self, branch: Branch) -> str | None:
        """For what is between an array's brackets."""
        (least, most), comma = branch.sizes, self.punctuation(",")
        parts = list(map(item_schemas, branch.schemas))
        # The last of these rules is for all remaining items. There is always one before it.
        items = []
        for index in range(max([1, *(len(first) for first, _ in parts)]) + 1):
            item = self.value([first[index] if index < len(first) else later for first, later in parts])
            if item is None or (most is not None and index >= most):
                most = index if most is None else min(most, index)
                break
            items.append(item)
        if most is not None and most < least:
            return None
        rest = '""'
        if items and most != len(items):
            repeated = items.pop()
            rest = f"({comma} {repeated}){{{max(least - len(items), 0)},{most - len(items) if most else ''}}}"
        for index, item in reversed(list(enumerate(items))):
            body = f"{comma} {item} {rest}" if index else f"{item} {rest}"
            rest = self.rules.add(body if index < least else f"({body})?")
        return rest

    def _check_exclusive(self) -> None:
        """`oneOf` was written as `anyOf`, which is the same if no value fits two of its options."""
        scratch = JsonRules(self._root, Rules())
        for beside, options in self._branches.exclusive:
            for one, other in itertools.combinations(options, 2):
                differ = all(isinstance(each, dict) and "const" in each for each in (one, other))
                if not (differ and one["const"] != other["const"]) and scratch.value([beside, one, other]):
                    raise unenforceable("a oneOf whose options overlap")


def _scalar_keywords(branch: Branch) -> list[dict[str, Any]]:
    names = _STRING_KEYWORDS if branch.type == "string" else _NUMBER_KEYWORDS
    own = ({name: each[name] for name in names if name in each} for each in branch.schemas)
    return list(filter(None, own))


def _allows_all_fractions(branch: Branch) -> bool:
    """Whether every number between 0 and 1 fits."""
    if branch.type != "number" or branch.values("multipleOf", object):
        return False
    lower = branch.values("minimum", int | float) + branch.values("exclusiveMinimum", int | float)
    upper = branch.values("maximum", int | float) + branch.values("exclusiveMaximum", int | float)
    return all(bound <= 0 for bound in lower) and all(bound >= 1 for bound in upper)


@functools.lru_cache(maxsize=1024)
def _constrained_scalar(description: str) -> str | None:
    """`description` is the JSON of a type followed by schemas. Returns None if no value fits them all."""
    kind, *schemas = json.loads(description)
    options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
    body = "%json " + json.dumps({"type": kind, "allOf": schemas, "x-guidance": options})
    error = LLMatcher.validate_grammar(f"start: {body}").partition("   1 | ")[0]
    if "Unsatisfiable schema" in error:
        return None
    if error:
        cause = " ".join(error.partition("JSON schema: ")[2].split()) or error
        raise RequestError(f"The schema cannot be enforced: {cause[:500]}")
    return body
