"""Writes a checkpoint as a GGUF file that llama.cpp runs, one tensor at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGUFValueType as ValueType
from torch import Tensor

from tank_runtime.bundle.file_names import DENSE, POOLING
from tank_runtime.bundle.pooling import Pooling
from tank_runtime.bundle.sampling import GGUF_KEYS
from tank_runtime.errors import OptionError

from .. import quantize
from ..families import FAMILIES, GgufStyle
from ..families.tensor_names import Tensors
from ..fields import Fields
from ..layers import Attention
from ..layers.rope import RopeConfig, yarn_magnitude
from ..model.checkpoint import Checkpoint
from ..model.config import ModelConfig
from ..progress import progress
from ..quantize.calibrate import Calibration
from ..sources.gguf import layout
from ..tensor_names import WEIGHT
from ..tensors import LazyTensor, TensorType
from .gguf_matrices import GgufTensors
from .gguf_mixes import ggml_type
from .origins import Origins

_LOG = logging.getLogger(__name__)
#: A file of mixed types is labelled by its commonest type. These have another name as a label.
_FILE_TYPES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m", "mxfp4": "mxfp4_moe"}
_PATTERN = "attention.sliding_window_pattern"
_VALUE_TYPES = {bool: ValueType.BOOL, int: ValueType.UINT32, float: ValueType.FLOAT32, str: ValueType.STRING}


class GgufOutput:
    """Plans a GGUF file. What llama.cpp could not run is refused at once."""

    def __init__(self, checkpoint: Checkpoint, add_tokenizer: Callable[[gguf.GGUFWriter], None]) -> None:
        config, family = checkpoint.config, FAMILIES.get(checkpoint.config.architecture)
        if family is None or family.gguf is None:
            raise OptionError(
                f"The architecture {config.architecture!r} has no GGUF form. Write an .irpa file."
            )
        if DENSE in checkpoint.assets:
            raise OptionError("The layers after this model's pooling have no GGUF form. Write an .irpa file.")
        self._style = style = family.gguf.of(config)
        self._add_tokenizer, self._eos_ids = add_tokenizer, list(config.eos_token_ids)
        self._sampling = checkpoint.sampling.as_options()
        self._max_seq_len, self._pooling_json = config.max_seq_len, checkpoint.assets.get(POOLING)
        if feature := self._style.lacks(config):
            raise _cannot_run(self._style, feature)
        rope_settings, rope_tensors = _rope(config.rope, self._style)
        self._settings = (
            _shape(config) | rope_settings | _window(config, self._style) | _own(config, self._style)
        )
        checkpoint = quantize.drop_kv_scales(checkpoint)
        given = rope_tensors | quantize.dequantize(checkpoint, "f32").tensors
        more, values = _arranged(config, style, given)
        self._settings |= more | _pooling(checkpoint)
        origins = Origins(lambda tensors: _arranged(config, style, tensors)[1], given, config.matrices())
        self.tensors = GgufTensors(checkpoint, values, origins)
        self._shapes = {name: t.type.shape for name, t in self.tensors.values.items()}
        layout.respell(own_shapes := layout.own_shapes(config), style.names)
        self._shapes |= own_shapes

    def nbytes(self, types: Mapping[str, str]) -> int:
        """`types` gives the type of each of `tensors.matrices`."""
        return sum(self.tensors.size(name, types.get(name, "f32")) for name in self._shapes)

    def overhead(self, scratch: Path) -> int:
        """Returns the most bytes that the file needs beside its matrices. It writes a header to find out."""
        with self._header(scratch, {}, "f32"):
            vectors = sum(
                self.tensors.size(name, "f32") for name in self._shapes.keys() - self.tensors.matrices
            )
        return scratch.stat().st_size + vectors + gguf.GGUF_DEFAULT_ALIGNMENT * (1 + len(self._shapes))

    def write(
        self, path: Path, types: Mapping[str, str], mix: str | None, calibration: Calibration | None = None
    ) -> None:
        """Without a `calibration`, the model is probed for its large inputs if a matrix is to be rounded."""
        calibration = calibration or Calibration.probing(self.tensors.checkpoint)
        shares: Counter[str] = Counter()
        for name, kind in types.items():
            shares[kind] += math.prod(self._shapes[name])
        label = mix or shares.most_common(1)[0][0]
        with (
            self._header(path, types, label) as writer,
            progress("Writing weights", self.nbytes(types), "B") as bar,
        ):
            for name in self._shapes:
                encoded = self.tensors.encode(name, types.get(name, "f32"), calibration)
                writer.write_tensor_data(encoded)
                bar.update(encoded.nbytes)

    @contextlib.contextmanager
    def _header(self, path: Path, types: Mapping[str, str], label: str) -> Iterator[gguf.GGUFWriter]:
        architecture, label = self._style.architecture, _FILE_TYPES.get(label, label).upper()
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_file_type(gguf.LlamaFileType[f"{'ALL' if label == 'F32' else 'MOSTLY'}_{label}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_array(layout.EOS_IDS, self._eos_ids)
        for name, value in self._sampling.items():
            (writer.add_int32 if name == "top_k" else writer.add_float32)(GGUF_KEYS[name], value)
        if self._settings["context_length"] != self._max_seq_len:
            writer.add_uint32(layout.CONTEXT_LENGTH, self._max_seq_len)
        if self._pooling_json:
            writer.add_string(layout.POOLING_JSON, self._pooling_json.decode())
        self._add_tokenizer(writer)
        settings = {f"{architecture}.{key}": value for key, value in self._settings.items()}
        for key, value in settings.items():
            if isinstance(value, list):
                writer.add_array(key, value)
            else:
                writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
        for name, shape in self._shapes.items():
            kind = types.get(name, "f32")
            writer.add_tensor_info(
                name, shape, np.dtype("f4"), self.tensors.size(name, kind), ggml_type(kind)
            )
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            yield writer
        finally:
            writer.close()


def _shape(config: ModelConfig) -> dict[str, Any]:
    return {
        "vocab_size": config.vocab_size,
        "context_length": config.max_seq_len,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.layers,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.norm_eps),
    }


def _pooling(checkpoint: Checkpoint) -> dict[str, Any]:
    if POOLING not in checkpoint.assets:
        return {}
    pooling = Fields.from_json(checkpoint.assets[POOLING], POOLING).build(Pooling)
    return {"pooling_type": next(number for number, mode in layout.POOLINGS.items() if mode == pooling.mode)}


def _own(config: ModelConfig, style: GgufStyle) -> dict[str, Any]:
    """Returns the family's own keys. Refuses a setting that has no key, unless llama.cpp assumes it."""
    kept = {field.name for field in dataclasses.fields(ModelConfig)} | {
        *style.settings.values(),
        *style.handled,
    }
    others = {f.name: f.default for f in dataclasses.fields(config) if f.name not in kept | {"window_rope"}}
    assumed = style.complete(dataclasses.replace(config, **others))  # type: ignore[arg-type]
    for name in others:
        if getattr(config, name) != getattr(assumed, name):
            raise _cannot_run(style, f"{name} = {getattr(config, name)}")
    settings = {
        key: type(getattr(type(config), name))(getattr(config, name)) for key, name in style.settings.items()
    }
    settings[style.inner_key] = config.intermediate_size
    return settings | {
        key: config.intermediate_size for key in ["expert_feed_forward_length"] if settings.get(key) == 0
    }


def _rope(rope: RopeConfig, style: GgufStyle) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    if rope.scaling not in style.scalings:
        raise _cannot_run(style, f"{rope.scaling} RoPE scaling")
    settings: dict[str, Any] = {"rope.dimension_count": rope.dim, "rope.freq_base": float(rope.theta)}
    plain, magnitude = RopeConfig(rope.theta, rope.dim), rope.magnitude
    betas = {key: getattr(rope, key) for key in ("beta_fast", "beta_slow")}
    betas = {key: float(value) for key, value in betas.items() if value != getattr(plain, key)}
    # llama.cpp takes other betas only from its command line, so a table of divisors is the first choice.
    usual = not (betas and "divisors" in style.scalings) and (rope.truncate or not style.yarn_truncate)
    divisors: dict[str, Any] = {}
    if rope.scaling == "linear" or (rope.scaling == "yarn" and usual):
        settings |= {"rope.scaling.type": rope.scaling, "rope.scaling.factor": float(rope.factor)}
        if rope.scaling == "yarn":
            settings["rope.scaling.original_context_length"] = rope.original_max_len
            settings |= {} if style.yarn_truncate else {"rope.scaling.yarn_truncate": rope.truncate}
            settings |= {f"rope.scaling.yarn_{key}": value for key, value in betas.items()}
            magnitude /= yarn_magnitude(rope.factor)
            if betas:
                flags = " ".join(f"--yarn-{key.replace('_', '-')} {value:g}" for key, value in betas.items())
                _LOG.warning("Run this file in llama.cpp with %s. It does not read that from a file.", flags)
    elif rope.scaling == "longrope":
        settings["rope.scaling.original_context_length"] = rope.original_max_len
        if "divisors" in style.scalings:  # The type tells llama.cpp which of the two to look for.
            settings["rope.scaling.type"] = "longrope"
        divisors = {layout.ROPE_SHORT: rope.divisors, layout.ROPE_LONG: rope.long_divisors}
    elif rope.scaling != "default":
        if "divisors" not in style.scalings:
            raise _cannot_run(style, "yarn's truncate")
        pairs = zip(plain.table().frequencies, rope.table().frequencies, strict=True)
        divisors = {layout.ROPE_FREQS: [before / after for before, after in pairs]}
    if magnitude != 1 or rope.scaling == "longrope":
        settings["rope.scaling.attn_factor"] = float(magnitude)
    kind = TensorType((rope.dim // 2,), "f32")
    return settings, {n: LazyTensor(kind, functools.partial(torch.tensor, d)) for n, d in divisors.items()}


def _window(config: ModelConfig, style: GgufStyle) -> dict[str, Any]:
    if not config.windowed_layers:
        if not style.window_rope:
            raise _cannot_run(style, "no sliding window")
        # llama.cpp takes a Phi-3 file without the key for an outdated one.
        return {"attention.sliding_window": 0} if style.fused else {}
    settings: dict[str, Any] = {"attention.sliding_window": config.window}
    marked = [layer in config.windowed_layers for layer in range(config.layers)]
    if _PATTERN in style.by_layer:
        return settings | {_PATTERN: marked}
    if not style.window_period:
        # llama.cpp ignores the window in this family, so it is right only for as long as the window is.
        settings["context_length"] = min(config.window, config.max_seq_len)
        return settings if all(marked) else settings | {_PATTERN: marked}
    period, rope = [*marked, False].index(False) + 1, config.rope_of(config.windowed_layers[0])
    if marked != [(layer + 1) % period != 0 for layer in range(config.layers)]:
        raise _cannot_run(style, "layer_types that follow no period")
    if not style.window_rope:
        return settings | {_PATTERN: period}
    if rope != RopeConfig(rope.theta, rope.dim):
        raise _cannot_run(style, "RoPE scaling in the layers that have a window")
    if style.window_theta is None and rope.theta != config.rope.theta:
        raise _cannot_run(style, "another RoPE theta in the layers that have a window")
    return settings | {_PATTERN: period, "rope.freq_base_swa": float(rope.theta)}


def _arranged(config: ModelConfig, style: GgufStyle, given: Tensors) -> tuple[dict[str, Any], Tensors]:
    """Returns the family's further keys, and the tensors as the file must name and hold them."""
    if config.activation != style.activation:
        raise _cannot_run(style, f"activation {config.activation}")
    if ignored := set(config.biases) - set(style.biases):
        raise _cannot_run(style, f"a bias on {min(ignored)}")
    # Where llama.cpp assumes another attention scale, the norm of q makes up for it.
    ours, theirs = (
        next((each.scale for each in c.network.each(Attention)), 1.0)
        for c in (config, style.complete(config))
    )

    tensors = dict(given)
    for name, tensor in tensors.items():
        if style.interleaved and layout.is_rotated(name):
            tensors[name] = tensor.map(lambda rows: layout.interleave(rows, config))
        elif name.endswith("attn_q_norm.weight") and ours != theirs:
            tensors[name] = tensor.map(lambda weight: weight.float() * (ours / theirs), "f32")
    for layer in range(config.layers if style.fused else 0):
        for fused, members in layout.FUSED.items():
            parts = [tensors.pop(f"blk.{layer}.{member}{WEIGHT}") for member in members]
            kind = TensorType((sum(part.type.shape[0] for part in parts), config.hidden_size), "f32")
            tensors[f"blk.{layer}.{fused}{WEIGHT}"] = LazyTensor(kind, functools.partial(_joined, parts))
    settings, tensors = style.write(config, tensors)
    layout.respell(tensors, style.names)
    return settings, tensors


def _joined(parts: list[LazyTensor]) -> Tensor:
    return torch.cat([part.load().float() for part in parts])


def _cannot_run(style: GgufStyle, feature: str) -> OptionError:
    return OptionError(
        f"llama.cpp cannot run {style.architecture} with {feature}. Write an .irpa or .safetensors file."
    )
