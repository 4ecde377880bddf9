"""The grammars of calls in JSON, and reading them back, on two kinds of vocabulary and with no model."""

import json
import random

import pytest

from support.stand_in import expected, stand_in_model
from support.syntaxes import cut_up, follow
from support.toys import write_sentencepiece, write_tokenizer
from tank_runtime import load_tokenizer
from tank_runtime.completions.choices import calls_of, text_of
from tank_runtime.engine import Request
from tank_runtime.errors import RequestError
from tank_runtime.text.calls.grammar import AllowedCalls, CallRules
from tank_runtime.text.calls.hermes import HERMES
from tank_runtime.text.calls.llama3 import LLAMA_3
from tank_runtime.text.calls.reading import CallReader
from tank_runtime.text.chat.conversation import Conversations
from tank_runtime.text.chat.dialect import Dialect
from tank_runtime.text.grammars.matcher import Grammars
from tank_runtime.text.grammars.rules import Rules
from tank_runtime.text.grammars.structures import json_rule
from tank_runtime.text.messages import Function

PAD, EOS = 0, 2
FUNCTIONS = [
    Function("say", parameters={"properties": {"text": {"type": "string"}}}, strict=True),
    Function("say_no", strict=True),
]
SAY = ("say", {"text": 'é } \\" <tool_call> {', "more": {"a": []}})
NO = ("say_no", {})
BOOLEAN = json_rule({"type": "boolean"})


@pytest.fixture(scope="module", params=[write_tokenizer, write_sentencepiece])
def tokenizer(request, tmp_path_factory):
    request.param(folder := tmp_path_factory.mktemp("tokenizer"))
    tokenizer = load_tokenizer(folder)
    # As in Qwen's vocabulary, the tags are tokens, though not special ones.
    tokenizer.backend.add_tokens(["<tool_call>", "</tool_call>"])
    return tokenizer


def accepts(tokenizer, form, otherwise, several, text):
    """`otherwise` is the rule for a reply without calls: "" for any text, and None if there must be one."""
    rules, allowed = Rules(), AllowedCalls(FUNCTIONS, otherwise is None, several)
    calls = CallRules(rules, form, allowed, rules.add(otherwise) if otherwise else "")
    lark = rules.lark(calls.reply(PAD if form.leading_token else None))
    grammar = Grammars(tokenizer, tokenizer.backend.get_vocab_size() + 5, [EOS], {}).compile(lark)
    return follow(grammar, tokenizer, text, {}) is not None


@pytest.mark.parametrize(
    ("form", "otherwise", "content", "calls"),
    [
        (HERMES, "", "Let me <tool see.\n", [SAY, NO]),
        (HERMES, "", "", [NO]),
        (HERMES, "", "No call <tool_", []),
        (HERMES, "", "", []),
        (HERMES, None, "", [SAY, SAY]),
        (HERMES, BOOLEAN, "true", []),
        (HERMES, BOOLEAN, "", [NO]),
        (HERMES, json_rule({"type": "string"}), '"a <tool_call>"', []),
        (LLAMA_3, "", "", [SAY]),
        (LLAMA_3, "", '{"other": {"name": "say"}}', []),
        (LLAMA_3, "", '{"name": "sayings", "parameters": {}}', []),
        (LLAMA_3, None, "", [NO]),
    ],
)
def test_what_the_grammar_allows_is_read_back_however_it_is_cut(tokenizer, form, otherwise, content, calls):
    text, rng = content + form.spell(*calls), random.Random(0)
    assert accepts(tokenizer, form, otherwise, True, text)
    for _ in range(20):
        reader = CallReader(form, FUNCTIONS, otherwise == "")
        parts = [part for piece in cut_up(text, rng) for part in reader.read(piece, None)] + reader.read(
            "", "stop"
        )
        found = [
            (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls_of(parts)
        ]
        assert (text_of(parts, "text"), found) == (content.rstrip(), calls)


@pytest.mark.parametrize(
    ("form", "otherwise", "text"),
    [
        (HERMES, "", "Text <tool_call> and no call"),
        (HERMES, "", "Text <tool_call>"),
        (HERMES, "", HERMES.spell(("other", {}))),
        (HERMES, "", HERMES.spell(("say", {"text": 1}))),
        (HERMES, "", HERMES.spell(("say_no", {"text": "a"}))),
        (HERMES, "", HERMES.spell(NO) + "\n" + HERMES.spell(NO)),
        (HERMES, None, "Text"),
        (HERMES, BOOLEAN, "Text"),
        (LLAMA_3, None, LLAMA_3.spell(("other", {}))),
        (LLAMA_3, "", LLAMA_3.spell(("say", []))),
    ],
)
def test_what_the_grammar_forbids(tokenizer, form, otherwise, text):
    assert not accepts(tokenizer, form, otherwise, False, text)


@pytest.mark.parametrize(
    ("listing", "call", "wanted"),
    [
        ("{{ tools }}", "<tool_call>\n{{ call | tojson }}\n</tool_call>", HERMES),
        ("{{ tools }}", '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}', LLAMA_3),
        ("{{ tools }}", "<tool_call><function={{ call.name }}>{{ call.arguments }}", None),
        ("", "<tool_call>\n{{ call | tojson }}\n</tool_call>", HERMES),
    ],
)
def test_the_template_decides_the_format(tokenizer, monkeypatch, listing, call, wanted):
    template = listing + "{% set call = messages[-1].tool_calls[0].function %}" + call
    monkeypatch.setitem(tokenizer.templates, "default", template)
    dialect = Dialect(tokenizer)
    assert (dialect.form, dialect.gets_tools) == (wanted, bool(wanted and listing))


def test_tools_as_plain_messages(tokenizer, monkeypatch):
    monkeypatch.setitem(tokenizer.templates, "default", "{{ messages | tojson }}")
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in (SAY, NO)]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": "two"},
    ]
    conversations = Conversations(tokenizer.template, Dialect(tokenizer))
    system, assistant, user = json.loads(
        conversations.render(messages, [{"function": {"name": "say"}}], {})[0]
    )
    assert system["content"].startswith("Be brief.") and '{"name": "say"}' in system["content"]
    assert assistant == {"role": "assistant", "content": f"{HERMES.spell(SAY)}\n{HERMES.spell(NO)}"}
    assert user["role"] == "user" and user["content"].count("<tool_response>") == 2


def test_a_grammar_that_gives_up_fails_only_its_own_request(monkeypatch):
    class GivesUp:
        mask = b"\xff" * 8

        def start(self):
            return self

        def accept(self, token):
            raise RequestError("too complex")

    model, session = stand_in_model()
    sample, engine = session.sample, model.engine
    monkeypatch.setattr(session, "sample", lambda *arguments: sample(*arguments[:3]))
    bad, good = (
        engine.prepare(Request([5], grammar=GivesUp())),
        engine.prepare(Request([6], 4, ignore_eos=True)),
    )
    engine.add(bad, good)
    engine.run_until(lambda: not engine.busy)
    assert (bad.finish_reason, str(bad.error)) == ("error", "too complex")
    assert good.token_ids == expected([6], 4) and engine.scheduler.pool.used == 0
