"""What the families with recurrent layers share: which layers those are, and how their vectors are saved."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..fields import Fields
from ..model.config import ModelConfig
from ..tensors import UNQUANTIZED, LazyTensor, TensorType
from . import llama
from .tensor_names import Tensors, renamed

#: A GGUF file marks the layers without attention by a 0 under this key.
KV_HEADS = "attention.head_count_kv"
_VECTORS = {".A_log": ".A_log.weight", ".dt_bias": ".dt.bias", ".D": ".D.weight"}


@dataclass(frozen=True)
class Hybrid(llama.Llama):
    #: These layers keep a state of a fixed size in place of attention.
    recurrent_layers: tuple[int, ...] = ()
    #: Their convolution sees this many tokens.
    taps: int = 0

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not set(self.recurrent_layers) < set(range(self.layers)):
            yield "the recurrent layers must be layers of the model, and leave one to attention"
        if not 1 <= self.taps <= 256:
            yield f"the convolution has {self.taps} taps, and must have from 1 to 256"


def read_layers(fields: Fields, layers: int, names: Sequence[str], usual: Iterable[int]) -> tuple[int, ...]:
    """Returns the layers that `layer_types` calls by one of `names`, or else those that are `usual`."""
    if "layer_types" not in fields:
        return tuple(usual)
    kinds = fields.get("layer_types", tuple[str, ...])
    if len(kinds) != layers or set(kinds) - {"full_attention", "attention", *names}:
        raise fields.error("layer_types", f"must say full_attention or {names[0]} for each layer")
    return tuple(layer for layer, kind in enumerate(kinds) if kind in names)


def adapt(config: Hybrid, tensors: Tensors) -> Tensors:
    """Flattens the convolutions. A decay is saved as a logarithm."""

    def adapted(name: str, tensor: LazyTensor) -> LazyTensor:
        shape, dtype = tensor.type.shape, tensor.type.dtype
        if name.endswith(("conv1d.weight", "conv.weight")) and shape[1:] == (1, config.taps):
            return LazyTensor(TensorType((shape[0] * config.taps,), dtype), lambda: tensor.load().flatten())
        if dtype in UNQUANTIZED and name.endswith("A_log.weight"):
            return tensor.map(lambda values: -values.float().exp(), "f32")
        return tensor

    tensors = renamed(tensors, _VECTORS)
    return {name: adapted(name, tensor) for name, tensor in tensors.items()}


def restore(config: Hybrid, tensors: Tensors) -> Tensors:
    def restored(name: str, tensor: LazyTensor) -> LazyTensor:
        if name.endswith(("conv1d.weight", "conv.weight")):
            return tensor.reshaped(tensor.type.shape[0] // config.taps, 1, config.taps)
        return (
            tensor.map(lambda values: (-values.float()).log(), "f32")
            if name.endswith("A_log.weight")
            else tensor
        )

    return renamed(
        {name: restored(name, t) for name, t in tensors.items()}, {v: k for k, v in _VECTORS.items()}
    )


def gguf_layers_without(key: str, config: ModelConfig, fields: Fields) -> tuple[int, ...]:
    """Returns the layers for which `key` is 0. The others must agree on its value."""
    sizes = fields.get(key, tuple[int, ...], (1,))[: config.layers]  # A head for drafting may follow.
    if len(sizes) not in (1, config.layers) or len(set(sizes) - {0}) > 1:
        raise fields.error(key, "must have a value for each layer, and all but the zeros must be equal")
    return tuple(layer for layer in range(min(config.layers, 2**11)) if not sizes[layer % len(sizes)])


def gguf_kv_heads(config: ModelConfig) -> dict[str, list[int]]:
    cached = config.network.cached_layers
    return {KV_HEADS: [config.kv_heads * (layer in cached) for layer in range(config.layers)]}
