"""The presets against the models that transformers builds from the published settings."""

import math

import pytest
import torch
import transformers

from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.locate import presets
from sharktank_like.tensor_names import CODES, WEIGHT
from support.published_toys import yarn
from tank_export.building.describing import describe_model
from tank_export.building.plan import make_plan
from tank_runtime.bundle.sizing import sequence_bytes

KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def published(model_type, sizes, kv_heads, theta, factor=None, **more):
    rope = {"rope_type": "default", "rope_theta": theta}
    if factor:
        rope |= {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        rope["original_max_position_embeddings"], more["max_position_embeddings"] = 8192, 131072
    more |= dict(zip(KEYS, sizes, strict=True), num_key_value_heads=kv_heads, rope_parameters=rope)
    return transformers.AutoConfig.for_model(model_type, **more)


LLAMA_8B = published("llama", (128256, 4096, 14336, 32, 32), 8, 5e5, 8.0), 8_030_261_248
QWEN_30B = published("qwen3_moe", (151936, 2048, 6144, 48, 32), 4, 1e6, head_dim=128), 30_532_122_624
MODELS = {
    "llama-2-7b-fp6": (published("llama", (32000, 4096, 11008, 32, 32), 32, 1e4), 6_738_415_616),
    "llama-3.1-8b": LLAMA_8B,
    "llama-3.1-8b-fp8": LLAMA_8B,
    "llama-3.1-8b-q4_k_m": LLAMA_8B,
    "llama-3.1-70b": (published("llama", (128256, 8192, 28672, 80, 64), 8, 5e5, 8.0), 70_553_706_496),
    "llama-3.2-1b": (
        published("llama", (128256, 2048, 8192, 16, 32), 8, 5e5, 32.0, tie_word_embeddings=True),
        1_235_814_400,
    ),
    "glm-4.7-flash": (transformers.Glm4MoeLiteConfig(rope_parameters={"rope_theta": 1e6}), 29_943_390_976),
    "deepseek-v3.2": (
        transformers.DeepseekV32Config(rope_parameters={"rope_theta": 1e4} | yarn(40.0, 4096)),
        671_877_929_216,
    ),
    "gpt-oss-120b": (transformers.GptOssConfig(), 116_829_156_672),
    "gpt-oss-20b": (transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32), 20_914_757_184),
    "qwen3-30b-a3b": QWEN_30B,
    "qwen3-30b-a3b-q4_k": QWEN_30B,
    "qwen3-235b-a22b-q4_k": (
        published(
            "qwen3_moe", (151936, 4096, 12288, 94, 64), 4, 1e6, head_dim=128, moe_intermediate_size=1536
        ),
        235_093_634_560,
    ),
    "qwen3.5-4b": (
        published("qwen3_5_text", (248320, 2560, 9216, 32, 16), 4, 1e7, tie_word_embeddings=True),
        4_205_751_296,
    ),
    "qwen3-next-80b-a3b": (transformers.Qwen3NextConfig(rope_parameters={"rope_theta": 1e7}), 79_674_391_296),
    "qwen3-8b": (published("qwen3", (151936, 4096, 12288, 36, 32), 8, 1e6), 8_190_735_360),
}


@pytest.mark.parametrize("name", sorted(set(presets()) - {"gemma-4-e2b", "nemotron-3-nano"}))
def test_parameter_counts_and_rope_are_those_of_transformers(name):
    config, count = MODELS[name]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    checkpoint = make_plan(name, {}, compiled=False).checkpoint
    checkpoint.check(name)
    biases = sum(x.numel() for key, x in model.named_buffers() if "e_score_correction" in key)
    assert model.num_parameters() == count
    assert sum(map(math.prod, checkpoint.config.tensor_shapes().values())) == count + biases
    frequencies = torch.tensor(checkpoint.config.rope.table().frequencies)
    torch.testing.assert_close(frequencies, type(model.model.rotary_emb)(config).inv_freq, rtol=1e-6, atol=0)


def test_the_nemotron_preset():
    config = transformers.NemotronHConfig(
        hidden_size=2688, num_key_value_heads=2, mamba_num_heads=64, n_routed_experts=128,
        num_experts_per_tok=6, moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712,
        hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    )  # fmt: skip
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    ours = make_plan("nemotron-3-nano", {}, compiled=False).checkpoint.config
    assert ours.parameter_counts()[0] == sum(tensor.numel() for tensor in model.state_dict().values())
    assert ours.attention_layers == tuple(i for i, kind in enumerate(config.layer_types) if "full" in kind)


def test_the_gemma_4_preset():
    kinds = (["sliding_attention"] * 4 + ["full_attention"]) * 7
    config = transformers.Gemma4TextConfig(
        hidden_size=1536, intermediate_size=6144, num_hidden_layers=35, num_key_value_heads=1,
        layer_types=kinds, num_kv_shared_layers=20, use_double_wide_mlp=True,
    )  # fmt: skip
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    ours, ropes = (
        make_plan("gemma-4-e2b", {}, compiled=False).checkpoint.config,
        type(model.model.rotary_emb)(config),
    )
    # transformers keeps each layer's scalar as a buffer.
    assert ours.parameter_counts()[0] == model.num_parameters() + 35
    for layer, kind in enumerate(kinds):
        frequencies = torch.tensor(ours.attention(layer).rope.frequencies)
        torch.testing.assert_close(frequencies, getattr(ropes, f"{kind}_inv_freq"), rtol=1e-6, atol=0)


def test_the_fp6_preset_takes_six_bits_for_a_weight():
    tensors = make_plan("llama-2-7b-fp6", {}, compiled=False).checkpoint.tensors
    assert tensors["blk.31.ffn_down" + CODES].type.nbytes == 4096 * 11008 * 6 // 8
    assert tensors["output" + WEIGHT].type.dtype == "f16"


def test_gemma_3_at_32768_tokens_takes_under_a_third_of_a_whole_cache(tmp_path):
    (tmp_path / "4b.toml").write_text(f"""
        [model]
        architecture = "gemma3_text"
        vocab_size = 262208
        hidden_size = 2560
        intermediate_size = 10240
        layers = 34
        heads = 8
        kv_heads = 4
        head_dim = 256
        norm_eps = 1e-6
        max_seq_len = 32768
        window = 1024
        windowed_layers = {[layer for layer in range(34) if layer % 6 != 5]}
        window_rope = {{theta = 1e4, dim = 256}}
        rope = {{theta = 1e6, dim = 256}}
        [weights]
        dtype = "bf16"
    """)
    plan = make_plan(tmp_path / "4b.toml", {"target": "sm_90"}, compiled=False)
    pools = describe_model(Transformer(plan.checkpoint, plan.numerics), ()).pools
    whole = 32768 * 34 * 2 * 4 * 256 * 2
    assert whole * 5 / 34 < sum(sequence_bytes(pool, 32768, 2048) for pool in pools) < whole / 3
