"""Damaged GGUF headers are refused before anything trusts their sizes."""

import os
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from sharktank_like.sources.gguf.reader import read_part
from support.gguf_vocabularies import write
from tank_runtime.errors import SourceError
from tank_runtime.files.gguf_header import read_metadata


def check_header(path):
    """As a build does: the runtime reads the tokenizer's keys, and `sharktank_like` the tensors."""
    read_metadata(path)
    read_part(path)


@pytest.fixture
def path(tmp_path):
    def fill(writer):
        writer.add_token_list(["a", "bc"])
        writer.add_token_scores([0.0, -1.0])
        writer.add_tensor("first", np.ones((2, 32), np.float16))
        writer.add_tensor("second", np.ones((16, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0)

    return write(tmp_path / "model.gguf", fill)


def test_every_truncation_is_refused(path):
    check_header(path)
    data = path.read_bytes()
    for size in reversed(range(len(data))):
        os.truncate(path, size)
        with pytest.raises(SourceError, match=r"model\.gguf is truncated"):
            check_header(path)


@pytest.mark.parametrize(
    "after, skip",
    [
        (b"GGUF", 4),
        (b"GGUF", 12),
        (b"GGUF", 20),
        (b".tokens", 8),
        (b".scores", 8),
        (b"first", 4),
        (b"first", 24),
    ],
    ids=["tensors", "keys", "name", "strings", "numbers", "dimension", "offset"],
)
def test_an_absurd_number_is_refused_in_little_memory(path, after, skip):
    data = bytearray(path.read_bytes())
    struct.pack_into("<Q", data, data.index(after) + len(after) + skip, 2**31)
    path.write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(SourceError, match="damaged"):
            check_header(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_a_damaged_header_is_refused_or_readable(path):
    data, generator, refused = path.read_bytes(), random.Random(0), 0
    header = data.index(b"second") + 40
    for _ in range(300):
        damaged = bytearray(data)
        for _ in range(generator.randint(1, 3)):
            damaged[generator.randrange(header)] = generator.choice(
                [0, 1, 8, 9, 255, generator.randrange(256)]
            )
        path.write_bytes(damaged)
        try:
            check_header(path)
        except SourceError:
            refused += 1
        else:
            gguf.GGUFReader(path)
    assert 0 < refused < 300
