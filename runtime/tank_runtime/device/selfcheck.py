"""Checks a bundle the first time that it meets a GPU, since most GPUs have never run tank's kernels.

A language model needs no reference for this. Each count of rows has kernels of its own, so the same tokens
must give the same logits whether they pass all at once, a few at a time or one by one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..bundle.manifest import LanguageModel, Manifest
from ..errors import DeviceError
from ..files.cache_folder import cache_folder
from .batch import Batch
from .session import Session

#: The rows of each step of the second pass, and how many such steps it has. Each size has other tiles.
_STEPS = {1: 4, 2: 2, 4: 1, 12: 1, 24: 1, 48: 1, 96: 1, 192: 1}
#: How many of a step's last rows are compared.
_COMPARED = 12


def check_once(
    manifest: Manifest, find_fault: Callable[[], str | None], gpus: Collection[str] | None = None
) -> None:
    """Refuses the bundle if `find_fault` gives one. A pass is remembered for these files and these GPUs.

    `gpus` describes them, if they are not just the default one of the bundle's target.
    """
    if gpus is None and manifest.compiled and (driver := manifest.compiled.runs_on).is_gpu:
        gpus = [driver.description()]
    if not gpus:
        return
    gpu = "; ".join(sorted(gpus))
    passed = (
        cache_folder()
        / "checked"
        / xxhash.xxh3_128_hexdigest(repr((gpu, sorted(manifest.files.items()))).encode())
    )
    with contextlib.suppress(OSError):
        if passed.exists():
            return
    if fault := find_fault():
        raise DeviceError(
            f"This bundle gives wrong results on this GPU ({gpu}): {fault}. Please report that with the "
            "output of `tank doctor --kernels`. Meanwhile, use `tank compile BUNDLE --target cpu`."
        )
    # Where the cache cannot be written, the check runs at each load.
    with contextlib.suppress(OSError):
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def tolerance(manifest: Manifest) -> float:
    """Correct kernels differ by rounding, and more if it is to fp8 or sends tokens to other experts."""
    assert manifest.model
    if manifest.model.chosen_share < 1:
        return 0.5
    dtypes = [each.dtype for each in manifest.parameters.values()]
    dtypes += [pool.dtype for pool in manifest.model.pools]
    return 0.3 if any(dtype.startswith("fp8") for dtype in dtypes) else 0.15


def find_disagreement(session: Session, manifest: Manifest) -> str | None:
    for rows, error in disagreements(session).items():
        if not error <= tolerance(manifest):
            return (
                f"the logits of steps with {rows} row{'s' if rows > 1 else ''} are {error:.2f} off those of "
                f"one large step, and rounding explains {tolerance(manifest)}"
            )
    return None


def disagreements(session: Session) -> dict[int, float]:
    """For each size of step, the median distance of its logits from those of one step over all tokens."""
    model = session.model
    spans = list(_spans(model.max_seq_len))
    if len(spans) < 2:
        return {}
    length = spans[-1].stop
    rows, pages = _sequence(model, length)
    cache = session.new_cache(1 + model.pages_for(length))
    compared = [np.array(span[-_COMPARED:], np.int32) for span in spans]
    whole = session.logits(Batch(rows, pages, np.concatenate(compared), 0), cache)
    errors: dict[int, list[float]] = {}
    for span, places in zip(spans, compared, strict=True):
        batch = Batch(rows[span.start : span.stop], pages, places - span.start, int(len(span) == 1))
        expected, whole = np.split(whole, [len(places)])
        errors.setdefault(len(span), []).extend(_distances(session.logits(batch, cache), expected))
    session.release_logits_buffers()
    return {size: float(np.median(each)) for size, each in errors.items()}


def _spans(context: int) -> Iterator[range]:
    start = 0
    for size, count in _STEPS.items():
        for _ in range(count):
            if start + size <= context:
                yield range(start, start := start + size)


def _sequence(model: LanguageModel, length: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Its rows and its pages. The tokens are common ones, as rare ones may never have been trained."""
    highest = min(model.vocab_size, 2048)
    tokens = np.random.default_rng(0).integers(highest // 4, highest, length)
    rows = np.array([(token, position, 0, -1, length) for position, token in enumerate(tokens)], np.int32)
    parts = len(model.part_windows)
    return rows, np.arange(parts, parts * (1 + model.pages_for(length)), dtype=np.int32)


def _distances(got: NDArray[np.float32], expected: NDArray[np.float32]) -> NDArray[np.float64]:
    """A row that is not finite either way is the model's own overflow, which a request will report."""
    with np.errstate(all="ignore"):
        got, expected = (each - each.mean(1, keepdims=True) for each in (got, expected))
        distances = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1).clip(1e-30)
    overflows = ~np.isfinite(got).all(1) & ~np.isfinite(expected).all(1)
    return np.where(overflows, 0.0, np.nan_to_num(distances, nan=np.inf))
