"""AWQ, GPTQ, compressed-tensors and ModelOpt checkpoints, against transformers on dequantized weights."""

import json
import os
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

import tank_export
from sharktank_like import quantize
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources import hub
from sharktank_like.sources.opening import open_source
from support.family_toys import reference_logits, seeded_tokens, write_family
from support.packed_toys import PACKINGS, edit, gptq, write_packed
from tank_runtime.errors import SourceError

TOKENS, Q = seeded_tokens(24), "model.layers.1.self_attn.q_proj"


def assert_same_model(source, model, rounded=False):
    """compressed-tensors rounds NVFP4's values to bf16."""
    checkpoint = open_source(source)
    down = quantize.dequantize(checkpoint, "f32").tensors["blk.1.ffn_down.weight"].load()
    torch.testing.assert_close(down, model.model.layers[1].mlp.down_proj.weight, atol=0, rtol=2**-7 * rounded)
    logits = eager.logits(Transformer(checkpoint), TOKENS)
    torch.testing.assert_close(logits, reference_logits(model, TOKENS), atol=0.1 if rounded else 1e-4, rtol=0)


@pytest.mark.parametrize("name", PACKINGS)
def test_weights_stay_packed_and_mean_the_same(toy, tmp_path, name):
    model = write_packed(toy, name, tmp_path / "in")
    file = tank_export.convert(tmp_path / "in", tmp_path / "out.irpa")
    assert_same_model(file, model, rounded="NVFP4" in name)
    stored, saved = open_source(file), load_file(tmp_path / "in/model.safetensors")
    assert len(stored.formats) == 14
    ours = sum(t.type.nbytes for key, t in stored.tensors.items() if key.startswith("blk."))
    assert ours <= 1.15 * sum(t.nbytes for key, t in saved.items() if ".layers." in key)


@pytest.mark.parametrize("name", ["AWQ", "GPTQ, desc_act", "W4A16, asymmetric", "NVFP4"])
@pytest.mark.parametrize("family", ["phi3", "qwen2"])
def test_fused_projections_and_biases(tmp_path, family, name):
    toy = SimpleNamespace(folder=tmp_path / "toy", model=write_family(tmp_path / "toy", family))
    model = write_packed(toy, name, tmp_path / "in")
    assert_same_model(tmp_path / "in", model, rounded=name == "NVFP4")


def test_gptq_as_autogptq_saved_it(toy, tmp_path):
    """Its settings are in a file of their own, and every linear has a bias of zeros."""
    model = gptq(toy, tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    edit(tmp_path, {k.replace("scales", "bias"): 0 * v[0] for k, v in saved.items() if k.endswith("scales")})
    config = json.loads((tmp_path / "config.json").read_text())
    settings = {
        k: v for k, v in config.pop("quantization_config").items() if k in ("bits", "group_size", "sym")
    }
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_model(tmp_path, model)


def test_gptq_with_other_settings_for_some_modules(toy, tmp_path):
    model, finer = gptq(toy, tmp_path / "4"), gptq(toy, tmp_path / "8", bits=8, group=64)
    model.model.layers[1].mlp = finer.model.layers[1].mlp
    tensors = {k: v for k, v in load_file(tmp_path / "8/model.safetensors").items() if "1.mlp" in k}
    edit(tmp_path / "4", tensors, dynamic={r"+:.*\.1\.mlp.*": {"bits": 8, "group_size": 64}})
    assert_same_model(tmp_path / "4", model)


@pytest.mark.skipif("TANK_REAL_MODEL" not in os.environ, reason="Set TANK_REAL_MODEL to a Llama's hub id.")
@pytest.mark.parametrize("name", ["W4A16", "W4A16, asymmetric", "W8A16", "W8A8", "MXFP4", "NVFP4"])
def test_a_real_model_as_compressed_tensors_writes_it(tmp_path, name):
    folder = hub.download(os.environ["TANK_REAL_MODEL"])
    real = SimpleNamespace(folder=folder, model=transformers.AutoModelForCausalLM.from_pretrained(folder))
    model = write_packed(real, name, tmp_path).float()
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(topics["assert"])[:64]
    ours, theirs = eager.logits(Transformer(open_source(tmp_path)), tokens), reference_logits(model, tokens)
    # The library rounds each weight that it decompresses to the model's 16 bits.
    assert F.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean") < 1e-3


def full(shape, value, dtype=torch.int32):
    return torch.full(shape, value, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "tensors", "settings", "named"),
    [
        ("AWQ", {"qzeros": None}, {}, f"{Q}.qzeros is missing"),
        ("AWQ", {"scales": full((3, 96), torch.nan, torch.half)}, {}, f"{Q} is damaged"),
        ("AWQ", {"weight": torch.ones(96, 96)}, {}, f"{Q} has both"),
        ("AWQ", {"scales_2": torch.ones(1)}, {}, f"has {Q}.scales_2"),
        ("AWQ", {}, {"group_size": 128}, "qzeros is i32.*calls for"),
        ("AWQ", {}, {"version": "gemv"}, "version is 'gemv'"),
        ("AWQ", {}, {"bits": 3}, "bits is 3"),
        ("AWQ", {}, {"quant_method": "bitsandbytes"}, "calls for weight.quant_state"),
        ("AWQ", {}, {"quant_method": "gptq"}, "Check that the config belongs|multiple of 32"),
        ("GPTQ", {"qzeros": full((3, 12), -1)}, {}, f"{Q}.qzeros .* ambiguous"),
        ("GPTQ", {"g_idx": full((96,), 1)}, {}, f"{Q}: its g_idx"),
        ("GPTQ", {"bias": torch.ones(96)}, {}, f"has {Q}.bias"),
        ("GPTQ", {}, {"bits": 7}, "bits is 7"),
        ("GPTQ", {}, {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("GPTQ, desc_act", {"g_idx": None}, {}, f"{Q}.g_idx is missing"),
        ("GPTQ, symmetric, a short last group", {}, {"checkpoint_format": "gptq_v2"}, "other convention"),
        ("W4A16", {"weight_shape": torch.tensor([96, 90])}, {}, f"{Q}.weight_shape"),
        ("W4A16", {"weight_zero_point": full((96, 3), 1, torch.int8)}, {}, "says symmetric"),
        ("W4A16", {}, {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("W4A16, asymmetric", {"weight_zero_point": None}, {}, f"{Q}.weight_zero_point is missing"),
        ("MXFP4", {"weight_scale": full((96, 3), 255, torch.uint8)}, {}, f"{Q} is damaged"),
        ("NVFP4", {"weight_global_scale": torch.zeros(1)}, {}, f"{Q}.weight_global_scale is not positive"),
        ("NVFP4", {"weight_global_scale": None}, {}, f"{Q}.weight_global_scale is missing"),
    ],
)
def test_a_damaged_or_unknown_variant_is_named_and_nothing_is_written(
    toy, tmp_path, name, tensors, settings, named
):
    write_packed(toy, name, tmp_path / "in")
    edit(tmp_path / "in", {f"{Q}.{key}": value for key, value in tensors.items()}, **settings)
    with pytest.raises(SourceError, match=named):
        tank_export.convert(tmp_path / "in", tmp_path / "out.irpa")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
