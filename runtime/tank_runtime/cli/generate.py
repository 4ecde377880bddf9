"""`tank generate`: one prompt to text."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from ..errors import OptionError
from . import common

_MOST_INPUT_BYTES = 16 << 20


def add_command(subparsers: Any) -> None:
    parser = common.new_command(subparsers, "generate", "continue a prompt", run)
    parser.add_argument("--prompt", metavar="TEXT", help="default: all of standard input")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's chat message")
    parser.add_argument("--system", metavar="TEXT", help="the system message; implies --chat")
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="a picture that goes before the prompt (repeatable); implies --chat",
    )
    common.add_sampling_options(parser, max_tokens=256)
    common.add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    prompt = _read_input() if args.prompt is None else args.prompt
    for path in args.image:
        if not path.exists():  # Loading the model may take minutes.
            raise OptionError(f"--image: {path} does not exist.")
    model, settings = common.load_for_sampling(args)
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    asked = {"role": "user", "content": [*args.image, {"type": "text", "text": prompt}]}
    messages = [*system, asked] if args.chat or system or args.image else None
    if args.json:
        (reply,) = model.chat(messages, **settings) if messages else model.generate([prompt], **settings)
        result = {name: getattr(reply, name) for name in ("text", "token_ids", "finish_reason")}
        common.print_json(result | ({"reasoning": reply.reasoning} if reply.reasoning else {}))
        return
    common.show(model.stream_chat(messages, **settings) if messages else model.stream(prompt, **settings))
    print()


def _read_input() -> str:
    data = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read(_MOST_INPUT_BYTES + 1)
    if not data:
        raise OptionError("There is no prompt. Give --prompt, or send one to standard input.")
    if len(data) > _MOST_INPUT_BYTES:
        raise OptionError(
            f"Standard input has more than {_MOST_INPUT_BYTES >> 20} MiB. Send a shorter prompt."
        )
    try:
        # As a shell's `$(...)` does, since a final newline changes what the model writes next.
        return data.decode().rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise OptionError(f"Standard input is not UTF-8 text: see byte {error.start}.") from None
