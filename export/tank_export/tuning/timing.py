"""Times each candidate as a CUDA graph, over more copies of its operands than the L2 cache holds."""

from __future__ import annotations

import contextlib
import itertools
import json
import multiprocessing
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sharktank_like import ops
from sharktank_like.formats import saturate
from sharktank_like.progress import progress
from tank_runtime.errors import CompileError

from ..disk import atomic
from ..kernels.gpu.backend import GpuBackend
from ..kernels.gpu.direct import DirectRecorder
from ..kernels.gpu.tiles import Tile, Tiles, read_table
from ..kernels.recorder import Kernel
from ..selftest.cases import Operands, random_groups
from ..targets import Target
from .candidates import Problem

COLD_BYTES = 160 << 20
#: Timings differ by about this much from run to run.
_LEAST_GAIN = 1.02


class Result(NamedTuple):
    key: str
    #: Microseconds with the tile that a build would have used, and with `tile`.
    before: float
    after: float
    tile: Tile


def operands_for(op: ops.Op, work: tuple[int, ...]) -> Operands:
    dims, extra = {"rows": work[0]}, dict[str, Any]()
    if isinstance(op, ops.Attention):
        sequences, cached, new = work
        each = -(-(cached + new) // op.cache.page_size)
        rows = [(0, cached + i, s * each, -1, cached + new) for s in range(sequences) for i in range(new)]
        dims = {"rows": len(rows), "pool": sequences * each + 1}
        extra = {
            "rows": torch.tensor(rows).int().cuda(),
            "pages": 1 + torch.randperm(sequences * each).int().cuda(),
        }
        extra |= {"layer": 0, "decode_rows": len(rows) if new == 1 else 0}
    if isinstance(op, ops.Linear) and op.format.group:
        scales = random_groups(op.format, 16, op.in_features)[1].cuda()
        for i in range(len(op.out_features)):
            shape = op.inputs()[f"weight{i}"].shape
            extra[f"weight{i}"] = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device="cuda")
            extra[f"scale{i}"] = scales.repeat(shape[0], 1)
    operands = {}
    for name, type_ in op.inputs().items():
        if name not in extra:
            values = torch.randn(type_.sizes(dims), device="cuda")
            values = values.abs() * 0.1 + 0.5 if "scale" in name else values
            operands[name] = (
                (values * 1000).long().to(torch.uint8)
                if type_.dtype == "u8"
                else saturate(values, type_.dtype)
            )
    return operands | extra


def build(target: Target, kernel: Kernel) -> None:
    """Fills Triton's cache. A tile that does not compile fails again when it is timed."""
    with contextlib.suppress(Exception):
        GpuBackend(target).compile_kernel(kernel)


def microseconds(backend: GpuBackend, op: ops.Op, copies: list[Operands]) -> float:
    recorders = [DirectRecorder(backend, op, operands) for operands in copies]
    recorders[0].run()
    graph, launches = torch.cuda.CUDAGraph(), recorders * max(1, 8 // len(recorders))
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for recorder in launches:
            recorder.run()
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(7)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * sorted(a.elapsed_time(b) for a, b in itertools.pairwise(events))[3] / len(launches)


def is_right(backend: GpuBackend, op: ops.Op, operands: Operands) -> bool:
    recorder = DirectRecorder(backend, op, operands)
    recorder.run()
    want = op(**operands)
    have, want = recorder.outputs["out"].float(), (want[0] if isinstance(want, tuple) else want).float()
    return bool((have - want).norm() < 0.06 * want.norm())  # A single row is not rounded to fp8.


def _best(problem: Problem, backend: GpuBackend, pool: ProcessPoolExecutor) -> Result:
    """A winner is checked against the op's reference first."""
    target, workloads = backend.target, []
    for work in problem.workloads:
        first = operands_for(problem.op, work)
        size = sum(value.nbytes for value in first.values() if torch.is_tensor(value))
        workloads.append(
            [first, *(operands_for(problem.op, work) for _ in range(min(31, COLD_BYTES // size)))]
        )

    def use(tile: Tile) -> GpuBackend:
        backend.tiles = Tiles(target, {problem.key: tile})
        return backend

    def time(tile: Tile) -> float:
        return sum(microseconds(use(tile), problem.op, copies) for copies in workloads)

    recorders = (
        DirectRecorder(use(tile), problem.op, w[0]) for tile in problem.candidates for w in workloads
    )
    list(
        pool.map(
            build, itertools.repeat(target), {kernel for each in recorders for kernel, _, _ in each.launches}
        )
    )
    present, *others = problem.candidates
    before, timed = time(present), []
    for tile in others:
        with contextlib.suppress(CompileError, RuntimeError):  # It does not fit this GPU.
            timed.append((time(tile), tile))
    for after, tile in sorted(timed, key=lambda entry: entry[0]):
        if after * _LEAST_GAIN < before and is_right(use(tile), problem.op, workloads[0][0]):
            return Result(problem.key, before, after, tile)
    return Result(problem.key, before, before, present)


def tune(problems: Iterable[Problem], target: Target, table: Path) -> Iterator[Result]:
    """Adds each tile that is faster to the file `table`, as soon as it is known."""
    backend, distinct = GpuBackend(target), {problem.key: problem for problem in problems}
    processes = ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))
    with processes, progress("Timing tiles", len(distinct), "kernel") as bar:
        for problem in distinct.values():
            result = _best(problem, backend, processes)
            if result.after < result.before:
                entries = sorted((read_table(table) | {result.key: result.tile}).items())
                with atomic.new_file(table) as file:
                    lines = (f" {json.dumps(key)}: {json.dumps(tile)}" for key, tile in entries)
                    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            bar.update()
            yield result
