"""What the server's benchmarks share: `tank serve` on a loopback port, and a light client for it."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families


@contextlib.contextmanager
def serving(bundle: Path, *options: object, program: tuple[object, ...] = ("tank_runtime",)) -> Iterator[int]:
    """Gives the port. `program` is a module that takes the place of `tank`, and its first arguments."""
    command = [sys.executable, "-m", *program, "serve", bundle, "--port", 0, "--json"]
    # Replies are checked against Python's, where the model's own penalties do not apply.
    command += ["--generation-config", "none", *options]
    environment = {name: value for name, value in os.environ.items() if name != "TANK_API_KEY"}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, env=environment) as process:
        try:
            line = process.stdout.readline() or sys.exit("The server did not start.")
            yield int(json.loads(line)["url"].rpartition(":")[2])
        finally:
            process.terminate()


def connect(port: int) -> contextlib.closing[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300))


def send(connection: http.client.HTTPConnection, body: dict[str, Any]) -> None:
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})


def objects(response: http.client.HTTPResponse) -> list[dict[str, Any]]:
    """The whole reply as one object, or a stream's chunks. Raises if it failed or broke off."""
    data = response.read()
    if response.status != 200:
        raise RuntimeError(f"HTTP {response.status}: {data.decode()}")
    if not data.startswith(b"data:"):
        return [json.loads(data)]
    *events, last, _ = data.split(b"\n\n")
    chunks = [json.loads(event.removeprefix(b"data:")) for event in events]
    if last != b"data: [DONE]" or "error" in chunks[-1]:
        raise RuntimeError(f"A stream broke off: {data[-300:]!r}")
    return chunks


def token_ids(chunks: list[dict[str, Any]], index: int = 0) -> list[int]:
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    return [token for choice in choices for token in choice["token_ids"]]


def metrics(port: int) -> dict[str, float]:
    """By name, followed by any label's value."""
    with connect(port) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    samples = [sample for family in families for sample in family.samples]
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}
