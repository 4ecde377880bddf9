"""`tank diff` on programs, parameter files and bundles."""

import difflib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from support import ROOT
from support.graphs import inductor, mlir
from support.parameter_files import multiply
from tank_runtime.cli import main

GRAPHS = ROOT.parent / "shared" / "graphs"


@pytest.fixture
def diff(capsys, tmp_path):
    def run(*sides, status=1, options=("--json",)):
        paths = [
            side if isinstance(side, Path) else tmp_path / name
            for name, side in zip("ab", sides, strict=False)
        ]
        for path, side in zip(paths, sides, strict=True):
            if path is not side:
                path.write_text(side)
        capsys.readouterr()
        found = main(["diff", *map(str, paths), *options])
        out, err = capsys.readouterr()
        assert found == status, out + err
        return err if status == 2 else json.loads(out)["differences"] if "--json" in options else out

    return run


def summary(differences):
    return [(each["what"], len(each["places"])) for each in differences]


def test_numbering_locations_and_temporary_paths_are_ignored(diff):
    renamed = re.sub(r"%(\w+)", r"%v_\1", mlir(3, "two"))
    assert diff(mlir(), renamed, status=0, options=()) == "No differences.\n"
    assert diff(inductor(), inductor(7, "two"), status=0) == []


@pytest.mark.parametrize(
    ("program", "pattern", "replacement", "expected"),
    [
        (mlir, "1.0e-05", "1.0e-06", ("1.0e-05 -> 1.0e-06", 6)),
        (mlir, r"(%c4 = .*)1.0e-05", r"\g<1>2.0", ("1.0e-05 -> 2.0", 1)),
        (mlir, "f32", "bf16", ("f32 -> bf16", 23)),
        (mlir, r"sub (%h\d), (%w\d)", r"sub \2, \1", ("reads another value (%h0 -> %w0)", 6)),
        (mlir, r"\(%x3,", "(%x2,", ("reads another value (%x3 -> %x2)", 1)),
        (mlir, "mul %a, %b", "mul %b, %a", ("reads another value (%a -> %b)", 1)),
        (
            mlir,
            r"(%x\d) = torch.aten.sub (%h\d)",
            r"%n = torch.aten.neg \2\n\1 = torch.aten.sub %n",
            ("only in B", 6),
        ),
        (inductor, "0.5", "0.25", ("0.5 -> 0.25", 1)),
        (inductor, "float16", "float32", ("float16 -> float32", 4)),
        (inductor, r"arg1_1\)", "arg0_1)", ("reads another value (arg1_1 -> arg0_1)", 4)),
        (
            inductor,
            "import torch",
            "# set: torch._inductor.config.fuse = False\nimport torch",
            ("only in B", 1),
        ),
    ],
)
def test_a_change_is_one_entry_however_often_it_repeats(diff, program, pattern, replacement, expected):
    assert summary(diff(program(), re.sub(pattern, replacement, program(3, "two")))) == [expected]


@pytest.mark.parametrize(
    ("old", "new"), [("0x0400AB", "0x0400AC"), ("@blk.2.weight", "@blk.3.weight"), ("@step", "@step_1")]
)
def test_data_and_public_names_count(diff, old, new):
    assert diff(mlir(), mlir().replace(old, new))


def test_one_file_with_both_sides(diff):
    first, second = inductor(), inductor(7, "two").replace("0.5", "0.25")
    patch = "\n".join(difflib.unified_diff(first.split("\n"), second.split("\n"), "a", "b", lineterm=""))
    for text in (f"Title\n\nfirst.py\n{first}\n\nsecond.py\n\n{second}", patch):
        assert summary(diff(text)) == [("0.5 -> 0.25", 1)]
    assert summary(diff(mlir() + mlir(3).replace("1.0e-05", "2.0"))) == [("1.0e-05 -> 2.0", 6)]


@pytest.mark.skipif(not GRAPHS.exists(), reason="needs the published dumps")
@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("llama-2-7b-fp6-nan.txt", r"1 difference\n.*\n.*cudagraph_trees = False\n$"),
        ("dynamic-fp8-graph-diff.txt", r"\+ .*mix_order_reduction = True"),
    ],
)
def test_published_dumps_fit_one_screen(diff, name, finding):
    printed = diff(GRAPHS / name, options=())
    assert re.search(finding, printed) and printed.count("\n") <= 40


def test_programs_need_no_torch(toy_bundle):
    program = str(toy_bundle() / "model.mlir")
    code = "import sys; sys.modules['torch'] = None; from tank_runtime.cli import main; sys.exit(main())"
    assert subprocess.run([sys.executable, "-c", code, "diff", program, program], check=False).returncode == 0


def test_parameter_files(diff, tmp_path):
    same, values = torch.tensor([1.0, torch.nan]), torch.tensor([3.0, 4.0])
    first = {
        "same": same,
        "moved": values,
        "scaled": values,
        "broken": values,
        "cast": values,
        "gone": values,
    }
    second = {
        "same": same,
        "moved": torch.tensor([3.0, 4.5]),
        "scaled": values * 2,
        "cast": values.bfloat16(),
    }
    second["broken"] = torch.tensor([3.0, torch.inf])
    for name, tensors in (("a", first), ("b", second)):
        save_file({key: tensor.clone() for key, tensor in tensors.items()}, tmp_path / f"{name}.safetensors")
    found = diff(tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    assert [(each["places"], each["what"]) for each in found] == [
        (["broken"], "1 of 2 values differ, 1 of them not finite"),
        (["scaled"], "2 of 2 values differ, by up to 4 (relative error 1); B is A times 2"),
        (["moved"], "1 of 2 values differ, by up to 0.5 (relative error 0.1)"),
        (["cast"], "f32[2] -> bf16[2]"),
        (["gone"], "only in A: f32[2]"),
    ]
    assert diff(tmp_path / "a.safetensors", tmp_path / "a.safetensors", status=0) == []


def test_gguf_files(diff, tmp_path):
    for name, factor in (("a", 1), ("b", 2)):
        writer = gguf.GGUFWriter(tmp_path / f"{name}.gguf", "llama")
        writer.add_block_count(factor)
        codes = gguf.quantize(
            np.arange(64, dtype=np.float32).reshape(2, 32) * factor, gguf.GGMLQuantizationType.Q8_0
        )
        writer.add_tensor("w", codes, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    setting, tensor = diff(tmp_path / "a.gguf", tmp_path / "b.gguf")
    assert (setting["places"], setting["what"]) == (["llama.block_count"], "1 -> 2")
    assert tensor["what"].endswith("B is A times 2")


def test_bundles(diff, toy_bundle, tmp_path):
    original = toy_bundle(quant="fp8")
    copy = shutil.copytree(original, tmp_path / "copy")
    assert diff(original, copy, status=0) == []
    multiply(copy, "blk.1.ffn_down.weight:d", 4)
    for sides in ((original, copy), (original / "params.irpa", copy / "params.irpa")):
        (found,) = diff(*sides)
        assert found["places"] == ["blk.1.ffn_down.weight:d"] and found["what"].endswith("times 4")
    printed = diff(toy_bundle(), original, options=())
    assert "options.quant: 'keep' -> 'fp8'" in printed and printed.count("\n") <= 48
    assert {"manifest", "files", "program", "parameters"} == {
        each["part"] for each in diff(toy_bundle(), original)
    }


def test_bad_input(diff, tmp_path):
    assert "does not exist" in diff(mlir(), tmp_path / "absent", status=2)
    assert "is not MLIR" in diff(mlir(), "Dear diary", status=2)
    assert "two alike" in diff(mlir(), inductor(), status=2)
    assert "second file" in diff(mlir(), status=2)
    assert "two of one kind" in diff(mlir(), tmp_path, status=2)
    assert "not a bundle" in diff(tmp_path, tmp_path, status=2)
    for suffix, data in ((".irpa", b"IRPA"), (".gguf", b"GGUF\3"), (".safetensors", b"")):
        (tmp_path / f"cut{suffix}").write_bytes(data)
        assert f"cut{suffix}" in diff(tmp_path / f"cut{suffix}", tmp_path / f"cut{suffix}", status=2)
