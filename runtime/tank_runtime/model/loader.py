"""Opens a bundle, checks it, and loads it onto its device."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import checks
from ..bundle.building import bundle_of, draft_of
from ..bundle.file_names import HEAD_MLIR, HEAD_PARAMETERS, MLIR, PARAMETERS, TOWER_MLIR
from ..bundle.folder import check_files, read_manifest, unchanged
from ..bundle.manifest import Manifest
from ..device.batch import MOST_DRAFT_TOKENS
from ..embedding import Encoder, is_encoder
from ..engine.speculation.loader import load_proposer
from ..errors import OptionError
from ..lora import pack_adapters
from ..placement.options import DeviceOptions
from ..placement.outline import built_for
from .interface import Model, language_model

if TYPE_CHECKING:
    from ..device.session import Session


def load(
    bundle: str | os.PathLike[str],
    kv_pages: int | None = None,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    *,
    threads: int | None = None,
    max_batch: int = 256,
    prefix_cache: bool = True,
    random_weights: int | None = None,
    check: bool = True,
    speculate: str | os.PathLike[str] | None = None,
    draft_tokens: int | None = None,
    devices: Sequence[str] | None = None,
    layer_split: Sequence[int] | None = None,
    host_experts: int | str | None = "auto",
    gpu_memory: int | str | None = None,
    **build_options: Any,
) -> Model | Any:
    """Loads a bundle onto its device. That of an encoder gives an `Encoder`.

    A source is first built into the user's cache, with `build_options`, if the full install is there.
    `kv_pages` sizes the cache that `generate` and `stream` share; by default it follows the free memory.
    `adapters` gives a name to each LoRA adapter's folder, and a request picks one by that name.
    `random_weights` is a seed that stands in for the weights.
    `check` compares the files' checksums, and has a bundle check itself on a GPU that is new to it.
    `speculate` is "ngram", "mtp", a draft model or a draft head. It proposes up to `draft_tokens`.
    `devices`, such as ["cuda:0", "cpu"], each get some layers: by `layer_split`, or by free memory.
    `host_experts` is the number of layers whose experts stay in host memory.
    `gpu_memory` is the most that tank takes of each GPU, in bytes or as in "24GiB".
    """
    options = DeviceOptions.parse(devices, layer_split, host_experts, gpu_memory)
    given = {"kv_pages": (kv_pages, 2), "threads": (threads, 1), "random_weights": (random_weights, 0)}
    for name, (value, least) in given.items():
        if value is not None:
            checks.integer(name, value, least, OptionError)
    checks.integer("max_batch", max_batch, 1, OptionError)
    check_draft_tokens(speculate, draft_tokens)
    paths = _adapter_paths(adapters)
    build = functools.partial(built_for, build_options=build_options, options=options, kv_pages=kv_pages)
    folder = bundle_of(bundle, build_options, build)
    return open_bundle(
        folder, kv_pages, paths, options, threads, max_batch, prefix_cache, speculate, draft_tokens,
        random_weights, check,
    )  # fmt: skip


def open_bundle(
    folder: Path,
    kv_pages: int | None,
    paths: Mapping[str, str | os.PathLike[str]],
    options: DeviceOptions,
    threads: int | None,
    max_batch: int,
    prefix_cache: bool,
    speculate: str | os.PathLike[str] | None,
    draft_tokens: int | None,
    random_weights: int | None = None,
    check: bool = True,
    opener: Callable[..., Session] | None = None,
) -> Model | Encoder:
    """As `load`, with its arguments checked. `opener` takes the place of `placing.open_session`."""
    if is_encoder(folder):
        if paths or kv_pages or speculate or random_weights is not None:
            raise OptionError(
                f"{folder} is an encoder, and takes no adapters, cache, draft or random weights."
            )
        if options != DeviceOptions() or opener:
            raise OptionError(f"{folder} is an encoder, which runs whole on the first device of its target.")
        return Encoder(folder, threads=threads, check=check)
    draft = None if speculate is None else draft_of(speculate, folder)
    with unchanged(folder) as manifest:
        config = language_model(folder, manifest)
        packed = pack_adapters(paths.values(), config) if paths else None
        if check:
            unread = {MLIR, HEAD_MLIR} if draft == "mtp" else {MLIR, HEAD_MLIR, HEAD_PARAMETERS}
            unread.add(TOWER_MLIR)
            if random_weights is not None:
                unread.add(PARAMETERS)
            check_files(folder, manifest, manifest.files.keys() - unread)

        from ..device import selfcheck
        from .placing import open_session

        spare = _draft_bytes(draft, manifest) + manifest.tower_bytes
        session = (opener or open_session)(
            folder, manifest, options, kv_pages, spare, threads, random_weights
        )
        if check:
            selfcheck.check_once(
                manifest, lambda: selfcheck.find_disagreement(session, manifest), session.gpus
            )
        # Of a bundle's several programs, the model's manifest names the one that runs.
        manifest = manifest.on(session.program.device.driver)
        session.load_tower(folder, manifest)
        if packed is not None:
            session.set_adapters(packed)
        proposer = load_proposer(draft, folder, manifest, session, random_weights, check) if draft else None
        return Model(
            folder, manifest, session, kv_pages, max_batch, prefix_cache, list(paths), proposer, draft_tokens
        )


def check_draft_tokens(speculate: object, draft_tokens: int | None) -> None:
    if draft_tokens is not None:
        most = checks.integer("draft_tokens", draft_tokens, 1, OptionError)
        if speculate is None or most > MOST_DRAFT_TOKENS:
            raise OptionError(f"draft_tokens needs speculate, and may be at most {MOST_DRAFT_TOKENS}.")


def _draft_bytes(draft: str | Path | None, manifest: Manifest) -> int:
    """The size of a proposer's weights."""
    if isinstance(draft, Path):
        manifest = read_manifest(draft)
        if manifest.model:
            return manifest.weight_bytes
    head = manifest.head if draft not in (None, "ngram") else None
    return sum(parameter.nbytes for parameter in head.parameters.values()) if head else 0


def _adapter_paths(adapters: object) -> dict[str, str | os.PathLike[str]]:
    if adapters is None:
        return {}
    if isinstance(adapters, Mapping) and all(
        isinstance(name, str) and name and isinstance(path, str | os.PathLike)
        for name, path in adapters.items()
    ):
        return dict(adapters)
    raise OptionError('adapters must map names to paths, as in {"sql": "path/to/adapter"}.')
