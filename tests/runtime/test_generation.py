"""A compiled toy through the Python interface, against transformers."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import tank_runtime
from support.references import prompt_of, toy_greedy, toy_logits
from tank_runtime.errors import BundleError, OptionError, RequestError

PAGE = 16
CLOSE = {"atol": 2e-4, "rtol": 0}


@pytest.fixture(scope="module")
def model(toy_bundle):
    return tank_runtime.load(toy_bundle(), kv_pages=64)


def new_tokens(model, prompts, count, **settings):
    return [done.token_ids for done in model.generate(prompts, count, ignore_eos=True, **settings)]


@pytest.mark.parametrize("length", [1, PAGE + 1, 256])
def test_logits(toy, model, length):
    logits = model.logits(prompt_of(length))
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, toy_logits(toy, prompt_of(length)), **CLOSE)


def test_prompts_around_a_page_give_the_tokens_of_an_uncached_run(toy, model):
    prompts = [prompt_of(length) for length in (1, PAGE - 1, PAGE, PAGE + 1, 3 * PAGE)]
    wanted = [toy_greedy(toy, prompt, 20) for prompt in prompts]
    assert [new_tokens(model, [prompt], 20)[0] for prompt in prompts] == wanted
    cached = model.engine.scheduler.cached_tokens
    assert new_tokens(model, prompts, 20) == wanted
    assert model.engine.scheduler.cached_tokens == cached + 3 * PAGE


def test_preemption_and_chunked_prefill_change_no_token(toy, toy_bundle):
    model = tank_runtime.load(toy_bundle(), kv_pages=43, prefix_cache=False)
    # Together more than one step's tokens, and in the end more than the pool's.
    prompts = [prompt_of(length) for length in (191, 192, 208)]
    assert new_tokens(model, prompts, 40) == [toy_greedy(toy, prompt, 40) for prompt in prompts]
    assert model.engine.scheduler.preemptions > 0


def test_text_and_eos_are_those_of_transformers(toy, model):
    prompts = [model.tokenizer.encode(f"Hello {n}", add_special_tokens=True) for n in range(12)]
    completions = model.generate([f"Hello {n}" for n in range(12)], max_tokens=60)
    for prompt, completion in zip(prompts, completions, strict=True):
        whole = toy.model.generate(torch.tensor([prompt]), max_new_tokens=60, do_sample=False)
        tokens = whole[0, len(prompt) :].tolist()
        assert completion.token_ids == tokens
        assert completion.text == model.tokenizer.decode(tokens, skip_special_tokens=True)
        assert completion.finish_reason == ("stop" if tokens[-1] == 2 else "length")
    assert {completion.finish_reason for completion in completions} == {"stop", "length"}


def test_prefill_and_decode_with_scattered_pages(toy, model):
    sequences = [prompt_of(length) for length in (PAGE + 1, 6, 2 * PAGE + 1)]
    lengths = np.array([len(sequence) - 1 for sequence in sequences] + [0])
    tokens = np.full((4, 2 * PAGE), 319)
    for row, sequence in zip(tokens, sequences, strict=False):
        row[: len(sequence) - 1] = sequence[:-1]
    pages, cache = [[7, 2, 0], [4, 7, 7], [1, 6, 3], [0, 0, 0]], model.new_cache(8)
    prefilled = model.prefill(tokens, lengths, pages, cache)
    last = [[sequence[-1]] for sequence in sequences] + [[0]]
    decoded = model.decode(last, lengths + (lengths > 0), lengths, pages, cache)
    assert np.isfinite(prefilled).all() and np.isfinite(decoded).all()
    for row, sequence in enumerate(sequences):
        logits = np.concatenate([prefilled[row, : lengths[row]], decoded[row]])
        np.testing.assert_allclose(logits, toy_logits(toy, sequence), **CLOSE)


def test_a_seed_fixes_a_prompt_s_tokens_in_any_batch(model):
    first, second = prompt_of(5), prompt_of(20)
    alone = new_tokens(model, [first], 16, temperature=1.0, seed=7)
    assert new_tokens(model, [second, first], 16, temperature=1.0, seed=7)[1:] == alone
    for other in (8, 7 + 2**32, None):
        assert new_tokens(model, [first], 16, temperature=1.0, seed=other) != alone
    unseeded = new_tokens(model, [first, first], 16, temperature=1.0)
    assert unseeded[0] != unseeded[1]


def test_top_k_and_top_p_bound_the_choice(toy, model):
    prompt = prompt_of(5)
    for narrow in ({"top_k": 1}, {"top_p": 1e-4}):
        assert new_tokens(model, [prompt], 8, temperature=2.0, **narrow) == [toy_greedy(toy, prompt, 8)]
    (tokens,) = new_tokens(model, [prompt], 40, temperature=5.0, top_k=3, seed=0)
    logits = toy_logits(toy, prompt + tokens)[len(prompt) - 1 : -1]
    assert {int((row > row[token]).sum()) for row, token in zip(logits, tokens, strict=True)} == {0, 1, 2}


def test_stop_strings_and_streaming(model):
    settings = {"max_tokens": 40, "ignore_eos": True}
    (whole,) = model.generate(["Hello"], **settings)
    assert "".join(model.stream("Hello", **settings)) == whole.text
    stop = whole.text[12:16]
    (cut,) = model.generate(["Hello"], stop=["never there", stop], **settings)
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert len(cut.token_ids) < 40 and cut.token_ids == whole.token_ids[: len(cut.token_ids)]
    assert "".join(model.stream("Hello", stop=stop, **settings)) == cut.text


def test_an_abandoned_stream_frees_its_pages(model):
    pieces = model.stream("Hello", max_tokens=200, ignore_eos=True)
    next(pieces)
    assert model.engine.scheduler.pool.used > 0
    del pieces
    model.generate(["Bye"], max_tokens=1)
    assert model.engine.scheduler.pool.used == 0 and not model.engine.busy


def test_two_models_and_four_threads(toy, toy_bundle, model):
    models = [model, tank_runtime.load(toy_bundle())]
    prompts = [prompt_of(3 + n, seed=1) for n in range(12)]

    def work(n):
        return new_tokens(models[n % 2], [prompts[n]], 8)[0], models[n % 2].logits(prompts[n])

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(12)))
    for prompt, (tokens, logits) in zip(prompts, results, strict=True):
        assert tokens == toy_greedy(toy, prompt, 8)
        np.testing.assert_allclose(logits, toy_logits(toy, prompt), **CLOSE)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's count of resident pages")
def test_ten_thousand_steps_leak_nothing_and_overwrite_nothing(model):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    early = model.logits(prompt_of(4))
    saved = early.copy()
    for round_ in range(110):
        if round_ == 10:
            before = resident()
        new_tokens(model, [prompt_of(4, seed=round_)], 100)
    assert resident() - before < 8 << 20
    model.logits(prompt_of(4, seed=1))
    np.testing.assert_array_equal(early, saved)


def test_a_prompt_that_is_too_long(model):
    for call in (model.logits, model.generate, model.stream):
        with pytest.raises(RequestError, match="too long: it has 257 tokens"):
            call(prompt_of(257))


@pytest.mark.parametrize("name", ["params.irpa", "model.vmfb", "tokenizer.json"])
def test_a_damaged_bundle_is_refused(toy_bundle, tmp_path, name):
    path = shutil.copytree(toy_bundle(), tmp_path / "moved é") / name
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(BundleError, match=f"{name} is damaged"):
        tank_runtime.load(path.parent)


@pytest.mark.parametrize("option", [{"kv_pages": 1}, {"max_batch": 0}, {"threads": "2"}])
def test_bad_options(toy_bundle, option):
    with pytest.raises(OptionError, match=next(iter(option))):
        tank_runtime.load(toy_bundle(), **option)
