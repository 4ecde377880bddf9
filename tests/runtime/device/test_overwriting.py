"""A bundle's files are overwritten while it loads, and while it is in use."""

import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tank_runtime
from support.servers import wait_for
from tank_runtime.device import snapshot
from tank_runtime.errors import BundleError
from tank_runtime.model import loader

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="leases are Linux's")

#: In a process of its own, as the fault is SIGBUS. It generates while `cp` and the like run.
IN_USE = """
import os, sys, threading
from pathlib import Path
import tank_runtime
from tank_runtime.device import snapshot

bundle = Path(sys.argv[1])
snapshot._CHUNK_BYTES = 1 << 16
if sys.argv[2] == "no lease":
    snapshot._lease = lambda file: False
model = tank_runtime.load(bundle, threads=1, prefix_cache=False)
reply = lambda: model.generate("Hello", 8, ignore_eos=True)
wanted = reply()

def damage():
    for path in filter(Path.is_file, bundle.iterdir()):
        with path.open("r+b") as file:
            file.write(b"\\x3f" * path.stat().st_size)
        os.truncate(path, 0)

(writer := threading.Thread(target=damage)).start()
while writer.is_alive():
    assert reply() == wanted
assert reply() == wanted and not (bundle / "params.irpa").stat().st_size
"""


@pytest.fixture
def bundle(toy_bundle, tmp_path):
    return shutil.copytree(toy_bundle(), tmp_path / "bundle")


@pytest.mark.parametrize("how", ["lease", "no lease"])
def test_replies_stay_the_same_while_every_file_is_overwritten_and_truncated(bundle, how):
    assert subprocess.run([sys.executable, "-c", IN_USE, bundle, how]).returncode == 0


@linux_only
def test_the_file_is_mapped_until_somebody_writes_and_let_go_with_its_memory(tmp_path):
    (path := tmp_path / "file").write_bytes(b"a" * 5000)
    threads, memory = set(threading.enumerate()), snapshot.snapshot(path)
    assert str(path) in Path("/proc/self/maps").read_text()
    path.write_bytes(b"b")
    assert str(path) not in Path("/proc/self/maps").read_text() and memory[:] == b"a" * 5000
    assert snapshot.snapshot(path)[:] == b"b"
    wait_for(lambda: set(threading.enumerate()) <= threads)


@linux_only
def test_a_copy_that_comes_too_late_fails_every_later_call(bundle):
    script = """
import itertools, pathlib, sys, pytest, tank_runtime
from tank_runtime.device import snapshot
snapshot.stamp = lambda file, count=itertools.count(): next(count)
model = tank_runtime.load(bundle := pathlib.Path(sys.argv[1]))
model.logits([1, 2])
(bundle / "params.irpa").write_bytes(b"")
for call in (model.logits, model.generate, model.score, model.generate):
    with pytest.raises(tank_runtime.TankError, match="params.irpa was overwritten while it was in use"):
        call([1, 2])
"""
    assert subprocess.run([sys.executable, "-c", script, bundle]).returncode == 0


@pytest.mark.parametrize("name", ["params.irpa", "tokenizer.json", "model.vmfb", "manifest.json"])
def test_a_file_that_is_replaced_after_its_check_is_refused(bundle, monkeypatch, name):
    def check_and_replace(*arguments, check=loader.check_files):
        check(*arguments)
        Path(shutil.copy(bundle / name, bundle / "new")).replace(bundle / name)

    monkeypatch.setattr(loader, "check_files", check_and_replace)
    with pytest.raises(BundleError, match=f"{name} changed while the bundle was loading"):
        tank_runtime.load(bundle)
