"""EAGLE-3 drafters, as the speculators package saves them or as their authors do."""

from __future__ import annotations

import pickle
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from tank_runtime.errors import SourceError

from ..families import llama, qwen3
from ..families.settings import read_window, with_window
from ..families.tensor_names import Tensors, renamed
from ..fields import Fields
from ..layers import Attention, Block, Layer, Matrix, ModelContext, Network, Projection, RmsNorm, Step
from ..layers.network import Sublayer
from ..model.checkpoint import Checkpoint
from ..sources import huggingface
from ..sources.source import PICKLED_WEIGHTS, Source
from ..tensor_names import WEIGHT
from ..tensors import DTYPE_NAMES, LazyTensor, TensorType
from .base import TARGET_IDS, Drafter, Pairing, joined

_TAPS = "eagle_aux_hidden_state_layer_ids"
_MODULES = qwen3.MODULES | {
    "blk.{}.feature_norm": "model.layers.{}.hidden_norm",
    "blk.{}.merge": "model.fc",
    "blk.{}.merge_norm": "model.input_norm",
    "stream_norm.{}": "model.fc_norm.{}",
}


@dataclass(frozen=True)
class _Merge(Layer):
    """Projects several of the target's residual streams to one vector of features."""

    #: There may be a norm for each stream, and one for all of them side by side.
    norms: tuple[RmsNorm, ...]
    whole_norm: RmsNorm | None
    projection: Projection

    def children(self) -> tuple[Layer | None, ...]:
        return *self.norms, self.whole_norm, self.projection

    def __call__(self, model: ModelContext, *streams: Tensor) -> Tensor:
        normed = [norm(model, x) for norm, x in zip(self.norms, streams, strict=False)] or streams
        return self.projection(
            model, Step(streams[0], streams[0], []), joined(model, *normed), self.whole_norm
        )


@dataclass(frozen=True)
class _FirstSublayer(Sublayer):
    """Attends over tokens and features, and adds the result to the features."""

    pairing: Pairing
    attention: Attention
    norms_residual: bool

    def children(self) -> tuple[Layer, ...]:
        return self.pairing, self.attention

    def __call__(self, model: ModelContext, step: Step, x: Tensor) -> Tensor:
        both, normed = self.pairing(model, step, x)
        residual = normed if self.norms_residual else step.extras["features"]
        return self.attention(model, step, both, None, residual)


@dataclass(frozen=True)
class Eagle3(Drafter, qwen3.Qwen3):
    #: A drafter for Qwen3 has that family's norms on q and k.
    head_norms: bool = False
    norms_residual: bool = False
    #: There may be a norm on each stream before they are merged, or one on all of them together.
    norms_streams: bool = False
    norms_merged: bool = False

    def attention(self, layer: int) -> Attention:
        return (qwen3.Qwen3 if self.head_norms else llama.Llama).attention(self, layer)

    def block(self, layer: int) -> Block:
        if layer:
            return llama.Llama.block(self, layer)
        pairing = Pairing(self.norm("blk.0.attn_norm"), self.norm("blk.0.feature_norm"))
        attention = replace(self.attention(0), input_size=2 * self.hidden_size)
        return _FirstSublayer(pairing, attention, self.norms_residual), llama.Llama.block(self, 0)[1]

    def lm_head(self) -> Projection:
        return replace(super().lm_head(), matrices=(Matrix("output", self.draft_vocab_size),))

    def build_network(self) -> Network:
        count, width, matrix = len(self.taps), self.target_width, Matrix("blk.0.merge", self.hidden_size)
        merge = _Merge(
            tuple(self.norm(f"stream_norm.{i}", width) for i in range(count)) if self.norms_streams else (),
            self.norm("blk.0.merge_norm", count * width) if self.norms_merged else None,
            Projection(matrix.name, count * width, (matrix,)),
        )
        return replace(super().build_network(), merge=merge)


def read_config(fields: Fields, target_layers: int) -> Eagle3:
    if (kind := fields.get("speculators_model_type", str, "eagle3")) != "eagle3":
        raise fields.error("speculators_model_type", f"is {kind!r}. Supported: eagle3")
    layer = fields.table("transformer_layer_config") if "speculators_model_type" in fields else fields
    if (family := layer.get("model_type", str)) not in ("llama", "qwen3"):
        raise layer.error("model_type", f"is {family!r}. Supported: llama, qwen3")
    defaults = {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048} | (
        {"head_dim": 128} if family == "qwen3" else {}
    )
    config = llama.read_shape(layer, Eagle3, "eagle3", defaults)
    config = with_window(config, layer, read_window(layer, 0), ())
    # `eagle_config` names the layers whose output is taken, and a tap is a layer's input.
    outputs = tuple(i + 1 for i in fields.table("eagle_config").get(_TAPS, tuple[int, ...], ()))
    taps = fields.get(_TAPS, tuple[int, ...], outputs) or (2, target_layers // 2, target_layers - 3)
    if not all(0 <= tap <= target_layers for tap in taps) or len(taps) > 16:
        raise fields.error(_TAPS, f"is {list(taps)}, and the target has {target_layers} layers")
    config = replace(
        config,
        tied_embeddings=False,
        biases=llama.attention_biases(layer),
        taps=taps,
        target_width=fields.get("target_hidden_size", int, config.hidden_size),
        draft_vocab_size=fields.get("draft_vocab_size", int, 32000),
        head_norms=family == "qwen3",
        norms_features=fields.get("norm_output", bool, False),
        norms_residual=fields.get("norm_before_residual", bool, False),
        norms_streams=fields.get("fc_norm", bool, False),
        norms_merged=fields.get("norm_before_fc", bool, False),
    )
    if not 0 < config.draft_vocab_size <= config.vocab_size or config.windowed_layers not in (
        (),
        tuple(range(config.layers)),
    ):
        raise fields.error(
            "draft_vocab_size", "must be from 1 to vocab_size, and all layers or none have a window"
        )
    return config


def read(source: Source, target_layers: int, has_weights: bool = True) -> Checkpoint:
    """The result lacks `token_embd` if the drafter uses the target's. A preset needs only the config."""
    folder, fields = source.path, source.config
    config = read_config(fields, target_layers)
    if has_weights:
        pickled = not source.shards and (folder / PICKLED_WEIGHTS).exists()
        found = _unpickled(folder / PICKLED_WEIGHTS) if pickled else source.tensors()
    else:
        shapes = config.tensor_shapes().items()
        found = {
            _FAMILY.source_name(n): LazyTensor(TensorType(shape, "bf16"), torch.Tensor) for n, shape in shapes
        }
        found = {name.removeprefix("model."): tensor for name, tensor in found.items()}
        found["d2t"] = LazyTensor(TensorType((config.draft_vocab_size,), "i64"), torch.Tensor)
    found.pop("t2d", None)  # Only training needs this inverse of d2t.
    offsets, found = found.pop("d2t", None), renamed(found, {"midlayer.": "layers.0."})
    found = {name if name.startswith("lm_head.") else f"model.{name}": t for name, t in found.items()}
    table = TensorType((config.vocab_size, config.hidden_size), "f32")
    borrowed = (
        found.setdefault("model.embed_tokens.weight", stand_in := LazyTensor(table, torch.Tensor)) is stand_in
    )
    checkpoint = huggingface.assemble(folder, fields, _FAMILY, config, found)
    tensors = {
        name: t for name, t in checkpoint.tensors.items() if not borrowed or name != "token_embd" + WEIGHT
    }
    if config.draft_vocab_size < config.vocab_size:
        tensors[TARGET_IDS] = _target_ids(offsets, config, folder)
    return replace(checkpoint, tensors=tensors, has_weights=has_weights)


def _target_ids(offsets: LazyTensor | None, config: Eagle3, folder: Path) -> LazyTensor:
    size = config.draft_vocab_size
    if offsets is None or offsets.type.shape != (size,):
        raise SourceError(
            f"{folder} needs d2t with {size} offsets, as its vocabulary is smaller than the target's."
        )

    def load() -> Tensor:
        ids = torch.arange(size) + offsets.load().long()
        if ids.min() < 0 or ids.max() >= config.vocab_size:
            raise SourceError(f"{folder} is damaged: d2t leads outside the vocabulary.")
        return ids.int()[:, None]

    return LazyTensor(TensorType((size, 1), "i32"), load)


def _unpickled(path: Path) -> Tensors:
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        kinds = {
            name: TensorType(tuple(t.shape), DTYPE_NAMES.get(t.dtype, "other")) for name, t in tensors.items()
        }
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, KeyError, IndexError, ValueError):
        raise SourceError(f"{path} is damaged, or holds more than tensors.") from None
    return {name: LazyTensor(kind, tensors[name].clone) for name, kind in kinds.items()}


_FAMILY = replace(llama.FAMILY, modules=_MODULES)
