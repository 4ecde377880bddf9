"""Quantized checkpoints with latent attention, laid out as their makers publish them."""

import json
from types import SimpleNamespace

import pytest
import torch

import tank_export
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from support.family_toys import Apart, reference_logits, seeded_tokens, write_family
from support.packed_toys import edit, write_packed
from support.published import LAYOUTS, publish

TOKENS = seeded_tokens(24)


def write_toy(folder, family, **overrides):
    model = write_family(folder, family, **overrides)
    model.model.layers[1].mlp.experts = Apart(model.model.layers[1].mlp.experts)
    return SimpleNamespace(folder=folder, model=model)


def assert_same_when_widened(folder, model):
    wide = open_source(tank_export.convert(folder, folder / "wide.irpa", quant="none"))
    logits = eager.logits(Transformer(wide), TOKENS)
    torch.testing.assert_close(logits, reference_logits(model, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["compressed-tensors static", "modelopt", "AWQ", "W4A16, asymmetric"])
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe_lite"])
def test_quantized_checkpoints_mean_the_same(tmp_path, family, name):
    toy, folder = write_toy(tmp_path / "toy", family), tmp_path / "in"
    model = publish(toy, LAYOUTS[name], folder, False) if name in LAYOUTS else write_packed(toy, name, folder)
    assert "blk.1.attn_kv_a_mqa" in open_source(folder).formats
    assert_same_when_widened(folder, model)


def test_deepseeks_own_layout(tmp_path, caplog):
    """Its code in `auto_map`, a head for further tokens, and a latent that ends within a block of scales."""
    toy, folder = write_toy(tmp_path / "toy", "deepseek_v3", kv_lora_rank=160), tmp_path / "in"
    model = publish(toy, LAYOUTS["fp8 blocks"], folder, round_inputs=False)
    head = {f"model.layers.2.{name}.weight": torch.ones(96) for name in ("enorm", "shared_head.norm")}
    edit(folder, head, scale_fmt="ue8m0")
    code = {"AutoModel": "DeepseekV3Model", "AutoModelForCausalLM": "DeepseekV3ForCausalLM"}
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {key: f"modeling_deepseek.{name}" for key, name in code.items()}
    (folder / "config.json").write_text(json.dumps(config))
    assert open_source(folder).tensors["blk.0.attn_kv_a_mqa.weight:d"].type.shape == (2, 1)
    assert_same_when_widened(folder, model)
    assert "mtp head is left out" in caplog.text
