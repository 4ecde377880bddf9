"""A tower: the part of a model that turns a picture's patches into features for the language model.

Patches come token by token: the `merge * merge` of one token's square are adjacent rows. So their rows, side
by side, are the token's row, with no copy.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from tank_runtime.errors import SourceError

from .. import ops
from ..layers import Block, Layer, Matrix, ModelContext, Numerics, Projection, RmsNorm, Step
from ..layers.base import PictureUse
from ..layers.layout import Layout
from ..layers.norms import LayerNorm
from ..layers.patches import LayerNormResidual, PatchAttention, PlainMlp
from ..tensor_names import DOWN, GATE_UP, OUTPUT, QKV, WEIGHT
from ..tensors import DTYPES, LazyTensor
from .config import ModelConfig

#: A patch's row and column in its picture, and the picture's height and width in patches.
Y, X, HEIGHT, WIDTH = range(4)
COORDINATES = 4
ACTIVATIONS = ("gelu", "gelu_tanh", "silu")
POSITIONS = "position_embd" + WEIGHT
_SIZES = ("hidden_size", "intermediate_size", "heads", "head_dim", "patch_size", "merge")


@dataclass(frozen=True)
class TowerConfig(Layer):
    """A ViT as SigLIP has it. Each kind of tower is a subclass, which at least says how features are made."""

    #: This is a key of `TOWERS`.
    architecture: str
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    head_dim: int
    norm_eps: float
    #: It is one of `ACTIVATIONS`.
    activation: str
    patch_size: int
    #: A token stands for a square of this many patches a side.
    merge: int
    #: This is the language model's hidden size.
    output_size: int
    #: The prompt's token for a square. The language model gets `filler_id` in its place.
    token_id: int
    filler_id: int
    #: For each colour, with values from 0 to 1.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    #: The table of positions has this many a side.
    positions: int = 0
    #: Whether a picture must have exactly the table's size.
    has_fixed_size: ClassVar[bool] = True
    has_patch_bias: ClassVar[bool] = True
    #: The runtime's name for its way to resize pictures, if that is not `architecture`.
    processor: ClassVar[str | None] = None

    @property
    def use(self) -> PictureUse:
        return PictureUse()

    @property
    def taps(self) -> tuple[int, ...]:
        """The blocks whose results give the features of the levels after the first."""
        return ()

    @property
    def merged_size(self) -> int:
        return self.merge**2 * self.hidden_size

    @property
    def patch_embedding(self) -> Projection:
        return linear("patch_embd", 3 * self.patch_size**2, self.hidden_size, self.has_patch_bias)

    def attention(self, layer: int) -> PatchAttention:
        sizes = self.hidden_size, self.heads, self.heads, self.head_dim
        return PatchAttention(layer, *sizes, self.rope, self.head_dim**-0.5, biases=QKV + OUTPUT)

    def block(self, layer: int) -> Block:
        """Returns two sublayers: attention, and then one that takes each patch alone."""
        mlp = PlainMlp(layer, self.hidden_size, self.intermediate_size, self.activation, GATE_UP + DOWN)
        return (
            LayerNormResidual(self.layer_norm(f"blk.{layer}.attn_norm"), self.attention(layer)),
            LayerNormResidual(self.layer_norm(f"blk.{layer}.ffn_norm"), mlp),
        )

    def layer_norm(self, name: str, size: int | None = None) -> LayerNorm:
        return LayerNorm(name, size or self.hidden_size, self.norm_eps)

    def rms_norm(self, name: str, size: int | None = None) -> RmsNorm:
        return RmsNorm(name, size or self.hidden_size, self.norm_eps)

    @property
    def first_norm(self) -> RmsNorm | None:
        return None

    @property
    def last_norm(self) -> LayerNorm | RmsNorm | None:
        """This applies to each patch before they are merged."""
        return self.layer_norm("output_norm")

    @property
    def rope(self) -> ops.RopeTable:
        """Its `axes` say whether each frequency goes by `Y` or by `X`. This one turns nothing."""
        return ops.RopeTable((0.0,), axes=(Y,))

    def normalized(self, colours: Tensor) -> Tensor:
        return (colours - torch.tensor(self.mean)) / torch.tensor(self.std)

    def position_vectors(self, model: ModelContext, coordinates: Tensor) -> Tensor | None:
        return F.embedding(coordinates[:, Y] * self.positions + coordinates[:, X], model.parameter(POSITIONS))

    def embed(self, model: ModelContext, step: Step, values: Tensor, positions: Tensor | None) -> Tensor:
        x = self.patch_embedding(model, step, values, residual=positions)
        return self.first_norm(model, x) if self.first_norm else x

    def projector(self, level: int) -> tuple[Layer, ...]:
        """The layers that `project` calls."""
        raise NotImplementedError

    def project(self, model: ModelContext, step: Step, level: int, merged: Tensor) -> Tensor:
        """Turns `[tokens, merged_size]` into the features of one level."""
        raise NotImplementedError

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {POSITIONS: (self.positions**2, self.hidden_size)}

    def children(self) -> tuple[Layer | None, ...]:
        blocks = (sublayer for layer in range(self.layers) for sublayer in self.block(layer))
        projectors = (layer for level in range(self.use.levels) for layer in self.projector(level))
        return self.patch_embedding, self.first_norm, *blocks, self.last_norm, *projectors

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for layer in self.each(Layer) for name, shape in layer.weights().items()}

    def with_token(self, token_id: int) -> TowerConfig:
        """For a source that names the token only in its tokenizer."""
        return replace(self, token_id=token_id, filler_id=token_id)

    def check(self, text: ModelConfig, where: str) -> None:
        if problem := next(self.faults(text), None):
            raise SourceError(f"{where}: the tower's {problem}.")

    def faults(self, text: ModelConfig) -> Iterator[str]:
        for name in _SIZES:
            if not 1 <= getattr(self, name) <= (256 if name == "head_dim" else 2**16):
                yield f"{name} is {getattr(self, name)}, which no model has"
        if not 0 <= self.layers <= 256:
            yield f"{self.layers} layers are more than any model has"
        if self.patch_size % 2 or self.head_dim % 4:
            yield "patch_size must be even, and its heads a multiple of 4 wide"
        if POSITIONS in self.weights() and not 1 <= self.positions <= 2**16:
            yield f"table has {self.positions} positions a side"
        if self.has_fixed_size and self.positions % self.merge:
            yield f"{self.positions} patches a side do not merge in squares of {self.merge}"
        if self.activation not in ACTIVATIONS:
            yield f"activation {self.activation!r} is unknown"
        if self.norm_eps <= 0 or len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            yield "epsilon must be positive, and it needs a mean and a positive deviation for each colour"
        if self.output_size != text.hidden_size:
            yield f"features have {self.output_size} elements, and the language model's {text.hidden_size}"
        if not (0 <= self.token_id < 2**31 and 0 <= self.filler_id < text.vocab_size):
            yield "token ids are outside the vocabulary"
        if len(self.taps) > text.layers or set(self.taps) - set(range(self.layers)):
            yield f"deep features cannot come from the blocks {list(self.taps)}"


def linear(name: str, inputs: int, outputs: int, bias: bool, activation: str | None = None) -> Projection:
    return Projection(name, inputs, (Matrix(name, outputs, bias),), activation=activation)


@dataclass(frozen=True)
class Tower:
    config: TowerConfig
    tensors: dict[str, LazyTensor]
    #: The settings by which pictures are resized, under transformers' names.
    processor: dict[str, Any] = field(default_factory=dict)


class TowerModel(ModelContext):
    """A tower in the pieces that the runtime calls, so that a large picture can take several steps."""

    #: The keys and values of a picture lie in pages of this many patches.
    PAGE_SIZE = 256

    def __init__(self, tower: Tower, dtype: str) -> None:
        self.config = tower.config
        super().__init__(
            tensors=tower.tensors,
            formats={},
            parameter=functools.cache(lambda name: tower.tensors[name].load()),
            numerics=Numerics(dtype, dtype, self.PAGE_SIZE),
            layout=Layout(filter(None, (layer.state() for layer in self.config.each(Layer)))),
            lora_sites={},
            input_transforms={},
            observer=None,
        )

    def embed(self, pixels: Tensor, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """A row of `pixels` has a patch's bytes by row, column and colour. Also returns RoPE's table."""
        config, dtype = self.config, DTYPES[self.numerics.dtype]
        values = config.normalized(pixels.float().view(pixels.shape[0], -1, 3) / 255).flatten(1).to(dtype)
        vectors = config.position_vectors(self, coordinates)
        pairs = list(zip(config.rope.frequencies, config.rope.axes, strict=True))
        by_row, by_column = (
            coordinates[:, axis, None].float() * torch.tensor([f * (own == axis) for f, own in pairs])
            for axis in (Y, X)
        )
        rope = torch.cat([(angles := by_row + by_column).cos(), angles.sin()], 1)
        return config.embed(
            self, _rowwise(pixels), values, None if vectors is None else vectors.to(dtype)
        ), rope

    def attend(
        self, x: Tensor, rope: Tensor, rows: Tensor, pages: Tensor, pool: Tensor, layer: int
    ) -> Tensor:
        step = Step(rows, pages, [pool], rope_tables={self.config.rope: rope})
        x = self.config.block(layer)[0](self, step, x)
        pool.copy_(step.pools[0])
        return x

    def mlp(self, x: Tensor, layer: int) -> Tensor:
        return self.config.block(layer)[1](self, _rowwise(x), x)

    def norm(self, x: Tensor) -> Tensor:
        return self.config.last_norm(self, x) if self.config.last_norm else x

    def project(self, *merged: Tensor) -> tuple[Tensor, ...]:
        """Takes the merged rows of the normed result and of each tap. Returns each level's features."""
        return tuple(self.config.project(self, _rowwise(x), level, x) for level, x in enumerate(merged))


def _rowwise(x: Tensor) -> Step:
    """A step for layers that read neither its rows nor its pages."""
    return Step(x, x, [])
