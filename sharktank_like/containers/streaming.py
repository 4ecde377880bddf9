"""What the containers' writers share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import torch
import xxhash
from torch import Tensor

from ..tensors import LazyTensor, TensorType

#: This holds the place of a checksum in an index whose size must be known first.
NO_CHECKSUM = "0" * 16


def write_tensors(
    file: BinaryIO,
    tensors: Mapping[str, LazyTensor],
    offsets: Mapping[str, int],
    advance: Callable[[int], object],
) -> dict[str, str]:
    """Loads and writes one tensor at a time, tells `advance` its size, and returns the checksums."""
    checksums = {}
    with ThreadPoolExecutor(1) as pool:
        for name, lazy in tensors.items():
            tensor = lazy.load()
            if TensorType.of(tensor) != lazy.type:
                raise TypeError(f"{name} was declared as {lazy.type}, but is {TensorType.of(tensor)}")
            data = bytes_of(tensor.contiguous())
            digest = pool.submit(checksum, data)
            file.seek(offsets[name])
            file.write(data)
            checksums[name] = digest.result()
            advance(len(data))
            del tensor, data
    return checksums


def checksum(data: memoryview) -> str:
    # Unlike the one-step function, `update` lets other threads run.
    digest = xxhash.xxh3_64()
    digest.update(data)
    return digest.hexdigest()


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().view(-1).view(torch.uint8).numpy().data
