"""Two replicas on a local Ray cluster."""

import contextlib
import dataclasses
import importlib.util
import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

import tank_runtime
from support.servers import KEY, Gate, serving, wait_for
from tank_runtime.bundle.folder import read_manifest, write_manifest
from tank_runtime.cli import main
from tank_runtime.errors import BundleError
from tank_runtime.server.cluster import connection as ray_cluster
from tank_runtime.server.cluster import replicas
from tank_runtime.server.settings import Settings

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs the ray extra"),
    pytest.mark.filterwarnings("ignore:deprecated"),
]

WORK = {
    "prompt": [1, 5, 9],
    "max_tokens": 200,
    "temperature": 0,
    "ignore_eos": True,
    "return_token_ids": True,
}


def received(server):
    """By process id, how many sequences each replica has been given."""
    weights, counts = {"tank_queue_depth": 1, "tank_prompt_tokens_total": 1 / len(WORK["prompt"])}, Counter()
    for sample in server.samples():
        counts[int(sample.labels["replica"].split("/")[1])] += sample.value * weights.get(sample.name, 0)
    return counts


def check_that_ray_asks_for_its_token(cluster):
    import grpc
    from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc

    (control,) = (each for each in cluster if each.name() == "gcs_server")
    (port,) = {each.laddr.port for each in control.net_connections() if each.status == "LISTEN"}
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        ask = gcs_service_pb2_grpc.NodeInfoGcsServiceStub(channel).GetClusterId
        with pytest.raises(grpc.RpcError) as caught:
            ask(gcs_service_pb2.GetClusterIdRequest(), timeout=60)
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def check_that_clients_are_kept_apart(server):
    def cached(key, **more):
        body = {"prompt": [7] * 40, "max_tokens": 1} | more
        reply = json.loads(server.ask("/v1/completions", body, {"x-api-key": key})[1])
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    # Two replicas can miss twice, and no more.
    assert [cached(KEY) for _ in range(8)].count(0) <= 2
    assert [cached("other"), cached(KEY, user="a"), cached(KEY, cache_salt="a")] == [0, 0, 0]
    first = server.client.responses.create(model="toy", input="a", max_output_tokens=1)
    for _ in range(4):
        server.client.responses.create(
            model="toy", input="b", max_output_tokens=1, previous_response_id=first.id
        )
    assert server.ask(f"/v1/responses/{first.id}", None, {"x-api-key": "other"})[0] == 404


def test_a_replica_is_killed_under_load(toy_bundle, tmp_path):
    (wanted,) = tank_runtime.load(toy_bundle()).generate([WORK["prompt"]], 200, ignore_eos=True)
    gate, options = Gate(tmp_path), ["--replicas", 2, "--max-batch", 1, "--api-key", "other"]
    with (
        (tmp_path / "log").open("w") as log,
        serving(toy_bundle(), *options, env=gate.env, stderr=log) as server,
    ):
        cluster = psutil.Process(server.process.pid).children(recursive=True)
        listening = {s.laddr.ip for each in cluster for s in each.net_connections() if s.status == "LISTEN"}
        assert {ip.removeprefix("::ffff:") for ip in listening} <= {"127.0.0.1", "::1"}
        check_that_ray_asks_for_its_token(cluster)

        with ThreadPoolExecutor(32) as pool, gate.closed():
            doomed = server.client.completions.create(model="toy", prompt="", stream=True, extra_body=WORK)
            (victim, _), (_, idle) = received(server).most_common()
            assert idle == 0
            # Nothing ends while the gate is closed, so the router soon finds the victim the less busy one.
            replies = []
            while received(server)[victim] < 1 + 2 * 2:
                body = WORK | {"n": 2, "stream": received(server)[victim] == 1}
                replies.append(pool.submit(server.ask, "/v1/completions", body))
                wait_for(lambda: received(server).total() >= 1 + 2 * len(replies))
            next(each for each in cluster if each.pid == victim).kill()
        for reply in replies:
            status, text = reply.result()
            assert status == 200, text
            parts = [json.loads(line.removeprefix("data:")) for line in text.split("\n\n") if "{" in line]
            choices = [choice for part in parts for choice in part["choices"] if choice["index"] == 1]
            assert [token for choice in choices for token in choice["token_ids"]] == wanted.token_ids
        with pytest.raises(openai.APIError, match="replica that ran this request was lost"):
            list(doomed)
        with pytest.raises(openai.NotFoundError):
            server.client.completions.create(model="other", prompt="a")

        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "abc"}}}
        reply = server.client.completions.create(
            model="toy", prompt="a", extra_body={"response_format": form}
        )
        assert reply.choices[0].text == '"abc"'
        with server.client.responses.stream(model="toy", input="a", max_output_tokens=3) as events:
            assert list(events)[-1].response.usage.output_tokens
        status, text = server.ask(
            "/v1/messages", {"messages": [{"role": "user", "content": "a"}], "top_p": 2}
        )
        assert (status, json.loads(text)["type"]) == (400, "error")
        assert server.client.embeddings.create(model="toy", input="a").usage.prompt_tokens == 2
        assert json.loads(server.ask("/tokenize", {"prompt": "a"})[1])["count"] == 2
        assert server.ask("/tokenizer_info")[0] == 200

        wait_for(lambda: len(received(server)) == 2, seconds=120)
        check_that_clients_are_kept_apart(server)
        before = server.metrics()
        with gate.closed():
            with contextlib.closing(server.send("/v1/completions", WORK | {"n": 128})):
                wait_for(lambda: server.metrics()["tank_kv_pages_used"])
            wait_for(lambda: server.outcomes("disconnected"))
        server.wait_until_idle()
        assert (server.metrics() - before)["tank_generated_tokens_total"] < 10
    assert server.process.returncode == 0
    assert not psutil.wait_procs(cluster, 30)[1]
    assert not gate.outside.exists(), gate.outside.read_text()
    assert "leaked" not in (tmp_path / "log").read_text()


def test_a_replica_does_not_start_on_a_bundle_that_has_changed(toy_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(ray_cluster, "keep_replica_on_loopback", lambda: None)
    settings = Settings(shutil.copytree(toy_bundle(), tmp_path / "bundle"), "toy")
    first = replicas.identity(settings)
    replicas.Replica(settings, first)
    write_manifest(
        settings.bundle, dataclasses.replace(read_manifest(settings.bundle), parameter_checksums={"a": "b"})
    )
    with pytest.raises(BundleError, match="changed after the server started"):
        replicas.Replica(settings, first)


def test_a_bad_adapter_is_named_before_ray_starts(toy_bundle, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ray_cluster, "connect", lambda *_: pytest.fail("Ray was started"))
    options = ["--port", "0", "--replicas", "2", "--lora", f"a={tmp_path / 'absent'}"]
    assert main(["serve", str(toy_bundle()), *options]) == 2
    assert "absent" in capsys.readouterr().err
