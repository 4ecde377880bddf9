"""A compiled model with recurrent state, in everything that the engine does, against transformers."""

import pytest

import tank_export
import tank_runtime
from support.adapters import write_adapter
from support.family_toys import build_family, reference_logits, seeded_tokens, write_family
from support.references import TOKENS, distance, greedy, ours
from tank_runtime.bundle import sizing
from tank_runtime.engine import Request

LONG = seeded_tokens(70)


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return build_family(tmp_path_factory.mktemp("net"), "qwen3_5_moe_text")


@pytest.fixture(scope="module", params=["qwen3_5_moe_text", "nemotron_h", "lfm2_moe"])
def hybrid(request, tmp_path_factory):
    """There is one for each kind of recurrent layer."""
    if request.param == "qwen3_5_moe_text":
        return request.getfixturevalue("net")
    return build_family(tmp_path_factory.mktemp("hybrid"), request.param)


@pytest.mark.parametrize("piece", [3, 16, 128])
def test_logits_however_the_prompt_is_cut(hybrid, piece, monkeypatch):
    monkeypatch.setattr(sizing, "step_size", lambda *_: piece)
    model = tank_runtime.load(hybrid.bundle, max_batch=1)
    assert distance(model.logits(LONG), reference_logits(hybrid.model, LONG)) < 1e-4
    assert model.generate([LONG], 5, ignore_eos=True)[0].token_ids == greedy(hybrid.model, LONG, 5)


def test_replies_with_a_stage_for_each_layer(hybrid):
    prompts, devices = (
        [LONG[:count] for count in (1, 8, 21, 30)],
        ["cpu"] * hybrid.model.config.num_hidden_layers,
    )
    replies = tank_runtime.load(hybrid.bundle, 20, devices=devices).generate(prompts, 9, ignore_eos=True)
    assert [reply.token_ids for reply in replies] == [greedy(hybrid.model, prompt, 9) for prompt in prompts]


@pytest.mark.parametrize("speculate", [None, "itself"])
def test_replies_with_preemption_and_from_the_prefix_cache(hybrid, speculate):
    """The prompts end before, at and after the end of a page, and two are the same."""
    prompts = [LONG[:count] for count in (1, 7, 8, 8, 21, 30)]
    expected = [greedy(hybrid.model, prompt, 14) for prompt in prompts]
    model = tank_runtime.load(
        hybrid.bundle, 20, speculate=hybrid.bundle if speculate == "itself" else speculate
    )
    if speculate:
        model.engine.speculation.draft_budget = None
    for _ in range(2):
        assert [reply.token_ids for reply in model.generate(prompts, 14, ignore_eos=True)] == expected
    assert model.engine.scheduler.preemptions > 0 and model.engine.scheduler.cached_tokens > 0
    assert speculate != "itself" or model.engine.speculation.counts.accepted > 20
    followed = prompts[-1] + expected[-1] + [5]
    assert model.generate([followed], 6, ignore_eos=True)[0].token_ids == greedy(hybrid.model, followed, 6)


def test_choices_that_share_a_prompt_keep_their_own_states(net):
    together, alone = (tank_runtime.load(net.bundle, 40, prefix_cache=shared) for shared in (True, False))
    together._session.overlaps, engine = True, together.engine
    together.generate([LONG[:21]], 1)
    choices = engine.prepare_choices(Request(LONG[:21], 12, 1.0, ignore_eos=True), range(4))
    engine.add(*choices)
    engine.run_until(lambda: not engine.busy)
    replies = [alone.generate([LONG[:21]], 12, 1.0, seed=seed, ignore_eos=True)[0] for seed in range(4)]
    assert [each.token_ids for each in choices] == [each.token_ids for each in replies]
    assert {each.cached_tokens for each in choices} == {20} and len({each.text for each in replies}) == 4


def test_an_adapter_on_the_delta_nets(net, tmp_path):
    targets = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj"]
    adapter = write_adapter(net.model, tmp_path / "a", r=4, lora_alpha=32, target_modules=targets)
    model = tank_runtime.load(net.bundle, adapters={"a": adapter.folder})
    assert distance(model.logits(TOKENS, adapter="a"), adapter.logits) < 1e-4
    assert distance(model.logits(TOKENS), adapter.logits) > 0.05

    file = tank_export.convert(net.folder, tmp_path / "toy.gguf")
    merged = tank_export.convert(file, tmp_path / "merged.irpa", merge_lora=adapter.folder)
    assert distance(ours(merged), adapter.logits) < 1e-4


def test_verify_passes_and_finds_a_fault_in_the_state(net, tank, tmp_path):
    assert tank("verify", net.bundle, "--json")["passed"]
    other = write_family(tmp_path, "qwen3_5_moe_text")
    other.model.layers[2].linear_attn.A_log.data += 0.3
    other.save_pretrained(tmp_path)
    assert "blk.2.delta_net has an error" in tank("verify", net.bundle, "--against", tmp_path, status=1)


def test_inspect_gives_the_bytes_of_each_pool(net, tank):
    pools = {pool["kind"]: pool for pool in tank("inspect", net.bundle, "--json")["pools"]}
    assert pools["recurrent"]["page_bytes"] == 2 * (4 * 16 * 16 + 4 * 128) * 4
    assert pools["paged_kv"]["bytes_a_token"] == 2 * net.model.config.num_key_value_heads * 32 * 4
