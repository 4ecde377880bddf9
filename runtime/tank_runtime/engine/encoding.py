"""Encodes pictures shortly before their rows are computed, within each step's budget, and keeps the results.

Features stay in host memory, and each step copies those of its own rows. So they reach any stage, and take
nothing from the device's pool.
"""

from __future__ import annotations

import math
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from ..bundle.tower import Piece, Tower
from ..device.batch import EXTENT, FEATURE, FIRST_AXIS, PLACE_FIELDS, POSITION, PictureRows
from ..errors import DeviceError
from .generation import Fail, Generation
from .packing import Packed
from .state.pictures import Span
from .tower_pieces import Progress

if TYPE_CHECKING:
    from ..device.tower import TowerSession

#: The features of the latest pictures are kept up to this size, for requests that miss the prefix cache.
CACHE_BYTES = 1 << 30

Features = NDArray[np.int32]
#: A request's salt, and a picture's digest. With the salt, one user cannot probe for another's pictures.
_Key = tuple[bytes, bytes]


class _Job(NamedTuple):
    """The picture that the tower is part of the way through."""

    owner: Generation
    span: Span
    progress: Progress


class PictureEncoder:
    def __init__(self, session: TowerSession, tower: Tower, feature_words: int, caches: bool) -> None:
        self._session, self._tower = session, tower
        self._no_features = np.zeros((1, feature_words), np.int32)
        self._cache = LRUCache[_Key, Features](CACHE_BYTES if caches else 0, attrgetter("nbytes"))
        #: How many pictures have passed through the tower.
        self.encoded = 0
        self.reset()

    def reset(self) -> None:
        self._job: _Job | None = None
        #: Each generation with pictures holds the features of its next rows, whatever the cache drops.
        self._held: dict[Generation, dict[int, Features]] = {}
        self._failed: dict[Generation, DeviceError] = {}

    def forget(self, generation: Generation) -> None:
        self._held.pop(generation, None)
        if self._job and self._job.owner is generation:
            self._job = None

    def fit(self, generation: Generation, count: int, budget: int, whole_budget: int) -> tuple[int, int]:
        """Works on the pictures of its next `count` rows. Returns how many can run now, and what it spent.

        The step has `budget` rows left of `whole_budget`. At least one piece runs, and a picture whose rows
        see each other is never divided, so either may exceed that.
        """
        assert generation.pictures
        start, spent, held = generation.computed, 0, self._held.setdefault(generation, {})
        spans = generation.pictures.within(start, start + count)
        if self._tower.two_way and spans and spans[-1].end > start + count:
            count = (spans.pop().start if spans[-1].start > start else spans[-1].end) - start
        for span in spans:
            while span.start not in held:
                if (key := (generation.cache_salt, span.digest)) in self._cache:
                    held[span.start] = self._cache[key]
                    continue
                self._job = self._job or _Job(generation, span, Progress(self._tower, len(span.positions)))
                if not (taken := self._job.progress.take(budget - spent, whole_budget, not spent)):
                    return 0, spent
                self._advance(self._job, taken[0])
                spent += math.ceil(taken[1])
                if generation in self._failed:
                    return 0, spent
        # What is left of this step would make a short chunk, and those are slow.
        return 0 if spent and spent + count > budget else count, spent

    def report_failures(self, fail: Fail) -> None:
        """A picture that the device has no room for ends its own request, and no other."""
        while self._failed:
            fail(*self._failed.popitem())

    def add_to(self, packed: Packed) -> None:
        """Gives a step what it needs for pictures. A step of text alone is left as it is."""
        if not self._held:
            return
        batch, three_axes = packed.batch, self._tower.three_axes
        places, features, count = np.zeros((len(batch.rows), PLACE_FIELDS), np.int32), [], 0
        extents = batch.rows[:, POSITION] + 1
        for generation, rows in packed.spans():
            if not (pictures := generation.pictures):
                continue
            start = int(batch.rows[rows.start, POSITION])
            end, own = start + rows.stop - rows.start, places[rows]
            if three_axes:
                known = pictures.offsets[start:end]
                own[: len(known), FIRST_AXIS:], own[len(known) :, FIRST_AXIS:] = known, pictures.offsets[-1]
            for span in pictures.within(start, end):
                held, (first, last) = self._held[generation], np.searchsorted(span.positions, (start, end))
                features.append((held.pop if span.end <= end else held.__getitem__)(span.start)[first:last])
                own[span.positions[first:last] - start, FEATURE] = count + 1 + np.arange(last - first)
                extents[rows][span.positions[first:last] - start] = span.end
                count += last - first
        if count or places.any():
            batch.pictures = PictureRows(np.concatenate(features) if count else self._no_features, places)
            if self._tower.two_way:
                batch.rows[:, EXTENT] = extents

    def _advance(self, job: _Job, piece: Piece) -> None:
        try:
            features = self._session.encode(job.span.picture.pixels, piece)
        except DeviceError as error:
            self._job, self._failed[job.owner] = None, error
            return
        if features is not None:
            self._job, self._held[job.owner][job.span.start] = None, features
            self.encoded += 1
            self._remember((job.owner.cache_salt, job.span.digest), features)

    def _remember(self, key: _Key, features: Features) -> None:
        if key not in self._cache and features.nbytes <= self._cache.maxsize:
            self._cache[key] = features
