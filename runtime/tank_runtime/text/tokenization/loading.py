"""Reads the tokenizer of a bundle, a checkpoint folder or a GGUF file."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import tokenizers

from ...bundle.file_names import MANIFEST, TOKENIZER
from ...errors import SourceError
from ...files.gguf_header import is_gguf, read_metadata
from ...files.textfiles import read_text
from .settings import TokenizerSettings
from .tokenizer import Tokenizer

_MOST_TOKENS = 2**24


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer of a bundle, a checkpoint folder or a GGUF file. Reads no weights."""
    path = Path(source)
    if path.is_dir():
        return _from_folder(path)
    if is_gguf(path):
        from .gguf.ggml import build_tokenizer

        return build_tokenizer(read_metadata(path), str(path))
    problem = "is not a folder or a GGUF file" if path.exists() else "does not exist"
    raise SourceError(f"{path} {problem}. Give a bundle, a checkpoint folder or a .gguf file.")


def tokenizer_from_files(files: Mapping[str, bytes], where: str = "the source") -> Tokenizer:
    """From the contents of a folder's tokenizer files, by name. Errors call that folder `where`."""
    with tempfile.TemporaryDirectory(prefix="tank-") as folder:
        for name, data in files.items():
            (Path(folder) / Path(name).name).write_bytes(data)
        try:
            return _from_folder(Path(folder))
        except SourceError as error:
            raise SourceError(str(error).replace(folder, where)) from None


def _from_folder(folder: Path) -> Tokenizer:
    path = folder / TOKENIZER
    if not path.exists():
        raise SourceError(f"{folder} has no {TOKENIZER}, so it works on token ids and not on text.")
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise SourceError(f"{path} is not a valid tokenizer: {error}. Fetch it again.") from None
    if not (folder / MANIFEST).exists():  # A bundle's tokenizer passed this when it was built.
        ids = list(backend.get_vocab(with_added_tokens=False).values())
        # The library counts up to the largest id, and drops one of two tokens that share an id.
        if max(ids, default=0) >= _MOST_TOKENS or len(set(ids)) < len(ids):
            raise SourceError(f"{path} is damaged: a token id is absurd, or is used twice. Fetch it again.")
    settings = TokenizerSettings(folder)
    settings.apply(backend)
    return Tokenizer(backend, settings.roles, settings.templates)
