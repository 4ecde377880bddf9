"""What a request leaves out or overstates, and whether each field of a reply describes the right text."""

import io
import itertools
import json
import random

import numpy as np
import pytest

from support.scripted import HI, TOOLS
from support.served import both_ways, call, chat, message, post, respond, scripted_server
from tank_runtime.bundle.sampling import SamplingDefaults
from tank_runtime.model import Model
from tank_runtime.server.replies import alignment

OWN = SamplingDefaults(temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05)
BODIES = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI},
}
SAY = call("say", {"a": "So"})


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("bundle"), context=1024, model_defaults=OWN) as served:
        yield served


def sampling(request):
    return request.temperature, request.top_k, request.top_p, request.repetition_penalty


@pytest.mark.parametrize("path", BODIES)
def test_what_a_request_leaves_out_comes_from_the_model(served, path):
    for given, wanted in [
        ({}, (0.7, 20, 0.8, 1.05)),
        ({"temperature": 0, "top_p": None}, (0, 20, 0.8, 1.05)),
        ({"top_k": -1, "top_p": 1, "repetition_penalty": 1}, (0.7, 0, 1, 1)),
    ]:
        assert post(served, path, BODIES[path] | given)[0] == 200
        assert sampling(served.requests[-1]) == wanted


def test_a_response_reports_the_settings_that_were_used(served):
    reply = respond(served, "ok", top_p=0.5, tools=[{"type": "web_search"}])
    assert (reply.temperature, reply.top_p, reply.tools) == (0.7, 0.5, [])
    assert reply.completed_at >= reply.created_at


def test_a_server_can_do_without_the_model_s_defaults(tmp_path):
    with scripted_server(tmp_path, model_defaults=OWN, sampling=SamplingDefaults()) as served:
        chat(served, "ok")
        assert sampling(served.requests[-1]) == (1, 0, 1, 1)


def test_tank_chat_takes_the_model_s_defaults_and_tank_generate_does_not(
    toy_bundle, tank, tmp_path, monkeypatch
):
    seen, stream_chat, start = [], Model.stream_chat, Model.__init__

    def start_with_defaults(model, folder, manifest, *rest):
        object.__setattr__(manifest, "sampling", OWN)
        start(model, folder, manifest, *rest)

    def settings(*options):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
        tank("chat", toy_bundle(), "--max-tokens", 1, *options)
        return {name: value for name, value in seen[-1].items() if name in vars(OWN)}

    monkeypatch.setattr(Model, "__init__", start_with_defaults)
    monkeypatch.setattr(
        Model, "stream_chat", lambda *given, **more: seen.append(more) or stream_chat(*given, **more)
    )
    assert settings() == OWN.as_options()
    assert settings("--temperature", 0) == OWN.as_options() | {"temperature": 0}
    assert settings("--generation-config", "none") == {}
    (tmp_path / "generation_config.json").write_text('{"top_k": 5}')
    assert settings("--generation-config", tmp_path) == {"top_k": 5, "temperature": 1}
    assert "auto, none or a file" in tank("chat", toy_bundle(), "--generation-config", "off", status=2)
    generate = ["generate", toy_bundle(), "--prompt", "Hi"]
    assert tank(*generate) == tank(*generate, "--temperature", 0, "--top-k", 1)


@pytest.mark.parametrize(
    ("path", "fields", "reason"),
    [
        ("/v1/completions", {"max_tokens": 10**30, "logprobs": 20}, "length"),
        ("/v1/chat/completions", {"max_completion_tokens": 32000}, "length"),
        ("/v1/responses", {"max_output_tokens": 32000}, "incomplete"),
        ("/v1/messages", {"max_tokens": 32000}, "model_context_window_exceeded"),
    ],
)
def test_max_tokens_beyond_the_context_means_the_rest_of_it(served, path, fields, reason):
    (name,) = BODIES[path]
    prompt = [{"role": "user", "content": "x" * 990}] if name == "messages" else "x" * 990
    _, reply = post(served, path, {name: prompt} | fields, "y" * 100)
    counts = [
        count for key, count in reply["usage"].items() if isinstance(count, int) and key != "total_tokens"
    ]
    assert sum(counts) == 1024 and f'"{reason}"' in json.dumps(reply)


def logprobs_and_content(served, text, stream, **fields):
    body = {"messages": HI, "logprobs": True, "top_logprobs": 1, "stream": stream} | fields
    _, reply = post(served, "/v1/chat/completions", body, text)
    choices = [chunk["choices"][0] for chunk in (reply if stream else [reply])]
    entries = [entry for choice in choices for entry in choice["logprobs"]["content"]]
    return entries, "".join(
        (each.get("delta") or each.get("message") or {}).get("content") or "" for each in choices
    )


@both_ways
@pytest.mark.parametrize(
    ("text", "fields", "content"),
    [
        ("<think>the end</think>\n\nthe end", {}, "the end"),
        ("<think>So</think>t", {}, "t"),
        ("<think></think><", {}, "<"),
        ("<think>Only a thought", {}, ""),
        (f"<think>So</think>So\n{SAY}", {"tools": TOOLS}, "So"),
        (SAY, {"tools": TOOLS}, ""),
        (f"a\n{SAY}l", {"tools": TOOLS}, "al"),
        (f"<think>Hm {SAY} so</think>So", {"tools": TOOLS}, "So"),
        ("é🦙 <tool and on", {"tools": TOOLS}, "é🦙 <tool and on"),
        ("a<pad>b", {}, "ab"),
        ("aaab c", {"stop": "aab"}, "a"),
        ("the assistant", {"stop": "sta"}, "the assi"),
    ],
)
def test_a_chat_s_logprobs_spell_its_content(served, stream, text, fields, content):
    entries, found = logprobs_and_content(served, text, stream, **fields)
    assert (found, b"".join(bytes(entry["bytes"]) for entry in entries).decode()) == (content, content)
    assert all(len(entry["top_logprobs"]) == 1 for entry in entries)


def test_a_thought_is_not_held_whole_to_find_the_text_after_it(served, monkeypatch):
    monkeypatch.setattr(alignment, "_KEPT_CHARACTERS", 8)
    entries, content = logprobs_and_content(served, f"<think>{'é a' * 20}</think>a é", False)
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == content == "a é"


def test_each_logprob_belongs_to_its_own_token(served, monkeypatch):
    def sample(*arguments, original=served.session.sample):
        result = original(*arguments)(0)
        result.logprobs[:] = -next(steps)
        return lambda nap: result

    steps, text = itertools.count(), "<think>77</think>77"
    monkeypatch.setattr(served.session, "sample", sample)
    entries, _ = logprobs_and_content(served, text, False, top_logprobs=0, repetition_penalty=1)
    count = len(served.model.tokenizer.encode(text))
    assert [entry["logprob"] for entry in entries] == [2 - count, 1 - count]


def test_logprobs_spell_the_content_of_random_replies(served):
    rng = random.Random(0)
    words = ["a", "b", "é", "🦙", " the", "\n", "<", "<th", "t", ">", " "]
    for _ in range(60):
        thought, answer, stop = ("".join(rng.choices(words, k=rng.randint(1, most))) for most in (4, 9, 2))
        text = rng.choice(["", f"<think>{thought}</think>", f"<think>{thought}</think>\n\n"]) + answer
        entries, content = logprobs_and_content(served, text, rng.random() < 0.5, stop=stop)
        assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == content, (text, stop)


@both_ways
def test_a_completion_s_offsets_point_into_its_text(served, stream):
    body = {"prompt": "é the", "logprobs": 0, "stop": "STOP", "stream": stream, "max_tokens": 99}
    _, reply = post(served, "/v1/completions", body, "é 🦙 the STOP on")
    choices = [chunk["choices"][0] for chunk in (reply if stream else [reply])]
    text = "".join(choice["text"] for choice in choices)
    tokens, offsets = (
        [each for c in choices for each in c["logprobs"][name]] for name in ("tokens", "text_offset")
    )
    assert text == "é 🦙 the " and offsets[:7] == [0, 0, 1, 2, 2, 2, 2]
    assert "".join(tokens[7:]) == " the "
    assert all(text.startswith(token, at) for token, at in zip(tokens[7:], offsets[7:], strict=True))


@both_ways
def test_thoughts_are_counted_alike_on_each_route(served, stream):
    text, encode = "<think>12345</think>ok", served.model.tokenizer.encode
    counts = {
        chat(served, text, stream).usage.completion_tokens_details.reasoning_tokens,
        chat(served, text, stream, logprobs=True).usage.completion_tokens_details.reasoning_tokens,
        respond(served, text, stream).usage.output_tokens_details.reasoning_tokens,
        message(served, text, stream).usage.output_tokens_details.thinking_tokens,
    }
    (count,) = counts
    assert len(encode("12345")) <= count <= len(encode(text)) - len(encode("ok"))


@both_ways
def test_a_stop_sequence_is_reported_only_when_it_ended_the_reply(served, stream):
    tools = [{"name": "say", "input_schema": {"type": "object"}}]
    for text, wanted in [
        ("<think>END</think>ok", ("end_turn", None)),
        ("<think>Hm</think>okEND", ("stop_sequence", "END")),
        (f"<think>END</think>{SAY}", ("tool_use", None)),
    ]:
        reply = message(served, text, stream, stop_sequences=["END"], tools=tools)
        assert (reply.stop_reason, reply.stop_sequence) == wanted


def test_an_error_in_a_tool_s_result_is_shown_as_one(served):
    result = {"type": "tool_result", "tool_use_id": "c", "content": "No file.", "is_error": True}
    message(served, "ok", messages=[{"role": "user", "content": [result]}])
    assert "tool: Error: No file." in served.prompt()


def test_the_gaps_between_tokens_are_counted(served):
    before = served.server.metrics()
    new = chat(served, "0123456789").usage.completion_tokens
    change = served.server.metrics() - before
    assert change["tank_inter_token_latency_seconds_count"] == new - 1
    assert 0 < change["tank_inter_token_latency_seconds_sum"] < change["tank_request_seconds_sum"]


@both_ways
def test_budget_tokens_ends_the_thought(served, stream):
    script, sample = iter(served.model.tokenizer.encode("<think>" + "1" * 50)), served.session.sample

    def keep_thinking_while_allowed(cache, sampling, constraints=None, scoring=None):
        allowed = np.flatnonzero(np.unpackbits(constraints.mask[0].view(np.uint8), bitorder="little"))
        if len(allowed) < 20:
            forced.append(int(allowed[0]))
            served.session.script = iter(forced[-1:])
        elif forced:
            served.session.script = iter(())
        else:
            served.session.script = script
        return sample(cache, sampling, constraints, scoring)

    forced = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(served.session, "sample", keep_thinking_while_allowed)
        reply = message(served, "", stream, thinking={"type": "enabled", "budget_tokens": 10})
    assert 5 <= reply.content[0].thinking.count("1") <= 10 and reply.stop_reason == "end_turn"
