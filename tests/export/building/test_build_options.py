"""Options, their defaults, and presets."""

import re

import pytest
import torch

import tank_export
from sharktank_like.sources.locate import presets
from sharktank_like.sources.opening import open_source
from support import ROOT
from support.toys import write_toy
from tank_export import targets
from tank_export.building.plan import make_plan
from tank_runtime.errors import OptionError, SourceError, TankError

GRAPH = ROOT.parent / "shared/graphs/llama-3.1-8b-fp8-prefill.mlir.txt"
PRESET = "llama-3.1-8b-fp8"


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("f32", "bf16")}
    write_toy(folders["f32"])
    write_toy(folders["bf16"], dtype=torch.bfloat16)
    return folders


@pytest.mark.parametrize(
    ("source", "options", "weights", "activations", "cache"),
    [
        ("f32", {"target": "cpu"}, "f32", "f32", "f32"),
        ("f32", {"target": "sm_90"}, "f32", "f32", "f32"),
        ("f32", {"target": "sm_90", "dtype": "bf16"}, "bf16", "bf16", "bf16"),
        ("bf16", {"target": "cpu"}, "bf16", "f32", "bf16"),
        ("bf16", {"target": "sm_90"}, "bf16", "bf16", "bf16"),
        ("bf16", {"target": "cpu", "dtype": "f32"}, "f32", "f32", "f32"),
        ("bf16", {"target": "sm_90", "kv_dtype": "fp8"}, "bf16", "bf16", "fp8_fn"),
        ("bf16", {"target": "gfx942", "kv_dtype": "fp8"}, "bf16", "bf16", "fp8_fnuz"),
    ],
)
def test_dtypes_follow_the_source_and_the_target(toys, source, options, weights, activations, cache):
    plan = make_plan(toys[source], options, compiled=True)
    assert {t.load().dtype for name, t in plan.checkpoint.tensors.items() if name.endswith(".weight")} == {
        {"f32": torch.float32, "bf16": torch.bfloat16}[weights]
    }
    assert (plan.numerics.dtype, plan.numerics.kv_dtype, plan.numerics.page_size) == (activations, cache, 32)
    assert plan.checkpoint.has_kv_scales == cache.startswith("fp8")


@pytest.mark.parametrize(
    ("options", "compiled", "fp8"),
    [
        ({}, False, "fp8_fnuz"),
        ({}, True, "fp8_fn"),
        ({"target": "sm_90"}, False, "fp8_fn"),
        ({"target": "cpu"}, True, "fp8_fnuz"),
        ({"fp8_format": "fn"}, False, "fp8_fn"),
        ({"quant": "none"}, True, None),
    ],
)
def test_the_presets_fp8_format_on_a_machine_with_an_h100(monkeypatch, options, compiled, fp8):
    monkeypatch.setattr(targets, "find_gpu", lambda: "sm_90")
    plan = make_plan(PRESET, options, compiled)
    plan.checkpoint.check(PRESET)
    assert (plan.checkpoint.fp8_dtype, plan.numerics.dtype, plan.numerics.kv_dtype) == (fp8, "bf16", "f16")


@pytest.mark.skipif(not GRAPH.exists(), reason="needs the shared graphs")
def test_the_preset_has_the_parameters_of_the_public_graph():
    theirs = dict(re.findall(r'named<"model"::"([^"]+)"> : tensor<(\w+)>', GRAPH.read_text()))
    ours = {
        name: "x".join([*map(str, t.type.shape), t.type.dtype.replace("fp8_fnuz", "f8E4M3FNUZ")])
        for name, t in make_plan(PRESET, {}, compiled=False).checkpoint.tensors.items()
    }
    assert len(theirs) == 547
    scales = {name.replace(":qs", ":d"): "f32" for name in theirs if name.endswith(":qs")}
    assert ours == theirs | scales


def test_the_plain_preset_has_the_published_parameter_count():
    assert sum(t.type.nbytes // 2 for t in open_source("llama-3.1-8b").tensors.values()) == 8_030_261_248


def test_a_preset_by_path_as_people_save_it(tmp_path):
    text = (
        presets()[PRESET]
        .read_text()
        .replace("layers = 32", 'layers = "2"')
        .replace("size = 32", 'size = "16"')
    )
    (tmp_path / "mine.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    plan = make_plan(tmp_path / "mine.toml", {"kv_dtype": "fp8", "target": "cpu"}, compiled=False)
    assert (plan.checkpoint.config.layers, plan.numerics.page_size, plan.numerics.kv_dtype) == (
        2,
        16,
        "fp8_fnuz",
    )
    with pytest.raises(SourceError, match="mine has no weights"):
        plan.checkpoint.tensors["output.weight"].load()


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("eos_token_ids", "eos_ids", "model.eos_ids"),
        ("theta = 500000.0", "", "model.rope.theta is missing"),
        ("fp8-static", "int3", "weights.quant"),
        ("page_size", "pages", r"\[options\].*'pages'"),
        ("[model]", "[model", "not valid TOML"),
    ],
)
def test_a_fault_in_a_preset_is_named(tmp_path, old, new, named):
    (tmp_path / "mine.toml").write_text(presets()[PRESET].read_text().replace(old, new))
    with pytest.raises(TankError, match=named):
        make_plan(tmp_path / "mine.toml", {}, compiled=False)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"quant": "int3"}, "--quant must be one of keep"),
        ({"quantize": "fp8"}, "Unknown option 'quantize'"),
        ({"page_size": 0}, "--page-size"),
        ({"page_size": 1.5}, "--page-size"),
        ({"batch_sizes": "1,x"}, "--batch-sizes"),
        ({"batch_sizes": []}, "--batch-sizes"),
        ({"target": "tpu"}, "--target 'tpu'"),
        ({"calibration": "absent.txt"}, "--calibration"),
        ({"max_seq_len": 257}, "the model's 256"),
        ({"target": "gfx942", "fp8_format": "fn", "quant": "fp8"}, "gfx942 cannot use --fp8-format fn"),
    ],
)
def test_a_bad_option_is_named(toys, tmp_path, options, named):
    with pytest.raises(OptionError, match=named):
        tank_export.build(toys["f32"], tmp_path / "bundle", **options)
    assert not list(tmp_path.iterdir())
