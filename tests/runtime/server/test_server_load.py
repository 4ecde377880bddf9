"""Requests and connections that are costly, broken off or left open: the server lives, and serves others."""

import asyncio
import contextlib
import json
import resource
import select
import signal
import socket
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from support.servers import KEY, Gate, serving, wait_for
from tank_runtime import load_tokenizer
from tank_runtime.server import routes
from tank_runtime.server.errors import ApiError
from tank_runtime.server.http import body_limits, connections
from tank_runtime.server.requests.planning import Facts, Planner
from tank_runtime.server.workers import pool as workers
from tank_runtime.server.workers.limiter import Limiter

PATH = "/v1/completions"
SHORT = {"prompt": [1], "max_tokens": 1}
LARGE = {"prompt": [1], "n": 128, "max_tokens": 100, "ignore_eos": True, "logprobs": 20}


def with_schema(schema, **more):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"prompt": [1], "max_tokens": 8, "response_format": wanted} | more


def chain(length, link):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def wide(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(count)}}


#: Its 28,900 alternatives make llguidance give up in the middle of a reply.
_PAIRS = " | ".join(f'"x{a}" "y{b}"' for a in range(170) for b in range(170))
LATE = f"start: /[a-z]/ /[0-9]/ /[a-z]/ pair\npair: {_PAIRS}"


def head(body):
    data = json.dumps(body).encode()
    lines = f"POST {PATH} HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(data)}\r\n\r\n"
    return lines.encode() + data


def connect(server, data=b""):
    (client := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", server.port))
    with contextlib.suppress(ConnectionError):
        client.sendall(data)
    return client


def working(server):
    (parent,) = psutil.Process(server.process.pid).children()
    return parent.children()


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def server(toy_bundle, gate):
    with serving(toy_bundle(), "--max-batch", 8, env=gate.env) as server:
        assert server.ask(PATH, with_schema({"const": 1}))[0] == 200
        yield server


def test_a_long_chain_of_definitions_is_followed(server):
    schema = chain(1000, lambda next_: {"type": "object", "properties": {"a": next_}, "required": ["a"]})
    status, text = server.ask(PATH, with_schema(schema))
    assert status == 200 and json.loads(text)["choices"][0]["text"].startswith('{"a": {')


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (with_schema(wide(8000)), "may have 5,000 properties"),
        (with_schema(chain(1000, lambda next_: {"anyOf": [next_, next_]})), "schema"),
        (with_schema({"type": "array", "items": {"const": 1}, "minItems": 10**7}), "cannot be enforced"),
        (with_schema({"$ref": "#"}), "defined by itself"),
        # Which of the two limits this grammar meets first depends on the CPU.
        ({"prompt": [1], "n": 4, "max_tokens": 50, "guided_grammar": LATE}, "max is 25000|more than 1 s"),
        ({"prompt": "ab " * 1_300_000}, "3,900,000 characters"),
        ({"prompt": [1] * 1_000_000}, "1,000,000 tokens"),
        ({"messages": [{"role": "user", "content": ""}] * 20_000}, "maximum context length"),
    ],
    ids=["wide", "anyOf", "minItems", "circular", "late", "text", "ids", "messages"],
)
def test_too_much_is_refused(server, body, message):
    status, text = server.ask("/v1/chat/completions" if "messages" in body else PATH, body)
    assert status == 400 and any(cause in text for cause in message.split("|"))
    assert server.ask(PATH, SHORT)[0] == 200


def test_slow_schemas_hold_up_nobody_and_end_with_their_clients(server):
    wait_for(lambda: not working(server))
    before = server.outcomes("disconnected")
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(connect(server, head(with_schema({"const": "endless"}))))
        wait_for(lambda: working(server))
        assert [server.ask(PATH, body)[0] for body in (SHORT, with_schema({"const": 1}))] == [200, 200]
    wait_for(lambda: server.outcomes("disconnected") == before + 4)
    wait_for(lambda: not working(server))


@pytest.mark.parametrize(
    ("how", "status", "words"),
    [(signal.SIGKILL, 503, "worker_lost"), (signal.SIGPROF, 400, "The schema cannot be enforced")],
)
def test_a_worker_that_hangs_or_dies_affects_only_its_request(server, gate, how, status, words):
    wait_for(lambda: not working(server))
    before = server.metrics()
    with gate.closed():
        connection = server.send(PATH, with_schema({"type": "string", "minLength": 5000}))
        wait_for(lambda: (server.metrics() - before)["tank_generated_tokens_total"])
        (worker,) = working(server)
        worker.suspend()
    assert server.ask(PATH, SHORT | {"max_tokens": 50})[0] == 200
    worker.send_signal(how)
    with contextlib.suppress(psutil.NoSuchProcess):
        worker.resume()
    with contextlib.closing(connection):
        response = connection.getresponse()
        assert response.status == status and words in response.read().decode()
    server.wait_until_idle()


def test_a_worker_that_is_killed_while_it_prepares_is_not_the_client_s_fault(server):
    wait_for(lambda: not working(server))
    with contextlib.closing(server.send(PATH, with_schema({"const": "endless"}))) as connection:
        while not select.select([connection.sock], [], [], 0.02)[0]:
            for worker in working(server):
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
        assert connection.getresponse().status == 503


def test_the_workers_parent_is_replaced(server):
    (parent,) = psutil.Process(server.process.pid).children()
    parent.kill()
    wait_for(lambda: parent.status() == psutil.STATUS_ZOMBIE)
    assert server.ask(PATH, with_schema({"const": 1}))[0] == 200


def test_a_request_that_outlasts_its_cpu_time_is_refused(toy, monkeypatch):
    monkeypatch.setattr(workers, "_QUICK_SECONDS", 0.001)
    monkeypatch.setattr(workers, "_SLOW_SECONDS", 0.01)

    async def plan():
        async with pool.plan("completion", json.dumps(with_schema(wide(5000))).encode()):
            pass

    pool = workers.Workers(Facts(load_tokenizer(toy.folder), ["toy"], 256, 320, (2,)), 1)
    with contextlib.closing(pool), pytest.raises(ApiError, match=r"more than 0\.01 s") as caught:
        asyncio.run(plan())
    assert (caught.value.status, caught.value.code) == (400, "too_complex")


@pytest.mark.parametrize("split", [False, True])
def test_a_worker_gives_the_plan_that_a_thread_would(toy, split):
    (tokenizer := load_tokenizer(toy.folder)).backend.encode_special_tokens = split
    facts = Facts(tokenizer, ["toy"], 256, 320, (2,))
    bodies = [{"prompt": "a</s>b"}, {"messages": [{"role": "user", "content": "a</s>b"}]}]
    requests = [
        ("chat" if "messages" in body else "completion", json.dumps(body).encode()) for body in bodies
    ]

    async def plans():
        for request in requests:
            async with pool.plan(*request) as planned:
                assert planned == (routes.plan(Planner(facts), *request), None)

    with contextlib.closing(pool := workers.Workers(facts, 1)):
        asyncio.run(plans())


def test_a_worker_is_used_again_unless_it_was_left_in_the_middle_of_a_move(toy, monkeypatch):
    monkeypatch.setattr(workers.Starter, "idle_seconds", 60)
    tokenizer, forks = load_tokenizer(toy.folder), []
    pool = workers.Workers(Facts(tokenizer, ["toy"], 256, 320, (2,)), 1)
    monkeypatch.setattr(pool, "_start", lambda fork=pool._start: forks.append(1) or fork())

    async def story():
        for number, wait, count in [(12, True, 1), (34, False, 1), (56, True, 2)]:
            async with pool.plan("completion", json.dumps(with_schema({"const": number})).encode()) as (
                _,
                grammar,
            ):
                first, second = (tokenizer.encode(digit)[0] for digit in str(number))
                (matcher := grammar.start()).accept(first)
                if wait:
                    matcher.wait(60)
                    assert int.from_bytes(matcher.mask, "little") == 1 << second
            assert len(forks) == count

    with contextlib.closing(pool):
        asyncio.run(story())


def test_a_text_that_cannot_fit_is_not_tokenized_to_its_end(toy, monkeypatch):
    (tokenizer := load_tokenizer(toy.folder)).backend.add_tokens(["x" * 1000])
    lengths, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text))
    planner = Planner(Facts(tokenizer, ["toy"], 256, 321, (2,)))
    with pytest.raises(ApiError, match="maximum context length is 256"):
        routes.plan(planner, "completion", json.dumps({"prompt": "ab " * 80_000}).encode())
    assert sum(lengths) < 10_000
    assert (
        len(routes.plan(planner, "completion", json.dumps({"prompt": "x" * 200_000}).encode()).prompts[0])
        == 200
    )


def test_small_work_goes_first_and_a_task_that_left_takes_no_turn():
    limiter, order = Limiter(1), []

    async def work(size):
        async with limiter.turn(size):
            order.append(size)

    async def story():
        async with limiter.turn():
            tasks = [asyncio.create_task(work(size)) for size in (10**7, 2, 10**6, 1)]
            await asyncio.sleep(0)
            tasks[1].cancel()
        await asyncio.wait(tasks)

    asyncio.run(asyncio.wait_for(story(), 60))
    assert order == [1, 10**6, 10**7]


def test_bodies_in_memory_are_limited_but_a_small_one_is_always_taken(monkeypatch):
    monkeypatch.setattr(body_limits, "_HELD_BODIES", 1)
    bodies = body_limits.BodyLimits(10**6)

    async def size_read(size, then=None):
        async def stream():
            yield bytes(size)

        try:
            async with bodies.read(SimpleNamespace(headers={}, stream=stream)) as body:
                return await then if then else len(body)
        except ApiError as error:
            return error.code

    assert asyncio.run(size_read(10**6, size_read(10**5))) == "queue_full"
    assert asyncio.run(size_read(10**6, size_read(100))) == 100
    assert asyncio.run(size_read(10**6)) == 10**6


def test_a_large_reply_that_is_not_read_yet_holds_up_nobody(server):
    with contextlib.closing(server.send(PATH, LARGE | {"max_tokens": 20})) as connection:
        response = connection.getresponse()
        assert server.ask(PATH, SHORT)[0] == 200
        choices = json.loads(response.read())["choices"]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [20] * 128


@pytest.mark.parametrize(
    "data",
    [b"GET /health HTTP/1.1\r\nA: " + b"a" * 10**6, head(LARGE) + head(SHORT) * 40],
    ids=["head", "pipe"],
)
def test_endless_headers_and_pipelines_are_cut_off(server, data):
    with connect(server, data) as client, contextlib.suppress(ConnectionResetError):
        assert not client.makefile("rb").read().startswith(b"HTTP/1.1 200")
    server.wait_until_idle()


def test_a_few_pipelined_requests_are_answered(server):
    with connect(server, head(SHORT) * 2 + b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n") as client:
        assert client.makefile("rb").read().count(b"HTTP/1.1 200") == 3


@pytest.mark.parametrize(
    ("unread", "running", "seconds"),
    [([0] * 99, False, 76), ([5] * 99, True, 62), (range(99, 0, -1), True, None), ([0] * 99, True, None)],
    ids=["no request", "not reading", "reading slowly", "waiting for the model"],
)
def test_how_long_a_client_is_waited_for(monkeypatch, unread, running, seconds):
    connection, dropped, sizes, now = object.__new__(connections.Connection), [], iter(unread), 0
    monkeypatch.setattr(connections, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(connections.HttpToolsProtocol, "connection_made", lambda *_: None)
    connection.connection_made(None)
    connection.transport = SimpleNamespace(
        get_write_buffer_size=lambda: next(sizes), abort=lambda: dropped.append(now)
    )
    connection._cycles = [SimpleNamespace(response_complete=not running, more_body=False)]
    for now in range(1, 100):  # noqa: B007
        connection.check(1)
    assert next(iter(dropped), None) == seconds


def test_few_descriptors_idle_clients_and_sigterm_with_clients_that_stall(toy_bundle):
    def few():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    with (
        serving(toy_bundle(), preexec_fn=few, stderr=subprocess.PIPE) as server,
        contextlib.ExitStack() as stack,
    ):
        for data in [b"", b"GET /he", head(SHORT)[:-3], b"\0"] * 40:
            stack.enter_context(connect(server, data))
        assert [server.ask(PATH, body)[0] for body in (SHORT, with_schema({"const": 1}))] == [200, 200]
        children = psutil.Process(server.process.pid).children()
        for stream in (False, True):
            stack.enter_context(connect(server, head(LARGE | {"max_tokens": 20, "stream": stream})))
        stack.enter_context(connect(server, head(SHORT)[:-3]))
        wait_for(lambda: server.metrics()["tank_generated_tokens_total"] > 2 * 128 * 20)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(45) == 0
        log = server.process.stderr.read()
    assert "connections are in use" in log and len(log.splitlines()) <= 3, log
    assert not any(child.is_running() for child in children)
