"""The Triton kernels with no GPU: run in Triton's interpreter, and compiled for each GPU."""

import ast
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import op_cases as cases
import tank_export
import tank_runtime
from sharktank_like import ops
from tank_export.kernels.gpu.backend import GpuBackend, argument_sizes
from tank_export.lowering.hal import kernels_of
from tank_export.targets import TARGETS
from tank_runtime import hardware
from tank_runtime.errors import DeviceError, OptionError

#: The matrix instruction that fp8 linears must use. sm_80 widens the codes.
INSTRUCTIONS = {
    "sm_80": r"mma\.sync\S*f32\.f16\.f16",
    "sm_89": r"mma\.sync\S*e4m3\.e4m3",
    "sm_90": r"wgmma\.mma_async\S*e4m3\.e4m3",
    "sm_120": r"mma\.sync\S*e4m3\.e4m3",
    "gfx942": r"v_mfma_f32_\w+_fp8_fp8",
    "gfx950": r"v_mfma\w*_f32_\w+(_f8f6f4|_fp8_fp8)",
}


def test_kernels_match_the_references_in_the_interpreter():
    checks = Path(__file__).with_name("gpu_kernel_checks.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", checks], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 90


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_each_target_gets_matrix_instructions_and_the_arguments_that_iree_passes(name):
    backend, fp8 = GpuBackend(TARGETS[name]), TARGETS[name].fp8[0]
    linears = cases.linear_ops(fp8)
    wanted = [(linears["fp8-pow2"], INSTRUCTIONS[name]), (cases.attention_ops(fp8)["32"], r"mma|v_mfma")]
    for op, instruction in [*wanted, (linears["fp6"], None)]:
        kernels = [k for k in kernels_of([op], backend) if instruction or k.source == "linear.matvec"]
        for kernel in kernels:
            compiled = backend.compile_kernel(kernel)
            code = compiled.asm.get("ptx") or compiled.asm["amdgcn"]
            # Bindings, then i32 constants, then Triton's unused scratch pointers.
            given, sizes = [8] * len(kernel.buffers) + [4] * len(kernel.scalars), argument_sizes(compiled)
            assert sizes[: len(given)] == given and set(sizes[len(given) :]) <= {8}
            assert len(kernel.buffers) <= 16 and compiled.metadata.shared <= TARGETS[name].shared_memory
            if kernel.source == "linear.matmul" and dict(kernel.constants)["BM"] < 64:
                assert re.search(r"mma|v_mfma", code)
            elif kernel.source in ("linear.matmul", "attention.decode", "attention.prefill"):
                assert re.search(instruction, code), kernel.source


def test_kernels_compile_on_several_threads_and_are_parsed_on_one(tmp_path, monkeypatch):
    inside, crowds, threads, parse = [], [], set(), ast.parse

    def slow_parse(*arguments, **options):
        inside.append(None)
        threads.add(threading.get_ident())
        time.sleep(0.02)
        crowds.append(len(inside))
        inside.pop()
        return parse(*arguments, **options)

    backend = GpuBackend(TARGETS["sm_90"])
    kernels = kernels_of([ops.TakeRows(width, "f32") for width in (8, 16, 24, 32)], backend)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr("tank_export.kernels.gpu.backend.cpu_count", lambda: 4)
    monkeypatch.setattr(ast, "parse", slow_parse)
    backend.build(kernels, tmp_path)
    assert len(threads) > 1 and max(crowds) == 1


@pytest.mark.parametrize("name", ["sm_90", "gfx942"])
def test_a_bundle_compiles_for_a_gpu_and_is_refused_without_it(toy, tmp_path, name):
    tank_export.build(str(toy.folder), tmp_path / "bundle", target=name, quant="fp8", dtype="bf16")
    vmfb = (tmp_path / "bundle/model.vmfb").read_bytes()
    assert vmfb.count(b"\x7fELF") > 20 and b"matvec" in vmfb
    if hardware.find_gpu() != name:
        with pytest.raises(DeviceError, match=name):
            tank_runtime.load(tmp_path / "bundle")


def test_a_target_that_cannot_read_the_codes_is_refused_and_the_bundle_stays_whole(toy_bundle, tmp_path):
    bundle = shutil.copytree(toy_bundle(quant="fp8"), tmp_path / "bundle")
    with pytest.raises(OptionError, match="fnuz"):
        tank_export.compile(bundle, target="gfx942")
    assert tank_runtime.load(bundle).logits([1, 2]).shape == (2, 320)
