"""Chooses the tokens that the next step computes. It holds no tensors, and knows no kind of state."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from .state import Group, Sequence, StateCache

_ARRIVAL = attrgetter("arrival")
#: Starting a sequence hashes all its tokens, cached or not, so a step starts no more after this many.
_ADMITTED_TOKENS = 1 << 19
#: How far down the queue a step looks for short prompts.
_LOOK_AHEAD = 2048
#: The most rows of prompts for which one step makes logits.
_LOGITS_BUDGET = 256

S = TypeVar("S", bound=Sequence)


class Schedule(NamedTuple, Generic[S]):
    #: Sequences that lack only their last token.
    decodes: list[S]
    #: Other sequences, each with how many of its tokens to compute.
    chunks: list[tuple[S, int]]


class Scheduler(Generic[S]):
    """First come, first served, and the newest yields its pages. But no request keeps the others out:

    - A group with nothing running goes before, and takes room from, a group's second and later sequences.
    - Short prompts get up to half of a step ahead of long ones, if that leaves room for the next in line.

    The caller keeps each sequence within `state.longest`, so it fits alone and the oldest always advances.
    """

    def __init__(self, state: StateCache, max_batch: int, step_tokens: int) -> None:
        self.state, self.pool = state, state.pool
        self.max_batch, self.step_tokens = max_batch, step_tokens
        #: Both are in order of arrival. A waiting sequence holds no pages.
        self.waiting: list[S] = []
        self.running: list[S] = []
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0
        #: The most prompt tokens in a step, and the most sequences of one group. Lower it to shorten steps.
        self.prefill_budget = step_tokens
        #: Whether that budget held anything back from the latest step.
        self.hit_prefill_budget = False
        #: Takes a prompt with pictures, the rows that it could have, what is left of the budget and all of
        #: that. It encodes what it can, and returns the rows that are ready and the budget that it used.
        self.fit_pictures: Callable[[S, int, int, int], tuple[int, int]] = lambda prompt, rows, *_: (rows, 0)
        self._arrivals = itertools.count()
        #: The number of running sequences beyond the first of each group.
        self._extras = 0
        #: The rows that the latest step has left for proposals.
        self._spare_rows = 0

    def add(self, sequence: S) -> None:
        sequence.arrival = next(self._arrivals)
        self.state.reset(sequence)
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        _take(self.running if sequence.pages else self.waiting, sequence)
        self._release(sequence)

    def remove_all(self, sequences: Collection[S]) -> None:
        """Takes one pass over the queues, if `sequences` is a set or a dict."""
        for queue in (self.running, self.waiting):
            queue[:] = [sequence for sequence in queue if sequence not in sequences]
        for sequence in sequences:
            self._release(sequence)

    def restart(self, state: StateCache) -> None:
        """Goes on with an empty cache, in which every sequence is computed again."""
        for sequence in self.running.copy():
            self._requeue(sequence)
        self.state, self.pool = state, state.pool

    def schedule(self, awaited: Collection[S] = (), batches: int = 1) -> Schedule[S]:
        """Chooses the next step's rows, and gives their sequences the pages for them.

        With several `batches` in flight, each takes its share of the sequences, and none that is `awaited`.
        """
        decodes, prompts = self._continue_running(awaited)
        if self._extras and self.waiting and self._preempt_extras():
            decodes, prompts = ([each for each in kind if each.pages] for kind in (decodes, prompts))
        self.hit_prefill_budget = self._extras >= self.prefill_budget
        if self.hit_prefill_budget:
            decodes = self._take_turns(decodes)
        if batches > 1:
            del decodes[-(-(len(self.running) - len(prompts)) // batches) :]
        schedule: Schedule[S] = Schedule(decodes, [])
        self._add_prompts(schedule, prompts, awaited)
        return schedule

    def reserve(self, sequence: S, count: int) -> int:
        """Makes room in the latest step for up to `count` tokens after the last, and returns how many.

        They take only the rows and pages that are spare, so they preempt nobody.
        """
        length = len(sequence.tokens)
        if sequence.pending_row is not None:
            length += 1 + sequence.pending_proposals
        longest = min(self.state.room_for(sequence), sequence.limit - 1, sequence.valid_until)
        count = max(0, min(count, self._spare_rows, longest - length))
        self.state.grow(sequence, length + count)
        self._spare_rows -= count
        return count

    def _continue_running(self, awaited: Collection[S]) -> tuple[list[S], list[S]]:
        """Returns the running sequences that lack one token, and those that lack more."""
        decodes, prompts, outgrown = [], [], []
        # Preemption shortens the list from its end, beyond the sequence in hand.
        for sequence in self.running:
            if sequence in awaited:
                continue
            length = len(sequence.tokens)
            if sequence.pending_row is not None:
                length += 1
                if length >= sequence.limit or length > sequence.valid_until:
                    continue
                if sequence.pending_proposals:
                    # All may be accepted. Without spare pages for that, it sits this step out.
                    length += sequence.pending_proposals
                    if length <= min(self.state.room_for(sequence), sequence.valid_until):
                        self.state.grow(sequence, length)
                        decodes.append(sequence)
                    continue
            if length > sequence.valid_until:
                outgrown.append(sequence)
            elif length > sequence.capacity and not self._grow(sequence, length):
                break
            elif length - sequence.computed == 1:
                decodes.append(sequence)
            else:
                prompts.append(sequence)
        for sequence in outgrown:
            self._requeue(sequence)
        return decodes, prompts

    def _add_prompts(self, schedule: Schedule[S], prompts: list[S], awaited: Collection[S]) -> None:
        """Fills the rest of the step with running `prompts`, and then with waiting sequences."""
        free = self.step_tokens - len(schedule.decodes)
        budget, short_budget, logits_budget = min(free, self.prefill_budget), free // 2, _LOGITS_BUDGET
        withheld, admitted = free - budget, 0
        while budget and (prompts or (self.waiting and admitted < _ADMITTED_TOKENS)):
            if prompts:
                prompt = prompts.pop(0)
            elif self._admit(prompt := self._next_in_line()):
                admitted += len(prompt.tokens)
            else:
                break
            if prompt in awaited:  # It was preempted while a batch in flight has it.
                continue
            missing = len(prompt.tokens) - prompt.computed
            if (missing >= budget or prompt.pictures) and short_budget and self.waiting:
                short = self._admit_short(min(budget + withheld, short_budget))
                budget += min(withheld, sum(len(each.tokens) - each.computed for each in short))
                prompts, short_budget = [*short, prompt, *prompts], 0
                continue
            count = min(missing, budget, self.state.max_chunk)
            if prompt.wants_logits and missing > 1 and not (count := min(count, logits_budget)):
                break
            spent = 0
            if prompt.pictures:
                count, spent = self.fit_pictures(prompt, count, budget, self.prefill_budget)
            if missing == 1:
                schedule.decodes.append(prompt)
            elif count:
                schedule.chunks.append((prompt, count))
            # A picture that has to wait takes the rest of the budget, so the prompts keep their order.
            budget = max(0, budget - count - spent) if count else 0
            if prompt.wants_logits:
                logits_budget = max(0, logits_budget - count)
        self.hit_prefill_budget |= withheld > 0 and not budget
        self._spare_rows = budget

    def _grow(self, sequence: S, length: int) -> bool:
        """Adds pages, at the cost of newer sequences. Returns False if `sequence` itself had to yield."""
        length = min(length, sequence.computed + self.state.max_chunk)
        while self.state.room_for(sequence) < length:
            newest = self.running[-1]
            self._requeue(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        self.state.grow(sequence, length)
        return True

    def _release(self, sequence: S) -> None:
        if sequence.pages:
            sequence.group.running -= 1
            if sequence.group.running:
                self._extras -= 1
        self.state.release(sequence)
        sequence.pending_row, sequence.pending_proposals = None, 0

    def _requeue(self, sequence: S) -> None:
        self.remove(sequence)
        if len(sequence.tokens) > sequence.valid_until:
            self.state.reset(sequence)
        bisect.insort(self.waiting, sequence, key=_ARRIVAL)

    def _take_turns(self, decodes: list[S]) -> list[S]:
        """Keeps as many of each group as the prefill budget allows, the shortest first."""
        taken, counts = [], Counter[Group]()
        for sequence in sorted(decodes, key=attrgetter("computed")):
            counts[sequence.group] += 1
            if counts[sequence.group] <= self.prefill_budget:
                taken.append(sequence)
        return taken

    def _next_in_line(self) -> S:
        """The oldest waiting sequence whose group has nothing running, or else the oldest."""
        oldest = self.waiting[0]
        if not oldest.group.running:
            return oldest
        return next((sequence for sequence in self.waiting if not sequence.group.running), oldest)

    def _preempt_extras(self) -> bool:
        """Makes room for the next group that has nothing running. Returns whether that preempted any."""
        sequence, before = self._next_in_line(), self.preemptions
        while self._extras and not sequence.group.running and self._prefix_if_room(sequence) is None:
            self._requeue(next(each for each in reversed(self.running) if each.group.running > 1))
            self.preemptions += 1
        return self.preemptions > before

    def _admit_short(self, tokens: int) -> list[S]:
        """Starts waiting sequences that have at most this many tokens together, and returns them."""
        started = []
        for sequence in self.waiting[:_LOOK_AHEAD] if len(self.running) < self.max_batch else ():
            if len(sequence.tokens) <= tokens and not sequence.group.running:
                first = self._next_in_line()
                if first is not sequence and self._prefix_if_room(first, after=sequence) is None:
                    break
                if not self._admit(sequence):
                    break
                started.append(sequence)
                tokens -= len(sequence.tokens)
        return started

    def _prefix_if_room(self, sequence: S, after: S | None = None) -> list[int] | None:
        """Its cached prefix, or None if it cannot start now, or could not start `after` another."""
        running = len(self.running) + (1 if after else 0)
        if running >= self.max_batch:
            return None
        prefix = self.state.find_prefix(sequence)
        # A spare page for each running sequence keeps the newcomer from being preempted at once.
        needed = self.state.parts_to_start(sequence, prefix) + running * self.pool.parts
        if after:
            needed += self.state.peak_parts(len(after.tokens))
        return prefix if needed <= self.pool.available else None

    def _admit(self, sequence: S) -> bool:
        """Starts a waiting sequence. Returns False if there is no room for it."""
        if (prefix := self._prefix_if_room(sequence)) is None:
            return False
        self.state.start(sequence, prefix)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.cached_tokens += sequence.computed
            self.prompt_tokens += len(sequence.tokens)
        if sequence.group.running:
            self._extras += 1
        sequence.group.running += 1
        _take(self.waiting, sequence)
        bisect.insort(self.running, sequence, key=_ARRIVAL)
        return True


def _take(queue: list[S], sequence: S) -> None:
    del queue[bisect.bisect_left(queue, sequence.arrival, key=_ARRIVAL)]
