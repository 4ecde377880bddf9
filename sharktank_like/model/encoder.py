"""An encoder such as BERT, which gives one vector for each text of a batch without padding."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..formats import WeightFormat
from ..ops.batching import ROWS
from ..ops.text_attention import PLACES
from ..tensor_names import CODES, SCALE, WEIGHT
from ..tensors import LazyTensor, TensorType

_ROW_IDS = TensorType((ROWS,), "i32")
#: `segments` is 1 in the second text of a pair. `shares` has the weight of each place in its text's vector.
INPUTS = {
    "ids": _ROW_IDS,
    "segments": _ROW_IDS,
    "positions": _ROW_IDS,
    "places": PLACES,
    "shares": TensorType(PLACES.shape, "f32"),
}


@dataclass(frozen=True)
class EncoderConfig:
    architecture: str
    vocab_size: int
    width: int
    inner_width: int
    layers: int
    heads: int
    eps: float
    activation: str
    #: A text may have this many tokens.
    max_seq_len: int
    #: These count the rows of the tables that are added to the tokens' own. 0 means no such table.
    positions: int = 0
    segments: int = 0
    #: RoBERTa and MPNet count positions from this id plus one, and leave it out of the count.
    padding_id: int | None = None
    #: MPNet adds a bias to each score that depends on the distance.
    has_distance_bias: bool = False
    #: ModernBERT has a base of RoPE and a window for each layer, norms before its branches, and a gate.
    rope_bases: tuple[float, ...] = ()
    windows: tuple[int, ...] = ()

    @property
    def is_modern(self) -> bool:
        return bool(self.rope_bases)


def rope_name(base: float) -> str:
    return f"rope.{base:g}"


@dataclass(frozen=True)
class Encoder:
    config: EncoderConfig
    dtype: str
    tensors: Mapping[str, LazyTensor]
    #: All matrices of the blocks have this.
    format: WeightFormat
    parameter: Callable[[str], Tensor]

    def with_parameters(self, parameter: Callable[[str], Tensor]) -> Encoder:
        return replace(self, parameter=parameter)

    def __call__(
        self, ids: Tensor, segments: Tensor, positions: Tensor, places: Tensor, shares: Tensor
    ) -> Tensor:
        config, table = self.config, self.parameter("token_embd.weight")
        x = F.embedding(ids, table).float()
        for name, rows in (("type_embd.weight", segments), ("position_embd.weight", positions)):
            if name in self.tensors:
                x = x + F.embedding(rows, self.parameter(name)).float()
        x = self._norm("embd_norm", x.to(table.dtype))
        for layer in range(config.layers):
            block = f"blk.{layer}"
            if config.is_modern:
                normed = self._norm(f"{block}.attn_norm", x) if layer else x
                x = self._attend(layer, normed, x, positions, places)
                x = self._feed_forward(block, self._norm(f"{block}.ffn_norm", x), x)
            else:
                x = self._norm(f"{block}.attn_norm", self._attend(layer, x, x, positions, places))
                x = self._norm(f"{block}.ffn_norm", self._feed_forward(block, x, x))
        x = self._norm("output_norm", x) if config.is_modern else x
        return (F.embedding(places, x).float() * shares[:, :, None]).sum(1)

    def _attend(self, layer: int, x: Tensor, residual: Tensor, positions: Tensor, places: Tensor) -> Tensor:
        config, block = self.config, f"blk.{layer}"
        qkv = self._linear([f"{block}.attn_{name}" for name in "qkv"], config.width, x)
        op = ops.TextAttention(config.heads, config.width // config.heads, self.dtype)
        operands = {}
        if config.is_modern:
            op = replace(op, window=config.windows[layer])
            qkv = self._rotated(
                qkv, F.embedding(positions, self.parameter(rope_name(config.rope_bases[layer])))
            )
        if config.has_distance_bias:
            op, operands = replace(op, reach=config.max_seq_len), {"bias": self.parameter("distance_bias")}
        attended = op(qkv=qkv, places=places, **operands)
        return self._linear([f"{block}.attn_output"], config.width, attended, residual)

    def _rotated(self, qkv: Tensor, turns: Tensor) -> Tensor:
        """A row of `turns` has the cosines and then the sines."""
        cos, sin = turns[:, None, None].chunk(2, -1)
        first, second = qkv.float().unflatten(1, (3, self.config.heads, -1)).chunk(2, -1)
        is_value = torch.tensor([0.0, 0.0, 1.0])[:, None, None]
        cos, sin = cos * (1 - is_value) + is_value, sin * (1 - is_value)
        return (
            torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(1).to(qkv.dtype)
        )

    def _feed_forward(self, block: str, x: Tensor, residual: Tensor) -> Tensor:
        config = self.config
        if config.is_modern:
            names = [f"{block}.ffn_gate", f"{block}.ffn_up"]
            inner = self._linear(names, config.inner_width, x, gate=config.activation)
        else:
            inner = self._linear([f"{block}.ffn_up"], config.inner_width, x, activation=config.activation)
        return self._linear([f"{block}.ffn_down"], config.width, inner, residual)

    def _linear(
        self,
        names: list[str],
        outputs: int,
        x: Tensor,
        residual: Tensor | None = None,
        gate: str | None = None,
        activation: str | None = None,
    ) -> Tensor:
        suffixes = {"weight": WEIGHT} if self.format.scaling == "none" else {"weight": CODES, "scale": SCALE}
        if has_bias := f"{names[0]}.bias" in self.tensors:
            suffixes["bias"] = ".bias"
        stored = {
            f"{key}{i}": self.parameter(name + suffix)
            for i, name in enumerate(names)
            for key, suffix in suffixes.items()
        }
        op = ops.Linear(
            x.shape[1], (outputs,) * len(names), self.format, self.dtype, self.dtype, gate=gate,
            bias=self.dtype if has_bias else None, residual=residual is not None, activation=activation,
        )  # fmt: skip
        return op(x=x, **stored, **({} if residual is None else {"residual": residual}))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        op = ops.LayerNorm(self.config.width, self.dtype, ops.Norm(self.config.eps, self.dtype))
        return op(x=x, norm=self.parameter(name + WEIGHT), bias=self.parameter(f"{name}.bias"))
