"""A value that fits its schema comes back as it was written, in every syntax. `jsonschema` is the judge."""

import json
import random

import jsonschema
import pytest

from support.calls import Family, tools_of
from support.schemas import Schemas
from support.syntaxes import EOS, SYNTAXES, Syntax, allowed_tokens
from tank_runtime.errors import RequestError

#: Gemma's template sorts keys, which the model need not do.
UNSORTED = {
    name: each._replace(head=each.head.replace(" | dictsort", ".items()")) for name, each in SYNTAXES.items()
}
UNSORTED["llama 3"] = Syntax('{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}')
UNSORTED["lfm2 in JSON"] = SYNTAXES["lfm2"]._replace(
    call=SYNTAXES["lfm2"].call.replace("([v] | string)[1:-1]", "v | tojson")
)
#: A string that has both a pattern and an escape must be in double quotes, and `Schemas` draws one.
UNSORTED["lfm2"] = SYNTAXES["lfm2"]._replace(
    call=SYNTAXES["lfm2"].call.replace("[1:-1]", r"""[1:-1] | replace("'a\\n</b'", '"a\\n</b"')""")
)
#: One syntax for each way to write arguments.
NOTATIONS = ["hermes", "qwen3.5", "glm", "olmo 3", "gemma 4", "lfm2"]
ROUNDS = 40


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return {name: Family(tmp_path_factory.mktemp("family"), syntax) for name, syntax in UNSORTED.items()}


def fits(value, schema):
    return jsonschema.Draft202012Validator(schema).is_valid(value)


def arguments_read(family, reading, arguments):
    tokens = family.tokens(reading, family.spell([("f", arguments)]))
    return None if tokens is None else family.read(reading, tokens).calls[0][1]


def same(one, other):
    """Python's `==` sees neither the order of keys nor the difference between 1 and true."""
    return json.dumps(one) == json.dumps(other)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", UNSORTED)
def test_arguments_that_fit_come_back_as_written(families, name, strict):
    family, schemas = families[name], Schemas(random.Random(f"{name} {strict}"), strict)
    for _ in range(ROUNDS if name in NOTATIONS else 8):
        schema, draw = schemas.parameters()
        jsonschema.Draft202012Validator.check_schema(schema)
        reading = family.reading(tools=tools_of({"f": schema}, strict=strict))
        for written in (draw(), draw()):
            assert fits(written, schema)
            read = arguments_read(family, reading, written)
            assert read is not None and list(read) == list(written) and fits(read, schema), (
                schema,
                written,
                read,
            )
            for key, value in written.items():
                # Without quotes, "1" is written as 1 is. If the schema allows both, either reading is right.
                ambiguous = name in ("qwen3.5", "glm") and isinstance(value, str) and value == value.strip()
                if not same(read[key], value):
                    words = {"True": "true", "False": "false", "None": "null"}
                    assert ambiguous and same(read[key], json.loads(words.get(value, value))), (written, read)


def test_an_answer_that_fits_is_allowed_in_any_order(families):
    family, schemas = families["hermes"], Schemas(random.Random(0), strict=True)
    for _ in range(ROUNDS):
        schema, draw = schemas.parameters()
        text = json.dumps(draw(), ensure_ascii=False)
        assert family.said(text, answer={"json": schema}) == ("", text, []), schema


def damaged(value, rng):
    """A copy in which one thing, at some depth, is missing, added or replaced."""
    if not (isinstance(value, list | dict) and value) or rng.random() < 0.1:
        return rng.choice([None, 0, 12, 605, 1.5, "", "a", "12x", [], {}, True])
    copy = value.copy()
    place = rng.choice(list(copy)) if isinstance(copy, dict) else rng.randrange(len(copy))
    if (kind := rng.randrange(4)) == 0:
        del copy[place]
    elif kind == 1:
        return copy | {rng.choice(["extra", "x-2"]): 1} if isinstance(copy, dict) else [*copy, copy[place]]
    else:
        copy[place] = damaged(copy[place], rng)
    return copy


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_strict_tool_gets_only_arguments_that_fit(families, name):
    family, rng, refused = families[name], random.Random(name), 0
    schemas = Schemas(rng, strict=True)
    for _ in range(ROUNDS):
        schema, draw = schemas.parameters()
        reading = family.reading(tools=tools_of({"f": schema}, strict=True))
        for written in (damaged(draw(), rng) for _ in range(4)):
            if isinstance(written, dict):
                read = arguments_read(family, reading, written)
                assert read is None or fits(read, schema), (schema, written, read)
                refused += read is None
    assert refused > ROUNDS / 2


def test_any_walk_through_an_answer_s_grammar_fits_and_meets_no_dead_end(families):
    family, rng, ended = families["hermes"], random.Random(0), 0
    schemas, closers = Schemas(rng, strict=True), {*family.tokenizer.encode('" } ] ,')}
    for _ in range(ROUNDS):
        schema, _ = schemas.parameters()
        matcher, tokens = family.prompter.grammars.compile(family.reading(answer={"json": schema}).lark), []
        while len(tokens) < 300 and EOS not in (allowed := allowed_tokens(matcher)):
            tokens.append(
                rng.choice([each for each in allowed if each in closers and rng.random() < 0.3] or allowed)
            )
            matcher.accept(tokens[-1])
        if EOS in allowed_tokens(matcher):
            ended += 1
            assert fits(json.loads(family.tokenizer.decode(tokens)), schema), (
                schema,
                family.tokenizer.decode(tokens),
            )
    assert ended > ROUNDS / 2


@pytest.mark.parametrize("text", ['{"b":1,"a":[2,{}]}', '{\n  "b" : 1,\n  "a": [ 2, { } ]\n}'])
@pytest.mark.parametrize("strict", [False, True])
def test_a_call_s_json_may_have_any_blanks(families, text, strict):
    tools = tools_of({"f": {"properties": {"a": {}, "b": {}}}}, strict=strict)
    call = f'<tool_call>\n{{"name": "f", "arguments": {text}}}\n</tool_call>'
    assert same(families["hermes"].said(call, tools=tools).calls[0][1], {"b": 1, "a": [2, {}]})


@pytest.mark.parametrize(
    ("schema", "text", "read"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer", "maximum": 5}, "7.5", 7.5),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, " 12", " 12"),
        ({"type": ["string", "integer"], "minimum": 20}, "12", "12"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"allOf": [{"type": "string"}, {"maxLength": 1}]}, "12", "12"),
        ({"$ref": "https://example.invalid/other"}, "12", 12),
        (
            {"anyOf": [{"type": "string", "pattern": "^(1+)+$"}, {"type": "null"}]},
            "1" * 99 + "2",
            "1" * 99 + "2",
        ),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_the_schema_decides_what_a_value_without_quotes_is(families, schema, text, read):
    family, tools = families["qwen3.5"], tools_of({"f": {"properties": {"a": schema}}})
    assert same(family.said(family.spell([("f", {"a": text})]), tools=tools).calls, [["f", {"a": read}]])


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("strict", [False, True])
def test_a_long_string_under_a_large_limit(families, name, strict):
    family, written = families[name], {"a": "line\n" * 1000}
    schema = {"properties": {"a": {"type": "string", "minLength": 1, "maxLength": 524_288}}}
    assert (
        arguments_read(family, family.reading(tools=tools_of({"f": schema}, strict=strict)), written)
        == written
    )


@pytest.mark.parametrize("name", ["qwen3.5", "glm"])
@pytest.mark.parametrize("schema", [{"type": "string"}, {}])
def test_an_element_may_hold_its_own_closing_tag(families, name, schema):
    text = (
        "<parameters>\n<parameter>\n</parameter>\n</parameter>\n</parameters></arg_value> </b>\n</parameter>"
    )
    family, written = families[name], {"a": text, "b": text}
    tools = tools_of({"f": {"additionalProperties": schema}})
    assert family.said(family.spell([("f", written)]), tools=tools).calls == [("f", written)]


def test_blanks_between_elements_belong_to_no_value(families):
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>x</arg_value>\n" for key in "ab")
    said = families["glm"].said(f"<tool_call>f{pairs}</tool_call>", tools=tools_of({"f": {}}))
    assert said.calls == [("f", {"a": "x", "b": "x"})]


def test_a_thousand_tools(families):
    family, schemas = families["glm"], {f"space.f{index}": {} for index in range(1024)}
    assert family.said(family.spell([("space.f100", {})]), tools=tools_of(schemas)).calls == [
        ("space.f100", {})
    ]


def test_objects_with_more_properties_than_flags(families):
    family, keys = families["hermes"], [f"k{index}" for index in range(100)]
    schema = {"properties": {key: {"type": "integer"} for key in keys}, "additionalProperties": False}

    def allowed(written, **more):
        return family.said(json.dumps(dict.fromkeys(written, 1)), answer={"json": schema | more}) is not None

    assert allowed(keys[::-1], required=keys[40:]) and not allowed(keys[:-1], required=keys[40:])
    mixed = [*keys[48:70], *keys[:48][::-1], *keys[70:]]
    assert allowed(mixed, required=keys) and not allowed(mixed[:-1], required=keys)
    assert not allowed(mixed[:30] + mixed[31:], required=keys)


def test_an_answer_s_keys_come_once_and_unlisted_ones_do_not_displace_required_ones(families):
    schema = {"properties": {"a": {"type": "integer"}, "b": {}}, "required": ["a"]}

    def allowed(text, **more):
        return families["hermes"].said(text, answer={"json": schema | more}) is not None

    assert allowed('{"b": 1, "a": 1, "c": 1}') and not allowed('{"c": 1, "a": 1}')
    assert allowed('{"c": 1, "a": 1}', additionalProperties=True)
    assert not allowed('{"a": 1, "a": 1}') and not allowed('{"a": 1, "\\u0061": ""}')


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "integer", "minimum": 2, "maximum": 1}, "No value fits"),
        ({"$ref": "#"}, "defined by itself"),
        ({"$ref": "https://example.invalid/other"}, "does not hold"),
        ({"type": "text"}, "type cannot be 'text'"),
        ({"type": "string", "format": "colour"}, "Unknown format: colour"),
        ({"allOf": [{"anyOf": [{}, {}]}] * 30}, "over 10,000 alternatives"),
    ],
)
def test_an_answer_s_schema_that_cannot_be_enforced_is_refused(families, schema, message):
    with pytest.raises(RequestError, match=message):
        families["hermes"].reading(answer={"json": schema})


@pytest.mark.parametrize(
    ("length", "link", "text"),
    [
        (1000, lambda next_: {"type": "object", "properties": {"a": next_}}, '{"a": {"a": {}}}'),
        (40, lambda next_: {"allOf": [next_, dict(next_)]}, "null"),
    ],
)
def test_a_long_chain_of_definitions(families, length, link, text):
    links = {f"d{index}": link({"$ref": f"#/$defs/d{index + 1}"}) for index in range(length)}
    schema = {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}
    assert families["hermes"].said(text, answer={"json": schema}).text == text
