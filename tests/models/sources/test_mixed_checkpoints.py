"""Checkpoints in which single modules are wide, or have other settings than the rest."""

import copy
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import tank_export
from sharktank_like.drafters import mtp
from sharktank_like.sources.opening import open_source
from sharktank_like.sources.source import Source
from support.family_toys import Apart, reference_logits, write_family
from support.head_toys import add_mtp
from support.packed_toys import compressed, edit, gptq
from support.published import LAYOUTS, publish
from support.references import TOKENS, distance, ours

EXPERT, STACK = "model.layers.1.mlp.experts.3.up_proj", "blk.1.ffn_up_exps"


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    model = write_family(folder, "qwen3_moe")
    for layer in model.model.layers:
        layer.mlp.experts = Apart(layer.mlp.experts)
    return SimpleNamespace(folder=folder, model=model)


def graft(folder, model, donor_folder, donor, module):
    """Gives a checkpoint and its model one module of another."""
    kept, given = (load_file(each / "model.safetensors") for each in (folder, donor_folder))
    tensors = {name: tensor for name, tensor in kept.items() if not name.startswith(f"{module}.")}
    tensors |= {name: tensor for name, tensor in given.items() if name.startswith(f"{module}.")}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    model.set_submodule(module, copy.deepcopy(donor.get_submodule(module)))


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_same_weights(folder, model):
    wide = tank_export.convert(folder, folder / "wide.irpa", quant="none")
    assert distance(ours(wide), reference_logits(model, TOKENS)) < 1e-5


def write(toy, kind, folder):
    if kind in LAYOUTS:
        return publish(toy, LAYOUTS[kind], folder, round_inputs=False)
    preset, _, group = kind.partition("/")
    shape = {"group_size": int(group)} if group else {"strategy": "channel", "group_size": None}
    return compressed(toy, folder, preset, **shape)


@pytest.mark.parametrize(
    ("other", "storage"),
    [({"bits": 8, "group": 64}, "int8_zeros"), ({"bits": 2, "sym": True}, "int4_zeros")],
    ids=str,
)
def test_experts_with_other_integers_stay_packed(sparse, tmp_path, other, storage):
    options = {"convention": "gptq_v2", "desc_act": True}
    model = gptq(sparse, tmp_path / "in", **options)
    graft(
        tmp_path / "in",
        model,
        tmp_path / "other",
        gptq(sparse, tmp_path / "other", **options, **other),
        EXPERT,
    )
    edit(tmp_path / "in", dynamic={"+:.*": {"bits": other["bits"], "group_size": other.get("group", 32)}})
    assert open_source(tmp_path / "in").formats[STACK].storage == storage
    assert_same_weights(tmp_path / "in", model)


@pytest.mark.parametrize("kind", ["W4A16/32", "MXFP4A16/32", "compressed-tensors dynamic"])
def test_a_wide_expert_widens_its_stack_alone(sparse, tmp_path, kind, caplog):
    model = write(sparse, kind, tmp_path)
    graft(tmp_path, model, sparse.folder, sparse.model, EXPERT)
    formats = open_source(tmp_path).formats
    assert STACK not in formats and {"blk.1.ffn_gate_exps", "blk.0.ffn_up_exps"} <= formats.keys()
    assert "experts.*.up_proj differ in format" in caplog.text
    assert_same_weights(tmp_path, model)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("W4A16", "W8A16"),
        ("W4A16/32", "W4A16_ASYM/32"),
        ("W4A16/32", "W8A16/16"),
        ("W8A8", "MXFP8A16/32"),
        ("compressed-tensors dynamic", "compressed-tensors weights and head"),
        ("compressed-tensors blocks", "compressed-tensors static"),
        ("compressed-tensors dynamic", "W4A16/32"),
    ],
)
def test_groups_of_compressed_tensors(toy, tmp_path, first, second):
    """k has the second scheme and v is wide, so that the three of a fused projection all differ."""
    model, donor = write(toy, first, tmp_path / "in"), write(toy, second, tmp_path / "other")
    graft(tmp_path / "in", model, tmp_path / "other", donor, "model.layers.0.self_attn.k_proj")
    graft(tmp_path / "in", model, toy.folder, toy.model, "model.layers.0.self_attn.v_proj")
    groups = {
        name: next(iter(settings(tmp_path / name)["config_groups"].values())) for name in ("in", "other")
    }
    edit(tmp_path / "in", config_groups=groups, format="mixed-precision")
    formats = open_source(tmp_path / "in").formats
    assert formats["blk.0.attn_k"] == open_source(tmp_path / "other").formats["blk.0.attn_k"]
    assert "blk.0.attn_q" in formats and "blk.0.attn_v" not in formats
    assert_same_weights(tmp_path / "in", model)


def _as_int8(weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    codes = (weight / scale).round().to(torch.int8)
    return {"weight": codes, "weight_scale": scale}, codes * scale


def _as_fp8(weight):
    scale = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


@pytest.mark.parametrize("family", ["phi3", "gemma4_text", "qwen3_next", "nemotron_h", "glm_moe_dsa"])
def test_any_module_may_have_any_format(tmp_path, family):
    """Routers, embeddings and heads too. Over the three rounds, each module is stored in each way."""
    write_family(tmp_path / "wide", family)
    saved = load_file(tmp_path / "wide/model.safetensors")
    names = [
        name for name, t in saved.items() if name.endswith(".weight") and t.ndim == 2 and t.shape[1] % 32 == 0
    ]
    groups = {
        kind: {"weights": {"type": kind, "num_bits": 8, "strategy": "channel"}} for kind in ("int", "float")
    }
    for turn in range(3):
        folder, stored, meant = shutil.copytree(tmp_path / "wide", tmp_path / str(turn)), {}, dict(saved)
        for i, name in enumerate(names):
            if store := (_as_int8, _as_fp8, None)[(i + turn) % 3]:
                parts, meant[name] = store(saved[name])
                stored |= {name.removesuffix("weight") + key: tensor for key, tensor in parts.items()}
        edit(
            folder,
            saved | stored,
            quant_method="compressed-tensors",
            format="mixed-precision",
            config_groups=groups,
        )
        save_file(meant, tmp_path / "wide/model.safetensors")
        kept = tank_export.convert(folder, folder / "kept.irpa")
        assert open_source(kept).formats and distance(ours(kept), ours(tmp_path / "wide")) < 1e-4


def test_kv_scales_in_only_some_layers_are_left_out(toy, tmp_path, caplog):
    publish(toy, LAYOUTS["modelopt"], tmp_path)
    assert open_source(tmp_path).has_kv_scales
    saved = load_file(tmp_path / "model.safetensors")
    kept = {
        name: t for name, t in saved.items() if not (".1." in name and name.endswith(("k_scale", "v_scale")))
    }
    save_file(kept, tmp_path / "model.safetensors")
    assert not open_source(tmp_path).has_kv_scales and "leaves out the KV scales" in caplog.text


def test_a_wide_head_for_further_tokens_beside_a_packed_model(tmp_path):
    model = write_family(tmp_path / "toy", "qwen3_5_text")
    gptq(SimpleNamespace(folder=tmp_path / "toy", model=model), tmp_path / "in")
    add_mtp(tmp_path / "in", model)
    assert open_source(tmp_path / "in").formats and not mtp.read(Source(tmp_path / "in")).formats
