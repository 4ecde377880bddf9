"""GGUF files that tank did not write, against transformers on the weights that they hold."""

import struct

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

import tank_export
from sharktank_like.fields import Fields
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.gguf.settings import read_config
from sharktank_like.sources.opening import open_source
from sharktank_like.sources.source import Source
from support.family_toys import ORIGINAL, SCALINGS, longrope, reference_logits, seeded_tokens, write_family
from support.gguf_toys import DEEPSEEK, WIDE_ROWS, write_foreign
from tank_export.building.cache_key import entry_path
from tank_runtime.errors import SourceError

TOKENS = seeded_tokens(80)
#: GGUF has no key for Gemma's attention scale, and puts full attention in each sixth layer.
GEMMA = {
    "query_pre_attn_scalar": 32,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
}
PLAIN_GEMMA_4 = {
    "enable_moe_block": False,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": True,
}
CASES = {
    "llama, 6 heads and 2 KV heads": ("llama", {}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
    **{f"llama, {name}": ("llama", {"rope_parameters": rope}) for name, rope in SCALINGS.items()},
    **{name: (name, {}) for name in ("mistral", "qwen2", "qwen3", "phi3")},
    "phi3, longrope": (
        "phi3",
        {"rope_parameters": longrope(6), "original_max_position_embeddings": ORIGINAL},
    ),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma4, with gate and up in one stack": ("gemma4_text", {}),
    "gemma4, dense": ("gemma4_text", PLAIN_GEMMA_4),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "glm4_moe_lite": ("glm4_moe_lite", {"q_lora_rank": None, "norm_topk_prob": False}),
}


def assert_same_logits(source, model, tokens=TOKENS):
    ours = eager.logits(Transformer(open_source(source, widen_to="f32")), tokens)
    torch.testing.assert_close(ours, reference_logits(model, tokens), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize("case", CASES)
def test_each_family(case, tmp_path):
    model = write_family(tmp_path, CASES[case][0], **CASES[case][1])
    file = write_foreign(tmp_path / "toy.gguf", model, lambda name: Type.Q5_1)
    assert_same_logits(file, model)
    if "longrope" in case:
        assert_same_logits(file, model, TOKENS[:ORIGINAL])


@pytest.mark.parametrize("kind", [Type.F16, Type.TQ2_0, Type.IQ2_S, Type.Q4_K])
def test_gate_and_up_in_one_stack_of_any_type(kind, tmp_path):
    model = write_family(tmp_path, "gemma4_text", hidden_size=256)
    file = write_foreign(tmp_path / "toy.gguf", model, lambda name: kind if "gate_up" in name else Type.F32)
    assert_same_logits(file, model)
    stack = open_source(file, widen_to="f32").weight_format("blk.0.ffn_up_exps").storage
    assert stack == {Type.TQ2_0: "f32"}.get(kind, kind.name.lower())


def test_gemma_4s_spare_tensors_and_wrong_settings(tmp_path, caplog):
    model, file = write_family(tmp_path, "gemma4_text"), tmp_path / "toy.gguf"
    spare = {"blk.3.attn_k.weight": (np.ones((32, 96), np.float32), Type.F32)}
    assert_same_logits(write_foreign(file, model, tensors=spare), model)
    assert "do not use their 1 tensors" in caplog.text
    for key, value in (
        ("attention.head_count_kv", [2, 1, 3, 1]),
        ("feed_forward_length", [160, 320, 320, 320]),
        ("attention.sliding_window_pattern", [True, False]),
        ("attention.value_length_swa", 8),
    ):
        with pytest.raises(SourceError, match=key):
            open_source(write_foreign(file, model, settings={f"gemma4.{key}": value}))
    for name in ("rope_freqs.weight", "blk.1.ffn_gate_up_exps.weight"):
        with pytest.raises(SourceError, match=name):
            open_source(write_foreign(file, model, tensors={name: (np.ones((2, 16), np.float32), Type.F32)}))


def test_the_latents_expansion_in_two_parts_and_a_nextn_layer(tmp_path, caplog):
    model, file = write_family(tmp_path, "deepseek_v3", **DEEPSEEK), tmp_path / "toy.gguf"
    changes = {"blk.2.nextn.enorm.weight": (np.ones(96, np.float32), Type.F32)}
    for i, layer in enumerate(model.model.layers):
        heads = layer.self_attn.kv_b_proj.weight.data.view(6, 48, 32)
        changes[f"blk.{i}.attn_kv_b.weight"] = None
        for name, part in (("k_b", heads[:, :32].mT), ("v_b", heads[:, 32:])):
            stored = gguf.quantize(part.contiguous().numpy(), Type.Q8_0), Type.Q8_0
            part.copy_(torch.tensor(gguf.dequantize(*stored)))
            changes[f"blk.{i}.attn_{name}.weight"] = stored
    lengths = {
        "key_length": 40,
        "value_length": 32,
        "key_length_mla": 40,
        "value_length_mla": 16,
        "head_count_kv": 1,
    }
    settings = {f"deepseek2.attention.{key}": value for key, value in lengths.items()}
    settings |= {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
    assert_same_logits(write_foreign(file, model, settings=settings, tensors=changes), model)
    assert "leaves out the 1 tensors of mtp" in caplog.text and "no kernels" not in caplog.text
    with pytest.raises(SourceError, match=r"blk\.1\.attn_k_b"):
        open_source(
            write_foreign(file, model, settings=settings, tensors=changes | {"blk.1.attn_v_b.weight": None})
        )
    with pytest.raises(SourceError, match="expert_gating_func must be 2"):
        open_source(write_foreign(file, model, settings={"deepseek2.expert_gating_func": 1}))


def test_mixed_types_are_each_read_by_their_own(tmp_path, caplog):
    def kind_of(name):
        own = {"attn_q": Type.Q4_K, "attn_v": Type.TQ2_0, "ffn_up": Type.BF16}.get(name.split(".")[-2])
        return Type.Q8_0 if name.startswith("blk.1") else own or Type.F16

    model = write_family(tmp_path, "llama", **WIDE_ROWS)
    file = write_foreign(tmp_path / "mixed.gguf", model, kind_of)
    assert_same_logits(tank_export.convert(file, tmp_path / "exact.irpa", dtype="f32"), model)
    default = open_source(tank_export.convert(file, tmp_path / "default.irpa"))
    assert default.dtype == default.tensors["blk.0.attn_v.weight"].type.dtype == "f16"
    assert {form.storage for form in default.formats.values()} == {"q4_k", "q8_0"}
    assert "holds TQ2_0 weights, for which tank has no kernels" in caplog.messages[-1]
    assert "to f16: from 4.22kB to 32.8kB" in caplog.messages[-1]
    error = eager.logits(Transformer(default), TOKENS) - reference_logits(model, TOKENS)
    assert error.abs().max() < 0.01


def test_every_type_that_the_package_unpacks(tmp_path):
    kinds = list(gguf.quants._type_traits)
    model = write_family(tmp_path, "qwen2", **WIDE_ROWS, num_hidden_layers=len(kinds) // 7 + 1)
    given = {}
    file = write_foreign(
        tmp_path / "all.gguf", model, lambda name: given.setdefault(name, kinds[len(given) % len(kinds)])
    )
    assert set(given.values()) == set(kinds)
    assert_same_logits(file, model)


def test_split_files(tmp_path, llama):
    write_foreign(tmp_path / "toy.gguf", llama, split_max_tensors=8, small_first_shard=True)
    first, second, third, _ = sorted(tmp_path.glob("toy-*-of-00004.gguf"))
    assert_same_logits(first, llama)
    with pytest.raises(SourceError, match="Give the first part"):
        open_source(second)
    entry = entry_path("toy", Source(first), {"target": "cpu"})
    third.write_bytes(second.read_bytes())
    assert entry_path("toy", Source(first), {"target": "cpu"}) != entry
    with pytest.raises(SourceError, match="is not part 3 of 4"):
        open_source(first)
    second.unlink()
    with pytest.raises(SourceError, match=second.name):
        open_source(first)
    with pytest.raises(SourceError, match="one of 4 parts"):
        open_source(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "mamba"),
        ("general.type", "adapter"),
        ("general.alignment", 0),
        ("llama.expert_group_count", 8),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.attention.causal", False),
        ("llama.attention.value_length", 8),
        ("llama.attention.head_count", [6, 3]),
        ("llama.attention.layer_norm_rms_epsilon", None),
        ("llama.rope.scaling.type", "dynamic"),
        ("llama.residual_scale", 0.5),
        ("llama.pooling_type", 4),
    ],
)
def test_unsupported_metadata_is_named(key, value, tmp_path, llama):
    with pytest.raises(SourceError, match=key):
        open_source(write_foreign(tmp_path / "toy.gguf", llama, settings={key: value}))


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("blk.0.attn_sinks.weight", (np.ones(6, np.float32), Type.F32)),
        ("blk.1.attn_q.bias", (np.ones(96, np.float32), Type.F32)),
        ("blk.1.ffn_up.weight", None),
        ("token_embd.weight", None),
        ("blk.0.attn_k.weight", (np.ones((96, 96), np.float32), Type.F32)),
        ("output_norm.weight", (np.ones(96, np.int32), Type.I32)),
        ("rope_freqs.weight", (np.ones(5, np.float32), Type.F32)),
        ("rope_factors_short.weight", (np.ones(8, np.float32), Type.F32)),
        ("blk.1.attn_q.weight", (np.full((96, 102), 255, np.uint8), Type.Q8_0)),
    ],
)
def test_a_wrong_tensor_is_named_and_nothing_is_left(name, entry, tmp_path, llama):
    file = write_foreign(tmp_path / "toy.gguf", llama, tensors={name: entry})
    with pytest.raises(SourceError, match=name):
        tank_export.convert(file, tmp_path / "out.irpa")
    assert list(tmp_path.iterdir()) == [file]


def test_truncated_files_and_absurd_sizes(tmp_path, llama):
    file = write_foreign(tmp_path / "toy.gguf", llama)
    data, huge = file.read_bytes(), struct.pack("<Q", 2**62)
    rank = data.index(b"token_embd.weight") + len("token_embd.weight")
    # The counts, a key's length, and a tensor's rank, width, type and offset.
    places = (8, 16, 24, rank - 3, rank + 4, rank + 16, rank + 24)
    array = struct.pack("<4sIQQQ1sII", b"GGUF", 3, 0, 1, 1, b"a", 9, 8) + huge + bytes(64)
    for damaged in (
        *(data[:size] for size in (0, 3, 20, 100, rank, len(data) // 2, len(data) - 1)),
        *(data[:at] + huge + data[at + 8 :] for at in places),
        array,
    ):
        file.write_bytes(damaged)
        with pytest.raises(SourceError, match=r"toy\.gguf"):
            open_source(file)


def test_any_damage_to_the_header_is_a_source_error(tmp_path, llama):
    file = write_foreign(tmp_path / "toy.gguf", llama)
    header, rng, refused = file.read_bytes()[: gguf.GGUFReader(file).data_offset], np.random.default_rng(0), 0
    for _ in range(300):
        damaged = bytearray(header)
        damaged[rng.integers(len(header))] = rng.integers(256)
        with file.open("r+b") as opened:
            opened.write(damaged)
        try:
            open_source(file)
        except SourceError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize("case", ["llama, tied, with biases", "qwen2", "qwen3", "gemma3"])
def test_a_fused_qkv_in_any_family(case, tmp_path):
    model = write_family(tmp_path, CASES[case][0], **CASES[case][1])
    apart = write_foreign(tmp_path / "apart.gguf", model, lambda name: Type.Q8_0)
    stored, changes = {tensor.name: tensor for tensor in gguf.GGUFReader(apart).tensors}, {}
    for name in (name for name in stored if ".attn_q." in name):
        parts = [name.replace("attn_q", f"attn_{part}") for part in "qkv"]
        joined = np.concatenate([stored[part].data for part in parts]), stored[name].tensor_type
        changes |= dict.fromkeys(parts) | {name.replace("attn_q", "attn_qkv"): joined}
    assert_same_logits(write_foreign(tmp_path / "fused.gguf", model, tensors=changes), model)


def test_deepseek_v3_has_groups_though_its_first_files_do_not_say_so(tmp_path):
    sizes = {"num_hidden_layers": 61, "first_k_dense_replace": 60, "n_routed_experts": 256}
    sizes |= {"hidden_size": 8, "intermediate_size": 8, "moe_intermediate_size": 8, "num_experts_per_tok": 8}
    model = write_family(tmp_path, "deepseek_v3", **sizes, n_group=8, topk_group=4, rope_parameters=None)
    settings = dict.fromkeys(("deepseek2.expert_group_count", "deepseek2.expert_group_used_count"))
    settings["deepseek2.leading_dense_block_count"] = 60
    assert_same_logits(write_foreign(tmp_path / "toy.gguf", model, settings=settings), model, TOKENS[:16])


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        ({}, 4096),
        ({"rope.freq_base": 1e6}, 0),
        ({"block_count": 48}, 0),
        ({"attention.sliding_window": 0}, 0),
    ],
)
def test_the_first_mistral_gets_the_window_that_the_converter_drops(changes, window):
    theirs = transformers.MistralConfig(max_position_embeddings=32768)
    settings = {
        "block_count": theirs.num_hidden_layers,
        "context_length": theirs.max_position_embeddings,
        "embedding_length": theirs.hidden_size,
        "feed_forward_length": theirs.intermediate_size,
        "attention.head_count": theirs.num_attention_heads,
        "attention.head_count_kv": theirs.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": theirs.rms_norm_eps,
        "rope.freq_base": theirs.rope_parameters["rope_theta"],
    }
    metadata = {f"llama.{key}": value for key, value in (settings | changes).items()}
    config, style = read_config(Fields(metadata | {"general.architecture": "llama"}, "mistral.gguf"), {})
    assert theirs.sliding_window == 4096
    assert (config.window, len(config.windowed_layers)) == (window, 32 if window else 0)
    if "attention.sliding_window" in changes:
        assert style.write(config, {})[0] == changes


def test_a_granite_without_rope_is_refused(tmp_path):
    settings = {"granite.attention.scale": 0.2, "granite.logit_scale": 1.5}
    settings["granite.rope.scaling.finetuned"] = False
    with pytest.raises(SourceError, match="turns RoPE off"):
        open_source(
            write_foreign(tmp_path / "toy.gguf", write_family(tmp_path, "granite"), settings=settings)
        )
