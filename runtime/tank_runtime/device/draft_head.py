"""A draft head on its target's device. It reads the streams of the target's latest step where they are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ..bundle.manifest import Manifest
from .batch import ROW_FIELDS, Acceptance, Batch, Sampling, proposal_slot
from .session import Session
from .steps import TOKEN_LIST, Arrays, Cache, Call, Plan, Shapes
from .weights import load_draft_head


class DraftHeadSession:
    def __init__(self, target: Session, folder: Path, manifest: Manifest, seed: int | None) -> None:
        assert manifest.head
        self.head, self._target = manifest.head, target
        self.has_own_vocabulary = "target_ids" in self.head.entry_points
        with target.lock:
            self._program = load_draft_head(folder, manifest, target.program, seed)

    def new_cache(self, pages: int) -> Cache:
        with self._target.lock:
            return Cache(self._program, self.head.model, pages)

    def draft(
        self,
        cache: Cache,
        first: Batch,
        later: Sequence[Batch],
        samplings: Sequence[Sampling],
        acceptance: Acceptance | None,
    ) -> Callable[[], list[list[int]]]:
        """Queues all rounds as one phase. The result waits for each output's proposals, in the target's ids.

        `first` has the rows of the target's step. Each of `later` is fed the tokens and the features of the
        round before, and they have the same pages. With no `samplings`, the head only fills its cache.
        `acceptance` has a source for each output, and so for each row of a later round.
        """
        target, count = self._target, len(first.outputs)
        given: Arrays = {"rows.0": first.rows, "pages.0": first.pages, "outputs.0": first.outputs}
        for i, batch in enumerate(later, 1):
            given |= {f"rows.{i}": batch.rows, "pages.1": batch.pages, "outputs.1": batch.outputs}
        for i, each in enumerate(samplings):
            given |= {"temperature_top_p": each.temperature_top_p, f"top_k_seed.{i}": each.top_k_seed}
        if acceptance:
            of_seeds = np.full((count, 4), -1, np.int32)
            of_seeds[:, 3] = acceptance.sources
            given |= {"proposals": acceptance.proposals, "sources.outputs.0": acceptance.sources}
            given |= {f"sources.rows.{i}": acceptance.of_rows(each.rows) for i, each in enumerate(later, 1)}
            given |= {f"sources.top_k_seed.{i}": of_seeds for i in range(len(samplings))}
        pages = target.steps.padded_list(len(later[0].pages)) if later else 0
        key = (
            *target.padded_sizes(first),
            first.fed,
            pages,
            len(samplings),
            target.padded_proposals(acceptance),
        )
        plan = functools.partial(self._plan, cache, *key)
        with target.lock:
            collect = target.steps.submit(cache, ("draft", *key), plan, given)
        return lambda: np.stack([tokens[:count] for tokens in collect(0).values()], 1).tolist()

    def _plan(
        self, cache: Cache, rows: int, pages: int, outputs: int, decode_rows: int,
        fed: bool, later_pages: int, rounds: int, proposals: int,
    ) -> Plan:  # fmt: skip
        head, target, own = self.head, self._target, functools.partial(Call, self._program)
        streams = [f"stream.{tap}" for tap in head.taps]
        shapes: Shapes = dict.fromkeys(streams, (rows, target.model.width))
        shapes |= {"rows.0": (rows, ROW_FIELDS), "pages.0": (pages,), "features.0": (rows, head.model.width)}
        shapes |= dict.fromkeys(("outputs.0", "outputs.1", "draft.tokens", "draft.logprobs"), (outputs,))
        shapes |= {"draft.logits": (outputs, head.model.vocab_size), "tokens": TOKEN_LIST}
        shapes |= {"pages.1": (later_pages,), "temperature_top_p": (outputs, 2)}
        plan = Plan([], shapes, {"pool": cache.views[0]})
        if "merge" in head.entry_points:
            plan.calls.append(own("merge", streams, ["features.0"]))
        else:
            plan.calls.append(Call(target.program, "hidden", streams, ["features.0"]))
        table = target.add_feed(plan, "rows.0") if fed else "rows.0"
        batch = [table, "pages.0", target.add_accept(plan, "outputs.0", proposals)]
        for i in range(max(rounds, 1)):
            if i:
                shapes[f"rows.{i}"] = (outputs, ROW_FIELDS)
                table = target.add_feed(plan, target.add_accept(plan, f"rows.{i}", proposals))
                batch, decode_rows = [table, "pages.1", "outputs.1"], outputs
            shapes[f"features.{i + 1}"] = (outputs, head.model.width)
            results = ["draft.logits", f"features.{i + 1}"]
            plan.calls.append(own("draft", [*batch, "pool", f"features.{i}"], results, [decode_rows]))
            if rounds:
                self._add_draw(plan, i, outputs, proposals)
        return plan

    def _add_draw(self, plan: Plan, round_: int, outputs: int, proposals: int) -> None:
        """Proposals go into the device's list of tokens, for later rounds and the target's next step."""
        tokens, seeds = f"proposed.{round_}", f"top_k_seed.{round_}"
        plan.shapes |= {tokens: (outputs,), seeds: (outputs, 4)}
        plan.inside[tokens], plan.wanted[tokens] = ("tokens", proposal_slot(round_, 0)), np.int32
        arguments = ["draft.logits", "temperature_top_p", self._target.add_accept(plan, seeds, proposals)]
        drawn = "draft.tokens" if self.has_own_vocabulary else tokens
        plan.calls.append(Call(self._program, "sample", arguments, [drawn, "draft.logprobs"]))
        if self.has_own_vocabulary:
            plan.calls.append(Call(self._program, "target_ids", [drawn], [tokens]))
