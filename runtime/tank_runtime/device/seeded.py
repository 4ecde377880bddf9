"""Seeded weights, so that a model's shape can be timed and checked without its checkpoint."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle.manifest import Parameter
from ..machine import hardware

#: An fp8 code has the top bits of the f16 that holds its value divided by this.
_FP8_OVER_F16 = {"fp8_fn": 256, "fp8_fnuz": 128}
#: The allocator reuses memory of this size. Fresh pages would cost more than drawing their values.
_CHUNK = 1 << 20
_PAIRS = np.arange(1 << 16, dtype=np.uint16).view(np.uint8)


def seeded_weights(parameters: Mapping[str, Parameter], seed: int) -> dict[str, NDArray[np.uint8]]:
    """Returns the bytes of each parameter, drawn as its `seeding` says."""
    with ThreadPoolExecutor(hardware.cpu_count()) as pool:
        drawn = pool.map(functools.partial(_seeded, seed), parameters, parameters.values())
        return dict(zip(parameters, drawn, strict=True))


def _seeded(seed: int, name: str, parameter: Parameter) -> NDArray[np.uint8]:
    raw, end = aligned(parameter.nbytes), 0
    for chunk in seeded_chunks(seed, name, parameter):
        raw[end : (end := end + len(chunk))] = chunk
    return raw


def seeded_chunks(seed: int, name: str, parameter: Parameter) -> Iterator[NDArray[np.uint8]]:
    """Every element is one of 256 values, since picking those is far faster than drawing each."""
    assert parameter.seeding
    kind, size, count = parameter.seeding.kind, parameter.seeding.size, math.prod(parameter.shape)
    rng = np.random.Generator(np.random.SFC64([seed, zlib.crc32(name.encode())]))
    normal, uniform = rng.standard_normal(256)[:128], rng.uniform(0.75, 1.25, 256)
    normal = np.concatenate([normal, -normal]) / np.sqrt(np.mean(normal**2))
    if kind == "scales":
        return _packed_scales(rng, parameter, uniform * np.sign(normal) * size)
    if kind == "indices":
        return iter([(np.arange(count, dtype=np.int32) % int(size)).view(np.uint8)])
    if kind == "bits":
        return _draw(rng, None, parameter.nbytes, _CHUNK)
    values = {"normal": normal, "uniform": uniform, "constant": np.ones(256)}[kind] * size
    return _draw(rng, _encode(values, parameter.dtype), count, _CHUNK)


def _packed_scales(
    rng: np.random.Generator, parameter: Parameter, factors: NDArray[np.float64]
) -> Iterator[NDArray[np.uint8]]:
    """A group's scale and minimum get the same one of `factors`, so that its weights stay around zero."""
    tiles, seed, runs = parameter.shape[0], rng.integers(2**62), []
    at_once = 8 * max(1, _CHUNK * tiles // (8 * parameter.nbytes))
    for dtype, count, value in parameter.typical:
        if dtype == "e8m0":
            table = (127.5 + np.log2(np.abs(value * factors))).astype(np.uint8)
        else:
            table = np.full(256, value, np.uint8) if dtype == "u8" else _encode(value * factors, dtype)
        runs.append(_draw(np.random.default_rng(seed), table, tiles * count, at_once * count))
    for first, chunks in zip(range(0, tiles, at_once), zip(*runs, strict=True), strict=True):
        yield np.concatenate([chunk.reshape(min(at_once, tiles - first), -1) for chunk in chunks], 1).ravel()


def aligned(size: int) -> NDArray[np.uint8]:
    """Returns memory that is aligned well enough for a CPU to use it in place."""
    room = np.empty(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size]


def _encode(values: NDArray[np.float64], dtype: str) -> NDArray[Any]:
    """Returns the values in `dtype`, cut off rather than rounded."""
    if dtype in _FP8_OVER_F16:
        # No code is zero, since a negative zero would be NaN in fnuz.
        bits = (values / _FP8_OVER_F16[dtype]).clip(-1.75, 1.75).astype(np.float16).view(np.uint16)
        return (np.maximum((bits >> 7) & 0x7F, 1) | ((bits >> 8) & 0x80)).astype(np.uint8)
    if dtype == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(np.float16 if dtype == "f16" else np.float32)


def _draw(
    rng: np.random.Generator, table: NDArray[Any] | None, count: int, at_once: int
) -> Iterator[NDArray[np.uint8]]:
    """Yields the bytes of `count` random entries of `table`, or else of so many random bytes."""
    # Looking up two entries at a time is twice as fast.
    pairs = None if table is None or count < _CHUNK else table[_PAIRS].view(f"u{2 * table.itemsize}")
    for start in range(0, count, at_once):
        size = min(at_once, count - start)
        picks = rng.bit_generator.random_raw(-(-size // 8)).view(np.uint8)
        if table is None:
            yield picks[:size]
        else:
            drawn = table.take(picks) if pairs is None else pairs.take(picks.view(np.uint16), mode="wrap")
            yield drawn.view(np.uint8)[: size * table.itemsize]
