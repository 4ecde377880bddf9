"""A model in stages on a Ray cluster of several nodes, and the link between two stages."""

import contextlib
import importlib.util
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import tank_runtime
from support.adapters import write_adapter
from support.ray_nodes import cluster
from support.servers import Gate, serving, wait_for
from tank_runtime.errors import StageLostError
from tank_runtime.server.errors import as_api_error

pytestmark = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs the ray extra")
PROMPTS = [[1, 5, 9], list(range(3, 60)), [7] * 20]
WORK = {"max_tokens": 40, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


def stage_of(owner):
    for each in psutil.Process(owner.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if each.cmdline()[:1] and each.cmdline()[0].startswith("ray::StageActor"):
                return each
    return None


def test_a_stage_and_then_its_node_are_killed_under_load(toy, toy_bundle, tmp_path):
    adapter = write_adapter(toy.model, tmp_path / "a", r=4, lora_alpha=32, target_modules=["v_proj"]).folder
    model, names = tank_runtime.load(toy_bundle(), adapters={"a": adapter}), [None, "a", None]
    wanted = [each.token_ids for each in model.generate(PROMPTS, 40, ignore_eos=True, adapter=names)]
    gate = Gate(tmp_path)

    def ask(prompt, name):
        status, text = server.ask("/v1/completions", WORK | {"prompt": prompt, "model": name or "toy"})
        assert status == 200, text
        return json.loads(text)["choices"][0]["token_ids"]

    with cluster(3, gate.env) as (address, owner, env), ThreadPoolExecutor(3) as pool:
        options = ["--stages", 2, "--ray-address", address, "--lora", f"a={adapter}", "--kv-pages", 40]
        with serving(toy_bundle(), *options, env=env) as server:
            assert list(pool.map(ask, PROMPTS, names)) == wanted
            for with_its_node in (False, True):
                stage, before = stage_of(owner), server.metrics()["tank_generated_tokens_total"]
                assert {each.laddr.ip for each in stage.net_connections() if each.status == "LISTEN"} <= {
                    "127.0.0.1", "::ffff:127.0.0.1",
                }  # fmt: skip
                with gate.closed():
                    replies = pool.map(ask, PROMPTS, names)
                    wait_for(lambda before=before: server.metrics()["tank_generated_tokens_total"] > before)
                    for victim in [stage.parent(), stage] if with_its_node else [stage]:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            victim.kill()
                    wait_for(lambda: server.ask("/health")[0] == 503)
                assert list(replies) == wanted
                assert server.ask("/health")[0] == 200 and stage_of(owner).pid != stage.pid
        wait_for(lambda: stage_of(owner) is None)
    assert not gate.outside.exists(), gate.outside.read_text()


def test_a_stage_that_does_not_come_back_gives_a_503(monkeypatch):
    from tank_runtime.server.cluster import link, stages

    monkeypatch.setattr(stages, "RESTART_SECONDS", 0.1)
    monkeypatch.setattr(stages.ray.util, "get_current_placement_group", lambda: None)
    monkeypatch.setattr(stages.RemoteStage, "_new_actor", lambda _: None)
    monkeypatch.setattr(stages.RemoteStage, "_restart", lambda _: threading.Event().wait())

    def connect(_):
        listener = link.Listener("127.0.0.1", (made := link.Link()).key)
        ThreadPoolExecutor(1).submit(listener.serve, lambda *_: 1 / 0)
        made.connect(listener.address, listener.key)
        return made

    monkeypatch.setattr(stages.RemoteStage, "_connect", connect)
    (stage := stages.RemoteStage(0, None, None)).load(None, "a")
    for _ in range(2):
        with pytest.raises(StageLostError) as caught:
            stage._call([], {})
        assert not caught.value.is_back and not stage.is_up
    assert (as_api_error(caught.value).status, as_api_error(caught.value).code) == (503, "stage_lost")


def test_a_stages_port_answers_only_its_own_engine():
    from tank_runtime.server.cluster import link

    own, stranger, heard = link.Link(), link.Link(), []
    listener = link.Listener("127.0.0.1", own.key)
    threading.Thread(target=listener.serve, args=(lambda *m: heard.append(m) or m[1],), daemon=True).start()
    with pytest.raises(ConnectionError):
        stranger.connect(listener.address, listener.key)
    own.connect(listener.address, listener.key)
    rows = np.arange(12, dtype=np.int32).reshape(3, 4)[:, :2]
    np.testing.assert_array_equal(own.call([4], {"rows": rows})["rows"], rows)
    assert [integers for integers, _ in heard] == [[4]]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--stages", 3], "at most 2 stages"),
        (["--stages", 2, "--devices", "cpu,cpu"], "Ray chooses the devices"),
        (["--stages", 2, "--layer-split", "1,1,1"], "one number for each of the 2 --stages"),
    ],
)
def test_bad_options_are_named_before_ray_starts(toy_bundle, tank, monkeypatch, options, said):
    monkeypatch.setattr(
        "tank_runtime.server.cluster.connection.connect", lambda *_: pytest.fail("Ray started")
    )
    assert said in tank("serve", toy_bundle(), "--port", 0, *options, status=2)
