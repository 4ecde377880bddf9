"""Encoders and decoders that were saved for embeddings, against sentence-transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

import tank_export
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources import encoders
from sharktank_like.sources.opening import open_source
from sharktank_like.sources.source import Source
from support.embedding_toys import PROMPTS, TEXTS, write_bert, write_modules
from support.family_toys import family_config, seeded_tokens, write_seeded
from tank_export.building import build_cache
from tank_runtime import Encoder, TankError, load_tokenizer
from tank_runtime.bundle.pooling import Pooling, read_pooling
from tank_runtime.embedding import encode_text, is_encoder
from tank_runtime.errors import RequestError


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def bundle(bert, tmp_path_factory):
    return tank_export.build(bert, tmp_path_factory.mktemp("encoder"), target="cpu")


def test_minilm_through_the_build_cache(tmp_path, monkeypatch):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    monkeypatch.setenv("TANK_CACHE", str(tmp_path))
    with Encoder(build_cache.cached_bundle(name, target="cpu")) as encoder:
        assert (encoder.max_seq_len, encoder.dimensions) == (256, 384)
        np.testing.assert_allclose(encoder.embed(TEXTS), SentenceTransformer(name).encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize(("flag", "count"), [("mean_tokens", 3), ("cls_token", 2), ("lasttoken", 3)])
def test_each_pooling(bert, bundle, tmp_path, flag, count):
    folder = shutil.copytree(bert, tmp_path / "source")
    reference = SentenceTransformer(
        str(write_modules(folder, flag, ("Transformer", "Pooling", "Normalize")[:count]))
    )
    reference.save(str(tmp_path / "saved"))
    encoder = Encoder(bundle)
    for source in (folder, tmp_path / "saved"):
        encoder.pooling, encoder.tokenizer = read_pooling(source), load_tokenizer(source)
        assert encoder.pooling.max_seq_len == encoder.max_seq_len == 24
        reference = SentenceTransformer(str(source))
        for prompt in (None, "document"):
            wanted = reference.encode(TEXTS, prompt_name=prompt)
            np.testing.assert_allclose(encoder.embed(TEXTS, prompt), wanted, atol=2e-5)


def test_names_from_pretraining(bert, tmp_path):
    folder, settings = shutil.copytree(bert, tmp_path / "source"), encoders.read_settings(Source(bert))
    tensors = {"cls.predictions.bias": torch.zeros(320)}
    for name, tensor in load_file(bert / "model.safetensors").items():
        tensors["bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")] = (
            tensor
        )
    save_file(tensors, folder / "model.safetensors")
    torch.testing.assert_close(*(encoders.read(Source(each), settings, "f32")[0] for each in (folder, bert)))


def test_batches_and_threads_change_nothing(bundle):
    inputs = [seeded_tokens(1 + i % 24) for i in range(400)]
    encoder = Encoder(bundle)
    with ThreadPoolExecutor(3) as pool:
        alone = np.concatenate(list(pool.map(lambda ids: encoder.embed_ids([ids]), inputs[:24])))
    np.testing.assert_allclose(encoder.embed_ids(inputs), alone[np.arange(400) % 24], atol=1e-5)
    assert encoder.embed([]).shape == (0, 96) and encoder.embed("a").shape == (96,)


def test_bad_requests(bundle, toy_bundle):
    encoder = Encoder(bundle)
    for inputs, said in (([[1], []], "Input 1 is empty"), ([[320]], "0 to 319"), ([[1] * 25], "takes 24")):
        with pytest.raises(RequestError, match=said):
            encoder.embed_ids(inputs)
    with pytest.raises(RequestError, match="no prompt 'other'"):
        encoder.embed(["a"], "other")
    encoder.close()
    with pytest.raises(RequestError, match="closed"):
        encoder.embed(["a"])
    assert is_encoder(bundle) and not is_encoder(toy_bundle()) and read_pooling(toy_bundle()) == Pooling()


@pytest.mark.parametrize(
    ("modules", "config", "options", "said"),
    [
        ({"names": ("Transformer", "Pooling", "CNN")}, {}, {}, "CNN"),
        ({"flag": "max_tokens"}, {}, {}, "max_tokens"),
        ({"pooling_mode_cls_token": True}, {}, {}, "mean and cls"),
        ({"include_prompt": False}, {}, {}, "include_prompt"),
        ({}, {"position_embedding_type": "relative_key"}, {}, "position_embedding_type"),
        ({}, {"architectures": ["BertForTokenClassification"]}, {}, "BertForTokenClassification"),
        ({}, {"num_hidden_layers": 2}, {}, "lacks encoder.layer.1"),
        ({}, {}, {"page_size": 16}, "--page-size does not apply"),
        ({}, {}, {"quant": "fp8-static"}, "--quant fp8-static does not apply"),
        ({}, {}, {"max_seq_len": 41}, "40 positions"),
    ],
)
def test_refusals(bert, tmp_path, modules, config, options, said):
    folder = write_modules(shutil.copytree(bert, tmp_path / "source"), **modules)
    (folder / "config.json").write_text(json.dumps(json.loads((bert / "config.json").read_text()) | config))
    with pytest.raises(TankError, match=said):
        tank_export.build(folder, tmp_path / "bundle", **options)


@pytest.mark.parametrize(("tied", "named"), [(True, "Qwen3ForCausalLM"), (False, "Qwen3Model")])
def test_a_decoder_without_its_head(tmp_path, tied, named):
    folder, config = tmp_path / "source", family_config("qwen3", tie_word_embeddings=tied)
    model = write_seeded(folder, transformers.AutoModel.from_config(config))
    write_modules(folder, "lasttoken")
    settings = json.loads((folder / "config.json").read_text()) | {"architectures": [named]}
    (folder / "config.json").write_text(json.dumps(settings))
    checkpoint = open_source(tank_export.convert(folder, tmp_path / "model.irpa"))
    pooling = Pooling(**json.loads(checkpoint.assets["pooling.json"]))
    assert pooling == Pooling("last", True, PROMPTS, "query", 24, lowercase=True, headless=not tied)

    # The table stands in for the head, so logits are the hidden state times it.
    ids = encode_text(load_tokenizer(folder), pooling, TEXTS[3], cut=24)
    logits = eager.logits(Transformer(checkpoint), ids)[-1]
    hidden = torch.linalg.lstsq(model.embed_tokens.weight.data, logits[:, None]).solution[:, 0]
    wanted = SentenceTransformer(str(folder)).encode(TEXTS[3])
    np.testing.assert_allclose(hidden / hidden.norm(), wanted, atol=1e-5)


def test_gguf_keeps_the_pooling(toy, tmp_path):
    folder = write_modules(shutil.copytree(toy.folder, tmp_path / "source"))
    file = tank_export.convert(folder, tmp_path / "model.gguf")
    assert gguf.GGUFReader(file).fields["llama.pooling_type"].contents() == gguf.PoolingType.MEAN
    assets = open_source(tank_export.convert(file, tmp_path / "model.irpa")).assets
    assert json.loads(assets["pooling.json"])["mode"] == "mean" and "tokenizer.json" in assets
