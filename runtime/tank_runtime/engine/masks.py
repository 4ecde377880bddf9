"""Grammar masks that are computed elsewhere. A generation whose mask is late sits out the steps."""

from __future__ import annotations

import time

from ..errors import RequestError
from .generation import Fail, Generation
from .request import Matcher
from .scheduler import Schedule

#: A step waits this long for each mask that the last step made due, and no longer than the second for all.
_MASK_SECONDS, _ALL_MASKS_SECONDS = 0.002, 0.05


class LateMasks:
    """Methods that wait call `fail` for a generation whose grammar gives up."""

    def __init__(self) -> None:
        self.late: dict[Generation, Matcher] = {}
        self._seconds_to_wait = 0.0

    def watch(self, generation: Generation) -> None:
        """Call this after each token of a generation that has logits processors."""
        assert generation.logits_processors
        if (matcher := generation.logits_processors.matcher) and not matcher.mask:
            self.late[generation] = matcher
            self._seconds_to_wait += _MASK_SECONDS

    def forget(self, generation: Generation) -> None:
        self.late.pop(generation, None)

    def wait(self, fail: Fail) -> None:
        """Gives the late masks a moment to arrive."""
        if self.late:
            deadline = time.monotonic() + min(self._seconds_to_wait, _ALL_MASKS_SECONDS)
            self._seconds_to_wait = 0.0
            for generation in list(self.late):
                self.wait_for(generation, fail, max(0.0, deadline - time.monotonic()))

    def wait_for(self, generation: Generation, fail: Fail, seconds: float = _MASK_SECONDS) -> bool:
        """Returns whether the generation can draw its next token."""
        if matcher := self.late.get(generation):
            try:
                matcher.wait(seconds)
            except RequestError as error:
                fail(generation, error)
                return False
            if not matcher.mask:
                return False
            del self.late[generation]
        return True

    def without_late(self, schedule: Schedule[Generation]) -> Schedule[Generation]:
        if not self.late:
            return schedule
        decodes = [generation for generation in schedule.decodes if generation not in self.late]
        chunks = [chunk for chunk in schedule.chunks if chunk[0] not in self.late]
        if not (decodes or chunks):
            # With nothing else to do, the next step waits rather than spins.
            self._seconds_to_wait = _MASK_SECONDS
        return Schedule(decodes, chunks)
