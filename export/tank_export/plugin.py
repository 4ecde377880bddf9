"""What the runtime's commands ask of this package, through the entry point group "tank.builder"."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from .building.options import add_options as add_build_options
from .building.options import given_options as build_options

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np

    from tank_runtime.placement.outline import Outline
    from tank_runtime.verify.kernels import Suite
    from tank_runtime.verify.reference import Reference

__all__ = [
    "add_build_options",
    "add_program",
    "build_options",
    "cached_bundle",
    "cached_draft",
    "describe_file",
    "outline",
    "record_kernels",
    "record_reference",
    "reference_logits",
]


def cached_bundle(source: str, before_build: Callable[[], None] | None = None, /, **options: Any) -> Path:
    """Returns the bundle of `source` in the user's cache, which is built on first use."""
    from .building import build_cache

    return build_cache.cached_bundle(source, before_build, **options)


def outline(source: str, options: Mapping[str, Any], least_bytes: int = 0) -> Outline | None:
    """Returns the sizes of the language model that these options would build, without its weights."""
    from .building import outlining

    return outlining.outline(source, options, least_bytes)


def cached_draft(source: str, bundle: Path) -> Path:
    """Returns the cached bundle of a draft model or a drafter for `bundle`, which is built on first use."""
    from .building import build_cache

    return build_cache.cached_draft(source, bundle)


def add_program(bundle: Path) -> None:
    """Exports the `model.mlir` that a bundle in the cache lacks."""
    from .building import bundling

    bundling.add_program(bundle)


def reference_logits(source: str) -> Callable[[list[int]], np.ndarray]:
    """Returns the eager model of `source` in f32, as a function from token ids to `[tokens, vocab]`."""
    from sharktank_like.model import eager
    from sharktank_like.model.transformer import Transformer
    from sharktank_like.sources.opening import open_source
    from tank_runtime.bundle.sizing import require_memory
    from tank_runtime.errors import RequestError, SourceError
    from tank_runtime.machine.hardware import host_free_bytes

    model = Transformer(open_source(source, widen_to="f32"))
    if not model.checkpoint.has_weights:
        raise SourceError(f"{source} is a preset, and has no weights to compare against.")
    need = model.checkpoint.nbytes
    require_memory(f"The eager model of {source}", need, host_free_bytes(), "Leave out --against.")

    def logits(tokens: list[int]) -> np.ndarray:
        vocab, longest = model.config.vocab_size, model.config.max_positions
        if not 0 < len(tokens) <= longest or not all(0 <= token < vocab for token in tokens):
            raise RequestError(f"{source} takes 1 to {longest} tokens, with ids below {vocab}.")
        return eager.logits(model, [int(token) for token in tokens]).numpy()

    return logits


def record_reference(*arguments: Any) -> Reference:
    """Records what `tank verify` checks a bundle against. It takes the arguments of `recording.record`."""
    from .verify.recording import record

    return record(*arguments)


def record_kernels(target: str, only: str | None) -> tuple[Suite, dict[str, Any]]:
    """Compiles the cases that `tank doctor --kernels` runs."""
    from .selftest.recording import record

    return record(target, only)


def describe_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the shape and the tensors of any SOURCE, ready for JSON."""
    from sharktank_like.model.describe import describe
    from sharktank_like.sources.locate import find_source

    from .building.opening import open_model

    source = find_source(path)
    source.is_compared = False
    return describe(open_model(source))
