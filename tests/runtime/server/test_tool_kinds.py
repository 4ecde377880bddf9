"""Each kind of tool that a client runs is offered to the model, and its calls come back in its own shape."""

import json
import random
import re

import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseStreamEvent

from support.scripted import FUNCTION, HI, SCHEMA
from support.served import both_ways, call, message, post, respond, scripted_server
from tank_runtime.server.replies.custom_input import CustomInput

PATCH = '*** Begin\n+"é" \\ 🦙\n*** End'
GRAMMAR = {"syntax": "lark", "definition": 'start: "*** Begin" /(.|\\n)*/'}
CUSTOM = {"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}}
SHELL_OUTPUT = [{"stdout": "DONE", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
OPERATION = {"type": "update_file", "path": "a.txt", "diff": "-a\n+b"}
CLICK = {"type": "click", "button": "left", "x": 1, "y": 2}
SCREENSHOT = {"output": {"type": "computer_screenshot", "image_url": "data:image/png;base64,AAAA"}}
#: The tool, the function that the model calls, the item that the client gets, and its result.
KINDS = {
    "namespace": (
        {
            "type": "namespace",
            "name": "talk",
            "description": "Chat.",
            "tools": [{"type": "function", **FUNCTION}],
        },
        ("talk.say", {"a": "b"}),
        {"type": "function_call", "name": "say", "namespace": "talk", "arguments": '{"a": "b"}'},
        {"output": "DONE"},
    ),
    "custom": (
        CUSTOM,
        ("patch", {"input": PATCH}),
        {"type": "custom_tool_call", "name": "patch", "input": PATCH},
        {"output": [{"type": "input_text", "text": "DONE"}]},
    ),
    "shell": (
        {"type": "shell", "environment": {"type": "local"}},
        ("shell", {"commands": ["ls"]}),
        {"type": "shell_call", "action": {"commands": ["ls"]}},
        {"output": SHELL_OUTPUT},
    ),
    "local_shell": (
        {"type": "local_shell"},
        ("local_shell", {"command": ["ls"]}),
        {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
        {"output": "DONE"},
    ),
    "apply_patch": (
        {"type": "apply_patch"},
        ("apply_patch", OPERATION),
        {"type": "apply_patch_call", "operation": OPERATION},
        {"status": "completed", "output": "DONE"},
    ),
    "computer": (
        {"type": "computer"},
        ("computer", {"actions": [CLICK]}),
        {"type": "computer_call", "actions": [CLICK]},
        SCREENSHOT,
    ),
    "computer_use_preview": (
        {"type": "computer_use_preview", "display_width": 8, "display_height": 6, "environment": "linux"},
        ("computer", {"action": CLICK}),
        {"type": "computer_call", "action": CLICK},
        SCREENSHOT,
    ),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("bundle")) as served:
        yield served


@pytest.mark.parametrize("kind", KINDS)
def test_each_of_openai_s_kinds(served, kind):
    tool, (name, arguments), wanted, result = KINDS[kind]
    (item,) = post(served, "/v1/responses", {"input": "Hi", "tools": [tool]}, call(name, arguments))[1][
        "output"
    ]
    assert item.items() >= wanted.items() and f'"name": "{name}"' in served.prompt()

    _, events = post(
        served, "/v1/responses", {"input": "Hi", "tools": [tool], "stream": True}, call(name, arguments)
    )
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    added, done = (each["item"] for each in events if "item" in each)
    assert added["type"] == done["type"] and done.items() >= wanted.items()
    assert "".join(each.get("delta", "") for each in events) == wanted.get(
        "input", wanted.get("arguments", "")
    )

    output = {"type": f"{item['type']}_output", "call_id": item["call_id"], **result}
    respond(served, "ok", tools=[tool], input=[*HI, item, output])
    history, _, shown = served.prompt().partition("</s>tool:")
    assert history.endswith(call(name, arguments))
    assert ("image left out" if result is SCREENSHOT else "DONE") in shown


def test_tool_choice_names_any_kind(served):
    tools = [KINDS[kind][0] for kind in ("shell", "custom", "namespace")]
    for kind, choice in [
        ("shell", {"type": "shell"}),
        ("custom", {"type": "custom", "name": "patch"}),
        ("namespace", {"type": "function", "name": "say", "namespace": "talk"}),
    ]:
        body = {"input": "Hi", "tools": tools, "tool_choice": choice}
        assert (
            post(served, "/v1/responses", body, call(*KINDS[kind][1]))[1]["output"][0]["type"]
            == KINDS[kind][2]["type"]
        )


def test_a_call_that_is_cut_short(served):
    def output(kind, before):
        text = call(*KINDS[kind][1])
        length = len(served.model.tokenizer.encode(text[: text.index(before)]))
        return respond(served, text, tools=[KINDS[kind][0]], max_output_tokens=length).output

    assert output("shell", "ls") == []
    (item,) = output("custom", " Begin")
    assert (item.input, item.status) == ("***", "incomplete")


@both_ways
def test_a_custom_tool_in_a_chat(served, stream):
    tool = {"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}}
    body = {"messages": HI, "tools": [tool], "tool_choice": tool, "stream": stream}
    _, reply = post(served, "/v1/chat/completions", body, call("patch", {"input": PATCH}))
    assert "start: " in served.prompt()
    if stream:
        calls = [each for chunk in reply for each in chunk["choices"][0]["delta"].get("tool_calls", ())]
    else:
        calls = ChatCompletion.model_validate(reply).to_dict()["choices"][0]["message"]["tool_calls"]
    assert (calls[0]["type"], calls[0]["custom"]["name"]) == ("custom", "patch")
    assert "".join(each["custom"]["input"] for each in calls) == PATCH


def test_a_custom_tool_s_text_is_the_same_however_it_is_cut():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices('a"\\/u\n\0é🦙:}', k=rng.randint(0, 12)))
        arguments, reader = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5), CustomInput()
        step = rng.randint(1, 9)
        assert (
            "".join(reader.push(arguments[at : at + step]) for at in range(0, len(arguments), step)) == text
        )
    assert CustomInput().push('{"input": "a\\ud800b"}') == "a?b"


@both_ways
@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ({"type": "bash_20250124", "name": "bash"}, {"command": "ls"}),
        (
            {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
            {"command": "view", "path": "a"},
        ),
        (
            {"type": "memory_20250818", "name": "memory"},
            {"command": "rename", "old_path": "a", "new_path": "b"},
        ),
        ({"type": "computer_20250124", "name": "computer"}, {"action": "left_click", "coordinate": [1, 2]}),
        ({"name": "say", "input_schema": {"type": "object"}}, {"large": 10**30}),
    ],
)
def test_each_of_anthropic_s_kinds(served, stream, tool, arguments):
    (use,) = message(served, call(tool["name"], arguments), stream, tools=[tool]).content
    assert (use.type, use.name, use.input) == ("tool_use", tool["name"], arguments)


@pytest.mark.parametrize(
    ("path", "body", "hosted", "choice"),
    [
        ("/v1/responses", {"input": "Hi"}, {"type": "web_search"}, {"type": "web_search"}),
        ("/v1/responses", {"input": "Hi"}, {"type": "mcp", "server_label": "a"}, {"type": "mcp"}),
        (
            "/v1/responses",
            {"input": "Hi"},
            {"type": "shell", "environment": {"type": "container_auto"}},
            {"type": "shell"},
        ),
        ("/v1/chat/completions", {"messages": HI}, {"type": "web_search"}, {"type": "web_search"}),
        (
            "/v1/messages",
            {"messages": HI},
            {"type": "web_search_20250305", "name": "web_search"},
            {"type": "tool", "name": "web_search"},
        ),
    ],
)
def test_a_hosted_tool_is_left_out_unless_it_is_demanded(served, path, body, hosted, choice):
    assert post(served, path, body | {"tools": [hosted]})[0] == 200
    assert served.prompt() == "user: Hi</s>assistant:"
    status, reply = post(served, path, body | {"tools": [hosted], "tool_choice": choice})
    assert status == 400 and "a hosted tool" in reply["error"]["message"]


def test_a_tool_that_a_search_found_is_described_there_and_can_be_called(served):
    search = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": SCHEMA}
    (item,) = respond(served, call("tool_search", {"a": "talk"}), tools=[search]).to_dict()["output"]
    assert (item["type"], item["execution"], item["arguments"]) == (
        "tool_search_call",
        "client",
        {"a": "talk"},
    )
    first, (namespace, called, wanted, _) = served.prompt(), KINDS["namespace"]
    found = {"type": "tool_search_output", "call_id": item["call_id"], "tools": [namespace]}
    (item,) = respond(served, call(*called), tools=[search], input=[*HI, item, found]).to_dict()["output"]
    assert item.items() >= wanted.items()
    assert served.prompt().startswith(first) and "Says." in served.prompt().removeprefix(first)


def test_a_system_message_adds_and_removes_tools(served):
    tool = {"name": "say", "description": "Says.", "input_schema": SCHEMA}
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "say"}}
    body = {"messages": [*HI, {"role": "system", "content": [added]}], "tool_choice": {"type": "any"}}
    assert post(served, "/v1/messages", body, call("say", {}))[1]["content"][0]["name"] == "say"
    body["messages"].append({"role": "system", "content": [removed]})
    assert "not in tools" in post(served, "/v1/messages", body)[1]["error"]["message"]


def conversations(part):
    """For each route: a user's message with the part, and a tool's result with it."""
    chat, responses, messages = part
    made = {"id": "c", "type": "function", "function": {"name": "say", "arguments": "{}"}}
    yield (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": [chat]}]},
        {"messages": [*HI, {"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": [chat]}]},
    )
    yield (
        "/v1/responses",
        {"input": [{"role": "user", "content": [responses]}]},
        {"input": [*HI, {"type": "function_call_output", "call_id": "c", "output": [responses]}]},
    )
    result = {"type": "tool_result", "tool_use_id": "c", "content": [messages]}
    yield (
        "/v1/messages",
        *({"messages": [{"role": "user", "content": [each]}]} for each in (messages, result)),
    )


DATA = {"type": "base64", "data": "SECRET"}
IMAGES = [
    {"type": "image_url", "image_url": {"url": "data:,SECRET"}},
    {"type": "input_image", "image_url": "data:,SECRET"},
    {"type": "image", "source": DATA},
]
FILES = [
    {"type": "file", "file": {"file_data": "SECRET"}},
    {"type": "input_file", "file_data": "SECRET"},
    {"type": "document", "source": DATA},
]


@pytest.mark.parametrize(("path", "from_user", "from_tool"), [*conversations(IMAGES), *conversations(FILES)])
def test_media_is_an_error_from_a_user_and_a_note_from_a_tool(served, path, from_user, from_tool):
    status, reply = post(served, path, from_user)
    assert status == 400 and "reads only text" in reply["error"]["message"]
    assert post(served, path, from_tool)[0] == 200
    note = r"\[(image left out: this model reads only text|\w+ left out: tank reads only text and pictures)\]"
    assert re.search(note, served.prompt()) and "SECRET" not in served.prompt()
