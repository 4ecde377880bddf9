"""A draft head on its target's device. It reads the streams of the target's latest step where they are."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..bundle.manifest import Manifest
from .batch import ROW_FIELDS, Batch, Sampling
from .session import Session
from .steps import Arrays, Cache, Call, Plan, Shapes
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
        self, cache: Cache, first: Batch, later: Sequence[Batch], samplings: Sequence[Sampling]
    ) -> NDArray[np.int32]:
        """Returns the proposals as `[rounds, outputs]`, in the target's ids. All rounds are one stage.

        `first` has the rows of the target's step. Each of `later` is fed the tokens and the features of the
        round before, and they have the same pages. With no `samplings`, it only fills its cache.
        """
        target, count = self._target, len(first.outputs)
        given: Arrays = {"rows.0": first.rows, "pages.0": first.pages, "outputs.0": first.outputs}
        for i, batch in enumerate(later, 1):
            given |= {f"rows.{i}": batch.rows, "pages.1": batch.pages, "outputs.1": batch.outputs}
        for i, each in enumerate(samplings):
            given |= {"temperature_top_p": each.temperature_top_p, f"top_k_seed.{i}": each.top_k_seed}
        pages = target.steps.padded_list(len(later[0].pages)) if later else 0
        key = (*target.padded_sizes(first), pages, len(samplings))
        with target.lock:
            collect = target.steps.submit(
                cache, ("draft", *key), functools.partial(self._plan, cache, *key), given
            )
        if not samplings:
            return np.empty((0, count), np.int32)
        return np.stack([tokens[:count] for tokens in collect(0).values()])

    def _plan(
        self,
        cache: Cache,
        rows: int,
        pages: int,
        outputs: int,
        decode_rows: int,
        later_pages: int,
        rounds: int,
    ) -> Plan:
        head, target, own = self.head, self._target, functools.partial(Call, self._program)
        streams, wanted = [f"stream.{tap}" for tap in head.taps], {}
        shapes: Shapes = dict.fromkeys(streams, (rows, target.model.width))
        shapes |= {"rows.0": (rows, ROW_FIELDS), "pages.0": (pages,), "features.0": (rows, head.model.width)}
        shapes |= dict.fromkeys(("outputs.0", "outputs.1", "draft.tokens", "draft.logprobs"), (outputs,))
        shapes |= {"draft.logits": (outputs, head.model.vocab_size), "draft.rows": (outputs, ROW_FIELDS)}
        shapes |= {"pages.1": (later_pages,), "temperature_top_p": (outputs, 2)}
        if "merge" in head.entry_points:
            calls = [own("merge", streams, ["features.0"])]
        else:
            calls = [Call(target.program, "hidden", streams, ["features.0"])]
        for i in range(max(rounds, 1)):
            batch, tokens, features = ["rows.0", "pages.0", "outputs.0"], f"proposed.{i}", f"features.{i + 1}"
            shapes |= {
                features: (outputs, head.model.width),
                f"top_k_seed.{i}": (outputs, 4),
                tokens: (outputs,),
            }
            if i:
                batch, decode_rows = ["draft.rows", "pages.1", "outputs.1"], outputs
                calls.append(Call(target.program, "feed", [f"rows.{i}", f"proposed.{i - 1}"], ["draft.rows"]))
                shapes[f"rows.{i}"] = shapes["draft.rows"]
            calls.append(
                own("draft", [*batch, "pool", f"features.{i}"], ["draft.logits", features], [decode_rows])
            )
            if rounds:
                drawn = "draft.tokens" if self.has_own_vocabulary else tokens
                settings = ["temperature_top_p", f"top_k_seed.{i}"]
                calls.append(own("sample", ["draft.logits", *settings], [drawn, "draft.logprobs"]))
                if self.has_own_vocabulary:
                    calls.append(own("target_ids", [drawn], [tokens]))
                wanted[tokens] = np.int32
        return Plan(calls, shapes, {"pool": cache.views[0]}, wanted)
