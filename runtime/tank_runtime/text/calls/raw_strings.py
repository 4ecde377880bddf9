"""Strings that have no escapes, and end at the first occurrence of a closing text."""

from __future__ import annotations

from ..grammars.branches import Branch, unenforceable
from ..grammars.patterns import pattern_terminal
from ..grammars.rules import either, literal
from ..grammars.schemas import to_json
from ..reply.scanning import Scanner, Wait

#: llguidance sees at once that nothing is outside this. With `TEXT`, it would try every allowed length.
_ANY_BYTES = r"(~/[^\s\S]/)"


def escaped(text: str) -> str:
    """Returns `text` as it stands between the quotes of a JSON string."""
    return to_json(text)[1:-1]


def pass_raw_string(scan: Scanner, closing: str) -> Wait[None]:
    """Emits what comes before `closing`, as a JSON string."""
    scan.emit("arguments", '"')
    yield from scan.pass_until(closing, "arguments", escaped)
    scan.emit("arguments", '"')


def raw_string_terminal(branch: Branch, closing: str) -> str | None:
    """Returns the body of a terminal for the strings of a branch, or None if it has none.

    The caller adds `closing` and makes the terminal lazy.
    """
    if branch.constants is not None:
        writable = [text for text in branch.constants if (text + closing).index(closing) == len(text)]
        return either(map(literal, writable)) if writable else None
    if branch.values("format", str):
        raise unenforceable("with this model's syntax for calls, format")
    least, most = branch.sizes
    if most is not None and most < least:
        return None
    terms = [f"/(?s:.{{{least},{'' if most is None else most}}})/"] if least or most is not None else []
    patterns = branch.values("pattern", str)
    for pattern in patterns:
        if not (terminal := pattern_terminal(pattern)):
            raise unenforceable(f"the pattern {pattern[:100]}")
        terms.append(terminal)
    if least or patterns:
        # A string that does not fit yet must not run on past the text at which the reader would end it.
        terms.append(f"~(TEXT {literal(closing.rstrip())} {_ANY_BYTES})")
    return f"({' & '.join(terms)})" if terms else "TEXT"
