"""The small layers that follow a model's pooling. They see one row for each text, so NumPy runs them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from ..errors import BundleError
from .file_names import DENSE
from .manifest import Manifest

Rows = NDArray[np.float32]
_KEY = "tank.dense.v1"
_erf = np.vectorize(math.erf, otypes=[np.float32])


def sigmoid(x: Rows) -> Rows:
    return np.exp(-np.logaddexp(np.float32(0), -x))


_ACTIVATIONS: dict[str, Callable[[Rows], Rows]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * (1 + _erf(x * 0.5**0.5)) / 2,
    "gelu_tanh": lambda x: x * sigmoid((8 / math.pi) ** 0.5 * (x + 0.044715 * x**3)),
}


class Dense(NamedTuple):
    """A linear layer, or with `eps` a layer norm."""

    weight: Rows
    bias: Rows | None
    activation: str = "identity"
    eps: float | None = None

    def __call__(self, x: Rows) -> Rows:
        if self.eps is None:
            # The threads of a BLAS would spin beside those that run the model.
            x = np.einsum("ti,oi->to", x, self.weight)
        else:
            x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + self.eps) * self.weight
        return _ACTIVATIONS[self.activation](x if self.bias is None else x + self.bias)


def through(layers: Sequence[Dense], pooled: Rows) -> Rows:
    with np.errstate(all="ignore"):  # The caller reports what is not finite.
        for layer in layers:
            pooled = layer(pooled)
    return pooled


def to_file(layers: Sequence[Dense]) -> bytes:
    arrays = {f"{i}.weight": layer.weight for i, layer in enumerate(layers)}
    arrays |= {f"{i}.bias": layer.bias for i, layer in enumerate(layers) if layer.bias is not None}
    return safetensors.numpy.save(arrays, {_KEY: msgspec.json.encode([each[2:] for each in layers]).decode()})


def read_dense(folder: str | os.PathLike[str], manifest: Manifest) -> list[Dense]:
    if DENSE not in manifest.files:
        return []
    kind = list[tuple[Literal[tuple(_ACTIVATIONS)], float | None]]  # type: ignore[valid-type,misc]
    try:
        with safetensors.safe_open(path := Path(folder) / DENSE, framework="np") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            layers = enumerate(msgspec.json.decode(file.metadata()[_KEY], type=kind))
        return [Dense(arrays[f"{i}.weight"], arrays.get(f"{i}.bias"), *rest) for i, rest in layers]
    except (OSError, KeyError, TypeError, safetensors.SafetensorError, msgspec.MsgspecError) as error:
        raise BundleError(f"{path} is damaged, or from a later release: {error}. Build it again.") from None
