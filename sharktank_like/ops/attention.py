"""Rotary embeddings and causal attention over a paged cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import LARGEST, saturate
from ..tensors import Dim, TensorType
from .base import Op
from .batching import EXTENT, FIRST_PAGE, PAGE_LIST, POSITION, ROW_TABLE, ROWS
from .linear import Norm
from .paging import indices, put_vectors
from .pictures import FIRST_AXIS, PLACES

MASKED = -1e30


def to_cache(values: Tensor, dtype: str) -> Tensor:
    """fp8 is clamped, as its scale intends. What f16 cannot hold becomes NaN, which reaches the logits."""
    if dtype == "f16":
        values = torch.where(values.abs() > LARGEST[dtype], torch.nan, values)
    return saturate(values, dtype)


@dataclass(frozen=True)
class RopeTable(Op, name="rope_table"):
    """For each row, the cosines and then the sines of its position times each frequency."""

    frequencies: tuple[float, ...]
    #: This multiplies the cosines and sines.
    magnitude: float = 1.0
    #: These replace `frequencies` in sequences longer than `switch_length`, unless that is 0.
    long_frequencies: tuple[float, ...] = ()
    switch_length: int = 0
    #: If positions have three axes, this has the axis of each frequency, and `places` the rows' offsets.
    axes: tuple[int, ...] = ()
    optional: ClassVar[tuple[str, ...]] = ("places",)

    def inputs(self) -> dict[str, TensorType]:
        return {"rows": ROW_TABLE} | ({"places": PLACES} if self.axes else {})

    def outputs(self) -> dict[str, TensorType]:
        return {"table": TensorType((ROWS, 2 * len(self.frequencies)), "f32")}

    def reference(self, rows: Tensor, places: Tensor | None = None) -> Tensor:
        frequencies = torch.tensor([self.frequencies], device=rows.device)
        if self.switch_length:
            long = torch.tensor([self.long_frequencies], device=rows.device)
            frequencies = torch.where(rows[:, EXTENT, None] > self.switch_length, long, frequencies)
        positions = rows[:, POSITION, None]
        if places is not None:
            axes = torch.tensor(self.axes, dtype=torch.int32, device=rows.device)
            positions = positions + places.index_select(1, FIRST_AXIS + axes)
        angles = positions.float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.magnitude


@dataclass(frozen=True)
class KvCache:
    """A page has `parts` of `layers` each. A list of pages names each part, and `layer` counts on through."""

    dtype: str
    layers: int
    page_size: int
    #: The cache holds its values divided by no scale, by one for keys and values, or by one for each.
    scales: int = 0
    parts: int = 1


@dataclass(frozen=True)
class Qkv:
    """What a row of attention's input holds, and what is done to it before the scores."""

    rope_dim: int
    #: This is applied to each head of q and of k.
    norm: Norm | None = None
    #: Whether each head of v gets `norm` too, without a weight.
    norms_values: bool = False
    #: Whether each head of q is followed by a gate, whose sigmoid multiplies that head's result.
    gated: bool = False
    #: With `(growth, span)`, q is multiplied by `1 + growth * log(1 + position // span)`.
    query_growth: tuple[float, int] | None = None
    #: With 2, k and v follow q. With 1, k before its norm is also v. With 0, the cache is only read.
    kv_matrices: int = 2


@dataclass(frozen=True)
class Softmax:
    scale: float
    #: A row sees this many positions, its own included, or all of them if this is 0.
    window: int = 0
    #: The dtype of the sinks, if each head has one: a score with no value, which takes its share.
    sinks: str | None = None
    #: Unless this is 0, each score becomes `cap * tanh(score / cap)`.
    cap: float = 0.0
    #: Whether a row sees all positions below its extent, in place of those up to its own. Extents must not
    #: fall within a run, nor lie beyond its end. That of a row which is taken singly is just past the row.
    sees_ahead: bool = False


@dataclass(frozen=True)
class Attention(Op, name="attention", version=2):
    """Rotates q and k, writes k and v to the cache, and attends to what the cache then holds.

    A layer's share of a page is `[2, kv_heads, page_size, head_dim]`. Nothing before the window is read.
    Padding rows give zeros and may write to page 0.

    `decode_rows` changes no result: it tells kernels how many leading rows to take one at a time.
    `kernels.recorder.single_rows_of` reads it.
    """

    heads: int
    kv_heads: int
    head_dim: int
    dtype: str
    qkv: Qkv
    softmax: Softmax
    cache: KvCache
    scalars: ClassVar[tuple[str, ...]] = ("layer", "decode_rows")
    optional: ClassVar[tuple[str, ...]] = ("q_norm", "k_norm", "kv_scale", "sinks")

    @property
    def writes_cache(self) -> bool:
        return self.qkv.kv_matrices > 0

    @property
    def query_slots(self) -> int:
        return self.heads * (1 + self.qkv.gated)

    @property
    def slots(self) -> int:
        """The heads in a row of `qkv`."""
        return self.query_slots + self.qkv.kv_matrices * self.kv_heads

    @property
    def cache_type(self) -> TensorType:
        page = self.cache.parts * self.cache.layers * 2 * self.kv_heads * self.cache.page_size * self.head_dim
        return TensorType((Dim("pool"), page), self.cache.dtype)

    def inputs(self) -> dict[str, TensorType]:
        types = {
            "qkv": TensorType((ROWS, self.slots * self.head_dim), self.dtype),
            "rope": TensorType((ROWS, self.qkv.rope_dim), "f32"),
            "rows": ROW_TABLE,
            "pages": PAGE_LIST,
            "cache": self.cache_type,
        }
        if self.qkv.norm:
            names = ("q_norm", "k_norm") if self.qkv.kv_matrices else ("q_norm",)
            types |= dict.fromkeys(names, TensorType((self.head_dim,), self.qkv.norm.dtype))
        if self.cache.scales:
            types["kv_scale"] = TensorType(() if self.cache.scales == 1 else (2,), "f32")
        if self.softmax.sinks:
            types["sinks"] = TensorType((self.heads,), self.softmax.sinks)
        return types

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.heads * self.head_dim), self.dtype), "cache": self.cache_type}

    def queries(self, operands: dict[str, Tensor]) -> Tensor:
        """`[rows, heads, head_dim]` in f32, after the norm and RoPE."""
        q = (
            operands["qkv"]
            .float()
            .unflatten(1, (-1, self.head_dim))[:, : self.query_slots : 1 + self.qkv.gated]
        )
        if self.qkv.norm:
            q = self.qkv.norm.apply(q, operands["q_norm"])
        if self.qkv.query_growth:
            spans = operands["rows"][:, POSITION, None, None].clamp(min=0) // self.qkv.query_growth[1]
            q = q * (1 + self.qkv.query_growth[0] * (1 + spans.float()).log())
        return self._rotate(q, operands["rope"])

    def keys_and_values(self, operands: dict[str, Tensor]) -> Tensor:
        """Returns `[rows, 2, kv_heads, head_dim]` in f32, as the cache is to hold them."""
        heads = operands["qkv"].float().unflatten(1, (-1, self.head_dim))[:, self.query_slots :]
        k, v = heads[:, : self.kv_heads], heads[:, (self.qkv.kv_matrices - 1) * self.kv_heads :]
        if self.qkv.norm:
            k = self.qkv.norm.apply(k, operands["k_norm"])
            v = self.qkv.norm.apply(v, v.new_ones(self.head_dim)) if self.qkv.norms_values else v
        return torch.stack([self._rotate(k, operands["rope"]), v], dim=1)

    def reference(self, layer: int, decode_rows: int, **operands: Tensor) -> tuple[Tensor, Tensor]:
        rows, pages, cache = operands["rows"], operands["pages"], operands["cache"]
        kv_scale = operands["kv_scale"].reshape(-1, 1, 1) if self.cache.scales else None
        # The cache as one list of head vectors. Slicing the layer out first would copy the pool.
        q, vectors = self.queries(operands), cache.view(-1, self.head_dim)
        live, position = rows[:, POSITION] >= 0, rows[:, POSITION].clamp(min=0)
        first_page, place = rows[:, FIRST_PAGE] // self.cache.parts, torch.zeros_like(pages[:1]) + layer
        if self.cache.parts > 1:
            own = indices(pages.shape[0] // self.cache.parts, pages) * self.cache.parts
            own = own + place // self.cache.layers
            pages, place = pages.index_select(0, own), place % self.cache.layers
        if self.qkv.kv_matrices:
            page = pages.index_select(0, first_page + position // self.cache.page_size) * live
            written = self._vector_ids(page, position % self.cache.page_size, place)
            fresh = self.keys_and_values(operands)
            fresh = to_cache(fresh if kv_scale is None else fresh / kv_scale, self.cache.dtype).flatten(0, 2)
            vectors = put_vectors(vectors, written.flatten(), fresh, pages)

        # The batch's pages as one run of keys, of which each row sees its own sequence's part.
        slots = indices(pages.shape[0] * self.cache.page_size, pages)
        read = self._vector_ids(
            pages.index_select(0, slots // self.cache.page_size), slots % self.cache.page_size, place
        )
        held = F.embedding(read, vectors).float().unflatten(1, (2, self.kv_heads))
        if kv_scale is not None:
            held = held * kv_scale
        first = first_page[:, None] * self.cache.page_size
        last = first + rows[:, POSITION, None]
        end = first + rows[:, EXTENT, None] if self.softmax.sees_ahead else last + 1
        visible = (slots >= first) & (slots < end)
        if self.softmax.window:
            visible = visible & (slots > last - self.softmax.window)
        out = self._attend(q, held[:, 0], held[:, 1], visible, operands.get("sinks")) * live[:, None]
        if self.qkv.gated:
            gates = operands["qkv"].unflatten(1, (-1, self.head_dim))[:, 1 : self.query_slots : 2]
            out = out * gates.flatten(1).float().sigmoid()
        return out.to(operands["qkv"].dtype), vectors.view(cache.shape)

    def _rotate(self, x: Tensor, table: Tensor) -> Tensor:
        half = self.qkv.rope_dim // 2
        cos, sin = table[:, None, :half], table[:, None, half:]
        low, high = x[..., :half], x[..., half : self.qkv.rope_dim]
        rest = [x[..., self.qkv.rope_dim :]] if self.qkv.rope_dim < self.head_dim else []
        return torch.cat([low * cos - high * sin, high * cos + low * sin, *rest], dim=-1)

    def _vector_ids(self, page: Tensor, slot: Tensor, layer: Tensor) -> Tensor:
        """`[len(page), 2 * kv_heads]`: where a token's keys and values are."""
        planes = 2 * self.kv_heads
        plane = (page[:, None] * self.cache.layers + layer) * planes + indices(planes, page)
        return plane * self.cache.page_size + slot[:, None]

    def _attend(
        self, q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor | None
    ) -> Tensor:
        group = self.heads // self.kv_heads
        # A weight of zero would not remove a NaN. Moved to its key, it spoils only the rows that see it.
        finite = values.abs() < torch.inf
        keys, values = torch.where(finite, keys, torch.nan), torch.where(finite, values, 0.0)
        keys, values = (x.permute(1, 0, 2)[:, None].expand(-1, group, -1, -1) for x in (keys, values))
        scores = torch.bmm(q.permute(1, 0, 2), keys.flatten(0, 1).transpose(1, 2)) * self.softmax.scale
        if self.softmax.cap:
            scores = self.softmax.cap * (scores / self.softmax.cap).tanh()
        scores = torch.where(visible, scores, MASKED)
        weights = torch.softmax(scores, dim=-1)
        if sinks is not None:
            best = scores.amax(-1, keepdim=True)
            total = (scores - best).exp().sum(-1, keepdim=True)
            weights = weights * torch.sigmoid(best + total.log() - sinks.float()[:, None, None])
        return torch.bmm(weights, values.flatten(0, 1)).permute(1, 0, 2).flatten(1)
