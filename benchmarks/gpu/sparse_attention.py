"""Checks and times one decode step of DeepSeek V3.2's attention layer on this GPU, at two contexts.

    python -m benchmarks.gpu.sparse_attention

The linears are in fp8 blocks, as published, and the cache is in bf16. Weights and cached vectors are seeded.
Each figure is the median of a CUDA graph of all the layer's kernels. The goal is that a step at 64k costs at
most 1.5 times one at 4k, both without the indexer's scan. The selection of the best keys is counted.
"""

from __future__ import annotations

import sys
from dataclasses import replace

import torch
import triton.testing

from sharktank_like import ops
from sharktank_like.formats import WeightFormat, scheme_format
from sharktank_like.layers import LatentAttention, Projection
from sharktank_like.sources.opening import open_source
from sharktank_like.tensors import DTYPES
from tank_export.kernels.gpu.backend import GpuBackend
from tank_export.kernels.gpu.direct import DirectRecorder
from tank_export.targets import find_target
from tank_export.tuning.timing import operands_for

NORM, CACHE = ops.Norm(1e-6, "bf16"), ops.KvCache("bf16", 1, 32)
SHORT, LONG, GOAL = 4096, 65536, 1.5


def layer_ops() -> tuple[list[ops.Linear], ops.Indexer, ops.LatentAttention]:
    config = open_source("deepseek-v3.2").config
    layer = next(config.network.each(LatentAttention))
    linears = []
    for each in layer.each(Projection):
        form = WeightFormat("bf16") if each.name in config.routers else scheme_format("fp8-block", "fp8_fn")
        norm, outputs = None if each.name.endswith("output") else NORM, (each.matrices[0].outputs,)
        linears.append(ops.Linear(each.inputs, outputs, form, "bf16", each.out_dtype or "bf16", norm))
    own = layer.indexer
    assert own
    indexer = ops.Indexer(
        own.heads, own.head_dim, layer.rope_dim, own.picked, own.longest, own.held_dim, "bf16", CACHE, 1e-6,
        ("bf16", "bf16"), own.interleaved,
    )  # fmt: skip
    attention = ops.LatentAttention(
        layer.heads, layer.latent_norm.size, layer.key_dim, layer.rope_dim, layer.value_dim, "bf16", CACHE,
        "bf16", layer.scale, NORM, picked=own.picked, index_dim=own.head_dim,
    )  # fmt: skip
    return linears, indexer, attention


def seeded(op: ops.Op, sequences: int, length: int, new: int = 1) -> dict:
    each = length // CACHE.page_size
    dims = {"rows": sequences * new, "pages": sequences * each, "pool": sequences * each + 1}
    given = {n: torch.randn(t.sizes(dims), device="cuda").to(DTYPES[t.dtype]) for n, t in op.inputs().items()}
    rows = [(0, at, s * each, -1, length) for s in range(sequences) for at in range(length - new, length)]
    given |= {"weight": given["weight"] * 0.04} if "weight" in given else {}
    given |= {
        "rows": torch.tensor(rows).int().cuda(),
        "pages": 1 + torch.randperm(dims["pages"]).int().cuda(),
    }
    return given | {"layer": 0, "decode_rows": sequences * (new == 1)}


def checked(backend: GpuBackend, op: ops.Op, given: dict) -> DirectRecorder:
    """Sums in another order may swap two keys whose scores are nearly equal, so a few picks may differ."""
    recorder = DirectRecorder(backend, op, given)
    recorder.run()
    ours = recorder.outputs["out"][-1]
    last = {name: given[name][-1:] for name, t in op.inputs().items() if t.shape[0] == ops.batching.ROWS}
    wanted = op(**given | last | {"cache": given["cache"].clone()})[0][0]
    if isinstance(op, ops.Indexer):
        error = 1 - torch.isin(wanted, ours).float().mean()
    else:
        error = (ours - wanted).float().norm() / wanted.float().norm()
    if not error < 0.02:
        sys.exit(f"{op.name} is off by {error:.3f}.")
    return recorder


def microseconds(*recorders: DirectRecorder) -> float:
    return 1e3 * triton.testing.do_bench_cudagraph(lambda: [r.run() for r in recorders], return_mode="median")


def main() -> int:
    backend, (linears, indexer, attention), passed = GpuBackend(find_target("auto")), layer_ops(), True
    for sequences, new in ((1, 1), (16, 1), (1, 2048)):
        products = [DirectRecorder(backend, op, operands_for(op, (sequences * new,))) for op in linears]
        times = {}
        for length in (SHORT, LONG):
            picking = checked(backend, indexer, seeded(indexer, sequences, length, new))
            given = seeded(attention, sequences, length, new) | {"picks": picking.outputs["out"]}
            attending = checked(backend, attention, given)
            dense = DirectRecorder(backend, replace(attention, picked=0), given)
            parts = {"whole": microseconds(*products, picking, attending), "indexer": microseconds(picking)}
            parts |= {"attention": microseconds(attending), "dense attention": microseconds(dense)}
            if new == 1:
                picking.launches = [each for each in picking.launches if each[0].source != "indexer.scan"]
                times[length] = parts["without the scan"] = microseconds(*products, picking, attending)
            shown = ", ".join(f"{name} {time:.0f}" for name, time in parts.items())
            print(f"{sequences} x {new} rows at {length}, in µs: {shown}", flush=True)
        if times:
            print(f"The ratio is {times[LONG] / times[SHORT]:.2f}, and the goal is {GOAL}.")
            passed &= times[LONG] <= GOAL * times[SHORT]
    return not passed


if __name__ == "__main__":
    sys.exit(main())
