"""Format version 1 named one quantization scheme for the whole file, and not a format for each matrix."""

from __future__ import annotations

from ...fields import Fields
from ...formats import SCHEMES, WeightFormat
from ...model.checkpoint import implied_formats
from ...tensor_names import CODES
from ...tensors import LazyTensor


def weight_formats(description: Fields, tensors: dict[str, LazyTensor]) -> dict[str, WeightFormat]:
    activations, block = description.get("activations", str), description.get("block", tuple[int, int], None)
    formats = implied_formats(tensors, activations, block)
    for name, tensor in tensors.items():
        # fp6 was the only format whose codes were stored as bytes.
        if name.endswith(CODES) and tensor.type.dtype == "u8":
            formats[name.removesuffix(CODES)] = SCHEMES["fp6"]
    return formats
