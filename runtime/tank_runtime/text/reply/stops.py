"""Finds stop strings in a text that arrives in pieces."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable


class Stops:
    """An index of stop strings. A character costs a few calls, however many strings it nearly matches."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted = sorted(set(strings))
        self.firsts = frozenset(string[0] for string in self._sorted)
        by_last = defaultdict(list)
        for string in sorted(self._sorted, key=len, reverse=True):
            by_last[string[-1]].append(string)
        self._by_last = {last: tuple(strings) for last, strings in by_last.items()}

    def find(self, text: str, searched: int) -> slice | None:
        """Returns the place of the string that ends first after `searched` characters, if any does."""
        for end, character in enumerate(text[searched:], searched + 1):
            if (strings := self._by_last.get(character)) and text.endswith(strings, 0, end):
                return slice(end - next(len(each) for each in strings if text.endswith(each, 0, end)), end)
        return None

    def begin_with(self, text: str) -> bool:
        at = bisect.bisect_left(self._sorted, text)
        return at < len(self._sorted) and self._sorted[at].startswith(text)


class Search:
    """Passes one text on up to its first stop string, and holds back what may turn out to begin one."""

    def __init__(self, stops: Stops) -> None:
        self._stops, self._held = stops, ""
        #: Whether a string has appeared, and which.
        self.stopped, self.found = False, ""
        #: This is that string with the rest of the piece that completed it.
        self.cut_off = ""

    def push(self, new: str, final: bool = False) -> str:
        stops, held = self._stops, self._held
        if self.stopped:
            return ""
        if not held and stops.firsts.isdisjoint(new):
            return new
        text, settled = held + new, 0
        if found := stops.find(text, len(held)):
            self.stopped, self.found, self.cut_off = True, text[found], text[found.start :]
            return text[: found.start]
        for character in text:
            if not final and character in stops.firsts and stops.begin_with(text[settled:]):
                break
            settled += 1
        self._held = text[settled:]
        return text[:settled]
