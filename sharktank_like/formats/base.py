"""What a weight format declares."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..tensors import DTYPES, TensorType


@dataclass(frozen=True)
class Storage:
    """How the codes of a matrix lie in memory. The value of a code is the code times its scale.

    A stored row is `planes` equal runs of elements. Side by side, they give `segments` equal runs of inputs.
    """

    name: str
    #: These are the types of the stored elements, and of the scales if there are any.
    dtype: str
    scale_dtype: str | None = None
    #: The file of this name in each backend's `decoders` folder reads the format.
    decoder: str = "wide"
    planes: int = 1
    segments: int = 1
    #: A `WeightFormat` with this storage may have these values of `scaling` and `activations`.
    scalings: tuple[str, ...] = ("none",)
    activations: tuple[str, ...] = ("wide",)

    def codes_type(self, outputs: int, inputs: int) -> TensorType:
        return TensorType((outputs, inputs // self.segments * self.planes), self.dtype)

    def pack(self, values: Tensor) -> Tensor:
        """Stores values that the format holds exactly."""
        return values.to(DTYPES[self.dtype])

    def unpack(self, codes: Tensor) -> Tensor:
        """Returns the stored values in f32, before scaling."""
        return codes.float()


@dataclass(frozen=True, kw_only=True)
class SmallFloat(Storage):
    """A float of a few bits, with subnormals."""

    largest: float
    smallest_normal: float
    mantissa_bits: int
    #: The root mean square of seeded codes. If codes are packed, it is that of random bits.
    seeded_rms: float

    def nearest(self, values: Tensor) -> Tensor:
        """Rounds to the format's values, in f32. Ties go to even, and what is too large is clamped.

        Adding a large number drops a value's low bits. That is several times faster than a cast and one back.
        """
        clamped = values.float().clamp(-self.largest, self.largest)
        binade = (clamped.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=self.smallest_normal)
        large = binade.mul_(1.5 * 2 ** (23 - self.mantissa_bits))
        return clamped.add_(large).sub_(large).copysign_(values)

    def scale_for(self, amax: Tensor, pow2: bool = False) -> Tensor:
        """Returns the scale that brings magnitudes up to `amax` into range. It is positive even for zeros."""
        amax = amax.float().clamp(min=1e-12)
        return torch.pow(2.0, -torch.log2(self.largest / amax).floor()) if pow2 else amax / self.largest
