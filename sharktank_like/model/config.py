"""A model's settings, and the layers and tensors that they call for."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tank_runtime.errors import SourceError

from ..layers import Block, Embedding, Matrix, Network, Projection, RmsNorm
from ..layers.base import MatrixTraits
from ..layers.rope import RopeConfig
from ..tensor_names import LATENT_BIASES, LINEARS, WEIGHT

#: These limits are far above any real model's, and bound the work on a damaged file.
_LIMITS = {
    "vocab_size": 2**24,
    "hidden_size": 2**20,
    "intermediate_size": 2**22,
    "layers": 1024,
    "heads": 4096,
    "kv_heads": 4096,
    "head_dim": 4096,
    "max_seq_len": 2**30,
}


@dataclass(frozen=True)
class ModelConfig:
    """The settings that families share. Each family's subclass adds its own, and builds the blocks."""

    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    max_seq_len: int
    rope: RopeConfig
    tied_embeddings: bool = False
    eos_token_ids: tuple[int, ...] = ()
    #: The MLP's activation is "silu", "gelu_tanh" or "relu2".
    activation: str = "silu"
    #: These linears of each block have a bias. They are named like "attn_q".
    biases: tuple[str, ...] = ()
    #: In `windowed_layers`, a token sees this many positions, its own included.
    window: int = 0
    windowed_layers: tuple[int, ...] = ()

    def block(self, layer: int) -> Block:
        raise NotImplementedError

    def embedding(self) -> Embedding:
        return Embedding("token_embd", self.vocab_size, self.hidden_size)

    def norm(self, name: str, size: int | None = None) -> RmsNorm:
        return RmsNorm(name, size or self.hidden_size, self.norm_eps)

    def rope_of(self, layer: int) -> RopeConfig:
        return self.rope

    def lm_head(self) -> Projection:
        table = Matrix("output", self.vocab_size, tied_to=self.lm_head_name)
        return Projection("output", self.hidden_size, (table,), out_dtype="f32")

    @functools.cached_property
    def network(self) -> Network:
        return self.build_network()

    def build_network(self) -> Network:
        blocks = tuple(map(self.block, range(self.layers)))
        return Network(self.embedding(), blocks, self.norm("output_norm"), self.lm_head())

    @functools.cached_property
    def stacks(self) -> dict[str, int]:
        """The matrices that stack experts, and how many each holds."""
        return {name: traits.experts for name, traits in self.network.traits.items() if traits.experts}

    @functools.cached_property
    def embedding_tables(self) -> list[str]:
        return [name for name, traits in self.network.traits.items() if traits.is_embedding]

    @functools.cached_property
    def routers(self) -> set[str]:
        """The small matrices that weigh experts."""
        return {name for name, traits in self.network.traits.items() if traits.is_router}

    @functools.cached_property
    def unquantized_matrices(self) -> set[str]:
        """The matrices that kernels read only unquantized."""
        return {name for name, traits in self.network.traits.items() if traits.unquantized}

    def parameter_counts(self) -> tuple[int, int]:
        """Returns the number of all parameters, and of those that one token uses."""
        total = active = 0
        for name, shape in self.tensor_shapes().items():
            size, traits = math.prod(shape), self.network.traits.get(name.rpartition(".")[0], MatrixTraits())
            total += size
            active += size // traits.experts * traits.active_experts if traits.experts else size
        return total, active

    @property
    def lm_head_name(self) -> str:
        """The name of the matrix that makes the logits."""
        return "token_embd" if self.tied_embeddings else "output"

    @property
    def max_positions(self) -> int:
        """The most positions that RoPE allows. A config may gain a scaling and keep its length."""
        scaled = min(self.rope.scaled_length(self.max_seq_len), _LIMITS["max_seq_len"])
        return max(self.max_seq_len, int(scaled))

    def matrices(self) -> dict[str, tuple[int, int]]:
        """Returns the shape of every matrix, by its name without a suffix, in the order of use."""
        return self._matrices

    @functools.cached_property
    def _matrices(self) -> dict[str, tuple[int, int]]:
        shapes = self.network.shapes.items()
        return {name.removesuffix(WEIGHT): (shape[0], shape[1]) for name, shape in shapes if len(shape) == 2}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of every tensor of an unquantized checkpoint."""
        return self.network.shapes

    def output_sizes(self, linears: tuple[str, ...], layer: int = 0) -> list[int]:
        return [self.matrices()[f"blk.{layer}.{name}"][0] for name in linears]

    def check(self, where: str) -> None:
        """Refuses settings that no model can have."""
        if problem := next(self.problems(), None):
            raise SourceError(f"{where}: {problem}.")

    def problems(self) -> Iterator[str]:
        for name, limit in _LIMITS.items():
            if not 1 <= getattr(self, name) <= limit:
                yield f"{name} is {getattr(self, name)}, and must be from 1 to {limit}"
        if self.heads % self.kv_heads:
            yield f"{self.heads} attention heads cannot share {self.kv_heads} key-value heads evenly"
        if self.norm_eps <= 0:
            yield f"the norms' epsilon is {self.norm_eps}, and must be positive"
        if self.activation not in ("silu", "gelu_tanh", "relu2"):
            yield f"the activation {self.activation!r} is unknown"
        for name in set(self.biases) - {*LINEARS, *LATENT_BIASES}:
            yield f"biases names {name!r}, which is not a linear"
        for token in self.eos_token_ids:
            if not 0 <= token < self.vocab_size:
                yield f"the EOS id {token} is outside the vocabulary of {self.vocab_size}"
        if set(self.windowed_layers) - set(range(self.layers)):
            yield "windowed_layers must name layers of the model"
        if not (1 if self.windowed_layers else 0) <= self.window <= _LIMITS["max_seq_len"]:
            yield f"the window must be from 1 to {_LIMITS['max_seq_len']}"
        yield from self.rope.problems(self.head_dim)
