"""A scripted model behind real HTTP in this process, and each protocol's official client for it."""

import contextlib
import dataclasses
import json
import threading
from types import SimpleNamespace

import anthropic
import openai
import pytest
import uvicorn
from openai.types.responses import Response

from support.scripted import HI, scripted_model
from support.servers import KEY, Server, wait_for
from support.syntaxes import SYNTAXES
from tank_runtime.server.http import listening
from tank_runtime.server.http.access import Access
from tank_runtime.server.http.app import create_app
from tank_runtime.server.service import Service
from tank_runtime.server.settings import Settings

OTHER_KEY = "another-key"
OPENS_THOUGHT = "{{ '' if enable_thinking is false else '<think>' }}"
#: It lists whole tools and writes calls as JSON. The model decides whether to think.
JSON_TEMPLATE = "{# <think> #}{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}" + SYNTAXES[
    "hermes"
].template(lists=False)


@contextlib.contextmanager
def scripted_server(
    folder,
    template=JSON_TEMPLATE,
    context=8192,
    keys=(KEY, OTHER_KEY),
    model_defaults=None,
    special=(),
    tower=None,
    **settings,
):
    model, session = scripted_model(folder, template, context, special, tower)
    if model_defaults:
        model.manifest = dataclasses.replace(model.manifest, sampling=model_defaults)
    service, requests = Service(model, Settings(folder, "toy", **settings)), []
    prepare = model.engine.prepare_choices

    def recording(request, seeds):
        requests.append(request)
        return prepare(dataclasses.replace(request, pictures=()), seeds)

    model.engine.prepare_choices = recording
    app = create_app(service, Access(keys), 1 << 20)
    running = uvicorn.Server(uvicorn.Config(app, log_level="critical", lifespan="off", ws="none"))

    def script(text):
        session.script = iter(model.tokenizer.encode(text))

    with listening.bind("127.0.0.1", 0) as listener, contextlib.closing(service):
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        try:
            wait_for(lambda: running.started)
            server = Server(f"http://127.0.0.1:{listener.getsockname()[1]}")
            client = anthropic.DefaultHttpxClient(trust_env=False)
            claude = anthropic.Anthropic(
                base_url=server.url, api_key=KEY, max_retries=0, timeout=60, http_client=client
            )
            with server.client, claude:
                yield SimpleNamespace(
                    server=server, openai=server.client, claude=claude, script=script, session=session,
                    model=model, requests=requests, service=service,
                    prompt=lambda: model.tokenizer.decode(requests[-1].prompt),
                )  # fmt: skip
        finally:
            running.should_exit = True
            thread.join()


def call(name, arguments):
    """Returns a call as `JSON_TEMPLATE` writes it."""
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def post(served, path, body, text="ok", key=KEY):
    """Returns the status and the body, which for a stream is the list of its events."""
    served.script(text)
    status, reply = served.server.ask(path, body, {"Authorization": f"Bearer {key}"})
    if not reply.startswith(("event:", "data:")):
        return status, json.loads(reply)
    return status, [json.loads(line[5:]) for line in reply.split("\n") if line.startswith("data: {")]


def chat(served, text, stream=False, **fields):
    served.script(text)
    completions, fields = served.openai.chat.completions, {"model": "toy", "messages": HI} | fields
    if not stream:
        return completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in completions.create(stream=True, stream_options={"include_usage": True}, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def respond(served, text, stream=False, **fields):
    served.script(text)
    fields = {"model": "toy", "input": "Hi"} | fields
    if not stream:
        return Response.model_validate(served.openai.responses.create(**fields).to_dict())
    with served.openai.responses.stream(**fields) as events:
        return list(events)[-1].response


def message(served, text, stream=False, **fields):
    served.script(text)
    fields = {"model": "toy", "messages": HI, "max_tokens": 10_000} | fields
    if not stream:
        return anthropic.types.Message.model_validate(served.claude.messages.create(**fields).to_dict())
    with served.claude.messages.stream(**fields) as events:
        return events.get_final_message()


def events_of(text):
    events = [dict(line.split(": ", 1) for line in each.splitlines()) for each in text.split("\n\n")[:-1]]
    assert all(each["event"] == json.loads(each["data"])["type"] for each in events)
    return [json.loads(each["data"]) for each in events]


both_ways = pytest.mark.parametrize("stream", [False, True])
