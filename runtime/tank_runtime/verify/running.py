"""Runs a reference's tokens on the device: through the bundle's own program, and op by op."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..bundle.file_names import PARAMETERS, VMFB
from ..bundle.manifest import LanguageModel, Manifest
from ..device.batch import Batch, Sampling, Scoring
from ..device.hal import NUMPY_TYPES
from ..device.session import Cache, Session
from ..device.weights import load_program
from ..model.rectangular import parts_of
from .numbers import cache_by_token
from .reference import Outline, Reference

Values = NDArray[np.float32]


def run_whole(
    folder: Path, manifest: Manifest, model: LanguageModel, outline: Outline
) -> tuple[Values, Values, NDArray[np.int32]]:
    """Each token's logits, cached keys and values, and greedy successor, by the path that serving takes."""
    session, pages = Session(folder, manifest), _pages(model, outline)
    cache, results = session.new_cache(len(pages) + 1), []
    for _, batch in _steps(outline, parts_of(model, pages)):
        count = len(batch.rows)
        greedy = Sampling(np.tile(np.array([0, 1], np.float32), (count, 1)), np.zeros((count, 4), np.int32))
        session.forward(batch, cache)
        results.append(session.sample(cache, greedy, None, Scoring(list(range(count)), None))(0))
    dtype = model.pools[0].dtype
    held = session.program.device.download(cache.views[0], NUMPY_TYPES[dtype])[pages].astype(np.float32)
    logits, tokens = (
        np.concatenate([getattr(each, key) for each in results]) for key in ("logits", "tokens")
    )
    return logits, cache_by_token(held, model.pools, len(outline.tokens)), tokens


def run_probes(folder: Path, manifest: Manifest, model: LanguageModel, reference: Reference) -> list[Values]:
    """Each site's result, when its inputs are the reference's."""
    outline, sites = reference.outline, reference.outline.sites
    with tempfile.TemporaryDirectory(prefix="tank-") as scratch:
        Path(scratch, VMFB).write_bytes(reference.arrays["probes"].tobytes())
        Path(scratch, PARAMETERS).symlink_to((folder / PARAMETERS).absolute())
        program = load_program(Path(scratch), dataclasses.replace(manifest, compiled=outline.compiled))
    pages = _pages(model, outline)
    cache = Cache(program, model, len(pages) + 1)
    chunks: list[list[Values]] = [[] for _ in sites]
    for span, batch in _steps(outline, parts_of(model, pages)):
        arrays = (program.device.upload(array, "i32") for array in (batch.rows, batch.pages, batch.outputs))
        shared = [*arrays, *cache.views, batch.decode_rows]
        for probe in outline.probes:
            given = ((reference.arrays[f"{i}.out"][span], sites[i].dtype) for i in probe.inputs)
            inputs = [
                program.device.upload(values.astype(NUMPY_TYPES[dtype]), dtype) for values, dtype in given
            ]
            for i, view in zip(probe.results, program.run(probe.name, *shared, *inputs), strict=True):
                chunks[i].append(program.device.download(view, NUMPY_TYPES[sites[i].dtype]))
    return [np.concatenate(each).astype(np.float32) for each in chunks]


def _pages(model: LanguageModel, outline: Outline) -> NDArray[np.int32]:
    """Backwards, so that a kernel that ignores the page list fails."""
    return np.arange(model.pages_for(len(outline.tokens)), 0, -1, dtype=np.int32)


def _steps(outline: Outline, pages: NDArray[np.int32]) -> Iterator[tuple[slice, Batch]]:
    """The prefill, and then each decode step: which tokens it has, and its batch."""
    count, prompt = len(outline.tokens), outline.prompt_tokens
    rows = np.array([(token, i, 0, -1, count) for i, token in enumerate(outline.tokens)], np.int32)
    for span in [slice(0, prompt), *(slice(i, i + 1) for i in range(prompt, count))]:
        outputs = np.arange(len(rows[span]), dtype=np.int32)
        yield span, Batch(rows[span], pages, outputs, int(len(outputs) == 1))
