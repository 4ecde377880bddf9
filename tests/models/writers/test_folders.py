"""Hugging Face folders from `tank convert --format hf`, loaded by transformers and read back."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tank_export
from sharktank_like import quantize
from sharktank_like.families import FAMILIES, registry
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from support.family_toys import (
    SCALINGS,
    TOYS,
    WRAPPERS,
    family_config,
    reference_logits,
    seeded_tokens,
    write_family,
    write_seeded,
    write_with_images,
)
from support.packed_toys import write_packed
from support.picture_toys import PICTURE_TYPES
from support.references import distance, typical_distance
from support.toys import edit_config, write_toy
from tank_runtime.errors import OptionError

TOKENS = seeded_tokens(40)
#: llama.cpp cannot run these toys as they are, so `tank convert` would refuse to write their GGUF form.
FOR_GGUF = {
    "olmo3": {"rope_parameters": None, "rope_scaling": SCALINGS["yarn"]},
    **{
        name: {"rope_parameters": SCALINGS["yarn"] | {"mscale": 0.7, "mscale_all_dim": 0.7}}
        for name in ("deepseek_v3", "deepseek_v32")
    },
    "qwen3_next": {"linear_value_head_dim": 16},
}


def to_folder(source, folder, **options):
    return tank_export.convert(source, folder, format="hf", **options)


def loaded(folder, dtype=torch.float32, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model.eval()


def saved(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def ours(source):
    return eager.logits(Transformer(open_source(source)), TOKENS)


def widened(source):
    checkpoint = quantize.dequantize(open_source(source), "f32")
    return {name: checkpoint.tensors[name + ".weight"].load() for name in checkpoint.config.matrices()}


def test_every_family_has_a_toy():
    # Kimi K2 is DeepSeek V3 under another name.
    assert FAMILIES.keys() - TOYS.keys() - WRAPPERS.keys() - PICTURE_TYPES == {"kimi_k2"}


@pytest.mark.parametrize("model_type", TOYS)
def test_every_family_goes_out_and_back_in(tmp_path, model_type):
    """Neither file in between holds the checkpoint's config.json."""
    model = write_family(tmp_path / "in", model_type, **FOR_GGUF.get(model_type, {}))
    expected, names = reference_logits(model, TOKENS), saved(tmp_path / "in").keys()
    for between in ("toy.irpa", "toy.gguf"):
        folder = to_folder(tank_export.convert(tmp_path / "in", tmp_path / between), tmp_path / "out")
        assert saved(folder).keys() == names
        torch.testing.assert_close(reference_logits(loaded(folder), TOKENS), expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(ours(folder), expected, atol=2e-4, rtol=0)
    packed = tank_export.convert(folder, tmp_path / "packed.irpa", quant="int4")
    folder = to_folder(packed, tmp_path / "packed")
    torch.testing.assert_close(ours(folder), ours(packed), atol=2e-4, rtol=0)
    torch.testing.assert_close(reference_logits(loaded(folder), TOKENS), ours(packed), atol=2e-4, rtol=0)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_each_rope_scaling_comes_back_from_gguf(tmp_path, scaling):
    model = write_family(
        tmp_path, "llama", rope_parameters=SCALINGS[scaling], mlp_bias=True, attention_bias=True
    )
    found = loaded(to_folder(tank_export.convert(tmp_path, tmp_path / "toy.gguf"), tmp_path / "out"))
    assert found.config.rope_parameters["rope_type"] == scaling
    torch.testing.assert_close(
        reference_logits(found, TOKENS), reference_logits(model, TOKENS), atol=2e-4, rtol=0
    )


def test_a_wrapper_gives_its_language_model(tmp_path):
    model = write_with_images(tmp_path / "in", "gemma3")
    found = loaded(to_folder(tmp_path / "in", tmp_path / "out"))
    torch.testing.assert_close(
        reference_logits(found, TOKENS), reference_logits(model, TOKENS), atol=2e-4, rtol=0
    )


#: Where activations are rounded, a tie may go either way, and so the logits agree less closely.
SCHEMES = {"fp8": 0.02, "fp8-static": 0.02, "fp8-block": 0.02, "fp8-weight": 1e-5, "int8": 1e-5, "int4": 1e-5}


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
@pytest.mark.parametrize("scheme", [*SCHEMES, "nvfp4"])
def test_transformers_gives_tanks_logits_for_each_scheme(tmp_path, model_type, scheme):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 4}
    write_family(tmp_path, model_type, **sizes)
    folder = to_folder(tmp_path, tmp_path / "out", quant=scheme, keep_unquantized="blk.0.ffn_down")
    assert len(open_source(folder).formats) == 13 and 0 < distance(ours(folder), ours(tmp_path)) < 0.5
    # compressed-tensors decodes NVFP4 only to bf16.
    model = loaded(folder, torch.bfloat16 if scheme == "nvfp4" else torch.float32)
    assert distance(reference_logits(model, TOKENS).float(), ours(folder)) < SCHEMES.get(scheme, 0.03)
    weight = model.model.layers[1].mlp.down_proj.weight
    if "fp8" not in scheme:
        assert torch.equal(weight.float(), widened(folder)["blk.1.ffn_down"])


@pytest.mark.parametrize(
    ("scheme", "suffix"), [("fp8-static", "weight_scale"), ("nvfp4", "weight_global_scale")]
)
def test_the_matrices_that_vllm_fuses_share_their_scale(tmp_path, scheme, suffix):
    write_family(tmp_path, "glm4_moe_lite")
    tensors = saved(to_folder(tmp_path, tmp_path / "out", quant=scheme))
    groups = [r"0\.self_attn\.(q_a_proj|kv_a_proj_with_mqa)", r"0\.mlp\.(gate|up)_proj"]
    for group in groups + [r"1\.mlp\.experts\.3\.(gate|up)_proj"] * (scheme == "nvfp4"):
        first, second = (tensors[name] for name in tensors if re.search(rf"{group}\.{suffix}$", name))
        assert first.shape == (1,) and first == second


@pytest.mark.parametrize("scheme", ["fp8", "fp8-static", "nvfp4"])
def test_quantized_experts_come_back(tmp_path, scheme, caplog):
    write_family(tmp_path, "qwen3_moe")
    folder, plain = to_folder(tmp_path, tmp_path / "out", quant=scheme), tmp_path / "plain.irpa"
    name = "blk.1.ffn_down_exps"
    assert torch.equal(
        widened(folder)[name], widened(tank_export.convert(tmp_path, plain, quant=scheme))[name]
    )
    if scheme == "nvfp4":
        assert "misreads their scales" in caplog.text
    else:  # transformers does not round the inputs of experts.
        assert typical_distance(reference_logits(loaded(folder), TOKENS), ours(folder)) < 0.15


def test_gpt_oss_keeps_its_mxfp4_through_gguf_and_back(tmp_path):
    write_family(tmp_path, "gpt_oss")
    first = tank_export.convert(tmp_path, tmp_path / "a.gguf", tensor_type="_exps=mxfp4")
    folder = to_folder(first, tmp_path / "out")
    assert saved(folder)["model.layers.0.mlp.experts.gate_up_proj_blocks"].shape == (5, 128, 3, 16)
    second = tank_export.convert(folder, tmp_path / "b.gguf", gguf_type="q4_k_m")
    name = "blk.1.ffn_up_exps"
    assert open_source(second).formats[name].storage == "mxfp4"
    assert torch.equal(widened(first)[name], widened(second)[name])
    # Otherwise transformers would look for kernels on the hub.
    model = loaded(folder, torch.bfloat16, quantization_config=transformers.Mxfp4Config(dequantize=True))
    found = model.model.layers[1].mlp.experts.gate_up_proj
    assert torch.equal(found[..., 1::2].mT.flatten(0, 1).float(), widened(first)[name])


def test_q4_0_becomes_int4_with_its_codes_and_a_bf16_model_gets_bf16_scales(tmp_path):
    write_toy(tmp_path, dtype=torch.bfloat16)
    file = tank_export.convert(tmp_path, tmp_path / "a.gguf", gguf_type="q4_0")
    name = "blk.0.attn_q"
    assert torch.equal(widened(to_folder(file, tmp_path / "kept", quant="int4"))[name], widened(file)[name])
    tensors = saved(to_folder(tmp_path, tmp_path / "out", quant="int8"))
    assert {tensors[name].dtype for name in tensors if name.endswith("_scale")} == {torch.bfloat16}


def test_kv_scales_are_written_when_asked_for(toy, tmp_path):
    folder = to_folder(toy.folder, tmp_path / "out", quant="fp8", kv_dtype="fp8")
    assert open_source(folder).has_kv_scales and loaded(folder).model.layers[1].self_attn.k_scale > 0


def test_shards_the_tokenizer_and_the_generation_config(toy, tmp_path, monkeypatch):
    source = shutil.copytree(toy.folder, tmp_path / "in")
    (source / "generation_config.json").write_text('{"temperature": 0.7, "top_k": 5, "eos_token_id": [2, 9]}')
    monkeypatch.setattr("sharktank_like.writers.folder.SHARD_BYTES", 300_000)
    folder = to_folder(tank_export.convert(source, tmp_path / "toy.gguf"), tmp_path / "out")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    assert all(torch.equal(tensor, saved(folder)[name]) for name, tensor in saved(source).items())
    settings = loaded(folder).generation_config
    assert (settings.do_sample, settings.temperature, settings.top_k, settings.eos_token_id) == (
        True,
        0.7,
        5,
        [2, 9],
    )
    before, after = (transformers.AutoTokenizer.from_pretrained(each) for each in (source, folder))
    chat = [{"role": "user", "content": "Hello world, café 12"}]
    assert after.apply_chat_template(chat) == before.apply_chat_template(chat) and after("A b") == before(
        "A b"
    )

    (folder / "README.md").write_text("mine")
    monkeypatch.undo()
    to_folder(source, folder)
    assert {file.name for file in folder.glob("[mR]*")} == {"model.safetensors", "README.md"}


def test_an_embedding_model_keeps_its_pooling(tmp_path):
    write_seeded(tmp_path, transformers.AutoModel.from_config(family_config("qwen3")))
    before, after = (
        open_source(each).assets["pooling.json"] for each in (tmp_path, to_folder(tmp_path, tmp_path / "out"))
    )
    assert before == after
    assert not any(
        transformers.AutoModel.from_pretrained(tmp_path / "out", output_loading_info=True)[1].values()
    )


@pytest.mark.parametrize(
    ("name", "options", "bound"),
    [
        ("out", {"format": "hf"}, 1e-5),
        ("out", {"format": "hf", "quant": "int8"}, 0.03),
        ("out.gguf", {"gguf_type": "q6_k"}, 0.05),
    ],
)
def test_an_adapter_is_merged(tmp_path, name, options, bound):
    peft = pytest.importorskip("peft")
    plain = reference_logits(model := write_toy(tmp_path / "in"), TOKENS)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "lora")
    output = tank_export.convert(tmp_path / "in", tmp_path / name, merge_lora=tmp_path / "lora", **options)
    expected = reference_logits(adapted, TOKENS)
    assert distance(ours(output), expected) < bound < 0.2 < distance(plain, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "fp6"}, "has no fp6. Use one of fp8, "),
        ({"head_quant": "int8"}, "--head-quant does not apply"),
        ({"gguf_type": "q4_0"}, "--gguf-type does not apply"),
        ({"quant": "int4", "group_size": 64}, "needs whole groups"),
        ({"format": "onnx"}, "--format must be hf"),
    ],
)
def test_what_a_folder_cannot_hold_is_refused(toy, tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        tank_export.convert(toy.folder, tmp_path / "out", **{"format": "hf"} | options)
    assert not list(tmp_path.iterdir())


def test_a_fused_matrix_must_have_one_format(tmp_path):
    write_family(tmp_path, "phi3")
    with pytest.raises(OptionError, match="qkv_proj is one matrix"):
        to_folder(tmp_path, tmp_path / "out", quant="int8", keep_unquantized="attn_k")


def test_a_family_that_does_not_undo_its_reading_is_refused(toy, tmp_path, monkeypatch):
    def adapt(config, tensors):
        return {name: tensor.map(lambda t: 2 * t) for name, tensor in tensors.items()}

    monkeypatch.setattr(registry, "REGISTERED", {})
    llama = FAMILIES["llama"]
    registry.register_family(
        "doubled", type(llama)(llama.model_class, llama.config_class, llama.read_config, llama.modules, adapt)
    )
    edit_config(shutil.copytree(toy.folder, tmp_path / "in"), model_type="doubled")
    with pytest.raises(OptionError, match="does not say how to save"):
        to_folder(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_only_an_earlier_output_is_replaced(toy, tmp_path):
    folder, theirs = to_folder(toy.folder, tmp_path / "out"), shutil.copytree(toy.folder, tmp_path / "theirs")
    (tmp_path / "link").symlink_to(folder)
    for source, output in (
        (toy.folder, theirs),
        (toy.folder, tmp_path),
        (folder, folder),
        (tmp_path / "link", folder),
    ):
        with pytest.raises(OptionError, match="Choose another output"):
            to_folder(source, output, quant="int4")
    assert not open_source(folder).formats and not open_source(theirs).formats


@pytest.mark.parametrize(("name", "kind"), [("AWQ", "q4_1"), ("W4A16", "q4_0"), ("NVFP4", None)])
def test_another_tools_checkpoint_keeps_its_codes_in_both_outputs(toy, tmp_path, name, kind):
    write_packed(toy, name, tmp_path / "in")
    folder, exact = to_folder(tmp_path / "in", tmp_path / "out"), widened(tmp_path / "in")["blk.1.attn_k"]
    assert len(open_source(folder).formats) == 14
    torch.testing.assert_close(widened(folder)["blk.1.attn_k"], exact, atol=0, rtol=1e-6)
    if kind:
        assert distance(reference_logits(loaded(folder), TOKENS), ours(tmp_path / "in")) < 0.003
        file = tank_export.convert(tmp_path / "in", tmp_path / "out.gguf")
        assert open_source(file).formats["blk.1.attn_k"].storage == kind
        assert distance(widened(file)["blk.1.attn_k"], exact) < 0.002
