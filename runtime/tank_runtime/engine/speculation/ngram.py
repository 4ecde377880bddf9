"""Proposes what followed an earlier occurrence of a sequence's last tokens."""

from __future__ import annotations

from collections.abc import Sequence

from ..generation import Generation
from .foreseeing import Foreseeing

#: The lengths that are looked up, and the longest match that has a grade of its own.
_SIZES, _LONGEST = (5, 3, 2, 1), 12
#: A match this long is a copy. An edit breaks one off, and it often resumes within so many tokens.
_COPY, _RESUMES_WITHIN = 3, 24
#: A copy of so many tokens seldom ends in the next step.
_LONG_COPY = 32
#: A long prompt is indexed over several steps.
_INDEXED_A_STEP = 2048


class _Index:
    def __init__(self) -> None:
        #: For the hash of each run of tokens, the position after its latest occurrence.
        self._after: dict[int, int] = {}
        self._end = min(_SIZES)
        #: The position from which the latest match would be copied.
        self.source = self._matched = 0
        #: The position that the latest copy had reached.
        self._reached = 0

    def match(self, tokens: list[int]) -> int:
        """Sets `source`, and returns its grade: how many tokens before it equal the last ones.

        A place near the latest copy is worth one more.
        """
        after, length = self._after, len(tokens)
        start, self._end = self._end, max(self._end, min(length, self._end + _INDEXED_A_STEP))
        for size in _SIZES:
            after.update(
                {hash(tuple(tokens[end - size : end])): end for end in range(max(start, size), self._end)}
            )
        # A copy that is under way goes on from where it is, although a later place may match too.
        going_on = self.source + self._end - start
        if self._matched >= _COPY:
            self._reached = going_on
        near = range(self._reached - 2, min(self._reached + _RESUMES_WITHIN, length)) if self._reached else ()
        sources = [
            going_on,
            *(at for at in near if tokens[at - 1] == tokens[-1]),
            *(after.get(hash(tuple(tokens[-size:])), 0) for size in _SIZES),
        ]
        found = [
            (matched + (at in near), matched, at) for at in sources if (matched := _agreeing(tokens, at))
        ]
        grade, self._matched, self.source = max(found, key=lambda each: each[0], default=(0, 0, 0))
        return grade


def _agreeing(tokens: list[int], source: int) -> int:
    most = min(source, _LONGEST) if source < len(tokens) else 0
    return next((count for count in range(most) if tokens[source - 1 - count] != tokens[-1 - count]), most)


class Ngram(Foreseeing):
    def __init__(self) -> None:
        self._indexes: dict[Generation, _Index] = {}

    def offer(self, generation: Generation, most: int) -> Sequence[int]:
        index = self._indexes.get(generation) or self._indexes.setdefault(generation, _Index())
        grade = index.match(generation.tokens)
        return [min(grade + i, _LONGEST) for i in range(most)] if grade else ()

    def prior(self, grade: int) -> float:
        return max(0.15, 1 - 1.4 / grade)

    def continuation(self, generation: Generation, count: int) -> list[int]:
        source = self._indexes[generation].source
        # A match near the end runs out of tokens to copy, and so repeats itself.
        return (generation.tokens[source : source + count] * count)[:count]

    def is_sure(self, generation: Generation) -> bool:
        tokens, index = generation.tokens, self._indexes.get(generation)
        if index is None or not index.match(tokens):
            return False
        return tokens[max(0, index.source - _LONG_COPY) : index.source] == tokens[-_LONG_COPY:]

    def forget(self, generation: Generation) -> None:
        self._indexes.pop(generation, None)

    def reset(self) -> None:
        self._indexes.clear()
