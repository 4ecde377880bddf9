"""Four coding agents, unpatched, each read a file, edit it and answer, against `tank serve`.

    python -m benchmarks.agents.task FOLDER

It installs the clients from npm into FOLDER, unless they are there. It then goes on in a network namespace
that has only loopback, which takes `unshare` and `ip`. Each client gets an empty home and environment.

The model is a toy that follows a script, in JSON calls, in element calls and in gpt-oss's channels. A run
passes if the file is edited, the answer names what was in it, and the turns find at least 90% of their
previous turns' tokens in the cache.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.agents import clients
from benchmarks.agents.syntaxes import SYNTAXES
from benchmarks.common import served

LEAST_CACHED = 0.9
NOTE = "The colour is {}.\n" + "".join(f"Room {number} has yet to be painted.\n" for number in range(40))


def run_client(client: str, folder: Path, port: int, note: Path, log: Path) -> bool:
    colour = random.choice(["crimson", "ochre", "violet", "olive"])
    note.write_text(NOTE.format(colour))
    log.write_text("")
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as home:
        done = clients.run(client, folder, f"http://127.0.0.1:{port}", Path(home), note.parent)
    turns = [json.loads(line) for line in log.read_text().splitlines()]
    reused = [(turn["cached"], last["tokens"]) for last, turn in itertools.pairwise(turns)]
    checks = {
        f"exit status {done.returncode}": done.returncode == 0,
        "the file is wrong": note.read_text() == NOTE.format("blue"),
        "the answer is wrong": f"It was {colour}." in done.stdout,
        f"{len(turns)} turns": len(turns) == 3,
        "too little was cached": sum(cached - LEAST_CACHED * tokens for cached, tokens in reused) >= 0,
    }
    faults = [fault for fault, passed in checks.items() if not passed]
    shares = ", ".join(f"{cached:,} of {tokens:,} ({cached / tokens:.1%})" for cached, tokens in reused)
    print(f"  {client:9} {'; '.join(faults) or 'passed'}; cached {shares}", flush=True)
    if faults:
        print(done.stdout[-2000:], done.stderr[-2000:], sep="\n", file=sys.stderr)
    return not faults


def run_syntax(name: str, args: argparse.Namespace) -> bool:
    from benchmarks.agents.toy import build_toy

    print(name, flush=True)
    syntax = SYNTAXES[name]
    with tempfile.TemporaryDirectory(prefix="tank-agents-") as scratch:
        work = Path(scratch)
        bundle = build_toy(work, syntax, args.template.read_text() if args.template else syntax.template)
        note, log = work / "project" / "note.txt", work / "turns.jsonl"
        note.parent.mkdir()
        program = ("benchmarks.agents.scripted", name, note, log)
        with served.serving(bundle, "--served-model-name", clients.MODEL, program=program) as port:
            passed = [run_client(each, args.folder, port, note, log) for each in args.clients]
    return all(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--clients", nargs="+", choices=clients.CLIENTS, default=list(clients.CLIENTS))
    parser.add_argument("--syntaxes", nargs="+", choices=SYNTAXES, default=list(SYNTAXES))
    parser.add_argument("--template", type=Path, help="a published model's chat template, for one syntax")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.isolated:
        if not (args.folder / "node_modules").exists():
            clients.install(args.folder)
        again = [sys.executable, "-m", "benchmarks.agents.task", *sys.argv[1:], "--isolated"]
        sys.exit(subprocess.run(["unshare", "--map-root-user", "--net", *again]).returncode)
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("The clients run only in a network namespace that has nothing but loopback.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    passed = [run_syntax(name, args) for name in args.syntaxes]
    if not all(passed):
        sys.exit("Some clients failed.")


if __name__ == "__main__":
    main()
