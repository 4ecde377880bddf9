"""What a request can ask of the engine beyond a plain reply, on a compiled toy against transformers."""

import numpy as np
import pytest
import torch

import tank_runtime
from support.family_toys import reference_logits, seeded_tokens
from tank_runtime.bundle import sizing
from tank_runtime.device.batch import TOP_LOGPROB
from tank_runtime.engine import Request, scheduler
from tank_runtime.errors import RequestError

TOKENS = seeded_tokens(90)


def run(model, *requests):
    engine = model.engine
    engine.add(*(generations := [engine.prepare(request) for request in requests]))
    engine.run_until(lambda: not engine.busy)
    assert not any(each.error for each in generations) and not engine.scheduler.pool.used
    return generations


@pytest.fixture(params=[False, True], ids=["in turn", "overlapping"])
def model(request, toy_bundle, monkeypatch):
    """Prompts go in pieces, and long ones preempt each other."""
    monkeypatch.setattr(sizing, "step_size", lambda *_: 24)
    monkeypatch.setattr(scheduler, "_LOGITS_BUDGET", 7)
    model = tank_runtime.load(toy_bundle(), 12, max_batch=4)
    model._session.overlaps = request.param
    return model


@pytest.mark.parametrize("top", [0, 3, 25])
def test_prompt_logprobs_whatever_the_prefix_cache_holds(toy, model, top):
    wanted, lengths = reference_logits(toy.model, TOKENS).log_softmax(-1), (90, 1, 2, 33)
    run(model, Request(TOKENS, 1))
    asked = [Request(TOKENS[:n], n % 3, prompt_logprobs=top, logprobs=1, ignore_eos=True) for n in lengths]
    for length, generation in zip(lengths, run(model, *asked), strict=True):
        own = wanted[: length - 1]
        assert (len(generation.token_ids), generation.finish_reason) == (length % 3, "length")
        np.testing.assert_allclose(
            generation.prompt_logprobs, own[range(len(own)), TOKENS[1:length]], atol=1e-4
        )
        best = [
            [token for token, _ in TOP_LOGPROB.iter_unpack(each)] for each in generation.prompt_top_logprobs
        ]
        assert best == (own.topk(top).indices.tolist() if top else [])


def test_embeddings(toy, model):
    with torch.no_grad():
        hidden = toy.model.model(torch.tensor([TOKENS])).last_hidden_state[0]
    run(model, Request(TOKENS, 1))
    cases = [(mode, length) for mode in ("last", "mean", "first") for length in (1, 49, 90)]
    generations = run(model, Request([5], 30), *(Request(TOKENS[:n], 0, pooling=mode) for mode, n in cases))
    for (mode, length), generation in zip(cases, generations[1:], strict=True):
        wanted = {"last": hidden[length - 1], "mean": hidden[:length].mean(0), "first": hidden[0]}[mode]
        np.testing.assert_allclose(generation.embedding, wanted, atol=1e-4)


def test_min_p_keeps_what_transformers_keeps(toy, model):
    odds = (reference_logits(toy.model, TOKENS[:5])[-1] / 1.5).softmax(-1)
    kept = set((odds >= 0.3 * odds.max()).nonzero().flatten().tolist())
    asked = [Request(TOKENS[:5], 1, 1.5, seed=seed, min_p=0.3 * (seed % 2)) for seed in range(400)]
    drawn = [generation.token_ids[0] for generation in run(model, *asked)]
    assert len(kept) > 2 and set(drawn[1::2]) == kept < set(drawn[::2])


def test_min_tokens_and_stop_token_ids(model):
    (plain,) = run(model, Request(TOKENS[:9], 12, ignore_eos=True))
    stop = {"stop_token_ids": [third := plain.token_ids[2]], "ignore_eos": True}
    stopped, allowed, held = run(model, *(Request(TOKENS[:9], 12, min_tokens=n, **stop) for n in (0, 2, 3)))
    assert (stopped.token_ids, stopped.finish_reason) == (plain.token_ids[:3], "stop")
    assert allowed.token_ids == stopped.token_ids and held.token_ids[:2] == plain.token_ids[:2]
    assert held.token_ids[2] != third
    (forced,) = run(model, Request(TOKENS[:9], 12, min_tokens=5, logit_bias={2: 100}))
    assert len(forced.token_ids) == 6 and forced.token_ids[-1] == 2


def test_min_tokens_holds_back_stop_strings(model):
    (plain,) = run(model, Request(TOKENS[:9], 40, ignore_eos=True))
    text = plain.read_text()
    stopped, held = run(
        model, *(Request(TOKENS[:9], 40, stop=[text[0]], ignore_eos=True, min_tokens=n) for n in (0, 6))
    )
    assert stopped.read_text() == "" and len(held.token_ids) > 6
    reply = held.read_text()
    assert reply and text.startswith(reply)


def test_overlapping_steps_change_no_reply(toy_bundle):
    settings = [
        {},
        {"temperature": 1.0, "seed": 1, "top_p": 0.9},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logprobs": 2},
        {"temperature": 0.8, "seed": 2, "stop": ["e"]},
    ]
    replies = []
    for overlaps in (False, True):
        model = tank_runtime.load(toy_bundle(), 9)
        model._session.overlaps = overlaps
        asked = [Request(TOKENS[i : 3 * i + 5], 40, **each) for i, each in enumerate(2 * settings)]
        replies.append([(each.token_ids, each.finish_reason) for each in run(model, *asked)])
        assert model.engine.scheduler.preemptions
    assert replies[0] == replies[1]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"min_p": 1.1}, "min_p"),
        ({"min_tokens": 33}, "min_tokens"),
        ({"stop_token_ids": [320]}, "stop_token_ids holds 320"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
    ],
)
def test_bad_options_are_named(toy_bundle, settings, named):
    with pytest.raises(RequestError, match=named):
        tank_runtime.load(toy_bundle()).engine.prepare(Request([1], **settings))
