"""A GPU for the tests: libraries that IREE loads in place of HIP's and CUDA's, and an executor for them."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import triton

HERE = Path(__file__).parent


@contextlib.contextmanager
def stand_in(**options):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(StandIn(Path(folder), **options)) as made,
    ):
        yield made


class StandIn:
    """`folder` must be short, as it holds a socket."""

    def __init__(self, folder, emulated=False):
        self.folder, headers = folder, Path(triton.__file__).parent / "backends"
        for source, maker, library in (("hip", "amd", "libamdhip64.so"), ("cuda", "nvidia", "libcuda.so")):
            (folder / source).mkdir()
            flags = ["-shared", "-fPIC", "-O1", f"-I{headers / maker / 'include'}"]
            subprocess.run(["cc", *flags, HERE / f"{source}.c", "-o", folder / source / library], check=True)
        (folder / "cuda/libcuda.so.1").symlink_to("libcuda.so")
        environment = {k: v for k, v in os.environ.items() if emulated or k != "TANK_TINYGRAD"}
        command = [sys.executable, HERE / "executor.py", folder]
        self._executor = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)
        assert self._executor.stdout.readline() == b"ready\n"

    def close(self):
        self._executor.terminate()
        self._executor.communicate()

    def environment(self, gpus, **more):
        own = {
            "STAND_IN_SOCKET": self.folder / "socket",
            "STAND_IN_GPUS": gpus,
            "TANK_CACHE": self.folder / "cache",
        }
        if gpus.startswith("sm_"):
            own["LD_LIBRARY_PATH"] = self.folder / "cuda"
        else:
            own |= {"IREE_HIP_DYLIB_PATH": self.folder / "hip", "CUDA_VISIBLE_DEVICES": ""}
        return os.environ | {name: str(value) for name, value in (own | more).items()}

    def tank(self, gpus, *commands, **environment):
        """Runs the commands in one process, on a machine with `gpus`."""
        given = json.dumps([list(map(str, command)) for command in commands])
        command = [sys.executable, HERE / "run_tank.py", given]
        done = subprocess.run(
            command, env=self.environment(gpus, **environment), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:] + self.take("refusals")
        return [SimpleNamespace(**result) for result in json.loads(done.stdout)]

    def take(self, log):
        """What the executor has added to "refusals" or "launches" since the last call."""
        path = self.folder / log
        text = path.read_text() if path.exists() else ""
        path.unlink(missing_ok=True)
        return text
