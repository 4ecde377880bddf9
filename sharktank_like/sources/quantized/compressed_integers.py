"""The integer layouts of compressed-tensors: `pack-quantized` words, and `int-quantized` bytes."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tank_runtime.errors import SourceError

from ...formats import integers
from ...model.checkpoint import Expected
from ...tensors import UNQUANTIZED
from ..packed import Packed
from .packing import Module, Packing, fields_of, whole_matrix


@dataclass(frozen=True)
class Integers(Packing):
    bits: int
    group: int
    symmetric: bool
    in_words: bool
    per_tensor: bool = False
    shuffles: bool = False

    @property
    def codes(self) -> tuple[str, str]:
        return ("weight_packed", "i32") if self.in_words else ("weight", "I8")

    def shape(self, module: Module, where: str) -> tuple[int, int]:
        rows, columns = module[self.codes[0]].type.shape[:2]
        return rows, columns * 32 // self.bits if self.in_words else columns

    def expected(self, module: Module, outputs: int, inputs: int, where: str) -> Expected:
        rows, groups = 1 if self.per_tensor else outputs, -(-inputs // self.group)
        expected: Expected = {"weight_scale": ((rows, groups), UNQUANTIZED)}
        zeros = module.get("weight_zero_point")
        # Early releases kept zero points as bytes, also when they were all zero.
        if zeros and zeros.type.dtype == "I8":
            expected["weight_zero_point"] = ((rows, groups), ("I8",))
        elif not self.symmetric:
            expected["weight_zero_point"] = ((-(-rows * self.bits // 32), groups), ("i32",))
        if self.in_words:
            expected["weight_shape"] = ((2,), ("I64", "i32"))
        if "weight_g_idx" in module or self.shuffles:
            expected["weight_g_idx"] = ((inputs,), ("i32",))
        return expected

    def problem(self, module: Module, shape: tuple[int, int]) -> str | None:
        if self.in_words and (stated := module["weight_shape"].load().flatten().tolist()) != list(shape):
            return f"weight_shape is {stated}, but its {self.bits}-bit codes are {list(shape)}"
        return None

    @property
    def generality(self) -> int:
        """Bytes hold the same values whatever their bits, and zero points that are zero change nothing."""
        return (0 if self.in_words else 2 * self.bits) + (not self.symmetric)

    def read(self, module: Module, shape: tuple[int, int], where: str) -> Packed:
        groups = -(-shape[1] // self.group)

        def unsigned(values: Tensor) -> Tensor:
            middle = 2 ** (self.bits - 1)
            if not -middle <= int(values.min()) <= int(values.max()) < middle:
                raise SourceError(f"{where} has codes of more than the config's {self.bits} bits.")
            return values.view(torch.uint8) + middle

        def codes() -> Tensor:
            stored = module[self.codes[0]].load()
            return fields_of(stored, self.bits) if self.in_words else unsigned(stored)

        def factors() -> dict[str, Tensor]:
            found = {"scale": module["weight_scale"].load().reshape(-1, groups)}
            if "weight_zero_point" in module:
                zeros = module["weight_zero_point"].load().reshape(-1, groups)
                if self.symmetric and zeros.any():
                    raise SourceError(
                        f"{where}.weight_zero_point is not zero, but the config says symmetric."
                    )
                packed = zeros.dtype == torch.int32
                found["zero"] = (
                    fields_of(zeros.T, self.bits).T[: len(found["scale"])] if packed else unsigned(zeros)
                )
            return found

        storage = integers.name_of(self.bits, module["weight_scale"].type.dtype, not self.symmetric)
        return whole_matrix(shape, storage, self.group, codes, factors, where, module.get("weight_g_idx"))
