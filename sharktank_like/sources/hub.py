"""Models on the Hugging Face hub. Files are fetched by name, as mirrors often cannot list a repository."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from tank_runtime.bundle import file_names, pooling
from tank_runtime.errors import SourceError
from tank_runtime.files.gguf_header import gguf_parts

from . import mmproj_files
from .source import CONFIG, INDEX, PICKLED_WEIGHTS, WEIGHTS, Code, Source

_LOG = logging.getLogger(__name__)
_OPTIONAL = (
    file_names.GENERATION_CONFIG,
    file_names.TOKENIZER,
    file_names.TIKTOKEN,
    file_names.TOKENIZER_CONFIG,
    file_names.SPECIAL_TOKENS,
    file_names.ADDED_TOKENS,
    file_names.CHAT_TEMPLATE,
    file_names.PROCESSOR_TEMPLATE,
    *file_names.PROCESSOR_FILES,
    f"{file_names.MORE_TEMPLATES}/tool_use.jinja",
)
_FILE_NAME = re.compile(r"([\w+-][\w.+ -]*/)*[\w+-][\w.+ -]*")
#: If the hub takes longer than this to answer, a complete earlier download is used.
_PATIENCE_SECONDS = 5


def snapshot(model_id: str, revision: str | None = None) -> Path | None:
    """Finds the last download of a model. It reads the hub's cache itself, as the client imports slowly."""
    model_id, _, tag = model_id.partition(":")
    user_cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", f"{user_cache}/huggingface")
    cache = os.environ.get("HF_HUB_CACHE", os.environ.get("HUGGINGFACE_HUB_CACHE", f"{home}/hub"))
    model = Path(os.path.expandvars(os.path.expanduser(cache))) / f"models--{model_id.replace('/', '--')}"
    try:
        commit = revision or "main"
        if not re.fullmatch("[0-9a-f]{40}", commit):
            commit = (model / "refs" / commit).read_text().strip()
        if not (folder := model / "snapshots" / commit).is_dir():
            return None
    except (OSError, ValueError):
        return None
    if not tag:
        return folder
    found = _matching((path.relative_to(folder).as_posix() for path in folder.rglob("*")), tag)
    whole = len(found) == 1 and all(map(Path.exists, gguf_parts(folder / found[0])))
    return folder / found[0] if whole else None


def download(model_id: str, revision: str | None = None, code: Code | None = None) -> Path:
    """Fetches a model's settings, tokenizer and safetensors files, and returns their folder.

    For `ID:TAG` it returns the GGUF file whose name is that tag or ends in it. Only trusted code is fetched.
    """
    known = complete_snapshot(model_id, revision)
    model_id, _, tag = model_id.partition(":")
    repository = Repository(model_id, revision)
    if known:
        folder = snapshot(model_id, revision)
        if not repository.answers(known.relative_to(folder).as_posix() if tag and folder else CONFIG):
            return known
    return fetch_model(repository, tag, code)


def complete_snapshot(model_id: str, revision: str | None = None) -> Path | None:
    """As `snapshot`, if that download has the weights."""
    known = snapshot(model_id, revision)
    return known if known and (":" in model_id or _is_complete(known)) else None


def fetch_model(repository: Repository, tag: str, code: Code | None) -> Path:
    return _download_gguf(repository, tag, code or Code()) if tag else _download_folder(repository, code)


def _download_gguf(repository: Repository, tag: str, code: Code) -> Path:
    stem = re.sub("[-_.]gguf$", "", repository.name.partition("/")[2], flags=re.IGNORECASE)
    if tag.lower().endswith(".gguf"):
        listed, names, advice = repository.files(), [tag], "Check the names"
    elif (listed := repository.files()) is None:
        names = [f"{stem}-{tag.upper()}.gguf", f"{stem}.{tag.upper()}.gguf", f"{stem}-{tag}.gguf".lower()]
        advice = f"Its files cannot be listed, so check the name, or give {repository.name}:FILE.gguf"
    else:
        if len(names := _matching(listed, tag)) > 1:
            raise SourceError(
                f"{repository} has several files for {tag}: {', '.join(names)}. Give one after the colon."
            )
        advice = f"It has {', '.join(_models(listed)[:40]) or 'no GGUF files'}"
    for name in names:
        if not _FILE_NAME.fullmatch(name):
            raise SourceError(f"{repository}: {name!r} is not the name of a file in a repository.")
        if folder := repository.fetch(name):
            for part in gguf_parts(Path(name))[1:]:
                if not repository.fetch(part.as_posix()):
                    raise SourceError(f"{repository} lacks {part.as_posix()}, a part of {name}.")
            tower = None if code.text_only or code.mmproj else mmproj_files.matching(name, listed or ())
            if tower and _FILE_NAME.fullmatch(tower):
                repository.fetch(tower)
            return folder / name
    raise SourceError(f"{repository} has no GGUF file for {tag} on the Hugging Face hub. {advice}.")


def _models(names: Iterable[str]) -> list[str]:
    """Returns the GGUF files, without later parts and without the projectors and heads beside a model."""
    others = r"(^|[-_./])mmproj|(^|/)(mtp|imatrix)[-_.]|-(?!00001)[0-9]{5}-of-[0-9]{5}\.gguf$"
    return sorted(
        name for name in names if name.lower().endswith(".gguf") and not re.search(others, name.lower())
    )


def _matching(names: Iterable[str], tag: str) -> list[str]:
    ending = re.compile(rf"(^|[-_./]){re.escape(tag)}(-00001-of-[0-9]{{5}})?\.gguf$", re.IGNORECASE)
    return [name for name in _models(names) if name == tag or ending.search(name)]


def _download_folder(repository: Repository, code: Code | None) -> Path:
    from . import encoders, huggingface, quantized

    fetch = repository.fetch
    if (folder := fetch(CONFIG)) is None:
        raise SourceError(
            f"{repository} is neither a path here nor a model with a {CONFIG} on the Hugging Face hub. "
            "Check the name; for a private model, run `hf auth login`; for a GGUF file, give "
            f"{repository.name}:Q4_K_M or the like."
        )
    for name in quantized.SETTINGS_FILES:
        fetch(name)
    if fetch(pooling.MODULES):
        for name in (*pooling.module_files(folder), pooling.INPUT, pooling.MODEL):
            fetch(name)
        pooling.from_modules(folder)
    if (source := Source(folder, code=code)).code.trusted:
        _download_code(repository, source)
    # A model that tank cannot run is refused before its weights are fetched.
    if not source.is_draft_head:
        (encoders if source.is_encoder else huggingface).read_settings(source)
    # The weights come last, so a copy that has them is complete.
    for name in _OPTIONAL:
        fetch(name)
    if not fetch(WEIGHTS) and not (source.is_draft_head and fetch(PICKLED_WEIGHTS)):
        if not fetch(INDEX):
            raise SourceError(
                f"{repository} has neither {WEIGHTS} nor {INDEX}. "
                f"tank does not load pickle files. For a GGUF file, add its type: {repository.name}:Q4_K_M."
            )
        for shard in source.shards:
            if not fetch(shard):
                raise SourceError(f"{repository} lacks {shard}, which its {INDEX} names.")
    return folder


def _download_code(repository: Repository, source: Source) -> None:
    """Fetches the Python files that `auto_map` names, and those that they import from beside them."""
    classes = (
        source.config.table("auto_map").get(key, str, "") for key in ("AutoConfig", "AutoModelForCausalLM")
    )
    # transformers itself fetches a class of another repository, whose name has "--" in it.
    modules = [match[1] for name in classes if (match := re.fullmatch(r"(\w+)\.\w+", name))]
    for module in modules:
        if repository.fetch(f"{module}.py"):
            text = (source.path / f"{module}.py").read_text(encoding="utf-8", errors="replace")
            modules += sorted(set(re.findall(r"(?m)^\s*from\s+\.(\w+)\s+import", text)) - set(modules))


def _is_complete(folder: Path) -> bool:
    shards = Source(folder).shards if (folder / INDEX).exists() else [WEIGHTS]
    return all((folder / name).exists() for name in (CONFIG, *shards))


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        self._folder: Path | None = None

    def __str__(self) -> str:
        return f"{self.name} at the revision {self.revision}" if self.revision else self.name

    def answers(self, name: str) -> bool:
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        try:
            get_hf_file_metadata(
                hf_hub_url(self.name, name, revision=self.revision), timeout=_PATIENCE_SECONDS
            )
        except Exception as error:  # The client's network errors share no base, and change between releases.
            if not constants.HF_HUB_OFFLINE:
                _LOG.warning(
                    "Using the last download of %s. The hub did not serve it: %s.", self, reason(error)
                )
            return False
        return True

    def files(self) -> list[str] | None:
        """Returns None if the hub does not list them. If it refuses the repository, `fetch` says why."""
        from huggingface_hub import HfApi

        try:
            return HfApi().list_repo_files(self.name, revision=self.revision)
        except Exception:
            return None

    def fetch(self, name: str) -> Path | None:
        """Downloads `name` and returns its commit's folder, or None if the hub has no such file."""
        if (folder := self._download(name)) is None:
            return None
        if self._folder not in (None, folder):
            raise SourceError(f"{self} changed on the hub while it was being downloaded. Try again.")
        self._folder = folder
        return folder

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        from ..progress import stage

        try:
            with stage(f"Downloading {name}", has_bar=True):
                return Path(hf_hub_download(self.name, name, revision=self.revision)).parents[name.count("/")]
        except Exception as error:
            causes = (error, error.__cause__)
            status = max(getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes)
            if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
                problem = "is gated. Accept its licence on its Hugging Face page, then run `hf auth login`"
            elif status == 404 or isinstance(
                error, errors.RepositoryNotFoundError | errors.HFValidationError
            ):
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
                problem = f"could not be downloaded, as the Hugging Face hub is unreachable ({reason(error)})"
            raise SourceError(f"{self} {problem}.") from error


def reason(error: Exception) -> str:
    return str(error.__cause__ or error).partition("\n")[0].rstrip(".")[:200]
