"""Weight formats.

A new format is a file here and a line below. Unless it is `Grouped`, each backend also needs a decoder.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from ..tensors import DTYPES, UNQUANTIZED, TensorType
from . import fp4, fp6, fp8, ggml, ggml_codebooks, integers, nf4
from .base import SmallFloat, Storage
from .codebook import Codebook as Codebook
from .grouped import CHUNK, TILE, WHOLE_ROW, Grouped

#: The codes of these formats are small floats.
CODED: dict[str, SmallFloat] = {storage.name: storage for storage in (fp8.FN, fp8.FNUZ, fp6.FP6)}
#: These types of a GGUF file stay packed. The keys are llama.cpp's names, in lower case.
GGUF_BLOCKS: dict[str, ggml.Block | ggml_codebooks.IndexedBlock] = {**ggml.BLOCKS, **ggml_codebooks.BLOCKS}
_GROUPED = (
    *integers.STORAGES,
    *(block.storage for block in GGUF_BLOCKS.values()),
    fp4.NVFP4,
    nf4.NF4,
    nf4.FP4,
)
GROUPED: dict[str, Grouped] = {storage.name: storage for storage in _GROUPED}
STORAGES: dict[str, Storage] = {name: Storage(name, name) for name in UNQUANTIZED} | CODED | GROUPED
#: Activations are clamped to these values when they are cast to these types.
LARGEST = {fp8.FN.name: fp8.FN.largest, fp8.FNUZ.name: fp8.FNUZ.largest, "f16": 65504.0}
#: One scale of a block covers at most this many rows or columns.
_LARGEST_BLOCK = 4096


@dataclass(frozen=True)
class WeightFormat:
    """How a linear stores its `[outputs, inputs]` matrix, and how it rounds its input."""

    #: The storage is a key of `STORAGES`.
    storage: str
    #: One scale covers a "tensor", a "row", a "block" or a "group". An unquantized matrix has "none".
    scaling: str = "none"
    #: A block has this many rows and columns.
    block: tuple[int, int] | None = None
    #: Parameter files store this value. "wide" leaves the input unquantized. "static" rounds it to fp8 with a
    #: stored scale, and "dynamic" and "pow2" with a scale for each token. "int8" has a scale for each 32
    #: inputs, and only CPU kernels do that.
    activations: str = "wide"
    #: A group has this many inputs. A row's last group may be shorter.
    group: int = 0
    #: The columns of a reordered matrix are stored in the order that its `ORDER` tensor gives.
    reordered: bool = False

    @staticmethod
    def in_groups(storage: str, group: int = 0, reordered: bool = False) -> WeightFormat:
        return WeightFormat(storage, "group", group=group or GROUPED[storage].group, reordered=reordered)

    @property
    def stored(self) -> Storage:
        return STORAGES[self.storage]

    @property
    def grouped(self) -> Grouped:
        return GROUPED[self.storage]

    @property
    def input_multiple(self) -> int:
        """The number of inputs must be a multiple of this."""
        return self.grouped.span if self.group else self.stored.segments

    @property
    def output_multiple(self) -> int:
        """This many rows share their scales or a tile, so fused matrices must meet at a multiple of it."""
        return TILE if self.group else self.block[0] if self.block else 1

    @property
    def has_tensor_scale(self) -> bool:
        """Whether rounding gives the whole matrix one scale, alone or above those of its groups."""
        return self.scaling == "tensor" or self.storage == "nvfp4"

    @property
    def is_valid(self) -> bool:
        if self.storage not in STORAGES or (self.scaling == "block") != bool(self.block):
            return False
        fits = all(1 <= size <= _LARGEST_BLOCK for size in self.block or ())
        if self.storage in GROUPED:
            fits = is_group(self.group) and self.grouped.group in (0, self.group)
        elif self.group or self.reordered:
            return False
        return fits and self.scaling in self.stored.scalings and self.activations in self.stored.activations

    def can_stack(self, outputs: int) -> bool:
        """Returns whether one matrix in this format can stack several experts, each of `outputs` rows."""
        return (
            self.scaling != "tensor" and self.activations != "static" and not outputs % self.output_multiple
        )

    def in_words(self) -> str:
        if self.group:
            group = "a scale per row" if self.group == WHOLE_ROW else f"groups of {self.group}"
            return f"{self.storage}, {group}{', reordered' if self.reordered else ''}"
        return f"{self.storage}, {self.scaling} scales, {self.activations} activations"

    def codes_type(self, outputs: int, inputs: int) -> TensorType:
        return self.stored.codes_type(outputs, inputs)

    def scale_type(self, outputs: int, inputs: int) -> TensorType:
        dtype = self.stored.scale_dtype
        assert dtype is not None
        if self.group:
            return TensorType((-(-outputs // TILE), self.grouped.tile_bytes(inputs, self.group)), dtype)
        if self.block:
            return TensorType((-(-outputs // self.block[0]), -(-inputs // self.block[1])), dtype)
        return TensorType((outputs, 1) if self.scaling == "row" else (), dtype)

    def dequantize(self, codes: Tensor, scale: Tensor | None) -> Tensor:
        """Returns the matrix in f32, with its columns in stored order and the rows that pad its last tile."""
        if self.group:
            assert scale is not None
            return self.grouped.dequantize(codes, scale, self.group)
        values = self.stored.unpack(codes)
        if scale is None:
            return values
        if self.block:
            (down, across), (height, width) = scale.shape, self.block
            tiled = scale[:, None, :, None].expand(down, height, across, width)
            scale = tiled.reshape(down * height, across * width)[: values.shape[0], : values.shape[1]]
        return values * scale.float()


def is_group(size: int) -> bool:
    return size == CHUNK // 2 or (0 < size <= WHOLE_ROW and size % CHUNK == 0)


#: These are the values of `--quant`. The storage "fp8" stands for fn or fnuz.
SCHEMES = {
    "fp8": WeightFormat("fp8", "row", activations="dynamic"),
    "fp8-static": WeightFormat("fp8", "tensor", activations="static"),
    "fp8-pow2": WeightFormat("fp8", "row", activations="pow2"),
    "fp8-block": WeightFormat("fp8", "block", (128, 128), "dynamic"),
    "fp8-weight": WeightFormat("fp8", "row"),
    "fp6": WeightFormat("fp6", "row"),
    "int8": WeightFormat.in_groups("int8", 32),
    "int4": WeightFormat.in_groups("int4", 32),
    "nvfp4": WeightFormat.in_groups("nvfp4"),
}
#: Each value of `--head-quant` stands for one of the schemes above.
LM_HEAD_SCHEMES = {"fp8": "fp8-weight", "int8": "int8", "int4": "int4"}


def scheme_format(scheme: str, fp8: str, group: int | None = None) -> WeightFormat:
    form = SCHEMES[scheme]
    storage = fp8 if form.storage == "fp8" else form.storage
    return replace(form, storage=storage, group=group if group and scheme in ("int4", "int8") else form.group)


def saturate(values: Tensor, dtype: str) -> Tensor:
    """Casts to `dtype`. A plain cast turns what is too large into NaN or infinity; this clamps it."""
    if dtype in LARGEST:
        values = values.clamp(-LARGEST[dtype], LARGEST[dtype])
    return values.to(DTYPES[dtype])
