"""IRPA files against IREE's own reader and writer, and under damage."""

import json
import random
import struct

import iree.runtime
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tank_export
from sharktank_like.containers import irpa
from sharktank_like.sources import parameter_file
from sharktank_like.sources.opening import open_source
from support.toys import write_toy
from tank_export import plugin
from tank_runtime.errors import OptionError, SourceError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    write_toy(folder, dtype=torch.bfloat16)
    return folder


@pytest.fixture(scope="module")
def file(folder):
    return tank_export.convert(folder, folder / "toy.irpa", quant="fp8-static", target="cpu")


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def test_iree_reads_what_we_write(folder, file):
    index = iree.runtime.ParameterIndex()
    index.load(str(file))
    entries, tensors = dict(index.items()), open_source(file).tensors
    for name, tensor in tensors.items():
        assert bytes(entries[name].file_view) == raw(tensor.load())
        assert entries[name].file_storage[1] % 64 == 0
    head = entries["output.weight"]
    assert bytes(head.file_view) == raw(load_file(folder / "model.safetensors")["lm_head.weight"])
    metadata = json.loads(head.metadata.removeprefix(b"PYTORCH:"))
    assert (metadata["type"], metadata["dtype"], metadata["shape"]) == ("Tensor", "bfloat16", [320, 96])


def test_we_read_what_iree_writes(tmp_path):
    values, index = np.arange(6, dtype=np.float32), iree.runtime.ParameterIndex()
    index.add_buffer("a", values, metadata='PYTORCH:{"type": "Tensor", "dtype": "float32", "shape": [2, 3]}')
    index.add_buffer("b", b"some bytes")
    index.create_archive_file(str(tmp_path / "theirs.irpa"))
    tensors = irpa.read(tmp_path / "theirs.irpa")
    assert tensors["a"].load().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert raw(tensors["b"].load()) == b"some bytes"
    with pytest.raises(SourceError, match="does not describe its model"):
        open_source(tmp_path / "theirs.irpa")


def test_a_file_is_a_whole_source_and_converts_to_itself(folder, file, tmp_path):
    source, converted = open_source(folder), open_source(file)
    assert (converted.config, converted.assets, converted.dtype) == (source.config, source.assets, "bf16")
    assert tank_export.convert(file, tmp_path / "again.irpa").read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    "options",
    [{}, {"quant": "fp6", "head_quant": "fp8"}, {"quant": "fp8-static", "fp8_format": "fnuz"}],
    ids=str,
)
def test_irpa_to_safetensors_and_back_changes_no_bit(folder, tmp_path, options):
    first = tank_export.convert(folder, tmp_path / "a.irpa", **options)
    second = tank_export.convert(first, tmp_path / "b.safetensors")
    assert tank_export.convert(second, tmp_path / "c.irpa").read_bytes() == first.read_bytes()
    assert (
        tank_export.convert(folder, tmp_path / "d.safetensors", **options).read_bytes() == second.read_bytes()
    )
    loaded = {name: (tensor.shape, tensor.dtype, raw(tensor)) for name, tensor in load_file(second).items()}
    assert loaded == {name: ((t := e.load()).shape, t.dtype, raw(t)) for name, e in irpa.read(first).items()}


def test_a_damaged_or_foreign_safetensors_file_is_refused(folder, file, tmp_path):
    data = bytearray(tank_export.convert(file, tmp_path / "in.safetensors").read_bytes())
    data[data.index(raw(open_source(file).tensors["output.weight"].load()))] ^= 1
    for damaged, named in ((data, r"output\.weight does not match its checksum"), (data[:-1], "truncated")):
        (tmp_path / "in.safetensors").write_bytes(damaged)
        with pytest.raises(SourceError, match=named):
            tank_export.convert(tmp_path / "in.safetensors", tmp_path / "out.safetensors")
        assert [path.name for path in tmp_path.iterdir()] == ["in.safetensors"]
    with pytest.raises(SourceError, match="give the checkpoint's folder"):
        open_source(folder / "model.safetensors")


def test_a_newer_version_is_refused(folder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(parameter_file, "FORMAT_VERSION", 99)
        tank_export.convert(folder, tmp_path / "new.irpa")
    with pytest.raises(SourceError, match=r"format version 99.*Upgrade"):
        open_source(tmp_path / "new.irpa")


def test_an_altered_weight_is_named(file, tmp_path):
    data = bytearray(file.read_bytes())
    data[data.index(raw(open_source(file).tensors["output.weight"].load()))] ^= 1
    (tmp_path / "altered.irpa").write_bytes(data)
    with pytest.raises(SourceError, match=r"output\.weight does not match its checksum"):
        tank_export.convert(tmp_path / "altered.irpa", tmp_path / "out.irpa")
    assert [path.name for path in tmp_path.iterdir()] == ["altered.irpa"]


def test_damage_is_refused_or_changes_nothing(file, tmp_path):
    def contents(path):
        checkpoint = open_source(path)
        tensors = {name: (t.type, raw(t.load())) for name, t in checkpoint.tensors.items()}
        return checkpoint.config, checkpoint.assets, tensors

    whole, expected, rng, refused = file.read_bytes(), contents(file), random.Random(0), 0
    index_size = whole.index(b'{"format_version"')
    for trial in range(400):
        data, at = bytearray(whole), rng.randrange(96 if trial % 3 == 0 else index_size)
        if trial % 10 == 0:
            del data[rng.randrange(len(data)) :]
        elif trial % 2:
            data[at] = rng.randrange(256)
        else:
            data[at : at + 8] = struct.pack("<Q", rng.choice([0, 2**31, 2**40, 2**63, 2**64 - 1]))
        (tmp_path / "fuzzed.irpa").write_bytes(data)
        try:
            assert contents(tmp_path / "fuzzed.irpa") == expected
        except SourceError:
            refused += 1
    assert refused > 150


def test_a_description_is_json_with_formats_and_scales(file):
    tensors = {t["name"]: t for t in json.loads(json.dumps(plugin.describe_file(file)))["tensors"]}
    query = tensors["blk.0.attn_q.weight:qs"]
    assert (query["shape"], query["bytes"], query["dtype"]) == ([96, 96], 96 * 96, "fp8_fn")
    assert "static" in query["format"]
    assert query["scales"]["max"] == open_source(file).tensors["blk.0.attn_q.weight:d"].load().item()


def test_what_cannot_be_converted(folder, tmp_path):
    with pytest.raises(SourceError, match="no weights"):
        tank_export.convert("llama-3.1-8b", tmp_path / "preset.irpa")
    with pytest.raises(OptionError, match=r"must end in \.irpa"):
        tank_export.convert(folder, tmp_path / "toy.bin")
    assert not list(tmp_path.iterdir())
