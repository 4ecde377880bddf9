"""Reads the tokenizer of a bundle, a checkpoint folder or a GGUF file."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

import tokenizers

from ...bundle.file_names import CHAT_TEMPLATE, MORE_TEMPLATES, TIKTOKEN, TOKENIZER, TOKENIZER_CONFIG
from ...bundle.folder import holds_bundle, read_manifest
from ...errors import SourceError
from ...files.gguf_header import is_gguf, read_metadata
from ...files.textfiles import decode_text, read_text
from . import tiktoken
from .settings import TokenizerFiles, TokenizerSettings
from .tokenizer import Tokenizer

_MOST_TOKENS = 2**24


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer of a bundle, a checkpoint folder or a GGUF file. Reads no weights."""
    path = Path(source)
    if holds_bundle(path):
        # A file that the manifest does not list has no checksum, and must not change the prompt.
        files = TokenizerFiles(path, read_manifest(path).files.keys(), lambda name: read_text(path / name))
        return _load(files, check_ids=False)[0]
    if path.is_dir():
        return read_checkpoint_tokenizer(path)[0]
    if is_gguf(path):
        from .gguf.ggml import build_tokenizer

        return build_tokenizer(read_metadata(path), str(path))
    problem = "is not a folder or a GGUF file" if path.exists() else "does not exist"
    raise SourceError(f"{path} {problem}. Give a bundle, a checkpoint folder or a .gguf file.")


def read_checkpoint_tokenizer(folder: Path) -> tuple[Tokenizer, dict[str, bytes]]:
    """Returns the tokenizer, and by their names the files in which a bundle stores it."""
    found = (*folder.glob("*"), *folder.glob(f"{MORE_TEMPLATES}/*"))
    names = {path.relative_to(folder).as_posix() for path in found}
    tokenizer, texts = _load(TokenizerFiles(folder, names, lambda name: read_text(folder / name)))
    return tokenizer, {name: text.encode() for name, text in texts.items()}


def tokenizer_from_files(files: Mapping[str, bytes], where: str = "the source") -> Tokenizer:
    """Loads a tokenizer from the contents of its files. Errors call their folder `where`."""
    folder = Path(where)
    return _load(TokenizerFiles(folder, files.keys(), lambda name: decode_text(files[name], folder / name)))[
        0
    ]


def _load(files: TokenizerFiles, check_ids: bool = True) -> tuple[Tokenizer, dict[str, str]]:
    """The ids of a bundle's tokenizer need no check, as they passed it when the bundle was built."""
    if TOKENIZER not in files.names and TIKTOKEN not in files.names:
        raise SourceError(f"{files.folder} has no {TOKENIZER}, so it works on token ids and not on text.")
    path = files.folder / TOKENIZER
    text = files.read(TOKENIZER) if TOKENIZER in files.names else tiktoken.as_tokenizer_json(files)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise SourceError(f"{path} is not a valid tokenizer: {error}. Fetch it again.") from None
    if check_ids:
        ids = list(backend.get_vocab(with_added_tokens=False).values())
        # The library counts up to the largest id, and drops one of two tokens that share an id.
        if max(ids, default=0) >= _MOST_TOKENS or len(set(ids)) < len(ids):
            raise SourceError(f"{path} is damaged: a token id is absurd, or is used twice. Fetch it again.")
    settings = TokenizerSettings(files)
    settings.apply(backend)
    texts = {TOKENIZER: text, TOKENIZER_CONFIG: json.dumps(settings.values, indent=2)}
    if "default" in settings.templates:
        texts[CHAT_TEMPLATE] = settings.templates["default"]
    return Tokenizer(backend, settings.roles, settings.templates), texts
