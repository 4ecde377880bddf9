"""Mixed load on a server, with clients that hang up: no failed request, no leaked page, flat memory.

    python -m benchmarks.serving.soak BUNDLE [--minutes 10]

The bundle needs a chat template and a context of 256 tokens; a toy will do. The KV cache is small, so that
sequences are preempted and prefixes evicted. With an f32 bundle, greedy replies must equal those of the idle
server. Memory is flat if the server's resident size in the last quarter is within 2% of the second's.
"""

from __future__ import annotations

import argparse
import http.client
import json
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.common import served
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.model import language_model

POOL_TOKENS, GROWTH = 320, 0.02
COUNTED = {"ignore_eos": True, "return_token_ids": True}
KINDS = ("greedy", "sampled", "chat", "schema", "tool", "bad", "hang-up", "early hang-up")


class Load:
    def __init__(self, port: int, vocab_size: int, exact: bool) -> None:
        self.port, self.vocab_size, self.exact = port, vocab_size, exact
        rng = random.Random(0)
        stems = [self.tokens(rng, 70) for _ in range(3)]
        prompts = [rng.choice(stems) + self.tokens(rng, rng.randint(0, 30)) for _ in range(12)]
        self.greedy = [COUNTED | {"prompt": prompt, "max_tokens": 60, "temperature": 0} for prompt in prompts]
        with served.connect(port) as connection:
            self.wanted = [served.token_ids(ask(connection, body)) for body in self.greedy]

    def tokens(self, rng: random.Random, count: int) -> list[int]:
        return rng.choices(range(self.vocab_size), k=count)

    def client(self, seed: int, end: float, pause: float) -> Counter[str]:
        rng, counts = random.Random(seed), Counter()
        with served.connect(self.port) as connection:
            while time.monotonic() < end:
                kind = rng.choice(KINDS)
                try:
                    if not self.one(connection, kind, rng):
                        raise RuntimeError("The reply is wrong.")
                except Exception as error:
                    print(f"{kind}: {error!r}", file=sys.stderr)
                    connection.close()
                    kind = "failed"
                counts[kind] += 1
                time.sleep(rng.uniform(0, 2 * pause))
        return counts

    def one(self, connection: http.client.HTTPConnection, kind: str, rng: random.Random) -> bool:
        """Sends a request of this kind, and says whether the reply is right."""
        count, stream = rng.randint(1, 60), {"stream": rng.random() < 0.5}
        plain = COUNTED | stream | {"prompt": self.tokens(rng, rng.randint(1, 100)), "max_tokens": count}
        chat = stream | {"messages": [{"role": "user", "content": f"Hi {rng.randrange(1000)}"}]}
        if kind == "greedy":
            index = rng.randrange(len(self.greedy))
            tokens = served.token_ids(ask(connection, self.greedy[index] | stream))
            return tokens == self.wanted[index] if self.exact else len(tokens) == len(self.wanted[index])
        if kind == "sampled":
            steering = [
                {},
                {"frequency_penalty": 1},
                {"logit_bias": {"5": 3}},
                {"logprobs": 2},
                {"top_p": 0.8},
            ]
            chunks = ask(connection, plain | {"n": 3} | rng.choice(steering))
            return all(len(served.token_ids(chunks, index)) == count for index in range(3))
        if kind == "chat":
            chunks = ask(connection, chat | {"max_tokens": count, "stop": ["e ", "th"]})
            return chunks[-1]["choices"][0]["finish_reason"] in ("stop", "length")
        if kind == "schema":
            low = rng.randrange(10**6)
            schema = {"type": "integer", "minimum": low, "maximum": low + 99}
            chunks = ask(
                connection,
                chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
            )
            return (
                low <= json.loads("".join(part.get("content", "") for part in messages(chunks))) <= low + 99
            )
        if kind == "tool":
            tool = {"type": "function", "function": {"name": f"f{count}"}}
            chunks = ask(connection, chat | {"tools": [tool], "tool_choice": tool})
            calls = [call["function"] for part in messages(chunks) for call in part.get("tool_calls", ())]
            return (calls[0]["name"], "".join(call["arguments"] for call in calls)) == (f"f{count}", "{}")
        if kind == "bad":
            served.send(connection, plain | rng.choice([{"top_p": 2}, {"prompt": [-1]}, {"max_tokens": -2}]))
            response = connection.getresponse()
            return "error" in json.loads(response.read()) and response.status == 400
        served.send(
            connection, plain | {"n": 4, "max_tokens": 150, "stream": kind == "hang-up" or stream["stream"]}
        )
        if kind == "hang-up":
            right = connection.getresponse().read(5) == b"data:"
        else:
            time.sleep(rng.uniform(0, 0.01))
            right = True
        connection.close()
        return right


def ask(connection: http.client.HTTPConnection, body: dict[str, Any]) -> list[dict[str, Any]]:
    served.send(connection, body)
    return served.objects(connection.getresponse())


def messages(chunks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [choice.get("message") or choice["delta"] for chunk in chunks for choice in chunk["choices"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=6)
    parser.add_argument("--pause", type=float, default=0.5, help="a client's mean seconds between requests")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()

    manifest = read_manifest(args.bundle)
    config = language_model(args.bundle, manifest)
    dtypes = {manifest.options["dtype"], *(pool.dtype for pool in config.pools)}
    exact = dtypes == {"f32"} and manifest.options["quant"] in ("keep", "none")
    pages = 1 + config.pages_for(POOL_TOKENS)
    with served.serving(args.bundle, "--kv-pages", pages, "--threads", args.threads) as port:
        load, resident = Load(port, config.vocab_size, exact), []
        end = time.monotonic() + 60 * args.minutes
        with ThreadPoolExecutor(args.clients) as pool:
            clients = [pool.submit(load.client, seed, end, args.pause) for seed in range(args.clients)]
            for _ in range(60):
                time.sleep(args.minutes)
                resident.append(served.metrics(port)["process_resident_memory_bytes"] / 1e6)
        counts = sum((client.result() for client in clients), Counter())
        time.sleep(2)
        final = served.metrics(port)

    quarters = [statistics.median(resident[start : start + 15]) for start in range(0, 60, 15)]
    print(f"{counts.total():,} requests in {args.minutes:g} minutes: {dict(sorted(counts.items()))}")
    print("Resident MB, by quarter:", ", ".join(f"{size:.1f}" for size in quarters))
    for name in (
        "generated_tokens_total",
        "prefix_hit_tokens_total",
        "preemptions_total",
        "requests_total disconnected",
    ):
        print(f"{name}: {final.get(f'tank_{name}', 0):,.0f}")
    verdicts = {
        "no failed request": not counts["failed"] and not final.get("tank_requests_total failed"),
        "no leaked page": not any(
            final[f"tank_{name}"] for name in ("kv_pages_used", "running_sequences", "queue_depth")
        ),
        "flat memory": quarters[3] <= quarters[1] * (1 + GROWTH),
    }
    for name, held in verdicts.items():
        print(f"{name}: {'yes' if held else 'NO'}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
