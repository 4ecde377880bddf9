"""Requests that arrive at random, over HTTP: the wait for the first token, and the gaps between tokens.

    python -m benchmarks.serving.poisson BUNDLE [--random-weights] [--rate 25] [--seconds 12] [--json FILE]

The same arrivals and prompts go to a server that overlaps its steps and to one that does not. Each first gets
a round that is not timed, in which it records its commands. Two replies of each are then scored alone, as in
throughput.py. A chunk with several tokens counts as that many equal gaps.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np

import tank_runtime
from benchmarks.serving import throughput
from tank_runtime.bundle.sampling import SamplingDefaults
from tank_runtime.server.http import listening
from tank_runtime.server.http.access import Access
from tank_runtime.server.http.app import create_app
from tank_runtime.server.service import Service
from tank_runtime.server.settings import Settings

PROMPT_TOKENS, OUTPUT_TOKENS, PAGES = 1000, 200, 8000


def load(args: argparse.Namespace, pages: int) -> tank_runtime.Model:
    return tank_runtime.load(
        args.bundle, pages, prefix_cache=False, random_weights=0 if args.random_weights else None
    )


def serve(args: argparse.Namespace, overlaps: bool, ready: multiprocessing.Queue) -> None:
    model = load(args, PAGES)
    model._session.overlaps &= overlaps
    with contextlib.closing(
        Service(model, Settings(args.bundle, "model", sampling=SamplingDefaults()))
    ) as service:
        listening.serve(create_app(service, Access(), 1 << 20), listening.bind("127.0.0.1", 0), ready.put)


async def ask(port: int, delay: float, body: bytes) -> tuple[float, list[float], list[int]]:
    """Seconds to the first token, the gaps, and the tokens."""
    await asyncio.sleep(delay)
    last, waits, tokens = time.perf_counter(), [], []
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    writer.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
    if b" 200 " not in (status := await reader.readline()):
        raise RuntimeError(f"The server answered {status!r}.")
    while (line := await reader.readline()) and not line.startswith(b"data: [DONE]"):
        if line.startswith(b"data: "):
            new, now = json.loads(line[6:])["choices"][0]["token_ids"], time.perf_counter()
            waits += [(now - last) / len(new) if tokens else now - last for _ in new[: None if tokens else 1]]
            tokens, last = tokens + new, now
    writer.close()
    return waits[0], waits[1:], tokens


async def round_of(port: int, rate: float, prompts: list[list[int]]) -> list[tuple]:
    delays = np.random.default_rng(len(prompts)).exponential(1 / rate, len(prompts)).cumsum()
    settings = {"max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    bodies = [json.dumps({"prompt": prompt, "stream": True} | settings).encode() for prompt in prompts]
    return await asyncio.gather(*(ask(port, delay, body) for delay, body in zip(delays, bodies, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--rate", type=float, default=25, help="requests a second")
    parser.add_argument("--seconds", type=float, default=12)
    parser.add_argument("--json", type=Path)
    args, context, results = parser.parse_args(), multiprocessing.get_context("spawn"), {}
    judge, count = load(args, 2), max(2, int(args.rate * args.seconds))
    prompts = np.random.default_rng(0).integers(judge.vocab_size, size=(count, PROMPT_TOKENS)).tolist()
    for name, overlaps in (("overlapping", True), ("in turn", False)):
        server = context.Process(target=serve, args=(args, overlaps, ready := context.Queue()), daemon=True)
        server.start()
        port = int(ready.get(timeout=600).rpartition(":")[2])
        asyncio.run(round_of(port, args.rate, prompts[: count // 2]))
        firsts, gaps, replies = zip(*asyncio.run(round_of(port, args.rate, prompts)), strict=True)
        server.terminate()
        server.join()
        error = max(throughput.token_error(judge, prompts[i], replies[i]) for i in (0, count // 2))
        if {*map(len, replies)} != {OUTPUT_TOKENS} or not error <= throughput.TOLERANCE:
            sys.exit(
                f"The replies are wrong: a token error of {error:.2f}, and {min(map(len, replies))} tokens."
            )
        results[name] = {
            what: (1e3 * np.percentile(values, [50, 90, 99])).tolist()
            for what, values in (("first token", firsts), ("gap", np.concatenate(gaps)))
        }
        for what, (p50, p90, p99) in results[name].items():
            print(f"{name}, {what}: p50 {p50:.1f} ms, p90 {p90:.1f}, p99 {p99:.1f}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
