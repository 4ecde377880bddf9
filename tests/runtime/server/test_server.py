"""What `tank serve` replies: a real process, the official client, and transformers as the reference."""

import dataclasses
import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import peft
import pydantic
import pytest
import torch
import transformers

from support.servers import serving
from tank_runtime.bundle.folder import file_sum, read_manifest, write_manifest

#: The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

BOS, EOS = 1, 2
PROMPT = [1, 40, 41, 300, 43]
MESSAGES = [{"role": "user", "content": "Hello world"}]
#: The toy's template, with tools in few enough tokens for its context.
TEMPLATE = """{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}\
{% for message in messages %}{{ message.role }}: {{ message.content }}\
{% for call in message.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}\
{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 5}, "days": {"enum": [1, 2, "</s>"]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Sky.", "parameters": SCHEMA, "strict": True},
    },
    {"type": "function", "function": {"name": "now", "description": "Time.", "strict": True}},
]


@pytest.fixture(scope="module")
def adapted(toy, tmp_path_factory):
    """A LoRA adapter's folder, and the toy with it in peft."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=16, target_modules=["q_proj", "up_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained(toy.folder), config).eval()
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder, model


@pytest.fixture(scope="module")
def server(toy_bundle, adapted, tmp_path_factory):
    bundle = shutil.copytree(toy_bundle(), tmp_path_factory.mktemp("served") / "bundle")
    (path := bundle / "chat_template.jinja").write_text(TEMPLATE)
    manifest = read_manifest(bundle)
    write_manifest(bundle, dataclasses.replace(manifest, files=manifest.files | {path.name: file_sum(path)}))
    with serving(bundle, "--kv-pages", 20, "--lora", f"tuned={adapted[0]}") as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer(toy):
    return transformers.PreTrainedTokenizerFast.from_pretrained(toy.folder)


def logits_after(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0]


def greedy(model, prompt, count, edit=lambda logits, tokens: logits, eos=None):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and tokens[len(prompt) :][-1:] != [eos]:
        tokens.append(int(edit(logits_after(model, tokens)[-1], tokens).argmax()))
    return tokens[len(prompt) :]


def complete(server, prompt=PROMPT, max_tokens=12, extra=None, **settings):
    settings = {"model": "toy", "temperature": 0} | settings
    extra = {"ignore_eos": True, "return_token_ids": True} | (extra or {})
    return server.client.completions.create(
        prompt=prompt, max_tokens=max_tokens, extra_body=extra, **settings
    )


def chat(server, messages=MESSAGES, **settings):
    return server.client.chat.completions.create(model="toy", messages=messages, **settings)


def test_models(server):
    assert [model.id for model in server.client.models.list()] == ["toy", "tuned"]
    assert server.client.models.retrieve("tuned").parent == "toy"
    for call in (lambda: server.client.models.retrieve("other"), lambda: complete(server, model="other")):
        with pytest.raises(openai.NotFoundError) as caught:
            call()
        assert caught.value.code == "model_not_found"


def test_a_completion(server, toy, tokenizer):
    prompt = tokenizer.encode("Hello world")
    tokens = greedy(toy.model, prompt, 16, eos=EOS)
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    reply = server.client.completions.create(model="toy", prompt="Hello world", temperature=0, suffix=None)
    assert (reply.object, reply.model, reply.choices[0].text) == ("text_completion", "toy", text)
    assert reply.choices[0].finish_reason == ("stop" if tokens[-1] == EOS else "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(tokens))
    assert complete(server, "Hello world", len(tokens), echo=True).choices[0].text == "Hello world" + text


def test_chat_with_one_bos_max_completion_tokens_and_streamed_usage(server, toy, tokenizer):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert prompt.count(BOS) == 1
    tokens = greedy(toy.model, prompt, 7)
    assert EOS not in tokens
    settings = {"temperature": 0, "max_completion_tokens": 7}
    whole = chat(server, **settings)
    assert whole.choices[0].message.content == tokenizer.decode(tokens, skip_special_tokens=True)
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (len(prompt), len(prompt) + 7)

    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **settings)
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert chunks[0].choices[0].delta.role == "assistant" and not any(chunk.usage for chunk in chunks)
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == whole.choices[0].message.content
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert all(chunk.choices for chunk in chat(server, stream=True, **settings))


def test_special_token_text_in_a_message_stays_text(server):
    def tokens(content):
        return chat(server, [{"role": "user", "content": content}], max_tokens=1).usage.prompt_tokens

    assert tokens("</s>") == tokens("</z>") == tokens([{"type": "text", "text": t} for t in ("</", "s>")])


def test_an_emoji_split_over_tokens_is_streamed_once(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "emoji", "schema": {"const": "🦙"}}}
    chunks = list(chat(server, response_format=wanted, stream=True, logprobs=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == '"🦙"'
    pieces = [bytes(entry.bytes) for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert len(pieces) == 6 and b"".join(pieces) == '"🦙"'.encode()


def test_greedy_output_alone_in_a_batch_after_preemption_and_from_the_prefix_cache(server, toy):
    prompts = [list(range(start, start + 40)) for start in (10, 60, 110, 160)]
    wanted = [greedy(toy.model, prompt, 60) for prompt in prompts]
    for cached in (0, 32):
        reply = complete(server, prompts[0], 60)
        assert (reply.choices[0].token_ids, reply.usage.prompt_tokens_details.cached_tokens) == (
            wanted[0],
            cached,
        )
    before = server.metrics()
    assert [choice.token_ids for choice in complete(server, prompts, 60).choices] == wanted
    change = server.metrics() - before
    assert change["tank_preemptions_total"] > 0 and change["tank_prefix_hit_tokens_total"] == 32
    assert (change["tank_prompt_tokens_total"], change["tank_generated_tokens_total"]) == (160, 240)
    assert change["tank_time_to_first_token_seconds_count"] == 1
    assert server.metrics()["tank_tokens_per_second"] > 0


def test_model_picks_the_adapter(server, toy, adapted):
    wanted = {"toy": greedy(toy.model, PROMPT * 4, 30), "tuned": greedy(adapted[1], PROMPT * 4, 30)}
    assert wanted["toy"] != wanted["tuned"]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda name: complete(server, PROMPT * 4, 30, model=name), [*wanted] * 3))
    assert [(reply.model, reply.choices[0].token_ids) for reply in replies] == [*wanted.items()] * 3


def test_n_seed_and_stop(server):
    def draw(**settings):
        return [tuple(choice.token_ids) for choice in complete(server, temperature=1, **settings).choices]

    three = draw(n=3, seed=5)
    assert draw(n=3, seed=5) == three and draw(seed=5) == three[:1]
    assert len({*three, *draw(n=3, seed=6), *draw(n=2)}) == 8
    streamed = [(), (), ()]
    for chunk in complete(server, temperature=1, n=3, seed=5, stream=True):
        streamed[chunk.choices[0].index] += tuple(chunk.choices[0].token_ids)
    assert streamed == three
    assert (
        complete(server, n=3).usage.model_dump().items() >= {"prompt_tokens": 5, "total_tokens": 41}.items()
    )

    text = complete(server, max_tokens=40).choices[0].text
    cut = complete(server, max_tokens=40, stop=text[12:16]).choices[0]
    assert (cut.text, cut.finish_reason) == (text[: text.index(text[12:16])], "stop")
    assert (
        "".join(c.choices[0].text for c in complete(server, max_tokens=40, stop=[text[12:16]], stream=True))
        == cut.text
    )


@pytest.mark.parametrize(
    ("presence", "frequency", "repetition", "bias"),
    [
        (-2, 0, 1, {}),
        (0, -0.4, 1, {}),
        (0, 0, 0.5, {}),
        (0, 0, 1, {50: 5}),
        (0.5, 0.7, 1.3, {40: 9, 50: 8, 7: -100}),
    ],
)
def test_penalties_and_biases(server, toy, presence, frequency, repetition, bias):
    def edit(logits, tokens):
        logits = transformers.RepetitionPenaltyLogitsProcessor(float(repetition))(
            torch.tensor([tokens]), logits[None]
        )[0]
        for token, count in Counter(tokens[len(PROMPT) :]).items():
            logits[token] -= presence + count * frequency
        for token, amount in bias.items():
            logits[token] += amount
        return logits

    wanted = greedy(toy.model, PROMPT, 40, edit)
    assert wanted != complete(server, max_tokens=40).choices[0].token_ids
    settings = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": bias}
    reply = complete(server, max_tokens=40, extra={"repetition_penalty": repetition}, **settings)
    assert reply.choices[0].token_ids == wanted


@pytest.mark.parametrize(("top", "bias"), [(0, {}), (0, {50: 6}), (3, {}), (3, {50: 6})])
def test_logprobs_are_the_model_s_own(server, toy, tokenizer, top, bias):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    settings = {"max_tokens": 8, "temperature": 0.8, "seed": 1, "logit_bias": bias}
    old = complete(server, prompt, logprobs=top, **settings).choices[0]
    wanted = logits_after(toy.model, prompt + old.token_ids)[len(prompt) - 1 : -1].log_softmax(-1)
    chosen = pytest.approx(wanted[range(8), old.token_ids].tolist(), abs=1e-3)
    assert old.logprobs.token_logprobs == chosen
    new = chat(server, logprobs=True, top_logprobs=top, extra_body={"ignore_eos": True}, **settings).choices[
        0
    ]
    assert [entry.logprob for entry in new.logprobs.content] == chosen
    for entry, ranked, row in zip(new.logprobs.content, old.logprobs.top_logprobs, wanted, strict=True):
        values, ids = row.topk(top)
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx(values.tolist(), abs=1e-3)
        assert [other.token for other in entry.top_logprobs] == [tokenizer.decode([id_]) for id_ in ids]
        assert list(ranked.values())[:top] == pytest.approx(values.tolist(), abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("length", "new"), [(256, 0), (1, 0), (40, 1)])
def test_an_echoed_prompt_is_scored(server, toy, tokenizer, stream, length, new):
    prompt = [3 + 7 * n % 317 for n in range(length)]
    # Those who score drop the last entry, so an EOS needs one too.
    settings = {"echo": True, "logprobs": 20, "stream": stream, "logit_bias": {EOS: 100}}
    reply = complete(server, prompt, new, {"ignore_eos": False}, **settings)
    choices = [each.choices[0] for each in (reply if stream else [reply])]
    assert "".join(each.text for each in choices) == tokenizer.decode(prompt)
    assert [token for each in choices for token in each.token_ids] == [EOS] * new
    own, top = (
        [v for c in choices for v in getattr(c.logprobs, name)] for name in ("token_logprobs", "top_logprobs")
    )
    tokens = prompt + [EOS] * new
    wanted = logits_after(toy.model, tokens)[:-1].log_softmax(-1)
    offsets = [at for choice in choices for at in choice.logprobs.text_offset]
    for token, at in zip(prompt, offsets, strict=False):
        assert tokenizer.decode(prompt).startswith(tokenizer.decode([token]).strip("\ufffd"), at)
    assert (own[0], top[0], choices[-1].finish_reason) == (None, None, "stop" if new else "length")
    assert own[1:] == pytest.approx(wanted[range(len(wanted)), tokens[1:]].tolist(), abs=1e-3)
    assert [max(each.values()) for each in top[1:]] == pytest.approx(wanted.amax(-1).tolist(), abs=1e-3)


def test_prompt_logprobs(server, toy, tokenizer):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    wanted, extra = logits_after(toy.model, prompt).log_softmax(-1), {"prompt_logprobs": 2}
    for reply in (
        complete(server, prompt, 1, extra).choices[0],
        chat(server, n=2, max_tokens=0, extra_body=extra),
    ):
        first, *rest = reply.prompt_logprobs
        assert first is None
        for entries, token, row in zip(rest, prompt[1:], wanted[:-1], strict=True):
            ranks = {token: None} | {id_: rank for rank, id_ in enumerate(row.topk(2).indices.tolist(), 1)}
            assert {int(id_): entry["rank"] for id_, entry in entries.items()} == ranks
            assert [each["logprob"] for each in entries.values()] == pytest.approx(
                row[list(ranks)].tolist(), abs=1e-3
            )


def test_vllm_s_fields(server, toy):
    def tokens(max_tokens=12, temperature=0, **extra):
        return (
            complete(server, max_tokens=max_tokens, temperature=temperature, extra=extra).choices[0].token_ids
        )

    wanted = greedy(toy.model, PROMPT, 12)
    assert (
        tokens(temperature=2, min_p=1)
        == tokens(temperature=2, top_p=0)
        == wanted
        != tokens(temperature=2, seed=0)
    )
    assert tokens(stop_token_ids=[wanted[3]]) == wanted[: wanted.index(wanted[3]) + 1]
    assert tokens(min_tokens=3, ignore_eos=False, logit_bias={EOS: 100})[3:] == [EOS]
    assert len(tokens(-1)) == 256 - len(PROMPT)
    for name, given in (
        ("regex", "no|ye[s]"),
        ("choice", ["no", "yes"]),
        ("grammar", 'root ::= "no" | "yes"'),
    ):
        for extra in ({f"guided_{name}": given}, {"structured_outputs": {name: given}}):
            assert {
                each.message.content for each in chat(server, n=12, seed=0, extra_body=extra).choices
            } == {"no", "yes"}


ENDS = {
    "frequency_penalty": [-2, 2],
    "presence_penalty": [-2, 2],
    "temperature": [0, 2],
    "top_p": [0, 1e-300, 1],
    "n": [1, 128],
    "seed": [-(2**63), 2**63 - 1],
    "logit_bias": [{}, {"0": -100, "319": 100}],
    "stop": ["", [], ["", "a", "b", "c"]],
    "max_tokens": [0, 1],
    "user": [""],
    "stream": [False],
}
COMPLETION_ENDS = {"best_of": [0, 1], "logprobs": [0, 5], "suffix": [""], "prompt": [None, "", [""], [[0]]]}
CHAT_ENDS = {
    "max_completion_tokens": [1],
    "metadata": [{}, {"k" * 64: "v" * 512}],
    "modalities": [["text"]],
    "parallel_tool_calls": [False],
    "prediction": [{"type": "content", "content": "a"}],
    "prompt_cache_key": ["a"],
    "prompt_cache_options": [{"mode": "explicit", "ttl": "30m"}],
    "prompt_cache_retention": ["24h"],
    "reasoning_effort": ["none", "minimal", "max"],
    "response_format": [{"type": "text"}, {"type": "json_schema", "json_schema": {"name": "a"}}],
    "safety_identifier": ["a"],
    "service_tier": ["auto", "priority"],
    "store": [False, True],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "top_logprobs": [0, 20],
    "verbosity": ["medium"],
}


@pytest.mark.parametrize(
    ("path", "body", "ends"),
    [
        ("completions", {"prompt": "a"}, COMPLETION_ENDS),
        ("chat/completions", {"messages": MESSAGES, "logprobs": True}, CHAT_ENDS),
    ],
)
def test_the_ends_of_each_range_of_openai_s_are_accepted(server, path, body, ends):
    for name, values in (ENDS | ends).items():
        for value in [*values, None]:
            status, text = server.ask(f"/v1/{path}", body | {"max_tokens": 2} | {name: value})
            assert status == 200, (name, value, text)


def test_json_schema(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA, "strict": True}}
    reply = chat(server, response_format=wanted, n=12, seed=0)
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        assert choice.finish_reason == "stop"
    assert len({choice.message.content for choice in reply.choices}) > 6
    assert (
        chat(server, response_format={"type": "json_object"}, max_tokens=2).choices[0].message.content[0]
        == "{"
    )

    class Inner(pydantic.BaseModel):
        sure: bool

    class Answer(pydantic.BaseModel):
        inner: Inner

    parsed = server.client.chat.completions.parse(model="toy", messages=MESSAGES, response_format=Answer)
    assert isinstance(parsed.choices[0].message.parsed.inner, Inner)


def test_tool_calls(server):
    settings = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
    choices = chat(server, n=8, **settings).choices
    for choice in choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        schema = {"weather": SCHEMA, "now": {"const": {}}}[call.function.name]
        jsonschema.validate(json.loads(call.function.arguments), schema)
    assert len({choice.message.tool_calls[0].function.name for choice in choices}) == 2

    named = settings | {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    message = chat(server, **named).choices[0].message
    deltas = [
        call
        for chunk in chat(server, stream=True, **named)
        for call in chunk.choices[0].delta.tool_calls or ()
    ]
    assert deltas[0].id and deltas[0].function.name == message.tool_calls[0].function.name == "weather"
    assert "".join(delta.function.arguments for delta in deltas) == message.tool_calls[0].function.arguments

    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sun"}
    after = chat(server, [*MESSAGES, message, result], tools=TOOLS, max_tokens=8, seed=0).choices[0]
    assert after.message.content and not after.message.tool_calls


BAD_SCHEMA = {
    "type": "json_schema",
    "json_schema": {"name": "x", "schema": {"type": "array", "uniqueItems": True}},
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"audio": {"voice": "alloy"}}, "audio is not supported"),
        ({"temprature": 1}, "temprature is not supported"),
        ({"modalities": ["text", "audio"]}, "audio.*modalities"),
        ({"verbosity": "low"}, "verbosity"),
        ({"web_search_options": {}}, "web_search_options is not supported"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "cannot both"),
        ({"structured_outputs": {}}, "exactly one"),
        ({"structured_outputs": {"regex": "("}}, "cannot be enforced"),
        ({"prompt_logprobs": 0, "stream": True}, "prompt_logprobs"),
        ({"min_p": 2}, "min_p"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"n": 0}, "`n`"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"logit_bias": {"320": 1}}, "logit_bias holds 320"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"3": 101}}, "logit_bias"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"stop": ["a" * 1001]}, "stop"),
        ({"stream_options": {"include_usage": True}}, "needs stream"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": [{"role": "root", "content": "a"}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "a" * 300}]}, "The prompt has 3.. tokens"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, "1,000,000 characters"),
        ({"chat_template_kwargs": {"bos_token": "a"}}, "cannot set bos_token"),
        ({"response_format": BAD_SCHEMA, "stream": True}, "uniqueItems"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": TOOLS * 2}, "same name"),
    ],
)
def test_a_bad_chat_request_is_refused(server, change, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        chat(server, extra_body=change)
    assert caught.value.body.keys() == {"message", "type", "param", "code"}
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[1]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
        b'{"prompt": ' + b"[" * 50_000,
        {},
        {"prompt": []},
        {"prompt": [[]]},
        {"prompt": [320]},
        {"prompt": [2**70]},
        {"prompt": [1, "a"]},
        {"prompt": ["a", 1]},
        {"prompt": ["a"] * 65, "n": 2},
        {"prompt": "a", "suffix": "b"},
        {"prompt": "a", "best_of": 2},
        {"prompt": [1] * 257, "max_tokens": 0},
    ],
    ids=lambda body: str(body)[:40],
)
def test_a_bad_completion_request_is_refused(server, body):
    status, text = server.ask("/v1/completions", body)
    assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")


def test_other_requests_change_nothing_for_a_plain_one(server, toy):
    others = [{"logit_bias": {"9": 100}}, {"logprobs": 2}, {"frequency_penalty": 2}, {"top_p": 7}]
    others.append({"response_format": {"type": "json_object"}})

    def work(n):
        if n % 2:
            return server.ask("/v1/completions", {"prompt": "a", "max_tokens": 40} | others[n // 2 % 5])[0]
        return complete(server, max_tokens=50).choices[0].token_ids

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(work, range(20)))
    assert results[::2] == [greedy(toy.model, PROMPT, 50)] * 10
    assert results[1::2] == [200, 200, 200, 400, 200] * 2
    assert server.metrics()["tank_kv_pages_used"] == 0
