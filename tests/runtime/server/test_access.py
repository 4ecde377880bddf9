"""Who may call the server, whose prompts share the prefix cache, and what the log says."""

import contextlib
import http.client
import itertools
import json
import re
import subprocess
import sys

import pytest

from support.scripted import HI
from support.served import OTHER_KEY, post, scripted_server
from support.servers import KEY, serving

PAGE = "http://localhost:3000"
SHORT = json.dumps({"prompt": "a", "max_tokens": 1})
_PROMPTS = itertools.count()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("bundle")) as served:
        yield served


@pytest.fixture(scope="module")
def default_server(toy_bundle):
    with serving(toy_bundle(), key=None) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 200),
        ({"Host": "LocalHost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": ""}, 403),
        ({"Host": "localhost:8000", "Origin": PAGE}, 403),
        ({"Host": "other.example:8000", "Origin": "http://other.example:8000"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "127.0.0.1.other.example:8000"}, 403),
    ],
)
def test_the_default_server_refuses_foreign_origins_and_hosts(default_server, headers, status):
    assert default_server.ask("/v1/completions", SHORT, headers)[0] == status
    for path in ("/health", "/v1/models", "/metrics"):
        assert default_server.ask(path, None, headers)[0] == status
    if status == 403:
        assert (
            json.loads(default_server.ask("/v1/messages", SHORT, headers)[1])["error"]["type"]
            == "permission_error"
        )


def test_without_keys_clients_are_still_told_apart_by_the_keys_that_they_send(default_server):
    def cached(key):
        body = {"prompt": [7] * 40, "max_tokens": 1}
        reply = json.loads(default_server.ask("/v1/completions", body, {"x-api-key": key})[1])
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("a", "b", "", "a")] == [0, 0, 0, 32]


def shares(served, path, first, second):
    """Whether a prompt sent as `first` is then found as `second`. `key` stands for the API key."""
    text = f"{next(_PROMPTS)} {'x' * 50}"
    body = {
        "/v1/completions": {"prompt": text},
        "/v1/responses": {"input": text},
    }.get(path, {"messages": [{"role": "user", "content": text}]})
    for given in map(dict, (first, second)):
        key = given.pop("key", KEY)
        _, reply = post(served, path, body | given, key=key)
    usage = json.dumps(reply["usage"])
    return int(re.search(r'"(?:cached_tokens|cache_read_input_tokens)": (\d+)', usage)[1]) > 0


OWNERS = [
    {"key": OTHER_KEY},
    {"cache_salt": "a"},
    {"user": "a"},
    {"safety_identifier": "a"},
    {"metadata": {"user_id": "a"}},
]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_the_prefix_cache_is_keyed_by_credential_salt_and_end_user(served, path):
    for first, second in itertools.combinations([{}, *OWNERS], 2):
        assert not shares(served, path, first, second), (first, second)
    for owner in [{}, *OWNERS]:
        assert shares(served, path, owner, owner | {"prompt_cache_key": "b"}), owner


def test_a_shared_cache_heeds_only_the_salt(tmp_path):
    with scripted_server(tmp_path, share_prefix_cache=True) as served:
        assert [shares(served, "/v1/completions", {}, owner) for owner in OWNERS] == [
            True,
            False,
            True,
            True,
            True,
        ]


def test_embeddings_are_keyed_too(default_server):
    def hits(**owner):
        before = default_server.metrics()
        assert default_server.ask("/v1/embeddings", {"input": [9] * 40} | owner)[0] == 200
        return (default_server.metrics() - before)["tank_prefix_hit_tokens_total"]

    assert [hits(), hits(user="a"), hits(cache_salt="a"), hits(user="a")] == [0, 0, 0, 32]


def preflight(server, method, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request(method, "/v1/models", headers={"Origin": origin, **asked})
        response = connection.getresponse()
        return response.status, response.getheader("access-control-allow-origin")


def test_the_options_that_open_the_server_and_its_log(toy_bundle):
    options = [
        "--cors-origin",
        PAGE,
        "--allowed-host",
        "LLM.example",
        "--api-key",
        OTHER_KEY,
        "--log-requests",
    ]
    with serving(toy_bundle(), *options, stderr=subprocess.PIPE) as server:
        assert preflight(server, "OPTIONS", PAGE) == (200, PAGE)
        assert preflight(server, "GET", PAGE) == (401, PAGE)
        assert preflight(server, "OPTIONS", "http://localhost:1") == (403, None)
        for host, status in (("llm.example:443", 200), ("other.example", 403)):
            assert server.ask("/v1/models", None, {"Host": host, "x-api-key": OTHER_KEY})[0] == status

        reply = server.client.chat.completions.create(model="toy", messages=HI, max_tokens=3, user="private")
        server.ask("/v1/completions", {"prompt": "private", "temprature": 1})
        server.ask("/v1/completions", {"prompt": "private", "guided_regex": "private("})
        server.ask("/v1/chat/completions", {"messages": [{"role": "private", "content": "private"}]})
        server.ask("/chat/a%0Ab?private")
        server.process.terminate()
        log = server.process.stderr.read()
    assert not any(word in log for word in ("private", KEY, OTHER_KEY, "leaked"))
    lines = log.splitlines()
    assert len(lines) == 10
    (answered,) = (line for line in lines if reply._request_id in line)
    usage = reply.usage
    counts = f"prompt_tokens={usage.prompt_tokens} cached_tokens=0 new_tokens={usage.completion_tokens}"
    assert " 127.0.0.1 POST /v1/chat/completions 200 " in answered and answered.endswith(counts)
    for wanted in ("reason='temprature is not supported.", "param='guided_regex'", " GET /chat/a%0Ab 404 "):
        assert wanted in log


def test_the_start_up_line(toy_bundle):
    command = [
        sys.executable,
        "-m",
        "tank_runtime",
        "serve",
        str(toy_bundle()),
        "--port",
        "0",
        "--kv-pages",
        "101",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline()
        process.terminate()
    found = re.search(
        r"/v1 \(context 256 tokens; KV cache 1,600 tokens in (.+); memory (.+) with the weights\)", line
    )
    cache, memory = (float(size.split()[0]) * {"kB": 1e3, "MB": 1e6}[size[-2:]] for size in found.groups())
    assert memory - cache == pytest.approx((toy_bundle() / "params.irpa").stat().st_size, abs=1e5)
