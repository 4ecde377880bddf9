"""Quantized forms of the families that fuse or name their tensors in unusual ways, and what they refuse."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch

import tank_export
from sharktank_like.drafters import mtp
from sharktank_like.model.eager import sequence_step
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from sharktank_like.sources.source import Source
from support.family_toys import reference_logits, write_family
from support.head_toys import add_nemotron_mtp
from support.packed_toys import write_packed
from support.published import LAYOUTS, publish
from support.published_toys import write_published
from support.references import TOKENS, distance, ours
from support.toys import edit_config
from tank_runtime.errors import SourceError

#: Quantizers leave these alone, as they have too few rows for a block or a word.
NARROW = ("lm_head", "in_proj_ba", "shared_expert_gate")


def toy(folder, family, **settings):
    return SimpleNamespace(folder=folder / "toy", model=write_family(folder / "toy", family, **settings))


def widened(source, tmp_path):
    return ours(tank_export.convert(source, tmp_path / "wide.irpa", quant="none"))


def test_qwen3_nexts_block_scales_follow_their_rows(tmp_path):
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    layout = dataclasses.replace(LAYOUTS["compressed-tensors blocks"], wide=NARROW)
    model = publish(toy(tmp_path, "qwen3_next", **sizes), layout, tmp_path / "in", round_inputs=False)
    assert open_source(tmp_path / "in").formats["blk.0.attn_gate"].block == (32, 64)
    assert distance(widened(tmp_path / "in", tmp_path), reference_logits(model, TOKENS)) < 1e-5


def test_blocks_that_span_two_of_qwen3_nexts_linears_are_refused(tmp_path):
    layout = dataclasses.replace(LAYOUTS["compressed-tensors blocks"], wide=NARROW)
    publish(toy(tmp_path, "qwen3_next"), layout, tmp_path / "in")
    with pytest.raises(SourceError, match=r"in_proj_qkvz\.weight_scale .* cannot be split"):
        open_source(tmp_path / "in")


def test_nemotron_in_modelopts_fp8_with_scales_for_its_cache(tmp_path):
    model = publish(toy(tmp_path, "nemotron_h"), LAYOUTS["modelopt"], tmp_path / "in", round_inputs=False)
    assert {"blk.0.ssm_in", "blk.1.ffn_up_shexp", "blk.2.attn_k"} <= open_source(
        tmp_path / "in"
    ).formats.keys()
    assert distance(widened(tmp_path / "in", tmp_path), reference_logits(model, TOKENS)) < 1e-5


@torch.no_grad()
def test_nemotrons_mtp_head_has_two_layers(tmp_path):
    model, ids = write_family(tmp_path, "nemotron_h", moe_latent_size=64), torch.tensor([TOKENS[:12]])
    hidden, features = add_nemotron_mtp(tmp_path, model), model.model(ids).last_hidden_state
    head = Transformer(mtp.read(Source(tmp_path)))
    step = sequence_step(TOKENS[:12], [1], head.new_pools(2), 0, head.layout.parts)
    step.extras["features"] = features[0]
    logits, _ = head.config.draft(head, step, torch.arange(12, dtype=torch.int32))
    torch.testing.assert_close(logits, model.lm_head(hidden(features, ids))[0], atol=1e-4, rtol=0)


def test_kimi_k2_5_has_its_quantization_in_its_text_config(tmp_path):
    wrapper = SimpleNamespace(folder=tmp_path / "toy", model=write_published(tmp_path / "toy", "Kimi K2.5"))
    layout = dataclasses.replace(LAYOUTS["compressed-tensors dynamic"], wide=("lm_head", "vision", "mm_"))
    model = publish(wrapper, layout, tmp_path / "in", round_inputs=False)
    config = json.loads((tmp_path / "in/config.json").read_text())
    text = config["text_config"] | {"quantization_config": config["quantization_config"]}
    edit_config(tmp_path / "in", ["quantization_config"], text_config=text)
    assert "blk.0.attn_q_a" in open_source(tmp_path / "in").formats
    assert distance(widened(tmp_path / "in", tmp_path), reference_logits(model, TOKENS)) < 1e-5


def test_qwen3_nexts_packed_linears_stay_packed(tmp_path):
    model = write_packed(toy(tmp_path, "qwen3_next"), "W4A16, asymmetric", tmp_path / "in")
    assert {"blk.0.attn_qkv", "blk.0.ssm_alpha"} <= open_source(tmp_path / "in").formats.keys()
    assert distance(ours(tmp_path / "in"), reference_logits(model, TOKENS)) < 1e-5


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "lfm2_moe"])
def test_a_quantized_gguf_file_means_its_values(tmp_path, family):
    file = tank_export.convert(toy(tmp_path, family).folder, tmp_path / "toy.gguf", gguf_type="q8_0")
    assert any(name.startswith("blk.0.s") for name in open_source(file).formats)
    wide = tank_export.convert(file, tmp_path / "wide.irpa", quant="none", dtype="f32")
    assert distance(ours(file), ours(wide)) < 1e-5 and distance(ours(file), ours(tmp_path / "toy")) < 0.2


@pytest.mark.parametrize("scheme", ["fp8-static", "int4"])
def test_calibration_reaches_latent_experts_without_a_gate(tmp_path, scheme):
    source = toy(tmp_path, "nemotron_h", moe_latent_size=64).folder
    (text := tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 10)
    stored = open_source(tank_export.convert(source, tmp_path / "out.irpa", quant=scheme, calibration=text))
    errors = stored.quantization_errors()
    for name in ("blk.0.ssm_in", "blk.1.ffn_latent_down", "blk.1.ffn_up_exps", "blk.1.ffn_down_exps"):
        assert 0 < errors[name]["output_error"] < 0.15


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("nemotron_h", {"time_step_limit": [0.001, 100.0]}, "time_step_limit"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"layers_block_type": ["mamba", "moe", "conv", "mamba"]}, "layers_block_type"),
        ("nemotron_h", {"n_groups": 3}, "cannot form 3 groups"),
        ("granitemoehybrid", {"layer_types": ["mamba"] * 3}, "leave one to attention"),
        ("qwen3_next", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
    ],
)
def test_what_cannot_be_followed_is_named(tmp_path, family, changes, named):
    write_family(tmp_path, family)
    edit_config(tmp_path, **changes)
    with pytest.raises(SourceError, match=named):
        open_source(tmp_path)
