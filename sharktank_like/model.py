"""The transformer, as a sequence of ops over a ragged batch. It runs eagerly, and the export traces it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import ops
from .checkpoint import Checkpoint
from .config import BIAS, CODES, GROUPS, INPUT_SCALE, KV_SCALE, SCALE, WEIGHT
from .ops.batching import ROW_FIELDS
from .tensors import DTYPES, TensorType

#: Called after each op with its site (such as "blk.3.ffn_down"), the op, its operands and its result.
Observer = Callable[[str, ops.Op, dict[str, Any], Any], None]


@dataclass(frozen=True)
class Numerics:
    """The choices that a checkpoint leaves open."""

    #: Of the activations between ops.
    dtype: str = "f32"
    kv_dtype: str = "f32"
    page_size: int = 32


@dataclass
class Step:
    """What the blocks of one forward pass share. `ops.batching` describes rows and pages."""

    rows: Tensor
    pages: Tensor
    cache: Tensor
    decode_rows: int = 0
    adapters: Tensor | None = None
    rope_tables: dict[ops.RopeTable, Tensor] = field(default_factory=dict)


class Transformer:
    """A checkpoint as a model.

    `parameter` gives a tensor by name. By default each is loaded on first use and kept; pass another
    function to stream them, to place them on a device or to trace.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        numerics: Numerics = Numerics(),
        parameter: Callable[[str], Tensor] | None = None,
        observer: Observer | None = None,
    ) -> None:
        self.checkpoint, self.config, self.numerics = checkpoint, checkpoint.config, numerics
        self.parameter = parameter or functools.cache(lambda name: checkpoint.tensors[name].load())
        self.observer = observer
        self._shapes = self.config.matrices() | {"output": (self.config.vocab_size, self.config.hidden_size)}
        self._ropes = {rope: rope.table() for rope in (self.config.rope, self.config.window_rope) if rope}
        groups = [_members(f"blk.{i}", group) for i in range(self.config.layers) for group in GROUPS]
        self._apart = {names for names in groups if not self._can_share_kernel(names)}
        #: For each linear: its first column in the adapters tensor, its inputs and its outputs.
        self.lora_sites: dict[str, tuple[int, int, int]] = {}
        self.lora_width = 0
        for name, (outputs, inputs) in self._shapes.items():
            if name != "token_embd":
                self.lora_sites[name] = (self.lora_width, inputs, outputs)
                self.lora_width += inputs + outputs

    @property
    def cache_type(self) -> TensorType:
        return self._attention_op(0).cache_type

    def new_cache(self, pages: int, device: torch.device | str = "cpu") -> Tensor:
        shape = self.cache_type.sizes({"pool": pages})
        return torch.zeros(shape, dtype=DTYPES[self.numerics.kv_dtype], device=device)

    def forward(self, step: Step, outputs: Tensor | None = None) -> Tensor:
        """The logits of the rows `outputs`, or of all. `step.cache` is the updated cache afterwards."""
        x = self.embed(step)
        for layer in range(self.config.layers):
            x = self.block(layer, x, step)
        return self.head(x, step, outputs)

    def embed(self, step: Step) -> Tensor:
        config, form = self.config, self.checkpoint.weight_format("token_embd")
        dtype = self.numerics.dtype
        op = ops.Embedding(config.vocab_size, config.hidden_size, form, dtype, config.embedding_scale)
        return self._call("token_embd", op, rows=step.rows, **self._matrix("token_embd"))

    def block(self, layer: int, x: Tensor, step: Step) -> Tensor:
        blk = f"blk.{layer}"
        qkv = self._project(blk, "attn_qkv", x, step, norm=f"{blk}.attn_norm.weight")
        x = self._add_branch(
            blk, "attn_output", "post_attention_norm", self._attend(layer, qkv, step), x, step
        )
        gate = self.config.activation
        inner = self._project(blk, "ffn_gate_up", x, step, norm=f"{blk}.ffn_norm.weight", gate=gate)
        return self._add_branch(blk, "ffn_down", "post_ffw_norm", inner, x, step)

    def head(self, x: Tensor, step: Step, outputs: Tensor | None = None) -> Tensor:
        if outputs is not None:
            x = ops.TakeRows(self.config.hidden_size, self.numerics.dtype)(x=x, indices=outputs)
            if step.adapters is not None:
                rows = ops.TakeRows(ROW_FIELDS, "i32")(x=step.rows, indices=outputs)
                step = Step(rows, step.pages, step.cache, adapters=step.adapters)
        return self._linear("output", ("output",), x, step, norm="output_norm.weight", out_dtype="f32")

    def _add_branch(self, blk: str, group: str, post_norm: str, y: Tensor, x: Tensor, step: Step) -> Tensor:
        """Projects `y` and adds it to the residual `x`."""
        if not self.config.post_norms:
            return self._project(blk, group, y, step, residual=x)
        norm = f"{blk}.{post_norm}.weight"
        op = ops.AddNorm(self.config.hidden_size, self.numerics.dtype, self._norm(norm))
        y = self._project(blk, group, y, step)
        return self._call(f"{blk}.{post_norm}", op, x=y, norm=self.parameter(norm), residual=x)

    def _project(self, blk: str, group: str, x: Tensor, step: Step, **fused: Any) -> Tensor:
        """Applies a group of linears: as one op, or as one each and then joined."""
        names = _members(blk, group)
        if names not in self._apart:
            return self._linear(f"{blk}.{group}", names, x, step, **fused)
        out, *others = (self._linear(name, (name,), x, step, norm=fused["norm"]) for name in names)
        for other in others:
            op = ops.Join((out.shape[1], other.shape[1]), self.numerics.dtype, fused.get("gate"))
            out = self._call(f"{blk}.{group}", op, first=out, second=other)
        return out

    def _linear(
        self,
        site: str,
        names: Sequence[str],
        x: Tensor,
        step: Step,
        norm: str | None = None,
        gate: str | None = None,
        residual: Tensor | None = None,
        out_dtype: str | None = None,
    ) -> Tensor:
        stored = [self.config.head_name if name == "output" else name for name in names]
        op = ops.Linear(
            in_features=self._shapes[names[0]][1],
            out_features=tuple(self._shapes[name][0] for name in names),
            format=self.checkpoint.weight_format(stored[0]),
            dtype=self.numerics.dtype,
            out_dtype=out_dtype or self.numerics.dtype,
            norm=self._norm(norm) if norm else None,
            bias=self._dtype(names[0] + BIAS),
            gate=gate,
            residual=residual is not None,
            delta=step.adapters is not None,
        )
        operands = {"x": x, "norm": self.parameter(norm)} if norm else {"x": x}
        if op.delta:
            lora = ops.LoraDelta(op.in_features, op.out_features, self.lora_width, op.dtype, op.norm)
            column = self.lora_sites[names[0]][0]
            operands["delta"] = lora(rows=step.rows, adapters=step.adapters, column=column, **operands)
        if op.format.activations == "static":
            operands["input_scale"] = self.parameter(stored[0] + INPUT_SCALE)
        for i, name in enumerate(stored):
            operands |= {f"{key}{i}": tensor for key, tensor in self._matrix(name).items()}
            if op.bias:
                operands[f"bias{i}"] = self.parameter(name + BIAS)
        if residual is not None:
            operands["residual"] = residual
        return self._call(site, op, **operands)

    def _attend(self, layer: int, qkv: Tensor, step: Step) -> Tensor:
        blk, config, op = f"blk.{layer}", self.config, self._attention_op(layer)
        table = self._ropes[config.window_rope if op.window and config.window_rope else config.rope]
        if table not in step.rope_tables:
            step.rope_tables[table] = table(rows=step.rows)
        operands = {"qkv": qkv, "rope": step.rope_tables[table], "rows": step.rows, "pages": step.pages}
        if op.qk_norm:
            operands |= {key: self.parameter(f"{blk}.attn_{key}.weight") for key in ("q_norm", "k_norm")}
        if op.kv_scales:
            operands["kv_scale"] = self.parameter(blk + KV_SCALE)
        out, step.cache = self._call(
            f"{blk}.attention", op, cache=step.cache, layer=layer, decode_rows=step.decode_rows, **operands
        )
        return out

    def _attention_op(self, layer: int) -> ops.Attention:
        config, kv_scale = self.config, self.checkpoint.tensors.get(f"blk.{layer}{KV_SCALE}")
        return ops.Attention(
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope_dim=config.rope.dim,
            layers=config.layers,
            page_size=self.numerics.page_size,
            dtype=self.numerics.dtype,
            kv_dtype=self.numerics.kv_dtype,
            scale=config.attention_scale or config.head_dim**-0.5,
            window=config.window if layer in config.windowed_layers else 0,
            qk_norm=self._norm(f"blk.{layer}.attn_q_norm.weight") if config.qk_norm else None,
            kv_scales=0 if kv_scale is None else 1 + len(kv_scale.type.shape),
        )

    def _can_share_kernel(self, names: tuple[str, ...]) -> bool:
        kinds = {(self.checkpoint.weight_format(name), self._dtype(name + BIAS)) for name in names}
        if len(kinds) > 1:
            return False
        form = kinds.pop()[0]
        if form.block and any(self._shapes[name][0] % form.block[0] for name in names[:-1]):
            return False
        if form.activations == "static" and self.checkpoint.has_weights and len(names) > 1:
            return len({self.checkpoint.tensors[name + INPUT_SCALE].load().item() for name in names}) == 1
        return True

    def _matrix(self, name: str) -> dict[str, Tensor]:
        if name + WEIGHT in self.checkpoint.tensors:
            return {"weight": self.parameter(name + WEIGHT)}
        return {"weight": self.parameter(name + CODES), "scale": self.parameter(name + SCALE)}

    def _norm(self, name: str) -> ops.Norm:
        return ops.Norm(self.config.norm_eps, self.checkpoint.tensors[name].type.dtype)

    def _dtype(self, name: str) -> str | None:
        return self.checkpoint.tensors[name].type.dtype if name in self.checkpoint.tensors else None

    def _call(self, site: str, op: ops.Op, **operands: Any) -> Any:
        result = op(**operands)
        if self.observer:
            self.observer(site, op, operands, result)
        return result


def _members(blk: str, group: str) -> tuple[str, ...]:
    return tuple(f"{blk}.{name}" for name in GROUPS[group])
