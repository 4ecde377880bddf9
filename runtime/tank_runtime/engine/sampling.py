"""Draws tokens from the logits of the latest forward pass."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from ..device.batch import Scoring
from .generation import Generation
from .logits_processors import constraints, min_p_gaps
from .packing import Packed
from .prompt_outputs import PromptReader

if TYPE_CHECKING:
    from ..device.session import Cache, Session


class Draw:
    """One run of the sampler. It is queued when it is made, and `wait` fills in its results."""

    def __init__(
        self,
        session: Session,
        cache: Cache,
        packed: Packed,
        drawing: Mapping[int, Generation],
        readers: Iterable[PromptReader] = (),
    ) -> None:
        """`drawing` has the generation of each output row whose token will be used."""
        self._session, self._cache, self._packed = session, cache, packed
        processors = {row: each.logits_processors for row, each in drawing.items() if each.logits_processors}
        #: For each row that is scored from its raw logits, how many of the likeliest tokens it wants.
        self._scored: dict[int, int] = {}
        #: Whether a generation may be unable to draw in the next step, because its mask is late.
        self.may_stall = False
        packed.sampling.min_p_gap = changes = scoring = None
        if processors:
            outputs = len(packed.batch.outputs)
            packed.sampling.min_p_gap = min_p_gaps(processors, outputs)
            changes = constraints(processors, outputs, session.model.vocab_size)
            self.may_stall = any(each.matcher for each in processors.values())
            self._scored = {
                row: top for row, each in processors.items() if (top := each.top_logprobs) is not None
            }
            scoring = Scoring(list(self._scored), max(self._scored.values())) if self._scored else None
        for reader in readers:
            scoring = reader.extend(scoring)
        #: Whether whole logits are copied afterwards, so that no forward pass may overwrite them until then.
        self.fetches_logits = scoring is not None and not session.scores_on_device(scoring.top)
        self._wait = session.sample(cache, packed.sampling, changes, scoring)

    def wait(self, poll_seconds: float) -> None:
        self.result = result = self._wait(poll_seconds)
        self.tokens: list[int] = result.tokens.tolist()
        #: A log-probability is not finite if the row's logits were not.
        self.logprobs: list[float] = result.logprobs.tolist()
        self.top_logprobs: dict[int, bytes] = {}
        vocab_size = self._session.model.vocab_size
        if min(self.tokens) < 0 or max(self.tokens) >= vocab_size:
            for row, token in enumerate(self.tokens):
                if not 0 <= token < vocab_size:
                    self.logprobs[row] = math.nan
        for index, (row, top) in enumerate(self._scored.items()):
            if math.isfinite(self.logprobs[row]):
                self.logprobs[row], self.top_logprobs[row] = result.score(index, self.tokens[row], top)

    def repeat(self, drawing: Mapping[int, Generation]) -> Draw:
        """Draws from the same logits again, with the penalties and masks that these generations now have."""
        draw = Draw(self._session, self._cache, self._packed, drawing)
        draw.wait(0)
        return draw
