"""A compiled DeepSeek V3, which caches latents, against transformers."""

import pytest

import tank_export
import tank_runtime
from sharktank_like.sources.opening import open_source
from support.adapters import write_adapter
from support.family_toys import build_family, reference_logits, seeded_tokens, write_family
from support.references import TOKENS, distance, greedy, ours, typical_distance
from support.toys import edit_config
from tank_runtime.errors import SourceError

LONG = seeded_tokens(70)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return build_family(tmp_path_factory.mktemp("deep"), "deepseek_v3")


def test_replies_with_preemption_and_from_the_prefix_cache(deep):
    prompts, model = [LONG[:count] for count in (1, 8, 21, 30)], tank_runtime.load(deep.bundle, 20)
    assert distance(model.logits(LONG), reference_logits(deep.model, LONG)) < 1e-4
    expected = [greedy(deep.model, prompt, 20) for prompt in prompts]
    for _ in range(2):
        assert [reply.token_ids for reply in model.generate(prompts, 20, ignore_eos=True)] == expected
    assert model.engine.scheduler.preemptions > 0 and model.engine.scheduler.cached_tokens > 0


def test_the_cache_holds_latents_and_verify_reads_them(deep, tank):
    (pool,) = tank("inspect", deep.bundle, "--json")["pools"]
    assert (pool["kind"], pool["bytes_a_token"]) == ("latent", 2 * (32 + 8) * 4)
    assert tank("verify", deep.bundle, "--json")["passed"]


def test_adapters(deep, tmp_path):
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    adapter = write_adapter(deep.model, tmp_path / "a", r=4, lora_alpha=32, target_modules=targets)
    model = tank_runtime.load(deep.bundle, adapters={"a": adapter.folder})
    assert distance(model.logits(TOKENS, adapter="a"), adapter.logits) < 1e-4
    assert distance(model.logits(TOKENS), adapter.logits) > 0.05
    within = write_adapter(deep.model, tmp_path / "b", r=4, lora_alpha=32, target_modules=["kv_b_proj"])
    model = tank_runtime.load(deep.bundle, adapters={"b": within.folder})
    assert distance(model.logits(TOKENS, adapter="b"), within.logits) < 1e-4
    assert distance(model.logits(TOKENS), within.logits) > 0.05


@pytest.mark.parametrize("scheme", ["fp8-static", "int8"])
def test_quantizing_leaves_the_expansion_wide(deep, tmp_path, scheme):
    file = tank_export.convert(deep.folder, tmp_path / "out.irpa", quant=scheme)
    formats = open_source(file).formats
    assert "blk.1.attn_q_b" in formats and "blk.1.attn_kv_b" not in formats
    assert typical_distance(ours(file), reference_logits(deep.model, TOKENS)) < 0.25


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"n_group": 3}, "3 groups"),
        ({"topk_group": 1}, "3 experts"),
    ],
)
def test_what_cannot_be_followed_is_named(tmp_path, changes, named):
    write_family(tmp_path, "deepseek_v3")
    edit_config(tmp_path, **changes)
    with pytest.raises(SourceError, match=named):
        open_source(tmp_path)
