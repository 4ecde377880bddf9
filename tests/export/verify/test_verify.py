"""`tank verify` on healthy bundles and on planted faults, and the compiler's reproducer."""

import dataclasses
import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from sharktank_like import ops
from sharktank_like.sources import parameter_file
from sharktank_like.sources.opening import open_source
from sharktank_like.tensors import DTYPES
from support.parameter_files import multiply
from tank_export import compiler
from tank_export.kernels import backend_for
from tank_export.lowering.graph import Call, read_entry_points
from tank_export.targets import find_target
from tank_export.verify import recording
from tank_runtime.bundle.folder import read_manifest, write_manifest
from tank_runtime.cli import main
from tank_runtime.device.hal import NUMPY_TYPES
from tank_runtime.errors import CompileError
from tank_runtime.verify import checking

STATIC = {"quant": "fp8-static", "kv_dtype": "fp8", "dtype": "bf16", "batch_sizes": (1,)}


@pytest.fixture(scope="module", autouse=True)
def compile_each_probe_program_once():
    known, compile_probes = {}, recording.compile_probes

    def remembered(step, sites, target):
        key = tuple(call.op for call in step.calls)
        if key not in known:
            known[key] = compile_probes(step, sites, target)
        return known[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recording, "compile_probes", remembered)
        yield


@pytest.fixture
def verify(tank):
    return functools.partial(tank, "verify")


@pytest.fixture
def bundle(toy_bundle, tmp_path):
    return shutil.copytree(toy_bundle(quant="fp8"), tmp_path / "bundle")


@pytest.fixture(scope="module")
def recorded(toy_bundle, tmp_path_factory):
    path = tmp_path_factory.mktemp("reference") / "toy.reference"
    assert main(["verify", str(toy_bundle(quant="fp8")), "--record", str(path)]) == 0
    return path


def messages(report):
    return "\n".join(fault["message"] for fault in report["faults"])


@pytest.mark.parametrize("options", [{"quant": "fp8"}, STATIC])
def test_a_healthy_model_passes(verify, toy, toy_bundle, options):
    assert "Passed: 62 tokens prefilled and 4 decoded" in verify(toy_bundle(**options), status=0)
    report = verify(
        toy_bundle(**options), "--against", toy.folder, "--prompt", "Hello you", "--json", status=0
    )
    assert report["passed"] and report["layer"] is None and len(report["ops"]) == 12
    assert [each["name"] for each in report["whole"]] == ["blk.0.kv_cache", "blk.1.kv_cache", "logits"]


@pytest.mark.parametrize(
    ("name", "op"), [("blk.1.ffn_down", "blk.1.ffn_down"), ("blk.0.attn_k", "blk.0.attn_qkv")]
)
def test_a_wrong_scale_is_named(verify, toy, bundle, recorded, name, op):
    multiply(bundle, f"{name}.weight:d", 1.25)
    assert f"FAILED at {name[:5]}:\n  {name}.weight:d is not the tensor" in verify(bundle, status=1)
    for reference in (("--against", toy.folder), ("--reference", recorded)):
        report = verify(bundle, *reference, "--json", status=1)
        assert report["layer"] == name[:5]
        assert [each["name"] for each in report["ops"] if each["prefill"] > each["tolerance"]] == [op]
        assert [each["name"] for each in report["ops"] if each["decode"] > each["tolerance"]] == [op]


def test_a_file_that_was_rewritten_with_new_checksums(verify, toy_bundle, tmp_path):
    bundle = shutil.copytree(toy_bundle(**STATIC), tmp_path / "bundle")
    checkpoint, name = open_source(bundle), "blk.1.attn_v.weight:d"
    checkpoint.tensors[name] = checkpoint.tensors[name].map(lambda scale: scale * 2)
    parameter_file.write(checkpoint, tmp_path / "edited.irpa")
    (tmp_path / "edited.irpa").replace(bundle / "params.irpa")
    assert f"FAILED at blk.1:\n  {name}" in verify(bundle, status=1)


def test_an_overflow_is_named(verify, bundle, tmp_path):
    for name in ("gate", "up"):
        multiply(bundle, f"blk.0.ffn_{name}.weight:d", 1e30)
    report = verify(bundle, "--json", "--html", tmp_path / "page.html", status=1)
    assert (report["layer"], report["first_non_finite"]) == ("blk.0", "blk.0.ffn_gate_up")
    page = (tmp_path / "page.html").read_text()
    assert page.count("<svg") == 3 and "blk.0.ffn_gate_up is the first tensor that is not finite" in page
    assert not re.search(r'src=|href=|url\(|="nan', page)


@pytest.mark.parametrize(
    ("scale", "op"), [("attn_q.q_input:rscale", "attn_qkv"), ("kv_cache.quantizer:rscale", "attention")]
)
def test_saturation_is_measured(verify, toy_bundle, tmp_path, scale, op):
    bundle = shutil.copytree(toy_bundle(**STATIC), tmp_path / "bundle")
    multiply(bundle, f"blk.1.{scale}", 0.05)
    report = verify(bundle, "--json", status=1)
    assert report["layer"] == "blk.1" and f"blk.1.{op} saturates" in messages(report)
    assert all((each["saturated"] or 0) < 0.01 for each in report["ops"] if each["name"].startswith("blk.0"))


def test_a_broken_kernel_in_the_bundles_own_program(verify, bundle, recorded):
    def broken(call):
        if isinstance(call.op, ops.Attention) and call.operands["layer"] == 0:
            return Call(
                dataclasses.replace(call.op, softmax=ops.Softmax(call.op.softmax.scale, 8)), call.operands
            )
        return call

    entries = read_entry_points(compiler.parse(bundle / "model.mlir").operation)
    entries = [entry for entry in entries if entry.name in ("step", "sample")]
    for entry in entries:
        entry.calls = list(map(broken, entry.calls))
    cpu = find_target("cpu")
    compiler.compile_entry_points(entries, backend_for(cpu), cpu, bundle / "model.vmfb")
    report = verify(bundle, "--reference", recorded, "--json", status=1)
    assert re.search(r"model.vmfb gives blk.1.kv_cache .* or in blk.0", messages(report))


def test_a_kernel_that_is_wrong_only_in_decode(verify, bundle, recorded, monkeypatch):
    def run_probes(*arguments, run=checking.run_probes):
        results = run(*arguments)
        results[7][-1] *= 1.1
        return results

    monkeypatch.setattr(checking, "run_probes", run_probes)
    assert "blk.1.attention has an error of 0.05 in decode" in verify(
        bundle, "--reference", recorded, status=1
    )


def test_without_probes_the_whole_program_is_checked(verify, bundle):
    """A bundle with portable bodies has this manifest, and these entry points."""
    manifest = read_manifest(bundle)
    portable = dataclasses.replace(manifest, compiled=dataclasses.replace(manifest.compiled, tuned=False))
    write_manifest(bundle, portable)
    report = verify(bundle, "--json", status=0)
    assert not report["ops"] and len(report["whole"]) == 3


def test_a_reference_is_checked_with_the_runtime_alone(bundle, recorded):
    (bundle / "model.mlir").unlink()
    code = (
        "import sys; sys.modules['torch'] = sys.modules['iree.compiler'] = None; "
        "from tank_runtime.cli import main; "
        f"sys.exit(main(['verify', {str(bundle)!r}, '--reference', {str(recorded)!r}]))"
    )
    assert b"Passed" in subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout


def test_bad_input(verify, toy_bundle, bundle, recorded, tmp_path):
    assert "another program" in verify(toy_bundle(), "--reference", recorded, status=2)
    damaged = tmp_path / "damaged"
    damaged.write_bytes(recorded.read_bytes()[:-4] + b"edit")
    for path in (damaged, bundle / "config.json"):
        assert "not a reference" in verify(bundle, "--reference", path, status=2)
    assert "--prompt concerns" in verify(bundle, "--reference", recorded, "--prompt", "x", status=2)
    assert "--prompt-tokens" in verify(bundle, "--prompt-tokens", 300, status=2)
    assert "preset" in verify(bundle, "--against", "llama-3.1-8b", status=2)
    assert "Cannot write" in verify(bundle, "--html", tmp_path / "absent" / "page.html", status=2)


@pytest.mark.parametrize("dtype", ["fp8_fn", "fp8_fnuz", "bf16"])
def test_numpy_reads_each_code_as_torch_does(dtype):
    size = NUMPY_TYPES[dtype].itemsize
    codes = np.arange(256**size).astype(f"u{size}")
    np.testing.assert_array_equal(
        codes.view(NUMPY_TYPES[dtype]).astype(np.float32), torch.from_numpy(codes).view(DTYPES[dtype]).float()
    )


def test_a_failed_compilation_leaves_a_reproducer(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    source = tmp_path / "work" / "program.mlir"
    source.parent.mkdir()
    source.write_text("func.func @f() -> i32 {\n  return %absent : i32\n}\n")
    with pytest.raises(CompileError, match="undeclared SSA value") as raised:
        compiler.run_compiler(source, tmp_path / "out.vmfb", compiler.target_flags(find_target("cpu")))
    shutil.rmtree(source.parent)
    first_error, script = str(raised.value).splitlines()
    again = subprocess.run(
        ["sh", Path(script.partition(": sh ")[2])], capture_output=True, text=True, check=False
    )
    assert again.returncode and first_error.partition("failed: ")[2] in again.stderr
