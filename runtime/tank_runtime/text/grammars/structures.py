"""The constraints that a request can put on an answer, each as the body of a rule."""

from __future__ import annotations

import json

from llguidance.gbnf_to_lark import any_to_lark

from ...errors import RequestError
from ..messages import Json, Structure
from .json_rules import JsonRules
from .rules import Rules, either, literal, regex


def structure_rule(wanted: Structure) -> str:
    given = [wanted.json, wanted.json_object or None, wanted.regex, wanted.choice, wanted.grammar]
    if sum(each is not None for each in given) != 1:
        raise RequestError(
            "An answer takes exactly one constraint: a schema, a regex, a choice or a grammar."
        )
    if wanted.regex is not None:
        return regex(wanted.regex)
    if wanted.choice is not None:
        return either(map(literal, wanted.choice))
    if wanted.grammar is not None:
        try:
            return _nested(any_to_lark(wanted.grammar))
        except Exception as error:  # The library raises nothing narrower.
            raise RequestError(f"The grammar is neither GBNF nor Lark with a `start` rule: {error}") from None
    try:
        schema = json.loads(wanted.json) if isinstance(wanted.json, str) else wanted.json
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The schema is not JSON: {error}.") from None
    if not (wanted.json_object or isinstance(schema, dict)):
        raise RequestError("The schema must be a JSON object.")
    return json_rule({"type": "object"} if schema is None else schema)


def json_rule(schema: Json) -> str:
    rules = Rules()
    return _nested(rules.lark(JsonRules(schema, rules).whole()))


def _nested(lark: str) -> str:
    return f"%lark {{\n{lark}\n}}"
