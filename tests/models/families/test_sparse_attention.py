"""Compiled models whose indexer picks 11 keys of up to 250, against transformers."""

import json
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

import tank_export
import tank_runtime
from sharktank_like.sources.opening import open_source
from support.adapters import write_adapter
from support.family_toys import reference_logits, seeded_tokens, write_family
from support.published_toys import mtp_head
from support.references import TOKENS, distance, greedy, ours
from support.toys import edit_config
from tank_runtime.errors import SourceError
from tank_runtime.text.calls.dsml import DSML
from tank_runtime.text.chat.dialect import Dialect
from tank_runtime.text.tokenization.loading import tokenizer_from_files

LONG = seeded_tokens(250)


@pytest.fixture(scope="module", params=["deepseek_v32", "glm_moe_dsa"])
def toy(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    model = write_family(folder, request.param)
    tensors = load_file(folder / "model.safetensors")
    tensors |= mtp_head(tensors, model.config.num_hidden_layers, request.param)
    save_file(tensors, folder / "model.safetensors")
    bundle = tank_export.build(folder, folder / "bundle", target="cpu", dtype="f32", page_size=4)
    return SimpleNamespace(model=model, bundle=bundle)


def test_replies_with_preemption_and_from_the_prefix_cache(toy):
    assert distance(tank_runtime.load(toy.bundle).logits(LONG), reference_logits(toy.model, LONG)) < 1e-4
    prompts, model = [LONG[:count] for count in (1, 8, 21, 30)], tank_runtime.load(toy.bundle, 20)
    expected = [greedy(toy.model, prompt, 20) for prompt in prompts]
    for _ in range(2):
        assert [reply.token_ids for reply in model.generate(prompts, 20, ignore_eos=True)] == expected
    assert model.engine.scheduler.preemptions > 0 and model.engine.scheduler.cached_tokens > 0


def test_a_stage_for_each_layer_hands_on_the_picks(toy):
    model = tank_runtime.load(toy.bundle, devices=["cpu"] * toy.model.config.num_hidden_layers)
    assert (model.logits(LONG) == tank_runtime.load(toy.bundle).logits(LONG)).all()


@pytest.mark.parametrize("kind", ["mtp", "ngram", "itself"])
def test_replies_with_speculation(toy, kind):
    prompts = [LONG[:5], LONG[:14] * 2]
    model = tank_runtime.load(
        toy.bundle, 40, speculate=toy.bundle if kind == "itself" else kind, draft_tokens=3
    )
    model.engine.speculation.draft_budget = None
    replies = model.generate(prompts, 24, ignore_eos=True)
    assert [reply.token_ids for reply in replies] == [greedy(toy.model, prompt, 24) for prompt in prompts]
    assert model.engine.speculation.counts.proposed > 0


def test_the_cache_holds_the_indexers_keys_and_verify_passes(toy, tank):
    (pool,) = tank("inspect", toy.bundle, "--json")["pools"]
    assert pool["bytes_a_token"] == toy.model.config.num_hidden_layers * (32 + 8 + 32) * 4
    assert tank("verify", toy.bundle, "--json")["passed"]


def test_an_adapter_on_the_indexer_and_the_expansion(toy, tmp_path):
    targets = ["wq_b", "wk", "kv_b_proj"]
    adapter = write_adapter(toy.model, tmp_path, r=4, lora_alpha=32, target_modules=targets)
    model = tank_runtime.load(toy.bundle, adapters={"a": adapter.folder})
    assert distance(model.logits(TOKENS, adapter="a"), adapter.logits) < 1e-4


def test_the_picks_matter(tmp_path):
    expected = reference_logits(write_family(tmp_path, "deepseek_v32"), TOKENS)
    edit_config(tmp_path, index_topk=12)
    assert distance(ours(tmp_path), expected) > 0.05


def test_a_checkpoint_with_no_template_gets_one_with_thoughts_and_calls(tmp_path):
    write_family(tmp_path, "deepseek_v32")
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text()) | {"chat_template": None}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = tokenizer_from_files(open_source(tmp_path).assets)
    assert Dialect(tokenizer).form is DSML and Dialect(tokenizer).tags.opening == "<think>"
    arguments = {"text": "1", "list": [1]}
    call = {"function": {"name": "f", "arguments": arguments}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call] * 2}]
    messages += [{"role": "tool", "content": "Done"}] * 2
    prompt = tokenizer.template.render(messages, add_generation_prompt=True, thinking=True)
    results = "<function_results>" + "\n<result>Done</result>" * 2 + "\n</function_results>"
    assert DSML.spell(*[("f", arguments)] * 2) in prompt and prompt.endswith(f"{results}\n\n<think>")


def test_a_pattern_of_letters_names_the_sharing_layers(tmp_path):
    write_family(tmp_path, "glm_moe_dsa")
    edit_config(tmp_path, ["indexer_types"], index_topk_pattern="FSS")
    checkpoint = open_source(tmp_path)
    assert (
        checkpoint.config.sharing_layers == (1, 2) and "blk.2.indexer.proj.weight" not in checkpoint.tensors
    )


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"indexer_types": ["shared", "full", "full"]}, "after the first"),
        ({"indexer_types": ["full"]}, "indexer_types"),
        ({"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ({"index_topk": 0}, "index_topk"),
        ({"q_lora_rank": None}, "q_lora_rank"),
        ({"layer_types": ["full_attention"] * 3}, "layer_types"),
    ],
)
def test_what_cannot_be_followed_is_named(tmp_path, changes, named):
    write_family(tmp_path, "glm_moe_dsa")
    edit_config(tmp_path, **changes)
    with pytest.raises(SourceError, match=named):
        open_source(tmp_path)
