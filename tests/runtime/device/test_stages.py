"""A model in stages on the CPU gives what one device gives."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tank_runtime
from support.family_toys import seeded_tokens
from tank_runtime.device.stage import Stage
from tank_runtime.engine import Request
from tank_runtime.errors import DeviceError, OptionError

TOKENS, TWO = seeded_tokens(200), ["cpu", "cpu"]
PROMPTS = [TOKENS[: 3 + 31 * i] for i in range(6)]


@pytest.fixture(scope="module")
def whole(toy_bundle):
    return tank_runtime.load(toy_bundle(), 80)


def test_logits_scores_and_embeddings(toy_bundle, whole):
    model = tank_runtime.load(toy_bundle(), 80, devices=TWO)
    np.testing.assert_array_equal(model.logits(TOKENS), whole.logits(TOKENS))
    results = []
    for each in (model, whole):
        each.engine.scheduler.prefill_budget = 24
        requests = [Request(prompt, 0, prompt_logprobs=1) for prompt in PROMPTS]
        requests += [Request(prompt, 0, pooling="mean") for prompt in PROMPTS]
        each.engine.add(*(generations := list(map(each.engine.prepare, requests))))
        each.engine.run_until(lambda each=each: not each.engine.busy)
        results.append(np.concatenate([g.prompt_logprobs or g.embedding for g in generations]))
    np.testing.assert_allclose(*results, atol=1e-4)


def test_each_stage_has_only_its_own_layers_in_its_cache(toy_bundle, whole):
    cache, one = (
        tank_runtime.load(toy_bundle(), devices=TWO).new_cache(40)._storage,
        whole.new_cache(40)._storage,
    )
    assert [each.views[0].byte_length for each in (cache, *cache.earlier)] == [
        one.views[0].byte_length // 2
    ] * 2


def test_seeded_weights_are_the_same_in_stages(toy_bundle):
    models = (tank_runtime.load(toy_bundle(), random_weights=3, devices=devices) for devices in (TWO, None))
    np.testing.assert_array_equal(*(model.logits(TOKENS[:9]) for model in models))


def test_tokens_are_fed_to_the_first_stage_as_on_gpus(toy_bundle, whole):
    model = tank_runtime.load(toy_bundle(), 30, devices=TWO)
    model._session.overlaps = True
    for steps in (model._session.steps, model._session._earlier[0]._stage.steps):
        steps._pads = steps.polls = True
    for prompts in (PROMPTS[:1], PROMPTS):
        assert model.generate(prompts, 30, ignore_eos=True) == whole.generate(prompts, 30, ignore_eos=True)


def test_stages_work_at_the_same_time(toy_bundle, monkeypatch):
    """The first stage's second batch cannot go on until the last has started on the one before."""
    model, forward, firsts = tank_runtime.load(toy_bundle(), 80, devices=TWO), Stage.prepare, []
    meeting = threading.Barrier(2)

    def meet(stage, batch, *more):
        launch = forward(stage, batch, *more)

        def late(carried):
            firsts.append(first := batch.rows[0, 1])
            if (stage.layers.start, first) in ((0, 24), (1, 0)):
                meeting.wait(60)
            return launch(carried)

        return late

    monkeypatch.setattr(Stage, "prepare", meet)
    model.engine.scheduler.prefill_budget = 24
    model.generate([TOKENS[:60]], 1)
    assert sorted(firsts) == [0, 0, 24, 24, 48, 48]


def test_threads_share_the_stages(toy_bundle, whole):
    model = tank_runtime.load(toy_bundle(), 80, devices=TWO)

    def work(model, prompt):
        return model.generate([prompt], 9, ignore_eos=True)[0].token_ids, model.logits(prompt)[-1].argmax()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, [model] * 6, PROMPTS)) == [work(whole, prompt) for prompt in PROMPTS]


def test_a_stage_that_fails_ends_its_requests_and_takes_new_ones(toy_bundle, whole, monkeypatch):
    model = tank_runtime.load(toy_bundle(), 80, devices=TWO)

    def fail(*_):
        raise DeviceError("No memory.")

    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="No memory"):
        patch.setattr(model._session._earlier[0]._stage, "prepare", fail)
        model.generate(PROMPTS, 5)
    assert model.generate(PROMPTS, 5) == whole.generate(PROMPTS, 5)


@pytest.mark.parametrize("devices", [None, TWO])
def test_closing_frees_the_memory_at_once(toy_bundle, devices):
    gc.disable()
    try:
        with tank_runtime.load(toy_bundle(), 20, devices=devices) as model:
            model._session.steps.polls = True
            model.generate(PROMPTS[:2], 3)
            stages = [model._session, *(each._stage for each in getattr(model._session, "_earlier", ()))]
            held = [weakref.ref(each) for stage in stages for each in (stage.program, stage.steps)]
            del stages
        assert not any(each() for each in held)
    finally:
        gc.enable()


def test_the_command_line(toy_bundle, tank):
    generate = ["generate", toy_bundle(), "--prompt", "The fox", "--max-tokens", 5, "--json"]
    assert tank(*generate, "--devices", "cpu,cpu", "--layer-split", "1,1")["text"] == tank(*generate)["text"]
    assert "at most 2 stages, not 3" in tank(*generate, "--devices", "cpu,cpu,cpu", status=2)


@pytest.mark.parametrize(
    ("options", "error", "said"),
    [
        ({"devices": []}, OptionError, "must be a list of 1 to"),
        ({"devices": ["gpu0"]}, OptionError, "'gpu0' is not a device"),
        ({"devices": [0]}, OptionError, "0 is not a device"),
        ({"devices": "cpu,"}, OptionError, "'' is not a device"),
        ({"devices": ["cuda:99"]}, DeviceError, "There is no cuda:99: of that kind"),
        ({"devices": TWO, "layer_split": [2]}, OptionError, "one number for each of the 2 devices"),
        ({"devices": TWO, "layer_split": [2, 0]}, OptionError, "must be at least 1"),
        ({"layer_split": "1,1"}, OptionError, "Name as many with --devices"),
        ({"host_experts": 1}, OptionError, "this model has 0 layers with experts"),
        ({"host_experts": "all"}, OptionError, "must be an integer"),
        ({"gpu_memory": 0.9}, OptionError, "a size such as 24GiB"),
        ({"gpu_memory": "24"}, OptionError, "a size such as 24GiB"),
    ],
)
def test_bad_options_are_named(toy_bundle, options, error, said):
    with pytest.raises(error, match=said):
        tank_runtime.load(toy_bundle(), **options)
