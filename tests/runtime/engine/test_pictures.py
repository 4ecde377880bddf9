"""Pictures in the engine, on compiled toys: against transformers, and through every way of scheduling."""

import copy
import dataclasses
import functools

import numpy as np
import pytest
import torch

import tank_export
import tank_runtime
from support.family_toys import seeded_tokens
from support.head_toys import write_eagle
from support.picture_toys import PICTURE_TOYS, picture_logits, prompt_with, seeded_pixels, write_picture_toy
from support.thorough import thorough_but
from tank_export.building.api import build_quickly
from tank_runtime.engine import Request, encoding
from tank_runtime.errors import DeviceError, RequestError
from tank_runtime.media.picture import Picture

#: One has RoPE on three axes and deep features, and the other attends both ways.
QWEN, GEMMA = BOTH = "qwen3_vl", "gemma4"
TEXT = [min(token, 300) for token in seeded_tokens(40)]


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    @functools.cache
    def toy(name):
        model = write_picture_toy(folder := tmp_path_factory.mktemp("toy"), name)
        return model, build_quickly(folder, folder / "bundle", target="cpu", dtype="f32", page_size=4)

    return toy


def request_for(name, *seeds, start=0, **settings):
    """A few words, then each seed's picture with a few more."""
    parts = [TEXT[start : start + 5]]
    for i, seed in enumerate(seeds):
        parts += [seeded_pixels(name, seed), TEXT[10 + 3 * i : 13 + 3 * i]]
    prompt, pictures = prompt_with(name, *parts)
    return Request(prompt, **{"max_tokens": 8, "ignore_eos": True} | settings, pictures=pictures)


def run(engine, *requests):
    engine.add(*(generations := [engine.prepare(request) for request in requests]))
    engine.run_until(lambda: not engine.busy)
    return generations


def assert_as_transformers(reference, generation):
    request, new = generation.request, generation.token_ids
    logits = picture_logits(reference, [*request.prompt, *new[:-1]], request.pictures)[-len(new) :]
    assert generation.error is None and len(new) == request.max_tokens and new == logits.argmax(1).tolist()
    np.testing.assert_allclose(generation.logprobs, logits.log_softmax(1).amax(1), atol=1e-4)


def mixed_requests(name):
    pictures = [(0,), (1, 2), (), (3, 0), (2,)]
    return [request_for(name, *seeds, start=i) for i, seeds in enumerate(pictures)]


@pytest.mark.parametrize("name", thorough_but(BOTH, PICTURE_TOYS))
@pytest.mark.parametrize(("budget", "overlaps"), [(512, False), (7, False), (7, True)])
def test_whole_or_in_pieces_beside_other_requests(toys, name, budget, overlaps):
    reference, bundle = toys(name)
    model = tank_runtime.load(bundle, 200)
    model.engine.scheduler.prefill_budget, model._session.overlaps = budget, overlaps
    for generation in run(model.engine, *mixed_requests(name)):
        assert_as_transformers(reference, generation)


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    "options", [{"devices": ["cpu", "cpu"]}, {"speculate": "ngram"}, {"speculate": None}]
)
def test_in_stages_and_with_speculation(toys, name, options):
    reference, bundle = toys(name)
    # The last has the model draft for itself, without seeing the pictures.
    engine = tank_runtime.load(bundle, 200, **{key: each or bundle for key, each in options.items()}).engine
    engine.scheduler.prefill_budget, engine.speculation.draft_budget = 30, None
    requests = [dataclasses.replace(each, max_tokens=40) for each in mixed_requests(name)]
    for generation in run(engine, *requests):
        assert_as_transformers(reference, generation)
    assert "devices" in options or engine.speculation.counts.proposed


def test_with_a_draft_head_whose_steps_are_queued_ahead(toys, tmp_path):
    reference, bundle = toys(QWEN)
    write_eagle(tmp_path / "head", authors=True)
    head = tank_export.build_head(tmp_path / "head", bundle, tmp_path / "bundle")
    model = tank_runtime.load(bundle, 200, speculate=head)
    engine, model._session.overlaps = model.engine, True
    engine.scheduler.prefill_budget, engine.speculation.draft_budget = 30, None
    for generation in run(engine, *mixed_requests(QWEN)):
        assert_as_transformers(reference, generation)
    assert engine.speculation.counts.proposed


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_picture_survives_preemption(toys, name, prefix_cache):
    reference, bundle = toys(name)
    engine = tank_runtime.load(bundle, 36, prefix_cache=prefix_cache).engine
    for generation in run(engine, *(request_for(name, seed, max_tokens=60) for seed in (0, 1, 3))):
        assert_as_transformers(reference, generation)
    assert engine.scheduler.preemptions and (engine.encoder.encoded == 3) == prefix_cache


@pytest.mark.parametrize("name", BOTH)
def test_the_caches_go_by_a_picture_s_content(toys, name):
    reference, bundle = toys(name)
    engine, request = tank_runtime.load(bundle, 200).engine, request_for(name, 0)
    (first,), (picture,) = run(engine, request), request.pictures

    def after(pixels=picture.pixels, **changes):
        """Returns how many of its tokens were cached, and how many pictures were encoded for it."""
        before, pictures = engine.encoder.encoded, [Picture(pixels.copy(), picture.start)]
        (generation,) = run(engine, dataclasses.replace(request, pictures=pictures, **changes))
        assert_as_transformers(reference, generation)
        return generation.cached_tokens, engine.encoder.encoded - before

    next_turn = [*request.prompt, *first.token_ids, *TEXT[:4]]
    assert after(prompt=next_turn) == (36, 0)
    assert after(prompt=[7, *request.prompt[1:]]) == (0, 0)
    # The last pixel's row is not in the page where the picture starts, but every row depends on it.
    changed = picture.pixels.copy()
    changed[-1, -1] = ~changed[-1, -1]
    assert after(changed) == after(picture.pixels.reshape(picture.pixels.shape[1], -1, 3)) == (4, 1)
    assert after(cache_salt=b"another user") == (0, 1)
    assert run(engine, dataclasses.replace(request, pictures=()))[0].cached_tokens == 4


def test_the_cache_of_features_has_a_limit(toys, monkeypatch):
    monkeypatch.setattr(encoding, "CACHE_BYTES", 30 * 3 * 96 * 4)
    engine = tank_runtime.load(toys(QWEN)[1], 200).engine
    for start, seed in enumerate([0, 0, 1, 0]):
        run(engine, request_for(QWEN, seed, start=start))
    assert engine.encoder.encoded == 3


@pytest.mark.parametrize(("budget", "is_sliced"), [(150, False), (30, True)])
def test_encoding_keeps_to_a_step_s_budget_while_others_decode(toys, monkeypatch, budget, is_sliced):
    reference, bundle = toys(QWEN)
    model, pieces = tank_runtime.load(bundle, 200), []
    engine, tower, encode = model.engine, model.manifest.model.tower, model._session.tower.encode
    monkeypatch.setattr(
        model._session.tower, "encode", lambda *given: pieces.append(given[1]) or encode(*given)
    )
    pixels = np.random.default_rng(0).integers(0, 256, (96, 88, 3), np.uint8)
    prompt, pictures = prompt_with(QWEN, TEXT[:5], pixels, TEXT[5:8])
    engine.scheduler.prefill_budget, patches = budget, 24 * 22
    engine.add(stream := engine.prepare(Request(TEXT[:3], 200, ignore_eos=True)))
    engine.add(seeing := engine.prepare(Request(prompt, 4, ignore_eos=True, pictures=pictures)))

    def cost(piece):
        attention = tower.attention_cost + tower.pair_cost * patches * (not piece.only_keys)
        each = sum(tower.mlp_cost if i % 2 else attention for i in piece.sublayers)
        return each * len(piece.patches or range(patches))

    while not seeing.finish_reason:
        tokens, done = len(stream.tokens), len(pieces)
        engine.step()
        assert len(stream.tokens) == tokens + 1 and sum(map(cost, pieces[done:])) <= budget
    assert len(pieces) > 1 and any(piece.patches for piece in pieces) == is_sliced
    assert_as_transformers(reference, seeing)


def test_a_picture_that_is_aborted_or_does_not_fit_disturbs_nobody(toys, monkeypatch):
    reference, bundle = toys(QWEN)
    model = tank_runtime.load(bundle, 200)
    engine, encode = model.engine, model._session.tower.encode
    engine.scheduler.prefill_budget = 4
    engine.add(aborted := engine.prepare(request_for(QWEN, 0)))
    engine.step()
    engine.abort(aborted)

    def without_room(pixels, piece):
        if pixels.shape[0] == 40:
            raise DeviceError("No room.")
        return encode(pixels, piece)

    monkeypatch.setattr(model._session.tower, "encode", without_room)
    large, other = run(engine, request_for(QWEN, 1), request_for(QWEN, 3))
    assert aborted.finish_reason == "abort" and isinstance(large.error, DeviceError)
    assert_as_transformers(reference, other)


def test_scores_of_the_prompt_and_an_adapter(toys, tmp_path):
    import peft

    reference, bundle = toys(QWEN)
    settings = peft.LoraConfig(r=2, target_modules=["o_proj", "up_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    (adapted := peft.get_peft_model(copy.deepcopy(reference), settings)).save_pretrained(tmp_path)
    engine = tank_runtime.load(bundle, 200, {"toy": tmp_path}).engine
    with_adapter, scored = run(
        engine, request_for(QWEN, 0, adapter=0), request_for(QWEN, 0, prompt_logprobs=0)
    )
    assert_as_transformers(adapted.eval(), with_adapter)
    prompt, wanted = (
        scored.request.prompt,
        picture_logits(reference, scored.request.prompt, scored.request.pictures),
    )
    wanted = wanted.log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
    np.testing.assert_allclose(scored.prompt_logprobs, wanted, atol=1e-4)


def test_a_step_of_text_has_nothing_of_pictures(toys, monkeypatch):
    model, batches = tank_runtime.load(toys(QWEN)[1], 200), []
    forward = model._session.forward
    run(model.engine, request_for(QWEN, 0))
    monkeypatch.setattr(
        model._session, "forward", lambda batch, *more: batches.append(batch) or forward(batch, *more)
    )
    run(model.engine, request_for(QWEN))
    assert batches and not any(batch.pictures for batch in batches)


def test_pictures_that_do_not_match_the_prompt_are_refused(toys, toy_bundle):
    engine, request = tank_runtime.load(toys(GEMMA)[1], 200).engine, request_for(GEMMA, 0)
    (picture,), prompt = request.pictures, list(request.prompt)
    for changes, said in [
        ({"pictures": [picture, picture]}, "Picture 2 needs 21 of the token"),
        ({"prompt": prompt[:10] + prompt[11:]}, "Picture 1 needs 21 of the token"),
        ({"prompt": [*prompt[:10], 5, *prompt[10:]]}, "no other tokens between"),
        ({"prompt": prompt[:-3]}, "a token after its last picture"),
        ({"pictures": [Picture(picture.pixels[1:], 5)]}, "multiples of 12"),
        ({"pictures": [Picture(picture.pixels / 255, 5)]}, "uint8 pixels"),
        ({"pictures": [Picture(np.tile(picture.pixels, (4, 4, 1)), 5)]}, "more than this model's 70 squares"),
    ]:
        with pytest.raises(RequestError, match=said):
            engine.prepare(dataclasses.replace(request, **changes))
    with pytest.raises(RequestError, match="reads no pictures"):
        tank_runtime.load(toy_bundle()).engine.prepare(request)
