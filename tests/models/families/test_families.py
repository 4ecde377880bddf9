"""Each family and RoPE scaling, read from safetensors, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import tank_export
import tank_runtime
from sharktank_like.families import FAMILIES
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from support.family_toys import (
    ORIGINAL,
    SCALINGS,
    TOYS,
    WINDOW,
    WRAPPERS,
    longrope,
    reference_logits,
    seeded_tokens,
    write_family,
    write_with_images,
)
from support.picture_toys import PICTURE_TYPES
from support.published_toys import OLMO_3, write_published
from support.toys import edit_config
from tank_export.building.plan import make_plan
from tank_runtime.device.weights import load_program
from tank_runtime.errors import OptionError, SourceError

TOKENS = seeded_tokens(100)
CLOSE = {"atol": 1e-4, "rtol": 0}
LATER_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
PHI3_LONG = {"rope_parameters": longrope(6), "original_max_position_embeddings": ORIGINAL}


def ours(folder, tokens=TOKENS):
    return eager.logits(Transformer(open_source(folder)), tokens)


def test_every_family_has_a_toy():
    assert FAMILIES.keys() == TOYS.keys() | WRAPPERS.keys() | PICTURE_TYPES | {"kimi_k2"}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in TOYS),
        ("mistral", {"sliding_window": None, "head_dim": 24}),
        ("qwen2", LATER_WINDOW),
        ("qwen2", {"sliding_window": WINDOW, "max_window_layers": 0, "tie_word_embeddings": True}),
        ("qwen3", LATER_WINDOW | {"attention_bias": True}),
        ("phi3", {"partial_rotary_factor": 1.0, "sliding_window": WINDOW}),
        ("gemma3_text", {"attention_bias": True, "tie_word_embeddings": False}),
        ("qwen3_moe", {"norm_topk_prob": False, "attention_bias": True, "mlp_only_layers": [1]}),
        (
            "qwen3_moe",
            {
                "num_hidden_layers": 4,
                "decoder_sparse_step": 2,
                "use_sliding_window": True,
                "sliding_window": WINDOW,
            },
        ),
        ("granitemoe", {"attention_bias": True, "tie_word_embeddings": True, "num_experts_per_tok": 5}),
        ("gemma4_text", {"enable_moe_block": False, "attention_k_eq_v": False, "attention_bias": True}),
        (
            "gemma4_text",
            {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "tie_word_embeddings": True},
        ),
        ("granite", {"mlp_bias": True, "attention_bias": True}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0], "use_sliding_window": True, "sliding_window": WINDOW}),
        ("qwen3_5_text", {"linear_value_head_dim": 24, "linear_conv_kernel_dim": 3, "attention_bias": True}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("glm4_moe_lite", {"attention_bias": True, "mlp_layer_types": ["sparse", "dense"]}),
        ("nemotron_h", {"hybrid_override_pattern": "*-ME", "moe_latent_size": 48, "use_bias": True}),
        ("nemotron_h", {"hybrid_override_pattern": "M-*-", "mlp_bias": True, "use_conv_bias": False}),
        (
            "granitemoehybrid",
            {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 3},
        ),
        ("granitemoehybrid", {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}),
        ("lfm2", {"layer_types": None, "full_attn_idxs": [0], "conv_bias": True, "conv_L_cache": 5}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 0.7}),
        ("glm4_moe", {"use_qk_norm": False, "norm_topk_prob": False, "first_k_dense_replace": 0}),
        ("gpt_oss", {"swiglu_limit": 0.8, "swiglu_alpha": 3.0, "attention_bias": False}),
    ],
    ids=str,
)
def test_logits(tmp_path, family, settings):
    model = write_family(tmp_path, family, **settings)
    torch.testing.assert_close(ours(tmp_path), reference_logits(model, TOKENS), **CLOSE)


@pytest.mark.parametrize(
    "rope",
    [
        *SCALINGS.values(),
        SCALINGS["yarn"] | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False},
        SCALINGS["yarn"] | {"mscale": 2.0, "mscale_all_dim": 0.5},
        SCALINGS["yarn"] | {"attention_factor": 0.8},
        SCALINGS["longrope"] | {"attention_factor": 0.8},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scalings_apply_and_matter(tmp_path, rope):
    expected = reference_logits(write_family(tmp_path, "llama", rope_parameters=rope), TOKENS)
    torch.testing.assert_close(ours(tmp_path), expected, **CLOSE)
    edit_config(tmp_path, without=["rope_parameters"])
    assert (ours(tmp_path) - expected).abs().max() > 0.1


def test_longrope_on_both_sides_of_its_switch(tmp_path):
    model = write_family(tmp_path, "phi3", **PHI3_LONG)
    short, long = (reference_logits(model, TOKENS[:length]) for length in (ORIGINAL, ORIGINAL + 1))
    assert (long[:ORIGINAL] - short).abs().max() > 0.1
    torch.testing.assert_close(ours(tmp_path, TOKENS[:ORIGINAL]), short, **CLOSE)
    torch.testing.assert_close(ours(tmp_path, TOKENS[: ORIGINAL + 1]), long, **CLOSE)


def test_the_manifest_says_where_longrope_switches(tmp_path):
    write_family(tmp_path / "toy", "phi3", num_hidden_layers=1, **PHI3_LONG)
    tank_export.export(str(tmp_path / "toy"), tmp_path / "bundle", target="cpu", batch_sizes=(1,))
    assert json.loads((tmp_path / "bundle/manifest.json").read_text())["model"]["rope_switch"] == ORIGINAL


#: Settings as the makers' checkpoints spell them, from before `rope_parameters` and `layer_types`.
PUBLISHED = {
    "mistral": {"rope_theta": 1e6, "sliding_window": None},
    "qwen2": {
        "rope_theta": 1e6,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
        "sliding_window": WINDOW,
        "max_window_layers": 1,
    },
    "qwen3": {"rope_theta": 1000000, "rope_scaling": None, **LATER_WINDOW},
    "phi3": {
        "rope_theta": 10000.0,
        "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 6, "long_factor": [1, 2, 3, 4, 5, 6]},
        "original_max_position_embeddings": ORIGINAL,
        "sliding_window": 262144,
        "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
    },
    "gemma3_text": {
        "rope_theta": 5e5,
        "rope_local_base_freq": 500,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        "sliding_window_pattern": 3,
    },
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_older_spellings(tmp_path, family):
    write_family(tmp_path, family)
    edit_config(tmp_path, ["rope_parameters", "layer_types", "_sliding_window_pattern"], **PUBLISHED[family])
    (tmp_path / "modeling_phi3.py").write_text("raise AssertionError('A checkpoint was run.')")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=False)
    torch.testing.assert_close(ours(tmp_path), reference_logits(model, TOKENS), **CLOSE)


def test_olmo_3_with_one_flat_table_of_rope_settings(tmp_path):
    """transformers 5.3 saves it so. The scaling is for the full layers alone, as in the published config."""
    model = write_published(tmp_path, "Olmo 3")
    flat = OLMO_3["rope_scaling"] | {"rope_theta": OLMO_3["rope_theta"]}
    edit_config(tmp_path, ["rope_scaling", "rope_theta"], rope_parameters=flat)
    torch.testing.assert_close(ours(tmp_path), reference_logits(model, TOKENS), **CLOSE)
    edit_config(tmp_path, rope_parameters=flat | {"rope_theta": 1e3})
    config = open_source(tmp_path).config
    assert (config.rope.theta, config.window_rope.theta, config.window_rope.scaling) == (1e3, 1e3, "default")


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_language_model_of_a_model_that_reads_images(tmp_path, caplog, wrapper):
    model = write_with_images(tmp_path, wrapper)
    torch.testing.assert_close(ours(tmp_path), reference_logits(model, TOKENS), **CLOSE)
    assert "language model only" in caplog.text


@pytest.mark.parametrize("family", [*TOYS, *WRAPPERS])
def test_a_head_of_its_own_is_used_though_the_config_says_tied(tmp_path, family):
    write = write_with_images if family in WRAPPERS else write_family
    model = write(tmp_path, family, tie_word_embeddings=False)
    edit_config(tmp_path, tie_word_embeddings=True)
    theirs = type(model).from_pretrained(tmp_path)
    assert not torch.equal(theirs.lm_head.weight, theirs.get_input_embeddings().weight)
    torch.testing.assert_close(ours(tmp_path, TOKENS[:8]), reference_logits(theirs, TOKENS[:8]), **CLOSE)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_parameters": longrope(7)}, "8 positive factors"),
        ("mistral", {"sliding_window": -1}, "window"),
        ("qwen2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "layer_types"),
        ("phi3", {"num_key_value_heads": 3}, "qkv_proj"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "mine.Phi3ForCausalLM"}}, "auto_map"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_what_cannot_be_followed_is_named(tmp_path, family, changes, named):
    write_family(tmp_path, family)
    edit_config(tmp_path, **changes)
    with pytest.raises(SourceError, match=named):
        open_source(tmp_path)


def test_a_compiled_gemma_past_its_window(tmp_path):
    theirs = write_family(tmp_path / "toy", "gemma3_text", tie_word_embeddings=False)
    options = {"target": "cpu", "dtype": "f32", "page_size": 4, "batch_sizes": (1,)}
    tank_export.build(str(tmp_path / "toy"), tmp_path / "bundle", **options)
    model = tank_runtime.load(tmp_path / "bundle", kv_pages=14)  # 52 tokens, if no page were given back.
    np.testing.assert_allclose(model.logits(TOKENS), reference_logits(theirs, TOKENS).numpy(), **CLOSE)

    prompts = [TOKENS[:3], TOKENS[10 : 10 + WINDOW], TOKENS[40:85]]
    completions = model.generate(prompts, 3 * WINDOW, ignore_eos=True)
    # A toy with a tied head repeats its last token, which would hide a wrong window.
    assert len({token for completion in completions for token in completion.token_ids}) > 15
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = reference_logits(theirs, prompt + completion.token_ids[:-1])[len(prompt) - 1 :]
        assert completion.token_ids == logits.argmax(-1).tolist()
        assert len(completion.token_ids) == 3 * WINDOW

    for split in ([1, 2], [1, 1, 1]):
        staged = tank_runtime.load(tmp_path / "bundle", 30, devices=["cpu"] * len(split), layer_split=split)
        assert staged.generate(prompts, 3 * WINDOW, ignore_eos=True) == completions

    # Other hosts pass one cache, and whole pages.
    program = load_program(tmp_path / "bundle", model.manifest)
    ((elements, _),), arrays = model.manifest.model.tensors, ([TOKENS[:20]], [20], [[5, 1, 4, 2, 3]])
    given = [program.device.upload(np.array(array, np.int64), "i64") for array in arrays]
    (logits,) = program.run("prefill_bs1", *given, program.device.empty((6, elements), "f32"))
    assert elements == 3 * 2 * 2 * 4 * 32
    np.testing.assert_allclose(
        program.device.download(logits, np.float32)[0], model.logits(TOKENS[:20]), **CLOSE
    )


def test_gemmas_norms_stay_exact_in_a_narrow_dtype(tmp_path):
    write_family(tmp_path, "gemma3_text").bfloat16().save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")["model.norm.weight"]
    tensors = open_source(tank_export.convert(tmp_path, tmp_path / "toy.irpa", dtype="bf16")).tensors
    assert torch.equal(tensors["output_norm.weight"].load(), stored.float() + 1)


@pytest.mark.parametrize("family", TOYS)
def test_what_a_config_leaves_out_is_the_default_of_its_class(tmp_path, family):
    write_family(tmp_path, family, num_attention_heads=16, num_key_value_heads=8, hidden_size=384)
    eps = {"nemotron_h": "layer_norm_epsilon", "lfm2": "norm_eps", "lfm2_moe": "norm_eps"}.get(
        family, "rms_norm_eps"
    )
    edit_config(tmp_path, [eps, "max_position_embeddings"])
    if family == "mistral":
        edit_config(tmp_path, ["num_key_value_heads"])
    config, theirs = open_source(tmp_path).config, transformers.AutoConfig.from_pretrained(tmp_path)
    assert (config.norm_eps, config.max_seq_len) == (getattr(theirs, eps), theirs.max_position_embeddings)
    assert config.kv_heads == (1 if config.unquantized_matrices else theirs.to_dict()["num_key_value_heads"])


def test_attn_factor_multiplies_the_magnitude_of_yarn(tmp_path):
    """DeepSeek-R1-0528-Qwen3-8B's value cancels it."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    model = write_family(tmp_path, "qwen3", rope_parameters=yarn | {"attention_factor": 1.0})
    published = yarn | {"attn_factor": 0.8782488562869419, "extrapolation_factor": 1}
    edit_config(tmp_path, ["rope_parameters"], rope_scaling=published)
    torch.testing.assert_close(ours(tmp_path), reference_logits(model, TOKENS), **CLOSE)


@pytest.mark.parametrize(
    "scaling", [{"type": "yarn", "original_max_position_embeddings": 64}, {"type": "linear"}]
)
def test_a_scaling_that_is_added_to_a_config_extends_its_length(tmp_path, scaling):
    write_family(tmp_path, "qwen2", max_position_embeddings=64)
    edit_config(tmp_path, ["rope_parameters"], rope_scaling=scaling | {"factor": 4.0})
    plan, tokens = (
        make_plan(tmp_path, {"target": "cpu", "max_seq_len": 256}, compiled=False),
        seeded_tokens(256),
    )
    expected = reference_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tokens)
    assert plan.max_seq_len == 256
    torch.testing.assert_close(eager.logits(Transformer(plan.checkpoint), tokens), expected, **CLOSE)
    with pytest.raises(OptionError, match="256 positions"):
        make_plan(tmp_path, {"target": "cpu", "max_seq_len": 257}, compiled=False)
