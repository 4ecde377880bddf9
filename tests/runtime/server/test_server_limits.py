"""The server's key, its limits, clients that hang up, failures, and its start and end."""

import asyncio
import contextlib
import json
import signal
import socket
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest

from support.servers import KEY, Gate, serving, wait_for
from support.stand_in import expected, stand_in_model
from tank_runtime.cli import main
from tank_runtime.server.errors import ApiError
from tank_runtime.server.service import Service
from tank_runtime.server.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

LONG = {"prompt": [1], "n": 128, "max_tokens": 250, "ignore_eos": True}
SHORT = {"model": "toy", "prompt": [1], "max_tokens": 2}
PATH = "/v1/completions"


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def server(toy_bundle, gate):
    options = ["--max-batch", 1, "--max-queue", 129, "--max-body-bytes", 10_000]
    with serving(toy_bundle(), *options, env=gate.env) as server:
        yield server


def test_it_listens_on_loopback_only(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [tuple(s.laddr) for s in sockets if s.status == "LISTEN"] == [("127.0.0.1", server.port)]


@pytest.mark.parametrize("header", [None, "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"])
def test_the_key_guards_every_route_but_health(server, header):
    headers = {"Authorization": header} if header else {}
    assert server.ask("/health", headers=headers)[0] == 200
    gets = [
        (path, None) for path in ("/metrics", "/v1/models", "/v1/models/toy", "/docs", "/health/../metrics")
    ]
    for path, body in [*gets, (PATH, SHORT), ("/v1/chat/completions", {})]:
        status, text = server.ask(path, body, headers)
        assert (status, json.loads(text)["error"]["code"]) == (401, "invalid_api_key")


def test_unknown_routes_have_the_shape_of_other_errors(server):
    for path, wanted in [("/v1/images", 404), (PATH, 405)]:
        status, text = server.ask(path)
        assert status == wanted and path in json.loads(text)["error"]["message"]


@pytest.mark.parametrize(
    ("header", "start"),
    [({"Content-Length": "10001"}, b"{"), ({"Transfer-Encoding": "chunked"}, b"ffff\r\n" + bytes(10_001))],
    ids=["declared", "chunked"],
)
def test_a_large_body_is_refused_before_it_has_arrived(server, header, start):
    status, text = server.ask(PATH, start, {"Authorization": f"Bearer {KEY}"} | header)
    assert status == 413 and "10,000 bytes" in json.loads(text)["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_a_client_that_hangs_up(server, gate, stream):
    before, disconnected = server.metrics(), server.outcomes("disconnected")
    with gate.closed():
        with contextlib.closing(server.send(PATH, LONG | {"stream": stream})):
            wait_for(lambda: (now := server.metrics())["tank_queue_depth"] and now["tank_kv_pages_used"])
            with pytest.raises(openai.RateLimitError) as caught:
                server.client.completions.create(n=3, **SHORT)
            assert caught.value.response.headers["retry-after"] == "1"
        wait_for(lambda: server.outcomes("disconnected") > disconnected)
    server.wait_until_idle()
    assert (server.metrics() - before)["tank_generated_tokens_total"] < 10
    assert len(server.client.completions.create(n=128, **SHORT).choices) == 128


def test_tools_with_a_template_that_knows_none(server):
    ask = {"model": "toy", "messages": [{"role": "user", "content": "Hi"}]}
    tools = [{"type": "function", "function": {"name": "now", "strict": True}}]
    create = server.client.chat.completions.create
    reply = create(tools=tools, tool_choice="required", parallel_tool_calls=False, seed=0, **ask)
    function = reply.choices[0].message.tool_calls[0].function
    assert (function.name, json.loads(function.arguments)) == ("now", {})
    assert (
        reply.usage.prompt_tokens
        > create(tools=tools, tool_choice="none", max_tokens=1, **ask).usage.prompt_tokens
    )


@pytest.mark.parametrize(("how", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_sigterm_and_ctrl_c_finish_what_is_running(toy_bundle, gate, how, status):
    with serving(toy_bundle(), "--max-batch", 1, env=gate.env) as server:
        with gate.closed():
            connections = [server.send(PATH, LONG | {"n": 8, "stream": stream}) for stream in (False, True)]
            wait_for(lambda: server.metrics()["tank_queue_depth"] > 8)
            server.process.send_signal(how)
            sockets = psutil.Process(server.process.pid).net_connections
            wait_for(lambda: all(each.status != "LISTEN" for each in sockets()))
        whole, streamed = [connection.getresponse().read().decode() for connection in connections]
        assert json.loads(whole)["usage"]["completion_tokens"] == 8 * 250
        assert streamed.count('"finish_reason":"length"') == 8 and streamed.endswith("data: [DONE]\n\n")
        assert server.process.wait(60) == status


def test_nan_and_a_failed_step_end_only_their_own_requests(monkeypatch):
    model, session = stand_in_model()
    service, session.poison = Service(model, Settings(Path(), "toy")), 9

    async def ask(route="completion", prompt=(1,)):
        body = {"prompt": prompt, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
        try:
            return json.loads(
                b"".join([piece.data async for piece in service.reply(route, json.dumps(body).encode())])
            )
        except ApiError as error:
            return error.status

    async def story():
        bad, good = await asyncio.gather(ask(prompt=[9, 1]), ask(prompt=[8, 1]))
        assert (bad, good["choices"][0]["token_ids"]) == (500, expected([8, 1], 4))
        with monkeypatch.context() as patch:
            patch.setattr(session, "sample", lambda *_: 1 / 0)
            assert (await ask(), await ask("health")) == (500, 503)
        assert (await ask())["choices"][0]["token_ids"] == expected([1], 4)
        assert await ask("health") == {"status": "ok"}
        service.close()

    asyncio.run(asyncio.wait_for(story(), 60))


@pytest.mark.parametrize("rate", [1e9, 1e-9])
def test_chunks_are_sent_while_the_device_works_and_merge_when_there_are_too_many(monkeypatch, rate):
    monkeypatch.setattr("tank_runtime.server.driver._CHUNKS_PER_SECOND", rate)
    model, session = stand_in_model()
    service, sample, chunks = Service(model, Settings(Path(), "toy")), session.sample, []

    def slow_sample(*arguments):
        """Step N does not end before the client has all that may have been sent."""
        result, wanted = sample(*arguments), len(session.batches) - 1
        return lambda nap: (
            wait_for(lambda: len(chunks) >= (wanted if rate > 1 else min(wanted, 1))) or result(nap)
        )

    async def listen():
        body = {"prompt": [1], "max_tokens": 6, "ignore_eos": True, "return_token_ids": True, "stream": True}
        async for piece in service.reply("completion", json.dumps(body).encode()):
            assert piece.streamed
            line = piece.data.split(b"\n")[0]
            chunks.append(json.loads(line.removeprefix(b"data:"))["choices"][0]["token_ids"])

    monkeypatch.setattr(session, "sample", slow_sample)
    asyncio.run(asyncio.wait_for(listen(), 60))
    service.close()
    assert [token for chunk in chunks for token in chunk] == expected([1], 6)
    assert list(map(len, chunks)) == ([1] * 6 if rate > 1 else [1, 5])


@pytest.mark.parametrize(("seconds", "rows"), [(0.01, [2, 4, 8, 16, 20]), (0.04, [2, 4] + [8] * 5 + [4])])
def test_steps_grow_only_while_they_stay_short(monkeypatch, seconds, rows):
    model, session = stand_in_model()
    clock = SimpleNamespace(monotonic=lambda: seconds * sum(len(batch.rows) for batch in session.batches))
    monkeypatch.setattr("tank_runtime.server.driver.time", clock)
    monkeypatch.setattr("tank_runtime.server.driver._LEAST_PREFILL_BUDGET", 2)
    body = {"prompt": [1] * 50, "max_tokens": 1, "return_token_ids": True}
    with contextlib.closing(Service(model, Settings(Path(), "toy"))) as service:

        async def ask():
            return b"".join(
                [piece.data async for piece in service.reply("completion", json.dumps(body).encode())]
            )

        assert json.loads(asyncio.run(ask()))["choices"][0]["token_ids"] == expected([1] * 50, 1)
    assert [len(batch.rows) for batch in session.batches] == rows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--api-key", "a", "--api-key", ""], "--api-key"),
        (["--lora", "folder"], "NAME=PATH"),
        (["--lora", "a=x", "--lora", "a=y"], "two models are called 'a'"),
        (["--port", "65536"], "--port"),
        (["--cors-origin", "http://localhost/"], "--cors-origin takes"),
        (["--allowed-host", "http://llm.example"], "--allowed-host takes"),
        (["--generation-config", "off"], "auto, none or a file"),
        (["--ray-address", "auto"], "needs --replicas"),
        ([], "Cannot listen on 127.0.0.1"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_read(capsys, options, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "no-bundle", "--port", str(taken.getsockname()[1]), *options]) == 2
    assert message in capsys.readouterr().err
