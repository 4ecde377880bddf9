"""The time and the peak memory of `tank convert` on a generated checkpoint, beside a copy of the file.

    python -m benchmarks.building.convert [--gb 16] [--folder DIR] [--quant none,fp8] [--sparse]

The checkpoint has the width of Llama-3.1-8B, or with --sparse of Qwen3-30B-A3B, in bf16, and as many layers
as the size allows. It needs twice its size of free disk. Every run starts with the source out of the page
cache, and ends when its output is on the disk. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MOST_MEMORY, LEAST_SPEED = 4e9, 0.5
HIDDEN, INNER, VOCAB = 4096, 14336, 128256
LAYER_BYTES = 2 * HIDDEN * (2 * HIDDEN + 2 * 1024 + 3 * INNER)
SPARSE = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "head_dim": 128}
SPARSE |= {
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
#: Its layers each take about this much, and so do its two tables together.
SPARSE_LAYER_BYTES = 1.245e9
#: The most that a matrix may differ from its source, relative to its size.
ERRORS = {"none": 0.0, "fp8": 0.03, "fp8-pow2": 0.03, "fp8-weight": 0.03, "fp6": 0.06}


def generate(folder: Path, size: float, sparse: bool) -> None:
    import torch

    from sharktank_like.families import FAMILIES
    from sharktank_like.fields import Fields
    from sharktank_like.tensors import TensorType

    vocab = min(VOCAB, int(VOCAB * size / 16e9))
    settings = {"model_type": "llama", "vocab_size": vocab, "hidden_size": HIDDEN, "intermediate_size": INNER}
    settings |= {"num_hidden_layers": max(1, round((size - 4 * vocab * HIDDEN) / LAYER_BYTES))}
    settings |= {"num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
    settings |= {"max_position_embeddings": 8192}
    if sparse:
        settings |= SPARSE | {"num_hidden_layers": max(1, round(size / SPARSE_LAYER_BYTES) - 1)}
    (folder / "config.json").write_text(json.dumps(settings))
    family, header, end = FAMILIES[settings["model_type"]], {}, 0
    for name, shape in family.read_config(Fields(settings, "the benchmark")).tensor_shapes().items():
        count = SPARSE["num_experts"] if "_exps." in name else 1
        for expert in range(count):
            own = (shape[0] // count, *shape[1:])
            start, end = end, end + TensorType(own, "bf16").nbytes
            key = family.source_name(name).replace(".experts.", f".experts.{expert}.")
            header[key] = {"dtype": "BF16", "shape": own, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    # The period is odd, so that no two tensors are alike.
    noise = (0.02 * torch.randn(2**23 + 1, generator=torch.Generator().manual_seed(0))).bfloat16()
    data = noise.view(torch.uint8).numpy()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, len(data)):
            file.write(data[: end - start])


def check(folder: Path, output: Path, quant: str) -> None:
    """Compares the last matrices of the output with the source, as the safetensors library reads it."""
    from safetensors import safe_open

    from sharktank_like.quantize import dequantize
    from sharktank_like.sources.opening import open_source

    converted = dequantize(open_source(output), "f32")
    last = converted.config.layers - 1
    stack, expert = (
        ("_exps", f"experts.{SPARSE['num_experts'] - 1}.") if converted.config.stacks else ("", "")
    )
    pairs = {f"blk.{last}.ffn_down{stack}": f"model.layers.{last}.mlp.{expert}down_proj", "output": "lm_head"}
    with safe_open(folder / "model.safetensors", framework="pt") as file:
        for ours, theirs in pairs.items():
            values = converted.tensors[f"{ours}.weight"].load()[-256:].float()
            expected = file.get_slice(f"{theirs}.weight")[-256:].float()
            if not (values - expected).norm() <= ERRORS[quant] * expected.norm():
                raise SystemExit(f"--quant {quant} gave a wrong {ours}")


def apart(function, *arguments) -> None:
    """Linux counts a parent's peak memory towards its child's, so this process has to stay small."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(command: list, source: Path, output: Path) -> tuple[float, int]:
    """Seconds, and the peak of resident bytes."""
    flush(source)
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"{' '.join(map(str, command))} failed")
    flush(output)
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gb", type=float, default=16, help="the size of the checkpoint")
    parser.add_argument("--folder", help="where to work (default: the system's temporary folder)")
    parser.add_argument("--quant", default="none,fp8", help=f"any of {','.join(ERRORS)}")
    parser.add_argument("--suffix", default=".irpa", choices=(".irpa", ".safetensors"))
    parser.add_argument("--sparse", action="store_true", help="with experts, each saved apart")
    args = parser.parse_args()
    if unknown := set(args.quant.split(",")) - ERRORS.keys():
        parser.error(f"unknown scheme {min(unknown)}")

    missed = False
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        source, output = folder / "model.safetensors", folder / f"output{args.suffix}"
        apart(generate, folder, args.gb * 1e9, args.sparse)
        gigabytes = source.stat().st_size / 1e9
        copying, _ = measure(["cp", "--reflink=never", source, output], source, output)
        print(
            f"{'cp':12} {copying:7.1f} s {gigabytes / copying:6.2f} GB/s  of {gigabytes:.1f} GB", flush=True
        )
        for quant in args.quant.split(","):
            output.unlink()
            command = [
                sys.executable,
                "-m",
                "tank_runtime",
                "convert",
                folder,
                "-o",
                output,
                "--quant",
                quant,
            ]
            seconds, memory = measure(command, source, output)
            apart(check, folder, output, quant)
            late = quant == "none" and copying / seconds < LEAST_SPEED
            missed |= (failed := late or memory > MOST_MEMORY)
            figures = (
                f"{seconds:7.1f} s {gigabytes / seconds:6.2f} GB/s  {copying / seconds:.2f} of cp's speed"
            )
            print(f"{quant:12} {figures}, peak {memory / 1e9:.2f} GB{'  MISSED' * failed}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
