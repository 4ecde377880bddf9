"""Runs one step of a language model: the forward pass, then any constraints, sampling and scores."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from ..bundle.manifest import Pool
from .batch import MOST_SCORES
from .program import Program

Arrays = dict[str, NDArray[Any]]
#: Waits for a submitted step and gives its results. Call it before the next is submitted.
Collect = Callable[[], Arrays]
Shapes = dict[str, tuple[int, ...]]
_REAL = {"temperature_top_p", "edits", "logprobs", "scores"}
#: What a padding row, page, output or setting holds.
_PADDING = {"rows": (0, -1, 0, -1, 0), "edit_tokens": -1, "mask": -1}
_ALIGNMENT = 256
#: Steps of up to this many rows are short enough for the time to wake a thread to matter.
_POLLED_ROWS = 64
_KEPT_RECORDINGS = 128


class Cache:
    """The same number of uninitialized pages in each pool, on the device."""

    def __init__(self, program: Program, pools: Sequence[Pool], pages: int) -> None:
        self.pages = pages
        self.views = [program.empty((pages, pool.page_elements), pool.dtype) for pool in pools]


@dataclass(slots=True)
class Work:
    #: rows, pages and outputs; to sample, temperature_top_p and top_k_seed;
    #: to constrain, edit_tokens, edits and mask.
    arrays: Arrays
    decode_rows: int
    cache: Cache
    #: The adapters' buffer view, if a row uses one.
    adapters: Any
    #: The outputs whose logits come back.
    keep_logits: Sequence[int]
    #: Their scores come in place of the logits. Only recorded steps do this.
    scored: bool = False


def _dtype(name: str) -> Any:
    return np.float32 if name in _REAL else np.int32


class CalledSteps:
    """Calls the entry points one by one. This is all that a VMFB without tuned kernels offers."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def submit(self, work: Work) -> Collect:
        """These calls block, so all the work is left to the wait."""
        return functools.partial(self._run, work)

    def _run(self, work: Work) -> Arrays:
        program = self._program
        on = {name: program.upload(a, "f32" if name in _REAL else "i32") for name, a in work.arrays.items()}
        name, adapters = ("step", []) if work.adapters is None else ("step_lora", [work.adapters])
        (logits,) = program.run(
            name, on["rows"], on["pages"], on["outputs"], *work.cache.views, *adapters, work.decode_rows
        )
        results = {}
        if work.keep_logits:
            results["logits"] = program.download(logits, np.float32)[list(work.keep_logits)]
        if "mask" in on:
            (logits,) = program.run("constrain", logits, on["edit_tokens"], on["edits"], on["mask"])
        if "temperature_top_p" in on:
            tokens, logprobs = program.run("sample", logits, on["temperature_top_p"], on["top_k_seed"])
            results |= {
                "tokens": program.download(tokens, np.int32),
                "logprobs": program.download(logprobs, np.float32),
            }
        return results


@dataclass(frozen=True, slots=True)
class _Recording:
    commands: Any
    #: Views of the staging buffer, which the commands copy from first and to last.
    host: Arrays
    #: Where they leave the logits in the device buffer.
    logits_at: int


class RecordedSteps:
    """Records a step's commands once for each shape, and from then on only submits them.

    A step is then one copy of its inputs, its kernels and one copy of its results: on CUDA, one graph.
    """

    def __init__(self, program: Program, vocab_size: int) -> None:
        self._program, self._vocab_size = program, vocab_size
        # Making a graph takes milliseconds and spare rows cost a GPU little, so there shapes are rounded up.
        self._pads_rows = program.driver != "local-task"
        self._polls = program.driver == "cuda" and hasattr(os, "sched_yield")
        self._recordings: weakref.WeakKeyDictionary[Cache, collections.OrderedDict[Any, _Recording]]
        self._recordings = weakref.WeakKeyDictionary()
        self._buffers: dict[str, Any] = {}
        self._staged = np.empty(0, np.uint8)
        self._logits_staging: tuple[Any, NDArray[np.uint8]] = (None, self._staged)
        #: The latest commands that fetched logits, by their offset and rows.
        self._fetches: dict[tuple[int, ...], Any] = {}

    def submit(self, work: Work) -> Collect:
        arrays = work.arrays
        rows, outputs = len(arrays["rows"]), len(arrays["outputs"])
        padded_rows, padded_outputs = self._rounded(rows), self._rounded(outputs)
        decode_rows = (
            padded_rows if work.decode_rows == rows else min(self._rounded(work.decode_rows), padded_rows - 1)
        )
        pages = max(64, _power_of_two(len(arrays["pages"])))
        edits = max(64, _power_of_two(arrays["edit_tokens"].shape[1])) if "mask" in arrays else 0
        kind = (len(arrays), work.scored, id(work.adapters))
        key = (padded_rows, padded_outputs, decode_rows, pages, edits, kind)

        known = self._recordings.get(work.cache)
        if known is not None and key in known:
            known.move_to_end(key)
            recording = known[key]
        else:
            shapes = {name: (padded_outputs, *array.shape[1:]) for name, array in arrays.items()}
            shapes |= {"rows": (padded_rows, arrays["rows"].shape[1]), "pages": (pages,)}
            if edits:
                shapes |= {"edit_tokens": (padded_outputs, edits), "edits": (padded_outputs, edits, 2)}
            recording = self._record(work, shapes, decode_rows)
            known = self._recordings.setdefault(work.cache, collections.OrderedDict())
            known[key] = recording
            if len(known) > _KEPT_RECORDINGS:
                known.popitem(last=False)

        host = recording.host
        for name, array in arrays.items():
            staged = host[name]
            if staged.shape == array.shape:
                staged[...] = array
            elif name == "pages":
                staged[: len(array)] = array
            else:
                staged[...] = _PADDING.get(name, 0)
                staged[tuple(map(slice, array.shape))] = array
        arrived = None
        if self._polls and rows <= _POLLED_ROWS and "temperature_top_p" in arrays and not work.scored:
            # No token is negative and no log-probability is positive.
            host["tokens"][:], host["logprobs"][:] = -1, 1
            arrived = functools.partial(_have_arrived, host["tokens"], host["logprobs"])
        self._program.submit(recording.commands)
        return functools.partial(self._collect, work, recording, arrived)

    def _collect(self, work: Work, recording: _Recording, arrived: Callable[[], bool] | None) -> Arrays:
        self._program.wait(arrived)
        results, host, outputs = {}, recording.host, len(work.arrays["outputs"])
        if "temperature_top_p" in work.arrays:
            results = {
                "tokens": host["tokens"][:outputs].copy(),
                "logprobs": host["logprobs"][:outputs].copy(),
            }
        if work.scored:
            results |= {name: host[name].take(work.keep_logits, 0) for name in ("best", "scores")}
        elif work.keep_logits:
            results["logits"] = self._fetch_logits(recording.logits_at, work.keep_logits)
        return results

    def _fetch_logits(self, offset: int, rows: Sequence[int]) -> NDArray[np.float32]:
        """Apart from the step, so that one recording serves any choice of rows."""
        if (key := (offset, *rows)) not in self._fetches:
            self._fetches[key] = self._record_fetch(offset, rows)
        self._program.submit(self._fetches[key])
        self._program.wait()
        staged = self._logits_staging[1].view(np.float32)
        return staged[: len(rows) * self._vocab_size].reshape(len(rows), -1).copy()

    def _record_fetch(self, offset: int, rows: Sequence[int]) -> Any:
        """Adjacent rows share a copy."""
        program, size = self._program, 4 * self._vocab_size
        self._fetches.clear()
        if len(self._logits_staging[1]) < len(rows) * size:
            self._logits_staging = program.allocate_staging((len(rows) + len(rows) // 4) * size)
        device, staging = self._buffers["device"], self._logits_staging[0]
        commands = program.call("tank.begin").get_as_object(0, rt.HalCommandBuffer)
        for i, (_, run) in enumerate(itertools.groupby(enumerate(rows), lambda pair: pair[1] - pair[0])):
            if i and i % 16 == 0:  # A CUDA graph in IREE takes only so many nodes between barriers.
                program.call("tank.barrier", commands)
            (place, row), *others = run
            commands.copy(device, staging, offset + row * size, place * size, (1 + len(others)) * size)
        commands.end()
        return commands

    def forget(self) -> None:
        """Drops every recording, and with them their hold on buffers."""
        self._recordings.clear()
        self._fetches.clear()

    def _rounded(self, count: int) -> int:
        """Keeps four significant bits, so under an eighth is padding."""
        step = 1 << max(0, count.bit_length() - 4) if self._pads_rows else 1
        return -(-count // step) * step

    def _record(self, work: Work, inputs: Shapes, decode_rows: int) -> _Recording:
        (outputs,) = inputs["outputs"]
        logits = (outputs, self._vocab_size)
        shared = inputs | {"tokens": (outputs,), "logprobs": (outputs,)}
        if work.scored:
            shared |= {"best": (outputs, MOST_SCORES), "scores": (outputs, 1 + MOST_SCORES)}
        at, device_bytes = _lay_out(
            shared | {"logits": logits} | ({"constrained": logits} if "mask" in inputs else {})
        )
        held = {f"pool.{i}": view for i, view in enumerate(work.cache.views)}
        held |= {} if work.adapters is None else {"adapters": work.adapters}
        shapes = shared | {"logits": logits, "constrained": logits}
        shapes |= {name: tuple(view.shape) for name, view in held.items()}

        step = "step" if work.adapters is None else "step_lora"
        calls = [(step, ["rows", "pages", "outputs", *held], ["logits"], [decode_rows])]
        if "mask" in inputs:
            calls.append(("constrain", ["logits", "edit_tokens", "edits", "mask"], ["constrained"], []))
        if "temperature_top_p" in inputs:
            calls.append(
                ("sample", [calls[-1][2][0], "temperature_top_p", "top_k_seed"], ["tokens", "logprobs"], [])
            )
        if work.scored:
            calls.append(("score", ["logits", "tokens"], ["best", "scores"], []))
        sizes = [
            [size for name in names for size in shapes[name]] + scalars for _, names, _, scalars in calls
        ]
        program = self._program
        needs = [
            program.call(f"{call[0]}.workspace", *s).get_variant(0)
            for call, s in zip(calls, sizes, strict=True)
        ]
        workspace, device = self._buffer("workspace", max(needs)), self._buffer("device", device_bytes)
        staging = self._buffer("staging", at["logits"])
        places = {name: (device, offset) for name, offset in at.items()}
        places |= {name: (view.get_buffer(), 0) for name, view in held.items()}

        commands = program.call("tank.begin").get_as_object(0, rt.HalCommandBuffer)
        commands.copy(staging, device, 0, 0, at["tokens"])
        program.call("tank.barrier", commands)
        for (name, arguments, results, _), integers in zip(calls, sizes, strict=True):
            bound = [part for tensor in arguments + results for part in places[tensor]]
            program.call(f"{name}.record", commands, workspace, *bound, *integers)
        if "temperature_top_p" in inputs:
            commands.copy(device, staging, at["tokens"], at["tokens"], at["logits"] - at["tokens"])
        commands.end()

        host = {}
        for name, shape in shared.items():
            host[name] = self._staged[at[name] :][: 4 * math.prod(shape)].view(_dtype(name)).reshape(shape)
        return _Recording(commands, host, at["logits"])

    def _buffer(self, name: str, size: int) -> Any:
        """A buffer that all recordings share. Growing it frees the old one, and so forgets them."""
        if name not in self._buffers or self._buffers[name].byte_length() < size:
            self.forget()
            self._buffers.pop(name, None)
            size = max(size + size // 4, 1 << 20)
            if name == "staging":
                self._buffers[name], self._staged = self._program.allocate_staging(size)
            else:
                self._buffers[name] = self._program.allocate(size)
        return self._buffers[name]


def _have_arrived(tokens: NDArray[np.int32], logprobs: NDArray[np.float32]) -> bool:
    return bool(tokens.min() >= 0 and not (logprobs > 0).any())


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _lay_out(shapes: Shapes) -> tuple[dict[str, int], int]:
    """The byte offsets of four-byte tensors placed one after another, and their end."""
    offsets, end = {}, 0
    for name, shape in shapes.items():
        offsets[name] = end
        end += -(-4 * math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
    return offsets, end
