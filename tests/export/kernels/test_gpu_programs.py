"""Whole GPU programs through IREE's own HIP and CUDA drivers, on the stand-in of `gpu_stand_in`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import tank_export
import tank_runtime
from support.gpu_stand_in import stand_in
from support.modules import Call
from support.toys import write_toy
from tank_runtime.bundle.folder import read_manifest

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="The stand-in needs a C compiler.")
#: The interpreter takes milliseconds for each workgroup.
SMALL = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
PROMPT, OPTIONS = (
    "The quick brown fox jumps over",
    {"quant": "fp8", "dtype": "bf16", "page_size": 4, "max_seq_len": 23},
)


@pytest.fixture(scope="module")
def gpu():
    with stand_in() as made:
        yield made


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    # A GPU keeps a single row wide where the CPU rounds it. With this seed no greedy choice is a near tie.
    write_toy(folder, seed=11, **SMALL)
    return folder


@pytest.fixture(scope="module")
def built(gpu, source, tmp_path_factory):
    """The bundle that `--target auto` gives on a machine with a GPU of that name."""
    folder = tmp_path_factory.mktemp("bundles")

    def build(target):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
        if not (folder / target).exists():
            succeeded(gpu, gpu.tank(target, ["build", source, "-o", folder / target, *flags]))
        return folder / target

    return build


def succeeded(gpu, results):
    for result in results:
        assert result.status == 0, result.out + result.err + gpu.take("refusals")
    return [json.loads(result.out) if result.out.startswith("{") else result.out for result in results]


def python(gpu, gpus, code, **environment):
    command = [
        sys.executable,
        "-c",
        f"import tank_runtime; from tank_runtime.machine import drivers, hip\n{code}",
    ]
    done = subprocess.run(command, env=gpu.environment(gpus, **environment), capture_output=True, text=True)
    return done.stdout.strip() or done.stderr + gpu.take("refusals")


@pytest.mark.parametrize(("target", "fp8_format"), [("gfx942", "fnuz"), ("sm_89", "fn")])
def test_a_bundle_generates_what_the_cpu_does(gpu, source, built, tmp_path, target, fp8_format):
    on_cpu = tank_export.build(source, tmp_path / "cpu", target="cpu", fp8_format=fp8_format, **OPTIONS)
    (expected,) = tank_runtime.load(on_cpu).generate([PROMPT], 3, ignore_eos=True)
    assert read_manifest(built(target)).compiled.target == target and len(set(expected.token_ids)) > 1
    generate = ["generate", built(target), "--prompt", PROMPT, "--max-tokens", 3, "--ignore-eos", "--json"]
    gpu.take("launches")
    (reply,) = succeeded(gpu, gpu.tank(target, generate))
    assert reply["token_ids"] == list(expected.token_ids)
    assert {"linear.matmul", "linear.matvec", "attention.decode"} <= set(gpu.take("launches").split())


@pytest.mark.parametrize("kernel", ["linear.matvec", "linear.matmul", "attention.prefill"])
def test_a_bundle_checks_itself_on_a_gpu_that_is_new_to_it(gpu, built, tmp_path, kernel):
    generate = ["generate", built("gfx942"), "--prompt", "The", "--max-tokens", 1]
    broken = gpu.folder / f"broken {kernel}"
    broken.touch()
    try:
        (result,) = gpu.tank("gfx942", generate, TANK_CACHE=tmp_path)
    finally:
        broken.unlink()
    assert result.status == 2 and "wrong results on this GPU (Stand-in" in result.err and not result.out
    assert not (tmp_path / "checked").exists()


def test_a_bundle_that_has_passed_is_not_checked_again(gpu, built, tmp_path):
    generate, launches = ["generate", built("gfx942"), "--prompt", "The", "--max-tokens", 1], []
    for _ in range(2):
        gpu.take("launches")
        succeeded(gpu, gpu.tank("gfx942", generate, TANK_CACHE=tmp_path))
        launches.append(gpu.take("launches").split().count("rows.rope_table"))
    assert launches[0] > 5 and launches[1] == 1


def test_weights_in_groups_pass_verify_on_amd(gpu, tmp_path):
    write_toy(tmp_path, **SMALL | {"intermediate_size": 64, "num_hidden_layers": 1}, dtype=torch.bfloat16)
    build = ["build", tmp_path, "-o", tmp_path / "out", "--quant=int4", "--head-quant=int8", "--page-size=4"]
    verify = ["verify", tmp_path / "out", "--prompt-tokens", 5, "--decode-tokens", 1, "--json"]
    gpu.take("launches")
    assert succeeded(gpu, gpu.tank("gfx942", build, verify))[1]["passed"]
    assert {"grouped.embedding", "linear.matvec", "linear.matmul"} <= set(gpu.take("launches").split())


def test_an_amd_bundle_passes_verify(gpu, built):
    # 17 rows are padded to 18.
    verify = ["verify", built("gfx942"), "--prompt-tokens", 17, "--decode-tokens", 1, "--json"]
    (report,) = succeeded(gpu, gpu.tank("gfx942", verify))
    assert report["passed"] and report["target"] == "gfx942" and len(report["ops"]) == 12


def test_irees_own_kernels_gather_from_slices_on_cuda(gpu, tmp_path):
    """IREE reads the wrong rows if it fuses the two. The guards of the indices must compile too."""

    def gathers(x):
        part, columns, rows = x[:, :128], torch.arange(128) * 7 % 128, torch.arange(x.shape[0]).flip(0)
        return (
            F.embedding(rows, part),
            part[:, columns],
            part.gather(1, columns.expand_as(part)),
            part.flip(1),
            F.interpolate(x.view(-1, 1, 2, 96)[..., :64], scale_factor=2),
        )

    shapes = ({0: torch.export.Dim("rows", max=9)},)
    tank_export.build_module(Call(gathers), (torch.randn(5, 192),), tmp_path, shapes, target="sm_89")
    succeeded(gpu, gpu.tank("sm_89", ["verify", tmp_path]))


def test_a_kernel_that_declares_no_lds_is_caught(gpu):
    check = ["doctor", "--kernels", "--only", "linear fp8-pow2, 3 rows", "--json"]
    (report,) = succeeded(gpu, gpu.tank("gfx942", check))
    assert [each["passed"] for each in report["kernels"]] == [True]
    (result,) = gpu.tank("gfx942", check, STAND_IN_WITHOUT_LDS=1)
    assert result.status == 1 and "3 rows failed" in result.out
    assert "bytes of shared memory (LDS), and has 0" in gpu.take("refusals")


def test_rdna_3_widens_fp8_in_a_recorded_check(gpu, tmp_path):
    file = tmp_path / "kernels.reference"
    record = ["doctor", "--kernels", "--target", "gfx1100", "--only", "linear fp8, 3 rows", "--record", file]
    check = ["doctor", "--kernels", "--reference", file]
    assert "1 of 1 pass" in succeeded(gpu, gpu.tank("gfx1036+,gfx1100", record, check))[1]
    assert "linear.sum_splits" in gpu.take("launches")
    (result,) = gpu.tank("gfx942", check)
    assert result.status == 2 and "compiled for gfx1100, and this GPU is gfx942" in result.err


@pytest.mark.parametrize(
    ("gpus", "environment", "chosen"),
    [
        ("gfx942", {"IREE_HIP_DYLIB_PATH": "/no/rocm"}, "None None"),
        ("gfx1036+", {}, "None gfx1036"),
        ("gfx942+", {}, "gfx942 gfx942"),
        ("gfx1036+,gfx1100,gfx90a", {}, "gfx1100 gfx1100"),
        ("gfx1100,gfx90a", {"HIP_VISIBLE_DEVICES": "1"}, "gfx90a gfx90a"),
        ("gfx1100,gfx90a", {"ROCR_VISIBLE_DEVICES": "1,0"}, "gfx90a gfx90a"),
        ("gfx1100", {"HIP_VISIBLE_DEVICES": "-1"}, "None None"),
    ],
)
def test_the_amd_gpu_that_auto_picks_and_the_one_that_bundles_run_on(gpu, gpus, environment, chosen):
    assert python(gpu, gpus, "print(drivers.find_gpu(), hip.Hip().present_target())", **environment) == chosen


def test_free_memory_on_amd_leaves_out_the_weights(gpu, built):
    bundle = built("gfx942")
    code = f"""
from pathlib import Path
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.device import weights
folder = Path({str(bundle)!r})
before, program = hip.Hip().free_bytes(), weights.load_program(folder, read_manifest(folder))
print(before - hip.Hip().free_bytes())"""
    assert int(python(gpu, "gfx942", code)) >= read_manifest(bundle).weight_bytes


def test_a_driver_that_is_too_old_is_named_with_both_versions(gpu, built):
    said = python(gpu, "sm_89", f"tank_runtime.load({str(built('sm_89'))!r})", STAND_IN_CUDA=12020)
    assert "DeviceError" in said and "CUDA 12.4 or later, and this one is for CUDA 12.2" in said


@pytest.mark.skipif("TANK_TINYGRAD" not in os.environ, reason="Set TANK_TINYGRAD to a checkout of tinygrad.")
@pytest.mark.parametrize("only", ["add-norm", "join", "linear fp8, 1 rows", "linear fp8, 3 rows"])
def test_real_machine_code_in_an_emulator(only):
    with stand_in(emulated=True) as gpu:
        # The emulator has no buffer instructions.
        command = ["doctor", "--kernels", "--only", only, "--json"]
        (report,) = succeeded(gpu, gpu.tank("gfx1100", command, AMDGCN_USE_BUFFER_OPS=0))
        assert report["kernels"]
