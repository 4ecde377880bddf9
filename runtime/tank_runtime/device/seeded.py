"""Seeded weights, so that a model's shape can be timed and checked without its checkpoint."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle.manifest import Parameter
from ..machine import hardware

#: An fp8 code has the top bits of the f16 that holds its value divided by this.
_FP8_OVER_F16 = {"fp8_fn": 256, "fp8_fnuz": 128}
_CHUNK = 1 << 22


def seeded_weights(parameters: Mapping[str, Parameter], seed: int) -> dict[str, NDArray[np.uint8]]:
    """Returns the bytes of each parameter, drawn as its `seeding` says."""
    with ThreadPoolExecutor(hardware.cpu_count()) as pool:
        drawn = pool.map(functools.partial(_seeded, seed), parameters, parameters.values())
        return dict(zip(parameters, drawn, strict=True))


def _seeded(seed: int, name: str, parameter: Parameter) -> NDArray[np.uint8]:
    """Every element is one of 256 values, since picking those is far faster than drawing each."""
    assert parameter.seeding
    kind, size, count = parameter.seeding.kind, parameter.seeding.size, math.prod(parameter.shape)
    rng = np.random.Generator(np.random.SFC64([seed, zlib.crc32(name.encode())]))
    normal, uniform = rng.standard_normal(256)[:128], rng.uniform(0.75, 1.25, 256)
    normal = np.concatenate([normal, -normal]) / np.sqrt(np.mean(normal**2))
    if kind == "scales":
        return _packed_scales(rng, parameter, uniform * np.sign(normal) * size)
    if kind == "indices":
        return (np.arange(count, dtype=np.int32) % int(size)).view(np.uint8)
    if kind == "bits":
        return _draw(rng, np.arange(256, dtype=np.uint8), parameter.nbytes)
    values = {"normal": normal, "uniform": uniform, "constant": np.ones(256)}[kind] * size
    return _draw(rng, _encode(values, parameter.dtype), count)


def _packed_scales(
    rng: np.random.Generator, parameter: Parameter, factors: NDArray[np.float64]
) -> NDArray[np.uint8]:
    """A group's scale and minimum get the same one of `factors`, so that its weights stay around zero."""
    tiles, seed, runs = parameter.shape[0], rng.integers(2**62), []
    for dtype, count, value in parameter.typical:
        if dtype == "e8m0":
            table = (127.5 + np.log2(np.abs(value * factors))).astype(np.uint8)
        else:
            table = np.full(256, value, np.uint8) if dtype == "u8" else _encode(value * factors, dtype)
        runs.append(_draw(np.random.default_rng(seed), table, tiles * count).reshape(tiles, -1))
    return np.concatenate(runs, 1, out=_aligned(parameter.nbytes).reshape(tiles, -1)).ravel()


def _aligned(size: int) -> NDArray[np.uint8]:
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


def _draw(rng: np.random.Generator, table: NDArray[Any], count: int) -> NDArray[np.uint8]:
    """Returns `count` random entries of `table`."""
    raw = _aligned(count * table.itemsize)
    out = raw.view(table.dtype)
    for start in range(0, count, _CHUNK):
        chunk = out[start : start + _CHUNK]
        picks = rng.bit_generator.random_raw(-(-len(chunk) // 8)).view(np.uint8)
        np.take(table, picks[: len(chunk)], out=chunk, mode="wrap")
    return raw
