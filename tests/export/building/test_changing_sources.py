"""A source that changes during a build gives no output. The cache heals itself and spares others' files."""

import os
import shutil

import pytest

import tank_export
from sharktank_like.containers import streaming
from support.toys import write_toy
from tank_export.building import build_cache
from tank_runtime.bundle.folder import check_files, read_manifest
from tank_runtime.bundle.manifest import Compiled
from tank_runtime.errors import SourceError
from tank_runtime.files import textfiles


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    """An empty cache. The compiler is a stand-in."""

    def compile_directly(program, vmfb, target):
        vmfb.write_text("code")
        return Compiled(target.name, target.driver, tuned=True)

    monkeypatch.setattr("tank_export.compiler.compile_directly", compile_directly)
    monkeypatch.setenv("TANK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(toy, tmp_path):
    return shutil.copytree(toy.folder, tmp_path / "toy")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    write_toy(folder := tmp_path_factory.mktemp("other"), seed=1)
    return folder


def overwrite(source, other):
    weights = source / "model.safetensors"
    data, times = weights.read_bytes(), weights.stat()
    weights.write_bytes((other / "model.safetensors").read_bytes())
    yield
    weights.write_bytes(data)
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))


def swap_the_file(source, other):
    kept = (source / "model.safetensors").rename(source / "kept")
    shutil.copy(other / "model.safetensors", source)
    yield
    kept.replace(source / "model.safetensors")


def swap_the_folder(source, other):
    kept = source.rename(source.with_name("kept"))
    shutil.copytree(other, source)
    yield
    shutil.rmtree(source)
    kept.rename(source)


def during_the_writing(monkeypatch, change):
    """Makes the change after the first tensors are written, and undoes it before the last ones."""
    write = streaming.write_tensors

    def write_tensors(file, tensors, offsets, advance):
        moments = iter(range(len(tensors)))
        try:
            return write(file, tensors, offsets, lambda _: next(moments) in (6, 12) and next(change, None))
        finally:
            list(change)

    monkeypatch.setattr(streaming, "write_tensors", write_tensors)


@pytest.mark.parametrize("change", [overwrite, swap_the_file, swap_the_folder])
def test_weights_that_are_replaced_and_put_back_leave_nothing(source, other, tmp_path, monkeypatch, change):
    for build in (
        lambda: build_cache.cached_bundle(str(source), target="cpu"),
        lambda: tank_export.convert(source, tmp_path / "out.irpa"),
    ):
        with (
            monkeypatch.context() as patch,
            pytest.raises(SourceError, match="changed while tank was reading"),
        ):
            during_the_writing(patch, change(source, other))
            build()
    assert not build_cache.cached_bundles() and not (tmp_path / "out.irpa").exists()


@pytest.mark.parametrize(
    "name", ["toy/model.safetensors", "toy/config.json", "toy/added_tokens.json", "text"]
)
def test_an_input_that_changes_after_the_key_is_made_leaves_no_entry(source, tmp_path, monkeypatch, name):
    (tmp_path / "text").write_text("A text to calibrate on.")
    build, path = build_cache.build_quickly, tmp_path / name

    def change_and_build(*arguments, **options):
        (tmp_path / "new").write_bytes(path.read_bytes() if path.exists() else b"{}")
        (tmp_path / "new").replace(path)
        return build(*arguments, **options)

    monkeypatch.setattr(build_cache, "build_quickly", change_and_build)
    with pytest.raises(SourceError, match=f"{name} changed"):
        build_cache.cached_bundle(str(source), target="cpu", kv_dtype="fp8", calibration=tmp_path / "text")
    assert not build_cache.cached_bundles()


@pytest.mark.parametrize("name", ["params.irpa", "model.vmfb", "tokenizer.json", "manifest.json"])
@pytest.mark.parametrize("damage", ["a flipped bit", "removed"])
def test_a_damaged_entry_is_built_again(source, name, damage):
    entry = build_cache.cached_bundle(str(source), target="cpu")
    (entry / "notes.txt").write_text("mine")
    data = (entry / name).read_bytes()
    (entry / name).unlink()
    if damage == "a flipped bit":
        (entry / name).write_bytes(data[:-3] + bytes([data[-3] ^ 1]) + data[-2:])
    assert build_cache.cached_bundle(str(source), target="cpu") == entry
    check_files(entry, read_manifest(entry))
    assert (entry / name).read_bytes() == data and (entry / "notes.txt").exists()


def test_the_key_covers_the_sampling_defaults(source):
    for temperature in (0.5, 0.7):
        (source / "generation_config.json").write_text(f'{{"temperature": {temperature}}}')
        entry = build_cache.cached_bundle(str(source), target="cpu")
        assert read_manifest(entry).sampling.temperature == temperature


def test_clearing_removes_only_what_tank_made(source, cache, tank, toy_bundle, monkeypatch):
    monkeypatch.setattr("tank_export.building.cache_key.LARGE_FILE_BYTES", 100_000)
    shared, plain = (build_cache.cached_bundle(str(source), target="cpu", page_size=n) for n in (8, 16))
    shutil.copytree(toy_bundle(), cache / "bundles/built-by-hand")
    (cache / f"bundles/link-{'0' * 20}").symlink_to("built-by-hand")
    names = ["bundles/data/notes.txt", "bundles/notes.txt", f"bundles/run-{'1' * 20}/config.json"]
    for name in (*names, "checksums/SHA256SUMS", f"checksums/{'2' * 32}", shared / "notes.txt"):
        (cache / name).parent.mkdir(exist_ok=True)
        (cache / name).write_text("mine")
    before = set(cache.rglob("*"))
    (memo,) = (path for path in cache.glob("checksums/*") if path.read_text() != "mine")
    made = {memo, plain, *plain.iterdir(), *shared.iterdir()} - {shared / "notes.txt"}
    assert "has no bundle" in tank("cache", "--remove", "data", status=2)
    monkeypatch.delenv("TANK_KERNEL_CACHE")  # The other tests share that one.
    assert tank("cache", "--clear", "--json")["bundles"] == []
    assert set(cache.rglob("*")) == before - made


def test_a_build_reads_each_settings_file_once(source, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tank_export.portable.program.export_program", lambda _, path: path.write_text("program")
    )
    read = []
    monkeypatch.setattr(textfiles, "decode_text", lambda data, path: read.append(path) or data.decode())
    tank_export.export(source, tmp_path / "bundle", target="cpu")
    assert sorted(read) == sorted(path for path in source.iterdir() if path.suffix != ".safetensors")
