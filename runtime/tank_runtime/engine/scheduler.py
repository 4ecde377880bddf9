"""Which tokens the next step computes, and in which pages. Holds no tensors."""

from __future__ import annotations

import bisect
import hashlib
import itertools
from array import array
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from .pages import PagePool

_ARRIVAL = attrgetter("arrival")


class Sequence:
    """A run of tokens, and the pages that hold the keys and values of the first `computed`."""

    __slots__ = ("adapter", "arrival", "cached_tokens", "computed", "keys", "pages", "tokens")

    def __init__(self, tokens: list[int], adapter: int = -1) -> None:
        self.tokens, self.adapter = tokens, adapter
        self.computed = 0
        self.pages = array("i")
        #: For each full page, a hash of everything that its content depends on.
        self.keys: list[bytes] = []
        self.arrival = 0
        #: How many tokens the prefix cache supplied when it first ran. None until then.
        self.cached_tokens: int | None = None


S = TypeVar("S", bound=Sequence)


class Schedule(NamedTuple, Generic[S]):
    #: Sequences that lack only their last token.
    singles: list[S]
    #: Other sequences, each with how many of its tokens to compute.
    chunks: list[tuple[S, int]]


class Scheduler(Generic[S]):
    """First come, first served: nothing overtakes a waiting sequence, and the newest yields its pages.

    The caller keeps each sequence short enough to fit the pool alone, so the oldest always advances.
    """

    def __init__(
        self,
        pages: int,
        page_size: int,
        max_batch: int,
        step_tokens: int,
        prefix_cache: bool = True,
        rope_switch: int = 0,
    ) -> None:
        self.pool, self.page_size = PagePool(pages), page_size
        self.max_batch, self.step_tokens = max_batch, max(step_tokens, max_batch)
        self.prefix_cache, self.rope_switch = prefix_cache, rope_switch
        #: Both in order of arrival. A waiting sequence holds no pages.
        self.waiting: list[S] = []
        self.running: list[S] = []
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0
        self._arrivals = itertools.count()

    def add(self, sequence: S) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = array("i"), 0

    def schedule(self) -> Schedule[S]:
        """The next step. Every sequence in it has pages for all its tokens."""
        singles, prompts, page_size = [], [], self.page_size
        # Preemption shortens the list from its end, beyond the sequence in hand.
        for sequence in self.running:
            length = len(sequence.tokens)
            if length > len(sequence.pages) * page_size and not self._grow(sequence):
                break
            if length - sequence.computed == 1:
                singles.append(sequence)
            else:
                prompts.append(sequence)

        chunks, budget = [], self.step_tokens - len(singles)
        while budget and (prompts or self.waiting):
            prompt = prompts.pop(0) if prompts else self._admit()
            if prompt is None:
                break
            missing = len(prompt.tokens) - prompt.computed
            if missing == 1:
                singles.append(prompt)
            else:
                chunks.append((prompt, min(missing, budget)))
            budget -= min(missing, budget)
        return Schedule(singles, chunks)

    def advance(self, sequence: S, count: int, token: int | None = None) -> None:
        """Records that a step computed `count` more tokens, and then chose `token` if they were the last."""
        start = sequence.computed
        end = sequence.computed = start + count
        if self.prefix_cache and end % self.page_size < count:
            keys = self._keys(sequence, end // self.page_size)
            for index in range(start // self.page_size, len(keys)):
                self.pool.publish(sequence.pages[index], keys[index])
        if token is not None:
            sequence.tokens.append(token)
            if end == self.rope_switch:
                # From this length on every position is rotated differently.
                sequence.keys.clear()
                self._requeue(sequence)

    def _grow(self, sequence: S) -> bool:
        """Adds a page, at the cost of newer sequences. False if `sequence` itself had to yield."""
        while not self.pool.available:
            newest = self.running[-1]
            self._requeue(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        sequence.pages.append(self.pool.allocate())
        return True

    def _requeue(self, sequence: S) -> None:
        self.remove(sequence)
        bisect.insort(self.waiting, sequence, key=_ARRIVAL)

    def _admit(self) -> S | None:
        """Starts the oldest waiting sequence, if there is room."""
        if len(self.running) >= self.max_batch:
            return None
        sequence, pool = self.waiting[0], self.pool
        length = len(sequence.tokens)
        # The last token is always computed, for its logits.
        shared = pool.find(self._keys(sequence, (length - 1) // self.page_size)) if self.prefix_cache else []
        fresh = -(-length // self.page_size) - len(shared)
        # A spare page for each running sequence keeps the newcomer from being preempted at once.
        if fresh + pool.count_idle(shared) + len(self.running) > pool.available:
            return None
        pool.share(shared)
        sequence.pages = array("i", shared + [pool.allocate() for _ in range(fresh)])
        sequence.computed = len(shared) * self.page_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.cached_tokens += sequence.computed
            self.prompt_tokens += length
        bisect.insort(self.running, self.waiting.pop(0), key=_ARRIVAL)
        return sequence

    def _keys(self, sequence: S, pages: int) -> list[bytes]:
        """The keys of the first `pages` pages. The hash is strong, as a collision would mix up users."""
        keys, size = sequence.keys, self.page_size
        for index in range(len(keys), pages):
            long = 0 < self.rope_switch < len(sequence.tokens)
            content = array(
                "i", [sequence.adapter, long, *sequence.tokens[index * size : (index + 1) * size]]
            )
            keys.append(hashlib.sha256((keys[-1] if keys else bytes(32)) + content.tobytes()).digest())
        return keys[:pages]
