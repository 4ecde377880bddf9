"""GGUF files from `tank convert`, run by llama.cpp and read back, against transformers."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers

import tank_export
from sharktank_like.families import FAMILIES
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from support.family_toys import (
    ORIGINAL,
    SCALINGS,
    TOYS,
    WINDOW,
    family_config,
    longrope,
    reference_logits,
    seeded_tokens,
    write_family,
    write_seeded,
)
from support.gguf_toys import DEEPSEEK
from support.gguf_vocabularies import llama_logits
from tank_runtime import load_tokenizer
from tank_runtime.errors import OptionError

TOKENS = seeded_tokens(80)
CASES = {
    **{name: (name, {}) for name in TOYS if FAMILIES[name].gguf and "index_topk" not in TOYS[name]},
    # llama.cpp truncates YaRN whatever the file says.
    "gpt_oss": ("gpt_oss", {"rope_parameters": SCALINGS["yarn"]}),
    "olmo3": ("olmo3", {"rope_parameters": None, "rope_scaling": SCALINGS["yarn"]}),
    **{f"llama, {name}": ("llama", {"rope_parameters": rope}) for name, rope in SCALINGS.items()},
    "llama, tied, with biases": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "glm4_moe_lite": ("glm4_moe_lite", {"qk_nope_head_dim": 32, "q_lora_rank": None}),
    # llama.cpp's delta nets have keys and values of one size.
    "qwen3_next": ("qwen3_next", {"linear_value_head_dim": 16}),
    # In Q8_0, tokens that go to other experts would hide the format's own error.
    "minimax_m2": ("minimax_m2", {"num_experts_per_tok": 5}),
    "gemma4, dense": ("gemma4_text", {"enable_moe_block": False, "attention_k_eq_v": False}),
    "qwen3, yarn": ("qwen3", {"rope_parameters": SCALINGS["yarn"] | {"attention_factor": 1.5}}),
    "phi3, longrope": (
        "phi3",
        {"rope_parameters": longrope(6), "original_max_position_embeddings": ORIGINAL},
    ),
}
#: The length of the logits' error over that of the logits. llama.cpp also rounds activations and its cache.
BOUNDS = {"f32": 0.002, "f16": 0.005, "bf16": 0.03, "q8_0": 0.06}


@pytest.fixture(scope="module", params=CASES)
def family(request, tmp_path_factory):
    folder, (model_type, overrides) = tmp_path_factory.mktemp("family"), CASES[request.param]
    return folder, write_family(folder, model_type, **overrides)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_family(folder, "llama")
    return folder


@pytest.mark.parametrize("kind", BOUNDS)
def test_llama_cpp_gives_the_logits_of_transformers(family, kind, tmp_path):
    folder, model = family
    file = tank_export.convert(folder, tmp_path / "toy.gguf", gguf_type=kind)
    matrices = (t for t in gguf.GGUFReader(file).tensors if len(t.shape) > 1 and t.name.endswith("weight"))
    in_f32 = ("ffn_gate_inp", "ssm_conv1d", "ssm_norm", "shortconv.conv")
    assert {t.tensor_type.name for t in matrices if not any(n in t.name for n in in_f32)} == {kind.upper()}
    # llama.cpp applies no window to these two.
    tokens = TOKENS[:WINDOW] if model.config.model_type in ("mistral", "mixtral") else TOKENS
    if kind != "f32" and "linear_attention" in getattr(model.config, "layer_types", ()):
        pytest.skip("A toy's recurrent state carries one token's rounding to all later ones.")
    expected = reference_logits(model, tokens).numpy()
    errors = np.linalg.norm(llama_logits(file, tokens) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # Rounding sends a few tokens to other experts.
    error = (
        np.median(errors)
        if any("experts" in name for name in model.state_dict())
        else np.sqrt(np.mean(errors**2))
    )
    assert error < BOUNDS[kind]


def test_a_written_file_is_a_source(family, tmp_path):
    folder, model = family
    checkpoint = open_source(tank_export.convert(folder, tmp_path / "toy.gguf"))
    ours = eager.logits(Transformer(checkpoint), TOKENS)
    torch.testing.assert_close(ours, reference_logits(model, TOKENS), atol=1e-4, rtol=0)


def test_a_window_that_llama_cpp_ignores_limits_its_context_and_not_ours(tmp_path):
    write_family(tmp_path, "mistral")
    file = tank_export.convert(tmp_path, tmp_path / "toy.gguf")
    assert gguf.GGUFReader(file).fields["llama.context_length"].contents() == WINDOW
    assert open_source(file).config.max_seq_len == open_source(tmp_path).config.max_seq_len > WINDOW


def test_the_settings_of_an_embedding_model_come_back(tmp_path):
    write_seeded(tmp_path, transformers.AutoModel.from_config(family_config("qwen3")))
    before = open_source(tmp_path).assets["pooling.json"]
    after = open_source(tank_export.convert(tmp_path, tmp_path / "toy.gguf")).assets["pooling.json"]
    assert after == before and json.loads(after)["headless"]


@pytest.mark.parametrize("model_type", ["smollm3", "qwen3_5_moe_text"])
def test_what_llama_cpps_converter_spells_differently(model_type, tmp_path):
    model = write_family(tmp_path, model_type)
    source = gguf.GGUFReader(tank_export.convert(tmp_path, tmp_path / "ours.gguf"))
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", source.fields["general.architecture"].contents())
    for key, field in source.fields.items():
        if key.startswith(writer.arch):
            writer.add_key_value(key, field.contents(), *field.types)
    tensors = {t.name: t.data[None] if "inp_shexp" in t.name else t.data for t in source.tensors}
    if model_type == "smollm3":
        writer.add_array("smollm3.attention.rope_pattern", [True, True, True, False])
    else:
        for fused, *parts in (
            ("attn_qkv_gate", "attn_qkv", "attn_gate"),
            ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        ):
            tensors[f"blk.2.{fused}.weight"] = np.vstack(
                [tensors.pop(f"blk.2.{part}.weight") for part in parts]
            )
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    (
        writer.write_header_to_file(),
        writer.write_kv_data_to_file(),
        writer.write_tensors_to_file(),
        writer.close(),
    )
    ours = eager.logits(Transformer(open_source(tmp_path / "theirs.gguf")), TOKENS)
    torch.testing.assert_close(ours, reference_logits(model, TOKENS), atol=1e-4, rtol=0)


def test_the_tokenizer_and_the_eos_ids_come_back(llama, tmp_path):
    file = tank_export.convert(llama, tmp_path / "toy.gguf", gguf_type="q8_0")
    checkpoint = open_source(tank_export.convert(file, tmp_path / "toy.irpa", quant="fp8-static"))
    for name, data in checkpoint.assets.items():
        (tmp_path / name).write_bytes(data)
    before, after, text = load_tokenizer(llama), load_tokenizer(tmp_path), "Hello world, café 12"
    assert after.encode(text, add_special_tokens=True) == before.encode(text, add_special_tokens=True)
    assert after.templates == before.templates != {}
    assert checkpoint.config.eos_token_ids == (2,)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.gguf", {"quant": "fp8"}, "--quant does not apply"),
        ("out.gguf", {"gguf_type": "q8_0", "dtype": "f16"}, "Give one of them"),
        ("out.irpa", {"gguf_type": "q8_0"}, "--gguf-type applies only"),
    ],
)
def test_options_that_do_not_apply_are_refused(name, options, message, llama, tmp_path):
    with pytest.raises(OptionError, match=message):
        tank_export.convert(llama, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}, "activation"),
        ("olmo3", {}, "another RoPE theta"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "shared caches"),
        ("deepseek_v3", {}, "YaRN whose mscale"),
    ],
)
def test_a_model_that_llama_cpp_would_run_wrongly_is_refused(tmp_path, model_type, settings, named):
    write_family(tmp_path, model_type, **settings)
    with pytest.raises(OptionError, match=f"llama.cpp cannot run .* with {named}"):
        tank_export.convert(tmp_path, tmp_path / "out.gguf")


def test_a_failure_halfway_leaves_the_earlier_file(tmp_path):
    model = write_family(tmp_path / "toy", "llama")
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = 1e6
    model.save_pretrained(tmp_path / "toy")
    (file := tmp_path / "out.gguf").write_bytes(b"earlier")
    with pytest.raises(OptionError, match=r"blk\.1\.ffn_down"):
        tank_export.convert(tmp_path / "toy", file, gguf_type="f16")
    assert file.read_bytes() == b"earlier" and len(list(tmp_path.iterdir())) == 2
