"""Small GGUF files that hold only a tokenizer, and llama.cpp's reading of a GGUF file."""

import contextlib
import ctypes

import gguf
import pytest


def write(path, fill):
    writer = gguf.GGUFWriter(path, "llama")
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextlib.contextmanager
def llama_encoder(path):
    """llama.cpp's `encode(text, add_special_tokens)` for a file."""
    llama = pytest.importorskip("llama_cpp")
    parameters = llama.llama_model_default_params()
    parameters.vocab_only = True
    model = llama.llama_model_load_from_file(bytes(path), parameters)
    assert model, "llama.cpp refuses the file"

    def encode(text, add_special_tokens=False):
        data = text.encode()
        ids = (ctypes.c_int32 * (3 * len(data) + 8))()
        vocabulary = llama.llama_model_get_vocab(model)
        return ids[
            : llama.llama_tokenize(vocabulary, data, len(data), ids, len(ids), add_special_tokens, True)
        ]

    try:
        yield encode
    finally:
        llama.llama_model_free(model)


def llama_logits(path, tokens, **options):
    llama = pytest.importorskip("llama_cpp")
    runner = llama.Llama(
        str(path), n_ctx=256, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False, **options
    )
    with contextlib.closing(runner):
        runner.eval(tokens)
        return runner.scores[: len(tokens)].copy()
