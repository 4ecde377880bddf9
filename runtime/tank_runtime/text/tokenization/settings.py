"""What a folder says about its tokenizer beside tokenizer.json, read as transformers reads it."""

from __future__ import annotations

import json
import logging
import os
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from ...bundle.file_names import ADDED_TOKENS, CHAT_TEMPLATE, MORE_TEMPLATES, SPECIAL_TOKENS, TOKENIZER_CONFIG
from ...errors import SourceError
from ...files.textfiles import read_text

_LOG = logging.getLogger(__name__)
#: In the order in which transformers gives ids to those that the vocabulary lacks.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
#: The keys of the added tokens by id, and of those of added_tokens.json by text. The second is our own.
_LISTED, _LEGACY = "added_tokens_decoder", "legacy_added_tokens"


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
    def __init__(self, folder: Path) -> None:
        self._path = folder / TOKENIZER_CONFIG
        #: All of it, as one tokenizer_config.json that reads back to the same.
        self.values = _read_object(self._path)
        if _LISTED not in self.values:  # The older files count only without this list.
            self.values |= _read_object(folder / SPECIAL_TOKENS)
            if legacy := _read_object(folder / ADDED_TOKENS):
                self.values[_LEGACY] = legacy
        self.templates = self._read_templates(folder)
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
        #: Names such as "bos_token", and their tokens' text.
        self.roles = {role: text for role, token in self._named.items() if (text := _text(token))}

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

    def _read_templates(self, folder: Path) -> dict[str, str]:
        given = self._get("chat_template", str | list[_Template] | dict[str, str], {})
        if isinstance(given, list):
            given = {entry.name: entry.template for entry in given}
        files = {path.stem: path for path in sorted(folder.glob(f"{MORE_TEMPLATES}/*.jinja"))}
        if os.path.lexists(folder / CHAT_TEMPLATE):
            files = {"default": folder / CHAT_TEMPLATE} | files
        templates = {"default": given} if isinstance(given, str) else given
        return templates | {name: read_text(path) for name, path in files.items()}

    def _get(self, key: str, kind: Any, default: Any) -> Any:
        try:
            value = msgspec.convert(self.values.get(key, default), kind, strict=False, str_keys=True)
            msgspec.json.encode(value)  # JSON can spell half of a surrogate pair, which is not text.
        except (msgspec.ValidationError, UnicodeEncodeError, OverflowError) as error:
            raise SourceError(f"{self._path}: {key} is not valid: {error!s:.200}.") from None
        return value


def _text(token: str | _Token) -> str:
    return token if isinstance(token, str) else token.content


def _read_object(path: Path) -> dict[str, Any]:
    if not os.path.lexists(path):
        return {}
    try:
        settings = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise SourceError(f"{path} does not hold a JSON object.")
    return {key: value for key, value in settings.items() if value is not None}
