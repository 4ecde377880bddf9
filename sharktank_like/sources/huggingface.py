"""Hugging Face folders: config.json, one or several safetensors files, and the tokenizer."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path

import torch

from tank_runtime.bundle.file_names import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    TIKTOKEN,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from tank_runtime.bundle.pooling import MODULES, Pooling, from_modules
from tank_runtime.bundle.sampling import from_generation_config
from tank_runtime.errors import SourceError
from tank_runtime.text.reply.channels import ending_replies
from tank_runtime.text.tokenization.loading import read_checkpoint_tokenizer
from tank_runtime.text.tokenization.tokenizer import Tokenizer

from ..families import FAMILIES, Family
from ..families.registry import find_family
from ..fields import Fields
from ..model.checkpoint import Checkpoint, Expected, check_tensors
from ..model.config import ModelConfig
from ..model.traced import TracedConfig
from ..tensor_names import CODES, WEIGHT
from ..tensors import UNQUANTIZED, LazyTensor
from . import quantized, sentence_modules
from .packed import Packed, lay_out
from .source import Source
from .stacks import stack_experts
from .towers import take_tower

_LOG = logging.getLogger(__name__)
OWN_CODE = "asks for the checkpoint's own code, which tank runs only with --trust-remote-code"
EMBEDDING_CODE = "asks for the checkpoint's own code, which tank never runs for embeddings"
_FAMILIES = f"tank's own families are {', '.join(FAMILIES)}"
_DTYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


def read_settings(source: Source) -> tuple[Fields, Family, ModelConfig]:
    """Reads all that config.json alone decides. It refuses a model that tank cannot run."""
    folder, fields = source.path, source.config
    if source.is_draft_head:
        raise SourceError(f"{fields.where} is of a head that drafts for a model. Give it to --speculate.")
    quantized.read_scheme(folder, fields)
    family = _own_family(source) or _traced_family(source)
    config = family.read_config(fields)
    config.check(fields.where)
    declared_dtype(fields)
    return fields, family, config


def read(source: Source) -> Checkpoint:
    fields, family, config = read_settings(source)
    folder, path = source.path, source.path / GENERATION_CONFIG
    tokenizer, assets = _read_tokenizer(folder)
    if tokenizer and family.chat_template:
        assets.setdefault(CHAT_TEMPLATE, family.chat_template.read_bytes())
    generation = Fields.from_file(path) if _present(path) else Fields({}, str(path))
    sampling = from_generation_config(generation.values, generation.where)
    # Some configs say -1 for "none". The model can never give such an id.
    eos = tuple(
        token for token in _eos_ids([fields, generation], tokenizer) if 0 <= token < config.vocab_size
    )
    config = dataclasses.replace(config, eos_token_ids=eos)

    found, pooling = source.tensors(), from_modules(folder)
    if "embed_tokens.weight" in found and not any(name.startswith("model.") for name in found):
        # The model was saved without the class that adds the output head.
        found = {name if name.startswith("lm_head.") else f"model.{name}": found[name] for name in found}
        pooling = pooling or Pooling()
    if pooling and not config.tied_embeddings and not any("lm_head." in name for name in found):
        _LOG.warning("%s has no output head, so it gives embeddings and no text.", folder)
        config, pooling = (
            dataclasses.replace(config, tied_embeddings=True),
            dataclasses.replace(pooling, headless=True),
        )
    tower = None if isinstance(config, TracedConfig) else take_tower(source, config, found)
    checkpoint = assemble(folder, fields, family, config, found)
    assets |= sentence_modules.language_model_assets(folder, fields, tokenizer, pooling, checkpoint)
    if isinstance(config, TracedConfig) and source.is_compared:
        from .transformers import check_equal

        check_equal(source, family, checkpoint)
    return dataclasses.replace(checkpoint, assets=assets, sampling=sampling, tower=tower)


def assemble(
    folder: Path,
    fields: Fields,
    family: Family,
    config: ModelConfig,
    found: dict[str, LazyTensor],
    saved_as: ModelConfig | None = None,
) -> Checkpoint:
    """Gives the tensors `found` tank's names. A draft head passes its family's config as `saved_as`."""
    described, found = quantized.read_scheme(folder, fields), family.separate(saved_as or config, found)
    scheme, where = described or quantized.Scheme(), str(folder)
    quantized.take_packed(found, scheme.packings, where)
    # A draft head may have been left wide as a whole.
    if not saved_as:
        quantized.require_quantized(found.values(), scheme, where)
    found = family.adapt(saved_as or config, found)
    quantized.unify_experts(found, scheme, declared_dtype(fields) or "f32", where)
    found = stack_experts(found, max(config.stacks.values(), default=0), where)
    if config.tied_embeddings and not _merge_tied(found, family):
        config = dataclasses.replace(config, tied_embeddings=False)
    fp8, formats = quantized.take_fp8(found, scheme, family, config, where)
    kv_scales = quantized.take_kv_scales(found, scheme, family, config, where) if described else {}
    shapes = {k: v for k, v in config.tensor_shapes().items() if k.removesuffix(WEIGHT) + CODES not in fp8}
    names = {name: family.source_name(name) for name in shapes}
    quantized.drop_empty_biases(found, set(names.values()))
    dtypes = {name: (tensor.type.dtype,) for name, tensor in found.items() if isinstance(tensor, Packed)}
    expected: Expected = {
        names[name]: (shape, dtypes.get(names[name], UNQUANTIZED)) for name, shape in shapes.items()
    }
    check_tensors(found, expected, where)
    tensors = {name: found[theirs] for name, theirs in names.items()}
    typical = (tensors.get(name + WEIGHT) for name in ("blk.0.attn_q", "token_embd", "output_norm"))
    dtype = declared_dtype(fields) or next(t.type.dtype for t in typical if t and t.type.dtype in UNQUANTIZED)
    if not described:
        return Checkpoint(config, tensors, dtype=dtype)
    tensors, packed = lay_out(tensors | fp8 | kv_scales)
    checkpoint = Checkpoint(config, {}, formats | packed, dtype=dtype).with_tensors(tensors)
    if kv_scales:
        checkpoint = dataclasses.replace(checkpoint, kv_fp8=checkpoint.fp8_dtype or "fp8_fn")
    checkpoint.check(where)
    return checkpoint


def _traced_family(source: Source) -> Family:
    # Importing transformers takes seconds.
    from .transformers import has_model, traced_family

    fields = source.config
    if "AutoModelForCausalLM" in fields.table("auto_map"):
        if not source.code.trusted and not has_model(fields.get("model_type", str)):
            raise fields.error("auto_map", OWN_CODE)
    elif not has_model(fields.get("model_type", str)):
        raise _unknown(fields, f"transformers has no causal language model of that type either. {_FAMILIES}")
    source.traced_family = source.traced_family or traced_family(source)
    return source.traced_family


def _unknown(fields: Fields, advice: str) -> SourceError:
    return fields.error(
        "model_type", f"is the unknown architecture {fields.get('model_type', str)!r}. {advice}"
    )


def _own_family(source: Source) -> Family | None:
    """Returns None if transformers is to define the model."""
    fields, embeds, (model_impl, trusted, *_) = source.config, _present(source.path / MODULES), source.code
    model_type = fields.get("model_type", str)
    if source.is_encoder:
        raise fields.error(
            "model_type",
            f"is {model_type!r}, an encoder, which only embeds or reranks. Use `tank build` or `tank serve`",
        )
    if model_impl == "transformers" or (family := find_family(model_type)) is None:
        if model_impl == "tank":
            raise _unknown(fields, f"Leave out --model-impl tank to try transformers' model. {_FAMILIES}")
        return None
    code = fields.table("auto_map").get("AutoModelForCausalLM", str, None)
    # A fine-tune puts "owner/repository--" before the name of its base model's code.
    if code is not None and code.rpartition("--")[2] != family.makers_code:
        if trusted and model_impl == "auto":
            return None
        raise fields.error("auto_map", OWN_CODE)
    classes = [
        family.model_class.replace("ForCausalLM", end).lower().replace("_", "")
        for end in ("ForCausalLM", "Model", "TextModel")
    ]
    for name in fields.get("architectures", tuple[str, ...], ()):
        if name.lower().replace("_", "") not in classes:
            raise fields.error("architectures", f"names {name}, but tank runs only {family.model_class}")
        embeds |= name.lower().replace("_", "") != classes[0]
    if embeds and "AutoModel" in fields.table("auto_map"):
        raise fields.error("auto_map", EMBEDDING_CODE)
    return family


def declared_dtype(fields: Fields) -> str | None:
    key = "dtype" if "dtype" in fields else "torch_dtype"
    name = fields.get(key, str, "auto").removeprefix("torch.")
    if name != "auto" and name not in _DTYPES:
        raise fields.error(key, f"is {name!r}. Supported: {', '.join(_DTYPES)}")
    return _DTYPES.get(name)


def _eos_ids(files: list[Fields], tokenizer: Tokenizer | None) -> list[int]:
    """Returns every EOS id that the config, the generation config or the tokenizer names."""
    ids = [token for file in files for token in file.get("eos_token_id", tuple[int, ...], ())]
    if tokenizer is None:
        return list(dict.fromkeys(ids))
    if (token := tokenizer.backend.token_to_id(tokenizer.roles.get("eos_token", ""))) is not None:
        ids.append(token)
    return list(ending_replies(ids, tokenizer.channels))


def _merge_tied(found: dict[str, LazyTensor], family: Family) -> bool:
    """Leaves one copy of a tied table, which may be saved under either of its names or under both.

    Returns False if the two differ. transformers then uses both, whatever the config says.
    """
    embedding, head = (family.source_name(name + WEIGHT) for name in ("token_embd", "output"))
    if head not in found:
        return True
    copy = found[head]
    table = found.setdefault(embedding, copy)
    if table is not copy and (table.type != copy.type or not torch.equal(table.load(), copy.load())):
        return False
    del found[head]
    return True


def _read_tokenizer(folder: Path) -> tuple[Tokenizer | None, dict[str, bytes]]:
    if _present(folder / TOKENIZER) or _present(folder / TIKTOKEN):
        return read_checkpoint_tokenizer(folder)
    if any(_present(folder / name) for name in (TOKENIZER_CONFIG, CHAT_TEMPLATE, "tokenizer.model")):
        _LOG.warning("%s has no tokenizer.json, so the model will work on token ids only.", folder)
    return None, {}


def _present(path: Path) -> bool:
    """A broken link counts as present, so that reading it reports the fault."""
    return path.exists() or path.is_symlink()
