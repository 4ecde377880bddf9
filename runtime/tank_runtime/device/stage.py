"""Some consecutive layers of a model on one device, with their weights and their share of the cache."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..bundle import sizing
from ..bundle.file_names import VMFB
from ..bundle.manifest import ITEM_BYTES, Manifest
from ..bundle.paging import divide_pages
from ..bundle.sections import Carried, Sections
from ..errors import BundleError
from ..machine.driver import Driver
from ..placement.holding import holding
from .batch import FIRST_PAGE, TOKEN, Batch
from .hal import Device
from .host_experts import HostExperts, Places, place_weights
from .parameter_index import index_of
from .program import Program, check_hardware, read_sections
from .session import Session
from .steps import Arrays, Cache, Collect, Plan, RecordedSteps, Steps
from .weights import Weights, compiled_of

#: Starts a batch with what the stage before has handed on. Its result gives what the next stage needs.
Launch = Callable[[Arrays], Collect]


@dataclasses.dataclass(frozen=True)
class Assignment:
    """What one stage is to load."""

    #: The layer with which each stage of the model starts, and then the count of layers.
    bounds: tuple[int, ...]
    index: int
    host_experts: int = 0
    threads: int | None = None
    #: As a session's.
    withheld: int = 0

    @property
    def ranges(self) -> list[range]:
        return list(map(range, self.bounds, self.bounds[1:]))


class Stage(Session):
    """One that has all layers is a whole session. Another needs, and gives, the tensors that are carried."""

    _by_layer = True

    def __init__(
        self, folder: Path, manifest: Manifest, driver: Driver, own: Assignment, weights: Weights
    ) -> None:
        manifest = manifest.on(driver)
        compiled, whole = compiled_of(folder, manifest), manifest.model
        assert whole
        check_hardware(compiled, folder, driver=driver)
        vmfb, self.layers = folder / compiled.file(VMFB), own.ranges[own.index]
        kinds = itertools.product({False, whole.tower is not None}, (False, True))
        self._sections = {kind: read_sections(vmfb, *kind) for kind in kinds}
        sections = self._sections_for(False, False)
        held, device = (
            holding(sections, self.layers, own.host_experts),
            Device(driver, own.threads, False, own.index),
        )
        self._experts: HostExperts | None = None
        # No two states may be taken for one, or they would overwrite each other.
        model, shares = divide_pages(whole, own.ranges)
        known = [key for share in shares for key in share.operands]
        if sorted(known) != sorted((each.tensor, each.layer) for each in sections.states):
            raise BundleError(f"{folder} keeps its state in a way that cannot be divided by layer.")
        if driver.is_gpu:
            program = Program(vmfb, compiled, index_of({}), device)
            if pinned := place_weights(program, weights, held):
                self._experts = HostExperts(device, sections, held, pinned, whole.chosen_share)
        else:
            read = {name for segment in held.on_device.values() for name in segment.offsets}
            program = Program(vmfb, compiled, weights.index(read), device)
            device.guards += weights.guards
        program.weights = weights
        self._start(manifest, program)
        self.withheld = own.withheld
        self.model = model
        self._share, self._whole = shares[own.index], whole
        self._page_bytes, self.step_tokens = (
            self._share.page_bytes,
            sizing.step_size(driver.is_gpu, held.slots > 0),
        )
        self.host_experts, self.streams_experts = own.host_experts, held.slots > 0

    def new_cache(self, pages: int) -> Cache:
        """The entry points count a tensor in the model's whole pages, so each is rounded up to those."""
        tensors = zip(self._share.tensor_bytes, self._whole.tensors, strict=True)
        counts = [max(1, -(-pages * size // (n * ITEM_BYTES[dtype]))) for size, (n, dtype) in tensors]
        with self.lock:
            return Cache(self.program, self._whole, pages, counts)

    def prepare(
        self, batch: Batch, cache: Cache, streams: tuple[int, ...], steps: Steps | None = None
    ) -> Launch:
        """Gets a batch ready while its inputs are still being computed, as the device waits from then on.

        Only its tokens may change until the result is called, and no other batch may come in between.
        """
        steps, sections = (
            steps or self.steps,
            self._sections_for(bool(batch.pictures), self._is_adapted(batch)),
        )
        assert isinstance(steps, RecordedSteps)
        compiled, is_last = self._as_compiled(batch), self.layers.stop == sections.layers
        key, given = self._forward_inputs(compiled, streams)
        # The streams that only the last stage reads go round the others.
        read = _crossing(sections, self.layers.start, streams if is_last else ())
        handed_on = [each.name for each in _crossing(sections, self.layers.stop, streams) if not is_last]
        shapes = {f"in.{each.name}": (len(batch.rows), each.row_bytes // 4) for each in read}
        awaited: Arrays = {name: np.broadcast_to(np.int32(0), shape) for name, shape in shapes.items()}

        def part(layers: range, places: Places, streaming: bool = False) -> Callable[[Arrays], Collect]:
            inputs = awaited if layers.start == self.layers.start else {}
            plan = functools.partial(self._plan_layers, cache, key, layers, places, inputs)
            return steps.prepare(cache, ("forward", *key, layers, streaming), plan, given | inputs)

        with self.lock:
            ready = None if self._experts else part(self.layers, {})

        def launch(carried: Arrays) -> Collect:
            late = {f"in.{each.name}": carried[each.name] for each in read}
            compiled.rows[:, TOKEN] = batch.rows[:, TOKEN]
            with self.lock:
                if ready:
                    collect = ready(late | {"rows": compiled.rows})
                for each in self._experts.parts(self.layers, len(batch.rows)) if self._experts else ():
                    collect, late = part(*each)(late), {}

            def result(poll_seconds: float) -> Arrays:
                made, rows = collect(poll_seconds), len(batch.rows)
                return {
                    n: made[f"out.{n}"][:rows].copy() if f"out.{n}" in made else carried[n] for n in handed_on
                }

            return result

        return launch

    def _sections_for(self, pictures: bool, adapted: bool) -> Sections:
        if (sections := self._sections[pictures, adapted]) is None:
            raise BundleError(
                "This bundle lacks the entry points that run some of its layers. Build it again."
            )
        return sections

    def _forward(self, steps: Steps, batch: Batch, cache: Cache, streams: tuple[int, ...]) -> Collect:
        return self.prepare(batch, cache, streams, steps)({})

    def _as_compiled(self, batch: Batch) -> Batch:
        """The kernels step through a page list by the whole model's count of parts, which may be larger."""
        changes: dict[str, Any] = {}
        if (parts := len(self.model.part_windows)) != (compiled := len(self._whole.part_windows)):
            rows, pages = batch.rows.copy(), np.zeros((len(batch.pages) // parts, compiled), np.int32)
            rows[:, FIRST_PAGE] = rows[:, FIRST_PAGE] // parts * compiled
            pages[:, :parts] = batch.pages.reshape(-1, parts)
            changes |= {"rows": rows, "pages": pages.ravel()}
        if self.layers.stop < self.model.layers and len(batch.outputs) > 1:
            changes["outputs"] = batch.outputs[:1]
        return dataclasses.replace(batch, **changes) if changes else batch

    def _plan_layers(
        self, cache: Cache, key: tuple[Any, ...], layers: range, places: Places, incoming: Arrays
    ) -> Plan:
        rows, *_, features, adapted, streams = key
        plan, sections = self._plan_forward(cache, *key), self._sections_for(bool(features), adapted)
        call, plan.has_inputs = plan.calls.pop(), layers.start > self.layers.start
        extra = [each for each in sections.carried if not each.name.startswith("stream.")]
        # For each tensor that may be carried, this is the name of its buffer.
        homes = {f"stream.{i}": name for i, name in enumerate(call.results[1:])}
        for each in extra:
            homes[each.name], plan.shapes[each.name] = each.name, (rows, each.row_bytes // 4)
        leaves = layers.stop == self.layers.stop < sections.layers
        made = [
            each for each in _crossing(sections, layers.stop, streams) if leaves and each.made in self.layers
        ]
        plan.wanted |= {f"out.{each.name}": np.int32 for each in made}
        for each in sections.carried:
            for name in {f"in.{each.name}", f"out.{each.name}"} & {*incoming, *plan.wanted}:
                plan.shapes[name], plan.inside[name] = (rows, each.row_bytes // 4), (homes[each.name], 0)
        states = (self._share.operands.get((each.tensor, each.layer), 0) for each in sections.states)
        results, integers = (
            [*call.results, *(each.name for each in extra)],
            [layers.start, layers.stop, *states],
        )
        plan.calls.append(call._replace(results=results, layers=integers, places=places))
        return plan


def _crossing(sections: Sections, cut: int, streams: Sequence[int]) -> list[Carried]:
    """What later layers read of those before `cut`, and those of the `streams` that exist by then."""
    kept = {f"stream.{layer}" for layer in streams}
    return [
        each for each in sections.carried if each.made < cut and (cut <= each.last_read or each.name in kept)
    ]
