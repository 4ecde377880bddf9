"""The arguments of Hopper's own products, for linears and experts alike."""

from __future__ import annotations

from typing import Any

from sharktank_like import ops

from ...index import Size, ceil_div, round_up, smaller
from ...recorder import Function, Recorder
from ..hopper import low_bit, paired, tma
from ..hopper.products import Product
from ..tiles import Choice, Tiles
from ..tiles.hopper import decodes_e2m1
from .matrices import Interleave, decoding, groups, needs_rounding


def interleave(op: ops.Linear, choice: Choice) -> Interleave:
    """The order in which the chosen kernel gets its input. A few rows get one where that costs no launch."""
    if choice.kernel == "many_rows":
        return low_bit.MANY_ROWS_ORDER
    if choice.kernel == "few_rows" and op.format.group and needs_rounding(op):
        return low_bit.FEW_ROWS_ORDER
    return None


def _sizes(op: ops.Linear, choice: Choice, experts: int, sharing: int) -> dict[str, Any]:
    tile = dict(choice.tile)
    sizes = tile.pop("BN"), tile.pop("K_WARPS", 1), tile.pop("BUFFERS", 0)
    return {"P": Product(op.in_features, *sizes, experts, sharing, bool(interleave(op, choice)))} | tile


def constants(op: ops.Linear, choice: Choice, experts: int = 1, sharing: int = 1) -> dict[str, Any]:
    """Returns the constants of the kernels in `hopper/products.py`."""
    if op.format.group:
        e2m1 = decodes_e2m1(op.format, op.dtype)
        # Taller tiles gain nothing by that, and may share their codes through the cache.
        read_once = choice.kernel == "few_rows"
        file, matrix = "low_bit", groups(op.format, op.in_features, True, read_once)._replace(e2m1=e2m1)
    else:
        file, matrix = "fp8", decoding(op, True)["M"]
    function = Function(f"hopper.{file}.{choice.kernel}")
    return {"PRODUCTS": function, "D": matrix} | _sizes(op, choice, experts, sharing)


def launch_blocks(
    op: ops.Linear, r: Recorder, tiles: Tiles, choice: Choice, row_tiles: Size,
    experts: int = 1, sharing: int = 1, /, **arguments: Any,
) -> None:  # fmt: skip
    items = row_tiles * ceil_div(sum(op.out_features), choice.tile["BN"])
    grid = [smaller(items, tiles.target.processors)]
    r.launch("hopper.fp8.blocks", grid, **arguments, items=items, **_sizes(op, choice, experts, sharing))


def launch_paired(op: ops.Linear, r: Recorder, tiles: Tiles, choice: Choice, /, **arguments: Any) -> None:
    across = ceil_div(sum(op.out_features), choice.tile["BN"])
    items = round_up(ceil_div(arguments["rows"], paired.HEIGHT.value) * across, 2)
    # This kernel has no registers to spare for a delta that it may not need.
    arguments["delta"] = arguments.get("delta") if op.delta else None
    descriptors = r.scratch("u8", tiles.target.processors, 2, tma.DESCRIPTOR_BYTES.value)
    r.launch(
        "hopper.paired.linear", [smaller(items, tiles.target.processors)], ("descriptors", "out"),
        **arguments, descriptors=descriptors, items=items, **_sizes(op, choice, 1, 1), CLUSTER=2,
    )  # fmt: skip
