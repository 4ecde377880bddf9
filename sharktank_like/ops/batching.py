"""The rows of a ragged batch, and the ops that make them from a rectangular one.

Each token of a step is one row. A sequence's rows are adjacent, at consecutive positions. Those beyond its
known length are proposals.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..tensors import Dim, TensorType
from .base import Op

#: A row: the token; its position (-1 marks padding); where its sequence's page list starts in `pages`;
#: its adapter slot (-1 for none); and the length of its whole sequence as known so far.
TOKEN, POSITION, FIRST_PAGE, ADAPTER, EXTENT = range(5)
ROW_FIELDS = 5
ROWS = Dim("rows")
ROW_TABLE = TensorType((ROWS, ROW_FIELDS), "i32")
PAGE_LIST = TensorType((Dim("pages"),), "i32")


def _ragged(
    tokens: Tensor, positions: Tensor, lengths: Tensor, block_ids: Tensor, parts: int
) -> tuple[Tensor, ...]:
    lengths = lengths[:, None]
    block_ids = (block_ids[..., None] * parts + torch.arange(parts, device=tokens.device)).flatten(1)
    zero = tokens * 0
    first_page = torch.arange(tokens.shape[0], device=tokens.device)[:, None] * block_ids.shape[1]
    live = positions + zero < lengths
    columns = [tokens * live, (positions + 1) * live - 1, zero + first_page, zero - 1, zero + lengths]
    rows = torch.stack(columns, dim=-1).flatten(0, 1).int()
    return rows, block_ids.flatten().int(), torch.arange(rows.shape[0], device=rows.device).int()


@dataclass(frozen=True)
class PrefillRows(Op, name="prefill_rows"):
    """The rows, page list and output rows for the arguments of `prefill_bsN`."""

    batch: int
    #: A page has this many parts.
    parts: int = 1

    def inputs(self) -> dict[str, TensorType]:
        return {
            "tokens": TensorType((self.batch, Dim("length")), "i64"),
            "seq_lens": TensorType((self.batch,), "i64"),
            "seq_block_ids": TensorType((self.batch, Dim("blocks")), "i64"),
        }

    def outputs(self) -> dict[str, TensorType]:
        return {
            "rows": TensorType((Dim("length", self.batch), ROW_FIELDS), "i32"),
            "pages": TensorType((Dim("blocks", self.batch * self.parts),), "i32"),
            "outputs": TensorType((Dim("length", self.batch),), "i32"),
        }

    def reference(self, tokens: Tensor, seq_lens: Tensor, seq_block_ids: Tensor) -> tuple[Tensor, ...]:
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        return _ragged(tokens, positions, seq_lens, seq_block_ids, self.parts)


@dataclass(frozen=True)
class DecodeRows(Op, name="decode_rows"):
    """The rows, page list and output rows for the arguments of `decode_bsN`."""

    batch: int
    #: A page has this many parts.
    parts: int = 1

    def inputs(self) -> dict[str, TensorType]:
        return {
            "tokens": TensorType((self.batch, 1), "i64"),
            "seq_lens": TensorType((self.batch,), "i64"),
            "start_positions": TensorType((self.batch,), "i64"),
            "seq_block_ids": TensorType((self.batch, Dim("blocks")), "i64"),
        }

    def outputs(self) -> dict[str, TensorType]:
        return {
            "rows": TensorType((self.batch, ROW_FIELDS), "i32"),
            "pages": TensorType((Dim("blocks", self.batch * self.parts),), "i32"),
            "outputs": TensorType((self.batch,), "i32"),
        }

    def reference(
        self, tokens: Tensor, seq_lens: Tensor, start_positions: Tensor, seq_block_ids: Tensor
    ) -> tuple[Tensor, ...]:
        return _ragged(tokens, start_positions[:, None], seq_lens, seq_block_ids, self.parts)


@dataclass(frozen=True)
class Feed(Op, name="feed"):
    """The rows, with `tokens[i]` for each token that is `~i`. So a step can follow one not yet read."""

    def inputs(self) -> dict[str, TensorType]:
        return {"rows": ROW_TABLE, "tokens": TensorType((Dim("tokens"),), "i32")}

    def outputs(self) -> dict[str, TensorType]:
        return {"out": ROW_TABLE}

    def reference(self, rows: Tensor, tokens: Tensor) -> Tensor:
        given = rows[:, TOKEN]
        fed = torch.where(given < 0, tokens.index_select(0, (-1 - given).clamp(min=0)), given)
        return torch.cat([fed[:, None], rows[:, 1:]], 1)


@dataclass(frozen=True)
class TakeRows(Op, name="take_rows"):
    """`x[indices]`: the rows whose logits are wanted."""

    width: int
    dtype: str

    def inputs(self) -> dict[str, TensorType]:
        return {
            "x": TensorType((ROWS, self.width), self.dtype),
            "indices": TensorType((Dim("taken"),), "i32"),
        }

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((Dim("taken"), self.width), self.dtype)}

    def reference(self, x: Tensor, indices: Tensor) -> Tensor:
        return torch.nn.functional.embedding(indices.long(), x)
