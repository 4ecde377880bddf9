"""Runs the runtime on an emulated Arm CPU. `.ci/install_peers` installs qemu and an Arm build of Python."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import tank_runtime

QEMU, ARM = Path(sys.prefix, "peers/qemu/bin/qemu-execve-aarch64"), Path(sys.prefix, "peers/arm")
#: Each core has its level and nothing above it, so an instruction of a higher one would end the process.
CORES = {"arm64": "neoverse-n1", "arm64-i8mm": "neoverse-n2"}

needs_qemu = pytest.mark.skipif(not QEMU.exists(), reason="qemu is not installed: run .ci/install_peers.")


def python_on(level, *arguments, status=0):
    """Returns what Python has printed, on a CPU of that level."""
    paths = [Path(tank_runtime.__file__).parents[1], ARM / "packages"]
    system = ("-L", ARM / "aarch64-conda-linux-gnu/sysroot", "-cpu", CORES[level])
    done = subprocess.run(
        list(map(str, [QEMU, *system, ARM / "bin/python3.11", "-P", *arguments])),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stderr if status else done.stdout
