"""`tank chat`: a conversation in the terminal."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..errors import RequestError
from . import common, generation_config

if TYPE_CHECKING:
    from ..completions.stream import Stream


def add_command(subparsers: Any) -> None:
    parser = common.new_command(subparsers, "chat", "hold a conversation, one message a line", run)
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    common.add_sampling_options(parser, max_tokens=1024, temperature="the model's own, or else 0")
    generation_config.add_option(parser)
    common.add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    chosen = generation_config.chosen(args)
    model, given = common.load_for_sampling(args)
    defaults = (chosen or model.manifest.sampling).as_options()
    if defaults.keys() & {"top_k", "top_p", "min_p"}:
        defaults.setdefault("temperature", 1.0)  # A model that cuts its distribution means to be sampled.
    settings = defaults | given
    opening = [{"role": "system", "content": args.system}] if args.system else []
    # This finds a missing or broken template before anybody has typed.
    model.stream_chat([*opening, {"role": "user", "content": "Hello"}]).close()
    messages, terminal = opening, sys.stdin.isatty()
    for line in _typed_lines() if terminal else sys.stdin:
        text = line.strip()
        if text == "/exit":
            break
        if text == "/reset":
            messages = opening
        elif text:
            asked = [*messages, {"role": "user", "content": text}]
            try:
                stream = model.stream_chat(asked, **settings)
            except RequestError as error:
                if not terminal:
                    raise
                print(f"{error} /reset starts a new conversation.", file=sys.stderr)
                continue
            if not args.json:
                _show(stream, terminal)
            messages = [*asked, stream.result().message]
    if args.json:
        common.print_json({"messages": messages})


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    print("/reset starts again, /exit or Ctrl-D leaves, and Ctrl-C cuts a reply short.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")


def _show(stream: Stream, terminal: bool) -> None:
    try:
        common.show(stream)
    except KeyboardInterrupt:
        stream.close()
        if not terminal:
            raise
    print(flush=True)
