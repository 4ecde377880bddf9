"""The language model of Qwen3-VL, dense or with experts. For text it is Qwen3."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..fields import Fields
from ..model.config import ModelConfig
from ..tensors import LazyTensor, TensorType
from . import qwen3, qwen3_moe, sparse, wrappers
from .family import Family
from .rope_settings import without_axes
from .tensor_names import Tensors

_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 500000.0}
_EXPERTS = {"num_key_value_heads": 16, "moe_intermediate_size": 1408, "num_experts_per_tok": 4}


def _read_dense(fields: Fields) -> ModelConfig:
    text = fields.table("text_config").with_defaults(_DEFAULTS | {"num_key_value_heads": 32})
    return wrappers.tied_as_wrapper(qwen3.read_config(without_axes(text)), fields, False)


def _read_sparse(fields: Fields) -> ModelConfig:
    text = (
        fields.table("text_config").with_defaults(_DEFAULTS | _EXPERTS).with_values({"norm_topk_prob": True})
    )
    return wrappers.tied_as_wrapper(qwen3_moe.read_config(without_axes(text)), fields, False)


def _separate_dense(config: ModelConfig, tensors: Tensors) -> Tensors:
    return wrappers.language_model(tensors, ("visual",))


def _separate_sparse(config: qwen3_moe.Qwen3Moe, tensors: Tensors) -> Tensors:
    """The maker's stacks of experts have their inputs first. As in transformers, only the shape tells."""
    hidden, inner = config.hidden_size, config.expert_size
    usual = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}

    def upright(name: str, stack: LazyTensor) -> LazyTensor:
        shape = (config.experts, *usual.get(name.rpartition(".experts.")[2], ()))
        if len(shape) < 3 or stack.type.shape == shape or stack.type.shape != (shape[0], shape[2], shape[1]):
            return stack
        return LazyTensor(TensorType(shape, stack.type.dtype), lambda: stack.load().transpose(1, 2))

    text = _separate_dense(config, tensors)
    return sparse.by_expert(config, {name: upright(name, tensor) for name, tensor in text.items()})


def _read_gguf(config: ModelConfig, fields: Fields, tensors: dict[str, Any]) -> ModelConfig:
    """These two keys are for pictures, and are read again with the mmproj file."""
    fields.get("rope.dimension_sections", tuple[int, ...], ())
    fields.get("n_deepstack_layers", int, 0)
    return replace(config, architecture="qwen3_moe" if config.stacks else "qwen3")


def _wrapping(text: Family, model_class: str, gguf: str, **own: Any) -> Family:
    assert text.gguf
    style = replace(text.gguf, architecture=gguf, read=_read_gguf, dtype="bf16")
    return replace(text, model_class=f"{model_class}ForConditionalGeneration", gguf=style, **own)


FAMILY = _wrapping(qwen3.FAMILY, "Qwen3VL", "qwen3vl", read_config=_read_dense, separate=_separate_dense)
SPARSE = _wrapping(
    qwen3_moe.FAMILY, "Qwen3VLMoe", "qwen3vlmoe", read_config=_read_sparse, separate=_separate_sparse
)
