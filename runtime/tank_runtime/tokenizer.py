"""Text to token ids and back."""

from __future__ import annotations

import functools
import json
import operator
import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from .errors import RequestError, SourceError
from .file_names import CHAT_TEMPLATE, MANIFEST, TOKENIZER, TOKENIZER_CONFIG
from .gguf_header import is_gguf, read_metadata
from .textfiles import read_text

if TYPE_CHECKING:
    from .chat import ChatTemplate

_MOST_TOKENS = 2**24
_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}


class Tokenizer:
    """A vocabulary with its chat templates.

    `roles` maps names such as "bos_token" to a token's text. `templates` maps "default", and perhaps
    "tool_use", to Jinja source.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, roles: Mapping[str, str], templates: Mapping[str, str]
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        known = [text for text in roles.values() if backend.token_to_id(text) is not None]
        backend.add_special_tokens([text for text in known if text not in added])
        self.backend, self.roles, self.templates = backend, dict(roles), dict(templates)
        self._pieces: dict[int, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The ids of `text`. `add_special_tokens` adds what the model expects, but no second BOS."""
        check_text(text)
        # Unlike `encode`, the batch call lets other threads run.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        if add_special_tokens and len(ids) > 1 and ids[0] == ids[1]:
            added = encoding.special_tokens_mask
            if added[0] and not added[1]:
                return ids[1:]
        return ids

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of `token_ids`. Ids that only pad the model's vocabulary have none."""
        try:
            ids = [operator.index(token) for token in token_ids]
            return str(self.backend.decode(ids, skip_special_tokens=skip_special_tokens))
        except (TypeError, OverflowError):
            raise RequestError("decode takes a list of token ids, which are integers from 0 up.") from None

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """The ids of a conversation. `variables`, such as `tools`, go to the chat template."""
        return self._chat.encode(messages, add_generation_prompt=add_generation_prompt, **variables)

    def piece(self, token: int) -> bytes:
        """What a token adds inside a text: perhaps part of a character, and nothing if it is special."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._spell(token)
        return piece

    def _spell(self, token: int) -> bytes:
        alone = self.decode([token], skip_special_tokens=True)
        if "\ufffd" in alone:
            name = str(self.backend.id_to_token(token))
            if match := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", name):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF for character in name):
                return bytes(_BYTE_OF[character] for character in name)
        # SentencePiece drops the space before a text's first token, so look at a second one.
        return self.decode([token, token], skip_special_tokens=True)[len(alone) :].encode()

    @functools.cached_property
    def _chat(self) -> ChatTemplate:
        from .chat import ChatTemplate

        return ChatTemplate(self)


def byte_level_spelling(text: str) -> str:
    """How a byte-level vocabulary writes `text`."""
    return "".join(_CHARACTER_OF[byte] for byte in text.encode())


def check_text(text: object) -> None:
    if not isinstance(text, str):
        raise RequestError(f"Expected text, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The text is not valid Unicode at character {error.start}.") from None


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer of a bundle, a checkpoint folder or a GGUF file. Reads no weights."""
    path = Path(source)
    if path.is_dir():
        return _from_folder(path)
    if is_gguf(path):
        from .gguf_tokenizer.ggml import build_tokenizer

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
    settings = _settings(folder / "special_tokens_map.json") | _settings(folder / TOKENIZER_CONFIG)
    tokens = {role: settings.get(role) for role in _TOKEN_ROLES}
    texts = {
        role: token.get("content") if isinstance(token, dict) else token for role, token in tokens.items()
    }
    roles = {role: text for role, text in texts.items() if isinstance(text, str) and text}
    if broken := [role for role, text in roles.items() if re.search("[\ud800-\udfff]", text)]:
        raise SourceError(f"{folder / TOKENIZER_CONFIG}: {broken[0]} is not valid Unicode.")
    return Tokenizer(backend, roles, _templates(folder, settings.get("chat_template", [])))


def _settings(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        settings = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise SourceError(f"{path} does not hold a JSON object.")
    return {key: value for key, value in settings.items() if value is not None}


def _templates(folder: Path, listed: Any) -> dict[str, str]:
    templates = {}
    for entry in listed if isinstance(listed, list) else [{"name": "default", "template": listed}]:
        match entry:
            case {"name": str(name), "template": str(source)}:
                templates[name] = source
            case _:
                raise SourceError(f"The chat_template in {folder / 'tokenizer_config.json'} is not text.")
    if (path := folder / CHAT_TEMPLATE).exists():
        templates["default"] = read_text(path)
    return templates
