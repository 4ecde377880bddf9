"""The grammar of a reply that may hold calls. `reading.py` reads back what it allows."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from ..grammars.rules import Rules, either, literal
from ..messages import Function
from .format import CallFormat

#: A reply that may hold no text may still have these between its calls.
_BLANKS = r"/\s{0,4}/"


class AllowedCalls(NamedTuple):
    """The calls that a request allows."""

    functions: list[Function]
    #: Whether the reply must make a call, and whether it may make more than one.
    required: bool
    several: bool


def name_stems(form: CallFormat, functions: list[Function]) -> dict[str, str]:
    """Maps each function's name to its stem: the shortest start of it that is some function's whole name.

    A stem includes the character after the name, where the syntax has one, so it is rarely a shorter name.
    """
    stems, stem = {}, None
    ending = "" if form.id_marker else form.middle[:1]
    for text in sorted(function.name + ending for function in functions):
        if stem is None or not text.startswith(stem):
            stem = text
        stems[text.removesuffix(ending)] = stem
    return stems


class CallRules:
    """`answer` is the rule for a reply without calls, or "" if that may be any text."""

    def __init__(self, rules: Rules, form: CallFormat, allowed: AllowedCalls, answer: str) -> None:
        self._rules, self._form, self._allowed, self._answer = rules, form, allowed, answer
        self._free_text = not (answer or allowed.required)
        self._stems = name_stems(form, allowed.functions)
        # The rule for a call goes on from its name's stem, as a call inside a thought has to.
        self._after_stem: dict[str, list[str]] = defaultdict(list)
        arguments = form.arguments.rules(allowed.functions, rules, form.tail)
        for function, rule in zip(allowed.functions, arguments, strict=True):
            stem = self._stems[function.name]
            if form.id_marker:
                marker = literal(form.id_marker)
                marked_id = (
                    f"{marker} /[0-9]{{1,9}}/" if form.numbered else f"({marker} /[A-Za-z0-9_-]{{1,64}}/)?"
                )
                rest = f"{literal(function.name.removeprefix(stem))} {marked_id} {literal(form.middle)}"
            else:
                rest = literal((function.name + form.middle).removeprefix(stem))
            self._after_stem[stem].append(f"{rest} {rule}")
        call = rules.add(
            either(f"{literal(stem)} {either(rests)}" for stem, rests in self._after_stem.items())
        )
        listed = (
            f"({literal(form.separator + form.head)} {call})*" if form.opening and allowed.several else ""
        )
        self._end_of_run = f"{listed} {literal(form.closing)}"
        #: A run of calls, after its trigger.
        self._run = rules.add(f"{literal(form.after_trigger)} {call} {self._end_of_run}")

    def reply(self, leading_token: int | None) -> str:
        """The rule for what follows a thought, or for a whole reply that has none."""
        rules, trigger = self._rules, literal(self._form.trigger)
        if not self._free_text:
            options = [f"{trigger} {self._run}"]
        elif self._form.tagged:
            options = [f"{rules.lazy(f'TEXT {trigger}')} {self._run}"]
        else:
            # An answer in JSON may begin as a call does, so only a known name makes it one.
            options = [self._run_from_name("")]
        if leading_token is not None:
            options.append(f"<[{leading_token}]> {trigger} {self._run}")
        calls = f"{either(options)} {self._later_calls(_BLANKS)}"
        return rules.add(calls if self._allowed.required else either([calls, self._answer or "TEXT"]))

    def within_thought(self, closing: str) -> str:
        """The rule for a thought that a call interrupts, and for the rest of that reply."""
        later = self._later_calls(f"{_BLANKS} ({literal(closing)} {_BLANKS})?")
        return self._rules.add(f"{self._run_from_name('TEXT')} {later}")

    def _run_from_name(self, before: str) -> str:
        """A run of calls after the terminal `before`. It binds the model only once it has written a name."""
        # Stems that go on alike share a terminal, as each one that is open to any text slows the lexer.
        stems = defaultdict(list)
        for stem, rests in self._after_stem.items():
            stems[either(rests)].append(literal(stem))
        head = f"{before} {literal(self._form.opening + self._form.head)}"
        first = (f"{self._rules.lazy(f'{head} {either(each)}')} {rest}" for rest, each in stems.items())
        return f"{either(first)} {self._end_of_run}"

    def _later_calls(self, gap: str) -> str:
        """The reply can always end here, so that no blank commits the model to one more call."""
        if not (self._allowed.several and self._form.tagged):
            return ""
        gap = "TEXT" if self._free_text else self._rules.terminal(gap)
        return f"({self._rules.lazy(f'{gap} {literal(self._form.trigger)}')} {self._run})* {gap}"
