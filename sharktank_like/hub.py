"""Models on the Hugging Face hub."""

from __future__ import annotations

import os
from pathlib import Path

from tank_runtime.errors import SourceError

_SETTINGS = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_WEIGHTS = ["model*.safetensors"]


def snapshot(model_id: str) -> Path | None:
    """The last download of a model. This reads the hub's cache itself, as its client is slow to import."""
    user_cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", f"{user_cache}/huggingface")
    cache = os.environ.get("HF_HUB_CACHE", os.environ.get("HUGGINGFACE_HUB_CACHE", f"{home}/hub"))
    model = Path(os.path.expandvars(os.path.expanduser(cache))) / f"models--{model_id.replace('/', '--')}"
    try:
        folder = model / "snapshots" / (model / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None
    return folder if folder.is_dir() else None


def download(model_id: str) -> Path:
    """The folder of a model's settings, tokenizer and safetensors files. No pickle or code is fetched."""
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.snapshot_download(model_id, allow_patterns=_SETTINGS + _WEIGHTS))
    except Exception as error:  # The client's network errors share no base, and change between releases.
        causes = (error, error.__cause__)
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            problem = "is gated. Accept its licence on its Hugging Face page, then run `hf auth login`"
        elif any(isinstance(c, errors.RepositoryNotFoundError | errors.HFValidationError) for c in causes):
            problem = (
                "is neither a path here nor a model on the Hugging Face hub. "
                "Check the name; for a private model, run `hf auth login`"
            )
        elif any(getattr(getattr(c, "response", None), "status_code", 0) in (401, 403) for c in causes):
            problem = (
                "was refused by the Hugging Face hub or a proxy. "
                "If it is gated or private, run `hf auth login` with a token that may read it"
            )
        elif isinstance(error, OSError) and error.filename:
            problem = f"cannot be saved to {error.filename}: {error.strerror}"
        else:
            reason = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
            problem = f"could not be downloaded, as the Hugging Face hub is unreachable ({reason:.200})"
        raise SourceError(f"{model_id} {problem}.") from error
