"""Runs calls of entry points on named tensors. Their results stay on the device, for later calls.

A phase is a list of such calls that is submitted as one: a forward pass, its sampling, or drafting.
"""

from __future__ import annotations

import collections
import itertools
import math
import os
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from ..bundle.manifest import LanguageModel
from .batch import MOST_DRAFT_TOKENS, ROUND_SLOTS
from .program import Program

Arrays = dict[str, NDArray[Any]]
Shapes = dict[str, tuple[int, ...]]
#: Waits for the results, polling every so many seconds. Call it before its phase is submitted again.
Collect = Callable[[float], Arrays]
#: What a padding row, output or setting holds, by the start of its name.
_PADDING = {"rows": (0, -1, 0, -1, 0), "edit_tokens": -1, "mask": -1, "sources": -1, "proposals": -1}
_ALIGNMENT = 256
_KEPT_RECORDINGS = 256
#: The shape of the device's list of tokens. No buffer is smaller, so that one never grows and loses them.
TOKEN_LIST = ((1 + MOST_DRAFT_TOKENS) * ROUND_SLOTS,)
_LEAST_BYTES = 4 * TOKEN_LIST[0]


class Cache:
    """Uninitialized pages on the device."""

    def __init__(self, program: Program, model: LanguageModel, pages: int, sizes: Sequence[int] = ()) -> None:
        """A stage gives the `sizes` of its tensors, in whole pages of the model."""
        self.pages = pages
        tensors = zip(sizes or itertools.repeat(pages), model.tensors, strict=False)
        self.views = [program.device.empty((size, elements), dtype) for size, (elements, dtype) in tensors]
        #: The shares of the stages before this one.
        self.earlier: list[Any] = []


class Call(NamedTuple):
    program: Program
    entry: str
    arguments: Sequence[str]
    results: Sequence[str]
    scalars: Sequence[int] = ()
    #: Whether the entry point takes each argument as a vector, whatever its shape.
    flat: bool = False
    #: To record only some layers: the integers that `record_layers` takes after those of `record`.
    layers: Sequence[int] = ()
    #: The segments of the parameters that move before it is recorded, each with its buffer, offset and size.
    places: Mapping[int, tuple[Any, int, int]] = {}


@dataclass
class Plan:
    """What a phase does for one set of shapes."""

    calls: list[Call]
    #: The padded shape of each tensor that is not `held`. An element has at most four bytes.
    shapes: Shapes
    #: Buffer views that belong to someone else, such as the cache.
    held: Mapping[str, Any] = field(default_factory=dict)
    #: The results that come back to the host, each with its type.
    wanted: dict[str, type] = field(default_factory=dict)
    #: The tensors that lie inside another, each with that one's name and its first element there.
    inside: dict[str, tuple[str, int]] = field(default_factory=dict)
    #: Whether the device has the inputs from the plan before. A copy would queue behind any larger one.
    has_inputs: bool = False


class CalledSteps:
    """Calls the entry points one by one. A VMFB without tuned kernels offers only that, and cannot draft."""

    polls = False

    def __init__(self, program: Program) -> None:
        self._program = program
        self._views: dict[str, Any] = {}

    def padded(self, count: int, down: bool = False) -> int:
        return count

    def padded_list(self, count: int) -> int:
        return count

    def submit(
        self, owner: object, key: tuple[Hashable, ...], make: Callable[[], Plan], given: Arrays
    ) -> Collect:
        """As `RecordedSteps.submit`, but it blocks."""
        plan, views = make(), self._views
        views |= {
            n: self._program.device.upload(a, "f32" if a.dtype.kind == "f" else "i32")
            for n, a in given.items()
        }
        for program, entry, arguments, results, scalars, *_ in plan.calls:
            operands = (plan.held[name] if name in plan.held else views[name] for name in arguments)
            views |= zip(results, program.run(entry, *operands, *scalars), strict=True)
        wanted = {
            name: self._program.device.download(views[name], kind) for name, kind in plan.wanted.items()
        }
        return lambda poll_seconds: wanted

    def fetch(self, name: str, rows: Sequence[int], width: int, kind: Any) -> NDArray[Any]:
        return self._program.device.download(self._views[name], kind)[list(rows)]

    def has_arrived(self, phase: Hashable) -> bool:
        return True

    def forget(self) -> None:
        pass


@dataclass(frozen=True, slots=True)
class _Recording:
    commands: Any
    #: Views of the staging buffer, which the commands copy from first and to last.
    host: Arrays
    wanted: Sequence[str]


class RecordedSteps:
    """Records a phase's commands once for each shape, and from then on only submits them.

    A phase is then one copy of its inputs, its kernels and copies of its results: on CUDA, one graph.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        # Making a graph takes milliseconds and spare rows cost a GPU little, so there shapes are rounded up.
        self._pads = program.device.driver.is_gpu
        self.polls = program.device.driver.runs_in_order and hasattr(os, "sched_yield")
        self._recordings: weakref.WeakKeyDictionary[object, collections.OrderedDict[Any, _Recording]]
        self._recordings = weakref.WeakKeyDictionary()
        self._buffers: dict[str, Any] = {}
        self._staging: dict[Hashable, tuple[Any, NDArray[np.uint8]]] = {}
        #: For each phase, what waits until the device is done with its staging buffer.
        self._latest: dict[Hashable, Collect] = {}
        #: For each phase, its latest submission's number and receipt.
        self._receipts: dict[Hashable, tuple[int, NDArray[np.int32]]] = {}
        #: The latest commands that fetched rows, and what they fetched.
        self._fetch: tuple[Any, Any] = (None, None)

    def padded(self, count: int, down: bool = False) -> int:
        """Rounds a count to four significant bits, so that under an eighth is padding."""
        step = 1 << max(0, count.bit_length() - 4) if self._pads else 1
        return (count if down else count + step - 1) // step * step

    def padded_list(self, count: int) -> int:
        return max(64, 1 << (count - 1).bit_length())

    def submit(
        self, owner: object, key: tuple[Hashable, ...], make: Callable[[], Plan], given: Arrays
    ) -> Collect:
        """Queues the plan for `key`, which starts with its phase. The recording lasts as long as `owner`."""
        return self.prepare(owner, key, make, given)({})

    def prepare(
        self, owner: object, key: tuple[Hashable, ...], make: Callable[[], Plan], given: Arrays
    ) -> Callable[[Arrays], Collect]:
        """Does all of `submit` but the queueing. The result does that, with the rows that have come since."""
        known = self._recordings.get(owner)
        if known is not None and key in known:
            known.move_to_end(key)
            recording = known[key]
        else:
            recording = self._record(key[0], make(), given)
            known = self._recordings.setdefault(owner, collections.OrderedDict())
            known[key] = recording
            if len(known) > _KEPT_RECORDINGS:
                known.popitem(last=False)
        if earlier := self._latest.pop(key[0], None):
            earlier(0)

        host = recording.host
        for name, array in given.items():
            staged = host[name]
            if name.startswith("in."):  # These rows come late.
                staged[len(array) :] = 0
            elif staged.shape == array.shape:
                staged[...] = array
            elif name.startswith("pages"):
                staged[: len(array)] = array
            else:
                staged[...] = _PADDING.get(name.partition(".")[0], 0)
                staged[tuple(map(slice, array.shape))] = array
        host["ticket"][0], host["receipt"][0] = 1, 0
        arrived = host["receipt"].item if self.polls else None

        def launch(late: Arrays) -> Collect:
            for name, array in late.items():
                host[name][: len(array)] = array
            device = self._program.device  # With `self` in it, `collect` would keep the memory until a GC.
            number = device.submit(recording.commands)

            def collect(poll_seconds: float) -> Arrays:
                device.wait(number, arrived, poll_seconds)
                return {name: host[name] for name in recording.wanted}

            self._receipts[key[0]], self._latest[key[0]] = (number, host["receipt"]), collect
            return collect

        return launch

    def has_arrived(self, phase: Hashable) -> bool:
        """Whether the latest results of that phase can be collected at once. Raises if the device failed."""
        number, receipt = self._receipts[phase]
        return bool(receipt.item()) or self._program.device.has_run(number)

    def fetch(self, name: str, rows: Sequence[int], width: int, kind: Any) -> NDArray[Any]:
        """Copies rows of a result. This is apart from its phase, so one recording serves any rows."""
        size = width * np.dtype(kind).itemsize
        staging, raw = self._staged("fetch", len(rows) * size)
        if self._fetch[0] != (key := (name, size, *rows)):
            self._fetch = key, self._record_fetch(self._buffers[name], staging, rows, size)
        self._program.device.wait(self._program.device.submit(self._fetch[1]))
        return raw[: len(rows) * size].view(kind).reshape(len(rows), width).copy()

    def _record_fetch(self, source: Any, staging: Any, rows: Sequence[int], size: int) -> Any:
        """Adjacent rows share a copy."""
        commands = self._program.call("tank.begin").get_as_object(0, rt.HalCommandBuffer)
        for i, (_, run) in enumerate(itertools.groupby(enumerate(rows), lambda pair: pair[1] - pair[0])):
            if i and i % 16 == 0:  # A CUDA graph in IREE takes only so many nodes between barriers.
                self._program.call("tank.barrier", commands)
            (place, row), *others = run
            commands.copy(source, staging, row * size, place * size, (1 + len(others)) * size)
        commands.end()
        return commands

    def forget(self) -> None:
        """Drops every recording, and with them their hold on buffers."""
        self._program.device.wait()
        self._recordings.clear()
        self._latest.clear()
        self._fetch = (None, None)

    def _record(self, phase: Hashable, plan: Plan, given: Arrays) -> _Recording:
        """The device copies a "ticket" to a "receipt" once it is done with the staging buffer."""
        shapes = plan.shapes | {name: tuple(view.shape) for name, view in plan.held.items()}
        shapes |= {"ticket": (1,), "receipt": (1,)}
        # The inputs share one buffer and one copy, but for those that belong inside another tensor.
        apart = [name for name in given if name in plan.inside]
        joint = [name for name in given if name not in plan.inside]
        kinds: dict[str, Any] = {"ticket": np.int32, **{name: given[name].dtype for name in joint}}
        kinds |= {"receipt": np.int32, **plan.wanted, **{name: given[name].dtype for name in apart}}
        size = {name: 4 * math.prod(shape) for name, shape in shapes.items()}
        *offsets, end = itertools.accumulate(
            (-(-size[n] // _ALIGNMENT) * _ALIGNMENT for n in kinds), initial=0
        )
        at, program = dict(zip(kinds, offsets, strict=True)), self._program
        sizes = [_integers(call, shapes) for call in plan.calls]
        needs = (
            call.program.call(f"{call.entry}.workspace", *integers).get_variant(0)
            for call, integers in zip(plan.calls, sizes, strict=True)
        )
        workspace, inputs = self._buffer("workspace", max(needs)), self._buffer("inputs", at["receipt"])
        staging, raw = self._staged(phase, end)
        own = (name for name in plan.shapes if name not in given and name not in plan.inside)
        places = {name: (self._buffer(name, size[name]), 0) for name in own}
        places |= {name: (places[outer][0], 4 * first) for name, (outer, first) in plan.inside.items()}
        places |= {name: (view.get_buffer(), 0) for name, view in plan.held.items()}
        places |= {name: (inputs, at[name]) for name in joint}

        commands = program.call("tank.begin").get_as_object(0, rt.HalCommandBuffer)

        def copy(*pieces: tuple[Any, ...]) -> None:
            for piece in pieces:
                commands.copy(*piece)
            if pieces:
                program.call("tank.barrier", commands)

        receipt = [(inputs, staging, at["ticket"], at["receipt"], 4)] if self.polls else []
        if not plan.has_inputs:
            own_copies = ((staging, places[name][0], at[name], places[name][1], size[name]) for name in apart)
            copy((staging, inputs, 0, 0, at["receipt"]), *own_copies)
        if receipt and not plan.wanted:
            commands.copy(*receipt.pop())
        for call, integers in zip(plan.calls, sizes, strict=True):
            bound = [each for tensor in (*call.arguments, *call.results) for each in places[tensor]]
            for segment, place in call.places.items():
                call.program.call("tank.place", segment, *place)
            function = f"{call.entry}.record_layers" if call.layers else f"{call.entry}.record"
            call.program.call(function, commands, workspace, *bound, *integers, *call.layers)
        copy(*((places[name][0], staging, places[name][1], at[name], size[name]) for name in plan.wanted))
        copy(*receipt)
        commands.end()
        host = {n: raw[at[n] :][: size[n]].view(kind).reshape(shapes[n]) for n, kind in kinds.items()}
        return _Recording(commands, host, tuple(plan.wanted))

    def _buffer(self, name: str, size: int) -> Any:
        """Returns a buffer that all recordings share. To grow it, they have to be forgotten."""
        if name not in self._buffers or self._buffers[name].byte_length() < size:
            if self._buffers.pop(name, None) is not None:
                self.forget()
            self._buffers[name] = self._program.device.allocate(max(size + size // 4, _LEAST_BYTES))
        return self._buffers[name]

    def _staged(self, phase: Hashable, size: int) -> tuple[Any, NDArray[np.uint8]]:
        if phase not in self._staging or len(self._staging[phase][1]) < size:
            if self._staging.pop(phase, None) is not None:
                self.forget()
            self._staging[phase] = self._program.device.allocate_staging(max(size + size // 4, _LEAST_BYTES))
        return self._staging[phase]


def _integers(call: Call, shapes: Shapes) -> list[int]:
    """What an entry point's `.record` takes after its buffers: the arguments' sizes, and the scalars."""
    if call.flat:
        return [*(math.prod(shapes[name]) for name in call.arguments), *call.scalars]
    return [*(size for name in call.arguments for size in shapes[name]), *call.scalars]


Steps = CalledSteps | RecordedSteps
