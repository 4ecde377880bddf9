"""How long a calibrated Q4_K_M takes for a preset's shape, projected from a few layers of seeded weights.

    python -m benchmarks.building.calibration [--preset llama-3.1-8b] [--layers 2]

It runs on torch's GPU if there is one. Reading the source and writing the file are not in the figure. The
exit status is 1 if compensation gains nothing, or if the projection is above ten minutes.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
import time

import gguf
import torch

from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.quantize.calibrate import Calibration
from sharktank_like.sources.opening import open_source
from sharktank_like.tensors import LazyTensor, TensorType
from sharktank_like.writers.gguf import GgufOutput
from sharktank_like.writers.gguf_mixes import ggml_type
from sharktank_like.writers.gguf_types import by_kind

LIMIT = 600
#: The two tables keep one in this many of their rows.
TABLE_SHARE = 8


def seeded(config) -> Checkpoint:
    tensors, device = {}, "cuda" if torch.cuda.is_available() else "cpu"
    for name, shape in config.tensor_shapes().items():
        noise = torch.randn(shape, device=device)
        values = (noise * shape[1] ** -0.5 if len(shape) == 2 else noise.exp()).bfloat16().cpu()
        tensors[name] = LazyTensor(TensorType.of(values), values.detach)
    return Checkpoint(config, tensors, dtype="bf16")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", default="llama-3.1-8b")
    for name, default in (("layers", 2), ("samples", 128), ("length", 2048)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    whole = open_source(args.preset).config
    config = dataclasses.replace(
        whole, layers=args.layers, vocab_size=whole.vocab_size // TABLE_SHARE, eos_token_ids=()
    )
    checkpoint = seeded(config)
    tensors = GgufOutput(checkpoint, lambda writer: None).tensors
    calibration = Calibration(
        checkpoint, torch.randint(config.vocab_size, (args.samples, args.length)).tolist(), True
    )
    layers, tables, gains = [0.0] * args.layers, 0.0, True
    for name, kind in by_kind(tensors, "q4_k_m").items():
        start = time.perf_counter()
        encoded = tensors.encode(name, kind, calibration)
        seconds = time.perf_counter() - start
        print(f"{name:28} {kind:5} {seconds:6.2f} s", flush=True)
        if name.startswith("blk."):
            layers[int(name.split(".")[1])] += seconds
        else:
            tables += seconds
        if name == "blk.0.attn_output.weight":
            moments, exact = (
                calibration.moments("blk.0.attn_output"),
                tensors.values[name].load()[:256].float(),
            )
            plain = tensors.encode(name, kind, Calibration(checkpoint, [[0]], moments=False))
            errors = [
                torch.from_numpy(gguf.dequantize(each[:256], ggml_type(kind))) - exact
                for each in (encoded, plain)
            ]
            ours, theirs = (moments.output_energy(error.to(moments.products.device)) for error in errors)
            print(f"Its squared output error is {ours / theirs:.2f} of that of plain rounding.", flush=True)
            gains = ours < theirs
    # The first layer also warms the device up.
    total = layers[0] + (whole.layers - 1) * layers[-1] + TABLE_SHARE * tables
    print(f"{whole.layers} layers, {args.samples} x {args.length} tokens: {total:.0f} s (limit {LIMIT})")
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB at most")
    return int(total > LIMIT or not gains)


if __name__ == "__main__":
    sys.exit(main())
