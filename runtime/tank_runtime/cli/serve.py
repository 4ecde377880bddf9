"""`tank serve`: a server for OpenAI's and Anthropic's clients."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..bundle.building import draft_of
from ..errors import OptionError
from . import common, generation_config

if TYPE_CHECKING:
    from ..placement.options import DeviceOptions
    from ..server.backend import Sizes


def add_command(subparsers: Any) -> None:
    parser = common.new_command(subparsers, "serve", "answer OpenAI's and Anthropic's APIs over HTTP", run)
    add, count = parser.add_argument, common.at_least(1)
    add("--host", default="127.0.0.1", help="default: %(default)s, this machine only")
    add("--port", type=common.at_least(0), default=8000, help="default: %(default)s; 0 takes a free one")
    repeated = functools.partial(add, action="append", default=[])
    repeated(
        "--api-key", metavar="KEY", help="guards every route but /health (repeatable; default: $TANK_API_KEY)"
    )
    repeated("--cors-origin", metavar="ORIGIN", help="lets that site's pages call the server (repeatable)")
    repeated(
        "--allowed-host", metavar="NAME", help="a name besides localhost that clients may use (repeatable)"
    )
    add(
        "--allowed-media-domains",
        action="extend",
        nargs="+",
        default=[],
        metavar="HOST",
        help="the hosts from which pictures may be fetched (default: none, so only data URLs are read)",
    )
    add("--served-model-name", metavar="NAME", help="what requests call the model (default: as given here)")
    repeated("--lora", metavar="NAME=PATH", help="an adapter, as a model (repeatable)")
    generation_config.add_option(parser)
    add("--kv-pages", type=common.at_least(2), metavar="N", help="the KV cache (default: by free memory)")
    add(
        "--max-batch", type=count, default=256, metavar="N", help="sequences in a step (default: %(default)s)"
    )
    add(
        "--max-queue",
        type=common.at_least(0),
        default=1024,
        metavar="N",
        help="sequences that wait (default: %(default)s)",
    )
    add(
        "--max-body-bytes",
        type=count,
        default=32 << 20,
        metavar="N",
        help="the largest request (default: 32 MiB)",
    )
    add("--no-prefix-cache", action="store_true", help="compute every prompt from its start")
    add("--share-prefix-cache", action="store_true", help="share cached prompts between keys and end users")
    add(
        "--log-requests", "--enable-log-requests", action="store_true", help="log each request, but no prompt"
    )
    add("--replicas", type=count, metavar="N", help="run N copies of the model on Ray Serve")
    add("--stages", type=count, metavar="N", help="share each copy's layers among N devices of a Ray cluster")
    add("--ray-address", metavar="ADDRESS", help="the cluster for those two (default: start a local one)")
    common.add_speculation_options(parser)
    common.add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    name, keys = args.served_model_name or args.model, _api_keys(args)
    sampling, placement = generation_config.chosen(args), common.device_options(args)
    adapters = _adapters(args.lora, name)
    if args.port > 65535:
        raise OptionError(f"--port must be at most 65535, not {args.port}.")
    for origin in args.cors_origin:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#\sA-Z*]+", origin):
            raise OptionError(
                f"--cors-origin takes * or an origin, as in http://localhost:3000, not {origin!r}."
            )
    for host in args.allowed_host:
        if not re.fullmatch(r"\*|[\w.:\[\]-]+", host):
            raise OptionError(f"--allowed-host takes * or a host's name, as in llm.example, not {host!r}.")
    if on_ray := bool(args.replicas or args.stages):
        _check_cluster_options(args, placement)
    elif args.ray_address:
        raise OptionError("--ray-address needs --replicas or --stages.")

    from ..media.fetching import AllowedHosts
    from ..server.backend import Backend
    from ..server.http import listening
    from ..server.http.access import Access, is_loopback
    from ..server.http.app import create_app
    from ..server.service import Service
    from ..server.settings import Settings

    AllowedHosts(args.allowed_media_domains)  # A bad name is refused before the model is built.
    with listening.bind(args.host, args.port) as listener:
        settings = Settings(
            bundle := common.find_bundle(args, runs_here=not on_ray).absolute(),
            name,
            adapters,
            args.kv_pages,
            args.threads,
            args.max_batch,
            args.max_queue,
            not args.no_prefix_cache,
            None if args.speculate is None else draft_of(args.speculate, bundle),
            args.draft_tokens,
            args.share_prefix_cache,
            sampling,
            placement,
            args.stages or 1,
            tuple(args.allowed_media_domains),
        )
        backend: Backend
        if on_ray:
            from ..server.cluster.replicas import Replicas

            backend = Replicas(settings, args.replicas or 1, args.ray_address)
        else:
            backend = Service.load(settings)
        # A server that is open to the network goes by names that only its owner knows.
        any_host = not (args.allowed_host or is_loopback(listener.getsockname()[0]))
        access = Access(keys, args.cors_origin, ["*"] if any_host else [args.host, *args.allowed_host])
        with contextlib.closing(backend):
            app = create_app(backend, access, args.max_body_bytes, args.log_requests)
            listening.serve(
                app, listener, functools.partial(_announce, args, [name, *adapters], backend.sizes())
            )


def _check_cluster_options(args: argparse.Namespace, placement: DeviceOptions) -> None:
    option = "--stages" if args.stages else "--replicas"
    if not all(map(importlib.util.find_spec, ["ray", "zmq"] if args.stages else ["ray"])):
        raise OptionError(
            f"{option} needs Ray. Install the extra: `pip install './runtime[ray]'` or `'.[ray]'`."
        )
    if placement.devices:
        raise OptionError(f"With {option}, Ray chooses the devices. Leave out --devices; --stages N takes N.")
    if len(placement.layer_split) not in (0, args.stages or 1):
        raise OptionError(f"--layer-split needs one number for each of the {args.stages or 1} --stages.")


def _announce(args: argparse.Namespace, models: list[str], sizes: Sizes, url: str) -> None:
    from ..bundle.sizing import format_bytes

    if args.json:
        common.print_json({"url": url, "models": models, **sizes._asdict()})
    else:
        facts = [f"context {sizes.context_tokens:,} tokens"]
        if sizes.kv_cache_tokens:
            facts.append(f"KV cache {sizes.kv_cache_tokens:,} tokens in {format_bytes(sizes.kv_cache_bytes)}")
        facts.append(f"memory {format_bytes(sizes.memory_bytes)} with the weights")
        each = "each replica: " if args.replicas else ""
        print(f"Serving {', '.join(models)} at {url}/v1 ({each}{'; '.join(facts)})")
    sys.stdout.flush()


def _api_keys(args: argparse.Namespace) -> list[str]:
    keys: list[str] = args.api_key
    if not keys and "TANK_API_KEY" in os.environ:
        keys = [os.environ["TANK_API_KEY"]]
    # An empty key is most likely a shell variable that was not set. It must not open the server.
    if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in keys):
        raise OptionError(
            "--api-key (or TANK_API_KEY) must be printable ASCII, not empty or padded with spaces."
        )
    return keys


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
