"""Writes the bundle of an encoder: a plain module, with its tokenizer and its pooling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim

from sharktank_like.sources import encoder, huggingface
from sharktank_like.tensors import DTYPES
from tank_runtime.bundle.file_names import POOLING
from tank_runtime.bundle.pooling import Pooling, from_modules
from tank_runtime.cli.common import flag
from tank_runtime.errors import OptionError, SourceError
from tank_runtime.text.tokenization.loading import load_tokenizer

from ..modules.exporting import write_module_bundle
from ..targets import find_target

_OPTIONS = ("target", "quant", "dtype", "max_seq_len")


def write_encoder_bundle(source: Path, path: Path, options: Mapping[str, Any], compiled: bool) -> None:
    for name, value in options.items():
        if (name not in _OPTIONS and value != "keep") or value == "fp8-static":
            raise OptionError(
                f"{flag(name)}{f' {value}' * (name in _OPTIONS)} does not apply to an encoder. Leave it out."
            )
    config, declared = encoder.read_settings(source)
    if (size := load_tokenizer(source).backend.get_vocab_size()) > config.vocab_size:
        raise SourceError(
            f"{source} has {size} tokens in tokenizer.json, and a vocab_size of {config.vocab_size}."
        )
    pooling, positions = (
        from_modules(source) or Pooling("mean", normalize=False),
        config.max_position_embeddings,
    )
    longest = options.get("max_seq_len", min(pooling.max_seq_len or positions, positions))
    if not 4 <= longest <= positions:
        raise OptionError(
            f"--max-seq-len is {longest}, and must be from 4 to the model's {positions} positions."
        )
    on_cpu = find_target(options.get("target", "auto")).name == "cpu"
    model = encoder.read(source, config, DTYPES[options.get("dtype", "f32" if on_cpu else declared or "f32")])

    tokens = min(longest, 9)
    ids = torch.randint(config.vocab_size, (2, tokens), generator=torch.Generator().manual_seed(0)).int()
    mask = torch.arange(tokens) < torch.tensor([[tokens], [3]])
    examples = ids, mask, mask / mask.sum(1, keepdim=True)
    axes = {0: Dim("batch"), 1: Dim("tokens", max=longest)}
    assets = huggingface.read_assets(source) | {POOLING: replace(pooling, max_seq_len=longest).to_json()}
    write_module_bundle(model, examples, path, (axes,) * 3, options, compiled, assets, compiled)
