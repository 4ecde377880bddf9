"""Which tokens the next step computes, and in which pages. Holds no tensors."""

from __future__ import annotations

import bisect
import hashlib
import itertools
from array import array
from collections import Counter
from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from .pages import PagePool

_ARRIVAL = attrgetter("arrival")
#: Starting a sequence hashes all its tokens, cached or not. A step starts no more after this many.
_ADMITTED_TOKENS = 1 << 19
#: How far down the queue a step looks for short prompts.
_LOOK_AHEAD = 2048


class Group:
    """The sequences of one request."""

    __slots__ = ("running",)

    def __init__(self) -> None:
        self.running = 0


class Sequence:
    """A run of tokens, and the pages that hold the keys and values of the first `computed`."""

    __slots__ = (
        "adapter",
        "arrival",
        "cached_tokens",
        "computed",
        "group",
        "keys",
        "pages",
        "reserved",
        "tokens",
    )

    def __init__(self, tokens: list[int], adapter: int = -1) -> None:
        self.tokens, self.adapter = tokens, adapter
        self.computed = 0
        self.pages = array("i")
        #: How many positions beyond its tokens the step in progress may compute.
        self.reserved = 0
        #: For each full page, a hash of everything that its content depends on.
        self.keys: list[bytes] = []
        self.arrival = 0
        #: May be replaced by a shared one before the sequence is added.
        self.group = Group()
        #: How many tokens the prefix cache supplied when it first ran. None until then.
        self.cached_tokens: int | None = None


S = TypeVar("S", bound=Sequence)


class Schedule(NamedTuple, Generic[S]):
    #: Sequences that lack only their last token.
    decode_rows: list[S]
    #: Other sequences, each with how many of its tokens to compute.
    chunks: list[tuple[S, int]]


class Scheduler(Generic[S]):
    """First come, first served, and the newest yields its pages. But no request keeps the others out:

    - A group with nothing running goes before, and takes room from, a group's second and later sequences.
    - Short prompts get up to half of a step ahead of long ones, if that leaves room for the next in line.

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
        #: Running sequences beyond the first of their group.
        self._extras = 0
        #: Lowered, it shortens steps: the most tokens of prompts in one, and the most sequences of a group.
        self.ration = self.step_tokens
        #: Whether the ration held anything back from the latest step.
        self.rationed = False
        #: The rows that the latest step has left for proposals.
        self._spare_rows = 0

    def add(self, sequence: S) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        _take(self.running if sequence.pages else self.waiting, sequence)
        self._release(sequence)

    def remove_all(self, sequences: Collection[S]) -> None:
        """In one pass. Give a set or a dict."""
        for queue in (self.running, self.waiting):
            queue[:] = [sequence for sequence in queue if sequence not in sequences]
        for sequence in sequences:
            self._release(sequence)

    def _release(self, sequence: S) -> None:
        if sequence.pages:
            sequence.group.running -= 1
            self._extras -= sequence.group.running > 0
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed, sequence.reserved = array("i"), 0, 0

    def schedule(self) -> Schedule[S]:
        """The next step. Every sequence in it has pages for all its tokens."""
        decode_rows, prompts, page_size = [], [], self.page_size
        # Preemption shortens the list from its end, beyond the sequence in hand.
        for sequence in self.running:
            length = len(sequence.tokens)
            if length > len(sequence.pages) * page_size and not self._grow(sequence):
                break
            if length - sequence.computed == 1:
                decode_rows.append(sequence)
            else:
                prompts.append(sequence)
        if self._extras and self.waiting and self._make_room():
            decode_rows, prompts = ([each for each in kind if each.pages] for kind in (decode_rows, prompts))

        if crowded := self._extras >= self.ration:
            decode_rows = self._take_turns(decode_rows)

        free = self.step_tokens - len(decode_rows)
        chunks, budget, admitted = [], min(free, self.ration), 0
        for_short, withheld = free // 2, free - budget
        while budget and (prompts or (self.waiting and admitted < _ADMITTED_TOKENS)):
            if prompts:
                prompt = prompts.pop(0)
            elif self._admit(prompt := self._next()):
                admitted += len(prompt.tokens)
            else:
                break
            missing = len(prompt.tokens) - prompt.computed
            if missing >= budget and for_short and self.waiting:
                short = self._admit_short(min(budget + withheld, for_short))
                budget += min(withheld, sum(len(each.tokens) - each.computed for each in short))
                prompts, for_short = [*short, prompt, *prompts], 0
                continue
            if missing == 1:
                decode_rows.append(prompt)
            else:
                chunks.append((prompt, min(missing, budget)))
            budget -= min(missing, budget)
        self.rationed = crowded or (withheld > 0 and not budget)
        self._spare_rows = budget
        return Schedule(decode_rows, chunks)

    def reserve(self, sequence: S, count: int) -> int:
        """Makes room in the latest step for up to `count` proposed tokens after a decode row. Says how many.

        Proposals take only the rows and pages that are spare, so they preempt nobody.
        """
        length, pages = len(sequence.tokens), sequence.pages
        count = min(count, self._spare_rows, (len(pages) + self.pool.available) * self.page_size - length)
        if length <= self.rope_switch:
            count = min(count, self.rope_switch - length)
        while len(pages) * self.page_size < length + count:
            pages.append(self.pool.allocate())
        self._spare_rows -= count
        sequence.reserved = max(sequence.reserved, count)
        return count

    def advance(self, sequence: S, count: int) -> None:
        """Records that a step computed `count` more tokens of a prompt, and has not reached its end."""
        self._publish(sequence, sequence.computed + count)
        sequence.computed += count

    def commit(self, sequence: S, token: int, accepted: Iterable[int] = ()) -> None:
        """Records that a step computed the whole sequence and its `accepted` proposals, and chose `token`.

        The other reserved positions are given back. Only full pages of committed tokens are ever shared.
        """
        tokens = sequence.tokens
        if sequence.reserved:
            tokens += accepted
            kept = -(-len(tokens) // self.page_size)
            self.pool.release(sequence.pages[kept:])
            del sequence.pages[kept:]
            sequence.reserved = 0
        end = len(tokens)
        if end % self.page_size < end - sequence.computed:
            self._publish(sequence, end)
        sequence.computed = end
        tokens.append(token)
        if end == self.rope_switch:
            # From this length on every position is rotated differently.
            sequence.keys.clear()
            self._requeue(sequence)

    def _publish(self, sequence: S, end: int) -> None:
        """Offers the pages that fill up when the sequence is computed as far as `end`."""
        if self.prefix_cache:
            keys = self._keys(sequence, end // self.page_size)
            for index in range(sequence.computed // self.page_size, len(keys)):
                self.pool.publish(sequence.pages[index], keys[index])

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

    def _take_turns(self, decode_rows: list[S]) -> list[S]:
        """A ration of each group, the shortest first."""
        taken, counts = [], Counter[Group]()
        for sequence in sorted(decode_rows, key=attrgetter("computed")):
            counts[sequence.group] += 1
            if counts[sequence.group] <= self.ration:
                taken.append(sequence)
        return taken

    def _next(self) -> S:
        """The oldest waiting sequence whose group has nothing running, or else the oldest."""
        oldest = self.waiting[0]
        if not oldest.group.running:
            return oldest
        return next((sequence for sequence in self.waiting if not sequence.group.running), oldest)

    def _make_room(self) -> bool:
        """Preempts extras, the newest first, for the next group that has nothing running. True if it did."""
        sequence, before = self._next(), self.preemptions
        while self._extras and not sequence.group.running and self._room_for(sequence) is None:
            self._requeue(next(each for each in reversed(self.running) if each.group.running > 1))
            self.preemptions += 1
        return self.preemptions > before

    def _admit_short(self, tokens: int) -> list[S]:
        """Starts waiting sequences that have this many tokens in all."""
        started = []
        for sequence in self.waiting[:_LOOK_AHEAD] if len(self.running) < self.max_batch else ():
            if len(sequence.tokens) <= tokens and not sequence.group.running:
                if (first := self._next()) is not sequence and self._room_for(first, sequence) is None:
                    break
                if not self._admit(sequence):
                    break
                started.append(sequence)
                tokens -= len(sequence.tokens)
        return started

    def _room_for(self, sequence: S, after: S | None = None) -> list[int] | None:
        """The pages that it would share, or None if it cannot start now, or could not `after` another."""
        if (running := len(self.running) + (after is not None)) >= self.max_batch:
            return None
        pool, length = self.pool, len(sequence.tokens)
        # The last token is always computed, for its logits.
        shared = pool.find(self._keys(sequence, (length - 1) // self.page_size)) if self.prefix_cache else []
        fresh = -(-length // self.page_size) - len(shared)
        fresh += -(-len(after.tokens) // self.page_size) if after else 0
        # A spare page for each running sequence keeps the newcomer from being preempted at once.
        return shared if fresh + pool.count_idle(shared) + running <= pool.available else None

    def _admit(self, sequence: S) -> bool:
        """Starts a waiting sequence, if there is room."""
        if (shared := self._room_for(sequence)) is None:
            return False
        pool, length = self.pool, len(sequence.tokens)
        fresh = -(-length // self.page_size) - len(shared)
        pool.share(shared)
        sequence.pages = array("i", shared + [pool.allocate() for _ in range(fresh)])
        sequence.computed = len(shared) * self.page_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.cached_tokens += sequence.computed
            self.prompt_tokens += length
        self._extras += sequence.group.running > 0
        sequence.group.running += 1
        _take(self.waiting, sequence)
        bisect.insort(self.running, sequence, key=_ARRIVAL)
        return True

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


def _take(queue: list[S], sequence: S) -> None:
    del queue[bisect.bisect_left(queue, sequence.arrival, key=_ARRIVAL)]
