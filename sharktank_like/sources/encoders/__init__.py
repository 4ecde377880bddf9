"""Hugging Face folders that hold an encoder, for embeddings or as a reranker. It is not a `Checkpoint`."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any, NamedTuple

from torch import Tensor

from tank_runtime.bundle.dense import Dense
from tank_runtime.bundle.pooling import Pooling, from_modules, with_tokenizer_limits
from tank_runtime.errors import SourceError

from ...model.encoder import EncoderConfig
from .. import huggingface, sentence_modules
from ..source import Source
from .bert import Bert, MpNet, Roberta
from .family import EncoderFamily
from .modernbert import ModernBert

_LOG = logging.getLogger(__name__)
FAMILIES: dict[str, type[EncoderFamily]] = {
    "bert": Bert,
    "camembert": Roberta,
    "modernbert": ModernBert,
    "mpnet": MpNet,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
_CLASSIFIER = "ForSequenceClassification"
_CLASS_ENDINGS = ("Model", "ForMaskedLM", "ForPreTraining", _CLASSIFIER)


class Settings(NamedTuple):
    #: This is None if transformers' own code is to define the model.
    config: EncoderConfig | None
    pooling: Pooling
    #: Whether the checkpoint's own class turns a pair of texts into a score.
    classifies: bool


def read_settings(source: Source) -> Settings:
    """Reads all that the settings files decide. Refuses a model that tank cannot run."""
    fields, classes = source.config, source.config.get("architectures", tuple[str, ...], ())
    for name in classes:
        if not name.endswith(_CLASS_ENDINGS):
            raise fields.error("architectures", f"names {name}, but an encoder can only embed or rerank")
    if fields.table("auto_map").values.keys() & {"AutoModel", f"AutoModel{_CLASSIFIER}"}:
        raise fields.error("auto_map", huggingface.EMBEDDING_CODE)
    if "quantization_config" in fields:
        raise fields.error("quantization_config", "is not supported in an encoder. Use the unquantized model")
    huggingface.declared_dtype(fields)
    family, saved = _family(source), from_modules(source.path)
    # With a Pooling module, sentence-transformers leaves the checkpoint's classifier out.
    classifies = not sentence_modules.pools(source.path) and any(c.endswith(_CLASSIFIER) for c in classes)
    pooling = saved or with_tokenizer_limits(Pooling("mean", normalize=False), source.path)
    if classifies:
        labels = len(fields.table("id2label").values) or fields.get("num_labels", int, 2)
        if labels != 1:
            raise fields.error("id2label", f"has {labels} labels, and a reranker has one")
        mode: Any = family.classifier_pooling() if family else "first"
        pooling = dataclasses.replace(pooling, mode=mode, reranks=True)
    elif pooling.reranks and not sentence_modules.pools(source.path):
        raise fields.error(
            "architectures", f"names no class that ends in {_CLASSIFIER}, as a reranker's does"
        )
    if pooling.reranks:
        pooling = dataclasses.replace(pooling, sigmoid=sentence_modules.has_sigmoid(fields))
    config = family.config if family else None
    return Settings(
        config, dataclasses.replace(pooling, padding_id=config.padding_id if config else None), classifies
    )


def read(source: Source, settings: Settings, dtype: str) -> tuple[dict[str, Tensor], list[Dense]]:
    """Returns the tensors of tank's own `Encoder`, and the layers that follow its pooling."""
    family = _family(source)
    assert family and settings.config
    family.config = settings.config
    tensors, dense, left_out = family.read(source, dtype, settings.classifies)
    if left_out:
        _LOG.warning("The model's other heads are not used, so tank leaves out their %d tensors.", left_out)
    return tensors, dense


def _family(source: Source) -> EncoderFamily | None:
    model_type, model_impl = source.config.get("model_type", str), source.code.model_impl
    if model_type not in FAMILIES and model_impl == "tank":
        raise SourceError(
            f"{source} is a {model_type}, and tank's own encoders are {', '.join(FAMILIES)}. "
            "Leave out --model-impl tank to try transformers' model."
        )
    return (
        FAMILIES[model_type](source.config)
        if model_type in FAMILIES and model_impl != "transformers"
        else None
    )
