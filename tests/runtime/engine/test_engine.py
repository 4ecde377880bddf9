"""The scheduler, the page pool and the engine, over a stand-in session."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support.stand_in import EOS, VOCAB, StandInSession, expected, stand_in_config, stand_in_model
from tank_runtime.bundle import sizing
from tank_runtime.bundle.manifest import LanguageModel, Manifest, Pool
from tank_runtime.device.batch import proposal_slot
from tank_runtime.engine import Engine, Generation, Group, Request
from tank_runtime.engine.scheduler import Scheduler
from tank_runtime.engine.speculation import Proposer, Speculator
from tank_runtime.engine.speculation.proposer import Ahead, slots_by_round
from tank_runtime.engine.state import Sequence, StateCache
from tank_runtime.errors import DeviceError, NumericError, RequestError, StageLostError
from tank_runtime.model import Model
from tank_runtime.verify.numbers import cache_by_token


def new_engine(
    pages=64,
    max_batch=8,
    step_tokens=32,
    prefix_cache=True,
    overlaps=False,
    proposer=None,
    stages=1,
    **config,
):
    session = StandInSession(stand_in_config(**config))
    session.overlaps, session.stages = overlaps, stages
    limits = {"max_batch": max_batch, "step_tokens": step_tokens, "prefix_cache": prefix_cache}
    if proposer:
        limits["speculation"] = Speculator(proposer)
        limits["speculation"].draft_budget = None
    return Engine(session, session.new_cache(pages), None, adapter_slots=2, **limits), session


def start(engine, prompt, max_tokens=4, **settings):
    generation = engine.prepare(Request(prompt, max_tokens, **{"ignore_eos": True} | settings))
    engine.add(generation)
    return generation


def drain(engine):
    engine.run_until(lambda: not engine.busy)


def check_accounts(scheduler):
    pool, size = scheduler.pool, scheduler.state._page_size
    holders = Counter(page for sequence in scheduler.running for page in sequence.pages if page)
    assert holders == pool._holders
    every = range(pool.parts, pool.parts + pool.capacity)
    assert sorted([*holders, *pool._free, *pool._idle, *range(pool._untouched, every.stop)]) == list(every)
    assert not any(sequence.pages for sequence in scheduler.waiting)
    assert len(scheduler.running) <= scheduler.max_batch
    groups = Counter(sequence.group for sequence in scheduler.running)
    assert all(each.group.running == groups[each.group] for each in scheduler.running + scheduler.waiting)
    assert scheduler._extras == len(scheduler.running) - len(groups)
    assert all(each.capacity == len(each.pages) // pool.parts * size for each in scheduler.running)
    contents = {}
    for sequence in scheduler.running:
        for index, page in enumerate(sequence.pages):
            if holders[page] > 1:
                end = (index // pool.parts + 1) * size
                assert end <= sequence.computed
                content = (sequence.adapter, index % pool.parts, sequence.tokens[:end])
                assert contents.setdefault(page, content) == content


class Oracle(Proposer):
    """Knows the reply, and gets some of it wrong. It may do so from the device's tokens, as a head does."""

    def __init__(self, rng, switch, runs_ahead):
        self.rng, self.switch, self.runs_ahead = rng, switch, runs_ahead

    def offer(self, generation, most):
        return range(self.rng.randint(0, most))

    def guess(self, generation, drawn, count):
        right = expected(generation.tokens + drawn, count, generation.adapter, self.switch)
        return [token if self.rng.random() < 0.7 else 0 for token in right]

    def propose(self, counts):
        return {each: self.guess(each, [], count) for each, count in counts.items()}

    def can_follow(self, step):
        return self.runs_ahead

    def propose_ahead(self, counts, unread, acceptance):
        session, proposed = self.session, {}
        for i, ((each, count), first) in enumerate(zip(counts.items(), acceptance.sources, strict=True)):
            last = session.accept(first, first, acceptance.proposals)
            proposed[each] = self.guess(each, session.tokens[first : last + 1].tolist(), count)
            session.tokens[[proposal_slot(number, i) for number in range(count)]] = proposed[each]
        return Ahead(slots_by_round(counts), lambda: proposed)


class Fickle:
    """A draft budget that changes its mind at random."""

    def __init__(self, rng):
        self.can_pay = lambda rows: rng.random() < 0.6
        self.record_step = self.record_acceptance = lambda *_: None

    def choose(self, offers, rows):
        return {each: len(grades) for each, grades in offers.items()}


class Unsteady:
    """A grammar that allows everything, and whose masks are often late."""

    def __init__(self, rng):
        self.rng, self.mask = rng, b"\xff" * 8

    def start(self):
        return self

    def accept(self, token):
        self.wait(0)

    def wait(self, seconds):
        self.mask = b"\xff" * 8 * (self.rng.random() < 0.6)


def random_load(seed, overlaps, speculates, stages=1):
    """Runs shared prompts, adapters, stops and aborts through a small pool, checking after every step."""
    rng = random.Random(seed)
    switch, page_size = rng.choice([0, 0, 0, 8, 13]), rng.choice([1, 3, 4])
    engine, session = new_engine(
        pages=2 + rng.randint(24, 70) // page_size,
        max_batch=rng.randint(1, 6),
        step_tokens=rng.randint(6, 20),
        prefix_cache=rng.random() < 0.8,
        page_size=page_size,
        max_seq_len=32,
        rope_switch=switch,
        pools=rng.choice([("kv",), ("kv", "window"), ("window",), ("kv", "state"), ("window", "wide")]),
        overlaps=overlaps,
        proposer=speculates and Oracle(rng, switch, speculates == "on the device"),
        stages=stages,
    )
    losses = {rng.randrange(60) for _ in range(2)} if stages > 1 else ()
    session.loses_stage = lambda: step in losses
    in_flight = 0
    if speculates:
        engine.speculation.proposer.session = session
        engine.speculation.draft_budget = Fickle(rng) if seed % 3 == 0 else None
    stems = [rng.choices(range(VOCAB), k=16) for _ in range(2)]
    generations, aborted, groups = [], set(), [Group(), Group()]
    for step in range(3000):
        while step < 40 and rng.random() < 0.35:
            prompt = rng.choice(stems)[: rng.randint(1, 16)] + rng.choices(range(VOCAB), k=rng.randint(0, 4))
            settings = {"adapter": rng.randint(-1, 1), "stop_token_ids": [3, 4], "ignore_eos": False}
            settings["grammar"] = Unsteady(rng) if rng.random() < 0.2 else None
            generations.append(start(engine, prompt, rng.randint(0, 14), **settings))
            generations[-1].group = rng.choice([*groups, Group(), Group()])
        if generations and rng.random() < 0.05:
            aborted.add(victim := rng.choice(generations))
            engine.abort(victim, victim)
        engine.scheduler.prefill_budget = rng.choice([1, 2, 5, 99, 99]) if seed % 2 else 99
        engine.step()
        check_accounts(engine.scheduler)
        in_flight = max(in_flight, len(engine._in_flight) + 1)
        if step >= 40 and not engine.busy:
            break
    assert not engine.busy and engine.scheduler.pool.used == 0
    assert all(len(batch.rows) <= engine.scheduler.step_tokens for batch in session.batches)
    for generation in generations:
        request = generation.request
        count = min(request.max_tokens, engine.context - len(request.prompt))
        if generation.finish_reason == "abort":
            assert generation in aborted
            count = len(generation.token_ids)
        tokens = expected(request.prompt, count, request.adapter, switch)
        assert (
            generation.token_ids
            == tokens[: next((i for i, t in enumerate(tokens, 1) if EOS <= t <= 4), None)]
        )
    counts = Counter(preemptions=engine.scheduler.preemptions, cached=engine.scheduler.cached_tokens)
    counts["fed"] = sum(batch.fed for batch in session.batches)
    counts["full"], counts["lost"] = in_flight == stages, sum(each.losses for each in generations)
    counts["moved"] = sum(batch.acceptance is not None for batch in session.batches)
    return counts + Counter(accepted=engine.speculation.counts.accepted if speculates else 0)


@pytest.mark.parametrize(
    ("overlaps", "speculates"), [(False, None), (True, None), (True, "on the host"), (True, "on the device")]
)
def test_random_load_loses_no_page_and_changes_no_token(overlaps, speculates):
    counts = sum((random_load(seed, overlaps, speculates) for seed in range(150)), Counter())
    assert counts["preemptions"] > 20 and counts["cached"] > 500
    assert (counts["fed"] > 300, counts["accepted"] > 500) == (overlaps, bool(speculates))
    assert (counts["moved"] > 300) == (speculates == "on the device")


@pytest.mark.parametrize(
    ("stages", "overlaps", "speculates"), [(2, False, None), (3, True, None), (2, True, "on the device")]
)
def test_random_load_in_stages_that_are_lost_now_and_then(stages, overlaps, speculates):
    counts = sum((random_load(seed, overlaps, speculates, stages) for seed in range(40)), Counter())
    assert counts["preemptions"] > 5 and counts["cached"] > 100 and counts["lost"] > 30
    assert (counts["full"] > 20, counts["fed"] > 100) == (not speculates, overlaps and not speculates)


def test_stages_share_out_the_sequences_and_the_pieces_of_a_prompt():
    engine, session = new_engine(step_tokens=8, stages=2)
    start(engine, list(range(5, 45)))
    engine.submit()
    assert [batch.rows[0, 1] for batch in session.batches] == [0, 8]
    engine, session = new_engine(stages=2)
    for _ in range(6):
        start(engine, [7, 8], 20)
    drain(engine)
    assert Counter(len(batch.rows) for batch in session.batches).most_common(1) == [(3, 38)]


def test_a_request_that_keeps_ending_a_stage_fails():
    engine, session = new_engine(stages=2)
    generation, session.loses_stage = start(engine, [7, 8]), lambda: True
    drain(engine)
    assert isinstance(generation.error, StageLostError) and len(session.batches) == 3


def test_a_window_gives_back_its_pages_and_still_shares_a_prefix():
    """Without that, these 9 pages would hold 36 tokens."""
    engine, _ = new_engine(pages=10, max_seq_len=256, pools=("kv", "window"))
    assert engine.context == 68
    first = start(engine, [7] * 50, None)
    drain(engine)
    again = start(engine, first.tokens[:65], 3)
    drain(engine)
    assert first.token_ids == expected([7] * 50, 18) and again.tokens == first.tokens
    assert again.cached_tokens == 64


def random_proposals(seed):
    """Drives the scheduler alone. A slot holds the tokens up to its own, as it was when it was computed."""
    rng, slots, counts = random.Random(seed), {}, Counter()
    size, switch = rng.choice([1, 3, 4]), rng.choice([0, 0, 13])
    state = StateCache(stand_in_config(size, rope_switch=switch), 2 + rng.randint(30, 70) // size, 16)
    scheduler = Scheduler(state, rng.randint(1, 5), 16)

    def contents(tokens):
        return [(tokens[: i + 1], 0 < switch < len(tokens)) for i in range(len(tokens))]

    def compute(sequence, tokens, end):
        places = [(sequence.pages[i // size], i % size) for i in range(end)]
        assert [slots[place] for place in places[: sequence.computed]] == contents(tokens)[
            : sequence.computed
        ]
        for place, content in list(zip(places, contents(tokens), strict=False))[sequence.computed :]:
            assert place[0] not in scheduler.pool._key_of and scheduler.pool._holders[place[0]] == 1
            slots[place] = content

    # With two tokens to choose from, later prompts often spell what an earlier step rejected.
    prompts = [[0] * 4 + rng.choices([0, 1], k=rng.randint(0, 8)) for _ in range(12)]
    while prompts or scheduler.running or scheduler.waiting:
        if prompts and rng.random() < 0.3:
            scheduler.add(Sequence(prompts.pop()))
        (decode_rows, chunks), preemptions = scheduler.schedule(), scheduler.preemptions
        proposed = {
            each: rng.choices([0, 1], k=scheduler.reserve(each, rng.randint(0, 5))) for each in decode_rows
        }
        assert len(decode_rows) + sum(map(len, proposed.values())) + sum(n for _, n in chunks) <= 16
        assert scheduler.preemptions == preemptions
        check_accounts(scheduler)
        for sequence, count in [*((each, 1) for each in decode_rows), *chunks]:
            proposals, before = proposed.get(sequence, []), sequence.tokens.copy()
            compute(sequence, before + proposals, sequence.computed + count + len(proposals))
            if sequence.computed + count < len(before):
                state.advance(sequence, sequence.computed + count)
            elif rng.random() < 0.03:
                scheduler.remove(sequence)
            else:
                accepted, token = proposals[: rng.randint(0, len(proposals))], rng.randint(0, 1)
                state.advance(sequence, sequence.computed + count)
                sequence.tokens += [*accepted, token]
                state.keep_accepted(sequence)
                state.trim(sequence)
                assert len(sequence.pages) == -(-sequence.computed // size)
                counts.update(accepted=len(accepted), rejected=len(proposals) - len(accepted))
                if len(sequence.tokens) > 20:
                    scheduler.remove(sequence)
        check_accounts(scheduler)
    assert scheduler.pool.used == 0
    return counts + Counter(cached=scheduler.cached_tokens, preemptions=scheduler.preemptions)


def test_rejected_proposals_leave_nothing_behind():
    counts = sum(map(random_proposals, range(60)), Counter())
    assert min(counts["accepted"], counts["rejected"], counts["cached"]) > 500 and counts["preemptions"] > 20


def test_nothing_is_committed_until_the_step_is():
    engine, _ = new_engine()
    kept, aborted = start(engine, [1, 2]), start(engine, [3])
    step = engine.submit()
    engine.abort(aborted)
    late = start(engine, [4])
    assert kept.token_ids == [] and set(engine.commit(step)) == {kept, aborted}
    drain(engine)
    assert (kept.token_ids, late.token_ids) == (expected([1, 2], 4), expected([4], 4))
    assert aborted.finish_reason == "abort" and engine.scheduler.pool.used == 0


def test_a_long_request_is_not_starved_by_a_stream_of_short_ones():
    engine, _ = new_engine(pages=13)
    start(engine, [1, 2, 3], 6)
    engine.step()
    long = start(engine, list(range(40)), 8)
    for step in range(30):
        start(engine, [step, 1], 6)
        engine.step()
    assert long.token_ids == expected(range(40), 8)


@pytest.mark.parametrize(
    ("limits", "prompt", "count"),
    [
        ({"max_batch": 4}, 2, 9),
        ({"pages": 20}, 12, 9),
        ({"step_tokens": 8}, 50, 1),
        ({"step_tokens": 16}, 17, 12),
    ],
    ids=["the batch", "the pages", "one long prompt", "many prompts"],
)
def test_one_request_cannot_keep_a_short_one_out(limits, prompt, count):
    engine, _ = new_engine(**{"pages": 200} | limits)
    many, group = [start(engine, [token] * prompt, 12) for token in range(count)], Group()
    for generation in many:
        generation.group = group
    for token in range(5):
        engine.step()
        short = start(engine, [token, 1, 3], 1)
        engine.step()
        assert short.token_ids == expected([token, 1, 3], 1) and not many[-1].finish_reason
    drain(engine)
    assert [each.token_ids for each in many] == [expected(each.request.prompt, 12) for each in many]


def test_a_prefill_budget_limits_prompts_and_groups_but_not_short_newcomers():
    engine, session = new_engine(pages=200)
    many, group = [start(engine, [token], 20) for token in range(6)], Group()
    for generation in many:
        generation.group = group
    engine.step()
    engine.scheduler.prefill_budget = 3
    long, short = start(engine, [7] * 40), start(engine, [8] * 10, 1)
    engine.step()
    engine.step()
    assert [(len(batch.rows), batch.decode_rows) for batch in session.batches[1:]] == [(16, 3), (6, 3)]
    assert [len(each.token_ids) for each in (*many, long, short)] == [2] * 6 + [0, 1]


def test_aborting_many_looks_at_each_a_few_times(monkeypatch):
    engine, looks = new_engine()[0], []
    generations = [start(engine, [1]) for _ in range(500)]
    engine.step()
    monkeypatch.setattr(Generation, "__eq__", lambda one, other: looks.append(1) or one is other)
    monkeypatch.setattr(Generation, "__hash__", lambda one: looks.append(1) or object.__hash__(one))
    engine.abort(*reversed(generations))
    engine.step()
    assert {each.finish_reason for each in generations} == {"abort"} and len(looks) < 10 * 500
    check_accounts(engine.scheduler)


def test_a_sequence_whose_mask_is_late_sits_out_and_the_others_go_on():
    class Late:
        mask, ready = b"\xff" * 8, False

        def start(self):
            return self

        def accept(self, token):
            self.mask = b""

        def wait(self, seconds):
            self.mask = Late.mask if self.ready else b""

    engine, _ = new_engine()
    slow, other = start(engine, [5], 3, grammar=(late := Late()), ignore_eos=False), start(engine, [6], 9)
    for _ in range(12):
        engine.step()
    assert (slow.token_ids, other.token_ids) == (expected([5], 1), expected([6], 9))
    late.ready = True
    drain(engine)
    assert slow.token_ids == expected([5], 3)


def test_decoding_goes_on_while_a_prompt_is_read_in_chunks():
    engine, session = new_engine(step_tokens=8)
    first = start(engine, [1], 10)
    engine.step()
    start(engine, list(range(21)))
    for _ in range(3):
        engine.step()
    assert [(len(batch.rows), batch.decode_rows) for batch in session.batches[1:]] == [(8, 1)] * 3
    assert len(first.token_ids) == 4


@pytest.mark.parametrize(
    ("options", "adapter", "length", "cached"),
    [
        ({}, -1, 17, 16),
        ({}, -1, 16, 12),
        ({}, 0, 17, 0),
        ({"prefix_cache": False}, -1, 17, 0),
        ({"rope_switch": 20}, -1, 20, 16),
        ({"rope_switch": 20}, -1, 21, 0),
    ],
)
def test_what_the_prefix_cache_supplies(options, adapter, length, cached):
    engine, session = new_engine(**options)
    start(engine, list(range(17)), 1)
    drain(engine)
    second = start(engine, list(range(length)), 1, adapter=adapter)
    drain(engine)
    assert (second.cached_tokens, len(session.batches[-1].rows)) == (cached, length - cached)


@pytest.mark.parametrize("pools", [("kv",), ("kv", "window"), ("window",), ("kv", "state")])
def test_only_requests_with_the_same_salt_share_a_prefix(pools):
    engine, cached = new_engine(pools=pools)[0], []
    for salt in (b"a", b"b", b"", b"a\0", b"a", b""):
        generation = start(engine, list(range(17)), 3, cache_salt=salt)
        drain(engine)
        assert generation.token_ids == expected(range(17), 3)
        cached.append(generation.cached_tokens)
    assert cached == [0, 0, 0, 0, 16, 16]


def test_the_oldest_prefix_is_evicted_from_its_end():
    engine, _ = new_engine(pages=8)
    prompts = [[1] * 13, [2] * 9, [3] * 9, [2] * 9, [1] * 13]
    cached = []
    for prompt in prompts:
        generation = start(engine, prompt, 1)
        drain(engine)
        cached.append(generation.cached_tokens)
    assert cached == [0, 0, 0, 8, 8]


def test_settings_reach_the_session():
    engine, session = new_engine()
    start(engine, [1, 2, 3], temperature=0.5, top_k=7, top_p=0.25, seed=(5 << 32) + 2**32 - 1)
    start(engine, [4], temperature=1e-30, seed=-2)
    engine.step()
    assert session.samplings[0].temperature_top_p.tolist() == [[0, 1], [0.5, 0.25]]
    assert session.samplings[0].top_k_seed.tolist() == [[0, -2, -1, 1], [7, -1, 5, 3]]


def test_eos_ends_a_request_unless_ignored():
    prompt = next([token] for token in range(VOCAB) if EOS in expected([token], 6)[1:5])
    tokens = expected(prompt, 6)
    model, _ = stand_in_model()
    (stopped,) = model.generate([prompt], max_tokens=6)
    assert (stopped.token_ids, stopped.finish_reason) == (tokens[: tokens.index(EOS) + 1], "stop")
    (whole,) = model.generate(prompt, max_tokens=6, ignore_eos=True)
    assert (whole.token_ids, whole.finish_reason) == (tokens, "length")


def test_nan_fails_only_its_own_request():
    engine, session = new_engine()
    session.poison = 9
    bad, good = start(engine, [9, 1, 1, 1, 1]), start(engine, [8, 1])
    drain(engine)
    assert isinstance(bad.error, NumericError) and bad.token_ids == []
    assert good.error is None and good.token_ids == expected([8, 1], 4)
    assert engine.scheduler.pool.used == 0


def test_an_interrupted_step_leaves_the_model_usable(monkeypatch):
    model, session = stand_in_model()
    other = start(model.engine, [7] * 9, 20)
    model.engine.step()

    def interrupt(cache, *settings):
        cache.slots[:] = 0
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(session, "sample", interrupt)
        model.generate([[1, 3]])
    assert isinstance(other.error, DeviceError)
    assert model.generate([[7] * 9], 5, ignore_eos=True)[0].token_ids == expected([7] * 9, 5)
    assert model.engine.scheduler.pool.used == 0


def test_threads_share_steps():
    model, session = stand_in_model(kv_pages=40)
    prompts = [[token] * (1 + token % 7) for token in range(32)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda prompt: model.generate([prompt], 20, ignore_eos=True)[0], prompts))
    assert [result.token_ids for result in results] == [expected(prompt, 20) for prompt in prompts]
    assert len(session.caches) == 1 and not model.engine.busy


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "empty"),
        ([1, VOCAB], {}, f"holds {VOCAB}"),
        ([-1], {}, "holds -1"),
        ([2**32 + 1], {}, "holds 4294967297"),
        ([2**70], {}, "integers"),
        ([1.0], {}, "integers"),
        ([[1], [1, 2]], {}, "integers"),
        ([1] * 64, {}, "too long.*--max-seq-len"),
        ("text", {}, "no tokenizer"),
        ([1], {"stop": "x"}, "no tokenizer"),
        ([1], {"stop": [""]}, "stop"),
        ([1], {"max_tokens": -2}, "max_tokens"),
        ([1], {"max_tokens": 2.5}, "max_tokens"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_k": -1}, "top_k"),
        ([1], {"top_p": 1.5}, "top_p"),
        ([1], {"seed": "1"}, "seed"),
        ([1], {"adapter": "sql"}, "sql"),
    ],
)
def test_a_bad_request_starts_nothing(prompt, settings, message):
    model, session = stand_in_model()
    with pytest.raises(RequestError, match=message):
        model.generate([[1, 2], prompt], **settings)
    assert not session.batches and not model.engine.busy


def test_the_context_and_the_pool_limit_a_request():
    model, _ = stand_in_model()
    (completion,) = model.generate([[1] * 60], max_tokens=100, ignore_eos=True)
    assert (len(completion.token_ids), completion.finish_reason) == (4, "length")
    small, _ = stand_in_model(kv_pages=3)
    assert small.generate([[1] * 5], None, ignore_eos=True)[0].token_ids == expected([1] * 5, 3)
    with pytest.raises(RequestError, match="kv_pages"):
        small.generate([[1] * 8])


def test_the_pool_is_allocated_late_and_only_if_it_fits():
    model, session = stand_in_model(free=10_240)
    assert session.caches == []
    model.generate([[1]])
    assert session.caches == [20]
    with pytest.raises(DeviceError, match=r"needs 25\.6 kB"):
        stand_in_model(free=10_240, kv_pages=100)


def test_a_page_takes_memory_in_every_pool():
    model, session = stand_in_model(free=12_800, pools=("kv", "state"))
    assert [pool.page_bytes for pool in session.model.pools] == [256, 384]
    assert model.generate([[1] * 9], 9, ignore_eos=True)[0].token_ids == expected([1] * 9, 9)
    assert session.caches == [10]
    with pytest.raises(DeviceError, match=r"needs 13\.4 kB"):
        model.new_cache(21)


def test_verify_reads_each_layer_from_its_pool():
    narrow = Pool("kv", "paged_kv", "f32", 4, (1,), 1, 8, spare_layers=2)
    pools = [narrow, Pool("wide", "paged_kv", "f32", 4, (0, 2), 2, 6, parts=2)]
    held = [np.arange(2.0 * pool.page_elements).reshape(2, -1) for pool in pools]
    rows = cache_by_token(np.concatenate(held, 1), pools, tokens=6)
    assert rows.shape == (3, 6, 24) and not rows[1, :, 16:].any()
    assert (rows[1, 5, :16] == held[0].reshape(2, 3, 2, 4, 8)[1, 0, :, 1].flatten()).all()
    assert (rows[2, 3] == held[1].reshape(2, 2, 4, 4, 6)[0, 1, :, 3].flatten()).all()


def test_the_default_pool_of_a_large_model():
    pool = Pool("kv", "paged_kv", "fp8_fn", 32, tuple(range(32)), 8, 128)
    model = LanguageModel("llama", 9, 32, 131_072, (), (1,), (pool,), {})
    rooms = [sizing.Room(True, 70 * 10**9, model.page_bytes)]
    pages = sizing.pages_in(model, rooms, max_batch=256, step=2048)
    assert pages * 32 >= 256 * 2000 and pages * model.page_bytes < 65 * 10**9
    assert sizing.pages_in(model, rooms, max_batch=1, step=2048) == 4097


PREFILL = {
    "tokens": [[1, 2, 3, 4, 5, 0], [6, 0, 0, 0, 0, 0]],
    "seq_lens": [5, 1],
    "seq_block_ids": [[3, 1], [2, 0]],
}
DECODE = {
    "tokens": [[7], [8]],
    "seq_lens": [6, 2],
    "start_positions": [5, 1],
    "seq_block_ids": [[3, 1], [2, 0]],
}


def test_unused_slots_may_hold_anything():
    model, _ = stand_in_model()
    cache = model.new_cache(4)
    junk = {"tokens": [[1, 2, 3, 4, 5, -7], [6] + [10**9] * 5], "seq_block_ids": [[3, 1], [2, 10**9]]}
    logits = model.prefill(**PREFILL | junk, cache=cache)
    assert [logits[0, 4].argmax(), logits[1, 0].argmax()] == expected([1, 2, 3, 4, 5], 1) + expected([6], 1)
    assert logits.shape == (2, 6, VOCAB) and not logits[1, 1:].any()
    chosen = model.decode(**DECODE, cache=cache).argmax(-1)
    assert chosen.tolist() == [expected([1, 2, 3, 4, 5, 7], 1), expected([6, 8], 1)]


def test_a_recurrent_model_decodes_only_from_the_state_that_its_cache_holds():
    model, session = stand_in_model(pools=("kv", "state"))
    cache = model.new_cache(4)

    def decode(position):
        return model.decode([[7]], [position + 1], [position], [[3, 1]], cache)[0, 0].argmax()

    def refused(position):
        with pytest.raises(RequestError, match=f"Position {position} cannot be decoded"):
            decode(position)

    refused(2)
    for _ in range(2):
        model.prefill([[1, 2, 3]], [3], [[3]], cache)
        refused(2), refused(4)
        # A full page keeps its state, so the position after it may be decoded again.
        assert [decode(at) for at in (3, 4, 4, 5)] == [
            expected([1, 2, 3, *[7] * n], 1)[0] for n in (1, 2, 2, 3)
        ]
        refused(5), refused(3)
    assert len(session.batches) == 10


def test_decoding_across_the_switch_of_rope_asks_for_a_new_prefill():
    session = StandInSession(stand_in_config(rope_switch=3))
    model = Model(Path("no-bundle"), Manifest("cpu", (), {}, {}, {}, session.model), session)
    cache, pages = model.new_cache(4), [[3, 1]]
    model.prefill([[1, 2, 3]], [3], pages, cache)
    with pytest.raises(RequestError, match="Prefill the whole sequence again"):
        model.decode([[4]], [4], [3], pages, cache)
    model.prefill([[1, 2, 3, 4]], [4], pages, cache)
    assert [model.decode([[5]], [5], [4], pages, cache).argmax()] == expected(
        [1, 2, 3, 4, 5], 1, rope_switch=3
    )


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("prefill", {"tokens": [[1, 2, 3, 4, VOCAB, 0], [6] * 6]}, "token ids"),
        ("prefill", {"tokens": np.ones((2, 6))}, "float64"),
        ("prefill", {"seq_lens": [7, 1]}, "columns"),
        ("prefill", {"seq_lens": [5]}, "shape"),
        ("prefill", {"seq_lens": [5, -1]}, "holds -1"),
        ("prefill", {"seq_block_ids": [[3], [2]]}, "needs 2 pages"),
        ("prefill", {"seq_block_ids": [[3, 4], [2, 0]]}, "holds 4"),
        ("prefill", {"seq_block_ids": [[3, 2**32 + 1], [2, 0]]}, "pages run from"),
        ("prefill", {"seq_block_ids": [[0, 1], [2, 0]]}, "page 0"),
        ("prefill", {"seq_block_ids": [[3, 1], [3, 0]]}, "page 3"),
        ("prefill", {"cache": np.zeros((4, 64))}, "new_cache"),
        ("prefill", {"cache": stand_in_model()[0].new_cache(4)}, "new_cache"),
        ("decode", {"tokens": [7, 8]}, "shape"),
        ("decode", {"tokens": [[7], [-1]]}, "token ids"),
        ("decode", {"start_positions": [6, 1]}, "start_positions"),
        ("decode", {"seq_lens": [65, 2], "start_positions": [64, 1]}, "max-seq-len"),
        ("decode", {"seq_block_ids": [[-1, 1], [2, 0]]}, "holds -1"),
    ],
)
def test_bad_arrays_never_reach_the_session(method, change, message):
    model, session = stand_in_model()
    arguments = {"prefill": PREFILL, "decode": DECODE}[method] | {"cache": model.new_cache(4)} | change
    with pytest.raises(RequestError, match=message):
        getattr(model, method)(**arguments)
    assert not session.batches
