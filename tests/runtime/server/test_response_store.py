"""Stored responses: what refers to them, whose they are, and how many are kept."""

import json

import openai
import pytest

from support.scripted import FUNCTION, HI
from support.served import OTHER_KEY, both_ways, call, post, respond, scripted_server
from tank_runtime.server.errors import ApiError
from tank_runtime.server.http import store

TOOLS = [{"type": "function", **FUNCTION}]
SAID = f"<think>Hm</think>So\n{call('say', {'a': '1'})}"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("bundle")) as served:
        yield served


@both_ways
def test_references_give_the_prompt_of_the_whole_conversation(served, stream):
    first = respond(served, SAID, stream, tools=TOOLS, instructions="Only this turn.")
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    result = [{"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "2"}]
    respond(served, "Two", tools=TOOLS, input=[*HI, *(item.to_dict() for item in first.output), *result])
    whole = served.prompt()
    assert "assistant:Hm So<tool_call>" in whole

    for kind in ({"type": "item_reference"}, {}):
        respond(
            served,
            "Two",
            tools=TOOLS,
            input=[*HI, *({"id": item.id} | kind for item in first.output), *result],
        )
        assert served.prompt() == whole
    second = respond(served, "Two", stream, tools=TOOLS, input=result, previous_response_id=first.id)
    assert (served.prompt(), second.previous_response_id) == (whole, first.id)
    respond(served, "ok", tools=TOOLS, input='And "é"?', previous_response_id=second.id)
    assert served.prompt() == whole + ' Two</s>user: And "é"?</s>assistant:'


@both_ways
def test_a_response_can_be_fetched_until_it_is_deleted(served, stream):
    _, reply = post(served, "/v1/responses", {"input": "Hi", "stream": stream})
    made = reply[-1]["response"] if stream else reply
    assert made["store"] and json.loads(served.server.ask(f"/v1/responses/{made['id']}")[1]) == made
    served.openai.responses.delete(made["id"])
    assert statuses(served, made) == [404, 400, 404]
    with pytest.raises(openai.NotFoundError):
        served.openai.responses.delete(made["id"])


def statuses(served, made, **key):
    return [
        post(served, f"/v1/responses/{made['id']}", None, **key)[0],
        post(served, "/v1/responses", {"input": "a", "previous_response_id": made["id"]}, **key)[0],
        post(served, "/v1/responses", {"input": [{"id": made["output"][0]["id"]}, *HI]}, **key)[0],
    ]


def test_only_its_owner_finds_it_and_store_false_keeps_nothing(served):
    _, made = post(served, "/v1/responses", {"input": "Hi"})
    assert (statuses(served, made), statuses(served, made, key=OTHER_KEY)) == ([200] * 3, [404, 400, 404])
    with pytest.raises(openai.NotFoundError):
        served.openai.with_options(api_key=OTHER_KEY).responses.delete(made["id"])
    _, made = post(served, "/v1/responses", {"input": "Hi", "store": False})
    assert (made["store"], statuses(served, made)) == (False, [404, 400, 404])


def test_references_cannot_make_a_body_larger_than_its_limit(served):
    _, made = post(served, "/v1/responses", {"input": "Hi"})
    status, reply = post(served, "/v1/responses", {"input": [{"id": made["output"][0]["id"]}] * 10_000})
    assert (status, reply["error"]["code"]) == (413, "body_too_large")


@pytest.mark.parametrize(
    "body",
    [b"[", b'{"input": 5}', b'{"input": [5]}', b'{"input": [{"id": []}]}', b'{"previous_response_id": 5}',
     b'{"\xff": 1, "previous_response_id": "a"}', b'{"input": [{"id": {"a": "\\ud800"}}]}'],
)  # fmt: skip
def test_a_malformed_request_is_refused(served, body):
    assert post(served, "/v1/responses", body)[0] == 400


def test_too_many_items_are_refused_and_not_answered_without_their_history(served):
    body = b'{"previous_response_id": "a", "input": [%b{}]}' % (b"{}," * 100_000)
    status, reply = post(served, "/v1/responses", body)
    assert (status, reply["error"]["param"]) == (400, "input")


def test_memory_is_bounded_and_items_in_use_stay(monkeypatch):
    monkeypatch.setattr(store, "_STORE_BYTES", 100_000)
    kept = store.ResponseStore(1 << 20)
    for n in range(100):
        body = json.dumps(
            {"input": [{"role": "user", "content": "x" * 10_000}, *[{"id": "item0"}] * (n > 0)]}
        )
        response = json.dumps({"id": f"resp{n}", "output": [{"type": "message", "id": f"item{n}"}]}).encode()
        kept.keep(b"owner", kept.expand(b"owner", body.encode()), response)
    assert kept.response(b"owner", "resp99") == response
    with pytest.raises(ApiError, match="not found"):
        kept.response(b"owner", "resp89")
