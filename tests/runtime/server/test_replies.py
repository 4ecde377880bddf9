"""What a model that follows a script is reported to have said, streamed and whole."""

import asyncio
import json
import random
from pathlib import Path

import pytest

from support.chats import HISTORY, template
from support.scripted import scripted_model
from tank_runtime.server.errors import ApiError
from tank_runtime.server.replies.logprobs import Logprobs
from tank_runtime.server.requests import planning
from tank_runtime.server.routes import completions
from tank_runtime.server.service import Service
from tank_runtime.server.settings import Settings
from tank_runtime.text.calls.hermes import HERMES
from tank_runtime.text.calls.llama3 import LLAMA_3

TOOLS = [{"type": "function", "function": {"name": "say", "parameters": {"type": "object"}}}]
ONE, TWO = HERMES.spell(("say", {"a": "one"})), HERMES.spell(("say", {"a": "two"}))


class Client:
    def __init__(self, folder, form):
        self.model, self.session = scripted_model(folder, template(form=form))
        self.service, self.runner = Service(self.model, Settings(Path(), "toy")), asyncio.Runner()

    def pieces(self, script, **body):
        """A script is a list of texts, which no token spans."""
        self.session.script = (token for text in script for token in self.model.tokenizer.encode(text))
        route = "completion" if "prompt" in body else "chat"
        body = body if "prompt" in body else {"messages": [{"role": "user", "content": "Hi"}]} | body

        async def ask():
            return [piece.data async for piece in self.service.reply(route, json.dumps(body).encode())]

        return self.runner.run(asyncio.wait_for(ask(), 60))

    def chat(self, *script, **body):
        """Content, the arguments of each call and the finish reason, on which both kinds of reply agree."""
        (choice,) = json.loads(b"".join(self.pieces(script, **body)))["choices"]
        calls = [call["function"]["arguments"] for call in choice["message"].get("tool_calls", ())]
        content, streamed = "", {}
        for chunk in events(self.pieces(script, stream=True, **body)):
            content += chunk["delta"].get("content", "")
            for call in chunk["delta"].get("tool_calls", ()):
                streamed[call["index"]] = streamed.get(call["index"], "") + call["function"]["arguments"]
        whole = choice["message"]["content"] or "", calls, choice["finish_reason"]
        assert (content, list(streamed.values()), chunk["finish_reason"]) == whole
        return whole


def events(pieces):
    lines = b"".join(pieces).split(b"\n\n")[:-2]
    return [json.loads(line.removeprefix(b"data:"))["choices"][0] for line in lines]


def client_of(form):
    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        client = Client(tmp_path_factory.mktemp("bundle"), form)
        with client.runner:
            yield client
            client.service.close()

    return fixture


client, llama = client_of(HERMES), client_of(LLAMA_3)
A, B = '{"a": "one"}', '{"a": "two"}'


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, ("Well.", [A, B], "tool_calls")),
        ({"stop": "never"}, ("Well.", [A, B], "tool_calls")),
        ({"stop": "one"}, ("Well.", [], "stop")),
        ({"stop": "}"}, ("Well.", [], "stop")),
        ({"stop": "say"}, ("Well.", [], "stop")),
        ({"stop": "two"}, ("Well.", [A], "stop")),
        ({"stop": "</tool_call>"}, ("Well.", [A], "tool_calls")),
        ({"stop": "<tool_call>"}, ("Well.\n", [], "stop")),
        ({"stop": "_call"}, ("Well.", [], "stop")),
        ({"stop": ">\n"}, ("Well.", [], "stop")),
    ],
)
def test_a_call_that_a_stop_string_cuts_is_no_call(client, settings, wanted):
    assert client.chat("Well.\n", ONE, "\n", TWO, tools=TOOLS, **settings) == wanted


def test_calls_that_are_cut_elsewhere(client):
    assert client.chat("A <tool", " b", tools=TOOLS, stop="b") == ("A <tool ", [], "stop")
    assert client.chat("A <t", "x", tools=TOOLS, stop="x") == ("A <t", [], "stop")
    assert client.chat(ONE, tools=TOOLS, tool_choice="required", stop="_call") == ("", [], "stop")
    count = len(client.model.tokenizer.encode(ONE[: ONE.index("one")]))
    for stop in ([], ["never"]):
        assert client.chat(ONE, tools=TOOLS, stop=stop, max_tokens=count) == ("", ['{"a": "'], "length")


@pytest.mark.parametrize("settings", [{}, {"tools": TOOLS}])
def test_a_special_token_as_a_stop_string(client, settings):
    assert client.chat("AB<pad>CD", stop=["<pad>"], **settings) == ("AB", [], "stop")


@pytest.mark.parametrize(
    "settings", [{"tools": TOOLS, "tool_choice": "none"}, {"tool_choice": "none"}, {"messages": HISTORY}]
)
def test_without_tools_to_call_no_markup_is_written(client, settings):
    assert client.chat("A<tool_call>B</tool_call>", **settings) == ("AB", [], "stop")
    assert client.chat("A <tool", ONE.removeprefix("<tool"), **settings) == ("A ", [], "stop")
    assert client.chat("A <tool> b", **settings) == ("A <tool> b", [], "stop")


def test_an_untagged_call_is_told_from_other_json(llama):
    none = {"tools": TOOLS, "tool_choice": "none"}
    assert llama.chat(LLAMA_3.spell(("say", {})), **none) == ("", [], "stop")
    assert llama.chat('{"name": "Al"}', **none) == ('{"name": "Al"}', [], "stop")


def test_any_stop_string_leaves_whole_calls_and_no_markup(client):
    rng, text = random.Random(0), f"So <b> \n{ONE}\n{TWO}"
    for start in rng.sample(range(len(text)), 25):
        stop = text[start : start + rng.randint(1, 6)]
        content, calls, reason = client.chat(text, tools=TOOLS, stop=stop)
        assert calls == [A, B][: len(calls)] and "<t" not in content, stop
        assert reason == "stop" or calls, stop


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [{"prompt": "Hi", "logprobs": 3}, {"logprobs": True, "top_logprobs": 3}])
def test_a_large_reply_is_made_in_small_pieces_that_add_up(client, monkeypatch, ask, stream):
    script, ask = ["é0123456789" * 3], ask | {"n": 3, "max_tokens": 50, "return_token_ids": True}
    (one,) = client.pieces(script, **ask)
    monkeypatch.setattr(completions, "_PIECE", 20)
    scored, score = [], Logprobs._rows
    monkeypatch.setattr(Logprobs, "_rows", lambda *a: scored.append(len(a[1])) or score(*a))
    pieces, wanted = client.pieces(script, stream=stream, **ask), json.loads(one)["choices"]
    # The first byte of an é waits for the next piece, which then says whether it is in the text.
    assert len(pieces) > 3 and max(scored) <= 20 // 4 + stream
    if not stream:
        assert json.loads(b"".join(pieces))["choices"] == wanted
        return
    for choice in wanted:
        mine = [each for each in events(pieces) if each["index"] == choice["index"]]
        assert [token for each in mine for token in each["token_ids"]] == choice["token_ids"]
        for name, values in choice["logprobs"].items():
            assert [value for each in mine for value in each["logprobs"][name]] == values


def test_the_limit_on_log_probabilities(client, monkeypatch):
    monkeypatch.setattr(planning, "_MOST_LOGPROBS", 20)
    assert client.chat("0123456789", logprobs=True, top_logprobs=3) == ("01234", [], "length")
    with pytest.raises(ApiError, match=r"at most 20 log-probabilities\. Ask for at most 5 tokens"):
        client.chat("0", logprobs=True, top_logprobs=3, max_tokens=6)
