"""`tank eval`: how well a bundle predicts a text, and how far it is from its source."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ..errors import OptionError
from ..files.textfiles import read_text
from . import common

_CONTEXT = 2048


def add_command(subparsers: Any) -> None:
    parser = common.new_command(subparsers, "eval", "measure perplexity, and divergence from a source", run)
    add, count = parser.add_argument, common.at_least
    add("--text", required=True, type=Path, metavar="FILE", help="the text to predict")
    add("--against", metavar="SOURCE", help="also report KL divergence and top-1 agreement")
    add("--context", type=count(2), metavar="N", help=f"tokens in a window (default: up to {_CONTEXT})")
    add("--max-tokens", type=count(2), metavar="N", help="read only the first N tokens")
    common.add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    from ..verify.quality import measure_quality, split_windows

    text = read_text(args.text)
    builder = common.require_builder("--against") if args.against else None
    model = common.load_model(args)
    context = args.context or min(_CONTEXT, model.max_seq_len)
    if context > model.max_seq_len:
        raise OptionError(f"--context is {context}, but this bundle's context holds {model.max_seq_len}.")
    windows = split_windows(model.tokenizer, text, context, args.max_tokens)
    if not windows:
        raise OptionError(f"{args.text} is too short to predict anything. Give a longer text.")
    reference = builder.reference_logits(args.against) if builder else None
    with common.progress(sum(map(len, windows)), "Evaluating", "token") as bar:
        result = measure_quality(model.logits, reference, windows, bar.update)
    common.print_result(args, result)
