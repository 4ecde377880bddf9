"""The grammars of tool calls, and reading calls back, with no model."""

import json
import random

import numpy as np
import pytest

from stand_in import expected, stand_in_model
from tank_runtime import load_tokenizer
from tank_runtime.engine import Request
from tank_runtime.errors import RequestError
from tank_runtime.server import tools
from tank_runtime.server.protocol import Function
from tank_runtime.server.tools import HERMES, LLAMA_3
from tank_runtime.text.grammars import Grammars, json_rule
from test_text import write_sentencepiece
from toys import write_tokenizer

PAD, EOS = 0, 2
FUNCTIONS = [Function("say", parameters={"properties": {"text": {"type": "string"}}}), Function("say_no")]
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


def accepts(tokenizer, lark, text):
    """Whether the masks allow the text, in the longest tokens that they offer, and then EOS."""
    size = tokenizer.backend.get_vocab_size() + 5
    matcher, rest = Grammars(tokenizer, size, [EOS]).compile(lark).start(), text.encode()
    for _ in range(len(rest) + 1):
        allowed = np.flatnonzero(
            np.unpackbits(np.frombuffer(matcher.mask, np.uint8), bitorder="little")
        ).tolist()
        if not rest:
            return EOS in allowed
        fitting = [
            token for token in allowed if tokenizer.piece(token) and rest.startswith(tokenizer.piece(token))
        ]
        if not fitting:
            return False
        matcher.accept(token := max(fitting, key=lambda token: len(tokenizer.piece(token))))
        rest = rest[len(tokenizer.piece(token)) :]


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
        (LLAMA_3, None, "", [NO]),
    ],
)
def test_what_the_grammar_allows_is_read_back_however_it_is_cut(tokenizer, form, otherwise, content, calls):
    text = content + "\n".join(form.spell(*call) for call in calls)
    assert accepts(
        tokenizer, tools.call_grammar(form, FUNCTIONS, otherwise, True, PAD if form.lead else None), text
    )
    rng = random.Random(0)
    for _ in range(20):
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, 60))), len(text)]
        reader, said, found = tools.CallReader(form, after_text=otherwise == ""), "", []
        for i in range(1, len(cuts)):
            more, pieces = reader.read(text[cuts[i - 1] : cuts[i]], final=i == len(cuts) - 1)
            said += more
            for piece in pieces:
                found += [[piece["function"]["name"], ""]] if "id" in piece else []
                found[piece["index"]][1] += piece["function"]["arguments"]
        assert (said, [(name, json.loads(arguments)) for name, arguments in found]) == (content, calls)


@pytest.mark.parametrize(
    ("form", "otherwise", "text"),
    [
        (HERMES, "", "Text <tool_call> and no call"),
        (HERMES, "", "Text <tool_call>"),
        (HERMES, "", HERMES.spell("other", {})),
        (HERMES, "", HERMES.spell("say", {"text": 1})),
        (HERMES, "", HERMES.spell("say_no", {"text": "a"})),
        (HERMES, "", HERMES.spell(*NO) + "\n" + HERMES.spell(*NO)),
        (HERMES, None, "Text"),
        (HERMES, BOOLEAN, "Text"),
        (LLAMA_3, "", LLAMA_3.spell("other", {})),
        (LLAMA_3, "", LLAMA_3.spell("say", [])),
    ],
)
def test_what_the_grammar_forbids(tokenizer, form, otherwise, text):
    assert not accepts(tokenizer, tools.call_grammar(form, FUNCTIONS, otherwise, False, None), text)


@pytest.mark.parametrize(
    ("listing", "call", "wanted"),
    [
        ("{{ tools }}", "<tool_call>\n{{ call | tojson }}\n</tool_call>", HERMES),
        ("{{ tools }}", '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}', LLAMA_3),
        ("{{ tools }}", "<tool_call><function={{ call.name }}>", None),
        ("", "<tool_call>\n{{ call | tojson }}\n</tool_call>", None),
    ],
)
def test_the_template_decides_the_format(tokenizer, monkeypatch, listing, call, wanted):
    template = listing + "{% set call = messages[-1].tool_calls[0].function %}" + call
    monkeypatch.setitem(tokenizer.templates, "default", template)
    assert tools.native_format(tokenizer) == wanted


def test_tools_as_plain_messages():
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in (SAY, NO)]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": "two"},
    ]
    system, assistant, user = tools.in_plain_messages(messages, [{"function": {"name": "say"}}])
    assert system["content"].startswith("Be brief.") and '{"name": "say"}' in system["content"]
    assert assistant == {"role": "assistant", "content": f"{HERMES.spell(*SAY)}\n{HERMES.spell(*NO)}"}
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
