"""BERT, and RoBERTa and MPNet, which differ from it only in how they tell positions and in some names."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...model.encoder import EncoderConfig
from .family import EncoderFamily, Modules, Shape

#: transformers' MPNet has these, whatever its config says.
_BUCKETS, _FARTHEST, _MPNET_PADDING_ID = 32, 128, 1


class Bert(EncoderFamily):
    prefix, heads = "bert.", ("pooler.", "cls.", "lm_head.", "classifier.")
    #: These name q, k, v, the attention's output and its norm.
    _attention: ClassVar[tuple[str, ...]] = (
        *("self.query", "self.key", "self.value"),
        *("output.dense", "output.LayerNorm"),
    )
    _classifier_names: ClassVar[tuple[str, str]] = ("pooler.dense", "classifier")

    def _read_config(self) -> EncoderConfig:
        if (kind := self.fields.get("position_embedding_type", str, "absolute")) != "absolute":
            raise self.fields.error("position_embedding_type", f"is {kind!r:.60}, which is not supported")
        positions = self._count("max_position_embeddings", 512)
        return EncoderConfig(
            **self._sizes(),
            eps=self._positive("layer_norm_eps", 1e-12),
            activation=self._activation("hidden_act"),
            max_seq_len=positions,
            positions=positions,
            segments=self._count("type_vocab_size", 2),
        )

    def _modules(self) -> Modules:
        config, width, inner = self.config, self.config.width, self.config.inner_width
        modules: Modules = {
            "embeddings.word_embeddings": ("token_embd", (config.vocab_size, width), False),
            "embeddings.position_embeddings": ("position_embd", (config.positions, width), False),
            "embeddings.LayerNorm": ("embd_norm", (width,), True),
        }
        if config.segments:
            modules["embeddings.token_type_embeddings"] = ("type_embd", (config.segments, width), False)
        block: dict[str, tuple[str, Shape]] = {
            f"attention.{name}": (f"attn_{own}", (width,) if own == "norm" else (width, width))
            for name, own in zip(self._attention, ("q", "k", "v", "output", "norm"), strict=True)
        }
        block["intermediate.dense"] = ("ffn_up", (inner, width))
        block |= {"output.dense": ("ffn_down", (width, inner)), "output.LayerNorm": ("ffn_norm", (width,))}
        for i in range(config.layers):
            modules |= {
                f"encoder.layer.{i}.{n}": (f"blk.{i}.{own}", s, True) for n, (own, s) in block.items()
            }
        return modules

    def _classifier(self) -> list[tuple[str, Shape, bool, dict[str, Any]]]:
        (first, second), width = self._classifier_names, self.config.width
        return [(first, (width, width), True, {"activation": "tanh"}), (second, (1, width), True, {})]


class Roberta(Bert):
    prefix = "roberta."
    _classifier_names = ("classifier.dense", "classifier.out_proj")

    def _read_config(self) -> EncoderConfig:
        config, padding_id = super()._read_config(), self._padding_id()
        if not 0 <= padding_id < config.positions - 1:
            raise self.fields.error("pad_token_id", f"is {padding_id}, which leaves the model no positions")
        return dataclasses.replace(
            config, padding_id=padding_id, max_seq_len=config.positions - padding_id - 1
        )

    def _padding_id(self) -> int:
        return int(self.fields.get("pad_token_id", int, 1))


class MpNet(Roberta):
    prefix = "mpnet."
    _attention = ("attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm")

    def _read_config(self) -> EncoderConfig:
        return dataclasses.replace(super()._read_config(), segments=0, has_distance_bias=True)

    def _padding_id(self) -> int:
        return _MPNET_PADDING_ID

    def _modules(self) -> Modules:
        buckets = ("buckets", (_BUCKETS, self.config.heads), False)
        return super()._modules() | {"encoder.relative_attention_bias": buckets}

    def _rearranged(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """As in T5, each direction has a bucket for each short distance and each range of long ones."""
        reach, half, exact = self.config.max_seq_len, _BUCKETS // 2, _BUCKETS // 4
        ahead = torch.arange(-reach, reach)
        distance = ahead.abs()
        steps = (distance.clamp(min=exact) / exact).log() / math.log(_FARTHEST / exact) * (half - exact)
        buckets = torch.where(distance < exact, distance, (exact + steps.long()).clamp(max=half - 1))
        table = tensors.pop("buckets.weight").float()
        return tensors | {"distance_bias": table[buckets + half * (ahead > 0)].T.contiguous()}
