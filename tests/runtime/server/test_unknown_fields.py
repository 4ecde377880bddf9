"""A field that tank does not know is ignored, unless that would silently change the answer."""

import copy
import json
import logging
import random

import pytest

from support.scripted import FUNCTION, HI, SCHEMA, TOOLS
from support.served import post, scripted_server
from tank_runtime import load_tokenizer
from tank_runtime.errors import TankError
from tank_runtime.server import routes
from tank_runtime.server.requests import fields
from tank_runtime.server.requests.planning import Facts, Planner

CALL = {"id": "c", "type": "function", "function": {"name": "say", "arguments": "{}"}}
TEXT = [{"type": "text", "text": "Hi"}]
FLAT = {"type": "function", **FUNCTION}
BODIES = {
    "/v1/completions": {"prompt": "Hi", "stream": True, "stream_options": {"include_usage": True}},
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": TEXT},
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": TEXT},
        ],
        "tools": [*TOOLS, {"type": "custom", "custom": {"name": "patch"}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}},
        "response_format": {"type": "text"},
        "reasoning": {"effort": "low"},
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "c", "name": "say", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
            {"type": "shell_call", "call_id": "d", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "call_id": "d", "output": []},
            {"type": "tool_search_output", "call_id": "e", "tools": [FLAT | {"name": "found"}]},
        ],
        "tools": [FLAT, {"type": "namespace", "name": "n", "tools": [FLAT]}, {"type": "custom", "name": "p"}],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "say"}],
        },
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages": {
        "system": TEXT,
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "Hi"}}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "say", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}]},
        ],
        "tools": [{"name": "say", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low"},
    },
    "/tokenize": {"messages": HI, "tools": TOOLS},
    "/detokenize": {"tokens": [5]},
}
#: These hold the client's own data, where every key counts.
DATA = {"parameters", "input_schema", "action"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with scripted_server(folder := tmp_path_factory.mktemp("bundle")) as served:
        served.folder = folder
        yield served


def with_extras(value, name=""):
    if isinstance(value, list):
        return [with_extras(each) for each in value]
    if not isinstance(value, dict) or name in DATA or not value:
        return value
    return {key: with_extras(each, key) for key, each in value.items()} | {
        "vendor_hint": [{"a": 1}],
        "nul": None,
    }


@pytest.mark.parametrize("path", BODIES)
def test_extra_fields_at_any_depth_change_nothing(served, path):
    outcomes = []
    for body in (BODIES[path], with_extras(BODIES[path])):
        status, reply = post(served, path, body)
        assert status == 200, reply
        outcomes.append(reply if "tokenize" in path else served.prompt())
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("more", [{}, {"tools": TOOLS}], ids=["on a thread", "in a worker"])
def test_each_is_logged_once_and_as_one_line(served, caplog, more):
    name = f"odd\n{len(more)}"
    with caplog.at_level(logging.WARNING):
        for _ in range(3):
            body = {"messages": [HI[0] | {name: "private"}]} | more
            assert post(served, "/v1/chat/completions", body)[0] == 200
    assert caplog.messages == [
        f"Ignoring the field 'messages.odd\\n{len(more)}', in this request and later ones."
    ]


@pytest.mark.parametrize(
    ("path", "change", "wrong", "right"),
    [
        ("/v1/completions", {"temprature": 0}, "temprature", "temperature"),
        ("/v1/completions", {"tempreture": 0, "temperature": 1}, "tempreture", "temperature"),
        ("/v1/completions", {"maxTokens": 5}, "maxTokens", "max_tokens"),
        ("/v1/completions", {"stpo": "a"}, "stpo", "stop"),
        ("/v1/completions", {"cache_slat": "a"}, "cache_slat", "cache_salt"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "contents": "a"}]}, "contents", "content"),
        ("/v1/chat/completions", {"tools": [{"type": "functoin"}]}, "functoin", "function"),
        ("/v1/responses", {"tools": [FLAT | {"paramters": {}}]}, "tools.paramters", "tools.parameters"),
        ("/v1/responses", {"previous_reponse_id": "a"}, "previous_reponse_id", "previous_response_id"),
        ("/v1/messages", {"thinking": {"budget_token": 5}}, "thinking.budget_token", "budget_tokens"),
        ("/v1/embeddings", {"input": "a", "dimension": 5}, "dimension", "dimensions"),
    ],
)
def test_a_near_miss_is_refused_by_name(served, path, change, wrong, right):
    status, reply = post(served, path, BODIES.get(path, {}) | change)
    before, _, after = reply["error"]["message"].partition("Did you mean")
    assert status == 400 and wrong in before and right in after


@pytest.mark.parametrize(
    "extra",
    [
        {"models": ["a"]},
        {"promptCacheKey": "a"},
        {"reasoning_format": "auto"},
        {"max_tokens": 9, "maxTokens": 9},
        {"repeat_penalty": 1, "use_beam_search": False, "bad_words": [], "skip_special_tokens": True},
    ],
)
def test_what_only_looks_harmful_is_taken(served, extra):
    assert post(served, "/v1/chat/completions", {"messages": HI} | extra)[0] == 200


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("/v1/completions", {"use_beam_search": True}),
        ("/v1/completions", {"repeat_penalty": 1.1}),
        ("/v1/chat/completions", {"system": "Be brief."}),
        ("/v1/chat/completions", {"response_format": {"type": "json_object", "schema": SCHEMA}}),
        ("/v1/responses", {"max_tokens": 5}),
        ("/v1/responses", {"input": [{"type": "compaction", "encrypted_content": "a"}]}),
        ("/v1/messages", {"n": 2}),
    ],
)
def test_a_known_field_that_cannot_be_honoured_is_refused(served, path, change):
    status, reply = post(served, path, BODIES[path] | change)
    assert status == 400 and "is not supported" in reply["error"]["message"]
    assert any(word in reply["error"]["message"] for word in (*change, "compaction"))


def test_the_number_of_unknown_names_is_limited(served):
    status, reply = post(served, "/v1/completions", {"prompt": "a"} | {f"extra{n}": 1 for n in range(257)})
    assert status == 400 and "256 different unknown fields" in reply["error"]["message"]


def test_a_damaged_body_is_planned_or_refused_and_never_crashes(served, monkeypatch):
    monkeypatch.setattr(fields, "ignored", set())
    planner, rng = Planner(Facts(load_tokenizer(served.folder), ["toy"], 8192, 322, (2,))), random.Random(0)
    names = {route.path: name for name, route in routes.ROUTES.items()}
    junk = [None, 0, "", "other", [], {}, [[]], [{}], {"type": []}, {"type": "other"}, True, "tool_reference"]
    refused = 0
    for _ in range(1500):
        path = rng.choice(list(BODIES))
        body = place = json.loads(json.dumps(BODIES[path]))
        while True:
            key = rng.choice(list(place) if isinstance(place, dict) else range(len(place)))
            if not (place[key] and isinstance(place[key], dict | list)) or rng.random() < 0.2:
                break
            place = place[key]
        place[key] = copy.deepcopy(rng.choice(junk))
        try:
            routes.plan(planner, names[path], json.dumps(body).encode())
        except TankError:
            refused += 1
    assert 500 < refused < 1400
