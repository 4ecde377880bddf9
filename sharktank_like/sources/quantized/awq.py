"""AWQ, as AutoAWQ writes it for its `gemm` kernels: 4-bit codes, packed along the outputs."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ...fields import Fields
from ...formats import integers
from ...model.checkpoint import Expected
from ...tensors import UNQUANTIZED
from ..packed import Packed
from .packing import Module, Packing, fields_of, whole_matrix
from .scheme import Scheme, choice, read_group


@dataclass(frozen=True)
class Awq(Packing):
    group: int
    codes = ("qweight", "i32")

    def shape(self, module: Module, where: str) -> tuple[int, int]:
        rows, columns = module[self.codes[0]].type.shape[:2]
        return 8 * columns, rows

    def expected(self, module: Module, outputs: int, inputs: int, where: str) -> Expected:
        groups = -(-inputs // self.group)
        return {"qzeros": ((groups, outputs // 8), ("i32",)), "scales": ((groups, outputs), UNQUANTIZED)}

    def read(self, module: Module, shape: tuple[int, int], where: str) -> Packed:
        def by_output(name: str) -> Tensor:
            """AWQ packs the even outputs of a word before the odd ones."""
            fields = fields_of(module[name].load().reshape(-1, shape[0] // 8), 4)
            return fields.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T

        def factors() -> dict[str, Tensor]:
            return {"scale": module["scales"].load().reshape(-1, shape[0]).T, "zero": by_output("qzeros")}

        storage = integers.name_of(4, module["scales"].type.dtype, zero_points=True)
        return whole_matrix(shape, storage, self.group, lambda: by_output("qweight"), factors, where)


def read(table: Fields) -> Scheme:
    """AutoAWQ's own quant_config.json has other names for the bits and the group."""
    choice(table, "bits" if "w_bit" not in table else "w_bit", [4])
    choice(table, "zero_point", [True], True)
    for key in ("version", "format"):
        if (layout := table.get(key, str, "gemm")).lower() != "gemm":
            raise table.error(key, f"is {layout!r}. Supported: gemm")
    if table.get("backend", str, "").lower() == "llm-awq":
        raise table.error("backend", "is 'llm-awq', whose layout is not supported")
    return Scheme.packed(
        Awq(read_group(table, "group_size" if "q_group_size" not in table else "q_group_size"))
    )
