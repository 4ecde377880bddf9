"""Times tile sizes on this GPU, and writes the best to the target's table.

    python benchmarks/tune.py llama-3.1-8b --quant fp8 fp6 --output TABLE

The tables are export/tank_export/kernels/gpu/tiles/TARGET.json.

Each candidate runs as a CUDA graph over more copies of its operands than the L2 cache holds. A winner is
checked against the op's reference first. Entries for other shapes stay. This needs no IREE.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import json
import multiprocessing
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from sharktank_like import ops
from sharktank_like.eager import fresh_step
from sharktank_like.formats import saturate
from sharktank_like.model import Transformer
from sharktank_like.tensors import DTYPES
from tank_export.kernels.gpu.backend import GpuBackend
from tank_export.kernels.gpu.direct import DirectRecorder
from tank_export.kernels.gpu.tiles import (
    ROW_LIMITS,
    Tile,
    Tiles,
    attention_key,
    has_ladder,
    linear_key,
    operand_dtype,
    widens,
)
from tank_export.kernels.recorder import Kernel
from tank_export.plan import make_plan
from tank_export.selftest.cases import random_groups
from tank_export.targets import Target, find_target

COLD_BYTES = 160 << 20
PREFILL_ROWS = 2048
#: Sequences, the tokens cached for each, and their new rows. A kernel's time is summed over its workloads.
ATTENTION_WORK = {
    "decode": [(1, 1024, 1)],
    "batch": [(64, 1024, 1), (1, 32768, 1)],
    "prefill": [(1, 0, PREFILL_ROWS)],
}


@dataclasses.dataclass
class Problem:
    key: str
    op: ops.Op
    workloads: list[tuple[int, ...]]
    candidates: list[Tile]


def grid(**axes: list[int]) -> list[Tile]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def grouped_candidates(op: ops.Linear, limit: int | None) -> list[Tile]:
    if limit == 1:
        tiles = grid(BN=[8, 16, 32, 64], BK=[512, 1024, 2048, 4096], WARPS=[4, 8, 16], UNROLL=[1, 2, 4])
        return [
            tile
            for tile in tiles
            if tile["BN"] * tile["BK"] // (1024 * tile["WARPS"]) in (4, 8)  # The rows that a thread has.
            and op.in_features % (tile["BK"] * tile["UNROLL"]) == 0
            and tile["BN"] >= (16 if op.gate else 8)
        ]
    splits = [1, 2] if sum(op.out_features) > 8192 else [1, 2, 4] if limit == 256 else [2, 4, 8]
    heights, depths = ([128, 256], [64]) if limit == 256 else ([limit], [128, 256])
    tiles = grid(BM=heights, BN=[64, 128], BK=depths, STAGES=[3, 5], SPLITS=splits)
    return [tile | {"WARPS": tile["BN"] // 16} for tile in tiles]


def linear_candidates(op: ops.Linear, target: Target, limit: int | None) -> list[Tile]:
    stored, total = op.format.stored, sum(op.out_features)
    if op.format.group:
        return grouped_candidates(op, limit)
    if limit == 1:
        tiles = grid(BN=[2, 4, 8, 16], WARPS=[2, 4, 8], UNROLL=[1, 2, 4])
        tiles = [tile | {"BK": 8 * tile["WARPS"] * target.wave_size} for tile in tiles]
        span = op.in_features // op.format.stored.parts
        return [tile for tile in tiles if tile["BK"] * tile["UNROLL"] <= span]
    scale = stored.parts if stored.parts > 1 else DTYPES[operand_dtype(op, target)].itemsize
    if limit is None:
        shapes = [(128, 128, 4), (128, 128, 8), (128, 256, 8), (256, 128, 8)]
        rest = grid(BK=[128 // scale], STAGES=[3, 4], SPLITS=[1])
    else:
        shapes = {
            16: [(16, 32, 2), (16, 64, 4), (64, 32, 4), (64, 64, 4)],
            64: [(64, 32, 4), (64, 64, 4), (64, 128, 4)],
            256: [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 128, 8), (256, 128, 8)],
        }[limit]
        depths = [{"BK": 128 // scale, "STAGES": 4 if limit == 256 else 6}, {"BK": 256 // scale, "STAGES": 4}]
        rest = [depth | {"SPLITS": s} for depth in depths for s in ([1, 2, 4] if total <= 8192 else [1])]
    return [{"BM": m, "BN": n, "WARPS": warps} | more for m, n, warps in shapes for more in rest]


def problems(preset: str, target: Target, options: dict[str, str]) -> Iterator[Problem]:
    plan, seen = make_plan(preset, {"target": target.name, **options}, compiled=True), []
    types = {name: tensor.type for name, tensor in plan.checkpoint.tensors.items()}
    model = Transformer(
        plan.checkpoint,
        plan.numerics,
        lambda name: torch.empty(types[name].shape, dtype=DTYPES[types[name].dtype], device="meta"),
        lambda site, op, operands, result: seen.append(op),
    )
    step = fresh_step(model, [0, 0], "meta")
    model.forward(step)
    for op in seen:
        if isinstance(op, ops.Linear):
            bounded = op is seen[-1] or widens(op)
            for limit in ROW_LIMITS[: 1 if has_ladder(op, target) else -1 if bounded else None]:
                candidates = linear_candidates(op, target, limit)
                yield Problem(linear_key(op, target, limit), op, [(limit or PREFILL_ROWS,)], candidates)
        elif isinstance(op, ops.Attention):
            op = dataclasses.replace(op, layers=1)
            splits = grid(BN=[32, 64, 128], WARPS=[2, 4, 8], STAGES=[1, 3], PROGRAMS=[128, 256, 512])
            yield Problem(attention_key(op, "decode"), op, ATTENTION_WORK["decode"], splits)
            splits = grid(BN=[32, 64, 128], WARPS=[1, 2, 4], STAGES=[2, 3, 5], PROGRAMS=[512, 1024])
            yield Problem(attention_key(op, "batch"), op, ATTENTION_WORK["batch"], splits)
            flash = [
                t
                for t in grid(BM=[64, 128], BN=[32, 64, 128], WARPS=[4, 8], STAGES=[2, 3, 5])
                if t["BM"] >= 16 * t["WARPS"]
            ]
            yield Problem(attention_key(op, "prefill"), op, ATTENTION_WORK["prefill"], flash)


def operands_for(op: ops.Op, work: tuple[int, ...]) -> dict:
    dims, extra = {"rows": work[0]}, {}
    if isinstance(op, ops.Attention):
        sequences, cached, new = work
        each = -(-(cached + new) // op.page_size)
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


def microseconds(backend: GpuBackend, op: ops.Op, copies: list[dict]) -> float:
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


def is_right(backend: GpuBackend, op: ops.Op, operands: dict) -> bool:
    recorder = DirectRecorder(backend, op, operands)
    recorder.run()
    want = op(**operands)
    have, want = recorder.outputs["out"].float(), (want[0] if isinstance(want, tuple) else want).float()
    return bool((have - want).norm() < 0.06 * want.norm())  # A single row is not rounded to fp8.


def tune(problem: Problem, backend: GpuBackend, pool: ProcessPoolExecutor) -> Tile:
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

    recorders = (
        DirectRecorder(use(tile), problem.op, w[0]) for tile in problem.candidates for w in workloads
    )
    kernels = {kernel for recorder in recorders for kernel, _, _ in recorder.launches}
    list(pool.map(build, itertools.repeat(target), kernels))
    timed = []
    for tile in problem.candidates:
        try:
            timed.append(([microseconds(use(tile), problem.op, copies) for copies in workloads], tile))
        except Exception as error:
            print(f"  {tile} does not run: {str(error).strip().splitlines()[-1][:100]}")
    timed.sort(key=lambda entry: sum(entry[0]))
    print(problem.key)
    for times, tile in timed[:3]:
        print(f"  {' + '.join(f'{time:.1f}' for time in times)} µs  {tile}", flush=True)
    return next(tile for _, tile in timed if is_right(use(tile), problem.op, workloads[0][0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("preset")
    parser.add_argument("--quant", nargs="+", default=["fp8"])
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--only", default="", help="a pattern for the keys to tune")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    backend = GpuBackend(find_target("auto"))
    table = json.loads(args.output.read_text()) if args.output.exists() else {}
    variants = [{"quant": quant, **cache} for quant in args.quant for cache in ({}, {"kv_dtype": "fp8"})]
    variants = [each | ({"group_size": args.group_size} if args.group_size else {}) for each in variants]
    found = {p.key: p for options in variants for p in problems(args.preset, backend.target, options)}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for key in (key for key in found if re.search(args.only, key)):
            table[key] = tune(found[key], backend, pool)
            lines = (f" {json.dumps(name)}: {json.dumps(tile)}" for name, tile in sorted(table.items()))
            args.output.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
