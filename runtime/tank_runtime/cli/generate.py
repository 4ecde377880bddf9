"""`tank generate`: one prompt to text."""

from __future__ import annotations

import argparse
from typing import Any

from . import common


def add_command(subparsers: Any) -> None:
    parser = common.new_command(subparsers, "generate", "continue a prompt", run)
    parser.add_argument("--prompt", required=True, metavar="TEXT")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's chat message")
    common.add_sampling_options(parser, max_tokens=256)
    common.add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    model, settings = common.load_for_sampling(args)
    prompt = args.prompt
    if args.chat:
        prompt = model.tokenizer.encode_chat([{"role": "user", "content": prompt}])
    if args.json:
        reply = vars(model.generate([prompt], **settings)[0])
        common.print_json({key: value for key, value in reply.items() if key != "reasoning" or value})
        return
    for piece in model.stream(prompt, **settings):
        print(piece, end="", flush=True)
    print()
