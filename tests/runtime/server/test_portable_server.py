"""The server as it runs on macOS and Windows: with no fork, and with a thread that enforces the limits."""

import asyncio
import contextlib
import json

import psutil
import pytest

from support import servers
from support.servers import Gate, serving, wait_for
from tank_runtime import load_tokenizer
from tank_runtime.server.requests.planning import Facts
from tank_runtime.server.workers import spawning
from tank_runtime.server.workers.process import Task
from tank_runtime.server.workers.remote import RemoteWorker, WorkerLost

PATH = "/v1/completions"


def with_schema(schema):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"prompt": [1], "max_tokens": 8, "response_format": wanted}


def workers_of(process):
    found = []
    for each in psutil.Process(process).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [each] if "spawn_main" in " ".join(each.cmdline()) else []
    return found


def test_a_schema_is_enforced_without_posix_and_no_worker_outlives_the_server(toy_bundle):
    program = [servers.__file__.replace("servers.py", "without_posix.py")]
    with serving(toy_bundle(), program=program) as server:
        for number in (12, 34):
            status, text = server.ask(PATH, with_schema({"const": number}))
            assert status == 200 and json.loads(text)["choices"][0]["text"] == str(number)
        # One has served both requests, and one is spare.
        wait_for(lambda: len(workers_of(server.process.pid)) == 2)
        workers = workers_of(server.process.pid)
        server.process.kill()
    wait_for(lambda: all(not each.is_running() or each.status() == "zombie" for each in workers))


@pytest.mark.parametrize("end", ["time", "memory", "kill", "hang up"])
def test_a_spawned_worker_is_ended_and_the_cause_is_known(toy, tmp_path, monkeypatch, end):
    for name, value in Gate(tmp_path).env.items():
        monkeypatch.setenv(name, value)
    if end == "memory":
        monkeypatch.setattr(spawning, "MEMORY_BYTES", 1 << 20)
    starter = spawning.Spawner(Facts(load_tokenizer(toy.folder), ["toy"], 256, 320, (2,)))
    body = json.dumps(with_schema({"const": "endless"})).encode() + b" " * (8 << 20)
    task = Task("completion", body, 0.1 if end == "time" else 60, {})

    async def story():
        with contextlib.closing(RemoteWorker(*starter._spawn())) as worker:
            (process,) = workers_of(None)
            asking = asyncio.ensure_future(worker.ask(task))
            if end == "kill":
                process.kill()
                with pytest.raises(WorkerLost):
                    await asking
            elif end == "hang up":
                assert not (await asyncio.wait([asking], timeout=0.3))[0]
                asking.cancel()
                await asyncio.wait([asking])
            else:
                assert await asking is None
        wait_for(lambda: not process.is_running())

    asyncio.run(asyncio.wait_for(story(), 120))
