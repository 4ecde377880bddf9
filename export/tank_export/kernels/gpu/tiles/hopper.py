"""Which ops Hopper's own kernels take, and their tiles. The rules were fitted on an H100."""

from __future__ import annotations

import math

from sharktank_like import ops
from sharktank_like.formats import WeightFormat
from sharktank_like.formats.fp4 import MXFP4
from sharktank_like.tensors import DTYPES, FP8

from ....targets import Target
from ...index import Size, larger, round_up, smaller
from .choice import Choice, Choices, Tile, is_narrow, power_below

#: Up to this many rows are multiplied by `mma`, and more by `wgmma`.
FEW_ROWS = 16
BLOCKS = Choice("blocks", {"BN": 256, "BUFFERS": 4, "COPY_REGISTERS": 56, "WARPS": 4})
#: A shorter window leaves too few tiles of keys to overlap.
_LEAST_WINDOW = 256
#: Merging the splits of a prompt's attention costs about as much as a split of so many keys.
_SPLIT_KEYS = 1024
#: The most scratch memory for a prompt's widened keys and values.
_WIDENED_BYTES = 2**28
#: A step with fewer rows of prompts gains nothing by that copy.
_WIDENING_ROWS = 768


def takes_codes(op: ops.Linear, target: Target) -> bool:
    return target.warpgroups and bool(op.format.group) and op.dtype != "f32"


def decodes_e2m1(form: WeightFormat, dtype: str) -> bool:
    """Whether its products of several rows can use `decoders/e2m1.py`. A mat-vec has only the table."""
    return bool(form.group) and form.grouped.table == MXFP4.table and dtype == "bf16"


def takes_few_fp8_rows(op: ops.Linear, target: Target) -> bool:
    """Where a norm needs a kernel anyway, a large matrix under row scales is faster with rounded rows."""
    fits = op.in_features % 16 == 0 and (op.format.block or (0, 0))[1] % 128 == 0
    rounds = op.norm is not None and op.format.activations != "wide" and op.format.block is None
    gains = not rounds or sum(op.out_features) <= 8192
    return target.warpgroups and op.format.storage == "fp8_fn" and op.dtype != "f32" and fits and gains


def takes_blocks(op: ops.Linear, target: Target) -> bool:
    whole = all(size % 128 == 0 for size in (op.in_features, *op.out_features))
    return target.warpgroups and op.format.block == (128, 128) and op.format.activations != "wide" and whole


def takes_pairs(op: ops.Linear, target: Target) -> bool:
    """The tensor cores must take the weights as they are stored, and the TMA needs rows of whole vectors."""
    form, narrow = op.format, is_narrow(op)
    plain = form.storage == (op.dtype if form.activations == "wide" else "fp8_fn") and not form.block
    return target.warpgroups and plain and form.storage != "f32" and op.in_features % 16 == 0 and not narrow


def with_pairs(op: ops.Linear, target: Target, choices: Choices) -> Choices:
    """Gives `paired` the rows that fill the chip with its tiles. Narrower tiles fill it sooner."""

    def paired(width: int) -> Choice:
        return Choice("paired", {"BN": width, "BUFFERS": 1536 // (128 + width), "WARPS": 4})

    outputs = sum(op.out_features)
    kept = {limit: choice for limit, choice in choices.items() if limit}
    if outputs >= 128 * target.processors:
        kept = {limit: choice for limit, choice in kept.items() if limit <= 64}
    if (one_wave := target.processors // math.ceil(outputs / 128) * 128) > max(kept):
        kept[one_wave] = paired(128)
    return dict([*kept.items(), (None, paired(256))])


def code_choices(op: ops.Linear) -> Choices:
    return {
        limit: few_rows(op, limit) if limit and limit <= FEW_ROWS else _many_rows(op, limit)
        for limit in (8, FEW_ROWS, 32, 64, 128, 256, None)
    }


def few_rows(op: ops.Linear, height: int) -> Choice:
    """About 4,000 warps keep the memory busy. A wider tile reads the input less often."""
    outputs = sum(op.out_features)
    width = 32 if outputs > 8192 or (height > 8 and outputs > 2048) else 16
    least, most = 2 if height <= 8 else 1, 16 if op.format.group else 8
    warps = min(most, max(least, power_below(4096 * width // outputs)), power_below(op.in_features // 512))
    tile = {"BM": height, "BN": width, "SPLITS": 1}
    if height > 8 and outputs > 16384 and op.format.grouped.bits >= 4 and not op.format.grouped.table:
        # With two warps all programs run at once. The plainest decoder has the registers to read ahead.
        plain = op.format.grouped.bits == 4 and len(op.format.grouped.factors) == 1 and op.dtype == "bf16"
        warps, tile["BUFFERS"] = min(warps, 2), 1 + plain
    return Choice("few_rows", tile | {"K_WARPS": warps, "WARPS": warps})


def _many_rows(op: ops.Linear, limit: int | None) -> Choice:
    """K is split until there are about as many programs as fit the chip at once."""
    height = min(limit or 128, 128)
    programs = math.ceil(sum(op.out_features) / 64) * ((limit or 2**20) // height)
    splits = power_below(min((512 if height < 128 else 256) // programs, op.in_features // 512, 8))
    buffers = 3 if limit in (64, 128) else 2
    return Choice("many_rows", {"BM": height, "BN": 64, "BUFFERS": buffers, "WARPS": 4, "SPLITS": splits})


def expert_choice(height: int) -> Choice:
    if height <= FEW_ROWS:
        return Choice("few_rows", {"BN": 128, "WARPS": 4})
    return Choice("many_rows", {"BN": 64, "BUFFERS": 2, "WARPS": 4})


def takes_single_rows(op: ops.Attention, target: Target) -> bool:
    """Wider heads, or more of them, would not fit the registers of `hopper/decode.py`."""
    fits = op.head_dim in (64, 128) and op.heads <= 16 * op.kv_heads and op.cache.page_size % 16 == 0
    return target.warpgroups and fits and not op.softmax.cap and "f32" not in (op.dtype, op.cache.dtype)


def decode_tile(op: ops.Attention, target: Target, kind: str) -> Tile:
    """For "decode" a processor has one large program, and for "batch" as many small ones as fit it."""
    vector = op.head_dim * DTYPES[op.cache.dtype].itemsize
    read, warps, each = (4096, 8, 1) if kind == "decode" else (2048, 4, 4) if vector <= 128 else (4096, 2, 6)
    keys = math.gcd(op.cache.page_size, read // vector, 32)
    return {"BN": keys, "PROGRAMS": each * target.processors, "WARPS": warps}


def latent_tile(op: ops.LatentAttention, target: Target) -> Tile | None:
    """None if the kernel does not take this op. Every published model has these sizes."""
    piece = math.gcd(op.cache.page_size, 64)
    fits = (
        (op.latent_dim, op.rope_dim) == (512, 64) and "f32" not in (op.dtype, op.cache.dtype) and piece >= 16
    )
    if not (target.warpgroups and fits) or op.picked:
        return None
    return {"PIECE": piece, "COPY_REGISTERS": 96, "WARPS": 4}


def attention_tile(op: ops.Attention, target: Target) -> Tile | None:
    """None if the kernel does not take this op."""
    rows, keys = 64 if op.head_dim > 256 else 128, 2**14 // max(128, op.head_dim)
    piece = math.gcd(op.cache.page_size, keys)
    fits = op.head_dim in (64, 128, 256, 512) and "f32" not in (op.dtype, op.cache.dtype) and piece >= 16
    if not (target.warpgroups and fits) or op.softmax.cap or 0 < op.softmax.window < _LEAST_WINDOW:
        return None
    # Widening fp8 keys takes registers from the warps that attend, which need the most for heads of 256.
    registers = (88 if op.head_dim == 256 else 104) if op.cache.dtype.startswith("fp8") else 56
    return {"BM": rows, "BN": keys, "PIECE": piece, "BUFFERS": 2, "COPY_REGISTERS": registers, "WARPS": 4}


def widens_keys(op: ops.Attention) -> bool:
    return op.cache.dtype in FP8 and not op.softmax.window


def widened_tiles(op: ops.Attention, tile: Tile, rows: Size, pages: Size) -> Size:
    """The most tiles of keys that `hopper/widening.py` copies, for so many `rows` of prompts."""
    listed = pages // op.cache.parts * op.cache.page_size // tile["BN"]
    most = _WIDENED_BYTES // (4 * op.kv_heads * op.head_dim * tile["BN"])
    return smaller(1, rows // _WIDENING_ROWS) * smaller(listed, most)


def key_splits(op: ops.Attention, target: Target, items: Size, pages: Size, most: int) -> Size:
    """A short prompt after a long context has too few `items` for the chip, so several share its keys."""
    if op.softmax.window:
        return 1
    keys = pages // op.cache.parts * op.cache.page_size
    idle = 85 * round_up(items, target.processors) - 100 * items
    pays = larger(0, smaller(1, smaller(idle, keys // (4 * _SPLIT_KEYS))))
    return larger(1, pays * smaller(most, smaller(3 * target.processors // items, keys // _SPLIT_KEYS)))
