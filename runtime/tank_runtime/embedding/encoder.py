"""Runs the bundle of an encoder, such as BERT."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import checks
from ..bundle.dense import read_dense, through
from ..bundle.file_names import POOLING
from ..bundle.folder import read_manifest
from ..bundle.pooling import Pooling, read_pooling
from ..errors import BundleError, RequestError
from ..module import Module, load_module
from ..text.tokenization.loading import load_tokenizer
from .texts import Pairs, checked_texts, encode_text
from .vectors import check_embeds, finish_vectors, similarities

#: The most tokens in one call of the module. Threads take turns between calls.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 16384


def is_encoder(folder: str | os.PathLike[str]) -> bool:
    """Whether the bundle is one for `Encoder`."""
    manifest = read_manifest(folder)
    return manifest.module is not None and POOLING in manifest.files


class Encoder:
    """Any number of threads may call it. `threads` and `check` are those of `load_module`."""

    def __init__(
        self, bundle: str | os.PathLike[str], *, threads: int | None = None, check: bool = True
    ) -> None:
        if not is_encoder(bundle):
            raise BundleError(f"{bundle} does not hold an encoder. Use `load` or `load_module`.")
        module = load_module(bundle, threads=threads, check=check)
        self._module: Module | None = module
        self.manifest = manifest = module.manifest
        self.tokenizer, self.pooling = load_tokenizer(bundle), read_pooling(bundle)
        signature, self._dense = manifest.module, read_dense(bundle, manifest)
        assert signature and signature.inputs[0].table_rows and self.pooling.max_seq_len and manifest.compiled
        self.vocab_size, self.max_seq_len = signature.inputs[0].table_rows, self.pooling.max_seq_len
        self._arguments, self._width = signature.inputs, int(signature.outputs[0].shape[1])
        self.dimensions = len(self._dense[-1].weight) if self._dense else self._width
        self._batch_tokens = _GPU_BATCH_TOKENS if manifest.compiled.runs_on.is_gpu else _CPU_BATCH_TOKENS

    def embed(self, texts: str | Sequence[str], prompt_name: str | None = None) -> NDArray[np.float32]:
        """A row for each text, or one vector for one text. A text is cut at `max_seq_len` tokens."""
        if isinstance(texts, str):
            return self.embed([texts], prompt_name)[0]
        return self.embed_ids(
            [encode_text(self.tokenizer, self.pooling, text, prompt_name, self.max_seq_len) for text in texts]
        )

    def embed_ids(self, inputs: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """A row for each list of ids, which has its special tokens already."""
        check_embeds(self.pooling)
        return self.outputs(inputs)

    def rerank(self, query: str, documents: Sequence[str]) -> NDArray[np.float32]:
        """The model's raw score for each document. A model for embeddings gives the cosine."""
        documents = checked_texts(query, documents)
        if not self.pooling.reranks:
            vectors = self.embed([query, *documents])
            return similarities(vectors[:1], vectors[1:])
        pairs = Pairs(self.tokenizer, self.pooling, self.max_seq_len, is_encoder=True)
        encoded = [pairs.encode(query, document) for document in documents]
        return self.outputs([each.ids for each in encoded], [each.second for each in encoded])[:, 0]

    def outputs(self, inputs: Sequence[Sequence[int]], seconds: Sequence[int] = ()) -> NDArray[np.float32]:
        """An embedding or a score for each input. `seconds` has where the second text of each pair begins."""
        rows = [checks.token_ids(f"Input {i}", ids, self.vocab_size) for i, ids in enumerate(inputs)]
        for i, row in enumerate(rows):
            if len(row) > self.max_seq_len:
                raise RequestError(
                    f"Input {i} has {len(row)} tokens, and the model takes {self.max_seq_len}."
                )
        lengths = [len(row) for row in rows]
        pooled, starts = np.empty((len(rows), self._width), np.float32), np.array(seconds or lengths)
        is_padded = all(argument.name != "places" for argument in self._arguments)
        for batch in _batches(lengths, self._batch_tokens, is_padded):
            if (module := self._module) is None:
                raise RequestError("The model is closed. Load it again.")
            arrays = batch_arrays([rows[i] for i in batch], starts[batch], self.pooling, is_padded)
            for argument in self._arguments:
                if argument.name == "segments" and argument.table_rows == 1:
                    arrays["segments"][...] = 0
            pooled[batch] = module(*(arrays[argument.name] for argument in self._arguments))
        return finish_vectors(through(self._dense, pooled), self.pooling)

    def close(self) -> None:
        """Frees the weights, once a call in progress has ended."""
        self._module = None

    def __enter__(self) -> Encoder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def batch_arrays(
    rows: Sequence[NDArray[np.int64]], seconds: NDArray[np.int64], pooling: Pooling, is_padded: bool
) -> dict[str, NDArray[Any]]:
    """Returns all that a module may take. Its tokens are `[texts, longest]` if padded, and else flat."""
    lengths = np.array([[len(row)] for row in rows])
    columns = np.arange(lengths.max())
    mask = columns < lengths
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = np.concatenate(rows)
    positions = np.broadcast_to(columns, mask.shape)
    if pooling.padding_id is not None:
        counted = ids != pooling.padding_id
        positions = counted.cumsum(1) * counted + pooling.padding_id
    by_token = {"ids": ids, "segments": mask & (columns >= seconds[:, None]), "positions": positions}
    shares = {"mean": mask / lengths, "first": mask & (columns == 0), "last": columns == lengths - 1}
    return {name: (each if is_padded else each[mask]).astype(np.int32) for name, each in by_token.items()} | {
        "mask": mask,
        "places": (lengths.cumsum(0) - lengths + np.minimum(columns, lengths - 1)).astype(np.int32),
        "shares": shares[pooling.mode].astype(np.float32),
    }


def _batches(lengths: list[int], most_tokens: int, is_padded: bool) -> Iterator[list[int]]:
    """Inputs of like length go together. Without padding, only the pooling's work grows with the longest."""
    batch: list[int] = []
    tokens = 0
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        longest = lengths[batch[0] if batch else i]
        size = longest if is_padded else max(lengths[i], longest // 4)
        if batch and (tokens + size > most_tokens or (is_padded and 2 * lengths[i] < longest)):
            yield batch
            batch, tokens, size = [], 0, lengths[i]
        batch.append(i)
        tokens += size
    if batch:
        yield batch
