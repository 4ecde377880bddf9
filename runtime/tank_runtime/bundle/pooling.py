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
#: These settings change the vector, and tank supports only the value given here.
_FOLLOWED = {
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "transformer_task": "feature-extraction",
    "model_type": "SentenceTransformer",
    **{f"{name}_args": {} for name in ("tokenizer", "model", "config")},
    **{f"{name}_kwargs": {} for name in ("processing", "processor", "model", "config")},
    **dict.fromkeys(("truncate_dim", "query_length", "document_length")),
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


def pooling_file(folder: Path) -> str:
    """Returns the name of the Pooling module's settings file. Refuses modules that tank would not run."""
    path = folder / MODULES
    modules = _read(path, list[_Module])
    names = [re.sub(r"^sentence_transformers\.(.*\.)?", "", module.type) for module in modules]
    if names not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise SourceError(
            f"{path} lists {', '.join(names) or 'no modules':.200}. tank runs only a Transformer, then a "
            "Pooling, and perhaps a Normalize."
        )
    if modules[0].path or not re.fullmatch(r"\w[\w-]*", modules[1].path):
        raise SourceError(
            f"{path} must have the Transformer in its own folder, and the Pooling in one below."
        )
    return f"{modules[1].path}/config.json"


def from_modules(folder: Path) -> Pooling | None:
    """Reads the settings that sentence-transformers saved in `folder`. Returns None if there are none."""
    if not os.path.lexists(folder / MODULES):
        return None
    path = folder / pooling_file(folder)
    own, given, model = _read(path, dict[str, Any]), _settings(folder / INPUT), _settings(folder / MODEL)
    flags = (key.removeprefix("pooling_mode_") for key in own if key.startswith("pooling_mode_") and own[key])
    modes = own.get("pooling_mode") or [_FLAGS.get(flag, flag) for flag in flags] or "mean"
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _MODES:
        raise SourceError(f"{path} pools by {mode:.80}. Supported: {', '.join(_MODES)}.")
    tokenizer = (
        _read(folder / TOKENIZER_CONFIG, dict[str, Any]) if (folder / TOKENIZER_CONFIG).exists() else {}
    )
    longest = tokenizer.get("model_max_length")  # transformers writes 1e30 for none.
    longest = longest if isinstance(longest, int) and longest < 2**31 else None
    values = {
        "mode": _MODES[mode],
        "normalize": len(_read(folder / MODULES, list[_Module])) == 3,
        "prompts": model.get("prompts") or {},
        "default_prompt_name": model.get("default_prompt_name"),
        "max_seq_len": given.get("max_seq_length") or longest,
        "truncation_side": tokenizer.get("truncation_side") or "right",
        "lowercase": given.get("do_lower_case") or False,
    }
    try:
        pooling = msgspec.convert(values, Pooling)
    except msgspec.ValidationError as error:
        raise SourceError(f"{folder}: a setting of sentence-transformers is not valid: {error}.") from None
    if pooling.default_prompt_name not in (None, *pooling.prompts):
        raise SourceError(f"{folder / MODEL}: default_prompt_name is not among the prompts.")
    if own.get("include_prompt") is False and any(pooling.prompts.values()):
        raise SourceError(f"{path}: include_prompt is false, and tank pools over a prompt's tokens too.")
    return pooling


def _settings(path: Path) -> dict[str, Any]:
    values = _read(path, dict[str, Any]) if os.path.lexists(path) else {}
    for key, followed in _FOLLOWED.items():
        if values.get(key) not in (None, followed):
            raise SourceError(f"{path}: {key} is {values[key]!r:.200}, which is not supported.")
    return values


def _read(path: Path, kind: Any) -> Any:
    try:
        return msgspec.json.decode(read_text(path), type=kind)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise SourceError(f"{path} is not valid: {error}.") from None
