"""Opens a bundle, checks it, and loads it onto its device."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from .. import checks
from ..bundle.building import bundle_of, draft_of
from ..bundle.file_names import HEAD_MLIR, HEAD_PARAMETERS, MLIR, PARAMETERS
from ..bundle.folder import check_files, unchanged
from ..device.batch import MOST_DRAFT_TOKENS
from ..embedding import Encoder, is_encoder
from ..engine.speculation.loader import load_proposer
from ..errors import OptionError
from ..lora import pack_adapters
from .interface import Model, language_model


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
    **build_options: Any,
) -> Model | Any:
    """Loads a bundle onto its device. That of an encoder gives an `Encoder`.

    A source is first built into the user's cache, with `build_options`, if the full install is there.
    `kv_pages` sizes the cache that `generate` and `stream` share; by default it follows the free memory.
    `adapters` gives a name to each LoRA adapter's folder, and a request picks one by that name.
    `random_weights` is a seed that stands in for the weights.
    `check` compares the files' checksums, and has a bundle check itself on a GPU that is new to it.
    `speculate` is "ngram", "mtp", a draft model or a draft head. It proposes up to `draft_tokens`.
    """
    given = {"kv_pages": (kv_pages, 2), "threads": (threads, 1), "random_weights": (random_weights, 0)}
    for name, (value, least) in given.items():
        if value is not None:
            checks.integer(name, value, least, OptionError)
    checks.integer("max_batch", max_batch, 1, OptionError)
    if draft_tokens is not None:
        most = checks.integer("draft_tokens", draft_tokens, 1, OptionError)
        if speculate is None or most > MOST_DRAFT_TOKENS:
            raise OptionError(f"draft_tokens needs speculate, and may be at most {MOST_DRAFT_TOKENS}.")
    paths = _adapter_paths(adapters)
    folder = bundle_of(bundle, build_options)
    if is_encoder(folder):
        if paths or kv_pages or speculate or random_weights is not None:
            raise OptionError(
                f"{bundle} is an encoder, and takes no adapters, cache, draft or random weights."
            )
        return Encoder(folder, threads=threads, check=check)
    draft = None if speculate is None else draft_of(speculate, folder)
    with unchanged(folder) as manifest:
        config = language_model(folder, manifest)
        packed = pack_adapters(paths.values(), config) if paths else None
        if check:
            unread = {MLIR, HEAD_MLIR} if draft == "mtp" else {MLIR, HEAD_MLIR, HEAD_PARAMETERS}
            if random_weights is not None:
                unread.add(PARAMETERS)
            check_files(folder, manifest, manifest.files.keys() - unread)

        from ..device import selfcheck
        from ..device.session import Session

        session = Session(folder, manifest, threads=threads, random_weights=random_weights)
        if check:
            selfcheck.check_once(manifest, lambda: selfcheck.find_disagreement(session, manifest))
        if packed is not None:
            session.set_adapters(packed)
        proposer = load_proposer(draft, folder, manifest, session, random_weights, check) if draft else None
        return Model(
            folder, manifest, session, kv_pages, max_batch, prefix_cache, list(paths), proposer, draft_tokens
        )


def _adapter_paths(adapters: object) -> dict[str, str | os.PathLike[str]]:
    if adapters is None:
        return {}
    if isinstance(adapters, Mapping) and all(
        isinstance(name, str) and name and isinstance(path, str | os.PathLike)
        for name, path in adapters.items()
    ):
        return dict(adapters)
    raise OptionError('adapters must map names to paths, as in {"sql": "path/to/adapter"}.')
