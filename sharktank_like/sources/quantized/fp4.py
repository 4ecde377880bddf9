"""MXFP4 and NVFP4 in safetensors: a byte holds two neighbouring inputs."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from tank_runtime.errors import SourceError

from ...formats import GROUPED
from ...model.checkpoint import Expected
from ...tensors import UNQUANTIZED
from ..packed import Packed
from .packing import Module, Packing, fields_of, whole_matrix


@dataclass(frozen=True)
class Fp4(Packing):
    storage: str
    codes_name: str
    #: NVFP4 has a scale for the whole tensor under this name. Some tools divide the weights by it.
    outer_name: str = ""
    divides: bool = False

    @property
    def codes(self) -> tuple[str, str]:
        return self.codes_name, "u8"

    def shape(self, module: Module, where: str) -> tuple[int, int]:
        rows, columns = module[self.codes[0]].type.shape[:2]
        return rows, 2 * columns

    def expected(self, module: Module, outputs: int, inputs: int, where: str) -> Expected:
        shape = (outputs, inputs // GROUPED[self.storage].group)
        if not self.outer_name:
            return {"weight_scale": (shape, ("u8",))}
        return {"weight_scale": (shape, ("fp8_fn",)), self.outer_name: ((), UNQUANTIZED)}

    def read(self, module: Module, shape: tuple[int, int], where: str) -> Packed:
        def factors() -> dict[str, Tensor]:
            found = {"scale": module["weight_scale"].load().reshape(shape[0], -1)}
            if self.outer_name:
                if not (outer := module[self.outer_name].load().float().reshape(1, 1)) > 0:
                    raise SourceError(f"{where}.{self.outer_name} is not positive, so it is damaged.")
                found["outer_scale"] = 1 / outer if self.divides else outer
            return found

        def codes() -> Tensor:
            return fields_of(module[self.codes_name].load(), 4)

        return whole_matrix(shape, self.storage, GROUPED[self.storage].group, codes, factors, where)


#: These are compressed-tensors' two formats of 4-bit floats, by the size of their groups.
BY_GROUP = {16: Fp4("nvfp4", "weight_packed", "weight_global_scale", True), 32: Fp4("mxfp4", "weight_packed")}
