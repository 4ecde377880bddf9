"""Counts the instructions and the modelled cycles of tank's Arm products, beside llama.cpp's. Times nothing.

    micromamba create -p TOOLS -c conda-forge qemu-execve-aarch64 llvm-tools    # then put TOOLS/bin on PATH
    python -m benchmarks.cpu.arm LLAMA_CPP_SOURCE [FORMAT ...]

Each kernel multiplies rows by a small matrix under qemu, which lists the instructions that ran. `llvm-mca`
then takes that list as one block, with every load a hit and every branch foreseen. Neither side's rounding of
the rows is counted. Figures are for 100 products of a weight and an input: tank's, and then llama.cpp's.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sharktank_like import ops
from sharktank_like.formats import WeightFormat
from tank_export.kernels.cpu.backend import CpuBackend, clang_command
from tank_export.lowering.hal import kernels_of
from tank_runtime.machine.cpu_levels import LEVELS, CpuLevel

CORES = ("neoverse-v2", "apple-m2")
#: More inputs would only lengthen the list of instructions.
ROWS, INPUTS = (1, 4, 64), 1024
#: For each type, the kernels that llama.cpp's repack.cpp picks with dot products alone, and with i8mm.
THEIRS = {
    "q4_0": ("q4_0_4x4_q8_0", "q4_0_4x8_q8_0"),
    "q8_0": ("q8_0_4x4_q8_0", "q8_0_4x8_q8_0"),
    "q4_k": ("q4_K_8x4_q8_K", "q4_K_8x8_q8_K"),
    "q5_k": ("q5_K_8x4_q8_K", "q5_K_8x8_q8_K"),
    "q6_k": ("q6_K_8x4_q8_K", "q6_K_8x8_q8_K"),
    "iq4_nl": ("iq4_nl_4x4_q8_0",) * 2,
    "mxfp4": ("mxfp4_4x4_q8_0",) * 2,
}
#: Each has the weights' format and the activations' type. llama.cpp repacks none of these.
OURS_ALONE = {
    "bf16": (WeightFormat("bf16"), "f32"),
    "bf16-bf16": (WeightFormat("bf16"), "bf16"),
    "fp8": (WeightFormat("fp8_fn", "row", activations="dynamic"), "f32"),
}
ZIG, PROGRAM = (sys.executable, "-m", "ziglang"), Path(__file__).with_name("arm_product.c")


class Product(NamedTuple):
    format: str
    level: CpuLevel
    rows: int

    @property
    def outputs(self) -> int:
        """A workgroup has 48. One or two tiles of them show the same in fewer instructions."""
        if self.format in THEIRS:
            return 16 if self.rows > 1 else 48
        return 12 if self.rows > 8 else 48


def run(*command: object, given: bytes | None = None) -> bytes:
    return subprocess.run(list(map(str, command)), input=given, stdout=subprocess.PIPE, check=True).stdout


def compile_theirs(source: Path, level: CpuLevel, folder: Path) -> Path:
    """With the optimization of llama.cpp's own build, and tuned for the same core as tank's kernels."""
    ggml, output = source / "ggml", folder / f"{level.name}.o"
    if not output.exists():
        run(
            *ZIG, "c++", "-target", "aarch64-linux-musl", "-O3", "-DNDEBUG", "-ffunction-sections", "-w",
            f"-mcpu=generic+v8_2a+fullfp16+{'+'.join(level.extensions)}",
            "-Xclang", "-tune-cpu", "-Xclang", "neoverse-v2", "-fno-stack-protector",
            *(f"-I{ggml / each}" for each in ("include", "src", "src/ggml-cpu")),
            "-c", ggml / "src/ggml-cpu/arch/arm/repack.cpp", "-o", output,
        )  # fmt: skip
    return output


def trace_ours(product: Product, folder: Path) -> list[str]:
    if product.format in THEIRS:
        form, dtype = dataclasses.replace(WeightFormat.in_groups(product.format), activations="int8"), "f32"
    else:
        form, dtype = OURS_ALONE[product.format]
    backend = CpuBackend(product.level)
    function = "product" if form.group else "many_rows" if product.rows > 8 else "few_rows"
    kernels = kernels_of([ops.Linear(INPUTS, (product.outputs,), form, dtype, "f32")], backend)
    kernel = next(each for each in kernels if each.source.endswith(function))
    (entry := folder / "entry.c").write_text(backend.entry_source("unused", kernel), encoding="utf-8")
    return trace(product, [f"-DOURS={function}", f'-DENTRY="{entry}"'], [], folder)


def trace_theirs(product: Product, source: Path, folder: Path) -> list[str]:
    kind, shape = "gemm" if product.rows > 1 else "gemv", THEIRS[product.format]["i8mm" in product.level.name]
    return trace(
        product, [f"-DTHEIRS=ggml_{kind}_{shape}"], [compile_theirs(source, product.level, folder)], folder
    )


def trace(product: Product, function: Sequence[str], objects: Sequence[Path], folder: Path) -> list[str]:
    """Builds and runs the program. Returns the instructions that ran, in their order."""
    program, code, log = folder / "program", folder / "program.o", folder / "log"
    sizes = (f"-DROWS={product.rows}", f"-DINPUTS={INPUTS}", f"-DOUTPUTS={product.outputs}")
    run(*clang_command(product.level), "-w", *sizes, *function, "-c", PROGRAM, "-o", code)
    run(*ZIG, "ld.lld", "--gc-sections", code, *objects, "-o", program)
    logging = ("-one-insn-per-tb", "-d", "exec,nochain", "-D", log)
    out = np.frombuffer(run("qemu-execve-aarch64", "-cpu", "max", *logging, program), np.float32)
    if len(out) != product.rows * product.outputs or not (np.isfinite(out) & (out != 0)).all():
        sys.exit(f"{function[0]} has not computed every output.")
    listing = run("llvm-objdump", "--disassemble", "--no-show-raw-insn", "--mattr=+all", program).decode()
    instructions = {
        # A jump's target does not matter, and `llvm-mca` would take a call for 100 cycles.
        int(address, 16): re.sub(r"^(bl|ret|svc)\b.*", "b .", re.sub(r"0x\w+ <.*", ".", text))
        for address, text in re.findall(r"^ *([0-9a-f]+):\s+(.*)", listing, re.MULTILINE)
    }
    ran = re.findall(r"^Trace .*?\[\w+/(\w+)/", log.read_text(), re.MULTILINE)
    return [instructions[int(address, 16)] for address in ran]


def costs(product: Product, instructions: Sequence[str]) -> list[float]:
    """Returns the instructions, and then the cycles on each core."""
    totals, block = [len(instructions)], "\n".join(instructions).encode()
    for core in CORES:
        views = ("--all-views=false", "--summary-view")
        report = run("llvm-mca", "-mtriple=aarch64", f"-mcpu={core}", "-iterations=1", *views, given=block)
        totals.append(int(re.findall(rb"Total Cycles: +(\d+)", report)[0]))
    return [100 * total / (product.rows * INPUTS * product.outputs) for total in totals]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("formats", nargs="*", default=[*THEIRS, *OURS_ALONE], metavar="FORMAT")
    parser.add_argument("--rows", type=int, nargs="+", choices=ROWS, default=ROWS)
    args = parser.parse_args()
    print(f"| format | target | rows | instructions | {' | '.join(CORES)} |\n{'|---' * (4 + len(CORES))}|")
    levels = LEVELS["arm64"], LEVELS["arm64-i8mm"]
    with tempfile.TemporaryDirectory() as temporary:
        for product in itertools.starmap(Product, itertools.product(args.formats, levels, args.rows)):
            sides = [trace_ours(product, Path(temporary))]
            if product.format in THEIRS:
                sides.append(trace_theirs(product, args.source, Path(temporary)))
            figures = zip(*(costs(product, side) for side in sides), strict=True)
            cells = " | ".join(" / ".join(f"{figure:.1f}" for figure in each) for each in figures)
            print(f"| {product.format} | {product.level.name} | {product.rows} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
