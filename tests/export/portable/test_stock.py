"""`model.mlir` under stock `iree-compile`, run by hosts that have only `iree.runtime`."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tank_export
from sharktank_like.layers import Numerics
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from support import ROOT
from support.family_toys import TOYS, reference_logits, seeded_tokens, write_family
from support.gpu_stand_in import stand_in
from support.references import distance, greedy
from support.stock import Host, compile_stock
from support.thorough import thorough_but
from tank_export import compiler
from tank_export.lowering.graph import read_entry_points
from tank_export.targets import TARGETS

FIRST, SECOND = seeded_tokens(60)[:30], seeded_tokens(60)[30:]
PAGES = [9, 3, 31, 1, 7, 12, 13, 14], [2, 8, 4, 6, 5, 10, 11, 15]
LAVAPIPE = Path(sys.prefix, "peers/vulkan")
#: A family takes half a minute to compile. With the Llama and the Qwen3.5 below, these have most layers.
USUAL = "gpt_oss", "gemma4_text", "glm_moe_dsa", "nemotron_h", "lfm2"


def exported(source, folder, entry_points, **options):
    options = {"target": "cpu", "dtype": "f32", "page_size": 4} | options
    return tank_export.export(source, folder / "bundle", entry_points=entry_points, **options)


def run_host(bundle, vmfb, *more, **environment):
    command = [sys.executable, ROOT / "examples/host.py", bundle, vmfb, ",".join(map(str, FIRST[:9])), *more]
    printed = subprocess.check_output([*command, "--tokens", "6"], env=os.environ | environment, text=True)
    return [int(token) for token in printed.split(",")]


@pytest.mark.parametrize("family", thorough_but(USUAL, TOYS))
def test_every_family_is_right_and_in_place(family, tmp_path):
    model = write_family(tmp_path, family)
    bundle = exported(tmp_path, tmp_path, "step")
    host = Host(bundle, 32, compile_stock(bundle))
    wanted = [reference_logits(model, tokens).numpy() for tokens in (FIRST, SECOND)]
    # A run is a sequence, its positions and its known length. The third has proposals, which the last redoes.
    for runs in (
        [(0, 0, 13, 22), (1, 0, 3, 3)],
        [(1, 3, 7, 4), (0, 13, 22, 22)],
        [(0, 22, 23, 23), (1, 4, 21, 21)],
    ):
        batch = [((FIRST, SECOND)[i], *positions, PAGES[i]) for i, *positions in runs]
        expected = np.concatenate([wanted[i][start:end] for i, start, end, _ in runs])
        np.testing.assert_allclose(host.step(batch), expected, atol=2e-4)
    assert host.memory_touched(lambda: host.step([(FIRST, 0, 5, 5, PAGES[0])])) < 0.5


@pytest.mark.parametrize("options", [{"quant": "fp8", "kv_dtype": "fp8"}, {"quant": "int4"}], ids=str)
def test_quantized_weights_give_the_eager_models_logits(toy, tmp_path, options):
    bundle = exported(toy.folder, tmp_path, "step", **options)
    host = Host(bundle, 32, compile_stock(bundle))
    numerics = Numerics("f32", host.model["caches"][0]["dtype"], 4)
    wanted = eager.logits(Transformer(open_source(bundle), numerics), FIRST)
    logits = np.concatenate([host.step([(FIRST, *run, 30, PAGES[0])]) for run in ((0, 21), (21, 30))])
    # A sum in another order may round a value to the next code, which moves that row and later ones a little.
    assert np.abs(logits - wanted.numpy()).max(1).min() < 1e-4
    assert distance(logits, wanted) < distance(wanted, reference_logits(toy.model, FIRST)) / 3


def test_a_compiler_that_copies_the_pool_still_gives_the_right_result(toy, tmp_path):
    """Without the barrier of `borrow`, IREE copies the pool, and `pending` must notice."""
    bundle = exported(toy.folder, tmp_path, "decode")
    text, count = re.subn(
        r"(%\d+) = call @tank\.borrow\.\w+\((%\d+)\) : \((.+)\) -> .+",
        r"\1 = torch.tensor_static_info_cast \2 : \3 to \3",
        (bundle / "model.mlir").read_text(),
    )
    (bundle / "model.mlir").write_text(text)
    host, wanted = Host(bundle, 2, compile_stock(bundle)), reference_logits(toy.model, FIRST).numpy()

    def decode(at):
        return host("decode_bs1", [[FIRST[at]]], [at + 1], [at], [[0, 1]])[0, 0]

    # Page 0 holds real tokens here, so the probe must leave it as it was.
    np.testing.assert_allclose([decode(at) for at in range(7)], wanted[:7], atol=2e-4)
    assert count == 1 and host.memory_touched(lambda: decode(0)) > 0.9


@pytest.mark.parametrize(
    ("target", "mark", "entry_points", "options"),
    [
        ("aarch64", b"embedded-elf-arm_64", "decode", {"kv_dtype": "f16"}),
        (
            "rocm",
            b"rocm-hsaco-fb",
            "decode",
            {"target": "gfx942", "quant": "fp8", "dtype": "bf16", "kv_dtype": "fp8"},
        ),
        ("cuda", b"cuda-nvptx-fb", "decode,sample", {"target": "sm_90", "quant": "fp8", "kv_dtype": "fp8"}),
        ("metal", b"metal-msl-fb", "decode", {"dtype": "f16", "kv_dtype": "f16"}),
        ("vulkan", b"vulkan-spirv-fb", "prefill,decode", {"dtype": "bf16", "kv_dtype": "bf16"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_targets_compile(toy, tmp_path, target, mark, entry_points, options):
    vmfb = compile_stock(exported(toy.folder, tmp_path, entry_points, **options), target).read_bytes()
    assert mark in vmfb and b"decode_bs1" in vmfb


@pytest.mark.skipif(not LAVAPIPE.exists(), reason="needs lavapipe")
def test_the_example_host_runs_a_recurrent_model_on_vulkan(tmp_path):
    model = write_family(tmp_path, "qwen3_5_text")
    bundle = exported(tmp_path, tmp_path, "step")
    (driver,) = LAVAPIPE.glob("share/vulkan/icd.d/lvp_icd.*.json")
    environment = {"VK_DRIVER_FILES": str(driver), "LD_LIBRARY_PATH": str(LAVAPIPE / "lib")}
    tokens = run_host(bundle, compile_stock(bundle, "vulkan"), "--driver", "vulkan", **environment)
    assert tokens == greedy(model, FIRST[:9], 6)


@pytest.mark.skipif(not shutil.which("cc"), reason="The stand-in needs a C compiler.")
@pytest.mark.parametrize("family", thorough_but(["qwen3_5_text"], [*USUAL, "qwen3_5_text"]))
def test_the_example_host_runs_a_recurrent_model_on_cuda(family, tmp_path):
    """The stand-in runs IREE's own PTX."""
    model = write_family(tmp_path, family)
    bundle = exported(tmp_path, tmp_path, "step")
    with stand_in() as gpu:
        tokens = run_host(
            bundle, compile_stock(bundle, "cuda"), "--driver", "cuda", **gpu.environment("sm_80")
        )
    assert tokens == greedy(model, FIRST[:9], 6)


def test_the_example_host_is_small_and_also_runs_our_kernels(toy, toy_bundle):
    source = (ROOT / "examples/host.py").read_text()
    imported = set(re.findall(r"(?m)^(?:import|from) ([\w.]+)", source)) - sys.stdlib_module_names
    assert source.count("\n") < 80 and imported == {"iree.runtime", "numpy"}
    assert run_host(toy_bundle(), toy_bundle() / "model.vmfb") == greedy(toy.model, FIRST[:9], 6)


def test_only_the_chosen_entry_points_are_written(toy, tank, tmp_path):
    bundle, options = tmp_path / "bundle", ["--target", "cpu", "--dtype", "f32", "--page-size", 16]
    tank(
        "build",
        toy.folder,
        "-o",
        bundle,
        *options,
        "--batch-sizes",
        "1,3",
        "--entry-points",
        "prefill,decode",
    )
    names = ["prefill_bs1", "decode_bs1", "prefill_bs3", "decode_bs3"]
    text, manifest = (bundle / "model.mlir").read_text(), json.loads((bundle / "manifest.json").read_text())
    assert re.findall(r"func\.func @(\w+)", text) == manifest["entry_points"] == names
    assert "sample" not in text and "lora" not in text and (bundle / "config.json").exists()
    assert manifest["model"]["caches"] == [{"page_elements": 2 * 2 * 2 * 16 * 16, "dtype": "f32"}]
    logits = Host(bundle, 2)("prefill_bs1", [FIRST[:16]], [16], [[1]])
    np.testing.assert_allclose(logits[0], reference_logits(toy.model, FIRST[:16]), atol=2e-4)

    for command in (["generate", bundle, "--prompt", "a"], ["verify", bundle]):
        assert "without --entry-points" in tank(*command, status=2)
    assert "tank export" in tank("generate", toy.folder, "--entry-points", "step", "--prompt", "a", status=2)
    error = tank("export", toy.folder, "-o", bundle, "--entry-points", "prefil", status=2)
    assert "'prefil'" in error and "prefill, decode, step" in error


@pytest.mark.parametrize("sample", ["version-1/bundle", "version-2/recurrent"])
def test_an_earlier_export_gets_todays_bodies_where_there_are_no_kernels(sample, tmp_path, monkeypatch):
    def calls(mlir):
        entries = read_entry_points(compiler.parse(mlir).operation)
        return {entry.name: [call.op for call in entry.calls] for entry in entries}

    monkeypatch.setattr(compiler, "run_compiler", lambda source, output, _: shutil.copy(source, output))
    shutil.unpack_archive(ROOT / f"tests/samples/{sample}.tar.xz", tmp_path, filter="data")
    earlier, compiled = next(tmp_path.rglob("model.mlir")), tmp_path / "given.mlir"
    compiler.compile_program(earlier, compiled, TARGETS["cpu"], tuned=False)
    assert "tank.borrow" in compiled.read_text() and "tank.borrow" not in earlier.read_text()
    assert calls(compiled) == calls(earlier)
    assert ('tank.op = "recur"' in compiled.read_text()) == ("recurrent" in sample)
