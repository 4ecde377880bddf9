"""`tank bench`: prefill and decode speed."""

from __future__ import annotations

import argparse
from typing import Any

from . import common

_PROMPT_TOKENS, _DECODE_TOKENS = 512, 128


def add_command(subparsers: Any) -> None:
    parser = common.new_command(subparsers, "bench", "measure prefill and decode speed", run)
    add, count = parser.add_argument, common.at_least(1)
    add("--prompt-tokens", type=count, metavar="N", help=f"in each prompt (default: up to {_PROMPT_TOKENS})")
    add("--decode-tokens", type=count, metavar="N", help=f"timed steps (default: up to {_DECODE_TOKENS})")
    add("--batch", type=count, default=1, metavar="N", help="sequences at once (default: 1)")
    add("--repeats", type=count, default=3, metavar="N", help="timed rounds (default: 3)")
    add("--random-weights", action="store_true", help="use seeded weights, so that a preset can be timed")
    add("--seed", type=common.at_least(0), default=0, metavar="N", help="of the prompts and random weights")
    common.add_speculation_options(parser)
    common.add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    from ..bundle import sizing
    from ..bundle.folder import read_manifest
    from ..model import language_model, load
    from ..verify.speed import Workload, measure_speed

    bundle = common.find_bundle(args)
    manifest = read_manifest(bundle)
    config = language_model(bundle, manifest)
    work = Workload(
        args.batch,
        args.prompt_tokens or min(_PROMPT_TOKENS, max(config.max_seq_len // 2, 1)),
        args.decode_tokens or min(_DECODE_TOKENS, max(config.max_seq_len // 4, 1)),
    )
    model = load(
        bundle,
        work.pages(config, sizing.step_tokens(manifest)),
        threads=args.threads,
        max_batch=work.batch,
        prefix_cache=False,
        random_weights=args.seed if args.random_weights else None,
        **common.speculation(args),
        **common.device_options(args).keywords(),
    )
    with common.progress(1 + args.repeats, "Timing", "round") as bar:
        figures = measure_speed(model, work, args.repeats, args.seed, bar.update)
    target = model.manifest.targets[0]
    common.print_result(args, {"target": target} | vars(work) | figures)
