"""`tank serve`: a server for OpenAI's and Anthropic's clients."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any

from ..bundle.building import draft_of
from ..errors import OptionError
from . import common


def add_command(subparsers: Any) -> None:
    parser = common.new_command(subparsers, "serve", "answer OpenAI's and Anthropic's APIs over HTTP", run)
    add, count = parser.add_argument, common.at_least(1)
    add("--host", default="127.0.0.1", help="default: %(default)s, this machine only")
    add("--port", type=common.at_least(0), default=8000, help="default: %(default)s; 0 takes a free one")
    add("--api-key", metavar="KEY", help="guards every route but /health (default: $TANK_API_KEY)")
    add("--served-model-name", metavar="NAME", help="what requests call the model (default: as given here)")
    add(
        "--lora", action="append", default=[], metavar="NAME=PATH", help="an adapter, as a model (repeatable)"
    )
    add("--kv-pages", type=common.at_least(2), metavar="N", help="the KV cache (default: by free memory)")
    add(
        "--max-batch", type=count, default=256, metavar="N", help="sequences in a step (default: %(default)s)"
    )
    add(
        "--max-queue", type=common.at_least(0), default=1024, metavar="N", help="more that wait (%(default)s)"
    )
    add("--max-body-bytes", type=count, default=4 << 20, metavar="N", help="of a request (default: 4 MiB)")
    add("--no-prefix-cache", action="store_true", help="compute every prompt from its start")
    add(
        "--cors-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="lets its pages call (repeatable)",
    )
    add(
        "--log-requests", "--enable-log-requests", action="store_true", help="a line for each, with no prompt"
    )
    add("--replicas", type=count, metavar="N", help="run N copies of the model on Ray Serve")
    add("--ray-address", metavar="ADDRESS", help="the cluster for --replicas (default: start a local one)")
    common.add_speculation_options(parser)
    common.add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    name, key = args.served_model_name or args.model, _api_key(args)
    adapters = _adapters(args.lora, name)
    if args.port > 65535:
        raise OptionError(f"--port must be at most 65535, not {args.port}.")
    for origin in args.cors_origin:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#\sA-Z*]+", origin):
            raise OptionError(
                f"--cors-origin takes * or an origin, as in http://localhost:3000, not {origin!r}."
            )
    if args.ray_address and not args.replicas:
        raise OptionError("--ray-address needs --replicas.")
    if args.replicas and importlib.util.find_spec("ray") is None:
        raise OptionError(
            "--replicas needs Ray. Install the extra: `pip install './runtime[ray]'` or `'.[ray]'`."
        )

    from ..server.http import listening
    from ..server.http.app import Backend, create_app
    from ..server.service import Service
    from ..server.settings import Settings

    def ready(url: str) -> None:
        if args.json:
            common.print_json({"url": url, "models": [name, *adapters]})
        else:
            print(f"Serving {', '.join([name, *adapters])} at {url}/v1")
        sys.stdout.flush()

    with listening.bind(args.host, args.port) as listener:
        settings = Settings(
            bundle := common.find_bundle(args).absolute(),
            name,
            adapters,
            args.kv_pages,
            args.threads,
            args.max_batch,
            args.max_queue,
            not args.no_prefix_cache,
            None if args.speculate is None else draft_of(args.speculate, bundle),
            args.draft_tokens,
        )
        backend: Backend
        if args.replicas:
            from ..server.cluster.replicas import Replicas

            backend = Replicas(settings, args.replicas, args.ray_address)
        else:
            backend = Service.load(settings)
        with contextlib.closing(backend):
            app = create_app(backend, key, args.max_body_bytes, args.cors_origin, args.log_requests)
            listening.serve(app, listener, ready)


def _api_key(args: argparse.Namespace) -> str | None:
    key = os.environ.get("TANK_API_KEY") if args.api_key is None else args.api_key
    # An empty key is most likely a shell variable that was not set. It must not open the server.
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise OptionError(
            "--api-key (or TANK_API_KEY) must be printable ASCII, not empty or padded with spaces."
        )
    return key


def _adapters(given: list[str], base: str) -> dict[str, Path]:
    adapters: dict[str, Path] = {}
    for text in given:
        name, _, path = text.partition("=")
        if not (name and path):
            raise OptionError(f"--lora takes NAME=PATH, not {text!r}.")
        if name == base or name in adapters:
            raise OptionError(f"--lora: two models are called {name!r}. Give each its own name.")
        adapters[name] = Path(path).expanduser().absolute()
    return adapters
