"""bitsandbytes' NF4 and FP4. Blocks run over the flattened matrix, and their scales may be nested."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tank_runtime.errors import SourceError

from ...fields import Fields
from ...formats import nf4
from ...formats.grouped import Grouped
from ...model.checkpoint import Expected
from ...tensors import UNQUANTIZED
from ..packed import Packed
from .packing import Module, Packing, whole_matrix
from .scheme import Scheme, choice


@dataclass(frozen=True)
class _FourBits(Packing):
    storage: Grouped
    kind: str
    rank = 1

    @property
    def codes(self) -> tuple[str, str]:
        """The codes may be saved in any type, so the tensor of settings marks a module."""
        return f"weight.quant_state.bitsandbytes__{self.kind}", "u8"

    def shape(self, module: Module, where: str) -> tuple[int, int]:
        return self._state(module, where).get("shape", tuple[int, int])

    def expected(self, module: Module, outputs: int, inputs: int, where: str) -> Expected:
        state, codes = self._state(module, where), module.get("weight")
        blocks = -(-outputs * inputs // choice(state, "blocksize", [2**i for i in range(5, 13)]))
        dtype = codes.type.dtype if codes and codes.type.dtype in UNQUANTIZED else "u8"
        words = outputs * inputs // 2 // (codes.type.itemsize if codes and dtype != "u8" else 1)
        expected: Expected = {"weight": ((words,), (dtype,)), "weight.quant_map": ((16,), ("f32",))}
        if "nested_blocksize" not in state:
            return expected | {"weight.absmax": ((blocks,), ("f32",))}
        return expected | {
            "weight.absmax": ((blocks,), ("u8",)),
            "weight.nested_absmax": ((-(-blocks // choice(state, "nested_blocksize", [256])),), ("f32",)),
            "weight.nested_quant_map": ((256,), ("f32",)),
        }

    def read(self, module: Module, shape: tuple[int, int], where: str) -> Packed:
        state, levels = self._state(module, where), module["weight.quant_map"].load().flatten()
        if not torch.allclose(levels, torch.tensor(self.storage.table), rtol=0, atol=1e-4):
            raise SourceError(f"{where}.weight.quant_map does not hold the levels of {self.kind}.")
        block = state.get("blocksize", int)
        # A block may run on into the next row. Smaller groups then repeat its scale.
        group = math.gcd(block, shape[1])

        def codes() -> Tensor:
            pairs = module["weight"].load().flatten().view(torch.uint8)
            return torch.stack([pairs >> 4, pairs & 15], 1).view(shape)

        def factors() -> dict[str, Tensor]:
            scales = module["weight.absmax"].load().flatten()
            if "nested_blocksize" in state:
                outer = module["weight.nested_absmax"].load().flatten().repeat_interleave(256)[: len(scales)]
                scales = module["weight.nested_quant_map"].load().flatten()[scales.int()] * outer
                scales += state.get("nested_offset", float)
            repeated = scales.repeat_interleave(block // group)[: math.prod(shape) // group]
            return {"scale": repeated.view(shape[0], -1)}

        return whole_matrix(shape, self.storage.name, group, codes, factors, where)

    def _state(self, module: Module, where: str) -> Fields:
        return Fields.from_json(module[self.codes[0]].load().numpy().tobytes(), f"{where}.{self.codes[0]}")


def read(table: Fields) -> Scheme:
    if table.get("load_in_8bit", bool, False):
        raise table.error(
            "load_in_8bit", "is set. Only 4 bits are supported. Use the unquantized model with --quant int8"
        )
    return Scheme.packed(_FourBits(nf4.NF4, "nf4"), _FourBits(nf4.FP4, "fp4"))
