"""Hugging Face folders that hold BERT. It is a plain module, and not a `Checkpoint`."""

from __future__ import annotations

import dataclasses
import logging
import re

import torch

from ..fields import Fields
from ..model.bert import ACTIVATIONS, Bert, BertConfig
from ..model.checkpoint import check_tensors
from ..quantize.ranges import narrow
from ..tensors import UNQUANTIZED
from . import huggingface
from .source import Source

_LOG = logging.getLogger(__name__)
_CLASSES = ("BertModel", "BertForMaskedLM", "BertForPreTraining")
#: These settings change the maths, and tank supports only the value given here.
_PLAIN = {"position_embedding_type": "absolute", "is_decoder": False, "quantization_config": None}
#: This maps tank's modules to the checkpoint's names, which in a block follow `encoder.layer.N.`.
_MODULES = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "type_embd": "embeddings.token_type_embeddings",
    "embd_norm": "embeddings.LayerNorm",
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "ffn_norm": "output.LayerNorm",
}


def read_settings(source: Source) -> tuple[BertConfig, str | None]:
    """Returns the shape, and the dtype if config.json names one. Refuses a model that tank cannot run."""
    fields = source.config
    for name in set(fields.get("architectures", tuple[str, ...], ())) - set(_CLASSES):
        raise fields.error("architectures", f"names {name}, but tank runs only BertModel, for embeddings")
    if "AutoModel" in fields.table("auto_map"):
        raise fields.error("auto_map", huggingface.EMBEDDING_CODE)
    for key, plain in _PLAIN.items():
        if fields.values.get(key, plain) != plain:
            raise fields.error(key, f"is {fields.values[key]!r:.60}, which is not supported in an encoder")
    own = {field.name for field in dataclasses.fields(BertConfig)} & fields.values.keys()
    config = Fields({key: fields.values[key] for key in own}, fields.where).build(BertConfig)
    if config.hidden_act not in ACTIVATIONS:
        raise fields.error("hidden_act", f"is {config.hidden_act!r:.60}. Supported: {', '.join(ACTIVATIONS)}")
    for key, value in vars(config).items():
        most = 1024 if key == "num_hidden_layers" else 2**24
        if key != "hidden_act" and not 0 < value <= most:
            raise fields.error(key, f"is {value}, and must be above 0 and at most {most}")
    if config.hidden_size % config.num_attention_heads:
        raise fields.error("num_attention_heads", "must divide hidden_size")
    return config, huggingface.declared_dtype(fields)


def read(source: Source, config: BertConfig, dtype: str) -> Bert:
    with torch.device("meta"):
        model = Bert(config)
    stored = source.tensors()
    # Early checkpoints say gamma and beta, and saved the positions, which only count up.
    found = {
        name.removeprefix("bert.")
        .replace("Norm.gamma", "Norm.weight")
        .replace("Norm.beta", "Norm.bias"): tensor
        for name, tensor in stored.items()
        if not name.endswith("embeddings.position_ids")
    }
    if heads := [name for name in found if name.startswith(("pooler.", "cls."))]:
        _LOG.warning("Embeddings do not use BERT's heads, so tank leaves out their %d tensors.", len(heads))
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    expected = {_source_name(name): (shape, UNQUANTIZED) for name, shape in shapes.items()}
    check_tensors(
        {name: found[name] for name in found if name not in heads}, dict(expected), str(source.path)
    )
    # The copies stay as they are if the mapped file changes.
    weights = {name: narrow(found[_source_name(name)].load(), name, dtype).clone() for name in shapes}
    model.load_state_dict(weights, assign=True)
    return model.eval().requires_grad_(False)


def _source_name(name: str) -> str:
    *block, module, suffix = re.sub(r"^blk\.", "encoder.layer.", name).split(".")
    return ".".join([*block, _MODULES[module], suffix])
