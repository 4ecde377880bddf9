"""The `tank` command. Each module adds its parser, and imports what it needs only when it runs."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points

from ..errors import TankError
from ..versions import own_version
from . import bench, chat, common, doctor, evaluate, generate, inspect, serve, verify

_COMMANDS = (generate, chat, serve, evaluate, bench, inspect, verify, doctor)


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="replace")
    try:
        words = sys.argv[1:] if argv is None else argv
        if words and words[0] in common.BUILD_COMMANDS:
            common.require_builder(f"`tank {words[0]}`")
        args = make_parser().parse_args(words)
        status = args.run(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (TankError, OSError) as error:
        print(f"tank: {error}", file=sys.stderr)
        return 2
    except MemoryError as error:
        print(f"tank: Out of memory. {error}".strip(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    return status


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tank", description="From an LLM checkpoint to fast inference.")
    parser.add_argument("--version", action="version", version=f"tank {own_version()}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_command(subparsers)
    for plugin in entry_points(group="tank.commands"):
        plugin.load()(subparsers)
    return parser
