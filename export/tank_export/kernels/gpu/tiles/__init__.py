"""Tile sizes: from the target's table where it has the shape, and otherwise from rules of thumb.

The tables are `<target>.json` in this folder, and the user's own from `tank tune`.
"""

from __future__ import annotations

import math
from pathlib import Path

import msgspec
from triton import knobs, next_power_of_2

from sharktank_like.ops import Attention, Linear
from sharktank_like.tensors import DTYPES, FP8
from tank_runtime.errors import OptionError

from ....disk.cache_folder import tile_table
from ....targets import Target
from . import hopper
from .choice import Choice, Choices, Tile, is_narrow, power_below

__all__ = ["Choice", "Tile", "Tiles"]

TABLES = Path(__file__).parent
#: Unless it `has_ladder`, a linear has a kernel for each of these: the most rows, None being any number.
ROW_LIMITS = (1, 16, 64, 256, None)
#: A matrix of more bytes is not widened. That is an LM head, which rarely has many rows.
_MOST_WIDENED = 2**28
#: For fp8 products on a chip of known size: BM, BN, BK, WARPS and STAGES, and the most rows that they suit.
_LADDER = (
    ((16, 64, 512, 4, 4), 16),
    ((32, 64, 256, 4, 7), 128),
    ((64, 64, 256, 4, 6), math.inf),
    ((64, 128, 256, 4, 4), math.inf),
    ((128, 128, 128, 8, 6), math.inf),
)


#: For codes in groups, by the most rows: BM, BN, BK, and the most programs that splitting K may give.
_GROUPED_TILES = {
    16: (16, 64, 128, 512),
    64: (64, 64, 128, 384),
    256: (128, 128, 64, 128),
    None: (128, 128, 64, 0),
}


def read_table(path: Path) -> dict[str, Tile]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Tile]) if path.exists() else {}
    except msgspec.DecodeError as error:
        raise OptionError(
            f"{path} is not a table of tiles: {error}. Remove it, or run `tank tune`."
        ) from None


def operand_dtype(op: Linear, target: Target) -> str:
    """The type in which the tensor cores get the rows."""
    if op.format.activations == "wide":
        return op.dtype
    return op.format.storage if target.fp8_units else "f16"


def has_ladder(op: Linear, target: Target) -> bool:
    """Whether its tiles for several rows follow from its shape, and need no tuning."""
    return (
        bool(target.processors)
        and operand_dtype(op, target) in FP8
        and (op.format.block or (128, 128)) == (128, 128)
    )


def swaps(op: Linear, target: Target, tile: Tile) -> bool:
    """Whether the weights are the left operand. Hopper takes 64 rows of that from registers."""
    return bool(op.format.group) or (has_ladder(op, target) and tile["BM"] < 64 <= tile["BN"])


def widens(op: Linear) -> bool:
    """Whether a product with any number of rows first decodes the matrix into scratch memory."""
    packed = op.format.group or op.format.stored.segments > 1
    return bool(packed) and sum(op.out_features) * op.in_features * DTYPES[op.dtype].itemsize <= _MOST_WIDENED


def linear_key(op: Linear, target: Target, limit: int | None) -> str:
    rows = op.dtype if limit == 1 else operand_dtype(op, target)
    kind = f"{op.format.storage}{' blocks' if op.format.block else ''} by {rows}"
    return f"linear {sum(op.out_features)}x{op.in_features} {kind}, rows {limit or 'any'}"


def attention_key(op: Attention, kernel: str) -> str:
    return f"{kernel} {op.heads}/{op.kv_heads}x{op.head_dim} {op.cache.dtype}"


class Tiles:
    def __init__(self, target: Target, table: dict[str, Tile] | None = None) -> None:
        self.target = target
        #: Whether kernels may use PTX of their own. Triton's interpreter cannot run it.
        self.inline_ptx = target.runs_on.object_kind == "ptx" and not knobs.runtime.interpret
        self.table = (
            table
            if table is not None
            else read_table(TABLES / f"{target.name}.json") | read_table(tile_table(target.name))
        )

    def linear(self, op: Linear, limit: int | None) -> Tile:
        if tile := self.table.get(linear_key(op, self.target, limit)):
            return tile
        if op.format.group:
            return self._grouped_matvec(op) if limit == 1 else self._grouped_matmul(op, limit)
        return self._matvec(op) if limit == 1 else self._matmul(op, limit)

    def choices(self, op: Linear) -> Choices:
        """The kernel for each number of rows."""
        choices: Choices = {1: Choice("matvec", self.linear(op, 1))}
        if hopper.takes_codes(op, self.target):
            choices |= hopper.code_choices(op)
        else:
            if self.takes_few_codes(op):
                choices |= {limit: hopper.few_rows(op, limit) for limit in (8, hopper.FEW_ROWS)}
            elif op.format.group:
                # Two rows share the decoding, which is most of the work. Other formats gain nothing by that.
                choices[2] = choices[1]
            elif hopper.takes_few_fp8_rows(op, self.target):
                choices[8] = hopper.few_rows(op, 8)
            choices |= {
                n: Choice("matmul", tile) for n, tile in self._matmuls(op).items() if n not in choices
            }
        if widens(op):
            choices[None] = Choice("widened", {})
        elif hopper.takes_blocks(op, self.target):
            choices[None] = hopper.BLOCKS
        elif hopper.takes_pairs(op, self.target):
            return hopper.with_pairs(op, self.target, choices)
        return choices

    def takes_few_codes(self, op: Linear) -> bool:
        """Hopper's kernel for a few rows of codes needs only `mma`, which every NVIDIA target has."""
        return self.inline_ptx and bool(op.format.group) and op.dtype != "f32"

    def wide_rows(self, op: Linear) -> int:
        """The most rows that it multiplies without rounding them to fp8."""
        return max(
            limit or 0 for limit, each in self.choices(op).items() if each.kernel in ("matvec", "few_rows")
        )

    def _matmuls(self, op: Linear) -> dict[int | None, Tile]:
        limits = ROW_LIMITS[1:]
        tuned = any(linear_key(op, self.target, limit) in self.table for limit in limits)
        if has_ladder(op, self.target) and not tuned:
            return self._ladder(op)
        tiles: dict[int | None, Tile] = {}
        for limit in limits:
            tile = self.linear(op, limit)
            if tile["BM"] == limit == 256:
                tiles[128] = tile | {"BM": 128}
            tiles[limit] = tile
        return tiles

    def _ladder(self, op: Linear) -> dict[int | None, Tile]:
        """The fastest tile is the smallest one whose programs all run at once."""
        total, tiles = sum(op.out_features), {}
        for sizes, most in _LADDER:
            height, width = sizes[:2]
            at_once = self.target.processors // math.ceil(total / width)
            # If they must take turns, two smaller programs on a processor hide each other's start and end.
            shared = (height, width, 256, 4, 4) if not at_once and height < 64 else sizes
            tiles[int(min(most, height * max(1, at_once)))] = shared
        largest = (128, 256, 128, 8, 4) if total > 8192 else (256, 128, 128, 8, 4)
        if op.format.block:
            largest = (128, 128, 128, 8, 4)
        return {
            limit: {
                "BM": m,
                "BN": n,
                "BK": self.depth(op, k),
                "SPLITS": 1,
                "WARPS": warps,
                "STAGES": stages * k // self.depth(op, k),
            }
            for limit, (m, n, k, warps, stages) in (*tiles.items(), (None, largest))
        }

    def attention(self, op: Attention, kernel: str) -> Tile:
        """`kernel` is "prefill", or for single rows "decode" (few keys in all) or "batch" (many)."""
        if tile := self.table.get(attention_key(op, kernel)):
            return tile
        head_bytes = next_power_of_2(op.head_dim) * max(2, DTYPES[op.cache.dtype].itemsize)
        keys = max(16, min(64, self.target.shared_memory // (8 * head_bytes)))
        keys = power_below(keys)
        stages = 2 if 128 * head_bytes <= self.target.shared_memory or op.head_dim <= 256 else 1
        if kernel != "prefill":
            return {"BN": keys, "PROGRAMS": 256 if kernel == "decode" else 512, "WARPS": 4, "STAGES": stages}
        if op.cache.dtype == "f32":
            return {"BM": 16, "BN": 16, "WARPS": 4, "STAGES": 1}
        if op.head_dim > 256:
            return {"BM": 16 * stages, "BN": keys, "WARPS": 4 * stages, "STAGES": stages}
        return {"BM": 64, "BN": keys, "WARPS": 4, "STAGES": 2}

    def _grouped_matvec(self, op: Linear) -> Tile:
        """A thread takes 32 inputs of 4 rows at a time, and about 2**16 threads keep the memory busy."""
        width = 32 if op.gate else 16
        depth = min(
            power_below(2**23 // sum(op.out_features)), next_power_of_2(op.in_features), 2**16 // width
        )
        depth = max(depth, 2**14 // width)
        return {"BN": width, "BK": depth, "UNROLL": 1, "WARPS": width * depth // 128 // self.target.wave_size}

    def _grouped_matmul(self, op: Linear, limit: int | None) -> Tile:
        """Decoding is slow enough that a narrow matrix needs its K split, to give each processor work."""
        if op.dtype == "f32":
            return {"BM": 16 if limit == 16 else 32, "BN": 32, "BK": 32, "SPLITS": 1, "WARPS": 4}
        height, width, depth, programs = _GROUPED_TILES[limit]
        splits = min(programs // math.ceil(sum(op.out_features) / width), op.in_features // 1024)
        tile = {"BM": height, "BN": width, "BK": depth, "SPLITS": power_below(splits)}
        return tile | {"WARPS": width // 16, "STAGES": 3}

    def _matvec(self, op: Linear) -> Tile:
        span = op.in_features // op.format.stored.segments
        depth = min(8 * 4 * self.target.wave_size, max(256, next_power_of_2(span)))
        width, unroll, total = 4, 2, sum(op.out_features)
        if self.target.processors and op.format.stored.segments == 1:
            # A short matrix needs more threads a row to fill the chip, and a large one gains from long reads.
            if span % (2 * depth) == 0 and (total <= 2048 or (total > 8192 and span >= 4096)):
                depth *= 2
            # These were faster on an H100, except in a narrow head and where a long row ends within a step.
            if (op.out_dtype != "f32" or span >= 4096) and (span % depth == 0 or span < 2 * depth):
                width, unroll = (4, 2 if op.gate else 1) if op.format.storage in FP8 else (2, 1)
        warps = max(1, depth // 8 // self.target.wave_size)
        return {"BN": width, "BK": depth, "UNROLL": unroll, "WARPS": warps}

    def _matmul(self, op: Linear, limit: int | None) -> Tile:
        rows = operand_dtype(op, self.target)
        if rows == "f32":
            return {
                "BM": 16 if limit == 16 else 32,
                "BN": 32,
                "BK": self.depth(op, 16),
                "SPLITS": 1,
                "WARPS": 4,
            }
        if is_narrow(op):
            limit = 16
        wide_enough = sum(op.out_features) >= 128 * 64
        height, width = {16: (16, 32), 64: (64, 64 if wide_enough else 32), 256: (64, 64), None: (128, 128)}[
            limit
        ]
        depth = self.depth(op, (256 if limit in (16, 64) else 128) // (1 if rows in FP8 else 2))
        stored = op.format.stored
        depth = 32 if stored.segments > 1 else depth
        weights = stored.planes * width * DTYPES[stored.dtype].itemsize
        stage = depth * (stored.segments * height * DTYPES[rows].itemsize + weights)
        stages = max(2, min(4, self.target.shared_memory // stage - 1))
        warps = 8 if height * width > 64 * 128 else 4
        return {"BM": height, "BN": width, "BK": depth, "SPLITS": 1, "WARPS": warps, "STAGES": stages}

    @staticmethod
    def depth(op: Linear, wanted: int) -> int:
        """One step along K stays within one block of scales."""
        return math.gcd(wanted, op.format.block[1]) if op.format.block else wanted
