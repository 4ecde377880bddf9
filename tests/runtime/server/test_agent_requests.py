"""Conversations in the shapes that four coding agents send. Each turn must extend the last one's prompt."""

import json

import pytest

from support.served import call, post, scripted_server

TASK = "Make the colour in note.txt blue."
RULES = "You edit files with care. " * 8
PATH = {
    "type": "object",
    "properties": {"path": {"type": "string", "maxLength": 524288}},
    "required": ["path"],
}
READ = {"path": "note.txt"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("bundle")) as served:
        yield served


class Turns:
    """Checks that each prompt starts with the last, thoughts and calls included, and comes from the cache."""

    def __init__(self, served, path):
        self.served, self.path, self.prompt, self.said = served, path, "", []

    def take(self, body, text):
        thought = f"Thought {len(self.prompt)}."
        hits = self.served.server.metrics()["tank_prefix_hit_tokens_total"]
        status, reply = post(self.served, self.path, body, f"<think>{thought}</think>{text}")
        assert status == 200, reply
        hits = self.served.server.metrics()["tank_prefix_hit_tokens_total"] - hits
        prompt = self.served.prompt()
        assert prompt.startswith(self.prompt) and all(each in prompt for each in self.said)
        assert hits >= 0.9 * len(self.served.model.tokenizer.encode(self.prompt))
        self.prompt, self.said = prompt, [thought, text]
        return reply


def test_codex(served):
    def text(role, words):
        return {
            "type": "message",
            "id": "msg_1",
            "role": role,
            "content": [{"type": "input_text", "text": words}],
        }

    read = {"type": "function", "name": "read", "description": "Reads.", "strict": False, "parameters": PATH}
    patch = {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
    }
    body = {
        "model": "toy",
        "stream": True,
        "input": [text("developer", RULES), text("user", TASK)],
        "tools": [
            {"type": "namespace", "name": "files", "description": "Files.", "tools": [read]},
            patch,
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
    }
    turns = Turns(served, "/v1/responses")
    for turn, said in enumerate([call("files.read", READ), call("apply_patch", {"input": "+blue"}), "Done."]):
        events = turns.take(body | {"client_metadata": {"turn_id": str(turn)}}, said)
        thought, item = (each["item"] for each in events if each["type"] == "response.output_item.done")
        body["input"] += [thought | {"content": None}, item]
        if "call_id" in item:
            body["input"].append(
                {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "red"}
            )
    assert item["content"][0]["text"] == "Done."


def test_the_ai_sdk(served):
    body = {
        "model": "toy",
        "input": [{"role": "user", "content": [{"type": "input_text", "text": RULES + TASK}]}],
        "tools": [{"type": "function", "name": "read", "description": "Reads.", "parameters": PATH}],
        "tool_choice": "auto",
    }
    turns = Turns(served, "/v1/responses")
    for said in (call("read", READ), call("read", {"path": "other.txt"})):
        thought, made = turns.take(body, said)["output"]
        body["input"] += [
            {"type": "item_reference", "id": thought["id"]},
            {key: made[key] for key in ("type", "call_id", "name", "arguments")},
            {"type": "function_call_output", "call_id": made["call_id"], "output": "red"},
        ]
    assert turns.take(body, "Done.")["output"][1]["content"][0]["text"] == "Done."


def test_opencode(served):
    body = {
        "model": "toy",
        "max_tokens": 32000,
        "messages": [{"role": "system", "content": RULES}, {"role": "user", "content": TASK}],
        "tools": [
            {"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": PATH}}
        ],
        "tool_choice": "auto",
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    turns = Turns(served, "/v1/chat/completions")
    deltas = [
        choice["delta"] for chunk in turns.take(body, call("read", READ)) for choice in chunk["choices"]
    ]
    made, *more = (each for delta in deltas for each in delta.get("tool_calls", ()))
    made["function"]["arguments"] += "".join(each["function"]["arguments"] for each in more)
    thought = "".join(delta.get("reasoning_content", "") for delta in deltas)
    body["messages"] += [
        {"role": "assistant", "content": "", "reasoning_content": thought, "tool_calls": [made]},
        {"role": "tool", "tool_call_id": made["id"], "content": "red"},
    ]
    assert turns.take(body, "Done.")[-2]["choices"][0]["finish_reason"] == "stop"


def blocks_of(events):
    blocks = []
    for each in events:
        if each["type"] == "content_block_start":
            blocks.append(each["content_block"])
        for name, text in each["delta"].items() if each["type"] == "content_block_delta" else ():
            if name != "type":
                blocks[-1][name] = blocks[-1].get(name, "") + text
    for block in blocks:
        if "partial_json" in block:
            block["input"] = json.loads(block.pop("partial_json"))
    return blocks


def test_anthropic_s_agent(served):
    marked = {"cache_control": {"type": "ephemeral"}}
    body = {
        "model": "toy",
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": TASK}]},
            {"role": "system", "content": [{"type": "text", "text": "The folder is /work.", **marked}]},
        ],
        "tools": [
            {"name": "ToolSearch", "description": "Finds.", "input_schema": {"type": "object"}},
            {"name": "Placeholder", "input_schema": {"type": "object"}, "defer_loading": True},
        ],
        "metadata": {"user_id": json.dumps({"session_id": "one"})},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "stream": True,
    }
    turns, picture = (
        Turns(served, "/v1/messages?beta=true"),
        {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
    )
    steps = [
        (call("ToolSearch", {"query": "Read"}), {"type": "tool_reference", "tool_name": "Read"}),
        (call("Read", READ), picture),
        ("Done.", None),
    ]
    for turn, (said, result) in enumerate(steps):
        header = {"type": "text", "text": f"x-anthropic-billing-header: version=2.{turn}; check={turn};"}
        blocks = blocks_of(
            turns.take(body | {"system": [header, {"type": "text", "text": RULES, **marked}]}, said)
        )
        assert blocks[0]["thinking"] == "" and "billing" not in turns.prompt
        if result:
            answer = {"type": "tool_result", "tool_use_id": blocks[1]["id"], "content": [result]}
            body["messages"] += [
                {"role": "assistant", "content": blocks},
                {"role": "user", "content": [answer]},
            ]
        if turn == 0:
            body["tools"].append(
                {"name": "Read", "description": "Reads.", "input_schema": PATH, "defer_loading": True}
            )
    assert blocks[1]["text"] == "Done." and turns.prompt.count("Reads.") == 1
