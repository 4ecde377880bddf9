"""Bundle folders, their safe replacement and the build cache, with a stand-in tracer and compiler."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tank_export
from sharktank_like.sources.opening import open_source
from support import ROOT
from support.toys import write_toy
from tank_export.building import build_cache, cache_key
from tank_export.disk import atomic
from tank_runtime.bundle.folder import check_files, read_manifest
from tank_runtime.bundle.manifest import Compiled
from tank_runtime.errors import BundleError, CompileError, OptionError

SHORTFIN = ROOT.parent / "shared/sharktank/shortfin-config.json"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    write_toy(folder)
    return folder


@pytest.fixture(autouse=True)
def tools(monkeypatch, tmp_path_factory):
    tools = types.SimpleNamespace(compiled=0, fault=None, seconds=0)

    def export_program(program, path):
        path.write_text(f"{program.model.numerics}")

    def compile_program(mlir, vmfb, target):
        vmfb.write_text(
            f"{mlir.read_text() if isinstance(mlir, Path) else mlir.model.numerics} for {target.name}"
        )
        time.sleep(tools.seconds)
        if tools.fault:
            raise tools.fault
        tools.compiled += 1
        return Compiled(target.name, target.driver, tuned=False)

    monkeypatch.setattr("tank_export.portable.program.export_program", export_program)
    monkeypatch.setattr("tank_export.compiler.compile_directly", compile_program)
    monkeypatch.setattr("tank_export.compiler.compile_program", compile_program)
    monkeypatch.setenv("TANK_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.delenv("TANK_KERNEL_CACHE")
    return tools


def snapshot(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_bundle_is_complete_and_is_a_source(source, tmp_path):
    bundle = tank_export.build(
        source, tmp_path / "b", target="cpu", quant="fp8", batch_sizes="4,1", max_seq_len=64
    )
    manifest = read_manifest(bundle)
    check_files(bundle, manifest)
    program = {"model.mlir", "model.vmfb", "params.irpa", "config.json"}
    assert set(manifest.files) == program | {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert (manifest.model.batch_sizes, manifest.model.max_seq_len) == ((1, 4), 64)
    tensors = open_source(bundle).tensors
    assert {name: (p.shape, p.dtype) for name, p in manifest.parameters.items()} == {
        name: (tensor.type.shape, tensor.type.dtype) for name, tensor in tensors.items()
    }
    tank_export.export(bundle, bundle, target="gfx942")
    assert open_source(bundle).fp8_dtype == "fp8_fnuz"
    assert not (bundle / "model.vmfb").exists()


@pytest.mark.skipif(not SHORTFIN.exists(), reason="needs the shared samples")
def test_the_config_is_the_one_that_sharktank_writes_for_shortfin(source, tmp_path):
    tank_export.export(source, tmp_path, target="gfx942", kv_dtype="fp8")
    assert json.loads((tmp_path / "config.json").read_text()) == json.loads(SHORTFIN.read_text())


def test_compile_needs_no_weights_and_refuses_a_target_that_cannot_read_them(tmp_path):
    bundle = tank_export.export("llama-3.1-8b-fp8", tmp_path / "b", target="gfx942")
    assert not (bundle / "params.irpa").exists()
    tank_export.compile(bundle)
    assert read_manifest(bundle).compiled.target == "gfx942"
    check_files(bundle, read_manifest(bundle))
    before = snapshot(tmp_path)
    with pytest.raises(OptionError, match=r"fnuz.*sm_90 cannot use"):
        tank_export.compile(bundle, target="sm_90")
    assert snapshot(tmp_path) == before
    (bundle / "model.mlir").write_text("edited")
    with pytest.raises(BundleError, match=r"model\.mlir"):
        tank_export.compile(bundle)


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), OptionError),
    ],
)
def test_a_fault_leaves_the_earlier_bundle_and_no_litter(source, tmp_path, tools, fault, raised):
    bundle = tank_export.build(source, tmp_path / "b", target="cpu")
    before, tools.fault = snapshot(tmp_path), fault
    with pytest.raises(raised):
        tank_export.build(source, bundle, target="cpu", quant="fp8")
    with pytest.raises(raised):
        tank_export.compile(bundle, target="sm_90")
    assert snapshot(tmp_path) == before


def test_a_build_that_fails_to_compile_keeps_its_export_and_the_earlier_bundle(source, tmp_path, tools):
    bundle, beside = tmp_path / "b", tmp_path / "b.uncompiled"
    for kept, quant in ((bundle, "none"), (beside, "fp8")):
        before, tools.fault = bundle.exists() and snapshot(bundle), CompileError("no")
        with pytest.raises(CompileError, match=rf"(?s)^no.*tank compile {re.escape(str(kept))}$"):
            tank_export.build(source, bundle, target="cpu", quant=quant)
        assert not before or snapshot(bundle) == before
        manifest = read_manifest(kept)
        check_files(kept, manifest)
        assert (
            manifest.options["quant"] == quant
            and not manifest.compiled
            and not (kept / "model.vmfb").exists()
        )
        exported = snapshot(tmp_path)
        with pytest.raises(CompileError):
            tank_export.compile(kept)
        assert snapshot(tmp_path) == exported
        tools.fault = None
        assert read_manifest(tank_export.compile(kept)).compiled
    assert set(tmp_path.iterdir()) == {bundle, beside}


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_kill_leaves_the_earlier_bundle_and_the_next_build_tidies_up(source, tmp_path, how):
    bundle = tank_export.build(source, tmp_path / "b", target="cpu")
    before = snapshot(bundle)
    script = (
        "import pathlib, sys, time; from tank_export.disk.bundle_folder import new_bundle\n"
        "with new_bundle(pathlib.Path(sys.argv[1])) as folder:\n"
        "    (folder / 'model.mlir').write_text('half'); print(flush=True); time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", script, bundle], stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        atomic.sweep(tmp_path)
        assert len(list(tmp_path.iterdir())) == 2
        writer.send_signal(how)
    assert snapshot(bundle) == before
    if how == signal.SIGKILL:
        tank_export.build(source, bundle, target="cpu")
    assert list(tmp_path.iterdir()) == [bundle]


@pytest.mark.parametrize("way", ["exchange", "two renames", "from inside", "through a link"])
def test_a_rebuild_keeps_the_users_files(source, tmp_path, monkeypatch, way):
    output = bundle = tank_export.build(source, tmp_path / "b", target="cpu")
    (bundle / "adapters").mkdir()
    (bundle / "adapters/mine.txt").write_text("mine")
    if way == "two renames":
        monkeypatch.setattr(atomic, "_exchange", lambda *folders: False)
    elif way == "from inside":
        monkeypatch.chdir(bundle)
        output = Path()
    elif way == "through a link":
        (output := tmp_path / "link").symlink_to(bundle)
    tank_export.export(source, output, target="cpu", quant="fp6")
    assert read_manifest(output).options["quant"] == read_manifest(bundle).options["quant"] == "fp6"
    assert {path.name for path in bundle.iterdir()} == {
        *read_manifest(bundle).files,
        "manifest.json",
        "adapters",
    }
    assert (bundle / "adapters/mine.txt").read_text() == "mine"


def test_what_is_not_a_bundle_is_never_replaced(source, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/manifest.json").write_text('{"name": "my site"}')
    before = snapshot(tmp_path), snapshot(source)
    for output in (tmp_path / "site", tmp_path / "site/manifest.json", source):
        with pytest.raises(OptionError, match="is not a bundle"):
            tank_export.build(source, output, target="cpu")
    assert (snapshot(tmp_path), snapshot(source)) == before


def test_the_cache_key_covers_content_options_and_tools(source, tmp_path, tools, monkeypatch):
    monkeypatch.setattr(cache_key, "LARGE_FILE_BYTES", 100_000)
    folder, text = shutil.copytree(source, tmp_path / "toy"), tmp_path / "text.txt"

    def builds(**options):
        before = tools.compiled
        build_cache.cached_bundle(str(folder), target="cpu", **options)
        return tools.compiled > before

    assert [builds(), builds(), builds(page_size="16"), builds(page_size=16)] == [True, False, True, False]
    weights = folder / "model.safetensors"
    times = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert [builds(), builds()] == [True, False]
    for words in ("one text", "another"):
        text.write_text(words)
        assert builds(quant="fp8-static", calibration=text)
    monkeypatch.setattr(cache_key, "tool_versions", lambda *names: {"iree-base-compiler": "99"})
    assert builds()
    (build_cache.cached_bundle(str(folder), target="cpu") / "params.irpa").write_bytes(b"cut short")
    assert builds()
    assert len(build_cache.cached_bundles()) == 6
    build_cache.clear()
    assert not build_cache.cached_bundles()


def test_clearing_the_cache_says_what_it_could_not_remove(source, tools, tank, monkeypatch):
    stuck, _ = (build_cache.cached_bundle(str(source), target="cpu", page_size=size) for size in (8, 16))
    remove = Path.unlink

    def failing(path, **options):
        if path == stuck / "params.irpa":
            raise PermissionError(13, "Permission denied")
        remove(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", failing)
        assert f"Cannot remove {stuck}: Permission denied" in tank("cache", "--clear", status=2)
    assert build_cache.cached_bundles() == [stuck]
    assert tank("cache", "--clear", "--json")["bundles"] == []


def test_two_builds_into_one_cache_build_once(source, tools):
    tools.seconds = 0.5
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: build_cache.cached_bundle(str(source), target="cpu"), range(2))
    assert (first, tools.compiled) == (second, 1)
    check_files(first, read_manifest(first))


def test_the_cache_lists_its_entries_and_removes_one(source, tank):
    first, second = (build_cache.cached_bundle(str(source), target="cpu", quant=q) for q in ("fp8", "fp6"))
    os.utime(first, (0, 10**9))
    assert re.search(f"{first.name} .*B  2001-09-.* llama  cpu +fp8 ", tank("cache"))
    build_cache.cached_bundle(str(source), target="cpu", quant="fp8")
    assert "2001-09-" not in tank("cache")
    assert "fits 2 bundles" in tank("cache", "--remove", source.name, status=2)
    for name in ("", "..", source):
        assert "has no bundle" in tank("cache", "--remove", name, status=2)
    (second / "manifest.json").write_text("damaged")
    (left,) = tank("cache", "--remove", first.name[:-4], "--json")["bundles"]
    assert (left["path"], left["model"]) == (str(second), None)
    assert tank("cache", "--remove", second, "--json")["bundles"] == []


def test_a_cache_hit_for_a_hub_model_imports_nothing_slow(source, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    model = tmp_path / "models--some--toy"
    (model / "snapshots/abc").mkdir(parents=True)
    for file in source.iterdir():
        (model / "snapshots/abc" / file.name).symlink_to(file)
    (model / "refs").mkdir()
    (model / "refs/main").write_text("abc")
    for name in ("download", "complete_snapshot"):
        monkeypatch.setattr(f"sharktank_like.sources.hub.{name}", lambda *_: model / "snapshots/abc")
    bundle = build_cache.cached_bundle("some/toy", target="cpu")
    script = (
        "import sys, tank_export.cli, tank_export.plugin as plugin\n"
        "print(plugin.cached_bundle('some/toy', target='cpu'))\n"
        "print(*{'torch', 'huggingface_hub', 'iree', 'triton', 'numpy'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [str(bundle)]
