"""The eager model, read from a Hugging Face folder, against transformers."""

import json

import pytest
import torch

from sharktank_like.layers import Numerics
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from support.toys import write_toy

TOKENS = torch.randint(3, 320, (200,), generator=torch.Generator().manual_seed(0)).tolist()
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "grouped queries": {},
    "one key head for each query head": {"num_key_value_heads": 6},
    "llama3 scaling": {"rope_parameters": LLAMA3},
    "tied embeddings": {"tie_word_embeddings": True},
    "shards": {"max_shard_size": "100KB"},
    "head_dim unlike hidden / heads": {"head_dim": 24},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "gelu": {"hidden_act": "gelu_pytorch_tanh"},
    "bf16 weights": {"dtype": torch.bfloat16},
}


def ours(folder):
    return eager.logits(Transformer(open_source(folder)), TOKENS)


@torch.no_grad()
def theirs(model, tokens=TOKENS):
    return model(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_those_of_transformers(tmp_path, variant):
    model = write_toy(tmp_path, **VARIANTS[variant])
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (variant == "shards")
    torch.testing.assert_close(ours(tmp_path), theirs(model), atol=1e-4, rtol=0)


def test_old_and_new_rope_settings_agree_and_matter_at_late_positions(tmp_path):
    expected = theirs(write_toy(tmp_path, rope_parameters=LLAMA3))
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config["rope_theta"] = scaling.pop("rope_theta")
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_scaling": scaling}))
    torch.testing.assert_close(ours(tmp_path), expected, atol=1e-4, rtol=0)

    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_scaling": None}))
    assert (ours(tmp_path) - expected)[-20:].abs().max() > 1


@pytest.mark.parametrize("page_size", [1, 7, 32])
@pytest.mark.parametrize("past_the_page", [-1, 0, 1])
def test_decoding_from_the_cache_is_an_uncached_run(tmp_path, page_size, past_the_page):
    prompt = 2 * page_size + past_the_page
    expected = theirs(write_toy(tmp_path), TOKENS[: prompt + 3])
    model = Transformer(open_source(tmp_path), Numerics(page_size=page_size))
    cache, pages = [pool.fill_(torch.nan) for pool in model.new_pools(8)], [5, 2, 7, 1, 6, 3]
    rows = [model.forward(eager.sequence_step(TOKENS[:prompt], pages, cache))]
    for position in range(prompt, prompt + 3):
        rows.append(model.forward(eager.sequence_step([TOKENS[position]], pages, cache, position)))
    torch.testing.assert_close(torch.cat(rows), expected, atol=1e-4, rtol=0)
