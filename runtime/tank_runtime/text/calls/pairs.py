"""Arguments that are written one after another, each as a key and a value in JSON."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from ..grammars.branches import Branch
from ..grammars.json_rules import JsonRules
from ..grammars.rules import Rules, either, literal, regex
from ..grammars.schemas import objects_in, to_json
from ..messages import Function, Json
from ..reply.scanning import Scanner, Wait
from .arguments import PYTHON_WORDS, Arguments, SpacedJsonRules, pass_json


@dataclass(frozen=True)
class Pairs(Arguments):
    """A pair is `before`, the key, `between`, the value, and `after`."""

    before: str
    between: str
    after: str
    separator: str
    #: The call's tail begins with this, which tells it from another pair.
    end: str

    @property
    def plain_key(self) -> str:
        """A regex for the keys that can be read without knowing the schema."""
        return rf"[^\s<{self.between[0]}{self.end[0]}][^\n{self.between[0]}]*"

    def odd_keys(self, function: Function) -> list[str]:
        """The other keys that a schema names, such as `dc:title` where a colon ends a key. Longest first."""
        named = (
            each["properties"]
            for each in objects_in(function.parameters)
            if type(each.get("properties")) is dict
        )
        plain = re.compile(self.plain_key)
        odd = {key for keys in named for key in keys if not plain.fullmatch(key)}
        return sorted(odd, key=lambda key: (-len(key), key))

    def key_terminal(self, functions: list[Function]) -> str:
        """Returns the body of a terminal for any key that `read_key` can read in these functions' calls."""
        odd_keys = (key for function in functions for key in self.odd_keys(function))
        return either([regex(self.plain_key), *map(literal, odd_keys)])

    def spell(self, arguments: Any) -> str:
        given = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        pairs = (f"{self.before}{key}{self.between}{self.spell_value(given[key])}" for key in given)
        return self.separator.join(pair + self.after for pair in pairs)

    def spell_value(self, value: Any) -> str:
        return to_json(value)

    def rule(self, schema: Json, functions: list[Function], rules: Rules) -> str:
        return self.rules_class()(schema, rules, self, self.key_terminal(functions)).whole(only_members=True)

    def rules_class(self) -> type[PairRules]:
        return PairRules

    def read(self, scan: Scanner, function: Function) -> Wait[None]:
        odd_keys, comma = self.odd_keys(function), ""
        scan.emit("arguments", "{")
        while (key := (yield from self.read_key(scan, odd_keys, first=not comma))) is not None:
            scan.emit("arguments", f"{comma}{to_json(key)}: ")
            yield from self.read_value(scan, key, function, odd_keys)
            comma = ", "
        scan.emit("arguments", "}")

    def read_key(self, scan: Scanner, odd_keys: list[str], first: bool) -> Wait[str | None]:
        """Moves up to the next value and returns its key. Returns None before `end`."""
        before = self.before if first else self.separator + self.before
        for key in odd_keys:
            if (yield from scan.takes(before + key + self.between)):
                return key
        if (yield from scan.sees(self.end)):
            return None
        yield from scan.takes(before)
        return (yield from scan.until(self.between))

    def read_value(self, scan: Scanner, key: str, function: Function, odd_keys: list[str]) -> Wait[None]:
        """Emits a value as JSON, and moves past `after`."""
        yield from pass_json(scan)


class PairRules(JsonRules):
    """The rules for `Pairs`."""

    #: This writes the arrays and objects within a value.
    nested: type[JsonRules] = SpacedJsonRules

    def __init__(self, root: Json, rules: Rules, pairs: Pairs, any_key: str) -> None:
        super().__init__(root, rules)
        self.pairs, self._any_key = pairs, any_key
        self._json = self.nested(root, rules, outer=self)

    def branch(self, branch: Branch) -> str | None:
        return self._json.branch(branch) if branch.type in ("array", "object") else super().branch(branch)

    def spellings(self, constant: Any) -> list[str]:
        word = repr(constant)
        return [to_json(constant), word] if word in PYTHON_WORDS else [to_json(constant)]

    def member_separator(self) -> str:
        return literal(self.pairs.separator)

    def key(self, name: str) -> str:
        return literal(self.pairs.before + name + self.pairs.between)

    def unlisted_key(self, listed: list[str], conditions: list[str]) -> str:
        terms = [self._any_key, *conditions]
        if listed:
            terms.append(f"~{either(map(literal, listed))}")
        before, between = literal(self.pairs.before), literal(self.pairs.between)
        return self.rules.terminal(f"{before} ({' & '.join(terms)}) {between}")
