"""`tank convert` to a GGUF file: the weights and the tokenizer, joined."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sharktank_like.gguf_files.layout import EOS_IDS
from sharktank_like.gguf_files.writer import GgufOutput
from tank_runtime.errors import OptionError, SourceError
from tank_runtime.vocabulary.ggml import PREFIX

from . import atomic
from .gguf_vocabulary import vocabulary_metadata
from .merging import merge_lora
from .opening import open_model, tokenizer_of


def write_gguf(source: str | os.PathLike[str], path: Path, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in ("gguf_type", "dtype", "rope_theta", "merge_lora") and value not in (
            "keep",
            "none",
            "auto",
            "cpu",
        ):
            flag = "--" + name.replace("_", "-")
            raise OptionError(f"{flag} does not apply to a GGUF file. Choose its type with --gguf-type.")
    if "gguf_type" in options and options.get("dtype", options["gguf_type"]) != options["gguf_type"]:
        raise OptionError("--dtype and --gguf-type both set the type of a GGUF file. Give one of them.")
    with atomic.new_file(path) as file:
        checkpoint = open_model(source, options.get("rope_theta"))
        if not checkpoint.has_weights:
            raise SourceError(f"{source} is a preset and has no weights to convert. Use `tank export`.")
        kind = options.get("gguf_type", options.get("dtype", checkpoint.dtype))
        if "merge_lora" in options:
            checkpoint = merge_lora(checkpoint, {"quant": "none", "head_quant": "keep"} | dict(options))
        output, config = GgufOutput(checkpoint, kind), checkpoint.config
        metadata: dict[str, Any] = {PREFIX + "model": "none"}
        if "tokenizer.json" in checkpoint.assets:
            metadata = vocabulary_metadata(tokenizer_of(checkpoint), config.vocab_size)
        # llama.cpp stops at the three ids that have a key.
        others = [token for token in config.eos_token_ids if token != metadata.get(PREFIX + "eos_token_id")]
        free = [f"{PREFIX}{key}_token_id" for key in ("eos", "eot", "eom")]
        metadata |= dict(zip((key for key in free if key not in metadata), others, strict=False))
        metadata[EOS_IDS] = list(config.eos_token_ids)
        atomic.require_space(file.parent, output.nbytes, path)
        output.write(file, metadata)
