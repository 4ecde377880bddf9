"""What the commands share: the model argument, sampling options, and output."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..bundle.building import find_builder, is_bundle, require_builder
from ..errors import OptionError

if TYPE_CHECKING:
    from tqdm import tqdm

    from ..bundle.manifest import Parameter
    from ..completions.stream import Stream
    from ..model import Model
    from ..placement.options import DeviceOptions

#: What the full install has, so that the serving-only one can say so.
BUILD_OPTIONS = (
    "target", "revision", "quant", "head_quant", "group_size", "fp8_format", "dtype", "kv_dtype",
    "calibration", "calibration_samples", "calibration_length", "keep_unquantized", "rope_theta",
    "merge_lora", "gguf_type", "tensor_type", "target_size", "page_size", "max_seq_len", "batch_sizes",
    "entry_points", "model_impl", "trust_remote_code", "text_only", "mmproj",
)  # fmt: skip
BUILD_COMMANDS = ("convert", "export", "compile", "build", "cache", "diff", "tune")


def at_least(least: int) -> Callable[[str], int]:
    """An argparse type."""

    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def new_command(
    subparsers: Any, name: str, summary: str, run: Callable[[argparse.Namespace], int | None]
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(name, help=summary, description=summary)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.set_defaults(run=run)
    return parser


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="BUNDLE|SOURCE", help="a bundle, or a source to build once into the cache folder"
    )
    parser.add_argument("--threads", type=at_least(1), metavar="N", help="CPU threads (default: all cores)")
    add_device_options(parser)
    add_build_options(parser)


def add_build_options(parser: argparse.ArgumentParser) -> None:
    if builder := find_builder():
        builder.add_build_options(parser)
    else:
        parser.add_argument(
            *map(flag, BUILD_OPTIONS), action=_NeedsBuilder, nargs="?", help=argparse.SUPPRESS
        )


def add_device_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("devices").add_argument
    add("--devices", metavar="LIST", help="one for each stage, as in cuda:0,cuda:1,cpu (default: as needed)")
    add("--layer-split", metavar="LIST", help="each stage's layers, or its share (default: by free memory)")
    add("--host-experts", metavar="N|auto", help="layers whose experts stay in host memory (default: auto)")
    add("--gpu-memory", metavar="SIZE", help="the most to use of each GPU, as in 24GiB (default: all)")


def device_options(args: argparse.Namespace) -> DeviceOptions:
    from ..placement.options import DeviceOptions

    return DeviceOptions.parse(args.devices, args.layer_split, args.host_experts, args.gpu_memory)


class _NeedsBuilder(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        require_builder(f"{option_string} is a build option, and building")


def add_speculation_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("speculation").add_argument
    add(
        "--speculate",
        metavar="ngram|mtp|DRAFT",
        help="what proposes tokens; DRAFT is a model or an EAGLE-3 head",
    )
    add("--draft-tokens", type=at_least(1), metavar="N", help="the most proposals a step (default: 7)")


def speculation(args: argparse.Namespace) -> dict[str, Any]:
    """As keywords of `load`."""
    return {"speculate": args.speculate, "draft_tokens": args.draft_tokens}


def add_sampling_options(
    parser: argparse.ArgumentParser, max_tokens: int, temperature: str = "0, the likeliest token"
) -> None:
    add_speculation_options(parser)
    add = parser.add_argument_group("generation").add_argument
    add("--max-tokens", type=at_least(1), default=max_tokens, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, metavar="T", help=f"default: {temperature}")
    add("--top-k", type=at_least(0), metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens that add up to P")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text (repeatable)")
    add("--ignore-eos", action="store_true", help="go on past end-of-sequence tokens")
    add("--lora", metavar="PATH", help="a LoRA adapter to apply")
    add(
        "--kv-pages", type=at_least(2), metavar="N", help="the size of the KV cache (default: by free memory)"
    )


def load_for_sampling(args: argparse.Namespace) -> tuple[Model, dict[str, Any]]:
    """The model, and the keywords for its `generate`. Bad settings are refused before a long build."""
    from ..engine import Request
    from ..lora import adapter_files

    names = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop", "ignore_eos")
    settings = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    Request((), **settings)
    adapters = None if args.lora is None else {args.lora: args.lora}
    if adapters:
        adapter_files(args.lora)
    model = load_model(args, kv_pages=args.kv_pages, adapters=adapters, max_batch=1, **speculation(args))
    return model, settings | {"adapter": args.lora}


def load_model(args: argparse.Namespace, **options: Any) -> Model:
    from ..model import Model, load

    options |= device_options(args).keywords()
    if not isinstance(model := load(find_bundle(args), threads=args.threads, **options), Model):
        raise OptionError(f"{args.model} only embeds. Use `tank serve`, or `embed` in Python.")
    return model


def find_bundle(args: argparse.Namespace, runs_here: bool = True) -> Path:
    """The bundle that the model argument names, built first if that is a source."""
    if is_bundle(Path(args.model)):
        refuse_build_options(args, args.model)
        return Path(args.model)
    builder = require_builder(f"{args.model} is not a bundle, and building one")
    if not runs_here:
        return Path(builder.cached_bundle(args.model, **builder.build_options(args)))
    from ..placement.outline import built_for

    kv_pages = getattr(args, "kv_pages", None)
    return built_for(builder, args.model, builder.build_options(args), device_options(args), kv_pages)


def refuse_build_options(args: argparse.Namespace, bundle: str) -> None:
    if builder := find_builder():
        blank = argparse.ArgumentParser()
        builder.add_build_options(blank)
        for name, default in vars(blank.parse_args([])).items():
            if getattr(args, name) != default:
                raise OptionError(
                    f"{flag(name)} is a build option, and {bundle} is already built. "
                    "Leave it out, or give the source in place of the bundle."
                )


def tensor_rows(parameters: Mapping[str, Parameter]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": each.dtype, "shape": each.shape, "bytes": each.nbytes}
        | {"format": each.format or each.dtype}
        for name, each in parameters.items()
    ]


def progress(total: int, description: str, unit: str) -> tqdm:
    """A bar on standard error, shown once the work has taken a second."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(total=total, desc=description, unit=unit, delay=1, leave=False, mininterval=interval)


def show(stream: Stream) -> None:
    """Prints a reply as it comes: its thoughts on standard error, and its answer on standard output."""
    thinking = False
    for kind, text in stream.parts():
        if thinking and kind != "thought":
            print(file=sys.stderr, flush=True)
        if (thinking := kind == "thought") or kind == "text":
            print(text, end="", file=sys.stderr if thinking else sys.stdout, flush=True)


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, default=str))


def print_result(args: argparse.Namespace, result: Mapping[str, Any]) -> None:
    """Prints a flat result as JSON or as a table."""
    if args.json:
        print_json(result)
    else:
        print_table([(name, _cell(value)) for name, value in result.items()])


def print_table(rows: list[Any]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if value >= 1000 else f"{value:.5g}"
    return str(value)
