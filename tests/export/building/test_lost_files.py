"""No command replaces one of its inputs, or a file of another model, by whatever path."""

import json
import os
import shutil
from pathlib import Path

import pytest

import tank_export
from sharktank_like.sources.opening import open_source
from support.family_toys import write_family
from support.gguf_toys import write_foreign
from support.head_toys import add_mtp, write_eagle
from support.toys import write_toy
from tank_runtime.bundle.folder import check_files, read_manifest
from tank_runtime.bundle.outputs import check_output
from tank_runtime.errors import OptionError


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setattr(
        "tank_export.portable.program.export_program", lambda _, path: path.write_text("program")
    )


@pytest.fixture(scope="module")
def models(toy, toy_bundle, tmp_path_factory):
    """A folder with every kind of model file, and with links to them."""
    root = tmp_path_factory.mktemp("models")
    for name in ("ckpt", "other", "unindexed"):
        shutil.copytree(toy.folder, root / name)
    (root / "unindexed/model.safetensors").rename(root / "unindexed/weights.safetensors")
    write_toy(root / "sharded", max_shard_size="500KB")
    write_eagle(root / "eagle")
    shutil.copytree(toy_bundle(), root / "bundle")
    for name in ("ours.irpa", "ours.gguf"):
        tank_export.convert(toy.folder, root / name)
    write_foreign(root / "theirs.gguf", toy.model)
    shutil.copy(root / "ours.gguf", root / "split-00002-of-00002.gguf")
    shutil.copy(root / "ckpt/model.safetensors", root / "loose.safetensors")
    (root / "adapter").mkdir()
    (root / "adapter/adapter_config.json").write_text("{}")
    (root / "text.irpa").write_text("A text to calibrate on.")

    hub = root / "hub/models--some--toy"
    (hub / "snapshots/abc").mkdir(parents=True)
    (hub / "blobs").mkdir()
    shutil.copy(root / "ours.gguf", hub / "blobs/123")
    (hub / "snapshots/abc/toy.gguf").symlink_to("../../blobs/123")
    (root / "to-hub.gguf").symlink_to(hub / "snapshots/abc/toy.gguf")
    (root / "to-blob.gguf").symlink_to(hub / "blobs/123")
    (root / "soft.safetensors").symlink_to("ckpt/model.safetensors")
    (root / "soft.irpa").symlink_to("bundle/params.irpa")
    (root / "to-bundle").symlink_to("bundle")
    (root / "loop.irpa").symlink_to("loop.irpa")
    os.link(root / "ours.irpa", root / "hard.irpa")
    os.link(root / "bundle/manifest.json", root / "hard.html")
    return root


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("convert ckpt -o ckpt/model.safetensors --quant int4", "belongs to the checkpoint"),
        ("convert ckpt -o nowhere/../ckpt/model.safetensors", "belongs to the checkpoint"),
        ("convert ckpt -o soft.safetensors", "belongs to the checkpoint"),
        ("convert ckpt -o other/model.safetensors", "belongs to the checkpoint"),
        ("convert ckpt -o sharded/model-00002-of-00002.safetensors", "belongs to the checkpoint"),
        ("convert sharded -o sharded/model.safetensors", "belongs to the checkpoint"),
        ("convert ckpt -o unindexed/new.safetensors", "belongs to the checkpoint"),
        ("convert ckpt -o adapter/adapter_model.safetensors", "belongs to the checkpoint or adapter"),
        ("convert ckpt -o loose.safetensors", "another tool wrote"),
        ("convert ckpt -o theirs.gguf", "another tool wrote"),
        ("convert ckpt -o split-00002-of-00002.gguf", "split GGUF"),
        ("convert ckpt -o to-hub.gguf", "Hugging Face cache"),
        ("convert ckpt -o to-blob.gguf", "Hugging Face cache"),
        ("convert ckpt -o bundle/params.irpa", "belongs to the bundle"),
        ("convert ckpt -o soft.irpa", "belongs to the bundle"),
        ("convert ckpt -o loop.irpa", "loop"),
        ("convert ckpt -o text.irpa --quant int4 --calibration text.irpa", "the input text.irpa"),
        ("convert ours.gguf -o ours.gguf --gguf-type q8_0", "the input ours.gguf"),
        ("convert ours.irpa -o hard.irpa", "the input ours.irpa"),
        ("convert bundle -o to-bundle/params.irpa", "belongs to the bundle"),
        ("build ckpt -o nowhere/../other", "is not a bundle"),
        ("build bundle -o bundle --quant int4", "would lose the present values of blk.0"),
        ("build bundle -o to-bundle --dtype bf16", "would lose the present values"),
        ("export soft.irpa -o nowhere/../bundle --head-quant int8", "would lose the present values"),
        ("build eagle --head-for bundle -o to-bundle", "the input"),
        ("verify bundle --html bundle/manifest.json", "the input"),
        ("verify bundle --html hard.html", "the input"),
        ("verify bundle --record bundle/params.irpa", "the input"),
        ("verify bundle --record other/model.safetensors", "belongs to the checkpoint"),
        ("verify bundle --html other/tokenizer.json", "belongs to the checkpoint"),
        ("verify bundle --reference text.irpa --html text.irpa", "the input"),
        ("verify bundle --record ours.irpa", "is a parameter file"),
        ("doctor --kernels --record bundle/model.vmfb", "belongs to the bundle"),
        ("doctor --kernels --record theirs.gguf", "another tool wrote"),
    ],
)
def test_it_is_refused_before_any_work(models, tank, monkeypatch, command, said):
    monkeypatch.chdir(models)
    monkeypatch.setattr("tempfile.mkdtemp", lambda *_, **__: pytest.fail("The work began."))
    before = contents(models)
    assert said in tank(*command.split(), status=2)
    assert contents(models) == before


@pytest.mark.parametrize("name", ["int8.irpa", "model-int8.safetensors", "int8.gguf"])
def test_an_earlier_output_is_replaced_even_beside_its_source(toy, tmp_path, name):
    folder = shutil.copytree(toy.folder, tmp_path / "ckpt")
    tank_export.convert(folder, folder / name).chmod(0o600)
    assert open_source(tank_export.convert(folder, folder / name, dtype="bf16")).dtype == "bf16"
    assert (folder / name).stat().st_mode & 0o777 == 0o600


def test_an_earlier_report_is_replaced_even_in_the_bundle(toy_bundle, tmp_path, tank):
    bundle = shutil.copytree(toy_bundle(), tmp_path / "bundle")
    tank("verify", bundle, "--record", bundle / "reference.safetensors")
    check_output(bundle / "reference.safetensors", "recording")
    with pytest.raises(OptionError, match="is a recording"):
        check_output(bundle / "reference.safetensors", "parameter file")


def test_another_programs_config_makes_no_checkpoint(toy, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"port": 80}))
    assert open_source(tank_export.convert(toy.folder, tmp_path / "model.safetensors")).has_weights


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"quant": "int4"}, {"page_size": 8, "max_seq_len": 64}),
        ({"dtype": "bf16"}, {"dtype": "f32"}),
        ({"quant": "int8"}, {"quant": "none", "dtype": "f32"}),
        ({"quant": "fp8-static"}, {"target": "gfx942"}),
    ],
)
def test_a_rebuild_in_place_that_loses_nothing_is_allowed(toy, tmp_path, first, second):
    bundle = tank_export.export(toy.folder, tmp_path / "bundle", target="cpu", **first)
    tank_export.export(bundle, bundle, **{"target": "cpu"} | second)
    assert second.items() <= read_manifest(bundle).options.items()


def test_a_rebuild_in_place_may_not_drop_calibrated_scales(toy, tmp_path):
    bundle = tank_export.export(toy.folder, tmp_path / "bundle", target="cpu", quant="fp8-static")
    with pytest.raises(OptionError, match="would lose the calibrated scale"):
        tank_export.export(bundle, bundle, target="cpu", quant="none")


def test_a_rebuild_in_place_keeps_the_mtp_head_or_is_refused(tmp_path):
    add_mtp(tmp_path / "ckpt", write_family(tmp_path / "ckpt", "deepseek_v3"))
    bundle = tank_export.export(tmp_path / "ckpt", tmp_path / "bundle", target="cpu")
    before = read_manifest(bundle)
    for source, options in ((bundle, {"page_size": 8}), (bundle / "params.irpa", {})):
        with pytest.raises(OptionError, match="would lose its mtp head"):
            tank_export.export(source, bundle, target="cpu", **options)
    after = read_manifest(tank_export.export(bundle, bundle, target="cpu", batch_sizes=4))
    check_files(bundle, after)
    assert (after.head, after.files["head.irpa"]) == (before.head, before.files["head.irpa"])


def test_a_users_file_with_the_name_of_a_bundles_stays(toy, tmp_path):
    bare = shutil.copytree(toy.folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    bundle = tank_export.export(bare, tmp_path / "bundle", target="cpu")
    (bundle / "chat_template.jinja").write_text("mine")
    tank_export.export(bare, bundle, target="cpu")
    with pytest.raises(OptionError, match=r"chat_template\.jinja, which tank did not write"):
        tank_export.export(toy.folder, bundle, target="cpu")
    assert (bundle / "chat_template.jinja").read_text() == "mine"
