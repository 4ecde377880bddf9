"""An export under stock IREE: `iree-compile` with no flag but the target's, and a host of `iree.runtime`."""

import json
import subprocess
import sys
from pathlib import Path

import iree.runtime as rt
import ml_dtypes
import numpy as np
import psutil

CPU = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
FLAGS = {
    "host": [*CPU, "--iree-llvmcpu-target-cpu=host"],
    "aarch64": [*CPU, "--iree-llvmcpu-target-triple=aarch64-linux-gnu", "--iree-llvmcpu-target-cpu=generic"],
    "rocm": ["--iree-hal-target-device=hip", "--iree-rocm-target=gfx942"],
    "cuda": [
        "--iree-hal-target-device=cuda",
        "--iree-cuda-target=sm_80",
        "--iree-stream-resource-memory-model=discrete",
    ],
    "metal": ["--iree-hal-target-device=metal"],
    "vulkan": ["--iree-hal-target-device=vulkan"],
}
DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "fp8_fn": ml_dtypes.float8_e4m3fn}


def compile_stock(bundle, target="host"):
    vmfb = bundle.with_name(f"{bundle.name}-{target}.vmfb")
    command = [Path(sys.executable).with_name("iree-compile"), bundle / "model.mlir", *FLAGS[target]]
    command += ["--mlir-disable-threading"]  # The other cores are running other tests.
    done = subprocess.run([*command, "-o", vmfb], capture_output=True, text=True)
    assert done.returncode == 0, [line[:300] for line in done.stderr.splitlines() if "error" in line]
    return vmfb


class Host:
    """Uses nothing of ours but the files. Its caches start as NaN, as uninitialized memory may."""

    def __init__(self, bundle, pages, vmfb=None, driver="local-task"):
        self.config, index = rt.Config(driver), rt.ParameterIndex()
        index.load(str(bundle / "params.irpa"))
        instance = self.config.vm_instance
        *_, self.module = rt.load_vm_modules(
            rt.create_io_parameters_module(instance, index.create_provider(scope="model")),
            rt.create_hal_module(instance, self.config.device),
            rt.VmModule.copy_buffer(instance, (vmfb or bundle / "model.vmfb").read_bytes()),
            config=self.config,
        )
        self.model = json.loads((bundle / "manifest.json").read_text())["model"]
        self.caches = [
            rt.asdevicearray(
                self.config.device, np.full((pages, each["page_elements"]), np.nan, DTYPES[each["dtype"]])
            )
            for each in self.model["caches"]
        ]

    def __call__(self, name, *arrays):
        return self.module[name](*(np.array(a, np.int64) for a in arrays), *self.caches).to_host().copy()

    def memory_touched(self, call):
        """The memory that `call` touches in new pools of 1 GB, as a share of the smallest of them."""
        kept, sizes = self.caches, [each["page_elements"] for each in self.model["caches"]]
        pages, allocator = 2**30 // (4 * sum(sizes)), self.config.device.allocator
        memory, f32 = (rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT), rt.HalElementType.FLOAT_32
        self.caches = [
            rt.HalBufferView(allocator.allocate_buffer(*memory, 4 * pages * size), [pages, size], f32)
            for size in sizes
        ]
        before = psutil.Process().memory_info().rss
        call()
        grown, self.caches = psutil.Process().memory_info().rss - before, kept
        return grown / (4 * pages * min(sizes))

    def step(self, runs):
        """Each run has the known tokens of a sequence, its first and last position here, and its pages.

        Returns the logits of all rows. Those beyond `known` are proposals, and a padding row is added.
        """
        parts, rows, listed = sum(p["parts"] for p in self.model["pools"] if p["kind"] != "recurrent"), [], []
        for tokens, start, end, known, pages in runs:
            rows += [[tokens[at], at, len(listed), -1, known] for at in range(start, end)]
            listed += [page * parts + part for page in pages for part in range(parts)]
        arrays = [np.array(a, np.int32) for a in ([*rows, [0, -1, 0, -1, 0]], listed, range(len(rows)))]
        return self.module["step"](*arrays, *self.caches, 0).to_host().copy()
