"""Bundles that were cut short, altered, badly copied, or that do not suit this machine."""

import dataclasses
import os
import random
import shutil
import signal
import time

import numpy as np
import pytest

import tank_runtime
from tank_runtime.bundle.folder import file_sum, read_manifest, write_manifest
from tank_runtime.errors import BundleError, DeviceError, NumericError
from tank_runtime.machine import hardware
from tank_runtime.verify.apart import run_apart

DAMAGE = {
    "cut": lambda data: data[: len(data) // 2],
    "altered": lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
    "pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
}


@pytest.fixture
def bundle(toy_bundle, tmp_path):
    return shutil.copytree(toy_bundle(), tmp_path / "paquet dé placé")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["manifest.json", "model.vmfb", "params.irpa", "tokenizer.json"])
def test_each_command_names_the_damaged_file(tank, bundle, name, damage):
    (bundle / name).write_bytes(DAMAGE[damage]((bundle / name).read_bytes()))
    for command in (["generate", "--prompt", "x"], ["bench"], ["inspect"], ["serve", "--port", 0]):
        message = tank(*command, bundle, status=2)
        assert name in message and ("Git LFS pointer" in message) == (damage == "pointer")


def test_a_bundle_runs_from_any_path_and_through_links(toy_bundle, bundle, tmp_path):
    (linked := tmp_path / "links").mkdir()
    for file in bundle.iterdir():
        file.chmod(0o444)
        (linked / file.name).symlink_to(file)
    expected = tank_runtime.load(toy_bundle()).logits([1, 2, 3])
    latin = shutil.copytree(bundle, tmp_path / os.fsdecode(b"caf\xe9"))
    for folder in (bundle, linked, latin):
        np.testing.assert_array_equal(tank_runtime.load(folder).logits([1, 2, 3]), expected)


def test_a_vmfb_from_another_iree_says_how_to_recompile_it(tank, bundle):
    """It needs a function that this runtime lacks, as after a change of IREE's interface."""
    data = (bundle / "model.vmfb").read_bytes()
    (bundle / "model.vmfb").write_bytes(
        data.replace(b"hal.command_buffer.create", b"hal.command_buffer.crea7e")
    )
    manifest = read_manifest(bundle)
    files = manifest.files | {"model.vmfb": file_sum(bundle / "model.vmfb")}
    write_manifest(bundle, dataclasses.replace(manifest, files=files))
    assert f"`tank compile {bundle}`" in tank("generate", bundle, "--prompt", "x", status=2)
    assert tank("compile", bundle, "--json") == {"output": str(bundle)}
    assert tank("generate", bundle, "--prompt", "x", "--max-tokens", 2, "--json")["token_ids"]


def test_weights_that_will_not_fit_say_their_size_before_anything_is_loaded(bundle, monkeypatch):
    monkeypatch.setattr(hardware, "host_free_bytes", lambda: 500_000)
    monkeypatch.setattr("tank_runtime.device.weights.Program", None)
    with pytest.raises(DeviceError, match=r"needs 813\.6 kB, and the device has 500\.0 kB free"):
        tank_runtime.load(bundle)


def test_damage_to_the_index_of_the_weights_never_crashes_without_checksums(bundle):
    """`tank verify` loads a `params.irpa` that was edited."""
    clean, rng, refused = (bundle / "params.irpa").read_bytes(), random.Random(0), 0
    for _ in range(100):
        at, patch = rng.randrange(2400), rng.choice([rng.randbytes(1), b"\xff" * 8, bytes(8)])
        (bundle / "params.irpa").unlink()
        (bundle / "params.irpa").write_bytes(clean[:at] + patch + clean[at + len(patch) :])
        try:
            tank_runtime.load(bundle, check=False).logits([1, 2])
        except BundleError:
            refused += 1
        except NumericError:  # An offset that has moved may still lie inside the file.
            pass
    assert refused > 20


@pytest.mark.parametrize(
    ("seconds", "call", "result"),
    [
        (60, [range, 12], (list(range(12)), None)),
        (60, [map, signal.raise_signal, [signal.SIGCHLD, signal.SIGKILL]], ([None], "exit status -9")),
        (1, [time.sleep, 600], ([], "no end after 1 s")),
    ],
)
def test_code_that_may_be_damaged_takes_only_its_own_process_down(seconds, call, result):
    assert run_apart(*call, seconds=seconds) == result


def test_files_that_the_manifest_does_not_list_change_nothing(toy_bundle, tmp_path):
    bundle, chat = shutil.copytree(toy_bundle(), tmp_path / "bundle"), [{"role": "user", "content": "zq"}]
    (bundle / "additional_chat_templates").mkdir()
    for name, text in {
        "special_tokens_map.json": '{"bos_token": "<pad>"}',
        "added_tokens.json": '{"zq": 320}',
        "additional_chat_templates/default.jinja": "another",
        "additional_chat_templates/tool_use.jinja": "another",
        "generation_config.json": '{"temperature": 0.1}',
        "pooling.json": '{"mode": "mean"}',
        "modules.json": "[]",
    }.items():
        (bundle / name).write_text(text)
    model, clean = tank_runtime.load(bundle), tank_runtime.load(toy_bundle())
    for tokenizer in (model.tokenizer, tank_runtime.load_tokenizer(bundle)):
        assert tokenizer.encode_chat(chat) == clean.tokenizer.encode_chat(chat)
        assert tokenizer.templates == clean.tokenizer.templates
    assert (model.pooling, model.manifest.sampling) == (clean.pooling, clean.manifest.sampling)
