"""Runs `tank` commands, given as JSON, and notes for the executor what each code object was compiled from.

Prints each command's status, output and errors as JSON.
STAND_IN_WITHOUT_LDS leaves code objects as Triton made them.
"""

import contextlib
import hashlib
import io
import json
import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

from tank_export.kernels.gpu import amd, backend
from tank_runtime.cli import main

FOLDER, build = Path(os.environ["STAND_IN_SOCKET"]).parent, backend.GpuBackend.build


def noting_build(self, kernels, folder):
    text, built = build(self, kernels, folder)
    for i, kernel in enumerate(kernels):
        compiled, (path,) = self.compile_kernel(kernel), folder.glob(f"kernel{i}.*")
        metadata = compiled.metadata
        note = SimpleNamespace(
            kernel=kernel,
            signature={name: kind for name, kind in compiled.src.signature.items() if kind != "constexpr"},
            shared=metadata.shared,
            scratch_bytes=getattr(metadata, "global_scratch_size", 0) + metadata.profile_scratch_size,
            passed=len(kernel.buffers) + built[kernel].constant_count,
            target=self.target.name,
        )
        (FOLDER / hashlib.sha256(path.read_bytes()).hexdigest()).write_bytes(pickle.dumps(note))
    return text, built


backend.GpuBackend.build = noting_build
if os.environ.get("STAND_IN_WITHOUT_LDS"):
    amd.with_static_lds = lambda text, compiled: text

results = []
for command in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        results.append({"status": main(command), "out": out.getvalue(), "err": err.getvalue()})
print(json.dumps(results))
