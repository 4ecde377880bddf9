"""Each protocol through its official client, over HTTP, with a model that follows a script."""

import json

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from support.scripted import ARGUMENTS, CALLS, FUNCTION, HI, SCHEMA, THOUGHT, TOOLS
from support.served import OPENS_THOUGHT, both_ways, chat, events_of, message, respond, scripted_server
from support.servers import KEY, wait_for
from support.syntaxes import SYNTAXES

HISTORY = (
    "system: Be brief.</s>user: Hi</s>assistant:Hm, é. So"
    + CALLS
    + "</s>tool: 0</s>tool: 1</s>assistant:<think>"
)


class Answer(pydantic.BaseModel):
    a: int


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    template = SYNTAXES["qwen3.5"].template(OPENS_THOUGHT)
    with scripted_server(tmp_path_factory.mktemp("bundle"), template, context=1024) as served:
        yield served


@both_ways
def test_chat(served, stream):
    reply = chat(served, f"{THOUGHT}So\n\n{CALLS}", stream, tools=TOOLS, stop="Hm")
    said = reply.choices[0].message
    assert (said.reasoning_content, said.content, reply.choices[0].finish_reason) == (
        "Hm, é.",
        "So",
        "tool_calls",
    )
    assert [json.loads(call.function.arguments) for call in said.tool_calls] == ARGUMENTS
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < len(THOUGHT) + 2
    said = chat(
        served,
        THOUGHT + '{"a": 1}',
        stream,
        response_format={"type": "json_schema", "json_schema": {"name": "any"}},
    )
    assert (said.choices[0].message.reasoning_content, said.choices[0].message.content) == (
        "Hm, é.",
        '{"a": 1}',
    )
    assert chat(served, "Two", stream, reasoning_effort="none").choices[0].message.content == "Two"


@both_ways
def test_functions_by_their_earlier_name(served, stream):
    one = CALLS.partition("\n<tool_call>")[0]
    (choice,) = chat(
        served, THOUGHT + one, stream, functions=[FUNCTION], function_call={"name": "say"}
    ).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, json.loads(call.arguments)) == (
        "function_call",
        "say",
        {"a": "1"},
    )


def test_a_plain_prompt_keeps_its_tags(served):
    served.script("<think>a</think>b")
    reply = served.server.ask("/v1/completions", {"prompt": "Hi", "max_tokens": -1})[1]
    assert json.loads(reply)["choices"][0]["text"] == "<think>a</think>b"


@both_ways
def test_responses(served, stream):
    fields = {"tools": [{"type": "function", **FUNCTION, "strict": False}], "instructions": "Be brief."}
    reply = respond(served, f"{THOUGHT}So\n{CALLS}", stream, **fields)
    assert [item.type for item in reply.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (reply.status, reply.output[0].content[0].text, reply.output_text) == ("completed", "Hm, é.", "So")
    assert [json.loads(item.arguments) for item in reply.output[2:]] == ARGUMENTS
    assert (reply.tools[0].name, reply.usage.input_tokens) == (
        "say",
        len(served.model.tokenizer.encode(served.prompt())),
    )

    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": str(n)}
        for n, item in enumerate(reply.output[2:])
    ]
    cut = respond(
        served, THOUGHT, stream, input=[*HI, *reply.output, *results], max_output_tokens=2, **fields
    )
    assert served.prompt() == "Says." + HISTORY
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )


def test_responses_structured_output_and_events(served):
    served.script('{"a": 1}')
    reply = served.openai.responses.parse(
        model="toy", input="Hi", text_format=Answer, reasoning={"effort": "none"}
    )
    assert reply.output_parsed == Answer(a=1)
    served.script(f"{THOUGHT}So\n{CALLS}")
    body = {"input": "Hi", "stream": True, "tools": [{"type": "function", **FUNCTION}]}
    events = events_of(served.server.ask("/v1/responses", body)[1])
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [each["item"] for each in events if each["type"] == "response.output_item.done"] == output
    for index, item in enumerate(output):
        deltas = "".join(each.get("delta", "") for each in events if each.get("output_index") == index)
        assert deltas == (item.get("arguments") or item["content"][0]["text"])


@both_ways
def test_messages(served, stream):
    tools = [
        {
            "name": "say",
            "description": "Says.",
            "input_schema": SCHEMA,
            "cache_control": {"type": "ephemeral"},
        }
    ]
    fields = {
        "tools": tools,
        "system": [{"type": "text", "text": "Be brief."}],
        "thinking": {"type": "adaptive"},
    }
    reply = message(served, f"{THOUGHT}So\n{CALLS}", stream, **fields)
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Hm, é.", "So", "tool_use")
    assert [call.input for call in calls] == ARGUMENTS

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": str(n)} for n, call in enumerate(calls)
    ]
    fields["messages"] = [
        *HI,
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": results},
    ]
    cut = message(served, THOUGHT, stream, max_tokens=2, **fields)
    assert served.prompt() == "Says." + HISTORY
    assert (cut.stop_reason, cut.usage.output_tokens) == (
        "max_tokens",
        2,
    ) and cut.usage.cache_read_input_tokens
    counted = served.claude.messages.count_tokens(model="toy", **fields).input_tokens
    assert counted == cut.usage.input_tokens + cut.usage.cache_read_input_tokens

    begun = [*HI, {"role": "assistant", "content": "One,"}]
    reply = message(served, " two. Three", stream, messages=begun, stop_sequences=["never", ". T"])
    assert served.prompt().endswith("assistant: One,")
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" two", "stop_sequence", ". T")
    assert message(served, "Two", stream).stop_reason == "end_turn"


def test_messages_structured_output(served):
    served.script('{"a": 1}')
    reply = served.claude.messages.parse(model="toy", messages=HI, max_tokens=99, output_format=Answer)
    assert reply.parsed_output == Answer(a=1)


@pytest.mark.parametrize(
    ("ask", "fields", "named"),
    [
        (respond, {"conversation": "conv_1"}, "conversation is not supported"),
        (respond, {"background": True}, "background"),
        (respond, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        (respond, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        (respond, {"input": [{"type": "function_call", "name": "say"}]}, "field `call_id`"),
        (respond, {"tool_choice": {"type": "function", "name": "say"}}, "not in tools"),
        (
            message,
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [{"type": "image", "source": {"type": "file", "file_id": "f"}}],
                    }
                ]
            },
            "image",
        ),
        (message, {"tools": [{"type": "browser_toolset_20260801"}]}, "browser_toolset"),
        (message, {"tool_choice": {"type": "any"}}, "not in tools"),
        (message, {"container": "a"}, "container is not supported"),
        (message, {"messages": [{"role": "user", "content": "a" * 2000}]}, "maximum context length"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(served, ask, fields, named):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=named) as caught:
        ask(served, "", **fields)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize("ask", [chat, respond, message])
def test_an_error_in_a_stream_reaches_each_client(served, monkeypatch, ask):
    sample, steps = served.session.sample, iter([0, 0, 0])
    yielded = served.server.metrics()["tank_time_to_first_token_seconds_count"]

    def failing(*arguments):
        if next(steps, None) is None:
            wait_for(lambda: served.server.metrics()["tank_time_to_first_token_seconds_count"] > yielded)
            raise ZeroDivisionError
        return sample(*arguments)

    monkeypatch.setattr(served.session, "sample", failing)
    with pytest.raises((openai.APIError, anthropic.APIError), match="did not finish") as caught:
        ask(served, "0123456789", True)
    assert getattr(caught.value, "status_code", 200) == 200


@pytest.mark.parametrize(
    "path", ["/v1/responses", "/v1/messages/count_tokens", "/v1/embeddings", "/tokenize"]
)
def test_each_route_has_the_key_and_the_limit_on_bodies(served, path):
    for headers, status in (({}, 401), ({"x-api-key": "other"}, 401), ({"x-api-key": KEY}, 400)):
        found, text = served.server.ask(path, {}, headers)
        assert (found, json.loads(text).get("type")) == (status, "error" if "messages" in path else None)
    assert served.server.ask(path, b"", {"x-api-key": KEY, "Content-Length": "2000000"})[0] == 413


def test_tokenize_and_detokenize(served):
    def ask(path, body=None):
        return json.loads(served.server.ask(path, body)[1])

    tokenizer, text = served.model.tokenizer, "Hello é</s>" * 500
    tokens = tokenizer.encode(text, True)
    assert ask("/tokenize", {"prompt": text}) == {
        "tokens": tokens,
        "count": len(tokens),
        "max_model_len": 1024,
    }
    assert ask("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"] == tokens[1:]
    assert ask("/detokenize", {"tokens": tokens[1:], "model": "toy"}) == {"prompt": text}
    chat(served, THOUGHT, tools=TOOLS)
    tokens = ask("/tokenize", {"messages": HI, "tools": TOOLS})["tokens"]
    assert tokenizer.decode(tokens) == served.prompt()
    assert ask("/tokenize", {"messages": HI, "tools": TOOLS, "add_special_tokens": True})["tokens"] == [
        1,
        *tokens,
    ]
    assert "0 to 321" in ask("/detokenize", {"tokens": [322]})["error"]["message"]
    assert ask("/tokenizer_info")["eos_token"] == "</s>"


def test_padded_chunks_and_running_usage(served):
    served.script("0123 the assistant")
    options = {"include_obfuscation": True, "continuous_usage_stats": True, "include_usage": True}
    body = {"prompt": "Hi", "stream": True, "stream_options": options, "return_token_ids": True}
    lines, count = served.server.ask("/v1/completions", body)[1].split("\n\n")[:-2], 0
    assert len({len(line.encode()) % 128 for line in lines}) == 1
    for chunk in (json.loads(line.removeprefix("data: ")) for line in lines):
        count += sum(len(choice["token_ids"]) for choice in chunk["choices"])
        assert chunk["usage"]["completion_tokens"] == count
