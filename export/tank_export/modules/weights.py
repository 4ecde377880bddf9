"""A module's tensors as the parameters of its bundle."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from sharktank_like.formats import CODED, WeightFormat
from sharktank_like.quantize import HEADROOM, reading, rounding
from sharktank_like.tensor_names import CODES, INPUT_SCALE, SCALE, WEIGHT
from sharktank_like.tensors import DTYPE_NAMES, LazyTensor, TensorType
from tank_runtime.errors import OptionError

from .signature import dtype_name


class Weights:
    """Collects parameters by name. Matrices are quantized only while the file is written."""

    def __init__(self) -> None:
        self.tensors: dict[str, LazyTensor] = {}
        # Codes and their scales are computed together, and asked for one after the other.
        self._encode = functools.lru_cache(maxsize=1)(_encode)

    def add(self, name: str, tensor: Tensor) -> str:
        """Booleans and small integers are stored as i32."""
        dtype_name(tensor.dtype, name)
        dtype = tensor.dtype if tensor.dtype in DTYPE_NAMES and tensor.dtype != torch.uint8 else torch.int32
        type_ = TensorType(tuple(tensor.shape), DTYPE_NAMES[dtype])
        self.tensors[name] = LazyTensor(type_, lambda: tensor.detach().to("cpu", dtype))
        return name

    def add_quantized(self, name: str, matrix: Tensor, form: WeightFormat) -> dict[str, str]:
        """Returns the parameters' names keyed by the operands of `ops.Linear`."""
        stem, (outputs, inputs) = name.removesuffix(WEIGHT), matrix.shape
        rounding.check_shape(name, inputs, form)
        encode = functools.partial(self._encode, name, matrix, form)
        self.tensors[stem + CODES] = LazyTensor(form.codes_type(outputs, inputs), lambda: encode()[0])
        self.tensors[stem + SCALE] = LazyTensor(form.scale_type(outputs, inputs), lambda: encode()[1])
        return {"weight0": stem + CODES, "scale0": stem + SCALE}

    def add_input_scale(self, name: str, largest: float, form: WeightFormat) -> str:
        if not 0 < largest < math.inf:
            raise OptionError(
                f"quant='fp8-static' calibrates on the example arguments, and with them the input of {name} "
                f"is {'not finite' if largest else 'all zeros'}. Pass typical values."
            )
        scale = CODED[form.storage].scale_for(torch.tensor(largest * HEADROOM))
        return self.add(name.removesuffix(WEIGHT) + INPUT_SCALE, scale)


def _encode(name: str, matrix: Tensor, form: WeightFormat) -> tuple[Tensor, ...]:
    outputs, inputs = matrix.shape
    stored = WeightFormat(DTYPE_NAMES[matrix.dtype])
    chunks = reading.chunked(matrix.detach().cpu(), None, stored, matrix.shape)
    return rounding.encode(rounding.Unrounded(name, (outputs, inputs), chunks), form)
