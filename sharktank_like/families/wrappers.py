"""The language model inside a checkpoint that holds more, such as the parts that read images."""

from __future__ import annotations

import logging
import re
from dataclasses import replace

from ..fields import Fields
from .settings import C
from .tensor_names import Tensors

_LOG = logging.getLogger(__name__)
#: Releases of transformers have saved the language model under each of these prefixes.
_PREFIXES = {"language_model.": "", "model.language_model.": "model."}


def tied_as_wrapper(config: C, wrapper: Fields, default: bool) -> C:
    """Applies the wrapper's `tie_word_embeddings`. Older configs have that key only in `text_config`."""
    tied = wrapper.get("tie_word_embeddings", bool, default or config.tied_embeddings)
    return replace(config, tied_embeddings=tied)


def language_model(tensors: Tensors, others: tuple[str, ...]) -> Tensors:
    """Returns the tensors under a text-only checkpoint's names. It drops the modules `others`, and warns."""
    text: Tensors = {}
    left_out = {
        name: match[2] for name in tensors if (match := re.match(rf"(model\.)?({'|'.join(others)})\.", name))
    }
    for name, tensor in tensors.items():
        prefix = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), "")
        short = _PREFIXES.get(prefix, "") + name.removeprefix(prefix)
        if name not in left_out:
            # A tensor that is there under two spellings keeps the long one, and is reported as unused.
            text[name if short in text or short in tensors else short] = tensor
    if left_out:
        modules = " and ".join(module for module in others if module in left_out.values())
        _LOG.warning(
            "tank runs the language model only, and leaves out the %d tensors of %s.", len(left_out), modules
        )
    return text
