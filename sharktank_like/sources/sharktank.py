"""IRPA files from sharktank. They name tensors as we do, and describe the model in two JSON entries."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from tank_runtime.errors import SourceError
from tank_runtime.files.textfiles import LARGEST_TEXT

from ..families.llama import Llama
from ..fields import Fields
from ..layers.rope import RopeConfig
from ..model.checkpoint import Checkpoint, implied_formats
from ..model.config import ModelConfig
from ..tensor_names import BIAS, CODES, INPUT_SCALE, KV_SCALE, LINEARS, SCALE, WEIGHT
from ..tensors import FP8, LazyTensor
from .checked import checked_codes, checked_scale
from .quantized.scheme import choice, refuse

Tensors = dict[str, LazyTensor]
_PREFIXES = ("__AMD_SHARK_", "__SHARK_")
#: sharktank runs a file that holds no RoPE base with this one.
_THETA = 500000.0
#: sharktank scales RoPE for the architecture "llama3", always by these numbers, and never for "llama".
_LLAMA3 = {
    "yarn_factor": 8.0,
    "yarn_beta_slow": 1.0,
    "yarn_beta_fast": 4.0,
    "yarn_original_context_len": 8192,
}
_LAYOUTS = ("PrimitiveTensor", "StaticScaledQuantizer", "TensorScaledLayout")


def wrote(entries: Mapping[str, LazyTensor]) -> bool:
    return any(prefix + "DATASET__" in entries for prefix in _PREFIXES)


def read(entries: Tensors, where: str) -> Checkpoint:
    prefix = next(prefix for prefix in _PREFIXES if prefix + "DATASET__" in entries)
    if prefix + "SHARD_RANKS__" in entries:
        raise SourceError(f"{where} is sharded over devices. Use the file that it was sharded from.")
    properties = _take_json(entries, prefix + "DATASET__", where)
    _check_layouts(_take_json(entries, prefix + "INFERENCE_TENSORS__", where))
    if "rope_freqs.weight" in entries:
        raise SourceError(
            f"{where} has rope_freqs.weight, which sharktank ignores and the model needs. "
            "Use the GGUF file that it was made from."
        )
    choice(properties, "tensor_parallelism_size", [1], 1)
    refuse(properties, "use_qk_norm", "attention_chunk_size", "use_shuffled_kernel")
    family = choice(properties, "general.architecture", ["llama", "llama3"], "llama")
    settings = {
        k.removeprefix(f"{family}."): v for k, v in properties.values.items() if k.startswith(f"{family}.")
    }
    model = Fields(settings, where, f"{family}.")
    config = _read_config(model, family, entries)
    config = replace(config, eos_token_ids=properties.get("tokenizer.ggml.eos_token_id", tuple[int, ...], ()))
    interleaved = model.get("rope.interleave_emb", bool, properties.values.get("schema") == "GGUF")
    model.refuse_unread()
    config.check(where)

    tensors = _checked(entries, where)
    checkpoint = Checkpoint(
        config, tensors, implied_formats(tensors), assumed_theta="rope.freq_base" not in model
    )
    checkpoint.check(where)
    if interleaved:
        tensors = {name: _in_halves(name, tensor, config) for name, tensor in tensors.items()}
    dtype = tensors.get("token_embd" + WEIGHT, tensors["output_norm" + WEIGHT]).type.dtype
    return replace(checkpoint, dtype=dtype).with_tensors(tensors)


def _take_json(entries: Tensors, name: str, where: str) -> Fields:
    entry = entries.pop(name, None)
    if entry is None or entry.type.dtype != "u8" or entry.type.nbytes > LARGEST_TEXT:
        raise SourceError(f"{where}: the entry {name} is missing or damaged. Copy it again.")
    return Fields.from_json(entry.load().numpy().tobytes(), where)


def _check_layouts(layouts: Fields) -> None:
    for name in layouts.values:
        layout = layouts.table(name)
        choice(layout, "layout_type" if "layout_type" in layout else "type_name", _LAYOUTS)
        if layout.values.get("type_name") == "StaticScaledQuantizer":
            choice(layout, "dtype", ["float8_e4m3fn", "float8_e4m3fnuz"])


def _read_config(model: Fields, family: str, entries: Tensors) -> ModelConfig:
    heads, head_dim = model.get("attention.head_count", int), model.get("rope.dimension_count", int, 128)
    for key in ("attention.head_dim", "attention.key_length", "attention.value_length"):
        choice(model, key, [head_dim], head_dim)
    for key in ("expert_count", "expert_used_count", "sliding_window"):
        choice(model, key, [0], 0)
    rope = RopeConfig(model.get("rope.freq_base", float, _THETA), head_dim)
    if family == "llama3":
        factor, low, high, length = (choice(model, key, [value], value) for key, value in _LLAMA3.items())
        rope = replace(rope, scaling="llama3", factor=factor, original_max_len=length)
        rope = replace(rope, low_freq_factor=low, high_freq_factor=high)
    table = entries.get("token_embd" + WEIGHT)
    rows = table.type.shape[:1] if table else ()
    return Llama(
        architecture="llama",
        vocab_size=model.get("vocab_size", int, *rows),
        hidden_size=model.get("embedding_length", int),
        intermediate_size=model.get("feed_forward_length", int),
        layers=model.get("block_count", int),
        heads=heads,
        kv_heads=model.get("attention.head_count_kv", int, heads),
        head_dim=head_dim,
        norm_eps=model.get("attention.layer_norm_rms_epsilon", float),
        max_seq_len=model.get("context_length", int),
        rope=rope,
        tied_embeddings=not any(name.startswith("output.") for name in entries),
        biases=tuple(name for name in LINEARS if f"blk.0.{name}{BIAS}" in entries),
    )


def _checked(entries: Tensors, where: str) -> Tensors:
    """Returns the model's tensors, without the reciprocals that sharktank keeps beside its scales."""
    tensors = dict(entries)
    for name, tensor in entries.items():
        what, shape = f"{where}: {name}", tensor.type.shape if math.prod(tensor.type.shape) != 1 else ()
        if name.endswith(CODES) and tensor.type.dtype in FP8:
            tensors[name] = checked_codes(tensor, what)
        elif name.endswith(SCALE):
            tensors[name] = checked_scale(tensor, shape, what, divides=False)
        elif name.endswith((INPUT_SCALE, KV_SCALE)) and not shape:
            tensors[name] = checked_scale(tensor, (), what, divides=True)
            if reciprocal := tensors.pop(name.replace(":rscale", ":scale"), None):
                product = reciprocal.load().float() * tensors[name].load()
                # Both may have been rounded to bf16.
                if not ((product - 1).abs() <= 2**-6).all():
                    raise SourceError(f"{what} is not the reciprocal of its :scale, so the file is damaged.")
    return tensors


def _in_halves(name: str, tensor: LazyTensor, config: ModelConfig) -> LazyTensor:
    """Reorders the rows of q and k, so that RoPE rotates a head's halves and not its neighbours."""
    if not (".attn_q." in name or ".attn_k." in name) or not tensor.type.shape:
        return tensor
    rows = torch.arange(tensor.type.shape[0]).view(-1, config.head_dim // 2, 2).transpose(1, 2).flatten()
    return tensor.map(lambda values: values.index_select(0, rows))
