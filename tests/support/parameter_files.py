"""Parameter files written or edited with IREE's own library."""

import json

import iree.runtime
import iree.runtime as rt
import numpy as np
import torch

from sharktank_like.sources.opening import open_source

SETTINGS = {
    "context_length": 256,
    "embedding_length": 96,
    "block_count": 2,
    "feed_forward_length": 160,
    "attention.head_count": 6,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.dimension_count": 16,
    "rope.freq_base": 10000.0,
}


def multiply(bundle, name, factor):
    """Edits an f32 tensor where it lies in the file."""
    index = rt.ParameterIndex()
    index.load(str(bundle / "params.irpa"))
    entry = dict(index.items())[name]
    values = np.memmap(bundle / "params.irpa", np.float32, "r+", entry.file_storage[1], entry.length // 4)
    values *= factor
    values.flush()


def tensors_of(source):
    return {name: tensor.load() for name, tensor in open_source(source).tensors.items()}


def write_sharktank(path, tensors, properties=None, layouts=None, prefix="__AMD_SHARK_", family="llama"):
    """By IREE's own writer."""
    index = iree.runtime.ParameterIndex()
    for name, tensor in tensors.items():
        about = {"type": "Tensor", "dtype": str(tensor.dtype).removeprefix("torch."), "shape": tensor.shape}
        raw = tensor.reshape(-1).view(torch.uint8).numpy()
        index.add_buffer(name, raw, metadata="PYTORCH:" + json.dumps(about))
    properties = {f"{family}.{key}": value for key, value in SETTINGS.items()} | (properties or {})
    layouts = {name: {"type_name": "PrimitiveTensor"} for name in tensors} | (layouts or {})
    index.add_buffer(prefix + "DATASET__", json.dumps(properties).encode())
    index.add_buffer(prefix + "INFERENCE_TENSORS__", json.dumps(layouts).encode())
    index.create_archive_file(str(path))
    return path
