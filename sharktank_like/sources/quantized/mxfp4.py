"""gpt-oss's MXFP4: an expert's `blocks` of 16 bytes, and `scales`."""

from __future__ import annotations

from dataclasses import dataclass

from ...fields import Fields
from ...formats.grouped import CHUNK
from ...model.checkpoint import Expected
from ..packed import Packed
from .packing import Module, Packing, fields_of, whole_matrix
from .scheme import Scheme


@dataclass(frozen=True)
class _Blocks(Packing):
    codes = ("blocks", "u8")
    rank = 3

    def shape(self, module: Module, where: str) -> tuple[int, int]:
        rows, columns = module[self.codes[0]].type.shape[:2]
        return rows, columns * CHUNK

    def expected(self, module: Module, outputs: int, inputs: int, where: str) -> Expected:
        groups = inputs // CHUNK
        return {"blocks": ((outputs, groups, CHUNK // 2), ("u8",)), "scales": ((outputs, groups), ("u8",))}

    def read(self, module: Module, shape: tuple[int, int], where: str) -> Packed:
        return whole_matrix(
            shape,
            "mxfp4",
            CHUNK,
            lambda: fields_of(module["blocks"].load(), 4),
            lambda: {"scale": module["scales"].load().reshape(shape[0], -1)},
            where,
        )


def read(table: Fields) -> Scheme:
    return Scheme.packed(_Blocks())
