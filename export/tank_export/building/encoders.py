"""Writes the bundle of an encoder: a module, with its tokenizer, its pooling and the layers after that."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from sharktank_like.formats import WeightFormat
from sharktank_like.model.encoder import INPUTS, Encoder, EncoderConfig
from sharktank_like.sources import encoders, huggingface, sentence_modules
from sharktank_like.sources.source import Source
from sharktank_like.tensors import Dim
from tank_runtime.bundle import dense
from tank_runtime.bundle.file_names import DENSE, POOLING
from tank_runtime.bundle.pooling import Pooling
from tank_runtime.bundle.signature import ENTRY_POINT, Argument, Signature, Size
from tank_runtime.cli.common import flag
from tank_runtime.embedding.encoder import batch_arrays
from tank_runtime.errors import OptionError, SourceError
from tank_runtime.text.tokenization.loading import read_checkpoint_tokenizer

from ..disk.bundle_folder import refuse_replacing
from ..modules.checking import check_cases
from ..modules.weights import Weights
from ..targets import find_target
from ..trace.programs import Function, Program
from .module_bundle import ModuleProgram, weight_format, write_module_bundle, write_program_bundle

_OPTIONS = ("target", "quant", "dtype", "max_seq_len", "model_impl")


def write_encoder_bundle(source: Source, path: Path, options: Mapping[str, Any], compiled: bool) -> None:
    refuse_replacing(path, source.inputs)
    for name, value in options.items():
        if value == "fp8-static":
            raise OptionError(f"{flag(name)} {value} does not apply to an encoder. Leave it out.")
        if name not in _OPTIONS and value != "keep":
            raise OptionError(f"{flag(name)} does not apply to an encoder. Leave it out.")
    settings, (tokenizer, assets) = encoders.read_settings(source), read_checkpoint_tokenizer(source.path)
    on_gpu = find_target(options.get("target", "auto")).runs_on.is_gpu
    dtype = options.get("dtype", (on_gpu and huggingface.declared_dtype(source.config)) or "f32")

    def pooling_for(vocab_size: int, positions: int) -> Pooling:
        if (size := tokenizer.backend.get_vocab_size()) > vocab_size:
            raise SourceError(
                f"{source} has {size} tokens in tokenizer.json, and a vocab_size of {vocab_size}."
            )
        longest = options.get("max_seq_len", min(settings.pooling.max_seq_len or positions, positions))
        if not 4 <= longest <= positions:
            raise OptionError(
                f"--max-seq-len is {longest}, and must be from 4 to the model's {positions} positions."
            )
        return replace(settings.pooling, max_seq_len=longest)

    def all_assets(pooling: Pooling, classifier: list[dense.Dense], width: int) -> dict[str, bytes]:
        layers = classifier + sentence_modules.read_dense(source.path, width, pooling.reranks)
        source.check_unchanged()
        return assets | {POOLING: pooling.to_json()} | ({DENSE: dense.to_file(layers)} if layers else {})

    if config := settings.config:
        pooling = pooling_for(config.vocab_size, config.max_seq_len)
        config = replace(config, max_seq_len=pooling.max_seq_len or 0)
        tensors, classifier = encoders.read(source, settings._replace(config=config), dtype)
        program = _own_program(stored_encoder(config, tensors, dtype, weight_format(options)), pooling)
        write_program_bundle(program, path, options, compiled, all_assets(pooling, classifier, config.width))
        return

    from sharktank_like.sources.encoders.transformers import TransformersEncoder

    module = TransformersEncoder(source, settings.classifies, dtype)
    pooling = pooling_for(module.vocab_size, module.max_seq_len)
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=pooling.max_seq_len)}
    examples = _example(pooling, module.vocab_size, [9, 3], True)
    given = {name: examples[name] for name in module.inputs}
    files = all_assets(pooling, [], module.width)
    write_module_bundle(module, given, path, dict.fromkeys(given, axes), options, compiled, files, compiled)


def stored_encoder(
    config: EncoderConfig, tensors: Mapping[str, Tensor], dtype: str, form: WeightFormat | None
) -> Encoder:
    weights = Weights()
    for name, tensor in tensors.items():
        if form and name.startswith("blk.") and tensor.ndim == 2:
            weights.add_quantized(name, tensor, form)
        else:
            weights.add(name, tensor)
    load = functools.cache(lambda name: weights.tensors[name].load())
    return Encoder(config, dtype, weights.tensors, form or WeightFormat(dtype), load)


def _own_program(model: Encoder, pooling: Pooling) -> ModuleProgram:
    """It is made of tank's ops, so it compiles as a language model does, in far less time."""
    config, longest = model.config, model.config.max_seq_len
    # The kernels trust these indices, so the runtime holds them to the rows of their tables.
    table_rows = {
        "ids": config.vocab_size,
        "segments": config.segments or 1,
        "positions": config.positions or longest,
    }
    inputs = tuple(
        Argument(
            name, kind.dtype, tuple(cast(Dim, size).name for size in kind.shape), table_rows.get(name),
            "rows" if name == "places" else None,
        )
        for name, kind in INPUTS.items()
    )  # fmt: skip
    sizes = {"rows": Size(1, None), "texts": Size(1, None), "longest": Size(1, longest)}
    output = Argument("output0", "f32", ("texts", config.width))
    signature = Signature(inputs, (output,), sizes, (), returns_tuple=False, is_recorded=True)

    def export(mlir: Path) -> None:
        from ..portable.program import export_program

        export_program(Program(cast(Any, model), {ENTRY_POINT: Function(Encoder.__call__, INPUTS)}, {}), mlir)

    def case(lengths: list[int]) -> list[Tensor]:
        arrays = _example(pooling, config.vocab_size, lengths, False)
        arrays["segments"] *= config.segments > 1
        return [arrays[name] for name in INPUTS]

    cases = {"one short text": case([3]), "several texts": case([40, 9, 1])}
    form = model.format if model.format.scaling != "none" else None
    check = functools.partial(check_cases, config.architecture, lambda *given: [model(*given)], cases, form)
    return ModuleProgram(signature, model.tensors, export, check)


def _example(pooling: Pooling, vocab_size: int, lengths: list[int], is_padded: bool) -> dict[str, Tensor]:
    random = np.random.default_rng(0)
    rows = [
        random.integers(vocab_size, size=min(length, pooling.max_seq_len or length)) for length in lengths
    ]
    arrays = batch_arrays(rows, np.array([2] * len(rows)), pooling, is_padded)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
