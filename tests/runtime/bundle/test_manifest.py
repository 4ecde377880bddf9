"""A bundle's manifest and checksums."""

import dataclasses
import json
import random
import tarfile

import pytest
import xxhash

from support import ROOT
from support.stand_in import stand_in_config
from tank_runtime.bundle import folder as bundle
from tank_runtime.bundle.folder import check_files, file_sum, read_manifest, write_manifest
from tank_runtime.bundle.manifest import FORMAT_VERSION, Compiled, FileSum, Manifest, Parameter, Pool
from tank_runtime.errors import BundleError


@pytest.fixture
def manifest(tmp_path):
    (tmp_path / "params.irpa").write_bytes(bytes(range(250)))
    written = Manifest(
        "cpu",
        ("prefill_bs1",),
        {"w": Parameter((2, 3), "f32")},
        {"quant": "fp8", "page_size": 4},
        {"torch": "2"},
        stand_in_config(pools=("kv", "window")),
        Compiled("cpu", "local-task", False),
        {"params.irpa": file_sum(tmp_path / "params.irpa")},
    )
    write_manifest(tmp_path, written)
    return written


def test_a_manifest_survives_an_editor(tmp_path, manifest):
    path = tmp_path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), "utf-8-sig", newline="\r\n")
    assert read_manifest(tmp_path) == manifest
    check_files(tmp_path, manifest)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 3', '"format_version": 4', "format version 4.*Upgrade"),
        ('"format_version": 3', '"format_version": 1', "was changed"),
        ('"paged_kv"', '"ring"', "kind"),
        ('"paged_kv"', '"recurrent"', "first of the pools"),
        ('"f32",\n    "page', '"f17",\n    "page', "kv has the unknown dtype"),
        ('"vocab_size": 50', '"vocab_size": 5000', "was changed"),
        ('"vocab_size": 50', '"vocab_size": "many"', "vocab_size"),
        ('"page_size": 4', '"page_size": 0', "page_size is 0"),
        ('"tools"', '"tool"', "tools"),
        ("}", "", "not valid JSON"),
    ],
)
def test_an_altered_manifest_is_refused(tmp_path, manifest, old, new, message):
    path = tmp_path / "manifest.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(BundleError, match=message):
        read_manifest(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"page_size": 8}, "differ"),
        ({"layers": ()}, "layers"),
        ({"layers": (0, 1)}, "twice"),
        ({"parts": 3}, "parts of a page differ"),
        (None, "pools is 0"),
    ],
)
def test_pools_that_cannot_be_served_are_refused(tmp_path, manifest, change, message):
    first, second = manifest.model.pools
    pools = (first, dataclasses.replace(second, **change)) if change else ()
    model = dataclasses.replace(manifest.model, pools=pools)
    write_manifest(tmp_path, dataclasses.replace(manifest, model=model))
    with pytest.raises(BundleError, match=message):
        read_manifest(tmp_path)


def test_version_1_is_read_as_one_pool_and_written_as_the_present_version(tmp_path):
    with tarfile.open(ROOT / "tests/samples/version-1" / "bundle.tar.xz") as archive:
        text = archive.extractfile("bundle/manifest.json").read().decode()
    (path := tmp_path / "manifest.json").write_text(text)
    old, cache = read_manifest(tmp_path), json.loads(text)["model"]["cache"]
    pool = Pool("kv", "paged_kv", **cache | {"layers": tuple(range(cache["layers"]))})
    assert (old.format_version, old.model.pools) == (1, (pool,))
    write_manifest(tmp_path, old)
    assert read_manifest(tmp_path) == dataclasses.replace(old, format_version=FORMAT_VERSION)
    for layers in (str(cache["layers"] + 1), "0", str(2**40), "[]"):
        path.write_text(text.replace(f'"layers": {cache["layers"]}', f'"layers": {layers}'))
        with pytest.raises(BundleError, match=r"changed|damaged"):
            read_manifest(tmp_path)


@pytest.mark.parametrize("name", ["../params.irpa", "/params.irpa", "..\\params.irpa"])
def test_file_names_stay_in_the_folder(tmp_path, manifest, name):
    write_manifest(tmp_path, dataclasses.replace(manifest, files={name: FileSum(1, "")}))
    with pytest.raises(BundleError, match="leaves the folder"):
        read_manifest(tmp_path)


def test_random_damage_is_refused_or_harmless(tmp_path, manifest):
    path, rng, refused = tmp_path / "manifest.json", random.Random(0), 0
    clean = path.read_bytes()
    for _ in range(400):
        at = rng.randrange(len(clean))
        path.write_bytes(clean[:at] + rng.randbytes(rng.randint(0, 2)) + clean[at + rng.randint(1, 3) :])
        try:
            assert read_manifest(tmp_path) == manifest
        except BundleError:
            refused += 1
    assert refused > 300


@pytest.mark.parametrize(
    ("content", "message"), [(bytes(250), "checksum"), (b"", "0 bytes"), (None, "missing")]
)
def test_a_damaged_file_is_named(tmp_path, manifest, content, message):
    (tmp_path / "params.irpa").unlink()
    if content is not None:
        (tmp_path / "params.irpa").write_bytes(content)
    with pytest.raises(BundleError, match=rf"params\.irpa.*{message}"):
        check_files(tmp_path, manifest)


@pytest.mark.parametrize("size", [0, 99, 100, 101, 1000])
def test_a_checksum_covers_every_chunk(tmp_path, monkeypatch, size):
    monkeypatch.setattr(bundle, "_CHUNK_BYTES", 100)
    monkeypatch.setattr(bundle, "_READ_BYTES", 32)
    data = random.Random(size).randbytes(size)
    (tmp_path / "file").write_bytes(data)
    digests = b"".join(xxhash.xxh3_128_digest(data[at : at + 100]) for at in range(0, size, 100))
    assert file_sum(tmp_path / "file") == FileSum(size, "xxh3:" + xxhash.xxh3_128_hexdigest(digests))
