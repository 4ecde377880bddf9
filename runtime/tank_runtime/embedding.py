"""Texts as vectors: runs the bundle of an encoder, such as BERT."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from . import checks
from .bundle.file_names import POOLING
from .bundle.folder import read_manifest
from .bundle.pooling import Pooling, read_pooling
from .errors import BundleError, NumericError, RequestError
from .module import Module, load_module
from .text.tokenization.loading import load_tokenizer
from .text.tokenization.spelling import check_text
from .text.tokenization.tokenizer import Tokenizer

#: The most tokens in one call of the module, padding included. Threads take turns between calls.
_BATCH_TOKENS = 2048


def is_encoder(folder: str | os.PathLike[str]) -> bool:
    """Whether the bundle is one for `Encoder`."""
    manifest = read_manifest(folder)
    return manifest.module is not None and POOLING in manifest.files


def encode_text(
    tokenizer: Tokenizer, pooling: Pooling, text: str, prompt_name: str | None = None, cut: int | None = None
) -> list[int]:
    """The ids to embed, after a prompt. If they are `cut` to a length, the special tokens stay."""
    check_text(text)
    name = pooling.default_prompt_name if prompt_name is None else prompt_name
    if name not in (None, *pooling.prompts):
        raise RequestError(
            f"The model has no prompt {name!r}. It has {', '.join(pooling.prompts) or 'none'}."
        )
    text, backend = (pooling.prompts[name] if name else "") + text, tokenizer.backend
    (encoding,) = backend.encode_batch_fast(
        [text.lower() if pooling.lowercase else text], add_special_tokens=False
    )
    if cut is not None:
        room = max(cut - backend.num_special_tokens_to_add(False), 0)
        encoding.truncate(room, direction=pooling.truncation_side)
    return list(backend.post_process(encoding).ids)


def finish_vectors(pooled: NDArray[np.float32], pooling: Pooling) -> NDArray[np.float32]:
    """Normalizes each row, if the model does."""
    if not np.isfinite(pooled).all():
        raise NumericError("An embedding is not finite. Build the model with --dtype f32 or bf16.")
    if not pooling.normalize:
        return pooled
    # In float32 the squares of large values would overflow, and the vector would become zeros.
    lengths = np.linalg.norm(pooled.astype(np.float64), axis=-1, keepdims=True)
    return (pooled / np.maximum(lengths, 1e-12)).astype(np.float32)


class Encoder:
    """Any number of threads may call it. `threads` and `check` are those of `load_module`."""

    def __init__(
        self, bundle: str | os.PathLike[str], *, threads: int | None = None, check: bool = True
    ) -> None:
        if not is_encoder(bundle):
            raise BundleError(f"{bundle} does not hold an encoder. Use `load` or `load_module`.")
        module = load_module(bundle, threads=threads, check=check)
        self._module: Module | None = module
        self.manifest = module.manifest
        self.tokenizer, self.pooling = load_tokenizer(bundle), read_pooling(bundle)
        signature = module.manifest.module
        assert signature and signature.inputs[0].table_rows and self.pooling.max_seq_len
        self.vocab_size, self.max_seq_len = signature.inputs[0].table_rows, self.pooling.max_seq_len
        self.dimensions = int(signature.outputs[0].shape[1])

    def embed(self, texts: str | Sequence[str], prompt_name: str | None = None) -> NDArray[np.float32]:
        """A row for each text, or one vector for one text. A text is cut at `max_seq_len` tokens."""
        if isinstance(texts, str):
            return self.embed([texts], prompt_name)[0]
        return self.embed_ids(
            [encode_text(self.tokenizer, self.pooling, text, prompt_name, self.max_seq_len) for text in texts]
        )

    def embed_ids(self, inputs: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """A row for each list of ids, which has its special tokens already."""
        rows = [checks.token_ids(f"Input {i}", ids, self.vocab_size) for i, ids in enumerate(inputs)]
        for i, row in enumerate(rows):
            if len(row) > self.max_seq_len:
                raise RequestError(
                    f"Input {i} has {len(row)} tokens, and the model takes {self.max_seq_len}."
                )
        pooled = np.empty((len(rows), self.dimensions), np.float32)
        for batch in _batches([len(row) for row in rows]):
            pooled[batch] = self._run([rows[i] for i in batch])
        return finish_vectors(pooled, self.pooling)

    def close(self) -> None:
        """Frees the weights, once a call in progress has ended."""
        self._module = None

    def __enter__(self) -> Encoder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, rows: list[NDArray[np.int64]]) -> NDArray[np.float32]:
        if (module := self._module) is None:
            raise RequestError("The model is closed. Load it again.")
        lengths = np.array([[len(row)] for row in rows])
        places = np.arange(lengths.max())
        mask = places < lengths
        ids = np.zeros(mask.shape, np.int32)
        ids[mask] = np.concatenate(rows)
        shares = {"mean": mask / lengths, "first": mask & (places == 0), "last": places == lengths - 1}
        return module(ids, mask, shares[self.pooling.mode].astype(np.float32))


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    """Inputs of like length go together, so that little is padding."""
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    start = 0
    while start < len(order):
        longest = lengths[order[start]]
        batch = [
            i for i in order[start : start + max(1, _BATCH_TOKENS // longest)] if 2 * lengths[i] >= longest
        ]
        start += len(batch)
        yield batch
