"""An adapter's two files: its settings and its tensors. Nothing here unpickles."""

from __future__ import annotations

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
from numpy.typing import NDArray

from ..errors import SourceError
from ..files.textfiles import read_text, refuse_lfs_pointer
from .names import TOWERS

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MERGE_ELSEWHERE = "Merge it into its base model with peft's `merge_and_unload`, and build from that."
_LARGEST_RANK = 2**16
_PICKLES = (".bin", ".pt", ".pth")
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
#: With any of these settings the result is not `W x + scale B A x`. An error calls them by these names.
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole retrained modules",
    "bias": "trained biases",
    "lora_bias": "trained biases",
    "trainable_token_indices": "retrained embeddings",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
}
#: These initializations also change the base weights, and the adapter does not hold that change.
_CHANGES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class Settings(msgspec.Struct, frozen=True):
    """The part of `adapter_config.json` that sets each module's rank and scale."""

    r: int
    lora_alpha: float
    use_rslora: bool | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_parameters: list[str] | None = None

    def pattern_key(self, module: str) -> str:
        """Returns the name that patterns must match: a parameter's, if PEFT adapted it as such."""
        parameter = f"{module}.weight"
        targeted = any(f".{parameter}".endswith(f".{target}") for target in self.target_parameters or ())
        return parameter if targeted else module

    def rank(self, module: str) -> int:
        return _lookup(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _lookup(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _lookup(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """Returns the value of the first pattern that matches the end of the module's path, from a dot on."""
    values = (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(values, default)


def adapter_files(adapter: str | os.PathLike[str]) -> tuple[Path, Path]:
    """Returns the files of an adapter's settings and tensors. It is given as its folder or as either file."""
    path = Path(adapter)
    if not path.exists():
        raise SourceError(f"The adapter {path} does not exist. Give the folder that holds its {CONFIG}.")
    folder = path if path.is_dir() else path.parent
    if not (folder / CONFIG).is_file():
        raise SourceError(f"{folder} has no {CONFIG}, which must give the adapter's r and lora_alpha.")
    weights = folder / WEIGHTS if path.is_dir() or path.name == CONFIG else path
    if not weights.exists():
        others = [file for file in sorted(folder.glob("adapter*")) if file.suffix in _PICKLES]
        if not others:
            raise SourceError(f"{folder} has no {WEIGHTS}.")
        weights = others[0]
    if weights.suffix in _PICKLES:
        raise SourceError(
            f"{weights} is a pickle, which can run code, so tank does not open it. If you trust it, convert "
            f"it: safetensors.torch.save_file(torch.load({weights.name!r}), {WEIGHTS!r})"
        )
    return folder / CONFIG, weights


def read_settings(path: Path) -> Settings:
    try:
        fields = json.loads(read_text(path))
        if isinstance(fields, dict):
            fields = {key: _unquoted(value) for key, value in fields.items() if value is not None}
            if (kind := fields.get("peft_type", "LORA")) != "LORA":
                raise SourceError(
                    f"{path} has peft_type {kind!r}, and tank reads only LORA. {MERGE_ELSEWHERE}"
                )
        settings = msgspec.convert(fields, Settings, strict=False)
        for pattern in [*(settings.rank_pattern or ()), *(settings.alpha_pattern or ())]:
            re.compile(rf"(.*\.)?({pattern})")
    except (ValueError, RecursionError, re.error, msgspec.ValidationError) as error:
        raise SourceError(f"{path} is not a valid adapter config: {error}.") from None
    if isinstance(saved := fields.get("modules_to_save"), list):
        fields["modules_to_save"] = [name for name in saved if not TOWERS.search(str(name))]
    for key, feature in _UNSUPPORTED.items():
        if fields.get(key) and fields[key] != "none":
            raise SourceError(f"{path} sets {key}, and tank does not support {feature}. {MERGE_ELSEWHERE}")
    if (start := str(fields.get("init_lora_weights"))).lower().startswith(_CHANGES_BASE):
        raise SourceError(
            f"{path} has init_lora_weights {start!r}, which changed the base weights too. {MERGE_ELSEWHERE}"
        )
    if not all(1 <= rank <= _LARGEST_RANK for rank in (settings.r, *(settings.rank_pattern or {}).values())):
        raise SourceError(f"{path}: r and each rank in rank_pattern must be from 1 to {_LARGEST_RANK}.")
    return settings


def _unquoted(value: Any) -> Any:
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value


def read_tensors(path: Path) -> dict[str, NDArray[np.float32]]:
    try:
        refuse_lfs_pointer(path)
        entries = safetensors.deserialize(path.read_bytes())
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from None
    except safetensors.SafetensorError as error:
        raise SourceError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from None
    tensors = {}
    for name, entry in sorted(entries, key=lambda item: item[0]):
        if entry["dtype"] not in _DTYPES:
            raise SourceError(f"{path}: {name} is {entry['dtype']}. Save the adapter in F32, BF16 or F16.")
        values = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
        if entry["dtype"] == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        tensors[name] = values.astype(np.float32, copy=False)
    return tensors
