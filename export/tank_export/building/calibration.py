"""The token sequences that a model is calibrated on."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sharktank_like.model.checkpoint import Checkpoint
from tank_runtime.bundle.file_names import TOKENIZER
from tank_runtime.errors import OptionError, SourceError, TankError
from tank_runtime.files.textfiles import read_text
from tank_runtime.text.tokenization.loading import tokenizer_from_files

from .options import CALIBRATION_LENGTH, CALIBRATION_SAMPLES

BUILT_IN_TEXT = Path(__file__).with_name("calibration.txt")
#: At most this many sequences, and one in eight, are held out to measure the result.
_HELD_OUT = 4
#: A long text is sampled in pieces, which have this many characters for each token of a sequence.
_CHARACTERS = 16
_CHAT = [
    {"role": "user", "content": "Which is longer, a mile or a kilometre?"},
    {"role": "assistant", "content": "A mile. It is about 1.6 kilometres."},
    {"role": "user", "content": "Thanks! Write a short poem about that."},
]


class Text(NamedTuple):
    sequences: list[list[int]]
    held_out: list[list[int]]

    def sample(self, tokens: int) -> list[list[int]]:
        """Returns some of the sequences, with about this many tokens in all."""
        return _spread(self.sequences, max(1, tokens // len(self.sequences[0])))


def calibration_text(checkpoint: Checkpoint, options: Mapping[str, Any], needed_by: str) -> Text:
    """Returns pieces of the user's or the built-in text, and a chat for the template's special tokens."""
    file, count = options.get("calibration"), options.get("calibration_samples", CALIBRATION_SAMPLES)
    if TOKENIZER not in checkpoint.assets:
        raise OptionError(
            f"{needed_by} runs the model on a text, and the source has no tokenizer.json. "
            "Add the tokenizer, or choose a scheme and a cache that need no calibration."
        )
    text = read_text(Path(file) if file else BUILT_IN_TEXT)
    if not text.strip():
        raise OptionError(f"--calibration {file} is empty.")
    tokenizer, config = tokenizer_from_files(checkpoint.assets), checkpoint.config
    length = min(options.get("calibration_length", CALIBRATION_LENGTH), config.max_seq_len)
    size = _CHARACTERS * max(length, CALIBRATION_LENGTH)
    pieces = _spread([text[i : i + size] for i in range(0, len(text), size)], count + _HELD_OUT)
    tokens, start = tokenizer.encode("".join(pieces)), tokenizer.encode("", add_special_tokens=True)
    step = max(1, length - len(start))
    runs = [(start + tokens[i : i + step])[:length] for i in range(0, len(tokens), step)]
    held = min(_HELD_OUT, max(1, len(runs) // 8)) if file and len(runs) > 2 else 0
    places = [(2 * i + 1) * len(runs) // (2 * held) for i in range(held)]
    sequences = _spread([run for i, run in enumerate(runs) if i not in places], count)
    # A model with no chat template, or one that refuses this chat, is calibrated on the text alone.
    with contextlib.suppress(TankError):
        sequences.append(tokenizer.encode_chat(_CHAT))
    sequences = [sequence[:length] for sequence in sequences if sequence]
    if not sequences:
        raise OptionError(f"--calibration {file} has no text that the tokenizer knows.")
    if (largest := max(map(max, sequences + runs))) >= config.vocab_size:
        raise SourceError(
            f"tokenizer.json gives the id {largest}, but the model has {config.vocab_size} tokens."
        )
    return Text(sequences, [runs[i] for i in places])


def _spread(items: list, most: int) -> list:
    count = min(len(items), most)
    return [items[i * len(items) // count] for i in range(count)]
