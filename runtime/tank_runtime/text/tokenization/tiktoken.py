"""Reads Kimi's tiktoken vocabulary without running the code that comes with it."""

from __future__ import annotations

import base64
import re

import tokenizers
from tokenizers import AddedToken, decoders, models

from ...bundle.file_names import TIKTOKEN, TOKENIZER, TOKENIZER_CONFIG
from ...errors import SourceError
from .gguf.splitting import SPLITTINGS
from .settings import TokenizerFiles, TokenizerSettings
from .spelling import byte_level_spelling

#: The file has only the tokens. How a text is split into words is in this code, so no other is accepted.
_MAKERS_CODE = re.compile(r"\btokenization_(kimi|moonshot)\.TikTokenTokenizer\b")
#: That code adds this many special tokens, whether or not the settings name them.
_RESERVED = 256
#: This is far above any real token, and bounds the search for merges.
_LONGEST = 1024


def as_tokenizer_json(files: TokenizerFiles) -> str:
    settings = TokenizerSettings(files)
    if not _MAKERS_CODE.search(str(settings.values.get("auto_map"))):
        raise SourceError(
            f"{files.folder / TIKTOKEN} does not say how to split a text into words, and {TOKENIZER_CONFIG} "
            f"does not name Kimi's tokenizer. Add a {TOKENIZER}."
        )
    ranks = _read_ranks(files)
    # tiktoken joins the two neighbours whose union has the lowest rank. That is BPE with these merges.
    merges = [
        (text[:cut], text[cut:])
        for text in ranks
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in ranks and text[cut:] in ranks
    ]
    backend = tokenizers.Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = SPLITTINGS["kimi-k2"].pre_tokenizer(), decoders.ByteLevel()
    named, ids = settings.listed_texts(), range(len(ranks), len(ranks) + _RESERVED)
    backend.add_special_tokens(
        [AddedToken(named.get(i, f"<|reserved_token_{i}|>"), normalized=False) for i in ids]
    )
    if backend.get_vocab_size() != ids.stop:
        raise SourceError(
            f"{files.folder / TOKENIZER_CONFIG} adds a token that is empty, or is there already."
        )
    return backend.to_str()


def _read_ranks(files: TokenizerFiles) -> dict[str, int]:
    """Returns each token's id by its byte-level spelling, in the order of the ids."""
    path, pairs = files.folder / TIKTOKEN, []
    for number, line in enumerate(files.read(TIKTOKEN).splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                pairs.append((int(rank), byte_level_spelling(base64.b64decode(token, validate=True))))
        except ValueError:
            raise SourceError(f"{path} is damaged: line {number} is not a token and its rank.") from None
    ranks = {text: rank for rank, text in sorted(pairs)}
    sizes = [len(text) for text in ranks]
    if list(ranks.values()) != list(range(len(pairs))) or sizes.count(1) != 256 or max(sizes) > _LONGEST:
        raise SourceError(f"{path} is damaged: it must have each byte, and each token and rank once.")
    return ranks
