"""GPTQ, as AutoGPTQ and GPTQModel write it: codes packed along the inputs, and zeros along the outputs."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from tank_runtime.errors import SourceError

from ...fields import Fields
from ...formats import integers
from ...model.checkpoint import Expected
from ...tensors import UNQUANTIZED
from ..packed import Packed
from .packing import Module, Packing, fields_of, whole_matrix
from .scheme import Scheme, choice, read_group, refuse


@dataclass(frozen=True)
class Gptq(Packing):
    bits: int
    group: int
    #: "gptq" stores each zero point less one, and "gptq_v2" as it is.
    convention: str
    symmetric: bool
    shuffles: bool
    codes = ("qweight", "i32")

    def shape(self, module: Module, where: str) -> tuple[int, int]:
        rows, columns = module[self.codes[0]].type.shape[:2]
        return columns, rows * 32 // self.bits

    def expected(self, module: Module, outputs: int, inputs: int, where: str) -> Expected:
        groups, words = -(-inputs // self.group), -(-outputs * self.bits // 32)
        expected: Expected = {
            "qzeros": ((groups, words), ("i32",)),
            "scales": ((groups, outputs), UNQUANTIZED),
        }
        if "g_idx" in module or (self.shuffles and groups > 1):
            expected["g_idx"] = ((inputs,), ("i32",))
        return expected

    def read(self, module: Module, shape: tuple[int, int], where: str) -> Packed:
        def zeros() -> Tensor:
            stored = fields_of(module["qzeros"].load().reshape(-(-shape[1] // self.group), -1), self.bits)
            return self._zero_points(stored[:, : shape[0]].T, where)

        def codes() -> Tensor:
            return fields_of(module["qweight"].load().T, self.bits)

        def factors() -> dict[str, Tensor]:
            return {"scale": module["scales"].load().reshape(-1, shape[0]).T, "zero": zeros()}

        centred = bool((zeros() == 2 ** (self.bits - 1)).all())
        storage = integers.name_of(self.bits, module["scales"].type.dtype, zero_points=not centred)
        return whole_matrix(shape, storage, self.group, codes, factors, where, module.get("g_idx"))

    def _zero_points(self, stored: Tensor, where: str) -> Tensor:
        first, middle = self.convention == "gptq", 2 ** (self.bits - 1)
        if self.symmetric and (stored == middle - (not first)).all():
            raise SourceError(
                f"{where}.qzeros is symmetric only by the other convention, not by checkpoint_format "
                f"{self.convention!r}. Set that to {'gptq_v2' if first else 'gptq'!r}."
            )
        if first and (stored == 2 * middle - 1).any():
            raise SourceError(
                f"{where}.qzeros has a field with all bits set. In checkpoint_format 'gptq' that is "
                f"ambiguous: tools read it as 0 or {2 * middle}, and some carry it on. Save it as 'gptq_v2'."
            )
        return stored + first


def read(table: Fields) -> Scheme:
    refuse(table, "is_marlin_format", "rotation", "adapter")
    choice(table, "pack_dtype", ["int32"], "int32")
    key = "checkpoint_format" if "checkpoint_format" in table else "format"
    convention = choice(table, key, ["gptq", "gptq_v2"], "gptq")
    # Each of these patterns gives some modules other settings. The tensors' shapes tell which.
    overrides = table.table("dynamic")
    variants = [
        table,
        *(overrides.table(pattern).with_defaults(table.values) for pattern in overrides.values),
    ]
    symmetric = all(each.get("sym", bool, False) for each in variants)
    shuffles = all(each.get("desc_act", bool, False) for each in variants)
    shuffles &= not table.get("static_groups", bool, False)
    sizes = [(choice(each, "bits", integers.BITS), read_group(each, "group_size")) for each in variants]
    return Scheme.packed(*(Gptq(bits, group, convention, symmetric, shuffles) for bits, group in sizes))
