"""Files that a release wrote must open in every later one. Never write the samples again.

Each folder of samples/ is one format version. Its bundles have no VMFB, as the repository holds no machine
code; test_released_interface.py holds what the runtime calls in one. The JSON files are from transformers
with the dequantized weights, and from eager torch for the module.
"""

import json
import tarfile

import numpy as np
import pytest

import tank_export
import tank_runtime
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources import parameter_file
from sharktank_like.sources.opening import open_source
from support import ROOT
from tank_runtime.bundle import manifest
from tank_runtime.text.tokenization.loading import tokenizer_from_files

VERSIONS = sorted((ROOT / "tests/samples").glob("version-*"))


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def samples(request):
    return request.param


@pytest.fixture
def expected(samples):
    return json.loads((samples / "expected.json").read_text())


def compiled(samples, name, folder):
    with tarfile.open(samples / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return tank_export.compile(folder / name)


def test_the_present_version_has_samples():
    assert VERSIONS[-1].name == f"version-{max(parameter_file.FORMAT_VERSION, manifest.FORMAT_VERSION)}"


@pytest.mark.parametrize("name", ["model.irpa", "model.safetensors"])
def test_parameter_files(samples, expected, name):
    checkpoint = open_source(samples / name)
    assert tokenizer_from_files(checkpoint.assets).encode_chat(expected["chat"]) == expected["tokens"]
    logits = eager.logits(Transformer(checkpoint), expected["tokens"])
    np.testing.assert_allclose(logits[-1], expected["logits"][name], atol=1e-4)


def test_a_language_model(samples, expected, tmp_path):
    model = tank_runtime.load(compiled(samples, "bundle", tmp_path))
    tokens, logits = model.tokenizer.encode_chat(expected["chat"]), expected["logits"]["bundle"]
    np.testing.assert_allclose(model.logits(tokens)[-1], logits, atol=1e-4)
    assert model.generate([tokens], 1)[0].token_ids == [np.argmax(logits)]


@pytest.mark.parametrize(("name", "speculate"), [("windowed", None), ("latent", None), ("recurrent", "mtp")])
def test_each_kind_of_state_and_a_head(name, speculate, tmp_path):
    tokens, logits = json.loads((VERSIONS[1] / "states.json").read_text())[name].values()
    model = tank_runtime.load(compiled(VERSIONS[1], name, tmp_path), speculate=speculate)
    np.testing.assert_allclose(model.logits(tokens)[-1], logits, atol=1e-4)
    reply = model.generate([tokens], 12, ignore_eos=True)[0].token_ids
    assert reply == model.logits(tokens + reply[:-1])[-12:].argmax(-1).tolist()


def test_a_module(samples, expected, tmp_path):
    module = tank_runtime.load_module(compiled(samples, "module", tmp_path))
    x, y = (np.float32(expected["module"][name]) for name in "xy")
    np.testing.assert_allclose(module(x), y, atol=1e-4)
