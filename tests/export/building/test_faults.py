"""A real `tank` process that is killed, interrupted or out of disk in the middle of its work."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import tank_export
from support.servers import wait_for

#: Runs the command, but stops after its third tensor or, if it writes none, before the compiler.
PAUSING = """
import itertools, sys, time
from tank_runtime.cli import main

def pause(*_):
    print("paused", flush=True)
    time.sleep(120)

if sys.argv[1] == "compile":
    from tank_export.kernels.cpu.backend import CpuBackend
    CpuBackend._compile = lambda self, symbol, kernel, folder: (folder / symbol).touch()
    from tank_export import compiler
    compiler.run_compiler = pause
else:
    import tqdm
    calls = itertools.count(1)
    tqdm.tqdm.update = lambda *_: next(calls) == 3 and pause()
sys.exit(main())
"""
#: The system refuses to write past this size, as a full disk does.
LIMITED = """
import resource, sys
from tank_runtime.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
sys.exit(main())
"""


@pytest.fixture
def start(toy, toy_bundle, tmp_path):
    """Starts a command whose output exists already. Also gives a check that nothing has changed since."""

    def paths():
        """Unlike `rglob`, `os.walk` passes over a folder that is removed meanwhile."""
        return {Path(root, name) for root, folders, names in os.walk(tmp_path) for name in folders + names}

    def files():
        return {path: path.is_file() and path.read_bytes() for path in paths()}

    def run(script, command, name):
        output, temporary = tmp_path / name, tmp_path / "temporary"
        temporary.mkdir()
        flags = ["--format", "hf"] if name == "folder" else []
        if command == "convert":
            tank_export.convert(toy.folder, output, dtype="bf16", format=flags[1] if flags else None)
        else:
            subprocess.run(["cp", "-r", toy_bundle(), output], check=True)
        before = files()
        arguments = [output] if command == "compile" else [toy.folder, "-o", output, *flags]
        process = subprocess.Popen(
            [sys.executable, "-c", script, command, *arguments],
            env=os.environ | {"TMPDIR": str(temporary), "TORCHINDUCTOR_CACHE_DIR": str(toy_bundle().parent)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        return process, lambda: paths() == before.keys() and files() == before

    return run


@pytest.mark.parametrize(
    ("command", "name", "how", "status"),
    [
        ("convert", "toy.irpa", signal.SIGKILL, -9),
        ("convert", "toy.gguf", signal.SIGTERM, 143),
        ("convert", "folder", signal.SIGKILL, -9),
        ("build", "bundle", signal.SIGINT, 130),
        ("compile", "bundle", signal.SIGKILL, -9),
    ],
)
def test_a_signal_leaves_the_earlier_output_and_no_litter(start, command, name, how, status):
    process, unchanged = start(PAUSING, command, name)
    assert process.stdout.readline() == "paused\n" and not unchanged()
    os.killpg(process.pid, how)
    assert "Traceback" not in process.communicate()[1] and process.returncode == status
    wait_for(unchanged, 60 if how == signal.SIGKILL else 0)


@pytest.mark.parametrize(
    ("command", "name"),
    [("convert", "toy.safetensors"), ("convert", "toy.gguf"), ("convert", "folder"), ("build", "bundle")],
)
def test_a_full_disk_leaves_the_earlier_output_and_no_litter(start, command, name):
    process, unchanged = start(LIMITED, command, name)
    error = process.communicate()[1]
    assert process.returncode == 2 and "Cannot write" in error and name in error
    assert unchanged()


def test_too_little_space_is_said_before_anything_is_written(tank, toy, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=9))
    assert "needs 1 MB, and its disk has 0 MB free" in tank(
        "convert", toy.folder, "-o", tmp_path / "toy.irpa", status=2
    )
    assert not list(tmp_path.iterdir())
