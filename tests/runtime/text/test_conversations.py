"""Every conversation that OpenAI's API allows renders, with all its parts, on templates that refuse some."""

import json
import random

import msgspec
import pytest
import transformers

from support.chats import HISTORY, template
from support.toys import CHAT_TEMPLATE, write_tokenizer
from tank_runtime import load_tokenizer
from tank_runtime.errors import RequestError
from tank_runtime.text.calls.hermes import HERMES
from tank_runtime.text.calls.llama3 import LLAMA_3
from tank_runtime.text.chat.conversation import Conversations, for_template
from tank_runtime.text.chat.dialect import Dialect
from tank_runtime.text.messages import Message

TOOLS = [{"type": "function", "function": {"name": "now"}}]


TURN = "loop.index0 - (messages[0].role == 'system')"
TEMPLATES = {
    "knows no tools": CHAT_TEMPLATE,
    "takes anything": template(),
    "one call": template("m.tool_calls | length > 1", LLAMA_3),
    "writes only the first call": template(calls="(m.tool_calls or [])[:1]"),
    "object arguments": template("m.tool_calls | rejectattr('function.arguments', 'mapping') | list"),
    "ids of nine": template("m.role == 'tool' and (m.tool_call_id | length != 9 or not m.name)"),
    "results follow calls": template("m.role == 'tool' and not before.tool_calls"),
    "no content with calls": template("m.tool_calls and m.content"),
    "no results": template("m.role == 'tool'"),
    "skips results": template(shown="m.role != 'tool'"),
    "calls only with tools": template(calls="(m.tool_calls if tools else [])"),
    "described tools": template(tool="t.function.name + t.function.description + t.function.parameters.type"),
    "alternation": template(f"{TURN} >= 0 and m.role != ['user', 'assistant'][({TURN}) % 2]"),
    "system first": template("m.role == 'system' and not loop.first"),
    "skips system": template(shown="m.role != 'system'"),
    "user and assistant only": template(
        "m.role != ['user', 'assistant'][loop.index0 % 2] or (loop.last and m.role != 'user')"
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


def render(folder, templates, messages, tools):
    (tokenizer := load_tokenizer(folder)).templates = templates
    shaped = list(map(for_template, msgspec.convert(messages, list[Message])))
    return Conversations(tokenizer.template, Dialect(tokenizer)).render(shaped, tools, {})


def random_conversation(rng):
    """Its messages, and the words in them."""
    words = []

    def word():
        words.append(f"w{len(words)}w")
        return words[-1]

    def function():
        shapes = ['{"a": "%s"}', '{"a": "%s', '["%s"]', '"%s"', "%s", '"\\ud800%s"', "[" * 2000 + "%s"]
        return {"name": "now", "arguments": rng.choice(shapes) % word()}

    def call(id_):
        if rng.random() < 0.2:
            return {"id": id_, "type": "custom", "custom": {"name": "now", "input": word()}}
        return {"id": id_, "type": "function", "function": function()}

    def calls():
        ids = [f"call_{n}" for n in range(rng.randint(1, 3))]
        asked = {"role": "assistant", "content": rng.choice([word, lambda: None])()}
        answered = rng.sample(ids, rng.choice([len(ids), len(ids), 0]))
        results = [{"role": "tool", "tool_call_id": id_, "content": word()} for id_ in answered]
        return [asked | {"tool_calls": list(map(call, ids))}, *results]

    kinds = [
        calls,
        calls,
        lambda: [{"role": rng.choice(["system", "developer", "user", "assistant"]), "content": word()}],
        lambda: [{"role": "user", "name": "Al", "content": [{"type": "text", "text": word()}]}],
        lambda: [{"role": "assistant", "content": [{"type": "refusal", "refusal": word()}]}],
        lambda: [{"role": "assistant", "content": None, "refusal": word()}],
        lambda: [{"role": "assistant", "function_call": function()}, {"role": "function", "name": "now"}],
        lambda: [{"role": "function", "name": "now", "content": word()}],
    ]
    return [message for _ in range(rng.randint(1, 5)) for message in rng.choice(kinds)()], words


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_part_of_any_conversation_reaches_the_prompt_once(folder, name):
    rng = random.Random(name)
    for _ in range(60):
        (messages, words), tools = random_conversation(rng), rng.choice([TOOLS, []])
        text, _ = render(folder, {"default": TEMPLATES[name]}, messages, tools)
        assert [text.count(word) for word in words] == [1] * len(words), (messages, text)
        assert "None" not in text and (not tools or "now" in text)


@pytest.mark.parametrize("tool_use", [False, True])
def test_a_template_that_takes_the_messages_gives_the_prompt_of_transformers(folder, tool_use):
    templates = {"default": CHAT_TEMPLATE, "tool_use": template()} if tool_use else {"default": template()}
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    theirs.chat_template = templates
    objects = json.loads(json.dumps(HISTORY).replace('"{}"', "{}"))
    text, form = render(folder, templates, HISTORY, TOOLS)
    assert (text, form) == (theirs.apply_chat_template(objects, TOOLS, tokenize=False), HERMES)
    assert "Hmm" in text


def test_parallel_calls_become_turns_in_the_model_s_own_format(folder):
    text, form = render(folder, {"default": TEMPLATES["one call"]}, HISTORY, TOOLS)
    call = LLAMA_3.spell(("now", {}))
    assert form == LLAMA_3
    assert text.endswith(f"assistant:Hmm {call}</s>tool: first</s>assistant: {call}</s>tool: second</s>")


def test_a_template_that_refuses_everything_is_quoted(folder):
    with pytest.raises(RequestError, match="refuses these messages: no"):
        render(folder, {"default": template("true")}, HISTORY, TOOLS)
