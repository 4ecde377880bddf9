"""Weight formats. A new one is a file here, a line in `CODED` and `SCHEMES`, and a decoder a backend."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..tensors import DTYPES, WIDE, TensorType
from . import fp6, fp8
from .base import SmallFloat, Storage

#: The formats that have codes and scales.
CODED: dict[str, SmallFloat] = {storage.name: storage for storage in (fp8.FN, fp8.FNUZ, fp6.FP6)}
STORAGES: dict[str, Storage] = {name: Storage(name, name) for name in WIDE} | CODED
#: The dtypes that activations are clamped to, and their largest values.
LARGEST = {fp8.FN.name: fp8.FN.largest, fp8.FNUZ.name: fp8.FNUZ.largest, "f16": 65504.0}
#: The most rows or columns that one scale of a block covers.
_LARGEST_BLOCK = 4096


@dataclass(frozen=True)
class WeightFormat:
    """How a linear stores its `[outputs, inputs]` matrix, and how it rounds its input."""

    #: A key of `STORAGES`.
    storage: str
    #: What one scale covers: "none" (wide storage), "tensor", "row" or "block".
    scaling: str = "none"
    #: Rows and columns of a block.
    block: tuple[int, int] | None = None
    #: "wide", or fp8 with a scale that is "static", or per token and "dynamic" or "pow2".
    activations: str = "wide"

    @property
    def stored(self) -> Storage:
        return STORAGES[self.storage]

    @property
    def is_valid(self) -> bool:
        if self.storage not in STORAGES or (self.scaling == "block") != bool(self.block):
            return False
        fits = all(1 <= size <= _LARGEST_BLOCK for size in self.block or ())
        return fits and self.scaling in self.stored.scalings and self.activations in self.stored.activations

    def codes_type(self, outputs: int, inputs: int) -> TensorType:
        return self.stored.codes_type(outputs, inputs)

    def scale_type(self, outputs: int, inputs: int) -> TensorType:
        dtype = self.stored.scale_dtype
        assert dtype is not None
        if self.block:
            return TensorType((-(-outputs // self.block[0]), -(-inputs // self.block[1])), dtype)
        return TensorType((outputs, 1) if self.scaling == "row" else (), dtype)

    def dequantize(self, codes: Tensor, scale: Tensor | None) -> Tensor:
        """The matrix in f32."""
        values = self.stored.unpack(codes)
        if scale is None:
            return values
        if self.block:
            (down, across), (height, width) = scale.shape, self.block
            tiled = scale[:, None, :, None].expand(down, height, across, width)
            scale = tiled.reshape(down * height, across * width)[: values.shape[0], : values.shape[1]]
        return values * scale.float()


#: The values of `--quant`. The storage "fp8" stands for fn or fnuz.
SCHEMES = {
    "fp8": WeightFormat("fp8", "row", activations="dynamic"),
    "fp8-static": WeightFormat("fp8", "tensor", activations="static"),
    "fp8-pow2": WeightFormat("fp8", "row", activations="pow2"),
    "fp8-weight": WeightFormat("fp8", "row"),
    "fp6": WeightFormat("fp6", "row"),
}


def saturate(values: Tensor, dtype: str) -> Tensor:
    """Casts to `dtype`. A plain cast turns what is too large into NaN or infinity; this clamps it."""
    if dtype in LARGEST:
        values = values.clamp(-LARGEST[dtype], LARGEST[dtype])
    return values.to(DTYPES[dtype])
