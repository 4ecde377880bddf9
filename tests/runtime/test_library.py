"""What the server can do, from Python: chats, constraints, scores and streams."""

import asyncio
import gc
import json
import threading
import weakref

import numpy as np
import pytest

import tank_runtime
from support.references import prompt_of, toy_greedy, toy_logits
from support.scripted import ARGUMENTS, CALLS, HI, THOUGHT, TOOLS, scripted_model
from support.syntaxes import SYNTAXES
from tank_runtime.bundle import building
from tank_runtime.cli import common
from tank_runtime.errors import BundleError, OptionError, RequestError

LONG = {"max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(toy_bundle):
    return tank_runtime.load(toy_bundle(), kv_pages=64)


def reference_logprobs(toy, tokens):
    logits = toy_logits(toy, tokens).astype(np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def test_chat(toy, model):
    other = [{"role": "system", "content": "Be brief."}, *HI]
    wanted = [toy_greedy(toy, model.tokenizer.encode_chat(each), 6) for each in (HI, other)]
    assert [each.token_ids for each in model.chat([HI, other], max_tokens=6, ignore_eos=True)] == wanted
    (reply,) = model.chat(HI, ignore_eos=True)
    assert len(reply.token_ids) == 256 - len(model.tokenizer.encode_chat(HI))
    assert "".join(model.stream_chat(HI, ignore_eos=True)) == reply.text


def test_thoughts_and_calls(tmp_path, capsys):
    model, session = scripted_model(tmp_path, SYNTAXES["qwen3.5"].template("<think>"))
    tokens = model.tokenizer.encode(f"{THOUGHT}So\n{CALLS}")
    session.script = iter(tokens)
    (reply,) = model.chat(HI, tools=TOOLS)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm, é.", "So", "tool_calls")
    assert [json.loads(call["function"]["arguments"]) for call in reply.tool_calls] == ARGUMENTS
    session.script = iter(tokens)
    stream = model.stream_chat([*HI, reply.message, *HI], tools=TOOLS)
    assert list(dict(stream.parts())) == ["thought", "text", "call", "arguments"]
    assert (stream.result().text, stream.result().finish_reason) == ("So", "tool_calls")
    assert any(CALLS in model.tokenizer.decode(batch.rows[:, 0].tolist()) for batch in session.batches)
    session.script = iter(model.tokenizer.encode(f"{THOUGHT}So"))
    capsys.readouterr()
    common.show(model.stream_chat(HI))
    assert capsys.readouterr() == ("So", "Hm, é.\n")


def test_n_penalties_and_logprobs(toy, model):
    prompt, settings = prompt_of(9), {"max_tokens": 8, "temperature": 1, "seed": 3, "ignore_eos": True}
    replies = model.generate([prompt, prompt], n=3, logprobs=2, frequency_penalty=2, **settings)
    assert [r.token_ids for r in replies[:3]] == [r.token_ids for r in replies[3:]]
    assert len({tuple(each.token_ids) for each in replies}) == 3
    for reply in replies:
        wanted = reference_logprobs(toy, prompt + reply.token_ids)[8:-1]
        np.testing.assert_allclose(reply.logprobs, wanted[range(8), reply.token_ids], atol=1e-3)
        assert [list(top) for top in reply.top_logprobs] == np.argsort(-wanted)[:, :2].tolist()
    assert model.generate([prompt], 4, logit_bias={7: 100})[0].token_ids == [7] * 4
    assert model.generate([prompt], 4, logit_bias={7: 100}, stop_token_ids=[7], min_tokens=2)[0].token_ids[
        2:
    ] == [7]


def test_constraints(model):
    def texts(**constraint):
        return {each.text for each in model.generate("Hi", 40, 1.0, seed=0, n=8, **constraint)}

    assert (
        texts(choice=["yes", "no"])
        == texts(regex="yes|no")
        == texts(grammar='root ::= "yes" | "no"')
        == {"yes", "no"}
    )
    assert texts(json_schema={"const": [True]}) == {"[true]"}
    assert model.chat(HI, regex="é{3}")[0].text == "ééé"


def test_score(toy, model):
    prompts = [prompt_of(256), prompt_of(1), model.tokenizer.encode("Hello world", True)]
    for prompt, score in zip(prompts, model.score([*prompts[:2], "Hello world"], logprobs=1), strict=True):
        wanted = reference_logprobs(toy, prompt)[:-1]
        np.testing.assert_allclose(score.logprobs, wanted[range(len(wanted)), prompt[1:]], atol=1e-3)
        assert (score.token_ids, [next(iter(top)) for top in score.top_logprobs]) == (
            prompt,
            wanted.argmax(-1).tolist(),
        )


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda model: model.generate("a", tools=[]), "no option 'tools'"),
        (lambda model: model.generate("a", n=0), "n must be at least 1"),
        (lambda model: model.generate("a", regex="a", choice=["a"]), "exactly one"),
        (lambda model: model.generate("a", regex="("), "cannot be enforced"),
        (lambda model: model.generate("a", grammar="root ::= ("), "neither GBNF nor Lark"),
        (lambda model: model.generate("a", logit_bias=[1]), "logit_bias"),
        (lambda model: model.generate("a", json_schema={"type": int}), "must be JSON"),
        (lambda model: model.generate("a", choice=["\ud800"]), "valid Unicode"),
        (lambda model: model.chat("Hello"), "messages"),
        (lambda model: model.chat([{"role": "robot", "content": "a"}]), "robot"),
        (lambda model: model.chat(HI, tool_choice="required"), "not in tools"),
        (lambda model: model.score([prompt_of(257)]), "too long"),
    ],
)
def test_bad_input(model, call, said):
    with pytest.raises(RequestError, match=said):
        call(model)


def test_async_streams_share_steps_and_end_when_cancelled(model):
    async def text_of(stream):
        return "".join([piece async for piece in stream])

    async def story():
        prompts = [prompt_of(4 + n) for n in range(10)]
        texts = await asyncio.gather(*(text_of(model.stream(each, 12)) for each in prompts))
        assert texts == [each.text for each in model.generate(prompts, 12)]
        await anext(stream := model.stream("Hi", **LONG))
        task = asyncio.create_task(text_of(stream))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return stream

    assert asyncio.run(story()).result().finish_reason == "abort"


def test_another_thread_closes_a_stream_that_is_in_a_step(model, monkeypatch):
    stream, step, steps = model.stream("Hi", **LONG), model.engine.step, []

    def slow_step():
        if len(steps) == 5:
            (closing := threading.Thread(target=stream.close)).start()
            closing.join()
        steps.append(step())

    monkeypatch.setattr(model.engine, "step", slow_step)
    assert "".join(stream) == stream.result().text
    assert (len(steps), stream.result().finish_reason) == (6, "abort")
    (unstarted := model.stream("Hi")).close()
    assert list(unstarted) == []
    model.generate("Bye", 1)
    assert model.engine.scheduler.pool.used == 0 and not model.engine.busy


def test_closing_a_model_ends_its_streams_and_frees_it(toy_bundle):
    with tank_runtime.load(toy_bundle(), kv_pages=32) as model:
        next(stream := model.stream("Hi", **LONG))
        session = weakref.ref(model._session)
    gc.collect()
    assert list(stream) == [] and session() is None
    for call in (model.generate, model.stream, model.score, model.embed, model.logits):
        with pytest.raises(RequestError, match="closed"):
            call("Hi")
    model.close()


def test_loading_a_source(toy, toy_bundle, monkeypatch, tmp_path):
    built, builder = [], building.find_builder()
    with pytest.raises(BundleError, match="no-such-bundle"):
        tank_runtime.load("no-such-bundle")
    with pytest.raises(OptionError, match="Unknown option 'quantize'"):
        tank_runtime.load(toy.folder, quantize="fp8")
    with pytest.raises(OptionError, match="quant is not an option"):
        tank_runtime.load(toy_bundle(), quant="fp8")
    monkeypatch.setattr(builder, "cached_bundle", lambda *a, **k: built.append((a[0], k)) or toy_bundle())
    assert tank_runtime.load("owner/name", quant="fp8").vocab_size == tank_runtime.load(toy.folder).vocab_size
    assert built == [("owner/name", {"quant": "fp8"}), (str(toy.folder), {})]
    monkeypatch.setattr(building, "find_builder", lambda: None)
    with pytest.raises(BundleError, match="full install"):
        tank_runtime.load("owner/name")
