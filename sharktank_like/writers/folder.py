"""Writes a checkpoint as a Hugging Face folder that transformers and vLLM load, one tensor at a time."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tank_runtime.bundle import pooling as pooling_files
from tank_runtime.bundle.file_names import (
    ASSETS,
    DENSE,
    GENERATION_CONFIG,
    POOLING,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from tank_runtime.bundle.pooling import Pooling
from tank_runtime.errors import OptionError, SourceError
from tank_runtime.text.tokenization.loading import tokenizer_from_files

from .. import quantize
from ..containers import safetensors
from ..families import Family
from ..families.registry import find_family
from ..families.rope_tables import with_named_scaling
from ..families.tensor_names import Tensors
from ..fields import Fields
from ..model.checkpoint import Checkpoint
from ..progress import progress
from ..sources import huggingface
from ..sources.source import CONFIG, INDEX, WEIGHTS, Source
from ..tensors import DTYPES
from . import compressed_tensors
from .folder_config import describe
from .folder_tensors import folder_tensors

_LOG = logging.getLogger(__name__)
SHARD_BYTES = 5 * 10**9
_POOLING_FOLDER = "1_Pooling"
#: A folder may have these files beside its weights.
FILES = (
    *(CONFIG, GENERATION_CONFIG, INDEX, *(name for name in ASSETS if name not in (POOLING, DENSE))),
    *(pooling_files.MODULES, pooling_files.INPUT, pooling_files.MODEL),
)


def prepare(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the same model in a form that config.json can describe. It comes before any rounding."""
    config = checkpoint.config
    if not (family := find_family(config.architecture)):
        raise OptionError(
            "--format hf is for the models of tank's families, and this one has none. Write an .irpa file."
        )
    config = replace(config, rope=with_named_scaling(config.rope, config.max_seq_len))
    wide = quantize.dequantize(checkpoint, checkpoint.dtype)
    config, tensors = family.folder.prepare(config, wide.tensors)
    return replace(checkpoint if tensors is wide.tensors else wide.with_tensors(tensors), config=config)


def unquantizable(checkpoint: Checkpoint) -> set[str]:
    """Returns the matrices that other programs cannot load quantized."""
    family = find_family(checkpoint.config.architecture)
    assert family
    return {
        name for name in checkpoint.config.matrices() if name.rpartition(".")[2] in family.folder.unquantized
    }


class FolderOutput:
    """Plans a folder. What config.json or compressed-tensors cannot describe is refused at once."""

    def __init__(self, checkpoint: Checkpoint, source: Source) -> None:
        if DENSE in checkpoint.assets:
            raise OptionError(
                "A folder cannot have the layers after this model's pooling. Write an .irpa file."
            )
        self._pooling = None
        if POOLING in checkpoint.assets:
            self._pooling = Fields.from_json(checkpoint.assets[POOLING], POOLING).build(Pooling)
        original = (
            dict.fromkeys(source.config.nulls) | source.config.values if source.is_checkpoint_folder else {}
        )
        family, settings = describe(checkpoint.config, original)
        self._checkpoint = checkpoint = _writable(checkpoint, family)
        self._tensors, quantization = folder_tensors(checkpoint, family)
        ids, dtype = _token_ids(checkpoint), str(DTYPES[checkpoint.dtype]).removeprefix("torch.")
        settings = ids | settings | {"dtype": dtype, "torch_dtype": dtype}
        settings |= {"quantization_config": quantization} if quantization else {}
        if self._pooling and self._pooling.headless:
            base = "TextModel" if settings["model_type"].endswith("_text") else "Model"
            settings["architectures"] = [family.model_class.replace("ForCausalLM", base)]
            settings["tie_word_embeddings"] = False
        self._files: dict[str, Any] = {
            CONFIG: settings,
            GENERATION_CONFIG: _generation(checkpoint, ids, source),
        }
        self._files |= _tokenizer_files(checkpoint.assets) | _pooling_files(self._pooling, checkpoint)

    @property
    def nbytes(self) -> int:
        return sum(tensor.type.nbytes for tensor in self._tensors.values())

    def write(self, folder: Path) -> None:
        shards, files = _shards(self._tensors), dict(self._files)
        if len(shards) > 1:
            places = {name: file for file, tensors in shards.items() for name in tensors}
            files[INDEX] = {"metadata": {"total_size": self.nbytes}, "weight_map": places}
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            text = content if isinstance(content, bytes) else json.dumps(content, indent=2).encode() + b"\n"
            (folder / name).write_bytes(text)
        with progress("Writing weights", self.nbytes, "B") as bar:
            for file, tensors in shards.items():
                safetensors.write(folder / file, tensors, bar.update)
        self._read_back(folder)

    def _read_back(self, folder: Path) -> None:
        """A family that does not undo all that it does in reading would give a folder that is wrong."""
        ours, advice = self._checkpoint, "Write an .irpa or .safetensors file."
        try:
            found = huggingface.read(Source(folder))
        except SourceError as error:
            problem = str(error).replace(str(folder), "it")
            raise OptionError(f"The folder of this model would not load: {problem} {advice}") from error
        for name, shape in ours.config.tensor_shapes().items():
            if name in ours.tensors and (len(shape) == 1 or name.startswith("blk.0.")):
                given, read = (each.tensors[name].load().flatten()[: 2**16].float() for each in (ours, found))
                if not torch.allclose(given, read, 1e-5, 1e-6, equal_nan=True):
                    raise OptionError(f"The family of this model does not say how to save {name}. {advice}")


def _writable(checkpoint: Checkpoint, family: Family) -> Checkpoint:
    """Widens the matrices that the folder cannot hold as they are."""
    formats, stacks, wide = checkpoint.formats, checkpoint.config.stacks, unquantizable(checkpoint)
    # gpt-oss has a layout of its own for MXFP4 experts, but not beside compressed-tensors.
    kept = {name: form.storage for name, form in formats.items() if compressed_tensors.can_write(form)}
    if family.gate_and_up_alternate and kept == dict.fromkeys(stacks, "mxfp4"):
        wide -= stacks.keys()
    lost = [
        name
        for name, form in formats.items()
        if name in wide or not name.startswith("blk.") or not compressed_tensors.can_write(form)
    ]
    if lost:
        message = "The folder cannot hold %d matrices as they are, such as %s in %s. They are widened to %s."
        _LOG.warning(message, len(lost), lost[0], formats[lost[0]].storage, checkpoint.dtype)
    if any(
        formats[name].storage == "nvfp4" or formats[name].block for name in stacks.keys() & formats.keys()
    ):
        _LOG.warning("These experts are for vLLM and tank. transformers 5.27 misreads their scales.")
    return quantize.dequantize(checkpoint, checkpoint.dtype, lost)


def _shards(tensors: Tensors) -> dict[str, Tensors]:
    shards: list[Tensors] = []
    size = SHARD_BYTES
    for name, tensor in tensors.items():
        if (size := size + tensor.type.nbytes) > SHARD_BYTES:
            shards, size = [*shards, {}], tensor.type.nbytes
        shards[-1][name] = tensor
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    return {f"model-{i:05}-of-{len(shards):05}.safetensors": shard for i, shard in enumerate(shards, 1)}


def _token_ids(checkpoint: Checkpoint) -> dict[str, Any]:
    """An id that is left out would get its class's default, which may lie outside the vocabulary."""
    ends = list(checkpoint.config.eos_token_ids)
    ids = {
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": ends if ends[1:] else next(iter(ends), None),
    }
    if TOKENIZER in checkpoint.assets:
        tokenizer = tokenizer_from_files(checkpoint.assets)
        for role in tokenizer.roles.keys() & {"bos_token", "pad_token"}:
            token = tokenizer.backend.token_to_id(tokenizer.roles[role])
            ids[f"{role}_id"] = token if token is not None and token < checkpoint.config.vocab_size else None
    return ids


def _generation(checkpoint: Checkpoint, ids: Mapping[str, Any], source: Source) -> dict[str, Any]:
    if source.is_checkpoint_folder and (source.path / GENERATION_CONFIG).exists():
        return Fields.from_file(source.path / GENERATION_CONFIG).values
    options = checkpoint.sampling.as_options()
    if options.get("temperature") == 0:
        del options["temperature"]
        options["do_sample"] = False
    elif options:
        options["do_sample"] = True
    return {key: value for key, value in ids.items() if value is not None} | options


def _tokenizer_files(assets: Mapping[str, bytes]) -> dict[str, Any]:
    files: dict[str, Any] = {name: data for name, data in assets.items() if name != POOLING}
    if TOKENIZER_CONFIG in files:
        settings = json.loads(files[TOKENIZER_CONFIG])
        # The maker's code does not come along, and tokenizer.json needs none.
        if settings.pop("auto_map", None) or "tokenizer_class" not in settings:
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        files[TOKENIZER_CONFIG] = settings
    return files


def _pooling_files(pooling: Pooling | None, checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the settings of an embedding model as sentence-transformers saves them."""
    if not pooling:
        return {}
    steps = {"Transformer": "", "Pooling": _POOLING_FOLDER} | (
        {"Normalize": "2_Normalize"} if pooling.normalize else {}
    )
    modes = {"last": "lasttoken", "mean": "mean_tokens", "first": "cls_token"}
    return {
        pooling_files.MODULES: [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{step}"}
            for i, (step, path) in enumerate(steps.items())
        ],
        f"{_POOLING_FOLDER}/config.json": {
            "word_embedding_dimension": checkpoint.config.hidden_size,
            **{f"pooling_mode_{flag}": mode == pooling.mode for mode, flag in modes.items()},
        },
        pooling_files.INPUT: {"max_seq_length": pooling.max_seq_len, "do_lower_case": pooling.lowercase},
        pooling_files.MODEL: {"prompts": pooling.prompts, "default_prompt_name": pooling.default_prompt_name},
    }
