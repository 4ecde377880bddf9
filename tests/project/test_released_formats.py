"""Files that a release wrote must open in every later one. Never write the samples again.

Each folder of samples/ is one format version. The repository holds no machine code, so the samples have no
VMFB. Each is compiled by today's code, and by that of its own release, taken from git's history.
The JSON files are from transformers with the dequantized weights, and from eager torch for the module.
"""

import io
import json
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import transformers
from filelock import FileLock

import tank_export
import tank_runtime
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources import parameter_file
from sharktank_like.sources.opening import open_source
from support import ROOT
from support.adapters import as_torchtune, write_adapter
from tank_export.building.merging import merge_lora
from tank_runtime.bundle import manifest
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.text.tokenization.loading import tokenizer_from_files

VERSIONS = sorted((ROOT / "tests/samples").glob("version-*"))
#: The commit of the last release that wrote each format version.
RELEASES = {"version-1": "869b4e5", "version-2": "4e97688"}
COMPILE = """
import pathlib, sys, tank_export, tank_runtime, sharktank_like
for package in (tank_export, tank_runtime, sharktank_like):
    assert pathlib.Path(package.__file__).is_relative_to(pathlib.Path.cwd()), package
for bundle in sys.argv[1:]:
    tank_export.compile(bundle, target="cpu")
"""
ALL = [
    (folder, compiler) for folder in VERSIONS for compiler in ("today", RELEASES.get(folder.name)) if compiler
]


def label(value):
    return getattr(value, "name", value)


def read_expected(samples, name="expected.json"):
    return json.loads((samples / name).read_text())


def extract(archive, folder):
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        opened.extractall(folder, filter="data")


def compile_with_release(commit, samples, folder):
    """One process compiles all bundles of a version, and leaves them as that release's users have them."""
    paths = ["sharktank_like", "export", "runtime"]
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, *paths], capture_output=True)
    if archive.returncode:
        pytest.skip("This copy lacks the history that holds the releases.")
    extract(archive.stdout, code := folder / "code")
    for packed in samples.glob("*.tar.xz"):
        extract(packed.read_bytes(), folder / "unfinished")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (code, code / "export", code / "runtime")))
    }
    bundles = (folder / "unfinished").iterdir()
    subprocess.run([sys.executable, "-c", COMPILE, *bundles], cwd=code, env=environment, check=True)
    (folder / "unfinished").rename(folder / "bundles")


@pytest.fixture
def compiled(tmp_path, tmp_path_factory):
    def compile_sample(samples, name, compiler):
        if compiler == "today":
            extract((samples / f"{name}.tar.xz").read_bytes(), tmp_path)
            return tank_export.compile(tmp_path / name)
        run = tmp_path_factory.getbasetemp()
        folder = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / compiler
        with FileLock(f"{folder}.lock"):
            if not (folder / "bundles").exists():
                compile_with_release(compiler, samples, folder)
        assert read_manifest(folder / "bundles" / name).format_version < manifest.FORMAT_VERSION
        return folder / "bundles" / name

    return compile_sample


def test_the_present_version_has_samples():
    assert VERSIONS[-1].name == f"version-{max(parameter_file.FORMAT_VERSION, manifest.FORMAT_VERSION)}"


@pytest.mark.parametrize("name", ["model.irpa", "model.safetensors"])
@pytest.mark.parametrize("samples", VERSIONS, ids=label)
def test_parameter_files(samples, name):
    checkpoint, expected = open_source(samples / name), read_expected(samples)
    assert tokenizer_from_files(checkpoint.assets).encode_chat(expected["chat"]) == expected["tokens"]
    assert checkpoint.sampling.as_options() == expected.get("sampling", {})
    logits = eager.logits(Transformer(checkpoint), expected["tokens"])
    np.testing.assert_allclose(logits[-1], expected["logits"][name], atol=1e-4)


def assert_decodes_as_it_prefills(model, tokens):
    prompts = [tokens, tokens[:3], tokens]
    for prompt, reply in zip(prompts, model.generate(prompts, 12, ignore_eos=True), strict=True):
        assert reply.token_ids == model.logits(prompt + reply.token_ids[:-1])[-12:].argmax(-1).tolist()


def assert_takes_adapters(bundle, tokens, folder):
    """In both formats, an adapter gives what it gives when it is merged into the bundle's weights."""
    config = open_source(bundle).config
    sizes = {
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.layers,
        "head_dim": config.head_dim,
    }
    sizes |= {"num_attention_heads": config.heads, "num_key_value_heads": config.kv_heads, "vocab_size": 320}
    alike = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, intermediate_size=8))
    peft = write_adapter(
        alike, folder / "peft", r=8, lora_alpha=16, target_modules=["q_proj", "k_proj", "v_proj"]
    )
    adapters = {"peft": peft.folder, "torchtune": as_torchtune(peft.folder, folder, config.head_dim)}
    merged = merge_lora(open_source(bundle), {"merge_lora": peft.folder, "quant": "none"})
    model, expected = tank_runtime.load(bundle, adapters=adapters), eager.logits(Transformer(merged), tokens)
    assert np.abs(model.logits(tokens) - expected.numpy()).max() > 1e-2
    for name in adapters:
        np.testing.assert_allclose(model.logits(tokens, name), expected, atol=1e-4)


@pytest.mark.parametrize(("samples", "compiler"), ALL, ids=label)
def test_a_language_model(compiled, samples, compiler, tmp_path):
    bundle, expected = compiled(samples, "bundle", compiler), read_expected(samples)
    model = tank_runtime.load(bundle)
    tokens, logits = model.tokenizer.encode_chat(expected["chat"]), expected["logits"]["bundle"]
    assert model.manifest.sampling.as_options() == expected.get("sampling", {})
    np.testing.assert_allclose(model.logits(tokens)[-1], logits, atol=1e-4)
    drawn = {model.generate([tokens], 1, temperature=9, top_k=2, seed=i)[0].token_ids[0] for i in range(20)}
    assert drawn == set(np.argsort(logits)[-2:])
    assert_decodes_as_it_prefills(model, tokens)
    assert_decodes_as_it_prefills(tank_runtime.load(bundle, speculate="ngram"), tokens)
    assert_takes_adapters(bundle, tokens, tmp_path)


@pytest.mark.parametrize("compiler", ["today", RELEASES["version-2"]])
@pytest.mark.parametrize(("name", "speculate"), [("windowed", None), ("latent", None), ("recurrent", "mtp")])
def test_each_kind_of_state_and_a_head(compiled, name, speculate, compiler):
    tokens, logits = read_expected(VERSIONS[1], "states.json")[name].values()
    model = tank_runtime.load(compiled(VERSIONS[1], name, compiler), speculate=speculate)
    np.testing.assert_allclose(model.logits(tokens)[-1], logits, atol=1e-4)
    assert_decodes_as_it_prefills(model, tokens)


@pytest.mark.parametrize(("samples", "compiler"), ALL, ids=label)
def test_a_module(compiled, samples, compiler):
    module = tank_runtime.load_module(compiled(samples, "module", compiler))
    x, y = (np.float32(read_expected(samples)["module"][name]) for name in "xy")
    np.testing.assert_allclose(module(x), y, atol=1e-4)
