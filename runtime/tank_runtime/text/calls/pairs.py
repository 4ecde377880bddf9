"""Arguments that are written one after another, each as a key and a value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import msgspec

from ...errors import RequestError
from ..grammars.rules import Rules, literal
from ..messages import Function, Json
from ..reply.scanning import Scanner, Wait
from .format import PYTHON_WORDS, Arguments, Types, pass_json, to_json
from .schemas import ALL_TYPES, Member, Parameters, type_of


def pass_string(scan: Scanner, end: str) -> Wait[None]:
    """Emits what comes before `end`, as a JSON string."""
    scan.emit("arguments", '"')
    yield from scan.pass_until(end, "arguments", lambda text: to_json(text)[1:-1])
    scan.emit("arguments", '"')


def string_rule(parameters: Parameters, branches: list[Json], end: str, rules: Rules) -> str:
    """A string with no escapes, and the `end` that it therefore cannot hold."""
    texts = (literal(each["const"]) if "const" in each else parameters.text(each) for each in branches)
    text, closed = " | ".join(texts), literal(end)
    ends_once = f"(({text}) {closed}) & ~(TEXT {closed} /(?s:.+)/)"
    return rules.add(f"TEXT {closed}" if text == "TEXT" else ends_once, lazy=True)


@dataclass(frozen=True)
class Pairs(Arguments):
    """A pair is `before`, the key, `between`, the value in JSON, and `after`."""

    before: str
    between: str
    after: str
    separator: str
    #: What follows the last pair, as far as it differs from another.
    end: str

    def spell(self, arguments: Any) -> str:
        given = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        pairs = (f"{self.before}{key}{self.between}{self.spell_value(given[key])}" for key in given)
        return self.separator.join(pair + self.after for pair in pairs)

    def spell_value(self, value: Any) -> str:
        return to_json(value)

    def rule(self, function: Function, rules: Rules) -> str:
        parameters = Parameters(function)
        objects = [self.object_rule(parameters, each, rules) for each in self._objects(parameters)]
        return self.one_of(parameters, objects, rules)

    def object_rule(self, parameters: Parameters, branch: Json, rules: Rules) -> str:
        """The pairs of an object, in the order of `members`."""
        if "const" in branch:
            return literal(self.spell(branch["const"]))
        members, separator = self.members(parameters, branch), literal(self.separator)
        # From the last member back: what is left if no pair has been written, and if one has.
        first = later = '""'
        for name, branches, required in reversed(members):
            value = self.value_rule(parameters, branches, rules)
            if name is None:
                taken = " | ".join(literal(each.name + self.between) for each in members if each.name)
                key = rf"/[\w-]+/ {literal(self.between)}"
                key = rules.add(f"({key}) & ~({taken})" if taken else key, lazy=True)
                pair = f"{literal(self.before)} {key} {value}"
                later = rules.add(f"({separator} {pair})*")
                first = rules.add(f"({pair} {later})?")
                continue
            if self.between in name + self.between[:-1] or (self.before + name).startswith(self.end):
                raise RequestError(f"This model's calls cannot hold a parameter called {name[:100]!r}.")
            pair = f"{literal(self.before + name + self.between)} {value}"
            first = rules.add(f"{pair} {later}" + f" | {first}" * (not required))
            later = rules.add(f"({separator} {pair}){'?' * (not required)} {later}")
        return first

    def members(self, parameters: Parameters, branch: Json) -> list[Member]:
        return list(parameters.members(branch))

    def value_rule(self, parameters: Parameters, branches: list[Json], rules: Rules) -> str:
        """With `after`."""
        values = [rules.add(parameters.json(each)) for each in branches]
        for word, json_word in PYTHON_WORDS.items():
            value = msgspec.json.decode(json_word)
            if any(each["type"] == type_of(value) and each.get("const", value) is value for each in branches):
                values.append(literal(word))
        return f"{self.one_of(parameters, values, rules)} {literal(self.after)}"

    def one_of(self, parameters: Parameters, choices: list[str], rules: Rules) -> str:
        if not choices:
            raise RequestError(f"No arguments fit the parameters of {parameters.name}.")
        return rules.add(" | ".join(choices))

    def read(self, scan: Scanner, types: Types) -> Wait[None]:
        comma = ""
        scan.emit("arguments", "{")
        while not (yield from scan.sees(self.end)):
            yield from scan.takes(self.separator * bool(comma) + self.before)
            key = yield from scan.until(self.between)
            scan.emit("arguments", f"{comma}{to_json(key)}: ")
            yield from self.read_value(scan, types.get(key) or types.get(None, ALL_TYPES))
            comma = ", "
        scan.emit("arguments", "}")

    def read_value(self, scan: Scanner, types: frozenset[str]) -> Wait[None]:
        """With `after`."""
        yield from pass_json(scan)
        yield from scan.takes(self.after)

    def _objects(self, parameters: Parameters) -> list[Json]:
        return [each for each in parameters.branches(parameters.root) if each["type"] == "object"]


@dataclass(frozen=True)
class BarePairs(Pairs):
    """Strings have no quotes, so only a parameter's type tells "1" from 1. If it allows both, that is 1."""

    def spell_value(self, value: Any) -> str:
        return value if isinstance(value, str) else to_json(value)

    def value_rule(self, parameters: Parameters, branches: list[Json], rules: Rules) -> str:
        strings, others = ([each for each in branches if (each["type"] == "string") == is_] for is_ in (1, 0))
        values = [string_rule(parameters, strings, self.after, rules)] if strings else []
        values += [super().value_rule(parameters, others, rules)] if others else []
        return self.one_of(parameters, values, rules)

    def types(self, function: Function) -> Types:
        parameters, types = Parameters(function), dict[str | None, frozenset[str]]()
        for branch in self._objects(parameters):
            fixed = [Member(k, [{"type": type_of(v)}], True) for k, v in branch.get("const", {}).items()]
            for name, branches, _ in [*fixed, *parameters.members(branch)]:
                types[name] = types.get(name, frozenset()) | {each["type"] for each in branches}
        return types

    def read_value(self, scan: Scanner, types: frozenset[str]) -> Wait[None]:
        if "string" not in types:
            yield from super().read_value(scan, types)
        elif len(types) == 1:
            yield from pass_string(scan, self.after)
        else:
            text = yield from scan.until(self.after)
            try:
                kind = type_of(msgspec.json.decode(value := PYTHON_WORDS.get(text, text)))
            except (msgspec.DecodeError, RecursionError):
                kind = "string"
            fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
            scan.emit("arguments", value if fits else to_json(text))
