"""A model's tower on a device. It encodes one picture at a time, in pieces if need be."""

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
from ..bundle.tower import Piece, Tower
from .batch import EXTENT, POSITION, ROW_FIELDS
from .parameter_index import index_of
from .program import Program
from .steps import Arrays, Call, Plan, RecordedSteps, Shapes
from .weights import compiled_of, fill_parameters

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
    def __init__(self, folder: Path, manifest: Manifest, beside: Program, lock: threading.RLock) -> None:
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
            fill_parameters(self._program, index)
        self._steps, self._has_norm = (
            RecordedSteps(self._program),
            self._program.reflection("norm") is not None,
        )

    def encode(self, pixels: NDArray[np.uint8], piece: Piece) -> NDArray[np.int32] | None:
        """Runs a piece of the picture whose earlier pieces were the latest to run, and waits for it.

        After the last it returns a row for each token: its features of every level, as words of four bytes.
        """
        tower = self._tower
        tokens = pixels.shape[0] * pixels.shape[1] // tower.token_side**2
        patches, padded = tokens * tower.merge**2, self._steps.padded(tokens)
        own = piece.patches or range(patches)
        rows = np.zeros((len(own), ROW_FIELDS), np.int32)
        rows[:, POSITION], rows[:, EXTENT] = np.arange(own.start, own.stop), 1 if piece.only_keys else patches
        given: Arrays = {"rows": rows, "pages": np.arange(1, 1 + self._pages(padded), dtype=np.int32)}
        if embeds := piece.sublayers.start == own.start == 0 and (piece.only_keys or not piece.patches):
            patch_bytes, given["coordinates"] = patches_of(tower, pixels)
            given["pixels"] = patch_bytes.view(np.int32)
        key = padded, piece, embeds, (piece.sublayers.stop, own.stop) == (tower.sublayers, patches)
        with self._lock:
            collect = self._steps.submit(self, ("encode", *key), functools.partial(self._plan, *key), given)
        levels = [features[:tokens] for features in collect(_POLL_SECONDS).values()]
        return np.concatenate(levels, 1) if len(levels) > 1 else levels[0].copy() if levels else None

    def _pages(self, tokens: int) -> int:
        return -(-tokens * self._tower.merge**2 // self._tower.page_size)

    def _words(self, elements: int) -> int:
        return -(-elements * self._item_bytes // 4)

    def _plan(self, tokens: int, piece: Piece, embeds: bool, projects: bool) -> Plan:
        """Every piece names all streams, so that no buffer grows, and loses one, between two pieces."""
        tower, call = self._tower, functools.partial(Call, self._program)
        patches, pages, taps = tokens * tower.merge**2, self._pages(tokens), [2 * i + 2 for i in tower.taps]
        # The stream that enters each sublayer, and the one that leaves the last. Two buffers take turns.
        streams = [f"tap.{i}" if i in taps else f"stream.{i % 2}" for i in range(tower.sublayers + 1)]
        shapes: Shapes = dict.fromkeys(streams, (patches, self._words(tower.width)))
        shapes |= {"rope": (patches, tower.rope_width), "pages": (pages,)}
        shapes["rows"] = (len(piece.patches or range(patches)), ROW_FIELDS)
        plan = Plan([], shapes | {"pool": (1 + pages, self._words(tower.page_size * tower.kv_width))})

        def sliced(name: str) -> str:
            if not piece.patches:
                return name
            width = shapes[name][1]
            plan.inside[f"{name}.slice"] = name, piece.patches.start * width
            plan.shapes[f"{name}.slice"] = len(piece.patches), width
            return f"{name}.slice"

        if embeds:
            plan.shapes |= {"pixels": (patches, 3 * tower.patch_size**2 // 4), "coordinates": (patches, 4)}
            plan.calls.append(call("embed", ["pixels", "coordinates"], [streams[0], "rope"]))
        for i in piece.sublayers:
            more = [] if i % 2 else [sliced("rope"), "rows", "pages", "pool"]
            plan.calls.append(call(f"sublayer{i}", [sliced(streams[i]), *more], [sliced(streams[i + 1])]))
        if projects:
            if self._has_norm:
                plan.calls.append(call("norm", [streams[-1]], [streams[-2]]))
            self._add_projection(plan, tokens, [streams[-1 - self._has_norm], *(streams[i] for i in taps)])
        return plan

    def _add_projection(self, plan: Plan, tokens: int, sources: list[str]) -> None:
        """Reads each source with a token's patches as one row."""
        merged = [f"merged.{level}" for level in range(len(sources))]
        plan.inside |= {name: (source, 0) for name, source in zip(merged, sources, strict=True)}
        plan.wanted |= {f"features.{level}": np.int32 for level in range(len(sources))}
        plan.shapes |= dict.fromkeys(merged, (tokens, self._words(self._tower.merge**2 * self._tower.width)))
        plan.shapes |= dict.fromkeys(plan.wanted, (tokens, self._words(self._output)))
        plan.calls.append(Call(self._program, "project", merged, list(plan.wanted)))
