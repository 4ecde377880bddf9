"""A turn's prompt begins with the last turn's prompt and reply, so that their pages are reused."""

import json
import random

import pytest
import tokenizers

from support.calls import HI, Family, tools_of
from support.chats import template
from support.syntaxes import SYNTAXES, Syntax
from support.toys import write_sentencepiece, write_tokenizer
from tank_runtime import Tokenizer, load_tokenizer
from tank_runtime.text.messages import Chat, checked
from tank_runtime.text.tokenization import chunks

SCHEMA = {"properties": {"word": {"type": "string"}, "folder": {"type": "string"}, "depth": {}}}
TOOLS = tools_of({"find": SCHEMA, "now": None})


def turn(calls, number):
    """The messages that a client adds after a reply with these calls."""
    sent = [
        {"id": f"call_{number}_{index}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in sent]
    return [{"role": "assistant", "tool_calls": sent}, *results]


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_returned_turn_renders_as_the_model_wrote_it(tmp_path, name):
    family = Family(tmp_path, SYNTAXES[name])
    calls = [
        ("find", {"folder": "12", "word": ' "é"\n', "depth": [1.0, {"b": None, "a": True}]}),
        ("now", {}),
    ]
    reply = " " + family.spell(calls)

    def prompt(messages):
        text, _ = family.prompter.render(checked({"messages": messages, "tools": TOOLS}, Chat))
        return family.tokenizer.template.tokenize(text)

    written = prompt(HI) + family.tokenizer.encode(reply)
    assert prompt(HI + turn(family.said(reply, tools=TOOLS).calls, 0))[: len(written)] == written


TEMPLATES = {
    "system first": template("m.role == 'system' and not loop.first"),
    "skips later system messages": template(shown="m.role != 'system' or loop.first"),
    "ids of nine": template("m.role == 'tool' and m.tool_call_id | length != 9"),
    "writes only the first call": template(calls="(m.tool_calls or [])[:1]"),
    "needs descriptions": template(tool="t.function.name + t.function.description"),
    "needs types": template(
        tool="t.function.description"
        " ~ t.function.parameters.properties.values() | map(attribute='type') | map('int') | list"
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_later_message_does_not_change_the_shape_of_earlier_ones(tmp_path, name):
    family = Family(tmp_path, Syntax(""), TEMPLATES[name])
    messages, earlier = [{"role": "developer", "content": "Be brief."}, *HI, *HI], ""
    reminder = [{"role": "system", "content": "Be quick."}]
    for added in ([], turn([("now", {})], 0), turn([("now", {})] * 2, 1), reminder, turn([("now", {})], 2)):
        messages += added
        prompt = family.prompt(messages=messages, tools=TOOLS)
        assert prompt.startswith(earlier) and "You can call" not in prompt
        earlier = prompt
    assert "Be quick." in prompt and (name == "needs descriptions" or '"folder"' in prompt)


@pytest.mark.parametrize("write", [write_tokenizer, write_sentencepiece])
def test_chunks_give_the_tokens_of_the_whole_text(tmp_path, monkeypatch, write):
    monkeypatch.setattr(chunks, "_LEAST_CHARACTERS", 3)
    monkeypatch.setattr(chunks, "_KEPT_CHARACTERS", 200)
    write(tmp_path)
    loaded, rng = load_tokenizer(tmp_path), random.Random(0)
    options = {"<l>": {"lstrip": True}, "<r>": {"rstrip": True}, "<w>": {"single_word": True}, "<in>": {}}
    loaded.backend.add_special_tokens([tokenizers.AddedToken(text, **each) for text, each in options.items()])
    loaded.backend.add_tokens([tokenizers.AddedToken("a<in>", normalized=False)])
    chat = Tokenizer(loaded.backend, loaded.roles, {"default": "{{ messages[0].content }}"}).template
    hidden = chat.render([{"role": "user", "content": "</s>"}])
    for more in [list(options), ["<l>", "<r>", hidden]] * 250:
        text = "".join(rng.choices([*more, "</s>", "<s>", "a", " ", "\n", "the", " fox"], k=15))
        assert chat.tokenize(text, "owner") == chat.tokenize(text), text


def test_only_new_chunks_are_tokenized_and_owners_share_none(tmp_path):
    write_tokenizer(tmp_path)
    tokenizer, seen = load_tokenizer(tmp_path), []
    cache = chunks.ChunkCache(
        tokenizer.backend, tokenizer.special.pattern, lambda text: seen.append(text) or []
    )
    first, second = "<s>" + "a" * 300, "<s>" + "b" * 300
    for text, owner in ((first, 1), (first + second, 1), (first, 2)):
        cache.encode(text, owner)
    assert seen == [first, second, first]
