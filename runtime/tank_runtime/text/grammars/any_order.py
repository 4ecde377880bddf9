"""A rule for the members of an object, in any order.

llguidance's rules can carry a number of 64 bits. Here it has a flag for each member that has been written. If
the flags run out, the remaining required members keep their order among themselves, and the remaining
optional ones may be repeated.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from .rules import Rules, either

#: A counter takes this many bits from the flags.
_COUNTER_BITS = 16
_MOST_COUNTED = 2**_COUNTER_BITS - 1


class Members(NamedTuple):
    """Each is the name of a rule for a key and its value."""

    required: list[str]
    optional: list[str]
    #: These may come any number of times.
    unlisted: list[str]
    #: Whether the unlisted ones must wait until all required ones have come.
    unlisted_last: bool
    #: How many there may be besides the required ones.
    least: int
    most: int | None


def any_order(rules: Rules, members: Members, separator: str) -> str:
    required, optional, unlisted, unlisted_last, least, most = members
    if most is not None and most >= _MOST_COUNTED:
        most = None
    counts = least > 0 or most is not None
    if not (required or optional) and not (unlisted and counts):
        member = unlisted and rules.add(either(unlisted))
        return rules.add(f"({member} ({separator} {member})*)?") if member else '""'

    first, rest = rules.new_name(), rules.new_name()
    flags = 64 - _COUNTER_BITS if counts else 64
    count = f"[{flags}:64]"
    required_steps, has_required = [], []
    if len(required) > flags:
        flags -= _COUNTER_BITS
        turn = f"[{flags}:{flags + _COUNTER_BITS}]"
        for index, member in enumerate(required[flags:]):
            required_steps.append(_Step(f"{member} {rest}::incr({turn})", [f"eq({turn}, {index})"]))
        has_required.append(f"eq({turn}, {len(required) - flags})")
    if required:
        has_required.append(f"is_ones([0:{min(len(required), flags)}])")

    def once(member: str, bit: int) -> _Step:
        return _Step(f"{member} {rest}::set_bit({bit})", [f"bit_clear({bit})"])

    required_steps += [once(member, bit) for bit, member in enumerate(required[:flags])]
    other_steps = [
        once(member, bit) if bit < flags else _Step(f"{member} {rest}::_", [])
        for bit, member in enumerate(optional, len(required))
    ]
    other_steps += [_Step(f"{each} {rest}::_", has_required if unlisted_last else []) for each in unlisted]

    end = _Step('""', [*has_required, f"ge({count}, {min(least, _MOST_COUNTED)})"] if least else has_required)
    for name, before in ((first, ""), (rest, separator)):
        others = [step.after(before) for step in other_steps]
        if counts and others:
            # A reference to a rule can change the number only once, so counting takes a rule of its own.
            counted = rules.new_name()
            rules.define(f"{counted}::_", " | ".join(others))
            has_room = [] if most is None else [f"lt({count}, {most})"]
            others = [_Step(f"{counted}::incr({count})", has_room).after("")]
        options = [end.after(""), *(step.after(before) for step in required_steps), *others]
        rules.define(f"{name}::_", " | ".join(options))
    return rules.add(f"{first}::0")


class _Step(NamedTuple):
    """One alternative of a rule, and the conditions on the number under which it may be taken."""

    body: str
    conditions: list[str]

    def after(self, separator: str) -> str:
        guard = functools.reduce("and({}, {})".format, self.conditions or ["true"])
        return f"{separator} {self.body} %if {guard}"
