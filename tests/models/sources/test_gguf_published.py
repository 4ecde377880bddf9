"""Toys with published settings, through llama.cpp's own converter and through ours, against transformers."""

import json

import gguf
import numpy as np
import pytest
import torch

import tank_export
from sharktank_like.families import FAMILIES
from sharktank_like.layers import Attention, LatentAttention
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from support import llama_cpp_converter
from support.family_toys import WINDOW, reference_logits, seeded_tokens
from support.gguf_vocabularies import llama_logits
from support.picture_toys import PICTURE_TYPES
from support.published_toys import PUBLISHED, write_published, yarn
from support.references import distance
from tank_runtime.errors import SourceError

TOKENS = seeded_tokens(60)
#: The llama.cpp that the tests have cannot run an indexer.
INDEXED = [name for name, (_, settings) in PUBLISHED.items() if "index_topk" in settings]
#: The converter can fuse the gate and up of these models' experts.
FUSED_EXPERTS = ("Gemma 4 26B-A4B", "Qwen3.5-MoE")
#: Configs that the converter writes under one key, though they mean different magnitudes.
UNUSUAL_YARN = {
    "whole": {"attention_factor": 0.7},
    "multiplier": {"attn_factor": 0.7},
    "authors": {"attn_factor": 0.7, "extrapolation_factor": 1.0},
}


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    """Each toy's folder, and its logits in transformers."""
    made = {}
    for name in PUBLISHED:
        folder = tmp_path_factory.mktemp("published")
        made[name] = folder, reference_logits(write_published(folder, name), TOKENS)
    return made


@pytest.fixture(scope="module")
def converted(toys, tmp_path_factory):
    """The folder of the converter's files."""
    out, jobs = tmp_path_factory.mktemp("converted"), []
    for name, (folder, _) in toys.items():
        # With transformers 5's defaults, the converter takes every Nemotron for one with experts.
        jobs.append([folder, out / f"{name} plain.gguf", *["--raw-config"] * (name == "Nemotron Nano 2")])
        jobs.append([folder, out / f"{name} fused.gguf", "--raw-config", "--fuse-qkv"])
        if name in FUSED_EXPERTS:
            jobs[-1].append("--fuse-gate-up-exps")
    for name, settings in UNUSUAL_YARN.items():
        write_published(out / name, "Qwen3")
        config = json.loads((out / name / "config.json").read_text())
        (out / name / "config.json").write_text(
            json.dumps(config | {"rope_scaling": yarn(4.0, 64, **settings)})
        )
        jobs.append([out / name, out / f"{name}.gguf"])
    llama_cpp_converter.convert(jobs)
    return out


def logits(checkpoint):
    return eager.logits(Transformer(checkpoint), TOKENS)


def rope_numbers(checkpoint):
    tables = (layer.rope for layer in checkpoint.config.network.each((Attention, LatentAttention)))
    return [n for t in tables for n in (*t.frequencies, *t.long_frequencies, t.magnitude, t.switch_length)]


def test_every_family_has_a_published_toy():
    kinds = {model_type.removesuffix("_text") for model_type, _ in PUBLISHED.values()}
    # test_towers.py converts those that have a tower.
    assert kinds | PICTURE_TYPES >= {model_type.removesuffix("_text") for model_type in FAMILIES}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_checkpoint(toys, name):
    folder, expected = toys[name]
    torch.testing.assert_close(logits(open_source(folder)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", ["plain", "fused"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_converters_file(toys, converted, name, form):
    (folder, expected), checkpoint = toys[name], open_source(converted / f"{name} {form}.gguf")
    torch.testing.assert_close(logits(checkpoint), expected, atol=1e-4, rtol=0)
    # A short text says little of the slowest frequencies, and nothing of the length.
    original = open_source(folder)
    np.testing.assert_allclose(rope_numbers(checkpoint), rope_numbers(original), rtol=1e-5, atol=1e-20)
    assert checkpoint.config.max_seq_len == original.config.max_seq_len


def test_a_yarn_factor_that_could_mean_two_things_is_refused(converted):
    for name in ("whole", "multiplier"):
        with pytest.raises(SourceError, match=r"yarn_attn_factor is 0\.7, and the file does not say"):
            open_source(converted / f"{name}.gguf")
    magnitude = open_source(converted / "authors.gguf").config.rope.magnitude
    assert magnitude == pytest.approx(0.7 * (1 + 0.1 * np.log(4)))


@pytest.mark.parametrize("name", INDEXED)
def test_our_file_with_an_indexer_holds_what_the_converters_does(toys, converted, name, tmp_path):
    ours = gguf.GGUFReader(tank_export.convert(toys[name][0], tmp_path / "toy.gguf", gguf_type="f32"))
    theirs = gguf.GGUFReader(converted / f"{name} plain.gguf")
    keys = [key for key in theirs.fields if "indexer" in key or key == "general.architecture"]
    assert len(keys) > 3 and all(ours.fields[key].contents() == theirs.fields[key].contents() for key in keys)
    wanted = {tensor.name: tensor.data for tensor in theirs.tensors}
    assert all(np.array_equal(tensor.data, wanted[tensor.name]) for tensor in ours.tensors)
    torch.testing.assert_close(logits(open_source(tmp_path / "toy.gguf")), toys[name][1], atol=1e-4, rtol=0)


def test_kimi_k2s_yarn_is_in_our_file_as_in_the_converters(toys, converted, tmp_path, caplog):
    folder, expected = toys["Kimi K2"]
    file = tank_export.convert(folder, tmp_path / "toy.gguf", gguf_type="f32")
    assert "with --yarn-beta-fast 1. " in caplog.text
    for each in (file, converted / "Kimi K2 plain.gguf"):
        assert gguf.GGUFReader(each).fields["deepseek2.rope.scaling.yarn_beta_fast"].contents() == 1
    torch.testing.assert_close(logits(open_source(file)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [name for name in PUBLISHED if name not in INDEXED])
def test_our_file_in_llama_cpp(toys, name, tmp_path):
    folder, expected = toys[name]
    # llama.cpp has no window in a Phi-3, so our file gives it no more context than that.
    tokens = TOKENS[:WINDOW] if name == "Phi-3" else TOKENS
    file = tank_export.convert(folder, tmp_path / "toy.gguf", gguf_type="f32")
    theirs = llama_logits(file, tokens, **{"yarn_beta_fast": 1.0} if name == "Kimi K2" else {})
    # llama.cpp rounds its cache to f16, which sends a few tokens to other experts.
    assert np.median([distance(*pair) for pair in zip(theirs, expected, strict=False)]) < 0.002
