"""Writes the bundle of an encoder: a plain module, with its tokenizer and its pooling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim

from sharktank_like.sources import encoder
from sharktank_like.sources.source import Source
from tank_runtime.bundle.file_names import POOLING
from tank_runtime.bundle.pooling import Pooling, from_modules
from tank_runtime.cli.common import flag
from tank_runtime.errors import OptionError, SourceError
from tank_runtime.text.tokenization.loading import read_checkpoint_tokenizer

from ..disk.bundle_folder import refuse_replacing
from ..targets import find_target
from .module_bundle import write_module_bundle

_OPTIONS = ("target", "quant", "dtype", "max_seq_len")


def write_encoder_bundle(source: Source, path: Path, options: Mapping[str, Any], compiled: bool) -> None:
    refuse_replacing(path, source.inputs)
    for name, value in options.items():
        if value == "fp8-static":
            raise OptionError(f"{flag(name)} {value} does not apply to an encoder. Leave it out.")
        if name not in _OPTIONS and value != "keep":
            raise OptionError(f"{flag(name)} does not apply to an encoder. Leave it out.")
    config, declared = encoder.read_settings(source)
    tokenizer, assets = read_checkpoint_tokenizer(source.path)
    if (size := tokenizer.backend.get_vocab_size()) > config.vocab_size:
        raise SourceError(
            f"{source} has {size} tokens in tokenizer.json, and a vocab_size of {config.vocab_size}."
        )
    pooling = from_modules(source.path) or Pooling("mean", normalize=False)
    positions = config.max_position_embeddings
    longest = options.get("max_seq_len", min(pooling.max_seq_len or positions, positions))
    if not 4 <= longest <= positions:
        raise OptionError(
            f"--max-seq-len is {longest}, and must be from 4 to the model's {positions} positions."
        )
    on_cpu = not find_target(options.get("target", "auto")).runs_on.is_gpu
    model = encoder.read(source, config, options.get("dtype", "f32" if on_cpu else declared or "f32"))
    source.check_unchanged()

    tokens = min(longest, 9)
    ids = torch.randint(config.vocab_size, (2, tokens), generator=torch.Generator().manual_seed(0)).int()
    mask = torch.arange(tokens) < torch.tensor([[tokens], [3]])
    examples = ids, mask, mask / mask.sum(1, keepdim=True)
    axes = {0: Dim("batch"), 1: Dim("tokens", max=longest)}
    assets[POOLING] = replace(pooling, max_seq_len=longest).to_json()
    write_module_bundle(model, examples, path, (axes,) * 3, options, compiled, assets, compiled)
