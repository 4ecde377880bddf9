"""Speculation changes no reply, heads propose what their references do, and it backs off from a loss."""

import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tank_export
import tank_runtime
from sharktank_like.drafters.base import TARGET_IDS
from sharktank_like.sources.source import Source
from support.adapters import write_adapter
from support.family_toys import seeded_tokens, write_family
from support.head_toys import DRAFT_VOCAB, TAPS, add_mtp, write_eagle
from support.servers import serving
from support.toys import write_toy
from tank_export.building.api import build_quickly
from tank_export.building.heads import own_head
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.device.batch import TOP_LOGPROB
from tank_runtime.device.seeded import seeded_weights
from tank_runtime.engine import Request
from tank_runtime.engine.speculation import loader
from tank_runtime.engine.speculation.draft_budget import DraftBudget, StepTiming
from tank_runtime.engine.speculation.foreseeing import Foreseeing
from tank_runtime.engine.speculation.ngram import Ngram
from tank_runtime.engine.state import Sequence
from tank_runtime.errors import BundleError, OptionError, SourceError
from tank_runtime.text.grammars.matcher import Grammars

TOKENS = seeded_tokens(250)


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TANK_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def eager(bundle, speculate, pages=40, **options):
    """A model that takes every proposal it is offered."""
    model = tank_runtime.load(bundle, pages, speculate=speculate, draft_tokens=speculate and 3, **options)
    if speculate:
        model.engine.speculation.draft_budget = None
    return model


def replies(model, adapter=-1):
    """Every option at once, in a pool that preempts, and again from the prefix cache."""
    letters = Grammars(model.tokenizer, model.vocab_size, [2], {}).compile("start: /[a-c]{30}/")
    settings = [
        {},
        {"temperature": 0.3, "seed": 1, "top_k": 3},
        {"temperature": 1.0, "seed": 2, "min_p": 0.3, "logprobs": 2},
        {"frequency_penalty": 0.05, "repetition_penalty": 1.02, "logprobs": 1},
        {"logit_bias": {9: 8, 10: 8}, "stop_token_ids": [11], "min_tokens": 9, "max_tokens": 17},
        {"grammar": letters, "ignore_eos": False},
        {"stop": ["e", "th"], "temperature": 0.7, "seed": 5},
        {"adapter": adapter},
        {"prompt": TOKENS[:245], "max_tokens": None},
    ]
    engine, results = model.engine, []
    for _ in range(2):
        shared = ({"prompt": 2 * TOKENS[: 3 * i + 2], "max_tokens": 60, "ignore_eos": True} for i in range(9))
        generations = [
            engine.prepare(Request(**base | own)) for base, own in zip(shared, settings, strict=True)
        ]
        engine.add(*generations)
        engine.run_until(lambda: not engine.busy)
        results += generations
    assert engine.scheduler.preemptions and engine.scheduler.cached_tokens and not engine.scheduler.pool.used
    return results


def assert_same(have, want):
    for ours, theirs in zip(have, want, strict=True):
        assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
        assert ours.read_text() == theirs.read_text() and not ours.error
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)
        ranked = ([[*TOP_LOGPROB.iter_unpack(top)] for top in each.top_logprobs] for each in (ours, theirs))
        np.testing.assert_allclose(*ranked, atol=1e-4)


def logged(model):
    """Gets, each time that it proposes for one sequence: the tokens, the proposals and the last logits."""
    proposer, log = model.engine.speculation.proposer, []
    propose, size = proposer.propose, proposer._session.head.model.vocab_size

    def logging(counts):
        proposed = propose(counts)
        for each, tokens in proposed.items():
            log.append(
                (
                    each.tokens.copy(),
                    tokens,
                    model._session.steps.fetch("draft.logits", [0], size, np.float32)[0],
                )
            )
        return proposed

    proposer.propose = logging
    return log


@pytest.fixture(scope="module")
def eagle(toy_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eagle") / "head"
    write_eagle(folder, authors=True)
    return tank_export.build_head(folder, toy_bundle(), folder.with_name("bundle"))


def test_a_seeded_head_proposes_tokens_that_exist(eagle):
    ids = seeded_weights(read_manifest(eagle).head.parameters, 0)[TARGET_IDS].view(np.int32)
    assert ids.tolist() == list(range(DRAFT_VOCAB))


@pytest.mark.parametrize("kind", ["ngram", "itself", "another model", "eagle"])
def test_replies_are_the_same(toy, toy_bundle, kind, request, tmp_path):
    adapters = {
        "a": write_adapter(toy.model, tmp_path / "a", r=4, lora_alpha=2, target_modules=["v_proj"]).folder
    }
    speculate = {"ngram": "ngram", "itself": toy_bundle(), "another model": tmp_path / "draft"}.get(kind)
    if kind == "another model":
        write_toy(speculate, seed=1, num_hidden_layers=1, max_position_embeddings=100)
    model = eager(toy_bundle(), speculate or request.getfixturevalue("eagle"), 20, adapters=adapters)
    assert_same(replies(model, 0), replies(eager(toy_bundle(), None, 20, adapters=adapters), 0))
    counts = model.engine.speculation.counts
    assert counts.proposed > 100 and counts.accepted > {"ngram": 30, "itself": 300}.get(kind, -1)


@pytest.mark.parametrize("kind", [None, "ngram", "itself", "eagle"])
def test_replies_in_stages_are_the_same(toy, toy_bundle, kind, request, tmp_path):
    settings = {"r": 4, "lora_alpha": 2, "target_modules": ["v_proj", "lm_head"]}
    adapters = {"a": write_adapter(toy.model, tmp_path / "a", **settings).folder}
    speculate = (
        request.getfixturevalue(kind) if kind == "eagle" else toy_bundle() if kind == "itself" else kind
    )
    model = eager(toy_bundle(), speculate, 20, adapters=adapters, devices=["cpu", "cpu"])
    assert_same(replies(model, 0), replies(eager(toy_bundle(), None, 20, adapters=adapters), 0))
    assert not kind or model.engine.speculation.counts.proposed > 100


def test_a_head_in_stages_proposes_the_same(toy_bundle, eagle):
    logs = []
    for devices in (["cpu"], ["cpu", "cpu"]):
        logs.append(logged(model := eager(toy_bundle(), eagle, devices=devices)))
        model.generate([TOKENS[:20]], 9, ignore_eos=True)
    assert len(logs[0]) > 2
    for whole, staged in zip(*logs, strict=True):
        np.testing.assert_array_equal(whole[2], staged[2])


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_draft_that_is_the_model_is_always_right_even_when_sampling(toy_bundle, overlaps):
    model, fed = eager(toy_bundle(), toy_bundle()), []
    draft = model.engine.speculation.proposer._session
    forward, draft.overlaps = draft.forward, overlaps
    draft.forward = lambda batch, cache: fed.append(batch.fed) or forward(batch, cache)
    model.generate([TOKENS[:5], TOKENS[:70]], 41, temperature=1.0, ignore_eos=True)
    assert model.engine.speculation.counts.proposed == model.engine.speculation.counts.accepted == 60
    assert (sum(fed) >= 20) if overlaps else not any(fed)


@pytest.fixture(scope="module", params=["deepseek_v3", "qwen3_5_text", "glm4_moe"])
def carrier(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    head = add_mtp(folder, model := write_family(folder, request.param))
    bundle = build_quickly(folder, folder / "bundle", target="cpu", dtype="f32", page_size=4)
    return SimpleNamespace(model=model, head=head, bundle=bundle)


@pytest.mark.parametrize("speculate", ["mtp", "ngram", "itself"])
def test_replies_with_latents_or_recurrent_state_are_the_same(carrier, speculate):
    model = eager(carrier.bundle, carrier.bundle if speculate == "itself" else speculate, 66)
    assert_same(replies(model), replies(eager(carrier.bundle, None, 66)))
    assert model.engine.speculation.counts.accepted > {"mtp": -1, "ngram": 10, "itself": 200}[speculate]


def test_replies_in_stages_with_latents_or_recurrent_state_are_the_same(carrier):
    devices, whole = ["cpu"] * carrier.model.config.num_hidden_layers, eager(carrier.bundle, None, 66)
    assert_same(replies(eager(carrier.bundle, None, 66, devices=devices)), replies(whole))
    models = whole, eager(carrier.bundle, "mtp", 66, devices=devices)
    wanted, drafted = (model.generate([TOKENS[:30]], 12, ignore_eos=True) for model in models)
    assert drafted == wanted and models[1].engine.speculation.counts.proposed > 12


def checked_proposals(bundle, speculate, overlaps):
    """Each reply, what was proposed at each of its positions, and how many steps the device corrected."""
    model = eager(bundle, speculate, 200)
    engine, session, proposed, corrected = model.engine, model._session, {}, 0
    # As on CUDA, where shapes are also padded.
    session.overlaps = session.steps._pads = overlaps
    # The hotter the draw, the more its shared noise makes a head with the model's vocabulary agree.
    requests = [Request(TOKENS[: 5 + 3 * i], 70, 0.5 * i**2, seed=i, ignore_eos=True) for i in range(6)]
    engine.add(*(generations := list(map(engine.prepare, requests))))
    while engine.busy:
        step = engine.submit()
        for run in step.packed.runs if step else ():
            # Near the end, a step that is queued ahead leaves room for proposals that are still pending.
            if run.end < run.generation.limit - 9:
                proposed[generations.index(run.generation), run.end] = list(run.proposals)
        corrected += bool(step and step.packed.batch.acceptance)
        engine.commit(step)
    assert not engine.scheduler.pool.used
    return [each.token_ids for each in generations], proposed, corrected, engine.speculation.counts


def test_an_eagle_head_proposes_the_same_when_steps_are_queued_ahead(toy_bundle, eagle):
    waiting, ahead = (checked_proposals(toy_bundle(), eagle, overlaps) for overlaps in (False, True))
    assert ahead[:2] == waiting[:2] and ahead[2] > 50 and not waiting[2]


def test_an_mtp_head_does_too_unless_the_state_is_recurrent(carrier):
    waiting, ahead = (checked_proposals(carrier.bundle, "mtp", overlaps) for overlaps in (False, True))
    recurrent, counts = read_manifest(carrier.bundle).model.recurrent, ahead[3]
    assert ahead[:2] == waiting[:2] and (ahead[2] > 50) != recurrent
    assert 100 < counts.accepted < counts.proposed - 100


class Garbled(Foreseeing):
    """Knows each reply, but for some of its tokens."""

    def __init__(self, texts):
        self.texts = {
            length: [token * (i % 11 > 0) for i, token in enumerate(text)] for length, text in texts.items()
        }

    def continuation(self, generation, count):
        return (self.texts[generation.prompt_length][len(generation.tokens) :] + [0] * count)[:count]

    def is_sure(self, generation):
        return True


def test_a_continuation_is_moved_on_by_the_device(toy_bundle, monkeypatch):
    plain = checked_proposals(toy_bundle(), "ngram", False)[0]
    texts = {5 + 3 * i: [*TOKENS[: 5 + 3 * i], *reply] for i, reply in enumerate(plain)}
    monkeypatch.setattr(loader, "Ngram", lambda: Garbled(texts))
    waiting, ahead = (checked_proposals(toy_bundle(), "ngram", overlaps) for overlaps in (False, True))
    assert ahead[0] == plain and ahead[1] == waiting[1] and ahead[2] > 10 and not waiting[2]
    assert 100 < ahead[3].accepted < ahead[3].proposed - 20


def test_ngram_is_sure_only_of_a_long_copy():
    proposer, sequence = Ngram(), Sequence([*range(100, 200)])
    for copied, token in enumerate([*range(100, 140), 7], 1):
        sequence.tokens.append(token)
        proposer.offer(sequence, 3)
        assert proposer.is_sure(sequence) == (32 <= copied <= 40)


def test_replies_are_the_same_with_every_option_when_steps_are_queued_ahead(carrier):
    model = eager(carrier.bundle, "mtp", 66)
    model._session.overlaps = True
    assert_same(replies(model), replies(eager(carrier.bundle, None, 66)))


@torch.no_grad()
def test_an_mtp_head_proposes_what_transformers_does(carrier):
    log = logged(model := eager(carrier.bundle, "mtp"))
    for _ in range(2):
        model.generate([TOKENS[:21]], 9, ignore_eos=True)
    assert len(log) > 10 and model.engine.scheduler.cached_tokens
    for tokens, proposals, last in log:
        features = carrier.model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for count, proposal in enumerate(proposals):
            ids = torch.tensor([tokens[1:] + proposals[:count]])
            hidden = carrier.head.forward_layer(0, features, torch.arange(ids.shape[1])[None], None, ids)[
                :, -1:
            ]
            features, logits = torch.cat([features, hidden], 1), carrier.model.lm_head(hidden)[0, 0]
            assert proposal == logits.argmax()
        np.testing.assert_allclose(last, logits, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"authors": True},
        {"norm_before_residual": True, "norm_before_fc": True},
        {"family": "qwen3", "fc_norm": True, "norm_output": True},
    ],
    ids=str,
)
@torch.no_grad()
def test_an_eagle_head_has_the_logits_of_speculators(toy, toy_bundle, tmp_path, settings):
    eagle3 = pytest.importorskip("speculators.models.eagle3")
    config, tensors = write_eagle(tmp_path / "head", **settings)
    config = eagle3.Eagle3SpeculatorConfig(**config)
    config.transformer_layer_config._attn_implementation = "eager"
    theirs, seen, streams = eagle3.Eagle3DraftModel(config).eval(), [], []
    theirs.load_state_dict(
        {"embed_tokens.weight": toy.model.model.embed_tokens.weight} | tensors, strict=False
    )
    theirs.lm_head.register_forward_hook(lambda module, given, logits: seen.append(logits[0]))
    log = logged(model := eager(toy_bundle(), tmp_path / "head"))
    model.generate([TOKENS[:30]], 8, ignore_eos=True)
    entered = [*toy.model.model.layers, toy.model.model.norm]
    hooks = [
        entered[tap].register_forward_pre_hook(lambda module, given: streams.append(given[0])) for tap in TAPS
    ]
    for tokens, proposals, last in log[:4]:
        seen.clear(), streams.clear()
        ids = torch.tensor([tokens + proposals])
        toy.model(ids[:, :-1])
        theirs(torch.cat(streams, -1), ids[:, 1:], torch.zeros_like(ids[:, 1:]), ttt_steps=len(proposals))
        best = [logits[len(tokens) - 2].argmax() for logits in seen]
        assert proposals == [i + tensors["d2t"][i] for i in best] and len(last) == DRAFT_VOCAB
        np.testing.assert_allclose(last, seen[-1][len(tokens) - 2], atol=1e-4)
    for hook in hooks:
        hook.remove()
    assert len(log) >= 4


def test_what_cannot_draft_is_refused_with_the_cause(toy_bundle, eagle, tmp_path):
    def load(speculate, bundle=None, **options):
        return tank_runtime.load(bundle or toy_bundle(), speculate=speculate, **options)

    other = shutil.copytree(toy_bundle(), tmp_path / "other")
    words = json.loads((other / "tokenizer.json").read_text())
    vocabulary = words["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(words))
    write_eagle(tmp_path / "wide", target_hidden_size=64, eagle_aux_hidden_state_layer_ids=[0, 1, 9])
    for error, cause, refused in [
        (OptionError, "another vocabulary.*'[ab]'", lambda: load(other, check=False)),
        (OptionError, "no mtp head", lambda: load("mtp")),
        (OptionError, "at most 15", lambda: load("ngram", draft_tokens=16)),
        (OptionError, "needs speculate", lambda: load(None, draft_tokens=2)),
        (OptionError, "built for another model", lambda: load(eagle, toy_bundle(dtype="bf16"))),
        (SourceError, "not a file", lambda: load("n-gram")),
        (SourceError, "the target has 2 layers", lambda: load(tmp_path / "wide")),
        (SourceError, "Give it to --speculate", lambda: load(None, tmp_path / "wide")),
        (BundleError, "Give it to --speculate", lambda: load(None, eagle)),
    ]:
        with pytest.raises(error, match=cause):
            refused()


def test_a_head_that_lacks_a_tensor_is_left_out_with_a_warning(tmp_path, caplog):
    add_mtp(tmp_path, write_family(tmp_path, "qwen3_5_text"))
    assert own_head(Source(tmp_path)) and not caplog.text
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file({name: x.clone() for name, x in tensors.items() if name != "mtp.fc.weight"}, file)
    assert (
        own_head(Source(tmp_path)) is None and "head is left out" in caplog.text and "eh_proj" in caplog.text
    )


def test_the_commands(toy_bundle, tank):
    asked = ["generate", toy_bundle(), "--prompt", "the the the", "--ignore-eos", "--json"]
    assert tank(*asked, "--speculate", "ngram", "--draft-tokens", 4) == tank(*asked)
    assert tank("bench", toy_bundle(), "--speculate", "ngram", "--json")["accepted_tokens_per_step"] >= 0
    with serving(toy_bundle(), "--speculate", "ngram") as server:
        reply = server.client.completions.create(
            model="toy", prompt="a", max_tokens=200, logit_bias={"70": 100}
        )
        metrics = server.metrics()
    assert reply.usage.completion_tokens == 200
    assert 0 < metrics["tank_accepted_tokens_total"] == metrics["tank_proposed_tokens_total"]
    assert metrics["tank_accepted_tokens_per_step"] > 0


def test_ngram_follows_a_copy_past_a_later_match():
    proposer, text = Ngram(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 5, 6, 0]
    sequence = Sequence([*text, 10])
    assert not proposer.offer(sequence, 3)
    for count in range(1, 9):
        sequence.tokens.append(text[count - 1])
        grade = count + (count > 3)
        assert proposer.offer(sequence, 3) == [grade, grade + 1, grade + 2]
        assert proposer.propose({sequence: 3}) == {sequence: text[count : count + 3]}


def test_ngram_resumes_a_copy_after_an_edit():
    proposer, sequence = Ngram(), Sequence([1, 2, 3, 4, 5, 6, 7, 8, *range(100, 130), 6, 9, 9])
    for token in (1, 2, 3, 4, 50, 6):
        sequence.tokens.append(token)
        assert bool(proposer.offer(sequence, 2)) == (token != 50)
    assert proposer.propose({sequence: 2}) == {sequence: [7, 8]}


def test_only_a_proposer_that_takes_time_has_to_save_up_after_a_loss():
    for is_free in (False, True):
        budget = DraftBudget(lambda grade: 0.7, is_free)
        for rows in (1, 1, 8, 1):
            budget.record_step(StepTiming(1, rows, 1, rows - 1, 0, 1 + 0.05 * rows, False))
        assert budget.can_pay(1) == is_free


@pytest.mark.parametrize(
    ("batch", "accepted", "drafting", "least"),
    [
        (1, 0.9, 0.0, 2.5),
        (1, 0.8, 0.25, 1.2),
        (1, 0.1, 0.4, 0.97),
        (1, 0.0, 0.0, 0.97),
        (200, 0.6, 0.0, 0.97),
    ],
)
def test_the_draft_budget_gains_where_it_can_and_otherwise_costs_little(batch, accepted, drafting, least):
    """A simulated device: reading the weights takes 1, a row 0.08, and a draft 8 more after a pause."""
    rng, budget, tokens, seconds, rounds = random.Random(0), DraftBudget(lambda grade: 0.7), 0, 0.0, 0
    for _ in range(2000):
        counts = budget.choose(dict.fromkeys(range(batch), range(7)), batch) if budget.can_pay(batch) else {}
        kept = [
            next(i for i in range(9) if i == count or rng.random() > accepted) for count in counts.values()
        ]
        for count, right in zip(counts.values(), kept, strict=True):
            budget.record_acceptance(range(count), right)
        late = bool(drafting and counts and not rounds)
        rounds, rows = max(counts.values(), default=0), batch + sum(counts.values())
        times = rounds * drafting + 8 * late, (1 + 0.08 * rows) * rng.uniform(0.9, 1.1)
        budget.record_step(StepTiming(batch, rows, batch + sum(kept), rounds, *times, late))
        tokens, seconds = tokens + batch + sum(kept), seconds + sum(times)
    assert tokens / seconds >= least * batch / (1 + 0.08 * batch)
