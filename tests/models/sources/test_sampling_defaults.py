"""A model's recommended sampling settings reach the manifest through every container."""

import json
import shutil

import gguf
import pytest
import transformers

import tank_export
from sharktank_like.sources.opening import open_source
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.bundle.sampling import SamplingDefaults, from_generation_config, from_gguf_metadata
from tank_runtime.errors import SourceError

ASKED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.05}


@pytest.fixture
def source(toy, tmp_path):
    folder = shutil.copytree(toy.folder, tmp_path / "toy")
    transformers.GenerationConfig(do_sample=True, eos_token_id=2, **ASKED).save_pretrained(folder)
    return folder


def test_they_pass_through_every_container(source, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tank_export.portable.program.export_program", lambda program, path: path.write_text("")
    )
    for name in ("a.irpa", "b.safetensors", "c.gguf", "d.irpa"):
        source = tank_export.convert(source, tmp_path / name)
        assert open_source(source).sampling == SamplingDefaults(**ASKED)
    for name in ("first", "second"):
        source = tank_export.export(source, tmp_path / name, target="cpu", quant="int8")
        assert read_manifest(source).sampling.as_options() == ASKED


def test_gguf_keys_are_those_of_llama_cpps_converter(source, tmp_path):
    # That converter looks for the penalty under llama.cpp's own name.
    path = source / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"penalty_repeat": 1.05}))
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    gguf.Metadata.load(model_path=source).set_gguf_meta_model(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    def keys(file):
        fields = gguf.GGUFReader(file).fields
        return {key: (field.types, field.contents()) for key, field in fields.items() if ".sampling." in key}

    theirs = keys(tmp_path / "theirs.gguf")
    assert keys(tank_export.convert(source, tmp_path / "ours.gguf")) == theirs
    assert from_gguf_metadata({key: value for key, (_, value) in theirs.items()}, "").as_options() == ASKED


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"eos_token_id": 2, "max_new_tokens": 9, "temperature": None}, {}),
        ({"temperature": "0.6", "top_k": "64", "do_sample": "true"}, {"temperature": 0.6, "top_k": 64}),
        ({"temperature": 0.6, "top_p": 0.9, "do_sample": False}, {"temperature": 0, "top_p": 0.9}),
        ({"temperature": 1, "top_k": 40.0}, {"temperature": 1, "top_k": 40}),
        ({"top_k": -1, "presence_penalty": 1.5}, {"top_k": 0, "presence_penalty": 1.5}),
        ({"top_p": 0}, {"top_k": 1}),
    ],
)
def test_settings_as_they_are_published(settings, options):
    assert from_generation_config(settings, "").as_options() == options


@pytest.mark.parametrize("key", [*ASKED, "do_sample"])
@pytest.mark.parametrize(
    "value",
    [-3, "warm", [1], float("nan"), float("inf"), 10**400, "\ud800"],
    ids=lambda value: ascii(value)[:9],
)
def test_a_bad_value_is_named(key, value):
    with pytest.raises(SourceError, match=f"the file: {key} cannot be"):
        from_generation_config({key: value}, "the file")


def test_a_sampler_that_tank_lacks_is_named(caplog):
    from_generation_config({"typical_p": 0.9, "num_beams": 1, "suppress_tokens": []}, "the file")
    assert caplog.messages == ["the file asks for typical_p, which tank's sampler does not apply."]
