"""How references index a pool, so that stock IREE compiles them for any device and updates it in place.

A pool is viewed as one list of vectors, which is read by `F.embedding` and written by `put_vectors`. Integers
have 32 bits where they can: IREE cannot divide wider ones for Vulkan, nor reduce them for CUDA.
"""

from __future__ import annotations

import torch
from torch import Tensor


def indices(count: int, beside: Tensor) -> Tensor:
    """Counts from 0, on the device of `beside`."""
    return torch.arange(count, dtype=torch.int32, device=beside.device)


def put_vectors(vectors: Tensor, ids: Tensor, values: Tensor, pages: Tensor) -> Tensor:
    """Returns `vectors` after `vectors[ids] = values`. `pages` is the step's page list."""
    # IREE makes an invalid scatter when it learns the row count, as in `decode_bsN`. These slices take
    # everything, but it cannot tell.
    every = slice(ids.shape[0] * pages.shape[0])
    return vectors.index_put_((ids[every],), values[every])
