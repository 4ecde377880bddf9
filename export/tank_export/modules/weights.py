"""A module's tensors as the parameters of its bundle."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from sharktank_like.checkpoint import LazyTensor
from sharktank_like.config import CODES, INPUT_SCALE, SCALE, WEIGHT
from sharktank_like.formats import WeightFormat, pack_fp6, saturate, scale_for
from sharktank_like.quantize import HEADROOM
from sharktank_like.tensors import DTYPE_NAMES, TensorType
from tank_runtime.errors import OptionError, SourceError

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
        """Returns the parameters' names by the operand of `ops.Linear` that each is."""
        stem, (outputs, inputs) = name.removesuffix(WEIGHT), matrix.shape
        if form.storage == "fp6" and inputs % 4:
            raise OptionError(f"quant='fp6' packs inputs in fours, and {name} has {inputs}. Use fp8-weight.")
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
        scale = scale_for(torch.tensor(largest * HEADROOM), form.storage)
        return self.add(name.removesuffix(WEIGHT) + INPUT_SCALE, scale)


def _encode(name: str, matrix: Tensor, form: WeightFormat) -> tuple[Tensor, Tensor]:
    values = matrix.detach().to("cpu", torch.float32)
    amax = values.abs().amax(1, keepdim=True)
    if not amax.isfinite().all():
        raise SourceError(f"{name} holds NaN or infinity, so it cannot be quantized.")
    scale = scale_for(amax if form.scaling == "row" else amax.max(), form.storage, form.activations == "pow2")
    if form.storage != "fp6":
        return saturate(values / scale, form.storage), scale
    # Small f16 values are coarse. One step up keeps the row's largest weight in range.
    scale = torch.where(scale < 2.0**-14, scale + 2.0**-24, scale).half()
    if scale.isinf().any():
        raise OptionError(f"{name} has values too large for quant='fp6'. Use fp8-weight.")
    return pack_fp6(values / scale.float()), scale
