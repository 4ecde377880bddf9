"""Mixtures of experts: their layouts on disk, their formats, and compiled bundles, against transformers."""

import copy
import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tank_export
import tank_runtime
from sharktank_like import ops
from sharktank_like.formats import SCHEMES
from sharktank_like.sources.opening import open_source
from support.adapters import write_adapter
from support.family_toys import SPARSE, Apart, reference_logits, write_family
from support.packed_toys import edit, write_packed
from support.published import LAYOUTS, publish
from support.references import TOKENS, distance, greedy, ours, typical_distance
from tank_runtime.errors import OptionError, SourceError

EXPERT = "model.layers.1.mlp.experts.3.up_proj"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    model = write_family(folder, "qwen3_moe")
    expected = reference_logits(model, TOKENS)
    for layer in model.model.layers:
        layer.mlp.experts = Apart(layer.mlp.experts)
    torch.testing.assert_close(reference_logits(model, TOKENS), expected)
    return SimpleNamespace(folder=folder, model=model)


@pytest.fixture(scope="module")
def oss(tmp_path_factory):
    """gpt-oss as it is published, in MXFP4, and its bundle."""
    folder = tmp_path_factory.mktemp("oss")
    model, generator, changes = write_family(folder, "gpt_oss", swiglu_limit=2.0), torch.manual_seed(0), {}
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(121, 124, shape, dtype=torch.uint8, generator=generator)
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit(folder, changes, quant_method="mxfp4", modules_to_not_convert=["lm_head"])
    bundle = tank_export.build(folder, folder / "bundle", target="cpu", dtype="f32", page_size=4)
    return SimpleNamespace(folder=folder, model=model, bundle=bundle, logits=reference_logits(model, TOKENS))


@pytest.mark.parametrize("family", SPARSE)
def test_the_layout_that_transformers_has_in_memory(tmp_path, family):
    model = write_family(tmp_path, family)
    save_file({name: t.clone() for name, t in model.state_dict().items()}, tmp_path / "model.safetensors")
    assert distance(ours(tmp_path), reference_logits(model, TOKENS)) < 1e-5


@pytest.mark.parametrize("normalized", [False, True])
def test_sigmoid_routing_in_groups_is_deepseeks(normalized):
    torch.manual_seed(0)
    settings = {"n_routed_experts": 24, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 5}
    config = transformers.DeepseekV3Config(**settings, hidden_size=16, norm_topk_prob=normalized)
    router = transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3TopkRouter(config)
    router.weight.data.normal_(std=0.3), router.e_score_correction_bias.uniform_(0, 0.3)
    logits, weights, chosen = router(torch.randn(50, 16))
    routing = ops.Routing(24, 5, "sigmoid", normalized, 4, 2, config.routed_scaling_factor)
    expected = torch.zeros(50, 24).scatter(1, chosen, weights)
    torch.testing.assert_close(routing.weights(logits, router.e_score_correction_bias)[1], expected)


@pytest.mark.parametrize(
    "name", ["AWQ", "GPTQ, 8 bits, an order for each", "W4A16, asymmetric", "W8A8", "MXFP4"]
)
def test_packed_experts_stay_packed(qwen, tmp_path, name):
    expected = reference_logits(write_packed(qwen, name, tmp_path / "in"), TOKENS)
    file = tank_export.convert(tmp_path / "in", tmp_path / "kept.irpa")
    assert open_source(file).formats["blk.1.ffn_down_exps"].group
    assert distance(ours(file), expected) < 1e-5
    assert distance(ours(tank_export.convert(file, tmp_path / "wide.irpa", quant="none")), expected) < 1e-5


@pytest.mark.parametrize("name", ["fp8 static", "compressed-tensors dynamic", "compressed-tensors blocks"])
def test_fp8_experts_keep_their_codes(qwen, tmp_path, name, caplog):
    layout = copy.copy(LAYOUTS[name])
    expected = reference_logits(publish(qwen, layout, tmp_path / "in", round_inputs=False), TOKENS)
    kept = load_file(tank_export.convert(tmp_path / "in", tmp_path / "kept.safetensors"))
    codes = load_file(tmp_path / "in/model.safetensors")[f"{EXPERT}.weight"]
    assert kept["blk.1.ffn_up_exps.weight:qs"][192:256].view(torch.uint8).equal(codes.view(torch.uint8))
    assert ("leaves out their input scales" in caplog.text) == (layout.activations == "static")
    assert (
        distance(ours(tank_export.convert(tmp_path / "in", tmp_path / "wide.irpa", quant="none")), expected)
        < 1e-5
    )
    assert typical_distance(ours(tmp_path / "in"), expected) < 0.2


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_rounds_the_experts_and_leaves_the_router(qwen, tmp_path, scheme):
    if scheme == "fp8-block":
        with pytest.raises(OptionError, match="ffn_gate_exps have 64 rows each"):
            tank_export.convert(qwen.folder, tmp_path / "out.irpa", quant=scheme)
        model = write_family(tmp_path / "in", "qwen3_moe", moe_intermediate_size=128, hidden_size=128)
        qwen = SimpleNamespace(folder=tmp_path / "in", model=model)
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 20)
    file = tank_export.convert(
        qwen.folder, tmp_path / "out.irpa", quant=scheme, calibration=tmp_path / "text"
    )
    stored, errors = open_source(file), open_source(file).quantization_errors()
    assert stored.config.stacks.keys() <= stored.formats.keys() and "blk.0.ffn_gate_inp" not in stored.formats
    assert all(0 < errors[f"blk.0.ffn_{part}_exps"]["output_error"] < 0.1 for part in ("gate", "up", "down"))
    assert typical_distance(ours(file), reference_logits(qwen.model, TOKENS)) < 0.45


@pytest.mark.parametrize(
    ("tensors", "settings", "named"),
    [
        ({f"{EXPERT}.weight": None}, {}, f"lacks {EXPERT}.weight"),
        ({f"{EXPERT}.weight": torch.ones(96, 64)}, {}, f"{EXPERT}.weight is f32.96, 64"),
        ({"model.layers.1.mlp.experts.down_proj": torch.ones(5, 96, 64)}, {}, "both alone and in a joined"),
        ({"model.layers.1.mlp.experts.down_proj": torch.ones(4, 96, 64)}, {}, "does not fit 5 experts"),
        ({}, {"num_local_experts": 4, "num_experts": 4}, "experts.4.down_proj.weight"),
        ({}, {"num_local_experts": 5, "num_experts": 6}, "contradicts"),
        ({}, {"num_experts_per_tok": 6}, "chooses 6 of 5"),
    ],
)
def test_experts_that_do_not_fit_are_named(qwen, tmp_path, tensors, settings, named):
    shutil.copytree(qwen.folder, tmp_path, dirs_exist_ok=True)
    merged = load_file(tmp_path / "model.safetensors") | tensors
    save_file(
        {name: t.clone() for name, t in merged.items() if t is not None}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((tmp_path / "config.json").read_text()) | settings)
    )
    with pytest.raises(SourceError, match=named):
        open_source(tmp_path)


def test_gpt_oss_through_gguf_keeps_its_yarn_untruncated(tmp_path):
    model = write_family(tmp_path, "gpt_oss")
    file = tank_export.convert(tmp_path, tmp_path / "toy.gguf")
    assert distance(ours(file), reference_logits(model, TOKENS)) < 1e-4


def test_what_gguf_or_a_format_cannot_hold_is_refused(tmp_path):
    write_family(tmp_path, "qwen3_moe", norm_topk_prob=False, moe_intermediate_size=40)
    with pytest.raises(OptionError, match="normalized = False"):
        tank_export.convert(tmp_path, tmp_path / "out.gguf")
    with pytest.raises(OptionError, match=r"experts of blk\.0\.ffn_gate_exps have 40 rows"):
        tank_export.convert(tmp_path, tmp_path / "out.irpa", quant="int8")


def test_gpt_oss_stays_in_mxfp4_and_generates_what_transformers_does(oss):
    assert {form.storage for form in open_source(oss.bundle).formats.values()} == {"mxfp4"}
    assert distance(tank_runtime.load(oss.bundle).logits(TOKENS), oss.logits) < 1e-4
    # The prompts share a prefix, and the pool is too small for all of them at once.
    model, prompts = tank_runtime.load(oss.bundle, 16), [TOKENS[:count] for count in (9, 21, 22, 30)]
    replies = model.generate(prompts, 14, ignore_eos=True)
    assert [reply.token_ids for reply in replies] == [greedy(oss.model, prompt, 14) for prompt in prompts]
    assert model.engine.scheduler.preemptions > 0


@pytest.mark.thorough
def test_the_portable_body_computes_the_same(oss, tmp_path, monkeypatch):
    monkeypatch.setenv("TANK_CPU", "portable")
    bundle = tank_export.compile(shutil.copytree(oss.bundle, tmp_path / "bundle"))
    assert distance(tank_runtime.load(bundle).logits(TOKENS), oss.logits) < 1e-4


def test_an_adapter_is_applied_to_attention_and_refused_if_it_does_not_fit_an_expert(oss, tmp_path):
    adapter = write_adapter(
        oss.model, tmp_path / "a", r=4, lora_alpha=32, target_modules=["q_proj", "o_proj"]
    )
    logits = tank_runtime.load(oss.bundle, adapters={"a": adapter.folder}).logits(TOKENS, adapter="a")
    assert distance(logits, adapter.logits) < 1e-4 < 0.05 < distance(oss.logits, adapter.logits)
    tensors = load_file(adapter.folder / "adapter_model.safetensors")
    moved = {
        name.replace("self_attn.o_proj", "mlp.experts.2.down_proj"): t.clone() for name, t in tensors.items()
    }
    save_file(moved, adapter.folder / "adapter_model.safetensors")
    with pytest.raises(SourceError, match=r"experts\.2\.down_proj\.lora_A has the shape \[4, 192\]"):
        tank_runtime.load(oss.bundle, adapters={"a": adapter.folder})


def test_inspect_counts_all_parameters_and_the_active_ones(oss, tank):
    unused = sum(p.numel() for name, p in oss.model.named_parameters() if ".experts." in name) * 3 // 5
    for source in (oss.folder, oss.bundle):
        report = tank("inspect", source, "--json")
        assert report["parameters"] == oss.model.num_parameters() == report["active_parameters"] + unused


def test_verify_allows_for_a_near_tie_and_still_finds_a_fault(tank, tmp_path):
    """Two experts have routers that differ by less than the rounding of a sum."""
    model = write_family(tmp_path, "granitemoeshared")
    for layer in model.model.layers:
        router = layer.block_sparse_moe.router.weight.data
        router[1] = router[0] + 1e-8 * torch.randn(len(router[0]))
    model.save_pretrained(tmp_path)
    bundle = tank_export.build(tmp_path, tmp_path / "bundle", target="cpu")
    report = tank("verify", bundle, "--json")
    assert report["passed"] and report["whole"][-1]["prefill"] > 1e-2
    model.model.layers[1].block_sparse_moe.experts.down_proj.data[3] *= 1.1
    model.save_pretrained(tmp_path / "other")
    assert "blk.1.ffn_exps has an error" in tank("verify", bundle, "--against", tmp_path / "other", status=1)


def test_the_program_does_not_grow_with_the_experts(tmp_path):
    sizes = []
    for count in (4, 40):
        write_family(tmp_path / str(count), "mixtral", num_local_experts=count, num_hidden_layers=1)
        text = (tank_export.export(tmp_path / str(count), tmp_path / "out") / "model.mlir").read_text()
        sizes.append((len(re.findall("util.global private", text)), len(text.splitlines())))
    assert sizes[0][0] == sizes[1][0] and sizes[1][1] < 1.01 * sizes[0][1]
