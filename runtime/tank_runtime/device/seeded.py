"""Seeded weights, so that a model's shape can be timed and checked without its checkpoint."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle.manifest import Parameter
from ..machine import hardware

#: The root mean square of seeded fp8 codes, and of fp6 codes whose bits are all random.
_CODE_RMS = {"fp8_fn": 64.0, "fp8_fnuz": 32.0, "u8": 9.25}
_BRANCH_ENDS = ("attn_output", "ffn_down", "ffn_down_exps", "ffn_down_shexp", "ssm_out")
_CHUNK = 1 << 22


def seeded_weights(parameters: Mapping[str, Parameter], seed: int) -> dict[str, NDArray[np.uint8]]:
    """The bytes of each parameter of a language model that behaves like a trained one, numerically.

    Activations stay near 1, attention is far from uniform, and each block changes the residual by a
    moderate share, so that rounding errors stay small beside the effect of a fault.
    """
    layers = len({name.split(".")[1] for name in parameters if name.startswith("blk.")})
    is_gemma_4 = "blk.0.layer_output_scale.weight" in parameters

    def gain(matrix: str) -> float:
        # A tied table is as small as a head, but delta nets would magnify the rounding of so faint a stream.
        if matrix == "token_embd" and any(
            name.startswith("output.") or ".ssm_" in name for name in parameters
        ):
            return math.sqrt(parameters["output_norm.weight"].shape[0])
        kind = matrix.rsplit(".", 1)[-1]
        return layers**-0.5 if kind in _BRANCH_ENDS else 2.0 if kind == "attn_q" else 1.0

    def spread(matrix: str) -> float:
        stored = parameters.get(f"{matrix}.weight") or parameters[f"{matrix}.weight:qs"]
        return gain(matrix) / math.sqrt(stored.shape[1] * 4 // 3 if stored.dtype == "u8" else stored.shape[1])

    def make(name: str) -> NDArray[np.uint8]:
        parameter, matrix = parameters[name], name.rsplit(".", 1)[0]
        rng = np.random.Generator(np.random.SFC64([seed, zlib.crc32(name.encode())]))
        bell, band = rng.standard_normal(256), rng.uniform(0.75, 1.25, 256)
        bell = np.concatenate([bell[:128], -bell[:128]]) / np.sqrt(np.mean(bell[:128] ** 2))
        if parameter.typical:
            return _packed_scales(rng, parameter, band * np.sign(bell) * gain(matrix))
        if name.endswith(":order"):
            experts = (
                parameters[f"{matrix.rsplit('.', 1)[0]}.ffn_gate_inp.weight"].shape[0]
                if "_exps" in name
                else 1
            )
            return np.tile(np.arange(parameter.shape[0] // experts, dtype=np.int32), experts).view(np.uint8)
        if parameter.dtype == "i32":
            return _draw(rng, _encode(bell, "u8"), parameter.nbytes)
        if name.endswith(":qs"):
            values = bell * _CODE_RMS[parameter.dtype]
        elif name.endswith(":d"):
            values = band * spread(matrix) / _CODE_RMS[parameters[f"{matrix}.weight:qs"].dtype]
        elif name.endswith(":rscale"):
            values = np.full(256, 1 / 16)
        elif matrix.endswith((".ssm_a", ".ssm_conv1d")):
            values = -0.03 * band if matrix.endswith("_a") else 0.5 * bell
        elif is_gemma_4 and (".post_" in name or ".attn_q_norm" in name):
            # Norms end its branches, and its scores have no scale.
            values = band * (layers**-0.5 if ".post_" in name else 2 * parameter.shape[0] ** -0.5)
        elif len(parameter.shape) == 1:
            values = 0.1 * bell if name.endswith(".bias") else band
        else:
            values = bell * spread(matrix)
        return _draw(rng, _encode(values, parameter.dtype), math.prod(parameter.shape))

    with ThreadPoolExecutor(hardware.cpu_count()) as pool:
        return dict(zip(parameters, pool.map(make, parameters), strict=True))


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
    """So that a CPU uses it in place."""
    room = np.empty(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size]


def _encode(values: NDArray[np.float64], dtype: str) -> NDArray[Any]:
    """256 values in `dtype`, cut off rather than rounded."""
    if dtype == "u8":
        return np.arange(256, dtype=np.uint8)
    if dtype.startswith("fp8"):
        # An fp8 code is the top of an f16 of a smaller value. 0x80 would be NaN in fnuz.
        bits = (values / (4 * _CODE_RMS[dtype])).clip(-1.75, 1.75).astype(np.float16).view(np.uint16)
        return (np.maximum((bits >> 7) & 0x7F, 1) | ((bits >> 8) & 0x80)).astype(np.uint8)
    if dtype == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(np.float16 if dtype == "f16" else np.float32)


def _draw(rng: np.random.Generator, table: NDArray[Any], count: int) -> NDArray[np.uint8]:
    """`count` random entries of `table`."""
    raw = _aligned(count * table.itemsize)
    out = raw.view(table.dtype)
    for start in range(0, count, _CHUNK):
        part = out[start : start + _CHUNK]
        picks = rng.bit_generator.random_raw(-(-len(part) // 8)).view(np.uint8)
        np.take(table, picks[: len(part)], out=part, mode="wrap")
    return raw
