"""gpt-oss's channels, from a request to the grammar and back to a reply, with scripted tokens for a model."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import tank_export
from support.family_toys import write_family
from tank_export.building.opening import open_model
from tank_runtime import load_tokenizer
from tank_runtime.engine import Generation, Request
from tank_runtime.server import routes
from tank_runtime.server.replies.base import Job
from tank_runtime.server.requests.planning import Facts, Planner
from tank_runtime.server.routes.completions import Reply
from tank_runtime.text.detokenizer import Detokenizer
from tank_runtime.text.reply.channels import TEXTS

TEMPLATE = """{% for tool in tools or [] -%}
<|start|>developer<|message|>{{ tool.function.name }}<|end|>{% endfor %}
{%- for m in messages %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
{%- if m.tool_calls %}{% set f = m.tool_calls[0].function -%}
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
{{- f.arguments | tojson }}<|call|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}<|start|>assistant"""
THINK, ANSWER = "<|channel|>analysis<|message|>Hm, é.<|end|><|start|>assistant", "<|channel|>final<|message|>"
CALLS = [
    '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}<|call|>',
    ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>',
    '<|channel|>analysis to=functions.add<|constrain|>json<|message|>{"a": 1}<|call|>',
]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = {
    "tools": [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS, "strict": True}}]
}
JSON = {"response_format": {"type": "json_object"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("channels")
    write_family(folder, "gpt_oss")
    saved = transformers.AutoTokenizer.from_pretrained(folder)
    saved.add_tokens(list(TEXTS), special_tokens=True)
    saved.chat_template = TEMPLATE
    write_family(folder, "gpt_oss", vocab_size=len(saved))
    saved.save_pretrained(folder)
    tokenizer, eos = load_tokenizer(folder), open_model(folder).config.eos_token_ids
    planner = Planner(Facts(tokenizer, ["toy"], 4096, len(saved), eos))
    grammars = planner.prompter.grammars
    return SimpleNamespace(folder=folder, tokenizer=tokenizer, eos=eos, planner=planner, grammars=grammars)


def planned(model, messages=({"role": "user", "content": "Hi"},), **fields):
    return routes.plan(model.planner, "chat", json.dumps({"messages": messages, **fields}).encode())


def allowed(model, plan, text):
    matcher = model.grammars.compile(plan.reading.lark, (), plan.reading.budget).start()
    for token in model.tokenizer.encode(text):
        if not np.unpackbits(np.frombuffer(matcher.mask, np.uint8), bitorder="little")[token]:
            return False
        if token not in model.eos:
            matcher.accept(token)
    return True


def answered(model, text, **fields):
    """The choice that the official client makes of the reply."""
    plan = planned(model, **fields)
    assert not plan.reading.lark or allowed(model, plan, text)
    prompt = plan.prompts[0].tolist()
    request, detokenizer = (
        Request(prompt, stop=plan.body.stops),
        Detokenizer(model.tokenizer, prompt, plan.body.stops),
    )
    generation = Generation(request, prompt, 4096, model.eos, detokenizer)
    twin = Generation(request, prompt.copy(), 4096, model.eos, detokenizer.twin())
    reply, raw = Reply(Job(plan, [generation], model.tokenizer, [twin])), b""
    for token in model.tokenizer.encode(text):
        generation.tokens.append(token)
        generation.logprobs.append(-len(generation.logprobs))
        generation.detokenize(False)
        raw += reply.read()
    generation.detokenize(True)
    generation.finish_reason = "stop"
    raw += reply.read()
    if not plan.body.stream:
        return ChatCompletion.model_validate_json(raw).choices[0]
    state = ChatCompletionStreamState()
    for event in raw.split(b"\n\n")[:-2]:
        state.handle_chunk(ChatCompletionChunk.model_validate_json(event.removeprefix(b"data: ")))
    return state.current_completion_snapshot.choices[0]


@pytest.mark.parametrize("stream", [False, True])
def test_thoughts_answers_and_calls_reach_a_client_apart(model, stream):
    choice = answered(model, f"{THINK}{ANSWER}Two. Hm, no.<|return|>", stream=stream, stop=" Hm")
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm, é.", "Two.")
    assert choice.finish_reason == "stop" and not choice.message.tool_calls
    for call in CALLS:
        preamble = "<|channel|>commentary<|message|>Adding.<|end|><|start|>assistant"
        choice = answered(model, THINK + preamble + call, stream=stream, **TOOLS)
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm, é.", "Adding.")
        assert [(c.function.name, c.function.arguments) for c in choice.message.tool_calls] == [
            ("add", '{"a": 1}')
        ]
        assert choice.finish_reason == "tool_calls"
    assert answered(model, "No channel.", stream=stream).message.content == "No channel."


@pytest.mark.parametrize(
    ("fields", "ending", "accepted"),
    [
        (JSON, ANSWER + '{"b": 2}<|return|>', True),
        (JSON, ANSWER + "Two", False),
        (JSON | TOOLS, CALLS[0], True),
        (TOOLS, ANSWER + "Two<|return|>", True),
        (TOOLS, CALLS[0].replace("add", "sub"), False),
        (TOOLS, CALLS[0].replace("1", "true"), False),
        (TOOLS | {"tool_choice": "required"}, ANSWER, False),
        (TOOLS | {"tool_choice": "required"}, "<|return|>", False),
        (TOOLS | {"tool_choice": "none"}, CALLS[0], False),
    ],
)
def test_a_grammar_leaves_the_thoughts_free_and_holds_what_follows(model, fields, ending, accepted):
    assert allowed(model, planned(model, **fields), THINK + ending) == accepted


def test_logprobs_are_those_of_the_final_channel(model):
    text = f"{THINK}{ANSWER}final<|return|>"
    entries, count = answered(model, text, logprobs=True).logprobs.content, len(model.tokenizer.encode(text))
    assert "".join(entry.token for entry in entries) == "final"
    assert [-entry.logprob for entry in entries] == list(range(count - 1 - len(entries), count - 1))


def test_a_budget_ends_the_thought_and_allows_no_second(model):
    def thought(text):
        return THINK.replace("Hm, é.", text)

    plan, answer = planned(model, thinking_budget=3), f"{ANSWER}12345<|return|>"
    assert allowed(model, plan, thought("123") + answer) and allowed(model, plan, thought("1") + answer)
    assert not allowed(model, plan, thought("1234") + answer)
    assert not allowed(model, plan, thought("123") + thought("") + answer)


def test_earlier_thoughts_and_calls_go_back_in_their_channels(model):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "reasoning_content": "Hm, é.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    assert THINK + CALLS[1] in model.tokenizer.decode(planned(model, messages, **TOOLS).prompts[0])


def test_a_call_ends_a_reply_and_the_end_of_a_message_does_not(model, tmp_path):
    marks = model.tokenizer.channels
    for source in (model.folder, tank_export.convert(model.folder, tmp_path / "toy.gguf")):
        assert set(open_model(source).config.eos_token_ids) & set(marks) == {marks.call, marks.finish}


def test_any_tokens_are_sorted_and_arguments_follow_a_call(model):
    rng, prompt = random.Random(0), planned(model).prompts[0].tolist()
    pieces = [*TEXTS, "analysis", "final", " to=functions.f", "assistant", "é", "{"]
    for _ in range(300):
        detokenizer = Detokenizer(model.tokenizer, prompt)
        tokens = model.tokenizer.encode("".join(rng.choices(pieces, k=12)))
        text = "".join(map(detokenizer.push, tokens)) + detokenizer.flush()
        kinds = [kind for kind, _ in detokenizer.channels.asides if kind != "thought"]
        assert "<|" not in text and kinds[:1] != ["arguments"]
