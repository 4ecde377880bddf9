"""Times the decoding of GGUF's IQ1, IQ2 and IQ3 types in tank and in llama.cpp, on the same files.

    pip install llama-cpp-python    # compiles llama.cpp for this CPU
    python -m benchmarks.cpu.codebooks FOLDER [TYPE ...]

Every matrix of a file has the one type. Its blocks are seeded bytes, since llama.cpp takes hours to
quantize a model to these types. The model has four layers of Llama 3.1 8B. Rounds are interleaved.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import gguf
import numpy as np

import tank_export
from benchmarks.common.cpu_runners import LlamaCpp, Tank, peak_megabytes, rates
from sharktank_like.formats import ggml_codebooks
from tank_runtime.machine.hardware import cpu_count
from tank_runtime.verify.numbers import centred, overall, row_errors

HIDDEN, INNER, KV, VOCAB = 4096, 14336, 1024, 2048
_SHAPES = {
    "attn_q": (HIDDEN, HIDDEN), "attn_k": (KV, HIDDEN), "attn_v": (KV, HIDDEN),
    "attn_output": (HIDDEN, HIDDEN), "ffn_gate": (INNER, HIDDEN), "ffn_up": (INNER, HIDDEN),
    "ffn_down": (HIDDEN, INNER),
}  # fmt: skip
#: Both round activations to 8 bits, each in its own way.
TOLERANCE = 0.08


def seeded_blocks(kind: gguf.GGMLQuantizationType, count: int) -> np.ndarray:
    """Those of `count` blocks of random bytes whose weights are of a trained model's size."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(count, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        sizes = gguf.dequantize(blocks, kind).std(1)
    return blocks[(sizes > 0.004) & (sizes < 0.016)]


def write_file(path: Path, kind: gguf.GGMLQuantizationType, layers: int) -> None:
    writer, rng, blocks = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0), seeded_blocks(kind, 2**16)
    sizes = {"vocab_size": VOCAB, "context_length": 1024, "embedding_length": HIDDEN, "block_count": layers}
    sizes |= {"feed_forward_length": INNER, "attention.head_count": 32, "attention.head_count_kv": 8}
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    matrices = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in _SHAPES.items()}
    for name, (outputs, inputs) in (
        matrices | dict.fromkeys(("token_embd", "output"), (VOCAB, HIDDEN))
    ).items():
        writer.add_tensor(
            f"{name}.weight", rng.choice(blocks, outputs * inputs // 256).reshape(outputs, -1), raw_dtype=kind
        )
    for name in ("output", *(f"blk.{i}.{part}" for i in range(layers) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(HIDDEN, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="such as iq2_xxs (default: all)")
    parser.add_argument("--threads", type=int, default=cpu_count())
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    args, passed = parser.parse_args(), True
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.types or ggml_codebooks.BLOCKS:
        file, bundle = args.folder / f"{name}.gguf", args.folder / name
        if not bundle.exists():
            write_file(file, gguf.GGMLQuantizationType[name.upper()], args.layers)
            tank_export.build(file, bundle, target="cpu")
        tank, llama, tokens = (
            Tank(bundle, args.threads, 1024),
            LlamaCpp(file, args.threads, 1, 1024),
            [5, 900, 77],
        )
        if (
            not (
                error := overall(
                    row_errors(centred(tank.model.logits(tokens)), centred(llama.logits(tokens)))
                )
            )
            < TOLERANCE
        ):
            sys.exit(f"With {name} the logits differ by {error:.3f}.")
        llama.features()
        found = rates({"tank": tank, "llama.cpp": llama}, (1, 4, 4), args.rounds)
        ratios, size = (
            np.divide(*found.values()),
            (bundle / "params.irpa").stat().st_size / file.stat().st_size,
        )
        ours, theirs = map(np.median, found.values())
        peaks = [peak_megabytes(each, args.threads) for each in (bundle, file)]
        print(
            f"{name}: {ours:.1f} tokens/s, llama.cpp {theirs:.1f}, "
            f"ratio {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}); "
            f"{size:.2f} times the file; logits differ by {error:.3f}; "
            f"for {file.stat().st_size / 1e6:.0f} MB the process takes {peaks[0]:.0f}, "
            f"and llama.cpp's {peaks[1]:.0f}",
            flush=True,
        )
        passed &= np.median(ratios) >= 1 and size <= 1.3
    return not passed


if __name__ == "__main__":
    sys.exit(main())
