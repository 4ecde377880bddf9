"""The token sequences that a model is calibrated on."""

from __future__ import annotations

import contextlib
from pathlib import Path

from sharktank_like.model.checkpoint import Checkpoint
from tank_runtime.bundle.file_names import TOKENIZER
from tank_runtime.errors import OptionError, SourceError, TankError
from tank_runtime.files.textfiles import read_text
from tank_runtime.text.tokenization.loading import tokenizer_from_files

BUILT_IN_TEXT = Path(__file__).with_name("calibration.txt")
#: A sequence's first token has by far the largest activations, so many short ones beat one long one.
_SEQUENCE_TOKENS = 256
#: A longer text is sampled at even intervals.
_MOST_SEQUENCES = 64
_PIECE_CHARACTERS = 4096
_CHAT = [
    {"role": "user", "content": "Which is longer, a mile or a kilometre?"},
    {"role": "assistant", "content": "A mile. It is about 1.6 kilometres."},
    {"role": "user", "content": "Thanks! Write a short poem about that."},
]


def calibration_tokens(checkpoint: Checkpoint, file: str | None, needed_by: str) -> list[list[int]]:
    """Returns pieces of `file` or of the built-in text, and a chat for the template's special tokens."""
    if TOKENIZER not in checkpoint.assets:
        raise OptionError(
            f"{needed_by} runs the model on a text, and the source has no tokenizer.json. "
            "Add the tokenizer, or choose a scheme and a cache that need no calibration."
        )
    text = read_text(Path(file) if file else BUILT_IN_TEXT)
    if not text.strip():
        raise OptionError(f"--calibration {file} is empty.")
    tokenizer, config = tokenizer_from_files(checkpoint.assets), checkpoint.config
    pieces = _spread([text[i : i + _PIECE_CHARACTERS] for i in range(0, len(text), _PIECE_CHARACTERS)])
    tokens, start = tokenizer.encode("".join(pieces)), tokenizer.encode("", add_special_tokens=True)
    length = min(_SEQUENCE_TOKENS, config.max_seq_len)
    step = max(1, length - len(start))
    sequences = _spread([start + tokens[i : i + step] for i in range(0, len(tokens), step)])
    # A model with no chat template, or one that refuses this chat, is calibrated on the text alone.
    with contextlib.suppress(TankError):
        sequences.append(tokenizer.encode_chat(_CHAT))
    sequences = [sequence[:length] for sequence in sequences if sequence]
    if not sequences:
        raise OptionError(f"--calibration {file} has no text that the tokenizer knows.")
    if (largest := max(map(max, sequences))) >= config.vocab_size:
        raise SourceError(
            f"tokenizer.json gives the id {largest}, but the model has {config.vocab_size} tokens."
        )
    return sequences


def _spread(items: list) -> list:
    count = min(len(items), _MOST_SEQUENCES)
    return [items[i * len(items) // count] for i in range(count)]
