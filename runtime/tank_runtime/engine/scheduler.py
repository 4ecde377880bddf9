"""Which tokens the next step computes, and in which pages. Holds no tensors."""

from __future__ import annotations

import bisect
import hashlib
import itertools
from array import array
from collections import Counter
from collections.abc import Collection
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from .pages import PagePool

_ARRIVAL = attrgetter("arrival")
#: Starting a sequence hashes all its tokens, cached or not. A step starts no more after this many.
_ADMITTED_TOKENS = 1 << 19
#: How far down the queue a step looks for short prompts.
_LOOK_AHEAD = 2048
#: The most rows of prompts whose logits one step makes.
_SCORED_ROWS = 256
_ENDLESS = 2**31


class Group:
    """The sequences of one request."""

    __slots__ = ("running",)

    def __init__(self) -> None:
        self.running = 0


class Sequence:
    """A run of tokens, and the pages that hold the keys and values of the first `computed`."""

    __slots__ = (
        "adapter", "arrival", "awaited", "behind", "cached_tokens", "computed", "group", "keys", "limit",
        "pages", "reserved", "salt", "scored", "tokens", "unread",
    )  # fmt: skip

    def __init__(self, tokens: list[int], adapter: int = -1, salt: bytes = b"") -> None:
        self.tokens, self.adapter, self.salt = tokens, adapter, salt
        self.computed = 0
        #: The length at which it ends.
        self.limit = _ENDLESS
        #: While its next token is being drawn, `~i` for output `i`. That token counts as one of its own.
        self.awaited = 0
        #: Each part of each page. The first `behind` pages have 0 for the parts that have a window.
        self.pages, self.behind = array("i"), 0
        #: Results are still wanted from this position on, so the prefix cache cannot supply it.
        self.unread = _ENDLESS
        #: Whether those results are logits.
        self.scored = False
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

    The caller keeps each sequence within `longest`, so it fits the pool alone and the oldest always advances.
    """

    def __init__(
        self,
        pages: int,
        page_size: int,
        max_batch: int,
        step_tokens: int,
        prefix_cache: bool = True,
        rope_switch: int = 0,
        windows: tuple[int, ...] = (0,),
    ) -> None:
        """`windows` has that of each part of a page, or 0."""
        self.pool, self.page_size = PagePool(pages, len(windows)), page_size
        self.max_batch, self.step_tokens = max_batch, max(step_tokens, max_batch)
        self.prefix_cache, self.rope_switch = prefix_cache, rope_switch
        self._window, self._sliding = max(windows), [part for part, window in enumerate(windows) if window]
        #: How far beyond its computed tokens a sequence has pages. With no window, that is all.
        self._stride = (
            max(1, min(self.step_tokens, (pages - 1) * page_size // 4)) if self._window else _ENDLESS
        )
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

    @property
    def longest(self) -> int:
        """The most tokens that a sequence can have."""
        lengths = range(_ENDLESS)
        return bisect.bisect_right(lengths, self.pool.capacity, key=self.most_parts) - 1

    def most_parts(self, length: int) -> int:
        """That a sequence holds on its way to this length."""
        pages, sliding = -(-length // self.page_size), len(self._sliding)
        span = 1 + -(-(self._window + self._stride) // self.page_size)
        return (self.pool.parts - sliding) * pages + sliding * min(pages, span)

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
        sequence.pages = array("i")
        sequence.computed = sequence.reserved = sequence.awaited = sequence.behind = 0

    def schedule(self) -> Schedule[S]:
        """The next step."""
        decode_rows, prompts, page_size, parts = [], [], self.page_size, self.pool.parts
        # Preemption shortens the list from its end, beyond the sequence in hand.
        for sequence in self.running:
            length = len(sequence.tokens)
            if sequence.awaited and (length := length + 1) >= sequence.limit:
                continue
            if length * parts > len(sequence.pages) * page_size and not self._grow(sequence, length):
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
        for_short, withheld, for_scores = free // 2, free - budget, _SCORED_ROWS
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
            count = min(missing, budget, self._stride, for_scores if prompt.scored else budget)
            if missing == 1:
                decode_rows.append(prompt)
                count = 1
            elif count:
                chunks.append((prompt, count))
            else:
                break
            budget, for_scores = budget - count, max(0, for_scores - count * prompt.scored)
        self.rationed = crowded or (withheld > 0 and not budget)
        self._spare_rows = budget
        return Schedule(decode_rows, chunks)

    def reserve(self, sequence: S, count: int) -> int:
        """Makes room in the latest step for up to `count` proposed tokens after its last. Says how many.

        Proposals take only the rows and pages that are spare, so they preempt nobody.
        """
        length, pool = len(sequence.tokens), self.pool
        room = (len(sequence.pages) + pool.available) // pool.parts * self.page_size - length
        count = min(count, self._spare_rows, room, sequence.limit - 1 - length)
        if length <= self.rope_switch:
            count = min(count, self.rope_switch - length)
        self._add_pages(sequence, length + count)
        self._spare_rows -= count
        sequence.reserved = max(sequence.reserved, count)
        return count

    def advance(self, sequence: S, count: int) -> None:
        """Records that the device has been given `count` more of its tokens. Only those are ever shared."""
        size, parts, pages = self.page_size, self.pool.parts, sequence.pages
        start = sequence.computed
        sequence.computed = end = start + count
        if end % size < count and self.prefix_cache:
            for index, key in enumerate(self._keys(sequence, end // size)[start // size :], start // size):
                for part in range(parts):
                    self.pool.publish(pages[index * parts + part], (key, part))
        while self._window and (sequence.behind + 1) * size <= end + 1 - self._window:
            places = [sequence.behind * parts + part for part in self._sliding]
            self.pool.release([pages[place] for place in places])
            for place in places:
                pages[place] = 0
            sequence.behind += 1

    def settle(self, sequence: S, accepted: int = 0) -> None:
        """After new tokens: keeps what was computed for `accepted` proposals, and frees the others' pages."""
        if sequence.reserved:
            self.advance(sequence, accepted)
            kept = -(-sequence.computed // self.page_size) * self.pool.parts
            self.pool.release(sequence.pages[kept:])
            del sequence.pages[kept:]
            sequence.reserved = 0
        if len(sequence.tokens) - 1 == self.rope_switch:
            # From this length on every position is rotated differently.
            sequence.keys.clear()
            self._requeue(sequence)

    def _lacks(self, sequence: S, length: int) -> int:
        """The parts that it needs for `length` positions."""
        return -(-length // self.page_size) * self.pool.parts - len(sequence.pages)

    def _add_pages(self, sequence: S, length: int) -> None:
        sequence.pages.extend([self.pool.allocate() for _ in range(self._lacks(sequence, length))])

    def _grow(self, sequence: S, length: int) -> bool:
        """Adds pages, at the cost of newer sequences. False if `sequence` itself had to yield."""
        length = min(length, sequence.computed + self._stride)
        while self.pool.available < self._lacks(sequence, length):
            newest = self.running[-1]
            self._requeue(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        self._add_pages(sequence, length)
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
        pool, shared = self.pool, self._shared(sequence) if self.prefix_cache else []
        fresh = self.most_parts(len(sequence.tokens)) - len(shared) + shared.count(0)
        fresh += self.most_parts(len(after.tokens)) if after else 0
        # A spare page for each running sequence keeps the newcomer from being preempted at once.
        return shared if fresh + pool.count_idle(shared) + running * pool.parts <= pool.available else None

    def _shared(self, sequence: S) -> list[int]:
        """The longest start that is published, as far as later tokens read it."""
        size, parts, sliding = self.page_size, self.pool.parts, self._sliding
        found, pages, whole, read = [], 0, 0, -(-(self._window - 1) // size)
        # The last token is always computed, for its logits.
        keys = self._keys(sequence, min(len(sequence.tokens) - 1, sequence.unread) // size)
        for count, page in enumerate(map(self.pool.find, keys), 1):
            whole = whole + 1 if all(page) else 0
            if not whole and page.count(0) > sum(not page[part] for part in sliding):
                break
            found += page
            pages = count if whole >= min(count, read) else pages
        for index, part in itertools.product(range(max(pages - read, 0) if sliding else 0), sliding):
            found[index * parts + part] = 0
        return found[: pages * parts]

    def _admit(self, sequence: S) -> bool:
        """Starts a waiting sequence, if there is room."""
        if (shared := self._room_for(sequence)) is None:
            return False
        self.pool.share(shared)
        sequence.pages, length = array("i", shared), len(sequence.tokens)
        sequence.computed = len(shared) // self.pool.parts * self.page_size
        self._add_pages(sequence, min(length, sequence.computed + self._stride))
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
            # The prefix keeps a salt from spelling what a page hashes, and so from standing for that page.
            before = keys[-1] if keys else hashlib.sha256(b"salt" + sequence.salt).digest()
            keys.append(hashlib.sha256(b"page" + before + content.tobytes()).digest())
        return keys[:pages]


def _take(queue: list[S], sequence: S) -> None:
    del queue[bisect.bisect_left(queue, sequence.arrival, key=_ARRIVAL)]
