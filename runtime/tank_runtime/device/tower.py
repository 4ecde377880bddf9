"""A model's tower on a device. It encodes one picture at a time, a few layers a call if need be."""

from __future__ import annotations

import functools
import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle import sizing
from ..bundle.file_names import TOWER_PREFIX, TOWER_VMFB
from ..bundle.manifest import ITEM_BYTES, Manifest
from ..bundle.tower import Tower
from .batch import EXTENT, POSITION, ROW_FIELDS
from .program import Program
from .steps import Arrays, Call, Plan, RecordedSteps, Shapes
from .weights import compiled_of, fill_parameters, index_of

_POLL_SECONDS = 5e-5


def patches_of(tower: Tower, pixels: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Returns two tables with a row for each patch, in which the patches of a token's square are adjacent.

    One has its bytes. The other has its row and column, and the picture's height and width in patches.
    """

    def by_token(grid: NDArray[Any], side: int) -> NDArray[Any]:
        merge, line = tower.merge, side * grid.shape[2]
        cells = grid.reshape(grid.shape[0] // (merge * side), merge, side, -1, merge, line)
        return np.ascontiguousarray(cells.transpose(0, 3, 1, 4, 2, 5)).reshape(-1, side * line)

    height, width = (size // tower.patch_size for size in pixels.shape[:2])
    grid = np.empty((height, width, 4), np.int32)
    grid[..., 0], grid[..., 1], grid[..., 2:] = np.arange(height)[:, None], np.arange(width), (height, width)
    return by_token(pixels, tower.patch_size), by_token(grid, 1)


class TowerSession:
    def __init__(self, folder: Path, manifest: Manifest, beside: Program, lock: threading.Lock) -> None:
        """It shares the device and the file of weights with the language model's program, and its `lock`."""
        assert manifest.model and manifest.model.tower
        self._tower, self._lock, device = manifest.model.tower, lock, beside.device
        self._item_bytes, self._output = ITEM_BYTES[str(manifest.options["dtype"])], manifest.model.width
        advice = "Use a larger device, or build with --text-only."
        sizing.require_memory(
            f"The tower in {folder}", manifest.tower_bytes, device.driver.free_bytes(), advice
        )
        stored, compiled = beside.weights.of(manifest.tower_parameters), compiled_of(folder, manifest)
        index = index_of({name.removeprefix(TOWER_PREFIX): raw for name, raw in stored.items()})
        with lock:
            self._program = Program(folder / compiled.file(TOWER_VMFB), compiled, index, device)
            self._program.weights = beside.weights
            fill_parameters(self._program, index)
        self._steps, self._has_norm = (
            RecordedSteps(self._program),
            self._program.reflection("norm") is not None,
        )

    def encode(self, pixels: NDArray[np.uint8], layers: range) -> NDArray[np.int32] | None:
        """Runs some layers on a picture whose earlier layers were the latest to run, and waits for them.

        After the last it returns a row for each token: its features of every level, as words of four bytes.
        """
        tower = self._tower
        tokens = pixels.shape[0] * pixels.shape[1] // tower.token_side**2
        patches, padded = tokens * tower.merge**2, self._steps.padded(tokens)
        rows = np.zeros((patches, ROW_FIELDS), np.int32)
        rows[:, POSITION], rows[:, EXTENT] = np.arange(patches), patches
        given: Arrays = {"rows": rows, "pages": np.arange(1, 1 + self._pages(padded), dtype=np.int32)}
        if layers.start == 0:
            patch_bytes, given["coordinates"] = patches_of(tower, pixels)
            given["pixels"] = patch_bytes.view(np.int32)
        plan = functools.partial(self._plan, padded, layers)
        with self._lock:
            collect = self._steps.submit(self, ("encode", padded, layers), plan, given)
        levels = [features[:tokens] for features in collect(_POLL_SECONDS).values()]
        return np.concatenate(levels, 1) if levels else None

    def _pages(self, tokens: int) -> int:
        return -(-tokens * self._tower.merge**2 // self._tower.page_size)

    def _plan(self, tokens: int, layers: range) -> Plan:
        """Every piece names all streams, so that no buffer grows, and loses one, between two pieces."""
        tower, call = self._tower, functools.partial(Call, self._program)
        patches, pages = tokens * tower.merge**2, self._pages(tokens)

        def words(rows: int, elements: int) -> tuple[int, int]:
            return rows, -(-elements * self._item_bytes // 4)

        # The stream that enters each layer, and the one that leaves the last. Two buffers take turns.
        streams = [f"tap.{i}" if i - 1 in tower.taps else f"stream.{i % 2}" for i in range(tower.layers + 1)]
        shapes: Shapes = dict.fromkeys((*streams, "normed"), words(patches, tower.width))
        shapes |= {"rope": (patches, tower.rope_width), "rows": (patches, ROW_FIELDS), "pages": (pages,)}
        plan = Plan([], shapes | {"pool": words(1 + pages, tower.page_size * tower.kv_width)})
        if layers.start == 0:
            plan.shapes |= {"pixels": (patches, 3 * tower.patch_size**2 // 4), "coordinates": (patches, 4)}
            plan.calls.append(call("embed", ["pixels", "coordinates"], [streams[0], "rope"]))
        for i in layers:
            plan.calls.append(
                call(f"block{i}", [streams[i], "rope", "rows", "pages", "pool"], [streams[i + 1]])
            )
        if layers.stop == tower.layers:
            if self._has_norm:
                plan.calls.append(call("norm", [streams[-1]], ["normed"]))
            sources = ["normed" if self._has_norm else streams[-1], *(streams[i + 1] for i in tower.taps)]
            for level, source in enumerate(sources):
                plan.inside[f"merged.{level}"], plan.wanted[f"features.{level}"] = (source, 0), np.int32
                plan.shapes[f"merged.{level}"] = words(tokens, tower.merge**2 * tower.width)
                plan.shapes[f"features.{level}"] = words(tokens, self._output)
            plan.calls.append(call("project", list(plan.inside), list(plan.wanted)))
        return plan
