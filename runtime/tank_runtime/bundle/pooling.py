"""How a model's hidden states become one vector, from a bundle or from sentence-transformers' files."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ..errors import SourceError
from ..files.textfiles import read_text
from .file_names import POOLING, TOKENIZER_CONFIG
from .folder import holds_bundle, read_manifest

MODULES, INPUT, MODEL = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_Length = Annotated[int, msgspec.Meta(gt=0)]
_MODES: dict[str, Any] = {"lasttoken": "last", "mean": "mean", "cls": "first"}
#: Older versions of sentence-transformers set a flag named `pooling_mode_` and one of these keys.
_FLAGS = {"mean_tokens": "mean", "cls_token": "cls"}
_CONFIG = "config.json"
#: These settings change the result, and tank supports only the values given here.
_FOLLOWED: dict[str, list[Any]] = {
    **{f"{name}_args": [{}] for name in ("tokenizer", "model", "config")},
    **{f"{name}_kwargs": [{}] for name in ("processing", "processor", "model", "config")},
    **{name: [] for name in ("truncate_dim", "query_length", "document_length")},
}
_WITH_POOLING: dict[str, list[Any]] = {
    "modality_config": [{"text": {"method": "forward", "method_output_name": "last_hidden_state"}}],
    "transformer_task": ["feature-extraction"],
    "model_type": ["SentenceTransformer", "CrossEncoder"],
}
_WITHOUT_POOLING: dict[str, list[Any]] = {
    "transformer_task": ["sequence-classification", "text-generation"],
    "model_type": ["CrossEncoder"],
}


@dataclass(frozen=True)
class Pooling:
    """The defaults are for a language model that has no such settings."""

    #: The vector is the hidden state of the last or the first token, or the mean over all tokens.
    mode: Literal["last", "mean", "first"] = "last"
    #: A normalized vector is scaled to length 1.
    normalize: bool = True
    #: A prompt goes before the text. Prompts have names such as "query".
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    #: This limit counts special tokens too. None means the model's whole context.
    max_seq_len: _Length | None = None
    #: A longer text is cut at this end.
    truncation_side: Literal["left", "right"] = "right"
    lowercase: bool = False
    #: The checkpoint had no output head, so the model's logits mean nothing.
    headless: bool = False
    #: The model reads a query with a document, and the layers after its pooling give their score.
    reranks: bool = False
    #: The server gives the sigmoid of such a score.
    sigmoid: bool = False
    #: An encoder counts positions from this id plus one, and leaves the id itself out of the count.
    padding_id: int | None = None

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


@dataclass(frozen=True)
class _Module:
    type: str
    path: str


def read_pooling(folder: str | os.PathLike[str]) -> Pooling:
    """Reads the pooling settings of a bundle or a checkpoint folder."""
    path = Path(folder)
    if not holds_bundle(path):
        return from_modules(path) or Pooling()
    return _read(path / POOLING, Pooling) if POOLING in read_manifest(path).files else Pooling()


def module_folders(folder: Path) -> list[tuple[str, str]]:
    """Returns the kind and the folder of each module after the Transformer. Refuses unknown modules."""
    path = folder / MODULES
    modules = _read(path, list[_Module])
    kinds = [re.sub(r"^sentence_transformers\.(.*\.)?", "", module.type) for module in modules]
    if not re.fullmatch(
        r"Transformer(,LogitScore|,Pooling(,Dense|,LayerNorm)*(,Normalize)?)?", ",".join(kinds)
    ):
        raise SourceError(
            f"{path} lists {', '.join(kinds) or 'no modules':.200}. After a Transformer, tank runs only a "
            "LogitScore, or a Pooling that Dense, LayerNorm and at last Normalize may follow."
        )
    # Normalize has no files.
    later = [(kind, module.path) for kind, module in zip(kinds[1:], modules[1:], strict=True)]
    if modules[0].path or not all(
        re.fullmatch(r"\w[\w-]*", name) for kind, name in later if kind != "Normalize"
    ):
        raise SourceError(
            f"{path} must have the Transformer in its own folder, and the others in folders below."
        )
    return later


def module_files(folder: Path) -> list[str]:
    """Returns the names of the files that those modules are read from."""
    files = {"Normalize": (), **dict.fromkeys(("Dense", "LayerNorm"), (_CONFIG, "model.safetensors"))}
    return [f"{name}/{file}" for kind, name in module_folders(folder) for file in files.get(kind, (_CONFIG,))]


def from_modules(folder: Path) -> Pooling | None:
    """Reads the settings that sentence-transformers saved in `folder`. Returns None if there are none."""
    if not os.path.lexists(folder / MODULES):
        return None
    modules = dict(module_folders(folder))
    pools = "Pooling" in modules
    given, model = _settings(folder / INPUT, pools), _settings(folder / MODEL, pools)
    own = _read(path := folder / modules["Pooling"] / _CONFIG, dict[str, Any]) if pools else {}
    flags = (key.removeprefix("pooling_mode_") for key in own if key.startswith("pooling_mode_") and own[key])
    modes = own.get("pooling_mode") or [_FLAGS.get(flag, flag) for flag in flags] or "mean"
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _MODES:
        raise SourceError(f"{path} pools by {mode:.80}. Supported: {', '.join(_MODES)}.")
    values = {
        "mode": _MODES[mode] if pools else "last",
        "normalize": "Normalize" in modules,
        "prompts": model.get("prompts") or {},
        "default_prompt_name": model.get("default_prompt_name"),
        "max_seq_len": given.get("max_seq_length") or None,
        "lowercase": given.get("do_lower_case") or False,
        "reranks": not pools or model.get("model_type") == "CrossEncoder",
    }
    pooling = with_tokenizer_limits(_checked(values, folder), folder)
    if pooling.default_prompt_name not in (None, *pooling.prompts):
        raise SourceError(f"{folder / MODEL}: default_prompt_name is not among the prompts.")
    if own.get("include_prompt") is False and any(pooling.prompts.values()):
        raise SourceError(f"{path}: include_prompt is false, and tank pools over a prompt's tokens too.")
    return pooling


def with_tokenizer_limits(pooling: Pooling, folder: Path) -> Pooling:
    """Adds where and how the checkpoint's tokenizer cuts a text."""
    path = folder / TOKENIZER_CONFIG
    tokenizer = _read(path, dict[str, Any]) if path.exists() else {}
    longest = tokenizer.get("model_max_length")  # transformers writes 1e30 for none.
    limits = {
        "max_seq_len": pooling.max_seq_len
        or (longest if isinstance(longest, int) and longest < 2**31 else None),
        "truncation_side": tokenizer.get("truncation_side") or "right",
    }
    return _checked(vars(pooling) | limits, folder)


def _checked(values: dict[str, Any], folder: Path) -> Pooling:
    try:
        return msgspec.convert(values, Pooling)
    except msgspec.ValidationError as error:
        raise SourceError(f"{folder}: a setting of sentence-transformers is not valid: {error}.") from None


def _settings(path: Path, pools: bool) -> dict[str, Any]:
    values = _read(path, dict[str, Any]) if os.path.lexists(path) else {}
    for key, followed in (_FOLLOWED | (_WITH_POOLING if pools else _WITHOUT_POOLING)).items():
        if values.get(key) not in (None, *followed):
            raise SourceError(f"{path}: {key} is {values[key]!r:.200}, which is not supported.")
    return values


def _read(path: Path, kind: Any) -> Any:
    try:
        return msgspec.json.decode(read_text(path), type=kind)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise SourceError(f"{path} is not valid: {error}.") from None
