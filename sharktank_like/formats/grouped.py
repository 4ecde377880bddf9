"""Codes of 2 to 8 bits in groups along a row: the one layout of all integer and table formats.

    weight = unit * scale * outer_scale * (table[code] - zero) - minimum * outer_minimum

A format says which of those five *factors* it stores, so kernels need no code for any one format.

A *tile* is 16 rows, and a matrix is padded to whole tiles. Both of its tensors have one row a tile, in which
the same element of the 16 rows lies side by side:

- Codes are `[inputs / 32, bits, 16]` words. The 32 inputs of a *chunk* form 8 *quads* of 4 codes, one in each
  byte of a word. Quad `4h + t` has the inputs `16h + 2t + (0, 1, 8, 9)`, as a thread of a GPU's matrix unit
  does. A plane of `b` bits takes `b` words, and has quad `j` in word `j % b`, from bit `j // b * b` of each
  byte. Codes of 3, 5 and 6 bits have a low plane and then a high one.
- Scales are bytes: each factor in turn, as `[groups, 16]`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import DTYPES, UNQUANTIZED, TensorType
from .base import Storage

TILE, CHUNK, WHOLE_ROW = 16, 32, 2**30
ROLES = ("scale", "outer_scale", "zero", "minimum", "outer_minimum")
#: A factor is a float, or one of these. "e8m0" is a power of two.
#: "low4" and "high4" are the halves of one byte, in that order.
_BYTES = ("u8", "i8", "e8m0", "low4", "high4")
#: Random weights get this middling value for each kind of small scale. The second number is its byte.
_TYPICAL = {"u8": (32, 32), "i8": (32, 32), "low4": (8, 0x88), "fp8_fn": (1, 0x38)}


class Factor(NamedTuple):
    role: str
    dtype: str
    #: One value covers this many inputs, or the matrix's group if it is 0.
    span: int = 0


class Run(NamedTuple):
    """Where a factor lies among a tile's bytes."""

    dtype: str
    span: int
    start: int
    end: int


@dataclass(frozen=True, kw_only=True)
class Grouped(Storage):
    dtype: str = "i32"
    scale_dtype: str | None = "u8"
    decoder: str = "grouped"
    scalings: tuple[str, ...] = ("group",)
    activations: tuple[str, ...] = ("wide", "int8")
    bits: int
    factors: tuple[Factor, ...]
    #: If this is 0, each matrix chooses its own group size.
    group: int = 0
    #: A format that stores no zero points uses this one.
    zero: int = 0
    #: A 4-bit format may look its codes up in a table, of unsigned bytes or of floats. Otherwise a code
    #: stands for itself.
    table: tuple[float, ...] = ()
    unit: float = 1.0

    @property
    def low_bits(self) -> int:
        return 1 << (self.bits.bit_length() - 1)

    @property
    def largest_code(self) -> int:
        return max(self.byte_table, default=2**self.bits - 1)

    @property
    def byte_table(self) -> bytes:
        """The table, if it is of bytes. Only then can kernels multiply codes as integers."""
        return bytes(map(int, self.table)) if all(isinstance(level, int) for level in self.table) else b""

    @property
    def span(self) -> int:
        """A row's codes come in runs of this many inputs, each of `span_words` words."""
        return CHUNK

    @property
    def span_words(self) -> int:
        return self.bits

    def codes_type(self, outputs: int, inputs: int) -> TensorType:
        return TensorType((-(-outputs // TILE), inputs // self.span * self.span_words * TILE), self.dtype)

    def runs(self, inputs: int, group: int) -> dict[str, Run]:
        runs, start, end = {}, 0, 0
        for role, dtype, span in self.factors:
            if dtype != "high4":
                size = 1 if dtype in _BYTES else DTYPES[dtype].itemsize
                start, end = end, end + -(-inputs // (span or group)) * TILE * size
            runs[role] = Run(dtype, span or group, start, end)
        return runs

    def tile_bytes(self, inputs: int, group: int) -> int:
        return max(run.end for run in self.runs(inputs, group).values())

    def typical_runs(self, inputs: int, group: int) -> tuple[tuple[str, int, float], ...]:
        """Returns plausible factors for random weights. Small scales are given as their bytes."""
        codes = torch.tensor(self.table or range(2**self.bits)).float()
        small, byte = _TYPICAL.get(self.factors[0].dtype, (1, 0))
        scale = 1 / (codes.std().item() * self.unit * small * inputs**0.5)
        runs = []
        for role, run in self.runs(inputs, group).items():
            if run.dtype in (*UNQUANTIZED, "e8m0"):
                value = scale * codes.mean().item() if role.endswith("minimum") else scale
                runs.append((run.dtype, -(-inputs // run.span) * TILE, value))
            elif run.dtype != "high4":
                runs.append(("u8", run.end - run.start, 2 ** (self.bits - 1) if role == "zero" else byte))
        return tuple(runs)

    def pack(self, values: Tensor) -> Tensor:
        """Packs codes, given as a byte each, into tiles of words."""
        pairs = values.contiguous().view(torch.int16).view(len(values), -1, 2, 2, 4)
        quads = pairs.transpose(3, 4).flatten(2).view(torch.int32)
        words = []
        for shift, bits in self._planes():
            plane = ((quads >> shift) & _mask(bits)).unflatten(2, (-1, bits))
            words.append(plane[:, :, 0])
            for i in range(1, 8 // bits):
                words[-1] = words[-1] | plane[:, :, i] << (i * bits)
        return tiled(torch.cat(words, 2).flatten(1))

    def pack_factors(self, factors: Mapping[str, Tensor]) -> Tensor:
        """Packs the factors into bytes. Each is given as `[outputs, groups]`, in its own type."""
        runs: list[Tensor] = []
        for role, dtype, _ in self.factors:
            raw = factors[role].view(torch.uint8) if factors[role].itemsize == 1 else factors[role]
            runs.append(tiled(raw).view(torch.uint8))
            if dtype == "high4":
                runs[-2:] = [runs[-2] | runs[-1] << 4]
        return torch.cat(runs, 1)

    def unpack(self, codes: Tensor) -> Tensor:
        """Returns `table[code]` in f32, with the rows that pad the last tile."""
        whole = self._quads(codes)
        pairs = [torch.stack([(whole >> i) & 255, (whole >> (i + 8)) & 255], 4) for i in (0, 16)]
        return self.looked_up(torch.stack(pairs, 3).flatten(1))

    def looked_up(self, codes: Tensor) -> Tensor:
        if self.table:
            return F.embedding(codes, torch.tensor(self.table, device=codes.device).float()[:, None])[..., 0]
        return codes.float()

    def unpack_codes(self, codes: Tensor) -> Tensor:
        """Undoes `pack`. It is quicker than `unpack`, which must be traceable and so cannot view bytes."""
        quads = self._quads(codes).contiguous().view(torch.int16).unflatten(-1, (4, 2))
        return quads.transpose(3, 4).flatten(1).view(torch.uint8)

    def unpack_factors(self, scales: Tensor, inputs: int, group: int) -> dict[str, Tensor]:
        """Returns each factor in f32, as `[rows, its groups]`."""
        return {
            role: _values(scales[:, run.start : run.end], run.dtype)
            .unflatten(1, (-1, TILE))
            .transpose(1, 2)
            .flatten(0, 1)
            for role, run in self.runs(inputs, group).items()
        }

    def dequantize(self, codes: Tensor, scales: Tensor, group: int) -> Tensor:
        values = self.unpack(codes)
        rows, inputs = values.shape
        # Every span is a multiple of this.
        least, runs = min(group, CHUNK), self.runs(inputs, group)
        spread = {}
        for role, factor in self.unpack_factors(scales, inputs, group).items():
            each = factor[..., None].expand(rows, -1, min(runs[role].span, inputs) // least)
            spread[role] = each.flatten(1)[:, : inputs // least, None]
        scale = spread["scale"] * self.unit * spread.get("outer_scale", 1.0)
        values = (values.unflatten(1, (-1, least)) - spread.get("zero", self.zero)) * scale
        if "minimum" in spread:
            values = values - spread["minimum"] * spread.get("outer_minimum", 1.0)
        return values.flatten(1)

    def _quads(self, codes: Tensor) -> Tensor:
        """Returns a word for each quad, as `[rows, chunks, 2, 4]`."""
        words = codes.unflatten(1, (-1, self.bits, TILE)).permute(0, 3, 1, 2).flatten(0, 1)
        quads, start = [], 0
        for shift, bits in self._planes():
            plane = words[..., start : start + bits]
            quads.append(torch.cat([(plane >> i) & _mask(bits) for i in range(0, 8, bits)], 2) * 2**shift)
            start += bits
        return (quads[0] + quads[1] if quads[1:] else quads[0]).unflatten(2, (2, 4))

    def _planes(self) -> list[tuple[int, int]]:
        """Returns the lowest bit and the number of bits of each plane."""
        planes = [(0, self.low_bits), (self.low_bits, self.bits - self.low_bits)]
        return [plane for plane in planes if plane[1]]


def split_bytes(raw: Tensor, bits: int, run: int = 1) -> Tensor:
    """Splits bytes into fields of `bits`. Each `run` bytes give their lowest fields, and then the next."""
    runs = raw.unflatten(-1, (-1, run))
    return torch.cat([(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(-2)


def join_bytes(values: Tensor, bits: int, run: int = 1) -> Tensor:
    """Undoes `split_bytes`, from the low `bits` of each value."""
    first, *others = (values & (2**bits - 1)).unflatten(-1, (-1, 8 // bits, run)).unbind(-2)
    for i, other in enumerate(others, 1):
        first = first | other << (i * bits)
    return first.flatten(-2)


def _mask(bits: int) -> int:
    """Returns a mask for the low bits of each byte of a signed word."""
    return -1 if bits == 8 else (2**bits - 1) * 0x01010101


def tiled(rows: Tensor) -> Tensor:
    padded = F.pad(rows, (0, 0, 0, -len(rows) % TILE))
    return padded.unflatten(0, (-1, TILE)).transpose(1, 2).flatten(1).contiguous()


def _values(raw: Tensor, dtype: str) -> Tensor:
    if dtype not in _BYTES:
        return raw.contiguous().view(DTYPES[dtype]).float()
    byte = raw.int()
    if dtype == "e8m0":
        return torch.exp2(byte.float() - 127)
    if dtype == "i8":
        return (byte - (byte & 128) * 2).float()
    return (byte & 15 if dtype == "low4" else byte >> 4 if dtype == "high4" else byte).float()
