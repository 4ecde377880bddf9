"""How long a one-token request waits while another client does something costly.

    python -m benchmarks.serving.fairness BUNDLE

For each kind of load, a bystander asks for one token again and again until the load has its replies or
--seconds have passed. Then the load hangs up. The target is 1.5 s for the slowest answer. The bystander's
token must be the one that it gets alone, and the server must be alive at the end.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import socket
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import served
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.model import language_model

Json = dict[str, Any]
#: Its next token must be no near tie, which could go either way in a batch.
BYSTANDER = {"prompt": "Once upon a", "max_tokens": 1, "temperature": 0}
TARGET_SECONDS = 1.5


def loads(context: int, vocab_size: int) -> Iterator[tuple[str, list[Json | None]]]:
    """Each kind's requests. None is a connection that sends nothing."""
    random, long = np.random.default_rng(0), min(context - 8, 8000)
    many = {"prompt": "The", "n": 128, "max_tokens": min(long, 1000), "ignore_eos": True}

    def schema(wanted: Json) -> Json:
        form = {"type": "json_schema", "json_schema": {"schema": wanted}}
        return {"prompt": "Once", "max_tokens": 32, "response_format": form}

    def wide(count: int) -> Json:
        return {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(count)}}

    links = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(1000)}
    functions = [{"name": f"f{n}", "parameters": wide(10)} for n in range(128)]
    tools = [{"type": "function", "function": function} for function in functions]
    yield "a chain of 1,000 $defs", [schema({"$ref": "#/$defs/d0", "$defs": links | {"d1000": {}}})]
    yield "8 schemas of 8,000 properties", [schema(wide(8000))] * 8
    yield "8 schemas of 5,000 properties", [schema(wide(5000))] * 8
    yield "8 costly patterns", [schema({"type": "string", "pattern": "^(a{1000}){1000}$"})] * 8
    yield "n=128 with slow masks", [schema({"type": "string", "pattern": "^(.*a.{30}){20}$"}) | {"n": 128}]
    yield "8 lists of 128 tools", [{"messages": [{"role": "user", "content": "Hi"}], "tools": tools}] * 8
    yield "8 prompts of 4 MB", [{"prompt": "ab " * 1_350_000}] * 8
    yield "8 lists of 2 million ids", [{"prompt": [1] * 2_000_000}] * 8
    yield "8 chats of 100,000 messages", [{"messages": [{"role": "user", "content": ""}] * 100_000}] * 8
    yield f"a prompt of {long:,} tokens", [{"prompt": random.integers(vocab_size, size=long).tolist()}]
    yield "128 long prompts", [{"prompt": random.integers(vocab_size, size=(128, long // 4)).tolist()}]
    yield "n=128 with 20 logprobs", [many | {"logprobs": 20, "max_tokens": 32}]
    yield "the same, streamed", [many | {"logprobs": 20, "stream": True}]
    yield "n=128 with near-miss stops", [many | {"stop": [" " * 999 + chr(200 + n) for n in range(32)]}]
    yield "n=128 with 1,024 biases", [many | {"logit_bias": dict.fromkeys(range(min(1024, vocab_size)), 1)}]
    yield "500 idle connections", [None] * 500


def ask(port: int) -> tuple[str, float]:
    with served.connect(port) as connection:
        start = time.perf_counter()
        served.send(connection, BYSTANDER)
        (reply,) = served.objects(connection.getresponse())
        return reply["choices"][0]["text"], time.perf_counter() - start


def burden(client: socket.socket, path: str, body: bytes) -> str:
    """Sends a request and reads all its reply. Gives the status."""
    head = f"POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    status = b""
    with contextlib.suppress(OSError):
        client.sendall(head.encode() + body)
        while data := client.recv(1 << 20):
            status = status or data[9:12]
    return status.decode() or "hung up"


def measure(port: int, bodies: list[Json | None], seconds: float, wanted: str) -> tuple[list[float], str]:
    requests = [
        (
            "/v1/chat/completions" if "messages" in body else "/v1/completions",
            json.dumps(body, separators=",:"),
        )
        for body in bodies
        if body
    ]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in bodies]
        sent = [
            pool.submit(burden, c, path, text.encode())
            for c, (path, text) in zip(clients, requests, strict=False)
        ]
        start, waits = time.perf_counter(), []
        try:
            while not waits or (time.perf_counter() - start < seconds and not all(s.done() for s in sent)):
                time.sleep(0.1)
                text, wait = ask(port)
                waits.append(wait)
                if text != wanted:
                    sys.exit(f"The bystander got {text!r}, and {wanted!r} alone.")
        finally:
            for client in clients:
                with contextlib.suppress(OSError):
                    client.shutdown(socket.SHUT_RDWR)
    statuses = ", ".join(f"{count} x {status}" for status, count in Counter(s.result() for s in sent).items())
    return waits, f"{time.perf_counter() - start:4.1f} s  {statuses}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--seconds", type=float, default=15, help="for each kind")
    parser.add_argument("--only", default="", metavar="TEXT", help="the kinds whose name has this")
    args = parser.parse_args()

    config, slowest = language_model(args.bundle, read_manifest(args.bundle)), 0.0
    with served.serving(args.bundle) as port:
        wanted, _ = ask(port)
        print(f"{'alone':32} median {statistics.median(ask(port)[1] for _ in range(9)):5.2f} s")
        for name, bodies in loads(config.max_seq_len, config.vocab_size):
            if args.only in name:
                waits, outcome = measure(port, bodies, args.seconds, wanted)
                slowest = max(slowest, *waits)
                figures = f"median {statistics.median(waits):5.2f} s  slowest {max(waits):5.2f} s"
                print(f"{name:32} {figures}  load {outcome}", flush=True)
                ask(port)
    print(f"The slowest answer took {slowest:.2f} s. The target is {TARGET_SECONDS} s.")


if __name__ == "__main__":
    main()
