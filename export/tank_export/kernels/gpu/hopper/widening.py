"""Widens a long prompt's keys and values from an fp8 cache once, for all the programs that attend to them.

Each program would otherwise do that for itself, which holds up its products. The copy has the oldest whole
tiles of one sequence, as `[tiles, kv_heads, 2, BN, head_dim]`. Everything else still comes from the pages.
"""

import triton
import triton.language as tl

from ..attention import key_offsets, own_pages
from ..rows import FIRST_PAGE, POSITION, ROW_FIELDS

#: The copy costs about as much as it saves for a prompt with this many rows in the step.
LEAST_ROWS = tl.constexpr(512)


@triton.jit
def long_prompt(rows, first_row, row_count, most_tiles, BN: tl.constexpr):
    """The first page of the prompt in the middle of the rows, and how many of its tiles are widened."""
    middle = (first_row + row_count) // 2
    early = rows + tl.maximum(middle - LEAST_ROWS // 2, first_row) * ROW_FIELDS
    late = rows + tl.minimum(middle + LEAST_ROWS // 2, row_count - 1) * ROW_FIELDS
    first_page, position = tl.load(late + FIRST_PAGE), tl.load(late + POSITION)
    is_one_run = (tl.load(early + FIRST_PAGE) == first_page) & (position >= 0)
    return first_page, tl.where(is_one_run, tl.minimum(position // BN, most_tiles), 0)


@triton.jit
def widen(rows, pages, cache, out, layer, first_row, row_count, S: tl.constexpr, BN: tl.constexpr):
    kv_head, tile = tl.program_id(0), tl.program_id(1)
    first_page, tiles = long_prompt(rows, first_row, row_count, tl.num_programs(1), BN)
    if tile < tiles:
        pages, layer = own_pages(pages + first_page, layer, S)
        t, d = tl.arange(0, BN)[:, None], tl.arange(0, S.head_dim)[None, :]
        page = tl.load(pages + (tile * BN + t) // S.page_size * S.page_parts)
        keys = cache + key_offsets(page, tile * BN + t, layer, kv_head, S) + d
        codes = tl.load(keys), tl.load(keys + S.kv_heads * S.page_size * S.head_dim)
        for i in tl.static_range(2):
            at = (((tile * S.kv_heads + kv_head) * 2 + i) * BN + t) * S.head_dim + d
            tl.store(out + at, codes[i].to(tl.float16))
