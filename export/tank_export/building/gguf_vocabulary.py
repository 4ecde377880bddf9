"""A tokenizer as the metadata of a GGUF file."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import gguf
from gguf import GGUFValueType

from tank_runtime.bundle.file_names import TOKENIZER
from tank_runtime.errors import OptionError
from tank_runtime.text.tokenization.gguf import ggml
from tank_runtime.text.tokenization.gguf.splitting import SPLITTINGS
from tank_runtime.text.tokenization.loading import tokenizer_from_files
from tank_runtime.text.tokenization.tokenizer import Tokenizer

_LOG = logging.getLogger(__name__)
#: Any two pre-tokenizers split this text differently, so it tells which one a tokenizer has.
_PROBE = (
    "Hello World, it's CamelCase and HTTPServer'S 1234567 or 12 3.14!\n\n  x=(a+b)/c;\n/p `q`~$5 ...\r\n"
    "\tcaf\u00e9 \u0928\u092e\u0938\u094d\u0924\u0947 \u4f60\u597d\u3053\u3093\u3002\ud55c\uae00 "
    "\u041f\u0440\u0438\u0432\u0435\u0442 \U0001f999 .end   \n    return   42  "
)


def add_tokenizer(
    writer: gguf.GGUFWriter, assets: Mapping[str, bytes], vocab_size: int, eos_token_ids: Sequence[int]
) -> None:
    """Adds the tokenizer in `assets` to a file's metadata, padded to `vocab_size` tokens.

    Without a tokenizer.json, the file says that it has no tokenizer. Call this after `writer.add_name`:
    llama.cpp recognises Phi-3's tokenizer by the model's name, which is then replaced.
    """
    metadata: dict[str, Any] = {ggml.PREFIX + "model": "none"}
    if TOKENIZER in assets:
        metadata = _metadata(tokenizer_from_files(assets), vocab_size)
    metadata |= _stops(metadata, eos_token_ids)
    for key, value in metadata.items():
        writer.kv_data[0].pop(key, None)
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)


def _stops(metadata: Mapping[str, Any], eos_token_ids: Sequence[int]) -> dict[str, int]:
    """GGUF has three keys for ids that end a completion. The tokenizer's own EOS keeps the first."""
    keys = [f"{ggml.PREFIX}{name}_token_id" for name in ("eos", "eot", "eom")]
    ids = [token for token in dict.fromkeys(map(int, eos_token_ids)) if token != metadata.get(keys[0])]
    free = [key for key in keys if key not in metadata]
    if left_out := ids[len(free) :]:
        _LOG.warning("GGUF names three end tokens at most, so llama.cpp may not stop at %s.", left_out)
    return dict(zip(free, ids, strict=False))


def _metadata(tokenizer: Tokenizer, vocab_size: int) -> dict[str, Any]:
    """Refuses a tokenizer whose ids llama.cpp would not give."""
    backend, description = tokenizer.backend, json.loads(tokenizer.backend.to_str())
    model, added = description["model"], backend.get_added_tokens_decoder()
    if model["type"] != "BPE":
        raise _unsupported(f"is a {model['type']} model")
    if not model["merges"]:
        raise _unsupported("has no merges")
    texts = {token: text for text, token in backend.get_vocab().items()}
    if beyond := sorted(token for token in texts if token >= vocab_size):
        if not added.keys() >= set(beyond):
            raise _unsupported(f"has more tokens than the model's {vocab_size}")
        _LOG.warning(
            "The model has no row for %s, so the GGUF file leaves it out.", [texts[t] for t in beyond]
        )
    tokens = [texts.get(token, f"[PAD{token}]") for token in range(vocab_size)]
    types = [ggml.NORMAL if token in texts else ggml.UNUSED for token in range(vocab_size)]
    for token in added.keys() - beyond:
        types[token] = ggml.CONTROL if added[token].special else ggml.USER_DEFINED
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]

    if model.get("byte_fallback"):
        settings = _sentencepiece(tokenizer, tokens, types, merges)
    else:
        pre = _splitting_name(tokenizer, bool(model.get("ignore_merges")))
        settings = {"model": "gpt2", "pre": pre, "merges": [" ".join(merge) for merge in merges]}
    settings |= {"tokens": tokens, "token_type": types}
    for role, text in tokenizer.roles.items():
        if role in ggml.ROLE_KEYS and (id_ := backend.token_to_id(text)) is not None and id_ < vocab_size:
            settings[ggml.ROLE_KEYS[role]] = id_
    settings |= _ends(tokenizer)
    metadata = {ggml.PREFIX + key: value for key, value in settings.items()}
    for name, source in tokenizer.templates.items():
        metadata[ggml.TEMPLATE + ("" if name == "default" else f".{name}")] = source
    if others := [name for name in tokenizer.templates if name != "default"]:
        metadata["tokenizer.chat_templates"] = others
    if any(token.rstrip for token in added.values()) and {"</s>", *ggml.PHI3_UNSTRIPPED} <= set(tokens):
        metadata["general.name"] = "Phi-3"
    rebuilt = ggml.build_tokenizer(metadata, "The tokenizer")
    if rebuilt.encode(_PROBE, add_special_tokens=True) != tokenizer.encode(_PROBE, add_special_tokens=True):
        raise _unsupported("would give other ids in llama.cpp")
    return metadata


def _sentencepiece(
    tokenizer: Tokenizer, tokens: list[str], types: list[int], merges: list[list[str]]
) -> dict[str, Any]:
    """A token scores higher, the earlier its first merge comes."""
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(text, len(merges))) for text in tokens]
    for token, text in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            types[token] = ggml.BYTE
        elif text == tokenizer.roles.get("unk_token"):
            types[token] = ggml.UNKNOWN
        elif types[token] == ggml.USER_DEFINED and not text.strip(ggml.SPACE):
            types[token] = ggml.NORMAL  # llama.cpp would look for it before spaces are escaped.
    prefix = tokenizer.backend.encode("a", add_special_tokens=False).tokens[0].startswith(ggml.SPACE)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefix}


def _splitting_name(tokenizer: Tokenizer, whole_words: bool) -> str:
    def words(pre_tokenizer: Any) -> list[str]:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(_PROBE)] if pre_tokenizer else []

    own = words(tokenizer.backend.pre_tokenizer)
    normalizer = tokenizer.backend.normalizer
    composes = normalizer is not None and normalizer.normalize_str("e\u0301") == "\u00e9"
    alike_first = sorted(
        SPLITTINGS.items(),
        key=lambda item: (item[1].whole_words != whole_words, item[1].composes != composes),
    )
    for name, splitting in alike_first:
        if words(splitting.pre_tokenizer()) == own:
            return name
    raise _unsupported("splits words in a way that has no name in GGUF")


def _ends(tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the tokens that the tokenizer puts before and after a text."""
    encoding = tokenizer.backend.encode("a", add_special_tokens=True)
    settings: dict[str, Any] = {}
    for role, index in (("bos_token", 0), ("eos_token", -1)):
        settings[f"add_{role}"] = bool(encoding.special_tokens_mask[index])
        if encoding.special_tokens_mask[index]:
            settings[ggml.ROLE_KEYS[role]] = encoding.ids[index]
    return settings


def _unsupported(problem: str) -> OptionError:
    return OptionError(f"The source's tokenizer {problem}, so GGUF cannot hold it. Write an .irpa file.")
