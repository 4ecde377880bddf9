"""What a folder says about its tokenizer beside tokenizer.json, read as transformers reads it."""

from __future__ import annotations

import fnmatch
import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import tokenizers

from ...bundle.file_names import (
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    MORE_TEMPLATES,
    PROCESSOR_TEMPLATE,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
)
from ...errors import SourceError
from ...files.textfiles import parse_json_object

_LOG = logging.getLogger(__name__)
#: transformers gives new ids in this order to the special tokens that the vocabulary lacks.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
#: transformers lists added tokens by id under the first key. tank keeps added_tokens.json under the second.
_LISTED, _LEGACY = "added_tokens_decoder", "legacy_added_tokens"


class TokenizerFiles(NamedTuple):
    folder: Path
    #: Only these files may be read. Their names are relative to the folder.
    names: Collection[str]
    read: Callable[[str], str]

    def read_json(self, name: str) -> dict[str, Any]:
        return parse_json_object(self.read(name), str(self.folder / name)) if name in self.names else {}


class _Token(msgspec.Struct, frozen=True):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def added(self, special: bool = False) -> tokenizers.AddedToken:
        fields: dict[str, Any] = msgspec.structs.asdict(self) | {"special": self.special or special}
        if self.normalized is None:
            del fields["normalized"]
        return tokenizers.AddedToken(**fields)


class _Template(msgspec.Struct):
    name: str
    template: str


class TokenizerSettings:
    def __init__(self, files: TokenizerFiles) -> None:
        self._path = files.folder / TOKENIZER_CONFIG
        #: The settings of all files are merged here, so that one tokenizer_config.json can hold them.
        self.values = files.read_json(TOKENIZER_CONFIG)
        if _LISTED not in self.values:  # The older files count only without this list.
            self.values |= files.read_json(SPECIAL_TOKENS)
            if legacy := files.read_json(ADDED_TOKENS):
                self.values[_LEGACY] = legacy
        self.templates = self._read_templates(files)
        if self.templates.keys() - {"default"}:
            self.values["chat_template"] = [{"name": n, "template": t} for n, t in self.templates.items()]

        named = [*_ROLES, *(key for key in self.values if key.endswith("_token"))]
        given = {key: self.values[key] for key in named if isinstance(self.values.get(key), str | dict)}
        key = (
            "extra_special_tokens" if self.values.get("extra_special_tokens") else "additional_special_tokens"
        )
        self._extra = self._get(key, list[str | _Token] | dict[str, str | _Token], [])
        self._named = {key: self._get(key, str | _Token, "") for key in given}
        if isinstance(self._extra, dict):
            self._named |= self._extra
            self._extra = self._get("additional_special_tokens", list[str | _Token], [])
        #: This maps names such as "bos_token" to their token's text.
        self.roles = {role: text for role, token in self._named.items() if (text := _text(token))}

    def listed_texts(self) -> dict[int, str]:
        """Returns the text of each added token that the settings list, by its id."""
        return {id_: token.content for id_, token in self._get(_LISTED, dict[int, _Token], {}).items()}

    def apply(self, backend: tokenizers.Tokenizer) -> None:
        """Gives `backend` the tokens that only these settings name."""
        held = backend.get_added_tokens_decoder()
        specials = [*self._named.values(), *self._extra]
        texts, named = set(map(_text, specials)), set(self.roles.values())
        legacy = self._get(_LEGACY, dict[str, int], {})
        listed = {id_: _Token(text, special=text in texts) for text, id_ in legacy.items() if id_ not in held}
        listed = dict(sorted((listed | self._get(_LISTED, dict[int, _Token], {})).items()))
        new = [
            t.added(t.content in named) for id_, t in listed.items() if repr(held.get(id_)) != repr(t.added())
        ]
        known = {token.content for token in (*held.values(), *new)}
        for token in specials:
            if _text(token) not in known:
                known.add(_text(token))
                new.append((_Token(token) if isinstance(token, str) else token).added(special=True))
        if new:
            backend.add_tokens(new)
        for id_, token in listed.items():
            if token.content and (found := backend.token_to_id(token.content)) != id_:
                _LOG.warning(
                    "%s gives %r the id %d, but after the tokens before it, it gets %s, as in transformers.",
                    *(self._path, token.content, id_, found),
                )
                break
        backend.encode_special_tokens = self._get("split_special_tokens", bool, False)

    def _read_templates(self, files: TokenizerFiles) -> dict[str, str]:
        given = self._get("chat_template", str | list[_Template] | dict[str, str], {})
        if isinstance(given, list):
            given = {entry.name: entry.template for entry in given}
        templates = {"default": given} if isinstance(given, str) else given
        if CHAT_TEMPLATE in files.names:
            templates["default"] = files.read(CHAT_TEMPLATE)
        elif isinstance(with_pictures := files.read_json(PROCESSOR_TEMPLATE).get("chat_template"), str):
            templates["default"] = with_pictures.encode(errors="replace").decode()
        for name in sorted(fnmatch.filter(files.names, f"{MORE_TEMPLATES}/*.jinja")):
            templates[Path(name).stem] = files.read(name)
        return templates

    def _get(self, key: str, kind: Any, default: Any) -> Any:
        try:
            value = msgspec.convert(self.values.get(key, default), kind, strict=False, str_keys=True)
            msgspec.json.encode(value)  # JSON can spell half of a surrogate pair, which is not text.
        except (msgspec.ValidationError, UnicodeEncodeError, OverflowError) as error:
            raise SourceError(f"{self._path}: {key} is not valid: {error!s:.200}.") from None
        return value


def _text(token: str | _Token) -> str:
    return token if isinstance(token, str) else token.content
