"""What a build keeps by its content, and when it makes that again."""

import os
import shutil
import subprocess
import sys

import pytest

import tank_export
from sharktank_like import ops
from sharktank_like.formats import WeightFormat
from tank_export.disk import kernel_cache
from tank_export.kernels.cpu import backend
from tank_export.lowering.hal import kernels_of
from tank_export.trace import bodies
from tank_runtime.machine.cpu_levels import LEVELS

#: Builds with every tool taken away.
WITHOUT_TOOLS = """
import sys, tank_export
from tank_export import compiler
from tank_export.kernels.cpu import backend
sys.modules["iree.turbine"] = compiler._run_compiler = backend._run_clang = None
tank_export.build(sys.argv[1], sys.argv[2], target="cpu", dtype="f32", page_size=16, batch_sizes=(1, 3))
"""


@pytest.fixture
def empty(tmp_path, monkeypatch):
    monkeypatch.setenv("TANK_KERNEL_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def test_a_second_build_in_another_process_traces_and_compiles_nothing(toy, tmp_path):
    options = {"target": "cpu", "dtype": "f32", "page_size": 16, "batch_sizes": (1, 3)}
    first, second = tank_export.build(toy.folder, tmp_path / "first", **options), tmp_path / "second"
    subprocess.run([sys.executable, "-c", WITHOUT_TOOLS, toy.folder, second], check=True)
    assert all(
        (first / name).read_bytes() == (second / name).read_bytes() for name in ("model.mlir", "model.vmfb")
    )


def test_a_damaged_entry_is_made_again_and_a_cache_that_cannot_be_written_is_no_error(empty, monkeypatch):
    assert kernel_cache.cached(["a", "b"], lambda: b"first") == b"first"
    assert kernel_cache.cached(["a", "b"], pytest.fail) == b"first"
    (entry,) = empty.iterdir()
    assert kernel_cache.cached(["ab", ""], lambda: b"other") == b"other"
    for damaged in (entry.read_bytes()[:-1], b""):
        entry.write_bytes(damaged)
        assert kernel_cache.cached(["a", "b"], lambda: b"again") == b"again"
    monkeypatch.setenv("TANK_KERNEL_CACHE", str(entry / "below a file"))
    assert kernel_cache.cached(["a", "b"], lambda: b"unkept") == b"unkept"


def test_the_entries_unused_for_longest_go_and_other_files_stay(empty, monkeypatch, tank):
    for name in "abc":
        kernel_cache.cached([name], lambda: bytes(100))
    (empty / "notes.txt").write_bytes(bytes(1000))
    for path in empty.iterdir():
        os.utime(path, (0, 0))
    kernel_cache.cached(["b"], pytest.fail)
    monkeypatch.setattr(kernel_cache, "LIMIT", 200)
    kernel_cache._evict.cache_clear()
    kernel_cache.cached(["d"], lambda: b"new")
    assert len(kernel_cache.entries()) == 2 and kernel_cache.cached(["b"], pytest.fail) == bytes(100)
    monkeypatch.setenv("TANK_CACHE", str(empty.parent / "cache"))
    tank("cache", "--clear")
    assert [path.name for path in empty.iterdir()] == ["notes.txt"]


def test_a_kernel_is_compiled_again_only_if_a_file_that_it_includes_changes(empty, tmp_path, monkeypatch):
    sources, compiled = shutil.copytree(backend._SOURCES, tmp_path / "sources"), []
    monkeypatch.setattr(backend, "_SOURCES", sources)
    monkeypatch.setattr(backend, "_run_clang", lambda entry, *_: compiled.append(entry) or b"code")
    op = ops.Linear(64, (64,), WeightFormat("fp8_fn", "row"), "f32", "f32")

    def compiles_after_editing(name, level="avx2"):
        with (sources / name).open("a") as file:
            file.write("\n")
        compiled.clear()
        cpu = backend.CpuBackend(LEVELS[level])
        cpu.build(kernels_of([op], cpu), tmp_path)
        return bool(compiled)

    assert compiles_after_editing("sampling.c")
    assert not compiles_after_editing("sampling.c") and not compiles_after_editing("decoders/fp6.h")
    assert compiles_after_editing("decoders/fp8.h") and compiles_after_editing("vector.h")
    assert compiles_after_editing("sampling.c", "avx512")


def test_the_key_of_a_traced_op_covers_what_its_file_imports():
    covered = kernel_cache.closure(ops.DeltaNet.__module__, bodies._relative_imports)
    assert {"ops.recurrence", "ops.paging", "ops.linear", "formats.grouped", "tensors"} < {
        name.removeprefix("sharktank_like.") for name in covered
    }
    assert "sharktank_like.ops.sampling" not in covered
