"""Runs in each Python process of a test's server, so that the test decides what happens when.

While the file that TANK_TEST_GATE names exists, each engine gives one more token and then waits. A request
with the word "endless" keeps its worker for ever. Whatever would leave this machine is stopped, and noted.
"""

import os
import sys
import threading
import time
from pathlib import Path

GATE = Path(os.environ["TANK_TEST_GATE"])


def gate_engine():
    from tank_runtime.engine import Engine

    commit, tokens_at_closing = Engine.commit, {}

    def gated_commit(engine, step):
        while True:
            try:
                closing = GATE.read_text()
            except FileNotFoundError:
                break
            if engine.generated_tokens == tokens_at_closing.setdefault(closing, engine.generated_tokens):
                break
            time.sleep(0.01)
        return commit(engine, step)

    Engine.commit = gated_commit


def stall_worker(routes):
    def plan(planner, route, raw, plan=routes.plan):
        if b"endless" in raw:
            # This outlasts the quick queue's CPU time, and then waits in the slow queue without using any.
            start = time.thread_time()
            while time.thread_time() < start + 0.5:
                pass
            threading.Event().wait()
        return plan(planner, route, raw)

    routes.plan = plan


def on_new_thread(*_):
    """Importing tank at once would slow every process of Ray's, so this waits for one of tank's threads."""
    sys.setprofile(None)
    if threading.current_thread().name == "tank-engine":
        gate_engine()
    elif threading.current_thread().name == "tank-worker":
        stall_worker(sys.modules["tank_runtime.server.routes"])


def stay_on_loopback(event, arguments):
    host = None
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        with GATE.with_name("outside").open("a") as file:
            print(sys.argv[:1], event, host, file=file)
        raise OSError(f"{host} is not loopback")


threading.setprofile(on_new_thread)
sys.addaudithook(stay_on_loopback)
