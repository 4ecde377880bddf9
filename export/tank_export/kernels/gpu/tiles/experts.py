"""Tile sizes for experts, from how many rows each one is likely to get."""

from __future__ import annotations

from triton import next_power_of_2

from sharktank_like import ops
from sharktank_like.tensors import DTYPES

from . import Choice, Tile, Tiles, hopper, operand_dtype


def few_rows(op: ops.Experts, tiles: Tiles) -> int:
    """Up to this many rows seldom share an expert, so each choice is a mat-vec. That decodes codes slowly."""
    if tiles.inline_ptx and all(hopper.decodes_e2m1(form, op.dtype) for form in op.formats):
        return 1
    most = max(1, op.routing.experts // (4 * op.routing.chosen))
    return min(most, 4) if any(form.group for form in op.formats) else most


def heights(op: ops.Experts) -> dict[int | None, int]:
    """The choices in a tile, by the most rows that it takes, in ascending order."""
    share = op.routing.experts // op.routing.chosen
    if op.dtype == "f32":
        return {None: 16}
    return {8 * share: 16, 48 * share: 64, None: 128}


def matvec_tile(tiles: Tiles, linear: ops.Linear) -> Tile:
    inputs, wave = linear.in_features // linear.format.stored.segments, tiles.target.wave_size
    if linear.format.group:
        width, depth = 32 if linear.gate else 16, max(8 * wave, min(1024, next_power_of_2(inputs)))
        warps = width * depth // 128 // wave
    else:
        width, depth = 4 if linear.gate else 2, max(256, min(1024, inputs & -inputs))
        warps = max(1, depth // 8 // wave)
    return {"BN": width, "BK": depth, "UNROLL": min(3, -(-inputs // depth)), "WARPS": warps}


def heights_within(height: int) -> tuple[int, ...]:
    """Hopper's products take a tile that is not full at a smaller height. The list starts with 0."""
    return (0, 8, 16) if height <= hopper.FEW_ROWS else (0, height // 4, height // 2, height)


def product(tiles: Tiles, linear: ops.Linear, height: int) -> Choice:
    if hopper.takes_codes(linear, tiles.target) or (
        height <= hopper.FEW_ROWS and tiles.takes_few_codes(linear)
    ):
        return hopper.expert_choice(height)
    if height == 128 and hopper.takes_blocks(linear, tiles.target):
        return hopper.BLOCKS
    return Choice("matmul", _matmul_tile(tiles, linear, height))


def _matmul_tile(tiles: Tiles, linear: ops.Linear, height: int) -> Tile:
    form, size = linear.format, DTYPES[operand_dtype(linear, tiles.target)].itemsize
    if size == 4:
        return {"BM": height, "BN": 32, "BK": 32, "SWAP": bool(form.group), "WARPS": 4}
    if form.group:
        width, stages = 128 if height == 128 else 64, 4 if height == 16 else 3
    elif height == 128 and size == 1 and not form.block and tiles.target.processors:
        width, stages = 256, 4
    else:
        width, stages = 64 if height == 16 else 128, 3
    depth = 32 if form.stored.segments > 1 else tiles.depth(linear, 128 // size)
    swap = bool(form.group) or (height < 64 and not form.block)
    return {
        "BM": height,
        "BN": width,
        "BK": depth,
        "SWAP": swap,
        "WARPS": min(8, width // 16),
        "STAGES": stages,
    }
