"""The comparison with eager torch, in `build_module` and in `tank verify`."""

import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn
from torch.export import Dim

import tank_export
import tank_runtime
from support import ROOT
from support.modules import TWO_AXES, Call
from tank_export.modules import compiling
from tank_export.modules.trials import stand_ins, trials
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.bundle.signature import Argument, Signature, Size
from tank_runtime.errors import CompileError
from tank_runtime.machine import hip
from tank_runtime.verify.parameters import raw_parameters


def build(folder, module, *args, shapes=None, target="cpu", **options):
    return tank_export.build_module(module, args, folder, shapes, target=target, **options)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    torch.manual_seed(0)
    module = nn.Sequential(nn.LayerNorm(8), nn.Tanh())
    return build(tmp_path_factory.mktemp("module"), module, torch.randn(2, 3, 8), shapes=TWO_AXES)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_wrong_lowering_is_refused_and_the_earlier_bundle_stays(bundle, tmp_path, monkeypatch):
    """IREE's own lowering of this view is the fault. With a batch of zeros, the example does not show it."""
    monkeypatch.setattr(compiling, "lower_views", lambda _: None)
    folder, module = shutil.copytree(bundle, tmp_path / "bundle"), Call(lambda x: x.exp().view(-1, 32) + 1)
    with pytest.raises(CompileError, match=r"differs from eager torch.*aten\.view.*verify=False"):
        build(folder, module, torch.zeros(2, 3, 4, 8), shapes=TWO_AXES)
    assert contents(folder) == contents(bundle) and len(list(tmp_path.iterdir())) == 1


def test_another_size_shows_a_difference_and_the_opt_out(bundle, tmp_path, tank):
    folder, module = shutil.copytree(bundle, tmp_path / "bundle"), Call(lambda x: x.squeeze() + 1)
    with pytest.raises(CompileError, match=r"batch = 1.*has the shape.*narrow its `Dim`s"):
        build(folder, module, torch.ones(2, 3), shapes=TWO_AXES)
    build(folder, module, torch.ones(2, 3), shapes=TWO_AXES, verify=False)
    assert tank_runtime.load_module(folder)(np.ones((3, 2), np.float32)).tolist() == [[2, 2]] * 3
    assert "verify=False" in tank("verify", folder, status=2) and "cases.safetensors" not in contents(folder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_one_wrong_value_is_enough(tmp_path, dtype):
    def differs(x):
        last = torch.arange(len(x)) == len(x) - 1
        return x + last * (0 if torch.compiler.is_exporting() else 1)

    example = torch.randn(50_000, generator=torch.Generator().manual_seed(0)).to(dtype)
    with pytest.raises(CompileError, match="1 of 50,000 values of output0"):
        build(tmp_path, Call(differs), example + 2**60 if dtype == torch.int64 else example)


class Delicate(nn.Module):
    """Correct, though rounding decides some results, others are not finite, and it counts its calls."""

    def __init__(self):
        super().__init__()
        self.table, self.calls = nn.Embedding(5, 64), 0

    def forward(self, x, ids, positions):
        self.calls += 1
        normed = nn.functional.layer_norm(x + self.table(ids), (64,))
        narrow = (normed.bfloat16() * 1.7 + 0.3).tanh()
        picked = x[positions].relu().topk(60).indices  # Zeros tie.
        return normed.sum(-1), narrow.argmax(-1), narrow > 0.5, (narrow * 9).floor(), x.log(), x / 0, picked


def test_a_correct_module_passes(tmp_path, tank):
    torch.manual_seed(0)
    module, rows = Delicate(), Dim("rows", max=300)
    args = torch.randn(200, 64), torch.randint(5, (200,)), torch.tensor([199, 0])
    build(tmp_path, module, *args, shapes=({0: rows}, {0: rows}, None))
    names = [case["name"] for case in tank("verify", tmp_path, "--json")["cases"]]
    assert {"rows = 1", "rows = 201", "rows = 300"} < set(names) and module.calls <= 1


class Private(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1000, 1)

    def forward(self, x, ids, pixels, flags):
        return x + self.table(ids)[:, 0] + pixels + flags


def test_the_bundle_does_not_hold_the_example(tmp_path, tank):
    torch.manual_seed(1)
    args = (
        torch.randn(400),
        torch.randint(1000, (400,)),
        torch.randint(256, (400,)).byte(),
        torch.randn(400) > 0,
    )
    build(tmp_path, Private(), *args, shapes=[{0: Dim("n", max=400)}] * 4)
    kept = load_file(tmp_path / "cases.safetensors")
    whole = [name for name, array in kept.items() if ".input." in name and len(array) > 390]
    assert len(whole) >= 4 and "Passed" in tank("verify", tmp_path)
    for name in whole:
        example = args[int(name[-1])][: len(kept[name])]
        assert abs(np.corrcoef(example.float(), kept[name])[0, 1]) < 0.25


def test_stand_ins_stay_sorted_and_distinct():
    examples = [torch.linspace(-3, 5, 50), torch.arange(50).flip(0) * 3]
    signature = Signature((Argument("a", "f32", (50,)), Argument("b", "i64", (50,))), (), {}, (), False)
    bounds, places = stand_ins(signature, examples)
    assert (bounds.diff() >= 0).all() and len(places.unique()) == 50
    assert not bounds.equal(examples[0]) and not places.equal(examples[1])


def test_the_sizes_that_are_tried():
    sizes = {"a": Size(1, 8), "b": Size(2, None)}
    signature = Signature((Argument("x", "f32", ("a", "2*b")),), (), sizes, ("(b % 4) == 0",), False)
    shapes = [tuple(choices[0][0].shape) for _, choices in trials(signature, [torch.ones(4, 16)])]
    assert all(1 <= a <= 8 and width % 8 == 0 for a, width in shapes)
    assert {1, 4, 5, 8} <= {a for a, _ in shapes} and {8, 16, 264} <= {width for _, width in shapes}


def test_a_target_that_is_absent_is_checked_later(tmp_path, capsys, tank):
    if hip.gpu():
        pytest.skip("This machine has an AMD GPU.")
    build(tmp_path, nn.Tanh(), torch.ones(4), target="gfx942")
    assert "not checked. Run `tank verify` on gfx942" in capsys.readouterr().err
    assert "needs such a GPU and ROCm" in tank("verify", tmp_path, status=2)
    tank_export.compile(tmp_path, "cpu")
    assert "Passed" in tank("verify", tmp_path)


def test_verify_needs_no_torch(bundle, tmp_path):
    for name in ("torch", "tank_export", "sharktank_like"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    code = f"""
import sys, argparse
sys.path.insert(0, {str(tmp_path)!r})
from tank_runtime.cli import verify
parser = argparse.ArgumentParser()
verify.add_command(parser.add_subparsers())
sys.exit(verify.run(parser.parse_args(["verify", {str(bundle)!r}])))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Passed: 7 calls" in done.stdout and "batch = 1, tokens = 1" in done.stdout


def test_verify_fails_a_bundle_that_was_changed(bundle, tmp_path, tank):
    folder = shutil.copytree(bundle, tmp_path / "bundle")
    weight = raw_parameters(folder, read_manifest(folder))["0.weight"].tobytes()
    data = (folder / "params.irpa").read_bytes()
    (folder / "params.irpa").write_bytes(data.replace(weight, np.full(8, 1.01, np.float32).tobytes()))
    report = tank("verify", folder, "--json", status=1)
    assert not report["passed"] and "params.irpa was changed" in report["faults"][0]
    assert all("values of output0 differ" in case["fault"] for case in report["cases"])
    (folder / "model.vmfb").write_bytes(b"other")
    assert "model.vmfb was changed" in tank("verify", folder, status=1)
    (folder / "cases.safetensors").write_bytes(b"other")
    assert "cases.safetensors has 5 bytes" in tank("verify", folder, status=2)


def test_what_verify_refuses(bundle, tmp_path, tank):
    assert "--prompt is for language models" in tank("verify", bundle, "--prompt", "Hi", status=2)
    with tarfile.open(ROOT / "tests/samples/version-1/module.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert "earlier release" in tank("verify", tank_export.compile(tmp_path / "module"), status=2)
