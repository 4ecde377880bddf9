"""Models on the Hugging Face hub. Files are fetched by name, as mirrors often cannot list a repository."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from tank_runtime.bundle import file_names, pooling
from tank_runtime.errors import SourceError

_LOG = logging.getLogger(__name__)
_CONFIG = "config.json"
_OPTIONAL = (
    "generation_config.json",
    file_names.TOKENIZER,
    file_names.TOKENIZER_CONFIG,
    file_names.SPECIAL_TOKENS,
    file_names.ADDED_TOKENS,
    file_names.CHAT_TEMPLATE,
    f"{file_names.MORE_TEMPLATES}/tool_use.jinja",
)
#: How long a hub may take to answer before a complete earlier download is used in its place.
_PATIENCE_SECONDS = 5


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
    from .sources import encoder, huggingface, quantized

    if (known := snapshot(model_id)) and _is_complete(known) and not _hub_answers(model_id):
        return known
    if (folder := _fetch(model_id, _CONFIG)) is None:
        raise SourceError(
            f"{model_id} is neither a path here nor a model with a {_CONFIG} on the Hugging Face hub. "
            "Check the name; for a private model, run `hf auth login`."
        )

    def fetch(name: str) -> bool:
        found = _fetch(model_id, name)
        if found not in (None, folder):
            raise SourceError(f"{model_id} changed on the hub while it was being downloaded. Try again.")
        return found is not None

    for name in quantized.SETTINGS_FILES:
        fetch(name)
    if fetch(pooling.MODULES):
        for name in (pooling.pooling_file(folder), pooling.INPUT, pooling.MODEL):
            fetch(name)
        pooling.from_modules(folder)
    (encoder if encoder.matches(folder) else huggingface).read_settings(folder)
    # The weights come last, so a copy that has them is complete.
    for name in _OPTIONAL:
        fetch(name)
    if not fetch(huggingface.WHOLE):
        if not fetch(huggingface.INDEX):
            raise SourceError(
                f"{model_id} has neither {huggingface.WHOLE} nor {huggingface.INDEX}. "
                "tank does not load pickle files; download a .gguf file yourself and give its path."
            )
        for shard in huggingface.indexed_shards(folder):
            if not fetch(shard):
                raise SourceError(f"{model_id} lacks {shard}, which its {huggingface.INDEX} names.")
    return folder


def _is_complete(folder: Path) -> bool:
    from .sources.huggingface import INDEX, WHOLE, indexed_shards

    sharded = (folder / INDEX).exists() and not (folder / WHOLE).exists()
    return all(
        (folder / name).exists() for name in (_CONFIG, *(indexed_shards(folder) if sharded else [WHOLE]))
    )


def _hub_answers(model_id: str) -> bool:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(model_id, _CONFIG), timeout=_PATIENCE_SECONDS)
    except Exception as error:  # The client's network errors share no base, and change between releases.
        if not constants.HF_HUB_OFFLINE:
            _LOG.warning(
                "Using the last download of %s. The hub did not serve it: %s.", model_id, _reason(error)
            )
        return False
    return True


def _fetch(model_id: str, name: str) -> Path | None:
    """The folder of the revision that `name` is now in, or None if the hub has no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model_id, name)).parents[name.count("/")]
    except Exception as error:
        causes = (error, error.__cause__)
        status = max(getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes)
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            problem = "is gated. Accept its licence on its Hugging Face page, then run `hf auth login`"
        elif status == 404 or isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return None
        elif status in (401, 403):
            problem = (
                f"was refused by the Hugging Face hub or a proxy ({status} for {name}). "
                "If it is gated or private, run `hf auth login` with a token that may read it"
            )
        elif status:
            problem = f"could not be downloaded, as the Hugging Face hub answered {status} for {name}"
        elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            problem = f"cannot be saved to {error.filename or 'the Hugging Face cache'}: {error.strerror}"
        else:
            problem = f"could not be downloaded, as the Hugging Face hub is unreachable ({_reason(error)})"
        raise SourceError(f"{model_id} {problem}.") from error


def _reason(error: Exception) -> str:
    return str(error.__cause__ or error).partition("\n")[0].rstrip(".")[:200]
