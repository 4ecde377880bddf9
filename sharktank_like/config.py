"""The shape of a model, and the tensors that this shape calls for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tank_runtime.errors import SourceError

from .rope import RopeConfig

#: A block's linears. Those in one group read the same input, and share a kernel where they can.
GROUPS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_output": ("attn_output",),
    "ffn_gate_up": ("ffn_gate", "ffn_up"),
    "ffn_down": ("ffn_down",),
}
#: What follows a linear's name in the names of its tensors.
WEIGHT, CODES, SCALE, INPUT_SCALE, BIAS = ".weight", ".weight:qs", ".weight:d", ".q_input:rscale", ".bias"
#: What follows `blk.N` in the name of the KV scale: one value, or one for keys and one for values.
KV_SCALE = ".kv_cache.quantizer:rscale"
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
    """A decoder-only transformer. Families differ by these fields, not by their code."""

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
    #: Each head of q and k is normalized before RoPE.
    qk_norm: bool = False
    #: Each branch is normalized before it joins the residual.
    post_norms: bool = False
    embedding_scale: float = 1.0
    #: Multiplies the attention scores. None is `head_dim ** -0.5`.
    attention_scale: float | None = None
    #: How many positions, its own included, a token sees in `windowed_layers`.
    window: int = 0
    windowed_layers: tuple[int, ...] = ()
    #: The RoPE of `windowed_layers`, if they have their own.
    window_rope: RopeConfig | None = None

    @property
    def head_name(self) -> str:
        return "token_embd" if self.tied_embeddings else "output"

    @property
    def longest(self) -> int:
        """The most positions that RoPE allows. A config may gain a scaling and keep its length."""
        rope = self.rope
        # Gemma's length already includes the scaling of its full layers.
        linear = 0 if self.window_rope else self.max_seq_len
        trained = {"yarn": rope.original_max_len, "linear": linear}.get(rope.scaling, 0)
        return max(self.max_seq_len, int(min(trained * rope.factor, _LIMITS["max_seq_len"])))

    def block_linears(self) -> dict[str, tuple[int, int]]:
        """The `(outputs, inputs)` of each linear in a block."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "attn_q": (queries, hidden),
            "attn_k": (keys, hidden),
            "attn_v": (keys, hidden),
            "attn_output": (hidden, queries),
            "ffn_gate": (inner, hidden),
            "ffn_up": (inner, hidden),
            "ffn_down": (hidden, inner),
        }

    def matrices(self) -> dict[str, tuple[int, int]]:
        """The shape of every matrix, by its name without a suffix, in the order of use."""
        table = (self.vocab_size, self.hidden_size)
        linears = self.block_linears().items()
        blocks = {f"blk.{layer}.{name}": shape for layer in range(self.layers) for name, shape in linears}
        return {"token_embd": table, **blocks, self.head_name: table}

    def vectors(self) -> dict[str, int]:
        """The length of every norm weight and bias, by its full name."""
        block = {"attn_norm.weight": self.hidden_size, "ffn_norm.weight": self.hidden_size}
        if self.qk_norm:
            block |= dict.fromkeys(["attn_q_norm.weight", "attn_k_norm.weight"], self.head_dim)
        if self.post_norms:
            block |= dict.fromkeys(["post_attention_norm.weight", "post_ffw_norm.weight"], self.hidden_size)
        block |= {name + BIAS: self.block_linears()[name][0] for name in self.biases}
        blocks = {f"blk.{layer}.{name}": size for layer in range(self.layers) for name, size in block.items()}
        return {**blocks, "output_norm.weight": self.hidden_size}

    def plain_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor of an unquantized checkpoint."""
        matrices: dict[str, tuple[int, ...]] = {name + WEIGHT: s for name, s in self.matrices().items()}
        return matrices | {name: (size,) for name, size in self.vectors().items()}

    def check(self, where: str) -> None:
        """Refuses settings that no model can have."""
        if problem := next(self._problems(), None):
            raise SourceError(f"{where}: {problem}.")

    def _problems(self) -> Iterator[str]:
        for name, limit in _LIMITS.items():
            if not 1 <= getattr(self, name) <= limit:
                yield f"{name} is {getattr(self, name)}, and must be from 1 to {limit}"
        if self.heads % self.kv_heads:
            yield f"{self.heads} attention heads cannot share {self.kv_heads} key-value heads evenly"
        if self.norm_eps <= 0:
            yield f"the norms' epsilon is {self.norm_eps}, and must be positive"
        if self.activation not in ("silu", "gelu_tanh"):
            yield f"the activation {self.activation!r} is unknown"
        for name in set(self.biases) - self.block_linears().keys():
            yield f"biases names {name!r}, which is not a linear"
        for token in self.eos_token_ids:
            if not 0 <= token < self.vocab_size:
                yield f"the EOS id {token} is outside the vocabulary of {self.vocab_size}"
        if set(self.windowed_layers) - set(range(self.layers)):
            yield "windowed_layers must name layers of the model"
        if not bool(self.windowed_layers) <= self.window <= _LIMITS["max_seq_len"]:
            yield f"the window must be from 1 to {_LIMITS['max_seq_len']}"
        for rope in (self.rope, self.window_rope):
            if rope:
                yield from rope.problems(self.head_dim)
        if self.window_rope and (self.window_rope.dim != self.rope.dim or self.window_rope.long_divisors):
            yield "window_rope must rotate as many elements as rope, and cannot be longrope"
        if self.embedding_scale <= 0 or (self.attention_scale is not None and self.attention_scale <= 0):
            yield "the embedding scale and the attention scale must be positive"
