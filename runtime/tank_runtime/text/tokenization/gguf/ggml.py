"""Builds a tokenizer from the `tokenizer.*` metadata of a GGUF file, to give the ids that llama.cpp gives."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, processors

from ....errors import SourceError
from ...reply import channels
from ..spelling import byte_level_spelling
from ..tokenizer import Tokenizer
from .splitting import SPLITTINGS, Splitting

PREFIX, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
#: The values of `token_type`.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
#: How SentencePiece writes a space.
SPACE = "\u2581"
ROLE_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
#: A file names one or two of the tokens that end a turn, and llama.cpp knows the others by their text.
END_OF_TURN = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>"),
    *("<|end|>", "<|endoftext|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
#: In a model named Phi-3, every added token but these takes the whitespace after it.
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
#: Longer SentencePiece tokens get no merges, whose search is quadratic in a token's length.
_LONGEST_PIECE = 256


class _Settings:
    def __init__(self, metadata: Mapping[str, Any], where: str) -> None:
        self.metadata, self.where = metadata, where

    def get(self, key: str, kind: type, default: Any) -> Any:
        value = self.metadata.get(PREFIX + key, default)
        if value is not default and type(value) is not kind:
            raise self.error(key, f"is not of the type {kind.__name__}")
        return value

    def items(self, key: str, kinds: set[type], count: int | None = None) -> list[Any]:
        values = self.get(key, list, None)
        if values is None or set(map(type, values)) - kinds or count not in (None, len(values)):
            raise self.error(key, "is missing or damaged")
        return list(values)

    def error(self, key: str, problem: str) -> SourceError:
        return SourceError(f"{self.where}: {PREFIX}{key} {problem}.")


def has_tokenizer(metadata: Mapping[str, Any]) -> bool:
    return metadata.get(PREFIX + "model", "none") not in ("none", "no_vocab")


def build_tokenizer(metadata: Mapping[str, Any], where: str) -> Tokenizer:
    if not has_tokenizer(metadata):
        raise SourceError(f"{where} has no tokenizer. If it is part of a split file, give the first part.")
    settings = _Settings(metadata, where)
    model = settings.get("model", str, "")
    if model not in ("llama", "gpt2", "gemma4"):
        raise settings.error(
            "model", f"is {model!r:.60}. Supported: llama (SentencePiece), gpt2 (BPE), gemma4"
        )
    tokens = [text or f"[EMPTY_{i}]" for i, text in enumerate(settings.items("tokens", {str}))]
    types = [NORMAL] * len(tokens)
    if PREFIX + "token_type" in metadata:
        types = settings.items("token_type", {int}, len(tokens))
    roles = _roles(settings, tokens, _SENTENCEPIECE_IDS if model == "llama" else {})
    used = len(tokens)
    while used and types[used - 1] == UNUSED and tokens[used - 1] not in roles.values():
        used -= 1
    vocabulary = {text: i for i, text in enumerate(tokens[:used])}
    if len(vocabulary) != used or not used:
        raise settings.error("tokens", "is empty, or holds a token twice")

    if model != "gpt2":
        merges = (
            _scored_merges(settings, vocabulary, types) if model == "llama" else _merges(settings, vocabulary)
        )
        prefix = settings.get("add_space_prefix", bool, model == "llama")
        backend, add_bos = _sentencepiece(vocabulary, merges, roles.get("unk_token"), prefix), True
    else:
        splitting = _splitting(settings)
        backend, add_bos = _byte_level(settings, vocabulary, splitting), splitting.add_bos
    phi3 = re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE) is not None
    added, controls = [], END_OF_TURN + (channels.TEXTS if set(channels.TEXTS) <= set(vocabulary) else ())
    for text, kind in zip(vocabulary, types, strict=False):
        special = kind in (UNKNOWN, CONTROL) or text in controls
        if special or kind == USER_DEFINED:
            strip = phi3 and text not in PHI3_UNSTRIPPED
            added.append(AddedToken(text, special=special, normalized=False, rstrip=strip))
    backend.add_tokens(added)
    if model == "gpt2":
        # An added token is plain text, but ByteLevel would take its Latin letters for bytes.
        latin = [
            token.content for token in added if not token.content.isascii() and max(token.content) < "\u0144"
        ]
        whole = {rf"\A{re.escape(text)}\z": byte_level_spelling(text) for text in latin}
        respell = [decoders.Replace(tokenizers.Regex(pattern), text) for pattern, text in whole.items()]
        if respell:
            backend.decoder = decoders.Sequence([*respell, decoders.ByteLevel()])
    if model == "gemma4" and "bos_token" in roles:  # Early files say false. llama.cpp overrides that too.
        settings = _Settings({**metadata, PREFIX + "add_bos_token": True}, where)
    _add_bos_and_eos(backend, settings, roles, add_bos)
    return Tokenizer(backend, roles, _templates(metadata, where))


def _roles(settings: _Settings, tokens: list[str], defaults: Mapping[str, int]) -> dict[str, str]:
    roles = {}
    for role, key in ROLE_KEYS.items():
        token = settings.get(key, int, defaults.get(key, -1))
        if 0 <= token < len(tokens):
            roles[role] = tokens[token]
        elif token not in (-1, 2**32 - 1):
            raise settings.error(key, f"is {token}, but there are {len(tokens)} tokens")
    return roles


def _scored_merges(
    settings: _Settings, vocabulary: dict[str, int], types: list[int]
) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours whose union scores best. That is BPE with these merges."""
    if settings.get("remove_extra_whitespaces", bool, False):
        raise settings.error("remove_extra_whitespaces", "is not supported")
    scores = settings.items("scores", {float, int}, len(types))
    # Among equal scores the leftmost pair wins, so in a run of spaces the longest left side does.
    ranked = sorted(
        (-scores[token], -cut, text[:cut], text[cut:])
        for text, token in vocabulary.items()
        if types[token] == NORMAL and len(text) <= _LONGEST_PIECE
        for cut in range(1, len(text))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    )
    return [(left, right) for _, _, left, right in ranked]


def _sentencepiece(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], unknown: str | None, prefix: bool
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    escape: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    unescape = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefix:
        escape.insert(0, normalizers.Prepend(SPACE))
        unescape.append(decoders.Strip(" ", 1, 0))
    backend.normalizer, backend.decoder = normalizers.Sequence(escape), decoders.Sequence(unescape)
    return backend


def _splitting(settings: _Settings) -> Splitting:
    name = settings.get("pre", str, None)
    if name is None:
        raise settings.error(
            "pre",
            "is missing, so the file does not say how to split a text into words. Convert the model again, "
            "or add the name with `gguf-new-metadata IN OUT --pre-tokenizer NAME`: llama-bpe for Llama 3, "
            "qwen2 for Qwen",
        )
    if name not in SPLITTINGS:
        raise settings.error("pre", f"is the unknown pre-tokenizer {name!r:.60}. Use the model's checkpoint")
    return SPLITTINGS[name]


def _merges(settings: _Settings, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in dict.fromkeys(settings.items("merges", {str})):
        left, _, right = merge.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise settings.error("merges", f"holds {merge!r:.60}, which joins unknown tokens")
        merges.append((left, right))
    return merges


def _byte_level(
    settings: _Settings, vocabulary: dict[str, int], splitting: Splitting
) -> tokenizers.Tokenizer:
    merges = _merges(settings, vocabulary)
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    backend.pre_tokenizer, backend.decoder = splitting.pre_tokenizer(), decoders.ByteLevel()
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    return backend


def _add_bos_and_eos(
    backend: tokenizers.Tokenizer, settings: _Settings, roles: Mapping[str, str], add_bos: bool
) -> None:
    defaults = {"bos_token": add_bos and "bos_token" in roles, "eos_token": False}
    ends = [role for role, default in defaults.items() if settings.get(f"add_{role}", bool, default)]
    for role in ends:
        if role not in roles:
            raise settings.error(f"add_{role}", "is true, but the file names no such token")
    backend.post_processor = processors.TemplateProcessing(
        single=[piece for piece in ("bos_token", "$A", "eos_token") if piece in ("$A", *ends)],
        special_tokens=[
            {"id": role, "ids": [backend.token_to_id(roles[role])], "tokens": [roles[role]]} for role in ends
        ],
    )


def _templates(metadata: Mapping[str, Any], where: str) -> dict[str, str]:
    templates = {}
    for key, source in metadata.items():
        if key == TEMPLATE or key.startswith(TEMPLATE + "."):
            if not isinstance(source, str):
                raise SourceError(f"{where}: {key} is not text.")
            templates[key[len(TEMPLATE) + 1 :] or "default"] = source
    return templates
