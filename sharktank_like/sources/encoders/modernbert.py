"""ModernBERT, which has RoPE, a gate, norms before its branches, and a window in most layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...model.encoder import EncoderConfig, rope_name
from .family import EncoderFamily, Modules, Shape

_FULL, _WINDOWED = "full_attention", "sliding_attention"
#: For each kind of layer, the earlier key for its base of RoPE, and the default.
_BASES = {_FULL: ("global_rope_theta", 160_000.0), _WINDOWED: ("local_rope_theta", 10_000.0)}
#: The checkpoint joins these matrices.
_JOINED = {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_gate_up": ("ffn_gate", "ffn_up")}


class ModernBert(EncoderFamily):
    prefix, heads = "model.", ("head.", "decoder.", "classifier.")

    def _read_config(self) -> EncoderConfig:
        fields, sizes, period = self.fields, self._sizes(), self._count("global_attn_every_n_layers", 3)
        usual = tuple(_WINDOWED if layer % period else _FULL for layer in range(sizes["layers"]))
        kinds = fields.get("layer_types", tuple[str, ...], usual)
        if len(kinds) != len(usual) or not _BASES.keys() >= set(kinds):
            raise fields.error("layer_types", f"must have {_FULL} or {_WINDOWED} for each layer")
        if sizes["width"] % (2 * sizes["heads"]):
            raise fields.error("num_attention_heads", "must divide half of hidden_size")
        if (window := self._count("local_attention", 128) // 2) == 0:
            raise fields.error("local_attention", "must be at least 2")
        bases = {kind: self._rope_base(kind) for kind in _BASES}
        return EncoderConfig(
            **sizes,
            eps=self._positive("norm_eps", 1e-5),
            activation=self._activation("hidden_activation"),
            max_seq_len=self._count("max_position_embeddings", 8192, most=2**18),
            rope_bases=tuple(bases[kind] for kind in kinds),
            windows=tuple(window if kind == _WINDOWED else 0 for kind in kinds),
        )

    def _rope_base(self, kind: str) -> float:
        own = self.fields.table("rope_parameters").table(kind)
        if "rope_scaling" in self.fields or own.get("rope_type", str, "default") != "default":
            raise own.error("rope_type", "or rope_scaling asks for a scaling. Use --model-impl transformers")
        if (base := own.get("rope_theta", float, self._positive(*_BASES[kind]))) <= 0:
            raise own.error("rope_theta", "must be above 0")
        return float(base)

    def _has(self, key: str) -> bool:
        return bool(self.fields.get(key, bool, False))

    def _modules(self) -> Modules:
        width, inner = self.config.width, self.config.inner_width
        norm, attention, mlp = map(self._has, ("norm_bias", "attention_bias", "mlp_bias"))
        modules: Modules = {
            "embeddings.tok_embeddings": ("token_embd", (self.config.vocab_size, width), False),
            "embeddings.norm": ("embd_norm", (width,), norm),
            "final_norm": ("output_norm", (width,), norm),
        }
        block: Modules = {
            "attn_norm": ("attn_norm", (width,), norm),
            "attn.Wqkv": ("attn_qkv", (3 * width, width), attention),
            "attn.Wo": ("attn_output", (width, width), attention),
            "mlp_norm": ("ffn_norm", (width,), norm),
            "mlp.Wi": ("ffn_gate_up", (2 * inner, width), mlp),
            "mlp.Wo": ("ffn_down", (width, inner), mlp),
        }
        for i in range(self.config.layers):
            modules |= {f"layers.{i}.{n}": (f"blk.{i}.{own}", s, b) for n, (own, s, b) in block.items()}
        del modules["layers.0.attn_norm"]  # The embedding's norm comes just before.
        return modules

    def _rearranged(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        for name in list(tensors):
            module, suffix = name.rsplit(".", 1)
            block, _, last = module.rpartition(".")
            if parts := _JOINED.get(last):
                pieces = tensors.pop(name).chunk(len(parts))
                tensors |= {
                    f"{block}.{part}.{suffix}": each for part, each in zip(parts, pieces, strict=True)
                }
            elif module.endswith("_norm"):
                tensors.setdefault(f"{module}.bias", torch.zeros_like(tensors[name]))
        head_dim = self.config.width // self.config.heads
        for base in dict.fromkeys(self.config.rope_bases):
            speeds = 1.0 / base ** (torch.arange(0, head_dim, 2).float() / head_dim)
            angles = torch.arange(self.config.max_seq_len).float()[:, None] * speeds
            tensors[rope_name(base)] = torch.cat([angles.cos(), angles.sin()], 1)
        return tensors

    def classifier_pooling(self) -> Any:
        if (name := self.fields.get("classifier_pooling", str, "cls")) not in ("cls", "mean"):
            raise self.fields.error("classifier_pooling", f"is {name!r:.60}. Supported: cls, mean")
        return "first" if name == "cls" else "mean"

    def _classifier(self) -> list[tuple[str, Shape, bool, dict[str, Any]]]:
        width, activation = self.config.width, self._activation("classifier_activation")
        return [
            ("head.dense", (width, width), self._has("classifier_bias"), {"activation": activation}),
            ("head.norm", (width,), self._has("norm_bias"), {"eps": self.config.eps}),
            ("classifier", (1, width), True, {}),
        ]
