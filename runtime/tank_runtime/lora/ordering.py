"""Reorders an adapter's factors where a model holds a matrix in another order than its trainer did."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ..bundle.manifest import LoraOrder

Matrix = NDArray[np.float32]


def pairs_to_halves(b: Matrix, head_dim: int) -> Matrix:
    """torchtune's RoPE rotates neighbouring rows of q and k, and ours rows that are half a head apart."""
    return b.reshape(-1, head_dim // 2, 2, b.shape[1]).swapaxes(1, 2).reshape(b.shape)


def gate_then_up(b: Matrix) -> Matrix:
    """Separates rows that alternate between gate and up."""
    return np.concatenate([b[0::2], b[1::2]])


def sort_by_linear(b: Matrix, outputs: list[int], key_heads: int) -> Matrix:
    """Separates rows that come key head by key head. `outputs` are those of qkv and z, or of b and a."""
    first, last = (count // key_heads for count in outputs)
    keys = (first - last) // 2
    runs = np.split(b.reshape(key_heads, first + last, -1), [keys, 2 * keys, first], axis=1)
    return np.concatenate([run.reshape(-1, b.shape[1]) for run in runs])


def tile_value_heads(linear: str, a: Matrix, b: Matrix, order: LoraOrder) -> tuple[Matrix, Matrix]:
    """Puts the value heads of a delta net's `linear` in GGUF's order, if the model has them so."""
    if order.tiled_heads is None:
        return a, b
    key_heads, value_heads, value_dim = order.tiled_heads

    def tiled(rows: Matrix, rows_per_head: int) -> Matrix:
        others, heads = np.split(rows, [len(rows) - value_heads * rows_per_head])
        by_key_head = heads.reshape(key_heads, value_heads // key_heads, -1)
        return np.concatenate([others, by_key_head.swapaxes(0, 1).reshape(heads.shape)])

    match linear.rpartition(".")[2]:
        case "attn_qkv" | "attn_gate":
            return a, tiled(b, value_dim)
        case "ssm_alpha" | "ssm_beta":
            return a, tiled(b, 1)
        case "ssm_out":
            return tiled(a.T, value_dim).T, b
    return a, b
