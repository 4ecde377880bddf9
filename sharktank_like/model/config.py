"""A model's settings, and the layers and tensors that they call for."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tank_runtime.errors import SourceError

from ..layers import Block, DeltaNet, Embedding, Experts, Matrix, Network, Projection, RmsNorm, attention, mlp
from ..layers.base import BIAS, CODES, INPUT_SCALE, KV_SCALE, ORDER, SCALE, WEIGHT
from ..layers.latent_attention import BIASED, LatentAttention
from ..layers.rope import RopeConfig

__all__ = ["BIAS", "CODES", "INPUT_SCALE", "KV_SCALE", "LINEARS", "ORDER", "SCALE", "WEIGHT", "ModelConfig"]

#: Those of a block that may have a bias.
LINEARS = attention.QKV + attention.OUTPUT + mlp.GATE_UP + mlp.DOWN
#: The largest value of each size. They are far above any real model's, and bound the work on a damaged file.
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
    #: The gate of the feed-forward block: "silu" or "gelu_tanh".
    activation: str = "silu"
    #: The linears of a block that have a bias, such as "attn_q".
    biases: tuple[str, ...] = ()
    #: How many positions, its own included, a token sees in `windowed_layers`.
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

    def head(self) -> Projection:
        table = Matrix("output", self.vocab_size, tied_to=self.head_name)
        return Projection("output", self.hidden_size, (table,), out_dtype="f32")

    @functools.cached_property
    def network(self) -> Network:
        return self.build_network()

    def build_network(self) -> Network:
        blocks = tuple(map(self.block, range(self.layers)))
        return Network(self.embedding(), blocks, self.norm("output_norm"), self.head())

    @functools.cached_property
    def stacks(self) -> dict[str, int]:
        """The matrices that hold one of each expert, and how many experts that is."""
        return {
            stack.name: each.routing.experts for each in self.network.each(Experts) for stack in each.stacks
        }

    @functools.cached_property
    def tables(self) -> list[str]:
        """The matrices in which tokens are looked up."""
        return [each.name for each in self.network.each(Embedding)]

    @functools.cached_property
    def routers(self) -> set[str]:
        """The small matrices that weigh experts."""
        layers = self.network.each(Experts)
        return {router.name for each in layers for router in (each.router, each.shared_gate) if router}

    @functools.cached_property
    def always_wide(self) -> set[str]:
        """The matrices that kernels read only unquantized."""
        return {each.expansion for each in self.network.each(LatentAttention)}

    def adaptable(self) -> dict[str, tuple[int, int]]:
        """The linears that an adapter may change. A delta net from GGUF has its heads in another order."""
        nets = (net for net in self.network.each(DeltaNet) if net.tiled)
        tiled = {matrix.name for net in nets for each in net.projections for matrix in each.matrices}
        projections = self.network.each(Projection)
        return {m.name: (m.outputs, p.inputs) for p in projections for m in p.matrices if m.name not in tiled}

    def parameter_counts(self) -> tuple[int, int]:
        """All of them, and those that one token uses."""
        total, unused = sum(map(math.prod, self.network.shapes.values())), 0
        for each in self.network.each(Experts):
            held = sum(math.prod(shape) for name, shape in each.weights().items() if "_exps." in name)
            unused += held // each.routing.experts * (each.routing.experts - each.routing.chosen)
        return total, total - unused

    @property
    def head_name(self) -> str:
        return "token_embd" if self.tied_embeddings else "output"

    @property
    def longest(self) -> int:
        """The most positions that RoPE allows. A config may gain a scaling and keep its length."""
        trained = {"yarn": self.rope.original_max_len, "linear": self.max_seq_len}.get(self.rope.scaling, 0)
        return max(self.max_seq_len, int(min(trained * self.rope.factor, _LIMITS["max_seq_len"])))

    def matrices(self) -> dict[str, tuple[int, int]]:
        """The shape of every matrix, by its name without a suffix, in the order of use."""
        return self._matrices

    @functools.cached_property
    def _matrices(self) -> dict[str, tuple[int, int]]:
        shapes = self.network.shapes.items()
        return {name.removesuffix(WEIGHT): (shape[0], shape[1]) for name, shape in shapes if len(shape) == 2}

    def plain_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor of an unquantized checkpoint."""
        return self.network.shapes

    def outputs(self, linears: tuple[str, ...], layer: int = 0) -> list[int]:
        """Of those linears of a block."""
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
        if self.activation not in ("silu", "gelu_tanh"):
            yield f"the activation {self.activation!r} is unknown"
        for name in set(self.biases) - {*LINEARS, *BIASED}:
            yield f"biases names {name!r}, which is not a linear"
        for token in self.eos_token_ids:
            if not 0 <= token < self.vocab_size:
                yield f"the EOS id {token} is outside the vocabulary of {self.vocab_size}"
        if set(self.windowed_layers) - set(range(self.layers)):
            yield "windowed_layers must name layers of the model"
        if not bool(self.windowed_layers) <= self.window <= _LIMITS["max_seq_len"]:
            yield f"the window must be from 1 to {_LIMITS['max_seq_len']}"
        yield from self.rope.problems(self.head_dim)
