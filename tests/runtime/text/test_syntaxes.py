"""Each family's calls and thoughts: found in its template, held by the grammar, and read back."""

import random

import jsonschema
import pytest

from support.calls import HI, Family, read_calls, tools_of
from support.syntaxes import EOS, SYNTAXES, Syntax, allowed_tokens, cut_up
from tank_runtime.completions.choices import calls_of, text_of
from tank_runtime.errors import RequestError
from tank_runtime.text.calls import FORMATS
from tank_runtime.text.chat.dialect import Dialect
from tank_runtime.text.messages import Chat, checked
from tank_runtime.text.reply.thoughts import Markup, Thoughts, find_tags

NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}, "additionalProperties": False}
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer", "minimum": 1, "maximum": 20},
    "Unit": {"enum": ["c", "cm", 5, True]},
    "code": {"type": "string", "pattern": "^[0-9a]+$", "minLength": 2, "maxLength": 3},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
    "list": {"type": "array", "items": {"type": ["string", "number"]}, "minItems": 1, "maxItems": 3},
    "node": {"$ref": "#/$defs/node"},
    "any": {},
}
SCHEMAS = {
    "say": {"properties": PROPERTIES, "required": ["count"], "$defs": {"node": NODE}},
    "say_no": None,
    "a.open": {"properties": {"x": {"const": "1"}}, "additionalProperties": {"type": "integer"}},
}
SAY = {
    "text": ' é } \\" ) <tool_call>\n, 1\n',
    "count": 12,
    "Unit": "cm",
    "code": "12",
    "flag": False,
    "maybe": None,
    "list": ["]", -1.5e3, ""],
    "node": {"next": {"next": {}}},
    "any": {"k": [[], {"z": None}]},
}
CALLS = [("say", SAY), ("say_no", {}), ("a.open", {"x": "1", "xy": 2, "z": 3}), ("say", {"count": 1})]


@pytest.fixture(scope="module", params=SYNTAXES)
def family(request, tmp_path_factory):
    return Family(tmp_path_factory.mktemp("family"), SYNTAXES[request.param])


TOOLS = {"tools": tools_of(SCHEMAS, strict=True)}
REQUIRED = TOOLS | {"tool_choice": "required"}


def test_each_format_has_a_template_here(tmp_path):
    found = {Dialect(Family(tmp_path, syntax).tokenizer).form for syntax in SYNTAXES.values()}
    assert found == {form for form in FORMATS if form.tagged}


def test_calls_as_the_template_writes_them_are_allowed_and_read_back(family):
    calls = family.spell(CALLS)
    assert family.said(calls, **REQUIRED) == ("", "", CALLS)
    assert family.said(f"So <b [T \n\n{calls}", **TOOLS) == ("", "So <b [T", CALLS)
    assert family.said("No call <", **TOOLS) == ("", "No call <", [])
    assert family.said("[true]", answer={"json": {"type": "array"}}, **TOOLS) == ("", "[true]", [])
    assert family.said(calls, answer={"json": {"type": "array"}}, **TOOLS) == ("", "", CALLS)


@pytest.mark.parametrize(
    "call",
    [
        ("other", {}),
        ("sa", {"count": 1}),
        ("say", {}),
        ("say", {"count": 21}),
        ("say", {"count": 1, "Unit": "m"}),
        ("say", {"count": 1, "code": "1b"}),
        ("say", {"count": 1, "list": []}),
        ("say_no", {"text": "a"}),
        ("a.open", {"y": "b"}),
    ],
    ids=str,
)
def test_a_call_that_does_not_fit_is_forbidden_only_if_its_tool_is_strict_or_unknown(family, call):
    said = family.said(family.spell([call]), tools=tools_of(SCHEMAS))
    assert said == (("", "", [call]) if call[0] in SCHEMAS else None)
    assert family.said(family.spell([call]), **TOOLS) is None


def test_the_choice_of_tools(family):
    one, two = family.spell(CALLS[1:2]), family.spell(CALLS[1:3])
    named = {"type": "function", "function": {"name": "say_no"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    for fields in ({"parallel_tool_calls": False}, {"tool_choice": named}, {"tool_choice": allowed}):
        assert family.said(one, **TOOLS | fields).calls == CALLS[1:2]
        assert family.said(two, **TOOLS | fields) is None
    assert family.said("Text", **REQUIRED) is None


def test_any_walk_through_the_grammar_gives_calls_that_fit(family):
    rng, reading = random.Random(0), family.reading(**REQUIRED)
    grammar, encode = family.prompter.grammars.compile(reading.lark), family.tokenizer.encode
    # Free text would never end by chance, so the walk also tries stretches of a real call.
    real, ended = family.spell(CALLS), 0
    for _ in range(25):
        matcher, tokens, wished = grammar.start(), [], []
        while len(tokens) < 1500 and EOS not in (allowed := allowed_tokens(matcher)):
            if not wished or wished[0] not in allowed:
                start = rng.randrange(len(real))
                wished = encode(real[start : start + rng.choice([1, 30, 30])])
            tokens.append(wished.pop(0) if wished[0] in allowed else rng.choice(allowed))
            matcher.accept(tokens[-1])
        if EOS in allowed_tokens(matcher):
            ended += 1
            ((name, arguments), *_) = family.read(reading, tokens).calls
            jsonschema.validate(arguments, SCHEMAS[name] or {"const": {}})
    assert ended > 15


def test_any_text_is_read_the_same_however_it_is_cut(family):
    rng, reading, real = random.Random(0), family.reading(**TOOLS), family.spell(CALLS)
    for _ in range(150):
        text = "So " + real
        for _ in range(rng.randint(1, 3)):
            start, other = rng.randrange(len(text) + 1), rng.randrange(len(real))
            text = (
                text[:start]
                + real[other : other + rng.randint(0, 9)]
                + text[start + rng.choice([0, 3, 999]) :]
            )
        answer, calls = read_calls(reading, [text])
        assert read_calls(reading, cut_up(text, rng)) == read_calls(reading, text) == (answer, calls), text
        assert {name for name, _ in calls} <= SCHEMAS.keys()


@pytest.mark.parametrize("name", ["qwen3.5", "gemma 4"])
@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "string", "format": "date"}, "format cannot be enforced"),
        ({"type": "string", "pattern": "^(?=a)a"}, "pattern .* cannot be enforced"),
        ({"oneOf": [{"type": "string"}, {"minLength": 3}]}, "oneOf whose options overlap cannot be enforced"),
        ({"not": {"type": "null"}}, "not cannot be enforced"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(tmp_path, name, schema, message):
    family, schemas = Family(tmp_path, SYNTAXES[name]), {"f": {"properties": {"a": schema}}}
    assert family.said(family.spell([("f", {"a": "b"})]), tools=tools_of(schemas)).calls
    with pytest.raises(RequestError, match=message):
        family.reading(tools=tools_of(schemas, strict=True))


def test_any_schema_gives_a_grammar_or_an_error(tmp_path):
    rng, families = random.Random(0), [Family(tmp_path, SYNTAXES[name]) for name in ("glm", "gemma 4")]
    words = [
        "type",
        "properties",
        "required",
        "items",
        "enum",
        "const",
        "anyOf",
        "allOf",
        "$ref",
        "pattern",
        "a:",
    ]
    words += ["minLength", "maxItems", "minItems", "additionalProperties"]
    leaves = ["string", "object", "array", "#", "#/properties/a", "(", "/\n", "", -1, 2, True, False, None]

    def value(depth):
        kind = rng.randrange(4) if depth else 0
        inner = [value(depth - 1) for _ in range(rng.randrange(4) * bool(kind))]
        return (
            rng.choice(leaves) if not kind else inner if kind == 1 else {rng.choice(words): v for v in inner}
        )

    for n in range(400):
        schema = {"properties": {"a": value(3)}} if n % 4 else {rng.choice(words): value(3)}
        try:
            reading = families[n % 2].reading(tools=tools_of({"f": schema}, strict=True))
            families[n % 2].prompter.grammars.compile(reading.lark)
        except RequestError:
            pass
        if schema.get("type", "object") == "object":
            call = families[n % 2].spell([("f", {"a": "1", "b": 2})])
            assert families[n % 2].said(call, tools=tools_of({"f": schema})).calls


HISTORY = [
    *HI,
    {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "say_no", "arguments": '{"a": 1}'}}],
    },
    {"role": "tool", "content": "Done"},
]


def test_a_template_that_lists_no_tools_gets_a_guide_in_its_own_syntax(tmp_path):
    syntax = SYNTAXES["deepseek v3.1"]
    wants_text = syntax.template(lists=False).replace("c.arguments | tojson", "c.arguments + ''")
    family = Family(tmp_path, syntax, wants_text)
    prompt = family.prompt(messages=HISTORY, **TOOLS)
    assert '"name": "a.open"' in prompt and family.spell([("FUNCTION", {"PARAMETER": "VALUE"})]) in prompt
    assert family.spell([("say_no", {"a": 1})]) + "</s>tool: Done" in prompt


def test_a_template_that_only_names_its_syntax_gets_calls_as_text(tmp_path):
    template = Syntax("").template().replace("{{ t.function.description }}", "{{ t }} Use <|tool_call|>.")
    family = Family(tmp_path, SYNTAXES["granite 3"], template)
    chat = checked({"messages": [{"role": "user", "content": "<|tool_call|>"}, *HISTORY]}, Chat)
    tokens = family.tokenizer.template.tokenize(family.prompter.render(chat)[0])
    assert family.spell([("say_no", {"a": 1})]) + "</s>tool: Done" in family.tokenizer.decode(tokens)
    assert tokens.count(family.tokenizer.special.ids["<|tool_call|>"]) == 1


def test_the_model_s_turn_is_opened_after_a_result(tmp_path):
    template = SYNTAXES["hermes"].template()
    for each in (
        template,
        template.replace("generation_prompt", "generation_prompt and messages[-1].role != 'tool'"),
    ):
        assert (
            Family(tmp_path, SYNTAXES["hermes"], each)
            .prompt(messages=[*HI, HISTORY[-1]])
            .endswith("Done</s>assistant:")
        )


def test_a_template_s_brackets_make_no_special_token_of_a_key(tmp_path):
    family = Family(tmp_path, SYNTAXES["qwen3.5"])
    call = {"id": "1", "function": {"name": "</s", "arguments": '{"</s": 1}'}}
    chat = checked({"messages": [{"role": "assistant", "tool_calls": [call]}]}, Chat)
    tokens = family.tokenizer.template.tokenize(family.prompter.render(chat)[0])
    assert tokens.count(EOS) == 1 and family.spell([("</s", {"</s": 1})]) in family.tokenizer.decode(tokens)


TAGS = {
    "plain": ("<think>", "</think>", ()),
    "ministral": ("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]")),
    "gemma": ("<|channel>thought\n", "<channel|>", ("<|channel>", "<channel|>")),
}
OBJECT = {"answer": {"json_object": True}}


@pytest.mark.parametrize("tags", TAGS)
@pytest.mark.parametrize("opener", ["template", "model"])
def test_a_constraint_holds_for_what_follows_the_thought(tmp_path, tags, opener):
    (opening, closing, special), syntax = TAGS[tags], SYNTAXES["hermes"]
    closed = f"{{% if enable_thinking is false %}}{opening}{closing}\n\n{{% else %}}"
    family = Family(
        tmp_path, syntax, syntax.template(closed + opening * (opener == "template") + "{% endif %}"), special
    )
    call, inner = family.spell(CALLS[1:2]), "Hm <tool_call>, é"
    thought = opening * (opener == "model") + f"\n{inner}\n{closing}\n\n"
    assert family.said(thought + " Two.") == (inner, " Two.", [])
    assert family.said(thought + '{"a": 1}', **OBJECT) == (inner, '{"a": 1}', [])
    assert family.said(thought + call, **REQUIRED) == (inner, "", CALLS[1:2])
    assert family.said(thought + "So\n" + call, **TOOLS) == (inner, "So", CALLS[1:2])
    for fields in (OBJECT, REQUIRED):
        assert family.said(thought + "Two.", **fields) is None
        assert family.said(thought, **fields) is None
    assert family.said(thought.partition(closing)[0].rstrip(), **TOOLS) == (inner, "", [])
    assert family.said(thought.partition(closing)[0], **REQUIRED) is None
    assert family.said("{}", **OBJECT) == (("", "{}", []) if opener == "model" else None)
    assert family.said("{}", reasoning_effort="none", **OBJECT) == ("", "{}", [])
    assert family.said(opening + closing + "{}", reasoning_effort="none", **OBJECT) is None
    assert family.said(f"{thought}A{closing}B").text == ("AB" if special else f"A{closing}B")


@pytest.mark.parametrize("opener", ["template", "model"])
@pytest.mark.parametrize("name", SYNTAXES)
def test_a_call_is_a_call_inside_a_thought_too(tmp_path, name, opener):
    syntax = SYNTAXES[name]
    family = Family(tmp_path, syntax, syntax.template("<think>" if opener == "template" else "{# <think> #}"))
    thought, tricky = (
        "Hm\n" if opener == "template" else "<think>Hm\n",
        ("say", {"count": 1, "text": "</think>"}),
    )
    for call in (CALLS[1], tricky):
        for fields in (TOOLS, {"tools": tools_of(SCHEMAS)}, REQUIRED, TOOLS | OBJECT):
            for ending in ("", "\n", "\n</think>\n\n"):
                assert family.said(thought + family.spell([call]) + ending, **fields) == ("Hm", "", [call])
    one, two = family.spell(CALLS[1:2]), family.spell(CALLS[2:3])
    said = family.said(f"{thought}{one} and so</think>\n\nNow:\n{two}", **TOOLS)
    assert said == ("Hm and so", "Now:", CALLS[1:3])
    talk = f"I write {one.partition('say_no')[0]}somehow"
    assert family.said(f"{thought}{talk}</think>Hi", **TOOLS) == (f"Hm\n{talk}", "Hi", [])


def test_a_reply_may_end_or_go_on_after_a_call(family):
    one, two = family.spell(CALLS[1:2]), family.spell(CALLS[2:3])
    for fields in (TOOLS, REQUIRED):
        assert family.said(f"{one}\n", **fields) == ("", "", CALLS[1:2])
        assert family.said(f"{one}\n\n{two}", **fields) == ("", "", CALLS[1:3])
    assert family.said(f"First{one}\nThen\n{two} done.", **TOOLS) == ("", "First\nThen done.", CALLS[1:3])


def test_a_stop_string_that_is_the_call_s_tail_loses_no_call(tmp_path):
    family = Family(tmp_path, SYNTAXES["glm"])
    text, reader = family.spell(CALLS[3:]).removesuffix("</tool_call>"), family.reading(**TOOLS).reader()
    (call,) = calls_of(reader.read(text, "stop", "</tool_call>"))
    assert call["function"] == {"name": "say", "arguments": '{"count": 1}'} and reader.has_whole_calls


@pytest.mark.parametrize(
    ("own_id", "answered_id"),
    [
        ("{{ c.id }}", "{{ m.tool_call_id }}"),
        # llama.cpp's templates number the calls themselves, and keep the ids in a queue.
        (
            "{% set _ = ids.append('functions.' ~ c.function.name ~ ':' ~ count.calls) %}{{ ids[-1] }}"
            "{% set count.calls = count.calls + 1 %}",
            "{{ ids.pop(0) if m.role == 'tool' }}",
        ),
    ],
)
def test_kimi_gets_the_ids_of_calls_as_it_wrote_them(tmp_path, own_id, answered_id):
    template = (
        "{% set ids = [] %}{% set count = namespace(calls=0) %}{{ tools }}{% for m in messages %}"
        + answered_id
        + " {{ m.content }}{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}"
        + f"<|tool_call_begin|>{own_id}<|tool_call_argument_begin|>"
        + "{{ c.function.arguments | tojson }}{% endfor %}{% endif %}{% endfor %}"
    )
    family, messages = Family(tmp_path, SYNTAXES["kimi k2"], template), [*HI]
    for name in ("say", "a.open"):
        made = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": "{}"}}
        messages += [{"role": "assistant", "tool_calls": [made]}]
        messages += [{"role": "tool", "tool_call_id": "call_1", "content": "Done"}]
    prompt = family.prompt(messages=messages, **TOOLS)
    assert (
        prompt.count("functions.say:0") == prompt.count("functions.a.open:1") == 2 and "call_1" not in prompt
    )
    calls = [("f", {}), ("f:1", {})]
    assert family.said(family.spell(calls), tools=tools_of(dict(calls))).calls == calls


def test_lfm2_writes_values_as_python_or_json_under_a_template_that_only_lists_tools(tmp_path):
    template = "List of tools: {{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    family, tools = Family(tmp_path, SYNTAXES["lfm2"], template), tools_of({"f": None})
    text = (
        """<|tool_call_start|>[f(a="it's\n\\u00e9", b='\\d\\'"', c=[True, {'k': null}])]<|tool_call_end|>"""
    )
    expected = {"a": "it's\n\u00e9", "b": "\\d'\"", "c": [True, {"k": None}]}
    assert family.said(text, tools=tools).calls == [("f", expected)]
    made = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "b"}'}}
    chat = checked({"messages": [*HI, {"role": "assistant", "tool_calls": [made]}], "tools": tools}, Chat)
    tokens = family.tokenizer.template.tokenize(family.prompter.render(chat)[0])
    assert tokens[-1] == family.tokenizer.backend.token_to_id("<|tool_call_end|>")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"enum": ["a\nb"]}, r"'a\nb'", "a\nb"),
        ({"enum": ["a\nb"]}, "'a\nb'", "a\nb"),
        ({"type": "string", "maxLength": 3}, r"'\x00\'\U0001f999'", "\0'\U0001f999"),
        ({"type": "string", "maxLength": 3}, r"'ab\d'", None),
        ({"properties": {"it's": {"type": "null"}}}, r"{'a\tb': 1}", {"a\tb": 1}),
        ({"properties": {"it's": {"type": "null"}}}, r"{'it\'s': 1}", None),
        ({"properties": {"a\n": {"type": "null"}}}, "{'a\n': 1}", None),
        ({"properties": {"a": {"type": "null"}}}, r"{'\x61': 1}", None),
    ],
)
def test_pythons_escapes_cannot_get_lfm2_past_a_strict_schema(tmp_path, schema, text, value):
    tools = tools_of({"f": {"properties": {"a": schema}}}, strict=True)
    said = Family(tmp_path, SYNTAXES["lfm2"]).said(
        f"<|tool_call_start|>[f(a={text})]<|tool_call_end|>", tools=tools
    )
    assert (said and said.calls) == (value and [("f", {"a": value})])


def test_mistral_small_may_write_any_id_or_none(tmp_path):
    family = Family(tmp_path, SYNTAXES["mistral small 3.2"])
    text = "[TOOL_CALLS]say_no[CALL_ID]aB3dE6gH9[ARGS]{}[TOOL_CALLS]say_no[ARGS]{}"
    assert family.said(text, **TOOLS) == ("", "", [CALLS[1]] * 2)


@pytest.mark.parametrize("tags", TAGS)
@pytest.mark.parametrize("opener", ["template", "model"])
@pytest.mark.parametrize("fields", [{}, TOOLS, OBJECT], ids=["text", "tools", "json"])
def test_a_budget_ends_the_thought(tmp_path, tags, opener, fields):
    (opening, closing, special), syntax = TAGS[tags], SYNTAXES["hermes"]
    opening = opening.strip()
    family = Family(
        tmp_path, syntax, syntax.template(opening if opener == "template" else f"{{# {opening} #}}"), special
    )
    opening = "" if opener == "template" else opening

    def said(thought, budget):
        return family.said(f"{opening}{thought}{closing}{{}}", thinking_budget=budget, **fields)

    # Each digit is a token, and so is each of the two bytes of the letter.
    assert said("12345", 5) == ("12345", "{}", []) and said("123", 5) == ("123", "{}", [])
    assert said("1234é", 5) == ("1234é", "{}", []) and said("", 0) == ("", "{}", [])
    assert said("123456", 5) is None and said("1", 0) is None


def test_granite_s_wrapper_is_left_out(tmp_path):
    family = Family(tmp_path, Syntax(""), Syntax("").template("{# <think></think> <response></response> #}"))
    assert family.said("<think>Hm</think><response>Two <b>.</response>") == ("Hm", "Two <b>.", [])
    assert family.said("<think>Hm</think>Two.") == ("Hm", "Two.", [])


def test_any_text_is_sorted_the_same_however_it_is_cut():
    rng, words = (
        random.Random(0),
        ["<think>", "</think>", "<response>", "</response>", "\n", " ", "a", "</", "<"],
    )
    tags = find_tags("".join(words))

    def sort(pieces, thinking):
        thoughts = Thoughts(Markup({}, False, tags, thinking))
        answer = "".join(thoughts.push(0, piece) for piece in pieces) + thoughts.push(None, "")
        return answer, text_of(thoughts.asides, "thought")

    for n in range(2000):
        text = "".join(rng.choices(words, k=rng.randrange(9)))
        answer, thought = sort([text], n % 2)
        assert sort(cut_up(text, rng), n % 2) == (answer, thought), text
        assert (answer + thought).count("a") == text.count("a")


def test_reasoning_effort_reaches_the_template(tmp_path):
    family = Family(tmp_path, Syntax(""), "{{ reasoning_effort }} {{ enable_thinking }} {{ thinking }}")
    assert family.prompt(messages=HI, reasoning_effort="low") == "low True True"
    assert (
        family.prompt(messages=HI, reasoning_effort="none", chat_template_kwargs={"thinking": 1})
        == "none False 1"
    )
    assert family.prompt(messages=HI) == "  "


def test_a_final_message_is_continued(tmp_path):
    family = Family(
        tmp_path, Syntax(""), Syntax("").template("<think>").replace("m.content", "m.content | trim")
    )

    def begun(text):
        return {"messages": [*HI, {"role": "assistant", "content": text}], "continue_final_message": True}

    assert family.prompt(**begun("Hi ")) == "user: Hi</s>assistant: Hi "
    assert family.said("a</think>b", **begun("<think>So")) == ("a", "b", [])
    assert family.said("<think>a", **begun("So")) == ("", "<think>a", [])
    with pytest.raises(RequestError, match="assistant's message last"):
        family.prompt(messages=HI, continue_final_message=True)


@pytest.mark.parametrize(
    ("answer", "good", "bad"),
    [
        ({"regex": r'\d+/"\n?é'}, '12/"\né', "12/"),
        ({"choice": ["a", 'a"\x7f🦙', ""]}, 'a"\x7f🦙', "b"),
        ({"grammar": 'root ::= "(" root ")" | [a-c]+'}, "((ab))", "((ab)"),
        ({"grammar": 'start: TEXT "!" thoughts\nthoughts: "?"\nTEXT: /[a-c]+/'}, "ab!?", "ad!?"),
        ({"json": '{"type": "integer"}'}, "12", "1.5"),
    ],
)
def test_other_constraints(tmp_path, answer, good, bad):
    family = Family(tmp_path, Syntax(""), Syntax("").template("<think>"))
    assert family.said(f"Hm</think>\n{good}", answer=answer) == ("Hm", good, [])
    assert family.said(f"Hm</think>\n{bad}", answer=answer) is None
