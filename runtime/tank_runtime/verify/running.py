"""Runs a reference's tokens on the device: through the bundle's own program, and op by op."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle.file_names import PARAMETERS, VMFB
from ..bundle.manifest import LanguageModel, Manifest
from ..device.steps import Cache, CalledSteps, RecordedSteps, Work
from ..device.weights import load_program
from .numbers import STORAGE, cache_by_token, narrowed, widened
from .reference import Outline, Reference

Values = NDArray[np.float32]


def run_whole(
    folder: Path, manifest: Manifest, model: LanguageModel, outline: Outline
) -> tuple[Values, Values, NDArray[np.int32]]:
    """Each token's logits, cached keys and values, and greedy successor, by the path that serving takes."""
    program, pages = load_program(folder, manifest), _pages(model, outline)
    steps = RecordedSteps(program, model.vocab_size) if outline.compiled.tuned else CalledSteps(program)
    cache = Cache(program, model.pools, len(pages) + 1)
    results = []
    for _, arrays, decode_rows in _steps(outline, pages):
        count = len(arrays["rows"])
        greedy = {
            "temperature_top_p": np.tile(np.array([0, 1], np.float32), (count, 1)),
            "top_k_seed": np.zeros((count, 4), np.int32),
        }
        results.append(steps.submit(Work(arrays | greedy, decode_rows, cache, None, range(count)))())
    held = [
        widened(program.download(view, STORAGE[pool.dtype])[pages], pool.dtype)
        for view, pool in zip(cache.views, model.pools, strict=True)
    ]
    logits, tokens = (np.concatenate([result[key] for result in results]) for key in ("logits", "tokens"))
    return logits, cache_by_token(held, model.pools, len(outline.tokens)), tokens


def run_probes(folder: Path, manifest: Manifest, model: LanguageModel, reference: Reference) -> list[Values]:
    """Each site's result, when its inputs are the reference's."""
    outline, sites = reference.outline, reference.outline.sites
    with tempfile.TemporaryDirectory(prefix="tank-") as scratch:
        Path(scratch, VMFB).write_bytes(reference.arrays["probes"].tobytes())
        Path(scratch, PARAMETERS).symlink_to((folder / PARAMETERS).absolute())
        program = load_program(Path(scratch), dataclasses.replace(manifest, compiled=outline.compiled))
    pages = _pages(model, outline)
    cache = Cache(program, model.pools, len(pages) + 1)
    parts: list[list[Values]] = [[] for _ in sites]
    for span, arrays, decode_rows in _steps(outline, pages):
        shared = [*(program.upload(array, "i32") for array in arrays.values()), *cache.views, decode_rows]
        for probe in outline.probes:
            given = ((reference.arrays[f"{i}.out"][span], sites[i].dtype) for i in probe.inputs)
            inputs = [program.upload(narrowed(values, dtype), dtype) for values, dtype in given]
            for i, view in zip(probe.results, program.run(probe.name, *shared, *inputs), strict=True):
                parts[i].append(widened(program.download(view, STORAGE[sites[i].dtype]), sites[i].dtype))
    return [np.concatenate(part) for part in parts]


def _pages(model: LanguageModel, outline: Outline) -> NDArray[np.int32]:
    """Backwards, so that a kernel that ignores the page list fails."""
    return np.arange(model.pages_for(len(outline.tokens)), 0, -1, dtype=np.int32)


def _steps(outline: Outline, pages: NDArray[np.int32]) -> Iterator[tuple[slice, dict[str, Any], int]]:
    """The prefill, and then each decode step: its tokens, its arrays and how many rows are single."""
    count, prompt = len(outline.tokens), outline.prompt_tokens
    rows = np.array([(token, i, 0, -1, count) for i, token in enumerate(outline.tokens)], np.int32)
    for span in [slice(0, prompt), *(slice(i, i + 1) for i in range(prompt, count))]:
        outputs = np.arange(len(rows[span]), dtype=np.int32)
        yield span, {"rows": rows[span], "pages": pages, "outputs": outputs}, int(len(outputs) == 1)
