"""Times a step's rows on their way to another process and back: by tank's link, and by Ray's own means.

    python -m benchmarks.serving.hops

It starts a Ray cluster on loopback. The rows are those of a 70B model: one, 64 and 2,048 of 16 KB. Each way
must return what it was given.
"""

from __future__ import annotations

import functools
import sys
import threading

import numpy as np

from benchmarks.common.steps import repeated
from tank_runtime.server.cluster import connection
from tank_runtime.server.cluster.link import Link, Listener

WORDS, REPEATS = 4096, {1: 300, 64: 50, 2048: 5}


class Echo:
    def listen(self, key: bytes) -> tuple[str, bytes]:
        listener = Listener("127.0.0.1", key)
        threading.Thread(target=listener.serve, args=(lambda _, arrays: arrays,), daemon=True).start()
        return listener.address, listener.key

    def echo(self, rows: np.ndarray) -> np.ndarray:
        return rows


def main() -> None:
    connection.connect(None, 2)
    import ray
    from ray.dag import InputNode

    actor, compiled_actor, link = ray.remote(Echo).remote(), ray.remote(Echo).remote(), Link()
    link.connect(*ray.get(actor.listen.remote(link.key)))
    with InputNode() as given:
        graph = compiled_actor.echo.bind(given).experimental_compile(_submit_timeout=60)
    ways = {
        "ZeroMQ with CURVE": lambda rows: link.call([], {"rows": rows})["rows"],
        "a call of an actor": lambda rows: ray.get(actor.echo.remote(rows)),
        "a compiled graph": lambda rows: ray.get(graph.execute(rows), timeout=60).copy(),
    }
    for count, repeats in REPEATS.items():
        rows = np.random.default_rng(0).integers(2**31, size=(count, WORDS), dtype=np.int32)
        for name, way in ways.items():
            if not np.array_equal(way(rows), rows):
                sys.exit(f"{name} changed the rows.")
            print(f"{count:,} rows, {name}: {repeated(functools.partial(way, rows), repeats)}", flush=True)


if __name__ == "__main__":
    main()
