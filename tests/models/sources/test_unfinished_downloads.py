"""Zeros that a download left are refused by name, and the zeros of a real model are not."""

import copy
import random
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from sharktank_like.containers import safetensors, unfinished
from sharktank_like.sources.opening import open_source
from support.family_toys import write_family
from support.gguf_toys import write_foreign
from support.toys import write_toy
from tank_runtime.errors import SourceError

SAID = r"unfinished download.* \S+\.weight "


def read_whole(source):
    for tensor in open_source(source).tensors.values():
        tensor.load()


def blank(path, start, size=None):
    data = bytearray(path.read_bytes())
    size = size or len(data) - start
    data[start : start + size] = bytes(size)
    path.write_bytes(data)


@pytest.fixture(params=["one file", "shards", "F16", "Q8_0"])
def download(request, toy, tmp_path):
    """A source, and one of its files of weights."""
    if request.param in ("one file", "shards"):
        write_toy(tmp_path, max_shard_size="300KB" if request.param == "shards" else "1GB")
        return tmp_path, sorted(tmp_path.glob("*.safetensors"))[-2:][0]
    write_foreign(
        tmp_path / "toy.gguf", copy.deepcopy(toy.model), lambda _: gguf.GGMLQuantizationType[request.param]
    )
    return tmp_path / "toy.gguf", tmp_path / "toy.gguf"


def test_a_zero_tail_is_refused_before_anything_is_written(download, tank, tmp_path):
    source, file = download
    blank(file, file.stat().st_size * 3 // 4)
    assert f"{file} is an unfinished download" in tank("build", source, "-o", tmp_path / "b", status=2)
    assert not (tmp_path / "b").exists()
    with pytest.raises(SourceError, match=SAID):
        read_whole(source)


def test_a_gap_in_the_middle_is_refused(download):
    source, file = download
    blank(file, file.stat().st_size // 2 // 4096 * 4096, 16384)
    with pytest.raises(SourceError, match=SAID):
        read_whole(source)


def test_a_tail_that_begins_exactly_at_a_tensor(toy, tmp_path):
    file = shutil.copytree(toy.folder, tmp_path / "toy") / "model.safetensors"
    name = "model.layers.1.self_attn.o_proj.weight"
    blank(file, next(extent.start for extent in safetensors._extents(file) if extent.name == name))
    with pytest.raises(SourceError, match=f"only zeros from {name} to its end"):
        open_source(file.parent)


@pytest.mark.parametrize("size", [200, 600, 4096])
def test_a_short_tail_that_takes_the_final_norm(toy, tmp_path, size):
    file = shutil.copytree(toy.folder, tmp_path / "toy") / "model.safetensors"
    blank(file, file.stat().st_size - size)
    with pytest.raises(SourceError, match=SAID):
        open_source(file.parent)


def test_gaps_at_random_places_in_a_matrix_of_a_real_width(tmp_path):
    generator, found = random.Random(0), 0
    weights = torch.randn(64, 4096, generator=torch.Generator().manual_seed(0)).bfloat16().view(torch.uint8)
    for _ in range(200):
        data, start = weights.flatten().clone().numpy(), generator.randrange(20_000, 300_000)
        data[start : start + generator.randrange(30_000, 200_000)] = 0
        try:
            unfinished.refuse_holes(tmp_path, "w", data.data, (64, 4096), 2)
        except SourceError:
            found += 1
    assert found == 200


def zero_matrices(tensors):
    for name in ("0.self_attn.o_proj", "1.mlp.down_proj", "1.mlp.gate_proj", "1.mlp.up_proj"):
        tensors[f"model.layers.{name}.weight"].zero_()


def a_zero_layer(tensors):
    for name in tensors:
        if ".layers.1." in name:
            tensors[name].zero_()


def the_last_matrix(tensors):
    tensors["model.layers.1.self_attn.v_proj.weight"].zero_()


def padding(tensors):
    for tensor in tensors.values():
        if tensor.ndim == 2:
            tensor[-12:], tensor[:, -20:] = 0, 0


def pruning(tensors):
    generator = torch.Generator().manual_seed(0)
    for i, tensor in enumerate(each for each in tensors.values() if each.ndim == 2):
        tensor *= torch.rand(tensor.shape, generator=generator) > (0, 0.05, 0.5, 0.9, 0.99)[i % 5]
        tensor.view(-1, 4, tensor.shape[1])[1::2] = 0


@pytest.mark.parametrize("change", [zero_matrices, a_zero_layer, the_last_matrix, padding, pruning])
def test_the_zeros_of_a_real_model_pass(toy, tmp_path, change):
    file = shutil.copytree(toy.folder, tmp_path / "toy") / "model.safetensors"
    change(tensors := {name: tensor.clone() for name, tensor in load_file(file).items()})
    save_file(tensors, file)
    loaded = open_source(file.parent).tensors["blk.1.attn_v.weight"].load()
    np.testing.assert_array_equal(loaded, tensors["model.layers.1.self_attn.v_proj.weight"])
    read_whole(file.parent)


def test_a_shard_may_end_with_one_zero_matrix(tmp_path):
    save_file({"a.weight": torch.ones(64, 64), "b.weight": torch.zeros(64, 64)}, tmp_path / "shard")
    assert not safetensors.read(tmp_path / "shard")["b.weight"].load().any()


def test_a_tensor_that_holds_all_experts_is_searched_once(tmp_path, monkeypatch):
    write_family(tmp_path, "granitemoe")
    searched = []
    monkeypatch.setattr(unfinished, "refuse_holes", lambda path, name, *_: searched.append(name))
    read_whole(tmp_path)
    assert sorted(searched) == sorted(load_file(tmp_path / "model.safetensors"))
