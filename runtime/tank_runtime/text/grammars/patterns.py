"""The regular expressions in a JSON schema, which may match anywhere in a string."""

from __future__ import annotations

import functools
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from .rules import Rules, either, regex

#: An escape, a class of characters, the start of a lookaround, or one character.
_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_NOT_REGULAR = re.compile(r"[$^]|\(\?<?[=!]|\\[bB1-9]")
#: `may_match` runs while a reply is read, where it must not hold up other replies.
_LONGEST_CHECKED = 1000
_LIMITS = LLParserLimits(initial_lexer_fuel=50_000, step_lexer_fuel=20_000, max_lexer_states=2000)
#: Each unclosed bracket makes `_ATOM` search the rest of the pattern.
_MOST_BRACKETS = 1000


def pattern_terminal(pattern: str) -> str | None:
    """Returns a terminal for the strings that match, or None if the pattern is beyond a terminal."""
    if pattern.count("[") > _MOST_BRACKETS:
        return None
    alternatives: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOM.findall(pattern):
        depth += atom.startswith("(") - (atom == ")")
        if atom == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    terminals = []
    for atoms in alternatives:
        before, atoms = ("", atoms[1:]) if atoms[:1] == ["^"] else ("TEXT ", atoms)
        after, atoms = ("", atoms[:-1]) if atoms[-1:] == ["$"] else (" TEXT", atoms)
        if any(map(_NOT_REGULAR.fullmatch, atoms)):
            return None
        terminals.append(before + regex("".join(atoms), ascii_classes="dw") + after)
    return either(terminals)


def may_match(pattern: str, text: str) -> bool:
    """Is False only if `text` is known not to match. Unlike Python's `re`, it takes bounded time."""
    if max(len(pattern), len(text)) > _LONGEST_CHECKED or not (terminal := pattern_terminal(pattern)):
        return True
    rules = Rules()
    matcher = LLMatcher(_bytes_as_tokens(), rules.lark(rules.terminal(terminal)), log_level=0, limits=_LIMITS)
    tokens = [*text.encode(), _bytes_as_tokens().eos_token]
    return matcher.validate_tokens(tokens) == len(tokens) or matcher.is_error()


@functools.cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")
