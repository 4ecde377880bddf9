"""What follows a model's pooling: sentence-transformers' modules, or a reranker's yes and no."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tank_runtime.bundle.dense import Dense, to_file
from tank_runtime.bundle.file_names import DENSE, POOLING
from tank_runtime.bundle.pooling import MODULES, Pooling, module_folders
from tank_runtime.errors import SourceError
from tank_runtime.text.tokenization.tokenizer import Tokenizer

from ..containers import safetensors
from ..fields import Fields
from ..model.checkpoint import Checkpoint, check_tensors
from ..tensor_names import WEIGHT
from ..tensors import UNQUANTIZED
from .source import CONFIG, WEIGHTS

#: The keys are classes of `torch.nn`.
_ACTIVATIONS = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
#: This is that of `torch.nn.LayerNorm`.
_EPS = 1e-5


def _modules(folder: Path) -> list[tuple[str, Path]]:
    listed = module_folders(folder) if os.path.lexists(folder / MODULES) else []
    return [(kind, folder / name) for kind, name in listed]


def pools(folder: Path) -> bool:
    return any(kind == "Pooling" for kind, _ in _modules(folder))


def has_sigmoid(config: Fields) -> bool:
    """Whether vLLM gives the sigmoid of a reranker's score."""
    if problem := config.get("problem_type", str, None):
        return bool(problem != "regression")
    key = "sbert_ce_default_activation_function"
    name = config.table("sentence_transformers").get("activation_fn", str, config.get(key, str, "Sigmoid"))
    if not name.endswith(("Sigmoid", "Identity")):
        raise SourceError(
            f"{config.where}: the scores' activation is {name!r:.80}. Supported: Sigmoid, Identity."
        )
    return bool(name.endswith("Sigmoid"))


def read_dense(folder: Path, width: int, reranks: bool) -> list[Dense]:
    """Returns the Dense and LayerNorm modules, which follow a pooling of this `width`."""
    layers = []
    for kind, path in _modules(folder):
        if kind == "Dense":
            layers.append(_dense(path, width))
            width = len(layers[-1].weight)
        elif kind == "LayerNorm":
            layers.append(Dense(*_weights(path, "norm", (width,), True), eps=_EPS))
    if reranks and pools(folder) and width != 1:
        raise SourceError(f"{folder / MODULES} gives {width} numbers for a pair, and a reranker gives one.")
    return layers


def _dense(path: Path, width: int) -> Dense:
    fields = Fields.from_file(path / CONFIG)
    if fields.get("use_residual", bool, False):
        raise fields.error("use_residual", "is not supported")
    if fields.get("module_input_name", str, "sentence_embedding") != "sentence_embedding":
        raise fields.error("module_input_name", "must be sentence_embedding")
    if fields.get("module_output_name", str, "scores") not in ("sentence_embedding", "scores"):
        raise fields.error("module_output_name", "must be sentence_embedding or scores")
    package, _, name = fields.get("activation_function", str, "torch.nn.Tanh").rpartition(".")
    if not package.startswith("torch.nn") or name not in _ACTIVATIONS:
        raise fields.error("activation_function", f"must be one of torch.nn's {', '.join(_ACTIVATIONS)}")
    shape = (fields.get("out_features", int), width)
    return Dense(*_weights(path, "linear", shape, fields.get("bias", bool, True)), _ACTIVATIONS[name])


def _weights(
    path: Path, module: str, shape: tuple[int, ...], has_bias: bool
) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
    if not os.path.lexists(path / WEIGHTS):
        raise SourceError(
            f"{path} has no {WEIGHTS}. tank does not load pickle files; save the model again with "
            "sentence-transformers."
        )
    found, shapes = (
        safetensors.read(path / WEIGHTS),
        {"weight": shape} | ({"bias": shape[:1]} if has_bias else {}),
    )
    check_tensors(found, {f"{module}.{key}": (each, UNQUANTIZED) for key, each in shapes.items()}, str(path))
    weight, *bias = (np.array(found[f"{module}.{key}"].load().float().numpy()) for key in shapes)
    return weight, bias[0] if bias else None


def _answer_tokens(folder: Path, config: Fields, tokenizer: Tokenizer | None) -> list[int]:
    """Returns the ids of yes and perhaps no, if the model reranks by them. vLLM's setting names them too."""
    for kind, path in _modules(folder):
        if kind == "LogitScore":
            fields = Fields.from_file(path / CONFIG)
            no = fields.get("false_token_id", int, None)
            return [fields.get("true_token_id", int), *([] if no is None else [no])]
    words = config.get("classifier_from_token", tuple[str, ...], ())
    ids = [tokenizer and tokenizer.backend.token_to_id(word) for word in reversed(words)]
    if len(words) not in (0, 2) or None in ids:
        raise config.error("classifier_from_token", "must have two tokens of the tokenizer: no, and then yes")
    return [int(each or 0) for each in ids]


def language_model_assets(
    folder: Path, config: Fields, tokenizer: Tokenizer | None, pooling: Pooling | None, model: Checkpoint
) -> dict[str, bytes]:
    """Returns the files that say how a language model embeds or reranks, if it was saved for either."""
    if answers := _answer_tokens(folder, config, tokenizer):
        name, network = model.config.lm_head_name, model.config.network
        if network.logit_cap or network.lm_head.multiplier != 1 or f"{name}.bias" in model.tensors:
            raise SourceError(
                f"{folder} caps, scales or shifts its logits, which tank's reranking does not do."
            )
        if not all(0 <= token < model.config.vocab_size for token in answers):
            raise SourceError(f"{folder}: the tokens of its answers, {answers}, are not in its vocabulary.")
        if name + WEIGHT not in model.tensors or (pooling and pooling.headless):
            raise SourceError(f"{folder} reranks with its LM head, which must be there and not quantized.")
        # The logit of yes less that of no needs only those two rows of the LM head.
        yes, *no = model.tensors[name + WEIGHT].load()[answers].float().numpy()
        layers = [Dense((yes - sum(no))[None], None)]
        pooling = dataclasses.replace(pooling or Pooling(), mode="last", normalize=False, reranks=True)
    elif pooling is None:
        return {}
    elif not (layers := read_dense(folder, model.config.hidden_size, pooling.reranks)) and pooling.reranks:
        raise SourceError(f"{folder / MODULES} has no module that gives a language model's score.")
    pooling = dataclasses.replace(pooling, sigmoid=pooling.reranks and has_sigmoid(config))
    return {POOLING: pooling.to_json()} | ({DENSE: to_file(layers)} if layers else {})
