"""The last steps from pooled states to embeddings and scores."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ..bundle.pooling import Pooling
from ..errors import NumericError, RequestError


def finish_vectors(pooled: NDArray[np.float32], pooling: Pooling) -> NDArray[np.float32]:
    """Normalizes each row, if the model does."""
    if not np.isfinite(pooled).all():
        raise NumericError("An embedding or a score is not finite. Build the model with --dtype f32 or bf16.")
    return _of_length_one(pooled) if pooling.normalize else pooled


def similarities(queries: NDArray[np.float32], documents: NDArray[np.float32]) -> NDArray[np.float32]:
    """The cosine of each document with its query. One query serves for all."""
    return (_of_length_one(queries) * _of_length_one(documents)).sum(-1)


def check_embeds(pooling: Pooling) -> None:
    if pooling.reranks:
        raise RequestError("This model is a reranker, and gives no embeddings. Use `rerank` or /v1/rerank.")


def _of_length_one(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    # In float32 the squares of large values would overflow, and the vector would become zeros.
    lengths = np.linalg.norm(rows.astype(np.float64), axis=-1, keepdims=True)
    return (rows / np.maximum(lengths, 1e-12)).astype(np.float32)
